"""Exact sampling of linear stochastic differential equations."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.numerics.kernels import identity_like, matmul, sandwich, symmetrise
from mjls_jax.numerics.trees import select

Matrix = Float[Array, "... n n"]

_TERMS = 12
_MOST_DOUBLINGS = 64


@jax.jit
def sampled(A: Matrix, noise: Matrix, dt: Float[Array, ""]) -> tuple[Matrix, Matrix, Matrix]:
    """exp(A·dt), its integral, and the integral of exp(A·t)·noise·exp(A·t)'.

    Series give them for a short step, which is then doubled. Van Loan's method would need
    exp(−A·dt), which overflows for a stiff system.
    """
    size = lax.stop_gradient(jnp.abs(A).sum(-1).max() * dt)
    doublings = jnp.ceil(jnp.log2(jnp.maximum(16 * size, 1)))
    step, identity = dt / 2**doublings, identity_like(A)
    noise = lax.broadcast_to_rank(noise, max(A.ndim, noise.ndim))

    def add_term(sums: tuple[Matrix, Matrix], order: Array) -> tuple[tuple, None]:
        integral, cov = sums
        integral = identity + step / order * matmul(A, integral)
        return (integral, noise + 2 * step / order * symmetrise(matmul(A, cov))), None

    def double(terms: tuple, count: Array) -> tuple[tuple, None]:
        change, integral, cov = terms  # exp(A·step) − I keeps the digits that a short step has
        longer = (
            2 * change + matmul(change, change),
            2 * integral + matmul(change, integral),
            cov + sandwich(identity + change, cov),
        )
        return select(count < doublings, longer, terms), None

    zeros = jnp.zeros_like(A), jnp.zeros_like(matmul(A, noise))
    integral, cov = lax.scan(add_term, zeros, jnp.arange(_TERMS + 1, 1, -1, dtype=A.dtype))[0]
    first = (step * matmul(A, integral), step * integral, step * cov)
    change, integral, cov = lax.scan(double, first, jnp.arange(_MOST_DOUBLINGS))[0]
    return identity + change, integral, symmetrise(cov)
