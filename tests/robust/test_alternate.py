import numpy as np
import pytest
from numpy.testing import assert_allclose

import mjls_jax as mj
from tests import cases, reference


def run(name, epsilon, iterations=60):
    problem, delta, wanted = cases.robust_case(name)
    return mj.alternate(problem, mj.Policy.gaussian(problem), delta, epsilon, iterations), wanted


@pytest.mark.slow
def test_it_converges_to_a_saddle_point():
    found, wanted = run("saddle", 1.0)
    assert found.success
    assert_allclose([found.cost, found.lower_bound], wanted["minimax_cost"], rtol=1e-6)


def test_without_one_it_says_that_it_cycles_and_reports_a_true_worst_case():
    found, wanted = run("no_saddle", 1.0)
    assert found.status == mj.Status.CYCLING
    assert "cycles" in repr(found)
    assert found.history.min() >= wanted["minimax_cost"]
    problem, delta, _ = cases.robust_case("no_saddle")
    adversary = reference.Adversary(problem, found.policy)
    assert_allclose(found.cost, adversary.costs_and_gradients(np.array(found.chain)[None])[0][0])
    assert adversary.wide_search(delta, starts=200) <= found.cost * (1 + 1e-8)


def test_a_crawl_is_not_called_a_success_or_a_cycle():
    found, _ = run("saddle", 1e-4)
    assert found.status == mj.Status.MAX_STEPS
    assert (np.diff(found.history) < 0).all()


def test_it_is_worst_cases_and_policy_steps_in_turn():
    problem, delta, _ = cases.robust_case("no_saddle")
    policy, schedule = mj.Policy.gaussian(problem), [2.0, 1.0, 0.5]
    found = mj.alternate(problem, policy, delta, schedule, 3)
    worst = mj.worst_case(problem, policy, delta)
    for cost, epsilon in zip(found.history, schedule, strict=True):
        policy = mj.policy_step(problem.replace(chain=worst.chain), policy, epsilon).policy
        worst = mj.worst_case(problem, policy, delta)
        assert_allclose(cost, worst.cost, rtol=1e-9)
    assert_allclose(found.policy.gain, policy.gain, atol=1e-8)
