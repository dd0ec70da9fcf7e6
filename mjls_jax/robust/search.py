"""Looking for the highest of many local maxima, with as many starts as the landscape needs.

Ascents run abreast, in sprints of a few steps. After each sprint, those that have arrived or
lost hope give their lanes to new starts, so that no ascent waits for a slower one.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.numerics.kernels import Scalar
from mjls_jax.numerics.lanes import in_lanes
from mjls_jax.numerics.loops import descending, fold_where
from mjls_jax.numerics.trees import put, repeat, select, take
from mjls_jax.passes.system import ClosedLoop, System
from mjls_jax.robust.ascent import Climb, Peak, against, climb_on, no_peak, set_out
from mjls_jax.robust.ball import Ball, are_twins
from mjls_jax.robust.starts import DRAWS_PER_SEARCH, draw_start, rare_transitions

DEFAULT_STARTS = 512

_SPRINT = 4
_FEWEST_STARTS = 32
_STARTS_PER_PEAK = 32
_RARE_WORTH = 3  # a peak that relies on a rare transition earns the starts of this many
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


class _State(NamedTuple):
    archive: _Archive
    climbs: Climb
    busy: Bool[Array, " lanes"]
    begun: Int[Array, ""]


def search(
    system: System,
    loop: ClosedLoop,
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
    probe, width = against(system, loop), _lane_count(system)
    slots, lanes = len(seeds), jnp.arange(width, dtype=jnp.int32)
    seed_order, seed_count = descending(seeded.astype(jnp.int32)), seeded.sum(dtype=jnp.int32)
    key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), attempt)

    def allowed(archive: _Archive) -> Int[Array, ""]:
        highest = archive.peaks.cost.max()
        rivals = jnp.clip(archive.distinct - 1, 0, jnp.where(highest > enough, 1, 2**20))
        starts = jnp.minimum(_FEWEST_STARTS + _STARTS_PER_PEAK * rivals, effort.starts)
        return seed_count + jnp.where((highest < jnp.inf) & (ball.radius.max() > 0), starts, 0)

    def refill(state: _State) -> _State:
        archive, climbs, busy, begun = state
        numbers = begun + jnp.sum((lanes[None] < lanes[:, None]) & ~busy[None], -1, jnp.int32)
        begins, from_seed = ~busy & (numbers < allowed(archive)), numbers < seed_count
        known = _with_running(archive.peaks, climbs.peak, busy)
        promising = jnp.minimum(_is_promising(known.cost, known).sum(), _MOST_VARIED)
        # Later attempts go further along the sequence, and so do not repeat earlier ones.
        draws = numbers - seed_count + DRAWS_PER_SEARCH * (attempt % 16)
        fresh, near = jax.vmap(draw_start, (None, 0, None, None, None, None))(
            key, draws, ball.nominal, known.chain, descending(known.cost), promising
        )
        fresh = select(near, jax.vmap(ball.pulled_in)(fresh), fresh)
        starts = select(from_seed, seeds[seed_order[numbers % slots]], fresh)
        climbs = select(
            begins, jax.vmap(set_out, (None, 0, 0))(ball, starts, from_seed | near), climbs
        )
        return _State(archive, climbs, busy | begins, begun + begins.sum(dtype=jnp.int32))

    def run(climb: Climb, busy: Array) -> tuple[Climb, Array]:
        pause = jnp.where(busy, climb.peak.steps + _SPRINT, 0)
        return climb_on(probe, ball, climb, effort.tol, effort.max_steps, pause)

    def sprint(state: _State) -> _State:
        archive, climbs, busy, begun = lax.cond(
            state.begun < allowed(state.archive), refill, lambda state: state, state
        )
        climbs, climbing = in_lanes(run)(climbs, busy)
        peaks, positions = climbs.peak, ball.position(climbs.peak.chain)
        known = _with_running(archive.peaks, peaks, busy).cost
        twins = are_twins(positions, jnp.concatenate([archive.positions, positions]))
        earlier = jnp.arange(slots + width)[None] < slots + lanes[:, None]
        own = peaks.cost[:, None]
        outdone = jnp.any(twins & jnp.where(earlier, known[None] >= own, known[None] > own), -1)
        ended = ~climbing | (peaks.gap < _HOPELESS * (known.max() - peaks.cost))
        archive = fold_where(
            functools.partial(_record, ball), archive, busy & ended & ~outdone, (peaks, positions)
        )
        return _State(archive, climbs, busy & ~ended & ~outdone, begun)

    empty = repeat(no_peak(ball), slots)
    state = _State(
        _Archive(empty, ball.position(empty.chain), jnp.int32(0)),
        repeat(set_out(ball, ball.nominal), width),
        jnp.zeros(width, bool),
        jnp.int32(0),
    )
    peaks = lax.while_loop(
        lambda state: state.busy.any() | (state.begun < allowed(state.archive)), sprint, state
    ).archive.peaks
    return take(peaks, descending(peaks.cost))


def _lane_count(system: System) -> int:
    """Each lane stores a pass over the horizon, so large problems get only a vector's worth."""
    return 16 if system.horizon * system.terminal.size <= 2**15 else 4


def _with_running(recorded: Peak, running: Peak, busy: Bool[Array, " lanes"]) -> Peak:
    running = running._replace(cost=jnp.where(busy, running.cost, -jnp.inf))
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), recorded, running)


def _record(ball: Ball, archive: _Archive, found: tuple[Peak, Array]) -> _Archive:
    """Let a peak displace its twin or, if it has none, the lowest in the archive."""
    peak, position = found
    known = archive.peaks.cost
    twins = are_twins(position[None], archive.positions)[0] & (known > -jnp.inf)
    slot = jnp.where(twins.any(), jnp.argmax(jnp.where(twins, known, -jnp.inf)), jnp.argmin(known))
    slot = jnp.where(peak.cost > known[slot], slot, len(known))
    peaks, positions = put((archive.peaks, archive.positions), slot, found)
    novel = ~twins.any() & _is_promising(peak.cost, peaks)
    worth = jnp.where(rare_transitions(peak.chain, ball.nominal).any(), _RARE_WORTH, 1)
    return _Archive(peaks, positions, archive.distinct + (novel * worth).astype(jnp.int32))


def _is_promising(cost: Array, peaks: Peak) -> Array:
    highest = jnp.argmax(peaks.cost)
    return cost > peaks.cost[highest] - _PROMISING * peaks.scale[highest]
