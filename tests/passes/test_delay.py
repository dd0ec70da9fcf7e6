"""A policy that sees the mode a step late, against sums over every sequence of modes."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import mjls_jax as mj
from tests import reference
from tests.systems import general

PLAIN, POLICY = general(0, actions=1, horizon=3)
PROBLEM = PLAIN.replace(initial=mj.Initial([1, -1], 0.2, [0.3, 0.7]), mode_delay=1)
PATHS = np.array(list(itertools.product(range(2), repeat=4)))


def each_path(policy, centre=None):
    """Means, covariances, step costs and KLs."""

    def seen_late(policy, path):
        p = reference.terms(PROBLEM, policy)
        for name in ("gain", "bias", "spread"):
            setattr(p, name, getattr(p, name)[range(3), [0, *path[:2]]][:, None].repeat(2, 1))
        return p

    rows = [
        reference.along(seen_late(policy, x), x, centre and seen_late(centre, x)) for x in PATHS
    ]
    return list(map(np.array, zip(*rows, strict=True)))


def chances(chain=PROBLEM.chain):
    return np.array([0.3, 0.7])[PATHS[:, 0]] * np.asarray(chain)[
        range(3), PATHS[:, :-1], PATHS[:, 1:]
    ].prod(1)


def test_evaluation_and_simulation():
    means, _, costs, _ = each_path(POLICY)
    found = mj.evaluate(PROBLEM, POLICY)
    assert_allclose(found.step_costs, chances() @ costs, rtol=1e-11)
    given = chances() * (PATHS[:, 2] == 1)
    assert_allclose(found.moments.mean[2, 1], given @ means[:, 2] / given.sum(), rtol=1e-11)
    assert_allclose(
        found.value.expectation(np.array([1.0, -1]), 0.2 * np.eye(2))[0], found.cost, rtol=1e-11
    )
    assert_allclose(mj.evaluate(PROBLEM, POLICY, PATHS[11]).step_costs, costs[11], rtol=1e-11)
    drawn = mj.simulate(jax.random.key(0), PROBLEM, POLICY, 100_000).costs
    assert abs(drawn.mean() - found.cost) < 4 * drawn.std() / 100_000**0.5


def test_the_optimum_equals_scipys_and_is_worse_than_with_a_known_mode():
    def cost(x):
        x = x.reshape(3, 2, 1, 3)
        return float(mj.evaluate(PROBLEM, mj.Policy(x[..., :2], x[..., 2], POLICY.cov * 0)).cost)

    found = mj.solve(PROBLEM)
    assert_allclose(found.cost, optimize.minimize(cost, np.zeros(18)).fun, rtol=1e-8)
    assert_allclose(found.cost, chances() @ each_path(found.policy)[2].sum(1), rtol=1e-11)
    assert found.cost > mj.solve(PROBLEM.replace(mode_delay=0)).cost


def test_a_policy_step_spends_its_kl():
    found = mj.policy_step(PROBLEM, POLICY, 0.5)
    _, _, costs, kls = each_path(found.policy, POLICY)
    assert_allclose([chances() @ kls, chances() @ costs.sum(1)], [0.5, found.cost], rtol=1e-9)


def worst_by_scipy(policy, delta):
    costs = each_path(policy)[2].sum(1)

    def chain(x):
        return special.softmax(np.log(PROBLEM.chain) + x.reshape(3, 2, 2), axis=-1)

    within = {
        "type": "ineq",
        "fun": lambda x: delta - special.rel_entr(chain(x), PROBLEM.chain).sum(),
    }
    starts = np.random.default_rng(0).normal(size=(8, 12))
    runs = [
        optimize.minimize(
            lambda x: -chances(chain(x)) @ costs / costs.mean(), x, constraints=within, tol=1e-13
        )
        for x in starts
    ]
    return -costs.mean() * min(run.fun for run in runs if run.success)


@pytest.mark.slow
def test_the_robust_policy_and_its_worst_case():
    found = mj.solve_robust(PROBLEM, 0.5)
    assert found.success
    assert_allclose(mj.chain_kl(found.chain, PROBLEM.chain), 0.5, rtol=1e-8)
    assert_allclose(
        found.cost, chances(found.chain) @ each_path(found.policy)[2].sum(1), rtol=1e-10
    )
    assert_allclose(found.cost, worst_by_scipy(found.policy, 0.5), rtol=1e-7)
    assert_allclose(
        found.lower_bound, mj.solve(PROBLEM.replace(chain=found.lower_chain)).cost, rtol=1e-8
    )
    assert found.gap < 1e-6 * found.cost


@pytest.mark.slow
def test_row_budgets_warm_starts_the_alternation_and_gradients():
    budget = mj.RowBudget([0.05, 0.1])
    assert_allclose(mj.worst_case(PROBLEM, POLICY, budget).kl, [[0.05, 0.1]] * 3, rtol=1e-8)
    found = mj.solve_robust(PROBLEM, 0.5)
    assert_allclose(mj.solve_robust(PROBLEM, 0.5, found).cost, found.cost, rtol=1e-7)
    assert_allclose(mj.alternate(PROBLEM, POLICY, 0.5, 3.0, 40).cost, found.cost, rtol=1e-4)

    def cost(first):
        initial = mj.Initial([1, -1], 0.2, [first, 1 - first])
        return mj.solve_robust(PROBLEM.replace(initial=initial), 0.5).cost

    assert_allclose(jax.grad(cost)(0.3), (cost(0.3 + 1e-5) - cost(0.3 - 1e-5)) / 2e-5, rtol=1e-5)


def test_bad_delays_are_refused():
    with pytest.raises(ValueError, match="must be a static 0 or 1"):
        PROBLEM.replace(mode_delay=2)
    with pytest.raises(ValueError, match="may not vary by mode"):
        PLAIN.replace(mode_delay=1)
