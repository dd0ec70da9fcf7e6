"""`vmap` for tiny matrices: each of a CPU's vector lanes holds one member of the batch.

`jax.vmap` puts the batch axis first, so every kernel's innermost loop runs along a row that is
too short to vectorise. Here a function is traced for one member, and replayed with the batch as
the last axis of each value that varies between members.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array

from mjls_jax.numerics.trees import Tree

Arrays = Sequence[Array]

TRACING_FOR_LANES = jax.make_user_context(default_value=False)


def in_lanes(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`jax.vmap(function)`, for results that are not differentiated: custom rules are dropped."""

    def mapped(*arguments: Any) -> Tree:
        members = [jnp.moveaxis(leaf, 0, -1) for leaf in jax.tree.leaves(arguments)]
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), arguments)
        with TRACING_FOR_LANES(True):
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*one)
        outputs = _replay_widened(traced, members, members[0].shape[-1])
        outputs = [jnp.moveaxis(output, -1, 0) for output in outputs]
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return mapped


def fused_sum(terms: Array, axes: tuple[int, ...]) -> Array:
    """A sum that XLA compiles itself. Not for autodiff.

    It hands a plain sum of a few thousand terms to a library, which first stores them all.
    """
    return lax.reduce(terms, np.zeros((), terms.dtype), lambda a, b: a - (-b), axes)


def opened(traced: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Some primitives hold a closed jaxpr, and others an open one."""
    return getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())


def _replay(traced: Any, inputs: Arrays, lanes: int) -> Arrays:
    jaxpr, constants = opened(traced)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variables: Sequence[Any]) -> Arrays:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        shared = not any(map(_varies, operands, equation.invars))
        name = equation.primitive.name
        rule = _RULES.get(name, _by_vmap) if name in _CALLS or not shared else _unchanged
        values.update(zip(equation.outvars, rule(equation, operands, lanes), strict=True))
    return read(jaxpr.outvars)


_replay_once = jax.jit(_replay, static_argnums=(0, 2))


def _replay_widened(traced: Any, inputs: Arrays, lanes: int) -> Arrays:
    return _widened(_replay(traced, inputs, lanes), traced.jaxpr.outvars, lanes)


def _varies(value: Array, variable: Any) -> bool:
    return np.ndim(value) > variable.aval.ndim


def _widened(values: Arrays, variables: Sequence[Any], lanes: int) -> Arrays:
    """Every value with an entry for each lane."""
    return [_spread(x, v, (*v.aval.shape, lanes)) for x, v in zip(values, variables, strict=True)]


def _spread(value: Array, variable: Any, shape: tuple[int, ...]) -> Array:
    lane_axis = [len(shape) - 1] if _varies(value, variable) else []
    return lax.broadcast_in_dim(value, shape, [*range(variable.aval.ndim), *lane_axis])


def _unchanged(equation: JaxprEqn, operands: Arrays, lanes: int = 0) -> Arrays:
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def _by_vmap(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    """Right for any primitive. The other rules only avoid the transposes that this brings."""
    axes = [-1 if varies else None for varies in map(_varies, operands, equation.invars)]
    return jax.vmap(functools.partial(_unchanged, equation), (axes,), -1)(list(operands))


def _call(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    return _replay_once(equation.params[_CALLS[equation.primitive.name]], operands, lanes)


def _elementwise(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    output: Any = equation.outvars[0].aval
    shape = (*output.shape, lanes)
    spread = [_spread(x, v, shape) for x, v in zip(operands, equation.invars, strict=True)]
    return _unchanged(equation, spread)


def _join(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    return _unchanged(equation, _widened(operands, equation.invars, lanes))


def _broadcast(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    shape, axes = equation.params["shape"], equation.params["broadcast_dimensions"]
    return [lax.broadcast_in_dim(operands[0], (*shape, lanes), (*axes, len(shape)))]


def _reshape(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    order = equation.params["dimensions"]
    order = order and (*order, len(order))
    return [lax.reshape(operands[0], (*equation.params["new_sizes"], lanes), order)]


def _transpose(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    order = equation.params["permutation"]
    return [lax.transpose(operands[0], (*order, len(order)))]


def _slice(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    start, end, strides = itemgetter("start_indices", "limit_indices", "strides")(equation.params)
    return [lax.slice(operands[0], (*start, 0), (*end, lanes), strides and (*strides, 1))]


def _window(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    """A dynamic slice. One that all lanes share needs no gather."""
    source, *starts = operands
    if any(map(np.ndim, starts)):
        return _by_vmap(equation, operands, lanes)
    sizes = (*equation.params["slice_sizes"], lanes)
    return [lax.dynamic_slice(source, (*starts, jnp.zeros_like(starts[0])), sizes)]


def _sum(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    return [fused_sum(operands[0], equation.params["axes"])]


def _scan(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    body, length, reverse = itemgetter("jaxpr", "length", "reverse")(equation.params)

    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    # Operands come as constants, then carries, then arrays with an axis to scan.
    carried = count_unstacked(equation.outvars, body.jaxpr.outvars)
    end = count_unstacked(equation.invars, body.jaxpr.invars)
    first = end - carried

    def step(carry: Arrays, current: Arrays) -> tuple[Arrays, Arrays]:
        outputs = _replay_widened(body, [*operands[:first], *carry, *current], lanes)
        return outputs[:carried], outputs[carried:]

    start = _widened(operands[first:end], equation.invars[first:end], lanes)
    carry, stacked = lax.scan(step, start, operands[end:], length=length, reverse=reverse)
    return [*carry, *stacked]


def _while(equation: JaxprEqn, operands: Arrays, lanes: int) -> Arrays:
    params = equation.params
    first, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    [flag] = params["cond_jaxpr"].jaxpr.outvars  # under an inner vmap, one for each of its members

    def judged(carry: Arrays) -> tuple[Array, Arrays]:
        return _replay_widened(params["cond_jaxpr"], [*operands[:first], *carry], lanes)[0], carry

    def step(state: tuple[Array, Arrays]) -> tuple[Array, Arrays]:
        running, carry = state
        stepped = _replay_widened(params["body_jaxpr"], [*operands[first:end], *carry], lanes)
        return judged(
            [
                lax.select(_spread(running, flag, new.shape), new, old)
                for new, old in zip(stepped, carry, strict=True)
            ]
        )

    start = judged(_widened(operands[end:], equation.invars[end:], lanes))
    return lax.while_loop(lambda state: state[0].any(), step, start)[1]


_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
}
_RULES: dict[str, Callable[[JaxprEqn, Arrays, int], Arrays]] = {
    **dict.fromkeys(_CALLS, _call),
    **dict.fromkeys(("add", "add_any", "sub", "mul", "div", "max", "min", "pow"), _elementwise),
    **dict.fromkeys(("and", "or", "eq", "ne", "lt", "le", "gt", "ge", "select_n"), _elementwise),
    **dict.fromkeys(("abs", "exp", "log", "neg", "not", "sqrt", "is_finite"), _unchanged),
    **dict.fromkeys(("convert_element_type", "integer_pow", "stop_gradient"), _unchanged),
    **dict.fromkeys(("reduce_and", "reduce_max", "reduce_min", "squeeze"), _unchanged),
    **dict.fromkeys(("concatenate", "stack"), _join),
    "broadcast_in_dim": _broadcast,
    "dynamic_slice": _window,
    "reduce_sum": _sum,
    "reshape": _reshape,
    "scan": _scan,
    "slice": _slice,
    "transpose": _transpose,
    "while": _while,
}
