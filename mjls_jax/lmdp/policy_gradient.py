"""Improving a parametric policy by its natural gradient."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.lmdp.problems import (
    AverageCost,
    require_problem,
)
from mjls_jax.lmdp.solving import solve, stationary_law
from mjls_jax.model.layout import Layout, refuse_oversize
from mjls_jax.model.options import read_positive
from mjls_jax.model.values import Numbers, whole_number
from mjls_jax.numerics.kernels import Scalar, divide_or_zero, matmul, matvec
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless, worst_of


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
    layout, sizes = Layout((), ("F",)), {"F": features.shape[1]}
    parameters = layout.expand("parameters", layout.read("parameters", parameters, sizes), sizes)
    iterations, rate = whole_number("iterations", iterations, least=0), read_positive("rate", rate)
    refuse_oversize(problem.law.probabilities.size + 8 * features.size + iterations, "This descent")
    return _natural_gradient(problem, features, parameters, rate, iterations=iterations)


def read_features(features: Numbers, size: int) -> Float[Array, "S F"]:
    return Layout((), ("S", "F"), takes_scalar=False).read("features", features, {"S": size})


@solver("iterations")
def _natural_gradient(
    problem: AverageCost, features: Array, parameters: Array, rate: Scalar, iterations: int
) -> NaturalGradient:
    problem, status = problem.admitted()
    law, one = problem.law, jnp.ones_like(problem.risk)

    def step(parameters: Array, _: None) -> tuple[Array, tuple]:
        shift = matvec(features, parameters)
        soft, policy = law.soft_mean(law.at_targets(shift), one)
        # At risk 1 the value is the plain expected cost, here with the policy's KL in it.
        fields = (policy.as_given(), problem.cost + soft - policy.expect(shift), one)
        held = solve(eqx.tree_at(lambda p: (p.passive, p.cost, p.risk), problem, fields))
        weights = stationary_law(policy)

        both = jnp.concatenate([features, held.value[:, None]], axis=1)
        both -= matvec(both.T, weights)[None]
        ahead = lax.map(policy.expect, both.T)
        cov = matmul(both.T, weights[:, None] * both) - matmul(ahead, weights[:, None] * ahead.T)
        fisher = cov[:-1, :-1]
        unit = jnp.sqrt(jnp.diagonal(matmul(both.T, weights[:, None] * both))[:-1])
        gradient, inverse = matvec(fisher, parameters) - cov[:-1, -1], divide_or_zero(one, unit)
        scaled = jnp.linalg.pinv(inverse[:, None] * fisher * inverse[None], hermitian=True)
        natural = inverse * matvec(scaled, inverse * gradient)
        return parameters - rate * natural, (
            parameters,
            held.average_cost,
            gradient,
            natural,
            held.status,
        )

    path, costs, gradients, naturals, statuses = lax.scan(step, parameters, length=iterations + 1)[
        1
    ]
    policy = law.soft_mean(law.at_targets(matvec(features, path[-1])), one)[1].as_given()
    status = first_fault(
        status,
        unless(problem.risk == 0, Status.INVALID_TASK),
        worst_of(statuses),
        overflow_in(naturals),
    )
    return NaturalGradient(
        status,
        jnp.int32(iterations),
        path[-1],
        policy,
        costs[-1],
        gradients[-1],
        naturals[-1],
        costs[:-1],
    )
