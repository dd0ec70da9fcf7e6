"""The library's objects as `.npz` files: named arrays, and a JSON layout that nests them."""

import dataclasses
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mjls_jax.files.atomic import write_atomically
from mjls_jax.files.keys import refuse_unknown
from mjls_jax.lmdp.bases import Gaussians
from mjls_jax.lmdp.grid import Grid
from mjls_jax.lmdp.problems import Problem as Task
from mjls_jax.lmdp.transitions import Transitions
from mjls_jax.model.layout import Part, refuse_oversize
from mjls_jax.model.mixture import Mixture
from mjls_jax.model.problem import Problem
from mjls_jax.model.quadratic import Quadratic
from mjls_jax.model.values import refuse_tracers
from mjls_jax.numerics.status import Result
from mjls_jax.numerics.trees import unchecked
from mjls_jax.passes.forward import Moments

FORMAT = 1


class _Sparse(eqx.Module):
    """A SciPy CSR array, as it is stored."""

    data: Any
    indices: Any
    indptr: Any
    shape: tuple[int, int] = eqx.field(static=True)

    def to_scipy(self) -> sparse.csr_array:
        matrix = sparse.csr_array(tuple(map(np.array, jax.tree.leaves(self))), self.shape)
        matrix.check_format()
        return matrix


def _family(kind: Any) -> Iterator[type]:
    if kind.__module__.startswith("mjls_jax."):
        yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _kinds() -> dict[str, type]:
    """What a file may hold, under the public names."""
    jump_linear = Part, Problem, Quadratic, Mixture, Moments, Result
    roots = *jump_linear, *Task.__subclasses__(), Transitions, Gaussians, Grid
    prefixes = {"lmdp": "lmdp.", "mixtures": "mixtures."}
    kinds = [kind for root in roots for kind in _family(root)]
    named = {prefixes.get(x.__module__.split(".")[1], "") + x.__name__: x for x in kinds}
    return named | {"csr_array": _Sparse}


def write_archive(path: Path, obj: Any) -> None:
    refuse_tracers("save", obj)
    names = {kind: name for name, kind in _kinds().items()}
    arrays: dict[str, Any] = {}

    def describe(value: Any, place: tuple[str, ...]) -> Any:
        if value is None:
            return None
        if isinstance(value, list) and place:
            return [describe(item, (*place, str(i))) for i, item in enumerate(value)]
        if eqx.is_array_like(value) and place:
            arrays[".".join(place)] = np.asarray(value)
            return ".".join(place)
        if isinstance(value, sparse.csr_array) and place:
            value = _Sparse(value.data, value.indices, value.indptr, value.shape)
        if type(value) not in names:
            what = ".".join(("obj", *place))
            raise TypeError(
                f"{what} is a {type(value).__name__}, but only the library's problems, policies "
                "and results can be saved."
            )
        entry = {"type": names[type(value)]}
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            entry[field.name] = (
                item if field.metadata.get("static") else describe(item, (*place, field.name))
            )
        return entry

    layout = json.dumps(describe(obj, ()))
    write_atomically(path, lambda file: np.savez(file, format=FORMAT, layout=layout, **arrays))


def read_archive(path: Path) -> Any:
    arrays = _read_arrays(path)
    if not {"format", "layout"} <= set(arrays):
        raise ValueError("it has no 'format' and 'layout', so save did not write it.")
    version = arrays.pop("format").tolist()
    if version != FORMAT:
        raise ValueError(
            f"it has format {version!r}, but this mjls_jax reads formats up to {FORMAT}. "
            "Upgrade it."
        )
    kinds, layout, used = _kinds(), json.loads(str(arrays.pop("layout"))), []

    def build(entry: Any) -> Any:
        if isinstance(entry, str):
            used.append(entry)
            return _in_full_precision(arrays[entry]) if entry in arrays else None
        if not isinstance(entry, dict):
            return [build(item) for item in entry] if isinstance(entry, list) else None
        refuse_unknown([str(entry.get("type"))], kinds, "type")
        kind = kinds[entry.pop("type")]
        static = {field.name: field.metadata.get("static") for field in dataclasses.fields(kind)}
        refuse_unknown(entry, static)
        if missing := set(static) - set(entry):
            raise ValueError(f"its {kind.__name__} lacks {min(missing)!r}.")
        built: Any = unchecked(
            kind, **{name: (_frozen if static[name] else build)(entry[name]) for name in static}
        )
        return built.to_scipy() if isinstance(built, _Sparse) else built

    obj = build(layout)
    refuse_unknown(arrays, used)
    if missing := set(used) - set(arrays):
        raise ValueError(f"it lacks the array {min(missing)!r}.")
    return obj


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            refuse_oversize(
                math.ceil(sum(entry.file_size for entry in archive.infolist()) / 8), "It"
            )
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(
                    archive.open(name), allow_pickle=False
                )
                for name in archive.namelist()
            }
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is truncated, damaged or not an .npz file ({error}).") from error


def _in_full_precision(array: np.ndarray) -> Any:
    """An array that JAX would round, in its present precision, stays in NumPy."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds an array of {array.dtype}, where numbers are wanted.")
    return (
        jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array
    )


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
