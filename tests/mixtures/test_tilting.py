import jax
import numpy as np
import optax
import pytest
from hypothesis import given, strategies
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mjls_jax as mj
from mjls_jax.mixtures import Mixture, reweight, smallest_alpha, tilt
from tests.systems import mixture, seeds

# The example of section 3.1.3 of the thesis.
WEIGHTS, MEANS = np.array([0.5, 0.3, 0.2]), np.array([-5.0, 0.0, 5.0])
THESIS, COST = Mixture(WEIGHTS, MEANS, 1), mj.Quadratic(1, 1, 1)
SADDLE = mj.Quadratic([[1.0, 0.4], [0.0, -0.3]], [0.5, -1.0], 2.0)


@pytest.mark.parametrize("optimistic", [False, True])
@pytest.mark.parametrize("alpha", [2.5, 10.0, 1000.0])
def test_the_thesis_example_against_quadrature(alpha, optimistic):
    grid, width = np.linspace(-80, 80, 16001, retstep=True)
    old = special.logsumexp(stats.norm.logpdf(grid[:, None], MEANS), b=WEIGHTS, axis=1)
    costs = grid**2 + grid + 1
    new = special.log_softmax(old + (-1) ** optimistic * costs / alpha) - np.log(width)
    found = tilt(THESIS, COST, alpha=alpha, optimistic=optimistic)
    assert_allclose(found.mixture.log_prob(grid), new, atol=1e-9)
    assert_allclose(found.cost, width * np.exp(new) @ costs, rtol=1e-10)
    assert_allclose(found.kl, width * np.exp(new) @ (new - old), rtol=1e-9)


def test_the_thesis_example_needs_alpha_above_two():
    assert smallest_alpha(THESIS, COST) == pytest.approx(2)
    assert smallest_alpha(THESIS, COST, optimistic=True) == 0
    with pytest.raises(ValueError, match=r"only for alpha > 2\."):
        tilt(THESIS, COST, alpha=2)
    found = jax.vmap(lambda alpha: tilt(THESIS, COST, alpha=alpha))(np.array([1.9, 2.01, -1]))
    assert found.status.tolist() == [mj.Status.NO_TILT, 0, mj.Status.INVALID_BUDGET]
    assert np.isnan(found.cost).tolist() == [True, False, True]


@given(seeds, strategies.sampled_from([1e-10, 0.1, 5.0, 1e4]), strategies.booleans())
def test_any_epsilon_is_spent_at_a_valid_alpha(seed, epsilon, optimistic):
    old = mixture(seed)
    found = tilt(old, SADDLE, epsilon=epsilon, optimistic=optimistic)
    assert found.success
    assert found.alpha > smallest_alpha(old, SADDLE, optimistic)
    assert_allclose(found.kl, epsilon, rtol=1e-8)
    states = np.random.default_rng(seed).normal(size=(5, 2))
    gained = found.mixture.log_prob(states) - old.log_prob(states)
    if epsilon < 100:  # beyond it the lighter components underflow
        assert np.ptp(gained - (-1) ** optimistic * SADDLE(states) / found.alpha) < 1e-8


def test_a_rare_wide_component_spends_the_budget_or_says_that_it_could_not():
    def found(weight):
        return tilt(Mixture([1 - weight, weight], [0, 0], [1, 100]), mj.Quadratic(1), epsilon=3.0)

    assert found(1e-8).success
    assert_allclose(found(1e-8).kl, 3, rtol=1e-7)
    assert found(1e-40).status == mj.Status.STALLED
    assert found(1e-40).kl < 3


def test_reweighting_solves_its_programme_and_its_kl_is_capped():
    costs = MEANS**2 + MEANS + 2
    best = optimize.minimize(
        lambda v: -v @ costs,
        WEIGHTS,
        bounds=[(1e-9, 1)] * 3,
        constraints=[
            {"type": "eq", "fun": lambda v: v.sum() - 1},
            {"type": "ineq", "fun": lambda v: 0.2 - special.rel_entr(v, WEIGHTS).sum()},
        ],
        tol=1e-12,
    )
    found = reweight(THESIS, COST, epsilon=0.2)
    assert_allclose(found.mixture.weights, best.x, atol=1e-6)
    assert_allclose(reweight(THESIS, COST, alpha=found.alpha).cost, -best.fun, rtol=1e-8)
    assert_allclose(found.mixture.means, THESIS.means)
    assert_allclose(reweight(THESIS, COST, epsilon=0.2, dual=optax.sgd(0.5)).cost, found.cost)
    for optimistic, extreme in ((False, 2), (True, 1)):
        capped = reweight(THESIS, COST, epsilon=9.0, optimistic=optimistic)
        assert capped.success
        assert_allclose([capped.cost, capped.kl], [costs[extreme], -np.log(WEIGHTS[extreme])])
        assert capped.alpha == 0
    unmoved = reweight(THESIS, COST, epsilon=0.0)
    assert_allclose([unmoved.cost, unmoved.alpha], [WEIGHTS @ costs, np.inf])


def test_gradients_with_padding_and_a_singular_covariance():
    def outputs(x):
        means = jax.numpy.array([[x[0], 1.0], [np.nan, 0.0], [-1.0, 0.5]])
        covs = jax.numpy.array([[[1.0, x[1]], [x[1], 2.0]], 1e9 * np.eye(2), x[2] * np.eye(2)])
        cost = mj.Quadratic(x[3] * SADDLE.matrix, SADDLE.vector)
        found = tilt(Mixture([x[4], 0.0, 1 - x[4]], means, covs), cost, epsilon=x[5])
        return ravel_pytree((found.mixture, found.cost, found.kl, found.alpha))[0]

    x, values = np.array([0.3, 0.2, 0.0, 1.0, 0.4, 0.5]), jax.jit(outputs)
    wanted = [
        (4 * values(x + h) - values(x + 2 * h) - 3 * values(x)) / 2e-5 for h in 1e-5 * np.eye(6)
    ]
    assert_allclose(jax.jit(jax.jacrev(outputs))(x).T, wanted, rtol=1e-5, atol=1e-7)


def test_float32_at_any_scale_of_cost(float32):
    old = Mixture(WEIGHTS, MEANS, 1)
    for epsilon in (1e-5, 1.0):
        with jax.enable_x64(True):
            wanted = float(tilt(THESIS, COST, epsilon=epsilon).alpha)
        for scale in (1e-8, 1e8):
            found = tilt(old, mj.Quadratic(scale, scale, scale), epsilon=epsilon)
            assert_allclose(found.alpha / scale, wanted, rtol=1e-4)


@pytest.mark.parametrize(
    ("cost", "options", "message"),
    [
        (COST, {}, "exactly one of alpha and epsilon"),
        (COST, {"alpha": 3, "epsilon": 1}, "exactly one of alpha and epsilon"),
        (COST, {"alpha": -3}, "alpha is -3, but must be positive"),
        (COST, {"alpha": 3, "optimistic": "no"}, "optimistic must be True or False"),
        (SADDLE, {"alpha": 3}, "the mixture has 1 states"),
    ],
)
def test_bad_input_is_refused_by_name(cost, options, message):
    with pytest.raises(ValueError, match=message):
        tilt(THESIS, cost, **options)
