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
from mjls_jax.numerics.loops import VALUES_ONLY, run_search

_MOST_PRODUCTS = 480
_PATIENCE = 100  # GMRES can stand still for long before it converges


def with_rule(function: Callable, rule: Callable) -> Callable:
    """`jax.custom_jvp` with symbolic zeros, whose rule also holds for higher derivatives.

    When JAX differentiates a `scan`, it drops the rules that it leaves in the body, and a second
    derivative would be silently wrong. It cannot drop the copy inside a checkpoint.
    """

    def ruled(function: Callable) -> Callable:
        custom = jax.custom_jvp(function)
        custom.defjvp(rule, symbolic_zeros=True)
        return custom

    policy = jax.checkpoint_policies.everything_saveable
    return ruled(jax.checkpoint(ruled(function), prevent_cse=False, policy=policy))


def implicit_root(
    residual: Callable[[Array], Array],
    root: Array,
    exact: Bool[Array, ""] | bool = True,
    unit_slope: bool = False,
    inverse: jax.tree_util.Partial | None = None,
) -> Array:
    """A root of `residual`, made to follow the arrays that the function closes over.

    The root is a scalar, or a vector whose residual is x − step(x) for a well-scaled step. With
    `unit_slope`, that step does not depend on x. Unless it is `exact`, any derivative that is
    used is NaN. Any residual will do if `inverse(map, rhs, transposed)` solves with its
    Jacobian, which it gets as a linear map.
    """
    if VALUES_ONLY.value:
        return root
    traced = jax.make_jaxpr(residual)(root)

    def rule(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        def at(arrays: list[Array], point: Array) -> Array:
            return jax.core.eval_jaxpr(traced.jaxpr, arrays, point)[0]

        (arrays, _, exact, inverse), root = primals, follow(*primals)
        pull = -slope_of(lambda arrays: at(arrays, root), arrays, tangents[0])
        if unit_slope:
            return root, pull
        _, linear = jax.linearize(functools.partial(at, arrays), root)
        if root.ndim == 0:
            return root, pull / linear(jnp.ones_like(root))
        if inverse is not None:
            return root, lax.custom_linear_solve(
                linear,
                pull,
                lambda *both: inverse(*both, False),
                lambda *both: inverse(*both, True),
            )
        solve = functools.partial(_solve_linear, exact=exact)
        return root, lax.custom_linear_solve(linear, pull, solve, solve)

    follow = with_rule(lambda _arrays, root, *_: root, rule)
    return follow(list(traced.consts), lax.stop_gradient(root), jnp.asarray(exact), inverse)


def _solve_linear(linear: Callable[[Array], Array], rhs: Array, exact: Array | bool) -> Array:
    """On a linear map, Anderson acceleration is GMRES without the restarts."""
    eps, size = epsilon_of(rhs), jnp.abs(rhs).max()
    unit = jnp.where(exact & (size > 0), rhs / size, 0)
    solution, error = run_search(
        lambda: find_fixed_point(
            lambda x: x - linear(x) + unit, unit, eps**0.65, _MOST_PRODUCTS, _PATIENCE
        )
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
    if VALUES_ONLY.value:
        return value

    def rule(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        value, parameters, solution, exact = primals
        slope = slope_of(lambda moved: lagrangian(moved, solution), parameters, tangents[1])
        return follow(*primals), jnp.where(exact, slope, unless_zero(slope, jnp.nan, value))

    follow = with_rule(lambda value, *_: value, rule)
    return follow(lax.stop_gradient(value), parameters, solution, jnp.asarray(exact))


def smooth_only_if(smooth: Bool[Array, ""], value: Array) -> Array:
    """The value. Unless it is `smooth`, any derivative that is used is NaN."""
    return stationary_value(value, lambda value, _: value, value, None, smooth)


def slope_of(function: Callable[[Any], Array], tree: Any, tangents: Any) -> Array:
    moved, point, direction = perturbed(tree, tangents)
    return jax.jvp(lambda point: function(moved(point)), (point,), (direction,))[1]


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
        and tangent.dtype != jax.dtypes.float0
    }

    def moved(point: dict[int, Array]) -> Any:
        return jax.tree.unflatten(structure, [point.get(i, leaf) for i, leaf in enumerate(leaves)])

    return moved, {i: leaves[i] for i in direction}, direction
