"""Batches on a CPU: in vector lanes, and a cache-sized block at a time."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from mjls_jax.numerics import loops
from mjls_jax.numerics.lanes import TRACING_FOR_LANES, in_lanes
from mjls_jax.numerics.trees import Tree, bytes_of, take

ABREAST = "abreast"  # names the code whose loops take much the same steps for every member


_FEWEST_LANES = 4
_MOST_LANES = 128
_BLOCK_BYTES = 2**20  # so that a block's work stays in the cache
_LONE_BYTES = 2**25  # past this, memory matters more than vector lanes


def in_blocks(
    function: Callable[[Any], Tree], batch: Any, width: int, count: Int[Array, ""] | int
) -> Tree:
    """Apply a function of `width` members to a batch's first `count`. Not for autodiff.

    The last block overlaps the one before it if it must, so nothing is padded.
    """
    size = len(jax.tree.leaves(batch)[0])
    function = jax.jit(function)  # so that its shapes come from the same trace

    def block(first: Array | int) -> Tree:
        return function(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, width), batch))

    def fill(index: Array, outputs: Tree) -> Tree:
        update = functools.partial(
            lax.dynamic_update_slice_in_dim, start_index=index * width, axis=0
        )
        return jax.tree.map(update, outputs, block(index * width))

    empty = jax.tree.map(
        lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), jax.eval_shape(block, 0)
    )
    return lax.fori_loop(0, -(-count // width), fill, empty)


def block_width(size: int, member_bytes: int) -> int:
    """How many of `size` members a CPU should run abreast."""
    if member_bytes > _LONE_BYTES:
        return 1
    fitting = _BLOCK_BYTES // max(member_bytes, 1)
    return min(size, _MOST_LANES, max(_FEWEST_LANES, 2 ** fitting.bit_length() // 2))


def abreast_under_vmap(function: Callable[[Any], Tree]) -> Callable[[Any], Tree]:
    """The function, which `vmap` on a CPU runs in lanes, a cache-sized block at a time."""
    if not loops.prefers_sequence() or TRACING_FOR_LANES.value:
        return function
    batchable = jax.custom_batching.custom_vmap(function)

    @batchable.def_vmap
    def _(size: int, batched: list, inputs: Any) -> tuple[Tree, Any]:
        varying, shared = eqx.partition(inputs, batched[0])

        def member(varying: Any) -> Tree:
            return function(eqx.combine(varying, shared))

        first = take(varying, 0)
        width = block_width(size, max(2 * bytes_of(first), bytes_of(jax.eval_shape(member, first))))
        if width < _FEWEST_LANES:
            outputs = jax.vmap(member)(varying)
        else:
            outputs = in_blocks(in_lanes(member), varying, width, size)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return jax.named_scope(ABREAST)(batchable)
