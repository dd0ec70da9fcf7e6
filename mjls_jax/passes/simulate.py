"""Sampled trajectories."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import Numbers, require_type, whole_number
from mjls_jax.numerics.entropy import pick
from mjls_jax.numerics.kernels import dot, matmul, matvec, square_root
from mjls_jax.numerics.loops import scan_time
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, first_fault, overflow_in
from mjls_jax.passes.recorded import modes_status, read_modes
from mjls_jax.passes.system import System, admit_pair, lift_gain


class Simulation(Result):
    """`costs` holds each trajectory's discounted total, so its mean estimates the expected cost."""

    states: Float[Array, "samples T+1 n"]
    actions: Float[Array, "samples T m"]
    modes: Int[Array, "samples T+1"]
    costs: Float[Array, " samples"]


def simulate(
    key: PRNGKeyArray, problem: Problem, policy: Policy, samples: int, modes: Numbers | None = None
) -> Simulation:
    """Sample trajectories of the closed loop.

    Args:
        key: a JAX random key. The same key gives every policy the same modes and noise.
        problem: the problem, whose chain gives the modes.
        policy: any policy of matching sizes.
        samples: how many trajectories. It is static under `jit`.
        modes: recorded modes to follow instead: `[T + 1]` for all trajectories, or
            `[samples, T + 1]`. With T modes, the chain gives the last.
    """
    require_type("problem", problem, Problem)
    require_type("policy", policy, Policy)
    samples = whole_number("samples", samples)
    width = problem.num_states + problem.num_actions + 1
    entries = samples * width * (3 * (problem.horizon + 1) + 4 * width)
    refuse_oversize(entries, f"Simulating {samples} samples")
    recorded = None if modes is None else read_modes(problem, modes, samples)
    return _simulate(key, problem, policy, recorded, samples=samples)


@solver("samples")
def _simulate(
    key: PRNGKeyArray, problem: Problem, policy: Policy, recorded: Array | None, samples: int
) -> Simulation:
    system, policy, status = admit_pair(problem, policy, unfolded=False)
    mode_key, start_key, step_key = jax.random.split(key, 3)
    if recorded is not None:
        status = first_fault(status, modes_status(system, recorded))
    modes = _draw_modes(mode_key, system, recorded, samples)

    def draw(key: PRNGKeyArray, roots: Array, mode: Array) -> Array:
        noise = jax.random.normal(key, (samples, roots.shape[-1]), roots.dtype)
        return _applied(roots, mode, noise)

    def step(x: Array, current: tuple) -> tuple[Array, tuple[Array, Array, Array]]:
        key, mode, seen, ((A, B, noise, Q, R, cross), (gain, spread)) = current
        action_key, noise_key = jax.random.split(key)
        action = _applied(gain, seen, x) + draw(action_key, spread, seen)
        cost = dot(x, _applied(Q, mode, x) + 2 * _applied(cross, mode, action))
        cost += dot(action, _applied(R, mode, action))
        later = _applied(A, mode, x) + _applied(B, mode, action) + draw(noise_key, noise, mode)
        return later, (x, action, cost)

    first = system.mean[modes[0]] + draw(start_key, square_root(system.cov), modes[0])
    stages = system.stages._replace(noise=square_root(system.stages.noise))
    terms = stages, (lift_gain(system, policy), square_root(policy.cov))
    seen = jnp.pad(modes, ((problem.mode_delay, 0), (0, 0)))[: system.horizon]
    inputs = (jax.random.split(step_key, system.horizon), modes[:-1], seen, terms)
    last, (path, actions, costs) = scan_time(step, first, inputs, system.horizon)

    states = jnp.concatenate([path, last[None]])[..., :-1] + system.origin
    costs = jnp.concatenate([costs, dot(last, _applied(system.terminal, modes[-1], last))[None]])
    totals = jnp.sum(system.weights[:, None] * costs, axis=0)
    return Simulation(
        status=first_fault(status, overflow_in(totals, states)),
        steps=jnp.int32(system.horizon),
        states=states.swapaxes(0, 1),
        actions=actions.swapaxes(0, 1),
        modes=modes.T,
        costs=totals,
    )


def _applied(
    matrices: Float[Array, "#Z i k"], mode: Int[Array, " samples"], x: Float[Array, "samples k"]
) -> Float[Array, "samples i"]:
    """Each sample times the matrix of its mode. Clipping lets one matrix serve every mode."""
    modes, rows, columns = matrices.shape
    if modes > 2 * columns:
        return matvec(matrices.at[mode].get(mode="clip"), x)
    # With few modes, one product for all of them beats fetching a matrix for each sample.
    every = matmul(x, matrices.reshape(-1, columns).T).reshape(-1, modes, rows)
    return jnp.take_along_axis(every, mode[:, None, None], axis=1, mode="clip")[:, 0]


def _draw_modes(
    key: PRNGKeyArray, system: System, recorded: Array | None, samples: int
) -> Int[Array, "T+1 samples"]:
    """The recorded modes, continued by the chain for as long as they are missing."""

    def step(mode: Array, current: tuple[Array, Array]) -> tuple[Array, Array]:
        cumulative, uniform = current
        mode = pick(cumulative[mode], uniform)
        return mode, mode

    uniforms = jax.random.uniform(key, (system.horizon + 1, samples), system.chain.dtype)
    if recorded is None:
        known = pick(jnp.cumsum(system.modes)[None], uniforms[0])[None]
    else:
        known = jnp.broadcast_to(recorded, (samples, recorded.shape[-1])).T.astype(jnp.int32)
    inputs = (jnp.cumsum(system.chain[len(known) - 1 :], axis=-1), uniforms[len(known) :])
    return jnp.concatenate([known, jax.lax.scan(step, known[-1], inputs)[1]])
