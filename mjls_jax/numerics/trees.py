"""Array operations on every leaf of a pytree."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

Tree = TypeVar("Tree")


def select(condition: Bool[Array, "..."], yes: Tree, no: Tree) -> Tree:
    """`where` on pytrees. The condition's axes are the leaves' leading ones."""

    def pick(a: Array, b: Array) -> Array:
        trailing = tuple(range(condition.ndim, jnp.ndim(a)))
        return jnp.where(jnp.expand_dims(condition, trailing), a, b)

    return jax.tree.map(pick, yes, no)


def zero_unless(condition: Bool[Array, "..."], array: Array) -> Array:
    return select(condition, array, jnp.zeros((), array.dtype))


def take(tree: Tree, index: Any) -> Tree:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put(tree: Tree, index: Any, values: Tree) -> Tree:
    """Set entries along the leading axis of every leaf. An index past the end sets nothing."""
    return jax.tree.map(lambda leaf, value: leaf.at[index].set(value, mode="drop"), tree, values)


def repeat(tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), tree)


def bytes_of(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def zeros_for(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """A placeholder for the function's result, so that a loop compiles it only in its body."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))


def unchecked(kind: type[Tree], **fields: Any) -> Tree:
    """A module with these fields, past its constructor, as JAX rebuilds one from its leaves."""
    module = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(module, name, value)
    return module


def prepend(first: Tree, later: Tree) -> Tree:
    """One more entry at the head of every leaf's leading axis."""
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, later)


def in_precision(tree: Tree, dtype: Any = None) -> Tree:
    """With every leaf in this precision: by default the highest of theirs and JAX's own."""
    dtype = dtype or jnp.result_type(float, *jax.tree.leaves(tree))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def fields_of(module: Any) -> dict[str, Any]:
    return {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}


def with_fields(module: Tree, **changes: Any) -> Tree:
    """A changed copy, past the constructor."""
    return unchecked(type(module), **(fields_of(module) | changes))
