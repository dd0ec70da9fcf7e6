"""Linear Gaussian feedback."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mjls_jax.model.indices import in_range, read_index
from mjls_jax.model.layout import Part, Sizes, laid_out
from mjls_jax.model.options import read_number
from mjls_jax.model.problem import Problem
from mjls_jax.model.rules import COVARIANCE
from mjls_jax.model.values import Numbers, read_state, require_type
from mjls_jax.numerics.kernels import matvec, square_root
from mjls_jax.numerics.status import Status, unless
from mjls_jax.numerics.trees import in_precision


class Policy(Part):
    """a ~ N(gain·s + offset, cov), so `gain` is −K where a text writes u = −Kx.

    Each term may vary by mode, or by time and mode. An axis of size 1 serves any time or mode.
    """

    gain: Float[Array, "#T #Z m n"] = laid_out("T Z", "m n")
    offset: Float[Array, "#T #Z m"] = laid_out("T Z", "m")
    cov: Float[Array, "#T #Z m m"] = laid_out("T Z", "m m", COVARIANCE)

    def __init__(self, gain: Numbers, offset: Numbers = 0, cov: Numbers = 0) -> None:
        sizes: dict[str, int] = {}
        for name, value in (("gain", gain), ("offset", offset), ("cov", cov)):
            layout = self._layout(name)
            array = layout.read(name, value, sizes)
            if name == "gain":
                sizes["m"], sizes["n"] = array.shape[-2:] or (1, 1)
            array = layout.expand(name, array, sizes)
            sizes |= {axis: size for axis, size in zip("TZ", array.shape, strict=False) if size > 1}
            setattr(self, name, array)

    @classmethod
    def gaussian(cls, problem: Problem, std: Numbers = 1.0) -> "Policy":
        """Zero-mean noise with this standard deviation: a start for KL-limited steps."""
        require_type("problem", problem, Problem)
        std = read_number("std", std)
        shape = (problem.horizon, problem.num_modes, problem.num_actions)
        cov = jnp.broadcast_to(std**2 * jnp.eye(shape[-1]), (*shape, shape[-1]))
        return cls(jnp.zeros((*shape, problem.num_states)), jnp.zeros(shape), cov)

    @property
    def sizes(self) -> Sizes:
        return {"m": self.gain.shape[-2], "n": self.gain.shape[-1]}

    def __call__(
        self, t: Numbers, mode: Numbers, state: Numbers, key: PRNGKeyArray | None = None
    ) -> Float[Array, "... m"]:
        """The mean action or, with a key, a sampled one. `t`, `mode` and `state` broadcast.

        A time or mode that is out of range raises, or gives NaN if it is traced.
        """
        _refuse_batch(self)
        state = read_state(state, self.gain.shape[-1])
        t, mode = map(read_index, ("t", "mode"), (t, mode), _counts(self))
        return _act(self, t, mode, state, key)

    def admitted(self, sizes: Sizes, dtype: Any) -> tuple[Self, Int[Array, ""]]:
        """The policy in a problem's precision, and a status that says whether it is valid."""
        _refuse_batch(self)
        given = in_precision(self, dtype).expanded(sizes)
        return given.normalised(), unless(given.is_valid(), Status.INVALID_POLICY)


# Not methods: Equinox makes a module of each bound method, which a control loop would feel.
def _counts(policy: Policy) -> list[int | None]:
    """How many times and modes the policy has terms for, or `None` if one serves for all."""
    sizes = map(max, policy.gain.shape[:2], policy.offset.shape[:2], policy.cov.shape[:2])
    return [size if size > 1 else None for size in sizes]


def _refuse_batch(policy: Policy) -> None:
    if policy.gain.ndim > 4:
        raise ValueError(
            f"This is a stacked batch of policies (gain has shape {policy.gain.shape}), but one "
            "is wanted. Map over the batch with jax.vmap."
        )


@jax.jit
def _act(
    policy: Policy, t: Array, mode: Array, state: Array, key: PRNGKeyArray | None
) -> Float[Array, "... m"]:
    batch = jnp.broadcast_shapes(t.shape, mode.shape, state.shape[:-1])
    t, mode = jnp.broadcast_to(t, batch), jnp.broadcast_to(mode, batch)

    def current(term: Array) -> Array:
        # Clipping is what lets an axis of size 1 serve every index.
        return term.at[t.astype(jnp.int32), mode.astype(jnp.int32)].get(mode="clip")

    action = matvec(current(policy.gain), state.astype(policy.gain.dtype)) + current(policy.offset)
    if key is not None:
        noise = jax.random.normal(key, action.shape, action.dtype)
        action += matvec(square_root(current(policy.cov)), noise)
    exists = jnp.logical_and(*map(in_range, (t, mode), _counts(policy)))
    return action * jnp.where(exists, 1, jnp.nan)[..., None]
