"""Derivatives of every float output in every float input, against central differences."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import mjls_jax as mj
from tests import cases
from tests.systems import family, general
from tests.test_awkward_problems import DEGENERATE, build

PROBLEM, POLICY = general(0)
TIED = cases.robust_case("no_saddle")[0]
ONE, SCHEDULE = jnp.array(1.0), jnp.array([1.0, 0.5, 2.0])

CALLS = {
    "evaluate": (mj.evaluate, PROBLEM, POLICY),
    "solve": (mj.solve, PROBLEM),
    "policy_step": (mj.policy_step, PROBLEM, POLICY, ONE),
    "guided_search": (lambda *inputs: mj.guided_search(*inputs, 3), PROBLEM, POLICY, SCHEDULE),
    "worst_case": (mj.worst_case, PROBLEM, POLICY, mj.RowBudget([0.05, 0.1])),
    "alternate": (lambda *inputs: mj.alternate(*inputs, 3), PROBLEM, POLICY, ONE, SCHEDULE),
    "solve_robust": (mj.solve_robust, TIED, 3 * ONE),
}


def floats(tree):
    return eqx.filter(tree, eqx.is_inexact_array)


def direction_in(inputs, index, rng):
    """A random change to one leaf that keeps it valid: symmetric, and with zeros left zero."""
    paths, structure = jax.tree.flatten_with_path(inputs)
    leaves = [np.zeros(leaf.shape) for _, leaf in paths]
    name, leaf = jax.tree_util.keystr(paths[index][0]), np.asarray(paths[index][1])
    change = rng.normal(size=leaf.shape)
    if name.endswith((".Q", ".R", ".terminal", ".cov", ".noise")):
        change = leaf @ (change + change.mT) @ leaf / (np.abs(leaf).max() or 1)
    elif name.endswith((".chain", ".modes")):
        change *= leaf
    leaves[index] = change
    return name, jax.tree.unflatten(structure, leaves)


def differences(function, inputs, direction, step=1e-5):
    """Central, except for a discount of 1, which can only fall."""

    def at(h):
        moved = jax.tree.map(lambda x, d: x + h * d, inputs, direction)
        return ravel_pytree(function(moved))[0]

    if inputs[0].discount == 1 and direction[0].discount != 0:
        step = -step * np.sign(direction[0].discount)
        return (4 * at(step) - at(2 * step) - 3 * at(0.0)) / (2 * step)
    return (at(step) - at(-step)) / (2 * step)


@pytest.mark.parametrize("name", cases.marked(CALLS, slow=set(CALLS) - {"solve", "solve_robust"}))
def test_both_modes_agree_with_differences(name):
    solver, *inputs = CALLS[name]
    rng = np.random.default_rng(0)

    @jax.jit
    def everything(inputs, direction, cotangent):
        outputs, linear = jax.linearize(lambda x: ravel_pytree(floats(solver(*x)))[0], inputs)
        return outputs, linear(direction), jax.linear_transpose(linear, inputs)(cotangent)[0]

    cotangent = rng.normal(size=ravel_pytree(floats(solver(*inputs)))[0].shape)
    for index in range(len(jax.tree.leaves(inputs))):
        leaf, direction = direction_in(inputs, index, rng)
        _, forward, reverse = everything(inputs, direction, cotangent)
        wanted = differences(lambda x: floats(solver(*x)), inputs, direction)
        assert_allclose(
            forward, wanted, rtol=1e-5, atol=1e-6 * max(1, np.abs(wanted).max()), err_msg=leaf
        )
        pulled_back = jnp.dot(ravel_pytree(reverse)[0], ravel_pytree(direction)[0])
        assert_allclose(pulled_back, jnp.dot(cotangent, wanted), rtol=1e-5, atol=1e-6, err_msg=leaf)


@jax.jit
def robust_gradient(problem, delta, mix):
    """Of mix[0]·cost + mix[1]·nominal_cost, which depends on the policy's own derivative."""

    def loss(inputs):
        found = mj.solve_robust(*inputs)
        return mix[0] * found.cost + mix[1] * found.nominal_cost

    return jax.grad(loss)((problem, delta))


COST, NOMINAL = np.eye(2)


def assert_slopes_of_case(name, rtol):
    problem, delta, wanted = cases.robust_case(name)
    for mix, key in ((COST, "minimax_cost_slope"), (NOMINAL, "minimax_policy_nominal_cost_slope")):
        slope = robust_gradient(problem, jnp.array(delta), mix)[1]
        assert_allclose(slope, wanted.get(key, 0), rtol=rtol, atol=1e-9)


@pytest.mark.parametrize(
    "name", cases.marked([name for name in cases.ROBUST if name != "saddle"], slow=cases.LARGER)
)
def test_known_slopes(name):
    assert_slopes_of_case(name, rtol=1e-5)


@pytest.mark.parametrize("name", ["no_saddle", "flat_ridge"])
@pytest.mark.slow
def test_known_slopes_in_float32(name, float32):
    assert_slopes_of_case(name, rtol=1e-2)


AWKWARD = {
    name: (build(**DEGENERATE[name]), 3.0)
    for name in (
        "absorbing",
        "periodic",
        "unreachable",
        "point start",
        "identical modes",
        "failed actuator",
    )
}
AWKWARD |= {"slack": cases.robust_case("slack")[:2], "saddle": cases.robust_case("saddle")[:2]}
AWKWARD |= {f"nearly slack {seed}": (family(seed), 3.0) for seed in (17, 31, 37)}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("output", ["cost", "nominal_cost"])
def test_awkward_problems_have_finite_and_right_gradients(name, output):
    problem, delta = AWKWARD[name]
    inputs, rng = (problem, jnp.array(delta)), np.random.default_rng(0)
    gradient = ravel_pytree(robust_gradient(*inputs, COST if output == "cost" else NOMINAL))[0]
    assert np.isfinite(gradient).all()

    def costs(inputs):
        return getattr(mj.solve_robust(*inputs), output)

    scale = abs(mj.solve_robust(*inputs).cost)
    # Where many chains tie at α = 0, the policy has nine good digits: too few for a short step.
    step = 4e-4 if name in ("slack", "nearly slack 37") else 1e-5
    for index in range(len(jax.tree.leaves(inputs))):
        leaf, direction = direction_in(inputs, index, rng)
        if name == "identical modes" and leaf.endswith((".A", ".B", ".offset")):
            # Telling the modes apart gains the adversary the same either way: a kink.
            direction = jax.tree.map(
                lambda x: x[:, [0, 0]] if x.shape[:2] == (1, 2) else x, direction
            )
        wanted = differences(costs, inputs, direction, step)
        slope = gradient @ ravel_pytree(direction)[0]
        assert_allclose(slope, wanted, rtol=1e-5, atol=1e-6 * scale, err_msg=leaf)


def test_without_a_budget_the_slope_is_infinite_and_the_rest_are_solves():
    gradient, slope = robust_gradient(TIED, jnp.array(0.0), COST)
    wanted = jax.grad(lambda problem: mj.solve(problem).cost)(TIED)
    assert slope == np.inf
    assert_allclose(ravel_pytree(gradient)[0], ravel_pytree(wanted)[0], atol=1e-9)


def test_the_worst_costs_slope_is_alpha_and_its_curvature_is_not_zero():
    def cost(delta):
        return mj.worst_case(PROBLEM, POLICY, delta).cost

    slope, curvature = jax.jit(jax.value_and_grad(jax.grad(cost)))(1.0)
    low, middle, high = (mj.worst_case(PROBLEM, POLICY, 1 + h).alpha for h in (-1e-5, 0, 1e-5))
    assert_allclose(slope, middle, rtol=1e-10)
    assert_allclose(curvature, (high - low) / 2e-5, rtol=1e-6)


@pytest.mark.slow
def test_second_derivatives_where_chains_tie():
    def slopes(delta):
        def costs(delta):
            found = mj.solve_robust(TIED, delta)
            return jnp.stack([found.cost, found.nominal_cost])

        return jax.jvp(costs, (delta,), (1.0,))[1]

    curvatures = jax.jit(lambda delta: jax.jvp(slopes, (delta,), (1.0,))[1])(3.0)
    for curvature, mix in zip(curvatures, (COST, NOMINAL), strict=True):
        low, high = (robust_gradient(TIED, jnp.array(3 + h), mix)[1] for h in (-1e-4, 1e-4))
        assert_allclose(curvature, (high - low) / 2e-4, rtol=1e-5)


@pytest.mark.slow
def test_second_derivatives_inside_a_callers_scan():
    def total(budget, weight):
        def add(total, share):
            return total + weight * mj.policy_step(PROBLEM, POLICY, budget * share).cost, None

        return jax.lax.scan(add, 0.0, jnp.array([1.0, 2.0]))[0]

    def slope(budget):
        return -sum(k * mj.policy_step(PROBLEM, POLICY, budget * k).alpha for k in (1.0, 2.0))

    # Each inner gradient leaves a different rule in the scan's body for the outer one to find.
    in_budget = jax.jit(jax.grad(lambda budget: jax.grad(total, 0)(budget, 1.0)))(1.0)
    in_weight = jax.jit(jax.grad(lambda budget: jax.grad(total, 1)(budget, 1.0)))(1.0)
    assert_allclose(in_budget, (slope(1 + 1e-5) - slope(1 - 1e-5)) / 2e-5, rtol=1e-6)
    assert_allclose(in_weight, slope(1.0), rtol=1e-9)


def test_a_failed_member_is_nan_alone_and_adds_exactly_zero_once_masked():
    def cost(weight, noise):
        dynamics = mj.Dynamics(TIED.dynamics.A, TIED.dynamics.B, noise=noise)
        found = mj.solve(TIED.replace(dynamics=dynamics, cost=mj.Cost(weight, 0.1)))
        return found.cost, found.success

    @jax.jit
    @jax.grad
    def masked(weight, noises):
        costs, fine = jax.vmap(cost, (None, 0))(weight, noises)
        return jnp.where(fine, costs, 0).sum()

    noises = jnp.array([0.1, np.nan, -1.0])
    assert masked(1.0, noises.at[0].set(np.inf)) == 0
    for derive in (jax.grad, jax.jacfwd, lambda f: jax.grad(jax.grad(f))):
        each = jax.jit(jax.vmap(derive(lambda *inputs: cost(*inputs)[0]), (None, 0)))(1.0, noises)
        assert np.isnan(each).tolist() == [False, True, True]
    assert_allclose(
        masked(1.0, noises), jax.grad(lambda weight: cost(weight, 0.1)[0])(1.0), rtol=1e-13
    )


@pytest.mark.slow
def test_a_solve_that_ran_out_of_steps_has_no_derivative():
    def cost(epsilon):
        return mj.policy_step(PROBLEM, POLICY, epsilon, max_steps=1).cost

    value, slope = jax.value_and_grad(cost)(0.01)
    assert np.isfinite(value)
    assert np.isnan(slope)
