"""Seeded linearly solvable tasks, and their answers by plain linear algebra."""

import numpy as np
from scipy import sparse

from mjls_jax import lmdp

SIZE = 12
TERMINAL = np.arange(SIZE) >= SIZE - 2


def random_task(seed):
    """An irreducible sparse passive law with self-loops, costs and final costs."""
    rng = np.random.default_rng(seed)
    present = (rng.random((SIZE, SIZE)) < 0.25) + np.eye(SIZE) + np.roll(np.eye(SIZE), 1, 1)
    passive = (present > 0) * rng.uniform(0.2, 1, (SIZE, SIZE))
    return passive / passive.sum(1, keepdims=True), rng.uniform(0.1, 1, SIZE), rng.normal(size=SIZE)


def exit_value(passive, cost, terminal, final, risk=0.0):
    kappa, inner = 1 - risk, ~terminal
    value = np.where(terminal, final, 0.0)
    if kappa == 0:
        matrix, rhs = passive[inner], cost[inner] + passive[inner] @ value
    else:
        matrix = (np.exp(-kappa * cost)[:, None] * passive)[inner]
        rhs = matrix[:, terminal] @ np.exp(-kappa * value[terminal])
    solved = np.linalg.solve(np.eye(inner.sum()) - matrix[:, inner], rhs)
    if kappa:
        # Where the goal is out of reach, pivoting can leave round-off in place of 0.
        steps = np.eye(len(rhs)) + matrix[:, inner]
        solved = -np.log(solved * (np.linalg.matrix_power(steps, len(rhs)) @ rhs > 0)) / kappa
    value[inner] = solved
    return value


def shifted(passive, exponents):
    weights = passive * np.exp(exponents)[None]
    return weights / weights.sum(1, keepdims=True)


def walk(*shape):
    """A uniform step to a neighbour on a grid, which is periodic in time."""
    links = sparse.csr_array((1, 1))
    for count in shape:
        links = sparse.kronsum(
            sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(count, count)), links
        )
    return sparse.csr_array(sparse.diags_array(1 / links.sum(1)) @ links)


# dx = (−x + u) dt + 0.8 dω at the cost rate x²/2, whose value is V·x²/2 with κσ²V² + 2V = 1.
SIGMA = 0.8
REGULATOR = lmdp.Diffusion(lambda x: -x, 1.0, SIGMA, lambda x: x**2 / 2)


def curvature(risk):
    return np.roots([(1 - risk) * SIGMA**2, 2, -1]).max()
