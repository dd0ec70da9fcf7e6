"""Each job beside its peers. Run as `python -m benchmarks.compare [section ...]`."""

import functools

import jax
import numpy as np

import mjls_jax as mj
from benchmarks.measure import (
    DELTA,
    SIZES,
    members,
    peak_megabytes,
    problems,
    row,
    run_sections,
    seconds,
    timed,
)
from benchmarks.peers import ipopt, one_mode, riccati, thesis

BATCHES = [
    (SIZES["small"], 16384),
    ((2, 3, 1, 20), 4096),
    (SIZES["medium"], 1024),
    ((3, 6, 2, 50), 512),
    ((3, 8, 3, 50), 256),
    (SIZES["large"], 128),
]


def batched_solve():
    row("Z, n, m, T", "batch", "bits", "program", "first call, s", "ms", "peak MB", "error")
    for size, count in BATCHES:
        exact = riccati.plain_jax(size[-1])(*riccati.homogeneous(problems(size, count)))[0]
        exact, batch = np.asarray(exact)[..., :-1], jax.device_get(problems(size, count))
        for dtype in (np.float64, np.float32) if size in SIZES.values() else (np.float64,):
            rounded = jax.tree.map(lambda leaf, dtype=dtype: leaf.astype(dtype), batch)
            with jax.enable_x64(dtype == np.float64):
                for name, call in _solvers(size, rounded).items():
                    first, found = timed(call)
                    gain = (
                        found.policy.gain if isinstance(found, mj.Solution) else found[0][..., :-1]
                    )
                    error = np.abs(np.asarray(gain) - exact).max() / np.abs(exact).max()
                    memory, warm = peak_megabytes(call), seconds(call, repeats=10)
                    bits = np.finfo(dtype).bits
                    row(size, count, bits, name, first, 1e3 * warm, memory, f"{error:.0e}")


def _solvers(size, batch):
    modes, states, actions, horizon = size
    matrices = riccati.homogeneous(batch)
    return {
        "plain JAX": functools.partial(riccati.plain_jax(horizon), *jax.device_put(matrices)),
        "Numba": functools.partial(riccati.by_hand(modes, states + 1, actions, horizon), *matrices),
        "vmap": functools.partial(jax.jit(jax.vmap(mj.solve)), jax.device_put(batch)),
        "sweep": functools.partial(mj.sweep, mj.solve, batch, progress=False),
    }


def single_mode():
    """The gains, and the gradient in the dynamics of the first action's squared length."""

    def first_action(problem):
        return mj.solve(problem).policy(0, 0, problem.initial.mean[0])

    def derived(action):
        def gradient(problem):
            dynamics = jax.grad(lambda problem: (action(problem) ** 2).sum())(problem).dynamics
            return dynamics.A, dynamics.B

        return gradient

    jobs = {
        "solve": (lambda p: mj.solve(p).policy.gain[:, 0], [lambda p: one_mode.gains(p).K]),
        "gradient": (
            derived(first_action),
            [derived(one_mode.first_action_by_autodiff), derived(one_mode.first_action)],
        ),
    }
    row("n, m, T", "job", "batch", "diffilqrax, ms", "jit, ms", "sweep, ms", "difference")
    for _, *size in SIZES.values():
        batch = problems((1, *size), 1024)
        for job, (ours, theirs) in jobs.items():
            for count, inputs in ((1, members(batch)[0]), (1024, batch)):
                programs = [jax.jit(f if count == 1 else jax.vmap(f)) for f in (ours, *theirs)]
                if count > 1:
                    programs.append(functools.partial(mj.sweep, ours, progress=False))
                mine, peer = (jax.tree.leaves(program(inputs))[0] for program in programs[:2])
                times = [1e3 * seconds(f, inputs, repeats=max(300 // count, 4)) for f in programs]
                best, swept = min(times[1 : 1 + len(theirs)]), times[-1] if count > 1 else ""
                difference = np.abs(mine - peer).max() / np.abs(peer).max()
                row(tuple(size), job, count, best, times[0], swept, f"{difference:.0e}")


def worst_case():
    """Against the nominal policy. "Short" counts costs 0.01% below the highest that any found."""
    row("Z, n, m, T", "program", "build or compile, s", "mean ms", "median ms", "peak MB", "short")
    for size, count in ((SIZES["small"], 64), ((3, 4, 2, 20), 16)):
        batch = problems(size, count)
        policies = jax.vmap(mj.solve)(batch).policy
        inputs = members((batch, policies))
        flat = [
            ipopt.parameters(*parts, policy)
            for parts, policy in zip(_parts(batch), jax.device_get(members(policies)), strict=True)
        ]
        first, _ = timed(mj.worst_case, *inputs[0], DELTA)
        programs = {"ours": (first, lambda *inputs: mj.worst_case(*inputs).cost, inputs)}
        for hessian in ("exact", "limited-memory"):
            built = timed(ipopt.worst_case_solver, size[0], size[1] + 1, size[3], hessian)
            programs[f"IPOPT, {hessian}"] = (*built, flat)
        costs = {k: np.array([f(*x, DELTA) for x in xs]) for k, (_, f, xs) in programs.items()}
        highest = np.nanmax(list(costs.values()), axis=0)
        for name, (first, call, cases) in programs.items():
            times = 1e3 * np.array([seconds(call, *x, DELTA, repeats=2) for x in cases])
            short = f"{np.sum(~(costs[name] > highest * (1 - 1e-4)))} of {count}"
            memory = peak_megabytes(call, *cases[0], DELTA)
            row(size, name, first, times.mean(), np.median(times), memory, short)


def robust_sweep(count=1024, sampled=12):
    """The thesis' algorithm solves the first few, on one core. Excess is in true worst cases."""
    row("program", "first call, s", "ms a system", "peak MB", "success", "median excess", "largest")
    batch = jax.device_get(problems(SIZES["small"], count))

    def run(batch):
        return mj.sweep(_robust, batch, progress=False)

    least = None
    for dtype in (np.float64, np.float32):
        rounded = jax.tree.map(lambda leaf, dtype=dtype: leaf.astype(dtype), batch)
        with jax.enable_x64(dtype == np.float64):
            head = jax.tree.map(lambda leaf: leaf[:2], rounded)
            (first, _), (warm, found) = timed(run, head), timed(run, rounded)
            memory = peak_megabytes(run, rounded)
        least = found.cost if least is None else least
        excess, success = np.abs(found.cost / least - 1), f"{found.success.sum()} of {count}"
        name = f"sweep, {dtype.__name__}"
        row(name, first, 1e3 * warm / count, memory, success, np.median(excess), excess.max())

    for tol in (1e-7, 1e-4):  # ours, and one that a thesis could live with
        peers = [thesis.Thesis(*parts, batch.horizon, tol) for parts in _parts(batch)[:sampled]]
        times, answers = zip(*(timed(peer.solve, DELTA) for peer in peers), strict=True)
        policies = [mj.Policy(gain[..., :-1], gain[..., -1], cov) for gain, cov, _ in answers]
        pairs = zip(members(batch), policies, strict=False)
        excess = (
            np.array([mj.worst_case(*pair, DELTA).cost for pair in pairs]) / least[:sampled] - 1
        )
        memory = peak_megabytes(peers[0].solve, DELTA, 1.0, 1)
        name = f"thesis, tol {tol:.0e}"
        row(name, "", 1e3 * np.mean(times), memory, "", np.median(excess), excess.max())


def _robust(problem):
    return mj.solve_robust(problem, DELTA)


def _parts(batch):
    """Each member's matrices, initial mean and initial covariance."""
    initial = jax.device_get(batch.initial)
    matrices = zip(*riccati.homogeneous(batch), strict=True)
    return list(zip(matrices, initial.mean[:, 0], initial.cov[:, 0], strict=True))


if __name__ == "__main__":
    run_sections(batched_solve, single_mode, worst_case, robust_sweep)
