"""A small convex quadratic programme over the probability simplex."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mjls_jax.numerics.implicit import implicit_root
from mjls_jax.numerics.kernels import matvec, outer, tiny_of
from mjls_jax.numerics.loops import fold_where

Vector = Float[Array, " M"]


def minimise_on_simplex(
    gram: Float[Array, "M M"],
    reward: Vector,
    allowed: Bool[Array, " M"],
    start: Vector,
    noise: Float[Array, ""],
    pull: float,
) -> Vector:
    """The weights that minimise ½ w'·gram·w − reward'w, by an active-set method.

    `start` lies on the simplex, and is 0 where weights are not allowed. A slight `pull` towards
    it settles the split between duplicates, and vanishes once the weights stop changing.
    A weight leaves 0 only for a reward above the `noise`, which keeps duplicates out.
    """
    size = len(start)
    lengths = lax.stop_gradient(jnp.diagonal(gram))
    ridge = pull * (lengths + jnp.sum(lax.stop_gradient(start) * lengths)) + tiny_of(gram)
    programme = (gram + jnp.diag(ridge), reward + ridge * start)
    frozen, threshold = lax.stop_gradient((programme, ridge + noise))

    def step(state: tuple) -> tuple:
        weights, free, _, count = state
        move = _move_to_optimum(*frozen, weights, free)
        room = jnp.where(move < 0, weights / -move, jnp.inf)
        length = jnp.minimum(room.min(), 1)
        free &= room > length
        weights = jnp.where(free, jnp.maximum(weights + length * move, 0), 0)
        weights /= weights.sum()

        slopes = _slopes(*frozen, weights)
        gain = jnp.where(allowed & ~free, slopes - jnp.sum(weights * slopes) - threshold, 0)
        enters = (length == 1) & (gain.max() > 0)
        free |= enters & (jnp.arange(size) == jnp.argmax(gain))
        # A weight that must leave the moment it enters was let in by round-off.
        return weights, free, ((length > 0) & (length < 1)) | enters, count + 1

    state = (start, start > 0, jnp.bool_(True), jnp.int32(0))
    weights = lax.while_loop(lambda state: state[2] & (state[3] < 3 * size), step, state)[0]
    # While the same weights stay positive, the move to their optimum is linear and exact.
    return implicit_root(
        lambda near: -_move_to_optimum(*programme, near, weights > 0), weights, unit_slope=True
    )


def _slopes(gram: Array, reward: Vector, weights: Vector) -> Vector:
    return reward - matvec(gram, weights)


def _move_to_optimum(gram: Array, reward: Vector, weights: Vector, free: Array) -> Vector:
    """The best change to the free weights that keeps their sum, whatever their signs."""
    pivot = jnp.argmax(weights)
    others = free & (jnp.arange(len(free)) != pivot)
    reduced = gram - gram[pivot][None] - gram[pivot][:, None] + gram[pivot, pivot]
    reduced = jnp.where(others[:, None] & others[None], reduced, 0)
    slopes = _slopes(gram, reward, weights)
    excess = jnp.where(others, slopes - slopes[pivot], 0)
    move = lax.custom_linear_solve(
        lambda move: matvec(reduced, move),
        excess,
        lambda _, excess: _solve_among(others, reduced, excess),
        symmetric=True,
    )
    move = jnp.where(jnp.arange(len(free)) == pivot, -move.sum(), move)
    return jnp.where(jnp.isfinite(move).all(), move, 0)


def _solve_among(free: Array, matrix: Array, rhs: Vector) -> Vector:
    """Gauss-Jordan elimination on the free rows, of which there are seldom more than a few."""
    slots = jnp.arange(len(free))

    def eliminate(system: tuple[Array, Vector], k: Array) -> tuple[Array, Vector]:
        matrix, rhs = system
        pivot = jnp.where(matrix[k, k] > 0, matrix[k, k], jnp.nan)
        factors = jnp.where(slots == k, 0, matrix[:, k] / pivot)
        return matrix - outer(factors, matrix[k]), rhs - factors * rhs[k]

    matrix, rhs = fold_where(eliminate, (matrix, rhs), free, slots)
    return jnp.where(free, rhs / jnp.diagonal(matrix), 0)
