"""Degenerate and badly scaled problems, through every solver, in both precisions."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mjls_jax as mj
from tests import cases, reference

BASE, DELTA, _ = cases.robust_case("no_saddle")
A, B, OFFSET = (np.asarray(x[0]) for x in (BASE.dynamics.A, BASE.dynamics.B, BASE.dynamics.offset))
MEAN, CHAIN, EYE = np.asarray(BASE.initial.mean[0]), np.asarray(BASE.chain[0]), np.eye(2)
PRECISIONS = pytest.mark.parametrize(
    ("double", "tolerance"),
    [pytest.param(True, 1e-6, marks=pytest.mark.slow), (False, 1e-3)],
    ids=["float64", "float32"],
)


def build(
    A=A,
    B=B,
    offset=OFFSET,
    noise=0.01,
    chain=CHAIN,
    mean=MEAN,
    cov=0.1,
    modes=None,
    horizon=7,
    discount=1,
    **cost,
):
    cost = mj.Cost(**({"Q": 1, "R": 0.1} | cost))
    return mj.Problem(
        mj.Dynamics(A, B, offset, noise),
        chain,
        cost,
        mj.Initial(mean, cov, modes),
        horizon,
        discount,
    )


def solve_every_way(problem, std=1.0):
    nominal, centre = mj.solve(problem), mj.Policy.gaussian(problem, std)
    results = {
        "solve": nominal,
        "evaluate": mj.evaluate(problem, nominal.policy),
        "policy_step": mj.policy_step(problem, centre, 1.0),
        "guided_search": mj.guided_search(problem, centre, 5.0, 100),
        "worst_case": mj.worst_case(problem, nominal.policy, DELTA),
        "solve_robust": mj.solve_robust(problem, DELTA),
    }
    for name, result in results.items():
        assert result.success, f"{name}: {result.message}"
        assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(result)), name
        assert result.cost.dtype == problem.chain.dtype
    return jax.device_get(results)


DEGENERATE = {
    "absorbing": {"chain": [[0.7, 0.3], [0, 1]]},
    "periodic": {"chain": [[0, 1], [1, 0]]},
    "unreachable": {"chain": [[1, 0], [0.5, 0.5]], "modes": [1, 0]},
    "known mode": {"modes": [0, 1]},
    "point start": {"noise": 0, "cov": 0, "modes": [1, 0]},
    "singular covariances": {"noise": np.ones((2, 2)), "cov": np.diag([0, 1])},
    "failed actuator": {"B": B * [[[1]], [[0]]]},
    "no actuator": {"B": 0 * B},
    "singular A": {"A": A * [[[0]], [[1]]] * [1, 0]},
    "singular R": {"R": 0},
    "indefinite Q": {"Q": np.diag([1, -0.02]), "terminal": 1, "R": 1},
    "zero cost": {"noise": 0, "cov": 0, "mean": [0, 0], "offset": 0 * OFFSET},
    "no state cost": {"Q": 0},
    "negative cost": {"r": 10, "q": [30, 30], "B": 5 * B},
    "identical modes": {"A": A[[0, 0]], "B": B[[0, 0]], "offset": OFFSET[[0, 0]]},
    "identities": {
        "A": [EYE, EYE],
        "B": np.ones((2, 2, 1)),
        "offset": 0 * OFFSET,
        "chain": [[0.5] * 2] * 2,
    },
    "heavy discount": {"discount": 1e-8},
    "scalar, one step": {"A": 2, "B": [[1, 3]], "offset": 1, "chain": 1, "mean": 1, "horizon": 1},
}


@PRECISIONS
@pytest.mark.parametrize("name", cases.marked(DEGENERATE, slow=["scalar, one step"]))
def test_degenerate_problems(name, double, tolerance):
    with jax.enable_x64(double):
        found = solve_every_way(build(**DEGENERATE[name]))
    problem = build(**DEGENERATE[name])
    close = {"rtol": tolerance, "atol": 1e-9}
    optimum = reference.enumerate_paths(problem, found["solve"].policy).cost
    assert_allclose(
        [found[x].cost for x in ("solve", "evaluate", "guided_search")], optimum, **close
    )
    for result, policy in (("worst_case", "solve"), ("solve_robust", "solve_robust")):
        adversary = reference.Adversary(problem, found[policy].policy)
        attained, _ = adversary.costs_and_gradients(found[result].chain[None].astype(float))
        assert_allclose(found[result].cost, attained, **close)
        assert adversary.kl(found[result].chain).sum() <= DELTA + tolerance
        assert adversary.wide_search(DELTA, 100) <= attained + tolerance * abs(attained)
        assert (found[result].chain[adversary.p.chain == 0] == 0).all()
    assert found["solve_robust"].cost <= found["worst_case"].cost + tolerance * abs(optimum)


def rescaled(cost=1.0, states=(1, 1), action=1.0, shift=0.0):
    """The base problem in other units, about another origin."""
    to, shift = np.diag(states), np.array([shift, -2 * shift])
    back = np.linalg.inv(to)
    moved = to @ A @ back
    return build(
        A=moved,
        B=to @ B / action,
        offset=OFFSET @ to + shift - moved @ shift,
        noise=0.01 * to @ to,
        mean=to @ MEAN + shift,
        cov=0.1 * to @ to,
        Q=cost * back @ back,
        R=cost * 0.1 / action**2,
        goal=shift,
    )


@PRECISIONS
@pytest.mark.parametrize(
    "units",
    [
        {"cost": 1e-8},
        {"cost": 1e8},
        {"states": (1e-3, 1e3)},
        {"states": (1e6, 1)},
        {"action": 1e-6},
        {"shift": None},
    ],
    ids=str,
)
def test_answers_do_not_depend_on_units(units, double, tolerance):
    if "shift" in units:
        units = {"shift": 1e7 if double else 300}  # as far as the inputs themselves can resolve
    wanted = solve_every_way(build())
    with jax.enable_x64(double):
        found = solve_every_way(rescaled(**units), std=units.get("action", 1))
    for name in found:
        assert_allclose(
            found[name].cost, units.get("cost", 1) * wanted[name].cost, rtol=tolerance, err_msg=name
        )
    gain = found["solve_robust"].policy.gain * units.get("states", 1) / units.get("action", 1)
    assert_allclose(gain, wanted["solve_robust"].policy.gain, atol=10 * tolerance)
    assert found["solve_robust"].steps <= 2 * wanted["solve_robust"].steps


@pytest.mark.parametrize("name", cases.marked(cases.ROBUST, slow=cases.LARGER))
def test_known_cases_in_float32(name, float32):
    problem, delta, wanted = cases.robust_case(name)
    found = mj.solve_robust(problem, delta)
    assert found.success
    assert_allclose(found.cost, wanted["minimax_cost"], rtol=1e-3)


@pytest.mark.slow
def test_a_horizon_of_ten_thousand():
    problem = build(A=A / 2.5, horizon=10_000)
    robust = mj.solve_robust(problem, DELTA)
    adversary = reference.Adversary(problem, robust.policy)
    costs, _ = adversary.costs_and_gradients(np.stack([robust.chain, adversary.p.chain]))
    assert robust.success
    assert_allclose(costs, [robust.cost, robust.nominal_cost], rtol=1e-10)
    assert_allclose(robust.lower_bound, robust.cost, rtol=1e-7)


@pytest.mark.slow
def test_every_solver_at_a_horizon_of_ten_thousand():
    long = {"A": A / 2.5, "horizon": 10_000}
    double = solve_every_way(build(**long))
    with jax.enable_x64(False):
        single = solve_every_way(build(**long))
    for name in double:
        assert_allclose(single[name].cost, double[name].cost, rtol=1e-3, err_msg=name)
    assert double["solve"].cost < double["solve_robust"].cost <= double["worst_case"].cost
