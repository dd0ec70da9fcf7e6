import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import mjls_jax as mj
from mjls_jax.mixtures import Mixture
from tests.mixtures.reference import parts, union
from tests.systems import mixture

MIXTURE = mixture(0)


def test_densities_match_scipy_even_far_out():
    states = np.array([[0.0, 1.0], [300.0, -500.0]])
    each = [
        np.log(w) + stats.multivariate_normal(m, S).logpdf(states) for w, m, S in parts(MIXTURE)
    ]
    assert_allclose(MIXTURE.log_prob(states), special.logsumexp(each, axis=0), rtol=1e-12)


def test_moments_and_samples():
    _, mean, cov = union(parts(MIXTURE))
    assert_allclose(MIXTURE.mean, mean, rtol=1e-12)
    assert_allclose(MIXTURE.cov, cov, rtol=1e-12)
    drawn = np.asarray(MIXTURE.sample(jax.random.key(0), 100_000))
    assert_allclose(drawn.mean(0), mean, atol=0.03)
    assert_allclose(np.cov(drawn.T), cov, atol=0.1)


def test_an_array_of_mixtures_acts_as_its_members_do():
    both = mj.stack([MIXTURE, mixture(1)])
    assert_allclose(both.log_prob([0.0, 1.0])[1], mixture(1).log_prob([0.0, 1.0]))
    assert_allclose(both[1].means, mixture(1).means)
    assert_allclose(both.sample(jax.random.key(0), 50_000).mean(0), both.mean, atol=0.05)
    with pytest.raises(IndexError):
        both[2]


def test_padding_may_hold_anything_and_has_a_zero_gradient():
    def summary(weights, means, covs):
        one = Mixture(weights, means, covs)
        return one.log_prob(0.5) + one.mean.sum() + one.cov.sum()

    padded = [np.array(x) for x in ([0.4, 0, 0.6], [1.0, np.nan, -1], [1.0, -np.inf, 2])]
    plain = [x[::2] for x in padded]
    assert_allclose(summary(*padded), summary(*plain), rtol=1e-14)
    slopes = jax.jit(jax.grad(summary, (0, 1, 2)))
    for found, wanted in zip(slopes(*padded), slopes(*plain), strict=True):
        assert_allclose(found, np.insert(np.asarray(wanted), 1, 0), rtol=1e-13)


def test_a_point_mass_is_drawn_but_has_no_density():
    spiked = Mixture([0.5, 0.5], [0.0, 3.0], [1.0, 0.0])
    assert_allclose(spiked.log_prob([0.0, 2.0]), np.log(0.5) + stats.norm.logpdf([0.0, 2.0]))
    assert_allclose(np.mean(spiked.sample(jax.random.key(0), 10_000) == 3), 0.5, atol=0.02)


def test_an_initial_state_takes_each_mixtures_moments():
    initial = mj.Initial.from_mixture([MIXTURE, mixture(1, count=3)], modes=[0.2, 0.8])
    assert_allclose(initial.cov[1], union(parts(mixture(1, count=3)))[2], rtol=1e-12)
    assert_allclose(initial.modes, [0.2, 0.8])
    assert_allclose(mj.Initial.from_mixture(MIXTURE).mean, union(parts(MIXTURE))[1], rtol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.9, 0.9], [0, 1], 1), "weights sums to 1.8"),
        (([1.5, -0.5], [0, 1], 1), r"weights\[1\] is -0.5"),
        (([0.5, 0.5], [0, 1, 2], 1), r"means has shape \(3,\)"),
        (([0.5, 0.5], [0, np.nan], 1), r"means\[1, 0\] is nan"),
        (([0.5, 0.5], [0, 1], [1, -1]), r"covs\[1\] has the negative eigenvalue"),
        (([0.5, 0.5], np.eye(2), np.eye(3)), r"covs has shape \(3, 3\)"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        Mixture(*arguments)
