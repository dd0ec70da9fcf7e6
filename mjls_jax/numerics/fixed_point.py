"""Anderson acceleration, which also converges where plain iteration crawls or diverges."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.numerics.kernels import divide_or_zero, epsilon_of, matmul, matvec

Vector = Float[Array, " size"]

_DAMPING = 0.5
_MEMORY = 32


class _State(NamedTuple):
    point: Vector
    previous: Vector  # the last damped image
    residual: Vector
    moves: Float[Array, "memory size"]  # differences of damped images, and of residuals,
    changes: Float[Array, "memory size"]  # scaled so that the latter have length 1
    gram: Float[Array, "memory memory"]
    best: Vector
    error: Float[Array, ""]
    last_gain: Int[Array, ""]
    steps: Int[Array, ""]


def find_fixed_point(
    step: Callable[[Vector], Vector],
    start: Vector,
    tol: Float[Array, ""] | float,
    max_steps: Int[Array, ""] | int,
) -> tuple[Vector, Float[Array, ""]]:
    """The image under `step` that moved least from its argument, and the largest such move.

    Stops at `tol`, or once a memory's worth of steps has gained nothing.
    """

    def advance(state: _State) -> _State:
        image = step(state.point)
        residual = image - state.point
        damped = state.point + _DAMPING * residual
        error = jnp.abs(residual).max()

        change = jnp.where(state.steps > 0, residual - state.residual, 0)
        length, slot = jnp.linalg.norm(change), state.steps % _MEMORY
        changes = state.changes.at[slot].set(divide_or_zero(change, length))
        moves = state.moves.at[slot].set(divide_or_zero(damped - state.previous, length))
        overlaps = matvec(changes, changes[slot])
        gram = state.gram.at[slot].set(overlaps).at[:, slot].set(overlaps)
        ridge = 4 * _MEMORY * epsilon_of(gram) * jnp.eye(_MEMORY, dtype=gram.dtype)
        weights = cho_solve((jnp.linalg.cholesky(gram + ridge), True), matvec(changes, residual))

        gained = error < state.error
        return _State(
            point=damped - matmul(weights[None], moves)[0],
            previous=damped,
            residual=residual,
            moves=moves,
            changes=changes,
            gram=gram,
            best=jnp.where(gained, image, state.best),
            error=jnp.where(gained, error, state.error),
            last_gain=jnp.where(gained, state.steps, state.last_gain),
            steps=state.steps + 1,
        )

    def unfinished(state: _State) -> Bool[Array, ""]:
        hopeful = (state.steps - state.last_gain <= _MEMORY) & jnp.isfinite(state.point).all()
        return (state.error > tol) & (state.steps < max_steps) & hopeful

    history = jnp.zeros((_MEMORY, len(start)), start.dtype)
    gram, error = jnp.zeros((_MEMORY, _MEMORY), start.dtype), jnp.full((), jnp.inf, start.dtype)
    zero = jnp.int32(0)
    state = _State(start, start, start, history, history, gram, start, error, zero, zero)
    state = lax.while_loop(unfinished, advance, state)
    return state.best, state.error
