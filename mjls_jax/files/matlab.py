"""Problems from MATLAB files, where the mode is a cell's index or an array's last axis."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from scipy import io, sparse

from mjls_jax.files.keys import problem_from
from mjls_jax.model.layout import Layout
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import real_array

_DAMAGE = (io.matlab.MatReadError, OSError, ValueError, TypeError, IndexError, zlib.error)


def read_matlab(path: Path) -> Problem:
    with path.open("rb") as file:
        try:
            variables = io.loadmat(file)
        except NotImplementedError as error:
            raise ValueError("it is a version 7.3 file. Save it again with '-v7'.") from error
        except _DAMAGE as error:
            raise ValueError(f"it is truncated, damaged or not a .mat file ({error}).") from error
    return problem_from(
        {name: _opened(value) for name, value in variables.items() if name[0] != "_"}, _arranged
    )


def _opened(value: Any) -> Any:
    """Structs as dictionaries, and [] as a default."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.names and value.size == 1:
        return {name: _opened(value[name].item()) for name in value.dtype.names}
    return value if value.size else None


def _arranged(name: str, value: Any, layout: Layout) -> Any:
    rank = len(layout.core)
    if not sparse.issparse(value) and value.dtype == object:
        cells = [_arranged(name, cell, layout._replace(leading=())) for cell in value.ravel()]
        leading = value.shape if min(value.shape) > 1 else (value.size,)
        array = real_array(name, [np.broadcast_to(x, np.shape(x) or (1,) * rank) for x in cells])
        return array.reshape(*leading, *array.shape[1:])
    array = real_array(name, value.toarray() if sparse.issparse(value) else value)
    if array.size == 1:
        return array.reshape((1, 1, 1) if name in ("A", "B") and layout.leading else ())
    if rank == 1:
        if array.ndim == 2 and min(array.shape) == 1:
            return array.ravel()
        array = array[:, 0] if array.ndim > 2 and array.shape[1] == 1 else array
    array = np.moveaxis(array, range(rank), range(-rank, 0))
    # MATLAB drops a last axis of size 1, so one matrix serves every mode.
    return array[None] if name in ("A", "B") and layout.leading and array.ndim == 2 else array
