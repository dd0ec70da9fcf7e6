"""Policy improvement under a limit on the KL from the old policy (Eich 2021, chapter 2)."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.control.limited import admit_centre, limited_step, require_exploratory
from mjls_jax.model.options import (
    Function,
    Limits,
    read_dual,
    read_dual_limits,
    read_function,
    read_number,
    read_schedule,
)
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import Numbers
from mjls_jax.numerics.dual import Optimiser
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, first_fault, worst_of
from mjls_jax.passes.system import (
    as_policy,
)


class PolicyStep(Result):
    """`kl` is what the step spent, and `alpha` the cost that a further unit of KL would save."""

    policy: Policy
    cost: Float[Array, ""]
    kl: Float[Array, ""]
    alpha: Float[Array, ""]


class GuidedSearch(Result):
    """`history`, `kl` and `alpha` hold each iteration's cost, spent KL and multiplier."""

    policy: Policy
    cost: Float[Array, ""]
    history: Float[Array, " iterations"]
    kl: Float[Array, " iterations"]
    alpha: Float[Array, " iterations"]


def policy_step(
    problem: Problem,
    policy: Policy,
    epsilon: Numbers,
    dual: Optimiser = None,
    *,
    forward: Callable[[Problem, Policy], Any] | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> PolicyStep:
    """The policy of least cost within an expected KL of `epsilon` from the given one.

    The KL is summed over the horizon, undiscounted, under the new policy's own states.

    Args:
        problem: the problem.
        policy: the centre of the step. Its `cov` must be positive definite.
        epsilon: the KL to spend. Some is left only if the cost cannot fall any further.
        dual: an optax optimiser for the multiplier α, in place of Newton's method.
        forward: another forward pass, under whose states the KL is measured: a function of a
            problem and a policy whose result has `moments`, such as
            `functools.partial(mixtures.forecast, components=4, alpha=10.0)`. `cost` stays exact.
        tol: the fraction of `epsilon` that may go unspent; 1e-12, or 1e-5 in float32.
        max_steps: the most steps on α; 100, or 5000 for an optimiser.
    """
    require_exploratory(problem, policy)
    limits = read_dual_limits(tol, max_steps, dual)
    epsilon, other = read_number("epsilon", epsilon), _read_forward(forward, problem)
    return _policy_step(problem, policy, epsilon, limits, other, dual=read_dual(dual))


def guided_search(
    problem: Problem,
    policy: Policy,
    epsilon: Numbers,
    iterations: int,
    dual: Optimiser = None,
    *,
    forward: Callable[[Problem, Policy], Any] | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> GuidedSearch:
    """Repeat `policy_step`, which approaches the policy of `solve`.

    `epsilon` is one number, or one for each iteration. `iterations` is static under `jit`.
    Success means that every step was solved; `history` shows whether the cost has levelled off.
    The other arguments are those of `policy_step`.
    """
    require_exploratory(problem, policy)
    limits = read_dual_limits(tol, max_steps, dual)
    schedule, other = read_schedule(epsilon, iterations), _read_forward(forward, problem)
    return _guided_search(problem, policy, schedule, limits, other, dual=read_dual(dual))


def _read_forward(forward: Any, problem: Problem) -> Function | None:
    if forward is not None and problem.mode_delay:
        raise ValueError("Another forward pass needs a problem without mode_delay.")
    return None if forward is None else read_function("forward", forward)


@solver("dual", abreast=True)
def _policy_step(
    problem: Problem,
    policy: Policy,
    epsilon: Array,
    limits: Limits,
    forward: Function | None,
    dual: Optimiser,
) -> PolicyStep:
    system, centre, status = admit_centre(problem, policy, epsilon)
    states = forward and functools.partial(forward, problem)
    moved, step = limited_step(system, system.chain, centre, epsilon, limits, dual, states)
    return PolicyStep(
        status=first_fault(status, step.status),
        steps=step.steps,
        policy=as_policy(system, moved.gain, moved.cov),
        cost=step.cost,
        kl=step.kl,
        alpha=step.alpha,
    )


@solver("dual", abreast=True)
def _guided_search(
    problem: Problem,
    policy: Policy,
    schedule: Array,
    limits: Limits,
    forward: Function | None,
    dual: Optimiser,
) -> GuidedSearch:
    system, centre, status = admit_centre(problem, policy, schedule)
    states = forward and functools.partial(forward, problem)
    iterate = functools.partial(
        limited_step, system, system.chain, limits=limits, dual=dual, forward=states
    )
    moved, steps = lax.scan(iterate, centre, schedule)
    return GuidedSearch(
        status=first_fault(status, worst_of(steps.status)),
        steps=jnp.int32(len(schedule)),
        policy=as_policy(system, moved.gain, moved.cov),
        cost=steps.cost[-1],
        history=steps.cost,
        kl=steps.kl,
        alpha=steps.alpha,
    )
