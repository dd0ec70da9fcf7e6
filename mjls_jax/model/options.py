"""Checks on a solver's other arguments."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from mjls_jax.model.layout import Layout, refuse_oversize
from mjls_jax.model.parts import Numbers
from mjls_jax.model.values import NON_NEGATIVE, is_traced, whole_number
from mjls_jax.numerics.dual import Optimiser
from mjls_jax.numerics.kernels import epsilon_of

_NUMBER = Layout((), (), NON_NEGATIVE)


class Limits(NamedTuple):
    """When an iteration stops. Both are data, so a new value does not recompile."""

    tol: Float[Array, ""] | None
    max_steps: Int[Array, ""]

    def tolerance(self, like: Array, double: float, single: float) -> Float[Array, ""]:
        """The caller's tolerance, as far as the precision allows, or else the default."""
        if self.tol is None:
            return jnp.asarray(double if like.dtype == jnp.float64 else single, like.dtype)
        return jnp.maximum(self.tol.astype(like.dtype), 8 * epsilon_of(like))


def read_number(name: str, value: Numbers) -> Float[Array, ""]:
    """One non-negative number."""
    return _NUMBER.read(name, value, {})


def read_count(name: str, value: Any) -> Int[Array, ""]:
    """A bound on a loop. It fixes no shape, so it may be traced."""
    if is_traced(value):
        return value.astype(jnp.int32)
    return np.int32(min(whole_number(name, value, least=0), 2**30))  # type: ignore[return-value]


def read_limits(tol: Numbers | None, max_steps: Any) -> Limits:
    return Limits(
        None if tol is None else read_number("tol", tol), read_count("max_steps", max_steps)
    )


def read_schedule(epsilon: Numbers, iterations: int) -> Float[Array, " iterations"]:
    iterations = whole_number("iterations", iterations)
    refuse_oversize(8 * iterations, f"A history of {iterations} iterations")
    layout = Layout(("iterations",), (), NON_NEGATIVE)
    epsilon = layout.read("epsilon", epsilon, {"iterations": iterations})
    xp: Any = jnp if is_traced(epsilon) else np
    return xp.broadcast_to(epsilon, (iterations,))


def read_dual(dual: Any) -> Optimiser:
    if dual is not None and not isinstance(dual, optax.GradientTransformation):
        raise TypeError(f"dual must be None or an optimiser like optax.adam(0.1), but is {dual!r}.")
    return dual
