"""Control over an endless horizon, for a known chain or the worst fixed one in a ball."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mjls_jax.control.stationary import NEWTON_STEPS, read_model, solve_riccati
from mjls_jax.model.options import Limits, read_count, read_limits
from mjls_jax.model.parts import Cost, Dynamics, Initial
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import read_delay, read_discount
from mjls_jax.model.quadratic import Quadratic
from mjls_jax.model.values import Numbers, require_type
from mjls_jax.numerics.kernels import Scalar
from mjls_jax.numerics.loops import run_search
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, has_failed, overflow_in, unless
from mjls_jax.numerics.trees import take, with_fields
from mjls_jax.passes.backward import policy_values, total_cost
from mjls_jax.passes.stationary import (
    Forms,
    Stationary,
    admit_stationary,
    mean_square_radius,
    with_constants,
)
from mjls_jax.passes.system import (
    Chain,
    Gain,
    add_constant,
    as_policy,
    as_quadratic,
    close,
)
from mjls_jax.robust.ball import RowBudget, admit_ball
from mjls_jax.robust.optimum import POLICY_STEPS
from mjls_jax.robust.peak import Summit, follow_peak
from mjls_jax.robust.search import DEFAULT_STARTS, Effort
from mjls_jax.robust.tie import follow_tie
from mjls_jax.robust.widening import growth_of, widen

Model = tuple[Dynamics, Array, Cost, Initial | None, Array]  # with the chain and the discount


class StationarySolution(Result):
    """The `policy`, and how it does under `chain`: the given one, or the worst found.

    `value(state)[z]` is the cost to go. Undiscounted, it is relative, and `average_cost` is the
    cost of a step; the highest, if that depends on the first mode. Discounted, `average_cost` is
    1 − discount times the value at the goal, in the long-run mix of modes.

    `cost` is what was minimised: the average cost or, if that is discounted or 0 for every stable
    policy, the total from the initial state. `radius` is the discounted `stability_radius`; with a
    budget, the largest found in the ball.
    """

    policy: Policy
    value: Quadratic
    average_cost: Float[Array, ""]
    cost: Float[Array, ""]
    radius: Float[Array, ""]
    chain: Float[Array, "Z Z"]


def solve_stationary(
    dynamics: Dynamics,
    chain: Numbers,
    cost: Cost,
    discount: Numbers = 1.0,
    budget: RowBudget | None = None,
    *,
    mode_delay: int = 0,
    initial: Initial | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    starts: int = DEFAULT_STARTS,
) -> StationarySolution:
    """The best policy that runs for ever. Success means that its radius was found below 1.

    Args:
        dynamics: as in a `Problem`, but constant in time.
        chain: `[Z, Z]`.
        cost: as in a `Problem`, but constant in time. Its `terminal` is unused.
        discount: 1 for the average cost.
        budget: if given, the true chain is fixed but unknown, each row within its KL radius.
        mode_delay: 1 if the policy sees only the previous mode, which then indexes the value too.
        initial: the law that a total `cost` is taken from, on which a robust policy depends; by
            default N(goal, I) in uniform modes.
        tol: the relative accuracy: of the value, 1e-9 or in float32 1e-4; or with a budget, of
            the cost, 1e-7 or 1e-4.
        max_steps: the most Newton steps, 100; or with a budget, steps on the policy, 2000.
        starts: with a budget, the most random starts in each search for the worst chain.
    """
    chain, delay = read_model(dynamics, chain), read_delay(mode_delay)
    require_type("cost", cost, Cost)
    if initial is not None:
        require_type("initial", initial, Initial)
    model = dynamics, chain, cost, initial, read_discount(discount)
    if budget is None:
        limits = read_limits(tol, NEWTON_STEPS if max_steps is None else max_steps)
        return _nominal(model, limits, delay=delay)
    require_type("budget", budget, RowBudget)
    limits = read_limits(tol, POLICY_STEPS if max_steps is None else max_steps)
    return _robust(model, budget, limits, read_count("starts", starts), delay=delay)


@solver("delay", abreast=True)
def _nominal(model: Model, limits: Limits, delay: int) -> StationarySolution:
    system, status = admit_stationary(*model, delay)
    tol = limits.tolerance(system.chain, double=1e-9, single=1e-4)
    forms, gain, outcome, steps = solve_riccati(system, system.chain, tol, limits.max_steps)
    radius = mean_square_radius(system, system.chain, close(system.stages, gain))
    return _report(system, system.chain, gain, forms, radius, first_fault(status, outcome), steps)


def _report(
    system: Stationary,
    chain: Chain,
    gain: Gain,
    forms: Forms,
    radius: Scalar,
    status: Array,
    steps: Array,
) -> StationarySolution:
    loop = close(system.stages, gain)
    forms, averages = with_constants(system, chain, loop, forms)
    values = policy_values(system.period(forms), chain, loop)
    value = take(as_quadratic(system, jnp.stack([forms] * len(values))), 0)
    cost = total_cost(system, values)
    failure = first_fault(unless(radius < 1, Status.UNSTABILISABLE), overflow_in(value, cost))
    status = jnp.where(has_failed(status), status, first_fault(failure, status))
    return StationarySolution(
        status, steps, as_policy(system, gain), value, averages.max(), cost, radius, chain[0]
    )


@solver("delay")
def _robust(
    model: Model, budget: RowBudget, limits: Limits, starts: Array, delay: int
) -> StationarySolution:
    system, status = admit_stationary(*model, delay)
    budget.refuse_time("budget")
    ball, ball_status = admit_ball(system, budget)
    effort = Effort(
        limits.tolerance(ball.nominal, double=1e-7, single=1e-4), limits.max_steps, starts
    )
    found = run_search(lambda: widen(system, ball, effort, first_fault(status, ball_status)))

    tie = follow_tie(system, ball, found.tie)
    loop = close(system.stages, tie.point.gain)
    radius = follow_peak(growth_of, (system, loop), ball, Summit(found.widest, jnp.bool_(False)))[1]
    forms = policy_values(system, tie.chain, loop)[-1]
    forms = add_constant(forms, -forms[:, -1, -1])
    result = _report(system, tie.chain, tie.point.gain, forms, radius, found.status, found.steps)
    average = jnp.where(system.is_averaged, tie.cost, result.average_cost)
    return with_fields(result, cost=tie.cost, average_cost=average)
