"""Learning a value from transitions, and improving a policy by its natural gradient."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mjls_jax.lmdp.problems import (
    AverageCost,
    FirstExit,
    read_costs,
    read_mask,
    read_risk,
    require_problem,
)
from mjls_jax.lmdp.sampling import draw
from mjls_jax.lmdp.solving import solve, stationary_law
from mjls_jax.lmdp.transitions import States, Transitions, soft_mean
from mjls_jax.model.indices import in_range, read_index
from mjls_jax.model.layout import Layout, refuse_oversize
from mjls_jax.model.options import read_count, read_positive
from mjls_jax.model.values import FINITE, Numbers, real_array, whole_number
from mjls_jax.numerics.kernels import Scalar, divide_or_zero, matmul, matvec
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless, worst_of

_PATIENCE = 10  # visits after which a state's learning rate has halved


class Learnt(Result):
    """The estimated `value`, and each state's `visits`. A state never visited keeps the value 0."""

    value: Float[Array, " S"]
    visits: Int[Array, " S"]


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


def z_learning(key: PRNGKeyArray, problem: FirstExit, steps: int, greedy: bool = False) -> Learnt:
    """Learn the value along one simulated walk, which starts afresh at each exit.

    The walk is passive or, if `greedy`, follows the current estimate, which learns much faster.
    """
    require_problem(problem, FirstExit)
    return _z_learning(key, problem, read_count("steps", steps), greedy=bool(greedy))


def z_learning_from(
    states: Numbers,
    next_states: Numbers,
    cost: Numbers,
    terminal: Numbers,
    final_cost: Numbers = 0,
    risk: Numbers = 0,
) -> Learnt:
    """Learn the value from recorded passive transitions, in their order, with no model."""
    size = real_array("terminal", terminal).size
    pairs, terminal = read_pairs(states, next_states, size), read_mask("terminal", terminal, size)
    costs = (
        read_costs("cost", cost, size, FINITE),
        read_costs("final_cost", final_cost, size, FINITE),
    )
    return _z_learning_from(pairs, *costs, terminal, 1 - read_risk(risk))


def read_pairs(states: Numbers, next_states: Numbers, size: int) -> tuple[Array, Array]:
    sources, targets = (
        read_index("states", states, size),
        read_index("next_states", next_states, size),
    )
    if sources.shape != targets.shape:
        raise ValueError(f"next_states has shape {targets.shape}, but states has {sources.shape}.")
    return sources.ravel(), targets.ravel()


def _updated(learnt: tuple[States, Array], state: Array, target: Scalar, kappa: Scalar) -> tuple:
    """z ← (1 − rate)·z + rate·target, in the log domain."""
    value, visits = learnt
    rate = _PATIENCE / (_PATIENCE + visits[state].astype(value.dtype))
    mixed = soft_mean(jnp.stack([1 - rate, rate]), jnp.stack([value[state], target]), kappa)
    return value.at[state].set(mixed), visits.at[state].add(1)


def _unlearnt(terminal: Array, final_cost: States) -> tuple[States, Array]:
    return jnp.where(terminal, final_cost, 0), jnp.zeros(len(terminal), jnp.int32)


@solver("greedy", differentiable=lambda result: result.steps < 0)
def _z_learning(key: Array, problem: FirstExit, steps: Array, greedy: bool) -> Learnt:
    problem, status = problem.admitted()
    law, kappa, interior = (
        problem.law,
        problem.kappa,
        jnp.flatnonzero(~problem.terminal, size=problem.law.size),
    )

    def step(count: Array, walk: tuple) -> tuple:
        (value, visits), state = walk
        restart, move = jax.random.uniform(jax.random.fold_in(key, count), (2,), kappa.dtype)
        fresh = interior[(restart * jnp.sum(~problem.terminal)).astype(jnp.int32)]
        # Restarts also keep a walk from staying for ever where no exit can be reached.
        stopped = (
            problem.terminal[state] | jnp.isposinf(value[state]) | (count % (4 * law.size) == 0)
        )
        state = jnp.where(stopped, fresh, state).astype(jnp.int32)
        targets, probabilities = law.row(state)
        row = Transitions.dense(probabilities[None])
        ahead, shifted = row.soft_mean(value[targets][None], kappa)
        later = targets[draw(move, shifted if greedy else row, jnp.int32(0))[0]]
        # Under the greedy law, the importance ratio turns the sampled target into the exact one.
        target = problem.cost[state] + (ahead[0] if greedy else value[later])
        return _updated((value, visits), state, target, kappa), later

    start = _unlearnt(problem.terminal, problem.final_cost), jnp.int32(0)
    (value, visits), _ = lax.fori_loop(
        jnp.int32(0), jnp.where(problem.terminal.all(), 0, steps), step, start
    )
    return Learnt(
        first_fault(status, unless(value > -jnp.inf, Status.OVERFLOW)), steps, value, visits
    )


@solver()
def _z_learning_from(
    pairs: tuple[Array, Array], cost: States, final_cost: States, terminal: Array, kappa: Scalar
) -> Learnt:
    def step(learnt: tuple, pair: Array) -> tuple[tuple, None]:
        state, later = pair
        place = jnp.where(terminal[state], len(cost), state)  # past the end, nothing is set
        return _updated(learnt, place, cost[state] + learnt[0][later], kappa), None

    both = jnp.stack(pairs, axis=-1)
    value, visits = lax.scan(step, _unlearnt(terminal, final_cost), both.astype(jnp.int32))[0]
    status = first_fault(unless(in_range(both, len(cost)), Status.INVALID_DATA), overflow_in(value))
    return Learnt(status, jnp.int32(len(both)), value, visits)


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
        fisher, unit = (
            cov[:-1, :-1],
            jnp.sqrt(jnp.diagonal(matmul(both.T, weights[:, None] * both))[:-1]),
        )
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
