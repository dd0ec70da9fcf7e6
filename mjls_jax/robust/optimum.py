"""The whole search for the robust policy: the lower bound, the min-max rounds and the polish."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.control.nominal import best_reply
from mjls_jax.model.policy import Policy
from mjls_jax.numerics.loops import loop_while
from mjls_jax.numerics.status import first_fault, overflow_in
from mjls_jax.numerics.trees import select
from mjls_jax.passes.system import Gain, System, lift_gain
from mjls_jax.robust.ascent import Peak, against_best_reply, ascend
from mjls_jax.robust.ball import Ball
from mjls_jax.robust.bundle import Bundle, bundle_near, bundle_of
from mjls_jax.robust.minimax import minimax, untried
from mjls_jax.robust.peak import Summit, polish_peak
from mjls_jax.robust.search import Effort
from mjls_jax.robust.tie import Tie, distance_moved, tighten, unpolished

POLICY_STEPS = 2000

_LOWER_STEPS = 400
_MOST_RESTARTS = 3
_CROWD = 16  # with this many tied chains, hundreds nearly tie, and one search often misses the top


class Start(NamedTuple):
    policy: Policy
    chains: Float[Array, "slots T Z Z"]
    weights: Float[Array, " slots"]
    needed: Bool[Array, ""] | None = None  # even if it is a saddle point


class _State(NamedTuple):
    tie: Tie
    bundle: Bundle
    status: Int[Array, ""]
    steps: Int[Array, ""]
    restarts: Int[Array, ""]
    unfinished: Bool[Array, ""]


@functools.partial(jax.jit, static_argnames="slots")  # so that a gradient reuses the trace
def find_optimum(
    system: System, ball: Ball, start: Start | None, effort: Effort, status: Array, slots: int
) -> tuple[Tie, Summit, Int[Array, ""], Int[Array, ""]]:
    """Begin with the max-min chain and its best reply, which end the matter at a saddle point."""
    probe = against_best_reply(system)
    lower = ascend(probe, ball, ball.nominal, effort.tol / 10, _LOWER_STEPS)
    lower, exact = polish_peak(probe, ball, lower, effort.tol, _LOWER_STEPS, smooth=True)
    replies = lax.map(functools.partial(best_reply, system), jnp.stack([ball.nominal, lower.chain]))
    nominal, gain = replies.gain
    bundle = bundle_of(lower, slots)
    if start is not None:
        # An earlier saddle point, or an earlier failure, has nothing to add.
        useful = jnp.sum(start.weights > 0) > 1 if start.needed is None else start.needed
        gain, bundle = select(useful, _resume(system, ball, start, slots), (gain, bundle))

    status = first_fault(status, *replies.status, overflow_in(lower.cost))
    effort = select(
        status == 0, effort, effort._replace(max_steps=jnp.int32(0), starts=jnp.int32(0))
    )
    tie, _, outcome, steps, *_ = _settle(system, ball, gain, bundle, lower, nominal, effort)
    lower = lower._replace(cost=jnp.minimum(lower.cost, tie.cost))  # they may cross by round-off
    return tie, Summit(lower, exact), first_fault(status, overflow_in(tie.cost), outcome), steps


def _settle(
    system: System,
    ball: Ball,
    gain: Gain,
    bundle: Bundle,
    lower: Peak,
    nominal: Gain,
    effort: Effort,
) -> _State:
    """Min-max rounds and a polish, repeated until the polished gains have faced a search.

    The polish can move gains far in modes that no tied chain reaches, but that another could.
    """

    def restart(state: _State) -> _State:
        gain, left = state.tie.point.gain, effort._replace(max_steps=effort.max_steps - state.steps)
        found, status, steps = minimax(
            system, ball, gain, state.bundle, lower, nominal, left, state.restarts
        )
        upheld = state.tie.exact & found.confirmed & (found.gain == gain).all()
        tie = tighten(system, ball, found._replace(confirmed=found.confirmed & ~upheld), effort.tol)
        moved = distance_moved(tie, found) > 3 * jnp.sqrt(effort.tol)
        crowded = found.confirmed & (jnp.sum(found.bundle.weights > 0) >= _CROWD)
        # A chain that the last search added has no weight yet, and can foil the polish.
        foiled = found.confirmed & ~tie.exact & (state.restarts == 0)
        allowed = (state.restarts < _MOST_RESTARTS) & (steps < left.max_steps)
        again = (moved | crowded | foiled) & allowed
        tie = select(upheld, state.tie, select(moved & ~again, unpolished(found), tie))
        bundle = found.bundle._replace(
            chains=select(tie.live, tie.point.chains, found.bundle.chains),
            live=tie.live | found.bundle.live,
            weights=tie.point.weights,
        )
        return _State(tie, bundle, status, state.steps + steps, state.restarts + 1, again)

    zero = jnp.int32(0)
    state = _State(
        unpolished(untried(ball, gain, bundle)), bundle, zero, zero, zero, jnp.bool_(True)
    )
    return loop_while(lambda state: state.unfinished, restart, state)


def _resume(system: System, ball: Ball, start: Start, slots: int) -> tuple[Gain, Bundle]:
    chains, weights = jax.tree.map(
        lambda leaf: leaf.at[jnp.arange(slots)].get(mode="fill", fill_value=0),
        (start.chains, start.weights),
    )
    return lift_gain(system, start.policy), bundle_near(ball, chains, weights)
