"""The worst chain for a given policy (Eich 2021, section 4.2.1)."""

from jaxtyping import Array, Float

from mjls_jax.model.options import Limits, read_count, read_dual, read_limits
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import Numbers, require_type
from mjls_jax.numerics.dual import Optimiser
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, first_fault
from mjls_jax.passes.system import Chain, admit_pair, close_policy
from mjls_jax.robust.ball import Budget, RowBudget, admit_ball, read_budget
from mjls_jax.robust.peak import MAX_STEPS, effort_for, refuse_long_search, worst_chain
from mjls_jax.robust.search import DEFAULT_STARTS


class WorstCase(Result):
    """`chain` attains `cost`, and spends `kl[t, z]` on each row.

    `alpha` is the slope of the cost in δ, or in each radius of a `RowBudget`. It is 0 where the
    budget is too large to spend, and infinite where the budget is 0.
    """

    chain: Chain
    cost: Float[Array, ""]
    kl: Float[Array, "T Z"]
    alpha: Float[Array, ""] | Float[Array, "T Z"]


def worst_case(
    problem: Problem,
    policy: Policy,
    delta: Numbers | RowBudget,
    dual: Optimiser = None,
    *,
    tol: float | None = None,
    max_steps: int = MAX_STEPS,
    starts: int = DEFAULT_STARTS,
) -> WorstCase:
    """The time-varying chain near the problem's that makes the policy cost most.

    The cost has many local maxima. This is the highest that a search found, not a proved one.

    Args:
        problem: the problem, whose chain is the centre of the ball.
        policy: any policy of matching sizes.
        delta: the most KL, summed over every row of every step; or a `RowBudget`.
        dual: an optax optimiser for the multiplier α, in place of Newton's method.
        tol: the relative gain at which an ascent stops; 1e-9, or 1e-5 in float32.
        max_steps: the most steps in each ascent.
        starts: the most random starts. Problems with few maxima use far fewer.
    """
    require_type("problem", problem, Problem)
    require_type("policy", policy, Policy)
    refuse_long_search(problem)
    limits, most_starts = read_limits(tol, max_steps), read_count("starts", starts)
    return _worst_case(
        problem, policy, read_budget(delta), limits, most_starts, dual=read_dual(dual)
    )


@solver("dual")
def _worst_case(
    problem: Problem, policy: Policy, budget: Budget, limits: Limits, starts: Array, dual: Optimiser
) -> WorstCase:
    system, policy, status = admit_pair(problem, policy)
    ball, ball_status = admit_ball(system, budget, dual)
    worst = worst_chain(
        system, ball, close_policy(system, policy), effort_for(ball, limits, starts)
    )
    status = first_fault(status, ball_status, worst.status)
    chain, kl, alpha = map(system.at_transitions, (worst.chain, worst.kl, worst.alpha))
    return WorstCase(status, worst.steps, chain, worst.cost, kl, alpha)
