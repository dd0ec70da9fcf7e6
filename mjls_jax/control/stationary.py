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


def solve_riccati(system: Stationary, chain: Chain, tol: Scalar, max_steps: Array | int) -> Riccati:
    """The stabilising solution, by Newton's method from the first stabilising policy found.

    Riccati steps from a positive definite value lead to one if any exists. From zero they could
    stay on a solution that does not stabilise.
    """
    packing = Packing(system)
    eps = epsilon_of(tol)

    def improve(value: Vector) -> tuple[Vector, Reply]:
        reply = best_reply(system.period(packing.unpack(value)), chain)
        return packing.pack(reply.values[0]), reply

    def stabilise(state: tuple) -> tuple:
        value, _, _, rounds = state
        value = lax.fori_loop(jnp.int32(0), 2**rounds, lambda _, value: improve(value)[0], value)
        reply = improve(value)[1]
        radius = mean_square_radius(system, chain, close(system.stages, reply.gain))
        return value, radius, reply.status, rounds + 1

    def newton(state: tuple) -> tuple:
        value, _, steps = state
        improved, reply = improve(value)
        carry = carried(system, chain, close(system.stages, reply.gain), packing)
        change = invert(lambda x: x - carry(x), improved - value)
        # Each entry is judged beside its own two diagonal entries, so that units do not matter.
        sizes = jnp.sqrt(
            jnp.abs(kernels.diagonal(reply.values[0])).max(0)
            + eps * kernels.diagonal(system.terminal[0])
        )
        unit = packing.pack(kernels.outer(sizes, sizes)[None]) + jnp.abs(improved)
        level = jnp.all(jnp.abs(improved - value) <= 16 * eps * unit)
        return value + change, jnp.where(level, 0, jnp.abs(change / unit).max()), steps + 1

    def unstable(state: tuple) -> Bool[Array, ""]:
        return (state[1] >= 1 - 16 * eps) & (state[1] < jnp.inf) & (state[3] < _MOST_DOUBLINGS)

    def search() -> tuple[Vector, Array, Array]:
        zero, two = jnp.int32(0), jnp.full_like(tol, 2)
        value, radius, cause, _ = loop_while(
            unstable, stabilise, (packing.pack(system.terminal), two, zero, zero)
        )
        found = radius < 1 - 16 * eps
        value, error, steps = loop_while(
            lambda s: found & (s[1] > tol) & (s[2] < max_steps), newton, (value, two, zero)
        )
        status = first_fault(
            unless(cause != int(Status.UNBOUNDED), Status.UNBOUNDED),
            unless(found, Status.UNSTABILISABLE),
            unless(~jnp.isnan(error), Status.UNBOUNDED),
            unless(error <= tol, Status.MAX_STEPS),
        )
        return value, status, steps

    value, status, steps = run_search(search)
    value = implicit_root(
        lambda value: value - improve(value)[0], value, inverse=jax.tree_util.Partial(invert)
    )
    reply = improve(value)[1]
    failure = jnp.where(
        status == int(Status.UNSTABILISABLE), status, first_fault(reply.status, status)
    )
    return Riccati(packing.unpack(value), reply.gain, failure, steps)


@best_reply.register
def _(system: Stationary, chain: Chain) -> Reply:
    tol = jnp.asarray(epsilon_of(chain) ** 0.6, chain.dtype)
    _, gain, status, _ = solve_riccati(system, chain, tol, NEWTON_STEPS)
    return Reply(gain, policy_values(system, chain, close(system.stages, gain)), status)
