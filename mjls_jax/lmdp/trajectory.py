"""The most likely trajectory of the closed loop, found without solving for the value."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mjls_jax.lmdp.diffusion import Diffusion, State, one_number, read_point
from mjls_jax.lmdp.problems import FiniteHorizon, FirstExit, read_risk, require_problem
from mjls_jax.lmdp.sampling import read_state
from mjls_jax.lmdp.transitions import States
from mjls_jax.model.indices import in_range
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.options import Function, Limits, read_function, read_limits, read_positive
from mjls_jax.model.values import Numbers, require_type, whole_number
from mjls_jax.numerics.entropy import log_or_minus_infinity
from mjls_jax.numerics.kernels import epsilon_of, matvec, solve_general
from mjls_jax.numerics.loops import run_search
from mjls_jax.numerics.minimise import minimise
from mjls_jax.numerics.solver import blank_failure, solver
from mjls_jax.numerics.status import Result, Status, first_fault, unless

_MIDPOINT_STEPS = 4


class Trajectory(Result):
    """The `states`, and the `cost` J that they minimise.

    In a tabular problem, their probability under the closed loop is exp(κ·value[start] − J),
    where κ = 1 − risk. J is ∞ if no path of finite cost exists.
    """

    states: Int[Array, " T+1"] | Float[Array, "T+1 n"]
    cost: Float[Array, ""]
    controls: Float[Array, "T m"] | None = None


def most_likely_trajectory(
    problem: FiniteHorizon | FirstExit, start: Numbers, max_steps: int | None = None
) -> Trajectory:
    """The closed loop's most likely path from `start`, by Viterbi's recursion.

    For a first exit, `steps` is the path's length, and `states` repeats the exit up to
    `max_steps`, which is static and by default the number of states. Entries of a neighbour list
    that share a target count as separate moves.
    """
    require_problem(problem, FiniteHorizon, FirstExit)
    size = problem.law.size
    length = getattr(
        problem, "horizon", size if max_steps is None else whole_number("max_steps", max_steps)
    )
    refuse_oversize(4 * length, f"A trajectory of {length} steps")
    return _viterbi(problem, read_state(start, size), length=length)


@solver("length")
def _viterbi(problem: FiniteHorizon | FirstExit, start: Array, length: int) -> Trajectory:
    problem, status = problem.admitted()
    law, ended, timed = problem.law, problem.ended, isinstance(problem, FiniteHorizon)

    def scaled(cost: Array) -> Array:
        return jnp.where(
            cost < jnp.inf, problem.kappa * jnp.where(cost < jnp.inf, cost, 0), jnp.inf
        )

    costs = scaled(jnp.atleast_2d(problem.cost))
    final = jnp.where(ended | timed, scaled(problem.final_cost), jnp.inf)

    def earlier(t: Array | int, ahead: States) -> States:
        best = -law.row_maxima(log_or_minus_infinity(law.probabilities) - law.at_targets(ahead))
        return jnp.where(ended, final, costs.at[t].get(mode="clip") + best)

    def relax(state: tuple[States, Array, Array]) -> tuple[States, Array, Array]:
        improved = earlier(0, state[0])
        return improved, (improved < state[0]).any(), state[2] + 1

    def search() -> tuple[Array, Array]:
        """The least J from each state after each step, and whether a cycle lowers it for ever."""
        if timed:
            later = lax.scan(
                lambda J, t: (earlier(t, J), J), final, jnp.arange(length), reverse=True
            )[1]
            return later, jnp.bool_(False)
        first = (final, jnp.bool_(True), jnp.int32(0))
        least, falling, _ = lax.while_loop(lambda s: s[1] & (s[2] <= law.size), relax, first)
        return least[None], falling

    ahead, falling = run_search(search)

    def move(state: Array, t: Array) -> tuple[Array, tuple]:
        targets, probabilities = law.row(state)
        surprise = -log_or_minus_infinity(probabilities)
        place = jnp.argmin(surprise + ahead.at[t, targets].get(mode="clip"))
        cost = jnp.where(ended[state], 0, costs.at[t, state].get(mode="clip") + surprise[place])
        return jnp.where(ended[state], state, targets[place]), (state, cost)

    last, (states, spent) = lax.scan(
        move, start.astype(jnp.int32), jnp.arange(length, dtype=jnp.int32)
    )
    total = spent.sum() + jnp.where(timed | ended[last], final[last], ahead[0, last])
    status = first_fault(
        status,
        unless(in_range(start, law.size), Status.INVALID_DATA),
        unless(~falling, Status.DIVERGES),
        unless(timed | ended[last] | (total == jnp.inf), Status.MAX_STEPS),
    )
    return Trajectory(
        status, jnp.sum(~ended[states], dtype=jnp.int32), jnp.append(states, last), total
    )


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
        total = (
            costs.sum()
            + jnp.sum(shakes**2) / 2
            + kappa * one_number("final_cost", final_cost, last)
        )
        return total, jnp.concatenate([states, last[None]]), settled.all()

    tol = limits.tolerance(start, double=1e-7, single=1e-3)
    passive = jnp.zeros(steps * B.shape[1], B.dtype)
    shakes, status, taken = minimise(
        lambda shakes: follow(shakes)[0], passive, tol, limits.max_steps
    )
    total, states, settled = follow(shakes)
    status = first_fault(status, unless(settled, Status.STALLED))
    return blank_failure(Trajectory(status, taken, states, total, unit * shakes.reshape(steps, -1)))
