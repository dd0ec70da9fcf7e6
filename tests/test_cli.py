import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest
from numpy.testing import assert_allclose

import mjls_jax as mj
from mjls_jax.cli import main
from tests import cases
from tests.test_docs import blocks

MJLS = Path(sys.executable).with_name("mjls")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_demo_prints_the_readmes_table_and_saves_a_figure(capsys):
    assert main(["demo"]) == 0
    assert blocks("README.md", "text")[0] in capsys.readouterr().out
    assert Path("demo.png").read_bytes().startswith(b"\x89PNG")


def test_solve_saves_the_robust_policy_and_reports_failures(capsys):
    problem = mj.examples.failing_actuator()
    mj.save("pendulum.npz", problem)
    assert main(["solve", "pendulum.npz", "--delta", "1", "--figure", "out.svg"]) == 0
    assert_allclose(mj.load("pendulum.policy.npz").gain, mj.solve_robust(problem, 1.0).policy.gain)
    assert "<svg" in Path("out.svg").read_text(encoding="utf-8")

    wild = mj.Dynamics(1e20 * problem.dynamics.A, 0 * problem.dynamics.B)
    mj.save("wild.npz", problem.replace(dynamics=wild))
    assert main(["solve", "wild.npz", "--delta", "1"]) == 1
    assert "overflowed" in capsys.readouterr().err
    assert not Path("wild.policy.npz").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve missing.json --delta 1", "No such file"),
        ("solve policy.npz --delta 1", "must be a Problem"),
        ("solve problem.npz --delta -1", "delta is -1"),
        ("solve problem.npz --delta 1 --policy problem.npz", "a file each"),
        ("solve problem.npz --delta 1 --figure out.doc", "suffix of an image format"),
        ("sweep --delta 1 --out nowhere/out.csv", "directory does not exist"),
        ("sweep --delta 1 --systems 0", "systems must be an integer of at least 1"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(command, message, capsys):
    mj.save("policy.npz", mj.Policy(1))
    mj.save("problem.npz", cases.robust_case("saddle")[0])
    assert main(command.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_with_a_cache_of_its_own(tmp_path):
    command = [MJLS, "sweep", "--systems", "200", "--delta", "0.5", "3"]
    env = {k: v for k, v in os.environ.items() if "JAX" not in k} | {
        "XDG_CACHE_HOME": str(tmp_path)
    }
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as first:
        while first.poll() is None and not list(Path().glob("*.chunks/*.npz")):
            time.sleep(0.02)
        first.send_signal(signal.SIGINT)
        assert first.stderr.read().endswith("mjls: interrupted\n")
    assert first.returncode == 130
    assert list((tmp_path / "mjls_jax").iterdir())
    assert subprocess.run(command, env=env).returncode == 0
    rows = list(csv.DictReader(Path("sweep.csv").read_text(encoding="utf-8").splitlines()))
    wanted = mj.solve_robust(mj.random_problem(jax.random.fold_in(jax.random.key(0), 199)), 3.0)
    assert (len(rows), rows[-1]["system"], rows[-1]["status"]) == (400, "199", "SUCCESS")
    assert_allclose(float(rows[-1]["cost"]), wanted.cost, rtol=1e-7)
    assert not list(Path().glob("*.chunks"))
