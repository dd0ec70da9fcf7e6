"""Stationary control and fits. Run as `python -m benchmarks.deployment [section ...]`."""

import functools

import jax
import numpy as np
from dynamax.hidden_markov_model import LinearAutoregressiveHMM
from quantecon import LQMarkov
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds

import mjls_jax as mj
from benchmarks.measure import members, peak_megabytes, problems, row, run_sections, seconds, timed
from tests.systems import trajectories


def stationary():
    """QuantEcon up to 0.13.0 solves slightly different equations, so only its time counts."""
    problem = mj.examples.samuelson()
    A, B, Q, R, chain = jax.device_get(
        [
            x[0]
            for x in (
                problem.dynamics.A,
                problem.dynamics.B,
                problem.cost.Q,
                problem.cost.R,
                problem.chain,
            )
        ]
    )
    peer = LQMarkov(chain, R, Q, A, np.broadcast_to(B, (3, 2, 1)), beta=1 - 1e-12)
    row("problem", "QuantEcon, ms", "first call, s", "bare, ms", "jit, ms", "peak MB", "success")
    cases = {"Samuelson": problem} | {
        size: members(problems((*size, 1), 1))[0] for size in ((4, 8, 3), (10, 50, 20))
    }
    for name, each in cases.items():
        inputs, repeats = (each.dynamics, each.chain, each.cost), 200 if each is problem else 2
        first, found = timed(mj.solve_stationary, *inputs)
        times = [
            1e3 * seconds(f, *inputs, repeats=repeats)
            for f in (mj.solve_stationary, jax.jit(mj.solve_stationary))
        ]
        theirs = 1e3 * seconds(peer.stationary_values, repeats=10) if each is problem else ""
        row(
            name, theirs, first, *times, peak_megabytes(mj.solve_stationary, *inputs), found.success
        )


def _dynamax(states, modes, starts):
    """EM from k-means, compiled and mapped over the starts, for the fewest steps that converge."""
    model = LinearAutoregressiveHMM(modes, states.shape[1], num_lags=1)
    data = states[1:], states[:-1]
    firsts = [
        model.initialize(jax.random.PRNGKey(i), "kmeans", emissions=data[0]) for i in range(starts)
    ]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(first[0] for first in firsts))

    def run(parameters, steps):
        fitted = model.fit_em(parameters, firsts[0][1], *data, num_iters=steps, verbose=False)[0]
        return model.marginal_log_prob(fitted, *data)

    def compiled(steps):
        return functools.partial(jax.jit(jax.vmap(functools.partial(run, steps=steps))), stacked)

    best = np.nanmax(compiled(320)())
    return next(
        call
        for call in map(compiled, (10, 20, 40, 80, 160, 320))
        if np.nanmax(call()) > best - 0.01
    )


def fits():
    row("data", "program", "first call, s", "ms", "log-likelihood")
    series = np.asarray(fedfunds)
    peer = MarkovRegression(series[1:], 2, exog=series[:-1])
    for starts in (1, 16):
        ours = functools.partial(mj.fit, series, num_modes=2, shared_noise=True, restarts=starts)
        first, found = timed(ours)
        row(
            "federal funds",
            f"fit, {starts} starts",
            first,
            1e3 * seconds(ours),
            f"{found.log_likelihood:.3f}",
        )
        theirs = functools.partial(peer.fit, search_reps=starts - 1, cov_type="none")
        row("", f"statsmodels, {starts} starts", "", 1e3 * seconds(theirs), f"{theirs().llf:.3f}")
    for modes, states, steps in ((2, 2, 1000), (3, 4, 5000)):
        [data] = trajectories(0, [steps], modes, states, actions=0)[1]
        ours = functools.partial(mj.fit, data, num_modes=modes)
        first, found = timed(ours)
        row(
            f"Z, n, T = {modes}, {states}, {steps}",
            "fit, 16 starts",
            first,
            1e3 * seconds(ours),
            f"{found.log_likelihood:.3f}",
        )
        theirs = _dynamax(data, modes, 16)
        row("", "dynamax, 16 starts", "", 1e3 * seconds(theirs), f"{np.nanmax(theirs()):.3f}")


if __name__ == "__main__":
    run_sections(stationary, fits)
