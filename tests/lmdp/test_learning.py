import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mjls_jax as mj
from mjls_jax import lmdp
from tests.lmdp.tasks import SIZE, TERMINAL, exit_value, random_task, shifted, walk

KEY = jax.random.key(0)
PASSIVE, COST, FINAL = random_task(0)
EXIT, AVERAGE = lmdp.FirstExit(PASSIVE, COST, TERMINAL, FINAL), lmdp.AverageCost(PASSIVE, COST)


def transitions_of(chain, steps=200, samples=2000):
    paths = np.asarray(lmdp.rollout(KEY, chain, 0, steps, samples))
    return paths[:, :-1], paths[:, 1:]


def test_rollouts_follow_their_chain():
    counts = np.zeros((SIZE, SIZE))
    np.add.at(counts, transitions_of(PASSIVE), 1)
    expected = counts.sum(1, keepdims=True) * PASSIVE
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected * (1 - PASSIVE))).all()


@pytest.mark.parametrize("risk", [0.0, 0.6, 1.0])
def test_path_integrals_converge_and_the_optimal_proposal_has_no_variance(risk):
    problem, wanted = EXIT.replace(risk=risk), exit_value(PASSIVE, COST, TERMINAL, FINAL, risk)[0]
    passive = lmdp.path_integral(KEY, problem, 0, 20_000, PASSIVE)
    assert passive.success
    assert_allclose(passive.value, wanted, rtol=0.02)
    if risk < 1:
        best = lmdp.path_integral(KEY, problem, 0, 20_000, lmdp.solve(problem).closed_loop)
        assert_allclose([best.value, best.effective_samples], [wanted, 20_000], rtol=1e-9)
        assert passive.effective_samples < 15_000
    assert (
        lmdp.path_integral(KEY, problem, 0, 20_000, PASSIVE, max_steps=2).status
        == mj.Status.MAX_STEPS
    )
    assert (
        lmdp.path_integral(KEY, problem, 0, 20_000, np.eye(SIZE)).status
        == mj.Status.INVALID_PROPOSAL
    )


def test_a_finite_horizon_proposal_may_vary_in_time():
    problem = lmdp.FiniteHorizon(PASSIVE, np.outer([1, 2, 3], COST), FINAL, 3, -1.0)
    solution = lmdp.solve(problem)
    assert_allclose(
        lmdp.path_integral(KEY, problem, 2, 10, solution.closed_loop).value, solution.value[0, 2]
    )


def test_z_learning_converges_passively_greedily_and_from_a_log():
    wanted = exit_value(PASSIVE, COST, TERMINAL, FINAL)
    assert_allclose(lmdp.z_learning(KEY, EXIT, 200_000).value, wanted, atol=0.1)
    assert_allclose(lmdp.z_learning(KEY, EXIT, 20_000, greedy=True).value, wanted, atol=1e-6)
    logged = lmdp.z_learning_from(*transitions_of(PASSIVE), COST, TERMINAL, FINAL)
    assert_allclose(logged.value, wanted, atol=0.1)


def test_z_learning_on_exits_alone_keeps_their_costs():
    learnt = lmdp.z_learning(KEY, EXIT.replace(terminal=np.ones(SIZE, bool)), 100)
    assert_allclose(learnt.value, FINAL)
    assert not learnt.visits.any()


def test_the_natural_gradient_against_differences_and_as_policy_iteration():
    features, start = np.random.default_rng(0).normal(size=(SIZE, 3)), np.array([0.3, -0.2, 0.1])

    def averages(parameters):
        policy = shifted(PASSIVE, -features @ parameters)
        weights = np.linalg.matrix_power(policy, 4096)[0]
        weights /= weights.sum()
        kl = np.sum(
            policy * np.log(np.where(policy > 0, policy / np.where(policy > 0, PASSIVE, 1), 1)), 1
        )
        gaps = features[None] - (policy @ features)[:, None]
        return weights @ (COST + kl), np.einsum("x,xy,xyi,xyj->ij", weights, policy, gaps, gaps)

    found = lmdp.natural_gradient(AVERAGE, features, start)
    gradient = [(averages(start + h)[0] - averages(start - h)[0]) / 2e-5 for h in 1e-5 * np.eye(3)]
    assert_allclose(found.gradient, gradient, rtol=1e-6)
    assert_allclose(
        found.natural_gradient, np.linalg.solve(averages(start)[1], gradient), rtol=1e-6
    )
    complete = lmdp.natural_gradient(AVERAGE, np.eye(SIZE), iterations=8)
    assert (np.diff(complete.history) < 1e-12).all()
    assert_allclose(complete.average_cost, lmdp.solve(AVERAGE).average_cost, rtol=1e-10)


@pytest.mark.parametrize("risk", [0.0, 2.0])
def test_inverse_control_recovers_a_cost(risk):
    solution = lmdp.solve(AVERAGE.replace(risk=risk))
    data = transitions_of(solution.closed_loop)
    found = lmdp.infer_cost(PASSIVE, *data, risk=risk)
    assert found.success
    assert found.identified.all()
    assert_allclose(found.cost, COST - solution.average_cost, atol=0.04)
    assert_allclose(
        found.log_likelihood,
        np.log(shifted(PASSIVE, (risk - 1) * np.asarray(found.value))[data]).sum(),
    )
    featured = lmdp.infer_cost(PASSIVE, *data, np.stack([solution.value, 1e6 * FINAL], 1), risk)
    assert featured.success
    assert_allclose(featured.parameters * np.array([1, 1e6]), [1, 0], atol=0.01)


def test_inverse_control_says_what_the_data_cannot_tell():
    line = walk(SIZE).toarray()
    assert lmdp.infer_cost(line, *transitions_of(line)).status == mj.Status.AMBIGUOUS
    assert lmdp.infer_cost(line, *transitions_of(PASSIVE)).status == mj.Status.INVALID_DATA


def test_learnt_features_move_to_where_the_value_varies():
    points = np.linspace(-2, 2, SIZE)
    value = -2 * np.exp(-((points - 0.7) ** 2) / 0.5)
    data, start = transitions_of(shifted(PASSIVE, -value)), lmdp.Gaussians([0.0], 1.0)
    found = lmdp.learn_cost(PASSIVE, *data, start, points, 500)
    assert_allclose([found.model.centres[0, 0], found.parameters[0]], [0.7, -2], atol=0.03)
    assert_allclose(found.cost, value + np.log(PASSIVE @ np.exp(-value)), atol=0.03)


@pytest.mark.parametrize("weights", [[0.5, 2.0], [1.0, -0.01]])
@pytest.mark.parametrize(
    "problem", [EXIT.replace(risk=0.4), lmdp.FiniteHorizon(PASSIVE, COST, 0, 3, 0.4)]
)
def test_composition_equals_solving_afresh(problem, weights):
    finals = np.stack([FINAL, FINAL[::-1]])
    parts = [lmdp.solve(problem.replace(final_cost=final)) for final in finals]
    found = lmdp.compose(parts, weights)
    afresh = lmdp.solve(problem.replace(final_cost=-np.log(weights @ np.exp(-0.6 * finals)) / 0.6))
    assert_allclose(found.value, afresh.value, rtol=1e-10)
    shares = np.asarray(found.shares)[:3] if found.value.ndim == 2 else np.asarray(found.shares)
    mixed = sum(shares[..., k, None] * np.asarray(part.closed_loop) for k, part in enumerate(parts))
    assert_allclose(mixed, afresh.closed_loop, atol=1e-10)
    assert_allclose(found.closed_loop, afresh.closed_loop, atol=1e-10)
    assert lmdp.compose(parts, [1, -1e3]).status == mj.Status.INVALID_COMPOSITION
    other = lmdp.solve(problem.replace(cost=2 * COST))
    assert lmdp.compose([parts[0], other], weights).status == mj.Status.INVALID_COMPOSITION


def test_composed_policies_mix_by_their_shares_and_not_by_their_weights():
    parts = [
        lmdp.solve(lmdp.FiniteHorizon([[0.9, 0.1]] * 2, 0, final, 1)) for final in ([0, 5], [5, 0])
    ]
    assert_allclose(lmdp.compose(parts, [0.5, 0.5]).policy[0, 0, 0], 0.9)
    assert_allclose(np.mean([part.policy[0, 0, 0] for part in parts]), 0.528, atol=1e-3)


@pytest.mark.parametrize("risk", [1.0, 1 - 1e-9])
def test_importance_sampling_keeps_its_accuracy_at_and_near_risk_one(risk):
    found = lmdp.path_integral(
        KEY, EXIT.replace(risk=risk), 0, 20_000, shifted(PASSIVE, 0.2 * TERMINAL)
    )
    assert_allclose(found.value, exit_value(PASSIVE, COST, TERMINAL, FINAL, 1.0)[0], rtol=0.05)
