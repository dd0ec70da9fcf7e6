"""From a solution that is good in cost to one that is exact, and so has derivatives.

A search stops when the cost is right, which leaves an error of about √tol in chains and gains.
Each optimum is the fixed point of an update. Accelerating that update removes the error, and
the implicit rule on the same update gives derivatives.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.numerics.fixed_point import find_fixed_point
from mjls_jax.numerics.implicit import implicit_root
from mjls_jax.numerics.kernels import epsilon_of
from mjls_jax.numerics.loops import Tree


def polish(
    update: Callable[[Tree], Tree], start: Tree, units: Tree, max_steps: Int[Array, ""] | int
) -> tuple[Tree, Float[Array, ""]]:
    """A fixed point near `start`, and its error. `units` makes entries comparable."""
    step, origin, restore = _in_units(update, start, units)
    point, error = find_fixed_point(step, origin, epsilon_of(origin) ** 0.75, max_steps)
    return restore(point), error


def is_exact(error: Float[Array, ""]) -> Bool[Array, ""]:
    return error <= epsilon_of(error) ** 0.4


def follow(update: Callable[[Tree], Tree], solution: Tree, units: Tree, exact: Array) -> Tree:
    """The solution, with the derivatives of a fixed point. Unless `exact`, they are NaN."""
    step, origin, restore = _in_units(update, solution, units)
    return restore(implicit_root(lambda point: point - step(point), origin, exact))


def chain_units(chains: Array) -> Array:
    """As in the KL, a change counts for more in a rare transition, though not without bound."""
    return jnp.sqrt(lax.stop_gradient(chains) + 1e-4)


def _in_units(update: Callable[[Tree], Tree], start: Tree, units: Tree) -> tuple[Any, Array, Any]:
    base, unravel = ravel_pytree(lax.stop_gradient(start))
    scale, _ = ravel_pytree(
        jax.tree.map(lambda unit, x: jnp.broadcast_to(unit, x.shape), units, start)
    )
    scale = lax.stop_gradient(scale)

    def restore(point: Array) -> Tree:
        return unravel(base + scale * point)

    def step(point: Array) -> Array:
        return (ravel_pytree(update(restore(point)))[0] - base) / scale

    return step, jnp.zeros_like(base), restore
