"""Path integrals of diffusions, from Euler steps."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from mjls_jax.lmdp.diffusion import Diffusion, State, one_number, read_point
from mjls_jax.lmdp.problems import read_risk
from mjls_jax.lmdp.sampling import PathIntegral, estimate
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.options import read_function, read_positive
from mjls_jax.model.values import Numbers, require_type, whole_number
from mjls_jax.numerics.implicit import smooth_only_if
from mjls_jax.numerics.kernels import Scalar, matvec
from mjls_jax.numerics.solver import blank_failure
from mjls_jax.numerics.trees import select


class _Path(NamedTuple):
    state: State
    cost: Scalar
    log_ratio: Scalar
    least_rate: Scalar  # of the cost


def diffusion_path_integral(
    key: PRNGKeyArray,
    diffusion: Diffusion,
    final_cost: Callable,
    start: Numbers,
    step: Numbers,
    steps: int,
    samples: int,
    risk: Numbers = 0,
    proposal: Callable | None = None,
    terminal: Callable | None = None,
) -> PathIntegral:
    """Estimate one state's value and control from Euler paths, in any number of dimensions.

    Args:
        key: a JAX random key.
        diffusion: the dynamics and the running cost.
        final_cost: a function of the last state.
        start: the state, `[n]`.
        step: the length of a time step.
        steps: the horizon in steps or, with `terminal`, the longest path.
        samples: how many paths.
        risk: α. At 1, `control` is NaN, as the paths then hold no sign of it.
        proposal: a function of the time and the state that gives the control to sample under.
        terminal: a function that says whether a state ends the path. Derivatives are then NaN.
    """
    require_type("diffusion", diffusion, Diffusion)
    start, samples = read_point("start", start), whole_number("samples", samples)
    refuse_oversize(8 * samples * len(start) ** 2, f"{samples} paths")
    named = {"final_cost": final_cost, "proposal": proposal, "terminal": terminal}
    functions = [f and read_function(name, f) for name, f in named.items()]
    numbers = start, read_positive("step", step), 1 - read_risk(risk)
    return _path_integral(key, diffusion, functions, numbers, whole_number("steps", steps), samples)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _path_integral(
    key: Array, diffusion: Diffusion, functions: list, numbers: tuple, steps: int, samples: int
) -> PathIntegral:
    (final_cost, proposal, terminal), (start, step, kappa) = functions, numbers
    spread = diffusion.noise / jnp.sqrt(step)  # of the noise, seen as a control

    def has_ended(state: State) -> Any:
        return jnp.bool_(False) if terminal is None else one_number("terminal", terminal, state) > 0

    def advance(path: _Path, count: Array, key: Array) -> tuple[_Path, Array]:
        drift, B, rate = diffusion.terms(path.state)
        shake = jax.random.normal(jax.random.fold_in(key, count), B.shape[1:], B.dtype)
        push = jnp.zeros_like(shake)
        if proposal is not None:
            push = jnp.reshape(proposal(count.astype(step.dtype) * step, path.state), shake.shape)
        felt = push + spread * shake
        moved = _Path(
            path.state + step * (drift + matvec(B, felt)),
            path.cost + step * rate,
            path.log_ratio - jnp.sum(push * (shake + push / spread / 2)) / spread,
            jnp.minimum(path.least_rate, rate),
        )
        return select(has_ended(path.state), path, moved), felt

    def sample(key: Array) -> tuple[_Path, Array]:
        first, felt = advance(_Path(start, *jnp.zeros(3, start.dtype)), jnp.int32(0), key)
        return lax.fori_loop(1, steps, lambda t, path: advance(path, t, key)[0], first), felt

    paths, felt = jax.vmap(sample)(jax.random.split(key, samples))
    finished = jax.vmap(has_ended)(paths.state) | (terminal is None)
    finals = jax.vmap(functools.partial(one_number, "final_cost", final_cost))(paths.state)
    lowest = jnp.where(finished.any(), jnp.where(finished, finals, jnp.inf).min(), 0)
    totals = paths.cost + jnp.where(finished, finals, lowest)
    bounded = (kappa > 0) & (paths.least_rate >= 0).all()
    found, shares = estimate(
        jnp.int32(0), jnp.int32(steps), totals, paths.log_ratio, kappa, finished, bounded
    )
    control = jnp.where(kappa == 0, jnp.nan, matvec(felt.T, shares) / kappa)
    # Autodiff cannot see a path's exit move from one step to another.
    estimates = found.value, found.effective_samples, control
    value, effective, control = (smooth_only_if(jnp.bool_(terminal is None), x) for x in estimates)
    return blank_failure(PathIntegral(found.status, found.steps, value, effective, control))
