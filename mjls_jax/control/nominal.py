"""The optimal policy for a known chain: the coupled Riccati recursion."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.quadratic import Quadratic
from mjls_jax.model.values import require_type
from mjls_jax.numerics import kernels
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless
from mjls_jax.passes.backward import Values, action_terms, backward_pass, total_cost
from mjls_jax.passes.system import (
    Chain,
    ClosedLoop,
    Gain,
    Stage,
    System,
    admit,
    as_policy,
    as_quadratic,
    close,
)


class Solution(Result):
    policy: Policy
    cost: Float[Array, ""]
    value: Quadratic


class Reply(NamedTuple):
    """The best gains against one chain."""

    gain: Gain
    values: Values
    status: Int[Array, ""]


def solve(problem: Problem) -> Solution:
    """The deterministic policy of least expected cost, with that cost and its value function."""
    require_type("problem", problem, Problem)
    return _solve(problem)


@solver(abreast=True)
def _solve(problem: Problem) -> Solution:
    system, status = admit(problem)
    reply = best_reply(system, system.chain)
    policy, value = as_policy(system, reply.gain), as_quadratic(system, reply.values)
    cost = total_cost(system, reply.values)
    status = first_fault(status, reply.status, overflow_in(cost, policy.offset, value.constant))
    return Solution(status, jnp.int32(problem.horizon), policy, cost, value)


@functools.singledispatch
def best_reply(system: System, chain: Chain) -> Reply:
    def greedy(stage: Stage, expected: Array) -> tuple[ClosedLoop, tuple[Array, ...]]:
        H, N = action_terms(stage, expected)
        gain = -kernels.solve_definite(H, N)
        return close(stage, gain), (gain, H, _round_off(stage, expected))

    values, (gain, H, round_off) = backward_pass(system, chain, greedy, system.stages)
    return Reply(gain, values, _diagnose(H, round_off))


def _round_off(stage: Stage, expected: Array) -> Float[Array, "Z m"]:
    """How much of the diagonal of H may be round-off."""
    stage, expected = lax.stop_gradient((stage, expected))
    terms = kernels.matvec(stage.B.mT**2, jnp.abs(kernels.diagonal(expected)))
    return 4 * kernels.epsilon_of(expected) * (terms + jnp.abs(kernels.diagonal(stage.R)))


def _diagnose(H: Float[Array, "T Z m m"], round_off: Float[Array, "T Z m"]) -> Int[Array, ""]:
    """Why the recursion broke down, judged where it first did: all before that is garbage."""
    clear = kernels.is_definite(kernels.add_diagonal(H, -round_off)).all(-1)
    last = len(H) - 1 - jnp.argmin(clear[::-1])
    lenient = kernels.add_diagonal(H[last], round_off[last] + kernels.tiny_of(H))
    return first_fault(
        overflow_in(lenient),
        unless(kernels.is_definite(lenient), Status.UNBOUNDED),
        unless(clear, Status.SINGULAR),
    )
