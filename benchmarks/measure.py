"""What the benchmarks share: problems that nothing was tuned to, a clock and a table."""

import sys
import threading
import time

import jax
import psutil

import mjls_jax as mj

SIZES = {"small": (2, 2, 1, 7), "medium": (3, 4, 2, 50), "large": (4, 12, 4, 100)}
DELTA = 3.0


def problems(size, count):
    keys = jax.random.split(jax.random.key(7), count)
    return jax.vmap(lambda key: mj.random_problem(key, *size))(keys)


def members(batch):
    leaves, structure = jax.tree.flatten(jax.device_get(batch))
    return [jax.device_put(jax.tree.unflatten(structure, row)) for row in zip(*leaves, strict=True)]


def timed(function, *arguments):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def seconds(function, *arguments, repeats=3):
    """The least time of a few calls."""
    return min(timed(function, *arguments)[0] for _ in range(repeats))


def peak_megabytes(function, *arguments):
    """How far the process's resident memory rises during a call."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        _held = timed(function, *arguments)
        samples.append(process.memory_info().rss)
    finally:
        done.set()
        watcher.join()
    return (max(samples) - samples[0]) / 1e6


def row(*cells):
    cells = [f"{float(f'{c:.3g}'):g}" if isinstance(c, float) else str(c) for c in cells]
    print(f"| {' | '.join(cells)} |", flush=True)


def run_sections(*sections):
    """Run the sections named on the command line, or all, in float64."""
    jax.config.update("jax_enable_x64", True)
    known = {section.__name__: section for section in sections}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"No section {min(unknown)!r}; choose from {', '.join(known)}.")
    for name in sys.argv[1:] or known:
        print(f"\n{name}, on {jax.devices()[0].device_kind}")
        known[name]()
