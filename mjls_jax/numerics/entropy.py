"""KL divergences and exponential tilts of discrete laws, along the last axis."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mjls_jax.numerics.kernels import epsilon_of, polynomial

Law = Float[Array, "... outcomes"]

# Taylor coefficients of (x·eˣ − eˣ + 1) / x², highest power first.
_SERIES = (1 / 45360, 1 / 5760, 1 / 840, 1 / 144, 1 / 30, 1 / 8, 1 / 3, 1 / 2)


def _kl_terms(law: Law, nominal: Law, log_ratio: Law) -> Law:
    """Non-negative terms that sum to the KL, so that a tiny KL does not cancel away."""
    near = jnp.abs(log_ratio) < (1e5 * epsilon_of(law)) ** (1 / 8)
    x = jnp.where(near, log_ratio, 0)
    series = polynomial(_SERIES, x)
    return jnp.where(near, nominal * x * x * series, law * log_ratio - law + nominal)


def kl_divergence(law: Law, nominal: Law) -> Float[Array, "..."]:
    """KL(law ‖ nominal), which is infinite if the law allows what the nominal rules out."""
    shared = (law > 0) & (nominal > 0)
    p, q = jnp.where(shared, law, 1), jnp.where(shared, nominal, 1)
    close = jnp.abs(p - q) < q / 2
    log_ratio = jnp.where(close, jnp.log1p(jnp.where(close, p - q, 0) / q), jnp.log(p) - jnp.log(q))
    unshared = jnp.where(law > 0, jnp.inf, nominal + law)
    return jnp.where(shared, _kl_terms(p, q, log_ratio), unshared).sum(-1)


def below_best(scores: Law, nominal: Law) -> Law:
    """Each score less the best that the nominal allows; 0 for outcomes that it rules out."""
    best = jnp.where(nominal > 0, scores, -jnp.inf).max(-1, keepdims=True)
    return jnp.where(nominal > 0, scores - lax.stop_gradient(best), 0)


def tilt(nominal: Law, exponents: Law) -> tuple[Law, Float[Array, "..."]]:
    """The law ∝ nominal·exp(exponents), and its KL. The exponents come from `below_best`."""
    weights = nominal * jnp.exp(exponents)
    total = weights.sum(-1, keepdims=True)
    law = weights / total
    return law, _kl_terms(law, nominal, exponents - jnp.log(total)).sum(-1)


def log_or_minus_infinity(law: Law) -> Law:
    """The log, whose derivative is 0 where the probability is."""
    return jnp.where(law <= 0, -jnp.inf, jnp.log(jnp.where(law <= 0, 1, law)))


def log_normalise(log_weights: Law) -> tuple[Law, Float[Array, "..."]]:
    """Log probabilities and the log of the total. If no weight is positive, all are −∞."""
    top = lax.stop_gradient(log_weights.max(-1, keepdims=True))
    empty = jnp.isneginf(top)
    shifted = log_weights - jnp.where(empty, 0, top)
    # XLA may work the weights out twice and round them apart. If they are huge, exp would overflow.
    places = lax.broadcasted_iota(jnp.int32, shifted.shape, shifted.ndim - 1)
    highest = (places == jnp.argmax(log_weights, -1, keepdims=True)) & ~empty
    shifted -= lax.stop_gradient(jnp.where(highest | (shifted > 0), shifted, 0))
    log_sum = jnp.log(jnp.where(empty, 1, jnp.exp(shifted).sum(-1, keepdims=True)))
    return shifted - log_sum, (top + log_sum)[..., 0]


def pick(cumulative: Law, uniform: Float[Array, "..."]) -> Int[Array, "..."]:
    """The outcome that a uniform number in [0, 1) draws, given the law's cumulative sums."""
    # Scaling by the total keeps round-off from ever picking an outcome of probability 0.
    return jnp.sum(cumulative < (1 - uniform[..., None]) * cumulative[..., -1:], -1, jnp.int32)
