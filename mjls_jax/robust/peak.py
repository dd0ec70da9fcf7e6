"""The highest peak of the cost over the ball, exact and with its derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.model.options import Limits
from mjls_jax.model.problem import Problem
from mjls_jax.numerics.entropy import kl_divergence
from mjls_jax.numerics.implicit import stationary_value
from mjls_jax.numerics.kernels import epsilon_of
from mjls_jax.numerics.loops import repeat, run_search, select, take
from mjls_jax.numerics.status import Status, first_fault, overflow_in, unless
from mjls_jax.passes.system import Chain, ClosedLoop, System
from mjls_jax.robust.ascent import Peak, Probe, Scalar, against
from mjls_jax.robust.ball import Ball
from mjls_jax.robust.polish import chain_units, follow, polish
from mjls_jax.robust.search import Effort, search

MAX_STEPS = 1000

_SLOTS = 16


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


def entries_held(problem: Problem) -> int:
    """About how many numbers `worst_chain` keeps in memory."""
    return 8 * problem.entries_per_pass + 8 * _SLOTS * problem.horizon * problem.num_modes**2


def worst_chain(system: System, ball: Ball, loop: ClosedLoop, effort: Effort) -> Worst:
    peak, exact, status = run_search(lambda: _find(system, ball, loop, effort))
    chain, cost = follow_peak(against, (system, loop), ball, peak, exact)
    alpha = ball.best(against(system, loop)(chain)[1], peak.beta)[1].alpha
    kl = kl_divergence(chain, ball.nominal)
    return Worst(chain, cost, kl, alpha, peak.scale, status, peak.steps)


def follow_peak(
    probe_for: Callable[..., Probe], inputs: tuple, ball: Ball, peak: Peak, exact: Bool[Array, ""]
) -> tuple[Chain, Scalar]:
    """A peak's chain and cost, as functions of the ball and of the inputs of its probe."""

    def lagrangian(parameters: Any, solution: tuple[Chain, Array]) -> Scalar:
        (inputs, ball), (chain, beta) = parameters, solution
        cost, scores = probe_for(*inputs)(chain)
        return cost + jnp.sum(ball.advantages(scores) * (ball.best(scores, beta)[0] - chain))

    update = _update(probe_for(*inputs), ball, peak.beta)
    chain = follow(update, peak.chain, chain_units(peak.chain), exact)
    level = peak.gap <= epsilon_of(chain) ** 0.5 * peak.scale
    cost = stationary_value(
        peak.cost, lagrangian, (inputs, ball), (chain, peak.beta), exact | level
    )
    return chain, cost


def _update(probe: Probe, ball: Ball, beta: Array) -> Callable[[Chain], Chain]:
    return lambda chain: ball.best(probe(chain)[1], beta)[0]


def _find(
    system: System, ball: Ball, loop: ClosedLoop, effort: Effort
) -> tuple[Peak, Array, Array]:
    probe = against(system, loop)
    peak = take(
        search(probe, ball, repeat(ball.nominal, _SLOTS), jnp.arange(_SLOTS) == 0, effort), 0
    )
    update = _update(probe, ball, peak.beta)
    chain, exact = polish(update, peak.chain, chain_units(peak.chain), effort.max_steps)
    chain = lax.clamp(jnp.zeros_like(peak.cost), chain, jnp.ones_like(peak.cost))
    cost = probe(chain)[0]
    # Acceleration can also converge to a saddle between two peaks.
    exact &= cost >= peak.cost - effort.tol * peak.scale
    peak = select(exact, peak._replace(chain=chain, cost=cost), peak)

    converged = (exact & ~jnp.isnan(peak.gap)) | (peak.gap <= effort.tol * peak.scale)
    status = first_fault(
        overflow_in(peak.cost, peak.scale),
        unless(
            converged | ((peak.steps < effort.max_steps) & ~jnp.isnan(peak.gap)), Status.MAX_STEPS
        ),
        unless(converged, Status.STALLED),
    )
    return peak, exact, status
