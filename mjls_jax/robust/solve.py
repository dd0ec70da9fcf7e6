"""The policy of least worst-case cost."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.options import Limits, read_count, read_limits
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import Numbers, require_type, whole_number
from mjls_jax.numerics.entropy import kl_divergence
from mjls_jax.numerics.loops import descending, run_search
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, first_fault
from mjls_jax.numerics.trees import in_precision, repeat, select, take
from mjls_jax.passes.system import Chain, admit, as_policy, close
from mjls_jax.robust.ascent import against, against_best_reply
from mjls_jax.robust.ball import Budget, RowBudget, admit_ball, read_budget
from mjls_jax.robust.optimum import POLICY_STEPS, Start, find_optimum
from mjls_jax.robust.peak import follow_peak
from mjls_jax.robust.search import DEFAULT_STARTS, Effort
from mjls_jax.robust.tie import follow_tie


class RobustSolution(Result):
    """The robust `policy`, and its worst case: `chain`, `cost`, `kl` and `alpha`.

    `nominal_cost` is this policy's cost under the nominal chain. No policy at all has a worst
    case below `lower_bound`, the cost of the best reply to `lower_chain`. A positive `gap`
    between the two means, as a rule, that no saddle point exists; it is not an error.

    Several `chains` can tie for the worst. Mixed by `weights`, they leave the policy nothing to
    gain. The heaviest comes first, and a weight of 0 marks padding.

    `polished` says that the policy and chains are exact to round-off, and not only to the
    tolerance on the cost. Their derivatives are NaN otherwise; the cost's are not.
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
    polished: Bool[Array, ""]


def solve_robust(
    problem: Problem,
    delta: Numbers | RowBudget,
    init: RobustSolution | None = None,
    *,
    tol: float | None = None,
    max_steps: int = POLICY_STEPS,
    starts: int = DEFAULT_STARTS,
    slots: int | None = None,
) -> RobustSolution:
    """Minimise, over linear policies, the cost under the worst chain near the problem's.

    Success means that no small change to the policy lowers the worst cost, and that a fresh
    search found no worse chain.

    Args:
        problem: the problem, whose chain is the centre of the ball.
        delta: the most KL, summed over every row of every step; or a `RowBudget`.
        init: an earlier result of the same sizes to start from, for any problem and budget.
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
    entries = slots * (3 * problem.entries_per_pass + 70 * chain_entries + 8 * slots)
    refuse_oversize(entries, f"A robust solve over {problem.horizon} steps with {slots} slots")
    limits, most_starts = read_limits(tol, max_steps), read_count("starts", starts)
    start = None if init is None else _read_init(problem, init)
    return _solve_robust(problem, read_budget(delta), start, limits, most_starts, slots=slots)


def _read_init(problem: Problem, init: RobustSolution) -> Start:
    require_type("init", init, RobustSolution)
    wanted = tuple(problem.sizes[axis] for axis in ("T", "Z", "m", "n"))
    if init.policy.gain.shape != wanted:
        raise ValueError(
            f"init has gains of shape {init.policy.gain.shape}, but this problem's have {wanted}."
        )
    return Start(init.policy, init.chains, init.weights)


@solver("slots")
def _solve_robust(
    problem: Problem,
    budget: Budget,
    start: Start | None,
    limits: Limits,
    starts: Array,
    slots: int,
) -> RobustSolution:
    system, status = admit(problem)
    ball, ball_status = admit_ball(system, budget)
    tol = limits.tolerance(ball.nominal, double=1e-7, single=1e-4)
    effort, status = Effort(tol, limits.max_steps, starts), first_fault(status, ball_status)
    if start is not None:
        start = in_precision(start, tol.dtype)
        chains = jax.vmap(system.from_transitions, (0, None))(start.chains, system.chain)
        start = start._replace(chains=chains)
    tie, lower, status, steps = run_search(
        lambda: find_optimum(system, ball, start, effort, status, slots)
    )

    tie = follow_tie(system, ball, tie)
    weights = tie.point.weights
    # Gains that one chain alone holds in place are its best reply: a saddle point.
    saddle = tie.exact & (jnp.sum(weights > 0) == 1)
    bound = follow_peak(against_best_reply, (system,), ball, lower, smooth=True)
    lower_chain, lower_bound = select(saddle, (tie.chain, tie.cost), bound)
    probe = against(system, close(system.stages, tie.point.gain))
    chains = select(weights > 0, tie.point.chains, repeat(ball.nominal, slots))
    chains, weights = take((chains, weights), descending(weights))
    own = system.at_transitions
    return RobustSolution(
        status=status,
        steps=steps,
        policy=as_policy(system, tie.point.gain),
        cost=tie.cost,
        chain=own(tie.chain),
        kl=own(kl_divergence(tie.chain, ball.nominal)),
        alpha=own(ball.best(probe(tie.chain)[1], jnp.zeros_like(ball.radius))[1].alpha),
        nominal_cost=probe(ball.nominal)[0],
        lower_bound=lower_bound,
        lower_chain=own(lower_chain),
        gap=tie.cost - lower_bound,
        chains=jax.vmap(own)(chains),
        weights=weights,
        polished=tie.exact & (status == 0),
    )
