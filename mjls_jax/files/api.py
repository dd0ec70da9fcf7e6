"""`save` and `load`."""

import json
import os
from pathlib import Path
from typing import Any

from mjls_jax.files.archive import read_archive, write_archive
from mjls_jax.files.keys import problem_from
from mjls_jax.files.matlab import read_matlab
from mjls_jax.model.problem import Problem


def save(path: str | os.PathLike, obj: Any) -> None:
    """Write a problem, a policy or a result, or a batch of them, as an `.npz` file, atomically."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path comes first, and must be a path, but is a {type(path).__name__}.")
    path = Path(path).expanduser()
    if path.suffix.lower() in _READERS:
        raise ValueError(f"save writes .npz files, so {path} would not load. Give it that suffix.")
    write_archive(path, obj)


def load(path: str | os.PathLike) -> Any:
    """What `save` wrote, or the problem in a `.json` or MATLAB `.mat` file."""
    path = Path(path).expanduser()
    try:
        return _READERS.get(path.suffix.lower(), read_archive)(path)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from error


def _read_json(path: Path) -> Problem:
    try:
        return problem_from(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {error.lineno}, column {error.colno} {_syntax_fault(error)}."
        ) from error
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not Unicode text ({error}). Save it as UTF-8.") from error


def _syntax_fault(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if not rest or error.msg.startswith("Unterminated"):
        return "ends too soon: the file is empty or truncated"
    if rest.startswith(("//", "/*", "#", "%")):
        return 'starts a comment, which JSON lacks; use a "comment" key'
    if (before.endswith(",") and rest[0] in "]}") or "trailing comma" in error.msg:
        return "follows a trailing comma, which JSON forbids"
    return f"is not JSON, at {rest[:12]!r}: {error.msg}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value:
            raise ValueError(f"it gives {key!r} twice.")
    return values


_READERS = {".json": _read_json, ".mat": read_matlab}
