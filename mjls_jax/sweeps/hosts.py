"""Sharing a sweep between the processes of `jax.distributed`."""

import contextlib
import hashlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from mjls_jax.sweeps.members import Columns

_STRIPES = 16  # for each process, so that a batch sorted by difficulty is shared fairly
_STRIPE_BYTES = 2**24


class Hosts:
    """Processes take stripes of the batch in turn, and talk only at the start and the end."""

    def __init__(self, size: int, result_bytes: int) -> None:
        self.size, self.count = size, jax.process_count()
        fair = -(-size // (_STRIPES * self.count))
        fitting = _STRIPE_BYTES // max(result_bytes, 1)
        self.stripe = max(size if self.count == 1 else min(fair, fitting), 1)

    def stripes(self, process: int) -> list[range]:
        starts = range(process * self.stripe, self.size, self.count * self.stripe)
        return [range(start, min(start + self.stripe, self.size)) for start in starts]

    def agree(self, text: str) -> None:
        digests = process_allgather(np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8))
        if (digests != digests[0]).any():
            raise ValueError("Every process must call sweep with the same fn and the same batch.")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error in one process raises in all, which would otherwise wait for it."""
        try:
            yield
        except Exception:
            self._failures(True)
            raise
        if failed := self._failures(False):
            raise RuntimeError(f"The sweep failed in process {failed[0]}; see the error there.")

    def gather(self, results: Columns) -> None:
        """Fill in the other processes' stripes."""
        turn = self.count * self.stripe
        for first in range(0, self.size, turn) if self.count > 1 else ():
            rows = first + jax.process_index() * self.stripe + np.arange(self.stripe)
            for column in filter(np.size, results):
                # As bytes, which every backend can send.
                mine = column.take(rows, axis=0, mode="clip").reshape(self.stripe, -1)
                everyone = process_allgather(mine.view(np.uint8), tiled=True).view(column.dtype)
                place = column[first : first + turn]
                place[...] = everyone[: len(place)].reshape(place.shape)

    def _failures(self, failed: bool) -> list[int]:
        if self.count == 1:
            return []
        return np.flatnonzero(process_allgather(np.uint8(failed))).tolist()
