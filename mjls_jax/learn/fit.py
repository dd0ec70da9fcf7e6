"""Maximum-likelihood dynamics and chains from trajectories."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mjls_jax.learn import hidden
from mjls_jax.learn.logs import Log, is_several, least_steps, read_log, require_informative
from mjls_jax.learn.regression import Design
from mjls_jax.model.indices import in_range
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.options import Limits, read_limits
from mjls_jax.model.parts import Dynamics
from mjls_jax.model.values import is_traced, namespace_for, whole_number
from mjls_jax.numerics.kernels import matmul
from mjls_jax.numerics.solver import never, solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless
from mjls_jax.numerics.trees import take, with_fields


class Fit(Result):
    """`mode_probabilities[t]` is the law of the mode that drove step t, given all the data.

    For several trajectories it is a list. `counts` holds the expected transitions, for
    `budget_from_counts`, and `first_modes` the law of a trajectory's first mode.

    `log_likelihood` is conditional on each first state. If modes were recorded, it counts their
    transitions too. `history` holds it after each step, and then repeats the last.
    """

    dynamics: Dynamics
    chain: Float[Array, "Z Z"]
    counts: Float[Array, "Z Z"]
    first_modes: Float[Array, " Z"]
    mode_probabilities: Float[Array, "T Z"] | list[Float[Array, "T Z"]]
    log_likelihood: Float[Array, ""]
    history: Float[Array, " max_steps"]


def fit(
    states: Any,
    actions: Any = None,
    modes: Any = None,
    num_modes: int | None = None,
    key: PRNGKeyArray | None = None,
    shared_noise: bool = False,
    *,
    restarts: int = 16,
    tol: float | None = None,
    max_steps: int = 1000,
) -> Fit:
    """Least squares if the modes were recorded, and otherwise EM from random starts.

    Args:
        states: `[T + 1, n]`, or a list of such trajectories, which may differ in length.
        actions: `[T, m]` for each trajectory. Without them, `B` is 0.
        modes: `[T]` or `[T + 1]` for each trajectory; the mode at t drives the step to t + 1.
        num_modes: needed if the modes are hidden. Those come back with the most frequent first.
        key: a JAX random key for the starts; by default a fixed one.
        shared_noise: whether all modes have one noise covariance.
        restarts: how many starts. It is static.
        tol: the gain in log-likelihood, for each step of data, at which EM stops; 1e-7, or 1e-6
            in float32.
        max_steps: the most EM steps. It is static.
    """
    size = None if num_modes is None else whole_number("num_modes", num_modes)
    log, lengths = read_log(states, actions, modes, size)
    if size is None:
        if log.modes is None or log.following is None or is_traced(log):
            raise ValueError("Give num_modes, or concrete modes from which to read it.")
        size = int(max(log.modes.max(), log.following.max())) + 1
    require_informative(log, size, shared_noise)
    least = least_steps(log.inputs.shape[1], log.outcomes.shape[1], shared_noise)
    counts = whole_number("restarts", restarts), whole_number("max_steps", max_steps)
    settings = hidden.Settings(size, bool(shared_noise), len(lengths) == 1, least, *counts)
    copies = restarts if modes is None else 1
    refuse_oversize(
        copies * (4 * size * (log.inputs.size + log.outcomes.size) + max_steps), "This fit"
    )

    if modes is not None:
        result = _fit_recorded(log, settings=settings)
    else:
        key = jax.random.key(0) if key is None else key
        result = _fit_hidden(log, key, read_limits(tol, max_steps), settings=settings)
    if not is_traced(result.status) and int(result.status) == Status.DEGENERATE:
        raise ValueError(
            f"The data do not support {size} modes: from every start, some mode kept fewer than "
            f"the {least} steps that it needs. Try fewer modes, shared_noise or more restarts."
        )
    if not is_several(states):
        return result
    xp = namespace_for(result.status)
    parts = xp.split(xp.asarray(result.mode_probabilities), np.cumsum(lengths)[:-1])
    return with_fields(result, mode_probabilities=list(map(jnp.asarray, parts)))


def _validity(log: Log) -> Array:
    return unless(overflow_in(log.inputs, log.outcomes) == 0, Status.INVALID_DATA)


@solver("settings")
def _fit_recorded(log: Log, settings: hidden.Settings) -> Fit:
    assert log.modes is not None
    assert log.following is not None
    design = Design.of(log)
    one_hot = functools.partial(jax.nn.one_hot, num_classes=settings.modes, dtype=log.inputs.dtype)
    weights = one_hot(log.modes).T
    rough = design.fitted(weights, None, settings.shared_noise)
    model = design.fitted(weights, rough.coefficients, settings.shared_noise)

    counts, firsts = matmul(weights, one_hot(log.following)), jnp.sum(weights * log.first[None], -1)
    chain = jnp.where(counts.sum(-1, keepdims=True) > 0, counts, 1)
    chain /= chain.sum(-1, keepdims=True)
    likelihood = jnp.sum(weights * design.log_densities(model))
    likelihood += jnp.sum(counts * jnp.log(jnp.where(counts > 0, chain, 1)))
    known = in_range(log.modes, settings.modes) & (log.following < settings.modes)
    informative = (weights.sum(-1).min() >= settings.least) & jnp.isfinite(likelihood)
    return Fit(
        status=first_fault(
            _validity(log),
            unless(known, Status.INVALID_MODES),
            unless(informative, Status.DEGENERATE),
        ),
        steps=jnp.int32(1),
        dynamics=design.dynamics(model),
        chain=chain,
        counts=counts,
        first_modes=firsts / firsts.sum(),
        mode_probabilities=weights.T,
        log_likelihood=likelihood,
        history=likelihood[None],
    )


# EM ends at a tolerance, far from the round-off that an implicit derivative needs.
@solver("settings", differentiable=never)
def _fit_hidden(log: Log, key: PRNGKeyArray, limits: Limits, settings: hidden.Settings) -> Fit:
    design = Design.of(jax.lax.stop_gradient(log))
    tol = limits.tolerance(log.inputs, double=1e-7, single=1e-6)
    found = hidden.search(key, design, log.first, tol, settings)
    seen = hidden.posterior(design, log.first, found.model)
    order = jnp.argsort(-seen.modes.sum(-1))
    regression, chain, first = take(found.model, order)
    status = first_fault(
        _validity(log),
        unless(found.sound, Status.DEGENERATE),
        unless(found.converged, Status.MAX_STEPS),
    )
    return Fit(
        status=status,
        steps=found.steps,
        dynamics=design.dynamics(regression),
        chain=chain[:, order],
        counts=seen.counts[order][:, order],
        first_modes=first,
        mode_probabilities=seen.modes[order].T,
        log_likelihood=found.history[-1],
        history=found.history,
    )
