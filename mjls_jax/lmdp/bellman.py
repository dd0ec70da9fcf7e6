"""Newton's method on the Bellman equation in v, for first-exit and average-cost problems.

This is policy iteration. It never forms the desirability z, so nothing underflows, and the risk
1 is no special case. `solve` and `solve_sparse` differ in how they search the graph, where they
start and how they solve the linear equations.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mjls_jax.lmdp.graph import Mask, spread
from mjls_jax.lmdp.linear import Evaluation
from mjls_jax.lmdp.problems import AverageCost, FirstExit
from mjls_jax.lmdp.transitions import States, Transitions
from mjls_jax.numerics.kernels import Scalar, epsilon_of
from mjls_jax.numerics.status import Status, first_fault, overflow_in, unless

_GROWTH = 30  # the most that one step multiplies the range of κv


class Equations(NamedTuple):
    """v + pin·v[0] = cost + soft mean of v at the `free` states, and v = `fixed` at the rest."""

    passive: Transitions
    cost: States
    kappa: Scalar
    free: Mask
    fixed: States
    passing: Mask  # free states that the closed loop must leave for good
    pin: Scalar

    def values(self, x: States) -> States:
        return jnp.where(self.free, x, self.fixed)

    def residual(self, x: States) -> tuple[States, Transitions]:
        """And its Jacobian's main part: the closed loop among the free states."""
        law = self.passive
        # Differences keep a small cost from vanishing beside a large value.
        ahead, loop = law.soft_mean(law.at_targets(self.values(x)) - law.at_sources(x), self.kappa)
        among = law.at_sources(self.free) & law.at_targets(self.free)
        residual = jnp.where(self.free, self.cost + ahead - self.pin * x[0], -x)
        return residual, law.holding(jnp.where(among, loop.probabilities, 0))


class Iterate(NamedTuple):
    x: States
    residual: States
    matrix: Evaluation
    converged: Bool[Array, ""]
    unbounded: Bool[Array, ""]
    steps: Int[Array, ""]

    def is_open(self, max_steps: Array) -> Bool[Array, ""]:
        hopeful = ~self.unbounded & jnp.isfinite(self.residual).all()
        return ~self.converged & hopeful & (self.steps < max_steps)

    def status(self, equations: Equations) -> Int[Array, ""]:
        cause = jnp.where(equations.pin > 0, int(Status.REDUCIBLE), int(Status.DIVERGES))
        return first_fault(
            jnp.where(self.unbounded, cause, 0).astype(jnp.int32),
            overflow_in(self.residual),
            unless(self.converged, Status.MAX_STEPS),
        )


def exit_equations(
    problem: FirstExit, hops_to: Callable[[Mask, Mask], Array]
) -> tuple[Equations, Int[Array, " S"]]:
    """With each free state's fewest steps to an exit. The other interior states cost ∞."""
    exits = problem.terminal & (problem.final_cost < jnp.inf)
    hops = hops_to(exits, ~problem.terminal & (problem.cost < jnp.inf))
    # From risk 1 on, any chance of an infinite cost is as bad as a certainty.
    doomed = hops_to((hops < 0) & (problem.kappa <= 0), ~problem.terminal) >= 0
    free = (hops > 0) & ~doomed
    cost, fixed = jnp.where(free, problem.cost, 0), jnp.where(exits, problem.final_cost, jnp.inf)
    pin = jnp.zeros_like(problem.risk)
    return Equations(problem.law, cost, problem.kappa, free, fixed, free, pin), hops


def average_equations(problem: AverageCost, closed: Mask) -> Equations:
    free, fixed, pin = (
        jnp.ones_like(closed),
        jnp.zeros_like(problem.cost),
        jnp.ones_like(problem.risk),
    )
    return Equations(problem.law, problem.cost, problem.kappa, free, fixed, ~closed, pin)


def headed_for_exit(equations: Equations, hops: Int[Array, " S"]) -> States:
    """Values so steep that their closed loop takes the fewest steps to an exit."""
    p, kappa, fixed = equations.passive.probabilities, equations.kappa, equations.fixed
    slope = 3 - jnp.log(jnp.where(p > 0, p, 1).min())
    steep = hops * slope + jnp.where(fixed < jnp.inf, kappa * fixed, -jnp.inf).max()
    return jnp.where(equations.free & (kappa != 0), steep / kappa, 0)


@jax.jit
def examine(equations: Equations, x: States, change: States, tol: Scalar, steps: Array) -> Iterate:
    """Judge x, which the last step moved by `change`, and set up the next step."""
    eps, (_, cost, kappa, free, fixed, _, pin) = epsilon_of(x), equations
    residual, loop = equations.residual(x)

    # A residual is a change to the cost for which x is exact.
    unit = jnp.where(pin > 0, jnp.abs(cost - cost.mean()).mean(), jnp.abs(cost))
    exact = jnp.abs(residual) <= tol * unit
    # Where v dwarfs the cost, round-off in v must do. That alone would pass a diverging v.
    given = jnp.maximum(jnp.abs(cost), jnp.where(fixed < jnp.inf, jnp.abs(fixed), 0)).max()
    largest = jnp.maximum(jnp.abs(x).max(), jnp.where(given > 0, given, eps))
    nearby = jnp.abs(x) + jnp.abs(cost) + loop.expect(jnp.abs(x)) + jnp.maximum(pin, eps) * largest
    settled = (jnp.abs(residual) <= 64 * eps * largest) & (jnp.abs(change) <= eps**0.4 * nearby)
    converged = jnp.all(exact | settled | ~free)

    # A policy on the way may never leave some states, which would make the matrix singular.
    damping = jnp.abs(kappa * residual).max() / (_GROWTH * (1 + jnp.ptp(kappa * x)))
    unbounded = _is_unbounded(equations, x, residual, loop, ~converged)
    return Iterate(x, residual, Evaluation(loop, pin, damping), converged, unbounded, steps)


def _is_unbounded(
    equations: Equations, x: States, residual: States, loop: Transitions, wanted: Array
) -> Bool[Array, ""]:
    """Whether staying for ever among some passing states beats leaving them.

    It does if the desirability, cut down to those states, grows at each of them in one backup
    (the Collatz-Wielandt bound).
    """
    _, cost, kappa, free, _, passing, pin = equations
    gains = -kappa * residual
    growth = jnp.where(pin > 0, jnp.where(free & ~passing, gains, -jnp.inf).max(), 0)
    needed = jnp.exp(growth - gains - 8 * epsilon_of(x) * (1 + jnp.abs(kappa * x)))
    possible = wanted & passing.any() & (kappa != 0) & ((pin > 0) | (kappa * cost < 0).any())

    def leaks(gone: Mask) -> Mask:
        return loop.expect((passing & ~gone).astype(x.dtype)) < needed

    gone = spread(leaks, possible & (~passing | leaks(~passing)))
    return possible & (gone < 0).any()
