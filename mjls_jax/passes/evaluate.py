"""The exact cost of a given policy."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.quadratic import Quadratic
from mjls_jax.model.values import Numbers, require_type
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, first_fault, overflow_in
from mjls_jax.passes.backward import policy_values
from mjls_jax.passes.forward import Moments, centred_pass
from mjls_jax.passes.recorded import following, modes_status, read_modes
from mjls_jax.passes.system import admit_pair, as_quadratic, close_policy


class Evaluation(Result):
    """`step_costs` are discounted and sum to `cost`. `value` is the cost to go from each step."""

    cost: Float[Array, ""]
    step_costs: Float[Array, " T+1"]
    value: Quadratic
    moments: Moments


def evaluate(problem: Problem, policy: Policy, modes: Numbers | None = None) -> Evaluation:
    """The policy's expected cost, value function and state moments, without sampling.

    Args:
        problem: the problem, whose chain gives the modes.
        policy: any policy of matching sizes.
        modes: a recorded sequence of T + 1 modes to follow instead, even one that the chain
            rules out. With T modes, the chain gives the last.
    """
    require_type("problem", problem, Problem)
    require_type("policy", policy, Policy)
    return _evaluate(problem, policy, None if modes is None else read_modes(problem, modes))


@solver(abreast=True)
def _evaluate(problem: Problem, policy: Policy, modes: Array | None) -> Evaluation:
    system, policy, status = admit_pair(problem, policy)
    if modes is not None:
        system, status = following(system, modes), first_fault(status, modes_status(system, modes))
    loop = close_policy(system, policy)
    moments, costs = centred_pass(system, loop)
    value = as_quadratic(system, policy_values(system, system.chain, loop))
    status = first_fault(status, overflow_in(costs.sum(), moments, value))
    return Evaluation(status, jnp.int32(problem.horizon), costs.sum(), costs, value, moments)
