"""Matplotlib figures. Each function draws on the given axes, or on new ones, and returns them."""

import importlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from mjls_jax.lmdp.grid import Grid
from mjls_jax.model.layout import Layout
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import Numbers, require_type
from mjls_jax.robust.worst_case import worst_case

Axes = Any  # Matplotlib's, which is loaded only when something is drawn

_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # colour-blind safe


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


def worst_costs(
    problem: Problem, policies: Mapping[str, Policy], deltas: Numbers, axes: Axes | None = None
) -> Axes:
    """Each named policy's worst-case cost against the budget δ."""
    axes = _axes(axes)
    for colour, (name, policy) in zip(itertools.cycle(_COLOURS), policies.items()):
        costs = [worst_case(problem, policy, delta).cost for delta in deltas]
        axes.plot(deltas, costs, color=colour, label=f"{name} policy")
    axes.set(xlabel="KL budget δ", ylabel="worst expected cost")
    axes.legend()
    return axes


def mode_probabilities(problem: Problem, chain: Numbers, axes: Axes | None = None) -> Axes:
    """Each mode's probability over time under `chain`, and dashed under the problem's own."""
    axes = _axes(axes)
    for each, style in ((problem.replace(chain=chain), "-"), (problem, "--")):
        steps = np.broadcast_to(each.chain, (each.horizon, *each.chain.shape[1:]))
        laws = np.array(
            [*itertools.accumulate(steps, np.matmul, initial=np.asarray(each.initial.modes))]
        )
        for mode, colour in zip(range(each.num_modes), itertools.cycle(_COLOURS)):
            axes.plot(
                laws[:, mode], style, color=colour, label=f"mode {mode}" if style == "-" else None
            )
    axes.plot([], "--", color="grey", label="under the nominal chain")
    axes.set(xlabel="step", ylabel="probability of the mode")
    axes.legend()
    return axes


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
    Layout((), ("S",), takes_scalar=False).check("values", values.shape, {"S": len(points)})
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
