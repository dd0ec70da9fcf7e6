"""Gaussian bumps, as a basis for functions of a continuous state."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from mjls_jax.model.layout import Layout, read_array
from mjls_jax.model.rules import POSITIVE_FINITE
from mjls_jax.model.values import Numbers, real_array
from mjls_jax.numerics import kernels
from mjls_jax.numerics.kernels import matvec


def read_points(name: str, points: Numbers, **sizes: int) -> Float[Array, "K n"]:
    """With one coordinate, a number for each point will do."""
    points = real_array(name, points)
    points = points[:, None] if points.ndim == 1 else points
    return jnp.asarray(read_array(name, points, "K n", **sizes))


class Gaussians(eqx.Module):
    """Bumps of height 1: `centres` is `[K, n]`, and `widths` a number, `[n]` or `[K, n]`.

    Called on a state, it gives each bump's value there.
    """

    centres: Float[Array, "K n"]
    log_widths: Float[Array, "K n"]

    def __init__(self, centres: Numbers, widths: Numbers) -> None:
        self.centres = read_points("centres", centres)
        layout = Layout(("K",), ("n",), POSITIVE_FINITE)
        widths = layout.read("widths", widths, dict(zip("Kn", self.centres.shape, strict=True)))
        self.log_widths = jnp.broadcast_to(jnp.log(widths), self.centres.shape)

    def __call__(self, state: Float[Array, " n"]) -> Float[Array, " K"]:
        gaps = (jnp.atleast_1d(state)[None] - self.centres) * jnp.exp(-self.log_widths)
        return jnp.exp(-jnp.sum(gaps**2, axis=-1) / 2)

    def expected(self, mean: Float[Array, " n"], cov: Float[Array, "n n"]) -> Float[Array, " K"]:
        """Each bump's mean over a Gaussian state."""
        white = kernels.whitener(kernels.add_diagonal(cov[None], jnp.exp(2 * self.log_widths)))
        terms = jnp.log(kernels.diagonal(white)) + self.log_widths
        return jnp.exp(jnp.sum(terms - matvec(white, mean[None] - self.centres) ** 2 / 2, axis=-1))
