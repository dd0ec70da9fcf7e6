import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mjls_jax as mj
from tests.systems import general

PROBLEM, POLICY = general(0)
STATE = np.array([1.0, -2.0])


def test_the_action_is_gain_times_state_plus_offset():
    wanted = np.asarray(POLICY.gain) @ STATE + POLICY.offset
    assert_allclose(POLICY(3, 1, STATE.tolist()), wanted[3, 1])
    assert_allclose(POLICY(np.arange(4)[:, None], np.arange(2), STATE), wanted)


def test_shared_axes_serve_any_time_and_mode():
    policy = mj.Policy([[1, 2]], offset=[[10], [20]])
    assert_allclose(policy(1000, 1, STATE), [17])
    assert_allclose(mj.Policy(2)(0, 5, 3), [6])


def test_sampled_actions_have_the_covariance_even_if_singular():
    cov = np.array([[1.0, 2.0], [2.0, 4.0]])
    actions = mj.Policy(np.eye(2), 0, cov)(0, 0, np.tile(STATE, (50_000, 1)), jax.random.key(0))
    assert_allclose(actions.mean(0), STATE, atol=0.03)
    assert_allclose(np.cov(actions.T), cov, rtol=0.03)


@pytest.mark.parametrize(("t", "mode"), [(4, 0), (-1, 0), (0, 2), (0, -1), (0.5, 0)])
def test_an_index_out_of_range_raises_or_gives_nan(t, mode):
    with pytest.raises(IndexError, match="out of range"):
        POLICY(t, mode, STATE)
    assert np.isnan(jax.jit(lambda t, mode: POLICY(t, mode, STATE))(t, mode)).all()


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match=r"state has shape \(3,\)"):
        POLICY(0, 0, [1, 2, 3])
    with pytest.raises(ValueError, match="offset has shape"):
        mj.Policy(np.ones((4, 2, 1, 2)), np.ones((3, 2, 1)))
    with pytest.raises(ValueError, match=r"policy.gain has shape.*T = 4"):
        mj.evaluate(PROBLEM, mj.Policy(np.ones((5, 2, 2, 2))))
    with pytest.raises(ValueError, match="stacked"):
        mj.evaluate(PROBLEM, mj.stack([POLICY, POLICY]))
    with pytest.raises(TypeError, match="policy must be a Policy"):
        mj.evaluate(PROBLEM, mj.solve(PROBLEM))


def test_gaussian_is_zero_mean_noise():
    policy = mj.Policy.gaussian(PROBLEM, std=3)
    assert_allclose(policy(2, 1, STATE), 0)
    assert_allclose(policy.cov[2, 1], 9 * np.eye(2))


def test_quadratics_broadcast_against_states():
    quadratic = mj.Quadratic([np.eye(2), 2 * np.eye(2)], [1, 1], 5)
    assert_allclose(quadratic(STATE), [9, 14])
    assert_allclose(quadratic(jnp.zeros((3, 1, 2))), np.full((3, 2), 5))
    with pytest.raises(ValueError, match="square"):
        mj.Quadratic(np.ones((2, 3)))
