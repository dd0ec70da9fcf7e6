"""The worst chain as a nonlinear programme, in CasADi with IPOPT, from the nominal chain."""

import casadi
import numpy as np


def worst_case_solver(modes, size, horizon, hessian):
    """Build once for these sizes. `hessian` is "exact" or "limited-memory"."""
    chain = casadi.SX.sym("chain", modes, horizon * modes)  # a column for each row of the chain
    nominal = casadi.SX.sym("nominal", modes, horizon * modes)
    symbols = casadi.SX.sym("matrices", size, size, (3 * horizon + 2) * modes)
    blocks = [symbols[i : i + modes] for i in range(0, len(symbols), modes)]
    (start, value), steps = blocks[:2], blocks[2:]
    for t in reversed(range(horizon)):
        later, value = value, []
        for z, (F, noise, stage) in enumerate(zip(*steps[3 * t : 3 * t + 3], strict=True)):
            expected = sum(chain[y, t * modes + z] * later[y] for y in range(modes))
            earlier = stage + F.T @ (expected @ F)
            earlier[-1, -1] += casadi.dot(noise, expected)
            value.append(casadi.triu2symm(casadi.triu(earlier)))
    kl = casadi.dot(chain, casadi.log(chain / nominal))
    programme = {
        "x": casadi.vec(chain),
        "p": casadi.vertcat(casadi.vec(nominal), *(casadi.vec(matrix.T) for matrix in symbols)),
        "f": -sum(map(casadi.dot, start, value)),
        "g": casadi.vertcat(casadi.sum1(chain).T, kl),
    }
    options = {"print_level": 0, "sb": "yes", "bound_relax_factor": 0, "tol": 1e-7}
    options |= {"hessian_approximation": hessian, "max_iter": 500}
    settings = {"ipopt": options, "print_time": False, "calc_lam_p": False}
    solver = casadi.nlpsol("worst", "ipopt", programme, settings)
    sums = np.ones(horizon * modes)

    def solve(nominal, matrices, delta):
        bounds = {"lbx": 0, "lbg": np.append(sums, -np.inf), "ubg": np.append(sums, delta)}
        found = solver(x0=nominal, p=np.append(nominal, matrices), **bounds)
        excess = found["g"].full().ravel() - bounds["ubg"]
        return -float(found["f"]) if excess.max() < 1e-6 else np.nan  # it can end outside the ball

    return solve


def parameters(matrices, mean, cov, policy):
    """The nominal chain and the closed loop's matrices, flat, as the solver takes them."""
    A, B, noise, Q, R, chain = matrices
    gain = np.concatenate([policy.gain, policy.offset[..., None]], axis=-1)
    mean = np.append(mean, 1)
    start = np.broadcast_to((np.pad(cov, (0, 1)) + np.outer(mean, mean)) / len(A), A.shape)
    steps = np.stack(np.broadcast_arrays(A + B @ gain, noise, Q + gain.mT @ R @ gain), axis=1)
    return np.tile(chain.ravel(), len(gain)), np.append([start, Q], steps)
