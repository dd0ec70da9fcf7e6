import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mjls_jax.numerics import kernels
from tests.systems import covariances

# Both sides of each size at which a kernel changes its method.
SIZES = [1, 2, 3, 4, 5, 12, 13]


@pytest.mark.parametrize("size", SIZES)
def test_log_det(size):
    a = covariances(np.random.default_rng(size), 3, size)
    assert_allclose(kernels.log_det(jnp.asarray(a)), np.linalg.slogdet(a)[1], atol=1e-12)


@pytest.mark.parametrize("size", SIZES)
def test_whitener_inverts_the_cholesky_factor(size):
    a = covariances(np.random.default_rng(size), 3, size)
    assert_allclose(kernels.whitener(a), np.linalg.inv(np.linalg.cholesky(a)), atol=1e-12)


@pytest.mark.parametrize("size", SIZES)
def test_definiteness_is_judged_on_every_pivot(size):
    diagonals = np.concatenate([np.ones((1, size)), 1 - np.eye(size), 1 - 2 * np.eye(size)])
    verdicts = kernels.is_definite(jnp.asarray(diagonals[:, None] * np.eye(size)))
    assert verdicts.tolist() == [True] + [False] * (2 * size)


@pytest.mark.parametrize("rank", [0, 1, 3, 5])
def test_square_root_of_a_singular_covariance_in_mixed_units(rank):
    rng, units = np.random.default_rng(rank), np.array([1e-6, 1, 1e6, 1, 1e3])
    factor = rng.normal(size=(50, 5, rank))
    root = np.asarray(kernels.square_root(units[:, None] * (factor @ factor.mT) * units))
    assert_allclose(root @ root.mT / units / units[:, None], factor @ factor.mT, atol=1e-8)
