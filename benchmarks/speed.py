"""Time each solver through each interface. Run as `python -m benchmarks.speed [section ...]`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import mjls_jax as mj
from benchmarks.measure import DELTA, SIZES, members, problems, row, run_sections, seconds, timed

# How to call each, and how many problems of each size to time.
SOLVERS = {
    "evaluate": (lambda problem, policy, _: mj.evaluate(problem, policy), (256, 64, 16)),
    "solve": (lambda problem, *_: mj.solve(problem), (256, 64, 16)),
    "policy_step": (lambda problem, _, noise: mj.policy_step(problem, noise, 1.0), (256, 64, 16)),
    "worst_case": (lambda problem, policy, _: mj.worst_case(problem, policy, DELTA), (64, 16, 4)),
    "solve_robust": (lambda problem, *_: mj.solve_robust(problem, DELTA), (64, 8, 2)),
}


def calls():
    row("function", "size", "first call, s", "bare, ms", "median, ms", "vmap, ms", "sweep, ms")
    for name, (solver, counts) in SOLVERS.items():
        for (label, size), count in zip(SIZES.items(), counts, strict=True):
            batch = problems(size, count)
            inputs = (batch, jax.vmap(mj.solve)(batch).policy, jax.vmap(mj.Policy.gaussian)(batch))
            each, repeats = members(inputs), 1 if name == "solve_robust" else 3
            jax.clear_caches()
            first, _ = timed(solver, *each[0])
            bare = 1e3 * np.array([seconds(solver, *x, repeats=repeats) for x in each])
            mapped = functools.partial(jax.jit(jax.vmap(solver)).lower(*inputs).compile(), *inputs)
            sweep = functools.partial(mj.sweep, lambda x, f=solver: f(*x), progress=False)
            sweep(jax.tree.map(lambda leaf: leaf[:1], inputs))
            batched = [mapped, functools.partial(sweep, inputs)]
            shares = [1e3 * seconds(call, repeats=repeats) / count for call in batched]
            row(name, label, first, bare.mean(), np.median(bare), *shares)


def gradients():
    """Value and gradient in δ and the whole problem, over the solve's own time."""

    def cost(problem, delta, max_steps):
        return mj.solve_robust(problem, delta, max_steps=max_steps).cost

    def policy_loss(problem, delta, max_steps):
        return jnp.sum(mj.solve_robust(problem, delta, max_steps=max_steps).policy.gain ** 2)

    row("loss", "first call, s", "ratio of totals", "median ratio", "worst", "working memory, MB")
    each = members(problems(SIZES["small"], 64))
    for loss in (cost, policy_loss):
        jax.clear_caches()
        traced = jax.jit(jax.value_and_grad(loss, (0, 1)))
        first, derive = timed(lambda f=traced: f.lower(each[0], DELTA, 2000).compile())
        times = np.array([seconds(derive, problem, DELTA, 2000) for problem in each])
        base = np.array([seconds(mj.solve_robust, problem, DELTA) for problem in each])
        # max_steps is data, so this one program and its memory serve every value.
        memory, ratios = derive.memory_analysis().temp_size_in_bytes / 1e6, times / base
        row(loss.__name__, first, times.sum() / base.sum(), np.median(ratios), ratios.max(), memory)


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
    run_sections(calls, gradients, warm_starts)
