"""Sampled trajectories, and values estimated from them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mjls_jax.lmdp.problems import FiniteHorizon, FirstExit, Problem, read_ending, require_problem
from mjls_jax.lmdp.transitions import Transitions, read_transitions, require_stochastic, soft_mean
from mjls_jax.model.indices import in_range, read_index
from mjls_jax.model.layout import Layout, refuse_oversize, require_shape
from mjls_jax.model.options import read_count
from mjls_jax.model.values import Numbers, whole_number
from mjls_jax.numerics.entropy import log_normalise, pick
from mjls_jax.numerics.kernels import Scalar
from mjls_jax.numerics.loops import scan_time
from mjls_jax.numerics.solver import never, solver
from mjls_jax.numerics.status import Result, Status, first_fault, unless
from mjls_jax.numerics.trees import prepend, take

_NEGLIGIBLE = 1e-4  # the share of the estimate that unfinished paths may hold


class PathIntegral(Result):
    """An estimate of the start's `value`. Trust it only if `effective_samples` is large.

    `control` estimates the controller's first action, for a diffusion.
    """

    value: Float[Array, ""]
    effective_samples: Float[Array, ""]
    control: Float[Array, " m"] | None = None


def rollout(
    key: PRNGKeyArray,
    chain: Any,
    start: Numbers,
    steps: int | None = None,
    samples: int = 1,
    terminal: Numbers | None = None,
) -> Int[Array, "samples steps+1"]:
    """The states that a chain visits, such as a solution's `closed_loop`.

    Args:
        key: a JAX random key.
        chain: in any form that `passive` takes, with a leading time axis if it varies.
        start: a state, or one for each sample. If traced and out of range, it gives −1 throughout.
        steps: how many; by default the length of the time axis.
        samples: how many trajectories.
        terminal: a mask of the states at which a trajectory stays.
    """
    law, samples = read_transitions("chain", chain, timed=True), whole_number("samples", samples)
    ended = read_ending(terminal, law.size)
    require_stochastic("chain", law, ended)
    steps = whole_number("steps", law.leading[0] if steps is None and law.leading else steps)
    if law.leading not in ((), (steps,)):
        raise ValueError(f"chain has the leading axes {law.leading}, but steps is {steps}.")
    refuse_oversize(samples * (2 * steps + 3 * law.width), f"{samples} rollouts of {steps} steps")
    start = read_index("start", start, law.size)
    Layout(("samples",), ()).check("start", start.shape, {"samples": samples})
    return _rollout(key, law, start, ended, steps, samples)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _rollout(
    key: Array, law: Transitions, start: Array, ended: Array, steps: int, samples: int
) -> Array:
    def step(states: Array, current: tuple[Transitions, Array]) -> tuple[Array, Array]:
        law, key = current
        later = jax.vmap(draw, (0, None, 0))(_uniforms(key, law, samples), law, states)[1]
        later = jnp.where(ended[states], states, later)
        return later, later

    first = jnp.broadcast_to(start, samples).astype(jnp.int32)
    later = scan_time(step, first, (_timed(law), jax.random.split(key, steps)), steps)[1]
    valid = in_range(jnp.broadcast_to(start, samples), law.size)
    return jnp.where(valid[:, None], prepend(first, later).T, -1)


def _uniforms(key: PRNGKeyArray, law: Transitions, count: int) -> Float[Array, " count"]:
    return jax.random.uniform(key, (count,), law.probabilities.dtype)


def _timed(law: Transitions) -> Transitions:
    return law if law.leading else take(law, None)


def draw(uniform: Scalar, law: Transitions, state: Array) -> tuple[Array, Array]:
    """A place in the state's row, and the target there."""
    targets, probabilities = law.row(state)
    place = pick(jnp.cumsum(probabilities), uniform)
    return place, targets[place]


def path_integral(
    key: PRNGKeyArray,
    problem: FiniteHorizon | FirstExit,
    start: Numbers,
    samples: int,
    proposal: Any = None,
    *,
    max_steps: int = 10_000,
) -> PathIntegral:
    """Estimate one state's value from sampled paths, without solving for the others.

    The estimate of the desirability is unbiased; the value, its logarithm, is not.

    Args:
        key: a JAX random key.
        problem: a finite-horizon or first-exit problem.
        start: the state.
        samples: how many paths.
        proposal: the law to sample from, in the same form as `passive`, which is the default.
            The optimal `closed_loop` gives no variance.
        max_steps: the longest path to an exit. If longer ones could matter, the status says so.
    """
    require_problem(problem, FiniteHorizon, FirstExit)
    law, samples = problem.law, whole_number("samples", samples)
    refuse_oversize(4 * samples * law.width, f"{samples} paths")
    if proposal is not None:
        proposal = read_transitions("proposal", proposal, timed=True)
        shape, wanted = proposal.probabilities.shape, law.probabilities.shape
        if shape not in (wanted, (getattr(problem, "horizon", 1), *wanted)):
            raise ValueError(
                f"proposal stores {shape} entries, but must store {wanted} as passive does."
            )
    start, most = read_state(start, law.size), read_count("max_steps", max_steps)
    return _path_integral(key, problem, start, proposal, most, samples=samples)


def read_state(start: Numbers, size: int) -> Int[Array, ""]:
    start = read_index("start", start, size)
    require_shape("start", start.shape, "")
    return start


# Draws do not move with the law, so autodiff would miss most of the derivative.
@solver("samples", differentiable=never)
def _path_integral(
    key: Array,
    problem: Problem,
    start: Array,
    proposal: Transitions | None,
    max_steps: Array,
    samples: int,
) -> PathIntegral:
    problem, status = problem.admitted()
    assert isinstance(problem, FiniteHorizon | FirstExit)
    passive, ended, kappa = problem.law, problem.ended, problem.kappa
    proposals, statuses = jax.vmap(lambda law: law.admitted(ended))(_timed(proposal or passive))
    costs, timed = jnp.atleast_2d(problem.cost), isinstance(problem, FiniteHorizon)
    covered = (proposals.probabilities > 0) | (passive.probabilities == 0)[None]
    covered |= (passive.at_sources(ended) | passive.at_targets(_forbidden(problem)))[None]
    aligned = passive.targets is None or jnp.all(proposals.targets == passive.targets[None])
    sound = covered.all() & aligned & (statuses == 0).all()
    status = first_fault(
        status,
        unless(sound, Status.INVALID_PROPOSAL),
        unless(in_range(start, passive.size), Status.INVALID_DATA),
    )

    def move(uniform: Array, t: Array, state: Array) -> tuple[Array, Array, Array]:
        law = jax.tree.map(lambda leaf: leaf.at[t].get(mode="clip"), proposals)
        place, later = draw(uniform, law, state)
        log_ratio = jnp.log(passive.row(state)[1][place] / law.row(state)[1][place])
        moved = (later, costs.at[t, state].get(mode="clip"), log_ratio)
        return jax.tree.map(functools.partial(jnp.where, ended[state]), (state, 0, 0), moved)

    def step(paths: tuple) -> tuple:
        t, states, totals, log_ratios = paths
        uniforms = _uniforms(jax.random.fold_in(key, t), passive, samples)
        states, cost, log_ratio = jax.vmap(move, (0, None, 0))(uniforms, t, states)
        return t + 1, states, totals + cost, log_ratios + log_ratio

    zeros, limit = jnp.zeros(samples, kappa.dtype), getattr(problem, "horizon", max_steps)
    first = (jnp.int32(0), jnp.full(samples, start, jnp.int32), zeros, zeros)
    steps, states, totals, log_ratios = lax.while_loop(
        lambda paths: (status == 0) & (paths[0] < limit) & ~ended[paths[1]].all(), step, first
    )
    least = jnp.where(ended, problem.final_cost, jnp.inf).min()
    finished, bounded = timed | ended[states], (kappa > 0) & (costs >= 0).all()
    totals += jnp.where(finished, problem.final_cost[states], least)
    return estimate(status, steps, totals, log_ratios, kappa, finished, bounded)[0]


def _forbidden(problem: FiniteHorizon | FirstExit) -> Bool[Array, " S"]:
    never = jnp.isposinf(jnp.atleast_2d(problem.cost)).all(0)
    if isinstance(problem, FiniteHorizon):
        return never | jnp.isposinf(problem.final_cost)
    return jnp.where(problem.terminal, jnp.isposinf(problem.final_cost), never)


def estimate(
    status: Array,
    steps: Array,
    totals: Float[Array, " samples"],
    log_ratios: Float[Array, " samples"],
    kappa: Scalar,
    finished: Bool[Array, " samples"],
    bounded: Bool[Array, ""] | bool,
) -> tuple[PathIntegral, Float[Array, " samples"]]:
    """With each path's share. If `bounded`, an unfinished path can only lose weight."""
    value = _soft_average(totals, log_ratios, kappa)
    log_weights = log_ratios - jnp.where(totals < jnp.inf, kappa * totals, jnp.inf)
    shares = jnp.exp(log_normalise(log_weights)[0])
    complete = finished.all() | (bounded & (jnp.sum(jnp.where(finished, 0, shares)) <= _NEGLIGIBLE))
    status = first_fault(
        status, unless(value > -jnp.inf, Status.OVERFLOW), unless(complete, Status.MAX_STEPS)
    )
    effective = jnp.where(shares.sum() > 0, 1 / jnp.sum(shares**2), 0)
    return PathIntegral(status, steps, value, effective), shares


def _soft_average(totals: Array, log_ratios: Array, kappa: Scalar) -> Scalar:
    """From the better of two unbiased estimates of z: the mean of w·g, or of 1 + w·(g − 1).

    Here w is the importance ratio and g = exp(−κ·total). Near κ = 0, the noise in the first is
    divided by κ.
    """
    count, ratios, gains = len(totals), jnp.exp(log_ratios), jnp.exp(-kappa * totals)
    scores = totals - log_ratios / jnp.where(kappa == 0, 1, kappa)
    plain = soft_mean(jnp.full_like(totals, 1 / count), scores, kappa)
    better = jnp.var(ratios * (gains - 1)) < jnp.var(ratios * gains) / 2
    ratios = jnp.where(better, ratios, 1)
    weights = jnp.append(ratios / count, 1 - ratios.mean())
    return jnp.where(better, soft_mean(weights, jnp.append(totals, 0), kappa), plain)
