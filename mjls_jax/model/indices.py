"""Times and modes used as indices. JAX would clamp those that are out of range."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mjls_jax.model.values import AnyArray, is_traced, real_array


class OutOfRangeError(ValueError, IndexError):
    """A time or mode that does not exist."""


def in_range(index: AnyArray, count: int | None) -> Bool[Array, "..."]:
    """Which entries are whole numbers from 0 to `count - 1`; `None` sets no upper limit."""
    whole = (index >= 0) & (index % 1 == 0)
    return whole if count is None else whole & (index < count)


def read_index(name: str, value: Any, count: int | None) -> AnyArray:
    """An array of indices. Unless it is traced, one that is out of range raises."""
    index = real_array(name, value)
    if is_traced(index):
        return index.astype(jnp.int32) if index.dtype == bool else index
    with np.errstate(invalid="ignore"):
        fine = in_range(index, count)
    if not fine.all():
        position = np.argwhere(~fine)[0].tolist()
        wanted = "0 or more" if count is None else f"from 0 to {count - 1}"
        raise OutOfRangeError(
            f"{name}{position or ''} is {index[tuple(position)]}, which is out of range: it must "
            f"be an integer, {wanted}."
        )
    return index.astype(np.int32)
