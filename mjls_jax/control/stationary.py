"""The optimal policy for an endless horizon and a known chain, and mean-square stability."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.control.nominal import Reply, best_reply
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.parts import Cost, Dynamics
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import read_chain, read_delay, read_discount
from mjls_jax.model.values import Numbers, require_type
from mjls_jax.numerics import kernels
from mjls_jax.numerics.implicit import implicit_root
from mjls_jax.numerics.kernels import Scalar, epsilon_of
from mjls_jax.numerics.loops import loop_while, run_search
from mjls_jax.numerics.operators import Vector, invert
from mjls_jax.numerics.status import Status, first_fault, unless
from mjls_jax.passes.backward import policy_values
from mjls_jax.passes.stationary import (
    Forms,
    Packing,
    Stationary,
    admit_stationary,
    carried,
    mean_square_radius,
)
from mjls_jax.passes.system import Chain, Gain, close, close_policy

NEWTON_STEPS = 100

_MOST_DOUBLINGS = 15  # of the Riccati steps taken in search of a stabilising policy


class Riccati(NamedTuple):
    forms: Forms  # the value, without its constants
    gain: Gain
    status: Int[Array, ""]
    steps: Int[Array, ""]


def stability_radius(
    dynamics: Dynamics,
    chain: Numbers,
    policy: Policy | None = None,
    *,
    discount: Numbers = 1.0,
    mode_delay: int = 0,
) -> Float[Array, ""]:
    """The factor by which the state's second moment grows in a step: stable if below 1.

    Without a policy the loop is open. The factor includes `discount`. With `mode_delay=1` the
    policy sees the previous mode. Invalid input that is traced gives NaN.
    """
    chain = read_model(dynamics, chain)
    if policy is not None:
        require_type("policy", policy, Policy)
    return _stability_radius(
        dynamics, chain, policy, read_discount(discount), read_delay(mode_delay)
    )


def read_model(dynamics: Dynamics, chain: Numbers) -> Array:
    """The chain, once the model is known to fit in memory."""
    require_type("dynamics", dynamics, Dynamics)
    chain, width = read_chain("chain", chain), dynamics.num_states + dynamics.num_actions + 1
    refuse_oversize(100 * chain.shape[-1] * (width**2 + chain.shape[-1]), "A stationary solve")
    return chain


@functools.partial(jax.jit, static_argnums=4)
def _stability_radius(
    dynamics: Dynamics, chain: Array, policy: Policy | None, discount: Array, delay: int
) -> Scalar:
    system, status = admit_stationary(dynamics, chain, Cost(1.0, 1.0), None, discount, delay)
    sizes = {"T": 1, "Z": chain.shape[-1], "m": dynamics.num_actions, "n": dynamics.num_states}
    policy = Policy(jnp.zeros((sizes["m"], sizes["n"]))) if policy is None else policy
    policy.refuse_time("policy")
    policy, policy_status = policy.admitted(sizes, system.chain.dtype)
    radius = mean_square_radius(system, system.chain, close_policy(system, policy))
    return radius * jnp.where(first_fault(status, policy_status) == 0, 1, jnp.nan)


class _Approach(NamedTuple):
    value: Vector
    radius: Scalar  # of the policy that is greedy for it
    cause: Int[Array, ""]  # why there is no such policy
    rounds: Int[Array, ""]


def _improve(system: Stationary, chain: Chain, value: Vector) -> tuple[Vector, Reply]:
    """One Riccati step on a packed value."""
    packing = Packing(system)
    reply = best_reply(system.period(packing.unpack(value)), chain)
    return packing.pack(reply.values[0]), reply


def _stabilise(system: Stationary, chain: Chain) -> tuple[Vector, Int[Array, ""]]:
    """A value whose greedy policy is stable, and a status.

    Riccati steps from a positive definite value lead to one if any exists. From zero they could
    stay on a solution that does not stabilise.
    """
    improve, edge = functools.partial(_improve, system, chain), 1 - 16 * epsilon_of(chain)

    def advance(state: _Approach) -> _Approach:
        value = lax.fori_loop(
            jnp.int32(0), 2**state.rounds, lambda _, x: improve(x)[0], state.value
        )
        reply = improve(value)[1]
        radius = mean_square_radius(system, chain, close(system.stages, reply.gain))
        return _Approach(value, radius, reply.status, state.rounds + 1)

    def unstable(state: _Approach) -> Bool[Array, ""]:
        return (state.radius >= edge) & (state.radius < jnp.inf) & (state.rounds < _MOST_DOUBLINGS)

    first, zero = Packing(system).pack(system.terminal), jnp.int32(0)
    last = loop_while(unstable, advance, _Approach(first, jnp.ones_like(first[0]), zero, zero))
    bounded = unless(last.cause != int(Status.UNBOUNDED), Status.UNBOUNDED)
    return last.value, first_fault(bounded, unless(last.radius < edge, Status.UNSTABILISABLE))


def _newton_step(system: Stationary, chain: Chain, value: Vector) -> tuple[Vector, Scalar]:
    """The value of the greedy policy, and how far that is, relatively, from the given one."""
    packing, eps = Packing(system), epsilon_of(value)
    improved, reply = _improve(system, chain, value)
    carry = carried(system, chain, close(system.stages, reply.gain), packing)
    change = invert(lambda x: x - carry(x), improved - value)

    # Each entry is judged beside its own two diagonal entries, so that units do not matter.
    diagonal = jnp.abs(kernels.diagonal(reply.values[0])).max(0)
    sizes = jnp.sqrt(diagonal + eps * kernels.diagonal(system.terminal[0]))
    unit = packing.pack(kernels.outer(sizes, sizes)[None]) + jnp.abs(improved)
    level = jnp.all(jnp.abs(improved - value) <= 16 * eps * unit)
    return value + change, jnp.where(level, 0, jnp.abs(change / unit).max())


def solve_riccati(system: Stationary, chain: Chain, tol: Scalar, max_steps: Array | int) -> Riccati:
    """The stabilising solution, by Newton's method from the first stabilising policy found."""

    def search() -> tuple[Vector, Array, Array]:
        value, status = _stabilise(system, chain)
        value, error, steps = loop_while(
            lambda state: (status == 0) & (state[1] > tol) & (state[2] < max_steps),
            lambda state: (*_newton_step(system, chain, state[0]), state[2] + 1),
            (value, jnp.full_like(tol, jnp.inf), jnp.int32(0)),
        )
        bounded = unless(~jnp.isnan(error), Status.UNBOUNDED)
        return value, first_fault(status, bounded, unless(error <= tol, Status.MAX_STEPS)), steps

    def residual(value: Vector) -> Vector:
        return value - _improve(system, chain, value)[0]

    value, status, steps = run_search(search)
    value = implicit_root(residual, value, inverse=jax.tree_util.Partial(invert))
    reply, hopeless = _improve(system, chain, value)[1], status == int(Status.UNSTABILISABLE)
    status = jnp.where(hopeless, status, first_fault(reply.status, status))
    return Riccati(Packing(system).unpack(value), reply.gain, status, steps)


@best_reply.register
def _(system: Stationary, chain: Chain) -> Reply:
    tol = jnp.asarray(epsilon_of(chain) ** 0.6, chain.dtype)
    _, gain, status, _ = solve_riccati(system, chain, tol, NEWTON_STEPS)
    return Reply(gain, policy_values(system, chain, close(system.stages, gain)), status)
