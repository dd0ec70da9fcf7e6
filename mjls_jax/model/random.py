"""Random problems, for tests and sweeps."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from mjls_jax.model.parts import Cost, Dynamics, Initial
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import whole_number


def random_problem(
    key: PRNGKeyArray, modes: int = 2, states: int = 2, actions: int = 1, horizon: int = 7
) -> Problem:
    """A time-invariant problem with independent draws. Map it over keys to get a batch.

    Entries of A are N(0, 1/states), so a mode's spectral radius is near 1 and often above it.
    Entries of B are N(0, 1), and of the offset N(0, 0.1²). Each row of the chain is uniform on
    the simplex. The initial mean has N(0, 2²) entries, with covariance 0.1·I and uniform modes.
    The noise is 0.01·I, Q and the terminal weight are I, and R is 0.1·I.
    """
    names = "modes", "states", "actions", "horizon"
    return _drawn(key, *map(whole_number, names, (modes, states, actions, horizon)))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _drawn(key: PRNGKeyArray, modes: int, states: int, actions: int, horizon: int) -> Problem:
    keys = jax.random.split(key, 5)
    dynamics = Dynamics(
        A=jax.random.normal(keys[0], (modes, states, states)) / states**0.5,
        B=jax.random.normal(keys[1], (modes, states, actions)),
        offset=0.1 * jax.random.normal(keys[2], (modes, states)),
        noise=0.01,
    )
    weights = jax.random.exponential(keys[3], (modes, modes))
    chain = weights / jnp.sum(weights, axis=-1, keepdims=True)
    initial = Initial(mean=2 * jax.random.normal(keys[4], (states,)), cov=0.1)
    return Problem(dynamics, chain, Cost(Q=1.0, R=0.1), initial, horizon)
