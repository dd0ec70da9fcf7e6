"""Whatever runs in lanes gives what `jax.vmap` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import mjls_jax as mj
from mjls_jax.numerics import kernels
from mjls_jax.numerics.lanes import in_lanes
from tests.systems import general

SHARED = np.arange(9.0).reshape(3, 3)


def halvings(x):
    return lax.while_loop(lambda s: s[0].max() > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))


def recursion(x):
    def step(carry, rows):
        return (carry[0] * rows[0] + x[0], carry[1] + 1), (carry[0].sum(), rows[1], carry[1])

    return lax.scan(step, (jnp.ones(3), 0), (x, SHARED), reverse=True)


FUNCTIONS = {
    "broadcasts": lambda x: (x[:, :1] * x[:1] - SHARED, jnp.where(x.sum() > 0, x, 1.0), 2.0),
    "layouts": lambda x: (x.T.ravel()[1::2], lax.reshape(x, (9,), (1, 0)), jnp.pad(x, 1)[::-1]),
    "joins": lambda x: (jnp.stack([x, SHARED], -1), jnp.concatenate([SHARED, x], 1)),
    "reductions": lambda x: (x.sum(0), (x > 0).sum(), x.max(1), x.argmin(), jnp.cumsum(x, 1)),
    "products": lambda x: (kernels.sandwich(x, SHARED), x @ x, jnp.linalg.inv(x)),
    "indices": lambda x: (x[x[0].argmax()], x.at[x[1].argmax(), 0].add(1), jnp.sort(x)),
    "while": halvings,
    "mapped while": jax.vmap(halvings),
    "scan": recursion,
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
    "gradient": jax.grad(lambda x: jax.checkpoint(recursion)(jax.nn.relu(x))[0][0].sum()),
    "random": lambda x: jax.random.normal(jax.random.fold_in(jax.random.key(0), x.argmax()), (2,)),
}


def assert_same(found, wanted):
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-9, 1e-12, strict=True), found, wanted)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_rule_agrees_with_vmap(name):
    # As many lanes as rows and columns, so that no misplaced axis shows up as a shape error.
    batch, function = jax.random.normal(jax.random.key(0), (3, 3, 3)), FUNCTIONS[name]
    assert_same(jax.jit(in_lanes(function))(batch), jax.jit(jax.vmap(function))(batch))


def test_a_batch_that_ends_in_part_of_a_block_matches_single_solves():
    problem, policy = general(0)
    scales = np.linspace(0.5, 2, 131)
    scales[7] = np.nan

    def solve(scale):
        dynamics = mj.Dynamics(scale * problem.dynamics.A, problem.dynamics.B)
        varied = problem.replace(dynamics=dynamics)
        return mj.solve(varied), mj.policy_step(varied, policy, scale).cost

    found = jax.jit(jax.vmap(solve))(scales)
    assert np.flatnonzero(~found[0].success).tolist() == [7]
    for index in (0, 7, 127, 130):
        assert_same(jax.tree.map(lambda x, i=index: x[i], found), jax.jit(solve)(scales[index]))
