"""The linear equations of policy evaluation, which also give derivatives and stationary laws."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Array, Bool

from mjls_jax.lmdp.transitions import States, Transitions
from mjls_jax.numerics.kernels import Scalar, epsilon_of, solve_general
from mjls_jax.numerics.loops import run_search

LARGEST_IN_LANES = 32

_FIRST_ROUND = 64
_LONGEST_ROUND = 4096
_MOST_ROUNDS = 32


class Evaluation(NamedTuple):
    """The matrix (1 + damping)·I − law, with `pin` added to its first column.

    For an average cost, the pin is 1: it fixes the free constant, so that x[0] is the cost.
    """

    law: Transitions
    pin: Scalar
    damping: Scalar

    def times(self, x: States, transpose: bool = False) -> States:
        if transpose:
            return ((1 + self.damping) * x - self.law.push(x)).at[0].add(self.pin * x.sum())
        return (1 + self.damping) * x - self.law.expect(x) + self.pin * x[0]

    def solve(
        self, rhs: States, transpose: bool = False, power: float = 0.9
    ) -> tuple[States, Array]:
        """The solution, and whether it was found. An iterative one aims at eps to this power."""
        if self.law.targets is None:
            return run_search(lambda: self._solve_dense(rhs, transpose))
        return run_search(lambda: self._iterate(rhs, transpose, power))

    def exactly(self, _: Any, rhs: States, transpose: bool) -> States:
        """The solution, or NaN."""
        solution, found = self.solve(rhs, transpose)
        return jnp.where((rhs == 0).all(), 0, jnp.where(found, solution, jnp.nan))

    def _solve_dense(self, rhs: States, transpose: bool) -> tuple[States, Bool[Array, ""]]:
        identity = jnp.eye(len(rhs), dtype=rhs.dtype)
        matrix = (1 + self.damping) * identity - self.law.probabilities + self.pin * identity[:1]
        solution = solve_dense(matrix.T if transpose else matrix, rhs)
        return solution, jnp.isfinite(solution).all()

    def _iterate(
        self, rhs: States, transpose: bool, power: float
    ) -> tuple[States, Bool[Array, ""]]:
        """BiCGSTAB, which is fast on diffusion, and where it fails plain sweeps, which never do."""
        eps, size = epsilon_of(rhs), jnp.abs(rhs).max()
        rhs = jnp.where(size > 0, rhs / size, 0)

        times = functools.partial(self.times, transpose=transpose)

        def residual(x: States) -> States:
            return rhs - times(x)

        def error(x: States) -> Scalar:
            return jnp.abs(residual(x)).max()

        def play_round(state: tuple[States, Array, Array]) -> tuple[States, Array, Array]:
            x, before, count = state
            length = jnp.minimum(_FIRST_ROUND << jnp.minimum(count, 16), _LONGEST_ROUND)
            trial = x + bicgstab(times, residual(x), tol=eps**0.5, maxiter=length)[0]  # type: ignore[arg-type]
            after = error(trial)
            x = jnp.where(after < before, trial, x)
            sweeps = jnp.where(after < before / 2, 0, 2 * length)
            x = lax.fori_loop(0, sweeps, lambda _, x: x + 0.95 * residual(x), x)
            return x, error(x), count + 1

        def unfinished(state: tuple[States, Array, Array]) -> Bool[Array, ""]:
            x, left, count = state
            return (left > eps**power + 16 * eps * jnp.abs(x).max()) & (count < _MOST_ROUNDS)

        start = (jnp.zeros_like(rhs), jnp.abs(rhs).max(), jnp.int32(0))
        x, left, count = lax.while_loop(unfinished, play_round, start)
        return size * x, jnp.isfinite(left) & (count < _MOST_ROUNDS)


def solve_dense(matrix: Array, rhs: States, pivot: bool = True) -> States:
    """For use inside `run_search`, which keeps LAPACK from batches."""
    if len(rhs) > LARGEST_IN_LANES:
        return jnp.linalg.solve(matrix, rhs)
    return solve_general(matrix, rhs[:, None], pivot)[:, 0]
