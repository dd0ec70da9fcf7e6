"""What every solver shares: compilation, and what a failure does to values and derivatives."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from mjls_jax.numerics.batches import abreast_under_vmap
from mjls_jax.numerics.implicit import perturbed, unless_zero, with_rule
from mjls_jax.numerics.loops import VALUES_ONLY
from mjls_jax.numerics.status import Result, has_failed

Outcome = TypeVar("Outcome", bound=Result)
Solver = Callable[..., Outcome]


def solver(
    *static: str,
    differentiable: Callable[[Any], Bool[Array, ""]] = lambda result: result.success,
    abreast: bool = False,
) -> Callable[[Solver[Outcome]], Solver[Outcome]]:
    """Compile a function of array arguments and the named static keywords.

    A failed result holds NaN. One that is not `differentiable` has NaN derivatives, yet adds
    exactly zero to a gradient that masks it out, so it cannot spoil the rest of a batch.
    A batch runs `abreast` if its members take much the same number of steps.
    """

    def decorate(function: Solver[Outcome]) -> Solver[Outcome]:
        @functools.partial(jax.jit, static_argnames=static)
        @functools.wraps(function)
        def compiled(*arguments: Any, **options: Any) -> Outcome:
            def run(arguments: tuple) -> Outcome:
                return blank_failure(function(*arguments, **options))

            def values(arguments: tuple) -> Outcome:
                with VALUES_ONLY(True):
                    return run(arguments)

            primal = abreast_under_vmap(values) if abreast else values
            return with_rule(primal, functools.partial(_jvp, run, differentiable))(arguments)

        return compiled

    return decorate


def never(result: Result) -> Bool[Array, ""]:
    """For a solver that is not `differentiable`."""
    return jnp.zeros_like(result.success)


def blank_failure(result: Outcome) -> Outcome:
    # Under `vmap` this batches every field, so that a function and its rule agree on which are.
    failed = has_failed(result.status)
    return jax.tree.map(
        lambda leaf: jnp.where(failed, jnp.nan if eqx.is_inexact_array(leaf) else leaf, leaf),
        result,
    )


def _jvp(run: Callable, differentiable: Callable, primals: tuple, tangents: tuple) -> tuple:
    moved, point, moving = perturbed(primals[0], tangents[0])
    result, linear = jax.linearize(lambda point: run(moved(point)), point)
    sound = differentiable(result)
    # Transposed, this `where` discards the NaN that a failed solve sends back to its inputs.
    tangent = linear({i: jnp.where(sound, t, 0) for i, t in moving.items()})

    anchor = sum(leaf.sum() for leaf in point.values())
    taint = sum(unless_zero(jnp.where(sound, 0, t), jnp.nan, anchor).sum() for t in moving.values())

    def taint_unsound(leaf: Array) -> Array:
        if not eqx.is_inexact_array(leaf):
            return leaf
        tainted = unless_zero(
            jnp.broadcast_to(taint, leaf.shape).astype(leaf.dtype), jnp.nan, anchor
        )
        return jnp.where(sound, leaf, tainted)

    return result, jax.tree.map(taint_unsound, tangent)
