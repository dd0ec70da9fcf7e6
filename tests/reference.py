"""Slow, plain NumPy and SciPy answers that share no code with the library."""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy import optimize, special


def terms(problem, policy):
    """Every array, broadcast to its full shape."""
    T, Z = problem.horizon, problem.num_modes
    parts = {**vars(problem.dynamics), **vars(problem.cost), **vars(problem.initial)}
    parts |= {
        "gain": policy.gain,
        "bias": policy.offset,
        "spread": policy.cov,
        "chain": problem.chain,
    }
    leading = {"goal": (T + 1, Z), "q": (T + 1, Z)}
    leading |= dict.fromkeys(["terminal", "mean", "cov", "modes"], (Z,))
    full = {}
    for name, value in parts.items():
        axes = leading.get(name, (T, Z))
        full[name] = np.broadcast_to(np.asarray(value, float), axes + value.shape[len(axes) :])
    for name in ("chain", "modes"):  # float32 leaves their sums a little off
        full[name] = full[name] / full[name].sum(-1, keepdims=True)
    return SimpleNamespace(**full, discount=float(problem.discount), T=T, Z=Z)


def along(p, path, centre=None):
    """Given the modes the state is Gaussian: its means, covariances, step costs and total KL."""
    mean, cov = p.mean[path[0]], p.cov[path[0]]
    means, covs, costs, kl = [mean], [cov], [], 0.0
    for t, z in enumerate(path[:-1]):
        K, S = p.gain[t, z], p.spread[t, z]
        action = K @ mean + p.bias[t, z]
        joint_mean = np.concatenate([mean - p.goal[t, z], action])
        joint_cov = np.block([[cov, cov @ K.T], [K @ cov, K @ cov @ K.T + S]])
        weight = np.block([[p.Q[t, z], p.cross[t, z]], [p.cross[t, z].T, p.R[t, z]]])
        linear = np.concatenate([p.q[t, z], p.r[t, z]])
        costs.append(joint_mean @ (weight @ joint_mean + linear) + np.trace(weight @ joint_cov))
        if centre is not None:
            precision, change = np.linalg.inv(centre.spread[t, z]), K - centre.gain[t, z]
            miss = change @ mean + p.bias[t, z] - centre.bias[t, z]
            kl += miss @ precision @ miss + np.trace(precision @ (S + change @ cov @ change.T))
            kl -= len(S) + np.linalg.slogdet(precision @ S)[1]
        AB = np.hstack([p.A[t, z], p.B[t, z]])
        mean = AB @ np.concatenate([mean, action]) + p.offset[t, z]
        cov = AB @ joint_cov @ AB.T + p.noise[t, z]
        means.append(mean)
        covs.append(cov)
    z = path[-1]
    error = mean - p.goal[-1, z]
    costs.append(error @ (p.terminal[z] @ error + p.q[-1, z]) + np.trace(p.terminal[z] @ cov))
    costs = np.array(costs) * p.discount ** np.arange(p.T + 1)
    return np.array(means), np.array(covs), costs, kl / 2


def enumerate_paths(problem, policy, centre=None):
    """Costs, moments and the KL from `centre`, summed over every sequence of modes."""
    p = terms(problem, policy)
    centre = None if centre is None else terms(problem, centre)
    paths = np.array(list(itertools.product(range(p.Z), repeat=p.T + 1)))
    chances = p.modes[paths[:, 0]] * p.chain[np.arange(p.T), paths[:, :-1], paths[:, 1:]].prod(1)
    means, covs, costs, kls = map(np.array, zip(*(along(p, x, centre) for x in paths), strict=True))
    joint = chances[:, None, None] * np.eye(p.Z)[paths]
    modes = joint.sum(0)
    given = joint / np.where(modes > 0, modes, 1)
    mean = np.einsum("ptz,pti->tzi", given, means)
    miss = means[:, :, None] - mean
    cov = np.einsum("ptz,ptij->tzij", given, covs) + np.einsum(
        "ptz,ptzi,ptzj->tzij", given, miss, miss
    )
    return SimpleNamespace(
        cost=chances @ costs.sum(1),
        step_costs=chances @ costs,
        kl=chances @ kls,
        modes=modes,
        mean=mean,
        cov=cov,
    )


def riccati(problem):
    """The optimal policy's gains and offsets, for a cost with no cross or linear terms."""
    n, m = problem.num_states, problem.num_actions
    nothing = SimpleNamespace(gain=np.zeros((1, 1, m, n)), offset=np.zeros((1, 1, m)))
    nothing.cov = np.zeros((1, 1, m, m))
    idle = Adversary(problem, nothing)
    p, value, gains = idle.p, idle.last, []
    for t in reversed(range(p.T)):
        B = np.pad(p.B[t], [(0, 0), (0, 1), (0, 0)])
        expected = p.discount * np.einsum("zy,yij->zij", p.chain[t], value)
        K = -np.linalg.solve(p.R[t] + B.mT @ expected @ B, B.mT @ expected @ idle.F[t])
        F = idle.F[t] + B @ K
        value = idle.stage[t] + K.mT @ p.R[t] @ K + F.mT @ expected @ F
        gains.insert(0, K)
    gains = np.array(gains)
    return SimpleNamespace(gain=gains[..., :-1], offset=gains[..., -1], cov=nothing.cov)


def cost_under(chain, problem, policy):
    adversary = Adversary(problem, policy)
    chain = np.broadcast_to(np.asarray(chain, float), adversary.p.chain.shape)
    return adversary.costs_and_gradients(chain[None] / chain.sum(-1, keepdims=True))[0][0]


class Adversary:
    """The cost of one policy as a function of the chain, for a batch of chains at once."""

    def __init__(self, problem, policy):
        p = self.p = terms(problem, policy)
        n = p.A.shape[-1]

        def with_constant(matrix, column):
            return np.concatenate([matrix, column[..., None]], -1)

        def form(error_map, weight, linear):
            half = np.einsum("...i,...ij,k->...jk", linear, error_map, np.eye(n + 1)[-1]) / 2
            return error_map.mT @ weight @ error_map + half + half.mT

        action = with_constant(p.gain, p.bias)
        error = with_constant(np.broadcast_to(np.eye(n), (*p.goal.shape, n)), -p.goal)
        weight = np.block([[p.Q, p.cross], [p.cross.mT, p.R]])
        self.stage = form(
            np.concatenate([error[:-1], action], -2), weight, np.concatenate([p.q[:-1], p.r], -1)
        )
        self.stage[..., -1, -1] += np.einsum("tzij,tzij->tz", p.R, p.spread)
        self.last = form(error[-1], p.terminal, p.q[-1])
        self.F = np.zeros_like(self.stage)
        self.F[..., :-1, :] = with_constant(p.A, p.offset) + p.B @ action
        self.F[..., -1, -1] = 1
        pad = [(0, 0), (0, 0), (0, 1), (0, 1)]
        self.noise = np.pad(p.noise + p.B @ p.spread @ p.B.mT, pad)
        x = np.concatenate([p.mean, np.ones((p.Z, 1))], -1)
        self.start = p.modes[:, None, None] * (np.pad(p.cov, pad[1:]) + x[:, :, None] * x[:, None])

    def costs_and_gradients(self, chains):
        p, second = self.p, np.broadcast_to(self.start, (len(chains), *self.start.shape))
        after, gradients = [], np.zeros_like(chains)
        for t in range(p.T):
            after.append(self.F[t] @ second @ self.F[t].mT + second[..., -1:, -1:] * self.noise[t])
            second = np.einsum("bzy,bzij->byij", chains[:, t], after[-1])
        value = np.broadcast_to(p.discount**p.T * self.last, second.shape)
        for t in reversed(range(p.T)):
            gradients[:, t] = np.einsum("bzij,byij->bzy", after[t], value)
            expected = np.einsum("bzy,byij->bzij", chains[:, t], value)
            value = p.discount**t * self.stage[t] + self.F[t].mT @ expected @ self.F[t]
            value[..., -1, -1] += np.einsum("zij,bzij->bz", self.noise[t], expected)
        return np.einsum("zij,bzij->b", self.start, value), gradients

    def kl(self, chain):
        return special.rel_entr(chain, self.p.chain).sum(-1)

    def slsqp(self, radius, starts, seed=0):
        """The best of SciPy's constrained optimiser. `radius` is δ, or one for each row."""
        nominal, rng = self.p.chain, np.random.default_rng(seed)

        def chain_of(logits):
            weights = nominal * special.softmax(logits.reshape(nominal.shape), -1)
            return weights / weights.sum(-1, keepdims=True)

        def room(logits):
            kl = self.kl(chain_of(logits))
            return np.ravel(radius - (kl if np.ndim(radius) else kl.sum()))

        unit = abs(self.costs_and_gradients(nominal[None])[0][0])

        def loss(logits):
            chain = chain_of(logits)
            (cost,), (gradient,) = self.costs_and_gradients(chain[None])
            gradient = chain * (gradient - (chain * gradient).sum(-1, keepdims=True))
            return -cost / unit, -gradient.ravel() / unit

        best = -np.inf
        for _ in range(starts):
            found = optimize.minimize(
                loss,
                rng.normal(size=nominal.size),
                jac=True,
                method="SLSQP",
                bounds=[(-25, 25)] * nominal.size,
                constraints={"type": "ineq", "fun": room},
                options={"ftol": 1e-12, "maxiter": 200},
            )
            if room(found.x).min() > -1e-9:
                best = max(best, -found.fun * unit)
        return best

    def _spend(self, scores, delta):
        """The tilts of the nominal chain that spend δ, by bisection."""
        nominal = self.p.chain
        scores = np.where(
            nominal > 0, scores - np.where(nominal > 0, scores, -np.inf).max(-1, keepdims=True), 0
        )
        scores = scores / (np.abs(scores).max((1, 2, 3), keepdims=True) + 1e-300)

        def tilted(log_beta):
            exponents = np.exp(log_beta)[:, None, None, None] * scores
            weights = nominal * np.exp(exponents)
            totals = weights.sum(-1, keepdims=True)
            chains = weights / totals
            return chains, (chains * (exponents - np.log(totals))).sum((1, 2, 3))

        low, width = np.full(len(scores), -10.0), 40.0
        for _ in range(22):
            width /= 2
            low = np.where(tilted(low + width)[1] <= delta, low + width, low)
        return tilted(low)[0]

    def wide_search(self, delta, starts, steps=40, seed=0):
        """The highest cost met by damped ascents from random starts and from every fault time."""
        p, rng = self.p, np.random.default_rng(seed)
        surprise = 1 - np.log(np.where(p.chain > 0, p.chain, 1))
        times, shape = np.arange(p.T), (starts // 2, *p.chain.shape)
        faults = [
            ((times >= t) * decay ** np.abs(times - t))[:, None, None] * np.eye(p.Z)[y] * surprise
            for t, y, decay in itertools.product(times, range(p.Z), (0.7, 0.95))
        ]
        corners = self.costs_and_gradients(special.softmax(3 * rng.normal(size=shape), -1))[1]
        chains = self._spend(
            np.concatenate([faults, rng.normal(size=shape) * surprise, corners]), delta
        )
        best = -np.inf
        for step in range(steps):
            costs, gradients = self.costs_and_gradients(chains)
            best = max(best, costs.max())
            if step and step % 10 == 0:
                keep = np.argsort(-costs)[: len(costs) // 2]
                chains, gradients = chains[keep], gradients[keep]
            chains = chains + 0.7 * (self._spend(gradients, delta) - chains)
        return best


def growth(A, B, gain, chain, delay=0):
    """The mean-square radius, from the Kronecker matrix."""
    A, B, gain, chain = map(np.asarray, (A, B, gain, chain))
    A, modes = np.broadcast_to(A, (len(chain), *A.shape[1:])), range(len(chain))

    def block(z, later):
        driving = later if delay else z
        F = A[driving] + B[driving] @ gain[z]
        return chain[z, later] * np.kron(F, F)

    return np.abs(np.linalg.eigvals(np.block([[block(z, y) for z in modes] for y in modes]))).max()
