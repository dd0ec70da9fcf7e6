"""The set of chains that the adversary may choose from."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.model.layout import Part, laid_out
from mjls_jax.model.options import read_number
from mjls_jax.model.parts import Numbers
from mjls_jax.model.values import NON_NEGATIVE
from mjls_jax.numerics.dual import DualRoot, Optimiser, default_steps, solve_dual, with_derivatives
from mjls_jax.numerics.entropy import below_best, tilt
from mjls_jax.numerics.kernels import divide_or_zero, epsilon_of, squared_distances
from mjls_jax.numerics.status import Status, unless
from mjls_jax.passes.system import Chain, System

Scores = Float[Array, "T Z Z"]  # what each transition is worth to the adversary

_REACH = 300.0  # in `step_from`, a unit of KL costs this many times less than the scale
_TWIN_DISTANCE = 0.03  # as a fraction of the distance from the nominal


class RowBudget(Part):
    """In place of δ: at every step, row z of the chain may move by a KL of `radii[z]`.

    `radii` is one number, `[Z]` or `[T, Z]`.
    """

    radii: Float[Array, "#T #Z"] = laid_out("T Z", "", NON_NEGATIVE)

    def __init__(self, radii: Numbers) -> None:
        self.radii = self._read("radii", radii)


Budget = Float[Array, ""] | RowBudget


def read_budget(delta: Numbers | RowBudget) -> Budget:
    return delta if isinstance(delta, RowBudget) else read_number("delta", delta)


class Ball(eqx.Module):
    """Chains within a KL `radius` of the nominal: one radius in all, or one for each row."""

    nominal: Chain
    radius: Float[Array, ""] | Float[Array, "T Z"]
    dual: Optimiser = eqx.field(static=True, default=None)

    @jax.jit
    def best(
        self, scores: Scores, guess: Array, tol: Array | float = 0.0, cap: float | None = None
    ) -> tuple[Chain, DualRoot]:
        """The chain of greatest Σ chain·scores, which is ∝ nominal·exp(β·scores), and its β.

        `guess` is an earlier β, or 0 for none. The fraction `tol` of the radius may go unspent.
        β stays below `cap`.
        """
        tol = jnp.maximum(lax.stop_gradient(tol), 8 * epsilon_of(scores)).astype(scores.dtype)
        best = functools.partial(_best_tilt, tol=tol, cap=cap, dual=self.dual)
        for _ in self.radius.shape:
            best = jax.vmap(best)
        return best(self.nominal, self.advantages(scores), self.radius, guess)

    def step_from(self, chain: Chain, scores: Scores, beta: Array, scale: Array) -> Chain:
        """Like `best`, but with a penalty on the KL from `chain`. `scale` is a typical cost.

        Both have the same fixed points. But a robust policy often leaves the adversary nearly
        indifferent, with α near 0, and there `best` jumps between corners while this is smooth.
        """
        rate = divide_or_zero(jnp.full_like(scale, _REACH), lax.stop_gradient(scale))
        advantages = self.advantages(scores)
        # Between identical modes nothing draws the chain from the nominal, or back to it.
        unmoved = jnp.abs(chain - self.nominal).max() <= 8 * epsilon_of(chain)
        pulled = jnp.where(
            unmoved & (advantages.min() == 0), 0, self.log_ratio(chain) + rate * advantages
        )
        return self.best(pulled, divide_or_zero(beta, beta + rate), cap=1.0)[0]

    def log_ratio(self, chain: Chain) -> Scores:
        """The scores whose tilt is this chain, kept finite where it has zeros."""
        floor = float(jnp.finfo(chain.dtype).tiny)
        ratio = divide_or_zero(chain, self.nominal)
        return jnp.log(jnp.where(ratio > floor, ratio, floor))

    def advantages(self, scores: Scores) -> Scores:
        """Scores less the best of their row. Those within round-off of it tie at 0."""
        behind = below_best(scores, self.nominal)
        tied = behind >= -4 * epsilon_of(scores) * jnp.abs(scores)
        return behind - lax.stop_gradient(jnp.where(tied, behind, 0))

    def position(self, chains: Float[Array, "*slots T Z Z"]) -> Float[Array, "*slots size"]:
        """Coordinates about the nominal in which squared distance is locally a KL."""
        roots = jnp.sqrt(jnp.maximum(chains, 0))
        shift = roots - lax.broadcast_to_rank(jnp.sqrt(self.nominal), chains.ndim)
        return shift.reshape(*chains.shape[:-3], -1)


def are_twins(a: Float[Array, "i size"], b: Float[Array, "j size"]) -> Bool[Array, "i j"]:
    """Which positions are so close that they belong to one local maximum."""
    return squared_distances(a, b) <= 2 * _TWIN_DISTANCE**2 * jnp.sum(a * a, axis=-1, keepdims=True)


def _best_tilt(
    nominal: Array,
    advantages: Array,
    radius: Array,
    guess: Array,
    *,
    tol: Array | float,
    cap: Array | float | None,
    dual: Optimiser,
) -> tuple[Array, DualRoot]:
    """`Ball.best` for the rows that share one radius."""
    spread = lax.stop_gradient(-advantages.min())
    unit = divide_or_zero(advantages, spread)

    def kl(nominal: Array, unit: Array, beta: Array) -> Array:
        return tilt(nominal, beta * unit)[1].sum()

    def search(nominal: Array, unit: Array, radius: Array, guess: Array) -> DualRoot:
        mean = jnp.sum(nominal * unit, axis=-1, keepdims=True)
        small_radius = jnp.sqrt(2 * radius / jnp.sum(nominal * (unit - mean) ** 2))
        largest = jnp.full_like(radius, 1 / epsilon_of(unit) if cap is None else cap * spread)
        guess = jnp.where(guess > 0, guess, jnp.minimum(small_radius, 10))
        return solve_dual(
            functools.partial(kl, nominal, unit),
            radius,
            jnp.where(unit.min() < 0, guess, largest),
            largest,
            tol=tol,
            max_steps=default_steps(dual),
            optimiser=dual,
        )

    root = search(*lax.stop_gradient((nominal, unit, radius, guess * spread)))
    if cap is None:
        # With budget to spare each row is at a corner, where small changes leave it.
        unit = jnp.where(root.slack, lax.stop_gradient(unit), unit)
    root = with_derivatives(root, functools.partial(kl, nominal, unit), radius)
    chain = tilt(nominal, root.beta * unit)[0]
    return chain, root._replace(
        beta=divide_or_zero(root.beta, spread), slack=root.slack | (spread == 0)
    )


def admit_ball(
    system: System, budget: Budget, dual: Optimiser = None
) -> tuple[Ball, Int[Array, ""]]:
    radius = budget
    if isinstance(budget, RowBudget):
        radius = budget.expanded(dict(zip("TZ", system.chain.shape, strict=False))).radii
        radius = jnp.broadcast_to(radius, system.chain.shape[:2])
    radius = jnp.asarray(radius, system.chain.dtype)
    return Ball(system.chain, radius, dual), unless(
        NON_NEGATIVE.holds(radius), Status.INVALID_BUDGET
    )
