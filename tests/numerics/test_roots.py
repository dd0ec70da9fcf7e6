import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from scipy import optimize

from mjls_jax.numerics.dual import solve_dual
from mjls_jax.numerics.entropy import kl_divergence
from mjls_jax.numerics.fixed_point import find_fixed_point
from mjls_jax.numerics.simplex import minimise_on_simplex
from tests.systems import seeds


def dual_root(kl, budget, guess=1.0, max_steps=100):
    budget, guess, largest = jnp.asarray([budget, guess, 1e16])
    return solve_dual(kl, budget, guess, largest, tol=1e-12, max_steps=max_steps)


@pytest.mark.parametrize("budget", [1e-20, 1e-3, 1.0, 50.0])
def test_dual_takes_few_steps_and_never_overspends(budget):
    root = dual_root(lambda beta: jnp.log1p(beta**2), budget)
    assert root.converged
    assert root.steps <= 10
    assert budget * (1 - 2e-12) <= np.log1p(root.beta**2) <= budget * (1 + 1e-15)


def test_dual_reports_a_budget_that_cannot_be_spent():
    root = dual_root(lambda beta: jnp.tanh(beta**2), 2.0)
    assert root.slack
    assert root.alpha == 0


def test_dual_backs_away_from_where_the_kl_does_not_exist():
    root = dual_root(lambda beta: -jnp.log1p(-(beta**2)), 3.0, guess=1e6)
    assert_allclose(root.beta, np.sqrt(1 - np.exp(-3)), rtol=1e-11)


def test_dual_out_of_steps_stays_feasible():
    root = dual_root(lambda beta: jnp.log1p(beta**2), 1e-3, guess=1e8, max_steps=1)
    assert not root.converged
    assert np.log1p(root.beta**2) <= 1e-3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shift", [2.0**-k for k in (2, 4, 6, 9, 14, 20)])
def test_kl_survives_cancellation(dtype, shift):
    law, nominal = [0.25 + shift, 0.75 - shift], [0.25, 0.75]
    pairs = zip(map(decimal.Decimal, law), map(decimal.Decimal, nominal), strict=True)
    exact = float(sum(p * (p / q).ln() for p, q in pairs))
    found = kl_divergence(jnp.asarray(law, dtype), jnp.asarray(nominal, dtype))
    assert_allclose(found, exact, rtol=200 * np.finfo(dtype).eps)


simplex = jax.jit(minimise_on_simplex)


@given(seeds)
def test_simplex_programme_matches_scipy_with_duplicates_and_padding(seed):
    rng = np.random.default_rng(seed)
    gradients, reward = rng.normal(size=(8, 3)), rng.normal(size=8)
    gradients[1], reward[1], reward[7] = gradients[0], reward[0], 100
    gram, allowed = gradients @ gradients.T, np.arange(8) < 7

    def objective(w):
        return w @ gram @ w / 2 - reward @ w

    weights = np.asarray(simplex(gram, reward, allowed, np.eye(8)[0], 1e-15, 1e-14))
    peer = optimize.minimize(
        objective,
        allowed / 7,
        bounds=[(0, float(a)) for a in allowed],
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-13,
    )
    assert weights.min() >= 0
    assert weights[7] == 0
    assert_allclose(weights.sum(), 1)
    assert objective(weights) <= peer.fun + 1e-9


def test_anderson_solves_a_map_whose_plain_iteration_diverges():
    rng = np.random.default_rng(0)
    matrix, offset = 3 * rng.normal(size=(6, 6)), rng.normal(size=6)
    point, error = find_fixed_point(lambda x: jnp.dot(matrix, x) + offset, jnp.zeros(6), 1e-11, 50)
    assert error <= 1e-11
    assert_allclose(point, np.linalg.solve(np.eye(6) - matrix, offset), atol=1e-9)
