import json
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import io

import mjls_jax as mj
from tests.lmdp.tasks import walk
from tests.systems import general, mixture

SAMPLE = Path(__file__).parents[2] / "docs" / "problem.json"
TEXT = SAMPLE.read_text(encoding="utf-8")
A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0], [0.1]])
CART = mj.Problem(
    mj.Dynamics([A, A], [B, 0 * B], noise=0.01),
    [[0.95, 0.05], [0.3, 0.7]],
    mj.Cost(1, 0.1),
    mj.Initial([3, 0]),
    50,
)
PROBLEM, POLICY = general(0)


def test_objects_come_back_whole(tmp_path):
    task = mj.lmdp.AverageCost(walk(5), 1.0)
    objects = [
        PROBLEM,
        POLICY,
        mj.evaluate(PROBLEM, POLICY),
        mj.stack([CART.replace(mode_delay=1)] * 2),
    ]
    for obj in [
        *objects,
        mj.Initial([1, 2]),
        mj.RowBudget(0.1),
        mixture(0),
        task,
        mj.lmdp.Grid((0, 1, 3)),
    ]:
        mj.save(tmp_path / "saved", obj)
        assert eqx.tree_equal(mj.load(tmp_path / "saved"), obj)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_numpy_alone_runs_a_policy_and_float32_loses_nothing(tmp_path):
    mj.save(tmp_path / "policy.npz", POLICY)
    with np.load(tmp_path / "policy.npz") as saved:
        action = saved["gain"][2, 1] @ [1, 2] + saved["offset"][2, 1]
    assert_allclose(action, POLICY(2, 1, [1, 2]), rtol=1e-14)
    with jax.enable_x64(False):
        loaded = mj.load(tmp_path / "policy.npz")
        assert_allclose(loaded(2, 1, [1, 2]), action, rtol=1e-5)
    assert (loaded.gain == POLICY.gain).all()


def write_format_1(path, **changes):
    """A policy and its cost, as docs/files.md lays them out."""
    policy = {"type": "Policy"} | {name: f"policy.{name}" for name in ("gain", "offset", "cov")}
    layout = {"type": "PolicyStep", "policy": policy} | {
        x: x for x in ("status", "steps", "cost", "kl", "alpha")
    }
    arrays = {"policy.gain": [[[[2.0]]]], "policy.offset": [[[1.0]]], "policy.cov": [[[[0.0]]]]}
    arrays |= {"status": 0, "steps": 3, "cost": 4.0, "kl": 1.0, "alpha": 2.0, "format": 1}
    np.savez(
        path,
        layout=json.dumps(layout),
        **{k: v for k, v in (arrays | changes).items() if v is not None},
    )


def test_format_1_opens_and_faults_are_named(tmp_path):
    path = tmp_path / "step.npz"
    write_format_1(path)
    found = mj.load(path)
    assert found.success
    assert found.policy(0, 0, [3.0]) == 7
    whole = path.read_bytes()
    for length in (0, 10, len(whole) // 2, len(whole) - 5):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            mj.load(path)
    for changes, message in (
        ({"format": 2}, "has format 2, but this mjls_jax reads formats up to 1"),
        ({"format": None}, "save did not write it"),
        ({"cost": None}, "lacks the array 'cost'"),
        ({"cost": None, "costs": 4.0}, "unknown key 'costs'. Did you mean 'cost'"),
        ({"cost": np.array({})}, "allow_pickle"),
    ):
        write_format_1(path, **changes)
        with pytest.raises(ValueError, match=message):
            mj.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "policy.npz"
    mj.save(path, POLICY)
    with pytest.raises(TypeError, match="obj is a dict"):
        mj.save(path, {"policy": POLICY})
    with pytest.raises(ValueError, match=r"writes \.npz files"):
        mj.save(tmp_path / "policy.json", POLICY)

    def fill_the_disk(file, **_):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        mj.save(path, PROBLEM)
    assert eqx.tree_equal(mj.load(path), POLICY)
    assert list(tmp_path.iterdir()) == [path]


def flat():
    nested = json.loads(TEXT)
    return (
        nested["dynamics"]
        | nested["cost"]
        | nested["initial"]
        | {"chain": nested["chain"], "horizon": 50.0}
    )


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(flat() | {"terminal": None, "_note": "δ"}).encode(),
    ],
    ids=["clean", "Windows", "UTF-16", "flat"],
)
def test_json(content, tmp_path):
    (tmp_path / "cart.JSON").write_bytes(content)
    assert eqx.tree_equal(mj.load(tmp_path / "cart.JSON"), CART)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"horizon"', '"horizen"', "unknown key 'horizen'. Did you mean 'horizon'"),
        ('"noise"', '"Noise"', "Did you mean 'noise'"),
        ('"horizon": 50', '"discount": 1', "lacks 'horizon'"),
        ('"horizon": 50', '"horizon": 50, "horizon": 5', "gives 'horizon' twice"),
        ('"horizon": 50', '"horizon": 50, "R": 5', "gives 'R' twice"),
        ("50\n}", "", "truncated"),
        ("0.95", "0.59", r"chain\[0\] sums to 0.64"),
        ("0.01", '"small"', "noise must hold real numbers"),
    ],
)
def test_faults_in_json_are_named(old, new, message, tmp_path):
    (tmp_path / "cart.json").write_text(TEXT.replace(old, new), encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        mj.load(tmp_path / "cart.json")


def cells(array, axes=1):
    packed = np.empty(array.shape[:axes], object)
    for index in np.ndindex(packed.shape):
        packed[index] = array[index]
    return packed


@pytest.mark.parametrize("form", ["cells", "pages"])
def test_matlab_files_where_every_size_is_two(form, tmp_path):
    def written(name, array):
        leading = array.ndim - (1 if name in ("offset", "goal", "q", "r", "mean", "modes") else 2)
        if form == "cells" and leading:
            return cells(array, leading)
        return np.moveaxis(array, range(leading), range(-leading, 0))

    parts = {
        part: {
            name: written(name, np.asarray(x)) for name, x in vars(getattr(PROBLEM, part)).items()
        }
        for part in ("dynamics", "cost", "initial")
    }
    rest = {"chain": written("chain", np.asarray(PROBLEM.chain)), "horizon": 4.0, "discount": 0.9}
    io.savemat(tmp_path / "all.mat", {"problem": parts | rest})
    assert eqx.tree_equal(mj.load(tmp_path / "all.mat"), PROBLEM, rtol=1e-15, atol=1e-15)


def test_a_plain_matlab_workspace(tmp_path):
    path = tmp_path / "cart.mat"
    io.savemat(
        path,
        flat() | {"A": A, "B": cells(np.array([B, 0 * B])), "mean": [[3.0], [0.0]], "goal": []},
    )
    assert_allclose(mj.solve(mj.load(path)).cost, mj.solve(CART).cost, rtol=1e-14)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ValueError, match="truncated"):
        mj.load(path)


def test_shortest_paths_keep_their_sparse_policy(tmp_path):
    paths = mj.lmdp.shortest_paths([[0, 1, 3], [0, 0, 1], [0, 0, 0]], 2, sharpness=1.0)
    mj.save(tmp_path / "paths", paths)
    loaded = mj.load(tmp_path / "paths")
    assert_allclose(loaded.distance, paths.distance, rtol=0)
    assert_allclose(loaded.policy.toarray(), paths.policy.toarray(), rtol=0)
