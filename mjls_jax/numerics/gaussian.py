"""Gaussians and weighted sets of them. Covariances may be singular, and are never inverted."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mjls_jax.numerics import kernels
from mjls_jax.numerics.entropy import log_normalise
from mjls_jax.numerics.kernels import inner, matmul, matvec, sandwich
from mjls_jax.numerics.trees import zero_unless

Matrix = Float[Array, "... n n"]
Vector = Float[Array, "... n"]


class Components(NamedTuple):
    """A log weight of −∞ marks padding, whose mean and covariance are finite."""

    log_weights: Float[Array, "... K"]
    means: Float[Array, "... K n"]
    covs: Float[Array, "... K n n"]

    @property
    def live(self) -> Bool[Array, "... K"]:
        return ~jnp.isneginf(self.log_weights)

    def collapsed(self) -> "Components":
        """One component, without its axis, that has the same total weight and moments."""
        log_shares, log_total = log_normalise(self.log_weights)
        shares = jnp.exp(log_shares)
        mean = matvec(self.means.mT, shares)
        gaps = self.means - mean[..., None, :]
        within = matmul(shares[..., None, :], self.covs.reshape(*shares.shape, -1))
        between = matmul((shares[..., None] * gaps).mT, gaps)
        cov = within.reshape(between.shape) + kernels.symmetrise(between)
        return Components(log_total, mean, cov)

    def padded(self, size: int) -> "Components":
        """At least `size` components."""
        axis = self.log_weights.ndim - 1

        def pad(leaf: Array, value: float) -> Array:
            widths = [(0, max(size - n, 0) * (i == axis)) for i, n in enumerate(leaf.shape)]
            return jnp.pad(leaf, widths, constant_values=value)

        return Components(*map(pad, self, (-jnp.inf, 0, 0)))

    def moved(self, A: Matrix, offset: Vector, noise: Matrix) -> "Components":
        """The law of A·s + offset + N(0, noise). All components of a set share its terms."""
        A, offset, noise = A[..., None, :, :], offset[..., None, :], noise[..., None, :, :]
        covs = kernels.symmetrise(sandwich(A, self.covs)) + noise
        return Components(self.log_weights, matvec(A, self.means) + offset, covs)

    def branched(self, log_chain: Float[Array, "Z Z"]) -> "Components":
        """From K components for each mode, Z·K for each next mode."""
        modes = len(log_chain)
        log_weights = (log_chain.T[..., None] + self.log_weights[None]).reshape(modes, -1)
        means, covs = (
            jnp.broadcast_to(x.reshape(-1, *x.shape[2:]), (*log_weights.shape, *x.shape[2:]))
            for x in (self.means, self.covs)
        )
        return Components(log_weights, means, covs)

    def cleared(self) -> "Components":
        """With zeros in the padding."""
        return Components(self.log_weights, *(zero_unless(self.live, x) for x in self[1:]))


def log_density(white: Matrix, gap: Vector) -> Float[Array, "..."]:
    """At `gap` from the mean, given the covariance's whitener."""
    peak = jnp.sum(jnp.log(kernels.diagonal(white)) - math.log(2 * math.pi) / 2, axis=-1)
    whitened = matvec(white, gap)
    return lax.broadcast_to_rank(peak, gap.ndim - 1) - kernels.dot(whitened, whitened) / 2


def narrowing(shrink: Matrix) -> Float[Array, "..."]:
    """Twice the KL from N(0, I) to N(0, shrink'·shrink), in terms that do not cancel."""
    log_variances = 2 * jnp.log(kernels.diagonal(shrink))
    on_diagonal = jnp.sum(jnp.expm1(log_variances) - log_variances, axis=-1)
    return on_diagonal + inner(jnp.tril(shrink, -1), shrink)


@jax.custom_jvp
def damped(cov: Matrix, W: Matrix) -> tuple[Matrix, Float[Array, "..."], Float[Array, "..."]]:
    """The covariance of N(0, cov)·exp(−s'Ws/2), log det(I + cov·W), and twice the KL.

    They are not finite unless that product can be normalised.
    """
    root = kernels.square_root(cov)
    precision = sandwich(root.mT, W)
    shrink = kernels.whitener(kernels.identity_like(precision) + precision)
    root = matmul(root, shrink.mT)
    return matmul(root, root.mT), -2 * jnp.log(kernels.diagonal(shrink)).sum(-1), narrowing(shrink)


@damped.defjvp
def _damped_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """A singular covariance's root has no derivative, though these results do."""
    (_, W), (d_cov, d_W) = primals, tangents
    new, *_ = outputs = damped(*primals)
    M = kernels.identity_like(new) - matmul(new, W)
    d_new = sandwich(M, d_cov) - sandwich(new, d_W)
    through_cov = inner(matmul(W, M), d_cov)
    return outputs, (d_new, through_cov + inner(new, d_W), through_cov - inner(d_new, W))
