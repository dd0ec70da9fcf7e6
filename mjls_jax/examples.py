"""Ready problems."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.linalg import expm

from mjls_jax import lmdp
from mjls_jax.model.parts import Cost, Dynamics, Initial
from mjls_jax.model.problem import Problem


def samuelson(horizon: int = 20) -> Problem:
    """Samuelson's multiplier-accelerator economy, in three regimes: normal, boom and slump.

    The state is last period's and this period's national income, as deviations from the
    target, and the action is government spending. A, B, Q, R and the chain are those of Costa
    and Aya, Automatica 38 (2002), as recorded in github.com/rafaelbeirigo/mjlstd. The initial
    state and the noise are not theirs.
    """
    factors = np.array(
        [
            [[1.8974, -2.0028], [0.0, 0.9268]],
            [[3.1623, -0.9487], [0.0, 2.6646]],
            [[2.2361, -2.0125], [0.0, 0.6708]],
        ]
    )
    dynamics = Dynamics(
        A=[[[0, 1], [-2.5, 3.2]], [[0, 1], [-4.3, 4.5]], [[0, 1], [5.3, -5.2]]],
        B=[[[0], [1]]],
        noise=np.diag([0, 0.01]),
    )
    return Problem(
        dynamics=dynamics,
        chain=[[0.67, 0.17, 0.16], [0.30, 0.47, 0.23], [0.26, 0.10, 0.64]],
        cost=Cost(Q=factors.mT @ factors, R=np.reshape([2.6, 1.165, 1 / 0.9], (3, 1, 1))),
        initial=Initial(mean=[1.0, 1.0], cov=0.01),
        horizon=horizon,
    )


def failing_actuator(horizon: int = 30, failure: float = 0.02, recovery: float = 0.6) -> Problem:
    """An inverted pendulum whose motor cuts out (mode 1) and comes back (mode 0).

    The state is the angle from upright in rad and its rate, and the action is a torque in N·m.
    A mass of 1 kg sits on a rod of 0.5 m, linearised about upright and sampled every 50 ms.
    `failure` and `recovery` are the probabilities that the mode changes in one step.
    """
    gravity, length, mass, period = 9.81, 0.5, 1.0, 0.05
    # With the torque as a third, constant state, one exponential holds both A and B.
    step = expm(
        period * np.array([[0, 1, 0], [gravity / length, 0, 1 / (mass * length**2)], [0, 0, 0]])
    )
    A, B = step[:2, :2], step[:2, 2:]
    return Problem(
        dynamics=Dynamics(A=[A, A], B=[B, 0 * B], noise=np.diag([1e-6, 1e-3])),
        chain=[[1 - failure, failure], [recovery, 1 - recovery]],
        cost=Cost(Q=np.diag([10.0, 0.1]), R=1.0, terminal=np.diag([250.0, 10.0])),
        initial=Initial(mean=[0.2, 0.0], cov=np.diag([1e-4, 1e-3]), modes=[1, 0]),
        horizon=horizon,
    )


class Gridded(NamedTuple):
    """A linearly solvable problem, with the diffusion, grid and time step that it comes from."""

    problem: lmdp.FirstExit | lmdp.AverageCost
    diffusion: lmdp.Diffusion
    grid: lmdp.Grid
    step: float


def valley(position: Array) -> Array:
    """The terrain of `car_on_a_hill`."""
    return 2 - 2 * jnp.exp(-(position**2) / 2)


def _car_drift(state: Array) -> Array:
    slope = jax.grad(valley)(state[0])
    level = 1 / jnp.sqrt(1 + slope**2)
    return jnp.stack([level * state[1], -9.8 * slope * level - 0.5 * state[1]])


def _time(_: Array) -> float:
    return 1.0


def car_on_a_hill(nodes: int = 101, risk: float = 0.0) -> Gridded:
    """Park a car near position 2.5, up a slope, soon. The state is its position and its speed.

    After Dvijotham and Todorov (2012), who give no parameters. `nodes` lie along each axis.
    """
    diffusion, step = lmdp.Diffusion(_car_drift, [[0], [1]], 2.0, _time), 0.05
    grid = lmdp.Grid((-3, 3, nodes), (-9, 9, nodes))
    passive, cost = lmdp.discretise(diffusion, grid, step, radius=round(0.08 * nodes))
    parked = np.all(np.abs(grid.points - [2.5, 0]) < [0.2, 0.5], axis=1)
    return Gridded(lmdp.FirstExit(passive, cost, parked, risk=risk), diffusion, grid, step)


def hills(position: Array) -> Array:
    """The terrain of `two_hills`."""
    return jnp.exp(-8 * (position - 1) ** 2) + 0.7 * jnp.exp(-((position + 1) ** 2) / 0.72)


def _downhill(state: Array) -> Array:
    slope = jax.grad(hills)(state[0])
    return -0.5 * slope / jnp.sqrt(1 + slope**2)


def _lowness(state: Array) -> Array:
    return 10.6 * (1 - hills(state))


def two_hills(risk: float = 0.0, nodes: int = 121) -> Gridded:
    """Stay high, on a tall and steep hill at 1 or on a low and broad one at −1.

    After Dvijotham and Todorov (2012), who give no parameters. A higher risk favours the low hill.
    """
    diffusion = lmdp.Diffusion(_downhill, 1.0, 1.0, _lowness)
    grid = lmdp.Grid((-3, 3, nodes))
    step = 0.05
    passive, cost = lmdp.discretise(diffusion, grid, step)
    return Gridded(lmdp.AverageCost(passive, cost, risk), diffusion, grid, step)


def packet_loss(loss: float = 0.2, horizon: int = 30, mode_delay: int = 1) -> Problem:
    """An unstable scalar plant whose command is lost (mode 1), independently at each step.

    By default the controller learns of a loss only a step later, from the missing receipt.
    """
    odds = [1 - loss, loss]
    dynamics = Dynamics(A=[[[1.5]]], B=[[[1.0]], [[0.0]]], noise=0.01)
    initial = Initial(mean=1.0, modes=odds)
    return Problem(dynamics, [odds, odds], Cost(Q=1.0, R=0.1), initial, horizon, 1.0, mode_delay)
