import numpy as np
import pytest
from numpy.testing import assert_allclose

import mjls_jax as mj
from mjls_jax import plot
from tests.systems import general, mixture

PROBLEM, POLICY = general(0)


@pytest.fixture
def axes():
    """Axes that must end up labelled."""
    axes = plot.new_figure().subplots()
    yield axes
    assert axes.get_xlabel()
    assert axes.get_ylabel()


def test_densities_have_the_mixtures_mass_and_mean(axes):
    grid, density = plot.densities({"one": mixture(0)}, 1, axes).lines[0].get_data()
    moments = np.trapezoid([density, grid * density], grid)
    assert_allclose(moments, [1, mixture(0).mean[1]], atol=1e-3)


def test_trajectories_show_a_density_for_each_state(axes):
    plot.trajectories(PROBLEM, POLICY, samples=3, components=3, axes=axes)
    assert (len(axes.lines), len(axes.collections)) == (3, PROBLEM.horizon + 1)


def test_the_way_to_a_chain_ends_at_its_distance_and_cost(axes):
    chain = [[0.5, 0.5], [0.1, 0.9]]
    distances, costs = (
        plot.costs_towards(PROBLEM, {"one": POLICY}, chain, 1, axes).lines[0].get_data()
    )
    wanted = (
        mj.chain_kl(chain, PROBLEM.chain),
        mj.evaluate(PROBLEM.replace(chain=chain), POLICY).cost,
    )
    assert_allclose([distances[-1], costs[-1]], wanted)


def test_mode_probabilities_are_those_of_evaluate(axes):
    found = plot.mode_probabilities(PROBLEM, np.eye(2), axes).lines[3].get_ydata()
    assert_allclose(found, mj.evaluate(PROBLEM, POLICY).moments.modes[:, 1])


def test_kl_is_stacked(axes):
    last = plot.kl_spent([[1, 2], [3, 4]], axes).patches[-1]
    assert (last.get_y(), last.get_height()) == (3, 4)


def test_failed_members_are_counted(axes):
    assert (
        plot.sweep_summary({"gap": [1, np.nan, 2]}, "gap", axes).lines[0].get_label()
        == "gap (1 left out)"
    )


def test_marks_and_histories(axes):
    assert plot.costs([1, 2, 3], {"mean": 2}, axes).lines[0].get_xdata() == [2, 2]
    assert plot.convergence({"one": [3, 2]}, 1, axes).lines[1].get_xydata().tolist() == [
        [1, 3],
        [2, 2],
    ]


def test_a_field_puts_each_value_at_its_node(axes):
    grid = mj.lmdp.Grid((0, 1, 2), (0, 2, 3))
    assert plot.field(grid, np.arange(6), axes=axes).collections[0].get_array()[1, 0] == 3
