"""Linearly solvable control and games (Dvijotham & Todorov 2012)."""

from mjls_jax.lmdp.bases import Gaussians
from mjls_jax.lmdp.collocation import Collocation, collocate
from mjls_jax.lmdp.composition import Composition, compose
from mjls_jax.lmdp.diffusion import Diffusion
from mjls_jax.lmdp.divergence import renyi_divergence
from mjls_jax.lmdp.euler import diffusion_path_integral
from mjls_jax.lmdp.grid import Grid, controls, discretise
from mjls_jax.lmdp.inverse import Inference, infer_cost, learn_cost
from mjls_jax.lmdp.learning import Learnt, z_learning, z_learning_from
from mjls_jax.lmdp.lqg import LinearGaussian, solve_lqg
from mjls_jax.lmdp.paths import Paths, embed, shortest_paths
from mjls_jax.lmdp.policy_gradient import NaturalGradient, natural_gradient
from mjls_jax.lmdp.problems import AverageCost, FiniteHorizon, FirstExit
from mjls_jax.lmdp.sampling import PathIntegral, path_integral, rollout
from mjls_jax.lmdp.solution import Solution
from mjls_jax.lmdp.solving import solve, stationary_law
from mjls_jax.lmdp.sparse import solve_sparse
from mjls_jax.lmdp.trajectory import Trajectory, most_likely_trajectory
from mjls_jax.lmdp.transitions import Transitions
from mjls_jax.lmdp.tube import most_likely_path

__all__ = [
    "AverageCost",
    "Collocation",
    "Composition",
    "Diffusion",
    "FiniteHorizon",
    "FirstExit",
    "Gaussians",
    "Grid",
    "Inference",
    "Learnt",
    "LinearGaussian",
    "NaturalGradient",
    "PathIntegral",
    "Paths",
    "Solution",
    "Trajectory",
    "Transitions",
    "collocate",
    "compose",
    "controls",
    "diffusion_path_integral",
    "discretise",
    "embed",
    "infer_cost",
    "learn_cost",
    "most_likely_path",
    "most_likely_trajectory",
    "natural_gradient",
    "path_integral",
    "renyi_divergence",
    "rollout",
    "shortest_paths",
    "solve",
    "solve_lqg",
    "solve_sparse",
    "stationary_law",
    "z_learning",
    "z_learning_from",
]
