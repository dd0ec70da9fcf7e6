"""One step on the policy, within an expected KL of the old one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mjls_jax.model.options import (
    Limits,
)
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.rules import EXPLORATORY, NON_NEGATIVE
from mjls_jax.model.values import is_traced, require_type
from mjls_jax.numerics import kernels
from mjls_jax.numerics.dual import DualRoot, Optimiser, solve_dual, with_derivatives
from mjls_jax.numerics.gaussian import narrowing
from mjls_jax.numerics.implicit import smooth_only_if
from mjls_jax.numerics.kernels import inner, matmul, sandwich
from mjls_jax.numerics.loops import run_search
from mjls_jax.numerics.status import Status, first_fault, overflow_in, unless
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
    # A jump may leave any share unspent, and the step is still the one asked for.
    share = tol + kernels.epsilon_of(kl) ** 0.25 if forward is None else jnp.ones_like(tol)
    status = first_fault(status, overflow_in(cost, kl, moved), root.status(kl, epsilon, share))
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
