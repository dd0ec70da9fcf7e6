"""Controlled diffusions and differential games: on a grid, and by sampling."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, PRNGKeyArray

from mjls_jax.lmdp.problems import read_risk
from mjls_jax.lmdp.sampling import PathIntegral, estimate
from mjls_jax.lmdp.solution import Solution
from mjls_jax.lmdp.transitions import Transitions
from mjls_jax.model.layout import Layout, refuse_oversize
from mjls_jax.model.options import Function, read_function, read_positive
from mjls_jax.model.values import Numbers, is_traced, require_type, whole_number
from mjls_jax.numerics import kernels
from mjls_jax.numerics.kernels import matmul, matvec
from mjls_jax.numerics.solver import blank_failure

State = Float[Array, " n"]

_REACH = 6  # standard deviations of a step that a row covers
_LEAST_SPREAD = 0.6  # in cells; below it, a Gaussian on the nodes has the wrong moments


class Diffusion(eqx.Module):
    """dx = (drift(x) + B·u) dt + noise·B dω, at the cost rate cost(x) + |u|² / (2·noise²).

    `drift` and `cost` are functions of one state, `[n]`, written with JAX. `B` is `[n, m]`, a
    scalar for that multiple of the identity, or such a function. At a risk α, a second player adds
    √|α|·B·u₂ to the drift, at the same price.
    """

    drift: Function
    B: Function
    noise: Float[Array, ""]
    cost: Function

    def __init__(
        self, drift: Callable, B: Numbers | Callable, noise: Numbers, cost: Callable
    ) -> None:
        if not callable(B):
            B = functools.partial(_constant, jnp.asarray(Layout((), ("n", "m")).read("B", B, {})))
        self.drift, self.B, self.cost = map(read_function, ("drift", "B", "cost"), (drift, B, cost))
        self.noise = jnp.asarray(read_positive("noise", noise))

    @property
    def has_constant_B(self) -> bool:
        return self.B.rest[0] == jax.tree.structure(jax.tree_util.Partial(_constant, 0.0))

    def terms(self, state: State) -> tuple[State, Float[Array, "n m"], Float[Array, ""]]:
        """The drift, B and the cost rate at a state."""
        drift, B = jnp.atleast_1d(self.drift(state)), jnp.asarray(self.B(state))
        B = B * jnp.eye(len(state)) if B.ndim == 0 else B
        Layout((), ("n",)).check("drift(state)", drift.shape, {"n": len(state)})
        Layout((), ("n", "m")).check("B", B.shape, {"n": len(state)})
        return (
            drift.astype(state.dtype),
            B.astype(state.dtype),
            one_number("cost", self.cost, state),
        )


def _constant(value: Array, _: State) -> Array:
    return value


def one_number(name: str, function: Callable, state: State) -> Float[Array, ""]:
    value = jnp.asarray(function(state), state.dtype)
    if value.size != 1:
        raise ValueError(f"{name}(state) has shape {value.shape}, but must be one number.")
    return value.reshape(())


def read_point(name: str, state: Numbers) -> State:
    return jnp.atleast_1d(Layout((), ("n",)).read(name, state, {}))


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
        root = (
            (np.asarray(B) / grid.spacing[:, None])[:, noisy] * float(diffusion.noise) * step**0.5
        )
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
        nodes = (
            lax.stop_gradient(jnp.where(noisy, jnp.round(mean), jnp.floor(mean)))[None] + offsets
        )
        gaps, inside = nodes - mean[None], jnp.all((nodes >= 0) & (nodes < counts[None]), axis=-1)
        weights = jnp.prod(1 - jnp.abs(gaps[:, ~noisy]), axis=-1) * inside
        if noisy.any():
            root = (
                (B / grid.spacing[:, None].astype(B.dtype))[noisy]
                * diffusion.noise
                * jnp.sqrt(step)
            )
            white = kernels.whitener(matmul(root, root.T))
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
    points, value, risk = (
        jnp.asarray(grid.points),
        jnp.asarray(solution.value),
        solution.problem.risk,
    )
    Layout(("T",), ("S",)).check("solution.value", value.shape, {"S": len(points)})
    field = value.reshape(*value.shape[:-1], *grid.shape)
    slopes: list[Any] = [
        jnp.gradient(field, h, axis=axis)
        for axis, h in enumerate(grid.spacing.tolist(), value.ndim - 1)
    ]
    B = jax.vmap(lambda x: diffusion.terms(x)[1])(points)
    control = -(diffusion.noise**2) * matvec(B.mT, jnp.stack(slopes, -1).reshape(*value.shape, -1))
    return control, -jnp.sign(risk) * jnp.sqrt(jnp.abs(risk)) * control


def diffusion_path_integral(
    key: PRNGKeyArray,
    diffusion: Diffusion,
    final_cost: Callable,
    start: Numbers,
    step: Numbers,
    steps: int,
    samples: int,
    risk: Numbers = 0,
    proposal: Callable | None = None,
    terminal: Callable | None = None,
) -> PathIntegral:
    """Estimate one state's value and control from Euler paths, in any number of dimensions.

    Args:
        key: a JAX random key.
        diffusion: the dynamics and the running cost.
        final_cost: a function of the last state.
        start: the state, `[n]`.
        step: the length of a time step.
        steps: the horizon in steps or, with `terminal`, the longest path.
        samples: how many paths.
        risk: α. At 1, `control` is NaN, as the paths then hold no sign of it.
        proposal: a function of the time and the state that gives the control to sample under.
        terminal: a function that says whether a state ends the path.
    """
    require_type("diffusion", diffusion, Diffusion)
    start, samples = read_point("start", start), whole_number("samples", samples)
    refuse_oversize(8 * samples * len(start) ** 2, f"{samples} paths")
    named = {"final_cost": final_cost, "proposal": proposal, "terminal": terminal}
    functions = [f and read_function(name, f) for name, f in named.items()]
    numbers = start, read_positive("step", step), 1 - read_risk(risk)
    return _path_integral(key, diffusion, functions, numbers, whole_number("steps", steps), samples)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _path_integral(
    key: Array, diffusion: Diffusion, functions: list, numbers: tuple, steps: int, samples: int
) -> PathIntegral:
    (final_cost, proposal, terminal), (start, step, kappa) = functions, numbers
    spread = diffusion.noise / jnp.sqrt(step)  # of the noise, seen as a control

    def has_ended(state: State) -> Any:
        return jnp.bool_(False) if terminal is None else one_number("terminal", terminal, state) > 0

    def advance(path: tuple, t: Array, key: Array) -> tuple[tuple, Array]:
        state, total, log_ratio, least = path
        drift, B, cost = diffusion.terms(state)
        shake = jax.random.normal(key, B.shape[1:], B.dtype)
        push = (
            0 * shake if proposal is None else jnp.reshape(proposal(t * step, state), shake.shape)
        )
        felt = push + spread * shake
        log_ratio -= jnp.sum(push * (shake + push / spread / 2)) / spread
        moved = (
            state + step * (drift + matvec(B, felt)),
            total + step * cost,
            log_ratio,
            jnp.minimum(least, cost),
        )
        return jax.tree.map(functools.partial(jnp.where, has_ended(state)), path, moved), felt

    def sample(key: Array) -> tuple:
        first, felt = advance(
            (start, *jnp.zeros(3, start.dtype)), 0 * step, jax.random.fold_in(key, 0)
        )
        state, total, log_ratio, least = lax.fori_loop(
            1,
            steps,
            lambda t, path: advance(path, t.astype(step.dtype), jax.random.fold_in(key, t))[0],
            first,
        )
        finished = has_ended(state) | (terminal is None)
        return total, one_number("final_cost", final_cost, state), log_ratio, finished, least, felt

    totals, finals, log_ratios, finished, least, felt = jax.vmap(sample)(
        jax.random.split(key, samples)
    )
    lowest = jnp.where(finished.any(), jnp.where(finished, finals, jnp.inf).min(), 0)
    totals += jnp.where(finished, finals, lowest)
    bounded = (kappa > 0) & (least >= 0).all()
    result, shares = estimate(
        jnp.int32(0), jnp.int32(steps), totals, log_ratios, kappa, finished, bounded
    )
    control = jnp.where(kappa == 0, jnp.nan, matvec(felt.T, shares) / kappa)
    return blank_failure(
        eqx.tree_at(lambda r: r.control, result, control, is_leaf=lambda x: x is None)
    )
