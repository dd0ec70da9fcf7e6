"""Weighted least squares for every mode, in coordinates where it is well conditioned."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.learn.logs import Log
from mjls_jax.model.parts import Dynamics
from mjls_jax.numerics import kernels
from mjls_jax.numerics.gaussian import log_density
from mjls_jax.numerics.kernels import matmul, matvec


class Regression(NamedTuple):
    coefficients: Float[Array, "Z n k"]
    noise: Float[Array, "Z n n"]


class Design(NamedTuple):
    """Orthonormal regressors and centred outcomes. The long axis is last, to fill vector lanes."""

    regressors: Float[Array, "k N"]
    outcomes: Float[Array, "n N"]
    white: Float[Array, "k-1 k-1"]
    centres: tuple[Float[Array, " k-1"], Float[Array, " n"]]

    @classmethod
    def of(cls, log: Log) -> "Design":
        centres = log.inputs.mean(0), log.outcomes.mean(0)
        inputs, outcomes = log.inputs.T - centres[0][:, None], log.outcomes.T - centres[1][:, None]
        # R from a QR would do, but squaring twice, the first time with a ridge, needs no LAPACK.
        white = jnp.eye(len(inputs), dtype=inputs.dtype)
        for ridge in (4 * len(inputs) * kernels.epsilon_of(inputs), 0):
            whitened = matmul(white, inputs)
            gram = matmul(whitened, whitened.T) / len(log.first)
            gram = kernels.add_diagonal(gram, ridge * jnp.diagonal(gram))
            white = matmul(kernels.whitener(gram), white)
        white = lax.stop_gradient(white)
        regressors = jnp.concatenate([matmul(white, inputs), jnp.ones_like(inputs[:1])])
        return cls(regressors, outcomes, white, centres)

    def errors(self, coefficients: Float[Array, "Z n k"]) -> Float[Array, "Z n N"]:
        return self.outcomes[None] - matmul(coefficients, self.regressors)

    def fitted(self, weights: Float[Array, "Z N"], old: Array | None, shared: bool) -> Regression:
        """A correction to the `old` coefficients, which also removes their round-off."""
        eps = kernels.epsilon_of(weights)
        states, _ = self.outcomes.shape
        width = len(self.regressors)
        old = jnp.zeros((len(weights), states, width), weights.dtype) if old is None else old
        weighted = weights[:, None] * self.regressors[None]
        gram, totals = matmul(weighted, self.regressors.T), weights.sum(-1)[:, None, None]
        gram = kernels.add_diagonal(gram, 8 * eps * kernels.diagonal(gram) + kernels.tiny_of(gram))
        pull = matmul(weights[:, None] * self.errors(old), self.regressors.T)
        coefficients = old + kernels.solve_definite(gram, pull.mT).mT

        errors = self.errors(coefficients)
        scatter = matmul(weights[:, None] * errors, errors.mT)
        if shared:
            scatter, totals = scatter.sum(0, keepdims=True), totals.sum()
        noise = kernels.symmetrise(kernels.divide_or_zero(scatter, totals))
        return Regression(coefficients, jnp.broadcast_to(noise, (len(weights), states, states)))

    def log_densities(self, model: Regression) -> Float[Array, "Z N"]:
        """Round-off counts as noise, so a state without any has a large but finite density."""
        eps = kernels.epsilon_of(model.noise)
        sizes = jnp.mean(self.outcomes**2, -1) + self.centres[1] ** 2
        least = (16 * eps) ** 2 * sizes + kernels.tiny_of(sizes)
        floor = 8 * eps * kernels.diagonal(model.noise) + least[None]
        white = kernels.whitener(kernels.add_diagonal(model.noise, lax.stop_gradient(floor)))
        whitened = matmul(white, self.errors(model.coefficients)).mT
        distances = kernels.dot(whitened, whitened)
        return log_density(white, jnp.zeros_like(floor))[:, None] - distances / 2

    def dynamics(self, model: Regression) -> Dynamics:
        slopes, states = matmul(model.coefficients[..., :-1], self.white), len(self.outcomes)
        at_centre = model.coefficients[..., -1] + self.centres[1][None]
        offset = at_centre - matvec(slopes, self.centres[0])
        B = slopes[..., states:] if slopes.shape[-1] > states else jnp.zeros_like(slopes[..., :1])
        return Dynamics(slopes[..., :states], B, offset, model.noise)
