"""The min-max optimum as a fixed point: tied worst chains whose weighted gradients cancel."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mjls_jax.numerics import kernels
from mjls_jax.numerics.implicit import stationary_value
from mjls_jax.numerics.loops import map_where, repeat, select, take, zeros_for
from mjls_jax.passes.system import Chain, Gain, System, close
from mjls_jax.robust.ascent import Scalar
from mjls_jax.robust.ball import Ball
from mjls_jax.robust.bundle import costs_of
from mjls_jax.robust.cuts import Cut, Weights, cut_at, plan_step
from mjls_jax.robust.minimax import Candidate
from mjls_jax.robust.polish import chain_units, follow, polish

_POLISH_STEPS = 150


class Point(NamedTuple):
    gain: Gain
    chains: Float[Array, "slots T Z Z"]
    weights: Weights


class Tie(NamedTuple):
    point: Point
    live: Bool[Array, " slots"]
    betas: Float[Array, "slots *rows"]
    chain: Chain  # the worst, which attains the cost
    cost: Scalar
    exact: Bool[Array, ""]  # polished; otherwise the bundle's own answer


def tighten(system: System, ball: Ball, candidate: Candidate, tol: Scalar) -> Tie:
    """Gather the bundle's weight on the peaks that its chains surround, and polish."""
    gain, peaks, bundle, confirmed = candidate
    distances = kernels.squared_distances(ball.position(bundle.chains), ball.position(peaks.chain))
    nearest = jnp.argmin(jnp.where(jnp.isfinite(peaks.cost)[None], distances, jnp.inf), axis=-1)
    weights = jnp.zeros_like(bundle.weights).at[nearest].add(bundle.weights)
    margin = tol * peaks.scale[0]
    live = (weights > 0) | (peaks.cost >= peaks.cost[0] - 10 * margin)
    start = Point(gain, select(live, peaks.chain, repeat(ball.nominal, len(live))), weights)

    update = functools.partial(_update, system, ball, live, peaks.beta, weights)
    steps = jnp.where(confirmed, _POLISH_STEPS, 0)
    point, exact = polish(update, start, _units(system, start), steps)
    point = point._replace(
        chains=jnp.clip(point.chains, 0, 1), weights=jnp.maximum(point.weights, 0)
    )

    # Keep it only if it is the optimum that the search confirmed, and no known chain is worse.
    chains = jnp.concatenate([point.chains, bundle.chains, peaks.chain])
    known = jnp.concatenate([live, bundle.live, jnp.isfinite(peaks.cost)])
    costs = costs_of(system, point.gain, chains, known)
    heaviest = jnp.argmax(point.weights)
    exact &= costs.max() <= jnp.minimum(costs[heaviest], peaks.cost[0]) + margin
    exact &= costs[heaviest] >= peaks.cost[0] - jnp.sqrt(tol) * peaks.scale[0]

    polished = Tie(point, live, peaks.beta, point.chains[heaviest], costs[heaviest], exact)
    rough = Point(gain, bundle.chains, bundle.weights)
    rough_tie = Tie(rough, bundle.weights > 0, bundle.betas, peaks.chain[0], peaks.cost[0], exact)
    return select(exact, polished, rough_tie)


def follow_tie(system: System, ball: Ball, tie: Tie) -> Tie:
    """The tie, as a function of the system and the ball."""
    update = functools.partial(_update, system, ball, tie.live, tie.betas, tie.point.weights)
    point = follow(update, tie.point, _units(system, tie.point), tie.exact)
    heaviest = point.chains[jnp.argmax(tie.point.weights)]
    chain = tie.chain + (heaviest - lax.stop_gradient(heaviest))
    cost = stationary_value(tie.cost, _lagrangian, (system, ball), (point, tie.live, tie.betas))
    return tie._replace(point=point, chain=chain, cost=cost)


def _respond(
    system: System, ball: Ball, point: Point, live: Array, betas: Array
) -> tuple[Cut, Float[Array, "slots T Z Z"]]:
    """Each chain's next Frank-Wolfe target, and its cut with the cost that the target promises."""
    loop = close(system.stages, point.gain)

    def respond(slot: tuple[Chain, Array]) -> tuple[Cut, Chain]:
        chain, beta = slot
        cut, scores = cut_at(system, point.gain, loop, chain)
        target = ball.best(scores, beta)[0]
        return cut._replace(
            cost=cut.cost + jnp.sum(ball.advantages(scores) * (target - chain))
        ), target

    slots = (point.chains, betas)
    idle = (zeros_for(respond, take(slots, 0))[0], lax.stop_gradient(ball.nominal))
    return map_where(respond, live, slots, repeat(idle, len(live)))


def _update(
    system: System, ball: Ball, live: Array, betas: Array, weights: Weights, point: Point
) -> Point:
    cuts, chains = _respond(system, ball, point, live, betas)
    # A lone chain has no misfit to weigh, and its round-off would be divided by the ridge.
    alone = jnp.sum(weights > 0) == 1
    cuts = cuts._replace(X=jnp.where(alone, lax.stop_gradient(cuts.X), cuts.X))
    plan = plan_step(cuts, live, weights, settle_unexcited=True)
    return Point(point.gain + plan.step, chains, plan.weights)


def _lagrangian(parameters: tuple[System, Ball], solution: Any) -> Scalar:
    point, live, betas = solution
    return jnp.sum(point.weights * _respond(*parameters, point, live, betas)[0].cost)


def _units(system: System, point: Point) -> Point:
    """Gains are measured against the largest that links the same state to the same action."""
    size = jnp.abs(point.gain).max((0, 1))
    return Point(
        jnp.where(size > 0, size, 1), chain_units(point.chains), jnp.full_like(point.weights, 100)
    )
