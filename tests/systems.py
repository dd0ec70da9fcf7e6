"""Seeded families of problems. Tests share a few shapes, as each new one must be compiled."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies

import mjls_jax as mj

seeds = strategies.integers(0, 2**31)


def covariances(rng, *shape):
    root = rng.normal(size=(*shape, shape[-1]))
    return root @ root.mT / shape[-1] + 0.05 * np.eye(shape[-1])


def general(seed, modes=2, states=2, actions=2, horizon=4):
    """A discounted problem in which every term varies by time and mode, and a noisy policy."""
    rng = np.random.default_rng(seed)
    T, Z, n, m = horizon, modes, states, actions
    weights = covariances(rng, T, Z, n + m)
    problem = mj.Problem(
        mj.Dynamics(
            rng.normal(size=(T, Z, n, n)) / n**0.5,
            rng.normal(size=(T, Z, n, m)),
            rng.normal(size=(T, Z, n)),
            0.1 * covariances(rng, T, Z, n),
        ),
        rng.dirichlet(2 * np.ones(Z), (T, Z)),
        mj.Cost(
            Q=weights[..., :n, :n],
            R=weights[..., n:, n:],
            terminal=covariances(rng, Z, n),
            goal=rng.normal(size=(T + 1, Z, n)),
            cross=weights[..., :n, n:],
            q=rng.normal(size=(T + 1, Z, n)),
            r=rng.normal(size=(T, Z, m)),
        ),
        mj.Initial(rng.normal(size=(Z, n)), covariances(rng, Z, n), rng.dirichlet(np.ones(Z))),
        horizon,
        discount=0.9,
    )
    gain, offset = 0.3 * rng.normal(size=(T, Z, m, n)), rng.normal(size=(T, Z, m))
    return problem, mj.Policy(gain, offset, 0.3 * covariances(rng, T, Z, m))


def family(seed, kind="plain", modes=2, states=2, actions=1, horizon=7):
    """A time-invariant problem: plain, with sticky modes, a rare fault or a point start."""
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(modes, states, states)) / states**0.5
    B = rng.normal(size=(modes, states, actions))
    offset = 0.1 * rng.normal(size=(modes, states))
    chain = rng.dirichlet(np.ones(modes), modes)
    noise, cov, first = 0.01, 0.1, np.ones(modes) / modes
    if kind in ("sticky", "point"):
        chain = 0.75 * np.eye(modes) + 0.25 * chain
    if kind == "point":
        noise, cov, first = 0, 0, np.eye(modes)[rng.integers(modes)]
    if kind == "rare":
        A[-1] *= rng.uniform(1.5, 2.5) / np.abs(np.linalg.eigvals(A[-1])).max()
        B[-1] = 0
        chain[:-1, -1] = 10 ** rng.uniform(-7, -3)
        chain /= chain.sum(1, keepdims=True)
        first = np.append(np.ones(modes - 1), 0) / (modes - 1)
    initial = mj.Initial(2 * rng.normal(size=states), cov, first)
    return mj.Problem(mj.Dynamics(A, B, offset, noise), chain, mj.Cost(1.0, 0.1), initial, horizon)


def sparse_chain(rng, size):
    """With exact zeros, rare transitions and sticky rows."""
    chain = rng.dirichlet(np.ones(size), size) + rng.choice([0, 0, 5]) * np.eye(size)
    factors = rng.choice([0, 1e-6, 1e-3, 1], (size, size), p=[0.2, 0.05, 0.1, 0.65])
    factors[np.arange(size), rng.integers(size, size=size)] = 1
    return chain * factors / (chain * factors).sum(1, keepdims=True)


def wild(seed, modes=2, states=2, actions=1, horizon=7):
    """A problem in odd units, with a sparse chain, and often a dead actuator or no noise.

    Its numbers are exact in float32, so that both precisions get the same problem.
    """
    rng = np.random.default_rng(seed)
    unit, lever = 10 ** rng.uniform(-2, 2, states), 10 ** rng.uniform(-2, 2, actions)
    price = 10 ** rng.uniform(-6, 6)

    def covariance():
        root = unit[:, None] * rng.normal(size=(states, rng.integers(states + 1)))
        return 10 ** rng.uniform(-3, 0) * root @ root.T

    A = rng.normal(size=(modes, states, states))
    A *= (rng.uniform(0.2, 1.4, modes) / np.abs(np.linalg.eigvals(A)).max(1))[:, None, None]
    B = rng.normal(size=(modes, states, actions)) * (rng.uniform(size=(modes, 1, 1)) > 0.2)
    offset, goal = rng.choice([0, 1], (2, 1, 1)) * unit * rng.normal(size=(2, modes, states))
    Q = price * covariances(rng, modes, states) / np.outer(unit, unit)
    R = price * 10 ** rng.uniform(-3, 1) * np.diag(lever**-2)
    with jax.enable_x64(False):
        problem = mj.Problem(
            mj.Dynamics(unit[:, None] * A / unit, unit[:, None] * B / lever, offset, covariance()),
            sparse_chain(rng, modes),
            mj.Cost(Q, R, goal=goal),
            mj.Initial(unit * rng.normal(size=states), covariance(), sparse_chain(rng, modes)[0]),
            horizon,
            discount=rng.choice([1, 1, 0.9]),
        )
    return in_precision(problem)


def in_precision(tree):
    """In JAX's present precision."""
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf), float), tree)


def mixture(seed, count=6, states=2):
    rng = np.random.default_rng(seed)
    weights, means = rng.dirichlet(np.ones(count)), 2 * rng.normal(size=(count, states))
    return mj.mixtures.Mixture(weights, means, covariances(rng, count, states))


def trajectories(seed, lengths, modes=2, states=2, actions=1):
    """A stable sticky system, and its states, actions and modes under random actions."""
    rng = np.random.default_rng(seed)
    A = 0.8 * np.linalg.qr(rng.normal(size=(modes, states, states)))[0]
    B, offset = rng.normal(size=(modes, states, actions)), rng.normal(size=(modes, states))
    noise, chain = 0.1 * covariances(rng, modes, states), 0.85 * np.eye(modes) + 0.15 / modes
    roots, logs = np.linalg.cholesky(noise), []
    for length in lengths:
        path, taken, visited = [rng.normal(size=states)], rng.normal(size=(length, actions)), [0]
        for action in taken:
            z = visited[-1]
            path.append(
                A[z] @ path[-1] + B[z] @ action + offset[z] + roots[z] @ rng.normal(size=states)
            )
            visited.append(rng.choice(modes, p=chain[z]))
        logs.append((np.array(path), taken, np.array(visited)))
    return (A, B, offset, noise, chain), *map(list, zip(*logs, strict=True))
