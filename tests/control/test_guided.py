import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose
from scipy import optimize

import mjls_jax as mj
from tests import cases, reference
from tests.systems import family, general, seeds


@pytest.mark.parametrize("wanted", cases.TRAJOPT, ids=lambda wanted: f"alpha={wanted['alpha']}")
def test_one_mode_equals_trajopt(wanted):
    problem, centre = cases.trajopt_case()
    step = mj.policy_step(problem, centre, wanted["kl"])
    moments = mj.evaluate(problem, step.policy).moments
    found = {
        "alpha": step.alpha,
        "kl": step.kl,
        "cost": step.cost + 7 * 0.7,
        "gain": step.policy.gain[:, 0, 0],
        "offset": step.policy.offset[:, 0, 0],
        "cov": step.policy.cov[:, 0, 0, 0],
        "final_mean": moments.mean[-1, 0],
        "final_cov": moments.cov[-1, 0],
    }
    for name, value in found.items():
        assert_allclose(value, wanted[name], rtol=0, atol=1e-10, err_msg=name)


@given(seeds, strategies.sampled_from([1e-3, 0.5, 5.0, 40.0]))
def test_a_step_spends_epsilon_by_enumeration(seed, epsilon):
    problem, centre = general(seed)
    step = mj.policy_step(problem, centre, epsilon)
    wanted = reference.enumerate_paths(problem, step.policy, centre)
    assert step.success
    assert step.steps <= 12
    assert_allclose([step.kl, wanted.kl], epsilon, rtol=1e-9)
    assert_allclose(step.cost, wanted.cost, rtol=1e-10)


def test_a_step_equals_scipys_constrained_optimum():
    problem, centre = general(0, modes=2, states=1, actions=1, horizon=2)

    def outcome(x):
        gain, offset, log_cov = x.reshape(3, 2, 2, 1)
        policy = mj.Policy(gain[..., None], offset, np.exp(log_cov)[..., None])
        return reference.enumerate_paths(problem, policy, centre)

    start = np.concatenate([centre.gain.ravel(), centre.offset.ravel(), np.log(centre.cov).ravel()])
    limit = {"type": "ineq", "fun": lambda x: 0.7 - outcome(x).kl}
    peer = optimize.minimize(lambda x: outcome(x).cost, start, constraints=limit, tol=1e-10)
    assert_allclose(mj.policy_step(problem, centre, 0.7).cost, peer.fun, rtol=1e-8)


@pytest.mark.parametrize(
    "dual", [optax.adam(0.1), optax.sgd(0.3), optax.lbfgs()], ids=["adam", "sgd", "lbfgs"]
)
def test_optax_agrees_with_newton(dual):
    problem, centre = general(1)
    for epsilon in (1e-3, 1.0, 30.0):
        newton, other = (mj.policy_step(problem, centre, epsilon, d) for d in (None, dual))
        assert other.success
        assert_allclose(other.alpha, newton.alpha, rtol=1e-9)
        assert_allclose(other.policy.gain, newton.policy.gain, atol=1e-9)


@pytest.mark.parametrize("options", [{"max_steps": 1}, {"dual": optax.sgd(0.0), "max_steps": 50}])
def test_a_dual_that_runs_out_of_steps_says_so_and_stays_feasible(options):
    problem, centre = general(1)
    step = mj.policy_step(problem, centre, 0.01, **options)
    assert step.status == mj.Status.MAX_STEPS
    assert reference.enumerate_paths(problem, step.policy, centre).kl <= 0.01


def test_zero_epsilon_changes_nothing_and_a_huge_one_solves():
    problem, centre = general(2)
    still, free = (mj.policy_step(problem, centre, epsilon) for epsilon in (0, 1e12))
    assert still.success
    assert free.success
    assert (still.kl, still.alpha, free.alpha) == (0, np.inf, 0)
    for found, wanted in zip(*map(jax.tree.leaves, (still.policy, centre)), strict=True):
        assert_allclose(found, wanted, atol=1e-14)
    assert_allclose(free.policy.gain, mj.solve(problem).policy.gain, atol=1e-10)
    assert mj.policy_step(problem, free.policy, 1.0).success


def test_a_huge_epsilon_solves_from_a_wildly_unstable_start():
    problem = mj.examples.failing_actuator(horizon=300)
    step = mj.policy_step(problem, mj.Policy.gaussian(problem), 1e9)
    assert_allclose(step.cost, mj.solve(problem).cost, rtol=1e-10)


def test_a_problem_unbounded_below_still_has_a_best_step():
    problem, centre = general(3)
    problem = problem.replace(cost=mj.Cost(1, np.diag([1, -20])))
    step = mj.policy_step(problem, centre, 3.0)
    assert mj.solve(problem).status == mj.Status.UNBOUNDED
    assert step.success
    assert_allclose(reference.enumerate_paths(problem, step.policy, centre).kl, 3, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("rarity", "status"), [(1e-3, "SUCCESS"), (1e-25, "STALLED")])
def test_a_budget_that_no_float_can_spend_is_not_a_success(rarity, status):
    modes, R = [1 - rarity, rarity], [np.eye(2), np.diag([1, -20])]
    dynamics, initial = mj.Dynamics([[[0.5]]], [[[1, 0]]], noise=1), mj.Initial([1], 1, modes)
    problem = mj.Problem(dynamics, [modes, modes], mj.Cost(1, R), initial, 5)
    step = mj.policy_step(problem, mj.Policy.gaussian(problem), 3.0)
    assert step.status == mj.Status[status]
    assert step.success == np.isclose(step.kl, 3)


def test_a_search_is_its_steps_in_turn():
    problem, policy = general(4)
    schedule = [2.0, 0.0, 0.5]
    search = mj.guided_search(problem, policy, schedule, 3)
    for cost, epsilon in zip(search.history, schedule, strict=True):
        policy = mj.policy_step(problem, policy, epsilon).policy
        assert_allclose(cost, reference.enumerate_paths(problem, policy).cost, rtol=1e-10)
    assert_allclose(search.policy.gain, policy.gain, atol=1e-10)


@pytest.mark.parametrize(("double", "tolerance"), [(True, 1e-10), (False, 1e-4)])
@pytest.mark.slow
def test_a_long_search_reaches_the_optimum_without_underflow(double, tolerance):
    with jax.enable_x64(double):
        batch = mj.stack([family(seed, actions=3) for seed in range(20)])
        found = jax.vmap(lambda p: mj.guided_search(p, mj.Policy.gaussian(p), 2.0, 1000))(batch)
        best = jax.vmap(mj.solve)(batch)
    assert found.success.all()
    assert_allclose(found.cost, best.cost, rtol=tolerance)
    assert (np.diff(found.history) <= tolerance * np.asarray(found.history)[:, 1:]).all()
    assert (np.diagonal(found.policy.cov, axis1=-2, axis2=-1) > 0).all()


def test_bad_arguments():
    problem, centre = general(0)
    with pytest.raises(ValueError, match="deterministic"):
        mj.policy_step(problem, mj.solve(problem).policy, 1.0)
    with pytest.raises(ValueError, match=r"epsilon is -1.*negative"):
        mj.policy_step(problem, centre, -1)
    with pytest.raises(ValueError, match=r"epsilon has shape \(2,\).*one number"):
        mj.policy_step(problem, centre, [1, 2])
    with pytest.raises(ValueError, match="iterations = 3"):
        mj.guided_search(problem, centre, [1, 2], 3)
    with pytest.raises(TypeError, match="dual must be"):
        mj.policy_step(problem, centre, 1, dual="adam")

    def step(std, epsilon):
        return mj.policy_step(problem, mj.Policy.gaussian(problem, std), epsilon)

    traced = jax.vmap(step)(jnp.array([1.0, 0, 1]), jnp.array([1.0, 1, -1]))
    assert traced.status.tolist() == [0, mj.Status.DETERMINISTIC_POLICY, mj.Status.INVALID_BUDGET]
    assert np.isnan(traced.cost).tolist() == [False, True, True]
