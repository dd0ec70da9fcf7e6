"""Smooth minimisation by optax: to convergence with L-BFGS, or for a set number of steps."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from mjls_jax.numerics.fixed_point import find_fixed_point
from mjls_jax.numerics.implicit import implicit_root
from mjls_jax.numerics.kernels import Scalar, epsilon_of
from mjls_jax.numerics.loops import Tree, run_search
from mjls_jax.numerics.status import Status, first_fault, overflow_in, unless
from mjls_jax.numerics.trees import select

Vector = Float[Array, " size"]

ADAM = optax.adam(0.01)  # one object, as each new one compiles again

_POLISH_STEPS = 100


def minimise(
    loss: Callable[[Vector], Scalar], start: Vector, tol: Scalar, max_steps: Int[Array, ""]
) -> tuple[Vector, Int[Array, ""], Int[Array, ""]]:
    """A local minimum with its derivatives, a status and the number of steps.

    The curvature should be near 1, so that `tol` bounds both the gradient and the error.
    """
    optimiser, slope = optax.lbfgs(), jax.grad(loss)

    def step(state: tuple) -> tuple:
        point, memory, _, steps = state
        value, gradient = optax.value_and_grad_from_state(loss)(point, state=memory)
        move, new = optimiser.update(
            gradient, memory, point, value=value, grad=gradient, value_fn=loss
        )
        new = jax.tree.map(lambda a, b: a.astype(b.dtype), new, memory)
        steep = jnp.abs(optax.tree.get(new, "grad")).max() > tol
        return point + move, new, steep & (optax.tree.get(new, "value") < value), steps + 1

    def search() -> tuple[Vector, Scalar, Array]:
        state = (start, optimiser.init(start), jnp.bool_(True), jnp.int32(0))
        point, *_, steps = lax.while_loop(lambda s: s[2] & (s[3] < max_steps), step, state)
        # Round-off hides the last gains from a line search, but not from the gradient.
        budget = jnp.minimum(max_steps - steps, _POLISH_STEPS)
        polished, _ = find_fixed_point(lambda x: x - slope(x), point, tol / 10, budget)
        before, after = (jnp.abs(slope(x)).max() for x in (point, polished))
        level = loss(polished) <= loss(point) + epsilon_of(point) ** 0.7 * jnp.abs(loss(point))
        return *select(level & (after < before), (polished, after), (point, before)), steps

    point, error, steps = run_search(search)
    status = first_fault(
        overflow_in(point, error),
        unless((error <= tol) | (steps < max_steps), Status.MAX_STEPS),
        unless(error <= tol, Status.STALLED),
    )
    return implicit_root(slope, point, status == 0), status, steps


def descend(
    loss: Callable[[Tree], Scalar], start: Tree, optimiser: Any, iterations: int
) -> tuple[Tree, Float[Array, " iterations"]]:
    """The best point that the optimiser visits, and the loss at each. Only floats move."""
    numbers, rest = eqx.partition(start, eqx.is_inexact_array)
    optimiser = optax.with_extra_args_support(optimiser)

    def of_numbers(numbers: Tree) -> Scalar:
        return loss(eqx.combine(numbers, rest))

    def step(state: tuple, _: None) -> tuple[tuple, Scalar]:
        point, memory, best, least = state
        value, gradient = jax.value_and_grad(of_numbers)(point)
        move, memory = optimiser.update(
            gradient, memory, point, value=value, grad=gradient, value_fn=of_numbers
        )
        best, least = select(value < least, (point, value), (best, least))
        return (optax.apply_updates(point, move), memory, best, least), value

    infinity = jnp.full((), jnp.inf, jax.eval_shape(of_numbers, numbers).dtype)
    state = (numbers, optimiser.init(numbers), numbers, infinity)
    (*_, best, _), history = lax.scan(step, state, length=iterations)
    return eqx.combine(best, rest), history
