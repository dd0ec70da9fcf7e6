"""The product of stacks of small matrices, as a JAX primitive.

The best kernel depends on how many matrices there are, which only the lowering can see under
`vmap`. And the derivatives of a product are then products again, with kernels as good.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from mjls_jax.numerics.lanes import TRACING_FOR_LANES, fused_sum

_LARGEST_UNROLLED_SUM = 3
_LARGEST_UNROLLED_SIDE = 6
_LARGEST_FUSED_SUM = 16
_LONGEST_FUSED_ROW = 512
_LARGEST_SIDE_IN_LANES = 32
_MOST_FUSED_TERMS = 4096  # on a CPU, unless the matrices are tiny
_LARGEST_TINY_SUM = 7
_LARGEST_SUM_OF_PRODUCTS = 32  # more are taken as one long product


@jax.jit
def matmul(a: Float[Array, "... i k"], b: Float[Array, "... k j"]) -> Float[Array, "... i j"]:
    """`a @ b` at full precision, which GPUs do not give by default. Leading axes broadcast."""
    rank, dtype = max(a.ndim, b.ndim), jnp.result_type(a, b)
    a, b = (lax.broadcast_to_rank(x.astype(dtype), rank) for x in (a, b))
    # Lanes, and the types that a mesh gives to arrays, have rules for JAX's own primitives only.
    lanes, explicit = TRACING_FOR_LANES.value, jax.sharding.get_abstract_mesh().explicit_axes
    alike = jax.typeof(a).manual_axis_type == jax.typeof(b).manual_axis_type
    if alike and not lanes and not explicit:
        return _product.bind(a, b)
    if _is_small(a, b) or (lanes and min(*a.shape[-2:], b.shape[-1]) <= _LARGEST_SIDE_IN_LANES):
        return jnp.sum(_terms(a, b), axis=-2) if a.shape[-1] > 1 else a * b
    return _by_library(a, b)


def _is_small(a: Array, b: Array) -> bool:
    return a.shape[-1] <= _LARGEST_FUSED_SUM and b.shape[-1] <= _LONGEST_FUSED_ROW


def _terms(a: Array, b: Array) -> Float[Array, "... i k j"]:
    return a[..., None] * b[..., None, :, :]


def _by_library(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _kernel(a: Array, b: Array, on_cpu: bool = False) -> Array:
    (rows, length), columns = a.shape[-2:], b.shape[-1]
    # XLA fuses an unrolled product into the next, and redoes it for every use of an entry. That
    # pays only while launching a kernel costs more than the arithmetic.
    tiny = length <= _LARGEST_UNROLLED_SUM and max(rows, columns) <= _LARGEST_UNROLLED_SIDE
    if tiny or length == 1:
        terms = (a[..., k : k + 1] * b[..., k : k + 1, :] for k in range(length))
        return functools.reduce(operator.add, terms)
    count = math.prod(jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])) * rows * length * columns
    heavy = on_cpu and count > _MOST_FUSED_TERMS and length > _LARGEST_TINY_SUM and rows > 1
    if heavy or not _is_small(a, b):
        return _by_library(a, b)
    return fused_sum(_terms(a, b), (a.ndim - 1,))


def _result_type(a: Any, b: Any) -> Any:
    return jax.make_jaxpr(lambda a, b: a[..., :1] * b[..., :1, :])(a, b).out_avals[0]


def _summed_product(a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    """The product, summed over the leading axes that `shape` lacks."""
    leading = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shared = [axis for axis, size in enumerate(leading) if size != shape[axis]]
    if math.prod(leading[axis] for axis in shared) <= _LARGEST_SUM_OF_PRODUCTS:
        return _product.bind(a, b).sum(shared, keepdims=True)

    def joined(rows: Array) -> Array:
        rows = jnp.broadcast_to(rows, (*leading, *rows.shape[-2:]))
        rows = jnp.moveaxis(rows, shared, range(-len(shared), 0))
        return lax.collapse(rows, rows.ndim - len(shared) - 1)

    return _product.bind(joined(a), joined(b.mT).mT).reshape(shape)


def _transposed(cotangent: Any, a: Any, b: Any) -> tuple[Array | None, Array | None]:
    if isinstance(cotangent, ad.Zero):
        return None, None
    if ad.is_undefined_primal(a):
        return _summed_product(cotangent, b.mT, a.aval.shape), None
    return None, _summed_product(a.mT, cotangent, b.aval.shape)


def _batched(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    pairs = zip(operands, axes, strict=True)
    return _product.bind(*(x[None] if i is None else jnp.moveaxis(x, i, 0) for x, i in pairs)), 0


_product = Primitive("small_product")
_product.def_impl(_by_library)
_product.def_abstract_eval(functools.lru_cache(4096)(_result_type))
mlir.register_lowering(_product, mlir.lower_fun(_kernel, multiple_results=False))
mlir.register_lowering(
    _product, mlir.lower_fun(functools.partial(_kernel, on_cpu=True), multiple_results=False), "cpu"
)
ad.defjvp(_product, lambda da, a, b: _product.bind(da, b), lambda db, a, b: _product.bind(a, db))
ad.primitive_transposes[_product] = _transposed
batching.primitive_batchers[_product] = _batched
