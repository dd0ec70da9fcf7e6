import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

from mjls_jax.numerics.operators import perron_root, rough_perron_root

DENSE = np.random.default_rng(0).uniform(size=(6, 6))
CYCLE = np.roll(np.diag(DENSE[0]), 1, 0)


@pytest.mark.parametrize("root", [perron_root, rough_perron_root])
def test_the_root_and_its_slope_equal_scipys(root):
    found = jax.jit(jax.value_and_grad(lambda matrix: root(lambda x: matrix @ x, jnp.ones(6))))
    for matrix in (DENSE, 1e-3 * DENSE, CYCLE, 1e3 * CYCLE, np.triu(DENSE)):
        values, left, right = linalg.eig(matrix, left=True)
        top = np.argmax(values.real)
        projector = np.outer(left[:, top], right[:, top]).real
        value, slope = found(matrix)
        assert_allclose(value, values[top].real, rtol=1e-10)
        assert_allclose(slope, projector / np.trace(projector), atol=1e-9)
    assert_allclose(found(0.9 * np.eye(6) + np.eye(6, k=1))[0], 0.9, rtol=1e-6)
