"""A user's arguments as arrays and numbers, whether they are concrete or traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Numbers = Any  # a number, nested lists of numbers, or an array
AnyArray = Any  # NumPy's or JAX's, whichever the rule was given


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def namespace_for(*values: Any) -> Any:
    """NumPy, which compiles nothing, unless a value is traced."""
    return jnp if is_traced(values) else np


def refuse_tracers(name: str, inputs: Any, advice: str = "") -> None:
    if is_traced(inputs):
        raise TypeError(
            f"{name} runs on the host, so it cannot run under jit, vmap or grad.{advice}"
        )


def require_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, but is a {type(value).__name__}.")


def real_array(name: str, value: Any) -> AnyArray:
    """The value as a NumPy array, or as a JAX array if it is traced."""
    try:
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not a rectangular array of numbers: its rows must have one shape."
        ) from error
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ValueError(f"{name} is complex, but must be real.")
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise ValueError(f"{name} must hold real numbers, but is {value!r:.60}.")
    if array.size == 0:
        raise ValueError(f"{name} is empty, with shape {array.shape}; no axis may have size 0.")
    return array


def read_state(state: Numbers, size: int) -> AnyArray:
    """States along the last axis. One number is a state of size 1."""
    state = real_array("state", state)
    state = state[None] if state.ndim == 0 else state
    if state.shape[-1] != size:
        raise ValueError(f"state has shape {state.shape}, but its last axis must be {size}.")
    return state


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """A size or count. It fixes shapes, so it cannot be traced."""
    if is_traced(value):
        raise ValueError(f"{name} fixes array shapes, so it must be a static integer, not traced.")
    array = np.asarray(value)
    if array.ndim or array.dtype.kind not in "iuf" or not least <= array < np.inf or array % 1:
        raise ValueError(f"{name} must be an integer of at least {least}, but is {value!r}.")
    return int(array)
