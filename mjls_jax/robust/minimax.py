"""The search for the policy of least worst-case cost."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from mjls_jax.control.nominal import best_reply
from mjls_jax.numerics.loops import repeat, select, take
from mjls_jax.numerics.status import Status
from mjls_jax.passes.backward import total_cost
from mjls_jax.passes.forward import forward_pass
from mjls_jax.passes.system import Chain, Gain, System, close
from mjls_jax.robust.ascent import Peak, Probe, Scalar, against, ascend, no_peak, scores_of
from mjls_jax.robust.ball import Ball, Scores
from mjls_jax.robust.bundle import Bundle, bundle_of, costs_of, join
from mjls_jax.robust.descent import descend
from mjls_jax.robust.search import Effort, search

_ASCENT_STEPS = 300
_MOST_ROUNDS = 40


class Candidate(NamedTuple):
    """A policy that has faced a search."""

    gain: Gain
    peaks: Peak  # the highest first
    bundle: Bundle
    status: Int[Array, ""]


class _State(NamedTuple):
    best: Candidate
    gain: Gain
    bundle: Bundle
    audit: Bool[Array, ""]  # this round only searches, against the nominal policy
    audited: Bool[Array, ""]
    finished: Bool[Array, ""]
    steps: Int[Array, ""]
    rounds: Int[Array, ""]


def against_best_reply(system: System) -> Probe:
    """The probe for a controller that knows the chain. Its cost is a lower bound for all."""

    def probe(chain: Chain) -> tuple[Scalar, Scores]:
        reply = best_reply(system, chain)
        flow = forward_pass(system, chain, close(system.stages, reply.gain))
        return total_cost(system, reply.values), scores_of(system, flow, reply.values)

    return probe


def minimax(
    system: System, ball: Ball, lower: Peak, start: Gain, nominal: Gain, effort: Effort, slots: int
) -> tuple[Candidate, Int[Array, ""]]:
    """Alternate descents on a bundle with searches for chains that it lacks, until none is found."""
    tol = effort.tol
    searching = effort._replace(tol=tol / 10, max_steps=jnp.int32(_ASCENT_STEPS))

    def play_round(state: _State) -> _State:
        allowed = jnp.where(state.audit, 0, effort.max_steps - state.steps)
        descent = descend(system, ball, state.gain, state.bundle, lower.scale, tol, allowed)
        gain, bundle, steps = descent.gain, descent.bundle, state.steps + descent.steps
        margin = 3 * tol * jnp.maximum(lower.scale, jnp.abs(descent.cost))
        converged = descent.status == int(Status.SUCCESS)
        last_chance = (steps >= effort.max_steps) | (state.rounds + 1 >= _MOST_ROUNDS)

        probe = against(system, close(system.stages, gain))
        enough = jnp.where(converged & ~last_chance, descent.cost + margin, jnp.inf)
        peaks = search(probe, ball, bundle.chains, bundle.weights > 0, searching, state.rounds, enough)
        cost = peaks.cost[0]
        confirmed = converged & (cost <= descent.cost + margin)
        status = jnp.where(converged & ~confirmed, int(Status.MAX_STEPS), descent.status)
        candidate = Candidate(gain, peaks, bundle, status)
        stuck = (status == int(Status.STALLED)) & (cost >= state.best.peaks.cost[0] - margin)
        best = select(confirmed | (cost <= state.best.peaks.cost[0]), candidate, state.best)

        near_top = peaks.cost >= jnp.minimum(descent.cost, cost) - 0.1 * (cost - lower.cost)
        bundle, _ = join(bundle, peaks, jnp.isfinite(peaks.cost) & near_top & (jnp.arange(slots) < slots // 2))
        over = confirmed | stuck | last_chance
        audit = over & ~state.audited & (costs_of(system, nominal, bundle.chains, bundle.live).max() < best.peaks.cost[0] - margin)
        gain = jnp.where(audit, nominal, jnp.where(state.audit, best.gain, gain))
        return _State(best, gain, bundle, audit, state.audited | audit, over & ~audit, steps, state.rounds + 1)

    bundle, no, zero = bundle_of(lower, slots), jnp.bool_(False), jnp.int32(0)
    unbeaten = repeat(no_peak(ball), slots)._replace(cost=jnp.full_like(bundle.weights, jnp.inf))
    best = Candidate(start, unbeaten, bundle, jnp.int32(Status.MAX_STEPS))
    state = _State(best, start, bundle, no, no, no, zero, zero)
    state = lax.while_loop(lambda state: ~state.finished, play_round, state)
    return state.best, state.steps, state.rounds
