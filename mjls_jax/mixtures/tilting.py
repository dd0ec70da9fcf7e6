"""The costliest or cheapest law near a mixture (Eich 2021, sections 3.1 and 3.2)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mjls_jax.model.mixture import Mixture
from mjls_jax.model.options import (
    Limits,
    read_alpha,
    read_dual,
    read_dual_limits,
    read_number,
    read_sign,
)
from mjls_jax.model.quadratic import Quadratic
from mjls_jax.model.rules import NON_NEGATIVE, POSITIVE
from mjls_jax.model.values import Numbers, is_traced, require_type
from mjls_jax.numerics import entropy, kernels
from mjls_jax.numerics.dual import DualRoot, Optimiser, solve_dual, with_derivatives
from mjls_jax.numerics.gaussian import Components, damped
from mjls_jax.numerics.kernels import Scalar, inner, matmul, matvec
from mjls_jax.numerics.loops import run_search
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless
from mjls_jax.numerics.trees import in_precision, unchecked


class Tilt(Result):
    """The new `mixture`, its expected `cost`, its `kl` from the old, and the multiplier `alpha`.

    `alpha` is 0 if the KL given was too large to spend, and infinite if it was 0.
    """

    mixture: Mixture
    cost: Float[Array, ""]
    kl: Float[Array, ""]
    alpha: Float[Array, ""]


def tilt(
    mixture: Mixture,
    cost: Quadratic,
    *,
    alpha: Numbers | None = None,
    epsilon: Numbers | None = None,
    optimistic: bool = False,
    dual: Optimiser = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Tilt:
    """The law ∝ mixture·exp(cost/α), whose cost is the highest of any law with the same KL.

    Args:
        mixture: one mixture.
        cost: one quadratic function of the state.
        alpha: the price of KL. At or below `smallest_alpha` no tilt exists: that raises, or gives
            the status `NO_TILT` under a transformation.
        epsilon: the KL to spend, in place of `alpha`. Any amount has a tilt.
        optimistic: seek the lowest cost instead, with exp(−cost/α).
        dual: an optax optimiser to find α from `epsilon`, in place of Newton's method.
        tol: the fraction of `epsilon` that may go unspent; 1e-12, or 1e-5 in float32.
        max_steps: the most steps on α; 100, or 5000 for an optimiser.
    """
    result = _run(_move_components, mixture, cost, alpha, epsilon, optimistic, dual, tol, max_steps)
    if alpha is not None and not is_traced(result.status) and int(result.status) == Status.NO_TILT:
        raise ValueError(
            f"alpha is {float(alpha):.6g}, but this tilt exists only for alpha > "
            f"{float(smallest_alpha(mixture, cost, optimistic)):.6g}. Give a larger alpha, or "
            "epsilon."
        )
    return result


def reweight(
    mixture: Mixture,
    cost: Quadratic,
    *,
    alpha: Numbers | None = None,
    epsilon: Numbers | None = None,
    optimistic: bool = False,
    dual: Optimiser = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Tilt:
    """As `tilt`, but only the weights move: each by exp(its component's expected cost/α).

    It exists for every α. The KL is that of the weights, and cannot pass −log of the costliest
    component's weight, or the cheapest's if `optimistic`.
    """
    return _run(_keep_components, mixture, cost, alpha, epsilon, optimistic, dual, tol, max_steps)


def smallest_alpha(mixture: Mixture, cost: Quadratic, optimistic: bool = False) -> Scalar:
    """The α above which `tilt` exists; 0 if it always does."""
    _require_match(mixture, cost)
    return _smallest_alpha(mixture, cost, read_sign(optimistic))


@jax.jit
def _smallest_alpha(mixture: Mixture, cost: Quadratic, sign: Array) -> Scalar:
    root = kernels.square_root(mixture.components.covs)
    return jnp.maximum(
        2 * jnp.linalg.eigvalsh(sign * kernels.sandwich(root.mT, cost.matrix)).max(), 0
    )


def _require_match(mixture: Mixture, cost: Quadratic) -> None:
    require_type("mixture", mixture, Mixture)
    require_type("cost", cost, Quadratic)
    if mixture.weights.ndim > 1 or cost.matrix.ndim > 2:
        raise ValueError(
            f"One mixture and one cost are wanted, but weights has shape {mixture.weights.shape} "
            f"and cost.matrix {cost.matrix.shape}. Index them, or map with jax.vmap."
        )
    size = mixture.means.shape[-1]
    if len(cost.matrix) != size:
        raise ValueError(
            f"cost.matrix has shape {cost.matrix.shape}, but the mixture has {size} states, so it "
            f"must have shape {(size, size)}."
        )


def _run(
    move: Callable, mixture: Mixture, cost: Quadratic, alpha: Any, epsilon: Any, *options: Any
) -> Tilt:
    optimistic, dual, tol, max_steps = options
    _require_match(mixture, cost)
    if (alpha is None) == (epsilon is None):
        raise ValueError("Give exactly one of alpha and epsilon.")
    return _tilt(
        mixture,
        cost,
        None if alpha is None else read_alpha(alpha),
        None if epsilon is None else read_number("epsilon", epsilon),
        read_sign(optimistic),
        read_dual_limits(tol, max_steps, dual),
        move=move,
        dual=read_dual(dual),
    )


@solver("move", "dual", abreast=True)
def _tilt(
    mixture: Mixture,
    cost: Quadratic,
    alpha: Array | None,
    epsilon: Array | None,
    sign: Array,
    limits: Limits,
    move: Callable,
    dual: Optimiser,
) -> Tilt:
    old, status = mixture.admitted()
    cost = in_precision(cost, old.means.dtype)
    weights = jnp.exp(entropy.log_normalise(old.log_weights)[0])

    def tilted(beta: Scalar) -> tuple[Mixture, Scalar]:
        means, covs, log_gains, kls = move(old, cost, sign * beta)
        new, kl = entropy.tilt(weights, entropy.below_best(log_gains, weights))
        return unchecked(Mixture, weights=new, means=means, covs=covs), kl + jnp.sum(new * kls)

    if epsilon is None:
        assert alpha is not None
        alpha, steps = alpha.astype(weights.dtype), jnp.int32(0)
        (new, kl), allowed, outcome = tilted(1 / alpha), POSITIVE.holds(alpha), jnp.int32(0)
    else:
        epsilon = epsilon.astype(weights.dtype)
        tol = limits.tolerance(weights, double=1e-12, single=1e-5)
        unit = functools.partial(_unit_of_cost, old, cost, move)
        root = _spend(lambda beta: tilted(beta)[1], epsilon, unit, tol, limits.max_steps, dual)
        alpha, steps, allowed = root.alpha, root.steps, NON_NEGATIVE.holds(epsilon)
        new, kl = tilted(root.beta)
        outcome = root.status(kl, epsilon, tol + kernels.epsilon_of(kl) ** 0.5)

    expected = jnp.sum(new.weights * cost.expectation(new.means, new.covs))
    status = first_fault(
        status,
        unless(weights.sum() > 0, Status.INVALID_MIXTURE),
        unless(overflow_in(cost) == 0, Status.INVALID_COST),
        unless(allowed, Status.INVALID_BUDGET),
        unless(jnp.isfinite(new.covs), Status.NO_TILT),
        overflow_in(expected, kl),
        outcome,
    )
    return Tilt(status, steps, new, expected, kl, alpha)


def _spend(
    kl: Callable,
    epsilon: Scalar,
    unit: Callable[[], Scalar],
    tol: Scalar,
    max_steps: Array,
    dual: Optimiser,
) -> DualRoot:
    def search() -> DualRoot:
        scale = unit()  # so that log β is near 0, where floats are densest
        root = solve_dual(
            lambda beta: kl(beta / scale),
            epsilon,
            jnp.minimum(jnp.sqrt(epsilon), 0.3),
            jnp.full_like(scale, kernels.epsilon_of(scale) ** -0.75),  # then round-off sets weights
            tol=tol,
            max_steps=max_steps,
            optimiser=dual,
        )
        return root._replace(beta=root.beta / scale)

    return with_derivatives(run_search(search), kl, epsilon)


def _unit_of_cost(old: Components, cost: Quadratic, move: Callable) -> Scalar:
    """How far the cost varies, between the components and, if they move, within them."""
    expected = cost.expectation(old.means, old.covs)
    spread = -entropy.below_best(expected, old.live).min()
    if move is _move_components:
        slopes, curving = cost.slope(old.means), matmul(old.covs, cost.matrix)
        variances = jnp.sum(slopes * matvec(old.covs, slopes), -1) + 2 * inner(curving, curving.mT)
        spread += jnp.sqrt(jnp.abs(variances).max())
    return jnp.where(spread > 0, spread, 1)


def _keep_components(old: Components, cost: Quadratic, beta: Scalar) -> tuple[Array, ...]:
    """Each component's new mean and covariance, the log of its weight's gain, and its own KL."""
    expected = cost.expectation(old.means, old.covs)
    gains = beta * entropy.below_best(expected, old.live)
    return old.means, old.covs, gains, jnp.zeros_like(gains)


def _move_components(old: Components, cost: Quadratic, beta: Scalar) -> tuple[Array, ...]:
    W, pull = -beta * (cost.matrix + cost.matrix.T)[None], beta * cost.slope(old.means)
    covs, log_det, narrowing = damped(old.covs, W)
    shift = matvec(covs, pull)
    gains = beta * entropy.below_best(cost(old.means), old.live)
    gains += (jnp.sum(pull * shift, axis=-1) - log_det) / 2
    kls = (jnp.sum(shift * (pull - matvec(W, shift)), axis=-1) + narrowing) / 2
    return old.means + shift, covs, gains, kls
