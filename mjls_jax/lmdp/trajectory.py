"""The most likely trajectory of a tabular closed loop, found without solving for the value."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mjls_jax.lmdp.problems import FiniteHorizon, FirstExit, require_problem
from mjls_jax.lmdp.sampling import read_state
from mjls_jax.lmdp.transitions import States
from mjls_jax.model.indices import in_range
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.values import Numbers, whole_number
from mjls_jax.numerics.entropy import log_or_minus_infinity
from mjls_jax.numerics.loops import run_search
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, unless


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
    if isinstance(problem, FiniteHorizon):
        length = problem.horizon
    else:
        length = size if max_steps is None else whole_number("max_steps", max_steps)
    refuse_oversize(4 * length, f"A trajectory of {length} steps")
    return _viterbi(problem, read_state(start, size), length=length)


@solver("length")
def _viterbi(problem: FiniteHorizon | FirstExit, start: Array, length: int) -> Trajectory:
    problem, status = problem.admitted()
    law, ended, timed = problem.law, problem.ended, isinstance(problem, FiniteHorizon)

    def scaled(cost: Array) -> Array:
        finite = cost < jnp.inf
        return jnp.where(finite, problem.kappa * jnp.where(finite, cost, 0), jnp.inf)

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
            times = jnp.arange(length)
            _, later = lax.scan(lambda J, t: (earlier(t, J), J), final, times, reverse=True)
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
