"""The most likely path of a controlled diffusion, found without solving for the value."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mjls_jax.lmdp.diffusion import Diffusion, State, one_number, read_point
from mjls_jax.lmdp.problems import read_risk
from mjls_jax.lmdp.trajectory import Trajectory
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.options import Function, Limits, read_function, read_limits, read_positive
from mjls_jax.model.values import Numbers, require_type, whole_number
from mjls_jax.numerics.kernels import epsilon_of, matvec, solve_general
from mjls_jax.numerics.minimise import minimise
from mjls_jax.numerics.solver import blank_failure
from mjls_jax.numerics.status import Status, first_fault, unless

_MIDPOINT_STEPS = 4


def most_likely_path(
    diffusion: Diffusion,
    final_cost: Callable,
    start: Numbers,
    step: Numbers,
    steps: int,
    risk: Numbers = 0,
    *,
    tol: float | None = None,
    max_steps: int = 2000,
) -> Trajectory:
    """The centre of the most probable thin tube of closed-loop paths, for a constant B.

    It locally minimises ∫ κ·cost + |u|²/(2·noise²) + ½ div drift, plus κ·final_cost, over paths
    of dx/dt = drift + B·u, by the midpoint rule. `controls` holds u, the sum of both players'
    effects.

    Args:
        diffusion: the dynamics and the running cost.
        final_cost: a function of the last state.
        start: the first state, `[n]`.
        step: the length of a time step.
        steps: how many time steps.
        risk: α.
        tol: the largest gradient, in standard deviations of the noise; 1e-7, or 1e-3 in float32.
        max_steps: the most L-BFGS steps.
    """
    require_type("diffusion", diffusion, Diffusion)
    if not diffusion.has_constant_B:
        raise ValueError(
            "B is a function of the state, but the most likely path needs a constant B."
        )
    start, steps = read_point("start", start), whole_number("steps", steps)
    refuse_oversize(steps * (400 + 40 * len(start)) * len(start), f"A path of {steps} steps")
    numbers = start, read_positive("step", step), 1 - read_risk(risk)
    ending = read_function("final_cost", final_cost)
    return _most_likely_path(diffusion, ending, numbers, read_limits(tol, max_steps), steps)


@functools.partial(jax.jit, static_argnums=4)
def _most_likely_path(
    diffusion: Diffusion, final_cost: Function, numbers: tuple, limits: Limits, steps: int
) -> Trajectory:
    (start, step, kappa), identity = numbers, jnp.eye(len(numbers[0]), dtype=numbers[0].dtype)
    B, unit = diffusion.terms(start)[1], diffusion.noise / jnp.sqrt(step)
    jacobian = jax.jacfwd(lambda state: diffusion.terms(state)[0])

    def advance(state: State, control: Array) -> tuple[State, tuple]:
        def refine(middle: State, _: None) -> tuple[State, Array]:
            miss = middle - state - step / 2 * (diffusion.terms(middle)[0] + matvec(B, control))
            move = solve_general(identity - step / 2 * jacobian(middle), miss[:, None])[:, 0]
            return middle - move, jnp.abs(move)

        middle, moves = lax.scan(refine, state, length=_MIDPOINT_STEPS)
        rate = kappa * diffusion.terms(middle)[2] + jnp.trace(jacobian(middle)) / 2
        settled = moves[-1].max() <= epsilon_of(state) ** 0.4 * (jnp.abs(middle) + moves[0]).max()
        return 2 * middle - state, (state, step * rate, settled)

    def follow(shakes: Array) -> tuple[Array, Array, Array]:
        last, (states, costs, settled) = lax.scan(advance, start, unit * shakes.reshape(steps, -1))
        effort, final = jnp.sum(shakes**2) / 2, one_number("final_cost", final_cost, last)
        total = costs.sum() + effort + kappa * final
        return total, jnp.concatenate([states, last[None]]), settled.all()

    tol = limits.tolerance(start, double=1e-7, single=1e-3)
    passive = jnp.zeros(steps * B.shape[1], B.dtype)
    shakes, status, taken = minimise(
        lambda shakes: follow(shakes)[0], passive, tol, limits.max_steps
    )
    total, states, settled = follow(shakes)
    status = first_fault(status, unless(settled, Status.STALLED))
    return blank_failure(Trajectory(status, taken, states, total, unit * shakes.reshape(steps, -1)))
