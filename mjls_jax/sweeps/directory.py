"""Finished chunks on disk. docs/sweeps.md gives the format."""

import json
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mjls_jax.files.atomic import write_atomically
from mjls_jax.sweeps.members import Columns, Member

FORMAT = 1

_MANIFEST = "sweep.json"
_CHUNK = re.compile(r"(\d+)-(\d+)\.npz")


class Directory:
    """The directory of one sweep, which is created or else checked."""

    def __init__(
        self, path: str | os.PathLike, size: int, result: Member, batch: str, function: str
    ) -> None:
        self.path, self.names = Path(path).expanduser(), result.names
        leaves = zip(self.names, result.stored, strict=True)
        manifest = {
            "format": FORMAT,
            "size": size,
            "arrays": {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in leaves},
            "batch": batch,
            "function": function,
            "versions": {name: sys.modules[name].__version__ for name in ("mjls_jax", "jax")}
            | {"backend": jax.default_backend()},
        }
        self.path.mkdir(parents=True, exist_ok=True)
        if not any(self.path.glob("*.npz")) and not (self.path / _MANIFEST).exists():
            text = json.dumps(manifest, indent=2).encode()
            write_atomically(self.path / _MANIFEST, lambda file: file.write(text))
        _refuse_another(self.path, _read_manifest(self.path), manifest)
        self.mark = _mark(manifest)

    def save(self, span: range, columns: Columns) -> None:
        arrays: dict[str, Any] = dict(zip(self.names, columns, strict=True))
        path = self.path / f"{span.start:09}-{span.stop:09}.npz"
        write_atomically(path, lambda file: np.savez(file, sweep=self.mark, **arrays))

    def load(self, into: Columns) -> list[range]:
        """Fill in the saved members, and say which they are."""
        return list(_load(self.path, self.mark, dict(zip(self.names, into, strict=True))))


def read_sweep(directory: str | os.PathLike) -> dict[str, np.ndarray]:
    """What a sweep has saved so far, without its function: whichever version wrote it.

    `"index"` lists the finished members in order. The other keys, such as `"result.cost"`, name
    the result's arrays, which have a row for each of those members.
    """
    path = Path(directory).expanduser()
    manifest = _read_manifest(path)
    columns = {
        name: np.empty((manifest["size"], *array["shape"]), array["dtype"])
        for name, array in manifest["arrays"].items()
    }
    finished = np.zeros(manifest["size"], bool)
    for span in _load(path, _mark(manifest), columns):
        finished[span.start : span.stop] = True
    if not finished.all():
        columns = {name: column[finished] for name, column in columns.items()}
    return {"index": np.flatnonzero(finished)} | columns


def discard_sweep(directory: Path) -> None:
    """Remove a sweep's files, and then its directory unless it holds others."""
    for path in [*directory.glob(".*.part"), *directory.glob("*-*.npz"), directory / _MANIFEST]:
        if path.suffix != ".npz" or _CHUNK.fullmatch(path.name):
            path.unlink()
    if not any(directory.iterdir()):
        directory.rmdir()


def _read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / _MANIFEST
    if not path.is_file():
        raise ValueError(f"{directory} is not a sweep's directory: it has no {_MANIFEST}.")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] <= FORMAT:
            return {
                key: manifest[key] for key in ("size", "arrays", "batch", "function", "versions")
            }
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or was not written by sweep: {error!r}.") from error
    raise ValueError(
        f"{path} has format {manifest['format']}, but this mjls_jax reads formats up to {FORMAT}. "
        "Upgrade it."
    )


def _refuse_another(directory: Path, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    if saved["size"] != wanted["size"]:
        cause = f"it has {saved['size']} members, and this batch has {wanted['size']}"
    elif saved["batch"] != wanted["batch"]:
        cause = "its batch has other values"
    elif saved["function"] == wanted["function"]:
        return
    elif saved["versions"] != wanted["versions"]:
        cause = f"it ran with {saved['versions']}, and this is {wanted['versions']}"
    else:
        cause = "its function, or a number that the function uses, or the precision is another"
    raise ValueError(
        f"{directory} holds a different sweep: {cause}. Choose another directory; read_sweep "
        "opens this one."
    )


def _mark(manifest: dict[str, Any]) -> str:
    """What each chunk carries, so that one from another sweep cannot pass for this one's."""
    return manifest["batch"] + manifest["function"]


def _load(directory: Path, mark: str, columns: dict[str, np.ndarray]) -> Iterator[range]:
    for path in sorted(directory.iterdir()):
        if match := _CHUNK.fullmatch(path.name):
            start, stop = map(int, match.groups())
            try:
                with path.open("rb") as file, np.load(file) as saved:
                    if saved["sweep"] != mark:
                        raise ValueError("it belongs to another sweep")
                    for name, column in columns.items():
                        rows = column[start:stop]
                        rows[...] = saved[name].view(rows.dtype).reshape(rows.shape)
            except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
                raise ValueError(
                    f"{path} cannot be used ({error}). Remove it, and the sweep redoes its members."
                ) from error
            yield range(start, stop)
