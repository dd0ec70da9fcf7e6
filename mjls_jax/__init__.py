"""Distributionally robust control of Markov jump linear systems."""

from mjls_jax import examples, lmdp, mixtures, plot
from mjls_jax.control.guided import GuidedSearch, PolicyStep, guided_search, policy_step
from mjls_jax.control.nominal import Solution, solve
from mjls_jax.control.stationary import stability_radius
from mjls_jax.files.api import load, save
from mjls_jax.learn.counts import budget_from_counts, count_transitions
from mjls_jax.learn.fit import Fit, fit
from mjls_jax.model.parts import Cost, Dynamics, Initial
from mjls_jax.model.policy import Policy
from mjls_jax.model.problem import Problem, stack
from mjls_jax.model.quadratic import Quadratic
from mjls_jax.model.random import random_problem
from mjls_jax.numerics.status import Result, Status
from mjls_jax.passes.evaluate import Evaluation, evaluate
from mjls_jax.passes.forward import Moments
from mjls_jax.passes.simulate import Simulation, simulate
from mjls_jax.robust.alternate import Alternation, alternate
from mjls_jax.robust.ball import RowBudget
from mjls_jax.robust.chains import chain_kl, interpolate_chains
from mjls_jax.robust.solve import RobustSolution, solve_robust
from mjls_jax.robust.stationary import StationarySolution, solve_stationary
from mjls_jax.robust.worst_case import WorstCase, worst_case
from mjls_jax.sweeps.directory import read_sweep
from mjls_jax.sweeps.run import sweep

__version__ = "0.1.0"

__all__ = [
    "Alternation",
    "Cost",
    "Dynamics",
    "Evaluation",
    "Fit",
    "GuidedSearch",
    "Initial",
    "Moments",
    "Policy",
    "PolicyStep",
    "Problem",
    "Quadratic",
    "Result",
    "RobustSolution",
    "RowBudget",
    "Simulation",
    "Solution",
    "StationarySolution",
    "Status",
    "WorstCase",
    "alternate",
    "budget_from_counts",
    "chain_kl",
    "count_transitions",
    "evaluate",
    "examples",
    "fit",
    "guided_search",
    "interpolate_chains",
    "lmdp",
    "load",
    "mixtures",
    "plot",
    "policy_step",
    "random_problem",
    "read_sweep",
    "save",
    "simulate",
    "solve",
    "solve_robust",
    "solve_stationary",
    "stability_radius",
    "stack",
    "sweep",
    "worst_case",
]
