import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose

from mjls_jax.numerics.products import matmul

# Both sides of each size at which the kernel changes.
SHAPES = [(2, 1, 3), (2, 3, 3), (7, 3, 2), (2, 4, 3), (9, 7, 9), (9, 8, 9), (1, 16, 3), (2, 17, 3)]


def operands(rows, length, columns, outer=3, inner=4):
    rng = np.random.default_rng(length)
    return rng.normal(size=(outer, 1, rows, length)), rng.normal(size=(1, inner, length, columns))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_it_broadcasts_like_numpy(shape):
    a, b = operands(*shape)
    assert_allclose(matmul(a, b[0]), a @ b, atol=1e-13)
    assert_allclose(jax.vmap(matmul, (None, 2))(a, b[..., None, :, :]), (a @ b)[None], atol=1e-13)


@pytest.mark.parametrize("shape", [*SHAPES[1::3], (2, 3, 4, 33, 34)], ids=str)
def test_first_and_second_derivatives_are_those_of_jnp(shape):
    def derivatives(product, *pair):
        gradient = jax.grad(lambda pair: jnp.sin(jax.vmap(product, (0, None))(*pair)).sum())
        return jax.jvp(gradient, (pair,), (pair,)), jax.vjp(gradient, pair)[1](pair)

    a, b = operands(*shape)
    ours, theirs = (
        jax.jit(derivatives, static_argnums=0)(f, a, b[0]) for f in (matmul, jnp.matmul)
    )
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-11), ours, theirs)


def test_under_shard_map_a_shared_operand_gets_its_gradient():
    (a, b), mesh = operands(2, 4, 3), jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    specs = PartitionSpec("rows"), PartitionSpec()
    sharded = jax.shard_map(matmul, mesh=mesh, in_specs=specs, out_specs=specs[0])
    assert_allclose(*(jax.grad(lambda b, f=f: f(a, b).sum())(b) for f in (sharded, jnp.matmul)))
