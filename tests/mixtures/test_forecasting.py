import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose

import mjls_jax as mj
from mjls_jax.mixtures import forecast
from tests import reference
from tests.mixtures.reference import parts, robust_forward_pass
from tests.systems import family, general, mixture, seeds

PROBLEM, POLICY = general(0)


def assert_laws(found, wanted):
    mixtures = jax.device_get(found.mixtures)
    for t, z in np.ndindex(mixtures.weights.shape[:2]):
        for mine, theirs in zip(parts(mixtures[t, z]), wanted[t][z], strict=True):
            for a, b in zip(mine, theirs, strict=True):
                assert_allclose(a, b, rtol=1e-9, atol=1e-11)


def test_the_mixture_is_exact_while_it_fits_whatever_alpha():
    assert_laws(
        forecast(PROBLEM, POLICY, 16, alpha=0.1), robust_forward_pass(PROBLEM, POLICY, 16, None)
    )


@pytest.mark.parametrize("components", [1, 3])
@given(seed=seeds)
def test_without_reweighting_costs_and_moments_are_exact(seed, components):
    problem, policy = general(seed)
    found = forecast(problem, policy, components)
    wanted = reference.enumerate_paths(problem, policy)
    assert_allclose(found.step_costs, wanted.step_costs, rtol=1e-10)
    assert_allclose(found.cost, mj.evaluate(problem, policy).cost, rtol=1e-12)
    assert_allclose(found.moments.mean, wanted.mean, atol=1e-10)
    assert_allclose(found.mixtures.weights.sum(-1), wanted.modes, atol=1e-12)


@pytest.mark.parametrize(("lookahead", "optimistic"), [(None, False), (None, True), (1, False)])
def test_algorithm_two(lookahead, optimistic):
    whole = reference.terms(PROBLEM, POLICY)

    def exponent(t, z, mean, cov):
        """Minus or plus the cost of the next steps, summed over their paths, over α."""
        p = reference.terms(PROBLEM, POLICY)
        for name, value in vars(whole).items():
            if np.ndim(value) and name not in ("terminal", "mean", "cov", "modes"):
                setattr(p, name, value[t:])
        p.T, p.mean, p.cov, total = p.T - t, [mean] * p.Z, [cov] * p.Z, 0
        for rest in np.ndindex((p.Z,) * p.T):
            path = (z, *rest)
            chance = np.prod([p.chain[k, path[k], path[k + 1]] for k in range(p.T)])
            total += chance * reference.along(p, path)[2][: lookahead and lookahead + 1].sum()
        return (-1) ** optimistic * 0.9**t * total / 20

    found = forecast(PROBLEM, POLICY, 3, 20.0, optimistic, lookahead)
    assert_laws(found, robust_forward_pass(PROBLEM, POLICY, 3, exponent))


def test_the_cost_rises_as_alpha_falls_and_levels_off():
    costs = np.array([forecast(PROBLEM, POLICY, 3, a).cost for a in 10.0 ** np.arange(9, -10, -1)])
    assert_allclose(costs[0], mj.evaluate(PROBLEM, POLICY).cost, rtol=1e-6)
    assert (np.diff(costs) >= -1e-12 * costs[0]).all()
    assert costs[-1] > 1.05 * costs[0]
    assert_allclose(costs[-4:], costs[-1], rtol=1e-12)


@pytest.mark.slow
def test_gradients_with_a_point_start_and_zeros_in_the_chain():
    plain = family(0, "point")
    policy = mj.solve(plain).policy

    def cost(x):
        problem = plain.replace(
            chain=[[1 - x[0], x[0]], [0.0, 1.0]], initial=mj.Initial([x[1], 1.0], 0, [1, 0])
        )
        return forecast(problem, policy, 2, x[2]).cost

    x, derive = np.array([0.3, 2.0, 5.0]), jax.jit(jax.value_and_grad(cost))
    wanted = [(derive(x + h)[0] - derive(x - h)[0]) / 2e-4 for h in 1e-4 * np.eye(3)]
    assert_allclose(derive(x)[1], wanted, rtol=1e-5)


def test_a_start_keeps_its_components():
    start = mixture(0, count=3)
    problem = PROBLEM.replace(initial=mj.Initial.from_mixture(start))
    found = forecast(problem, POLICY, 3, start=start)
    assert_allclose(found.marginals[0].log_prob([1.0, 2.0]), start.log_prob([1.0, 2.0]))
    assert_allclose(found.cost, mj.evaluate(problem, POLICY).cost, rtol=1e-12)


def test_a_mixture_that_cannot_fit_is_refused():
    problem = family(0, horizon=50)
    with pytest.raises(ValueError, match="the limit is"):
        forecast(problem, mj.Policy([[0, 0]]), 2**50)


@pytest.mark.slow
def test_a_policy_step_measures_its_kl_under_the_given_forward_pass():
    robust = functools.partial(forecast, components=2, alpha=20.0)
    found = mj.policy_step(PROBLEM, POLICY, 1.0, forward=robust)
    moments, spent = robust(PROBLEM, found.policy).moments, 0
    new, old = (reference.terms(PROBLEM, policy) for policy in (found.policy, POLICY))
    for t, z in np.ndindex(new.T, new.Z):
        precision, change = np.linalg.inv(old.spread[t, z]), new.gain[t, z] - old.gain[t, z]
        miss = change @ moments.mean[t, z] + new.bias[t, z] - old.bias[t, z]
        spread = new.spread[t, z] + change @ moments.cov[t, z] @ change.T + np.outer(miss, miss)
        log_ratio = np.linalg.slogdet(precision @ new.spread[t, z])[1]
        spent += moments.modes[t, z] * (np.trace(precision @ spread) - 2 - log_ratio) / 2
    assert_allclose([spent, found.kl], 1, rtol=1e-9)
    assert_allclose(found.cost, mj.evaluate(PROBLEM, found.policy).cost, rtol=1e-12)
    with jax.no_tracing(True):
        mj.policy_step(PROBLEM, POLICY, 1.0, forward=functools.partial(robust, alpha=5.0))


@pytest.mark.slow
def test_guided_search_reaches_the_same_optimum_with_either_forward_pass():
    robust = functools.partial(forecast, components=2, alpha=1.0)
    for problem in map(family, range(50)):
        start, least = mj.Policy.gaussian(problem), mj.solve(problem).cost
        for forward in (None, robust):
            found = mj.guided_search(problem, start, 5.0, 60, forward=forward)
            assert found.success
            assert_allclose(found.cost, least, rtol=1e-6)
