"""Z-learning: a value from transitions, one at a time."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mjls_jax.lmdp.problems import (
    FirstExit,
    read_costs,
    read_mask,
    read_risk,
    require_problem,
)
from mjls_jax.lmdp.sampling import draw
from mjls_jax.lmdp.transitions import States, Transitions, soft_mean
from mjls_jax.model.indices import in_range, read_index
from mjls_jax.model.options import read_count
from mjls_jax.model.rules import FINITE
from mjls_jax.model.values import Numbers, real_array
from mjls_jax.numerics.kernels import Scalar
from mjls_jax.numerics.solver import never, solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless
from mjls_jax.numerics.trees import select

_PATIENCE = 10  # visits after which a state's learning rate has halved


class Learnt(Result):
    """The estimated `value`, and each state's `visits`. A state never visited keeps the value 0."""

    value: Float[Array, " S"]
    visits: Int[Array, " S"]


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
    sources = read_index("states", states, size)
    targets = read_index("next_states", next_states, size)
    if sources.shape != targets.shape:
        raise ValueError(f"next_states has shape {targets.shape}, but states has {sources.shape}.")
    return sources.ravel(), targets.ravel()


def _updated(learnt: tuple[States, Array], state: Array, target: Scalar, kappa: Scalar) -> tuple:
    """z ← (1 − rate)·z + rate·target, in the log domain."""
    value, visits = learnt
    visits = visits.at[state].add(1)  # first, or XLA copies the whole array to keep the old count
    rate = _PATIENCE / (_PATIENCE - 1 + visits[state].astype(value.dtype))
    mixed = soft_mean(jnp.stack([1 - rate, rate]), jnp.stack([value[state], target]), kappa)
    return value.at[state].set(mixed), visits


def _unlearnt(terminal: Array, final_cost: States) -> tuple[States, Array]:
    return jnp.where(terminal, final_cost, 0), jnp.zeros(len(terminal), jnp.int32)


@solver("greedy", differentiable=never)
def _z_learning(key: Array, problem: FirstExit, steps: Array, greedy: bool) -> Learnt:
    problem, status = problem.admitted()
    law = problem.law
    kappa = problem.kappa
    interior = jnp.flatnonzero(~problem.terminal, size=problem.law.size)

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

    # Under vmap, a count that differs by member would copy every array at each step.
    start = _unlearnt(problem.terminal, problem.final_cost)
    learnt, _ = lax.fori_loop(jnp.int32(0), steps, step, (start, jnp.int32(0)))
    value, visits = select(problem.terminal.all(), start, learnt)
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
