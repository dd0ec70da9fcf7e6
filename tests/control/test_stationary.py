import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from scipy import integrate, linalg

import mjls_jax as mj
from tests import cases
from tests.reference import growth
from tests.systems import family, general, seeds


def steady(seed):
    """Dynamics, a chain and a cost with every kind of term, and a problem of them."""
    problem = general(seed)[0]
    dynamics, cost = (
        jax.tree.map(lambda leaf: leaf[0], part) for part in (problem.dynamics, problem.cost)
    )
    return (dynamics, problem.chain[0], cost), lambda **changes: problem.replace(
        dynamics=dynamics,
        chain=problem.chain[0],
        cost=cost,
        initial=mj.Initial([1, 2]),
        horizon=400,
        **changes,
    )


@pytest.mark.parametrize("name", cases.QUANTECON)
def test_quantecons_cases(name):
    case = {key: np.array(value) for key, value in cases.QUANTECON[name].items()}
    dynamics = mj.Dynamics(case["A"], case["B"], noise=case["C"] @ case["C"].mT)
    cost = mj.Cost(case["Q"], case["R"], cross=case["N"].mT)
    found = mj.solve_stationary(dynamics, case["transition"], cost, case["discount"])
    assert found.success
    for mine, key in (
        (found.value.matrix, "X"),
        (found.policy.gain[0], "K"),
        (found.value.constant, "d"),
    ):
        assert_allclose(mine, case[key], rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("double", [True, False])
def test_samuelson(double):
    with jax.enable_x64(double):
        problem = mj.examples.samuelson()
        found = mj.solve_stationary(problem.dynamics, problem.chain, problem.cost)
    assert_allclose(found.value.matrix, cases.SAMUELSON_VALUE, atol=1e-6 if double else 1e-3)
    assert_allclose(found.policy.gain[0], cases.SAMUELSON_GAIN, atol=1e-7 if double else 1e-4)


@pytest.mark.parametrize("delay", [0, 1])
@given(seed=seeds)
def test_it_is_the_limit_of_a_long_horizon(seed, delay):
    model, problem = steady(seed)
    for discount in (0.9, 0.9999, 1.0):
        found = mj.solve_stationary(*model, discount, mode_delay=delay)
        long = mj.solve(problem(discount=discount, mode_delay=delay))
        if found.status == mj.Status.UNSTABILISABLE:
            assert not long.cost < 1e5
        elif found.radius < 0.9:
            assert found.success
            assert_allclose(found.policy.offset[0], long.policy.offset[1], rtol=1e-7, atol=1e-9)
            values, mine = long.value([1.0, 2.0]), found.value([1.0, 2.0])
            assert_allclose(np.diff(mine), np.diff(values[1]), rtol=1e-7)
            if discount == 0.9:
                assert_allclose(mine, values[1], rtol=1e-8)
            if discount == 1:
                assert_allclose(found.average_cost, values[1] - values[2], rtol=1e-8)
            wanted = growth(model[0].A, model[0].B, found.policy.gain[0], model[1], delay)
            assert_allclose(found.radius, discount * wanted, rtol=1e-9)


# From a seminar by A. N. Vargas at BCAM: stable modes that are unstable together, and the reverse.
@pytest.mark.parametrize(
    ("A", "stay", "radius"),
    [
        ([[[0, 2], [0, 0.5]], [[0.5, 0], [2, 0]]], 0.5, 2.125),
        ([[[2, 1], [0, 0]], [[0, 1], [0, 2]]], 0.1, 0.4),
    ],
)
def test_known_radii(A, stay, radius):
    chain = [[stay, 1 - stay], [1 - stay, stay]]
    assert_allclose(mj.stability_radius(mj.Dynamics(A, 0), chain), radius, atol=1e-9)


def test_a_late_mode_destabilises_gains_designed_for_a_known_one():
    problem = mj.examples.packet_loss()
    model = problem.dynamics, problem.chain
    known = mj.solve_stationary(*model, problem.cost).policy
    radii = [mj.stability_radius(*model, known, mode_delay=delay) for delay in (0, 1)]
    assert_allclose(radii, [0.45, 1.15], atol=0.01)
    assert mj.solve_stationary(*model, problem.cost, mode_delay=1).radius < 0.5


def test_failures_say_why_and_stay_apart_in_a_batch():
    def solve(A, B, R):
        return mj.solve_stationary(mj.Dynamics(A, B, noise=1), 1, mj.Cost(1, R))

    found = jax.vmap(solve)(*np.array([[1.1, 0, 1], [1, 0, 1], [1, 1e-3, 1], [np.nan, 1, 1]]).T)
    assert found.status.tolist() == [mj.Status.UNSTABILISABLE] * 2 + [0, mj.Status.INVALID_DYNAMICS]
    assert_allclose(
        found.average_cost[2], linalg.solve_discrete_are(1, 1e-3, 1, 1)[0, 0], rtol=1e-9
    )
    problem = general(0)[0]
    with pytest.raises(ValueError, match="may not vary in time"):
        mj.solve_stationary(problem.dynamics, problem.chain[0], mj.Cost(1, 1))


@pytest.mark.parametrize("states", [2, pytest.param(18, marks=pytest.mark.slow)])
def test_gradients(states):
    problem = family(3, states=states, actions=states // 2)
    rng = np.random.default_rng(0)
    turn = rng.normal(size=problem.dynamics.A.shape)

    def outputs(x):
        dynamics = mj.Dynamics(problem.dynamics.A + x[0] * turn, problem.dynamics.B, 0.3, 0.1)
        found = mj.solve_stationary(
            dynamics, [[1 - x[1], x[1]], [0.4, 0.6]], mj.Cost(1, x[2]), x[3]
        )
        return (
            found.radius
            + found.average_cost
            + found.policy.offset.sum()
            + found.value(jnp.ones(states))[0]
        )

    x, derive = np.array([0, 0.3, 0.5, 0.95]), jax.jit(jax.value_and_grad(outputs))
    wanted = [(derive(x + h)[0] - derive(x - h)[0]) / 2e-6 for h in 1e-6 * np.eye(4)]
    assert_allclose(derive(x)[1], wanted, rtol=1e-5)


def test_a_large_system_needs_no_matrix():
    problem = family(0, states=20, actions=6, horizon=300)
    found = mj.solve_stationary(problem.dynamics, problem.chain, problem.cost)
    assert found.success
    assert_allclose(found.policy.gain[0], mj.solve(problem).policy.gain[0], atol=1e-9)
    A, B = problem.dynamics.A[0], problem.dynamics.B[0]
    assert_allclose(found.radius, growth(A, B, found.policy.gain[0], problem.chain[0]), rtol=1e-8)


@pytest.mark.parametrize("stiffness", [1, 1e4])
def test_exact_discretisation_against_quadrature(stiffness):
    A = np.array([[[0, 1], [0, 0]], [[-stiffness, 1], [2, -3]]])
    B, noise = np.array([[0.5], [1]]), np.diag([0.0, 2.0])
    found = mj.Dynamics.from_continuous(A, B, 0.7, offset=[1, 2], noise=noise)

    def integral(term):
        return integrate.quad_vec(
            lambda t: term(linalg.expm(A * t)), 0, 0.7, epsabs=1e-14, points=[1e-3, 1e-2]
        )[0]

    assert_allclose(found.A, linalg.expm(0.7 * A), atol=1e-12)
    assert_allclose(found.B, integral(lambda E: E @ B), atol=1e-12)
    assert_allclose(found.offset, integral(lambda E: E @ [1, 2]), atol=1e-12)
    assert_allclose(found.noise, integral(lambda E: E @ noise @ E.mT), atol=1e-12)


def test_chains_of_integrators_and_delay_lines(float32):
    shift = np.eye(3, k=1)
    radii = [
        mj.stability_radius(mj.Dynamics(A, 0), 1)
        for A in (np.eye(3) + shift, 0.5 * np.eye(3) + shift, shift)
    ]
    assert_allclose(radii, [1, 0.25, 0], rtol=1e-3)


@pytest.mark.parametrize(("double", "rtol"), [(True, 1e-4), (False, 1e-2)])
def test_a_critically_damped_loop_is_found_stable(double, rtol):
    """A repeated pole moves by the cube root of round-off, in any method."""
    with jax.enable_x64(double):
        radius = mj.stability_radius(mj.Dynamics([[0, 1], [-0.9801, 1.98]], 0), 1)
    assert_allclose(radius, 0.9801, rtol=rtol)
