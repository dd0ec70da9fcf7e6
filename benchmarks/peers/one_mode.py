"""The same one-mode problem in diffilqrax, whose cost has a factor ½ and no noise."""

import jax.numpy as jnp
from diffilqrax.diff_lqr import dlqr
from diffilqrax.lqr import lqr_backward_pass
from diffilqrax.typs import LQR, LQRParams, ModelDims


def _lqr(problem):
    dynamics, cost, horizon = problem.dynamics, problem.cost, problem.horizon
    terms = dynamics.A, dynamics.B, dynamics.offset, 2 * cost.Q, cost.q, 2 * cost.R, cost.r
    steps = [jnp.broadcast_to(x[0, 0], (horizon, *x.shape[2:])) for x in (*terms, 2 * cost.cross)]
    return LQR(*steps, 2 * cost.terminal[0], cost.q[0, 0])


def gains(problem):
    return lqr_backward_pass(_lqr(problem))[1]


def first_action(problem):
    """Through diffilqrax's own derivative rule."""
    n, m, horizon = problem.num_states, problem.num_actions, problem.horizon
    parameters = LQRParams(problem.initial.mean[0], _lqr(problem))
    return dlqr(ModelDims(n, m, horizon, 1.0), parameters, jnp.zeros((horizon + 1, n + m)))[0, n:]


def first_action_by_autodiff(problem):
    found = gains(problem)
    return found.K[0] @ problem.initial.mean[0] + found.k[0]
