"""Runnalls' merge in NumPy, vectorised over the batch. Each merge updates one row of the table."""

import numpy as np


def merge(weights, means, covs, size):
    """The weights that are left, in order."""
    weights, means, covs = weights.copy(), means.copy(), covs.copy()
    batch, count = np.arange(len(weights)), weights.shape[1]

    def union(i, others):
        """Component i of each mixture with each of `others`."""
        w, m, S = (x[batch, i, None] for x in (weights, means, covs))
        total, gap = w + weights[others], means[others] - m
        share = (weights[others] / total)[..., None]
        spread = (share * (1 - share) * gap)[..., None] * gap[..., None, :]
        return total, m + share * gap, S + share[..., None] * (covs[others] - S) + spread

    def costs(i, others):
        total, _, cov = union(i, others)
        return total * np.linalg.slogdet(cov)[1] - entropies[batch, i, None] - entropies[others]

    entropies = weights * np.linalg.slogdet(covs)[1]
    table, live = np.full((len(batch), count, count), np.inf), np.ones(weights.shape, bool)
    for i in range(count - 1):
        table[:, i, i + 1 :] = costs(i, np.s_[:, i + 1 :])
    for left in range(count - 1, size - 1, -1):
        pair = np.divmod(table.reshape(len(batch), -1).argmin(-1), count)
        i, j = np.minimum(*pair), np.maximum(*pair)
        joined = union(i, (batch[:, None], j[:, None]))
        weights[batch, i], means[batch, i], covs[batch, i] = (x[:, 0] for x in joined)
        entropies[batch, i] = weights[batch, i] * np.linalg.slogdet(covs[batch, i])[1]
        live[batch, j] = False
        table[batch, j] = table[batch, :, j] = table[batch, :, i] = np.inf
        others = batch[:, None], np.nonzero(live)[1].reshape(-1, left)
        table[others[0], i[:, None], others[1]] = costs(i, others)
        table[batch, i, i] = np.inf
    return weights[live].reshape(-1, size)
