"""Anderson acceleration, which also converges where plain iteration crawls or diverges."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.numerics.kernels import epsilon_of, matmul
from mjls_jax.numerics.loops import loop_while
from mjls_jax.numerics.trees import select

Vector = Float[Array, " size"]

_DAMPING = 0.5
_JUMP = 1e4
_BLOCK = 8  # the history is read a block at a time, so that a short run pays for little of it


class _State(NamedTuple):
    point: Vector
    last: Float[Array, " 2*size"]  # a residual, and the damped image that goes with it
    history: Float[Array, "memory 2*size"]  # their changes, with those of the residual orthonormal
    filled: Int[Array, ""]
    best: Vector
    error: Float[Array, ""]
    last_gain: Int[Array, ""]
    steps: Int[Array, ""]


def memory_for(size: int) -> int:
    """How many steps are remembered before the history starts afresh."""
    return _BLOCK * min(max(2**20 // size, 4), 20, size // _BLOCK + 1)


def find_fixed_point(
    step: Callable[[Vector], Vector],
    start: Vector,
    tol: Float[Array, ""] | float,
    max_steps: Int[Array, ""] | int,
    patience: int = 32,
) -> tuple[Vector, Float[Array, ""]]:
    """The image under `step` that moved least from its argument, and the largest such move.

    Stops at `tol`, or after `patience` steps that gain nothing.
    """
    size, memory = len(start), memory_for(len(start))

    def advance(state: _State) -> _State:
        image = step(state.point)
        residual = image - state.point
        error = jnp.abs(residual).max()
        current = jnp.concatenate([residual, state.point + _DAMPING * residual])
        # A secant across a jump in `step` would mislead every later extrapolation.
        afresh = error >= _JUMP * jnp.abs(state.last[:size]).max()
        slot = jnp.where(afresh, 0, state.filled % memory)
        change = jnp.where(afresh, 0, current - state.last)

        def project(block: Array, rest: Array) -> Array:
            known = lax.dynamic_slice_in_dim(state.history, block * _BLOCK, _BLOCK)
            filled = block * _BLOCK + jnp.arange(_BLOCK, dtype=slot.dtype) < slot
            overlaps = matmul(rest[:, :size], known[:, :size].T)
            return rest - matmul(jnp.where(filled[None], overlaps, 0), known)

        rest, novel = lax.fori_loop(0, -(-slot // _BLOCK), project, jnp.stack([current, change]))
        length = jnp.linalg.norm(novel[:size])
        informative = length > epsilon_of(start) ** 0.5 * jnp.linalg.norm(change[:size])
        novel = jnp.where(informative, novel / length, 0)

        return _State(
            rest[size:] - jnp.sum(novel[:size] * rest[:size]) * novel[size:],
            current,
            lax.dynamic_update_index_in_dim(state.history, novel, slot, 0),
            slot + 1,
            *select(
                error < state.error,
                (image, error, state.steps),
                (state.best, state.error, state.last_gain),
            ),
            state.steps + 1,
        )

    def unfinished(state: _State) -> Bool[Array, ""]:
        hopeful = (state.steps - state.last_gain <= patience) & jnp.isfinite(state.point).all()
        return (state.error > tol) & (state.steps < max_steps) & hopeful

    history, zero = jnp.zeros((memory, 2 * size), start.dtype), jnp.int32(0)
    state = _State(
        start, history[0], history, zero, start, jnp.asarray(jnp.inf, start.dtype), zero, zero
    )
    state = loop_while(unfinished, advance, state)
    return state.best, state.error
