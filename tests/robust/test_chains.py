import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose
from scipy import special

import mjls_jax as mj
from tests.systems import seeds

SPARSE, FULL = np.array([[1.0, 0.0], [0.2, 0.8]]), np.array([[0.5, 0.5], [0.9, 0.1]])


@given(seeds, strategies.floats(-2, 3))
def test_kl_and_barycentre_follow_their_formulas(seed, weight):
    rng = np.random.default_rng(seed)
    start, end = rng.dirichlet(np.ones(3), 3), rng.dirichlet(np.ones(3), (4, 3))
    assert_allclose(mj.chain_kl(end, start), special.rel_entr(end, start).sum(), rtol=1e-12)
    wanted = start ** (1 - weight) * end**weight
    wanted /= wanted.sum(-1, keepdims=True)
    assert_allclose(mj.interpolate_chains(start, end, weight), wanted, rtol=1e-11)


def test_zeros():
    assert mj.chain_kl(SPARSE, SPARSE) == 0
    assert mj.chain_kl(FULL, SPARSE) == np.inf
    assert_allclose(mj.chain_kl(SPARSE, FULL), special.rel_entr(SPARSE, FULL).sum())
    assert_allclose(mj.interpolate_chains(FULL, SPARSE, 0), FULL)
    assert_allclose(mj.interpolate_chains(SPARSE, FULL, 1), FULL)
    for weight in (0.5, 1, 1000):
        assert_allclose(mj.interpolate_chains(FULL, SPARSE, weight)[0], [1, 0])
    assert np.isfinite(jax.jacobian(mj.interpolate_chains, 2)(SPARSE, SPARSE, 0.5)).all()


def test_bad_chains():
    with pytest.raises(ValueError, match=r"nominal\[0\] sums to 2"):
        mj.chain_kl(FULL, 2 * FULL)
    with pytest.raises(ValueError, match="must agree"):
        mj.chain_kl(FULL, np.eye(3))
    with pytest.raises(ValueError, match="share no transition"):
        mj.interpolate_chains(np.eye(2), np.eye(2)[::-1], 0.5)
    assert np.isnan(jax.jit(mj.chain_kl)(jnp.asarray(2 * FULL), FULL))
