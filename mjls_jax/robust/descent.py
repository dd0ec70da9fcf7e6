"""Lowering the highest cost over a bundle of chains, which grows as the gains move.

Chains are kept as they were found, and those that an ascent leads to join them. Moving them
instead would lose sight of a maximum whenever it merges with another, and the descent would cycle.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.numerics.kernels import Scalar, divide_or_zero, epsilon_of, matmul
from mjls_jax.numerics.loops import loop_while, map_where
from mjls_jax.numerics.status import Status
from mjls_jax.numerics.trees import put, repeat, select, zeros_for
from mjls_jax.passes.system import Gain, System, close
from mjls_jax.robust.ascent import Peak, against, ascend, no_peak
from mjls_jax.robust.ball import Ball
from mjls_jax.robust.bundle import Bundle, costs_of, join, reweigh
from mjls_jax.robust.cuts import Cut, cut_at, plan_step

_ASCENT_STEPS = 10
_EXTRA_STEPS = 40
_MOST_DAMPING = 1e9
_PATIENCE = 150  # steps without a new least decrement, after which the descent has stalled


class Descent(NamedTuple):
    gain: Gain
    bundle: Bundle
    costs: Float[Array, " slots"]  # of the chains, as last worked out
    cost: Scalar  # the highest
    status: Int[Array, ""]
    steps: Int[Array, ""]


class _Trial(NamedTuple):
    step: Gain
    costs: Float[Array, " slots"]
    promised: Scalar


class _State(NamedTuple):
    descent: Descent
    cuts: Cut
    stale: Bool[Array, " slots"]  # whose cuts are not for the current gain
    trial: _Trial  # the last one
    retry: Bool[Array, ""]  # it failed, and this step corrects it
    damping: Scalar
    least: tuple[Scalar, Int[Array, ""]]  # decrement so far, and its step
    extra: Int[Array, ""]  # steps since the tolerance was first met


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
    running = jnp.int32(Status.MAX_STEPS)
    # A few steps past the tolerance are cheap, and decide which chains really tie.
    fine = jnp.maximum(tol * 1e-3, 100 * epsilon_of(tol))

    def step(state: _State) -> _State:
        gain, bundle, *_, steps = state.descent
        loop, retry, damping = close(system.stages, gain), state.retry, state.damping
        cuts = map_where(
            lambda chain: cut_at(system, gain, loop, chain)[0],
            state.stale,
            bundle.chains,
            state.cuts,
        )
        cost = jnp.where(bundle.live, cuts.cost, -jnp.inf).max()
        scale = jnp.maximum(jnp.abs(cost), least_scale)

        modelled = cuts._replace(cost=jnp.where(retry, _corrected(cuts, state.trial), cuts.cost))
        plan = plan_step(modelled, bundle.live, bundle.weights, damping)
        promised = jnp.where(retry, state.trial.promised, plan.spread + plan.slope / damping)
        decrement = jnp.where(retry, jnp.inf, plan.spread + plan.slope)
        bundle = reweigh(ball, bundle, plan.weights, cuts.cost)

        costs = costs_of(system, gain + plan.step, bundle.chains, bundle.live)
        ascent_tol = jnp.clip(0.03 * divide_or_zero(promised, scale), fine / 4, 1e-3)
        peaks = _climb(system, ball, gain + plan.step, bundle, ascent_tol)
        gained = cost - jnp.maximum(costs.max(), peaks.cost.max())
        # An ascent that stopped at its start shows nothing that the bundle lacks.
        bundle, places = join(bundle, costs, peaks, peaks.steps > 1)
        trial = _Trial(plan.step, put(costs, places, peaks.cost), promised)

        error = jnp.maximum(decrement, -gained)
        extra = state.extra + ((error <= tol * scale) | (state.extra > 0)).astype(jnp.int32)
        enough = (extra > _EXTRA_STEPS) | (steps + 1 >= max_steps) | (damping > _MOST_DAMPING**0.5)
        converged = error <= jnp.where(enough, tol, fine) * scale
        accepted = (gained >= 1e-4 * promised - 8 * epsilon_of(cost) * scale) & ~converged
        # A failure that is merely large, and not an overflow, first earns a corrected try.
        retry = ~accepted & ~retry & (gained > -scale)
        eased = jnp.where(gained > promised / 2, jnp.maximum(damping / 2, 1), damping)
        damping = jnp.where(accepted, eased, jnp.where(retry, damping, 4 * damping))

        least = select(decrement < state.least[0], (decrement, steps), state.least)
        stalled = (damping > _MOST_DAMPING) | (steps - least[1] > _PATIENCE)
        status = jnp.where(converged, 0, jnp.where(stalled, int(Status.STALLED), running))
        gain, cost = select(accepted, (gain + plan.step, cost - gained), (gain, cost))
        stale = put(accepted & bundle.live, places, jnp.bool_(True))
        descent = Descent(gain, bundle, cuts.cost, cost, status, steps + 1)
        return _State(descent, cuts, stale, trial, retry, damping, least, extra)

    def unfinished(state: _State) -> Bool[Array, ""]:
        return (state.descent.status == running) & (state.descent.steps < max_steps)

    infinity, zero = jnp.full_like(tol, jnp.inf), jnp.int32(0)
    no_cut, _ = zeros_for(cut_at, system, gain, close(system.stages, gain), ball.nominal)
    state = _State(
        descent=Descent(gain, bundle, bundle.weights, -infinity, running, zero),
        cuts=repeat(no_cut, len(bundle.live)),
        stale=bundle.live,
        trial=_Trial(gain, bundle.weights, tol),
        retry=jnp.bool_(False),
        damping=jnp.ones_like(tol),
        least=(infinity, zero),
        extra=zero,
    )
    return loop_while(unfinished, step, state).descent


def _climb(system: System, ball: Ball, gain: Gain, bundle: Bundle, tol: Scalar) -> Peak:
    """A short ascent, against these gains, from each chain that has weight."""
    probe = against(system, close(system.stages, gain))
    return map_where(
        lambda start: ascend(probe, ball, start[0], tol, _ASCENT_STEPS, beta=start[1]),
        bundle.weights > 0,
        (bundle.chains, bundle.betas),
        repeat(no_peak(ball), len(bundle.live)),
    )


def _corrected(cuts: Cut, trial: _Trial) -> Float[Array, " slots"]:
    """Costs that make the cuts pass through those that the failed step met.

    A chain of small weight can curve far more than the weighted mean does. Without this
    second-order correction it would veto every step of useful length.
    """
    predicted = 2 * jnp.sum(matmul(cuts.misfit, cuts.X) * trial.step[None], axis=(1, 2, 3, 4))
    return trial.costs - predicted
