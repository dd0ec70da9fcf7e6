"""The thesis' alternation of worst cases and KL-limited steps (Eich 2021, Algorithm 4)."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.control.limited import Gaussian, admit_centre, limited_step, require_exploratory
from mjls_jax.control.nominal import best_reply
from mjls_jax.model.options import Limits, read_count, read_dual, read_limits, read_schedule
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import Numbers
from mjls_jax.numerics.dual import Optimiser, default_steps
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, has_failed, unless, worst_of
from mjls_jax.passes.backward import total_cost
from mjls_jax.passes.system import Chain, as_policy, close
from mjls_jax.robust.ball import Budget, RowBudget, admit_ball, read_budget
from mjls_jax.robust.peak import MAX_STEPS, effort_for, refuse_long_search, worst_chain
from mjls_jax.robust.search import DEFAULT_STARTS


class Alternation(Result):
    """`chain` is the worst found for the last `policy`, and attains `cost`.

    `history` holds the worst-case cost after each iteration. No policy's worst case is below
    `lower_bound`, the cost of the best reply to `chain`.
    """

    policy: Policy
    cost: Float[Array, ""]
    chain: Chain
    history: Float[Array, " iterations"]
    lower_bound: Float[Array, ""]


def alternate(
    problem: Problem,
    policy: Policy,
    delta: Numbers | RowBudget,
    epsilon: Numbers,
    iterations: int,
    dual: Optimiser = None,
    *,
    tol: float | None = None,
    max_steps: int = MAX_STEPS,
    starts: int = DEFAULT_STARTS,
) -> Alternation:
    """Repeatedly find the policy's worst chain, and take a `policy_step` against it.

    This converges only where a saddle point exists; `solve_robust` needs none. The status is
    `SUCCESS` if the cost met its lower bound, `CYCLING` if it rose in the later half of the
    iterations, and `MAX_STEPS` if it is still falling.

    Args:
        problem: the problem, whose chain is the centre of the ball.
        policy: where to start. Its `cov` must be positive definite.
        delta: the adversary's budget, as for `worst_case`.
        epsilon: the KL of each policy step: one number, or one for each iteration.
        iterations: how many steps to take. It is static under `jit`.
        dual: an optax optimiser for both multipliers, in place of Newton's method.
        tol: how close, relatively, the cost must come to its lower bound; 1e-4.
        max_steps: as for `worst_case`.
        starts: as for `worst_case`.
    """
    require_exploratory(problem, policy)
    refuse_long_search(problem)
    budget, schedule = read_budget(delta), read_schedule(epsilon, iterations)
    limits, most_starts = read_limits(tol, max_steps), read_count("starts", starts)
    return _alternate(problem, policy, budget, schedule, limits, most_starts, dual=read_dual(dual))


# These are derivatives of the steps taken, so they hold whether or not the steps have settled.
@solver("dual", differentiable=lambda result: ~has_failed(result.status))
def _alternate(
    problem: Problem,
    policy: Policy,
    budget: Budget,
    schedule: Array,
    limits: Limits,
    starts: Array,
    dual: Optimiser,
) -> Alternation:
    system, centre, status = admit_centre(problem, policy, schedule)
    ball, ball_status = admit_ball(system, budget, dual)
    effort = effort_for(ball, limits._replace(tol=None), starts)
    step_limits = Limits(None, jnp.int32(default_steps(dual)))

    def iterate(state: tuple[Gaussian, Chain], epsilon: Array) -> tuple[tuple, tuple]:
        centre, chain = state
        moved, step = limited_step(system, chain, centre, epsilon, step_limits, dual)
        worst = worst_chain(system, ball, close(system.stages, moved.gain, moved.cov), effort)
        status = first_fault(step.status, worst.status)
        return (moved, worst.chain), (worst.cost, worst.scale, status)

    # An empty first step lets one loop body also find the starting policy's worst chain.
    padded = jnp.pad(schedule, (1, 0))
    (last, chain), (costs, scales, statuses) = lax.scan(iterate, (centre, system.chain), padded)

    reply = best_reply(system, chain)
    lower_bound = total_cost(system, reply.values)
    margin = limits.tolerance(chain, double=1e-4, single=1e-4) * scales[-1]
    settled = costs[-1] - lower_bound <= margin
    rose = jnp.diff(costs[len(schedule) // 2 :]).max() > margin / 10
    status = first_fault(
        status,
        ball_status,
        jnp.where(has_failed(worst_of(statuses)), worst_of(statuses), reply.status),
        worst_of(statuses),
        unless(settled | ~rose, Status.CYCLING),
        unless(settled, Status.MAX_STEPS),
    )
    return Alternation(
        status=status,
        steps=jnp.int32(len(schedule)),
        policy=as_policy(system, last.gain, last.cov),
        cost=costs[-1],
        chain=system.at_transitions(chain),
        history=costs[1:],
        lower_bound=lower_bound,
    )
