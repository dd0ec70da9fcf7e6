"""The `mjls` command. It exits with 1 if a solve did not succeed, and with 2 on bad input."""

import argparse
import csv
import functools
import importlib.util
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from mjls_jax import examples, plot
from mjls_jax.control.nominal import solve
from mjls_jax.files.api import load, save
from mjls_jax.files.atomic import require_writable, write_atomically
from mjls_jax.model.layout import refuse_oversize
from mjls_jax.model.options import read_number
from mjls_jax.model.problem import Problem
from mjls_jax.model.random import random_problem
from mjls_jax.model.values import require_type, whole_number
from mjls_jax.numerics.status import Status
from mjls_jax.passes.evaluate import evaluate
from mjls_jax.robust.solve import solve_robust
from mjls_jax.robust.worst_case import worst_case
from mjls_jax.sweeps.directory import discard_sweep
from mjls_jax.sweeps.run import sweep

_SIZES = {"modes": 2, "states": 2, "actions": 1, "horizon": 7}
_COLUMNS = ("status", "steps", "cost", "nominal_cost", "lower_bound", "gap")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mjls", description="Robust control of Markov jump linear systems.")
    commands = parser.add_subparsers(required=True, metavar="command")

    demo = commands.add_parser("demo", help="solve a pendulum whose motor cuts out")
    demo.add_argument("--delta", type=float, default=3.0, help="the KL budget (default: 3)")
    demo.add_argument("--figure", type=Path, help="where to draw (default: demo.png)")
    demo.set_defaults(run=_demo)

    one = commands.add_parser("solve", help="solve the problem in a file")
    one.add_argument("file", type=Path, help="a .json, .mat or .npz file")
    one.add_argument("--delta", type=float, required=True, help="the KL budget")
    one.add_argument("--policy", type=Path, help="where to save it (default: NAME.policy.npz)")
    one.add_argument("--figure", type=Path, help="where to draw (default: NAME.robust.png)")
    one.set_defaults(run=_solve)

    many = commands.add_parser("sweep", help="solve random systems at several budgets, resumably")
    many.add_argument("--systems", type=int, default=100, help="how many (default: 100)")
    many.add_argument("--delta", type=float, nargs="+", required=True, help="the KL budgets")
    many.add_argument("--out", type=Path, default="sweep.csv", help="default: sweep.csv")
    for name, default in (_SIZES | {"seed": 0}).items():
        many.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    many.set_defaults(run=_sweep)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    jax.config.update("jax_enable_x64", True)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "mjls_jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        failure, code = options.run(options), 1
    except (ValueError, TypeError, OverflowError, OSError, ImportError) as error:
        failure, code = str(error), 2
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        failure, code = f"the job failed: {error}" if error.args else "out of memory", 1
    except KeyboardInterrupt:
        failure, code = "interrupted", 130
    if failure is None:
        return 0
    print("mjls:", *failure.split(), file=sys.stderr)
    return code


def _demo(options: argparse.Namespace) -> str | None:
    figure = _figure_path(options.figure, "demo.png")
    return _compare(examples.failing_actuator(), options.delta, None, figure)


def _solve(options: argparse.Namespace) -> str | None:
    problem, name = load(options.file), options.file.stem
    require_type(str(options.file), problem, Problem)
    policy = options.policy or Path(f"{name}.policy.npz")
    figure = _figure_path(options.figure, f"{name}.robust.png")
    require_writable(policy)
    paths = [path.resolve() for path in (options.file, policy, figure) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("The problem, the policy and the figure need a file each.")
    return _compare(problem, options.delta, policy, figure)


def _figure_path(given: Path | None, default: str) -> Path | None:
    if given is None and importlib.util.find_spec("matplotlib") is None:
        print("No figure will be drawn, as that needs the extra 'plot'.", file=sys.stderr)
        return None
    path = given or Path(default)
    require_writable(path)
    if path.suffix[1:].lower() not in plot.new_figure().canvas.get_supported_filetypes():
        raise ValueError(f"{path} needs the suffix of an image format, such as .png, .svg or .pdf.")
    return path


def _compare(
    problem: Problem, delta: float, policy: Path | None, figure: Path | None
) -> str | None:
    robust = solve_robust(problem, delta)
    if np.isnan(robust.cost):
        return robust.message
    policies = {"nominal": solve(problem).policy, "robust": robust.policy}
    worst: dict[str, Any] = {
        "nominal": worst_case(problem, policies["nominal"], delta),
        "robust": robust,
    }
    print(f"{'expected cost':16}{'nominal chain':>15}{'its worst chain':>17}")
    for name, each in policies.items():
        print(f"{name + ' policy':16}{evaluate(problem, each).cost:15.5g}{worst[name].cost:17.5g}")
    print(f"\nNo policy's worst case is below {robust.lower_bound:.5g}.")
    if policy:
        save(policy, robust.policy)
        print(f"Saved {policy}")
    if figure:
        drawing = plot.new_figure()
        by_budget, by_time = drawing.subplots(1, 2)
        plot.worst_costs(problem, policies, np.linspace(0, 1.5 * delta or 1, 10), by_budget)
        by_budget.axvline(delta, color="grey", linestyle=":")
        plot.mode_probabilities(problem, robust.chain, by_time)
        write_atomically(figure, functools.partial(drawing.savefig, format=figure.suffix[1:]))
        print(f"Saved {figure}")
    return None if robust.success else robust.message


def _sweep(options: argparse.Namespace) -> str | None:
    deltas = [read_number("delta", delta) for delta in options.delta]
    count, sizes = whole_number("systems", options.systems), [getattr(options, x) for x in _SIZES]
    refuse_oversize(32 * count * len(deltas), f"A table of {count * len(deltas)} rows")
    require_writable(options.out)
    key = jax.random.key(whole_number("seed", options.seed, least=0))

    def solve_one(member: tuple) -> Any:
        found = solve_robust(random_problem(jax.random.fold_in(key, member[0]), *sizes), member[1])
        return [getattr(found, name) for name in _COLUMNS]

    batch = np.arange(count).repeat(len(deltas)), np.tile(deltas, count)
    chunks = options.out.with_name(f"{options.out.name}.chunks")
    statuses, *numbers = sweep(solve_one, batch, directory=chunks)
    text = io.StringIO()
    rows = zip(*batch, (Status(code).name for code in statuses), *numbers, strict=True)
    csv.writer(text).writerows([("system", "delta", *_COLUMNS), *rows])
    write_atomically(options.out, lambda file: file.write(text.getvalue().encode()))
    discard_sweep(chunks)
    print(f"Saved {len(statuses)} rows to {options.out}")
    short = np.count_nonzero(statuses)
    return (
        f"{short} of {len(statuses)} solves did not succeed; see their status." if short else None
    )
