"""The desirability of a diffusion as a sum of Gaussians, fitted at chosen states."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from mjls_jax.lmdp.bases import Gaussians, read_points
from mjls_jax.lmdp.diffusion import Diffusion, one_number
from mjls_jax.lmdp.problems import read_mask, read_risk
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.options import read_function, read_optimiser, read_positive
from mjls_jax.model.values import Numbers, is_traced, require_type, whole_number
from mjls_jax.numerics import kernels
from mjls_jax.numerics.implicit import implicit_root
from mjls_jax.numerics.kernels import Scalar, matmul, matvec
from mjls_jax.numerics.minimise import ADAM, descend
from mjls_jax.numerics.operators import invert_densely
from mjls_jax.numerics.solver import blank_failure
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless


class Collocation(Result):
    """z(x) = exp(log_scale)·weights'bases(x), with a leading time axis over a finite horizon.

    `residual` is the root mean square Bellman error in z, relative to z. `history` holds it for
    each iteration on the bases. `average_cost` is for a unit of time.
    """

    bases: Gaussians
    weights: Float[Array, "*T K"]
    log_scale: Float[Array, "*T"]
    risk: Float[Array, ""]
    average_cost: Float[Array, ""] | None
    residual: Float[Array, ""]
    history: Float[Array, " iterations"]

    def value(self, state: Numbers) -> Float[Array, "*T"]:
        """The cost to go from one state; NaN where the fitted z is not positive."""
        z = matvec(jnp.atleast_2d(self.weights), self.bases(jnp.asarray(state)))
        z = z.reshape(self.log_scale.shape)
        return -(jnp.log(jnp.where(z > 0, z, jnp.nan)) + self.log_scale) / (1 - self.risk)


class _Fit(NamedTuple):
    weights: Array
    log_scale: Array
    error: Scalar
    eigenvalue: Scalar | None = None


def collocate(
    diffusion: Diffusion,
    bases: Gaussians,
    states: Numbers,
    step: Numbers,
    risk: Numbers = 0,
    *,
    final_cost: Callable | None = None,
    terminal: Numbers | None = None,
    horizon: int | None = None,
    iterations: int = 0,
    optimiser: Any = ADAM,
) -> Collocation:
    """Solve the linear Bellman equation of Euler steps, projected on the bases at `states`.

    With `horizon` the problem has a finite horizon, with `terminal` a first exit, and with
    neither an average cost. The error in z can be the `residual` times the steps of a path.

    Args:
        diffusion: the dynamics and the running cost.
        bases: the Gaussians. Widths near their spacing keep the fit well conditioned.
        states: `[N, n]`, at least as many as there are bases.
        step: the length of a time step.
        risk: α, which must not be 1.
        final_cost: a function of the last state; 0 by default.
        terminal: a mask of the `states` that end the path.
        horizon: the number of steps.
        iterations: how many optimiser steps move the bases' centres and widths first.
        optimiser: an optax optimiser for that; Adam at rate 0.01 by default.
    """
    require_type("diffusion", diffusion, Diffusion)
    require_type("bases", bases, Gaussians)
    states, risk = read_points("states", states, n=bases.centres.shape[1]), read_risk(risk)
    if len(states) < len(bases.centres):
        raise ValueError(f"{len(states)} states cannot determine {len(bases.centres)} bases.")
    if not is_traced(risk) and risk == 1:
        raise ValueError("risk is 1, where the desirability is constant. Use discretise and solve.")
    if terminal is not None and horizon is not None:
        raise ValueError("Give terminal or horizon, not both.")
    refuse_oversize(8 * len(states) * bases.centres.size * states.shape[1], "This collocation")
    ending = final_cost and read_function("final_cost", final_cost)
    terminal = None if terminal is None else read_mask("terminal", terminal, len(states))
    horizon = None if horizon is None else whole_number("horizon", horizon)
    iterations = whole_number("iterations", iterations, least=0)
    inputs = diffusion, bases, states, read_positive("step", step), risk, ending, terminal
    return _collocate(*inputs, horizon, iterations, read_optimiser("optimiser", optimiser))


@functools.partial(jax.jit, static_argnums=(7, 8, 9))
def _collocate(
    diffusion: Diffusion,
    bases: Gaussians,
    states: Array,
    step: Scalar,
    risk: Scalar,
    final_cost: Callable | None,
    terminal: Array | None,
    horizon: int | None,
    iterations: int,
    optimiser: Any,
) -> Collocation:
    drifts, B, costs = jax.vmap(diffusion.terms)(states)
    covs, kappa = step * diffusion.noise**2 * matmul(B, B.mT), 1 - risk
    ending = functools.partial(one_number, "final_cost", final_cost or (lambda _: 0))
    log_final, decay = -kappa * jax.vmap(ending)(states), jnp.exp(-kappa * step * costs)

    def fit(bases: Gaussians) -> _Fit:
        F = jax.vmap(bases)(states)
        H = decay[:, None] * jax.vmap(bases.expected)(states + step * drifts, covs)
        if horizon is not None:
            return _finite_horizon(F, H, log_final, horizon)
        return _average_cost(F, H) if terminal is None else _first_exit(F, H, log_final, terminal)

    history = jnp.zeros(0, states.dtype)
    if iterations:
        bases, history = descend(
            lambda bases: jnp.log(fit(bases).error), bases, optimiser, iterations
        )
    weights, log_scale, error, eigenvalue = fit(bases)
    average = None if eigenvalue is None else -jnp.log(eigenvalue) / (kappa * step)
    status = first_fault(
        unless(jnp.isfinite(kappa) & (kappa != 0), Status.INVALID_TASK),
        overflow_in(weights, log_scale, average),
        unless(matmul(jnp.atleast_2d(weights), jax.vmap(bases)(states).T) > 0, Status.NOT_POSITIVE),
    )
    result = Collocation(
        status=status,
        steps=jnp.int32(iterations),
        bases=bases,
        weights=weights,
        log_scale=log_scale,
        risk=risk,
        average_cost=average,
        residual=error,
        history=jnp.exp(history),
    )
    return blank_failure(result)


def _least_squares(matrix: Float[Array, "N K"]) -> Float[Array, "K N"]:
    """The left inverse. A ridge at round-off keeps it finite where bases coincide."""
    ridge = kernels.epsilon_of(matrix) * jnp.linalg.norm(lax.stop_gradient(matrix))
    identity = jnp.eye(matrix.shape[1], dtype=matrix.dtype)
    Q, R = jnp.linalg.qr(jnp.concatenate([matrix, ridge * identity]))
    return solve_triangular(R, Q[: len(matrix)].T)


def _relative(error: Array, z: Array) -> Scalar:
    return jnp.sqrt(jnp.sum(error**2) / jnp.sum(z**2) + kernels.epsilon_of(z) ** 2)


def _first_exit(F: Array, H: Array, log_final: Array, terminal: Array) -> _Fit:
    log_final = jnp.where(terminal, log_final, -jnp.inf)
    matrix, wanted = jnp.where(terminal[:, None], F, F - H), jnp.exp(log_final - log_final.max())
    # The residual is made orthogonal to the bases. Least squares would shift it inside, where it
    # is small at each step but adds up over a path.
    inverse = _least_squares(F)
    weights = kernels.solve_general(matmul(inverse, matrix), matmul(inverse, wanted[:, None]))[:, 0]
    error = _relative(matvec(matrix, weights) - wanted, matvec(F, weights))
    return _Fit(weights, log_final.max(), error)


def _finite_horizon(F: Array, H: Array, log_final: Array, horizon: int) -> _Fit:
    inverse = _least_squares(F)

    def step(ahead: tuple[Array, Scalar], _: None) -> tuple[tuple, tuple]:
        z, log_scale = ahead
        size = jnp.abs(z).max()  # taken out at each step, so that z cannot underflow
        weights, log_scale = matvec(inverse, z / size), log_scale + jnp.log(size)
        error = _relative(matvec(F, weights) - z / size, z / size)
        return (matvec(H, weights), log_scale), (weights, log_scale, error)

    last = jnp.exp(log_final - log_final.max()), log_final.max()
    weights, log_scales, errors = lax.scan(step, last, length=horizon + 1, reverse=True)[1]
    return _Fit(weights, log_scales, jnp.sqrt(jnp.mean(errors**2)))


def _average_cost(F: Array, H: Array) -> _Fit:
    """The largest real eigenvalue whose z has one sign, or nearly."""
    M, mean = matmul(_least_squares(F), H), F.mean(0)
    values, vectors = jnp.linalg.eig(lax.stop_gradient(M))
    z = matmul(lax.stop_gradient(F), vectors.real)
    positive = (values.imag == 0) & (values.real > 0)
    purity = jnp.where(positive, jnp.abs(z.sum(0)) / jnp.abs(z).sum(0), 0)
    chosen = jnp.argmax(jnp.where(purity >= 0.95 * purity.max(), values.real, -jnp.inf))
    root = jnp.append(vectors.real[:, chosen] / z[:, chosen].mean(), values.real[chosen])

    def residual(root: Array) -> Array:
        weights, value = root[:-1], root[-1]
        return jnp.append(matvec(M, weights) - value * weights, jnp.sum(mean * weights) - 1)

    root = implicit_root(residual, root, inverse=jax.tree_util.Partial(invert_densely))
    weights, z = root[:-1], root[-1] * matvec(F, root[:-1])
    return _Fit(weights, jnp.zeros_like(root[-1]), _relative(matvec(H, weights) - z, z), root[-1])
