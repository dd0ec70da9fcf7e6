"""Linearly solvable control beside its peers. Run as `python -m benchmarks.lmdp [section ...]`."""

import functools

import jax
import numpy as np
from quantecon.markov import DiscreteDP
from scipy import sparse
from scipy.sparse import linalg

import mjls_jax as mj
from benchmarks.measure import peak_megabytes, row, run_sections, seconds, timed
from mjls_jax import lmdp
from tests.lmdp.tasks import walk


def car(actions=21):
    """Each controller's true cost is that of its controls on the same chain, over all starts."""
    problem, diffusion, grid, step = mj.examples.car_on_a_hill()
    size, parked = len(grid.points), np.asarray(problem.terminal)

    def under(control):
        """The chain and the costs under a control for each node. Parked states lead nowhere."""

        def drift(state):
            return diffusion.drift(state) + np.array([0, 1]) * grid.interpolate(control, state)

        pushed = lmdp.Diffusion(drift, [[0], [1]], diffusion.noise, diffusion.cost)
        chain, cost = lmdp.discretise(pushed, grid, step, radius=8)
        effort = step * control**2 / (2 * float(diffusion.noise) ** 2)
        return sparse.diags_array(1.0 * ~parked) @ chain.to_scipy(), np.asarray(
            cost + effort
        ) * ~parked

    def true_cost(control):
        chain, cost = under(control)
        return linalg.spsolve((sparse.eye_array(size) - chain).tocsc(), cost).mean()

    row("program", "first call, s", "s", "mean true cost")
    for solve in (lmdp.solve_sparse, lmdp.solve):
        first, found = timed(solve, problem)
        control = np.asarray(lmdp.controls(diffusion, grid, found)[0])[:, 0]
        row(solve.__name__, first, seconds(solve, problem), true_cost(control))

    levels = np.linspace(-20, 20, actions)
    chains, costs = zip(*(under(np.full(size, level)) for level in levels), strict=True)
    chains = [chain + sparse.diags_array(1.0 * parked) for chain in chains]
    pairs = np.tile(np.arange(size), actions), np.arange(actions).repeat(size)
    peer = DiscreteDP(-np.concatenate(costs), sparse.vstack(chains, "csr"), 1 - 1e-9, *pairs)
    start = -np.asarray(np.hypot(*(grid.points - [2.5, 0]).T))
    peer.solve("value_iteration", max_iter=2)  # compiles its Numba kernels
    for method, options in (("policy_iteration", {}), ("value_iteration", {"epsilon": 2e6})):
        # With this discount, that epsilon stops once a sweep changes no value by 1e-3.
        time, found = timed(
            functools.partial(peer.solve, method, start * ~parked, max_iter=10**5, **options)
        )
        row(
            f"DiscreteDP, {method}, {found.num_iter} steps",
            "",
            time,
            true_cost(levels[found.sigma]),
        )


def grid(side=1000):
    """A walk to one corner, beside one factorisation and solve of the linear equation in z."""
    passive, goal = walk(side, side), np.arange(side**2) == 0
    row("cost", "SciPy default, s", "SciPy tuned, s", "solve_sparse, s", "peak MB", "largest value")
    tuned = {
        "permc_spec": "MMD_AT_PLUS_A",
        "diag_pivot_thresh": 0,
        "options": {"SymmetricMode": True},
    }
    for cost in (0.01, 1.0, 40.0):
        G = np.exp(-cost) * passive[1:]
        matrix, rhs = (sparse.eye_array(side**2 - 1) - G[:, 1:]).tocsc(), G[:, [0]].toarray()
        peers = [
            timed(lambda o=options, A=matrix, b=rhs: linalg.splu(A, **o).solve(b))[0]
            for options in ({}, tuned)
        ]
        problem, runs = lmdp.FirstExit(passive, cost, goal), []
        memory = peak_megabytes(
            lambda p=problem, runs=runs: runs.append(timed(lmdp.solve_sparse, p))
        )
        row(cost, *peers, runs[0][0], memory, f"{runs[0][1].value.max():.6f}")


def batches():
    """Dense first-exit problems. The loop solves for z and takes its log, with no checks."""
    row("states", "batch", "NumPy loop, ms", "first call, s", "vmap, ms", "sweep, ms", "difference")
    rng = np.random.default_rng(0)
    for size, count in ((4, 16384), (8, 16384), (16, 4096), (32, 1024)):
        passive = rng.dirichlet(np.ones(size), (count, size))
        cost = rng.uniform(0.1, 1, (count, size))

        def one(passive, cost):
            G = np.exp(-cost[1:, None]) * passive[1:]
            return -np.log(np.linalg.solve(np.eye(len(G)) - G[:, 1:], G[:, 0]))

        def ours(inputs):
            return lmdp.solve(lmdp.FirstExit(*inputs, np.arange(len(inputs[1])) == 0)).value

        loop, wanted = timed(lambda *inputs: np.array(list(map(one, *inputs))), passive, cost)
        mapped, inputs = jax.jit(jax.vmap(ours)), jax.device_put((passive, cost))
        first, found = timed(mapped, inputs)
        times = seconds(mapped, inputs), seconds(mj.sweep, ours, (passive, cost), repeats=5)
        difference = f"{np.abs(found[:, 1:] - wanted).max():.0e}"
        row(size, count, 1e3 * loop, first, *(1e3 * time for time in times), difference)


if __name__ == "__main__":
    run_sections(car, grid, batches)
