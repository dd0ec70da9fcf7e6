import jax
import numpy as np
import pytest
from hypothesis import given
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import linalg

import mjls_jax as mj
from tests import cases, reference
from tests.systems import covariances, general, seeds


@pytest.mark.parametrize(
    ("states", "actions", "discount"), [(1, 1, 1), (3, 2, 0.9), (2, 5, 1), (12, 4, 1)]
)
def test_one_mode_equals_scipys_riccati_solution(states, actions, discount):
    rng = np.random.default_rng(states)
    A, B = rng.normal(size=(states, states)) / states**0.5, rng.normal(size=(states, actions))
    weight = covariances(rng, states + actions)
    Q, R, cross = weight[:states, :states], weight[states:, states:], weight[:states, states:]
    cost = mj.Cost(Q, R, cross=cross)
    found = mj.solve(mj.Problem(mj.Dynamics(A, B), [[1]], cost, mj.Initial(1), 400, discount))

    A, B = discount**0.5 * A, discount**0.5 * B
    value = linalg.solve_discrete_are(A, B, Q, R, s=cross)
    gain = -np.linalg.solve(R + B.T @ value @ B, B.T @ value @ A + cross.T)
    assert_allclose(found.value.matrix[0, 0], value, atol=1e-10)
    assert_allclose(found.policy.gain[0, 0], gain, atol=1e-10)


def test_samuelson_reaches_its_published_stationary_solution():
    found = mj.solve(mj.examples.samuelson(horizon=200))
    assert_allclose(found.value.matrix[0], cases.SAMUELSON_VALUE, rtol=0, atol=1e-6)
    assert_allclose(found.policy.gain[0], cases.SAMUELSON_GAIN, rtol=0, atol=1e-7)


@given(seeds)
def test_the_enumerated_cost_is_least_at_the_solution(seed):
    problem, _ = general(seed)
    found = mj.solve(problem)
    assert_allclose(reference.enumerate_paths(problem, found.policy).cost, found.cost, rtol=1e-10)

    flat, unravel = ravel_pytree((found.policy.gain, found.policy.offset))
    nudge = 1e-4 * np.random.default_rng(seed).normal(size=flat.shape)
    up, down = (
        reference.enumerate_paths(problem, mj.Policy(*unravel(flat + step))).cost - found.cost
        for step in (nudge, -nudge)
    )
    assert up > 0
    assert_allclose(up, down, rtol=0.01)


def test_an_unreachable_mode_gets_the_policy_it_would_need():
    problem, _ = general(0)
    policies = [
        mj.solve(problem.replace(chain=np.eye(2), initial=mj.Initial(1, 0, modes))).policy
        for modes in ([1, 0], [0, 1])
    ]
    assert_allclose(policies[0].gain, policies[1].gain)


def planar(A, B, Q=1.0, R=1.0, horizon=2000):
    return mj.Problem(mj.Dynamics(A, B), 1, mj.Cost(Q, R), mj.Initial([1, 1]), horizon)


TURN = np.array([[0.6, -0.8], [0.8, 0.6]])
UNSTABILISABLE = np.diag([3, 0.5]), np.array([[0], [1.0]])


@pytest.mark.parametrize(
    ("problem", "status", "words"),
    [
        (planar(*UNSTABILISABLE), mj.Status.OVERFLOW, "cannot be stabilised"),
        (
            planar(TURN @ UNSTABILISABLE[0] @ TURN.T, TURN @ UNSTABILISABLE[1]),
            mj.Status.SINGULAR,
            "cannot be stabilised",
        ),
        (planar(np.eye(2), [[0], [1]], Q=np.diag([1, -5])), mj.Status.UNBOUNDED, "unbounded below"),
        (planar(np.eye(2) / 2, [[0], [0]], R=0), mj.Status.SINGULAR, "not unique"),
    ],
)
def test_a_failure_says_which_kind_it_is(problem, status, words):
    found = mj.solve(problem)
    assert found.status == status
    assert words in repr(found)
    assert all(np.isnan(x).all() for x in jax.tree.leaves((found.cost, found.policy, found.value)))
