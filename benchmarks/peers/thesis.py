"""Algorithms 1, 3 and 4 of Eich (2021) in NumPy, with their misprints corrected.

The state's law is a mixture that branches at every step, and multipliers are found by bisection.
Operations are vectorised over modes and components. Matrices act on [s; 1].
"""

import numpy as np

_BLEND = 0.5


class Thesis:
    def __init__(self, matrices, mean, cov, horizon, tol):
        """Loops stop at a relative change of `tol`, and bisections within 10·tol of a budget."""
        self.tol = tol
        self.A, self.B, self.noise, self.Q, self.R, nominal = matrices
        self.nominal = np.broadcast_to(nominal, (horizon, *nominal.shape))
        self.mean, self.cov = np.append(mean, 1), np.pad(cov, (0, 1))

    def solve(self, delta, epsilon=1.0, rounds=30):
        """Algorithm 4. Returns the gains, their covariances and the last worst-case cost."""
        modes, size, m = self.B.shape
        gain = np.zeros((len(self.nominal), modes, m, size))
        cov, last = np.broadcast_to(np.eye(m), (*gain.shape[:-1], m)), np.inf
        for _ in range(rounds):
            chain, cost = self._bisect(lambda alpha, p=(gain, cov): self._attack(*p, alpha), delta)
            if abs(last - cost) < self.tol * cost:
                break
            last, centre = cost, (gain, np.linalg.inv(cov))
            gain, cov = self._bisect(
                lambda alpha, p=(chain, *centre): self._step(*p, alpha), epsilon
            )
        return gain, cov, cost

    def _closed(self, gain, cov):
        return self.A + self.B @ gain, self.noise + self.B @ cov @ self.B.mT

    def _forward(self, chain, F, noise):
        """E[xx'·1(mode)] before each step, summed over the components of the mixture."""
        modes, size = F.shape[1:3]
        weights = np.full((modes, 1), 1 / modes)
        means = np.broadcast_to(self.mean, (modes, 1, size))
        covs, seconds = np.broadcast_to(self.cov, (modes, 1, size, size)), []
        for t, transition in enumerate(chain):
            raw = covs + means[..., None] * means[..., None, :]
            seconds.append(np.einsum("zk,zkij->zij", weights, raw))
            means = (means @ F[t].mT).reshape(1, -1, size).repeat(modes, 0)
            covs = F[t, :, None] @ covs @ F[t, :, None].mT + noise[t, :, None]
            covs = covs.reshape(1, -1, size, size).repeat(modes, 0)
            weights = (transition.T[..., None] * weights).reshape(modes, -1)
        return np.array(seconds)

    def _attack(self, gain, cov, alpha):
        """The inner loop of Algorithm 3."""
        (F, noise), guess = self._closed(gain, cov), self.nominal
        stage = self.Q + gain.mT @ self.R @ gain
        stage[..., -1, -1] += np.sum(self.R * cov, axis=(-2, -1))
        for _ in range(50):
            before = self._forward(guess, F, noise)
            after = F @ before @ F.mT + before[..., -1:, -1:] * noise
            value, chain = self.Q, np.empty_like(self.nominal)
            for t in reversed(range(len(chain))):
                scores = np.einsum("zij,yij->zy", after[t], value) / alpha
                chain[t] = _normalised(self.nominal[t] * np.exp(scores - scores.max(-1)[:, None]))
                expected = np.einsum("zy,yij->zij", chain[t], value)
                value = stage[t] + F[t].mT @ expected @ F[t]
                value[:, -1, -1] += np.sum(noise[t] * expected, axis=(-2, -1))
            if _kl(chain, guess) < self.tol:
                break
            guess = _normalised(guess ** (1 - _BLEND) * chain**_BLEND)
        return _kl(chain, self.nominal), (chain, np.sum(before[0] * value))

    def _step(self, chain, old_gain, old_precision, alpha):
        """The body of Algorithm 1."""
        gain, cov, value = np.empty_like(old_gain), np.empty_like(old_precision), self.Q
        for t in reversed(range(len(chain))):
            expected = np.einsum("zy,yij->zij", chain[t], value)
            reach, pull = self.B.mT @ expected, alpha / 2 * old_precision[t]
            inverse = np.linalg.inv(self.R + reach @ self.B + pull)
            gain[t], cov[t] = inverse @ (pull @ old_gain[t] - reach @ self.A), alpha / 2 * inverse
            F, shift = self.A + self.B @ gain[t], gain[t] - old_gain[t]
            value = self.Q + gain[t].mT @ self.R @ gain[t] + F.mT @ expected @ F
            value += shift.mT @ pull @ shift
        before = self._forward(chain, *self._closed(gain, cov))
        ratio, shift = old_precision @ cov, gain - old_gain
        narrowing = np.linalg.trace(ratio) - ratio.shape[-1] - np.linalg.slogdet(ratio)[1]
        kl = np.sum(shift.mT @ old_precision @ shift * before) + np.sum(
            before[..., -1, -1] * narrowing
        )
        return kl / 2, (gain, cov)

    def _bisect(self, attempt, budget):
        low, high = 1e-8, 1e8
        while True:
            alpha = (low * high) ** 0.5
            kl, outcome = attempt(alpha)
            low, high = (low, alpha) if kl < budget else (alpha, high)
            if abs(kl - budget) < 10 * self.tol * budget or high / low < 1 + self.tol:
                return outcome


def _normalised(weights):
    weights = weights + 1e-300
    return weights / weights.sum(-1, keepdims=True)


def _kl(chain, nominal):
    return np.sum(chain * np.log(chain / nominal))
