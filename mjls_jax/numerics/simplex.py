"""A small convex quadratic programme over the probability simplex."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float

from mjls_jax.numerics.kernels import epsilon_of, tiny_of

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
    eps, size = epsilon_of(gram), len(start)
    lengths = jnp.diagonal(gram)
    ridge = 32 * eps * (lengths + jnp.sum(start * lengths)) + tiny_of(gram)
    gram, reward = gram + jnp.diag(ridge), reward + ridge * start

    def descent(weights: Vector) -> Vector:
        pull = reward - jnp.sum(gram * weights[None], axis=-1)
        return pull - jnp.sum(weights * pull)

    def step(state: tuple) -> tuple:
        weights, free, _, count = state
        # Trading weight with the heaviest entry keeps the sum at 1.
        pivot = jnp.argmax(weights)
        others = free & (jnp.arange(size) != pivot)
        reduced = gram - gram[pivot][None] - gram[pivot][:, None] + gram[pivot, pivot]
        reduced = jnp.where(others[:, None] & others[None], reduced, jnp.eye(size, dtype=gram.dtype))
        pull = descent(weights)
        factor = lax.linalg.cholesky(reduced, symmetrize_input=False)
        move = cho_solve((factor, True), jnp.where(others, pull - pull[pivot], 0))
        move = jnp.where(jnp.isfinite(move).all(), move.at[pivot].set(-move.sum()), 0)

        room = jnp.where(move < 0, weights / -move, jnp.inf)
        length = jnp.minimum(room.min(), 1)
        free &= room > length
        weights = jnp.where(free, jnp.maximum(weights + length * move, 0), 0)
        weights /= weights.sum()

        gain = jnp.where(allowed & ~free, descent(weights) - ridge - noise, 0)
        enters = (length == 1) & (gain.max() > 0)
        free |= enters & (jnp.arange(size) == jnp.argmax(gain))
        return weights, free, (length < 1) | enters, count + 1

    state = (start, start > 0, jnp.bool_(True), jnp.int32(0))
    return lax.while_loop(lambda state: state[2] & (state[3] < 3 * size), step, state)[0]
