"""The min-max optimum as a fixed point: tied worst chains whose weighted gradients cancel."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mjls_jax.numerics import kernels
from mjls_jax.numerics.implicit import stationary_value
from mjls_jax.numerics.loops import map_where, repeat, select, zeros_for
from mjls_jax.passes.system import Chain, Gain, System, close
from mjls_jax.robust.ascent import Scalar, against
from mjls_jax.robust.ball import Ball
from mjls_jax.robust.bundle import costs_of
from mjls_jax.robust.cuts import Cut, Weights, cut_at, plan_step
from mjls_jax.robust.minimax import Candidate
from mjls_jax.robust.peak import lagrangian
from mjls_jax.robust.polish import chain_units, follow, polish

_POLISH_STEPS = 300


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
    """Merge the bundle's chains that surround the same peak, and polish."""
    gain, peaks, bundle, confirmed = candidate
    distances = kernels.squared_distances(ball.position(bundle.chains), ball.position(peaks.chain))
    nearest = jnp.argmin(jnp.where(jnp.isfinite(peaks.cost)[None], distances, jnp.inf), axis=-1)
    weights = jnp.zeros_like(bundle.weights).at[nearest].add(bundle.weights)
    margin = tol * peaks.scale[0]
    live = weights > 0
    members = jnp.where(nearest[None] == jnp.arange(len(live))[:, None], bundle.weights[None], 0)
    means = kernels.mix(kernels.divide_or_zero(members, weights[:, None]), bundle.chains)
    start = Point(gain, select(live, means, repeat(ball.nominal, len(live))), weights)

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
    cost = stationary_value(
        tie.cost, _lagrangian, (system, ball), (system, point, tie.live, tie.betas)
    )
    return tie._replace(point=point, chain=chain, cost=cost)


def _update(
    system: System, ball: Ball, live: Array, betas: Array, weights: Weights, point: Point
) -> Point:
    """One step for every chain, and one for the gains against the costs that those promise."""
    loop = close(system.stages, point.gain)

    def respond(slot: tuple[Chain, Array]) -> tuple[Cut, Chain]:
        chain, beta = ball.trimmed(slot[0]), slot[1]
        cut, scores = cut_at(system, point.gain, loop, chain)
        target = ball.step_from(chain, scores, beta)
        promised = cut.cost + jnp.sum(ball.advantages(scores) * (target - chain))
        return cut._replace(cost=promised), target

    no_cut, _ = zeros_for(cut_at, system, point.gain, loop, ball.nominal)
    idle = repeat((no_cut, lax.stop_gradient(ball.nominal)), len(live))
    cuts, chains = map_where(respond, live, (point.chains, betas), idle)
    # A lone chain has no misfit to weigh, and its round-off would be divided by the ridge.
    cuts = cuts._replace(X=jnp.where(live.sum() == 1, lax.stop_gradient(cuts.X), cuts.X))
    plan = plan_step(cuts, live, weights, settle_unexcited=True)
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


def _units(system: System, point: Point) -> Point:
    """Gains are measured against the largest that links the same state to the same action."""
    size = jnp.abs(point.gain).max((0, 1))
    return Point(
        jnp.where(size > 0, size, 1), chain_units(point.chains), jnp.full_like(point.weights, 100)
    )
