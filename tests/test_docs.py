"""The code in the README, the docs and the notebooks runs, and shows what the text says."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

from tests.cases import marked

matplotlib.use("agg")

ROOT = Path(__file__).parent.parent


def run(sources):
    names = {}
    exec("\n".join(sources), names)
    return names


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_notebook(name):
    cells = json.loads((ROOT / "notebooks" / f"{name}.ipynb").read_bytes())["cells"]
    return run("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.mark.slow
def test_the_readme():
    names = run(blocks("README.md", "python"))
    assert names["robust"].success
    assert names["slope"] > 0


PAGES = [page.stem for page in sorted(ROOT.glob("docs/*.md")) if blocks(page, "python")]


@pytest.mark.parametrize("page", marked(PAGES, slow=set(PAGES) - {"files"}))
def test_pages_pass_their_own_assertions(page):
    sources = blocks(f"docs/{page}.md", "python")
    assert any("assert " in source for source in sources)
    run(sources)


@pytest.mark.slow
def test_tuning_delta_reaches_the_grids_optimum_with_a_tenth_of_the_solves():
    names = run_notebook("tune_delta")
    costs = names["grid_costs"]
    assert 0 < costs.argmin() < len(costs) - 1
    assert names["tuned_cost"] <= costs.min() * (1 + 1e-5)
    assert len(names["visited"]) <= len(costs) / 10


@pytest.mark.slow
def test_a_tuned_epsilon_beats_both_extremes_and_a_schedule_beats_every_constant():
    names = run_notebook("tune_epsilon")
    costs = {name: history[-1] for name, history in names["histories"].items()}
    grid = [names["cost_and_slope"](np.full(4, x))[0][1][-1] for x in np.linspace(-1, 5, 50)]
    assert costs["tuned"] < 0.85 * min(costs["small"], costs["large"])
    assert names["least"] <= costs["schedule"] < min(costs["tuned"], *grid)


@pytest.mark.slow
def test_the_network_learns_the_weights_and_the_corrupt_plant_adds_nothing():
    names = run_notebook("train_network")
    assert names["losses"][-1] < names["losses"][0] / 100
    assert np.abs(names["learnt_log_weights"] - names["true_log_weights"]).mean() < 0.1
    assert np.flatnonzero(~names["first"].success).tolist() == [5]

    def masked(log_weights):
        robust = names["design"](names["plants"], log_weights)
        return jnp.where(robust.polished, robust.cost + robust.nominal_cost, 0).sum()

    slopes = np.asarray(jax.grad(masked)(names["true_log_weights"]))
    assert slopes[5] == 0
    assert (np.delete(slopes, 5) > 0).all()


@pytest.mark.slow
def test_the_chapters_figures():
    names = run_notebook("linearly_solvable")
    assert np.nanmedian(np.abs(names["guess"] - names["solution"].value)) < 0.5
    assert (np.diff(np.asarray(names["laws"])[:, 61:].sum(1)) < 0).all()


@pytest.mark.slow
def test_no_controller_from_a_log_beats_the_true_optimum():
    names = run_notebook("log_to_controller")
    assert names["robust"].success
    assert len(names["costs"]) > 100
    assert (names["costs"] >= 1 - 1e-6).all()


@pytest.mark.slow
def test_the_thesis_forward_passes_level_off_on_either_side_of_the_exact_cost():
    names = run_notebook("thesis_mixtures")
    robust, optimistic = (list(marks.values()) for marks in names["marks"].values())
    assert names["drawn"].min() < optimistic[-1] < names["optimum"].cost < robust[0] < robust[-1]
    assert np.isclose(robust[-1], robust[-2], rtol=1e-3)
