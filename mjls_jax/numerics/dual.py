"""The scalar dual behind every "find the α that spends this much KL".

The dual's slope in α is KL(α) − budget. Its root is sought as log KL = log budget in log β,
where β = 1/α: that equation is nearly linear, and β = 0 is the law that spends nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int

from mjls_jax.numerics.implicit import implicit_root, unless_zero, with_rule
from mjls_jax.numerics.kernels import Scalar, divide_or_zero, epsilon_of
from mjls_jax.numerics.loops import VALUES_ONLY, loop_while
from mjls_jax.numerics.status import Status, first_fault, unless

Optimiser: TypeAlias = optax.GradientTransformation | None

_LONGEST_STEP = 12.0  # in log β


class DualRoot(NamedTuple):
    beta: Scalar  # never overspends
    slack: Bool[Array, ""]  # even the largest β leaves budget over
    converged: Bool[Array, ""]
    steps: Int[Array, ""]

    @property
    def alpha(self) -> Scalar:
        alpha = jnp.where(
            self.beta > 0, divide_or_zero(jnp.ones_like(self.beta), self.beta), jnp.inf
        )
        return jnp.where(self.slack, 0, alpha)

    def status(self, spent: Scalar, budget: Scalar, share: Scalar) -> Int[Array, ""]:
        """`STALLED` if over that `share` is unspent: near a pole, KL leaps between two floats."""
        enough = self.slack | (spent >= (1 - share) * budget - epsilon_of(budget))
        return first_fault(unless(self.converged, Status.MAX_STEPS), unless(enough, Status.STALLED))


class _Search(NamedTuple):
    point: Scalar  # all three are log β
    within: Scalar
    beyond: Scalar
    last_move: Scalar
    optimiser_state: Any
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def default_steps(optimiser: Optimiser) -> int:
    return 100 if optimiser is None else 5000


def solve_dual(
    kl: Callable[[Scalar], Scalar],
    budget: Scalar,
    guess: Scalar,
    largest: Scalar,
    *,
    tol: Scalar | float,
    max_steps: Int[Array, ""] | int,
    optimiser: Optimiser = None,
) -> DualRoot:
    """Find β ≤ `largest` with (1 − tol)·budget ≤ kl(β) ≤ budget.

    `kl` rises with β, and may be NaN where β is too large. Steps are Newton's, or the
    optimiser's; one that leaves the bracket found so far is replaced by its midpoint.
    """
    ceiling = jnp.log(largest)

    def excess(point: Scalar) -> Scalar:
        # Aim at the middle of the accepted range, so that round-off cannot overspend.
        return jnp.log(kl(jnp.exp(point)) / budget) + tol / 2

    def advance(search: _Search) -> _Search:
        point = search.point
        value, slope = jax.jvp(excess, (point,), (jnp.ones_like(point),))
        fits = value <= tol / 2
        within = jnp.where(fits, point, search.within)
        beyond = jnp.where(fits, search.beyond, point)

        away = jnp.where(fits, -_LONGEST_STEP, _LONGEST_STEP)
        newton = jnp.where(slope > 0, value / slope, away)
        newton = jnp.clip(jnp.where(jnp.isnan(newton), away, newton), -_LONGEST_STEP, _LONGEST_STEP)
        bracketed = jnp.isfinite(within) & jnp.isfinite(beyond)
        if optimiser is None:
            move, state = -newton, None
            trusted = ~bracketed | (jnp.abs(move) <= 0.75 * search.last_move)
        else:
            move, state = _propose(optimiser, search, excess, value, newton)
            trusted = jnp.bool_(True)

        proposal = jnp.minimum(point + move, ceiling)
        trusted &= (within <= proposal) & (proposal <= beyond)
        fallback = jnp.where(bracketed, (within + beyond) / 2, jnp.minimum(point - newton, ceiling))
        proposal = jnp.where(trusted, proposal, fallback)

        # Where round-off in `kl` exceeds tol, the root is still pinned down to the last bits.
        resolution = 2 * epsilon_of(point) * jnp.maximum(1, jnp.abs(point))
        proposal = jnp.where(fits, proposal, jnp.minimum(proposal, point - resolution))
        pinned = (beyond - within <= 2 * resolution) | (fits & (jnp.abs(newton) <= resolution))
        converged = (fits & (value >= -tol / 2)) | (within >= ceiling) | pinned
        moved = jnp.abs(proposal - point)
        return _Search(proposal, within, beyond, moved, state, converged, search.steps + 1)

    start = jnp.minimum(jnp.log(guess), ceiling)
    infinity = jnp.full_like(start, jnp.inf)
    state = None if optimiser is None else optimiser.init(start)
    nothing_to_find = ~(budget > 0) | jnp.isnan(start)
    search = loop_while(
        lambda search: ~search.converged & (search.steps < max_steps),
        advance,
        _Search(start, -infinity, infinity, infinity, state, nothing_to_find, jnp.int32(0)),
    )
    return DualRoot(
        jnp.exp(search.within), search.within >= ceiling, search.converged, search.steps
    )


def with_derivatives(root: DualRoot, kl: Callable[[Scalar], Scalar], budget: Scalar) -> DualRoot:
    """A root found out of autodiff's sight, made to follow the budget and the inputs of `kl`."""
    if VALUES_ONLY.value:
        return root
    binding = ~root.slack & (budget > 0)

    def residual(log_factor: Scalar) -> Scalar:
        spent = divide_or_zero(kl(root.beta * jnp.exp(log_factor)), budget)
        return jnp.where(binding, spent - 1, log_factor)

    beta = root.beta * jnp.exp(implicit_root(residual, jnp.zeros_like(root.beta)))
    return root._replace(
        beta=jnp.where(budget > 0, beta, _beta_at_zero(jnp.where(budget > 0, 0, budget)))
    )


def _infinite_slope(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    """β starts out as a square root of the budget."""
    return _beta_at_zero(*primals), unless_zero(tangents[0], jnp.inf, primals[0])


_beta_at_zero = with_rule(lambda budget: 0 * budget, _infinite_slope)


def _propose(
    optimiser: optax.GradientTransformation,
    search: _Search,
    excess: Callable[[Scalar], Scalar],
    value: Scalar,
    newton: Scalar,
) -> tuple[Scalar, Any]:
    """The optimiser's step on the squared excess, scaled to unit curvature at this point.

    The scaling lets one learning rate serve problems in any units.
    """
    move, state = optax.with_extra_args_support(optimiser).update(
        newton,
        search.optimiser_state,
        search.point,
        value=newton**2 / 2,
        grad=newton,
        value_fn=lambda point: (excess(point) * newton / value) ** 2 / 2,
    )
    state = jax.tree.map(lambda new, old: new.astype(old.dtype), state, search.optimiser_state)
    return move.astype(newton.dtype), state
