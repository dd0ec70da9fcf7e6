"""A scalar plant with two modes, whose worst fixed chain lies on a grid over the two rows."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import mjls_jax as mj
from tests.reference import growth

CHAIN, R = np.array([[0.9, 0.1], [0.7, 0.3]]), 1.0


def ball(radius):
    def ends(row):
        def excess(p):
            return special.rel_entr([1 - p, p], row).sum() - radius

        return [
            end if excess(end) < 0 else optimize.brentq(excess, end, row[1], xtol=1e-15)
            for end in (0, 1)
        ]

    rows = (np.linspace(*ends(row), 5) for row in CHAIN)
    return np.array([[[1 - p, p], [1 - q, q]] for p, q in itertools.product(*rows)])


def worst(A, B, gains, chains, discount, delay):
    """The highest average cost or, if discounted, total from N(0, 1), for unit noise."""
    F = A[None] + B[None] * gains[:, None] if delay else (A + B * gains)[:, None]
    costs = []
    for chain in chains:
        carried = discount * chain * F**2
        if np.abs(np.linalg.eigvals(carried)).max() >= 1:
            return 1e9
        X = np.linalg.solve(np.eye(2) - carried, 1 + R * gains**2)
        if discount == 1:
            costs.append(np.array([chain[1, 0], chain[0, 1]]) @ X / (chain[1, 0] + chain[0, 1]))
        else:
            costs.append(
                np.mean(X + np.linalg.solve(np.eye(2) - discount * chain, discount * chain @ X))
            )
    return max(costs)


def solve(A, B, radius, discount=1.0, delay=0):
    dynamics = mj.Dynamics(A.reshape(2, 1, 1), B.reshape(2, 1, 1), noise=1)
    return mj.solve_stationary(
        dynamics, CHAIN, mj.Cost(1, R), discount, mj.RowBudget(radius), mode_delay=delay
    )


@pytest.mark.parametrize(
    ("A", "B", "radius", "discount", "delay"),
    [
        ([1.2, 1.2], [1, 0], 0.1, 1.0, 0),
        ([1.3, -0.9], [1, 0.3], 0.2, 0.9, 0),
        pytest.param([1.2, 1.2], [1, 0], 0.1, 1.0, 1, marks=pytest.mark.slow),
        pytest.param([1.1, 1.1], [1, 0.2], 1.0, 1.0, 1, marks=pytest.mark.slow),
        pytest.param([1.5, 0.3], [1, 1], 1.1, 1.0, 1, marks=pytest.mark.slow),
    ],
)
def test_it_equals_a_direct_min_max(A, B, radius, discount, delay):
    A, B, chains = np.array(A), np.array(B), ball(radius)
    found = solve(A, B, radius, discount, delay)
    assert found.success
    gains = np.asarray(found.policy.gain).ravel()
    assert_allclose(found.cost, worst(A, B, gains, chains, discount, delay), rtol=1e-7)
    options = {"xatol": 1e-9, "fatol": 1e-11}
    best = optimize.minimize(
        lambda gains: worst(A, B, gains, chains, discount, delay),
        0.97 * gains,
        method="Nelder-Mead",
        options=options,
    )
    assert found.cost <= best.fun * (1 + 1e-7)
    radii = [growth(*(x.reshape(2, 1, 1) for x in (A, B, gains)), chain, delay) for chain in chains]
    assert_allclose(found.radius, discount * max(radii), rtol=1e-7)


def test_a_ball_that_holds_a_hopeless_chain_says_so():
    assert solve(np.array([1.2, 1.2]), np.array([1, 0]), 0.5).status == mj.Status.UNSTABILISABLE


@pytest.mark.slow
def test_gradients_in_the_radius():
    def outputs(radius):
        found = solve(np.array([1.2, 1.2]), np.array([1.0, 0]), radius)
        return found.average_cost + found.policy.gain.sum() + found.radius

    assert_allclose(
        jax.grad(outputs)(0.1), (outputs(0.1 + 1e-5) - outputs(0.1 - 1e-5)) / 2e-5, rtol=1e-5
    )


@pytest.mark.slow
def test_a_first_policy_that_is_unstable_in_the_ball_is_led_to_a_stable_one():
    A = np.array([[[0, 1], [0.7, 0.7]], [[1.6, -1.2], [-0.6, -1.3]]])
    B = np.array([[[-0.1], [1]], [[0], [0.5]]])
    dynamics = mj.Dynamics(A, B, noise=1)
    found = mj.solve_stationary(dynamics, CHAIN, mj.Cost(1, 1), budget=mj.RowBudget(1.0))
    assert found.success
    widest = max(growth(A, B, found.policy.gain[0], chain) for chain in ball(1.0))
    assert widest <= found.radius * (1 + 1e-6) < 1
