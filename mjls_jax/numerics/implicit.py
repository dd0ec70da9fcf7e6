"""Derivatives of converged solutions, by the implicit function theorem.

They hold in forward and reverse mode and to any order, and cost no memory for each iteration.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mjls_jax.numerics.fixed_point import find_fixed_point
from mjls_jax.numerics.kernels import epsilon_of
from mjls_jax.numerics.loops import run_search

_MOST_PRODUCTS = 400


def implicit_root(
    residual: Callable[[Array], Array], root: Array, exact: Bool[Array, ""] | bool = True
) -> Array:
    """A root of `residual`, made to follow the arrays that the function closes over.

    The root is a scalar, or a vector whose residual is x − step(x) for a well-scaled step.
    Unless it is `exact`, any derivative that is used is NaN.
    """

    def solve_tangent(linear: Callable[[Array], Array], rhs: Array) -> Array:
        if rhs.ndim == 0:
            return rhs / linear(jnp.ones_like(rhs))
        solve = functools.partial(_solve_linear, exact=exact)
        return lax.custom_linear_solve(linear, rhs, solve, solve)

    return lax.custom_root(residual, lax.stop_gradient(root), lambda _, root: root, solve_tangent)


def _solve_linear(linear: Callable[[Array], Array], rhs: Array, exact: Array | bool) -> Array:
    """On a linear map, Anderson acceleration is GMRES without the restarts."""
    eps, size = epsilon_of(rhs), jnp.abs(rhs).max()
    unit = jnp.where(exact & (size > 0), rhs / size, 0)
    solution, error = run_search(
        lambda: find_fixed_point(lambda x: x - linear(x) + unit, unit, eps**0.65, _MOST_PRODUCTS)
    )
    solved = exact & (error <= eps**0.4 * jnp.clip(jnp.abs(solution).max(), 1, 10))
    return jnp.where(size == 0, 0, jnp.where(solved, size * solution, jnp.nan))


def stationary_value(
    value: Float[Array, ""],
    lagrangian: Callable[[Any, Any], Float[Array, ""]],
    parameters: Any,
    solution: Any,
    exact: Bool[Array, ""] | bool = True,
) -> Float[Array, ""]:
    """An optimal value, with the derivatives of a Lagrangian that is stationary in `solution`.

    The slope needs no derivative of the solution, which spares a linear solve. The curvature
    does, which is why the solution is not simply held constant.
    """
    return _stationary(
        lagrangian, lax.stop_gradient(value), parameters, solution, jnp.asarray(exact)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _stationary(
    lagrangian: Callable, value: Array, parameters: Any, solution: Any, exact: Array
) -> Array:
    return value


@functools.partial(_stationary.defjvp, symbolic_zeros=True)
def _stationary_jvp(lagrangian: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, parameters, solution, exact = primals
    moved, point, direction = perturbed(parameters, tangents[1])
    slope = jax.jvp(lambda point: lagrangian(moved(point), solution), (point,), (direction,))[1]
    return _stationary(lagrangian, *primals), jnp.where(
        exact, slope, unless_zero(slope, jnp.nan, value)
    )


def unless_zero(tangent: Array, factor: float, anchor: Any) -> Array:
    """Multiply by NaN or ∞, but leave zeros at zero. Autodiff takes this for a linear map.

    It depends on `anchor` in form only, so that higher derivatives are not finite either.
    """

    def solve(_: Callable, x: Array) -> Array:
        return jnp.where(x == 0, x, factor * x)

    formal = anchor.astype(tangent.dtype)
    return lax.custom_linear_solve(lambda x: formal * x, tangent, solve, symmetric=True)


def perturbed(tree: Any, tangents: Any) -> tuple[Callable[[dict], Any], dict, dict]:
    """The leaves that have a tangent: how to put new ones in the tree, their values, the tangents.

    Leaving the others out keeps 0 × ∞ out of derivatives that are finite.
    """
    leaves, structure = jax.tree.flatten(tree)
    direction = {
        i: tangent
        for i, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    }

    def moved(point: dict[int, Array]) -> Any:
        return jax.tree.unflatten(structure, [point.get(i, leaf) for i, leaf in enumerate(leaves)])

    return moved, {i: leaves[i] for i in direction}, direction
