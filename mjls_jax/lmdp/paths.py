"""Deterministic problems as linearly solvable ones, by a soft minimum over the actions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.sparse import csgraph

from mjls_jax.lmdp.problems import FirstExit
from mjls_jax.lmdp.sparse import distances_to, solve_sparse
from mjls_jax.lmdp.transitions import Transitions
from mjls_jax.model.indices import read_index
from mjls_jax.model.layout import read_array, require_shape
from mjls_jax.model.options import read_positive
from mjls_jax.model.rules import BOUNDED_BELOW
from mjls_jax.model.values import Numbers, is_traced, real_array, refuse_tracers
from mjls_jax.numerics.entropy import log_normalise
from mjls_jax.numerics.status import Result

_ACCURACY = 1e-6  # of default distances, absolute and as a fraction of the lightest edge


class Paths(Result):
    """Each node's `distance` to the goals, ∞ if it has no path, and its law over next nodes."""

    distance: Float[np.ndarray, " S"]
    policy: sparse.csr_array


def embed(successors: Numbers, costs: Numbers, sharpness: Numbers) -> tuple[Transitions, Any]:
    """The `passive` law and the `cost` of the soft version of a deterministic problem.

    Action a takes state x to `successors[x, a]` at `costs[x, a]`, which is ∞ if x lacks it. A
    solution's `value / sharpness` rises to the hard optimum as the sharpness grows, and its
    `policy.probabilities[x, a]` is the action's. Multiply a final cost by the sharpness too.
    """
    costs = read_array("costs", costs, "S A", BOUNDED_BELOW)
    present, sharpness = costs < np.inf, read_positive("sharpness", sharpness)
    log_law, log_total = log_normalise(
        jnp.where(present, -sharpness * jnp.where(present, costs, 0), -jnp.inf)
    )
    least = np.log(np.finfo(costs.dtype).tiny) + 2
    lost = present & (log_law < least)
    if not is_traced(lost) and lost.any():
        raise ValueError(
            f"sharpness times the gap between the costs of state {int(lost.any(1).argmax())} "
            f"passes {-least:.0f}, so an action would underflow in {costs.dtype}. Lower the "
            "sharpness, or use shortest_paths."
        )
    # A state without actions stays where it is, at an infinite cost.
    stuck = ~present.any(1, keepdims=True)
    law = jnp.where(lost, jnp.nan, jnp.where(stuck, 1 / costs.shape[1], jnp.exp(log_law)))
    require_shape("successors", np.shape(successors), "S A", S=len(costs), A=costs.shape[1])
    targets = jnp.where(stuck, np.arange(len(costs))[:, None], real_array("successors", successors))
    return Transitions(targets, law), -log_total


def shortest_paths(weights: Any, goals: Numbers, sharpness: float | None = None) -> Paths:
    """Soft shortest paths: the distance is −log Σ exp(−sharpness·length) / sharpness over paths.

    Args:
        weights: `[i, j]` is the length of the edge from i to j, read as `scipy.sparse.csgraph`
            reads it. None may be negative.
        goals: a node, a list of nodes or a boolean mask.
        sharpness: by default so large that distances are within 1e-6 of the hard ones. If it is
            too small, the sum over cycles diverges, which the status says.
    """
    refuse_tracers("shortest_paths", (weights, goals, sharpness))
    graph = _read_graph(weights)
    size, lengths = graph.shape[0], np.diff(graph.indptr)
    goals = real_array("goals", goals)
    if goals.dtype == bool:
        require_shape("goals", goals.shape, "S", S=size)
        goals = np.flatnonzero(goals)
    goals = np.unique(read_index("goals", goals, size))

    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        entropy = np.log(2 * max(lengths.max(), 1))
        if sharpness is None:
            sharpness = (
                size * entropy / (_ACCURACY * graph.data.min(where=graph.data > 0, initial=1))
            )
        sharpness = float(read_positive("sharpness", sharpness))
        graph.data[graph.data == 0] = entropy / sharpness  # or a free cycle would diverge

        # Lengths beyond the hard distance give the same policy, and underflow only if negligible.
        hard, sources = distances_to(graph, goals), np.repeat(np.arange(size), lengths)
        usable = hard[graph.indices] < np.inf
        excess = (hard[graph.indices] + graph.data)[usable] - hard[sources[usable]]
        places = sources[usable], graph.indices[usable]
        shares = sparse.csr_array((np.exp(-sharpness * excess.clip(0)), places), graph.shape)
        totals = shares.sum(1)
        ended = (totals == 0) | np.isin(np.arange(size), goals)
        totals[ended] = 1
        passive = sparse.diags_array(~ended / totals) @ shares
        found = solve_sparse(FirstExit(passive, -np.log(totals), ended))
    return Paths(found.status, found.steps, hard + found.value / sharpness, found.policy.to_scipy())


def _read_graph(weights: Any) -> sparse.csr_array:
    weights = weights if sparse.issparse(weights) else real_array("weights", weights)
    require_shape("weights", weights.shape, "S S")
    if not sparse.issparse(weights):
        weights = csgraph.csgraph_from_dense(weights)
    if weights.dtype.kind == "c":
        raise ValueError("weights is complex, but must be real.")
    graph = sparse.csr_array(weights, dtype=float, copy=True)
    if not (graph.data >= 0).all():
        edges, place = graph.tocoo(), np.argmin(graph.data >= 0)
        raise ValueError(
            f"weights[{edges.row[place]}, {edges.col[place]}] is {edges.data[place]:.6g}, but must "
            "not be negative or NaN."
        )
    return graph
