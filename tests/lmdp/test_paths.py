import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from scipy.sparse import csgraph

import mjls_jax as mj
from mjls_jax import lmdp
from tests.lmdp.tasks import SIZE, TERMINAL, exit_value, random_task, shifted, walk


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_distances_equal_dijkstras_with_free_edges_and_dead_ends(scale, float32):
    rng = np.random.default_rng(0)
    graph = sparse.random_array((200, 200), density=0.012, format="csr", rng=rng) * scale
    graph.data[::7] = 0
    wanted = csgraph.dijkstra(graph)[:, [3, 50]].min(1)
    found = lmdp.shortest_paths(graph, [3, 50])
    assert found.success
    assert np.isinf(wanted).any()
    assert_allclose(found.distance, wanted, rtol=1e-13, atol=1e-6 * min(scale, 1))


def test_soft_distances_sum_over_all_paths_and_ties_share_the_policy():
    graph = (walk(30, 30) > 0).astype(float)
    found = lmdp.shortest_paths(graph, 0)
    assert_allclose(found.distance, np.add.outer(range(30), range(30)).ravel(), atol=1e-6)
    assert_allclose(found.policy[[32]].toarray()[0, [2, 31]], [1 / 3, 2 / 3], rtol=1e-6)
    z = np.linalg.solve(
        np.eye(899) - np.exp(-2) * graph.toarray()[1:, 1:], np.exp(-2) * graph.toarray()[1:, 0]
    )
    assert_allclose(lmdp.shortest_paths(graph, 0, 2.0).distance[1:], -np.log(z) / 2, rtol=1e-9)
    assert lmdp.shortest_paths(graph, 0, 0.5).status == mj.Status.DIVERGES
    with pytest.raises(ValueError, match=r"weights\[0, 1\] is -1"):
        lmdp.shortest_paths(-graph, 0)


def test_the_embedding_is_the_soft_bellman_equation_and_rises_to_the_hard_one():
    rng = np.random.default_rng(0)
    successors, costs = rng.integers(SIZE, size=(SIZE, 3)), rng.uniform(1, 2, (SIZE, 3))
    costs[0, 1:], costs[4] = np.inf, np.inf
    hard = np.where(TERMINAL, 0, np.inf)
    for _ in range(SIZE):
        hard = np.where(TERMINAL, 0, (costs + hard[successors]).min(1))
    values = []
    for sharpness in (2, 20, 500):
        found = lmdp.solve(lmdp.FirstExit(*lmdp.embed(successors, costs, sharpness), TERMINAL))
        free = np.isfinite(hard) & ~TERMINAL
        totals = sharpness * costs + np.asarray(found.value)[successors]
        assert_allclose(found.value[free], -special.logsumexp(-totals[free], axis=1), rtol=1e-10)
        assert_allclose(
            found.policy.probabilities[free], special.softmax(-totals[free], axis=1), atol=1e-9
        )
        values.append(found.value / sharpness)
    assert (values[0][free] <= values[1][free]).all()
    assert (values[1][free] <= hard[free] * (1 + 1e-10)).all()
    assert_allclose(values[-1], hard, atol=SIZE * np.log(3) / 500)
    with pytest.raises(ValueError, match="would underflow"):
        lmdp.embed(successors, costs, 1e5)


@pytest.mark.parametrize("risk", [0.0, 1.2])
def test_the_most_likely_trajectory_against_enumeration(risk):
    passive, cost, final = random_task(2)
    problem = lmdp.FiniteHorizon(passive, cost, final, 4, risk)
    solution, found = lmdp.solve(problem), lmdp.most_likely_trajectory(problem, 1)
    paths = np.array([(1, *rest) for rest in itertools.product(range(SIZE), repeat=4)])
    chances = np.asarray(solution.closed_loop)[np.arange(4), paths[:, :-1], paths[:, 1:]].prod(1)
    assert found.states.tolist() == paths[chances.argmax()].tolist()
    assert_allclose(
        np.exp((1 - risk) * solution.value[0, 1] - found.cost), chances.max(), rtol=1e-10
    )


def test_the_most_likely_way_to_an_exit_against_dijkstra():
    passive, cost, final = random_task(2)
    value = exit_value(passive, cost, TERMINAL, final)
    with np.errstate(divide="ignore"):
        surprise = np.where(TERMINAL[:, None], np.inf, -np.log(shifted(passive, -value)))
    wanted = csgraph.dijkstra(surprise)[:, TERMINAL].min(1)
    problem = lmdp.FirstExit(passive, cost, TERMINAL, final)
    found = jax.vmap(lmdp.most_likely_trajectory, (None, 0))(problem, np.arange(SIZE))
    assert found.success.all()
    assert_allclose(found.cost - value, wanted, atol=1e-10)
    path = np.asarray(found.states[0, : found.steps[0] + 1])
    assert_allclose(surprise[path[:-1], path[1:]].sum(), wanted[0])
