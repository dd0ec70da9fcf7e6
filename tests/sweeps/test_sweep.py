import itertools
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose, assert_array_equal

import mjls_jax as mj
from mjls_jax.numerics import loops
from mjls_jax.sweeps.schedule import Schedule, without
from tests.systems import family

KEYS = jax.random.split(jax.random.key(0), 300)


def nominal(key):
    return mj.solve(mj.random_problem(key))


def collatz_steps(start):
    def step(state):
        return jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

    return jax.lax.while_loop(lambda state: state[0] > 1, step, (start, 0))[1]


@pytest.mark.parametrize("chunk_size", [None, 7])
def test_keys_become_the_results_of_single_solves(chunk_size):
    found = mj.sweep(nominal, KEYS, chunk_size)
    assert found.success.all()
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(found))
    single = jax.jit(nominal)
    assert_allclose(found.policy.gain, [single(key).policy.gain for key in KEYS], atol=1e-11)


@pytest.mark.parametrize(("size", "chunk_size"), [(0, None), (1, 4), (5000, None), (101, 1)])
@pytest.mark.parametrize("backend", ["cpu", "accelerator"])
def test_members_of_unequal_length_at_any_batch_size(size, chunk_size, backend, monkeypatch):
    def count(number):
        return 0 if number == 1 else 1 + count(3 * number + 1 if number % 2 else number // 2)

    monkeypatch.setattr(loops, "prefers_sequence", lambda: backend == "cpu")
    found = mj.sweep(lambda start: collatz_steps(start), np.arange(1, size + 1), chunk_size)
    assert found.tolist() == [count(number) for number in range(1, size + 1)]


def test_lists_are_stacked_and_gradients_can_be_swept():
    problems, weights = [family(seed) for seed in range(5)], [0.1, 1, 2, 3, 4]

    @jax.grad
    def slope(weight, problem):
        return mj.solve(problem.replace(cost=mj.Cost(1.0, weight))).cost

    found = mj.sweep(lambda pair: slope(*pair), (weights, problems))
    costs = [
        [mj.solve(p.replace(cost=mj.Cost(1.0, w + h))).cost for h in (-1e-6, 1e-6)]
        for p, w in zip(problems, weights, strict=True)
    ]
    assert_allclose(found, np.diff(costs)[:, 0] / 2e-6, rtol=1e-6)


def test_keys_flags_and_constants_come_back_as_from_vmap():
    def function(key):
        return {"key": jax.random.fold_in(key, 1), "flag": jax.random.bernoulli(key), "one": 1}

    found, wanted = mj.sweep(function, KEYS), jax.vmap(function)(KEYS)
    assert all((found[name] == wanted[name]).all() for name in wanted)


def test_new_sizes_and_new_weights_do_not_trace_again():
    traces = []

    class Scale(eqx.Module):
        factor: jax.Array

        def __call__(self, x):
            traces.append(x)
            return self.factor * x

    mj.sweep(Scale(jnp.array(2.0)), np.arange(10.0))
    traces.clear()
    assert_array_equal(mj.sweep(Scale(jnp.array(3.0)), np.arange(1e5)), 3 * np.arange(1e5))
    assert not traces


def test_workers_keep_the_callers_precision():
    with jax.enable_x64(False):
        assert mj.sweep(jnp.sqrt, np.arange(4.0)).dtype == np.float32
    assert mj.sweep(jnp.sqrt, np.arange(4.0))[2] == 2**0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((jnp.sin, (np.ones(3), np.ones(4))), r"batch\[1\] has 4 rows, but batch\[0\] has 3"),
        ((jnp.sin, {"a": np.ones(3), "b": 2.0}), r"batch\['b'\] is a float.*belongs in fn"),
        ((jnp.sin, jax.random.key(0)), "batch has no axes"),
        ((jnp.sin, []), "no arrays"),
        ((jnp.sin, np.ones(3), 0), "chunk_size must be an integer of at least 1"),
        ((lambda x: x * jnp.ones(2**24), np.ones(10_000)), "1250 GiB; the limit is 64"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        mj.sweep(*arguments)


def test_a_traced_batch_and_swapped_arguments_are_refused():
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda batch: mj.sweep(jnp.sin, batch))(np.ones(3))
    with pytest.raises(TypeError, match="fn must be a function"):
        mj.sweep(np.ones(3), jnp.sin)


def test_only_long_work_shows_a_bar(capsys, monkeypatch):
    mj.sweep(jnp.sin, np.ones(5))
    assert not capsys.readouterr().err
    monkeypatch.setattr("mjls_jax.sweeps.run._QUIET_SECONDS", 0)
    mj.sweep(jnp.sin, np.ones(5), progress=False)
    assert not capsys.readouterr().err
    mj.sweep(jnp.sin, np.ones(5))
    assert "5/5" in capsys.readouterr().err


def test_a_slow_member_holds_up_only_its_own_worker():
    rest_done, seen = threading.Event(), []

    def process(span):
        if 0 in span:
            assert rest_done.wait(60)
        seen.extend(span)
        if len(seen) == 999:
            rest_done.set()

    Schedule([range(1000)], 1, 64, workers=2, uneven=True).run(process)
    assert seen == [*range(1, 1000), 0]


spans = strategies.builds(range, strategies.integers(0, 40), strategies.integers(0, 40))


@given(strategies.lists(spans.filter(len)), strategies.integers(1, 9), strategies.booleans())
def test_every_missing_member_is_scheduled_exactly_once(holes, least, uneven):
    stripes, seen = [range(0, 10), range(15, 22), range(30, 40)], []
    Schedule(without(stripes, holes), least, 9, 3, uneven).run(seen.extend)
    wanted = set(itertools.chain(*stripes)) - set(itertools.chain(*holes))
    assert sorted(seen) == sorted(wanted)
