"""Balance a pendulum whose motor cuts out, with and without trust in the failure rates."""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import mjls_jax as mj

DELTA = 3.0
COLOURS = {"nominal": "#D55E00", "robust": "#0072B2"}


def main(figure_path="demo.png"):
    problem = mj.examples.failing_actuator()
    print(f"A pendulum whose motor cuts out; delta = {DELTA:g}. Compiling...", flush=True)
    robust = mj.solve_robust(problem, DELTA)
    if not robust.success:
        sys.exit(robust.message)

    policies = {"nominal": mj.solve(problem).policy, "robust": robust.policy}
    worst = {name: mj.worst_case(problem, policy, DELTA) for name, policy in policies.items()}
    print(f"\n{'expected cost':16}{'nominal chain':>15}{'its worst chain':>17}")
    for name, policy in policies.items():
        expected = mj.evaluate(problem, policy).cost
        print(f"{name + ' policy':16}{expected:15.2f}{worst[name].cost:17.2f}")
    print(f"\nNo policy's worst case is below {robust.lower_bound:.2f}.")

    draw(problem, policies, worst).savefig(figure_path, dpi=130)
    print(f"Saved {figure_path}")


def draw(problem, policies, worst):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    by_budget, by_time = figure.subplots(1, 2)
    budgets = np.linspace(0, 1.5 * DELTA, 16)
    for name, policy in policies.items():
        style = {"color": COLOURS[name], "label": f"{name} policy"}
        by_budget.plot(budgets, [mj.worst_case(problem, policy, d).cost for d in budgets], **style)
        attacked = mj.evaluate(problem.replace(chain=worst[name].chain), policy)
        by_time.plot(
            attacked.moments.modes[:, 1], color=COLOURS[name], label=f"worst for the {name} policy"
        )

    by_budget.axvline(DELTA, color="grey", linestyle=":", label="budget designed for")
    by_budget.set(xlabel="KL budget δ", ylabel="worst expected cost", title="What robustness buys")
    expected = mj.evaluate(problem, policies["nominal"]).moments.modes[:, 1]
    by_time.plot(expected, color="grey", linestyle="--", label="nominal chain")
    by_time.set(
        xlabel="step", ylabel="probability that the motor is out", title="What the adversary does"
    )
    by_budget.legend()
    by_time.legend()
    return figure


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(*sys.argv[1:])
