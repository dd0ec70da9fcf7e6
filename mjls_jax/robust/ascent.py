"""Climbing from one chain to a local maximum of the cost, by Frank-Wolfe steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.control.nominal import best_reply
from mjls_jax.numerics.kernels import Scalar, divide_or_zero, epsilon_of, matmul
from mjls_jax.numerics.loops import loop_while
from mjls_jax.numerics.trees import select
from mjls_jax.passes.backward import Values, policy_values, total_cost
from mjls_jax.passes.forward import Flow, forward_pass
from mjls_jax.passes.system import Chain, ClosedLoop, System, close
from mjls_jax.robust.ball import Ball, Scores

Count = Int[Array, ""] | int
Probe = Callable[[Chain], tuple[Scalar, Scores]]  # a cost, and its gradient in the chain

_SHORTEST_STEP = 1e-6
_MOST_UNSPENT = 0.01


class Peak(NamedTuple):
    """Where an ascent stands."""

    chain: Chain
    cost: Scalar
    gap: Scalar  # what the linearised cost could still gain inside the ball; NaN if unknown
    scale: Scalar  # what tolerances are relative to
    beta: Float[Array, "*rows"]
    steps: Int[Array, ""]


class Climb(NamedTuple):
    """An ascent under way. Its next step goes the fraction `length` of the way to `target`."""

    peak: Peak
    target: Chain
    length: Scalar
    inside: Bool[Array, ""]  # the target lies in the ball


def no_peak(ball: Ball) -> Peak:
    """What an empty slot holds: any peak is higher."""
    zero = jnp.zeros((), ball.nominal.dtype)
    beta = jnp.zeros_like(ball.radius)
    return Peak(ball.nominal, zero - jnp.inf, zero + jnp.inf, zero, beta, jnp.int32(0))


def scores_of(system: System, flow: Flow, values: Values) -> Scores:
    """The gradient of the cost in the chain."""
    # Row by row, as XLA stores the terms of any sum that has more than 32.
    by_row = matmul(flow.after.swapaxes(1, 2), jnp.moveaxis(values[1:], 1, -1))
    return system.weights[1:, None, None] * by_row.sum(1)


def scale_of(cost: Scalar, chain: Chain, scores: Scores) -> Scalar:
    """The largest expected cost to go, which is positive even if the total cancels to 0."""
    return jnp.maximum(jnp.abs(cost), jnp.abs(jnp.sum(chain * scores, axis=(1, 2))).max())


def against(system: System, loop: ClosedLoop) -> Probe:
    """The probe for a fixed policy."""

    def probe(chain: Chain) -> tuple[Scalar, Scores]:
        values = policy_values(system, chain, loop)
        scores = scores_of(system, forward_pass(system, chain, loop), values)
        return overflow_to_infinity(total_cost(system, values)), scores

    return probe


def against_best_reply(system: System) -> Probe:
    """The probe for a controller that knows the chain. Its cost is a lower bound for all."""

    def probe(chain: Chain) -> tuple[Scalar, Scores]:
        reply = best_reply(system, chain)
        flow = forward_pass(system, chain, close(system.stages, reply.gain))
        return total_cost(system, reply.values), scores_of(system, flow, reply.values)

    return probe


def overflow_to_infinity(cost: Scalar) -> Scalar:
    """An overflow often shows as NaN, which no comparison would take for the worst case."""
    return jnp.where(jnp.isnan(cost), jnp.inf, cost)


def set_out(
    ball: Ball, start: Chain, inside: Bool[Array, ""] | bool = True, beta: Array | None = None
) -> Climb:
    """A start that is not `inside` the ball only lends its gradient to the first step."""
    peak = no_peak(ball) if beta is None else no_peak(ball)._replace(beta=beta)
    return Climb(peak, start, jnp.ones_like(peak.cost), jnp.asarray(inside))


def ascend(
    probe: Probe, ball: Ball, start: Chain, tol: Scalar, max_steps: int, beta: Array | None = None
) -> Peak:
    """Step towards the best chain for the linearised cost, until the gap is below tol·scale."""
    return climb_on(probe, ball, set_out(ball, start, beta=beta), tol, max_steps, max_steps)[0].peak


def climb_on(
    probe: Probe, ball: Ball, climb: Climb, tol: Scalar, max_steps: Count, pause: Count
) -> tuple[Climb, Bool[Array, ""]]:
    """Carry an ascent on until its steps reach `pause`, and say whether it has more to take."""
    eps = epsilon_of(tol)

    def step(climb: Climb) -> Climb:
        peak, target, length, inside = climb
        direction = target - peak.chain
        chain = jnp.where(length == 1, target, peak.chain + length * direction)
        cost, scores = probe(chain)
        # Far from the top, or where α is small, some budget can go unspent at little loss.
        first, scale = peak.cost == -jnp.inf, scale_of(cost, chain, scores)
        loss = jnp.maximum(tol * scale, jnp.where(first, 0, peak.gap / 5)) / 20
        unspent = jnp.clip(divide_or_zero(loss, ball.worth(peak.beta)), tol / 20, _MOST_UNSPENT)
        unspent = jnp.where(inside, unspent, _MOST_UNSPENT)
        next_target, root = ball.best(scores, peak.beta, unspent)
        advantages = ball.advantages(scores)
        gap = jnp.sum(advantages * (next_target - chain)) + unspent * ball.worth(root.beta)
        gap = jnp.where(root.converged.all(), gap, jnp.nan)
        trial = Peak(chain, cost, gap, scale, root.beta, peak.steps)

        # Near the top the costs differ by round-off, and the slope has to judge instead.
        slope = jnp.sum(advantages * direction)
        level = (cost >= peak.cost - eps ** (2 / 3) * peak.scale) & (slope >= -peak.gap)
        better = first | (cost >= peak.cost) | level
        secant = jnp.where(slope < peak.gap, length * peak.gap / (peak.gap - slope), 1)
        length = jnp.where(
            better, jnp.clip(secant, 0.1, 1), jnp.clip(secant, length / 10, length / 2)
        )

        usable = jnp.isfinite(next_target).all()
        target = jnp.where(better, jnp.where(usable, next_target, ball.nominal), target)
        peak = select(better & inside, trial, peak)._replace(steps=peak.steps + 1)
        return Climb(peak, target, jnp.where(first, 1, length), jnp.bool_(True))

    def unfinished(climb: Climb) -> Bool[Array, ""]:
        peak = climb.peak
        climbing = (peak.gap > tol * peak.scale) & (climb.length > _SHORTEST_STEP)
        unstarted = (peak.cost == -jnp.inf) & (peak.steps < 2)
        return unstarted | (climbing & (peak.steps < max_steps))

    climb = loop_while(lambda now: unfinished(now) & (now.peak.steps < pause), step, climb)
    return climb, unfinished(climb)
