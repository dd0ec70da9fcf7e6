"""The search for a stationary policy that is stable under every chain in the ball."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from mjls_jax.numerics.kernels import Scalar, epsilon_of
from mjls_jax.numerics.loops import VALUES_ONLY
from mjls_jax.numerics.status import Status, first_fault, has_failed, unless
from mjls_jax.numerics.trees import select, take, with_fields, zeros_for
from mjls_jax.passes.stationary import (
    Stationary,
    mean_square_radius,
)
from mjls_jax.passes.system import (
    Chain,
    ClosedLoop,
    as_policy,
    close,
)
from mjls_jax.robust.ascent import Peak, Probe, climb_on, set_out
from mjls_jax.robust.ball import Ball
from mjls_jax.robust.optimum import Start, find_optimum
from mjls_jax.robust.search import Effort
from mjls_jax.robust.tie import Tie

_SLOTS = 16
_RADIUS_STARTS = 16
_ASCENT_STEPS = 200
_MOST_ATTEMPTS = 60
_LEAST_ADVANCE = 1e-3


class Attempt(NamedTuple):
    tie: Tie
    widest: Peak  # the chain of largest radius
    status: Int[Array, ""]
    steps: Int[Array, ""]


class _Widening(NamedTuple):
    last: Attempt
    start: Start
    safe: Scalar  # the largest share of the radii on which a policy was stable
    share: Scalar  # the next to try
    attempts: Int[Array, ""]
    unfinished: Bool[Array, ""]


def widen(system: Stationary, ball: Ball, effort: Effort, status: Array) -> Attempt:
    """Solve on the whole ball or, if the first policy is unstable there, on ever larger parts.

    The worst cost soars near the edge of stability, so each solve pushes that edge outwards.
    """

    def attempt(share: Scalar, start: Start) -> Attempt:
        part = with_fields(ball, radius=share * ball.radius)
        tie, _, outcome, steps = find_optimum(system, part, start, effort, status, _SLOTS)
        widest = _widest(system, close(system.stages, tie.point.gain), part, tie.chain)
        failure = jnp.where(has_failed(outcome), outcome, unless(widest.cost < 1, Status.OVERFLOW))
        return Attempt(tie, widest, first_fault(failure, outcome), steps)

    def advance(state: _Widening) -> _Widening:
        last, start, safe, share, count, _ = state
        now = attempt(share, start)
        stable, (gain, chains, weights) = ~has_failed(now.status), now.tie.point
        start = select(stable, Start(as_policy(system, gain), chains, weights, stable), start)
        further = jnp.where(stable, jnp.minimum(3 * share - 2 * safe, 1), (safe + share) / 2)
        safe = jnp.where(stable, share, safe)
        hopeful = (stable | (now.status == int(Status.OVERFLOW))) & (count < _MOST_ATTEMPTS)
        again = hopeful & (safe < 1) & (stable | (further - safe > _LEAST_ADVANCE * further))
        now = now._replace(steps=last.steps + now.steps)
        return _Widening(now, start, safe, further, count + 1, again)

    zero = jnp.zeros_like(effort.tol)
    gain = jnp.zeros((*system.chain.shape[:2], *system.stages.B.mT.shape[2:]), zero.dtype)
    chains = jnp.zeros((_SLOTS, *system.chain.shape), zero.dtype)
    start = Start(as_policy(system, gain), chains, chains[:, 0, 0, 0], jnp.bool_(False))
    untried = zeros_for(attempt, zero, start)
    state = _Widening(untried, start, zero, zero + 1, jnp.int32(0), jnp.bool_(True))
    found, _, safe, *_ = lax.while_loop(lambda state: state.unfinished, advance, state)
    short = (safe < 1) & (~has_failed(found.status) | (found.status == int(Status.OVERFLOW)))
    return found._replace(status=first_fault(unless(~short, Status.UNSTABILISABLE), found.status))


def growth_of(system: Stationary, loop: ClosedLoop, rough: bool = False) -> Probe:
    def probe(chain: Chain) -> tuple[Scalar, Chain]:
        with VALUES_ONLY(False):
            return jax.value_and_grad(mean_square_radius, 1)(system, chain, loop, rough)

    return probe


def _widest(system: Stationary, loop: ClosedLoop, ball: Ball, worst: Chain) -> Peak:
    """Ascents from the costliest chain, from a pull towards each mode, and from random chains."""
    modes, dtype = worst.shape[-1], worst.dtype
    pulls = jnp.broadcast_to(3 * jnp.eye(modes, dtype=dtype)[:, None, None], (modes, *worst.shape))
    noise = 2 * jax.random.logistic(jax.random.key(0), (_RADIUS_STARTS, *worst.shape), dtype)
    wild = jax.nn.softmax(jnp.concatenate([pulls, noise]), where=ball.nominal[None] > 0)
    starts, tol = jnp.concatenate([worst[None], wild]), jnp.asarray(epsilon_of(worst) ** 0.6, dtype)

    def ascend(start: tuple[Chain, Bool[Array, ""]]) -> Peak:
        probe, climb = growth_of(system, loop, rough=True), set_out(ball, *start)
        return climb_on(probe, ball, climb, tol, _ASCENT_STEPS, _ASCENT_STEPS)[0].peak

    peaks = lax.map(ascend, (starts, jnp.arange(len(starts)) == 0))
    widest = take(peaks, jnp.argmax(peaks.cost))
    return widest._replace(cost=mean_square_radius(system, widest.chain, loop))
