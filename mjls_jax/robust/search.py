"""Looking for the highest of many local maxima, with as many starts as the landscape needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.numerics.loops import descending, map_where, put, repeat, take
from mjls_jax.robust.ascent import Peak, Probe, Scalar, ascend, no_peak
from mjls_jax.robust.ball import Ball, are_twins
from mjls_jax.robust.starts import draw_start

DEFAULT_STARTS = 512

_BATCH = 8
_FEWEST_STARTS = 32
_STARTS_PER_PEAK = 32
_PROMISING = 0.3  # peaks within this fraction of the highest earn starts, and are varied
_MOST_VARIED = 24
_HOPELESS = 0.02  # an ascent is dropped once its gap is this fraction of its deficit


class Effort(NamedTuple):
    tol: Scalar
    max_steps: Int[Array, ""]  # for each ascent
    starts: Int[Array, ""]  # the most random starts


class _Archive(NamedTuple):
    peaks: Peak  # the highest distinct ones so far
    positions: Float[Array, "slots size"]
    distinct: Int[Array, ""]


def search(
    probe: Probe,
    ball: Ball,
    seeds: Float[Array, "slots T Z Z"],
    seeded: Bool[Array, " slots"],
    effort: Effort,
    attempt: Int[Array, ""] | int = 0,
    enough: Scalar | float = jnp.inf,
) -> Peak:
    """The highest distinct peaks, in falling order, one for each slot.

    The marked seeds go first. Then each new peak that turns up earns more random starts, which
    are the same on every call with that `attempt`. A peak above `enough` cuts the search short.
    """
    slots = len(seeds)
    seed_order, seed_count = descending(seeded.astype(jnp.int32)), seeded.sum(dtype=jnp.int32)
    seed_batches = -(-seed_count // _BATCH)
    key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), attempt)

    def climb_batch(state: tuple[_Archive, Array]) -> tuple[_Archive, Array]:
        archive, batch = state
        known, from_seed = archive.peaks.cost, batch < seed_batches
        numbers = batch * _BATCH + jnp.arange(_BATCH, dtype=jnp.int32)
        ranking = descending(known)
        promising = jnp.minimum(_is_promising(known, archive.peaks).sum(), _MOST_VARIED)

        def give_up(peak: Peak) -> Bool[Array, ""]:
            twins = are_twins(ball.position(peak.chain)[None], archive.positions)[0]
            hopeless = peak.gap < _HOPELESS * (known.max() - peak.cost)
            return hopeless | jnp.any(twins & (known >= peak.cost))

        def climb(number: Array) -> Peak:
            # Later attempts go further along the sequence, and so do not repeat earlier ones.
            draw = number + 1024 * (attempt % 16)
            fresh = draw_start(key, draw, ball.nominal, archive.peaks.chain, ranking, promising)
            start = jnp.where(from_seed, seeds[seed_order[number % slots]], fresh)
            return ascend(
                probe, ball, start, effort.tol, effort.max_steps, inside=from_seed, give_up=give_up
            )

        wanted = ~from_seed | (numbers < seed_count)
        peaks = map_where(climb, wanted, numbers, repeat(no_peak(ball), _BATCH))
        return lax.scan(_record, archive, (peaks, ball.position(peaks.chain)))[0], batch + 1

    def unfinished(state: tuple[_Archive, Array]) -> Bool[Array, ""]:
        archive, batch = state
        highest = archive.peaks.cost.max()
        earned = _STARTS_PER_PEAK * jnp.minimum(
            archive.distinct - 1, jnp.where(highest > enough, 1, 2**20)
        )
        allowed = jnp.minimum(_FEWEST_STARTS + earned, effort.starts)
        worthwhile = (highest < jnp.inf) & (ball.radius.max() > 0)
        return (batch < seed_batches) | (worthwhile & ((batch - seed_batches) * _BATCH < allowed))

    empty = repeat(no_peak(ball), slots)
    archive = _Archive(empty, ball.position(empty.chain), jnp.int32(0))
    peaks = lax.while_loop(unfinished, climb_batch, (archive, jnp.int32(0)))[0].peaks
    return take(peaks, descending(peaks.cost))


def _record(archive: _Archive, found: tuple[Peak, Array]) -> tuple[_Archive, None]:
    """Let a peak displace its twin or, if it has none, the lowest in the archive."""
    peak, position = found
    known = archive.peaks.cost
    twins = are_twins(position[None], archive.positions)[0] & (known > -jnp.inf)
    slot = jnp.where(twins.any(), jnp.argmax(jnp.where(twins, known, -jnp.inf)), jnp.argmin(known))
    slot = jnp.where(peak.cost > known[slot], slot, len(known))
    peaks, positions = put((archive.peaks, archive.positions), slot, found)
    novel = ~twins.any() & _is_promising(peak.cost, peaks)
    return _Archive(peaks, positions, archive.distinct + novel.astype(jnp.int32)), None


def _is_promising(cost: Array, peaks: Peak) -> Array:
    return cost >= peaks.cost.max() - _PROMISING * peaks.scale.max()
