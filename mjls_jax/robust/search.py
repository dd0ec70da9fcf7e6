"""Looking for the highest of many local maxima, with as many starts as the landscape needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.numerics.loops import map_where, put, repeat, take
from mjls_jax.passes.system import Chain
from mjls_jax.robust.ascent import Peak, Probe, Scalar, ascend, no_peak
from mjls_jax.robust.ball import Ball, are_twins

DEFAULT_STARTS = 512

_BATCH = 8
_FEWEST_STARTS = 16
_STARTS_PER_PEAK = 32
_LONGEST_WINDOW = 64  # over more steps, a wild chain's gradient overflows or says little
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
    seed_order, seed_count = jnp.argsort(~seeded), seeded.sum(dtype=jnp.int32)
    seed_batches = -(-seed_count // _BATCH)
    key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), attempt)

    def climb_batch(state: tuple[_Archive, Array]) -> tuple[_Archive, Array]:
        archive, batch = state
        known, from_seed = archive.peaks.cost, batch < seed_batches
        numbers = batch * _BATCH + jnp.arange(_BATCH, dtype=jnp.int32)

        def give_up(peak: Peak) -> Bool[Array, ""]:
            twins = are_twins(ball.position(peak.chain)[None], archive.positions)[0]
            hopeless = peak.gap < _HOPELESS * (known.max() - peak.cost)
            return hopeless | jnp.any(twins & (known >= peak.cost))

        def climb(number: Array) -> Peak:
            fresh = _random_start(jax.random.fold_in(key, number), ball, archive.peaks)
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
        earned = _STARTS_PER_PEAK * jnp.minimum(archive.distinct - 1, jnp.where(highest > enough, 1, 2**20))
        allowed = jnp.minimum(_FEWEST_STARTS + earned, effort.starts)
        worthwhile = (highest < jnp.inf) & (ball.radius.max() > 0)
        return (batch < seed_batches) | (worthwhile & ((batch - seed_batches) * _BATCH < allowed))

    empty = repeat(no_peak(ball), slots)
    archive = _Archive(empty, ball.position(empty.chain), jnp.int32(0))
    peaks = lax.while_loop(unfinished, climb_batch, (archive, jnp.int32(0)))[0].peaks
    return take(peaks, jnp.argsort(-peaks.cost))


def _record(archive: _Archive, found: tuple[Peak, Array]) -> tuple[_Archive, None]:
    """Let a peak displace its twin or, if it has none, the lowest in the archive."""
    peak, position = found
    known = archive.peaks.cost
    twins = are_twins(position[None], archive.positions)[0] & (known > -jnp.inf)
    slot = jnp.where(twins.any(), jnp.argmax(jnp.where(twins, known, -jnp.inf)), jnp.argmin(known))
    slot = jnp.where(peak.cost > known[slot], slot, len(known))
    peaks, positions = put((archive.peaks, archive.positions), slot, found)
    novel = ~twins.any() & (peak.cost > -jnp.inf)
    return _Archive(peaks, positions, archive.distinct + novel), None


def _random_start(key: Array, ball: Ball, peaks: Peak) -> Chain:
    """A chain that does something drastic for a stretch of time, however far outside the ball.

    Its gradient shows what a run of unlikely transitions would cost together. The gradient at
    a chain inside the ball shows only what each would cost alone.
    """
    horizon, modes, _ = ball.nominal.shape
    draws = jax.random.uniform(key, (horizon * modes * modes + 6,), ball.nominal.dtype)
    kind, width, place, whole, parent, rank = draws[:6]
    noise = draws[6:].reshape(ball.nominal.shape)
    noise = jnp.log((noise + 1e-6) / (1 - noise))

    # A chain of random rows, one path of modes, or one mode to enter and stay in.
    logits = jnp.where(kind < 0.5, 1.2 * noise, 8 * jnp.where(kind < 0.8, noise[:, :1], noise[:1, :1]))
    wild = jax.nn.softmax(jnp.where(ball.nominal > 0, logits, -jnp.inf))

    longest = min(horizon, _LONGEST_WINDOW)
    length = jnp.where(whole < 0.5, longest, jnp.ceil(longest**width))
    # Early steps matter most often, as the state has yet to settle.
    first = jnp.floor((horizon - length + 2) ** place) - 1
    steps = jnp.arange(horizon, dtype=first.dtype)
    window = (first <= steps) & (steps < first + length)

    known = jnp.minimum(jnp.sum(peaks.cost > -jnp.inf), 8).astype(rank.dtype)
    high = jnp.argsort(-peaks.cost)[(rank * known).astype(jnp.int32)]
    elsewhere = jnp.where(parent < 0.5, ball.nominal, peaks.chain[high])
    return jnp.where(window[:, None, None], wild, elsewhere)
