"""Policy improvement under a limit on the KL from the old policy (Eich 2021, chapter 2)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mjls_jax.model.options import (
    Function,
    Limits,
    read_dual,
    read_function,
    read_limits,
    read_number,
    read_schedule,
)
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import EXPLORATORY, NON_NEGATIVE, Numbers, is_traced, require_type
from mjls_jax.numerics import kernels
from mjls_jax.numerics.dual import DualRoot, Optimiser, default_steps, solve_dual, with_derivatives
from mjls_jax.numerics.gaussian import narrowing
from mjls_jax.numerics.implicit import smooth_only_if
from mjls_jax.numerics.kernels import inner, matmul, sandwich
from mjls_jax.numerics.loops import run_search
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless, worst_of
from mjls_jax.passes.backward import action_terms, backward_pass
from mjls_jax.passes.forward import forward_pass, second_moments, step_costs
from mjls_jax.passes.system import (
    Chain,
    ClosedLoop,
    Gain,
    System,
    admit_pair,
    as_policy,
    close,
    lift_gain,
    lift_terms,
)

Forward = Callable[[Policy], Any] | None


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


class Gaussian(NamedTuple):
    """A lifted policy, a ~ N(gain·x, root·root'). The root survives long searches in float32."""

    gain: Gain
    root: Float[Array, "T Z m m"]

    @property
    def cov(self) -> Float[Array, "T Z m m"]:
        return matmul(self.root, self.root.mT)


class Step(NamedTuple):
    cost: Float[Array, ""]
    kl: Float[Array, ""]
    alpha: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]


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
    limits = read_limits(tol, default_steps(dual) if max_steps is None else max_steps)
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
    limits = read_limits(tol, default_steps(dual) if max_steps is None else max_steps)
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


def require_exploratory(problem: Problem, policy: Policy) -> None:
    require_type("problem", problem, Problem)
    require_type("policy", policy, Policy)
    if not is_traced(policy.cov):
        cov = jax.device_get(policy.cov)
        # The NaN policy of a failed solve is left for the status to report.
        if not (cov != cov).any():
            EXPLORATORY.enforce("policy.cov", cov)


def admit_centre(
    problem: Problem, policy: Policy, epsilon: Array
) -> tuple[System, Gaussian, Int[Array, ""]]:
    system, policy, status = admit_pair(problem, policy)
    root = matmul(policy.cov, kernels.whitener(policy.cov).mT)
    centre = Gaussian(lift_gain(system, policy), lift_terms(system, root))
    leading = system.chain.shape[:2]
    centre = jax.tree.map(lambda x: jnp.broadcast_to(x, (*leading, *x.shape[2:])), centre)
    status = first_fault(
        status,
        unless(EXPLORATORY.holds(policy.cov), Status.DETERMINISTIC_POLICY),
        unless(NON_NEGATIVE.holds(epsilon), Status.INVALID_BUDGET),
    )
    return system, centre, status


def limited_step(
    system: System,
    chain: Chain,
    centre: Gaussian,
    epsilon: Array,
    limits: Limits,
    dual: Optimiser,
    forward: Forward = None,
) -> tuple[Gaussian, Step]:
    """The best policy against the chain, within an expected KL of epsilon from the centre."""
    epsilon = epsilon.astype(chain.dtype)
    tol = limits.tolerance(chain, double=1e-12, single=1e-5)

    def spent(beta: Array) -> Array:
        return _soft_optimum(system, chain, centre, beta, forward)[2]

    def search() -> DualRoot:
        scale = _cost_of_one_step(system)
        # Below this α the policy's noise costs far less than round-off, and would soon underflow.
        least = jnp.maximum(kernels.epsilon_of(scale) ** 1.5 * scale, kernels.tiny_of(scale))
        return solve_dual(
            spent,
            epsilon,
            1 / scale,
            1 / least,
            tol=tol,
            max_steps=limits.max_steps,
            optimiser=dual,
        )

    root = with_derivatives(run_search(search), spent, epsilon)
    if forward is not None:
        # Where its merges change, the KL jumps. A search that ends on a jump has found no root.
        kl = run_search(lambda: spent(root.beta))
        found = root.slack | (kl >= epsilon * (1 - jnp.sqrt(tol)))
        root = root._replace(beta=smooth_only_if(found, root.beta))
    moved, cost, kl, status = _soft_optimum(system, chain, centre, root.beta, forward)
    status = first_fault(
        status, overflow_in(cost, kl, moved), unless(root.converged, Status.MAX_STEPS)
    )
    return moved, Step(cost, kl, root.alpha, status, root.steps)


def _soft_optimum(
    system: System, chain: Chain, centre: Gaussian, beta: Array, forward: Forward
) -> tuple[Gaussian, Array, Array, Array]:
    """The policy that minimises cost + KL/β, its cost, its KL and the forward pass's status.

    Working in the centre's whitened actions leaves only positive terms, none of size 1/β.
    """

    def soft(current: tuple, expected: Array) -> tuple[ClosedLoop, tuple[Array, ...]]:
        stage, (gain, root), pull = current
        H, N = action_terms(stage, expected)
        precision = pull * sandwich(root.mT, H)
        shrink = kernels.whitener(kernels.identity_like(H) + precision)
        slope = matmul(shrink.mT, matmul(shrink, matmul(root.mT, matmul(H, gain) + N)))
        shift = -pull * slope
        gain += matmul(root, shift)
        # The noise adds only a constant to the value, which no action depends on.
        loop = close(stage, gain)
        return loop._replace(cost=loop.cost - matmul(shift.mT, slope)), (gain, shift, shrink)

    inputs = (system.stages, centre, 2 * beta * system.weights[:-1])
    gain, shift, shrink = backward_pass(system, chain, soft, inputs)[1]
    moved = Gaussian(gain, matmul(centre.root, shrink.mT))
    loop = close(system.stages, gain, moved.cov)
    flow = forward_pass(system, chain, loop)
    visits, status = flow.before, jnp.int32(0)
    if forward is not None:
        other = forward(as_policy(system, gain, moved.cov))
        visits, status = second_moments(system, other.moments)[:-1], other.status

    kl = inner(matmul(shift, visits), shift) + visits[..., -1, -1] * narrowing(shrink)
    return moved, step_costs(system, loop, flow).sum(), kl.sum() / 2, status


def _cost_of_one_step(system: System) -> Float[Array, ""]:
    """The unit of cost. The centre's own cost will not do, as an unstable loop inflates it."""
    weight = jnp.abs(system.stages.Q).mean((0, 1)) + jnp.abs(system.terminal).mean(0)
    spread = jnp.abs(system.start).sum(0) + jnp.abs(system.stages.noise).mean((0, 1))
    return inner(weight, spread)
