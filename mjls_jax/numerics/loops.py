"""Loops over time, over padded slots and over batches."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

Carry = TypeVar("Carry")
Tree = TypeVar("Tree")


def select(condition: Bool[Array, "..."], yes: Tree, no: Tree) -> Tree:
    """`where` on pytrees. The condition's axes are the leaves' leading ones."""

    def pick(a: Array, b: Array) -> Array:
        trailing = tuple(range(condition.ndim, jnp.ndim(a)))
        return jnp.where(jnp.expand_dims(condition, trailing), a, b)

    return jax.tree.map(pick, yes, no)


def take(tree: Tree, index: Any) -> Tree:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put(tree: Tree, index: Any, values: Tree) -> Tree:
    """Set entries along the leading axis of every leaf. An index past the end sets nothing."""
    return jax.tree.map(lambda leaf, value: leaf.at[index].set(value, mode="drop"), tree, values)


def repeat(tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), tree)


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


def zeros_for(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """A placeholder for the function's result, so that a loop compiles it only in its body."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))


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


def prefers_sequence() -> bool:
    """Whether loops of unequal length should run in turn. Abreast, all wait for the slowest."""
    return jax.default_backend() == "cpu"


def map_where(
    function: Callable[[Any], Tree], wanted: Bool[Array, " slots"], inputs: Any, otherwise: Tree
) -> Tree:
    """Map over the slots that are wanted; the rest get their entry of `otherwise`."""
    if not prefers_sequence():
        return select(wanted, jax.vmap(function)(inputs), otherwise)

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
    traced, shapes = jax.make_jaxpr(search, return_shape=True)()

    def run(arrays: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, arrays)

    runner = jax.custom_batching.sequential_vmap(run) if prefers_sequence() else run
    return jax.tree.unflatten(
        jax.tree.structure(shapes), runner(lax.stop_gradient(list(traced.consts)))
    )
