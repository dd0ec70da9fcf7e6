"""Filters for a hidden mode and a noisy measurement of the state.

All three update each mode's components and merge them into one. They differ only in how much
they merge again once the chain has branched the modes.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mjls_jax.model.layout import Layout, Part, laid_out, refuse_oversize, require_shape
from mjls_jax.model.mixture import Mixture
from mjls_jax.model.parts import Dynamics, Initial
from mjls_jax.model.problem import admit_model, read_chain
from mjls_jax.model.rules import COVARIANCE, FINITE, MEASURED, Rule
from mjls_jax.model.values import Numbers, real_array, require_type, whole_number
from mjls_jax.numerics import kernels
from mjls_jax.numerics.entropy import log_normalise, log_or_minus_infinity
from mjls_jax.numerics.gaussian import Components, log_density
from mjls_jax.numerics.kernels import matmul, matvec, sandwich
from mjls_jax.numerics.loops import scan_time
from mjls_jax.numerics.solver import solver
from mjls_jax.numerics.status import Result, Status, first_fault, overflow_in, unless
from mjls_jax.numerics.trees import in_precision, take, unchecked


class Sensor(Part):
    """After each step, y = C s' + offset + N(0, noise), with the terms of that step's mode.

    Each term may vary by mode, or by time and mode. A scalar is that multiple of the identity.
    """

    C: Float[Array, "#T #Z p n"] = laid_out("T Z", "p n")
    noise: Float[Array, "#T #Z p p"] = laid_out("T Z", "p p", COVARIANCE)
    offset: Float[Array, "#T #Z p"] = laid_out("T Z", "p")

    def __init__(self, C: Numbers, noise: Numbers, offset: Numbers = 0) -> None:
        self.C = self._read("C", C)
        sizes = {"p": self.C.shape[-2]} if self.C.ndim else {}
        self.noise = self._read("noise", noise, **sizes)
        self.offset = self._read("offset", offset, **sizes)


class Estimate(Result):
    """Given the measurements up to row t: the mode that drove step t, and the state after it.

    `log_likelihood` is that of all the measurements. `belief` is the joint law of the next mode
    and the last state; pass it as `initial` to carry on. One step's estimate has no time axis.
    """

    mode_probabilities: Float[Array, "*T Z"]
    mean: Float[Array, "*T n"]
    cov: Float[Array, "*T n n"]
    log_likelihood: Float[Array, ""]
    belief: Mixture


def imm(
    dynamics: Dynamics,
    chain: Numbers,
    sensor: Sensor,
    initial: Initial | Mixture,
    measurements: Numbers,
    actions: Numbers | None = None,
) -> Estimate:
    """The interacting multiple model filter, which keeps one Gaussian for each next mode.

    Args:
        dynamics: as in a `Problem`. The mode at step t drives the step to t + 1.
        chain: as in a `Problem`.
        sensor: how the state is measured after each step.
        initial: the law before the first step, or an earlier estimate's `belief`.
        measurements: `[T, p]`, or `[p]` for one step. NaN marks a missing entry.
        actions: `[T, m]`, or `[m]` for one step; zero by default.
    """
    return _run(_by_next_mode, dynamics, chain, sensor, initial, measurements, actions)


def gpb1(
    dynamics: Dynamics,
    chain: Numbers,
    sensor: Sensor,
    initial: Initial | Mixture,
    measurements: Numbers,
    actions: Numbers | None = None,
) -> Estimate:
    """As `imm`, but all modes share one Gaussian: the first-order pseudo-Bayesian filter."""
    return _run(_as_one, dynamics, chain, sensor, initial, measurements, actions)


def gpb2(
    dynamics: Dynamics,
    chain: Numbers,
    sensor: Sensor,
    initial: Initial | Mixture,
    measurements: Numbers,
    actions: Numbers | None = None,
) -> Estimate:
    """As `imm`, with a Gaussian for each pair of modes: the second-order pseudo-Bayesian filter."""
    return _run(_by_pair, dynamics, chain, sensor, initial, measurements, actions)


def as_belief(initial: Initial, num_modes: int, num_states: int) -> Mixture:
    """`initial` in the shape of an estimate's `belief`, to start the carry of a `lax.scan`."""
    require_type("initial", initial, Initial)
    modes, states = whole_number("num_modes", num_modes), whole_number("num_states", num_states)
    refuse_oversize((modes * states) ** 2, f"A belief over {modes} modes")
    initial = initial.expanded({"Z": modes, "n": states})
    first = jnp.eye(1, modes, dtype=initial.modes.dtype)
    return unchecked(
        Mixture,
        weights=initial.modes[:, None] * first,
        means=jnp.broadcast_to(initial.mean[:, None], (modes, modes, states)),
        covs=jnp.broadcast_to(initial.cov[:, None], (modes, modes, states, states)),
    )


def _by_pair(law: Components) -> Components:
    return law


def _by_next_mode(law: Components) -> Components:
    return jax.tree.map(lambda leaf: leaf[:, None], law.collapsed())


def _as_one(law: Components) -> Components:
    law = _by_next_mode(law)
    _, mean, cov = take(law, (slice(None), 0)).collapsed()
    means, covs = jnp.broadcast_to(mean, law.means.shape), jnp.broadcast_to(cov, law.covs.shape)
    return Components(law.log_weights, means, covs)


def _run(
    reduce: Callable,
    dynamics: Dynamics,
    chain: Numbers,
    sensor: Sensor,
    initial: Initial | Mixture,
    measurements: Numbers,
    actions: Numbers | None,
) -> Estimate:
    require_type("dynamics", dynamics, Dynamics)
    require_type("sensor", sensor, Sensor)
    if not isinstance(initial, Mixture):
        require_type("initial", initial, Initial)
    chain, states = read_chain("chain", chain), dynamics.num_states
    sizes = {"p": sensor.C.shape[-2] if sensor.C.ndim else states, "m": dynamics.num_actions}

    def rows(name: str, value: Numbers, axis: str, rule: Rule) -> Array:
        array = real_array(name, value)
        array = array[:, None] if array.ndim == sizes[axis] == 1 < len(array) else array
        return Layout(("T",), (axis,), rule, sizes[axis] == 1).read(name, array, sizes)

    measurements = rows("measurements", measurements, "p", MEASURED)
    sizes["T"] = len(measurements) if measurements.ndim == 2 else 1
    actions = None if actions is None else rows("actions", actions, "m", FINITE)
    modes = chain.shape[-1]
    entries = modes * (2 * sizes["T"] + 8 * modes) * (states + 1) ** 2 + measurements.size
    refuse_oversize(entries, f"Filtering {sizes['T']} measurements")
    return _filter(dynamics, chain, sensor, initial, measurements, actions, reduce=reduce)


@solver("reduce", abreast=True)
def _filter(
    dynamics: Dynamics,
    chain: Array,
    sensor: Sensor,
    initial: Initial | Mixture,
    measurements: Array,
    actions: Array | None,
    reduce: Callable[[Components], Components],
) -> Estimate:
    inputs = (dynamics, chain, sensor, initial, measurements, actions)
    dynamics, chain, sensor, initial, measured, actions = in_precision(inputs)
    measured, modes = jnp.atleast_2d(measured), chain.shape[-1]
    sizes = {"T": len(measured), "Z": modes, "p": measured.shape[-1]}
    sizes |= {"n": dynamics.num_states, "m": dynamics.num_actions}
    dynamics, chain, status = admit_model(dynamics, chain, sizes)
    sensor = sensor.expanded(sizes)
    first, initial_status = _admit_belief(initial, sizes)
    drift = dynamics.offset
    if actions is not None:
        drift += matvec(dynamics.B, jnp.atleast_2d(actions)[:, None])
    status = first_fault(
        status,
        unless(sensor.is_valid(), Status.INVALID_SENSOR),
        initial_status,
        unless(MEASURED.holds(measured) & FINITE.holds(drift), Status.INVALID_DATA),
    )
    first = first.padded(modes) if reduce is _by_pair else _by_next_mode(first)

    def step(law: Components, current: tuple) -> tuple[Components, tuple]:
        motion, sensor, measurement, log_chain = current
        law = _updated(law.moved(*motion), sensor, measurement)
        law = law.collapsed() if reduce is _by_pair else take(law, (slice(None), 0))
        log_modes, log_likelihood = log_normalise(law.log_weights)
        law = law._replace(log_weights=log_modes)
        branches = jax.tree.map(lambda leaf: leaf[:, None], law).branched(log_chain)
        return reduce(branches).padded(first.log_weights.shape[-1]), (law, log_likelihood)

    motion = (dynamics.A, drift, dynamics.noise)
    rows = (motion, sensor.normalised(), measured, log_or_minus_infinity(chain))
    last, (laws, log_likelihoods) = scan_time(step, first, rows, len(measured))
    laws = laws if measurements.ndim == 2 else take(laws, 0)
    _, mean, cov = laws.collapsed()
    path = jnp.exp(laws.log_weights), mean, cov
    status = first_fault(status, overflow_in(path, log_likelihoods.sum()))
    belief = Mixture.from_components(last.padded(modes))
    return Estimate(status, jnp.int32(len(measured)), *path, log_likelihoods.sum(), belief)


def _admit_belief(initial: Initial | Mixture, sizes: dict[str, int]) -> tuple[Components, Array]:
    if isinstance(initial, Initial):
        initial = as_belief(initial, sizes["Z"], sizes["n"])
    require_shape("initial.means", initial.means.shape, "Z K n", **sizes)
    law, status = initial.admitted()
    valid = (status == 0) & (jnp.abs(initial.weights.sum() - 1) <= 0.02)
    log_weights = law.log_weights - log_normalise(law.log_weights.ravel())[1]
    return law._replace(log_weights=log_weights), unless(valid, Status.INVALID_INITIAL)


def _updated(law: Components, sensor: Sensor, measurement: Float[Array, " p"]) -> Components:
    """The Kalman update of every component, in Joseph's form. Weights gain the evidence."""
    eps, seen = kernels.epsilon_of(law.means), ~jnp.isnan(measurement)[None, None]
    # A missing entry becomes a reading of pure noise, at the density 1.
    C = jnp.where(seen[..., None], sensor.C[:, None], 0)
    noise = jnp.where(seen[..., None] & seen[..., None, :], sensor.noise[:, None], 0)
    predicted = matvec(C, law.means) + sensor.offset[:, None]
    innovation = jnp.where(seen, measurement[None, None] - predicted, 0)

    # Counting round-off as noise keeps singular covariances positive definite.
    variances = lax.stop_gradient(kernels.diagonal(law.covs))
    round_off = 2 * (C.shape[-2] + C.shape[-1]) * eps
    least = round_off * (matvec(C**2, variances) + kernels.diagonal(noise)) + (eps * predicted) ** 2
    least = jnp.where(seen, least + kernels.tiny_of(least), 1 / (2 * math.pi))
    noise = kernels.add_diagonal(noise, lax.stop_gradient(least))

    reach = matmul(C, law.covs)
    white = kernels.whitener(matmul(reach, C.mT) + noise)
    gain = matmul(matmul(white, reach).mT, white)
    kept = kernels.identity_like(law.covs) - matmul(gain, C)
    covs = kernels.symmetrise(sandwich(kept, law.covs) + sandwich(gain, noise))
    return Components(
        law.log_weights + log_density(white, innovation),
        law.means + matvec(gain, innovation),
        kernels.add_diagonal(covs, lax.stop_gradient(round_off * matvec(kept**2, variances))),
    )
