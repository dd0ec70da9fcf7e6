"""Diffusions on a grid: their passive law, and their controls from a solution."""

import functools
import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from mjls_jax.lmdp.diffusion import Diffusion, State, read_point
from mjls_jax.lmdp.solution import Solution
from mjls_jax.lmdp.transitions import Transitions
from mjls_jax.model.layout import Layout, refuse_oversize
from mjls_jax.model.options import read_positive
from mjls_jax.model.values import Numbers, is_traced, require_type, whole_number
from mjls_jax.numerics import kernels
from mjls_jax.numerics.kernels import matmul, matvec

_REACH = 6  # standard deviations of a step that a row covers
_LEAST_SPREAD = 0.6  # in cells; below it, a Gaussian on the nodes has the wrong moments


class Grid(eqx.Module):
    """Evenly spaced nodes: one (low, high, count) for each coordinate, numbered in C order."""

    axes: tuple[tuple[float, float, int], ...] = eqx.field(static=True)

    def __init__(self, *axes: tuple[float, float, int]) -> None:
        if not axes or not all(
            np.shape(axis) == (3,) and -np.inf < axis[0] < axis[1] < np.inf for axis in axes
        ):
            raise ValueError(
                f"Each axis must be (low, high, count), with low < high, but got {axes}."
            )
        self.axes = tuple(
            (float(a), float(b), whole_number("count", n, least=2)) for a, b, n in axes
        )
        refuse_oversize(len(axes) * math.prod(self.shape), f"A grid of shape {self.shape}")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(count for *_, count in self.axes)

    @property
    def spacing(self) -> np.ndarray:
        return np.array([(high - low) / (count - 1) for low, high, count in self.axes])

    @property
    def points(self) -> Float[np.ndarray, "S n"]:
        nodes = np.meshgrid(*(np.linspace(*axis) for axis in self.axes), indexing="ij")
        return np.stack(nodes, axis=-1).reshape(-1, len(self.axes))

    def position(self, state: State) -> State:
        """In cells from the first node, clipped to the grid."""
        if state.shape != (len(self.axes),):
            raise ValueError(
                f"state has shape {state.shape}, but the grid has {len(self.axes)} axes."
            )
        cells = (state - np.array(self.axes)[:, 0]) / self.spacing
        return jnp.clip(cells, 0, np.array(self.shape) - 1).astype(state.dtype)

    def nearest(self, state: Numbers) -> Array:
        """The number of the nearest node."""
        cells = jnp.round(self.position(read_point("state", state))).astype(jnp.int32)
        return jnp.ravel_multi_index(tuple(cells), self.shape, mode="clip")

    def interpolate(
        self, values: Float[Array, "S *shape"], state: Numbers
    ) -> Float[Array, " *shape"]:
        """Multilinearly between the nodes, and constant beyond them."""
        values, cells = jnp.asarray(values), self.position(read_point("state", state))
        between = functools.partial(
            map_coordinates, coordinates=list(cells), order=1, mode="nearest"
        )
        return jax.vmap(between, -1)(values.reshape(*self.shape, -1)).reshape(values.shape[1:])


def discretise(
    diffusion: Diffusion, grid: Grid, step: Numbers, radius: int | None = None
) -> tuple[Transitions, Float[Array, " S"]]:
    """The `passive` law and the `cost` of one time step on the grid. The error is O(step).

    Coordinates with noise get Gaussian weights on the nodes within `radius` of the mean; by
    default, within six standard deviations. The others are split between two nodes. A mean
    beyond the grid is moved to its edge. If `noise`, `B` or `step` is traced, give `radius`.
    """
    require_type("diffusion", diffusion, Diffusion)
    require_type("grid", grid, Grid)
    step, points = read_positive("step", step), jnp.asarray(grid.points)
    with jax.ensure_compile_time_eval():
        B = jax.vmap(lambda x: diffusion.terms(x)[1])(jnp.asarray(grid.points))
        noisy = np.ones(B.shape[1], bool) if is_traced(B) else np.any(B, axis=(0, 2))
    if not is_traced((B, step, diffusion.noise)):
        root = np.asarray(B)[:, noisy] / grid.spacing[noisy, None]
        root *= float(diffusion.noise) * step**0.5
        _require_resolved(root)
        reaches = np.ceil(_REACH * np.linalg.norm(root, axis=-1).max(0)).astype(int)
    elif radius is None:
        raise ValueError(
            "noise, B or step is traced, so give radius, which fixes the rows' length."
        )
    radii = np.zeros(len(noisy), int)
    radii[noisy] = reaches if radius is None else whole_number("radius", radius)
    radii = np.minimum(radii, np.array(grid.shape) - 1)
    refuse_oversize(4 * len(points) * math.prod(np.maximum(2 * radii + 1, 2).tolist()), "This law")
    return _discretise(diffusion, grid, points, step, tuple(radii.tolist()))


def _require_resolved(root: Float[np.ndarray, "S noisy m"]) -> None:
    spread = np.linalg.eigvalsh(root @ root.mT).min(initial=np.inf).clip(0) ** 0.5
    if not spread >= _LEAST_SPREAD:
        raise ValueError(
            f"One step's noise spans only {spread:.2g} of a cell in some direction, but must span "
            f"{_LEAST_SPREAD}. Use a longer step or a finer grid, and coordinates that each have "
            "noise of their own or none."
        )


@functools.partial(jax.jit, static_argnums=4)
def _discretise(
    diffusion: Diffusion, grid: Grid, points: Array, step: Array, radii: tuple[int, ...]
) -> tuple[Transitions, Array]:
    noisy, counts = np.array(radii) > 0, np.array(grid.shape)
    offsets = np.array(list(itertools.product(*(range(-r, max(r, 1) + 1) for r in radii))))

    def row(state: State) -> tuple[Array, Array, Array]:
        drift, B, cost = diffusion.terms(state)
        mean = grid.position(state + step * drift)
        base = lax.stop_gradient(jnp.where(noisy, jnp.round(mean), jnp.floor(mean)))
        nodes = base[None] + offsets
        gaps, inside = nodes - mean[None], jnp.all((nodes >= 0) & (nodes < counts[None]), axis=-1)
        weights = jnp.prod(1 - jnp.abs(gaps[:, ~noisy]), axis=-1) * inside
        if noisy.any():
            root = B[noisy] / grid.spacing[noisy, None].astype(B.dtype)
            white = kernels.whitener(step * diffusion.noise**2 * matmul(root, root.T))
            weights *= jnp.exp(-jnp.sum(matvec(white, gaps[:, noisy]) ** 2, axis=-1) / 2)
        targets = jnp.ravel_multi_index(tuple(nodes.astype(jnp.int32).T), grid.shape, mode="clip")
        return targets, weights / weights.sum(), step * cost

    targets, probabilities, costs = jax.vmap(row)(points)
    return Transitions(targets, probabilities), costs


def controls(
    diffusion: Diffusion, grid: Grid, solution: Solution
) -> tuple[Float[Array, "*T S m"], Float[Array, "*T S m"]]:
    """The controller's and the second player's controls at each node, from the value's slope.

    `grid.interpolate` turns either into feedback on the continuous state.
    """
    require_type("solution", solution, Solution)
    points = jnp.asarray(grid.points)
    value = jnp.asarray(solution.value)
    risk = solution.problem.risk
    Layout(("T",), ("S",)).check("solution.value", value.shape, {"S": len(points)})
    field = value.reshape(*value.shape[:-1], *grid.shape)
    slopes: list[Any] = [
        jnp.gradient(field, h, axis=axis)
        for axis, h in enumerate(grid.spacing.tolist(), value.ndim - 1)
    ]
    B = jax.vmap(lambda x: diffusion.terms(x)[1])(points)
    control = -(diffusion.noise**2) * matvec(B.mT, jnp.stack(slopes, -1).reshape(*value.shape, -1))
    return control, -jnp.sign(risk) * jnp.sqrt(jnp.abs(risk)) * control
