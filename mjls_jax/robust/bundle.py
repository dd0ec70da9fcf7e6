"""Lowering the worst cost over a growing bundle of chains.

Every chain in the ball gives a cost that the worst case cannot be below. So chains are kept as
they were found, and those that an ascent leads to join them. Moving them instead would lose
sight of a maximum each time that it merges with another, and the descent would cycle.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.numerics.kernels import epsilon_of
from mjls_jax.numerics.loops import map_where, put, repeat, select, take, zeros_for
from mjls_jax.numerics.status import Status, first_fault, unless
from mjls_jax.passes.backward import policy_values, total_cost
from mjls_jax.passes.system import Chain, Gain, System, close
from mjls_jax.robust.ascent import Peak, Scalar, against, ascend, no_peak, overflow_to_infinity
from mjls_jax.robust.ball import Ball, are_twins
from mjls_jax.robust.cuts import Cut, Weights, cut_at, plan_step

_ASCENT_STEPS = 10
_MOST_DAMPING = 1e9
_GRACE = 3  # idle steps before a chain gives way to a higher twin
_PATIENCE = 100  # steps without a new least decrement before the descent has stalled


class Bundle(NamedTuple):
    chains: Float[Array, "slots T Z Z"]
    betas: Float[Array, "slots *rows"]
    live: Bool[Array, " slots"]
    idle: Int[Array, " slots"]  # steps since the chain last had weight
    weights: Weights


class Descent(NamedTuple):
    gain: Gain
    bundle: Bundle
    cost: Scalar  # the highest over the bundle
    status: Int[Array, ""]
    steps: Int[Array, ""]


class _State(NamedTuple):
    descent: Descent
    cuts: Cut
    stale: Bool[Array, " slots"]  # whose cuts are not for the current gain
    damping: Scalar
    least: Scalar  # decrement so far, and its step
    least_at: Int[Array, ""]


def bundle_of(peak: Peak, slots: int) -> Bundle:
    first = jnp.arange(slots) == 0
    chains, betas = repeat((peak.chain, peak.beta), slots)
    return Bundle(chains, betas, first, jnp.zeros(slots, jnp.int32), first.astype(chains.dtype))


def join(bundle: Bundle, peaks: Peak, wanted: Bool[Array, " slots"]) -> tuple[Bundle, Array]:
    """Put the highest wanted peaks in the idlest slots, and say which slots changed."""
    slots = len(wanted)
    order = jnp.argsort(jnp.where(wanted, -peaks.cost, jnp.inf))
    free = bundle.weights == 0
    places = jnp.argsort(jnp.where(bundle.live, jnp.where(free, -bundle.idle, 1), -(2**30)))
    places = jnp.where(wanted[order] & free[places], places, slots)
    chains, betas = put((bundle.chains, bundle.betas), places, take((peaks.chain, peaks.beta), order))
    new = jnp.zeros(slots, bool).at[places].set(True, mode="drop")
    return Bundle(chains, betas, bundle.live | new, jnp.where(new, 0, bundle.idle), bundle.weights), new


def costs_of(
    system: System, gain: Gain, chains: Float[Array, "slots T Z Z"], live: Bool[Array, " slots"]
) -> Float[Array, " slots"]:
    """The cost under each live chain, and −∞ for the rest."""
    loop = close(system.stages, gain)

    def cost(chain: Chain) -> Scalar:
        return overflow_to_infinity(total_cost(system, policy_values(system, chain, loop)))

    return map_where(cost, live, chains, jnp.full(len(live), -jnp.inf, gain.dtype))


def descend(
    system: System,
    ball: Ball,
    gain: Gain,
    bundle: Bundle,
    least_scale: Scalar,
    tol: Scalar,
    max_steps: Int[Array, ""],
) -> Descent:
    """Step until no mix of the chains promises to gain tol·scale, and no ascent loses as much."""
    slots, eps = len(bundle.live), epsilon_of(gain)

    def cut(gain: Gain) -> object:
        loop = close(system.stages, gain)
        return lambda chain: cut_at(system, gain, loop, chain)[0]

    def step(state: _State) -> _State:
        gain, bundle, _, _, steps = state.descent
        cuts = map_where(cut(gain), state.stale, bundle.chains, state.cuts)
        cost = jnp.where(bundle.live, cuts.cost, -jnp.inf).max()
        scale = jnp.maximum(jnp.abs(cost), least_scale)
        plan = plan_step(cuts, bundle.live, bundle.weights, state.damping)
        promised, decrement = plan.spread + plan.slope / state.damping, plan.spread + plan.slope
        active = plan.weights > 0
        bundle = bundle._replace(weights=plan.weights, idle=jnp.where(active, 0, bundle.idle + 1))
        bundle = _drop_twins(ball, bundle, cuts.cost)

        trial = gain + plan.step
        probe = against(system, close(system.stages, trial))
        ascent_tol = jnp.clip(0.03 * promised / scale, tol / 4, 1e-3)
        peaks = map_where(
            lambda start: ascend(probe, ball, start[0], ascent_tol, _ASCENT_STEPS, beta=start[1]),
            active,
            (bundle.chains, bundle.betas),
            repeat(no_peak(ball), slots),
        )
        trial_cost = jnp.maximum(costs_of(system, trial, bundle.chains, bundle.live).max(), peaks.cost.max())
        # An ascent that only began to climb shows nothing that the bundle lacks.
        bundle, new = join(bundle, peaks, (peaks.steps > 1) & jnp.isfinite(peaks.cost))

        gained = cost - trial_cost
        converged = (decrement <= tol * scale) & (gained >= -tol * scale)
        accepted = (gained >= 1e-4 * promised - 8 * eps * scale) & ~converged
        eased = jnp.where(gained > promised / 2, jnp.maximum(state.damping / 2, 1), state.damping)
        damping = jnp.where(accepted, eased, 2 * state.damping)
        least, least_at = select(decrement < state.least, (decrement, steps), (state.least, state.least_at))
        stalled = (damping > _MOST_DAMPING) | (steps - least_at > _PATIENCE)
        status = jnp.where(converged, 0, first_fault(unless(~stalled, Status.STALLED), running))
        gain, cost = select(accepted, (trial, trial_cost), (gain, cost))
        descent = Descent(gain, bundle, cost, status, steps + 1)
        return _State(descent, cuts, jnp.where(accepted, bundle.live, new), damping, least, least_at)

    def unfinished(state: _State) -> Bool[Array, ""]:
        return (state.descent.status == running) & (state.descent.steps < max_steps)

    running, infinity = jnp.int32(Status.MAX_STEPS), jnp.full_like(tol, jnp.inf)
    cuts = repeat(zeros_for(cut(gain), ball.nominal), slots)
    descent = Descent(gain, bundle, -infinity, running, jnp.int32(0))
    state = _State(descent, cuts, bundle.live, jnp.ones_like(tol), infinity, jnp.int32(0))
    return lax.while_loop(unfinished, step, state).descent


def _drop_twins(ball: Ball, bundle: Bundle, costs: Float[Array, " slots"]) -> Bundle:
    """Free the slots of idle chains that a higher one near by stands for."""
    positions = ball.position(bundle.chains)
    higher = bundle.live[None] & (costs[None] > costs[:, None])
    outdone = jnp.any(are_twins(positions, positions) & higher, axis=-1)
    return bundle._replace(live=bundle.live & ~(outdone & (bundle.idle > _GRACE)))
