"""New tasks as weighted sums of the desirabilities of solved ones."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mjls_jax.lmdp.problems import FiniteHorizon, FirstExit, require_problem
from mjls_jax.lmdp.solution import Solution
from mjls_jax.lmdp.transitions import Transitions
from mjls_jax.model.layout import read_array
from mjls_jax.model.problem import stack
from mjls_jax.model.values import (
    Numbers,
    require_type,
)
from mjls_jax.numerics import kernels
from mjls_jax.numerics.kernels import Scalar
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Status, unless
from mjls_jax.numerics.trees import take, with_fields


class Composition(Solution):
    """The composite's solution, whose closed loop mixes the tasks' by each state's `shares`."""

    shares: Float[Array, "*T S K"]


def compose(solutions: Sequence[Solution] | Solution, weights: Numbers) -> Composition:
    """Solve the task whose final desirability is the weighted sum of the given tasks'.

    Args:
        solutions: of first-exit or finite-horizon tasks that differ in `final_cost` alone: a
            list, or a batch from `vmap`.
        weights: one for each. Some may be negative, while the sum stays positive. At risk 1 they
            weigh the values, and must sum to 1.
    """
    batch = stack(solutions) if isinstance(solutions, list | tuple) else solutions
    require_type("solutions", batch, Solution)
    assert isinstance(batch, Solution)
    require_problem(batch.problem, FiniteHorizon, FirstExit)
    if jnp.ndim(batch.status) != 1:
        raise ValueError("solutions must be a list of solutions, or one batch of them.")
    return _compose(batch, read_array("weights", weights, "K", K=len(batch.status)))


@solver()
def _compose(batch: Solution, weights: Array) -> Composition:
    shared = with_fields(batch.problem, final_cost=None)
    alike = jnp.stack([(leaf == leaf[:1]).all() for leaf in jax.tree.leaves(shared)]).all()
    problem = take(batch.problem, 0)
    value, shares = blend(weights, jnp.moveaxis(batch.value, 0, -1), problem.kappa)
    final = value[-1] if isinstance(problem, FiniteHorizon) else jnp.where(problem.ended, value, 0)
    problem = with_fields(problem, final_cost=final)
    status = unless(
        alike & batch.success.all() & (value > -jnp.inf).all(), Status.INVALID_COMPOSITION
    )
    return Composition(status, jnp.int32(0), value, None, problem, shares)


def blend(weights: Array, values: Float[Array, "... K"], kappa: Scalar) -> tuple[Array, Array]:
    """−log Σ weights·exp(−κ·values) / κ, and each term's share."""
    total = jnp.where(weights.sum() > 0, weights.sum(), 1)
    rows = values.reshape(-1, len(weights))
    # One more term, of desirability 0, makes any weights sum to 1.
    rest = jnp.where(weights.sum() > 0, 0, 1 - weights.sum())
    chances = jnp.broadcast_to(jnp.append(weights / total, rest), (len(rows), len(weights) + 1))
    padded = jnp.pad(rows, ((0, 0), (0, 1)), constant_values=jnp.inf)
    value, shares = Transitions.dense(chances).soft_mean(padded, kappa)
    at_risk_one = jnp.where(jnp.abs(total - 1) <= 64 * kernels.epsilon_of(total), 0, jnp.nan)
    value -= jnp.where(kappa == 0, at_risk_one, jnp.log(total) / jnp.where(kappa == 0, 1, kappa))
    return value.reshape(values.shape[:-1]), shares.probabilities[:, :-1].reshape(values.shape)
