"""Mixtures with fewer components."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mjls_jax.mixtures.runnalls import cluster_leaders
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.mixture import Mixture
from mjls_jax.model.values import require_type, whole_number
from mjls_jax.numerics.batches import abreast_under_vmap
from mjls_jax.numerics.entropy import log_normalise
from mjls_jax.numerics.gaussian import Components
from mjls_jax.numerics.kernels import outer
from mjls_jax.numerics.trees import take

MOST_MERGED = 2**15


def merge(mixture: Mixture, size: int) -> Mixture:
    """Merge the closest pair, again and again, until `size` components are left (Runnalls 2007).

    The mean and covariance are kept. A merged pair takes the place of its first member, and
    padding goes last. The time is quadratic in the number of components, which may reach 2¹⁵.
    """
    size = _read_size(mixture, size)
    if mixture.weights.shape[-1] > size:
        refuse_long_merge(mixture.weights.shape[-1])
    return _reduce(mixture, merged, size)


def prune(mixture: Mixture, size: int) -> Mixture:
    """Keep the `size` heaviest components, heaviest first, and scale them to the old total."""
    return _reduce(mixture, _pruned, _read_size(mixture, size))


def refuse_long_merge(count: int) -> None:
    if count > MOST_MERGED:
        raise ValueError(
            f"Merging {count} components would compare {count**2:.2g} pairs; the limit is "
            f"{MOST_MERGED} components. Prune first, or ask for fewer."
        )


def _read_size(mixture: Mixture, size: int) -> int:
    require_type("mixture", mixture, Mixture)
    size = whole_number("size", size)
    refuse_oversize(4 * size * mixture.covs.size // mixture.weights.shape[-1], f"Size {size}")
    return size


@functools.partial(jax.jit, static_argnums=(1, 2))
def _reduce(
    mixture: Mixture, method: Callable[[Components, int], Components], size: int
) -> Mixture:
    if mixture.weights.ndim > 1:
        return jax.vmap(lambda one: _reduce(one, method, size))(mixture)
    components, status = mixture.admitted()
    reduced = Mixture.from_components(method(components.padded(size), size))
    return jax.tree.map(lambda leaf: jnp.where(status == 0, leaf, jnp.nan), reduced)


def _pruned(components: Components, size: int) -> Components:
    kept = take(components, lax.top_k(components.log_weights, size)[1])
    log_total = log_normalise(components.log_weights)[1]
    return kept._replace(log_weights=log_normalise(kept.log_weights)[0] + log_total)


def merged(components: Components, size: int, fits: bool = False) -> Components:
    """`merge` for one set. If its live components are known to fit, they are only packed."""
    leaders = jnp.arange(len(components.live), dtype=jnp.int32)
    if not fits and len(leaders) > size:
        cluster = abreast_under_vmap(functools.partial(cluster_leaders, size=size))
        leaders = cluster(lax.stop_gradient(components))
    leads = components.live & (leaders == jnp.arange(len(leaders)))
    places = jnp.where(components.live, jnp.cumsum(leads)[leaders] - 1, size)

    def total(terms: Array) -> Array:
        return jax.ops.segment_sum(terms, places, size)

    log_weights, means, covs = components
    top = lax.stop_gradient(jax.ops.segment_max(log_weights, places, size))
    shares = jnp.exp(log_weights - jnp.where(components.live, top[places], 0))
    sums = jnp.where(top > -jnp.inf, total(shares), 1)
    shares /= sums[places]
    mean = total(shares[:, None] * means)
    gaps = means - mean[places]
    return Components(
        top + jnp.log(sums), mean, total(shares[:, None, None] * (covs + outer(gaps, gaps)))
    )
