"""A step on the gains that lowers the highest of several chains' costs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mjls_jax.numerics import kernels
from mjls_jax.numerics.kernels import Scalar, matmul
from mjls_jax.numerics.lanes import fused_sum
from mjls_jax.numerics.simplex import minimise_on_simplex
from mjls_jax.numerics.trees import select
from mjls_jax.passes.backward import action_terms, policy_values, total_cost
from mjls_jax.passes.forward import forward_pass
from mjls_jax.passes.system import Chain, ClosedLoop, Gain, System
from mjls_jax.robust.ascent import overflow_to_infinity, scores_of
from mjls_jax.robust.ball import Scores

Weights = Float[Array, " slots"]

_IDLE_SHARE = 1e-3  # of the metric, so that it covers the states that only idle chains reach
_WIDE_RIDGE = 1e-3


class Cut(NamedTuple):
    """One chain's cost near the current gains K. Its gradient is 2·misfit·X."""

    cost: Scalar
    misfit: Gain  # HK + N, which is zero for the best reply to this chain
    H: Float[Array, "T Z m m"]
    X: Float[Array, "T Z N N"]


class Plan(NamedTuple):
    step: Gain
    weights: Weights
    spread: Scalar  # how far the weighted cost lies below the highest
    slope: Scalar  # the squared length of the weighted gradient, in units of cost


def cut_at(system: System, gain: Gain, loop: ClosedLoop, chain: Chain) -> tuple[Cut, Scores]:
    values, flow = policy_values(system, chain, loop), forward_pass(system, chain, loop)
    H, N = action_terms(system.stages, jax.vmap(kernels.mix)(system.discount * chain, values[1:]))
    X = system.weights[:-1, None, None, None] * flow.before
    cost = overflow_to_infinity(total_cost(system, values))
    return Cut(cost, matmul(H, gain) + N, H, X), scores_of(system, flow, values)


def plan_step(
    cuts: Cut,
    live: Bool[Array, " slots"],
    weights: Weights,
    damping: Scalar | float = 1.0,
    settle: bool = False,
) -> Plan:
    """Minimise the highest linearised cost plus a quadratic in the step.

    The quadratic is Newton's for each time and mode, averaged with the last step's `weights`.
    Gains on states that never occur have no gradient. To `settle` on a unique solution, they move
    to the weighted Riccati gain, and weights that the cuts leave open stay where they are.
    """
    held = lax.stop_gradient(cuts)
    shares = jnp.where(live, lax.stop_gradient(weights) + _IDLE_SHARE / len(live), 0)
    left = kernels.whitener(kernels.mix(shares[None], held.H)[0])
    # Counting each X by its own curvature makes the average exact for a single action.
    curvature = fused_sum(matmul(left.mT, left)[None] * held.H, (3, 4)) / left.shape[-1]
    X = fused_sum((shares[:, None, None] * curvature)[..., None, None] * held.X, (0,))
    # A settled solution depends on the ridge, so that must not depend on the last step.
    ridge_shares = live.astype(X.dtype) / live.sum().astype(X.dtype) if settle else shares
    ridge = _ridge(kernels.mix(ridge_shares[None], kernels.diagonal(cuts.X))[0])
    right = _whitener_of(*lax.stop_gradient((X, ridge)))

    gradients = matmul(cuts.misfit, cuts.X)
    if settle:
        gradients += cuts.misfit * ridge[None, :, :, None]
    whitened = jnp.where(
        live[:, None, None, None, None], matmul(matmul(left, gradients), right.mT), 0
    )
    flat = whitened.reshape(len(live), -1)
    highest = jnp.where(live, cuts.cost, -jnp.inf).max()
    deficits = jnp.where(live, highest - cuts.cost, 0)
    eps = kernels.epsilon_of(highest)
    noise, pull = 4 * eps * jnp.abs(highest), eps**0.5 if settle else 32 * eps
    gram = 2 * matmul(flat, flat.T) / damping
    weights = minimise_on_simplex(gram, -deficits, live, weights, noise, pull)

    mean = kernels.mix(weights[None], whitened)[0]
    step = -matmul(matmul(left.mT, mean), right) / damping
    return Plan(step, weights, jnp.sum(weights * deficits), 2 * jnp.sum(mean**2))


def _ridge(second: Float[Array, "T Z N"]) -> Float[Array, "T Z N"]:
    """A sliver of each state's own second moment, so that units do not matter."""
    tiny = kernels.tiny_of(second)
    typical = lax.stop_gradient(second.max((0, 1), keepdims=True))
    typical = jnp.where(typical > tiny, typical, 1)
    return kernels.epsilon_of(second) ** 0.5 * jnp.where(second > tiny, second, typical)


def _whitener_of(X: Float[Array, "T Z N N"], ridge: Float[Array, "T Z N"]) -> Array:
    """A singular covariance that was rounded to a few digits is indefinite, beyond the ridge."""
    wide = ridge * (_WIDE_RIDGE / kernels.epsilon_of(X) ** 0.5)
    definite = kernels.is_definite(kernels.add_diagonal(X, ridge))
    return kernels.whitener(kernels.add_diagonal(X, select(definite, ridge, wide)))
