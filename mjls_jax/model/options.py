"""Checks on a solver's other arguments."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from mjls_jax.model.layout import Layout, read_array, refuse_oversize
from mjls_jax.model.rules import NON_NEGATIVE, POSITIVE, POSITIVE_FINITE
from mjls_jax.model.values import Numbers, is_traced, namespace_for, whole_number
from mjls_jax.numerics.dual import Optimiser, default_steps
from mjls_jax.numerics.kernels import epsilon_of


class Limits(NamedTuple):
    """When an iteration stops. Both are data, so a new value does not recompile."""

    tol: Float[Array, ""] | None
    max_steps: Int[Array, ""]

    def tolerance(self, like: Array, double: float, single: float) -> Float[Array, ""]:
        """The caller's tolerance, as far as the precision allows, or else the default."""
        if self.tol is None:
            return jnp.asarray(double if like.dtype == jnp.float64 else single, like.dtype)
        return jnp.maximum(self.tol.astype(like.dtype), 8 * epsilon_of(like))


class Function(eqx.Module):
    """A user's function as a solver's argument. The floats and arrays that it holds are data."""

    numbers: list
    rest: Any = eqx.field(static=True)

    def __call__(self, *arguments: Any) -> Any:
        structure, others = self.rest
        leaves = [a if b is None else b for a, b in zip(others, self.numbers, strict=True)]
        return jax.tree.unflatten(structure, leaves)(*arguments)


def read_function(name: str, function: Any) -> Function:
    """A `functools.partial` or an Equinox module compiles once, whatever floats it holds."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, but is {function!r:.60}.")
    if isinstance(function, functools.partial):
        function = jax.tree_util.Partial(function.func, *function.args, **function.keywords)
    leaves, structure = jax.tree.flatten(function)
    is_data = [isinstance(x, float | jax.Array | np.ndarray | np.floating) for x in leaves]
    numbers, others = eqx.partition(leaves, is_data)
    return Function(numbers, (structure, tuple(others)))


def read_number(name: str, value: Numbers) -> Float[Array, ""]:
    """One non-negative number."""
    return read_array(name, value, "", NON_NEGATIVE)


def read_alpha(alpha: Numbers) -> Float[Array, ""]:
    return read_array("alpha", alpha, "", POSITIVE)


def read_positive(name: str, value: Numbers) -> Float[Array, ""]:
    return read_array(name, value, "", POSITIVE_FINITE)


def read_sign(optimistic: Any) -> Int[Array, ""]:
    """Which way a tilt leans: 1 towards high costs, or −1."""
    if not is_traced(optimistic) and np.asarray(optimistic).tolist() not in (True, False):
        raise ValueError(f"optimistic must be True or False, but is {optimistic!r}.")
    return np.int8(1) - np.int8(2) * optimistic


def read_count(name: str, value: Any) -> Int[Array, ""]:
    """A bound on a loop. It fixes no shape, so it may be traced."""
    if is_traced(value):
        return value.astype(jnp.int32)
    return np.int32(min(whole_number(name, value, least=0), 2**30))  # type: ignore[return-value]


def read_limits(tol: Numbers | None, max_steps: Any) -> Limits:
    return Limits(
        None if tol is None else read_number("tol", tol), read_count("max_steps", max_steps)
    )


def read_dual_limits(tol: Numbers | None, max_steps: Any, dual: Optimiser) -> Limits:
    return read_limits(tol, default_steps(dual) if max_steps is None else max_steps)


def read_schedule(epsilon: Numbers, iterations: int) -> Float[Array, " iterations"]:
    iterations = whole_number("iterations", iterations)
    refuse_oversize(8 * iterations, f"A history of {iterations} iterations")
    layout = Layout(("iterations",), (), NON_NEGATIVE)
    epsilon = layout.read("epsilon", epsilon, {"iterations": iterations})
    xp = namespace_for(epsilon)
    return xp.broadcast_to(epsilon, (iterations,))


def read_optimiser(name: str, optimiser: Any) -> optax.GradientTransformation:
    if not isinstance(optimiser, optax.GradientTransformation):
        raise TypeError(f"{name} must be an optimiser like optax.adam(0.1), but is {optimiser!r}.")
    return optimiser


def read_dual(dual: Any) -> Optimiser:
    return None if dual is None else read_optimiser("dual", dual)
