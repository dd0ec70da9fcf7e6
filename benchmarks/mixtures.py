"""Filters, merges and forecasts. Run as `python -m benchmarks.mixtures [section ...]`."""

import functools

import jax
import numpy as np
from filterpy.kalman import IMMEstimator, KalmanFilter

import mjls_jax as mj
from benchmarks.measure import members, problems, row, run_sections, seconds, timed
from benchmarks.peers import runnalls
from mjls_jax import mixtures
from tests.systems import covariances, family, mixture


def filters(steps=1000):
    row("Z, n, p", "filterpy, ms", "imm first call, s", "imm, ms", "gpb1", "gpb2", "difference")
    rng = np.random.default_rng(0)
    for modes, states, outputs in ((2, 2, 1), (3, 4, 2), (4, 12, 4)):
        A = rng.normal(size=(modes, states, states)) / (1.2 * states**0.5)
        C, noise = rng.normal(size=(outputs, states)), covariances(rng, modes, states)
        chain, measured = 0.8 * np.eye(modes) + 0.2 / modes, rng.normal(size=(steps, outputs))
        model = mj.Dynamics(A, 0, noise=noise), chain, mixtures.Sensor(C, 1.0), mj.Initial(0, 1)
        first, found = timed(mixtures.imm, *model, measured)
        peer, means = min(
            (timed(_filterpy, A, C, noise, chain, measured) for _ in range(2)), key=lambda x: x[0]
        )
        times = [
            1e3 * seconds(run, *model, measured, repeats=20)
            for run in (mixtures.imm, mixtures.gpb1, mixtures.gpb2)
        ]
        row(
            (modes, states, outputs),
            1e3 * peer,
            first,
            *times,
            f"{np.abs(found.mean - means).max():.0e}",
        )


def _filterpy(A, C, noise, chain, measured):
    bank = [KalmanFilter(*C.T.shape) for _ in chain]
    for z, one in enumerate(bank):
        one.F, one.Q, one.H, one.x = A[z], noise[z], C, np.zeros(C.shape[1])
    estimator, means = IMMEstimator(bank, np.ones(len(chain)), chain), []
    for measurement in measured:
        estimator.predict()
        estimator.update(measurement)
        means.append(estimator.x.copy())
    return np.array(means)


def merges():
    """Each mixture is merged to a quarter of its size."""
    row("n, K", "batch", "NumPy, ms", "first call, s", "bare, ms", "sweep, ms", "difference")
    for states, count, size in (
        (2, 16, 4096),
        (2, 64, 256),
        (4, 64, 256),
        (8, 64, 64),
        (2, 256, 16),
    ):
        batch = mj.stack(mixture(seed, count, states) for seed in range(size))
        merge = functools.partial(mixtures.merge, size=count // 4)
        arrays = jax.device_get(jax.tree.leaves(batch))
        peer, wanted = timed(runnalls.merge, *arrays, count // 4)
        first, found = timed(merge, batch)
        times = [seconds(merge, batch), seconds(functools.partial(mj.sweep, merge), batch)]
        difference = f"{np.abs(found.weights - wanted).max():.0e}"
        row((states, count), size, 1e3 * peer, first, *(1e3 * t for t in times), difference)
    row("K", "one mixture, ms")
    for count in (256, 1024, 4096):
        row(count, 1e3 * seconds(mixtures.merge, mixture(0, count), count // 4))


def forecasts():
    """Eight components for each mode, at α = 10."""
    row("T", "first call, s", "ms")
    for horizon in (100, 1000, 10_000):
        [problem] = members(problems((2, 2, 1, horizon), 1))
        inputs = problem, mj.solve(problem).policy, 8, 10.0
        row(
            horizon, timed(mixtures.forecast, *inputs)[0], 1e3 * seconds(mixtures.forecast, *inputs)
        )


def forward_passes():
    """Iterations of `guided_search` at ε = 5 until the cost is within 1e-6 of the optimum."""
    row("forward pass", "least", "median", "most", "more than exact", "fewer", "ms")
    robust, exact = functools.partial(mixtures.forecast, components=2, alpha=1.0), None
    for name, forward in (("exact", None), ("robust", robust)):
        counts, times = [], []
        for problem in map(family, range(50)):
            search = functools.partial(mj.guided_search, forward=forward)
            time, found = timed(search, problem, mj.Policy.gaussian(problem), 5.0, 60)
            counts.append(1 + np.sum(found.history > mj.solve(problem).cost * (1 + 1e-6)))
            times.append(1e3 * time)
        counts = np.array(counts)
        exact = counts if exact is None else exact
        spread = counts.min(), np.median(counts), counts.max()
        row(name, *spread, np.sum(counts > exact), np.sum(counts < exact), np.median(times))


if __name__ == "__main__":
    run_sections(filters, merges, forecasts, forward_passes)
