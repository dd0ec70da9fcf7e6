import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import mjls_jax as mj
from tests import reference
from tests.systems import general, seeds

EXACT = {"rtol": 1e-10, "atol": 1e-10}
KEY = jax.random.key(0)


def assert_matches_enumeration(problem, policy):
    found, wanted = mj.evaluate(problem, policy), reference.enumerate_paths(problem, policy)
    assert found.success
    assert_allclose(found.cost, wanted.cost, **EXACT)
    assert_allclose(found.step_costs, wanted.step_costs, **EXACT)
    for name in ("modes", "mean", "cov"):
        assert_allclose(getattr(found.moments, name), getattr(wanted, name), **EXACT)


@given(seeds)
def test_costs_and_moments_equal_enumeration(seed):
    assert_matches_enumeration(*general(seed))


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (3, 1, 3, 4), (2, 9, 6, 3), (8, 2, 1, 2)])
def test_other_sizes_equal_enumeration(sizes):
    assert_matches_enumeration(*general(0, *sizes))


@pytest.mark.parametrize("chain", [np.eye(2), [[0, 1], [1, 0]], [[0.5, 0.5], [0, 1]]])
def test_unreachable_periodic_and_absorbing_modes_equal_enumeration(chain):
    problem, policy = general(1)
    assert_matches_enumeration(
        problem.replace(chain=chain, initial=mj.Initial([1, 2], 0, [1, 0])), policy
    )


def test_value_is_the_cost_of_starting_there():
    problem, policy = general(2)
    value = mj.evaluate(problem, policy).value([0.5, -1])
    p = reference.terms(problem, policy)
    tail = mj.Problem(
        mj.Dynamics(p.A[2:], p.B[2:], p.offset[2:], p.noise[2:]),
        p.chain[2:],
        mj.Cost(p.Q[2:], p.R[2:], p.terminal, p.goal[2:], p.cross[2:], p.q[2:], p.r[2:]),
        mj.Initial([0.5, -1], modes=[0, 1]),
        horizon=2,
        discount=p.discount,
    )
    rest = mj.Policy(p.gain[2:], p.bias[2:], p.spread[2:])
    assert_allclose(value[2, 1], reference.enumerate_paths(tail, rest).cost, **EXACT)


def test_a_small_covariance_survives_beside_large_means(float32):
    problem = mj.Problem(
        mj.Dynamics(np.ones((2, 1, 1)), np.ones((2, 1, 1)), noise=1e-4),
        np.eye(2),
        mj.Cost(1, 1),
        mj.Initial([[1e4], [-3e4]], cov=1e-4),
        horizon=9,
    )
    assert_allclose(mj.evaluate(problem, mj.Policy(0)).moments.cov[-1], 1e-3, rtol=1e-5)


def test_recorded_modes_equal_one_path_even_if_the_chain_rules_it_out():
    problem, policy = general(3)
    path = [1, 0, 0, 1, 1]
    means, covs, costs, _ = reference.along(reference.terms(problem, policy), path)
    found = mj.evaluate(problem.replace(chain=np.eye(2)), policy, path)
    assert_allclose(found.step_costs, costs, **EXACT)
    assert_allclose(found.moments.mean[np.arange(5), np.array(path)], means, **EXACT)
    assert_allclose(found.moments.cov[np.arange(5), np.array(path)], covs, **EXACT)


def test_the_chain_gives_a_last_mode_that_was_not_recorded():
    problem, policy = general(3)
    costs = [mj.evaluate(problem, policy, [1, 0, 0, 1, last]).cost for last in (0, 1)]
    assert_allclose(
        mj.evaluate(problem, policy, [1, 0, 0, 1]).cost, np.dot(problem.chain[3, 1], costs)
    )


def test_bad_recorded_modes():
    problem, policy = general(3)
    with pytest.raises(ValueError, match=r"modes\[2\] is 2.*from 0 to 1"):
        mj.evaluate(problem, policy, [1, 1, 2, 1, 1])
    with pytest.raises(ValueError, match=r"modes has shape \(3,\)"):
        mj.evaluate(problem, policy, [1, 1, 1])
    logs = jnp.array([[1, 0, 0, 1, 1], [1, 1, 2, 1, 1]])
    for run in (mj.evaluate, lambda *args: mj.simulate(KEY, *args[:2], 3, args[2])):
        results = jax.vmap(run, (None, None, 0))(problem, policy, logs)
        assert results.status.tolist() == [0, mj.Status.INVALID_MODES]


@pytest.mark.parametrize("modes", [None, [1, 0, 0, 1, 1], [1, 0, 0, 1]])
def test_monte_carlo_agrees(modes):
    problem, policy = general(4)
    samples = 200_000
    exact = mj.evaluate(problem, policy, modes)
    drawn = mj.simulate(KEY, problem, policy, samples, modes)
    assert abs(drawn.costs.mean() - exact.cost) < 4 * drawn.costs.std() / samples**0.5
    assert_allclose(np.eye(2)[drawn.modes].mean(0), exact.moments.modes, atol=0.005)
    last = np.asarray(drawn.states)[drawn.modes[:, -1] == 1, -1]
    scale = np.abs(exact.moments.cov[-1, 1]).max()
    assert_allclose(last.mean(0), exact.moments.mean[-1, 1], atol=0.02 * scale**0.5)
    assert_allclose(np.cov(last.T), exact.moments.cov[-1, 1], atol=0.03 * scale)


def test_noiseless_samples_follow_their_own_recorded_modes():
    problem, policy = general(5)
    dynamics = mj.Dynamics(problem.dynamics.A, problem.dynamics.B, problem.dynamics.offset)
    problem = problem.replace(dynamics=dynamics, initial=mj.Initial([1, 2]))
    policy, logs = mj.Policy(policy.gain, policy.offset), [[0, 1, 1, 0, 1], [1, 1, 0, 0, 0]]
    drawn = mj.simulate(KEY, problem, policy, 2, logs)
    assert_array_equal(drawn.modes, logs)
    for i, log in enumerate(logs):
        states, _, costs, _ = reference.along(reference.terms(problem, policy), log)
        assert_allclose(drawn.states[i], states, **EXACT)
        assert_allclose(drawn.costs[i], costs.sum(), **EXACT)
        assert_allclose(drawn.actions[i], policy(np.arange(4), log[:-1], states[:-1]), **EXACT)


def test_samples_never_take_an_impossible_transition(float32):
    problem, policy = general(6, modes=3)
    problem = problem.replace(
        chain=[[0, 1, 0], [0, 0, 1], [1, 0, 0]], initial=mj.Initial(0, 0, [0, 1, 0])
    )
    assert (np.asarray(mj.simulate(KEY, problem, policy, 100_000).modes) == [1, 2, 0, 1, 2]).all()


def test_too_many_samples_are_refused_with_the_limit():
    with pytest.raises(ValueError, match="the limit is"):
        mj.simulate(KEY, *general(0), 10**11)
