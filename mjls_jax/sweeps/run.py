"""`vmap` for batches of any size."""

import os
import threading
from collections.abc import Callable
from typing import Any

import jax
from tqdm import tqdm

from mjls_jax.model.values import whole_number
from mjls_jax.numerics import loops
from mjls_jax.numerics.trees import bytes_of
from mjls_jax.sweeps.directory import Directory
from mjls_jax.sweeps.hosts import Hosts
from mjls_jax.sweeps.identity import digest_arrays, digest_function
from mjls_jax.sweeps.members import read_batch
from mjls_jax.sweeps.program import program_for
from mjls_jax.sweeps.schedule import Schedule, without

MAX_RESULT_BYTES = 2**36

_QUIET_SECONDS = 2


def sweep(
    fn: Callable[[Any], Any],
    batch: Any,
    chunk_size: int | None = None,
    *,
    directory: str | os.PathLike | None = None,
    progress: bool = True,
) -> Any:
    """`jax.vmap(fn)(batch)`, a chunk at a time, on every core, device and host.

    Args:
        fn: a function of one member. As with `jax.jit`, it is traced and compiled once, so later
            changes to the variables that it reads go unseen.
        batch: a pytree of arrays with a row for each member: stacked problems, random keys, or a
            tuple of such. A list of problems or of numbers is stacked first.
        chunk_size: how many members a worker takes at a time. By default, as many as fit in
            memory and in a quarter of a second.
        directory: where to save each chunk as it finishes. The same call resumes from there.
        progress: whether work of more than 2 s shows a progress bar.

    Returns:
        `fn`'s result, with a row for each member, in NumPy arrays on the host.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of one member, but is a {type(fn).__name__}.")
    member, columns = read_batch(batch)
    size = len(columns[0])
    if chunk_size is not None:
        chunk_size = min(whole_number("chunk_size", chunk_size), max(size, 1))
    program, arrays = program_for(fn, member, chunk_size)
    result_bytes = bytes_of(program.result.stored)
    if size * result_bytes > MAX_RESULT_BYTES:
        raise ValueError(
            f"The results would take {size * result_bytes / 2**30:.0f} GiB; the limit is "
            f"{MAX_RESULT_BYTES // 2**30} GiB. Let fn return only the fields that you need."
        )
    hosts, results = Hosts(size, result_bytes), program.result.empty(size)
    if directory is not None or hosts.count > 1:
        identity = digest_arrays(columns), digest_function(program.jaxpr, arrays, program.result)
    if hosts.count > 1:
        hosts.agree("".join(identity))

    with hosts.together():
        store = None if directory is None else Directory(directory, size, program.result, *identity)
        mine = hosts.stripes(jax.process_index())
        missing = without(mine, store.load(results) if store else [])
        if missing:
            program.compile()
        total, lock = sum(map(len, mine)), threading.Lock()
        bar = tqdm(
            total=total,
            initial=total - sum(map(len, missing)),
            delay=_QUIET_SECONDS,
            disable=not progress or jax.process_index() > 0,
        )

        def process(span: range) -> None:
            rows = slice(span.start, span.stop)
            chunk = program(arrays, [column[rows] for column in columns])
            if store:
                store.save(span, chunk)
            for result, part in zip(results, chunk, strict=True):
                result[rows] = part
            with lock:
                bar.update(len(span))

        with bar:
            least = chunk_size or program.least_chunk
            most = chunk_size or program.capacity
            Schedule(missing, least, most, _workers(), uneven=program.iterates).run(process)
    hosts.gather(results)
    return program.result.restore(results)


def _workers() -> int:
    """One for each core. With an accelerator, one fills it while the other copies."""
    if not loops.prefers_sequence():
        return 2
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
