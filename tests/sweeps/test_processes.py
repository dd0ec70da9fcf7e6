"""Sweeps that are killed, and sweeps across devices and hosts, in real processes."""

import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mjls_jax as mj
from tests.sweeps import worker


def run_together(*commands):
    """Each process's exit code and error output."""
    processes = [
        subprocess.Popen([sys.executable, worker.__file__, *map(str, c)], stderr=subprocess.PIPE)
        for c in commands
    ]
    try:
        errors = [process.communicate(timeout=300)[1].decode() for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, error) for process, error in zip(processes, errors, strict=True)]


def two_hosts(tmp_path, *extras):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    return run_together(
        *(
            [tmp_path / f"out{i}.npz", "--coordinator", address, "--process", i, *extra]
            for i, extra in enumerate(extras)
        )
    )


@pytest.fixture(scope="module")
def assert_whole():
    wanted = jax.jit(jax.vmap(worker.nominal))(np.arange(worker.SIZE))

    def check(path):
        with np.load(path) as found:
            for array, leaf in zip(found.values(), wanted, strict=True):
                assert_allclose(array, leaf, rtol=1e-10, atol=1e-12, strict=True)

    return check


def test_after_ctrl_c_and_a_kill_it_resumes_on_more_devices(tmp_path, assert_whole):
    command, counts = [tmp_path / "out.npz", "--directory", tmp_path / "chunks"], []
    for name in ("SIGINT", "SIGKILL"):
        [(code, error)] = run_together([*command, "--signal", name])
        assert code == -signal.Signals[name], error
        counts.append(len(mj.read_sweep(tmp_path / "chunks")["index"]))
    assert 20 <= counts[0] < counts[1] < worker.SIZE

    [(code, error)] = run_together([*command, "--devices", 3])
    assert code == 0, error
    assert_whole(tmp_path / "out.npz")


def test_two_hosts_split_the_work_and_both_get_every_result(tmp_path, assert_whole):
    extras = [["--directory", tmp_path / name, "--devices", 2] for name in "ab"]
    for code, error in two_hosts(tmp_path, *extras):
        assert code == 0, error
    assert_whole(tmp_path / "out0.npz")
    assert_whole(tmp_path / "out1.npz")
    shares = [mj.read_sweep(tmp_path / name)["index"] for name in "ab"]
    assert sorted(np.concatenate(shares)) == list(range(worker.SIZE))
    assert min(map(len, shares)) > 0.45 * worker.SIZE


def test_hosts_with_different_batches_are_refused(tmp_path):
    for code, error in two_hosts(tmp_path, ["--size", 10], ["--size", 11]):
        assert code != 0
        assert "the same fn and the same batch" in error


def test_one_hosts_error_ends_the_others(tmp_path):
    (tmp_path / "file").touch()
    (_, first), (_, second) = two_hosts(tmp_path, [], ["--directory", tmp_path / "file"])
    assert "failed in process 1" in first
    assert "FileExistsError" in second
