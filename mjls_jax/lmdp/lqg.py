"""Linear dynamics with Gaussian noise, whose desirabilities are sums of Gaussians."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.lmdp.composition import blend
from mjls_jax.lmdp.diffusion import read_point
from mjls_jax.lmdp.problems import read_risk
from mjls_jax.model.indices import in_range, read_index
from mjls_jax.model.layout import Layout, read_array, refuse_oversize, require_shape
from mjls_jax.model.mixture import Mixture
from mjls_jax.model.quadratic import Quadratic
from mjls_jax.model.rules import COVARIANCE, PROBABILITIES
from mjls_jax.model.values import Numbers, require_type, whole_number
from mjls_jax.numerics import kernels
from mjls_jax.numerics.gaussian import damped, log_density
from mjls_jax.numerics.kernels import Scalar, inner, matmul, matvec
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless
from mjls_jax.numerics.trees import prepend, select, take, unchecked


class LinearGaussian(Result):
    """`primitives` holds each step's value of each final cost, with axes `[T + 1, K]`."""

    primitives: Quadratic
    weights: Float[Array, " K"]
    A: Float[Array, "n n"]
    noise: Float[Array, "n n"]
    risk: Float[Array, ""]

    def value(self, state: Numbers) -> Float[Array, " T+1"]:
        """The composite cost to go from one state, at each step."""
        return blend(self.weights, self.primitives(read_point("state", state)), 1 - self.risk)[0]

    def closed_loop(self, t: Numbers, state: Numbers) -> Mixture:
        """The law of the state after step t, under both players' optimal policies."""
        state = read_point("state", state)
        kappa = 1 - self.risk
        horizon = len(self.primitives.constant) - 1
        t = jnp.asarray(read_index("t", t, horizon))
        now, ahead = (take(self.primitives, t.astype(jnp.int32) + k) for k in (0, 1))
        covs, mean = damped(self.noise[None], 2 * kappa * ahead.matrix)[0], matvec(self.A, state)
        shares = jnp.where(in_range(t, horizon), blend(self.weights, now(state), kappa)[1], jnp.nan)
        means = mean[None] - kappa * matvec(covs, ahead.slope(mean))
        return unchecked(Mixture, weights=shares, means=means, covs=covs)


def solve_lqg(
    A: Numbers,
    noise: Numbers,
    cost: Quadratic,
    final_cost: Quadratic | Mixture,
    horizon: int,
    risk: Numbers = 0,
    weights: Numbers | None = None,
) -> LinearGaussian:
    """Solve in closed form for the passive law N(A·x, noise), whose covariance may be singular.

    Args:
        A: `[n, n]`.
        noise: `[n, n]`.
        cost: the cost of a state, with no factor ½.
        final_cost: a quadratic; K quadratics, composed by `weights`; or a mixture, whose density
            is the final desirability.
        horizon: the number of steps.
        risk: α. With a mixture it must not be 1.
        weights: probabilities for the K quadratics; uniform by default.
    """
    require_type("cost", cost, Quadratic)
    sizes, square = {"n": cost.matrix.shape[-1]}, Layout((), ("n", "n"))
    square.check("cost.matrix", cost.matrix.shape, sizes)
    A = square.read_expanded("A", A, sizes)
    noise = square._replace(rule=COVARIANCE).read_expanded("noise", noise, sizes)
    if isinstance(final_cost, Mixture):
        if weights is not None:
            raise ValueError("A mixture has weights of its own, so give none.")
        shape, weights = final_cost.covs.shape, final_cost.weights
    else:
        require_type("final_cost", final_cost, Quadratic)
        final_cost = final_cost if final_cost.matrix.ndim > 2 else take(final_cost, None)
        shape = final_cost.matrix.shape
    require_shape("final_cost", shape, "K n n", **sizes)
    weights = jnp.full(shape[0], 1 / shape[0]) if weights is None else weights
    weights = read_array("weights", weights, "K", PROBABILITIES, K=shape[0])
    horizon = whole_number("horizon", horizon)
    refuse_oversize(4 * horizon * shape[0] * (shape[1] + 1) ** 2, f"A horizon of {horizon}")
    return _solve_lqg(A, noise, cost, final_cost, weights, read_risk(risk), horizon=horizon)


@solver("horizon", abreast=True)
def _solve_lqg(
    A: Array,
    noise: Array,
    cost: Quadratic,
    final: Quadratic | Mixture,
    weights: Array,
    risk: Scalar,
    horizon: int,
) -> LinearGaussian:
    kappa = 1 - risk
    status = unless(COVARIANCE.holds(noise) & jnp.isfinite(A).all(), Status.INVALID_DYNAMICS)
    if isinstance(final, Mixture):
        (_, means, covs), valid = final.admitted()
        white = kernels.whitener(select(weights > 0, covs, kernels.identity_like(covs)))
        precision = matmul(white.mT, white) / kappa
        final = Quadratic(
            precision / 2, -matvec(precision, means), -log_density(white, means) / kappa
        )
        status = first_fault(status, valid, unless(jnp.isfinite(white), Status.INVALID_MIXTURE))

    def step(ahead: Quadratic, _: Any) -> tuple[Quadratic, Quadratic]:
        V, b = kernels.symmetrise(ahead.matrix), ahead.vector
        cov, _, narrowing = damped(noise[None], 2 * kappa * V)
        kept = kernels.identity_like(V) - 2 * kappa * matmul(V, cov)
        # log det(I + 2κ·noise·V) / 2κ, in terms that have a limit at κ = 0.
        swell = matmul(noise, V)
        limit = kappa * inner(swell.mT, swell - 8 / 3 * kappa * matmul(swell, swell))
        exact = narrowing / jnp.where(kappa == 0, 1, 2 * kappa)
        spread = inner(cov, V) + jnp.where(kappa == 0, limit, exact)
        constant = ahead.constant + spread - kappa * jnp.sum(b * matvec(cov, b), axis=-1) / 2
        matrix, vector = kernels.sandwich(A.T, matmul(kept, V)), matvec(A.T, matvec(kept, b))
        earlier = Quadratic(
            cost.matrix[None] + matrix, cost.vector[None] + vector, cost.constant + constant
        )
        return earlier, ahead

    first, later = lax.scan(step, final, length=horizon, reverse=True)
    primitives = prepend(first, later)
    valid = (overflow_in(cost, final, risk) == 0) & PROBABILITIES.holds(weights)
    status = first_fault(
        status, unless(valid, Status.INVALID_TASK), unless(overflow_in(first) == 0, Status.DIVERGES)
    )
    return LinearGaussian(status, jnp.int32(horizon), primitives, weights, A, noise, risk)
