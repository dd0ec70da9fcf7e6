"""The three formulations. Each state costs `cost`, and changing the passive law costs its KL."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.lmdp.transitions import Transitions, read_transitions, require_stochastic
from mjls_jax.model.layout import Layout, read_array, refuse_oversize
from mjls_jax.model.rules import BOUNDED_BELOW, FINITE, Rule
from mjls_jax.model.values import Numbers, is_traced, real_array, whole_number
from mjls_jax.numerics.status import Status, first_fault, unless
from mjls_jax.numerics.trees import fields_of, in_precision, with_fields


class Problem(eqx.Module):
    """What the formulations share.

    `passive[x, y]` is P(y | x): a matrix, a SciPy sparse matrix or `Transitions`. `risk` is α. At
    0 the controller is alone. Above 0 a second player opposes it, and below 0 helps it.
    """

    passive: Float[Array, "S S"] | Transitions
    cost: Float[Array, "*T S"]
    risk: Float[Array, ""]

    def _read(self, passive: Any, cost: Numbers, risk: Numbers, terminal: Any = False) -> int:
        law = read_transitions("passive", passive)
        require_stochastic("passive", law, terminal)
        self.passive, self.risk = law.as_given(), read_risk(risk)
        rule = FINITE if isinstance(self, AverageCost) else BOUNDED_BELOW
        self.cost = read_costs("cost", cost, law.size, rule, getattr(self, "horizon", None))
        return law.size

    @property
    def law(self) -> Transitions:
        if isinstance(self.passive, Transitions):
            return self.passive
        return Transitions.dense(self.passive)

    @property
    def kappa(self) -> Float[Array, ""]:
        return 1 - self.risk

    @property
    def ended(self) -> Bool[Array, " S"]:
        """Where control stops."""
        return jnp.zeros(self.law.size, bool)

    def replace(self, **fields: Any) -> Self:
        """A copy with some of the constructor's arguments changed, checked afresh."""
        return type(self)(**(fields_of(self) | fields))

    def admitted(self) -> tuple[Self, Int[Array, ""]]:
        """The problem as solvers need it, and a status that says whether it is valid."""
        floats, rest = eqx.partition(self, eqx.is_inexact_array)
        given = eqx.combine(in_precision(floats), rest)
        law, status = given.law.admitted(given.ended)
        rule = FINITE if isinstance(self, AverageCost) else BOUNDED_BELOW
        valid = rule.holds(given.cost) & rule.holds(getattr(given, "final_cost", given.cost))
        status = first_fault(status, unless(valid & FINITE.holds(given.risk), Status.INVALID_TASK))
        return with_fields(given, passive=law.as_given()), status


class FiniteHorizon(Problem):
    """`horizon` steps, then `final_cost`. `cost` is `[S]` or `[T, S]`; +∞ forbids a state."""

    final_cost: Float[Array, " S"]
    horizon: int = eqx.field(static=True)

    def __init__(
        self, passive: Any, cost: Numbers, final_cost: Numbers, horizon: int, risk: Numbers = 0
    ) -> None:
        self.horizon = whole_number("horizon", horizon)
        size = self._read(passive, cost, risk)
        self.final_cost = read_costs("final_cost", final_cost, size)
        refuse_oversize(3 * self.horizon * size, f"A problem with horizon {self.horizon}")


class FirstExit(Problem):
    """Until the first `terminal` state, which costs `final_cost`. A cost of +∞ forbids a state.

    `terminal` is a boolean mask. Those states' rows of `passive` and entries of `cost` are unused.
    """

    terminal: Bool[Array, " S"]
    final_cost: Float[Array, " S"]

    def __init__(
        self,
        passive: Any,
        cost: Numbers,
        terminal: Numbers,
        final_cost: Numbers = 0,
        risk: Numbers = 0,
    ) -> None:
        law = read_transitions("passive", passive)
        self.terminal = read_mask("terminal", terminal, law.size)
        self._read(law, cost, risk, self.terminal)
        self.final_cost = read_costs("final_cost", final_cost, law.size)

    @property
    def ended(self) -> Bool[Array, " S"]:
        return self.terminal


class AverageCost(Problem):
    """For ever, at the least cost for each step."""

    def __init__(self, passive: Any, cost: Numbers, risk: Numbers = 0) -> None:
        self._read(passive, cost, risk)


def require_problem(problem: Any, *kinds: type) -> None:
    kinds = kinds or (FiniteHorizon, FirstExit, AverageCost)
    if not isinstance(problem, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"problem must be a {wanted}, but is a {type(problem).__name__}.")


def read_risk(risk: Numbers) -> Float[Array, ""]:
    return jnp.asarray(read_array("risk", risk, ""))


def read_costs(
    name: str, cost: Numbers, size: int, rule: Rule = BOUNDED_BELOW, horizon: int | None = None
) -> Array:
    layout, sizes = Layout(("T",) * bool(horizon), ("S",), rule), {"T": horizon or 1, "S": size}
    return layout.read_expanded(name, cost, sizes)


def read_mask(name: str, mask: Numbers, size: int) -> Bool[Array, " S"]:
    mask = real_array(name, mask)
    if mask.shape != (size,) or not (is_traced(mask) or np.isin(mask, (0, 1)).all()):
        raise ValueError(
            f"{name} must be a boolean mask of shape ({size},), not a list of states, but has "
            f"shape {mask.shape} and type {mask.dtype}."
        )
    if not (is_traced(mask) or mask.any()):
        raise ValueError(f"{name} marks no state, but at least one is needed.")
    return jnp.asarray(mask, bool)


def read_ending(terminal: Numbers | None, size: int) -> Bool[Array, " S"]:
    """An optional mask of terminal states."""
    return jnp.zeros(size, bool) if terminal is None else read_mask("terminal", terminal, size)
