import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds

import mjls_jax as mj
from tests.systems import trajectories

TRUE, STATES, ACTIONS, MODES = trajectories(0, [300, 1, 700, 500], modes=3)


@pytest.mark.parametrize(("double", "tol"), [(True, 1e-10), (False, 1e-2)])
def test_recorded_modes_give_least_squares_far_from_the_origin(double, tol):
    shifted = [states + 100 for states in STATES]
    with jax.enable_x64(double):
        found = jax.device_get(mj.fit(shifted, ACTIONS, MODES))
    rows = np.vstack(
        [np.c_[s[:-1], a, np.ones(len(a)), s[1:]] for s, a in zip(shifted, ACTIONS, strict=True)]
    )
    modes = np.concatenate([z[:-1] for z in MODES])
    counts = np.asarray(mj.count_transitions(MODES, 3))
    likelihood = np.sum(counts * np.log(counts / counts.sum(1, keepdims=True)))
    for z in range(3):
        inputs, outcomes = np.split(rows[modes == z], [4], axis=1)
        wanted = np.linalg.lstsq(inputs, outcomes)[0].T
        errors, mine = outcomes - inputs @ wanted.T, found.dynamics
        assert_allclose(np.c_[mine.A[z], mine.B[z], mine.offset[z]], wanted, atol=tol)
        assert_allclose(mine.noise[z], np.cov(errors.T, ddof=0), rtol=tol)
        likelihood += stats.multivariate_normal(cov=np.cov(errors.T, ddof=0)).logpdf(errors).sum()
    assert_allclose(found.counts, counts)
    assert_allclose(found.log_likelihood, likelihood, rtol=tol)


# Published in the Stata 14 manual for mswitch, as transcribed in statsmodels' tests.
@pytest.mark.parametrize("double", [True, False])
def test_the_federal_funds_rate(double):
    with jax.enable_x64(double):
        found = jax.device_get(mj.fit(fedfunds, num_modes=2, shared_noise=True))
    assert found.success
    assert_allclose(found.log_likelihood, -264.71069, atol=0.01)
    assert_allclose(found.chain, [[0.8693705, 0.1306295], [0.3621825, 0.6378175]], atol=0.02)
    assert_allclose(found.dynamics.A.ravel(), [1.061174, 0.7631424], atol=0.005)
    # A start is stopped at a loss, so its history alone could not show one.
    assert (np.diff(found.history[:10]) > 0).all()
    assert (np.diff(found.history) >= 0).all()


def test_hidden_modes_of_known_systems_are_recovered():
    for seed in range(5):
        (A, B, _, noise, chain), states, actions, modes = trajectories(
            seed, [300, 1, 700, 500], modes=3
        )
        found = jax.device_get(mj.fit(states, actions, num_modes=3))
        order = list(
            min(
                itertools.permutations(range(3)),
                key=lambda x: np.abs(found.dynamics.B[list(x)] - B).sum(),
            )
        )
        assert found.success
        for mine, true in (
            (found.dynamics.A, A),
            (found.dynamics.B, B),
            (found.dynamics.noise, noise),
        ):
            assert_allclose(mine[order], true, atol=0.1)
        assert_allclose(found.chain[order][:, order], chain, atol=0.06)
        assert np.mean(found.mode_probabilities[2][:, order].argmax(1) == modes[2][:-1]) > 0.97

    sensor, total = mj.mixtures.Sensor(1.0, 0.0), 0
    for path, taken in zip(states, actions, strict=True):
        initial = mj.Initial(path[0], 0, found.first_modes)
        total += mj.mixtures.imm(
            found.dynamics, found.chain, sensor, initial, path[1:], taken
        ).log_likelihood
    assert_allclose(found.log_likelihood, total, rtol=1e-9)


def test_a_state_without_noise_is_fitted_exactly():
    series = np.asarray(fedfunds)
    found = mj.fit(np.c_[series[:-1], series[1:]], modes=np.arange(224) % 2)
    assert_allclose(found.dynamics.A[:, 0], [[0, 1]] * 2, atol=1e-12)
    assert np.isfinite(found.log_likelihood)


S, U, Z = STATES[0], ACTIONS[0], MODES[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((S[:8], None, None, 2), "Too little data: 7 steps"),
        ((S.T, None, None, 2), "Time is the first axis"),
        ((S, U, Z, 4), "Too little data in mode 3: 0 steps"),
        ((S, S[:-1] @ [1, 2], Z), "action 0 is constant, or a linear function"),
        ((np.c_[S, np.full(301, 0.1)], None, None, 2), "state 2 is constant"),
        ((S, U[:50], Z), "actions has 50 rows, but 301 states make 300 steps"),
        ((STATES, ACTIONS[:2], MODES), "actions has 2 entries, but states has 4"),
        ((S * np.nan, U, Z), r"states\[0, 0\] is nan"),
        ((S, U), "Give num_modes"),
    ],
)
def test_bad_data_are_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        mj.fit(*arguments)
