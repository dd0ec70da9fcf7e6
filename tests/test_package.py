"""Promises about the package as a whole: its imports, and what it compiles."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mjls_jax as mj
from mjls_jax.numerics import loops
from tests import cases
from tests.systems import family

LAYERS = [
    "numerics",
    "model",
    "passes",
    "control",
    "robust",
    "mixtures",
    "lmdp",
    "learn",
    "files",
    "examples",
    "plot",
    "sweeps",
    "cli",
]


def test_imports_point_down():
    root = Path(mj.__file__).parent
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        layer = LAYERS.index(path.relative_to(root).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mjls_jax"):
                assert LAYERS.index([*node.module.split("."), node.names[0].name][1]) <= layer, path


def test_importing_starts_nothing_and_changes_nothing():
    script = """
import sys, jax
before = dict(jax.config.values)
import mjls_jax
assert not {"matplotlib", "pandas"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def every_solver(problem, budget):
    noisy = mj.Policy.gaussian(problem)
    return [
        mj.solve(problem),
        mj.evaluate(problem, noisy),
        mj.simulate(jax.random.key(0), problem, noisy, 2),
        mj.policy_step(problem, noisy, budget),
        mj.guided_search(problem, noisy, budget, 2),
        mj.worst_case(problem, noisy, budget),
        mj.alternate(problem, noisy, budget, budget, 2),
        mj.solve_robust(problem, budget),
    ]


@pytest.mark.slow
def test_programs_do_not_grow_with_the_horizon():
    def size(horizon):
        return jax.jit(every_solver).lower(family(0, horizon=horizon), 1.0).as_text().count("\n")

    assert size(10_000) == pytest.approx(size(100), rel=0.01)


def test_programs_stay_on_the_device_in_float32_with_products_at_full_precision():
    problem = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), family(0, states=17, actions=5))

    def loss(problem):
        results = every_solver(problem, 1.0)
        assert not any(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(results))
        return results[-1].nominal_cost + results[-2].cost

    text = jax.jit(jax.grad(loss)).lower(problem).as_text()
    # No round trip to the host, and no LAPACK, whose batched calls can deadlock.
    assert not re.search("custom_call|callback|infeed|outfeed", text)
    products = re.findall(r"dot_general.*", text)
    assert products
    assert all("HIGHEST" in product for product in products)


@pytest.mark.slow
def test_new_values_never_trace_or_compile_again():
    def run(seed, budget, **options):
        problem = family(seed)
        noisy = mj.Policy.gaussian(problem)
        mj.policy_step(problem, noisy, budget, **options)
        mj.worst_case(problem, noisy, budget, **options)
        mj.solve_robust(problem, budget, **options)

    run(0, 1.0, tol=1e-6)
    budgets = [2, 0.5, np.float32(3), jnp.array(0.1)]
    with jax.no_tracing(True):
        for seed, budget in enumerate(budgets):
            run(seed, budget, tol=1e-5, max_steps=50 + seed)
    new_shape = family(0, horizon=99)
    with jax.no_tracing(True), pytest.raises(RuntimeError):
        mj.solve(new_shape)


@pytest.mark.slow
def test_running_sharded_and_abreast_as_on_an_accelerator_gives_the_same_answers(monkeypatch):
    names = ["saddle", "no_saddle"]
    batch = mj.stack([cases.robust_case(name)[0] for name in names])
    monkeypatch.setattr(loops, "prefers_sequence", lambda: False)
    jax.clear_caches()
    members = jax.P("members")
    found = jax.jit(
        jax.shard_map(
            jax.vmap(lambda problem: mj.solve_robust(problem, 3.0, slots=16)),
            mesh=jax.sharding.Mesh(jax.devices()[:1], ("members",)),
            in_specs=members,
            out_specs=members,
            check_vma=False,
        )
    )(batch)
    assert found.polished.all()
    assert_allclose(found.cost, [cases.ROBUST[name]["minimax_cost"] for name in names], rtol=1e-7)
