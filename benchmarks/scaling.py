"""Time against T, Z, n and batch size. Run as `python -m benchmarks.scaling [section ...]`."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import mjls_jax as mj
from benchmarks.measure import (
    DELTA,
    members,
    peak_megabytes,
    problems,
    row,
    run_sections,
    seconds,
)

FIGURE = Path(__file__).parent.parent / "docs" / "scaling.png"
BASE = {"modes Z": 3, "states n": 4, "actions m": 2, "horizon T": 50}
AXES = {"horizon T": (10, 100, 1000, 10_000), "modes Z": (2, 4, 8, 16), "states n": (2, 4, 8, 32)}


def sizes():
    """Time for one problem, as one size departs from the medium ones. It redraws the figure."""
    figure, panels = plt.subplots(1, 4, figsize=(11, 3), dpi=90, layout="constrained")
    row("size", "function", "ms at each")
    for panel, (label, values) in zip(panels, AXES.items(), strict=False):
        solve, worst = np.transpose([_times((BASE | {label: v}).values()) for v in values])
        for name, times, style in (("solve", solve, "o-"), ("worst_case", worst, "s--")):
            panel.loglog(values, times, style, label=name)
            row(f"{label} = {values}", name, ", ".join(f"{time:.3g}" for time in times))
        panel.set(xlabel=label, ylabel="ms")
        panel.set_xticks(values, values)
        panel.set_xticks([], minor=True)
    panels[0].legend()

    counts, times = [10**3, 10**4, 10**5, 10**6], []
    row("batch", "ms", "peak MB, less the results")
    for count in counts:
        seeds = np.arange(count)
        times.append(1e3 * seconds(_sweep, seeds))
        row(count, times[-1], max(peak_megabytes(_sweep, seeds) - 8e-6 * count, 0.0))
    panels[3].loglog(counts, times, "o-", label="sweep of solve")
    panels[3].set(xlabel="batch of small problems", ylabel="ms")
    panels[3].legend()
    figure.savefig(FIGURE)


def _times(size):
    """Medians over three problems."""
    pairs = [(problem, mj.solve(problem).policy) for problem in members(problems(tuple(size), 3))]
    mj.worst_case(*pairs[0], DELTA, starts=0)
    solve = [seconds(mj.solve, problem) for problem, _ in pairs]
    worst = [seconds(mj.worst_case, *pair, DELTA, repeats=1) for pair in pairs]
    return 1e3 * np.median([solve, worst], axis=1)


def _cost(seed):
    return mj.solve(mj.random_problem(jax.random.key(seed))).cost


def _sweep(seeds):
    return mj.sweep(_cost, seeds, progress=False)


if __name__ == "__main__":
    run_sections(sizes)
