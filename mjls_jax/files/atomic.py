"""Writes that leave either the old file or the whole new one."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any


def require_writable(path: Path) -> None:
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: its directory does not exist.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} cannot be written: it exists, and is not a plain file.")


def write_atomically(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    require_writable(path)
    path = path.resolve()  # so that a link keeps pointing to the file
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
