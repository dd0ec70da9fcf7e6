"""What a solve gives."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mjls_jax.lmdp.problems import FiniteHorizon, Problem
from mjls_jax.lmdp.transitions import States, Transitions
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.numerics.status import Result


class Solution(Result):
    """`value` is the cost to go: `[S]`, or `[T + 1, S]` over a finite horizon.

    It is ∞ where an infinite cost cannot be avoided. For an `AverageCost` problem it is relative,
    with mean 0, and `average_cost` is the cost of a step.

    The three laws are worked out when read, in the form that `passive` has, with a leading time
    axis over a finite horizon. At terminal states and those of infinite value they are passive.
    """

    value: Float[Array, "*T S"]
    average_cost: Float[Array, ""] | None
    problem: Problem

    @property
    def policy(self) -> Any:
        """The controller's shift of the passive law, ∝ P·exp(−v)."""
        return self._law(1, 0)

    @property
    def adversary(self) -> Any:
        """The second player's shift of the passive law, ∝ P·exp(risk·v)."""
        return self._law(0, 1)

    @property
    def closed_loop(self) -> Any:
        """The law under both shifts. At risk 0 it is `policy`."""
        return self._law(1, 1)

    def _law(self, controller: int, opponent: int) -> Any:
        steps = getattr(self.problem, "horizon", 1)
        refuse_oversize(2 * steps * math.prod(self.problem.law.probabilities.shape), "This law")
        if not isinstance(self.value, np.ndarray):
            return _shifted(self.problem, self.value, controller, opponent).as_given()
        with jax.enable_x64(self.value.dtype == np.float64), jax.ensure_compile_time_eval():
            return jax.device_get(
                _shifted(self.problem, self.value, controller, opponent)
            ).as_given()


@jax.jit
def _shifted(problem: Problem, value: Array, controller: Array, opponent: Array) -> Transitions:
    if problem.risk.ndim:
        return jax.vmap(_shifted, (0, 0, None, None))(problem, value, controller, opponent)
    law, kappa = problem.law, controller - opponent * problem.risk

    def shift(now: States, ahead: States) -> Transitions:
        # A player who seeks costs takes an infinite one if it can.
        endless = jnp.isposinf(ahead)
        tempted = law.at_sources((kappa <= 0) & law.leads_into(endless))
        only_endless = law.at_targets(jnp.where(endless | (kappa == 0), 0, jnp.inf))
        taken = law.soft_mean(only_endless, jnp.ones_like(kappa))[1].probabilities
        shifted = law.soft_mean(law.at_targets(ahead), kappa)[1].probabilities
        shifted = jnp.where(tempted, taken, shifted)
        idle = law.at_sources(problem.ended | jnp.isposinf(now))
        return law.holding(jnp.where(idle, law.probabilities, shifted))

    if isinstance(problem, FiniteHorizon):
        return jax.vmap(shift)(value[:-1], value[1:])
    return shift(value, value)
