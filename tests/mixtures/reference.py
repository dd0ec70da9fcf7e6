"""Mixture algorithms as textbooks give them, on lists of (weight, mean, cov)."""

import itertools

import numpy as np
from scipy import stats

from tests.reference import terms


def parts(mixture):
    arrays = map(np.asarray, (mixture.weights, mixture.means, mixture.covs))
    return [part for part in zip(*arrays, strict=True) if part[0] > 0]


def union(group):
    total = sum(w for w, _, _ in group)
    mean = sum(w * m for w, m, _ in group) / total
    return total, mean, sum(w * (S + np.outer(m - mean, m - mean)) for w, m, S in group) / total


def runnalls(group, size):
    def cost(pair):
        a, b = group[pair[0]], group[pair[1]]
        both, first, second = (w * np.linalg.slogdet(S)[1] for w, _, S in (union([a, b]), a, b))
        return both - first - second

    group = list(group)
    while len(group) > size:
        i, j = min(itertools.combinations(range(len(group)), 2), key=cost)
        group[i] = union([group[i], group.pop(j)])
    return group


def robust_forward_pass(problem, policy, size, exponent):
    """Algorithm 2. `exponent(t, z, mean, cov)` scores a component."""
    p = terms(problem, policy)
    laws = [[[(p.modes[z], p.mean[z], p.cov[z])] for z in range(p.Z)]]
    for t in range(p.T):
        law = [[] for _ in range(p.Z)]
        for z, later in itertools.product(range(p.Z), repeat=2):
            B = p.B[t, z]
            F, noise = p.A[t, z] + B @ p.gain[t, z], p.noise[t, z] + B @ p.spread[t, z] @ B.T
            law[later] += [
                (
                    w * p.chain[t, z, later],
                    F @ m + B @ p.bias[t, z] + p.offset[t, z],
                    F @ S @ F.T + noise,
                )
                for w, m, S in laws[-1][z]
            ]
        for z, group in enumerate(law):
            if len(group) > size:
                old = np.array([w for w, _, _ in group])
                new = old * np.exp([exponent(t + 1, z, m, S) for _, m, S in group])
                new *= old.sum() / new.sum()
                law[z] = runnalls([(w, *g[1:]) for w, g in zip(new, group, strict=True)], size)
        laws.append(law)
    return laws


def kalman_step(model, z, part, measurement, action):
    """The weight gains the measurement's density. NaN entries are left out."""
    weight, mean, cov = part
    mean = model.A[z] @ mean + model.B[z] @ action + model.offset[z]
    cov = model.A[z] @ cov @ model.A[z].T + model.W[z]
    seen = ~np.isnan(measurement)
    if not seen.any():
        return weight, mean, cov
    C, innovation = model.C[z][seen], (measurement - model.C[z] @ mean - model.bias[z])[seen]
    S = C @ cov @ C.T + model.V[z][np.ix_(seen, seen)]
    gain = cov @ C.T @ np.linalg.inv(S)
    weight *= stats.multivariate_normal(cov=S).pdf(innovation)
    return weight, mean + gain @ innovation, cov - gain @ S @ gain.T


def enumerate_filter(model, measurements, actions):
    """The last mode's probabilities, the last state's moments and the log-likelihood."""
    modes, ends = len(model.chain), []
    paths = list(itertools.product(range(modes), repeat=len(measurements)))
    for path in paths:
        weight = model.modes[path[0]] * model.chain[path[:-1], path[1:]].prod()
        part = (weight, model.mean[path[0]], model.cov[path[0]])
        for z, measurement, action in zip(path, measurements, actions, strict=True):
            part = kalman_step(model, z, part, measurement, action)
        ends.append(part)
    total, mean, cov = union(ends)
    chances = np.bincount([path[-1] for path in paths], [end[0] for end in ends]) / total
    return chances, mean, cov, np.log(total)
