"""Rounds of descent on a bundle and search for the chains that it lacks."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mjls_jax.numerics.loops import loop_while
from mjls_jax.numerics.status import Status, first_fault, unless
from mjls_jax.numerics.trees import repeat, select
from mjls_jax.passes.system import Gain, System, close
from mjls_jax.robust.ascent import Peak, no_peak
from mjls_jax.robust.ball import Ball
from mjls_jax.robust.bundle import Bundle, costs_of, join
from mjls_jax.robust.descent import descend
from mjls_jax.robust.search import Effort, search

_ASCENT_STEPS = 300
_MOST_ROUNDS = 40
_ATTEMPTS_APART = 41  # so that a restart's searches are new ones


class Candidate(NamedTuple):
    """Gains that have faced a search."""

    gain: Gain
    peaks: Peak  # the highest first
    bundle: Bundle
    confirmed: Bool[Array, ""]  # stationary on the bundle, and the search found nothing worse


class _State(NamedTuple):
    best: Candidate
    gain: Gain
    bundle: Bundle
    audit: Bool[Array, ""]  # this round only searches, against the nominal gains
    audited: Bool[Array, ""]
    finished: Bool[Array, ""]
    steps: Int[Array, ""]
    rounds: Int[Array, ""]


def untried(ball: Ball, gain: Gain, bundle: Bundle) -> Candidate:
    """Gains whose worst cost is taken to be infinite."""
    peaks = repeat(no_peak(ball), len(bundle.live))
    return Candidate(gain, peaks._replace(cost=-peaks.cost), bundle, jnp.bool_(False))


def minimax(
    system: System,
    ball: Ball,
    gain: Gain,
    bundle: Bundle,
    lower: Peak,
    nominal: Gain,
    effort: Effort,
    restarts: Int[Array, ""],
) -> tuple[Candidate, Int[Array, ""], Int[Array, ""]]:
    """The best gains found, a status and the number of steps.

    The worst cost is not convex in the gains, and steps can run out. So before it ends, the
    answer is compared with the `nominal` gains, and the rounds go on from those if they win.
    """
    searching = effort._replace(tol=effort.tol / 10, max_steps=jnp.int32(_ASCENT_STEPS))

    def play_round(state: _State) -> _State:
        allowed = jnp.where(state.audit, 0, effort.max_steps - state.steps)
        descent = descend(system, ball, state.gain, state.bundle, lower.scale, effort.tol, allowed)
        gain, bundle, steps = descent.gain, descent.bundle, state.steps + descent.steps
        converged = descent.status == int(Status.SUCCESS)
        last_chance = (steps >= effort.max_steps) | (state.rounds + 1 >= _MOST_ROUNDS)

        margin = 3 * effort.tol * jnp.maximum(lower.scale, descent.cost)
        enough = jnp.where(converged & ~last_chance, descent.cost + margin, jnp.inf)
        loop, attempt = close(system.stages, gain), state.rounds + _ATTEMPTS_APART * restarts
        peaks = search(
            system, loop, ball, bundle.chains, bundle.weights > 0, searching, attempt, enough
        )
        cost, record = peaks.cost[0], state.best.peaks.cost[0]
        confirmed = converged & (cost <= descent.cost + margin)
        near_top = jnp.minimum(descent.cost, cost) - 0.1 * (cost - lower.cost)
        bundle, _ = join(bundle, descent.costs, peaks, peaks.cost >= near_top)
        best = select(
            confirmed | (cost <= record), Candidate(gain, peaks, bundle, confirmed), state.best
        )

        stuck = (descent.status == int(Status.STALLED)) & (cost >= record - margin)
        over = confirmed | stuck | last_chance | (cost == jnp.inf)
        rival = costs_of(system, nominal, bundle.chains, bundle.live & over).max()
        audit = over & ~state.audited & (rival < best.peaks.cost[0] - margin)
        gain = jnp.where(audit, nominal, jnp.where(state.audit, best.gain, gain))
        finished = (over & ~audit) | (state.audit & best.confirmed)
        return _State(
            best, gain, bundle, audit, state.audited | audit, finished, steps, state.rounds + 1
        )

    no, zero = jnp.bool_(False), jnp.int32(0)
    state = _State(untried(ball, gain, bundle), gain, bundle, no, no, no, zero, zero)
    state = loop_while(lambda state: ~state.finished, play_round, state)
    confirmed = state.best.confirmed
    status = first_fault(
        unless(confirmed | (state.steps < effort.max_steps), Status.MAX_STEPS),
        unless(confirmed, Status.STALLED),
    )
    return state.best, status, state.steps
