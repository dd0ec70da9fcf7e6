"""Passes over an endless horizon: the fixed points of the passes over one period."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.model.parts import Cost, Dynamics, Initial
from mjls_jax.model.problem import Problem
from mjls_jax.numerics import kernels
from mjls_jax.numerics.kernels import Scalar, matmul, matvec, solve_general
from mjls_jax.numerics.operators import Operator, Vector, perron_root, rough_perron_root, settle
from mjls_jax.passes.backward import Values, policy_values, total_cost
from mjls_jax.passes.delay import Delay
from mjls_jax.passes.forward import Flow, forward_pass
from mjls_jax.passes.system import Chain, ClosedLoop, System, add_constant, lift, unfold

Forms = Float[Array, "Z N N"]

_MIXING_SQUARINGS = 64


class Stationary(System):
    """One period, repeated for ever: one step, or the two of a delayed mode.

    `terminal` holds a positive diagonal, in whose units values are measured.
    """

    def period(self, terminal: Forms | None = None) -> System:
        return System(*self)._replace(terminal=self.terminal if terminal is None else terminal)

    @property
    def is_averaged(self) -> Bool[Array, ""]:
        """Whether the cost is an average. Undisturbed, an undiscounted total is finite."""
        A, _, noise, Q, _, cross = self.stages
        driven = (noise, A[..., :-1, -1], Q[..., -1, :], cross[..., -1, :])
        return (self.discount == 1) & jnp.stack([jnp.any(term != 0) for term in driven]).any()


class Packing:
    """Symmetric forms as one well-scaled vector, without their constants."""

    def __init__(
        self, system: Stationary, linear_terms: bool = True, moments: bool = False
    ) -> None:
        size, states = system.terminal.shape[-1], system.origin.shape[-1]
        rows, columns = (size - states - 1 + x for x in np.triu_indices(states + linear_terms))
        self.rows, self.columns = rows[rows < size - 1], columns[rows < size - 1]
        self.places = np.full((size, size), len(self.rows))
        order = np.arange(len(self.rows))
        self.places[self.rows, self.columns] = self.places[self.columns, self.rows] = order
        scale = jnp.sqrt(lax.stop_gradient(kernels.diagonal(system.terminal)))
        self.units = (scale[:, self.rows] * scale[:, self.columns]) ** (-1 if moments else 1)

    def pack(self, forms: Forms) -> Vector:
        return (forms[:, self.rows, self.columns] / self.units).ravel()

    def unpack(self, vector: Vector) -> Forms:
        entries = vector.reshape(self.units.shape) * self.units
        return jnp.pad(entries, ((0, 0), (0, 1)))[:, self.places]


def admit_stationary(
    dynamics: Dynamics,
    chain: Array,
    cost: Cost,
    initial: Initial | None,
    discount: Array,
    delay: int,
) -> tuple[Stationary, Int[Array, ""]]:
    """By default the first mode is uniform, and the first state is N(goal, I)."""
    dynamics.refuse_time("dynamics")
    cost.refuse_time("cost")
    if chain.ndim == 3 and len(chain) > 1:
        raise ValueError(f"chain has shape {chain.shape}, but here it may not vary in time.")
    if initial is None:
        goal = cost.goal.reshape(-1, *cost.goal.shape[-1:]).mean(0)
        initial = Initial(goal, 1.0)
    problem, status = Problem(dynamics, chain, cost, initial, 1, discount).admitted()
    system = lift(problem)
    if delay:
        unfolded = unfold(system)
        chain = jnp.stack([system.chain[0], kernels.identity_like(system.chain[0])])
        system = unfolded._replace(
            chain=chain, modes=system.modes, delay=Delay(jnp.zeros(1, jnp.int32))
        )

    weights = jnp.abs(kernels.diagonal(system.stages.Q)).max((0, 1))
    effort = kernels.divide_or_zero(
        jnp.abs(problem.cost.R).max(), jnp.abs(problem.dynamics.B).max() ** 2
    )
    typical = weights[:-1].max() + effort
    weights = jnp.where(weights > 0, weights, jnp.where(typical > 0, typical, 1))
    terminal = jnp.broadcast_to(jnp.diag(lax.stop_gradient(weights)), system.terminal.shape)
    return Stationary(*system._replace(terminal=terminal)), status


def carried(system: Stationary, chain: Chain, loop: ClosedLoop, packing: Packing) -> Operator:
    """What a value is worth one period earlier, with no cost on the way."""
    free = loop._replace(noise=jnp.zeros_like(loop.noise), cost=jnp.zeros_like(loop.cost))
    return lambda v: packing.pack(policy_values(system.period(packing.unpack(v)), chain, free)[0])


def mean_square_radius(
    system: Stationary, chain: Chain, loop: ClosedLoop, rough: bool = False
) -> Scalar:
    """The factor by which discounted second moments grow in a period, in the long run."""
    packing = Packing(system, linear_terms=False)
    root = rough_perron_root if rough else perron_root
    return root(carried(system, chain, loop, packing), packing.pack(system.terminal))


def long_run(chain: Float[Array, "Z Z"]) -> Float[Array, "Z Z"]:
    """The share of time in each mode, from each first mode, for any chain."""

    def square(power: Array, _: None) -> tuple[Array, None]:
        power = matmul(power, power)
        return power / power.sum(-1, keepdims=True), None

    return lax.scan(square, (chain + kernels.identity_like(chain)) / 2, length=_MIXING_SQUARINGS)[0]


def with_constants(
    system: Stationary, chain: Chain, loop: ClosedLoop, forms: Forms
) -> tuple[Forms, Array]:
    """The value whose other terms are `forms`, and the long-run cost of a step from each mode."""
    costs = policy_values(system.period(forms), chain, loop)[0, :, -1, -1]
    shares, discount = long_run(chain[0]), system.weights[-1]
    average = matvec(shares, costs)
    matrix = kernels.identity_like(shares) - discount * chain[0] + shares
    relative = solve_general(matrix, (costs - average)[:, None])[:, 0]
    return add_constant(forms, relative + kernels.divide_or_zero(average, 1 - discount)), average


@policy_values.register
def _(system: Stationary, chain: Chain, loop: ClosedLoop) -> Values:
    """NaN unless the loop is stable, which it is if a positive cost has a positive value."""
    packing, states = Packing(system), system.origin.shape[-1]
    cost = policy_values(system.period(jnp.zeros_like(system.terminal)), chain, loop)[0]
    sources = jnp.stack([packing.pack(cost), packing.pack(system.terminal)])
    forms, test = map(packing.unpack, settle(carried(system, chain, loop, packing), sources))
    stable = kernels.is_definite(test[:, -states - 1 : -1, -states - 1 : -1]).all()
    value = with_constants(system, chain, loop, forms)[0]
    return policy_values(system.period(jnp.where(stable, value, jnp.nan)), chain, loop)


@total_cost.register
def _(system: Stationary, values: Values) -> Scalar:
    average = jnp.sum(system.modes * (values[0] - values[-1])[:, -1, -1])
    cost = jnp.where(system.is_averaged, average, total_cost(system.period(), values))
    return jnp.where(jnp.isnan(cost), jnp.inf, cost)


@forward_pass.register
def _(system: Stationary, chain: Chain, loop: ClosedLoop) -> Flow:
    """The long-run moments or, unless the cost is an average, their discounted sum over time."""
    packing = Packing(system, moments=True)
    discount = system.weights[-1]
    averaged = system.is_averaged
    leaking = kernels.identity_like(chain[0]) - jnp.where(discount < 1, discount, 0) * chain[0]
    visits = solve_general(leaking.T, system.modes[:, None])[:, 0]
    visits = jnp.where(averaged, matvec(long_run(chain[0]).T, system.modes), visits)
    masses = add_constant(jnp.zeros_like(system.terminal), visits)

    def later(moments: Forms) -> Vector:
        return packing.pack(discount * forward_pass(system.period(), chain, loop, moments).final)

    source = later(masses) + jnp.where(averaged, 0, packing.pack(system.start))
    moments = settle(lambda x: later(packing.unpack(x)), source[None])[0]
    return forward_pass(system.period(), chain, loop, masses + packing.unpack(moments))
