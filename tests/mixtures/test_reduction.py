import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose

import mjls_jax as mj
from mjls_jax.mixtures import Mixture, merge, prune
from tests import cases
from tests.mixtures.reference import parts, runnalls, union
from tests.systems import mixture, seeds


def assert_holds(found, wanted, tol=1e-12):
    for mine, theirs in zip(parts(found), wanted, strict=True):
        for a, b in zip(mine, theirs, strict=True):
            assert_allclose(a, b, rtol=tol, atol=tol)


@pytest.mark.parametrize("size", cases.CROUSE_CLUSTERS)
def test_crouses_example(size):
    whole, labels = Mixture(*cases.CROUSE_MIXTURE), cases.CROUSE_CLUSTERS[size]
    members = list(zip(parts(whole), labels, strict=True))
    wanted = [union([part for part, label in members if label == k]) for k in range(size)]
    assert_holds(merge(whole, size), wanted)


@given(seeds)
def test_merges_are_the_greedy_ones_in_any_units(seed):
    whole = mixture(seed, count=14)
    wanted, units = runnalls(parts(whole), 4), np.array([1e-6, 1e3])
    assert_holds(merge(whole, 4), wanted)
    scaled = Mixture(
        whole.weights, np.asarray(whole.means) * units, whole.covs * np.outer(units, units)[None]
    )
    assert_allclose(merge(scaled, 4).weights, [w for w, _, _ in wanted])


def test_padding_batches_and_gradients():
    whole = mixture(0, count=11)
    leaves = [np.insert(np.asarray(x), [0, 5, 5], 0, axis=0) for x in jax.tree.leaves(whole)]
    padded = Mixture(*leaves)
    both = merge(mj.stack([padded, mixture(1, count=14)]), 4)
    assert_holds(both[0], runnalls(parts(whole), 4))
    assert_holds(both[1], runnalls(parts(mixture(1, count=14)), 4))
    assert_holds(merge(padded, 20), parts(whole))

    # Merging keeps the moments, and so their gradient.
    found = jax.jit(jax.grad(lambda one: merge(one, 4).cov.sum()))(padded)
    wanted = jax.grad(lambda one: one.cov.sum())(padded)
    assert_allclose(*(jax.flatten_util.ravel_pytree(x)[0] for x in (found, wanted)), atol=1e-11)


def test_point_masses_on_a_line_merge_with_their_neighbours(float32):
    places = np.array([0, 10, 0, 10, 10, 20])
    found = merge(Mixture(np.ones(6) / 6, np.outer(places, [1, 3]), 0), 3)
    assert_allclose(found.weights, [1 / 3, 1 / 2, 1 / 6], rtol=1e-6)
    assert_allclose(found.means[:, 0], [0, 10, 20], atol=1e-5)


def test_pruning_keeps_the_heaviest_and_renormalises():
    found = prune(Mixture([0.1, 0.6, 0, 0.3], [0, 1, 2, 3], 1), 2)
    assert_allclose(found.weights, [2 / 3, 1 / 3])
    assert_allclose(found.means[:, 0], [1, 3])


def test_an_invalid_mixture_gives_nan_and_bad_sizes_are_refused():
    whole = mixture(0, count=14)
    broken = eqx.tree_at(lambda one: one.covs, whole, -whole.covs)
    assert np.isnan(merge(broken, 4).weights).all()
    with pytest.raises(ValueError, match="size must be an integer of at least 1"):
        merge(whole, 0)
    with pytest.raises(ValueError, match="the limit is 32768 components"):
        merge(mixture(0, count=40_000), 4)
