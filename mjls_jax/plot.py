"""Matplotlib figures. Each function draws on the given axes, or on new ones, and returns them."""

import importlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mjls_jax.lmdp.grid import Grid
from mjls_jax.mixtures.forecasting import forecast
from mjls_jax.model.indices import read_index
from mjls_jax.model.layout import read_array, require_shape
from mjls_jax.model.mixture import Mixture
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import Numbers, require_type
from mjls_jax.passes.evaluate import evaluate
from mjls_jax.passes.simulate import simulate
from mjls_jax.robust.chains import chain_kl, interpolate_chains
from mjls_jax.robust.worst_case import worst_case

Axes = Any  # Matplotlib's, which is loaded only when something is drawn

_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # colour-blind safe
_LINES = ("--", "-", "-.", ":")


def _matplotlib(module: str) -> Any:
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Plots need Matplotlib: install the extra 'plot'.") from error


def new_figure(width: float = 10, height: float = 3.8) -> Any:
    """A figure that belongs to no window, for saving."""
    return _matplotlib("figure").Figure((width, height), dpi=120, layout="constrained")


def _axes(axes: Axes | None) -> Axes:
    return _matplotlib("pyplot").subplots(layout="constrained")[1] if axes is None else axes


def _styled(named: Mapping[str, Any]) -> Iterator[tuple[Any, dict[str, str]]]:
    """Each value, with a label, a colour and a line of its own."""
    if not isinstance(named, Mapping):
        raise TypeError(f"A dictionary from labels is wanted, not a {type(named).__name__}.")
    for (name, value), colour, line in zip(
        named.items(), itertools.cycle(_COLOURS), itertools.cycle(_LINES)
    ):
        yield value, {"label": str(name), "color": colour, "linestyle": line}


def _labelled(axes: Axes, x: str, y: str) -> Axes:
    axes.set(xlabel=x, ylabel=y)
    if x in ("step", "iteration"):
        axes.locator_params("x", integer=True)
    axes.legend()
    return axes


def _marginal(mixture: Mixture, state: int) -> tuple[np.ndarray, np.ndarray]:
    """One coordinate's density, on a grid that covers it. A point mass shows as a narrow peak."""
    require_type("mixture", mixture, Mixture)
    weights, means, covs = jax.device_get((mixture.weights, mixture.means, mixture.covs))
    require_shape("mixture.weights", weights.shape, "K")
    state, live = int(read_index("state", state, means.shape[1])), weights > 1e-4 * weights.max()
    centres, spreads = means[live, state], np.sqrt(covs[live, state, state].clip(0))
    narrowest = np.ptp(centres) / 500 + 1e-6 * (1 + np.abs(centres).max()) * (spreads == 0)
    spreads = np.maximum(spreads, narrowest)
    grid = np.linspace((centres - 4 * spreads).min(), (centres + 4 * spreads).max(), 600)
    bells = np.exp(-0.5 * ((grid[:, None] - centres) / spreads) ** 2) / spreads
    return grid, bells @ weights[live] / (weights.sum() * np.sqrt(2 * np.pi))


def trajectories(
    problem: Problem,
    policy: Policy,
    state: int = 0,
    samples: int = 30,
    components: int = 32,
    axes: Axes | None = None,
) -> Axes:
    """One coordinate's density at each step, scaled to one width, over sampled trajectories."""
    laws = jax.device_get(forecast(problem, policy, components).marginals)
    shapes, axes = [_marginal(laws[t], state) for t in range(problem.horizon + 1)], _axes(axes)
    paths = np.asarray(simulate(jax.random.key(0), problem, policy, samples).states)[..., state]
    lines = axes.plot(paths.T, ".-", color=_COLOURS[0], alpha=0.3, linewidth=0.5, markersize=3)
    lines[0].set_label("samples")
    for t, (grid, density) in enumerate(shapes):
        label = None if t else "density"
        axes.fill_betweenx(
            grid, t, t + 0.7 * density / density.max(), color=_COLOURS[1], linewidth=0, label=label
        )
    return _labelled(axes, "step", f"state {state}")


def densities(mixtures: Mapping[str, Mixture], state: int = 0, axes: Axes | None = None) -> Axes:
    """One coordinate's density under each named mixture, such as before and after a tilt."""
    axes = _axes(axes)
    for mixture, style in _styled(mixtures):
        axes.plot(*_marginal(mixture, state), **style)
    return _labelled(axes, f"state {state}", "density")


def costs(samples: Numbers, marks: Mapping[str, Numbers], axes: Axes | None = None) -> Axes:
    """A histogram of sampled costs, with a line at each named expected cost."""
    axes = _axes(axes)
    axes.hist(np.ravel(samples), bins=60, density=True, color="lightgrey", label="samples")
    for cost, style in _styled(marks):
        axes.axvline(float(cost), **style)
    return _labelled(axes, "total cost", "density")


def kl_spent(kl: Numbers, axes: Axes | None = None) -> Axes:
    """Where the adversary spends its budget: a result's `kl`, stacked by mode at each step."""
    kl = read_array("kl", kl, "T Z")
    axes, below = _axes(axes), kl.cumsum(1) - kl
    for mode, colour in zip(range(kl.shape[1]), itertools.cycle(_COLOURS)):
        axes.bar(
            range(len(kl)),
            kl[:, mode],
            bottom=below[:, mode],
            color=colour,
            label=f"from mode {mode}",
        )
    return _labelled(axes, "step", "KL from the nominal chain")


def mode_probabilities(problem: Problem, chain: Numbers, axes: Axes | None = None) -> Axes:
    """Each mode's probability over time under `chain`, and dashed under the problem's own."""
    axes = _axes(axes)
    for each, line in ((problem.replace(chain=chain), "-"), (problem, "--")):
        steps = np.broadcast_to(each.chain, (each.horizon, *each.chain.shape[1:]))
        first = np.asarray(each.initial.modes)
        laws = np.array([*itertools.accumulate(steps, np.matmul, initial=first)])
        for mode, colour in zip(range(each.num_modes), itertools.cycle(_COLOURS)):
            axes.plot(
                laws[:, mode], line, color=colour, label=f"mode {mode}" if line == "-" else None
            )
    axes.plot([], "--", color="grey", label="under the nominal chain")
    return _labelled(axes, "step", "probability of the mode")


def worst_costs(
    problem: Problem,
    policies: Mapping[str, Policy],
    deltas: Iterable[float],
    axes: Axes | None = None,
) -> Axes:
    """Each named policy's worst-case cost against the budget δ."""
    axes, deltas = _axes(axes), list(deltas)
    for policy, style in _styled(policies):
        axes.plot(deltas, [worst_case(problem, policy, delta).cost for delta in deltas], **style)
    return _labelled(axes, "KL budget δ", "worst expected cost")


def costs_towards(
    problem: Problem,
    policies: Mapping[str, Policy],
    chain: Numbers,
    reach: float = 2.0,
    axes: Axes | None = None,
) -> Axes:
    """Each named policy's cost from the nominal chain to `chain`, and `reach` times as far."""
    chains = [interpolate_chains(problem.chain, chain, w) for w in np.linspace(0, reach, 40)]
    axes, distances = _axes(axes), [chain_kl(each, problem.chain) for each in chains]
    for policy, style in _styled(policies):
        expected = [evaluate(problem.replace(chain=each), policy).cost for each in chains]
        axes.plot(distances, expected, **style)
    return _labelled(axes, "KL from the nominal chain", "expected cost")


def sweep_summary(values: Mapping[str, Numbers], label: str, axes: Axes | None = None) -> Axes:
    """For each named array of a sweep, the share of its members above each value.

    Members that failed are left out, and counted in the legend.
    """
    axes = _axes(axes)
    for each, style in _styled(values):
        finite = np.isfinite(np.ravel(each))
        style["label"] += "" if finite.all() else f" ({np.sum(~finite)} left out)"
        axes.ecdf(np.ravel(each)[finite], complementary=True, **style)
    axes.set_yscale("log")
    return _labelled(axes, label, "share of systems above")


def convergence(
    histories: Mapping[str, Numbers], optimum: Numbers | None = None, axes: Axes | None = None
) -> Axes:
    """Each named `history` against the iteration, with a line at the `optimum`."""
    axes = _axes(axes)
    for history, style in _styled(histories):
        axes.plot(np.arange(1, len(history) + 1), history, **style)
    if optimum is not None:
        axes.axhline(float(optimum), color="grey", linewidth=0.8, label="optimum")
    return _labelled(axes, "iteration", "cost")


def field(
    grid: Grid,
    values: Numbers,
    label: str = "value",
    names: tuple[str, str] = ("state 0", "state 1"),
    axes: Axes | None = None,
) -> Axes:
    """A number at each node: a curve over one coordinate, or a colour map over two."""
    require_type("grid", grid, Grid)
    values, points = np.asarray(values), grid.points
    require_shape("values", values.shape, "S", S=len(points))
    if len(grid.shape) > 2:
        raise ValueError(f"grid has {len(grid.shape)} axes, but only one or two can be drawn.")
    axes = _axes(axes)
    if len(grid.shape) == 1:
        axes.plot(points[:, 0], values, label=label)
        axes.set(xlabel=names[0], ylabel=label)
        return axes
    mesh = axes.pcolormesh(*(x.reshape(grid.shape) for x in (*points.T, values)), rasterized=True)
    axes.figure.colorbar(mesh, ax=axes, label=label)
    axes.set(xlabel=names[0], ylabel=names[1])
    return axes
