"""Linear maps given as functions: their equations and their spectral radius.

A small map is written out as a matrix. A large one is only ever applied to vectors.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.numerics.fixed_point import find_fixed_point
from mjls_jax.numerics.implicit import implicit_root, stationary_value
from mjls_jax.numerics.kernels import (
    Scalar,
    divide_or_zero,
    epsilon_of,
    matmul,
    matvec,
    solve_general,
)
from mjls_jax.numerics.loops import VALUES_ONLY, loop_while, run_search

Vector = Float[Array, " size"]
Operator = Callable[[Vector], Vector]
Matrix = Float[Array, "size size"]

_LARGEST_MATRIX = 320
_MOST_PRODUCTS = 20_000
_PATIENCE = 500
_SQUARINGS = 50
_KRYLOV_SIZE = 40
_MOST_RESTARTS = 200


def _matrix_of(operator: Operator, like: Vector) -> Matrix:
    return jax.vmap(operator, out_axes=1)(jnp.eye(len(like), dtype=like.dtype))


def invert_densely(operator: Operator, rhs: Vector, _transposed: bool = False) -> Vector:
    return solve_general(_matrix_of(operator, rhs), rhs[:, None])[:, 0]


def invert(operator: Operator, rhs: Vector, _transposed: bool = False) -> Vector:
    """The x with operator(x) = rhs, or NaN. The operator is the identity less a contraction."""
    if len(rhs) <= _LARGEST_MATRIX:
        return invert_densely(operator, rhs)
    eps, size = epsilon_of(rhs), jnp.abs(rhs).max()
    unit = divide_or_zero(rhs, size)
    x, error = run_search(
        lambda: find_fixed_point(
            lambda x: x - operator(x) + unit, unit, eps**0.7, _MOST_PRODUCTS, _PATIENCE
        )
    )
    return jnp.where(error <= eps**0.6 * jnp.maximum(jnp.abs(x).max(), 1), size * x, jnp.nan)


def settle(operator: Operator, sources: Float[Array, "k size"]) -> Float[Array, "k size"]:
    """For each source, the x with x = operator(x) + source."""

    def rest(x: Vector) -> Vector:
        return x - operator(x)

    if VALUES_ONLY.value:
        return jax.vmap(invert, (None, 0))(rest, sources)
    return jax.vmap(lambda source: lax.custom_linear_solve(rest, source, invert, invert))(sources)


def perron_root(operator: Operator, inside: Vector) -> Scalar:
    """The spectral radius of a map that keeps a cone, given a point `inside` that cone."""
    if len(inside) > _LARGEST_MATRIX:
        return _root_by_arnoldi(operator, inside)
    matrix = _matrix_of(operator, inside)
    radius = _spectral_radius(lax.stop_gradient(matrix))

    def shifted(matrix: Matrix, radius: Scalar) -> Scalar:
        """Other eigenvalues can be as large, and their phases would enter the derivative."""
        return _squared(matrix + radius * jnp.eye(len(matrix), dtype=matrix.dtype))[0]

    return stationary_value(radius, shifted, matrix, radius)


def rough_perron_root(operator: Operator, inside: Vector) -> Scalar:
    """Many times faster, for a search: repeated poles cost more digits, and only a slope holds."""
    if len(inside) > _LARGEST_MATRIX:
        return _root_by_arnoldi(operator, inside)
    matrix, close_enough = _matrix_of(operator, inside), epsilon_of(inside) ** 0.5
    held = lax.stop_gradient(matrix)

    def square(state: tuple[Matrix, Scalar, Array]) -> tuple[Matrix, Scalar, Array]:
        power = _normalised(matmul(state[0], state[0]))[0]
        return power, jnp.abs(power - state[0]).max(), state[2] + 1

    # The shift leaves no other eigenvalue as large, so powers tend to the root's projector.
    first = _normalised(held + jnp.eye(len(held), dtype=held.dtype))
    power, _, _ = loop_while(
        lambda state: (state[1] > close_enough) & (state[2] < _SQUARINGS),
        square,
        (first[0], jnp.ones_like(first[1]), jnp.int32(0)),
    )
    root = jnp.sum(power * matmul(held, power)) / jnp.sum(power**2)
    return root + jnp.sum(divide_or_zero(power.T, jnp.trace(power)) * (matrix - held))


@jax.custom_batching.sequential_vmap  # two batched LAPACK calls at once can deadlock
def _spectral_radius(matrix: Matrix) -> Scalar:
    """From the eigenvalues. Squaring would lose most digits where poles are repeated."""
    finite = jnp.isfinite(matrix).all()
    return jnp.where(
        finite, jnp.abs(jnp.linalg.eigvals(jnp.where(finite, matrix, 0))).max(), jnp.nan
    )


def _normalised(matrix: Matrix) -> tuple[Matrix, Scalar]:
    size = jnp.abs(matrix).max()
    return divide_or_zero(matrix, size), size


def _squared(matrix: Matrix) -> tuple[Scalar, Matrix]:
    """The spectral radius by Gelfand's formula, and a multiple of a very high power."""

    def square(power: Matrix, _: None) -> tuple[Matrix, Scalar]:
        power, size = _normalised(power)
        return matmul(power, power), size

    power, sizes = lax.scan(square, matrix, length=_SQUARINGS)
    halvings = 0.5 ** jnp.arange(_SQUARINGS, dtype=sizes.dtype)
    radius = jnp.exp(jnp.sum(halvings * jnp.log(jnp.where(sizes == 0, 1, sizes))))
    # A nilpotent matrix vanishes early. Later, it is a Jordan block whose diagonal underflowed.
    return jnp.where(sizes[len(matrix).bit_length()] == 0, 0 * sizes[0], radius), power


def _root_by_arnoldi(operator: Operator, inside: Vector) -> Scalar:
    eps, count = epsilon_of(inside), _KRYLOV_SIZE

    def unit(x: Vector) -> Vector:
        return divide_or_zero(x, jnp.linalg.norm(x))

    def extend(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, projected = state
        image = operator(basis[j])
        rest = image - matvec(basis.T, matvec(basis, image))
        rest -= matvec(basis.T, matvec(basis, rest))
        novel = jnp.linalg.norm(rest) > 64 * eps * jnp.linalg.norm(image)
        basis = basis.at[j + 1].set(jnp.where(novel, unit(rest), 0), mode="drop")
        return basis, projected.at[:, j].set(matvec(basis, image))

    def restart(state: tuple) -> tuple:
        basis = jnp.zeros((count, len(inside)), inside.dtype).at[0].set(state[0])
        basis, projected = lax.fori_loop(
            0, count, extend, (basis, jnp.zeros((count, count), basis.dtype))
        )
        shift = _squared(projected)[0] * jnp.eye(count, dtype=basis.dtype)
        x = unit(matvec(basis.T, _squared(projected + shift)[1][:, 0]))
        image = operator(x)
        root = jnp.sum(x * image)
        return x, root, jnp.linalg.norm(image - root * x) - eps**0.7 * root, state[3] + 1

    def search() -> tuple:
        start = (unit(inside), 0 * inside[0], jnp.ones_like(inside[0]), jnp.int32(0))
        return lax.while_loop(
            lambda state: (state[2] > 0) & (state[3] < _MOST_RESTARTS), restart, start
        )

    x, root, excess, _ = run_search(search)
    x = implicit_root(lambda x: x - unit(operator(x) + root * x), x)
    return jnp.where(excess <= 0, jnp.sum(x * operator(x)), jnp.nan)
