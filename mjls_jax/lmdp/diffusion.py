"""Controlled diffusions and differential games, given as functions."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mjls_jax.model.layout import Layout, require_shape
from mjls_jax.model.options import Function, read_function, read_positive
from mjls_jax.model.values import Numbers

State = Float[Array, " n"]

_POINT = Layout((), ("n",))
_CONSTANT_B = Layout((), ("n", "m"))


class Diffusion(eqx.Module):
    """dx = (drift(x) + B·u) dt + noise·B dω, at the cost rate cost(x) + |u|² / (2·noise²).

    `drift` and `cost` are functions of one state, `[n]`, written with JAX. `B` is `[n, m]`, a
    scalar for that multiple of the identity, or such a function. At a risk α, a second player adds
    √|α|·B·u₂ to the drift, at the same price.
    """

    drift: Function
    B: Function
    noise: Float[Array, ""]
    cost: Function

    def __init__(
        self, drift: Callable, B: Numbers | Callable, noise: Numbers, cost: Callable
    ) -> None:
        if not callable(B):
            B = functools.partial(_constant, jnp.asarray(_CONSTANT_B.read("B", B, {})))
        self.drift, self.B, self.cost = map(read_function, ("drift", "B", "cost"), (drift, B, cost))
        self.noise = jnp.asarray(read_positive("noise", noise))

    @property
    def has_constant_B(self) -> bool:
        return self.B.rest[0] == jax.tree.structure(jax.tree_util.Partial(_constant, 0.0))

    def terms(self, state: State) -> tuple[State, Float[Array, "n m"], Float[Array, ""]]:
        """The drift, B and the cost rate at a state."""
        drift, B = jnp.atleast_1d(self.drift(state)), jnp.asarray(self.B(state))
        B = B * jnp.eye(len(state)) if B.ndim == 0 else B
        require_shape("drift(state)", drift.shape, "n", n=len(state))
        require_shape("B", B.shape, "n m", n=len(state))
        rate = one_number("cost", self.cost, state)
        return drift.astype(state.dtype), B.astype(state.dtype), rate


def _constant(value: Array, _: State) -> Array:
    return value


def one_number(name: str, function: Callable, state: State) -> Float[Array, ""]:
    value = jnp.asarray(function(state), state.dtype)
    if value.size != 1:
        raise ValueError(f"{name}(state) has shape {value.shape}, but must be one number.")
    return value.reshape(())


def read_point(name: str, state: Numbers) -> State:
    return jnp.atleast_1d(_POINT.read(name, state, {}))
