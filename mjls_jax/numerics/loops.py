"""Loops over time and over padded slots, and searches that autodiff does not enter."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from mjls_jax.numerics.lanes import TRACING_FOR_LANES
from mjls_jax.numerics.trees import Tree, select, take

Carry = TypeVar("Carry")


# Set while tracing code that autodiff will not enter, which can then take shortcuts.
VALUES_ONLY = jax.make_user_context(default_value=False)


def ranks(values: Shaped[Array, " slots"]) -> Int[Array, " slots"]:
    """How many values are higher than each, or equal and earlier. NaN counts as lowest.

    On a few dozen slots, comparing all pairs compiles and runs faster than a sort.
    """
    values = jnp.nan_to_num(values, nan=-jnp.inf, posinf=jnp.inf, neginf=-jnp.inf)
    mine, other = values[:, None], values[None]
    earlier = jnp.tri(len(values), k=-1, dtype=bool)
    return jnp.sum((other > mine) | ((other == mine) & earlier), axis=-1, dtype=jnp.int32)


def descending(values: Shaped[Array, " slots"]) -> Int[Array, " slots"]:
    """The indices that put the values in falling order."""
    slots = jnp.arange(len(values), dtype=jnp.int32)
    return jnp.zeros_like(slots).at[ranks(values)].set(slots, unique_indices=True)


def scan_time(
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    carry: Carry,
    inputs: Any,
    horizon: int,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """`lax.scan`, where a leaf with a time axis of size 1 serves every step without copies."""
    leaves, structure = jax.tree.flatten(inputs)
    shared = {i: leaf[0] for i, leaf in enumerate(leaves) if len(leaf) == 1}
    varying = {i: leaf for i, leaf in enumerate(leaves) if i not in shared}

    def body(carry: Carry, current: dict[int, Array]) -> tuple[Carry, Any]:
        merged = shared | current
        return step(carry, jax.tree.unflatten(structure, [merged[i] for i in range(len(leaves))]))

    return lax.scan(body, carry, varying, length=horizon, reverse=reverse)


def loop_while(
    unfinished: Callable[[Carry], Bool[Array, ""]], step: Callable[[Carry], Carry], state: Carry
) -> Carry:
    """`lax.while_loop`, with the state's scalars in one array. Counters must stay below 2²⁴.

    XLA compiles and launches a kernel for each array that a step writes, however small.
    """
    leaves, structure = jax.tree.flatten(state)
    dtypes = {
        i: leaf.dtype
        for i, leaf in enumerate(leaves)
        if leaf.ndim == 0 and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    }
    common = jnp.result_type(jnp.float32, *dtypes.values())

    def pack(state: Carry) -> tuple[Array, list]:
        leaves = jax.tree.leaves(state)
        scalars = [lax.convert_element_type(leaves[i], common) for i in dtypes]
        return jnp.stack(scalars), [None if i in dtypes else x for i, x in enumerate(leaves)]

    def unpack(packed: tuple[Array, list]) -> Carry:
        scalars, leaves = packed[0], list(packed[1])
        for place, (i, dtype) in enumerate(dtypes.items()):
            leaves[i] = lax.convert_element_type(lax.index_in_dim(scalars, place, 0, False), dtype)
        return jax.tree.unflatten(structure, leaves)

    return unpack(
        lax.while_loop(
            lambda x: unfinished(unpack(x)), lambda x: pack(step(unpack(x))), pack(state)
        )
    )


def prefers_sequence() -> bool:
    """Whether loops of unequal length should run in turn. Abreast, all wait for the slowest."""
    return jax.default_backend() == "cpu"


def fold_where(
    step: Callable[[Carry, Any], Carry], carry: Carry, wanted: Bool[Array, " slots"], inputs: Any
) -> Carry:
    """Step through the slots that are wanted, at no cost for the rest. Not for autodiff."""

    def visit(state: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, left = state
        slot = jnp.argmax(left)
        return step(carry, take(inputs, slot)), left & (jnp.arange(len(left)) != slot)

    return lax.while_loop(lambda state: state[1].any(), visit, (carry, wanted))[0]


def map_where(
    function: Callable[[Any], Tree], wanted: Bool[Array, " slots"], inputs: Any, otherwise: Tree
) -> Tree:
    """Map over the slots that are wanted; the rest get their entry of `otherwise`."""
    if not prefers_sequence():
        return select(wanted, jax.vmap(function)(inputs), otherwise)

    def fill(outputs: Tree, slot: tuple[Array, Any]) -> Tree:
        def place(leaf: Array, value: Array) -> Array:
            return lax.dynamic_update_index_in_dim(leaf, value, slot[0], 0)

        return jax.tree.map(place, outputs, function(slot[1]))

    if VALUES_ONLY.value:
        return fold_where(fill, otherwise, wanted, (jnp.arange(len(wanted)), inputs))

    @functools.partial(jax.checkpoint, prevent_cse=False)  # so that idle slots store nothing
    def visit(slot: tuple[Array, Any, Tree]) -> Tree:
        needed, inputs, otherwise = slot
        return lax.cond(needed, lambda: function(inputs), lambda: otherwise)

    return select(wanted, lax.map(visit, (_for_any_member(wanted), inputs, otherwise)), otherwise)


@jax.custom_batching.custom_vmap
def _for_any_member(flags: Bool[Array, " slots"]) -> Bool[Array, " slots"]:
    """The flags or, under `vmap`, their union over the batch.

    A `cond` on a batched flag runs both branches, and its derivative cannot be transposed.
    """
    return flags


_for_any_member.def_vmap(lambda _size, _batched, flags: (_for_any_member(flags.any(0)), False))


def run_search(search: Callable[[], Tree]) -> Tree:
    """Run an iteration whose length depends on the data, hidden from differentiation.

    Under `vmap` on a CPU, each member runs on its own and pays only for its own steps.
    """
    # Tracing turns the arrays that `search` closes over into arguments.
    with VALUES_ONLY(True):
        traced, shapes = jax.make_jaxpr(search, return_shape=True)()

    def run(arrays: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, arrays)

    in_turn = prefers_sequence() and not TRACING_FOR_LANES.value
    runner = jax.custom_batching.sequential_vmap(run) if in_turn else run
    return jax.tree.unflatten(
        jax.tree.structure(shapes), runner(lax.stop_gradient(list(traced.consts)))
    )
