import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose, assert_array_equal

import mjls_jax as mj
from tests import cases, reference
from tests.systems import family, general, seeds

EITHER_BUDGET = pytest.mark.parametrize(
    "budget", [1.5, mj.RowBudget([0.1, 0.4])], ids=["delta", "rows"]
)


@given(seeds, strategies.sampled_from([1e-6, 0.1, 1.0, 3.0]))
def test_the_chain_is_in_the_ball_and_attains_the_cost(seed, delta):
    problem, policy = general(seed)
    worst = mj.worst_case(problem, policy, delta)
    kl = reference.Adversary(problem, policy).kl(worst.chain)
    assert worst.success
    assert kl.sum() <= delta + 1e-14
    assert_allclose(worst.kl, kl, atol=1e-14)
    assert_allclose(worst.chain.sum(-1), 1, atol=1e-14)
    attained = reference.enumerate_paths(problem.replace(chain=worst.chain), policy).cost
    assert_allclose(worst.cost, attained, rtol=1e-10)


@pytest.mark.parametrize(("seed", "delta"), list(itertools.product(range(3), [0.3, 3.0])))
def test_scipy_from_many_starts_finds_nothing_higher(seed, delta):
    problem, policy = general(seed)
    peer = reference.Adversary(problem, policy).slsqp(delta, starts=15)
    assert peer * (1 - 1e-8) <= mj.worst_case(problem, policy, delta).cost <= peer * (1 + 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_row_budgets_bind_each_row_and_match_scipy(seed):
    problem, policy = general(seed)
    adversary, radii = reference.Adversary(problem, policy), np.tile([0.05, 0.4], (4, 1))
    worst = mj.worst_case(problem, policy, mj.RowBudget([0.05, 0.4]))
    assert worst.success
    assert (adversary.kl(worst.chain) <= radii + 1e-14).all()
    assert ((worst.alpha == 0) | np.isclose(worst.kl, radii, rtol=1e-10)).all()
    peer = adversary.slsqp(radii, starts=10)
    assert peer * (1 - 1e-8) <= worst.cost <= peer * (1 + 1e-4)


def test_a_row_of_radius_zero_is_left_alone():
    problem, policy = general(0)
    worst = mj.worst_case(problem, policy, mj.RowBudget([0, 0.1]))
    assert worst.success
    assert_allclose(worst.chain[:, 0], problem.chain[:, 0], atol=1e-15)


@pytest.mark.parametrize("name", cases.ROBUST)
def test_the_nominal_policys_known_worst_case(name):
    problem, delta, wanted = cases.robust_case(name)
    worst = mj.worst_case(problem, mj.solve(problem).policy, delta)
    assert worst.success
    assert_allclose(worst.cost, wanted["nominal_policy_worst_cost"], rtol=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_a_budget_too_large_to_spend_finds_the_worst_corner(seed):
    problem, policy = general(seed)
    corners = np.eye(2)[np.array(list(itertools.product(range(2), repeat=8)))].reshape(-1, 4, 2, 2)
    costs, _ = reference.Adversary(problem, policy).costs_and_gradients(corners)
    worst = mj.worst_case(problem, policy, 1e6)
    assert worst.success
    assert worst.alpha == 0
    assert_allclose(worst.cost, costs.max(), rtol=1e-12)


def test_no_budget_gives_the_nominal_chain():
    problem, policy = general(0)
    worst = mj.worst_case(problem, policy, 0)
    assert worst.success
    assert worst.alpha == np.inf
    assert_allclose(worst.chain, problem.chain, atol=1e-15)


@EITHER_BUDGET
def test_zeros_stay_zero(budget):
    problem, policy = general(1)
    chain = np.tile([[0.7, 0.3], [0.0, 1.0]], (4, 1, 1))
    worst = mj.worst_case(problem.replace(chain=chain), policy, budget)
    assert worst.success
    assert_array_equal(worst.chain[:, 1], chain[:, 1])


def test_alpha_is_the_slope_in_delta():
    problem, policy = general(2)
    low, middle, high = (mj.worst_case(problem, policy, 1 + h) for h in (-1e-5, 0, 1e-5))
    assert_allclose(middle.alpha, (high.cost - low.cost) / 2e-5, rtol=1e-7)


@pytest.mark.parametrize(
    ("dual", "budget"),
    [
        (optax.adam(0.1), 1.5),
        pytest.param(optax.lbfgs(), mj.RowBudget(0.1), marks=pytest.mark.slow),
    ],
    ids=["adam", "lbfgs"],
)
def test_optax_agrees_with_newton(dual, budget):
    problem, policy = general(3)
    newton, other = (mj.worst_case(problem, policy, budget, d) for d in (None, dual))
    assert other.success
    assert_allclose(other.chain, newton.chain, atol=1e-9)
    assert_allclose(other.alpha, newton.alpha, rtol=1e-8)


def test_out_of_steps_it_says_so_and_stays_in_the_ball():
    problem, policy = general(4)
    worst = mj.worst_case(problem, policy, 1.0, max_steps=2)
    assert worst.status == mj.Status.MAX_STEPS
    assert mj.chain_kl(worst.chain, problem.chain) <= 1
    assert mj.evaluate(problem, policy).cost < worst.cost < mj.worst_case(problem, policy, 1.0).cost


def test_a_tiny_budget_is_spent_accurately_in_float32(float32):
    problem = family(0)
    policy = mj.solve(problem).policy
    worst = mj.worst_case(problem, policy, 1e-8)
    assert worst.success
    assert_allclose([worst.kl.sum(), mj.chain_kl(worst.chain, problem.chain)], 1e-8, rtol=1e-2)


def test_an_overflow_that_only_the_adversary_can_cause_is_reported():
    dynamics = mj.Dynamics([[[0.5]], [[1e8]]], np.zeros((2, 1, 1)))
    problem = mj.Problem(
        dynamics, [[1, 1e-17], [1, 1e-17]], mj.Cost(1, 1), mj.Initial(1, 0, [1, 0]), 30
    )
    assert mj.evaluate(problem, mj.Policy(0)).success
    worst = mj.worst_case(problem, mj.Policy(0), 2000.0)
    assert worst.status == mj.Status.OVERFLOW
    assert np.isnan(worst.chain).all()


def test_bad_budgets():
    problem, policy = general(0)
    for delta, message in [
        (-1, "negative"),
        (np.nan, "finite"),
        (np.inf, "finite"),
        ([1, 2], "one number"),
    ]:
        with pytest.raises(ValueError, match=f"delta.*{message}"):
            mj.worst_case(problem, policy, delta)
    with pytest.raises(ValueError, match=r"radii\[1\] is -1"):
        mj.RowBudget([1, -1])
    with pytest.raises(ValueError, match=r"radii has shape \(3,\).*Z = 2"):
        mj.worst_case(problem, policy, mj.RowBudget([1, 1, 1]))
    traced = jax.vmap(lambda delta: mj.worst_case(problem, policy, delta))(
        jnp.array([1, -1, np.nan])
    )
    assert traced.status.tolist() == [0, mj.Status.INVALID_BUDGET, mj.Status.INVALID_BUDGET]
    assert_allclose(traced.cost, [mj.worst_case(problem, policy, 1).cost, np.nan, np.nan])
