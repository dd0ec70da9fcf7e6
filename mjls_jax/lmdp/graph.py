"""Which states can reach which, in JAX."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from mjls_jax.lmdp.transitions import Transitions

Mask = Bool[Array, " S"]


def spread(neighbours: Callable[[Mask], Mask], start: Mask) -> Int[Array, " S"]:
    """In how many rounds each state joins a set that gains its neighbours; −1 if never."""

    def grow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rounds, count, _ = state
        joins = neighbours(rounds >= 0) & (rounds < 0)
        rounds = jnp.where(joins, count, rounds)
        return rounds, count + 1, joins.any() & (rounds < 0).any()

    first = (start.astype(jnp.int32) - 1, jnp.int32(1), start.any())
    return lax.while_loop(lambda state: state[2], grow, first)[0]


def hops_to(law: Transitions, goals: Mask, through: Mask) -> Int[Array, " S"]:
    """The fewest steps to a goal, from and by way of the states marked `through`; −1 if none."""
    return spread(lambda reached: through & law.leads_into(reached), goals)


def closed_class(law: Transitions) -> tuple[Mask, Bool[Array, ""]]:
    """A class that the chain never leaves, and whether it is the only one."""

    def descend(state: tuple) -> tuple:
        start = jnp.arange(law.size) == state[0]
        ahead, behind = spread(law.leads_from, start), spread(law.leads_into, start) >= 0
        beyond = jnp.where(behind, -1, ahead)  # reached from here, with no way back
        return jnp.argmax(beyond).astype(jnp.int32), ahead >= 0, behind.all(), beyond.max() >= 0

    first = (jnp.int32(0), jnp.zeros(law.size, bool), jnp.bool_(False), jnp.bool_(True))
    return lax.while_loop(lambda state: state[3], descend, first)[1:3]
