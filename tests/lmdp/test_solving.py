import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

import mjls_jax as mj
from mjls_jax import lmdp
from tests.lmdp.tasks import SIZE, TERMINAL, exit_value, random_task, shifted, walk
from tests.systems import seeds

P, AHEAD = np.array([0.5, 0.3, 0.2]), np.array([0.0, 1.0, 2.5])
risks = strategies.sampled_from([-2.0, 0.0, 0.5, 1.0, 1.02])


def as_lists(passive):
    """Padded to the full width, so that every seed has the same shapes."""
    targets = np.argsort(passive == 0, axis=1, kind="stable")
    probabilities = np.take_along_axis(passive, targets, 1)
    return np.where(probabilities > 0, targets, -1), probabilities


WAYS = {
    "dense": (np.asarray, lmdp.solve),
    "lists": (as_lists, lmdp.solve),
    "host": (as_lists, lmdp.solve_sparse),
}
every_way = pytest.mark.parametrize(("form", "solve"), WAYS.values(), ids=WAYS)


def one_step(risk):
    return lmdp.solve(lmdp.FiniteHorizon(np.tile(P, (3, 1)), 0, AHEAD, 1, risk))


def test_check_values_of_one_step():
    found = [one_step(risk).value[0, 0] for risk in (-2, -0.5, 0.3, 0.5, 1, 2)]
    assert_allclose(found, [0.221166, 0.372828, 0.543131, 0.604211, 0.8, 1.322285], atol=1e-6)


def renyi(p, q, order):
    return np.sign(order) / (order - 1) * np.log(np.sum(p**order * q ** (1 - order)))


@pytest.mark.parametrize("risk", [-0.5, 0.3, 3.0])
def test_games_against_direct_max_min_over_simplices(risk):
    def best(objective):
        options = {"xatol": 1e-7, "fatol": 1e-13}
        found = optimize.minimize(
            lambda x: objective(special.softmax([0, *x])),
            [0, 0],
            method="Nelder-Mead",
            options=options,
        )
        return found.fun, special.softmax([0, *found.x])

    def reply(moved):
        return best(lambda law: special.rel_entr(law, moved).sum() + law @ AHEAD)

    sign = np.sign(risk)
    value, moved = best(lambda moved: renyi(P, moved, 1 / risk) - sign * reply(moved)[0])
    found = one_step(risk)
    assert_allclose(found.value[0, 0], -sign * value, rtol=1e-9)
    assert_allclose(found.adversary[0, 0], moved, atol=1e-5)
    assert_allclose(found.closed_loop[0, 0], reply(moved)[1], atol=1e-5)
    alone = best(
        lambda law: np.log(law @ np.exp(risk * AHEAD)) / risk + renyi(P, law, risk) / abs(risk)
    )
    assert_allclose(found.policy[0, 0], alone[1], atol=1e-5)


def test_renyi_divergences():
    q = np.array([0.1, 0.6, 0.3])
    found = [lmdp.renyi_divergence(P, q, order) for order in (-2, 0.3, 3, 1, np.inf)]
    wanted = [renyi(P, q, order) for order in (-2, 0.3, 3)]
    assert_allclose(found, [*wanted, special.rel_entr(P, q).sum(), np.log(5)], rtol=1e-12)
    found = [lmdp.renyi_divergence([0.5, 0.5, 0], [1, 0, 0], order) for order in (0.5, 2, -1)]
    assert_allclose(found, [np.log(2), np.inf, np.log(2) / 2])


@every_way
@given(seed=seeds, risk=risks)
def test_first_exit_equals_the_linear_solve(form, solve, seed, risk):
    passive, cost, final = random_task(seed)
    found = solve(lmdp.FirstExit(form(passive), cost, TERMINAL, final, risk))
    wanted = exit_value(passive, cost, TERMINAL, final, risk)
    assert found.success
    assert_allclose(found.value, wanted, rtol=1e-9, atol=1e-10)
    for law, exponent in (
        (found.policy, -1),
        (found.adversary, risk),
        (found.closed_loop, risk - 1),
    ):
        assert_allclose(np.asarray(law)[:-2], shifted(passive, exponent * wanted)[:-2], atol=1e-9)


@every_way
@given(seed=seeds, risk=strategies.sampled_from([-2.0, 0.0, 3.0]))
def test_average_cost_equals_the_perron_pair(form, solve, seed, risk):
    passive, cost, _ = random_task(seed)
    found = solve(lmdp.AverageCost(form(passive), cost, risk))
    G = np.exp((risk - 1) * cost)[:, None] * passive
    (roots, right), (others, left) = np.linalg.eig(G), np.linalg.eig(G.T)
    z, y = np.abs(right[:, roots.real.argmax()]), np.abs(left[:, others.real.argmax()])
    assert_allclose(found.average_cost, np.log(roots.real.max()) / (risk - 1), rtol=1e-9)
    assert_allclose(found.value, (np.log(z) - np.log(z).mean()) / (risk - 1), atol=1e-8)
    assert_allclose(lmdp.stationary_law(found.closed_loop), y * z / (y @ z), atol=1e-8)


@every_way
def test_finite_horizon_with_costs_that_vary(form, solve):
    passive, _, final = random_task(0)
    costs, z = np.random.default_rng(0).normal(size=(4, SIZE)), [np.exp(-0.7 * final)]
    for cost in costs[::-1]:
        z.insert(0, np.exp(-0.7 * cost) * (passive @ z[0]))
    found = solve(lmdp.FiniteHorizon(form(passive), costs, final, 4, 0.3))
    assert_allclose(found.value, -np.log(z) / 0.7, rtol=1e-12)
    assert_allclose(found.closed_loop[2], shifted(passive, np.log(z[3])), atol=1e-12)


@every_way
def test_the_value_is_smooth_through_risk_one(form, solve):
    passive, cost, final = random_task(0)
    wanted = exit_value(passive, cost, TERMINAL, final, 1.0)
    for risk in (1 - 1e-13, 1 + 1e-13):
        assert_allclose(
            solve(lmdp.FirstExit(form(passive), cost, TERMINAL, final, risk)).value,
            wanted,
            rtol=1e-9,
        )
    found = solve(lmdp.AverageCost(form(passive), cost, 1.0))
    assert_allclose(
        found.average_cost, (np.linalg.matrix_power(passive, 4096) @ cost)[0], rtol=1e-9
    )


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize(
    ("form", "solve"),
    [
        (sparse.csr_array.toarray, lmdp.solve),
        (sparse.csr_array, lmdp.solve),
        (sparse.coo_matrix, lmdp.solve_sparse),
    ],
    ids=WAYS,
)
def test_periodic_chains_and_desirabilities_that_underflow(form, solve, double):
    size, rtol = 400, 1e-9 if double else 1e-4
    states = np.arange(size)
    with jax.enable_x64(double):
        for cost in (1e-4, 1.0, 500.0):
            found = solve(lmdp.FirstExit(form(walk(size)), cost, states == 0))
            # z is cosh(rate · distance from the far end), where cosh(rate) = exp(cost).
            exponents = (cost + np.log1p(np.sqrt(-np.expm1(-2 * cost)))) * states[::-1]
            log_z = np.logaddexp(exponents, -exponents)
            assert found.success
            assert_allclose(found.value, log_z[0] - log_z, rtol=rtol)
        cost = 30 * np.cos(states / 40) + states / 100
        found = solve(lmdp.AverageCost(form(walk(size)), cost))
        value = np.asarray(found.value, float)
    assert found.success
    assert np.ptp(value) > 1000
    ahead = special.logsumexp(-value[None].repeat(size, 0), b=walk(size).toarray(), axis=1)
    assert_allclose(
        cost - ahead - float(found.average_cost), value, atol=rtol * np.ptp(value) / 100
    )


@every_way
def test_states_that_cannot_reach_the_goal_are_infinite(form, solve):
    passive, cost, final = random_task(1)
    passive[3], passive[-2:] = np.eye(SIZE)[3], 0
    cost[5] = np.inf
    found = solve(lmdp.FirstExit(form(passive), cost, TERMINAL, final, 0.5))
    with np.errstate(divide="ignore"):
        wanted = exit_value(passive, cost, TERMINAL, final, 0.5)
    assert found.success
    assert np.isinf(wanted[[3, 5]]).all()
    assert_allclose(found.value, wanted, rtol=1e-9)
    for law in (found.policy, found.adversary, found.closed_loop):
        assert_allclose(np.asarray(law)[:-2].sum(1), 1)

    reaches = np.linalg.matrix_power(np.eye(SIZE) + passive, SIZE)[:, [3, 5]].any(1)
    assert (
        np.isinf(solve(lmdp.FirstExit(form(passive), cost, TERMINAL, final, 1.0)).value) == reaches
    ).all()


@every_way
def test_divergence_is_a_status(form, solve):
    passive = np.tile(np.eye(SIZE)[-1] / 2, (SIZE, 1)) + np.eye(SIZE) / 2
    limit = 1 + np.log(2)
    for cost, risk, fine in (
        (1, limit - 1e-3, True),
        (1, limit + 1e-3, False),
        (1, 9, False),
        (-1, 0, False),
    ):
        found = solve(lmdp.FirstExit(form(passive), cost, TERMINAL, 0, risk))
        assert found.status == (0 if fine else mj.Status.DIVERGES)
        assert np.isfinite(found.value).all() == fine
    for seed in range(20):
        passive, cost, final = random_task(seed)
        radius = np.abs(np.linalg.eigvals((np.exp(0.3 * cost)[:, None] * passive)[:-2, :-2])).max()
        found = solve(lmdp.FirstExit(form(passive), cost, TERMINAL, final, 1.3))
        assert found.status == (0 if radius < 1 else mj.Status.DIVERGES)


@every_way
def test_reducible_chains_are_refused_unless_they_have_one_answer(form, solve):
    with pytest.raises(ValueError, match="several closed classes"):
        lmdp.stationary_law(form(np.eye(SIZE)))
    assert (
        solve(lmdp.AverageCost(form(np.eye(SIZE)), np.arange(SIZE))).status == mj.Status.REDUCIBLE
    )
    leaking, last = np.tile(np.eye(SIZE)[-1] / 2, (SIZE, 1)) + np.eye(SIZE) / 2, np.eye(SIZE)[-1]
    # Staying put costs log 2 a step.
    assert_allclose(solve(lmdp.AverageCost(form(leaking), 0.6 * last)).average_cost, 0.6)
    assert solve(lmdp.AverageCost(form(leaking), 0.8 * last)).status == mj.Status.REDUCIBLE


@pytest.mark.parametrize("solve", [lmdp.solve, lmdp.solve_sparse])
def test_a_hub_does_not_make_the_rows_dense(solve):
    size = 300
    passive = walk(size).tolil()
    passive[7] = 1 / size
    problem = lmdp.FirstExit(passive, 0.1, np.arange(size) == 0)
    found = solve(problem)
    assert max(np.size(leaf) for leaf in jax.tree.leaves((found, found.policy))) < 4 * size
    wanted = exit_value(passive.toarray(), np.full(size, 0.1), np.arange(size) == 0, 0)
    assert_allclose(found.value, wanted, rtol=1e-9)
    path = np.asarray(
        lmdp.rollout(jax.random.key(0), found.closed_loop, 8, 200, 50, problem.terminal)
    )
    assert (passive.toarray()[path[:, :-1], path[:, 1:]] + (path[:, 1:] == 0) > 0).all()


@pytest.mark.parametrize(
    ("kind", "lists"),
    [
        ("exit", False),
        ("average", True),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in (("exit", True), ("average", False), ("finite", False))
        ),
    ],
)
def test_first_and_second_derivatives_in_costs_dynamics_and_risk(kind, lists):
    passive, cost, final = random_task(0)
    rng, (targets, weights) = np.random.default_rng(0), as_lists(passive)
    weights, pulls = weights if lists else passive, rng.normal(size=(SIZE, SIZE))

    def output(x):
        law = weights * jnp.exp(x[0] * pulls)
        law /= law.sum(1, keepdims=True)
        law, costs = lmdp.Transitions(targets, law) if lists else law, cost + x[1] * pulls[0]
        if kind == "average":
            found = lmdp.solve(lmdp.AverageCost(law, costs, x[2]))
            return (
                found.average_cost + (found.value + lmdp.stationary_law(found.closed_loop)) @ final
            )
        if kind == "finite":
            return lmdp.solve(lmdp.FiniteHorizon(law, costs, final * x[1], 3, x[2])).value.sum()
        return lmdp.solve(lmdp.FirstExit(law, costs, TERMINAL, final * x[1], x[2])).value @ final

    direction = np.array([0.3, -0.5, 1.0])
    derive = jax.jit(lambda x: jax.jvp(jax.value_and_grad(output), (x,), (direction,)))
    for risk in (0.3, 1.0):
        x, steps = np.array([0.1, 0.05, risk]), 1e-6 * np.vstack([np.eye(3), direction])
        (_, gradient), (_, curving) = derive(x)
        ends = [(derive(x + h)[0], derive(x - h)[0]) for h in steps]
        assert_allclose(gradient, [(a[0] - b[0]) / 2e-6 for a, b in ends[:3]], rtol=1e-5)
        assert_allclose(curving, (ends[3][0][1] - ends[3][1][1]) / 2e-6, rtol=1e-5)


def test_a_batch_keeps_its_failures_apart_in_values_and_gradients():
    passive, cost, final = random_task(0)
    problem = lmdp.FirstExit(passive, cost, TERMINAL, final)
    risks = jnp.array([0.0, 9.0, np.nan, 0.5])

    def solve(risk, scale=1.0):
        return lmdp.solve(problem.replace(cost=scale * cost, risk=risk))

    found = mj.sweep(solve, risks)
    assert found.status.tolist() == [0, mj.Status.DIVERGES, mj.Status.INVALID_TASK, 0]
    assert_allclose(found.closed_loop[3], solve(0.5).closed_loop, atol=1e-12)

    def masked(scale):
        found = jax.vmap(solve, (0, None))(risks, scale)
        return jnp.where(found.success, found.value[:, 0], 0).sum()

    ends = [
        sum(exit_value(passive, s * cost, TERMINAL, final, r)[0] for r in (0, 0.5))
        for s in (1 - 1e-6, 1 + 1e-6)
    ]
    assert_allclose(jax.jit(jax.grad(masked))(1.0), np.diff(ends)[0] / 2e-6, rtol=1e-7)
    assert (
        lmdp.solve(eqx.tree_at(lambda p: p.passive, problem, 2 * problem.passive)).status
        == mj.Status.INVALID_CHAIN
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"passive": [[0.9, 0.9], [0, 1]]}, r"passive\[0\] sums to 1.8"),
        ({"passive": sparse.csr_array([[0.9, 0.5], [0.1, 0.5]])}, "pass the transpose"),
        ({"passive": sparse.csr_array([[1.5, -0.5], [0, 1]])}, r"passive\[0, 1\] is -0.5"),
        ({"passive": np.ones((2, 3)) / 3}, r"passive has shape \(2, 3\)"),
        ({"passive": ([[2], [1]], [[1], [1]])}, r"targets\[0, 0\] is 2, which is out of range"),
        ({"cost": [np.nan, 0]}, r"cost\[0\] is nan"),
        ({"terminal": [1]}, "not a list of states"),
        ({"terminal": [False, False]}, "marks no state"),
        ({"risk": [0, 1]}, "risk has shape"),
    ],
)
def test_bad_input_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        lmdp.FirstExit(
            **{"passive": np.ones((2, 2)) / 2, "cost": 1, "terminal": [False, True]} | changes
        )


def test_host_methods_refuse_tracers():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lmdp.solve_sparse)(lmdp.AverageCost(np.eye(1), 0))
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lmdp.shortest_paths)(np.eye(2), 0)
