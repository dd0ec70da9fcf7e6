"""The highest peak of the cost over the ball, exact and with its derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.options import Limits
from mjls_jax.model.problem import Problem
from mjls_jax.numerics.entropy import kl_divergence
from mjls_jax.numerics.implicit import stationary_value
from mjls_jax.numerics.kernels import Scalar, epsilon_of
from mjls_jax.numerics.loops import run_search
from mjls_jax.numerics.status import Status, first_fault, overflow_in, unless
from mjls_jax.numerics.trees import repeat, select, take
from mjls_jax.passes.system import Chain, ClosedLoop, System
from mjls_jax.robust.ascent import Peak, Probe, against
from mjls_jax.robust.ball import Ball
from mjls_jax.robust.polish import chain_units, follow, is_exact, polish
from mjls_jax.robust.search import Effort, search

MAX_STEPS = 1000

_SLOTS = 16
_SMOOTHING = 0.01


class Summit(NamedTuple):
    peak: Peak
    exact: Bool[Array, ""]  # the chain is polished


class Worst(NamedTuple):
    chain: Chain
    cost: Scalar
    kl: Float[Array, "T Z"]
    alpha: Float[Array, "*rows"]
    scale: Scalar
    status: Int[Array, ""]
    steps: Int[Array, ""]


def effort_for(ball: Ball, limits: Limits, starts: Int[Array, ""]) -> Effort:
    return Effort(
        limits.tolerance(ball.nominal, double=1e-9, single=1e-5), limits.max_steps, starts
    )


def refuse_long_search(problem: Problem) -> None:
    entries = 14 * problem.entries_per_pass + 10 * _SLOTS * problem.horizon * problem.num_modes**2
    refuse_oversize(entries, f"A worst case over {problem.horizon} steps")


def worst_chain(system: System, ball: Ball, loop: ClosedLoop, effort: Effort) -> Worst:
    probe = against(system, loop)

    def find() -> Summit:
        seeds = repeat(ball.nominal, _SLOTS), jnp.arange(_SLOTS) == 0
        peak = take(search(system, loop, ball, *seeds, effort), 0)
        return polish_peak(probe, ball, peak, effort.tol, effort.max_steps)

    peak, exact = summit = run_search(find)
    chain, cost = follow_peak(against, (system, loop), ball, summit)
    alpha = ball.best(probe(chain)[1], peak.beta)[1].alpha

    dual_solved = ~jnp.isnan(peak.gap)
    converged = dual_solved & (exact | (peak.gap <= effort.tol * peak.scale))
    status = first_fault(
        overflow_in(peak.cost, peak.scale),
        unless(converged | (dual_solved & (peak.steps < effort.max_steps)), Status.MAX_STEPS),
        unless(converged, Status.STALLED),
    )
    return Worst(
        chain, cost, kl_divergence(chain, ball.nominal), alpha, peak.scale, status, peak.steps
    )


def polish_peak(
    probe: Probe, ball: Ball, peak: Peak, tol: Scalar, max_steps: Array | int, smooth: bool = False
) -> Summit:
    """A peak that may lie inside the ball, and not at a corner, needs the `smooth` update."""
    update = _update(probe, ball, peak, smooth)
    chain, error = polish(update, peak.chain, chain_units(peak.chain), max_steps)
    chain = jnp.maximum(chain, 0)
    cost = probe(chain)[0]
    # Acceleration can also converge to a saddle between two peaks.
    exact = is_exact(error) & (cost >= peak.cost - tol * peak.scale)
    return Summit(select(exact, peak._replace(chain=chain, cost=cost), peak), exact)


def follow_peak(
    probe_for: Callable[..., Probe], inputs: tuple, ball: Ball, summit: Summit, smooth: bool = False
) -> tuple[Chain, Scalar]:
    """A peak's chain and cost, as functions of the ball and of the inputs of its probe."""

    def value(parameters: Any, solution: Any) -> Scalar:
        (inputs, ball), (held, chain, beta) = parameters, solution
        return lagrangian(probe_for(*inputs), probe_for(*held), ball, chain, beta)

    peak, exact = summit
    update = _update(probe_for(*inputs), ball, peak, smooth)
    chain = follow(update, peak.chain, chain_units(peak.chain), exact)
    level = exact | (peak.gap <= epsilon_of(chain) ** 0.5 * peak.scale)
    return chain, stationary_value(
        peak.cost, value, (inputs, ball), (inputs, chain, peak.beta), level
    )


def lagrangian(probe: Probe, held: Probe, ball: Ball, chain: Chain, beta: Array) -> Scalar:
    """At a peak, this has the peak's slopes in the probe's inputs and in the ball.

    `held` is the same probe, with inputs that count as part of the solution.
    """
    scores = held(chain)[1]
    return probe(chain)[0] + jnp.sum(ball.advantages(scores) * ball.best(scores, beta)[0])


def _update(probe: Probe, ball: Ball, peak: Peak, smooth: bool) -> Callable[[Chain], Chain]:
    def update(chain: Chain) -> Chain:
        chain = ball.trimmed(chain)
        scores = probe(chain)[1]
        if smooth:
            return ball.step_from(chain, scores, peak.beta, _SMOOTHING)
        return ball.best(scores, peak.beta)[0]

    return update
