"""Rules on the values of inputs.

A rule serves twice: in a constructor, where it reads NumPy arrays and raises, and in a solver,
where it reads traced arrays and feeds the status.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mjls_jax.model.values import AnyArray, is_traced
from mjls_jax.numerics.kernels import is_definite

_ASYMMETRY = 1e-4  # relative to the diagonal, so that units do not matter
_NEGATIVITY = 1e-5
_TYPED_DIGIT = 5e-4  # the most that rounding to three decimals moves a probability


class Test(NamedTuple):
    passes: Callable[[AnyArray], AnyArray]  # one flag for each entry, row or matrix
    complaint: Callable[[np.ndarray, tuple[int, ...]], str]  # follows "name[index]"


class Rule(NamedTuple):
    tests: tuple[Test, ...]
    normalise: Callable[[AnyArray], AnyArray] = lambda x: x

    def holds(self, x: Array) -> Bool[Array, ""]:
        x = jax.lax.stop_gradient(x)
        return jnp.stack([test.passes(x).all() for test in self.tests]).all()

    def enforce(self, name: str, x: np.ndarray) -> None:
        for test in self.tests:
            with np.errstate(all="ignore"):
                passes = test.passes(x)
            if not passes.all():
                index = tuple(int(i) for i in np.argwhere(~passes)[0])
                where = f"[{', '.join(map(str, index))}]" if index else ""
                raise ValueError(f"{name}{where} {test.complaint(x, index)}.")


def checked(name: str, array: AnyArray, rule: Rule) -> AnyArray:
    """A `real_array` in JAX's precision. Unless traced, it is checked and normalised."""
    dtype = jnp.result_type(float)
    if is_traced(array):
        return array.astype(dtype)
    # Judge as strictly as the input's own precision allows, and never less than solvers will.
    array = array if array.dtype == dtype else array.astype(np.float64)
    rule.enforce(name, array)
    largest = np.abs(array).max(where=np.isfinite(array), initial=0)
    if largest > np.finfo(dtype).max:
        raise ValueError(
            f"{name} reaches {largest:.3g}, which overflows {dtype}. Rescale it, or "
            "enable jax_enable_x64."
        )
    return np.array(rule.normalise(array), dtype)


def _namespace(x: AnyArray) -> Any:
    return jnp if isinstance(x, jax.Array) else np


def _matrices(x: AnyArray) -> AnyArray:
    return x.reshape(1, 1) if x.ndim == 0 else x


def _definite(x: AnyArray) -> AnyArray:
    x = _symmetrised(_matrices(x))
    if isinstance(x, jax.Array):
        return is_definite(x)
    scale = np.sqrt(np.maximum(np.linalg.diagonal(x), 0))
    scale = np.where(scale > 0, scale, 1)
    return np.linalg.eigvalsh(x / scale[..., None] / scale[..., None, :])[..., 0] > 0


def _allowance(x: AnyArray, relative: float) -> AnyArray:
    """How far round-off may have moved each diagonal entry."""
    xp = _namespace(x)
    floor = max(16 * float(xp.finfo(x.dtype).eps), 1e-13) * xp.abs(x).max((-2, -1))[..., None]
    return relative * xp.abs(xp.linalg.diagonal(x)) + floor + 16 * float(xp.finfo(x.dtype).tiny)


def _symmetric(x: AnyArray) -> AnyArray:
    x = _matrices(x)
    root = _allowance(x, _ASYMMETRY) ** 0.5
    return abs(x - x.mT) <= root[..., None] * root[..., None, :] + _ASYMMETRY * abs(x)


def _semidefinite(x: AnyArray) -> AnyArray:
    x = _matrices(x)
    identity = _namespace(x).eye(x.shape[-1], dtype=x.dtype).reshape(_unit_leading(x))
    return _definite(x + identity * _allowance(x, _NEGATIVITY)[..., None])


def _unit_leading(x: AnyArray) -> tuple[int, ...]:
    return (1,) * (x.ndim - 2) + x.shape[-2:]


def _symmetrised(x: AnyArray) -> AnyArray:
    return x if x.ndim == 0 else x / 2 + x.mT / 2


def _least_eigenvalue(x: np.ndarray, index: tuple[int, ...]) -> str:
    return f"{np.linalg.eigvalsh(_symmetrised(_matrices(x[index])))[0]:.4g}"


def sums_to_one(total: AnyArray, count: AnyArray) -> AnyArray:
    """Whether this many probabilities could have been rounded to that total."""
    return (abs(total - 1) <= count * _TYPED_DIGIT + 1e-6) & (abs(total - 1) <= 0.02 + 1e-6)


def _sums_to_one(x: AnyArray) -> AnyArray:
    return sums_to_one(x.sum(-1), x.shape[-1])


def _wrong_sum(x: np.ndarray, index: tuple[int, ...]) -> str:
    complaint = f"sums to {x[index].sum():.6g}, but probabilities must sum to 1"
    if x.ndim > 1 and _sums_to_one(x[index[:-1]].T).all():
        return f"{complaint}. The columns do: pass the transpose, so that [i, j] is P(j | i)"
    return complaint


def _renormalised(x: AnyArray) -> AnyArray:
    x = _namespace(x).where(x < 0, 0, x)
    return x / x.sum(-1, keepdims=True)


def _entry_must(demand: str, passes: Callable[[AnyArray], AnyArray]) -> Test:
    return Test(passes, lambda x, index: f"is {x[index]:.6g}, but must {demand}")


_FINITE = _entry_must("be finite, not NaN or infinite", lambda x: _namespace(x).isfinite(x))
_SYMMETRIC = Test(
    _symmetric,
    lambda x, i: (
        f"is {x[i]:.6g} and its mirror entry is {x.mT[i]:.6g}, but the matrix must be symmetric"
    ),
)
_SEMIDEFINITE = Test(
    _semidefinite,
    lambda x, index: (
        f"has the negative eigenvalue {_least_eigenvalue(x, index)}, but a covariance must be "
        "positive semidefinite"
    ),
)
_DEFINITE = Test(
    _definite,
    lambda x, index: (
        f"has the eigenvalue {_least_eigenvalue(x, index)}, so the policy is deterministic and "
        "any change has infinite KL. A KL step needs a positive definite cov, as "
        "Policy.gaussian gives"
    ),
)
_NOT_A_REWARD = Test(
    lambda x: ~_definite(-x),
    lambda x, index: (
        f"is negative definite (least eigenvalue {_least_eigenvalue(x, index)}), but costs are "
        "minimised: change the sign of a reward"
    ),
)


FINITE = Rule((_FINITE,))
NON_NEGATIVE = Rule((_FINITE, _entry_must("not be negative", lambda x: x >= 0)))
POSITIVE = Rule((_entry_must("be positive", lambda x: x > 0),))
POSITIVE_FINITE = Rule((_FINITE, *POSITIVE.tests))
BOUNDED_BELOW = Rule((_entry_must("be a number or +inf", lambda x: x > -np.inf),))
MEASURED = Rule((_entry_must("be finite, or NaN if missing", lambda x: ~_namespace(x).isinf(x)),))
DISCOUNT = Rule((_entry_must("lie in (0, 1]", lambda x: (x > 0) & (x <= 1)),))
COVARIANCE = Rule((_FINITE, _SYMMETRIC, _SEMIDEFINITE), _symmetrised)
EXPLORATORY = Rule((_DEFINITE,))
WEIGHT = Rule((_FINITE, _SYMMETRIC, _NOT_A_REWARD), _symmetrised)
PROBABILITIES = Rule(
    (
        _FINITE,
        # 1 − 0.9 − 0.1 is a zero, not a negative probability.
        _entry_must("not be negative", lambda x: x >= -2 * _namespace(x).finfo(x.dtype).eps),
        Test(_sums_to_one, _wrong_sum),
    ),
    _renormalised,
)
SHARES = Rule(  # part of a law, such as one mode's
    (
        *PROBABILITIES.tests[:2],
        Test(lambda x: _sums_to_one(x) | (x.sum(-1) < 1), _wrong_sum),
    )
)
