"""Solving in pure JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.lmdp import bellman, graph
from mjls_jax.lmdp.bellman import Equations, Iterate
from mjls_jax.lmdp.linear import LARGEST_IN_LANES, Evaluation, solve_dense
from mjls_jax.lmdp.problems import AverageCost, FiniteHorizon, FirstExit, Problem, require_problem
from mjls_jax.lmdp.solution import Solution
from mjls_jax.lmdp.transitions import States, Transitions, read_transitions, require_stochastic
from mjls_jax.model.options import Limits, read_limits
from mjls_jax.numerics.implicit import implicit_root
from mjls_jax.numerics.kernels import Scalar, matvec, tiny_of
from mjls_jax.numerics.loops import run_search, scan_time
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Status, first_fault, unless
from mjls_jax.numerics.trees import prepend

MAX_STEPS = 200


def solve(problem: Problem, *, tol: float | None = None, max_steps: int = MAX_STEPS) -> Solution:
    """The value of a `FiniteHorizon`, `FirstExit` or `AverageCost` problem, and so its policies.

    Args:
        problem: the problem. A sparse one stays sparse, and is solved iteratively.
        tol: the largest Bellman residual, as a fraction of the state's cost; 1e-10, or 1e-5 in
            float32. Where round-off in the value is larger than that, it is the limit instead.
        max_steps: the most Newton steps.
    """
    require_problem(problem)
    small = problem.law.targets is None and problem.law.size <= LARGEST_IN_LANES
    return (_solve_abreast if small else _solve_in_turn)(problem, read_limits(tol, max_steps))


def tolerance(limits: Limits, like: Array) -> Scalar:
    return limits.tolerance(like, double=1e-10, single=1e-5)


def solution_of(
    problem: Problem, equations: Equations, x: States, status: Array, steps: Array
) -> Solution:
    if isinstance(problem, AverageCost):
        return Solution(status, steps, x - x.mean(), x[0], problem)
    return Solution(status, steps, equations.values(x), None, problem)


def _solve(problem: Problem, limits: Limits) -> Solution:
    problem, status = problem.admitted()
    if isinstance(problem, FiniteHorizon):
        return _backward(problem, status)
    law = lax.stop_gradient(problem.law)
    if isinstance(problem, FirstExit):
        equations, hops = bellman.exit_equations(problem, functools.partial(graph.hops_to, law))
        start = run_search(lambda: _start(equations, hops))
    else:
        assert isinstance(problem, AverageCost)
        closed, alone = graph.closed_class(law)
        equations, start = bellman.average_equations(problem, closed), jnp.zeros_like(problem.cost)
        status = first_fault(status, unless(alone, Status.REDUCIBLE))
    tol, max_steps = tolerance(limits, start), jnp.where(status == 0, limits.max_steps, 0)

    def step(now: Iterate) -> Iterate:
        change = now.matrix.solve(now.residual, power=0.4)[0]
        return bellman.examine(equations, now.x + change, change, tol, now.steps + 1)

    def search() -> Iterate:
        first = bellman.examine(equations, start, start + jnp.inf, tol, jnp.int32(0))
        return lax.while_loop(lambda now: now.is_open(max_steps), step, first)

    last = run_search(search)
    inverse = jax.tree_util.Partial(Evaluation.exactly, last.matrix._replace(damping=0 * tol))
    x = implicit_root(lambda x: -equations.residual(x)[0], last.x, inverse=inverse)
    status = first_fault(status, last.status(equations))
    return solution_of(problem, equations, x, status, last.steps)


_solve_abreast, _solve_in_turn = solver(abreast=True)(_solve), solver()(_solve)


def _backward(problem: FiniteHorizon, status: Array) -> Solution:
    law = problem.law

    def step(ahead: States, cost: States) -> tuple[States, States]:
        value = cost + law.soft_mean(law.at_targets(ahead), problem.kappa)[0]
        return jnp.where(jnp.isposinf(value), jnp.inf, value), ahead

    # Stored, each step's factors would take as much memory as its policy.
    step = jax.checkpoint(step, prevent_cse=False)
    first, later = scan_time(step, problem.final_cost, problem.cost, problem.horizon, reverse=True)
    value = prepend(first, later)
    status = first_fault(status, unless(value > -jnp.inf, Status.OVERFLOW))
    return Solution(status, jnp.int32(problem.horizon), value, None, problem)


def _start(equations: Equations, hops: Array) -> States:
    """The linear equation in z settles a dense problem at once, unless z is out of range."""
    passive, cost, kappa, free, fixed, *_ = equations
    otherwise = bellman.headed_for_exit(equations, hops)
    if passive.targets is not None:
        return otherwise
    final = jnp.where(fixed < jnp.inf, kappa * fixed, jnp.inf)
    G = jnp.where(free, jnp.exp(-kappa * cost), 0)[:, None] * passive.probabilities
    matrix = jnp.eye(len(G), dtype=G.dtype) - jnp.where(free[None], G, 0)
    z = solve_dense(matrix, matvec(G, jnp.exp(final.min() - final)), pivot=False)
    usable = jnp.all(~free | ((z > tiny_of(z) ** 1.8) & (z < jnp.inf))) & (kappa != 0)
    return jnp.where(usable & free, (final.min() - jnp.log(z)) / kappa, otherwise)


def stationary_law(chain: Any) -> Float[Array, " S"]:
    """The long-run law of a chain, such as a `closed_loop`, in any form that `passive` takes.

    With several closed classes there is no single one: that raises, or gives NaN if traced.
    """
    law = read_transitions("chain", chain)
    require_stochastic("chain", law)
    weights, alone = _stationary_law(law)
    if not isinstance(alone, jax.core.Tracer) and not alone:
        raise ValueError(
            "chain has several closed classes, so its long-run law depends on the start."
        )
    return weights


@jax.jit
def _stationary_law(law: Transitions) -> tuple[States, Array]:
    law, status = law.admitted()
    closed, alone = graph.closed_class(lax.stop_gradient(law))
    first = jnp.eye(1, law.size, dtype=law.probabilities.dtype)[0]
    matrix = Evaluation(law, first[0], 0 * first[0])
    weights = lax.custom_linear_solve(
        functools.partial(matrix.times, transpose=True),
        first,
        functools.partial(matrix.exactly, transpose=True),
        functools.partial(matrix.exactly, transpose=False),
    )
    weights -= lax.stop_gradient(jnp.where(closed, jnp.minimum(weights, 0), weights))  # round-off
    return jnp.where(alone & (status == 0), weights, jnp.nan), alone
