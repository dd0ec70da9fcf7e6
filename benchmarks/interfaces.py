"""Every public function through every interface, and every command.

Run as `python -m benchmarks.interfaces [section ...]`. `ONLY=regex` picks functions by name.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import mjls_jax as mj
from benchmarks import jobs
from benchmarks.measure import row, run_sections, timed

_BATCH = {False: 32, True: 2}


def _milliseconds(function, members):
    """The mean over members of the best of a few calls, or of one if calls are slow."""

    def best(arguments):
        first = timed(function, *arguments)[0]
        return min(
            [first, *(timed(function, *arguments)[0] for _ in range(int(min(0.2 / first, 5))))]
        )

    return 1e3 * float(np.mean([best(arguments) for arguments in members]))


def _gradient(call):
    return lambda *arguments: eqx.filter_grad(lambda x: jnp.sum(call(*x) ** 2))(arguments)


def _time(job, large):
    """First calls in s, and warm ones in ms for each member. Interfaces must agree."""
    members = [job.inputs(seed, large) for seed in range(_BATCH[large])]
    jax.clear_caches()
    first, expected = timed(job.call, *members[0])
    assert not np.isnan(expected).any()
    cells = [first, _milliseconds(job.call, members)]
    members, megabytes = jax.device_put(members), ""
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
    for name, function, inputs in (
        ("jit", job.call, members),
        ("vmap", jax.vmap(job.call), [batch]),
        ("grad", _gradient(job.call), members),
    ):
        if name not in job.interfaces:
            cells += ["", ""] if name == "grad" else [""]
            continue
        first, compiled = timed(lambda f=function, x=inputs[0]: jax.jit(f).lower(*x).compile())
        found = compiled(*inputs[0])
        if name == "jit":
            megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
        if name == "grad":
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
            cells += [_milliseconds(compiled, inputs), first]
        else:
            np.testing.assert_allclose(found[0] if name == "vmap" else found, expected, 1e-5, 1e-9)
            cells.append(_milliseconds(compiled, inputs) * len(inputs) / len(members))
    return [*cells, megabytes]


def _table(named):
    row("function", "size", "first, s", "bare, ms", "jit", "vmap", "grad", "its first, s", "MB")
    for name, job in named.items():
        for large in (False, True) if re.search(os.environ.get("ONLY", ""), name) else ():
            row(name, "large" if large else "small", *_time(job, large))


def jump_linear():
    _table(jobs.JUMP_LINEAR)


def robust():
    _table(jobs.ROBUST)


def mixtures():
    _table(jobs.MIXTURES)


def linearly_solvable():
    _table(jobs.LINEARLY_SOLVABLE)


def commands():
    """Each in a new process: with an empty compilation cache, and then again."""
    row("command", "first, s", "again, s")
    mjls = Path(sys.executable).with_name("mjls")
    for command in (
        "--help",
        "demo",
        "solve small.npz --delta 1",
        "solve large.npz --delta 1",
        "sweep --systems 1000 --delta 1",
    ):
        with tempfile.TemporaryDirectory() as directory:
            mj.save(f"{directory}/small.npz", jobs.problem(0, False))
            mj.save(f"{directory}/large.npz", jobs.problem(0, True))
            options = {"cwd": directory, "capture_output": True, "check": True}
            options["env"] = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{directory}/cache"}
            call = [mjls, *command.split()]
            row(
                command, *(timed(lambda c=call, o=options: subprocess.run(c, **o))[0] for _ in "12")
            )


if __name__ == "__main__":
    run_sections(jump_linear, robust, mixtures, linearly_solvable, commands)
