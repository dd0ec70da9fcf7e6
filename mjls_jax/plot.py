"""Matplotlib figures. Each function draws on the given axes, or on new ones, and returns them."""

from typing import Any

import numpy as np

from mjls_jax.lmdp.diffusion import Grid
from mjls_jax.model.layout import Layout
from mjls_jax.model.values import Numbers, require_type

Axes = Any  # Matplotlib's, which is loaded only when something is drawn


def _axes(axes: Axes | None) -> Axes:
    if axes is not None:
        return axes
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Plots need Matplotlib: install the extra 'plot'.") from error
    return pyplot.subplots(layout="constrained")[1]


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
