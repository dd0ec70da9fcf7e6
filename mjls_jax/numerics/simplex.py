"""A small convex quadratic programme over the probability simplex."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float

from mjls_jax.numerics.kernels import epsilon_of, identity_like, tiny_of

Vector = Float[Array, " M"]


def minimise_on_simplex(
    gram: Float[Array, "M M"],
    reward: Vector,
    allowed: Bool[Array, " M"],
    start: Vector,
    noise: Float[Array, ""],
) -> Vector:
    """The weights that minimise ½ w'·gram·w − reward'w, by an active-set method.

    `start` lies on the simplex, and is 0 where weights are not allowed. A slight pull towards
    it settles the split between duplicates, and vanishes once the weights stop changing.
    A weight leaves 0 only for a reward above the `noise`, which keeps duplicates out.
    """
    size = len(start)
    lengths = lax.stop_gradient(jnp.diagonal(gram))
    ridge = 32 * epsilon_of(gram) * (lengths + jnp.sum(start * lengths)) + tiny_of(gram)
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

        pull = _pull(*frozen, weights)
        gain = jnp.where(allowed & ~free, pull - jnp.sum(weights * pull) - threshold, 0)
        enters = (length == 1) & (gain.max() > 0)
        free |= enters & (jnp.arange(size) == jnp.argmax(gain))
        # A weight that must leave the moment it enters was let in by round-off.
        return weights, free, ((length > 0) & (length < 1)) | enters, count + 1

    state = (start, start > 0, jnp.bool_(True), jnp.int32(0))
    weights = lax.while_loop(lambda state: state[2] & (state[3] < 3 * size), step, state)[0]
    # While the same weights stay positive, the move to their optimum is linear and exact.
    return lax.custom_root(
        lambda near: -_move_to_optimum(*programme, near, weights > 0),
        weights,
        solve=lambda _, weights: weights,
        tangent_solve=lambda _, tangent: tangent,
    )


def _pull(gram: Array, reward: Vector, weights: Vector) -> Vector:
    return reward - jnp.sum(gram * weights[None], axis=-1)


def _move_to_optimum(gram: Array, reward: Vector, weights: Vector, free: Array) -> Vector:
    """The best change to the free weights that keeps their sum, whatever their signs."""
    pivot = jnp.argmax(weights)
    others = free & (jnp.arange(len(free)) != pivot)
    reduced = gram - gram[pivot][None] - gram[pivot][:, None] + gram[pivot, pivot]
    reduced = jnp.where(others[:, None] & others[None], reduced, identity_like(gram))
    pull = _pull(gram, reward, weights)
    move = cho_solve((jnp.linalg.cholesky(reduced), True), jnp.where(others, pull - pull[pivot], 0))
    return jnp.where(jnp.isfinite(move).all(), move.at[pivot].add(-move.sum()), 0)
