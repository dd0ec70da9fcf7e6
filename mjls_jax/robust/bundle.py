"""A padded set of chains in the ball, each of which bounds the worst case from below."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.numerics.kernels import Scalar, epsilon_of
from mjls_jax.numerics.loops import descending, map_where, ranks
from mjls_jax.numerics.trees import put, repeat
from mjls_jax.passes.backward import policy_values, total_cost
from mjls_jax.passes.system import Chain, Gain, System, close
from mjls_jax.robust.ascent import Peak, no_peak, overflow_to_infinity
from mjls_jax.robust.ball import Ball, are_twins
from mjls_jax.robust.cuts import Weights

_GRACE = 3  # idle steps before a chain gives way to a higher twin


class Bundle(NamedTuple):
    chains: Float[Array, "slots T Z Z"]
    betas: Float[Array, "slots *rows"]
    live: Bool[Array, " slots"]
    idle: Int[Array, " slots"]  # steps since the chain last had weight
    weights: Weights


def bundle_of(peak: Peak, slots: int) -> Bundle:
    first = jnp.arange(slots) == 0
    chains, betas = repeat((peak.chain, peak.beta), slots)
    return Bundle(chains, betas, first, jnp.zeros(slots, jnp.int32), first.astype(chains.dtype))


def bundle_near(ball: Ball, chains: Float[Array, "slots T Z Z"], weights: Weights) -> Bundle:
    """The chains of positive weight, moved to or from the nominal until on this ball's edge."""
    live, empty = weights > 0, repeat(no_peak(ball), len(weights))
    chains = map_where(
        lambda chain: ball.best(ball.log_ratio(chain), empty.beta[0])[0], live, chains, empty.chain
    )
    weights = jnp.where(live, weights, 0)
    return Bundle(
        chains, empty.beta, live, jnp.zeros(len(live), jnp.int32), weights / weights.sum()
    )


def join(
    bundle: Bundle, costs: Float[Array, " slots"], peaks: Peak, wanted: Bool[Array, " slots"]
) -> tuple[Bundle, Int[Array, " slots"]]:
    """Put the highest wanted peaks in the idlest slots, and say where each went.

    A peak that is left out goes past the end. A full bundle admits only a few at a time, or it
    would forget the chains that are about to matter again.
    """
    slots = len(wanted)
    # Chains that differ only in rows that they never reach are copies, and cost exactly the same.
    others = jnp.concatenate([jnp.where(bundle.live, costs, -jnp.inf), peaks.cost])
    own = peaks.cost[:, None]
    same = jnp.abs(others[None] - own) <= 2 * epsilon_of(costs) * jnp.abs(own)
    copies = jnp.any(same & jnp.tri(slots, 2 * slots, slots - 1, dtype=bool), axis=-1)
    wanted &= jnp.isfinite(peaks.cost) & ~copies
    rank = ranks(jnp.where(wanted, peaks.cost, -jnp.inf))
    idleness = jnp.where(bundle.live, bundle.idle, 2**30) - (bundle.weights > 0)
    places = descending(idleness)[rank]
    room = jnp.maximum(jnp.sum(~bundle.live), slots // 8 + 1)
    places = jnp.where(wanted & (rank < room) & (bundle.weights[places] == 0), places, slots)
    idle, weights = jnp.zeros_like(bundle.idle), jnp.zeros_like(bundle.weights)
    return put(bundle, places, Bundle(peaks.chain, peaks.beta, wanted, idle, weights)), places


def reweigh(ball: Ball, bundle: Bundle, weights: Weights, costs: Float[Array, " slots"]) -> Bundle:
    """Take new weights, and free the slots of idle chains that a higher twin stands for."""
    idle = jnp.where(weights > 0, 0, bundle.idle + 1)
    positions = ball.position(bundle.chains)
    higher = bundle.live[None] & (costs[None] > costs[:, None])
    outdone = jnp.any(are_twins(positions, positions) & higher, axis=-1)
    live = bundle.live & ~(outdone & (idle > _GRACE))
    return bundle._replace(live=live, idle=idle, weights=weights)


def costs_of(
    system: System, gain: Gain, chains: Float[Array, "slots T Z Z"], live: Bool[Array, " slots"]
) -> Float[Array, " slots"]:
    """The cost under each live chain, and −∞ for the rest."""
    loop = close(system.stages, gain)

    def cost(chain: Chain) -> Scalar:
        return overflow_to_infinity(total_cost(system, policy_values(system, chain, loop)))

    return map_where(cost, live, chains, jnp.full(len(live), -jnp.inf, gain.dtype))
