from types import SimpleNamespace

import jax
import numpy as np
import pytest
from filterpy.kalman import IMMEstimator, KalmanFilter
from hypothesis import given
from numpy.testing import assert_allclose

import mjls_jax as mj
from mjls_jax.mixtures import Sensor, as_belief, gpb1, gpb2, imm
from tests.mixtures.reference import enumerate_filter, kalman_step, union
from tests.systems import covariances, seeds

every_filter = pytest.mark.parametrize("run", [imm, gpb1, gpb2])


def draw(seed, count=2, steps=12, **changes):
    """A model, and measurements and actions for it."""
    rng, modes = np.random.default_rng(seed), count
    model = {
        "A": rng.normal(size=(modes, 3, 3)) / 2,
        "B": rng.normal(size=(modes, 3, 1)),
        "offset": np.zeros((modes, 3)),
        "W": covariances(rng, modes, 3),
        "C": rng.normal(size=(modes, 2, 3)),
        "bias": np.zeros((modes, 2)),
        "V": covariances(rng, modes, 2),
        "chain": rng.dirichlet(np.ones(modes), modes),
        "modes": rng.dirichlet(np.ones(modes)),
        "mean": np.tile(rng.normal(size=3), (modes, 1)),
        "cov": np.tile(covariances(rng, 3), (modes, 1, 1)),
    }
    return (
        SimpleNamespace(**model | changes),
        rng.normal(size=(steps, 2)),
        rng.normal(size=(steps, 1)),
    )


def inputs(model):
    return (
        mj.Dynamics(model.A, model.B, model.offset, model.W),
        model.chain,
        Sensor(model.C, model.V, model.bias),
        mj.Initial(model.mean, model.cov, model.modes),
    )


@given(seeds)
def test_imm_equals_filterpys(seed):
    model, measurements, actions = draw(seed)
    bank = [KalmanFilter(3, 2, 1) for _ in range(2)]
    for z, one in enumerate(bank):
        one.F = model.A[z]
        one.B = model.B[z]
        one.Q = model.W[z]
        one.H = model.C[z]
        one.R = model.V[z]
        one.x, one.P = model.mean[z].copy(), model.cov[z].copy()
    peer = IMMEstimator(bank, model.modes, model.chain)
    # filterpy switches the mode before each step, so its first mode is one transition earlier.
    model.modes = model.modes @ model.chain
    found = jax.device_get(imm(*inputs(model), measurements, actions))
    for t in range(len(measurements)):
        peer.predict(actions[t])
        peer.update(measurements[t])
        assert_allclose(found.mode_probabilities[t], peer.mu, atol=1e-10)
        assert_allclose(found.mean[t], peer.x, atol=1e-10)
        assert_allclose(found.cov[t], peer.P, atol=1e-10)


def assert_ends_as(found, wanted):
    ends = (found.mode_probabilities[-1], found.mean[-1], found.cov[-1], found.log_likelihood)
    for mine, theirs in zip(ends, wanted, strict=True):
        assert_allclose(mine, theirs, atol=1e-10)


@every_filter
def test_one_mode_is_a_kalman_filter_with_offsets_and_missing_entries(run):
    model, measurements, actions = draw(0, count=1, offset=np.ones((1, 3)), bias=np.ones((1, 2)))
    measurements[3], measurements[5, 0] = np.nan, np.nan
    found = run(*inputs(model), measurements, actions)
    assert_ends_as(found, enumerate_filter(model, measurements, actions))


@given(seeds)
def test_gpb2_is_exact_over_two_steps(seed):
    model, measurements, actions = draw(seed, count=3, steps=2, mean=np.eye(3))
    found = gpb2(*inputs(model), measurements, actions)
    assert_ends_as(found, enumerate_filter(model, measurements, actions))


def test_gpb1_collapses_after_every_step():
    model, measurements, actions = draw(0)
    prior, moments, total = model.modes, (model.mean[0], model.cov[0]), 0
    for row in zip(measurements, actions, strict=True):
        ends = [kalman_step(model, z, (prior[z], *moments), *row) for z in range(2)]
        evidence, *moments = union(ends)
        chances = np.array([end[0] for end in ends]) / evidence
        prior, total = chances @ model.chain, total + np.log(evidence)
    assert_ends_as(gpb1(*inputs(model), measurements, actions), (chances, *moments, total))


@every_filter
def test_a_step_at_a_time_equals_the_whole_sequence(run):
    model, measurements, actions = draw(0)
    *plant, initial = inputs(model)

    def step(belief, row):
        estimate = run(*plant, belief, *row)
        return estimate.belief, estimate

    _, stepped = jax.lax.scan(step, as_belief(initial, 2, 3), (measurements, actions))
    whole = run(*plant, initial, measurements, actions)
    assert_allclose(stepped.cov, whole.cov, atol=1e-12)
    assert_allclose(stepped.log_likelihood.sum(), whole.log_likelihood, rtol=1e-12)


SINGULAR = [
    {},
    {"W": 0 * np.ones((2, 3, 3)), "cov": np.zeros((2, 3, 3))},
    {"W": np.ones((2, 3, 3)), "V": np.zeros((2, 2, 2)), "cov": np.ones((2, 3, 3))},
    {"W": np.zeros((2, 3, 3)), "V": np.zeros((2, 2, 2)), "chain": np.eye(2)},
    {"C": np.ones((2, 2, 3)), "V": np.ones((2, 2, 2)), "modes": np.eye(2)[0]},
]


@pytest.mark.parametrize(("run", "double"), [(imm, True), (imm, False), (gpb1, True), (gpb2, True)])
def test_outliers_and_singular_covariances_give_no_nan(run, double):
    for seed in range(10):
        for changes in SINGULAR:
            model, measurements, actions = draw(seed, **changes)
            measurements[4] = 1e4
            with jax.enable_x64(double):
                found = jax.device_get(run(*inputs(model), measurements, actions))
            assert found.success, (seed, changes)
            assert_allclose(found.mode_probabilities.sum(-1), 1, rtol=1e-5)


@pytest.mark.slow
def test_the_likelihoods_gradient_with_zeros_in_the_chain_and_a_missing_row():
    model, measurements, actions = draw(0)
    measurements[3] = np.nan
    dynamics, _, _, initial = inputs(model)

    def likelihood(x):
        chain, sensor = [[1 - x[0], x[0]], [0.0, 1.0]], Sensor(x[1] * model.C, x[2])
        return imm(dynamics, chain, sensor, initial, measurements, actions).log_likelihood

    x, derive = np.array([0.2, 1.0, 0.5]), jax.jit(jax.value_and_grad(likelihood))
    wanted = [(derive(x + h)[0] - derive(x - h)[0]) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_allclose(derive(x)[1], wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("measurements", "actions", "message"),
    [
        (np.zeros((2, 12)), None, r"measurements has shape \(2, 12\)"),
        (np.full((12, 2), np.inf), None, "must be finite, or NaN if missing"),
        (np.zeros((12, 2)), np.zeros(11), r"actions has shape \(11, 1\)"),
    ],
)
def test_bad_data_are_refused_by_name(measurements, actions, message):
    with pytest.raises(ValueError, match=message):
        imm(*inputs(draw(0)[0]), measurements, actions)
