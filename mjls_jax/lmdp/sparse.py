"""Solving on the host, with SciPy's graph searches and sparse factorisations."""

import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from mjls_jax.lmdp import bellman
from mjls_jax.lmdp.bellman import Equations, Iterate
from mjls_jax.lmdp.problems import AverageCost, FiniteHorizon, FirstExit, Problem, require_problem
from mjls_jax.lmdp.solution import Solution
from mjls_jax.lmdp.solving import MAX_STEPS, solution_of, solve, tolerance
from mjls_jax.model.options import Limits, read_limits
from mjls_jax.model.values import refuse_tracers
from mjls_jax.numerics.solver import blank_failure
from mjls_jax.numerics.status import Status, first_fault, unless

_WIDEST_FRONT = 4.5  # times the root of the size; a planar grid's search has none wider
_HALF_RANGE = 600  # of the exponents of float64, with a margin
_MOST_BLOCKS = 2**14
_SWEEPS_PER_FACTORISATION = 40
_SORTED_SWEEPS = 2


def solve_sparse(
    problem: Problem, *, tol: float | None = None, max_steps: int = MAX_STEPS
) -> Solution:
    """As `solve`, for up to millions of states. The result holds NumPy arrays, in float64.

    It runs on the host, so it cannot be traced, batched or differentiated.
    """
    require_problem(problem)
    refuse_tracers("solve_sparse", problem, " Use solve there.")
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        if isinstance(problem, FiniteHorizon):
            return jax.device_get(solve(problem))
        return jax.device_get(_solve(problem, read_limits(tol, max_steps)))


def distances_to(weights: sparse.csr_array, goals: np.ndarray, **options: Any) -> np.ndarray:
    if not len(goals):
        return np.full(weights.shape[0], np.inf)
    return csgraph.dijkstra(weights.T, indices=goals, min_only=True, **options)


def _solve(problem: Problem, limits: Limits) -> Solution:
    problem, status = jax.jit(Problem.admitted)(problem)
    passive, tol = problem.law.to_scipy(), tolerance(limits, problem.cost)
    if isinstance(problem, FirstExit):
        equations, hops = bellman.exit_equations(problem, functools.partial(_hops_to, passive))
    else:
        assert isinstance(problem, AverageCost)
        closed, alone = _closed_class(passive)
        equations = bellman.average_equations(problem, jnp.asarray(closed))
        status = first_fault(status, unless(jnp.bool_(alone), Status.REDUCIBLE))
        hops = _hops_to(passive, np.arange(len(closed)) == closed.argmax(), equations.free)
    # LU factors hold about the square of the widest front of a breadth-first search.
    front = np.bincount(np.asarray(hops).clip(0))[1:].max(initial=0)
    direct = front <= max(_WIDEST_FRONT * len(hops) ** 0.5, 400)

    start = np.zeros(passive.shape[0])
    if isinstance(problem, FirstExit) and status == 0 and problem.kappa != 0:
        start = _start(equations, passive, np.asarray(hops), direct)
    now = bellman.examine(equations, start, start + np.inf, tol, jnp.int32(0))
    while status == 0 and now.is_open(limits.max_steps):
        change = _factorised_step(now) if direct else _iterated_step(now)
        now = bellman.examine(equations, now.x + change, change, tol, now.steps + 1)
    status = first_fault(status, now.status(equations))
    return eqx.filter_jit(blank_failure)(solution_of(problem, equations, now.x, status, now.steps))


def _hops_to(passive: sparse.csr_array, goals: Any, through: Any) -> Any:
    goals, kept = np.flatnonzero(goals), passive
    if len(goals):
        kept = sparse.diags_array(np.asarray(through, float)) @ passive
    hops = distances_to(kept, goals, unweighted=True)
    return jnp.asarray(np.where(hops < np.inf, hops, -1).astype(np.int32))


def _closed_class(passive: sparse.csr_array) -> tuple[np.ndarray, bool]:
    count, labels = csgraph.connected_components(passive, connection="strong")
    sources, targets = labels[np.array(passive.nonzero())]
    closed = np.setdiff1d(np.arange(count), sources[sources != targets])
    return labels == closed[0], len(closed) == 1


@jax.jit
def _iterated_step(now: Iterate) -> Any:
    return now.matrix.solve(now.residual, power=0.4)[0]


def _factorised_step(now: Iterate) -> np.ndarray:
    law, pin, damping = now.matrix
    matrix = (1 + float(damping)) * sparse.eye_array(law.size) - law.to_scipy()
    if pin:
        matrix += sparse.csr_array(np.ones((law.size, 1))) @ sparse.eye_array(1, law.size)
    return _factorised(matrix, np.asarray(now.residual), dominant=not pin)


def _factorised(matrix: Any, rhs: np.ndarray, dominant: bool) -> np.ndarray:
    """Without pivots, an M-matrix keeps the relative accuracy of tiny entries, and fills less."""
    options = {
        "permc_spec": "MMD_AT_PLUS_A",
        "diag_pivot_thresh": 0,
        "options": {"SymmetricMode": True},
    }
    try:
        return linalg.splu(matrix.tocsc(), **(options if dominant else {})).solve(rhs)
    except RuntimeError:  # exactly singular
        return np.full_like(rhs, np.nan)


def _start(
    equations: Equations, passive: sparse.csr_array, hops: np.ndarray, direct: bool
) -> np.ndarray:
    """Sweeps down from the best paths' values, then if need be the linear equation in z.

    Both work on V = κv among the free states, and one more that stands for all the exits.
    """
    cost, kappa, free, fixed = jax.device_get(equations[1:5])
    start, size = np.zeros(len(free)), free.sum()
    if not size:
        return start
    final = np.where(fixed < np.inf, kappa * np.nan_to_num(fixed, posinf=0), np.inf)
    rows = passive[free]
    cost = kappa * cost[free]
    exits = np.maximum(
        rows @ np.exp(final.min() - final), np.finfo(float).tiny * (rows @ (final < np.inf) > 0)
    )
    steps = sparse.hstack([rows[:, free], sparse.csr_array(exits[:, None])], format="csr")
    steps.resize(size + 1, size + 1)
    sources = np.repeat(np.arange(size), np.diff(steps.indptr[:-1]))
    steps.data = cost[sources] - np.log(steps.data)

    paths = sparse.csr_array((steps.data.clip(0), steps.indices, steps.indptr), steps.shape)
    V = distances_to(paths, np.array([size]))  # an upper bound, which sweeps lower
    if not _sweep(steps, V, hops[free]) and direct:
        # z is solved for as a multiple of exp(−scale), which must lie within float64's range of it.
        scale = np.maximum(V - _HALF_RANGE, 0 if cost.min() >= 0 else -np.inf)
        scale[-1] = 0
        with np.errstate(over="ignore"):
            steps.data = np.exp(scale[sources] - steps.data - scale[steps.indices])
        y = _factorised(
            sparse.eye_array(size + 1) - steps, np.eye(1, size + 1, size)[0], dominant=True
        )
        if np.all((y > 1e-290) & (y < np.inf)):
            V = scale - np.log(y)
    start[free] = (V[:-1] + final.min()) / kappa
    return start


def _sweep(steps: sparse.csr_array, V: np.ndarray, hops: np.ndarray) -> bool:
    """Gauss-Seidel in place, a block of states at a time, while it promises to converge."""
    last = np.inf
    for count in range(_SWEEPS_PER_FACTORISATION):
        before, left = V.copy(), _SWEEPS_PER_FACTORISATION - count
        if count < _SORTED_SWEEPS:  # outwards from the exits, and then by rising value
            blocks = list(_blocks(steps, np.argsort(V[:-1] if count else hops)))
        for states, weights, targets, starts, lengths in blocks:
            totals = weights + V[targets]
            least = np.minimum.reduceat(totals, starts)
            V[states] = least - np.log(
                np.add.reduceat(np.exp(least.repeat(lengths) - totals), starts)
            )
        change, goal = np.abs(V - before).max(), 4 * np.finfo(float).eps * (1 + np.abs(V).max())
        if change <= goal:
            return True
        if count >= _SORTED_SWEEPS and change * min(change / last, 1) ** left > goal:
            break
        last = change
    return False


def _blocks(steps: sparse.csr_array, order: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Runs of states none of which needs an earlier one of the run, with their rows.

    Past a budget, runs get longer, and some of their states wait a sweep for news.
    """
    places, ordered = np.append(np.argsort(order), -1), steps[order]
    lengths, needs = np.diff(ordered.indptr), places[ordered.indices]
    needs[needs >= np.arange(len(lengths)).repeat(lengths)] = -1
    latest = np.maximum.accumulate(np.maximum.reduceat(needs, ordered.indptr[:-1]))
    first, count = 0, 0
    while first < len(lengths):
        least = 1 + (count > _MOST_BLOCKS) * (len(lengths) // _MOST_BLOCKS)
        end = min(max(int(latest.searchsorted(first)), first + least), len(lengths))
        own, starts = slice(*ordered.indptr[[first, end]]), ordered.indptr[first:end]
        rows = ordered.data[own], ordered.indices[own], starts - starts[0], lengths[first:end]
        yield order[first:end], *rows
        first, count = end, count + 1
