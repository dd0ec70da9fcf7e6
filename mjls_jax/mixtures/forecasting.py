"""The state's law over time, as a mixture for each mode (Eich 2021, section 3.3)."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.mixtures.reduction import merged, refuse_long_merge
from mjls_jax.model.layout import Layout, refuse_oversize
from mjls_jax.model.mixture import Mixture
from mjls_jax.model.options import read_alpha, read_sign
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem
from mjls_jax.model.rules import POSITIVE
from mjls_jax.model.values import Numbers, require_type, whole_number
from mjls_jax.numerics.entropy import below_best, log_normalise, log_or_minus_infinity
from mjls_jax.numerics.gaussian import Components
from mjls_jax.numerics.loops import scan_time
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless
from mjls_jax.numerics.trees import in_precision, prepend, select, zero_unless
from mjls_jax.passes.backward import lookahead_values
from mjls_jax.passes.forward import Moments
from mjls_jax.passes.system import System, admit_pair, as_quadratic, close_policy


class Forecast(Result):
    """`mixtures[t, z]` holds joint weights, which sum to the probability of mode z at step t.

    `step_costs` are discounted and sum to `cost`. They and `moments` are those of the mixtures.
    """

    mixtures: Mixture
    cost: Float[Array, ""]
    step_costs: Float[Array, " T+1"]
    moments: Moments

    @property
    def marginals(self) -> Mixture:
        """The state's law at each step, whatever the mode."""
        axis = self.mixtures.weights.ndim - 2
        return jax.tree.map(lambda leaf: lax.collapse(leaf, axis, axis + 2), self.mixtures)


def forecast(
    problem: Problem,
    policy: Policy,
    components: int,
    alpha: Numbers | None = None,
    optimistic: bool = False,
    lookahead: int | None = None,
    *,
    start: Mixture | None = None,
) -> Forecast:
    """The exact branching mixture while it fits, and a merged one from then on.

    Merging keeps the moments, so without `alpha` the cost is that of `evaluate`.

    Args:
        problem: the problem.
        policy: any policy of matching sizes.
        components: the most components for each mode. It is static under `jit`.
        alpha: if given, a mode's components are reweighted by exp(cost to go/α) before each merge.
            The mode keeps its probability.
        optimistic: reweight towards low costs instead.
        lookahead: how many later steps the cost to go counts: 0 for the stage cost alone, and all
            by default. It is static.
        start: the first state's law, or one for each mode, in place of `problem.initial`'s
            Gaussians. The modes' probabilities stay those of `problem.initial`.
    """
    require_type("problem", problem, Problem)
    require_type("policy", policy, Policy)
    if problem.mode_delay:
        raise ValueError("forecast needs a problem without mode_delay. evaluate gives the moments.")
    size = whole_number("components", components)
    if start is not None:
        require_type("start", start, Mixture)
        Layout(("Z",), ("K", "n")).check("start.means", start.means.shape, problem.sizes)
    modes, horizon = problem.num_modes, problem.horizon
    entries = 4 * modes * size * (problem.num_states + 1) ** 2 * (horizon + 1 + modes)
    refuse_oversize(entries, f"A forecast with {size} components")
    steps = horizon if lookahead is None else whole_number("lookahead", lookahead, least=0)
    alpha = None if alpha is None else read_alpha(alpha)
    sign = read_sign(optimistic)
    return _forecast(problem, policy, start, alpha, sign, size=size, lookahead=min(steps, horizon))


@solver("size", "lookahead")
def _forecast(
    problem: Problem,
    policy: Policy,
    start: Mixture | None,
    alpha: Array | None,
    sign: Array,
    size: int,
    lookahead: int,
) -> Forecast:
    system, policy, status = admit_pair(problem, policy)
    loop, values = close_policy(system, policy), None
    local = system._replace(origin=jnp.zeros_like(system.origin))  # states stay relative to it
    first, start_status = _first_law(system, start, size)
    status = first_fault(status, start_status)
    given = 1 if start is None else start.weights.shape[-1]
    fits = given * problem.num_modes ** min(problem.horizon, 64) <= size
    if not fits:
        refuse_long_merge(max(problem.num_modes * size, given))
    if alpha is not None:
        status = first_fault(status, unless(POSITIVE.holds(alpha), Status.INVALID_BUDGET))
        pull = sign * system.weights / alpha.astype(system.weights.dtype)
        value = as_quadratic(local, lookahead_values(system, loop, lookahead))
        values = pull[1:], jax.tree.map(lambda leaf: leaf[1:, :, None], value)

    def step(law: Components, current: tuple) -> tuple[Components, Components]:
        log_chain, F, noise, value = current
        law = law.moved(F[:, :-1, :-1], F[:, :-1, -1], noise[:, :-1, :-1]).branched(log_chain)
        if value is not None:
            costs = value[0] * value[1].expectation(law.means, law.covs)
            crowded = law.live.sum(-1) > size
            law = law._replace(
                log_weights=select(crowded, _reweighted(law, costs), law.log_weights)
            )
        law = jax.vmap(functools.partial(merged, size=size, fits=fits))(law)
        return law, law

    inputs = (log_or_minus_infinity(system.chain), loop.F, loop.noise, values)
    later = scan_time(step, first, inputs, system.horizon)[1]
    laws = prepend(first, later)

    log_modes, mean, cov = laws.collapsed()
    modes = jnp.exp(log_modes)
    stage_costs = as_quadratic(local, lookahead_values(system, loop, 0))
    costs = system.weights * jnp.sum(modes * stage_costs.expectation(mean, cov), axis=-1)
    moments = Moments(modes, zero_unless(log_modes > -jnp.inf, mean + system.origin), cov)
    mixtures = Mixture.from_components(laws._replace(means=laws.means + system.origin[:, None]))
    status = first_fault(status, overflow_in(costs.sum(), mixtures))
    return Forecast(status, jnp.int32(system.horizon), mixtures, costs.sum(), costs, moments)


def _first_law(system: System, start: Mixture | None, size: int) -> tuple[Components, Array]:
    log_modes = log_or_minus_infinity(system.modes)[:, None]
    if start is None:
        law = Components(log_modes, system.mean[:, None, :-1], system.cov[:, None, :-1, :-1])
        return law.padded(size), jnp.int32(0)

    law, status = in_precision(start, log_modes.dtype).admitted()
    leading = law.log_weights.ndim - 1
    law = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(log_modes), *x.shape[leading:])), law)
    status = first_fault(
        status, unless(law.live.any(-1) | (system.modes == 0), Status.INVALID_MIXTURE)
    )
    log_weights = log_modes + log_normalise(law.log_weights)[0]
    law = Components(log_weights, law.means - system.origin[:1], law.covs).padded(size)
    return jax.vmap(functools.partial(merged, size=size))(law), status


def _reweighted(law: Components, exponents: Float[Array, "Z K"]) -> Float[Array, "Z K"]:
    log_shares = log_normalise(law.log_weights + below_best(exponents, law.live))[0]
    return log_shares + log_normalise(law.log_weights)[1][:, None]
