"""Across shapes, units, sparse chains and both precisions, a success is finite and right."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import mjls_jax as mj
from mjls_jax import lmdp, mixtures
from tests import reference
from tests.cases import marked
from tests.systems import covariances, sparse_chain, wild

SHAPES = [(2, 2, 1, 7), (1, 3, 2, 30), (3, 1, 2, 12), (4, 5, 2, 10), (3, 3, 1, 25)]
ACCURACY = {True: 1e-6, False: 1e-3}


def succeeded(result):
    floats = [leaf for leaf in jax.tree.leaves(result) if leaf.dtype.kind == "f"]
    assert not result.success or not any(np.isnan(leaf).any() for leaf in floats)
    return bool(result.success)


def nominal(seed, shape, rtol):
    problem = wild(seed, *shape)
    found = mj.solve(problem)
    if not succeeded(found):
        return False
    least = reference.cost_under(problem.chain, problem, reference.riccati(problem))
    attained = reference.cost_under(problem.chain, problem, found.policy)
    assert_allclose([found.cost, attained, mj.evaluate(problem, found.policy).cost], least, rtol)
    return True


def limited_step(seed, shape, rtol):
    problem, epsilon = wild(seed, *shape), 10 ** np.random.default_rng(seed).uniform(-2, 2)
    std = np.abs(problem.dynamics.A).max() / (1 + np.abs(problem.dynamics.B).max())
    found = mj.policy_step(problem, mj.Policy.gaussian(problem, std), epsilon)
    if not succeeded(found):
        return False
    assert_allclose(found.cost, reference.cost_under(problem.chain, problem, found.policy), rtol)
    assert found.kl <= epsilon * (1 + rtol)
    assert found.alpha == 0 or found.kl >= epsilon * (1 - 10 * rtol)
    return True


def check_worst(found, problem, policy, delta, rtol):
    adversary = reference.Adversary(problem, policy)
    assert adversary.kl(np.asarray(found.chain, float)).sum() <= delta + rtol / 100 * (1 + delta)
    assert_allclose(found.cost, reference.cost_under(found.chain, problem, policy), rtol)
    assert adversary.wide_search(delta, starts=200, steps=30) <= found.cost * (1 + 1e-3)


def worst_case(seed, shape, rtol):
    problem, delta = wild(seed, *shape), 10 ** np.random.default_rng(seed).uniform(-2, 1)
    policy = mj.solve(problem).policy
    found = mj.worst_case(problem, policy, delta)
    if succeeded(found):
        check_worst(found, problem, policy, delta, rtol)
    return found.success


def robust(seed, shape, rtol):
    problem, delta = wild(seed, *shape), 10 ** np.random.default_rng(seed).uniform(-2, 1)
    found = mj.solve_robust(problem, delta)
    if not succeeded(found):
        return False
    check_worst(found, problem, found.policy, delta, rtol)
    known = problem.replace(chain=found.lower_chain)
    bound = reference.cost_under(known.chain, known, reference.riccati(known))
    assert_allclose(found.lower_bound, bound, 10 * rtol)
    return True


def stationary(seed, shape, rtol):
    problem = wild(seed, *shape[:3], 1)
    dynamics, chain = problem.dynamics, problem.chain[0]
    found = mj.solve_stationary(dynamics, chain, problem.cost, problem.discount)
    if not succeeded(found):
        return False
    matrices = (np.asarray(x[0], float) for x in (dynamics.A, dynamics.B, found.policy.gain))
    radius = problem.discount * reference.growth(*matrices, chain)
    assert_allclose(found.radius, radius, 10 * rtol, atol=10 * rtol)
    if radius < 0.95:  # so that 600 steps are as good as for ever
        endless = problem.replace(horizon=600)
        best = reference.riccati(endless)
        best.gain, best.offset = best.gain[:1], best.offset[:1]
        costs = [reference.cost_under(chain, endless, policy) for policy in (found.policy, best)]
        assert_allclose(*costs, rtol)
    return True


def forecast(seed, shape, rtol):
    problem = wild(seed, *shape)
    policy = mj.solve(problem).policy
    found = mixtures.forecast(problem, policy, 4)
    if succeeded(found):
        assert_allclose(found.cost, reference.cost_under(problem.chain, problem, policy), rtol)
    return found.success


def tilt(seed, shape, rtol):
    rng, (_, states, _, count) = np.random.default_rng(seed), shape
    unit, epsilon = 10 ** rng.uniform(-2, 2, states), 10 ** rng.uniform(-3, 1)
    means = unit * rng.normal(size=(count, states)) * 10 ** rng.uniform(-1, 1)
    covs = covariances(rng, count, states) * np.outer(unit, unit)
    old = mixtures.Mixture(sparse_chain(rng, count)[0], means, covs)
    matrix = 10 ** rng.uniform(-6, 6) * covariances(rng, states) / np.outer(unit, unit)
    found = mixtures.tilt(old, mj.Quadratic(matrix), epsilon=epsilon, optimistic=seed % 2 == 1)
    if not succeeded(found):
        return False
    weights, means, covs = (np.asarray(x, float) for x in jax.tree.leaves(found.mixture))
    live = weights > 0
    ratio, shift = np.linalg.solve(old.covs[live], covs[live]), (means - old.means)[live]
    kls = np.einsum("ki,ki->k", shift, np.linalg.solve(old.covs[live], shift[..., None])[..., 0])
    kls += np.trace(ratio, axis1=1, axis2=2) - states - np.linalg.slogdet(ratio)[1]
    kl = special.kl_div(weights, np.asarray(old.weights, float)).sum() + weights[live] @ kls / 2
    assert_allclose(kl, found.kl, rtol, atol=rtol / 100)
    if found.alpha > 0:
        assert_allclose(kl, epsilon, rtol, atol=rtol / 100)
    else:  # KL may be left over only once the cost is as good as its infimum, 0
        before = np.sum(matrix * (old.cov + np.outer(old.mean, old.mean)))
        assert kl < epsilon
        assert found.cost < rtol * before
    second = covs + means[:, :, None] * means[:, None]
    assert_allclose(found.cost, np.einsum("k,kij,ij", weights, second, matrix), rtol)
    return True


def bellman(seed, shape, rtol):
    rng, size = np.random.default_rng(seed), 2 * shape[-1]
    passive = sparse_chain(rng, size) * (rng.uniform(size=(size, size)) < rng.uniform(0.1, 1))
    passive[np.arange(size), rng.integers(size, size=size)] += 0.1
    passive /= passive.sum(1, keepdims=True)
    cost, risk = 10 ** rng.uniform(-3, 2) * rng.uniform(size=size), rng.choice([0, 0, -2, 0.5, 0.9])
    terminal = np.arange(size) < 1 + seed % 3
    problem = lmdp.AverageCost(passive, cost, risk)
    if seed % 2:
        problem = lmdp.FirstExit(passive, cost, terminal, cost, risk)
    found = lmdp.solve(problem)
    if not succeeded(found):
        return False
    value, kappa = np.asarray(found.value, float), 1 - risk
    with np.errstate(divide="ignore"):
        backup = cost - special.logsumexp(np.log(passive) - kappa * value[None], 1) / kappa
    backup = np.where(terminal, cost, backup) if seed % 2 else backup - found.average_cost
    finite = np.isfinite(value)
    assert_allclose(value, backup, atol=rtol / 10 * (np.abs(value[finite]).max() + cost.max()))
    return True


CHECKS = [nominal, limited_step, worst_case, robust, stationary, forecast, tilt, bellman]


@pytest.mark.parametrize("check", marked(CHECKS, slow=[worst_case, robust]))
@pytest.mark.parametrize("double", marked([False, True], slow=[True]))
@pytest.mark.parametrize("shape", marked(SHAPES, slow=SHAPES[1:]), ids=str)
def test_a_success_is_right(shape, double, check):
    with jax.enable_x64(double):
        assert sum(bool(check(seed, shape, ACCURACY[double])) for seed in range(12)) >= 8
