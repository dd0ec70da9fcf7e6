"""The value recursion. Evaluation and every kind of optimisation differ only in the action rule."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.numerics.kernels import inner, matmul, mix, sandwich, symmetrise
from mjls_jax.numerics.loops import scan_time
from mjls_jax.numerics.trees import prepend
from mjls_jax.passes.system import Chain, ClosedLoop, Stage, System, add_constant

Values = Float[Array, "T+1 Z N N"]  # the cost to go is x'Vx, discounted to its own step

# Takes one step's inputs and the value expected after it; closes the loop and keeps a record.
ActionRule = Callable[[Any, Float[Array, "Z N N"]], tuple[ClosedLoop, Any]]


def value_before(loop: ClosedLoop, expected: Float[Array, "... N N"]) -> Float[Array, "... N N"]:
    earlier = loop.cost + sandwich(loop.F.mT, expected)
    return add_constant(symmetrise(earlier), inner(loop.noise, expected))


def backward_pass(
    system: System, chain: Chain, rule: ActionRule, inputs: Any
) -> tuple[Values, Any]:
    def step(value: Array, current: tuple[Array, Any]) -> tuple[Array, tuple[Array, Any]]:
        transition, stage_inputs = current
        expected = mix(transition, value)
        loop, record = rule(stage_inputs, expected)
        earlier = value_before(loop, expected)
        chex.assert_equal_shape([earlier, value])
        return earlier, (value, record)

    first, (later, records) = scan_time(
        step, system.terminal, (system.discount * chain, inputs), system.horizon, reverse=True
    )
    return prepend(first, later), records


@functools.singledispatch
def policy_values(system: System, chain: Chain, loop: ClosedLoop) -> Values:
    """The value of a loop that is closed already."""
    return backward_pass(system, chain, lambda loop, _: (loop, None), loop)[0]


def lookahead_values(system: System, loop: ClosedLoop, steps: int) -> Values:
    """The cost of each step and of at most `steps` after it."""
    if steps >= system.horizon:
        return policy_values(system, system.chain, loop)

    def deepen(values: Values, _: None) -> tuple[Values, None]:
        expected = jax.vmap(mix)(system.discount * system.chain, values[1:])
        return system.with_terminal(value_before(loop, expected)), None

    return lax.scan(deepen, system.with_terminal(loop.cost), length=steps)[0]


def action_terms(stage: Stage, expected: Array) -> tuple[Array, Array]:
    """H and N, where the cost to go depends on the action through a'Ha + 2 a'Nx."""
    reach = matmul(stage.B.mT, expected)
    return stage.R + matmul(reach, stage.B), stage.cross.mT + matmul(reach, stage.A)


@functools.singledispatch
def total_cost(system: System, values: Values) -> Float[Array, ""]:
    return inner(system.start, values[0]).sum()
