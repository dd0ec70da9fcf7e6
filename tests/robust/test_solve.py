import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import optimize

import mjls_jax as mj
from tests import cases, reference
from tests.systems import family, general, seeds, wild

SIZES = {
    "plain": (2, 2, 1, 7),
    "rare": (3, 2, 1, 12),
    "sticky": (3, 4, 1, 20),
    "point": (3, 4, 1, 20),
}


def assert_consistent(problem, delta, found):
    """Check every reported figure against the NumPy reference."""
    assert found.success
    adversary = reference.Adversary(problem, found.policy)
    weights = np.asarray(found.weights)
    tied = np.asarray(found.chains)[weights > 0]
    chains = np.concatenate([[found.chain, adversary.p.chain], tied])
    costs, _ = adversary.costs_and_gradients(chains)
    assert_allclose(costs[:2], [found.cost, found.nominal_cost], rtol=1e-10)
    assert_allclose(weights[weights > 0] @ costs[2:], found.cost, rtol=1e-6)
    assert_allclose(weights.sum(), 1)
    assert (
        adversary.kl(np.concatenate([chains, [found.lower_chain]])).sum((1, 2)).max()
        <= delta + 1e-12
    )
    assert_allclose(
        found.lower_bound, mj.solve(problem.replace(chain=found.lower_chain)).cost, rtol=1e-10
    )
    assert found.gap == found.cost - found.lower_bound >= 0
    nominal_worst = mj.worst_case(problem, mj.solve(problem).policy, delta).cost
    assert found.cost <= nominal_worst + 1e-9 * abs(nominal_worst)


@pytest.mark.parametrize("name", cases.marked(cases.ROBUST, slow=cases.LARGER))
def test_known_cases(name):
    problem, delta, wanted = cases.robust_case(name)
    found = mj.solve_robust(problem, delta)
    assert_consistent(problem, delta, found)
    assert_allclose(found.cost, wanted["minimax_cost"], rtol=1e-6)
    assert found.lower_bound >= wanted["maximin_cost"] * (1 - 1e-3)
    assert reference.Adversary(problem, found.policy).wide_search(delta, 1000) <= found.cost * (
        1 + 1e-6
    )


@pytest.mark.parametrize("seed", range(1000, 1004))
@pytest.mark.parametrize("kind", cases.marked(SIZES, slow=set(SIZES) - {"plain"}))
def test_a_wider_search_finds_no_worse_chain(kind, seed):
    problem = family(seed, kind, *SIZES[kind])
    found = mj.solve_robust(problem, 3.0)
    assert_consistent(problem, 3.0, found)
    assert reference.Adversary(problem, found.policy).wide_search(3.0, 1000) <= found.cost * (
        1 + 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [62, 357, 389])
def test_a_rare_fault_is_tried_at_other_steps_and_from_other_modes(seed):
    problem = family(seed, "rare", *SIZES["rare"])
    found = mj.solve_robust(problem, 3.0)
    assert_consistent(problem, 3.0, found)
    worst = reference.Adversary(problem, found.policy).wide_search(3.0, 1000)
    assert max(worst, mj.worst_case(problem, found.policy, 3.0).cost) <= found.cost * (1 + 1e-3)


# In 15 and 55 the worst corner keeps the first modes apart. In 97 the polish exposes one.
@pytest.mark.parametrize("seed", [15, 55, 97])
def test_with_budget_to_spare_no_corner_of_the_ball_is_worse(seed):
    problem = family(seed)
    found = mj.solve_robust(problem, 1000.0)
    successors = np.reshape(list(itertools.product((0, 1), repeat=14)), (-1, 7, 2))
    costs, _ = reference.Adversary(problem, found.policy).costs_and_gradients(np.eye(2)[successors])
    assert_allclose(found.cost, costs.max(), rtol=1e-7)


@given(seeds, strategies.sampled_from([1e-6, 0.1, 3.0, 10.0, 1000.0]))
def test_results_are_consistent_at_any_budget(seed, delta):
    problem = family(seed)
    assert_consistent(problem, delta, mj.solve_robust(problem, delta))


def test_scipy_finds_no_better_policy_against_the_tied_chains():
    """Their highest cost bounds any policy's worst case from below."""
    problem, delta, _ = cases.robust_case("no_saddle")
    found = mj.solve_robust(problem, delta)
    tied = np.asarray(found.chains)[found.weights > 0]
    nominal = mj.solve(problem).policy
    start, unravel = ravel_pytree((nominal.gain, nominal.offset))

    def room(x):
        adversary = reference.Adversary(problem, mj.Policy(*unravel(x[1:])))
        return x[0] - adversary.costs_and_gradients(tied)[0] / found.cost

    limit = {"type": "ineq", "fun": room}
    peer = optimize.minimize(lambda x: x[0], np.append(2, start), constraints=limit, tol=1e-9)
    assert 1 - 1e-7 <= peer.fun <= 1 + 1e-3


@pytest.mark.slow
def test_ordinary_random_systems_converge_under_vmap():
    batch = jax.vmap(mj.random_problem)(jax.random.split(jax.random.key(0), 300))

    def compare(problem):
        return mj.solve_robust(problem, 3.0), mj.worst_case(
            problem, mj.solve(problem).policy, 3.0
        ).cost

    found, nominal_worst = jax.jit(jax.vmap(compare))(batch)
    assert found.success.mean() >= 0.99
    assert (found.cost <= nominal_worst * (1 + 1e-9)).all()
    first = mj.solve_robust(jax.tree.map(lambda leaf: leaf[0], batch), 3.0)
    assert_allclose(found.policy.gain[0], first.policy.gain, atol=1e-8)


@pytest.mark.slow
def test_time_varying_discounted_problems():
    for seed in range(10):
        problem, _ = general(seed)
        found = mj.solve_robust(problem, 2.0)
        assert_consistent(problem, 2.0, found)
        assert reference.Adversary(problem, found.policy).wide_search(2.0, 200) <= found.cost * (
            1 + 1e-6
        )


@pytest.mark.slow
def test_row_budgets():
    problem, _, _ = cases.robust_case("no_saddle")
    radii = np.tile([0.3, 0.2], (7, 1))
    found = mj.solve_robust(problem, mj.RowBudget(radii[0]))
    adversary = reference.Adversary(problem, found.policy)
    assert found.success
    assert (adversary.kl(found.chain) <= radii + 1e-12).all()
    assert_allclose(adversary.slsqp(radii, starts=10), found.cost, rtol=1e-6)
    assert found.cost < reference.Adversary(problem, mj.solve(problem).policy).slsqp(
        radii, starts=3
    )


def test_no_budget_gives_solve():
    problem = family(0)
    found, wanted = mj.solve_robust(problem, 0), mj.solve(problem)
    assert found.success
    assert_allclose([found.cost, found.nominal_cost, found.lower_bound], wanted.cost, rtol=1e-13)
    assert_allclose(found.policy.gain, wanted.policy.gain, atol=1e-12)
    assert_allclose(found.policy.offset, wanted.policy.offset, atol=1e-12)


@pytest.mark.parametrize("max_steps", [0, 1, 3])
def test_out_of_steps_it_says_so_and_is_no_worse_than_the_nominal_policy(max_steps):
    problem, delta, wanted = cases.robust_case("no_saddle")
    found = mj.solve_robust(problem, delta, max_steps=max_steps)
    assert found.status == mj.Status.MAX_STEPS
    assert found.cost <= wanted["nominal_policy_worst_cost"] * (1 + 1e-7)
    assert_allclose(found.cost, mj.worst_case(problem, found.policy, delta).cost, rtol=1e-6)


@pytest.mark.slow
def test_too_few_slots_is_a_stall_and_not_a_success():
    problem, delta, wanted = cases.robust_case("slack")
    found = mj.solve_robust(problem, delta, slots=4)
    assert found.status in (mj.Status.STALLED, mj.Status.MAX_STEPS)
    assert wanted["minimax_cost"] < found.cost < wanted["nominal_policy_worst_cost"]
    assert_allclose(found.cost, mj.worst_case(problem, found.policy, delta).cost, rtol=1e-6)


@pytest.mark.slow
def test_failures_name_their_cause():
    problem = family(0)
    for bad, status in [
        (problem.replace(cost=mj.Cost(np.diag([1, -1e3]), 0.1)), mj.Status.UNBOUNDED),
        (eqx.tree_at(lambda p: p.chain, problem, 2 * problem.chain), mj.Status.INVALID_CHAIN),
        (
            eqx.tree_at(lambda p: p.initial.mean, problem, jnp.full((1, 2), 1e200)),
            mj.Status.OVERFLOW,
        ),
    ]:
        found = mj.solve_robust(bad, 3.0)
        assert found.status == status
        assert all(
            np.isnan(x).all() for x in jax.tree.leaves(eqx.filter(found, eqx.is_inexact_array))
        )
    with pytest.raises(ValueError, match="the limit is"):
        mj.solve_robust(problem.replace(horizon=10**6), 3.0)


@pytest.mark.slow
def test_a_warm_start_reaches_the_same_answer_in_fewer_steps():
    problem, delta, _ = cases.robust_case("flat_ridge")
    earlier, cold = mj.solve_robust(problem, 1.02 * delta), mj.solve_robust(problem, delta)
    warm = mj.solve_robust(problem, delta, init=earlier)
    assert_consistent(problem, delta, warm)
    assert_allclose(warm.cost, cold.cost, rtol=1e-10)
    assert warm.steps < cold.steps


def test_a_useless_warm_start_does_no_harm():
    problem, delta, wanted = cases.robust_case("no_saddle")
    failed = mj.solve_robust(eqx.tree_at(lambda p: p.chain, problem, 2 * problem.chain), delta)
    for init in (failed, mj.solve_robust(*cases.robust_case("slack")[:2])):
        assert_allclose(
            mj.solve_robust(problem, delta, init).cost, wanted["minimax_cost"], rtol=1e-7
        )
    with pytest.raises(ValueError, match="init has gains of shape"):
        mj.solve_robust(problem.replace(horizon=8), delta, failed)


@pytest.mark.slow
def test_a_singular_covariance_that_rounding_left_indefinite():
    problem = wild(3, 1, 3, 2, 30)
    assert np.linalg.eigvalsh(problem.initial.cov).min() < 0
    found = mj.solve_robust(problem, 1.0)
    assert found.success
    assert_allclose(found.cost, mj.solve(problem).cost, rtol=1e-9)
