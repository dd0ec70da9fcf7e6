"""A problem in the coordinates that the passes use.

With x = [s − origin; 1], offsets and linear costs become entries of N × N matrices, N = n + 1.
The origin follows the goal, so a set point far from zero costs no precision.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.quadratic import Quadratic
from mjls_jax.numerics.kernels import inner, matmul, matvec, mix, outer, sandwich, symmetrise
from mjls_jax.numerics.status import first_fault
from mjls_jax.numerics.trees import in_precision
from mjls_jax.passes.delay import Delay, with_action

Chain = Float[Array, "T Z Z"]
Gain = Float[Array, "T Z m N"]


class Stage(NamedTuple):
    """x' = A x + B a + N(0, noise), at the cost x'Qx + a'Ra + 2 x'·cross·a."""

    A: Float[Array, "*#T #Z N N"]
    B: Float[Array, "*#T #Z N m"]
    noise: Float[Array, "*#T #Z N N"]
    Q: Float[Array, "*#T #Z N N"]
    R: Float[Array, "*#T #Z m m"]
    cross: Float[Array, "*#T #Z N m"]


class ClosedLoop(NamedTuple):
    """x' = F x + N(0, noise), at the expected cost x'·cost·x."""

    F: Float[Array, "*#T #Z N N"]
    noise: Float[Array, "*#T #Z N N"]
    cost: Float[Array, "*#T #Z N N"]


class System(NamedTuple):
    stages: Stage
    chain: Chain
    terminal: Float[Array, "Z N N"]
    modes: Float[Array, " Z"]
    mean: Float[Array, "Z N"]
    cov: Float[Array, "Z N N"]
    discount: Float[Array, ""]
    origin: Float[Array, "#T+1 1 n"]  # of the problem's own states and steps
    delay: Delay | None = None  # if set, the rest is unfolded

    @property
    def horizon(self) -> int:
        return len(self.chain)

    @property
    def start(self) -> Float[Array, "Z N N"]:
        """E[x x'·1(mode)] at the first step."""
        return self.modes[:, None, None] * (self.cov + outer(self.mean, self.mean))

    @property
    def weights(self) -> Float[Array, " T+1"]:
        """What a unit of cost at each step adds to the total."""
        return self.discount ** jnp.arange(self.horizon + 1, dtype=self.discount.dtype)

    def at_states(self, path: Array) -> Array:
        """From an entry for each of this system's states, those for the problem's own."""
        return path if self.delay is None else jnp.concatenate([path[1::2], path[-1:]])

    def at_transitions(self, rows: Array) -> Array:
        """The same for each step of the chain. One number passes as it is."""
        return rows if self.delay is None or rows.ndim == 0 else rows[self.delay.places]

    def from_transitions(self, rows: Array, rest: Array) -> Array:
        """The inverse, with `rest` at the other steps."""
        return rows if self.delay is None else rest.at[self.delay.places].set(rows)

    def with_terminal(self, running: Float[Array, "#T #Z N N"]) -> Float[Array, "T+1 Z N N"]:
        running = jnp.broadcast_to(running, (self.horizon, *self.terminal.shape))
        return jnp.concatenate([running, self.terminal[None]])


def admit(problem: Problem) -> tuple[System, Int[Array, ""]]:
    """Check a problem and lift it."""
    problem, status = problem.admitted()
    return _lift_for_passes(problem), status


def admit_pair(
    problem: Problem, policy: Policy, unfolded: bool = True
) -> tuple[System, Policy, Int[Array, ""]]:
    """Check a problem and a policy for it."""
    problem, status = problem.admitted()
    policy, policy_status = policy.admitted(problem.sizes, problem.chain.dtype)
    system = _lift_for_passes(problem) if unfolded else lift(problem)
    return system, policy, first_fault(status, policy_status)


def _lift_for_passes(problem: Problem) -> System:
    return unfold(lift(problem)) if problem.mode_delay else lift(problem)


def lift(problem: Problem) -> System:
    dynamics, cost, initial = problem.dynamics, problem.cost, problem.initial
    modes, size = problem.num_modes, problem.num_states + 1
    origin = lax.stop_gradient(cost.goal.mean(axis=1, keepdims=True))
    to_error = translation(origin - cost.goal)

    drift = matvec(dynamics.A, _before_end(origin)) - _after_start(origin) + dynamics.offset
    stages = Stage(
        A=add_constant(_pad(_append_column(dynamics.A, drift), 1, 0), 1),
        B=_pad(dynamics.B, 1, 0),
        noise=_pad(dynamics.noise, 1, 1),
        Q=sandwich(_before_end(to_error).mT, _quadratic_form(cost.Q, _before_end(cost.q))),
        R=cost.R,
        cross=matmul(_before_end(to_error).mT, _append_column(cost.cross.mT, cost.r / 2).mT),
    )
    terminal = sandwich(to_error[-1].mT, _quadratic_form(cost.terminal, cost.q[-1]))
    mean = jnp.pad(initial.mean - origin[0], ((0, 0), (0, 1)), constant_values=1)
    return System(
        stages=stages,
        chain=jnp.broadcast_to(problem.chain, (problem.horizon, modes, modes)),
        terminal=jnp.broadcast_to(terminal, (modes, size, size)),
        modes=initial.modes,
        mean=jnp.broadcast_to(mean, (modes, size)),
        cov=jnp.broadcast_to(_pad(initial.cov, 1, 1), (modes, size, size)),
        discount=problem.discount,
        origin=origin,
    )


def unfold(system: System) -> System:
    """The ordinary system that stands for one with a delayed mode."""
    (A, B, noise, Q, R, cross), delay = system.stages, Delay.over(system.horizon)
    (size, actions), discount = B.shape[-2:], jnp.sqrt(system.discount)
    identity = jnp.eye(actions + size, dtype=A.dtype)[None, None]
    stored, kept = identity[..., :actions], identity[..., actions:]
    motion = matmul(B, stored.mT) + matmul(A, kept.mT)
    coupling = matmul(kept, matmul(cross, stored.mT))
    cost = sandwich(stored, R) + with_action(Q, actions, 2) + coupling + coupling.mT
    stages = Stage(
        A=delay.interleaved(matmul(kept, kept.mT), matmul(kept, motion)),
        B=delay.interleaved(stored, 0),
        noise=delay.interleaved(0, with_action(noise, actions, 2)),
        Q=delay.interleaved(0, cost / discount),
        R=delay.interleaved(0, identity[..., :actions, :actions]),  # so that the idle action is 0
        cross=jnp.zeros_like(stored),
    )
    stay = jnp.eye(len(system.modes), dtype=A.dtype)
    chain = delay.interleaved(system.modes[None, None], stay[None])
    chain = chain.at[delay.places].set(system.chain)
    terminal, cov = (with_action(x, actions, 2) for x in (system.terminal, system.cov))
    mean = with_action(system.mean, actions, 1)
    return System(stages, chain, terminal, stay[0], mean, cov, discount, system.origin, delay)


def close(stage: Stage, gain: Array, cov: Array | None = None) -> ClosedLoop:
    """The stage under a ~ N(gain·x, cov)."""
    coupling = matmul(stage.cross, gain)
    cost = stage.Q + sandwich(gain.mT, stage.R) + coupling + coupling.mT
    loop = ClosedLoop(stage.A + matmul(stage.B, gain), stage.noise, cost)
    if cov is None:
        return loop
    noise = stage.noise + sandwich(stage.B, cov)
    return loop._replace(noise=noise, cost=add_constant(cost, inner(stage.R, cov)))


def lift_gain(system: System, policy: Policy) -> Gain:
    at_origin = matvec(policy.gain, _before_end(system.origin)) + policy.offset
    gain = _append_column(policy.gain, at_origin)
    if system.delay is not None:
        gain = with_action(gain, gain.shape[-2], 1)
    return lift_terms(system, gain)


def lift_terms(system: System, terms: Float[Array, "#T #Z m k"]) -> Array:
    """A policy's terms, at the system's steps."""
    if system.delay is None:
        return terms
    return system.delay.interleaved(system.delay.decisions(terms), 0)


def close_policy(system: System, policy: Policy) -> ClosedLoop:
    return close(system.stages, lift_gain(system, policy), lift_terms(system, policy.cov))


def as_policy(system: System, gain: Gain, cov: Array | None = None) -> Policy:
    if system.delay is not None:
        gain = system.delay.decisions(gain[::2, ..., gain.shape[-2] :])
        cov = None if cov is None else system.delay.decisions(cov[::2])
    feedback = gain[..., :-1]
    offset = gain[..., -1] - matvec(feedback, _before_end(system.origin))
    if cov is None:
        cov = jnp.zeros((*offset.shape, offset.shape[-1]), gain.dtype)
    return in_precision(Policy(feedback, offset, cov), gain.dtype)


def as_quadratic(system: System, values: Float[Array, "T+1 Z N N"]) -> Quadratic:
    if system.delay is not None:
        last, actions = mix(system.chain[-1], values[-1]), system.stages.B.shape[-1]
        values = jnp.concatenate([values[:-1:2], last[None]])[..., actions:, actions:]
    matrix = values[..., :-1, :-1]
    pull = matvec(matrix, system.origin)
    linear = 2 * values[..., :-1, -1]
    constant = values[..., -1, -1] + jnp.sum(system.origin * (pull - linear), axis=-1)
    return in_precision(Quadratic(matrix, linear - 2 * pull, constant), values.dtype)


def translation(shift: Float[Array, "... n"]) -> Float[Array, "... N N"]:
    """The matrix that takes [s; 1] to [s + shift; 1]."""
    identity = lax.broadcast_to_rank(jnp.eye(shift.shape[-1], dtype=shift.dtype), shift.ndim + 1)
    return add_constant(_pad(_append_column(identity, shift), 1, 0), 1)


def add_constant(form: Float[Array, "... N N"], constant: Array | int) -> Float[Array, "... N N"]:
    """Add to the entry that multiplies 1 by 1."""
    last = jnp.arange(form.shape[-1]) == form.shape[-1] - 1
    corner = lax.broadcast_to_rank(last[:, None] & last[None, :], form.ndim)
    constant = lax.broadcast_to_rank(jnp.asarray(constant, form.dtype), form.ndim - 2)
    return form + jnp.where(corner, constant[..., None, None], 0)


def _quadratic_form(matrix: Array, vector: Array) -> Array:
    return symmetrise(_pad(_append_column(matrix, vector), 1, 0))


def _append_column(matrix: Array, column: Array) -> Array:
    leading = jnp.broadcast_shapes(matrix.shape[:-1], column.shape)
    matrix = jnp.broadcast_to(matrix, (*leading, matrix.shape[-1]))
    return jnp.concatenate([matrix, jnp.broadcast_to(column, leading)[..., None]], axis=-1)


def _pad(matrix: Array, rows: int, columns: int) -> Array:
    return jnp.pad(matrix, [(0, 0)] * (matrix.ndim - 2) + [(0, rows), (0, columns)])


def _before_end(path: Array) -> Array:
    return path if len(path) == 1 else path[:-1]


def _after_start(path: Array) -> Array:
    return path if len(path) == 1 else path[1:]
