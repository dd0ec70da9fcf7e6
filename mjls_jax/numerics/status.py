"""How a solve ended, and the fields that every result has."""

import dataclasses
import enum
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


class Status(enum.IntEnum):
    """The values of `result.status`.

    From `OVERFLOW` on, the solve failed and its floats are NaN. Below that, they describe a
    feasible answer, though only `SUCCESS` says that it is the one asked for.
    """

    SUCCESS = 0
    MAX_STEPS = 1
    STALLED = 2
    CYCLING = 3
    NOT_POSITIVE = 4
    AMBIGUOUS = 5
    OVERFLOW = 10
    UNBOUNDED = 11
    SINGULAR = 12
    NO_TILT = 13
    DIVERGES = 14
    REDUCIBLE = 15
    UNSTABILISABLE = 16
    DEGENERATE = 17
    INVALID_DYNAMICS = 20
    INVALID_CHAIN = 21
    INVALID_COST = 22
    INVALID_INITIAL = 23
    INVALID_DISCOUNT = 24
    INVALID_POLICY = 25
    DETERMINISTIC_POLICY = 26
    INVALID_BUDGET = 27
    INVALID_MODES = 28
    INVALID_MIXTURE = 29
    INVALID_SENSOR = 30
    INVALID_DATA = 31
    INVALID_TASK = 32
    INVALID_PROPOSAL = 33
    INVALID_COMPOSITION = 34

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.SUCCESS: "success",
    Status.MAX_STEPS: "ran out of steps; this is the best feasible answer so far",
    Status.STALLED: (
        "stalled short of the tolerance; this is the best feasible answer found. More slots, "
        "a larger tol or float64 may help"
    ),
    Status.CYCLING: "the alternation cycles; solve_robust does not need a saddle point",
    Status.NOT_POSITIVE: (
        "the fitted desirability is not positive at every state, and the value is NaN where it is "
        "not; try more bases, or narrower ones"
    ),
    Status.AMBIGUOUS: (
        "the data do not link all the states, so other costs fit as well; see identified"
    ),
    Status.OVERFLOW: (
        "the cost overflowed: the closed loop is unstable, or the system cannot be stabilised"
    ),
    Status.UNBOUNDED: "the cost is unbounded below: R + B'VB has a negative eigenvalue",
    Status.SINGULAR: (
        "R + B'VB is singular to working precision: the best action is not unique, the cost is "
        "unbounded below, or the system cannot be stabilised"
    ),
    Status.NO_TILT: "no tilt exists for this alpha; smallest_alpha gives the value to exceed",
    Status.DIVERGES: "the value diverges: the risk is too high, or a cycle has a negative cost",
    Status.REDUCIBLE: (
        "the chain is reducible, and its average cost depends on the start; solve each class apart"
    ),
    Status.UNSTABILISABLE: (
        "the system cannot be stabilised: no policy was found that is mean-square stable under "
        "the chain, or under every chain in the ball"
    ),
    Status.DEGENERATE: "the data are too few or too alike to determine every mode",
    Status.INVALID_DYNAMICS: "invalid dynamics: they must be finite, and noise a covariance",
    Status.INVALID_CHAIN: "invalid chain: each row must be non-negative and sum to 1",
    Status.INVALID_COST: (
        "invalid cost: it must be finite and symmetric, and not negative definite, because "
        "costs are minimised"
    ),
    Status.INVALID_INITIAL: (
        "invalid initial state: mean must be finite, cov a covariance and modes probabilities; "
        "with mode_delay, mean and cov may not vary by mode"
    ),
    Status.INVALID_DISCOUNT: "invalid discount: it must lie in (0, 1]",
    Status.INVALID_POLICY: "invalid policy: it must be finite, and cov a covariance",
    Status.DETERMINISTIC_POLICY: (
        "a KL step cannot start from a deterministic policy: cov must be positive definite"
    ),
    Status.INVALID_BUDGET: (
        "invalid KL budget: delta, epsilon and radii must be finite and >= 0, and alpha > 0"
    ),
    Status.INVALID_MODES: "invalid modes: a recorded mode is out of range",
    Status.INVALID_MIXTURE: (
        "invalid mixture: weights must be probabilities, means finite and covs covariances"
    ),
    Status.INVALID_SENSOR: "invalid sensor: it must be finite, and noise a covariance",
    Status.INVALID_DATA: "invalid data: they must be finite or missing, and possible in the model",
    Status.INVALID_TASK: "invalid cost or risk: neither may be NaN or -inf",
    Status.INVALID_PROPOSAL: "invalid proposal: it must allow every transition that passive does",
    Status.INVALID_COMPOSITION: (
        "invalid composition: the tasks must be solved and differ in final_cost alone, and the "
        "weighted desirability must be positive"
    ),
}


def unless(fine: Bool[Array, "..."], status: Status) -> Int[Array, ""]:
    """`SUCCESS` if everything is fine, else the given status."""
    return jnp.where(jnp.all(fine), jnp.int32(Status.SUCCESS), jnp.int32(status))


def first_fault(*statuses: Int[Array, ""]) -> Int[Array, ""]:
    """The first status that is not `SUCCESS`. List causes before their effects."""
    fault = statuses[-1]
    for status in reversed(statuses[:-1]):
        fault = jnp.where(status != 0, status, fault)
    return fault


def has_failed(status: Int[Array, "..."]) -> Bool[Array, "..."]:
    return status >= int(Status.OVERFLOW)


def worst_of(statuses: Int[Array, " steps"]) -> Int[Array, ""]:
    """The first failure in a sequence of solves or, if none failed, any shortfall."""
    failed = has_failed(statuses)
    return jnp.where(failed.any(), statuses[jnp.argmax(failed)], statuses.max())


def overflow_in(*trees: Any) -> Int[Array, ""]:
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)]
    return unless(jnp.stack(finite), Status.OVERFLOW)


class Result(eqx.Module):
    """What every solver reports: how it ended (a `Status` code) and after how many steps."""

    status: Int[Array, ""]
    steps: Int[Array, ""]

    @property
    def success(self) -> Bool[Array, ""]:
        return self.status == int(Status.SUCCESS)

    @property
    def message(self) -> str:
        """The status in words; for a batch, how many members ended each way."""
        codes, counts = np.unique(np.asarray(self.status), return_counts=True)
        if np.ndim(self.status) == 0:
            return Status(codes[0]).message
        return " | ".join(
            f"{count} x {Status(code).message}" for code, count in zip(codes, counts, strict=True)
        )

    def __repr__(self) -> str:
        def show(name: str) -> str:
            value = getattr(self, name)
            if isinstance(value, jax.core.Tracer) or not eqx.is_array(value):
                return eqx.tree_pformat(value, width=200)
            if name == "status" and np.isin(value, list(Status)).all():
                return repr(self.message)
            return f"{value:.6g}" if value.ndim == 0 else eqx.tree_pformat(value)

        lines = [f"  {field.name}={show(field.name)},\n" for field in dataclasses.fields(self)]
        return f"{type(self).__name__}(\n{''.join(lines)})"
