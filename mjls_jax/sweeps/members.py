"""A batch as plain NumPy arrays on the host, and back."""

import numbers
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from mjls_jax.model.problem import Problem, stack
from mjls_jax.model.values import is_traced

Columns = list[np.ndarray]  # one for each leaf, with a row for each member


class Member(NamedTuple):
    """What one member of a batch is like."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @property
    def stored(self) -> list[jax.ShapeDtypeStruct]:
        """The leaves as the host holds them: random keys become their integers."""
        return [jax.eval_shape(as_data, leaf) if _is_key(leaf) else leaf for leaf in self.leaves]

    @property
    def names(self) -> list[str]:
        tree = jax.tree.unflatten(self.structure, range(len(self.leaves)))
        return [
            f"result{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(tree)
        ]

    def empty(self, count: int) -> Columns:
        return [np.empty((count, *leaf.shape), leaf.dtype) for leaf in self.stored]

    def restore(self, columns: list) -> Any:
        """The pytree, of one member or of many, that these stored leaves stand for."""
        leaves = [
            jax.random.wrap_key_data(column, dtype=leaf.dtype) if _is_key(leaf) else column
            for column, leaf in zip(columns, self.leaves, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)


def as_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def read_batch(batch: Any) -> tuple[Member, Columns]:
    if is_traced(batch):
        raise ValueError(
            "sweep gathers results on the host, so it cannot run under jit, vmap or grad. Use "
            "jax.vmap there, or differentiate inside fn."
        )
    paths, structure = jax.tree.flatten_with_path(jax.tree.map(_joined, batch, is_leaf=_is_listed))
    leaves = {f"batch{jax.tree_util.keystr(path)}": leaf for path, leaf in paths}
    if not leaves:
        raise ValueError("batch holds no arrays.")
    first = next(iter(leaves))
    for name, leaf in leaves.items():
        if not eqx.is_array(leaf) or leaf.ndim == 0:
            found = "has no axes" if eqx.is_array(leaf) else f"is a {type(leaf).__name__}"
            raise ValueError(
                f"{name} {found}, but must have a row for each member. What all members share "
                "belongs in fn."
            )
        if len(leaf) != len(leaves[first]):
            raise ValueError(f"{name} has {len(leaf)} rows, but {first} has {len(leaves[first])}.")
    types = tuple(
        jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype, True))
        for x in leaves.values()
    )
    return Member(structure, types), [np.asarray(as_data(leaf)) for leaf in leaves.values()]


def _is_listed(node: Any) -> bool:
    """Whether this is a list of members, which `vmap` could not take for a list of batches."""

    def is_member(entry: Any) -> bool:
        if isinstance(entry, Problem):
            return entry.discount.ndim == 0
        return isinstance(entry, numbers.Real)

    return isinstance(node, list) and bool(node) and all(map(is_member, node))


def _joined(node: Any) -> Any:
    if not _is_listed(node):
        return node
    return stack(node) if isinstance(node[0], Problem) else np.array(node)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
