"""A problem whose policy sees the mode a step late, as an ordinary one of twice the steps.

The state becomes [a; s; 1]. An even step, still in the previous mode, only stores the action, and
then the chain moves. An odd step applies the stored action in the new mode, and the mode stays.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Delay(NamedTuple):
    places: Int[Array, " T"]  # the steps that hold the problem's own transitions

    @classmethod
    def over(cls, horizon: int) -> "Delay":
        """The last transition follows the last action at once."""
        return cls(jnp.minimum(2 * jnp.arange(1, horizon + 1, dtype=jnp.int32), 2 * horizon - 1))

    def interleaved(self, even: Array | int, odd: Array | int) -> Array:
        pair = jnp.stack(jnp.broadcast_arrays(even, odd), axis=1)
        pairs = jnp.broadcast_to(pair, (len(self.places), *pair.shape[1:]))
        return pairs.reshape(-1, *pair.shape[2:])

    def decisions(self, terms: Float[Array, "T Z ..."]) -> Float[Array, "T Z ..."]:
        """A policy's terms. Before the first transition, mode 0 stands for the previous mode."""
        unknown = (jnp.arange(len(self.places)) == 0) & (self.places[0] > 0)
        return jnp.where(unknown[:, None, None, None], terms[:, :1], terms)


def with_action(array: Array, actions: int, axes: int) -> Array:
    """With zeros for the stored action at the start of its last axes."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - axes) + [(actions, 0)] * axes)
