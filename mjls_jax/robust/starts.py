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
) -> Chain:
    """Half explore afresh. Half vary one of the first `count` peaks that `promising` lists."""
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
    return jnp.where((number % 2 == 0) | (count == 0), fresh, varied)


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
