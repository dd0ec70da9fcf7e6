"""The set of chains that the adversary may choose from."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.model.layout import Part, laid_out
from mjls_jax.model.options import read_number
from mjls_jax.model.rules import NON_NEGATIVE
from mjls_jax.model.values import Numbers
from mjls_jax.numerics.dual import DualRoot, Optimiser, default_steps, solve_dual, with_derivatives
from mjls_jax.numerics.entropy import below_best, kl_divergence, tilt
from mjls_jax.numerics.kernels import divide_or_zero, epsilon_of, squared_distances
from mjls_jax.numerics.status import Status, unless
from mjls_jax.passes.system import Chain, System

Scores = Float[Array, "T Z Z"]  # what each transition is worth to the adversary

_TWIN_DISTANCE = 0.04  # as a fraction of the distance from the nominal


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
    exposed: Bool[Array, "T 1 1"] | None = None  # the steps that may change, if not all

    @jax.jit
    def best(
        self, scores: Scores, guess: Array, tol: Array | float = 0.0, inertia: Array | None = None
    ) -> tuple[Chain, DualRoot]:
        """The chain of greatest Σ chain·scores, which is ∝ nominal·exp(β·scores), and its β.

        `guess` is an earlier β, or 0 for none. The fraction `tol` of the radius may go unspent.
        `inertia` is a further price on each row's KL from the nominal.
        """
        tol = jnp.maximum(lax.stop_gradient(tol), 8 * epsilon_of(scores)).astype(scores.dtype)
        best = functools.partial(_best_tilt, tol=tol, dual=self.dual)
        for _ in self.radius.shape:
            best = jax.vmap(best)
        advantages = self.advantages(scores)
        if self.exposed is not None:
            advantages = jnp.where(self.exposed, advantages, 0)
        return best(self.nominal, advantages, inertia, self.radius, guess)

    def step_from(self, chain: Chain, scores: Scores, guess: Array, price: Array | float) -> Chain:
        """Like `best`, but each row's KL from `chain` has a `price`, relative to the row's worth.

        Both have the same fixed points. But a robust policy often leaves the adversary nearly
        indifferent, with α near 0, and there `best` jumps between corners while this is smooth.
        """
        worth = jnp.sum(chain * jnp.abs(scores), axis=-1, keepdims=True)
        advantages, log_ratio = self.advantages(scores), self.log_ratio(chain)
        # Between identical modes nothing draws a row from the nominal, so nothing may hold it.
        at_rest = (advantages == 0) & (jnp.abs(log_ratio) <= 8 * epsilon_of(chain))
        at_rest = jnp.all(at_rest | (self.nominal == 0), axis=-1, keepdims=True)
        inertia = jnp.where(at_rest, 0, price * lax.stop_gradient(worth))
        return self.best(advantages + inertia * log_ratio, guess, inertia=inertia)[0]

    def pulled_in(self, chain: Chain) -> Chain:
        """A chain in the ball, on the line to the nominal. The KL is convex along that line."""
        chain = chain if self.exposed is None else jnp.where(self.exposed, chain, self.nominal)
        kl = kl_divergence(chain, self.nominal)
        kl = kl if self.radius.ndim else kl.sum(keepdims=True)
        share = jnp.where(kl > self.radius, self.radius / kl, 1)[..., None]
        return self.nominal + share * (chain - self.nominal)

    def worth(self, beta: Array) -> Array:
        """α times the radius: to first order, leaving a share unspent loses that share of this."""
        return divide_or_zero(self.radius, beta).sum()

    def trimmed(self, chain: Chain) -> Chain:
        """The chain with exact zeros for round-off, so that rows it cannot reach are worth 0."""
        return jnp.where(chain > _least_ratio(chain) * self.nominal, chain, 0)

    def log_ratio(self, chain: Chain) -> Scores:
        """The scores whose tilt is this chain, kept finite where it has zeros."""
        ratio = divide_or_zero(chain, self.nominal)
        return jnp.log(jnp.where(ratio > _least_ratio(chain), ratio, _least_ratio(chain)))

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


def admit_ball(
    system: System, budget: Budget, dual: Optimiser = None
) -> tuple[Ball, Int[Array, ""]]:
    (horizon, modes, _), dtype = system.at_transitions(system.chain).shape, system.chain.dtype
    if isinstance(budget, RowBudget):
        radii = budget.expanded({"T": horizon, "Z": modes}).radii.astype(dtype)
        unused = jnp.ones(system.chain.shape[:2], dtype)
        budget = system.from_transitions(jnp.broadcast_to(radii, (horizon, modes)), unused)
    radius, exposed = jnp.asarray(budget, dtype), None
    if system.delay is not None:
        exposed = system.from_transitions(jnp.bool_(True), jnp.zeros((system.horizon, 1, 1), bool))
    status = unless(NON_NEGATIVE.holds(radius), Status.INVALID_BUDGET)
    return Ball(system.chain, radius, dual, exposed), status


def are_twins(a: Float[Array, "i size"], b: Float[Array, "j size"]) -> Bool[Array, "i j"]:
    """Which positions are so close that they belong to one local maximum."""
    return squared_distances(a, b) <= _TWIN_DISTANCE**2 * jnp.sum(a * a, axis=-1, keepdims=True)


def _least_ratio(chain: Chain) -> float:
    return epsilon_of(chain) ** 0.7


def _best_tilt(
    nominal: Array,
    advantages: Array,
    inertia: Array | None,
    radius: Array,
    guess: Array,
    *,
    tol: Array,
    dual: Optimiser,
) -> tuple[Array, DualRoot]:
    """`Ball.best` for the rows that share one radius."""
    spread = lax.stop_gradient(-advantages.min())
    if inertia is not None:
        spread = jnp.maximum(spread, inertia.max())
    unit = divide_or_zero(advantages, spread)
    drag = jnp.zeros_like(spread) if inertia is None else divide_or_zero(inertia, spread)

    def tilted(nominal: Array, unit: Array, beta: Array) -> tuple[Array, Array]:
        chain, kl = tilt(nominal, unit * (beta if inertia is None else beta / (1 + beta * drag)))
        return chain, kl.sum()

    def search(nominal: Array, unit: Array, radius: Array, guess: Array) -> DualRoot:
        mean = jnp.sum(nominal * unit, axis=-1, keepdims=True)
        for_small_radius = jnp.sqrt(2 * radius / jnp.sum(nominal * (unit - mean) ** 2))
        largest = jnp.full_like(radius, 1 / epsilon_of(unit))
        most = -jnp.log(jnp.sum(jnp.where(unit < 0, 0, nominal), axis=-1)).sum()  # at the corner
        guess = jnp.where(guess > 0, guess, jnp.minimum(for_small_radius, 10))
        return solve_dual(
            lambda beta: tilted(nominal, unit, beta)[1],
            radius,
            jnp.where((unit.min() < 0) & (most > radius), guess, largest),
            largest,
            tol=tol,
            max_steps=default_steps(dual),
            optimiser=dual,
        )

    root = search(*lax.stop_gradient((nominal, unit, radius, guess * spread)))
    # With budget to spare, a row without inertia is at a corner, where small changes leave it.
    cornered = root.slack & (root.beta * drag < 1)
    unit = jnp.where(cornered, lax.stop_gradient(unit), unit)
    root = with_derivatives(root, lambda beta: tilted(nominal, unit, beta)[1], radius)
    chain, _ = tilted(nominal, unit, root.beta)
    return chain, root._replace(
        beta=divide_or_zero(root.beta, spread), slack=root.slack | (spread == 0)
    )
