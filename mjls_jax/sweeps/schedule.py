"""Handing out chunks to threads, so that a slow chunk holds up only its own."""

import collections
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

_SECONDS = 0.25  # a chunk's time: short enough to interrupt, long enough to hide the overhead
_GROWTH = 16
_UNEVEN_SHARES = 16  # for each worker, so that slow neighbours seldom fall to the same one


def without(spans: Iterable[range], holes: Iterable[range]) -> list[range]:
    """What is left of ordered spans, given holes that may overlap."""
    left, ahead = [], collections.deque(sorted(holes, key=lambda hole: hole.start))
    reached = 0
    for span in spans:
        reached = max(reached, span.start)
        while ahead and ahead[0].start < span.stop:
            hole = ahead.popleft()
            left.append(range(reached, hole.start))
            reached = max(reached, hole.stop)
        left.append(range(reached, span.stop))
    return [span for span in left if span]


class Schedule:
    """Chunks of `least` to `most` members, sized by how long the last one took."""

    def __init__(
        self, spans: list[range], least: int, most: int, workers: int, uneven: bool
    ) -> None:
        self._spans, self._left = collections.deque(spans), sum(map(len, spans))
        self._least, self._most, self._workers = least, most, workers
        self._shares = workers * (_UNEVEN_SHARES if uneven else 1)
        self._lock = threading.Lock()

    def run(self, process: Callable[[range], None]) -> None:
        """After an error or Ctrl-C, chunks under way are finished and no more are begun."""
        with ThreadPoolExecutor(self._workers) as pool:
            try:
                for worker in [pool.submit(self._work, process) for _ in range(self._workers)]:
                    worker.result()
            finally:
                self._stop()

    def _work(self, process: Callable[[range], None]) -> None:
        try:
            wanted = self._least
            while span := self._next(wanted):
                start = time.perf_counter()
                process(span)
                speed_up = _SECONDS / max(time.perf_counter() - start, 1e-9)
                wanted = int(len(span) * min(speed_up, _GROWTH))
        finally:
            self._stop()

    def _next(self, wanted: int) -> range:
        with self._lock:
            if not self._spans:
                return range(0)
            # Shorter chunks towards the end let the workers finish together.
            wanted = min(wanted, -(-self._left // self._shares), self._most)
            length = min(max(-(-wanted // self._least), 1) * self._least, self._most)
            span = self._spans.popleft()
            if span[length:]:
                self._spans.appendleft(span[length:])
            self._left -= len(span[:length])
            return span[:length]

    def _stop(self) -> None:
        with self._lock:
            self._spans.clear()
