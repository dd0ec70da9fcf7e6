"""The min-max optimum as a fixed point: tied worst chains whose weighted gradients cancel."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mjls_jax.numerics import kernels
from mjls_jax.numerics.implicit import stationary_value
from mjls_jax.numerics.kernels import Scalar
from mjls_jax.numerics.loops import map_where
from mjls_jax.numerics.trees import put, repeat, select, zeros_for
from mjls_jax.passes.system import Chain, Gain, System, close
from mjls_jax.robust.ascent import against
from mjls_jax.robust.ball import Ball, are_twins
from mjls_jax.robust.bundle import costs_of
from mjls_jax.robust.cuts import Cut, Weights, cut_at, plan_step
from mjls_jax.robust.minimax import Candidate
from mjls_jax.robust.peak import lagrangian
from mjls_jax.robust.polish import chain_units, follow, is_exact, polish

_POLISH_STEPS = 80

# Where α is near 0, chains that must still travel need a low price on their moves, and chains on
# a face of equal costs need a high one. Attempts take turns, each from where the last stopped.
_PRICES = (1e-2, 1e-3, 1e-1, 1e-4, 1e-2, 1e-3)


class Point(NamedTuple):
    gain: Gain
    chains: Float[Array, "slots T Z Z"]
    weights: Weights


class Tie(NamedTuple):
    point: Point
    live: Bool[Array, " slots"]
    betas: Float[Array, "slots *rows"]
    price: Scalar  # of the update that polished it
    chain: Chain  # the worst, which attains the cost
    cost: Scalar
    exact: Bool[Array, ""]  # polished; otherwise the bundle's own answer


def unpolished(candidate: Candidate) -> Tie:
    gain, peaks, bundle, _ = candidate
    point, price = Point(gain, bundle.chains, bundle.weights), jnp.zeros_like(peaks.cost[0])
    worst = peaks.chain[0], peaks.cost[0]
    return Tie(point, bundle.weights > 0, bundle.betas, price, *worst, jnp.bool_(False))


def distance_moved(tie: Tie, candidate: Candidate) -> Scalar:
    """The largest relative change that the polish made to a gain."""
    return jnp.abs((tie.point.gain - candidate.gain) / _units(tie.point).gain[None, None]).max()


def tighten(system: System, ball: Ball, candidate: Candidate, tol: Scalar) -> Tie:
    """Merge the bundle's twins and polish, if the candidate is confirmed."""
    _, peaks, bundle, confirmed = candidate
    slots, highest, scale = len(bundle.live), peaks.cost[0], peaks.scale[0]
    prices = jnp.asarray(_PRICES, tol.dtype)

    def attempt(state: tuple[Tie, Array, Array, Array]) -> tuple[Tie, Array, Array, Array]:
        last, last_error, _, count = state
        tie = last._replace(price=prices[count])
        update = functools.partial(_update, system, ball, tie)
        point, error = polish(update, tie.point, _units(tie.point), _POLISH_STEPS)
        point = point._replace(chains=jnp.clip(point.chains, 0, 1))

        # Keep it only if it is the optimum that the search confirmed, and no known chain is worse.
        chains = jnp.concatenate([point.chains, bundle.chains, peaks.chain])
        known = jnp.concatenate([tie.live, bundle.live, jnp.isfinite(peaks.cost)])
        costs, heaviest = costs_of(system, point.gain, chains, known), jnp.argmax(point.weights)
        beaten = costs.max() > jnp.minimum(costs[heaviest], highest) + tol * scale
        exact = is_exact(error) & ~beaten & (costs[heaviest] >= highest - jnp.sqrt(tol) * scale)

        # A chain that beats a fixed point belongs to the tie.
        worst = jnp.argmax(costs)
        joins = is_exact(error) & beaten & (worst >= slots) & ~tie.live.all()
        place = jnp.where(joins, jnp.argmin(tie.live), slots)
        joined, live = put((point.chains, tie.live), place, (chains[worst], jnp.bool_(True)))
        point = point._replace(chains=joined)
        tie = Tie(point, live, tie.betas, tie.price, chains[heaviest], costs[heaviest], exact)
        gained = ~last.exact | (exact & (error < last_error / 2))
        again = gained & (~exact | (error > kernels.epsilon_of(error) ** 0.6))
        return select(gained, tie, last), error, again, count + 1

    rough = unpolished(candidate)
    merged = _merge_twins(ball, rough.point)
    tie, *_ = lax.while_loop(
        lambda state: state[2] & (state[3] < len(prices)),
        attempt,
        (rough._replace(point=merged, live=merged.weights > 0), tol, confirmed, jnp.int32(0)),
    )
    return select(tie.exact, tie, rough)


def follow_tie(system: System, ball: Ball, tie: Tie) -> Tie:
    """The tie, as a function of the system and the ball."""
    update = functools.partial(_update, system, ball, tie)
    point = follow(update, tie.point, _units(tie.point), tie.exact)
    heaviest = point.chains[jnp.argmax(tie.point.weights)]
    chain = tie.chain + (heaviest - lax.stop_gradient(heaviest))
    cost = stationary_value(
        tie.cost, _lagrangian, (system, ball), (system, point, tie.live, tie.betas)
    )
    return tie._replace(point=point, chain=chain, cost=cost)


def _merge_twins(ball: Ball, point: Point) -> Point:
    """Chains that surround one peak become their weighted mean."""
    slots, positions = jnp.arange(len(point.weights)), ball.position(point.chains)
    twins = are_twins(positions, positions) | (slots[:, None] == slots[None])
    leaders = jnp.argmax(jnp.where(twins, point.weights[None], -1), axis=-1)
    members = jnp.where(leaders[leaders][None] == slots[:, None], point.weights[None], 0)
    weights = members.sum(-1)
    means = kernels.mix(kernels.divide_or_zero(members, weights[:, None]), point.chains)
    return Point(point.gain, select(weights > 0, means, repeat(ball.nominal, len(slots))), weights)


def _update(system: System, ball: Ball, tie: Tie, point: Point) -> Point:
    """One step for every chain, and one for the gains against the costs that those promise."""
    loop, live = close(system.stages, point.gain), tie.live

    def respond(slot: tuple[Chain, Array]) -> tuple[Cut, Chain]:
        chain, beta = ball.trimmed(slot[0]), slot[1]
        cut, scores = cut_at(system, point.gain, loop, chain)
        target = ball.step_from(chain, scores, beta, tie.price)
        promised = cut.cost + jnp.sum(ball.advantages(scores) * (target - chain))
        return cut._replace(cost=promised), target

    no_cut, _ = zeros_for(cut_at, system, point.gain, loop, ball.nominal)
    idle = repeat((no_cut, lax.stop_gradient(ball.nominal)), len(live))
    cuts, chains = map_where(respond, live, (point.chains, tie.betas), idle)
    # A lone chain has no misfit to weigh, and its round-off would be divided by the ridge.
    cuts = cuts._replace(X=jnp.where(live.sum() == 1, lax.stop_gradient(cuts.X), cuts.X))
    weights = jnp.where(live & (point.weights > 0), point.weights, 0)
    plan = plan_step(cuts, live, weights / weights.sum(), settle=True)
    return Point(point.gain + plan.step, chains, plan.weights)


def _lagrangian(parameters: tuple[System, Ball], solution: Any) -> Scalar:
    (system, ball), (held, point, live, betas) = parameters, solution
    probes = [against(each, close(each.stages, point.gain)) for each in (system, held)]
    values = map_where(
        lambda slot: lagrangian(probes[0], probes[1], ball, *slot),
        live,
        (point.chains, betas),
        jnp.zeros_like(point.weights),
    )
    return jnp.sum(point.weights * values)


def _units(point: Point) -> Point:
    """Gains are measured against the largest that links the same state to the same action."""
    size = jnp.abs(point.gain).max((0, 1))
    return Point(
        jnp.where(size > 0, size, 1), chain_units(point.chains), jnp.full_like(point.weights, 100)
    )
