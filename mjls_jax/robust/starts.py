"""Where ascents begin.

A start may lie far outside the ball, as only its gradient is used. That gradient shows what a
run of unlikely transitions would cost together; one from inside shows what each costs alone.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mjls_jax.passes.system import Chain

DRAWS_PER_SEARCH = 1024

_FIRST_APART = 32
_RARE = 100  # a chain that makes a transition this much likelier relies on a rare one
_LONGEST_WINDOW = 64  # over more steps, a wild chain's gradient overflows or says little

# Multiples of these fill the unit cube evenly, so that even a few starts are of every kind.
_STRIDES = np.sqrt([2, 3, 5, 7, 11, 13]) % 1


def draw_start(
    key: PRNGKeyArray,
    number: Int[Array, ""],
    nominal: Chain,
    peaks: Float[Array, "slots T Z Z"],
    promising: Int[Array, " slots"],
    count: Int[Array, ""],
) -> tuple[Chain, Bool[Array, ""]]:
    """A start, and whether it is near enough to the ball to be climbed from.

    Half explore afresh. Half vary one of the first `count` peaks that `promising` lists.
    """
    horizon, dtype = len(nominal), nominal.dtype
    steps = jnp.arange(horizon, dtype=dtype)
    kind, width, place, rank, drift, change = (number.astype(dtype) * _STRIDES.astype(dtype)) % 1
    # Where peaks abound, the highest often keeps the first modes on paths that never meet.
    late = number % DRAWS_PER_SEARCH >= _FIRST_APART
    apart = late & ((number % 6 == 0) | (number % 12 == 1))
    kind = jnp.where(apart, 0, kind)
    wild = _wild_chain(jax.random.fold_in(key, number), nominal, kind, apart)

    def window(first: Array, length: Array) -> Array:
        return ((first <= steps) & (steps < first + length))[:, None, None]

    # Early steps matter most often, as the state has yet to settle.
    first = jnp.floor(horizon * place**2)
    longest = min(horizon, _LONGEST_WINDOW)
    whole = window(jnp.floor((horizon - longest + 1) * place**2), jnp.asarray(longest, dtype))
    stretch = window(first, 2 * longest**width)
    fresh = jnp.where(jnp.where(kind < 0.5, whole, stretch), wild, nominal)

    # The same attack, a little earlier or later, is the likeliest place for another peak.
    peak = peaks[promising[(rank * count.astype(dtype)).astype(jnp.int32)]]
    near = jnp.asarray([1, -1, 1, -1, 2, -2, 0, 0, 0, 0], dtype)[(10 * drift).astype(jnp.int32)]
    shift = jnp.where(drift < 0.9, near, jnp.round(horizon * (width - 0.3)))
    moved = peak[jnp.clip(steps - shift, 0, horizon - 1).astype(jnp.int32)]
    moved = jnp.where(window(shift, jnp.asarray(horizon, dtype)), moved, nominal)
    lead_in = window(jnp.zeros_like(shift), jnp.maximum(shift, jnp.ceil(3 * width))) & (
        change < 0.4
    )
    altered = jnp.where(shift == 0, window(first, jnp.ceil(3 * width)), lead_in)
    varied = jnp.where(altered, wild, moved)
    # So is the opening of one attack with the ending of another.
    other = peaks[promising[(change * count.astype(dtype)).astype(jnp.int32)]]
    crossed = jnp.where(window(jnp.ceil((horizon - 1) * width), first + horizon), other, peak)
    varied = jnp.where(late & (number % 4 == 3), crossed, varied)
    rerouting = late & (number % 4 == 1) & (count > 0) & rare_transitions(peak, nominal).any()
    rerouted = _rerouted(peak, nominal, jnp.where(drift < 0.2, -1, first).astype(jnp.int32), change)
    varied = jnp.where(rerouting, rerouted, varied)
    return jnp.where((number % 2 == 0) | (count == 0), fresh, varied), rerouting


def rare_transitions(chain: Chain, nominal: Chain) -> Chain:
    """The chain's probabilities where the nominal's are far lower, and 0 elsewhere."""
    return jnp.where(chain > _RARE * nominal, chain, 0)


def _rerouted(peak: Chain, nominal: Chain, step: Int[Array, ""], source: Float[Array, ""]) -> Chain:
    """The attack that follows a rare transition, begun at a new step (or −1) from a random mode.

    Each such beginning has a peak of its own. The cost is then a product of small probabilities,
    and a step along its gradient would upset their balance, so this start keeps it.
    """
    rare, steps, modes = rare_transitions(peak, nominal), *map(jnp.arange, nominal.shape[:2])
    entry, _, fault = jnp.unravel_index(jnp.argmax(rare), rare.shape)
    step = jnp.where(step < 0, entry, step)
    row = (fault + 1 + (source * (len(modes) - 1)).astype(fault.dtype)) % len(modes)
    later = steps - step + entry
    follows = ((steps > step) & (later < len(steps)))[:, None, None]
    chain = jnp.where(follows, peak[jnp.clip(later, 0, len(steps) - 1)], nominal)
    return chain.at[step, row].add(rare.max() * ((modes == fault) - nominal[step, row]))


def _wild_chain(
    key: PRNGKeyArray, nominal: Chain, kind: Float[Array, ""], apart: Bool[Array, ""]
) -> Chain:
    """Random rows, one random path, a path that lingers in each mode, or a stay in one mode.

    If `apart`, each step instead sends every mode to a different one.
    """
    noise = jax.random.logistic(key, nominal.shape, nominal.dtype)
    steps = jnp.arange(len(nominal))
    switches = noise[:, -1, -1] > jnp.where(
        kind < 0.5, -jnp.inf, jnp.where(kind < 0.75, 1, jnp.inf)
    )
    path = noise[lax.cummax(jnp.where(switches, steps, 0)), :1]
    logits = jnp.where(kind < 0.35, 1.2 * noise, 8 * path)
    modes = np.arange(nominal.shape[-1])
    logits = jnp.where(apart, 30 * path[:, 0, (modes[None] - modes[:, None]) % len(modes)], logits)
    wild = jax.nn.softmax(jnp.where(nominal > 0, logits, -jnp.inf))
    return jnp.where(kind < 0.5, wild, 0.7 * wild + 0.3 * nominal)
