"""Expectation-maximisation for hidden modes, from several starts at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mjls_jax.learn.regression import Design, Regression
from mjls_jax.numerics import kernels
from mjls_jax.numerics.kernels import Scalar, matvec, solve_general
from mjls_jax.numerics.lanes import in_lanes
from mjls_jax.numerics.loops import map_where
from mjls_jax.numerics.trees import select, take

_LARGEST_IN_LANES = 2**13  # regressors, beyond which BLAS is faster
_FIRST_STEPS = 12  # before any start is given up
_HOPELESS = 100  # steps at its present pace that a start would need to catch up with the best


class Settings(NamedTuple):
    modes: int
    shared_noise: bool
    stationary: bool  # one trajectory cannot show the first mode's law, so that is the long-run one
    least: int  # steps that a mode must hold, or it has collapsed onto a few points
    restarts: int
    max_steps: int


class Model(NamedTuple):
    regression: Regression
    chain: Float[Array, "Z Z"]
    first: Float[Array, " Z"]


class Posterior(NamedTuple):
    log_likelihood: Scalar
    modes: Float[Array, "Z N"]
    counts: Float[Array, "Z Z"]


def posterior(design: Design, opens: Bool[Array, " N"], model: Model) -> Posterior:
    log_densities = design.log_densities(model.regression)
    top = log_densities.max(0, keepdims=True)
    densities, closes = jnp.exp(log_densities - top), jnp.roll(opens, -1)
    predicted, future = _messages(densities, model.chain, model.first, closes)

    evidence, ahead = jnp.sum(predicted * densities, 0, keepdims=True), densities * future
    ahead /= jnp.sum(predicted * ahead, 0, keepdims=True)
    filtered = jnp.where(closes[None], 0, predicted * densities / evidence)
    counts = model.chain * kernels.matmul(filtered[:, :-1], ahead[:, 1:].T)
    return Posterior(jnp.sum(jnp.log(evidence) + top), predicted * ahead, counts)


def _messages(
    densities: Array, chain: Array, first: Array, closes: Array
) -> tuple[Float[Array, "Z N"], Float[Array, "Z N"]]:
    """The forward and the backward recursion have one form, so they share a loop."""
    # A last row of ones gives the total, by which each step divides.
    moves = jnp.pad(jnp.stack([chain.T, chain]), ((0, 0), (0, 1), (0, 0)), constant_values=1)
    afresh = jnp.stack([first, jnp.ones_like(first)])

    def step(message: Float[Array, "2 Z"], current: tuple[Array, Array]) -> tuple[Array, Array]:
        moved = matvec(moves, message * current[0])
        return jnp.where(current[1][:, None], afresh, moved[:, :-1] / moved[:, -1:]), message

    ends = jnp.stack([closes, jnp.roll(closes, 1)[::-1]], axis=1)
    both = jnp.stack([densities.T, densities.T[::-1]], axis=1)
    _, messages = lax.scan(step, afresh, (both, ends))
    return messages[:, 0].T, messages[::-1, 1].T


def maximised(
    design: Design, opens: Array, old: Model, seen: Posterior, settings: Settings
) -> Model:
    regression = design.fitted(seen.modes, old.regression.coefficients, settings.shared_noise)
    firsts = jnp.sum(jnp.where(opens[None], seen.modes, 0), axis=-1)
    if not settings.stationary:
        return Model(regression, _law(seen.counts), _law(firsts))

    # The first mode's term has no closed maximum. Its gradient enters as further counts, and the
    # best point on the way to that chain is no worse than the old one.
    worth = solve_general(_balance(old.chain), (firsts / old.first)[:, None])[:, 0]
    target = _law(seen.counts + old.chain * kernels.outer(old.first, worth - worth.min()))
    lengths = jnp.asarray([1, 0.3, 0], target.dtype)[:, None, None]
    chains = lengths * target[None] + (1 - lengths) * old.chain[None]
    laws = jax.vmap(_long_run)(chains)
    scores = kernels.inner(seen.counts[None], jnp.log(chains)) + matvec(jnp.log(laws), firsts)
    return Model(regression, *take((chains, laws), jnp.argmax(scores)))


def _law(counts: Array) -> Array:
    """No probability reaches 0, from which it could never recover."""
    floor = kernels.epsilon_of(counts) * (1 + counts.sum(-1, keepdims=True)) / 4
    counts = jnp.maximum(counts, floor)
    return counts / counts.sum(-1, keepdims=True)


def _balance(chain: Array) -> Array:
    return kernels.identity_like(chain) - chain + 1


def _long_run(chain: Array) -> Array:
    return _law(solve_general(_balance(chain).T, jnp.ones_like(chain[:, :1]))[:, 0])


def _start(key: PRNGKeyArray, design: Design, settings: Settings) -> Model:
    """Each mode is fitted to a random window, of which some are short enough to hold one mode."""
    steps, dtype, modes = design.outcomes.shape[1], design.outcomes.dtype, settings.modes
    draws = jax.random.uniform(key, (modes + 2, 1), dtype)
    length = 2 * settings.least * jnp.maximum(steps / modes / (2 * settings.least), 1) ** draws[0]
    places = jnp.arange(steps, dtype=dtype)[None] - draws[2:] * jnp.maximum(steps - length[0], 1)
    weights = jnp.where((places >= 0) & (places < length[0]), 1, 0.03 * length[0] / steps)
    stay = jnp.where(draws[1, 0] < 0.7, 0.85, 0)
    chain = stay * jnp.eye(modes, dtype=dtype) + (1 - stay) / modes
    return Model(design.fitted(weights, None, settings.shared_noise), chain, chain.mean(0))


class Search(NamedTuple):
    model: Model
    history: Float[Array, " max_steps"]  # of the likelihood; the last value fills the rest
    converged: Bool[Array, ""]
    sound: Bool[Array, ""]
    steps: Int[Array, ""]


class _Starts(NamedTuple):
    kept: Model  # the last of each start whose likelihood is known
    proposed: Model
    history: Float[Array, "max_steps restarts"]
    sound: Bool[Array, " restarts"]
    running: Bool[Array, " restarts"]
    steps: Int[Array, ""]


def search(
    key: PRNGKeyArray, design: Design, opens: Array, tol: Scalar, settings: Settings
) -> Search:
    """The start that ends highest without a collapsed mode. `tol` is a gain for each data step."""

    def improve(model: Model) -> tuple[Model, Scalar, Bool[Array, ""]]:
        seen = posterior(design, opens, model)
        sound = (seen.modes.sum(-1).min() >= settings.least) & jnp.isfinite(seen.log_likelihood)
        return maximised(design, opens, model, seen, settings), seen.log_likelihood, sound

    def improve_all(models: Model, running: Array) -> tuple[Model, Array, Array]:
        if design.regressors.size <= _LARGEST_IN_LANES:
            return in_lanes(improve)(models)
        return map_where(improve, running, models, (models, running * tol, running))

    def step(state: _Starts) -> _Starts:
        kept, models, history, sound, running, count = state
        improved, values, fine = improve_all(models, running)
        last = history[jnp.maximum(count - 1, 0)]
        # A step that round-off would turn into a loss is not taken.
        taken = running & (values >= last)
        kept, values, sound = select(taken, (models, values, fine), (kept, last, sound))
        gains, best = values - last, jnp.where(sound, values, -jnp.inf).max()
        hopeful = (count < _FIRST_STEPS) | (sound & (_HOPELESS * gains >= best - values))
        running = taken & hopeful & (gains > tol * len(opens))
        return _Starts(kept, improved, history.at[count].set(values), sound, running, count + 1)

    keys = jax.random.split(key, settings.restarts)
    models = jax.vmap(lambda key: _start(key, design, settings))(keys)
    history = jnp.full((settings.max_steps, settings.restarts), -jnp.inf, tol.dtype)
    no = jnp.zeros(settings.restarts, bool)
    models, _, history, sound, running, count = lax.while_loop(
        lambda state: state.running.any() & (state.steps < settings.max_steps),
        step,
        _Starts(models, models, history, no, ~no, jnp.int32(0)),
    )
    best = jnp.argmax(jnp.where(sound, history[count - 1], -jnp.inf))
    history = history[jnp.minimum(jnp.arange(settings.max_steps), count - 1), best]
    return Search(take(models, best), history, ~running[best], sound[best], count)
