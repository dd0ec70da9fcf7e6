"""Mixtures with fewer components."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.mixture import Mixture
from mjls_jax.model.values import require_type, whole_number
from mjls_jax.numerics import kernels
from mjls_jax.numerics.entropy import log_normalise
from mjls_jax.numerics.gaussian import Components
from mjls_jax.numerics.kernels import outer
from mjls_jax.numerics.lanes import in_lanes
from mjls_jax.numerics.loops import run_search, take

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


def merged(components: Components, size: int) -> Components:
    """`merge` for one set. The choice of pairs is a constant to autodiff."""
    leaders = run_search(lambda: _cluster(components, size))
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


class _Term(NamedTuple):
    weight: Float[Array, "..."]
    mean: Float[Array, "n ..."]
    cov: Float[Array, "n n ..."]
    entropy: Float[Array, "..."]  # weight · log det cov


class _Clustering(NamedTuple):
    """Every pair costs at least the lesser `bound` of its members."""

    terms: _Term  # the component axis is last, so that a row of costs fills the vector lanes
    live: Bool[Array, " K"]
    leaders: Int[Array, " K"]
    bounds: Float[Array, " K"]
    partners: Int[Array, " K"]  # who attains each bound; the component itself if that is stale


def _cluster(components: Components, size: int) -> Int[Array, " K"]:
    """The first member of each component's cluster.

    Each step works out one row of pair costs, for the component with the least bound. If that
    bound was attained, the component first merges with its partner. No table is kept or searched.
    """
    eps, slots = (
        kernels.epsilon_of(components.means),
        jnp.arange(len(components.live), dtype="int32"),
    )
    variances = kernels.diagonal(components.collapsed().covs)
    floor = jnp.maximum(eps**1.5 * variances, kernels.tiny_of(variances))

    def term(weight: Array, mean: Array, cov: Array) -> _Term:
        # The ridge ranks pairs with singular covariances too.
        ridge = 4 * len(mean) * eps * kernels.diagonal(cov) + floor
        return _Term(weight, mean, cov, weight * kernels.log_det(kernels.add_diagonal(cov, ridge)))

    def union(a: _Term, b: _Term) -> _Term:
        weight, gap = a.weight + b.weight, b.mean - a.mean
        left, right = a.weight / weight, b.weight / weight
        cov = left * a.cov + right * b.cov + left * right * outer(gap, gap)
        return term(weight, a.mean + right * gap, cov)

    def step(state: _Clustering) -> _Clustering:
        terms, live, leaders, bounds, partners = state
        least = jnp.argmin(jnp.where(live, bounds, jnp.inf)).astype(slots.dtype)
        first, second = jnp.minimum(least, partners[least]), jnp.maximum(least, partners[least])
        merges = first != second
        a, b = (jax.tree.map(lambda leaf, i=i: leaf[..., i], terms) for i in (first, second))
        one = jax.tree.map(functools.partial(jnp.where, merges), union(a, b), a)
        terms = jax.tree.map(lambda leaf, x: leaf.at[..., first].set(x), terms, one)
        live &= ~merges | (slots != second)

        others = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), terms)
        costs = in_lanes(lambda b: union(one, b).entropy - one.entropy - b.entropy)(others)
        largest = jnp.finfo(costs.dtype).max  # so that the loop ends even on invalid input
        costs = jnp.where(live & (slots != first), jnp.fmin(costs, largest), jnp.inf)
        nearest = jnp.argmin(costs).astype(slots.dtype)
        stale = merges & ((partners == first) | (partners == second))
        return _Clustering(
            terms,
            live,
            jnp.where(leaders == second, first, leaders),
            bounds.at[first].set(costs[nearest]),
            jnp.where(stale, slots, partners).at[first].set(nearest),
        )

    weights = jnp.exp(log_normalise(components.log_weights)[0]) + kernels.tiny_of(floor)
    terms = in_lanes(term)(weights, components.means, components.covs)
    terms = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), terms)
    start = _Clustering(terms, components.live, slots, jnp.full_like(weights, -jnp.inf), slots)
    return lax.while_loop(lambda state: state.live.sum() > size, step, start).leaders
