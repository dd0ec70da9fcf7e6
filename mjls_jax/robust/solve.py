"""The policy of least worst-case cost."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mjls_jax.control.nominal import best_reply
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.options import Limits, read_count, read_limits
from mjls_jax.model.parts import Numbers
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem, require_type
from mjls_jax.model.values import whole_number
from mjls_jax.numerics.entropy import kl_divergence
from mjls_jax.numerics.kernels import epsilon_of
from mjls_jax.numerics.loops import descending, repeat, run_search, select, take
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, first_fault, overflow_in
from mjls_jax.passes.system import Chain, System, admit, as_policy, close
from mjls_jax.robust.ascent import Peak, against, against_best_reply, ascend
from mjls_jax.robust.ball import Ball, Budget, RowBudget, admit_ball, read_budget
from mjls_jax.robust.bundle import bundle_of
from mjls_jax.robust.minimax import minimax
from mjls_jax.robust.peak import follow_peak
from mjls_jax.robust.search import DEFAULT_STARTS, Effort
from mjls_jax.robust.tie import Tie, follow_tie, tighten

_LOWER_STEPS = 300


class RobustSolution(Result):
    """The robust `policy`, and its worst case: `chain`, `cost`, `kl` and `alpha`.

    `nominal_cost` is this policy's cost under the nominal chain. No policy at all has a worst
    case below `lower_bound`, the cost of the best reply to `lower_chain`. A positive `gap`
    between the two means, as a rule, that no saddle point exists; it is not an error.

    Several `chains` can tie for the worst. Mixed by `weights`, they leave the policy nothing to
    gain. The heaviest comes first, and a weight of 0 marks padding.
    """

    policy: Policy
    cost: Float[Array, ""]
    chain: Chain
    kl: Float[Array, "T Z"]
    alpha: Float[Array, ""] | Float[Array, "T Z"]
    nominal_cost: Float[Array, ""]
    lower_bound: Float[Array, ""]
    lower_chain: Chain
    gap: Float[Array, ""]
    chains: Float[Array, "slots T Z Z"]
    weights: Float[Array, " slots"]


def solve_robust(
    problem: Problem,
    delta: Numbers | RowBudget,
    *,
    tol: float | None = None,
    max_steps: int = 2000,
    starts: int = DEFAULT_STARTS,
    slots: int | None = None,
) -> RobustSolution:
    """Minimise, over linear policies, the cost under the worst chain near the problem's.

    Success means that no small change to the policy lowers the worst cost, and that a fresh
    search found no worse chain.

    Args:
        problem: the problem, whose chain is the centre of the ball.
        delta: the most KL, summed over every row of every step; or a `RowBudget`.
        tol: the relative accuracy of the cost; 1e-7, or 1e-4 in float32.
        max_steps: the most steps on the policy.
        starts: the most random starts in each search for the worst chain.
        slots: how many chains may tie; 64, or down to 16 on large problems. It is static.
    """
    require_type("problem", problem, Problem)
    if slots is None:
        slots = min(max(2**22 // problem.entries_per_pass, 16), 64)
    slots = whole_number("slots", slots, least=2)
    chain_entries = problem.horizon * problem.num_modes**2
    entries = slots * (3 * problem.entries_per_pass + 50 * chain_entries + 8 * slots)
    refuse_oversize(entries, f"A robust solve over {problem.horizon} steps with {slots} slots")
    limits, starts = read_limits(tol, max_steps), read_count("starts", starts)
    return _solve_robust(problem, read_budget(delta), limits, starts, slots=slots)


@solver("slots")
def _solve_robust(
    problem: Problem, budget: Budget, limits: Limits, starts: Array, slots: int
) -> RobustSolution:
    system, status = admit(problem)
    ball, ball_status = admit_ball(system, budget)
    status = first_fault(status, ball_status)
    effort = Effort(
        limits.tolerance(ball.nominal, double=1e-7, single=1e-4), limits.max_steps, starts
    )
    tie, lower, status, steps = run_search(lambda: _find(system, ball, effort, status, slots))

    tie = follow_tie(system, ball, tie)
    level = lower.gap <= 100 * _lower_tolerance(lower.chain) * lower.scale
    lower_chain, lower_bound = follow_peak(against_best_reply, (system,), ball, lower, level)
    probe = against(system, close(system.stages, tie.point.gain))
    alpha = ball.best(probe(tie.chain)[1], jnp.zeros_like(ball.radius))[1].alpha
    nominal_cost = probe(ball.nominal)[0]
    order = descending(tie.point.weights)
    chains = select(tie.point.weights > 0, tie.point.chains, repeat(ball.nominal, slots))
    return RobustSolution(
        status=status,
        steps=steps,
        policy=as_policy(system, tie.point.gain),
        cost=tie.cost,
        chain=tie.chain,
        kl=kl_divergence(tie.chain, ball.nominal),
        alpha=alpha,
        nominal_cost=nominal_cost,
        lower_bound=lower_bound,
        lower_chain=lower_chain,
        gap=tie.cost - lower_bound,
        chains=take(chains, order),
        weights=tie.point.weights[order],
    )


def _lower_tolerance(like: Array) -> Array:
    return jnp.asarray(max(1e-13, 8 * epsilon_of(like)), like.dtype)


def _find(
    system: System, ball: Ball, effort: Effort, status: Array, slots: int
) -> tuple[Tie, Peak, Int[Array, ""], Int[Array, ""]]:
    lower = ascend(
        against_best_reply(system), ball, ball.nominal, _lower_tolerance(ball.nominal), _LOWER_STEPS
    )
    replies = jax.lax.map(
        functools.partial(best_reply, system), jnp.stack([ball.nominal, lower.chain])
    )
    nominal, start = replies.gain
    status = first_fault(status, *replies.status, overflow_in(lower.cost))
    effort = effort._replace(
        max_steps=jnp.where(status == 0, effort.max_steps, 0),
        starts=jnp.where(status == 0, effort.starts, 0),
    )
    candidate, outcome, steps = minimax(
        system, ball, start, bundle_of(lower, slots), lower, nominal, effort
    )
    tie = tighten(system, ball, candidate, effort.tol)
    lower = lower._replace(cost=jnp.minimum(lower.cost, tie.cost))
    return tie, lower, first_fault(status, overflow_in(tie.cost), outcome), steps
