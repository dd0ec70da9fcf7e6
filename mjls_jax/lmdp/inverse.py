"""Inverse optimal control: the cost under which observed transitions are most likely."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mjls_jax.lmdp.bases import read_points
from mjls_jax.lmdp.graph import spread
from mjls_jax.lmdp.learning import read_pairs
from mjls_jax.lmdp.policy_gradient import read_features
from mjls_jax.lmdp.problems import read_ending, read_risk
from mjls_jax.lmdp.transitions import States, Transitions, read_transitions, require_stochastic
from mjls_jax.model.indices import in_range
from mjls_jax.model.options import Limits, read_limits, read_number, read_optimiser
from mjls_jax.model.values import Numbers, is_traced, whole_number
from mjls_jax.numerics import kernels
from mjls_jax.numerics.kernels import Scalar, matmul, matvec
from mjls_jax.numerics.minimise import ADAM, descend, minimise
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, unless
from mjls_jax.numerics.trees import with_fields

_MAX_STEPS = 5000


class Inference(Result):
    """The fitted `value`, up to a constant, and the `cost` for which it is optimal.

    At terminal states `cost` is the final cost, up to that constant. If the data come from an
    average-cost problem, it is the cost less the average. `identified` marks the states whose cost
    rests on data: they and all their successors were entered. With features, the value is
    `features @ parameters`; `model` is the features that were learnt.
    """

    value: Float[Array, " S"]
    cost: Float[Array, " S"]
    identified: Bool[Array, " S"]
    log_likelihood: Float[Array, ""]
    parameters: Float[Array, " F"]
    model: Any = None


class _Data(eqx.Module):
    """All that the likelihood needs of the transitions."""

    law: Transitions
    departures: States
    arrivals: States
    passive_likelihood: Scalar
    status: Array

    def loss(self, V: States) -> Scalar:
        """How far the log-likelihood of the closed loop ∝ P·exp(−V) falls short of P's."""
        soft = self.law.soft_mean(self.law.at_targets(V), jnp.ones((), V.dtype))[0]
        return jnp.sum(
            self.arrivals * V - self.departures * jnp.where(self.departures > 0, soft, 0)
        )


def infer_cost(
    passive: Any,
    states: Numbers,
    next_states: Numbers,
    features: Numbers | None = None,
    risk: Numbers = 0,
    terminal: Numbers | None = None,
    *,
    ridge: Numbers = 1e-3,
    tol: float | None = None,
    max_steps: int = _MAX_STEPS,
) -> Inference:
    """Fit the value by maximum likelihood, which is convex, and read the cost off it.

    Args:
        passive: the passive law, as a problem takes it.
        states: where each observed transition began, in any shape.
        next_states: where each ended.
        features: `[S, F]`, of which the value is a linear combination; by default each state has
            a value of its own.
        risk: α, which must not be 1.
        terminal: a mask of the states that end a path. Transitions from them are ignored.
        ridge: the precision of a Gaussian prior on κ·value, which keeps it finite at states that
            were never entered.
        tol: the largest gradient, in standard errors; 1e-4, or 1e-2 in float32.
        max_steps: the most L-BFGS steps.
    """
    inputs = _read(passive, states, next_states, risk, terminal)
    features = None if features is None else read_features(features, inputs[0].size)
    return _infer(*inputs, features, read_number("ridge", ridge), read_limits(tol, max_steps))


def learn_cost(
    passive: Any,
    states: Numbers,
    next_states: Numbers,
    model: Callable,
    points: Numbers,
    iterations: int,
    risk: Numbers = 0,
    terminal: Numbers | None = None,
    *,
    optimiser: Any = ADAM,
    ridge: Numbers = 1e-3,
) -> Inference:
    """As `infer_cost`, with features that are learnt too, which is not convex.

    `model` is an Equinox module, such as `Gaussians` or a network, that maps one row of `points`,
    `[S, n]`, to that state's features. The `optimiser`, Adam at rate 0.01 by default, takes
    `iterations` steps on the model and the parameters together.
    """
    inputs = _read(passive, states, next_states, risk, terminal)
    points, ridge = read_points("points", points, K=inputs[0].size), read_number("ridge", ridge)
    optimiser = read_optimiser("optimiser", optimiser)
    iterations, (law, pairs, kappa, ended) = whole_number("iterations", iterations), inputs

    def inferred(model: Callable) -> Inference:
        features = read_features(jax.vmap(model)(points), law.size)
        return _infer(*inputs, features, ridge, read_limits(None, _MAX_STEPS))

    start = model, kappa * inferred(model).parameters
    model = _learn(law, pairs, ended, start, points, optimiser, iterations)
    return with_fields(inferred(model), model=model)


def _read(
    passive: Any, states: Numbers, next_states: Numbers, risk: Numbers, terminal: Any
) -> tuple[Transitions, tuple, Scalar, Array]:
    law, risk = read_transitions("passive", passive), read_risk(risk)
    ended = read_ending(terminal, law.size)
    require_stochastic("passive", law, ended)
    if not is_traced(risk) and risk == 1:
        raise ValueError(
            "risk is 1, where the closed loop is passive and says nothing of the cost."
        )
    return law, read_pairs(states, next_states, law.size), 1 - risk, ended


def _tally(law: Transitions, pairs: tuple[Array, Array], ended: Array) -> _Data:
    law, status = law.admitted(ended)
    sources, targets = (each.astype(jnp.int32) for each in pairs)
    counted = (~ended[sources]).astype(law.probabilities.dtype)

    def chance(pair: tuple[Array, Array]) -> Scalar:
        places, probabilities = law.row(pair[0])
        return jnp.sum(jnp.where(places == pair[1], probabilities, 0))

    chances = lax.map(chance, (sources, targets), batch_size=max(2**16 // law.width, 1))
    chances = jnp.where(counted > 0, chances, 1)
    possible = (chances > 0).all() & in_range(jnp.stack(pairs), law.size).all() & counted.any()
    departures, arrivals = (jnp.bincount(x, counted, length=law.size) for x in (sources, targets))
    status = first_fault(status, unless(possible, Status.INVALID_DATA))
    return _Data(law, departures, arrivals, jnp.log(chances).sum(), status)


@eqx.filter_jit
def _learn(
    law: Transitions,
    pairs: tuple,
    ended: Array,
    start: tuple,
    points: Array,
    optimiser: Any,
    iterations: int,
) -> Any:
    data = _tally(law, pairs, ended)

    def loss(both: tuple) -> Scalar:
        return data.loss(matvec(jax.vmap(both[0])(points), both[1])) / data.arrivals.sum()

    return descend(loss, start, optimiser, iterations)[0][0]


@solver()
def _infer(
    law: Transitions,
    pairs: tuple,
    kappa: Scalar,
    ended: Array,
    features: Array | None,
    ridge: Scalar,
    limits: Limits,
) -> Inference:
    data = _tally(law, pairs, ended)
    law, entered = data.law, data.arrivals > 0
    # The arrivals bound the curvature. In units that make that bound 1, L-BFGS is quick.
    curvature = lax.stop_gradient(data.arrivals + ridge) + 1e-3
    if features is None:
        size, parameters_of = law.size, lambda x: x / jnp.sqrt(curvature)
    else:
        gram = lax.stop_gradient(matmul(features.T, curvature[:, None] * features))
        floor = kernels.epsilon_of(gram) ** 0.7 * jnp.diagonal(gram) + kernels.tiny_of(gram)
        white = kernels.whitener(kernels.add_diagonal(gram, floor))
        size, parameters_of = len(gram), lambda x: matvec(white.T, x)

    def values(x: Array) -> States:
        return parameters_of(x) if features is None else matvec(features, parameters_of(x))

    x, status, steps = minimise(
        lambda x: data.loss(values(x)) + ridge * jnp.sum(values(x) ** 2) / 2,
        jnp.zeros(size, curvature.dtype),
        limits.tolerance(curvature, double=1e-4, single=1e-2),
        jnp.where(data.status == 0, limits.max_steps, 0),
    )
    value = values(x) / kappa
    cost = value - jnp.where(ended, 0, law.soft_mean(law.at_targets(value), kappa)[0])

    # Only the successors of one observed state can be compared, and so those linked through them.
    def linked(known: Array) -> Array:
        return entered & law.leads_from((data.departures > 0) & law.leads_into(known))

    busiest = jnp.arange(law.size) == data.arrivals.argmax()
    known = spread(linked, busiest) >= 0 if features is None else entered
    status = first_fault(
        data.status,
        unless(jnp.isfinite(kappa) & (kappa != 0) & (ridge >= 0), Status.INVALID_TASK),
        status,
        unless(known == entered, Status.AMBIGUOUS),
    )
    identified = known & (ended | ~law.leads_into(~known))
    likelihood = data.passive_likelihood - data.loss(values(x))
    return Inference(status, steps, value, cost, identified, likelihood, parameters_of(x) / kappa)
