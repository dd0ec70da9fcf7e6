"""Distances between chains, and chains between chains."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mjls_jax.model.layout import read_array
from mjls_jax.model.problem import read_chain
from mjls_jax.model.rules import PROBABILITIES
from mjls_jax.model.values import Numbers, is_traced
from mjls_jax.numerics.entropy import below_best, kl_divergence


def chain_kl(chain: Numbers, nominal: Numbers) -> Float[Array, ""]:
    """KL(chain ‖ nominal), summed over every row of every step: the quantity that δ bounds.

    A `[Z, Z]` chain is repeated over the other's steps. The result is infinite if `chain` allows
    a transition that `nominal` rules out, and NaN if either is traced and invalid.
    """
    return _chain_kl(*_read_pair(chain=chain, nominal=nominal))


def interpolate_chains(start: Numbers, end: Numbers, weight: Numbers) -> Float[Array, "*T Z Z"]:
    """The KL barycentre, ∝ start^(1 − weight) · end^weight in each row.

    Weights outside [0, 1] extrapolate. Except at weights 0 and 1, which give `start` and `end`,
    a transition that either chain rules out stays ruled out. A row with no transition left
    raises, or is NaN if traced.
    """
    weight = read_array("weight", weight, "")
    chain = _interpolate(*_read_pair(start=start, end=end), weight)
    if not is_traced(chain) and jnp.isnan(chain).any():
        row = jnp.argwhere(jnp.isnan(chain[..., 0]))[0].tolist()
        raise ValueError(f"start{row} and end{row} share no transition, so nothing lies between.")
    return chain


def _read_pair(**chains: Numbers) -> tuple[Array, Array]:
    first, second = (read_chain(name, chain) for name, chain in chains.items())
    steps = {len(chain) for chain in (first, second) if chain.ndim == 3} - {1}
    if first.shape[-1] != second.shape[-1] or len(steps) > 1:
        raise ValueError(
            f"{' and '.join(chains)} have shapes {first.shape} and {second.shape}, but their "
            "numbers of modes and steps must agree."
        )
    return first, second


def _admit_pair(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """Both chains, normalised and of one shape, and a factor that is NaN if either is invalid."""
    valid = PROBABILITIES.holds(first) & PROBABILITIES.holds(second)
    first, second = jnp.broadcast_arrays(*map(PROBABILITIES.normalise, (first, second)))
    return first, second, jnp.where(valid, 1, jnp.nan)


@jax.jit
def _chain_kl(chain: Array, nominal: Array) -> Array:
    chain, nominal, validity = _admit_pair(chain, nominal)
    return validity * kl_divergence(chain, nominal).sum()


@jax.jit
def _interpolate(start: Array, end: Array, weight: Array) -> Array:
    start, end, validity = _admit_pair(start, end)
    allowed = ((start > 0) | (weight == 1)) & ((end > 0) | (weight == 0))
    log_start, log_end = (jnp.log(jnp.where(chain > 0, chain, 1)) for chain in (start, end))
    logits = below_best((1 - weight) * log_start + weight * log_end, allowed)
    weights = jnp.where(allowed, jnp.exp(logits), 0)
    return validity * weights / weights.sum(-1, keepdims=True)
