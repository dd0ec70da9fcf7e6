"""Quadratic functions of the state."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mjls_jax.model.rules import FINITE, checked
from mjls_jax.model.values import Numbers, read_state, real_array
from mjls_jax.numerics.kernels import dot, inner, matvec, symmetrise


class Quadratic(eqx.Module):
    """s'·matrix·s + vector's + constant, or an array of such functions.

    A value function has leading axes `[T + 1, Z]`, so `value(state)[t, mode]` is a cost to go.
    """

    matrix: Float[Array, "... n n"]
    vector: Float[Array, "... n"]
    constant: Float[Array, "..."]

    def __init__(self, matrix: Numbers, vector: Numbers = 0, constant: Numbers = 0) -> None:
        matrix, vector, constant = (
            jnp.asarray(checked(name, real_array(name, value), FINITE))
            for name, value in (("matrix", matrix), ("vector", vector), ("constant", constant))
        )
        if matrix.ndim == 0:
            matrix = matrix * jnp.eye(vector.shape[-1] if vector.ndim else 1)
        size = matrix.shape[-1]
        if matrix.shape[-2:] != (size, size):
            raise ValueError(f"matrix has shape {matrix.shape}, but must be square: [..., n, n].")
        if vector.shape[-1:] not in ((), (size,)):
            raise ValueError(f"vector has shape {vector.shape}, but its last axis must be {size}.")
        leading = np.broadcast_shapes(matrix.shape[:-2], vector.shape[:-1], constant.shape)
        self.matrix = jnp.broadcast_to(matrix, (*leading, size, size))
        self.vector = jnp.broadcast_to(vector, (*leading, size))
        self.constant = jnp.broadcast_to(constant, leading)

    def __call__(self, state: Numbers) -> Float[Array, "..."]:
        """The value at a state. Its leading axes broadcast against the function's."""
        return _value_at(self, read_state(state, self.matrix.shape[-1]))

    def slope(self, state: Float[Array, "... n"]) -> Float[Array, "... n"]:
        """The gradient at a state."""
        pull, vector = jnp.broadcast_arrays(matvec(symmetrise(self.matrix), state), self.vector)
        return 2 * pull + vector

    def expectation(
        self, mean: Float[Array, "... n"], cov: Float[Array, "... n n"]
    ) -> Float[Array, "..."]:
        """The expected value, for a state with these moments."""
        return self(mean) + inner(*jnp.broadcast_arrays(self.matrix, cov))


@jax.jit
def _value_at(function: Quadratic, state: Float[Array, "... n"]) -> Float[Array, "..."]:
    state, vector = jnp.broadcast_arrays(state.astype(function.matrix.dtype), function.vector)
    varying = dot(state, matvec(function.matrix, state) + vector)
    return varying + jnp.broadcast_to(function.constant, varying.shape)
