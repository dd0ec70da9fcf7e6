"""Rényi divergences, in which the second player's effort is measured."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mjls_jax.lmdp.transitions import Transitions
from mjls_jax.model.layout import read_array
from mjls_jax.model.rules import BOUNDED_BELOW, PROBABILITIES, checked
from mjls_jax.model.values import Numbers, real_array
from mjls_jax.numerics.entropy import log_or_minus_infinity


def renyi_divergence(p: Numbers, q: Numbers, order: Numbers) -> Float[Array, "..."]:
    """sign(β)/(β − 1) · log Σ p^β q^(1−β) along the last axis, where β is the `order`.

    Order 1 gives KL(p‖q), and order ∞ gives log max(p/q).
    """
    p, q = (checked(name, real_array(name, x), PROBABILITIES) for name, x in (("p", p), ("q", q)))
    if p.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"p has shape {p.shape} and q has {q.shape}, but their last axes must agree."
        )
    return _divergence(p, q, read_array("order", order, "", BOUNDED_BELOW))


@jax.jit
def _divergence(p: Array, q: Array, order: Array) -> Array:
    p, q = jnp.broadcast_arrays(p, q)
    shape, (p, q) = p.shape[:-1], (x.reshape(-1, x.shape[-1]) for x in (p, q))
    log_ratio = jnp.where(p > 0, log_or_minus_infinity(p) - log_or_minus_infinity(q), -jnp.inf)
    endless = order == jnp.inf
    soft = Transitions.dense(p).soft_mean(log_ratio, jnp.where(endless, 0, 1 - order))[0]
    soft = jnp.where(order < 0, -soft, jnp.where(order == 0, 0, soft))
    ruled_out = (order < 0) & jnp.any((p == 0) & (q > 0), -1)
    return jnp.where(endless, log_ratio.max(-1), jnp.where(ruled_out, jnp.inf, soft)).reshape(shape)
