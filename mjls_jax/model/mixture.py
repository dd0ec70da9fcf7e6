"""Gaussian mixtures of a fixed size."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mjls_jax.model.layout import Layout, refuse_oversize
from mjls_jax.model.rules import COVARIANCE, FINITE, PROBABILITIES, SHARES
from mjls_jax.model.values import AnyArray, Numbers, is_traced, real_array, whole_number
from mjls_jax.numerics import kernels
from mjls_jax.numerics.entropy import log_normalise, log_or_minus_infinity
from mjls_jax.numerics.gaussian import Components, log_density
from mjls_jax.numerics.status import Status, unless
from mjls_jax.numerics.trees import in_precision, select, take, unchecked


class Mixture(eqx.Module):
    """Σₖ weights[k]·N(means[k], covs[k]), or an array of such mixtures.

    A component of weight 0 is padding: what it holds affects nothing. Components may share one
    covariance. With one state, `means` and `covs` may hold a number for each component.

    Mixtures that a solver gives for each mode hold joint weights, which sum to that mode's
    probability. `mean`, `cov`, `log_prob` and `sample` are then conditional on the mode.
    """

    weights: Float[Array, "... K"]
    means: Float[Array, "... K n"]
    covs: Float[Array, "... K n n"]

    def __init__(self, weights: Numbers, means: Numbers, covs: Numbers) -> None:
        weights, means, covs = map(real_array, ("weights", "means", "covs"), (weights, means, covs))
        axes = (*(f"axis{i}" for i in range(weights.ndim - 1)), "K")
        weights = Layout((), axes, PROBABILITIES, takes_scalar=False).read("weights", weights, {})
        means = means[..., None] if means.shape == weights.shape else means
        sizes = dict(zip(axes, weights.shape, strict=True))
        Layout((), (*axes, "n"), takes_scalar=False).check("means", means.shape, sizes)
        sizes["n"] = means.shape[-1]
        covs = covs[..., None, None] if (*covs.shape, 1) == means.shape else covs

        def read(name: str, array: AnyArray, layout: Layout) -> Array:
            shape = (*weights.shape, *(sizes[axis] for axis in layout.core))
            if array.shape == shape and not is_traced((weights, array)):
                array = np.where((weights > 0).T, array.T, 0).T
            return jnp.broadcast_to(layout.read_expanded(name, array, sizes), shape)

        self.weights = jnp.asarray(weights)
        self.means = read("means", means, Layout(axes, ("n",)))
        self.covs = read("covs", covs, Layout(axes, ("n", "n"), COVARIANCE))

    @classmethod
    def from_components(cls, components: Components) -> "Mixture":
        """The inverse of `components`. It checks nothing."""
        log_weights, means, covs = components.cleared()
        return unchecked(cls, weights=jnp.exp(log_weights), means=means, covs=covs)

    @property
    def components(self) -> Components:
        """Log weights, means and covariances, with zeros in the padding."""
        weights, means, covs = in_precision((self.weights, self.means, self.covs))
        return Components(log_or_minus_infinity(weights), means, covs).cleared()

    @property
    def mean(self) -> Float[Array, "... n"]:
        return _collapsed(self).means

    @property
    def cov(self) -> Float[Array, "... n n"]:
        return _collapsed(self).covs

    def __getitem__(self, index: Any) -> "Mixture":
        """Index the leading axes of an array of mixtures. An index out of range raises."""
        places = np.indices(self.weights.shape[:-1], sparse=True)
        if not places:
            raise IndexError("This is one mixture, with no leading axis. Index its fields instead.")
        return take(self, tuple(place[index] for place in np.broadcast_arrays(*places)))

    def log_prob(self, state: Numbers) -> Float[Array, "..."]:
        """The log density. A state's leading axes broadcast against the mixture's.

        A component with a singular covariance has no density, and adds nothing.
        """
        state, size = real_array("state", state), self.means.shape[-1]
        state = state[..., None] if size == 1 and state.shape[-1:] != (1,) else state
        if state.shape[-1:] != (size,):
            raise ValueError(f"state has shape {state.shape}, but its last axis must be {size}.")
        pairs = math.prod(np.broadcast_shapes((*state.shape[:-1], 1), self.weights.shape))
        refuse_oversize(3 * pairs, "The density of every component at every state")
        return _log_prob(self, state)

    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Float[Array, "... n"]:
        """Draws, with `shape` as their first axes."""
        sizes = tuple(whole_number("shape", size) for size in np.atleast_1d(shape).tolist())
        entries = np.prod(sizes, dtype=float) * self.covs.size / self.weights.shape[-1]
        refuse_oversize(int(4 * entries), f"Drawing samples of shape {sizes}")
        return _sample(self, key, sizes)

    def admitted(self) -> tuple[Components, Int[Array, ""]]:
        """The components, and a status that says whether they are valid."""
        log_weights, means, covs = self.components
        valid = SHARES.holds(self.weights) & FINITE.holds(means) & COVARIANCE.holds(covs)
        components = Components(log_weights, means, COVARIANCE.normalise(covs))
        return components, unless(valid, Status.INVALID_MIXTURE)


@jax.jit
def _collapsed(mixture: Mixture) -> Components:
    return mixture.components.collapsed()


@jax.jit
def _log_prob(mixture: Mixture, state: Array) -> Float[Array, "..."]:
    log_weights, means, covs = mixture.components
    round_off = 4 * kernels.epsilon_of(covs) * kernels.diagonal(covs)
    invalid = jnp.isnan(round_off[..., 0])  # which must show in the result
    dense = kernels.is_definite(kernels.add_diagonal(covs, -round_off)) | invalid
    white = kernels.whitener(select(dense, covs, kernels.identity_like(covs)))
    gaps = jnp.subtract(*jnp.broadcast_arrays(state[..., None, :].astype(means.dtype), means))
    log_shares = jnp.where(dense, log_normalise(log_weights)[0], -jnp.inf)
    terms = lax.broadcast_to_rank(log_shares, gaps.ndim - 1) + log_density(white, gaps)
    return log_normalise(terms)[1]


@functools.partial(jax.jit, static_argnums=2)
def _sample(mixture: Mixture, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "... n"]:
    log_weights, means, covs = mixture.components
    leading = log_weights.shape[:-1]
    choice_key, noise_key = jax.random.split(key)

    def draw(
        key: PRNGKeyArray, log_weights: Array, means: Array, roots: Array, noise: Array
    ) -> Array:
        shares = jnp.exp(log_normalise(log_weights)[0])
        chosen = jax.random.choice(key, len(shares), shape, p=shares)  # by bisection
        drawn = means[chosen] + kernels.matvec(roots[chosen], noise)
        return jnp.where(shares.sum() > 0, drawn, jnp.nan)

    for _ in leading:
        draw = jax.vmap(draw, out_axes=len(shape))
    noise = jax.random.normal(noise_key, (*leading, *shape, means.shape[-1]), means.dtype)
    keys = jax.random.split(choice_key, leading)
    return draw(keys, log_weights, means, kernels.square_root(covs), noise)
