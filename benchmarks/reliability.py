"""How often `solve_robust` converges, and how often a wider search finds a worse chain.

Run as `python -m benchmarks.reliability [row ...]`. The wider search is the tests' NumPy one.
"""

import sys

import jax
import numpy as np

import mjls_jax as mj
from benchmarks.measure import row
from tests.reference import Adversary
from tests.systems import family

# kind, sizes, δ, how many to solve, and how many of those to search more widely
FAMILIES = [
    ("plain", (2, 2, 1, 7), 3.0, 500, 50),
    ("plain", (2, 2, 1, 7), 1000.0, 50, 20),
    ("rare", (3, 2, 1, 12), 3.0, 50, 50),
    ("sticky", (3, 4, 1, 20), 3.0, 20, 8),
    ("point", (3, 4, 1, 20), 3.0, 20, 8),
]


def measure(kind, sizes, delta, count, searched):
    problems = [family(5000 + i, kind, *sizes) for i in range(count)]
    results = [mj.solve_robust(problem, delta) for problem in problems]
    excess = [
        Adversary(problem, result.policy).wide_search(delta, starts=1000) / result.cost - 1
        for problem, result in zip(problems[:searched], results, strict=False)
    ]
    with jax.enable_x64(False):
        single = [mj.solve_robust(family(5000 + i, kind, *sizes), delta) for i in range(count)]
    errors = [
        abs(float(a.cost) / float(b.cost) - 1)
        for a, b in zip(single, results, strict=True)
        if a.success and b.success
    ]
    row(
        f"{kind} {sizes}",
        f"{delta:g}",
        count,
        sum(bool(result.success) for result in results),
        sum(bool(result.polished) for result in results),
        f"{np.sum(np.array(excess) > 1e-3)} of {searched}",
        sum(bool(result.success) for result in single),
        max(errors, default=np.nan),
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    row(
        "family",
        "δ",
        "count",
        "success",
        "polished",
        "beaten by 1e-3",
        "float32 success",
        "float32 error",
    )
    for index in map(int, sys.argv[1:]) if sys.argv[1:] else range(len(FAMILIES)):
        measure(*FAMILIES[index])
