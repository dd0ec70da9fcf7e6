"""Improving a parametric policy by its natural gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mjls_jax.lmdp.problems import (
    AverageCost,
    require_problem,
)
from mjls_jax.lmdp.solving import solve, stationary_law
from mjls_jax.lmdp.transitions import States, Transitions
from mjls_jax.model.layout import Layout, read_array, refuse_oversize
from mjls_jax.model.options import read_positive
from mjls_jax.model.values import Numbers, whole_number
from mjls_jax.numerics.kernels import Scalar, divide_or_zero, matmul, matvec
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless, worst_of
from mjls_jax.numerics.trees import take, with_fields


class NaturalGradient(Result):
    """The last `parameters`, their `policy`, its `average_cost`, and that cost's two gradients.

    `history` holds the average cost before each step.
    """

    parameters: Float[Array, " F"]
    policy: Any
    average_cost: Float[Array, ""]
    gradient: Float[Array, " F"]
    natural_gradient: Float[Array, " F"]
    history: Float[Array, " iterations"]


def natural_gradient(
    problem: AverageCost,
    features: Numbers,
    parameters: Numbers = 0,
    iterations: int = 0,
    rate: Numbers = 1.0,
) -> NaturalGradient:
    """Descend the average cost of the policy ∝ P·exp(−features @ parameters), at risk 0.

    With no `iterations` it only evaluates. With complete features, rate 1 is policy iteration.

    Args:
        problem: an average-cost problem, whose `risk` must be 0.
        features: `[S, F]`.
        parameters: `[F]`, to start from.
        iterations: how many steps to take. It is static.
        rate: the fraction of the natural gradient that a step takes.
    """
    require_problem(problem, AverageCost)
    if not isinstance(problem.risk, jax.core.Tracer) and problem.risk != 0:
        raise ValueError(f"problem.risk is {problem.risk}, but the natural gradient needs risk 0.")
    features = read_features(features, problem.law.size)
    parameters = Layout((), ("F",)).read_expanded("parameters", parameters, {"F": len(features.T)})
    iterations, rate = whole_number("iterations", iterations, least=0), read_positive("rate", rate)
    refuse_oversize(problem.law.probabilities.size + 8 * features.size + iterations, "This descent")
    return _natural_gradient(problem, features, parameters, rate, iterations=iterations)


def read_features(features: Numbers, size: int) -> Float[Array, "S F"]:
    return read_array("features", features, "S F", S=size)


class _Slopes(NamedTuple):
    parameters: Float[Array, " F"]
    average_cost: Scalar
    gradient: Float[Array, " F"]
    natural: Float[Array, " F"]
    status: Int[Array, ""]


@solver("iterations")
def _natural_gradient(
    problem: AverageCost, features: Array, parameters: Array, rate: Scalar, iterations: int
) -> NaturalGradient:
    problem, status = problem.admitted()

    def step(parameters: Array, _: None) -> tuple[Array, _Slopes]:
        slopes = _slopes_at(problem, features, parameters)
        return parameters - rate * slopes.natural, slopes

    _, path = lax.scan(step, parameters, length=iterations + 1)
    last = take(path, -1)
    return NaturalGradient(
        status=first_fault(
            status,
            unless(problem.risk == 0, Status.INVALID_TASK),
            worst_of(path.status),
            overflow_in(path.natural),
        ),
        steps=jnp.int32(iterations),
        parameters=last.parameters,
        policy=_shifted(problem.law, matvec(features, last.parameters))[1].as_given(),
        average_cost=last.average_cost,
        gradient=last.gradient,
        natural_gradient=last.natural,
        history=path.average_cost[:-1],
    )


def _shifted(law: Transitions, shift: States) -> tuple[States, Transitions]:
    """Each state's KL from the law to the policy ∝ law·exp(−shift), and that policy."""
    soft, policy = law.soft_mean(law.at_targets(shift), jnp.ones_like(shift[0]))
    return soft - policy.expect(shift), policy


def _slopes_at(problem: AverageCost, features: Array, parameters: Array) -> _Slopes:
    (kl, policy), one = (
        _shifted(problem.law, matvec(features, parameters)),
        jnp.ones_like(problem.risk),
    )
    # At risk 1 the value is the plain expected cost, here with the policy's KL in it.
    held = solve(with_fields(problem, passive=policy.as_given(), cost=problem.cost + kl, risk=one))
    assert held.average_cost is not None
    weights = stationary_law(policy)

    # The covariance of the next state's features and value, given this state.
    both = jnp.concatenate([features, held.value[:, None]], axis=1)
    both -= matvec(both.T, weights)[None]
    second, ahead = matmul(both.T, weights[:, None] * both), lax.map(policy.expect, both.T)
    cov = second - matmul(ahead, weights[:, None] * ahead.T)

    fisher, scale = cov[:-1, :-1], divide_or_zero(one, jnp.sqrt(jnp.diagonal(second)[:-1]))
    gradient = matvec(fisher, parameters) - cov[:-1, -1]
    inverse = jnp.linalg.pinv(scale[:, None] * fisher * scale[None], hermitian=True)
    natural = scale * matvec(inverse, scale * gradient)
    return _Slopes(parameters, held.average_cost, gradient, natural, held.status)
