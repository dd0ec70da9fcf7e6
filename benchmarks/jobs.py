"""A call of every public function, on a small and on a large input drawn from a seed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mjls_jax as mj
from mjls_jax import lmdp, mixtures
from tests import systems


class Job(NamedTuple):
    inputs: Callable  # from a seed and whether it is large, the arguments that are data
    call: Callable  # gives one array
    interfaces: str = "jit vmap grad"


def problem(seed, large):
    return systems.family(seed, "plain", *((5, 10, 3, 80) if large else (2, 3, 1, 10)))


def alone(seed, large):
    return (problem(seed, large),)


def with_policy(seed, large):
    return problem(seed, large), mj.solve(problem(seed, large)).policy


def with_noise(seed, large):
    return problem(seed, large), mj.Policy.gaussian(problem(seed, large))


def model(seed, large):
    """Stable in open loop."""
    whole = problem(seed, large)
    dynamics = mj.Dynamics(0.7 * whole.dynamics.A[0], whole.dynamics.B[0], noise=0.01)
    return dynamics, whole.chain[0]


def matrices(seed, large):
    dynamics, chain = model(seed, large)
    return jax.device_get((dynamics.A, dynamics.B, chain))


def chains(seed, large):
    modes, steps = (20, 1000) if large else (2, 10)
    return tuple(np.random.default_rng(seed).dirichlet(np.ones(modes), (2, steps, modes)))


def log(seed, large):
    steps, sizes = (20_000, (3, 5, 2)) if large else (300, (2, 2, 1))
    return tuple(x[0] for x in systems.trajectories(seed, [steps], *sizes)[1:])


def mixture(seed, large):
    count, states = (1000, 6) if large else (12, 2)
    return systems.mixture(seed, count, states), mj.Quadratic(np.eye(states))


def measured(seed, large):
    dynamics, chain = model(seed, large)
    C = np.eye(3 if large else 1, dynamics.num_states)
    readings = np.random.default_rng(seed).normal(size=(2000 if large else 50, len(C)))
    return dynamics, chain, mixtures.Sensor(C, 1.0), mj.Initial(0, 1.0), readings


def passive(seed, large):
    """Dense if small, and otherwise 8 random neighbours of which one closes a ring."""
    rng, size = np.random.default_rng(seed), 20_000 if large else 12
    if not large:
        return rng.dirichlet(np.ones(size), size), rng.uniform(size=size)
    targets = rng.integers(size, size=(size, 8))
    targets[:, 0] = (np.arange(size) + 1) % size
    return lmdp.Transitions(targets, rng.dirichlet(4 * np.ones(8), size)), rng.uniform(size=size)


def first_exit(seed, large):
    law, cost = passive(seed, large)
    return (lmdp.FirstExit(law, cost, np.arange(len(cost)) % 10 == 9),)


def finite_horizon(seed, large):
    return (lmdp.FiniteHorizon(*passive(seed, large), 0, 50),)


def average_cost(seed, large):
    return (lmdp.AverageCost(*passive(seed, large)),)


def with_features(seed, large):
    [task] = average_cost(seed, large)
    return task, np.random.default_rng(seed).normal(size=(len(task.cost), 4))


def solved(seed, large):
    [task] = first_exit(seed, large)
    finals = np.random.default_rng(seed).uniform(size=(3, len(task.cost)))
    return ([lmdp.solve(task.replace(final_cost=final)) for final in finals],)


def observed(seed, large):
    law, cost = passive(seed, large)
    walks = lmdp.rollout(jax.random.key(seed), law, 0, 100, len(cost) // 4)
    return law, walks[:, :-1], walks[:, 1:], cost


def actions(seed, large):
    rng, size = np.random.default_rng(seed), 20_000 if large else 12
    return rng.integers(size, size=(size, 4)), rng.uniform(size=(size, 4))


def _drift(stiffness, state):
    return -stiffness * jnp.sin(state)


def _square(state):
    return jnp.sum(state**2)


def diffusion(seed, large):
    stiffness = jnp.asarray(np.random.default_rng(seed).uniform(0.5, 1))
    moving = lmdp.Diffusion(functools.partial(_drift, stiffness), 1.0, 1.0, _square)
    return moving, np.ones(2 if large else 1)


def _grid(start):
    return lmdp.Grid(*[(-3, 3, 61)] * len(start))


def gridded(seed, large):
    moving, start = diffusion(seed, large)
    return moving, start, lmdp.solve(lmdp.AverageCost(*lmdp.discretise(moving, _grid(start), 0.02)))


def _collocate(moving, start):
    centres, states = (lmdp.Grid(*[(-3, 3, k)] * len(start)).points for k in (13, 31))
    return lmdp.collocate(moving, lmdp.Gaussians(centres, 0.5), states, 0.05).average_cost


def _construct(A, B, chain):
    return mj.Problem(mj.Dynamics(A, B, noise=0.01), chain, mj.Cost(1.0, 0.1), mj.Initial(1.0), 50)


def _act(whole, policy):
    return policy(3, 1, whole.initial.mean[0])


def _learn_cost(law, states, later, points):
    bumps = lmdp.Gaussians(np.linspace(0, 1, 5), 0.3)
    return lmdp.learn_cost(law, states, later, bumps, points, 50).log_likelihood


def _lqg(dynamics, _):
    cost = mj.Quadratic(np.eye(dynamics.num_states))
    return lmdp.solve_lqg(dynamics.A[0], 0.1, cost, cost, 100).primitives.constant


def _hidden_fit(states, taken, _):
    return mj.fit(states, taken, num_modes=1 + taken.shape[1], key=KEY).log_likelihood


def _stationary(dynamics, chain, budget=None):
    return mj.solve_stationary(dynamics, chain, mj.Cost(1.0, 0.1), budget=budget).cost


def _z_learning_from(_, states, later, cost):
    return lmdp.z_learning_from(states, later, cost, np.arange(len(cost)) % 10 == 9).value


def _nominal_path(function):
    return lambda moving, start: function(moving, _square, start, 0.02, 50 * len(start) ** 2)


def _moments(function):
    return lambda law, cost: function(law, len(law.weights) // 4).covs


KEY = np.array([0, 7], np.uint32)
NO_GRAD = "jit vmap"

JUMP_LINEAR = {
    "Problem": Job(matrices, lambda *terms: _construct(*terms).dynamics.A),
    "Dynamics.from_continuous": Job(
        matrices, lambda A, B, _: mj.Dynamics.from_continuous(A, B, 0.1).B
    ),
    "random_problem": Job(
        lambda seed, _: (jax.random.key(seed),), lambda key: mj.random_problem(key).chain, NO_GRAD
    ),
    "policy(t, mode, state)": Job(with_policy, _act),
    "value(state)": Job(
        lambda *draw: (mj.solve(problem(*draw)).value, problem(*draw).initial.mean[0]),
        lambda value, state: value(state),
    ),
    "evaluate": Job(with_policy, lambda *pair: mj.evaluate(*pair).cost),
    "simulate": Job(with_policy, lambda *pair: mj.simulate(KEY, *pair, 1000).costs),
    "solve": Job(alone, lambda whole: mj.solve(whole).cost),
    "policy_step": Job(with_noise, lambda *pair: mj.policy_step(*pair, 1.0).cost),
    "guided_search": Job(with_noise, lambda *pair: mj.guided_search(*pair, 5.0, 10).cost),
    "chain_kl": Job(chains, mj.chain_kl),
    "interpolate_chains": Job(chains, lambda *ends: mj.interpolate_chains(*ends, 0.3)),
    "stability_radius": Job(model, mj.stability_radius),
    "solve_stationary": Job(model, _stationary),
    "count_transitions": Job(log, lambda *logged: mj.count_transitions(logged[2], 3), NO_GRAD),
    "budget_from_counts": Job(
        chains, lambda *ends: mj.budget_from_counts(100 * ends[0][0])[1].radii, ""
    ),
    "fit, recorded modes": Job(log, lambda *x: mj.fit(*x, 1 + x[1].shape[1]).log_likelihood),
    "fit, hidden modes": Job(log, _hidden_fit, NO_GRAD),
}
ROBUST = {
    "worst_case": Job(with_policy, lambda *pair: mj.worst_case(*pair, 1.0).cost),
    "solve_robust": Job(alone, lambda whole: mj.solve_robust(whole, 1.0).cost),
    "alternate": Job(with_noise, lambda *pair: mj.alternate(*pair, 1.0, 50.0, 3).cost),
    "solve_stationary, robust": Job(model, lambda *x: _stationary(*x, mj.RowBudget(0.05))),
}
MIXTURES = {
    "log_prob": Job(mixture, lambda law, _: law.log_prob(law.means)),
    "sample": Job(mixture, lambda law, _: law.sample(KEY, 1000)),
    "tilt": Job(mixture, lambda *pair: mixtures.tilt(*pair, epsilon=0.5).cost),
    "reweight": Job(mixture, lambda *pair: mixtures.reweight(*pair, epsilon=0.5).cost),
    "smallest_alpha": Job(mixture, mixtures.smallest_alpha),
    "merge": Job(mixture, _moments(mixtures.merge)),
    "prune": Job(mixture, _moments(mixtures.prune)),
    "forecast": Job(with_policy, lambda *pair: mixtures.forecast(*pair, 8, 50.0).cost),
    "imm": Job(measured, lambda *x: mixtures.imm(*x).log_likelihood),
    "gpb1": Job(measured, lambda *x: mixtures.gpb1(*x).log_likelihood),
    "gpb2": Job(measured, lambda *x: mixtures.gpb2(*x).log_likelihood),
}
LINEARLY_SOLVABLE = {
    "FirstExit": Job(first_exit, lambda task: task.replace(risk=0.1).cost),
    "solve, finite horizon": Job(finite_horizon, lambda task: lmdp.solve(task).value),
    "solve, first exit": Job(first_exit, lambda task: lmdp.solve(task).value),
    "solve, average cost": Job(average_cost, lambda task: lmdp.solve(task).average_cost),
    "solve_sparse": Job(first_exit, lambda task: lmdp.solve_sparse(task).value, ""),
    "shortest_paths": Job(
        first_exit, lambda task: lmdp.shortest_paths(task.law.to_scipy(), 0).distance, ""
    ),
    "closed_loop": Job(solved, lambda found: jax.tree.leaves(found[0].closed_loop)[-1]),
    "compose": Job(solved, lambda found: lmdp.compose(found, [0.2, 0.3, 0.5]).value),
    "stationary_law": Job(passive, lambda law, _: lmdp.stationary_law(law)),
    "embed": Job(actions, lambda *table: lmdp.embed(*table, 10.0)[1]),
    "renyi_divergence": Job(chains, lambda *laws: lmdp.renyi_divergence(*laws, 0.5)),
    "rollout": Job(passive, lambda law, _: lmdp.rollout(KEY, law, 0, 100, 1000), NO_GRAD),
    "path_integral": Job(first_exit, lambda x: lmdp.path_integral(KEY, x, 0, 1000).value, NO_GRAD),
    "z_learning": Job(first_exit, lambda x: lmdp.z_learning(KEY, x, 10_000).value, NO_GRAD),
    "z_learning_from": Job(observed, _z_learning_from),
    "natural_gradient": Job(with_features, lambda *x: lmdp.natural_gradient(*x, 0, 3).average_cost),
    "infer_cost": Job(observed, lambda *seen: lmdp.infer_cost(*seen[:3]).log_likelihood),
    "learn_cost": Job(observed, _learn_cost, NO_GRAD),
    "most_likely_trajectory": Job(first_exit, lambda x: lmdp.most_likely_trajectory(x, 0).cost),
    "discretise": Job(
        diffusion, lambda x, start: lmdp.discretise(x, _grid(start), 0.02, 6)[0].probabilities
    ),
    "controls": Job(gridded, lambda x, start, found: lmdp.controls(x, _grid(start), found)[0]),
    "collocate": Job(diffusion, _collocate),
    "solve_lqg": Job(model, _lqg),
    "most_likely_path": Job(diffusion, _nominal_path(lambda *x: lmdp.most_likely_path(*x).cost)),
    "diffusion_path_integral": Job(
        diffusion, _nominal_path(lambda *x: lmdp.diffusion_path_integral(KEY, *x, 1000).value)
    ),
}
