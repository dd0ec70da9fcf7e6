"""Linear algebra on stacks of small matrices.

On tiny matrices a call to BLAS or LAPACK costs more than the arithmetic, so these kernels
unroll into elementwise operations that XLA fuses. Leading axes broadcast.

Large matrices avoid LAPACK too. In jaxlib 0.10 a batched call blocks a thread of the pool that it
waits for, so two at once can deadlock.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mjls_jax.numerics.products import matmul

Scalar = Float[Array, ""]

_LARGEST_UNROLLED_FACTOR = 4
_LARGEST_UNROLLED_DETERMINANT = 12


def epsilon_of(array: Array) -> float:
    """The relative spacing of floats in the array's precision."""
    return float(jnp.finfo(array.dtype).eps)


def tiny_of(array: Array) -> float:
    """A number that is negligible in any units, yet safe to square or divide by."""
    return float(jnp.finfo(array.dtype).tiny) ** 0.5


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """The quotient where the denominator is positive, else 0, with finite derivatives."""
    positive = denominator > 0
    return jnp.where(positive, numerator / jnp.where(positive, denominator, 1), 0)


def polynomial(coefficients: Iterable[float], x: Array) -> Array:
    """By Horner's rule, highest power first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients, jnp.zeros_like(x))


def _add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def matvec(a: Float[Array, "... i k"], x: Float[Array, "... k"]) -> Float[Array, "... i"]:
    return matmul(a, x[..., None])[..., 0]


def dot(x: Float[Array, "... k"], y: Float[Array, "... k"]) -> Float[Array, "..."]:
    return matvec(x[..., None, :], y)[..., 0]


def sandwich(a: Float[Array, "... i k"], s: Float[Array, "... k k"]) -> Float[Array, "... i i"]:
    """`a s a'`."""
    return matmul(matmul(a, s), a.mT)


def mix(
    weights: Float[Array, "i k"], matrices: Float[Array, "k *shape"]
) -> Float[Array, "i *shape"]:
    """One weighted sum of the matrices for each row of weights."""
    flat = matmul(weights, matrices.reshape(len(matrices), -1))
    return flat.reshape(len(weights), *matrices.shape[1:])


def inner(a: Float[Array, "... n m"], b: Float[Array, "... n m"]) -> Float[Array, "..."]:
    """`trace(a' b)`."""
    return jnp.sum(a * b, axis=(-2, -1))


def outer(x: Float[Array, "... n"], y: Float[Array, "... m"]) -> Float[Array, "... n m"]:
    return x[..., :, None] * y[..., None, :]


def squared_distances(a: Float[Array, "i n"], b: Float[Array, "j n"]) -> Float[Array, "i j"]:
    return jnp.sum(a * a, axis=-1)[:, None] + jnp.sum(b * b, axis=-1)[None] - 2 * matmul(a, b.T)


def symmetrise(a: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    return a / 2 + a.mT / 2


def diagonal(a: Float[Array, "... n n"]) -> Float[Array, "... n"]:
    return a.reshape(*a.shape[:-2], -1)[..., :: a.shape[-1] + 1]


def identity_like(a: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    return lax.broadcast_to_rank(jnp.eye(a.shape[-1], dtype=a.dtype), a.ndim)


def add_diagonal(a: Float[Array, "... n n"], x: Float[Array, "... n"]) -> Float[Array, "... n n"]:
    return a + identity_like(a) * x[..., None]


@jax.custom_jvp
@jax.jit
def whitener(a: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """The lower triangular `w` with `w a w' = I`; not finite unless `a` is positive definite."""
    size = a.shape[-1]
    if size > _LARGEST_UNROLLED_FACTOR:
        return _whitener_by_rows(a)

    # Gaussian elimination, entry by entry, applied to the identity alongside.
    zero = jnp.zeros_like(a[..., 0, 0])
    rest = [[a[..., i, j] for j in range(i + 1)] for i in range(size)]
    rows = [[zero + (i == j) for j in range(size)] for i in range(size)]
    for k in range(size):
        scale = 1 / jnp.sqrt(rest[k][k])
        rows[k][: k + 1] = [entry * scale for entry in rows[k][: k + 1]]
        column = {i: rest[i][k] * scale for i in range(k + 1, size)}
        for i in column:
            for j in range(k + 1):
                rows[i][j] -= column[i] * rows[k][j]
            for j in range(k + 1, i + 1):
                rest[i][j] -= column[i] * column[j]
    return jnp.stack([entry for row in rows for entry in row], axis=-1).reshape(a.shape)


def _whitener_by_rows(a: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    size = a.shape[-1]
    row = lax.broadcast_to_rank(jnp.arange(size)[:, None], a.ndim)

    def eliminate(both: Array, k: Array) -> tuple[Array, None]:
        column = lax.dynamic_slice_in_dim(both, k, 1, axis=-1)
        scale = 1 / jnp.sqrt(lax.dynamic_slice_in_dim(column, k, 1, axis=-2))
        pivot_row = scale * lax.dynamic_slice_in_dim(both, k, 1, axis=-2)
        eliminated = jnp.where(row > k, both - scale * column * pivot_row, both)
        return jnp.where(row == k, pivot_row, eliminated), None

    both = jnp.concatenate([a, jnp.broadcast_to(identity_like(a), a.shape)], axis=-1)
    return lax.scan(eliminate, both, jnp.arange(size))[0][..., size:]


@whitener.defjvp
def _whitener_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    w = whitener(*primals)
    lower_half = jnp.tri(w.shape[-1], dtype=w.dtype) - jnp.eye(w.shape[-1], dtype=w.dtype) / 2
    return w, -matmul(lax.broadcast_to_rank(lower_half, w.ndim) * sandwich(w, *tangents), w)


def solve_definite(
    a: Float[Array, "... n n"], b: Float[Array, "... n k"]
) -> Float[Array, "... n k"]:
    """`a⁻¹ b`; not finite unless `a` is positive definite."""
    if a.shape[-1] == 1:
        return b / jnp.where(a > 0, a, jnp.nan)
    w = whitener(a)
    return matmul(w.mT, matmul(w, b))


def solve_general(
    a: Float[Array, "n n"], b: Float[Array, "n k"], pivot: bool = True
) -> Float[Array, "n k"]:
    """`a⁻¹ b` by Gauss-Jordan elimination. An M-matrix needs no pivots."""
    size, rows = len(a), jnp.arange(len(a), dtype=jnp.int32)

    def eliminate(state: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], None]:
        both, solves = state  # the unknown that each row solves for, or −1
        column = lax.dynamic_slice_in_dim(both, k, 1, axis=1)
        if pivot:
            heights = jnp.where(solves < 0, jnp.abs(lax.stop_gradient(column[:, 0])), -1)
            chosen = rows == jnp.where(heights == heights.max(), rows, size).min()
            row = jnp.where(chosen[:, None], both, 0).sum(0, keepdims=True)
        else:
            chosen, row = rows == k, lax.dynamic_slice_in_dim(both, k, 1, axis=0)
        row /= lax.dynamic_slice_in_dim(row, k, 1, axis=1)
        both = jnp.where(chosen[:, None], row, both - column * row)
        return (both, jnp.where(chosen, k, solves) if pivot else solves), None

    start = jnp.concatenate([a, b], axis=1), jnp.full_like(rows, -1)
    (both, solves), _ = lax.scan(eliminate, start, rows)
    if not pivot:
        return both[:, size:]
    return matmul((rows[:, None] == solves[None]).astype(a.dtype), both[:, size:])


def log_det(a: Float[Array, "... n n"]) -> Float[Array, "..."]:
    """Not finite unless `a` is positive definite. Products of three pivots must be in range."""
    size = a.shape[-1]
    if size > _LARGEST_UNROLLED_DETERMINANT:
        return -2 * jnp.log(diagonal(whitener(a))).sum(-1)
    rest = [[a[..., i, j] for j in range(i + 1)] for i in range(size)]
    for k in range(size):
        for i, j in itertools.combinations_with_replacement(range(k + 1, size), 2):
            rest[j][i] -= rest[j][k] * (rest[i][k] * (1 / rest[k][k]))
    pivots = [jnp.maximum(rest[k][k], 0) for k in range(size)]
    return _add(jnp.log(math.prod(pivots[k : k + 3])) for k in range(0, size, 3))


def is_definite(a: Float[Array, "... n n"]) -> Bool[Array, "..."]:
    if a.shape[-1] == 1:
        return ((a > 0) & (a < jnp.inf))[..., 0, 0]
    # A failed pivot spoils every later one, so the last speaks for all.
    last = whitener(lax.stop_gradient(a))[..., -1, -1]
    return jnp.isfinite(last) & (last > 0)


@jax.jit
def square_root(cov: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """The lower triangular `s` with `s s' = cov`, for a covariance that may be singular."""
    size = cov.shape[-1]
    round_off = size * epsilon_of(cov) * diagonal(cov)

    def eliminate(rest: Array, k: Array) -> tuple[Array, Array]:
        variances = diagonal(rest)
        excited = (variances[..., k] > round_off[..., k])[..., None]
        column = rest[..., k] / jnp.sqrt(jnp.where(excited, variances[..., k, None], 1))
        # A pivot that is mostly round-off must not give a row more variance than it has left.
        most = 2 * jnp.sqrt(jnp.maximum(lax.stop_gradient(variances), 0))
        below = lax.broadcast_to_rank(jnp.arange(size) >= k, column.ndim)
        column = jnp.where(excited & below, jnp.clip(column, -most, most), 0)
        return rest - outer(column, column), column

    return jnp.moveaxis(lax.scan(eliminate, cov, jnp.arange(size))[1], 0, -1)
