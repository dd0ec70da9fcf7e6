"""The moment recursion. Costs are quadratic, so each mode's first two moments are exact."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.numerics.kernels import (
    divide_or_zero,
    inner,
    matmul,
    matvec,
    mix,
    outer,
    sandwich,
    symmetrise,
)
from mjls_jax.numerics.loops import scan_time
from mjls_jax.passes.system import Chain, ClosedLoop, System, translation


class Moments(eqx.Module):
    """Each mode's probability, and the state's mean and covariance given that mode.

    Where a mode has probability 0, its mean and covariance are 0.
    """

    modes: Float[Array, "T+1 Z"]
    mean: Float[Array, "T+1 Z n"]
    cov: Float[Array, "T+1 Z n n"]


class Flow(NamedTuple):
    """E[x x'·1(mode)] around each step, for the mode that drives it."""

    before: Float[Array, "T Z N N"]
    after: Float[Array, "T Z N N"]
    final: Float[Array, "Z N N"]


def _advance(F: Array, noise: Array, second: Array) -> Array:
    return sandwich(F, second) + second[:, -1:, -1:] * noise


@functools.singledispatch
def forward_pass(
    system: System, chain: Chain, loop: ClosedLoop, first: Array | None = None
) -> Flow:
    """Second moments about the origin, which is all that expected costs need."""

    def step(before: Array, current: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        transition, F, noise = current
        after = _advance(F, noise, before)
        return mix(transition.mT, after), (before, after)

    inputs = (chain, loop.F, loop.noise)
    final, (before, after) = scan_time(
        step, system.start if first is None else first, inputs, system.horizon
    )
    return Flow(before, after, final)


def second_moments(system: System, moments: Moments) -> Float[Array, "T+1 Z N N"]:
    """The moments in the form that a flow holds."""
    mean = jnp.pad(moments.mean - system.origin, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    cov = jnp.pad(moments.cov, ((0, 0), (0, 0), (0, 1), (0, 1)))
    return moments.modes[..., None, None] * (cov + outer(mean, mean))


def step_costs(system: System, loop: ClosedLoop, flow: Flow) -> Float[Array, "T+1 Z"]:
    """The discounted expected cost that each step and mode adds."""
    last = inner(flow.final, system.terminal)
    return system.weights[:, None] * jnp.concatenate([inner(flow.before, loop.cost), last[None]])


def centred_pass(system: System, loop: ClosedLoop) -> tuple[Moments, Float[Array, " T+1"]]:
    """Moments and step costs, with each mode's moments held about its own mean.

    Raw moments lose a covariance that is small beside the mean. The centres are constants to
    autodiff, which keeps derivatives right where a mode has probability 0.
    """

    def about(F: Array, centre: Array) -> tuple[Array, Array]:
        """F between offsets from the centre and offsets from its image; and that image."""
        from_centre = matmul(F, translation(centre))
        image = lax.stop_gradient(from_centre[:, :-1, -1])
        return matmul(translation(-image), from_centre), image

    def step(law: tuple[Array, Array], current: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (second, centre), (transition, F, noise) = law, current
        F, image = about(F, centre)
        after = _advance(F, noise, second)
        arrivals = transition.mT * after[None, :, -1, -1]
        shares = divide_or_zero(arrivals, arrivals.sum(-1, keepdims=True))
        centre = lax.stop_gradient(matmul(shares, image))

        shift = jnp.pad(image[None] - centre[:, None], ((0, 0), (0, 0), (0, 1)))  # [to, from, N]
        pull = transition.mT[..., None] * after[None, :, -1] + arrivals[..., None] * shift / 2
        return (symmetrise(mix(transition.mT, after) + 2 * matmul(shift.mT, pull)), centre), law

    centre = lax.stop_gradient(system.mean[:, :-1])
    first = system._replace(mean=matvec(translation(-centre), system.mean)).start
    inputs = (system.chain, loop.F, loop.noise)
    last, earlier = scan_time(step, (first, centre), inputs, system.horizon)
    second, centre = (jnp.concatenate([a, b[None]]) for a, b in zip(earlier, last, strict=True))

    forms = sandwich(translation(centre).mT, system.with_terminal(loop.cost))
    costs = system.weights * inner(second, forms).sum(-1)

    own = slice(-system.origin.shape[-1] - 1, None)  # without a stored action
    second = system.at_states(second)[..., own, own]
    centre = system.at_states(centre)[..., -system.origin.shape[-1] :]
    modes = second[..., -1, -1]
    given_mode = divide_or_zero(second, modes[..., None, None])
    residual = given_mode[..., :-1, -1]
    mean = jnp.where(modes[..., None] > 0, system.origin + centre + residual, 0)
    cov = given_mode[..., :-1, :-1] - outer(residual, residual)
    return Moments(modes, mean, cov), system.at_states(costs)
