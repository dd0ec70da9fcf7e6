import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mjls_jax as mj

BATCH = np.arange(40.0)


class Flaky:
    """Squares numbers, notes which it saw, and fails at one."""

    def __init__(self, fails_at=None):
        self.fails_at, self.seen = fails_at, set()

    def square(self, x):
        if x == self.fails_at:
            raise OSError("the disk is on fire")
        self.seen.add(float(x))
        return x * x

    def __call__(self, x):
        return {"square": jax.pure_callback(self.square, x, x, vmap_method="sequential")}


def test_an_error_loses_no_chunk_and_the_next_call_does_only_the_rest(tmp_path):
    with pytest.raises(Exception, match="on fire"):
        mj.sweep(Flaky(fails_at=30), BATCH, 4, directory=tmp_path)
    saved = mj.read_sweep(tmp_path)
    assert set(range(28)) <= set(saved["index"]) <= set(range(40)) - {30}
    assert_array_equal(saved["result['square']"], saved["index"] ** 2)

    mended = Flaky()
    assert_array_equal(mj.sweep(mended, BATCH, 3, directory=tmp_path)["square"], BATCH**2)
    assert mended.seen == set(BATCH) - set(saved["index"])


def scaled(factor, table=BATCH):
    return lambda x: jax.jit(lambda x: factor * x + jnp.asarray(table)[x.astype(int)])(x)


@pytest.mark.parametrize(
    ("function", "batch", "cause"),
    [
        (scaled(2.0), BATCH[:-1], "40 members, and this batch has 39"),
        (scaled(2.0), BATCH[::-1], "other values"),
        (scaled(2.0 + 1e-12), BATCH, "its function"),
        (scaled(2.0, np.where(BATCH == 20, 0, BATCH)), BATCH, "its function"),
        (lambda x: {"renamed": scaled(2.0)(x)}, BATCH, "its function"),
    ],
)
def test_another_sweeps_directory_is_refused_and_left_alone(function, batch, cause, tmp_path):
    mj.sweep(scaled(2.0), BATCH, directory=tmp_path)
    with pytest.raises(ValueError, match=f"different sweep.*{cause}"):
        mj.sweep(function, batch, directory=tmp_path)
    assert_array_equal(mj.sweep(scaled(2.0), BATCH, directory=str(tmp_path)), 3 * BATCH)


def test_damaged_and_foreign_chunks_are_named(tmp_path):
    for name, function in (("sin", jnp.sin), ("cos", jnp.cos)):
        mj.sweep(function, BATCH, 20, directory=tmp_path / name)
    chunk = min((tmp_path / "sin").glob("*.npz"))
    chunk.write_bytes(chunk.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"{chunk.name} cannot be used"):
        mj.sweep(jnp.sin, BATCH, directory=tmp_path / "sin")
    shutil.copy(tmp_path / "cos" / chunk.name, chunk)
    with pytest.raises(ValueError, match="belongs to another sweep"):
        mj.sweep(jnp.sin, BATCH, directory=tmp_path / "sin")
    chunk.unlink()
    assert_array_equal(mj.sweep(jnp.sin, BATCH, directory=tmp_path / "sin"), jnp.sin(BATCH))


def test_a_directory_of_other_arrays_is_refused(tmp_path):
    np.savez(tmp_path / "mine.npz", BATCH)
    with pytest.raises(ValueError, match="not a sweep's directory"):
        mj.sweep(jnp.sin, BATCH, directory=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.npz"]


def test_format_1_as_documented_opens_and_a_newer_one_is_refused(tmp_path):
    manifest = {"format": 1, "size": 5, "batch": "ab", "function": "cd", "versions": {}}
    manifest["arrays"] = {"result.cost": {"shape": [], "dtype": "float64"}}
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))
    np.savez(tmp_path / "000000001-000000003.npz", sweep="abcd", **{"result.cost": [7.0, 8.0]})
    saved = mj.read_sweep(tmp_path)
    assert (saved["index"].tolist(), saved["result.cost"].tolist()) == ([1, 2], [7, 8])

    for text, message in ((json.dumps(manifest | {"format": 2}), "format 2"), ("{", "damaged")):
        (tmp_path / "sweep.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            mj.read_sweep(tmp_path)
