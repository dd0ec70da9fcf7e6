"""Which components Runnalls' greedy merge joins, in quadratic time and linear memory.

No table of pair costs is kept. Each pair belongs to its lighter member, which remembers its best
pair and a bound on the rest. A merge works out one new row of costs. A component that loses its
partner to a merge works out its row again only if its bound becomes the least.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mjls_jax.numerics import kernels
from mjls_jax.numerics.entropy import log_normalise
from mjls_jax.numerics.gaussian import Components
from mjls_jax.numerics.kernels import Scalar, outer
from mjls_jax.numerics.lanes import in_lanes
from mjls_jax.numerics.trees import select

Term = Float[Array, " fields"]  # weight · log det cov, the weight, the mean and the covariance
Slots = Float[Array, " K"]  # indices too are floats, so that one kernel can handle all


class _Best(NamedTuple):
    bounds: Slots
    partners: Slots  # who attains the bound; the component itself if nobody is known to
    runners_up: Slots

    def offered(self, costs: Slots, partners: Slots | Scalar) -> "_Best":
        return _Best(
            jnp.minimum(costs, self.bounds),
            jnp.where(costs < self.bounds, partners, self.partners),
            jnp.minimum(jnp.maximum(costs, self.bounds), self.runners_up),
        )


class _State(NamedTuple):
    terms: Float[Array, "fields K"]  # with K last, a row of costs fills the vector lanes
    best: _Best  # the bound is infinite once a component is gone
    leaders: Slots
    left: Scalar


def cluster_leaders(components: Components, size: int) -> Int[Array, " K"]:
    """The first member of each component's cluster."""
    (total, states), dtype = components.means.shape, components.means.dtype
    slots, largest = jnp.arange(total, dtype=dtype), jnp.finfo(dtype).max

    def union(a: Term, b: Term) -> tuple[Scalar, Array, Array]:
        weight, gap = a[1] + b[1], b[2 : 2 + states] - a[2 : 2 + states]
        share = b[1] / weight
        blend = a + share * (b - a)
        cov = blend[2 + states :].reshape(states, states) + share * (1 - share) * outer(gap, gap)
        return weight, blend[2 : 2 + states], cov

    def cost(a: Term, b: Term) -> Scalar:
        weight, _, cov = union(a, b)
        # Finite even for invalid input, so that the loop ends.
        return jnp.fmin(_entropy(weight, cov) - a[0] - b[0], largest / 2)

    def first_least(values: Slots) -> tuple[Scalar, Scalar]:
        least = values.min()
        return least, jnp.where(values == least, slots, total - 1).min()

    def meet(offset: Array, best: _Best) -> _Best:
        """Around a ring, every pair lies within half a turn of one of its members."""
        others, alive, ahead = (_turned(x, offset) for x in ring)
        costs = jnp.where(live & alive, in_lanes(cost)(terms.T, others.T), jnp.inf)
        mine = _is_lighter(terms[1], slots, others[1], ahead)
        theirs = _turned(jnp.tile(jnp.where(mine, jnp.inf, costs), 2), total - offset)
        best = best.offered(jnp.where(mine, costs, jnp.inf), ahead)
        return best.offered(theirs, _turned(ring[2], total - offset))

    def step(state: _State) -> _State:
        """Merge the pair of least bound, if that is attained, and work out one row of costs."""
        terms, best, leaders, count = state
        least = first_least(best.bounds)[1]
        partner = jnp.where(slots == least, best.partners, 0).max()
        first, second = jnp.minimum(least, partner), jnp.maximum(least, partner)
        merges, (a, b) = first != second, (terms[:, i.astype(jnp.int32)] for i in (first, second))
        one = jnp.where(merges, _term(*union(a, b)), a)

        others = (best.bounds < jnp.inf) & (slots != first) & (slots != second)
        costs = in_lanes(lambda b: cost(one, b))(terms.T)
        mine = _is_lighter(one[1], first, terms[1], slots)
        own = jnp.where(others & mine, costs, largest)
        bound, nearest = first_least(own)
        found = _Best(bound, nearest, jnp.where(slots == nearest, largest, own).min())

        bereft = merges & ((best.partners == first) | (best.partners == second))
        best = select(bereft, best._replace(bounds=best.runners_up, partners=slots), best)
        best = best.offered(jnp.where(merges & ~mine, costs, jnp.inf), first)
        best = best._replace(bounds=jnp.where(others, best.bounds, jnp.inf))
        return _State(
            jnp.where(slots[None] == first, one[:, None], terms),
            select(slots == first, found, best),
            jnp.where(leaders == second, first, leaders),
            count - merges,
        )

    terms, live = _standardised(components), components.live
    ring, count = [jnp.tile(x, 2) for x in (terms, live, slots)], live.sum().astype(dtype)
    unmet = jnp.where(live, largest, jnp.inf)
    start = _State(
        terms, lax.fori_loop(1, total // 2 + 1, meet, _Best(unmet, slots, unmet)), slots, count
    )
    return lax.while_loop(lambda state: state.left > size, step, start).leaders.astype(jnp.int32)


def _turned(doubled: Array, offset: Array) -> Array:
    return lax.dynamic_slice_in_dim(doubled, offset, doubled.shape[-1] // 2, axis=-1)


def _is_lighter(weight: Array, slot: Array, other: Array, other_slot: Array) -> Array:
    return (weight < other) | (~(weight > other) & (slot < other_slot))


def _standardised(components: Components) -> Float[Array, "fields K"]:
    """In units of the whole mixture's spread, which change no choice."""
    _, centre, cov = components.collapsed()
    variances = kernels.diagonal(cov)
    units = jnp.sqrt(jnp.where(variances > 0, variances, 1))[None]
    weights = jnp.exp(log_normalise(components.log_weights)[0]) + kernels.tiny_of(units)
    means, covs = (components.means - centre[None]) / units, components.covs / outer(units, units)
    return in_lanes(_term)(weights, means, covs).T


def _term(weight: Scalar, mean: Float[Array, " n"], cov: Float[Array, "n n"]) -> Term:
    return jnp.concatenate([jnp.stack([_entropy(weight, cov), weight]), mean, cov.ravel()])


def _entropy(weight: Scalar, cov: Float[Array, "n n"]) -> Scalar:
    """A ridge at round-off ranks pairs with singular covariances too."""
    eps, identity = kernels.epsilon_of(cov), kernels.identity_like(cov)
    return weight * kernels.log_det(cov + identity * (4 * len(cov) * eps * cov + eps**1.5))
