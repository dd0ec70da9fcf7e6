import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import mjls_jax as mj


def test_counts_do_not_cross_between_sequences():
    assert mj.count_transitions([[0, 0, 1], [2, 0], [1]], 3).tolist() == [
        [1, 1, 0],
        [0] * 3,
        [1, 0, 0],
    ]
    traced = jax.jit(mj.count_transitions, static_argnums=1)
    assert traced(np.array([0, 1, 1]), 2).tolist() == [[0, 1], [0, 1]]
    assert (traced(np.array([0, 2]), 2) == -1).all()
    with pytest.raises(ValueError, match=r"modes\[1\] is 2, which is out of range"):
        mj.count_transitions([1, 2], 2)


def test_unseen_faults_stay_possible_and_unvisited_rows_are_wide():
    counts = [[99, 0, 0], [1, 5, 0], [0, 0, 0]]
    chain, budget = mj.budget_from_counts(counts)
    assert (chain > 0).all()
    assert budget.radii[0] < budget.radii[1] < np.log(3) < budget.radii[2]
    chain, budget = mj.budget_from_counts(counts, support=[[1, 1, 0], [1, 1, 1], [0, 0, 1]])
    assert_allclose([chain[0, 2], chain[2, 2], budget.radii[2]], [0, 1, 0])
    with pytest.raises(ValueError, match=r"support rules out \[1, 0\]"):
        mj.budget_from_counts(counts, support=np.eye(3))
    with pytest.raises(ValueError, match="confidence is 95"):
        mj.budget_from_counts(counts, 95)


@pytest.mark.parametrize("confidence", [0.8, 0.95])
@pytest.mark.parametrize("steps", [60, 1000])
def test_the_true_chain_is_covered_about_as_often_as_stated(steps, confidence):
    rng, runs = np.random.default_rng(0), 1000
    chains, modes = rng.dirichlet(np.ones(3), (runs, 3)), np.zeros((runs, steps), int)
    chains[::2] = [[0.95, 0.04, 0.01], [0.4, 0.5, 0.1], [0.3, 0.1, 0.6]]
    for t in range(1, steps):
        modes[:, t] = (chains[range(runs), modes[:, t - 1]].cumsum(1) < rng.random((runs, 1))).sum(
            1
        )
    covered = []
    for true, log in zip(chains, modes, strict=True):
        chain, budget = jax.device_get(
            mj.budget_from_counts(mj.count_transitions(log, 3), confidence)
        )
        covered.append((special.rel_entr(true, chain).sum(1) <= budget.radii).all())
    assert confidence - 0.03 < np.mean(covered) < confidence + 0.1
