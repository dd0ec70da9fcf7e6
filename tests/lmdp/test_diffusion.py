import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import mjls_jax as mj
from mjls_jax import lmdp
from tests.lmdp.tasks import REGULATOR, SIGMA, curvature

KEY, LINE = jax.random.key(0), lmdp.Grid((-4, 4, 161))


def test_a_game_converges_to_the_riccati_solution_as_the_step_shrinks():
    errors = []
    for step in (0.04, 0.02, 0.01):
        found = lmdp.solve(
            lmdp.AverageCost(*lmdp.discretise(REGULATOR, LINE, step, radius=20), 0.5)
        )
        gains = [LINE.interpolate(u, 1.0)[0] for u in lmdp.controls(REGULATOR, LINE, found)]
        errors.append(
            np.array([*gains, found.average_cost / step]) - [-0.297825, 0.210594, 0.148913]
        )
    assert_allclose(np.divide(errors[:-1], errors[1:]), 2, rtol=0.05)
    assert np.abs(errors[-1]).max() < 2e-3


def test_two_hills():
    masses, costs = [], []
    for risk in (-0.5, -0.1, 0, 0.1, 0.5):
        problem, _, grid, step = mj.examples.two_hills(risk)
        found = lmdp.solve(problem)
        masses.append(lmdp.stationary_law(found.closed_loop)[grid.points[:, 0] > 1e-9].sum())
        costs.append(found.average_cost / step)
    assert_allclose(masses, [0.995, 0.798, 0.504, 0.296, 0.215], atol=1e-3)
    assert_allclose(costs, [4.607, 5.202, 5.347, 5.476, 6.104], atol=1e-3)


@pytest.mark.slow
def test_the_car_on_a_hill():
    problem, _, grid, _ = mj.examples.car_on_a_hill()
    found = lmdp.solve_sparse(problem)
    starts = np.array([grid.nearest(x) for x in ([-2.52, 0], [0, 0])])
    assert problem.terminal.sum() == 30
    assert_allclose(found.value[starts], [5.148, 8.309], atol=1e-3)
    assert_allclose(lmdp.solve(problem).value, found.value, rtol=1e-8)
    for chain, wanted in ((found.closed_loop, [1, 0.998]), (problem.passive, [0.163, 0.052])):
        ends = lmdp.rollout(KEY, chain, starts.repeat(4000), 200, 8000, problem.terminal)[:, -1]
        assert_allclose(problem.terminal[ends].reshape(2, -1).mean(1), wanted, atol=0.015)

    paths = np.asarray(
        lmdp.rollout(KEY, found.closed_loop, starts.repeat(4000), 200, 8000, problem.terminal)
    )
    times = 0.05 * (~np.asarray(problem.terminal)[paths]).sum(1).reshape(2, -1)
    assert_allclose(np.median(times, axis=1), [2.25, 3.6], atol=0.11)
    assert np.mean(grid.points[paths[4000:], 0].min(1) < -0.5) > 0.9


def test_noise_that_the_grid_cannot_resolve_is_refused():
    with pytest.raises(ValueError, match=r"spans only 0\.16 of a cell"):
        lmdp.discretise(REGULATOR, LINE, 1e-4)


def euler_regulator(risk, final, steps, step=0.05):
    return lmdp.solve_lqg(1 - step, step * SIGMA**2, mj.Quadratic(step / 2), final, steps, risk)


@pytest.mark.parametrize("risk", [-1.0, 1.0, 1.5])
def test_lqg_primitives_equal_a_fine_grid(risk):
    x, finals = LINE.points[:, 0], mj.Quadratic([[[0.5]], [[0.2]]], [[1.0], [-0.6]], [0.3, 0.0])
    found, values = euler_regulator(risk, finals, 6), np.asarray(finals(x[:, None, None]))
    final = (
        values.mean(1) if risk == 1 else np.log(np.exp((risk - 1) * values).mean(1)) / (risk - 1)
    )
    wanted = lmdp.solve(
        lmdp.FiniteHorizon(*lmdp.discretise(REGULATOR, LINE, 0.05, radius=30), final, 6, risk)
    )
    assert_allclose(found.value(0.5), wanted.value[:, 90], rtol=1e-8)
    density = np.exp(found.closed_loop(2, 0.5).log_prob(x))
    assert_allclose(0.05 * density, wanted.closed_loop.toarray()[2, 90], atol=1e-9)


def test_a_mixture_as_the_final_desirability_with_singular_noise():
    A, noise = np.array([[1, 0.1], [0, 1]]), np.diag([0, 0.3])
    goal = mj.mixtures.Mixture([0.3, 0.7], [[1, 0], [-1, 0]], 0.2)
    found = lmdp.solve_lqg(A, noise, mj.Quadratic(np.zeros((2, 2))), goal, 2, risk=0.5)
    # With no running cost, z is the density of the final state's distance from the goal.
    cov, mean = 0.2 * np.eye(2) + noise + A @ noise @ A.T, A @ A @ [0.2, 1.0]
    z = sum(
        w * stats.multivariate_normal(m, cov).pdf(mean) for w, m in ((0.3, [1, 0]), (0.7, [-1, 0]))
    )
    assert_allclose(found.value([0.2, 1.0])[0], -2 * np.log(z), rtol=1e-12)
    assert euler_regulator(99.0, mj.Quadratic([[[1.0]], [[1.0]]]), 6).status == mj.Status.DIVERGES


def test_continuous_path_integrals_and_importance_sampling():
    exact = euler_regulator(0.5, mj.Quadratic(4.0), 20)
    control = (exact.closed_loop(0, 2.0).mean[0] - 0.95 * 2.0) / (0.5 * 0.05)

    def pull(t, x):
        return -(SIGMA**2) * exact.primitives.matrix[jnp.round(t / 0.05).astype(int) + 1, 0, 0] * x

    inputs = (KEY, REGULATOR, lambda x: 4 * x**2, 2.0, 0.05, 20, 100_000, 0.5)
    passive, guided = (lmdp.diffusion_path_integral(*inputs, proposal) for proposal in (None, pull))
    assert_allclose([passive.value, guided.value], exact.value(2.0)[0], rtol=0.01)
    assert_allclose(guided.control, control, atol=0.08)
    assert guided.effective_samples > 90_000 > passive.effective_samples


BASES, STATES = lmdp.Gaussians(np.linspace(-4, 4, 21), 0.5), np.linspace(-4, 4, 81)


def test_collocation_for_an_average_cost_and_a_finite_horizon():
    exact = euler_regulator(0.5, mj.Quadratic(1.0), 400)
    found = lmdp.collocate(REGULATOR, BASES, STATES, 0.05, 0.5)
    assert found.success
    assert_allclose(found.average_cost, -np.diff(exact.value(0.0))[0] / 0.05, rtol=1e-3)
    assert_allclose(
        found.value(1.5) - found.value(0.0), exact.value(1.5)[0] - exact.value(0.0)[0], rtol=2e-3
    )
    timed = lmdp.collocate(
        REGULATOR, BASES, STATES, 0.05, 0.5, final_cost=lambda x: x**2, horizon=400
    )
    assert_allclose(timed.value(1.0), exact.value(1.0), rtol=2e-3)


def test_collocation_for_a_first_exit_improves_as_its_bases_adapt():
    drifting = lmdp.Diffusion(lambda x: 0 * x, 1.0, 1.0, lambda x: 1.0)
    states, grid = np.linspace(-1.5, 1.5, 121), lmdp.Grid((-1.5, 1.5, 121))
    ended = np.abs(states) >= 1
    wanted = lmdp.solve_sparse(lmdp.FirstExit(*lmdp.discretise(drifting, grid, 0.02), ended)).value[
        60
    ]
    few = lmdp.Gaussians(np.linspace(-1.5, 1.5, 25), 0.125)
    assert_allclose(
        lmdp.collocate(drifting, few, states, 0.02, terminal=ended).value(0.0), wanted, rtol=0.02
    )
    found = lmdp.collocate(drifting, few, states, 0.02, terminal=ended, iterations=600)
    assert found.success
    assert found.residual < found.history[0] / 5
    assert_allclose(found.value(0.0), wanted, rtol=0.01)


@pytest.mark.slow
def test_the_collocated_average_cost_has_its_derivative():
    def cost(risk):
        return lmdp.collocate(REGULATOR, BASES, STATES, 0.05, risk).average_cost

    assert_allclose(jax.grad(cost)(0.5), (cost(0.5 + 1e-5) - cost(0.5 - 1e-5)) / 2e-5, rtol=1e-5)
    assert_allclose(cost(0.5), SIGMA**2 * curvature(0.5) / 2, rtol=0.03)


def test_the_most_likely_path_solves_the_euler_lagrange_equation_with_the_divergence():
    sigma = 0.7
    kappa = 0.5
    well = lmdp.Diffusion(lambda x: x - x**3, 1.0, 0.7, lambda x: (x - 0.5) ** 2)

    def motion(_, y):
        x, u = y
        return [x - x**3 + u, -(1 - 3 * x**2) * u + sigma**2 * (2 * kappa * (x - 0.5) - 3 * x)]

    def ends(first, last):
        return [first[0] - 0.2, last[1] + sigma**2 * kappa * 2 * last[0]]

    times = np.linspace(0, 2, 201)
    wanted = integrate.solve_bvp(
        motion, ends, times, np.outer([1, 0], np.ones(201)), tol=1e-8, max_nodes=10**5
    )
    found = lmdp.most_likely_path(well, lambda x: x**2, 0.2, 0.01, 200, risk=0.5)
    assert found.success
    assert wanted.success
    assert_allclose(found.states[:, 0], wanted.sol(times)[0], atol=1e-4)
