"""Time each solver through each interface. Run as `python -m benchmarks.speed [section ...]`."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import mjls_jax as mj

SIZES = {"small": (2, 2, 1, 7), "medium": (3, 4, 2, 50)}
DELTA = 3.0


def seconds(function, *arguments, repeats=3):
    """The least time of a few calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return min(times)


def problems(size, count):
    keys = jax.random.split(jax.random.key(7), count)
    return jax.vmap(lambda key: mj.random_problem(key, *size))(keys)


def members(batch):
    return [
        jax.tree.map(lambda leaf, i=i: leaf[i], batch)
        for i in range(len(jax.tree.leaves(batch)[0]))
    ]


def row(*cells):
    print(
        "| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )


def calls():
    """First call, then the mean over problems that were not tuned to."""
    solvers = {
        "evaluate": lambda problem, policy, _: mj.evaluate(problem, policy),
        "solve": lambda problem, *_: mj.solve(problem),
        "policy_step": lambda problem, _, noise: mj.policy_step(problem, noise, 1.0),
        "worst_case": lambda problem, policy, _: mj.worst_case(problem, policy, DELTA),
        "solve_robust": lambda problem, *_: mj.solve_robust(problem, DELTA),
    }
    row("function", "size", "first call, s", "bare, ms", "vmap, ms each")
    for name, solver in solvers.items():
        for label, count in (("small", 32), ("medium", 8)):
            batch = problems(SIZES[label], count)
            inputs = (batch, jax.vmap(mj.solve)(batch).policy, jax.vmap(mj.Policy.gaussian)(batch))
            each = members(inputs)
            jax.clear_caches()
            first = seconds(solver, *each[0], repeats=1)
            bare = np.mean([seconds(solver, *x, repeats=2) for x in each])
            compiled = jax.jit(jax.vmap(solver)).lower(*inputs).compile()
            mapped = seconds(compiled, *inputs, repeats=2) / count
            row(name, label, first, 1e3 * bare, 1e3 * mapped)


def horizons():
    row("horizon", "compile solve_robust, s", "solve, ms")
    for horizon in (10, 10_000):
        problem = mj.examples.failing_actuator(horizon)
        jax.clear_caches()
        compile_time = seconds(
            lambda p: jax.jit(mj.solve_robust).lower(p, DELTA).compile(), problem, repeats=1
        )
        row(horizon, compile_time, 1e3 * seconds(mj.solve, problem))


def gradients():
    """Value and gradient in δ and the whole problem, over the solve's own time."""

    def cost(problem, delta, max_steps):
        return mj.solve_robust(problem, delta, max_steps=max_steps).cost

    def policy_loss(problem, delta, max_steps):
        return jnp.sum(mj.solve_robust(problem, delta, max_steps=max_steps).policy.gain ** 2)

    row(
        "loss",
        "compile, s",
        "ratio of total times",
        "worst ratio",
        "working memory, MB",
    )
    each = members(problems(SIZES["small"], 32))
    base = np.array([seconds(mj.solve_robust, problem, DELTA) for problem in each])
    for loss in (cost, policy_loss):
        jax.clear_caches()
        start = time.perf_counter()
        derive = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(each[0], DELTA, 2000).compile()
        first = time.perf_counter() - start
        times = np.array([seconds(derive, problem, DELTA, 2000) for problem in each])
        # max_steps is data, so this one program and its memory serve every value.
        memory = derive.memory_analysis().temp_size_in_bytes / 1e6
        row(loss.__name__, first, times.sum() / base.sum(), (times / base).max(), memory)


def warm_starts():
    """After a 5% change in δ, on the problems that have no saddle point."""
    row("start", "mean steps", "mean ms")
    solved = [
        (problem, mj.solve_robust(problem, DELTA))
        for problem in members(problems(SIZES["small"], 64))
    ]
    tied = [(problem, result) for problem, result in solved if (result.weights > 0).sum() > 1]
    for label, inputs in (
        ("cold", [(problem, 1.05 * DELTA) for problem, _ in tied]),
        ("warm", [(problem, 1.05 * DELTA, result) for problem, result in tied]),
    ):
        steps = np.mean([mj.solve_robust(*x).steps for x in inputs])
        row(label, steps, 1e3 * np.mean([seconds(mj.solve_robust, *x) for x in inputs]))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for section in (calls, horizons, gradients, warm_starts):
        if section.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            print(f"\n{section.__name__}, on {jax.devices()[0].device_kind}")
            section()
