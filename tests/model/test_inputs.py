"""What constructors accept, and how they word a refusal."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mjls_jax as mj
from tests.systems import family

A, B = np.stack([np.eye(2)] * 3), np.ones((3, 2, 1))
CHAIN = np.array([[0.8, 0.1, 0.1], [0.5, 0.5, 0.0], [0.3, 0.3, 0.4]])
PARTS = {
    "dynamics": (mj.Dynamics, {"A": A, "B": B, "offset": 0, "noise": 0}),
    "cost": (mj.Cost, {"Q": 1, "R": 1, "terminal": None, "goal": 0, "cross": 0, "q": 0, "r": 0}),
    "initial": (mj.Initial, {"mean": [1, 0], "cov": 0, "modes": None}),
}


def build(chain=CHAIN, horizon=5, discount=1, **changes):
    parts = {
        name: kind(**{key: changes.get(key, value) for key, value in arguments.items()})
        for name, (kind, arguments) in PARTS.items()
    }
    return mj.Problem(chain=chain, horizon=horizon, discount=discount, **parts)


def test_arrays_are_stored_at_full_rank_with_shared_axes_of_size_one():
    problem = build(noise=0.5, Q=np.stack([np.eye(2)] * 3), goal=np.zeros((6, 1, 2)))
    assert problem.dynamics.A.shape == (1, 3, 2, 2)
    assert problem.chain.shape == (1, 3, 3)
    assert problem.cost.terminal.shape == (3, 2, 2)
    assert problem.cost.goal.shape == (6, 1, 2)
    assert problem.cost.cross.shape == (1, 1, 2, 1)
    assert_array_equal(problem.dynamics.noise, [[0.5 * np.eye(2)]])
    assert_allclose(problem.initial.modes, [1 / 3] * 3)
    assert {leaf.dtype for leaf in jax.tree.leaves(problem)} == {np.dtype("float64")}


def test_lists_integers_and_jax_arrays_give_the_same_problem():
    assert eqx.tree_equal(build(A=A.astype(int).tolist(), B=jnp.asarray(B, int)), build())


def test_scalars_make_a_problem_of_one_state_and_one_mode():
    problem = mj.Problem(mj.Dynamics(2, 1), 1, mj.Cost(1, 1), mj.Initial(3), horizon=1)
    assert_allclose(mj.solve(problem).cost, 9 * (1 + 4 / 2))


def test_a_problem_does_not_change_with_the_array_it_came_from():
    source = A.copy()
    problem = build(A=source)
    source[:] = 7
    assert_array_equal(problem.dynamics.A[0], A)


def test_round_off_is_forgiven_and_removed():
    skew = np.array([[2, 1 + 1e-9], [1, 2]])
    chain = [[0.333, 0.333, 0.333], [0.9, 0.1, 1 - 0.9 - 0.1], [0.334, 0.334, 0.333]]
    problem = build(chain, Q=skew, noise=skew.astype(np.float32), cov=np.diag([1, -1e-17]))
    assert_allclose(problem.chain.sum(-1), 1, atol=1e-15)
    assert problem.chain[0, 1, 2] == 0
    assert_array_equal(problem.cost.Q, problem.cost.Q.mT)


REFUSED = [
    ({"chain": [[0.9, 0.9, 0]] * 3}, r"chain\[0\] sums to 1.8"),
    ({"chain": CHAIN.T}, "transpose"),
    ({"chain": [[1.2, -0.2, 0]] * 3}, r"chain\[0, 1\] is -0.2.*negative"),
    ({"chain": [[np.nan, 0.5, 0.5]] * 3}, r"chain\[0, 0\] is nan.*finite"),
    ({"chain": np.ones((3, 2)) / 2}, r"chain has shape \(3, 2\)"),
    ({"chain": np.stack([CHAIN] * 4)}, r"chain has shape \(4, 3, 3\).*T = 5"),
    ({"chain": np.eye(2)}, r"dynamics.A has shape \(3, 2, 2\).*Z = 2"),
    ({"A": A + np.array([0, np.inf])}, r"A\[0, 0, 1\] is inf"),
    ({"A": A + 1j}, "A is complex"),
    ({"A": np.moveaxis(A, 0, -1)}, r"A has shape \(2, 2, 3\).*MATLAB"),
    ({"B": np.moveaxis(B, 0, -1)}, r"B has shape \(2, 1, 3\).*MATLAB"),
    ({"Q": np.moveaxis(A, 0, -1)}, "Q has shape.*MATLAB"),
    ({"A": np.eye(2)}, "dynamics.A.*mode axis"),
    ({"B": np.ones((2, 1))}, "dynamics.B.*mode axis"),
    ({"B": np.ones((3, 4, 1))}, r"B has shape \(3, 4, 1\).*n = 2"),
    ({"B": 1.0}, "B is a scalar"),
    ({"B": np.ones((3, 2, 0))}, "B is empty"),
    ({"A": [[1, 2], [3]]}, "A is not a rectangular"),
    ({"A": "1.0"}, "A must hold real numbers"),
    ({"offset": None}, "offset must hold real numbers"),
    ({"noise": [[1, 0.5], [0, 1]]}, r"noise\[0, 1\] is 0.5.*symmetric"),
    ({"noise": [[1e-12, 5e-13], [0, 1e-12]]}, "symmetric"),
    ({"noise": -0.1}, "noise has the negative eigenvalue -0.1"),
    ({"noise": [0.1, 0.1]}, r"noise has shape \(2,\)"),
    ({"cov": [np.eye(2), [[1, 2], [2, 1]], np.eye(2)]}, r"cov\[1\] has the negative eigenvalue -1"),
    ({"cov": np.diag([1e6, -1e-6])}, "negative eigenvalue"),
    ({"Q": -np.eye(2)}, "Q is negative definite.*minimised.*reward"),
    ({"R": -1}, "R is negative definite.*minimised"),
    ({"Q": [[1, 1], [0, 1]]}, "symmetric"),
    ({"Q": np.eye(3)}, r"cost.Q has shape \(3, 3\).*n = 2"),
    ({"Q": [[1]]}, r"cost.Q has shape \(1, 1\)"),
    ({"Q": np.stack([A] * 5)}, "give terminal"),
    ({"cross": 0.5}, "cross is a non-zero scalar"),
    ({"goal": np.zeros((5, 1, 2))}, r"goal has shape \(5, 1, 2\).*T\+1 = 6"),
    ({"goal": np.zeros((6, 2))}, r"goal\[:, None\]"),
    ({"mean": [1, 2, 3]}, r"mean has shape \(3,\).*n = 2"),
    ({"modes": [0.5, 0.5]}, r"modes has shape \(2,\).*Z = 3"),
    ({"modes": [1, 1, 0]}, "modes sums to 2"),
    ({"modes": 1}, "a probability for each mode"),
    ({"horizon": 0}, "horizon must be an integer of at least 1"),
    ({"horizon": 2.5}, "horizon must be an integer"),
    ({"horizon": True}, "horizon must be an integer"),
    ({"horizon": 10**12}, "the limit is"),
    ({"discount": 1.5}, r"discount is 1.5.*\(0, 1\]"),
    ({"discount": 0}, "discount is 0"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED)
def test_refusal_names_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        build(**changes)


def test_a_number_too_large_for_float32_is_refused(float32):
    with pytest.raises(ValueError, match="overflows float32"):
        build(Q=1e60)


def test_shapes_are_checked_under_jit_and_so_are_constants():
    with pytest.raises(ValueError, match="cov has shape"):
        jax.jit(lambda cov: build(cov=cov))(jnp.eye(3))
    with pytest.raises(ValueError, match=r"sums to 1\.8"):
        jax.jit(lambda x: build([[0.9, 0.9, 0]] * 3, mean=[x, 0]))(1.0)
    with pytest.raises(ValueError, match="static"):
        jax.jit(lambda horizon: build(horizon=horizon))(5)


def test_parts_pass_through_jit_before_they_meet():
    parts = mj.Dynamics(A, B), mj.Cost(1, 1), mj.Initial([1, 0])
    built = jax.jit(lambda dynamics, cost, initial: mj.Problem(dynamics, CHAIN, cost, initial, 5))
    for found, wanted in zip(*map(jax.tree.leaves, (built(*parts), build())), strict=True):
        assert_allclose(found, wanted, atol=1e-15)


def test_replace_checks_again_and_leaves_the_original():
    problem = build()
    assert problem.replace(horizon=9, discount=0.5).horizon == 9
    assert problem.horizon == 5
    with pytest.raises(ValueError, match="sums to"):
        problem.replace(chain=2 * CHAIN)
    with pytest.raises(TypeError, match="horizn"):
        problem.replace(horizn=9)


def test_stack_broadcasts_and_solvers_want_vmap():
    problems = [build(), build(np.stack([CHAIN[::-1]] * 5), Q=2 * A)]
    batch = mj.stack(problems)
    assert batch.chain.shape == (2, 5, 3, 3)
    assert_allclose(jax.vmap(mj.solve)(batch).cost, [mj.solve(p).cost for p in problems])
    with pytest.raises(ValueError, match=r"stacked.*vmap"):
        mj.solve(batch)
    with pytest.raises(ValueError, match=r"problems\[1\] has sizes"):
        mj.stack([build(), build(horizon=6)])
    with pytest.raises(ValueError, match="empty"):
        mj.stack([])


def test_random_problems_follow_their_stated_distribution():
    keys = jax.random.split(jax.random.key(0), 4000)
    batch = jax.vmap(lambda key: mj.random_problem(key, 3, 4, 2, 9))(keys)
    assert batch.sizes == {"T": 9, "T+1": 10, "Z": 3, "n": 4, "m": 2}
    drawn = batch.dynamics.A, batch.dynamics.B, batch.dynamics.offset, batch.initial.mean
    assert_allclose([x.std() for x in drawn], [0.5, 1, 0.1, 2], rtol=0.02)
    assert_allclose(batch.chain.var(), 1 / 18, rtol=0.02)  # of Dirichlet(1, 1, 1)


@pytest.mark.parametrize(
    ("where", "value", "status"),
    [
        (lambda p: p.chain, [[[0.9, 0.9], [0.5, 0.5]]], mj.Status.INVALID_CHAIN),
        (lambda p: p.chain, [[[1.5, -0.5], [0.5, 0.5]]], mj.Status.INVALID_CHAIN),
        (lambda p: p.dynamics.A, np.full((1, 2, 2, 2), np.nan), mj.Status.INVALID_DYNAMICS),
        (lambda p: p.dynamics.noise, [[[[1, 2], [2, 1]]]], mj.Status.INVALID_DYNAMICS),
        (lambda p: p.cost.Q, -np.eye(2)[None, None], mj.Status.INVALID_COST),
        (lambda p: p.initial.cov, [[[1, 0.5], [0, 1]]], mj.Status.INVALID_INITIAL),
        (lambda p: p.initial.modes, [1, 1], mj.Status.INVALID_INITIAL),
        (lambda p: p.discount, 2, mj.Status.INVALID_DISCOUNT),
    ],
)
def test_values_that_get_past_the_constructor_reach_the_status(where, value, status):
    result = mj.solve(eqx.tree_at(where, family(0), jnp.asarray(value, float)))
    assert result.status == status
    assert not result.success
    assert np.isnan(result.cost)
    assert np.isnan(result.policy.gain).all()
    assert status.message[:20] in repr(result)


def test_every_status_has_words():
    assert len({status.message for status in mj.Status}) == len(mj.Status)
