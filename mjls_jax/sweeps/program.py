"""One compiled program that serves every chunk of a sweep, long or short, on all local devices."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mjls_jax.numerics import loops
from mjls_jax.numerics.batches import ABREAST, block_width, in_blocks
from mjls_jax.numerics.lanes import in_lanes
from mjls_jax.numerics.trees import bytes_of, take
from mjls_jax.sweeps.members import Columns, Member, as_data

_CPU_BYTES = 2**22  # of members and results in a chunk, which then stays in the cache
_MOST_MEMBERS = 2**16  # on one device at a time
_DEVICE_SHARE = 1 / 4  # of an accelerator's memory for one chunk; two run at once
_TRIAL_WIDTH = 64


class Program:
    """`fn` on up to `capacity` members at a time."""

    def __init__(
        self, fn: Any, arrays: Any, member: Member, chunk_size: int | None, precision: bool
    ) -> None:
        self.member, self.precision = member, precision
        self.mesh = Mesh(jax.local_devices(), ("members",))
        self._compiled: Any = None
        structures = []

        @jax.jit
        def single(arrays: Any, stored: list) -> list:
            leaves, structure = jax.tree.flatten(eqx.combine(arrays, fn)(member.restore(stored)))
            leaves = [jnp.asarray(leaf) for leaf in leaves]
            types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
            structures.append(Member(structure, types))
            return [as_data(leaf) for leaf in leaves]

        self._single, self._arrays = single, arrays
        self.jaxpr = single.trace(arrays, member.stored).jaxpr
        self.result = structures[0]
        devices = self.mesh.size
        self.capacity = devices * (-(-chunk_size // devices) if chunk_size else self._fitting())

    def __call__(self, arrays: Any, columns: Columns) -> Columns:
        count, devices = len(columns[0]), self.mesh.size
        share, room = -(-count // devices), self.capacity // devices
        # Each device gets an equal share at the head of its room. A member fills the last block.
        width = self.least_chunk // devices
        read = np.arange(min(-(-share // width) * width, room))
        rows = np.arange(devices)[:, None] * share + np.minimum(read, share - 1)

        def placed(column: np.ndarray, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            if count == self.capacity:
                return column.astype(leaf.dtype, copy=False)
            rooms = np.empty((devices, room, *leaf.shape), leaf.dtype)
            rooms[:, : len(read)] = column.take(rows, axis=0, mode="clip")
            return rooms.reshape(self.capacity, *leaf.shape)

        columns = list(map(placed, columns, self.member.stored))
        with jax.enable_x64(self.precision):  # which a new thread does not inherit
            outputs = [np.asarray(x) for x in self._compiled(arrays, columns, np.int32(share))]
        shares = [x.reshape(devices, room, *x.shape[1:])[:, :share] for x in outputs]
        return [x.reshape(devices * share, *x.shape[2:])[:count] for x in shares]

    def compile(self) -> None:
        self._compiled = self._compiled or self._compile(self.capacity)

    @functools.cached_property
    def least_chunk(self) -> int:
        """Fewer members than this take as long."""
        return self.mesh.size * self._width(self.capacity // self.mesh.size)

    def _width(self, room: int) -> int:
        """How many members a device runs abreast. In a loop, all would wait for the slowest."""
        if not loops.prefers_sequence():
            return room
        if self.iterates:
            return 1
        # The terms of a product are summed as they are made, and never stored.
        stored = [e.outvars for e in _equations(self.jaxpr.jaxpr) if e.primitive.name != "mul"]
        sizes = [bytes_of([v.aval for v in each if hasattr(v.aval, "size")]) for each in stored]
        return block_width(room, max(sizes, default=0))

    @functools.cached_property
    def iterates(self) -> bool:
        """Whether some members can take far longer than others."""
        return any(e.primitive.name == "while" for e in _equations(self.jaxpr.jaxpr, ABREAST))

    def _compile(self, capacity: int) -> Any:
        width = self._width(capacity // self.mesh.size)

        def block(arrays: Any, columns: list) -> list:
            if width > 1:
                mapped = in_lanes if loops.prefers_sequence() else jax.vmap
                return mapped(functools.partial(self._single, arrays))(columns)
            return [leaf[None] for leaf in self._single(arrays, take(columns, 0))]

        def run(arrays: Any, columns: list, count: Any) -> list:
            return in_blocks(functools.partial(block, arrays), columns, width, count)

        specs = (PartitionSpec(), PartitionSpec("members"), PartitionSpec())
        if self.mesh.size > 1:
            run = jax.shard_map(
                run, mesh=self.mesh, in_specs=specs, out_specs=specs[1], check_vma=False
            )
        columns = [jax.ShapeDtypeStruct((capacity, *x.shape), x.dtype) for x in self.member.stored]
        sharded = jax.jit(run, in_shardings=tuple(NamedSharding(self.mesh, spec) for spec in specs))
        return sharded.lower(self._arrays, columns, np.int32(0)).compile()

    def _fitting(self) -> int:
        """How many members one device takes at a time, as a power of 2."""
        each = bytes_of((self.member.stored, self.result.stored))
        memory = (self.mesh.devices[0].memory_stats() or {}).get("bytes_limit")
        if memory:
            trial = self._compile(self.mesh.size * _TRIAL_WIDTH).memory_analysis()
            each += trial.temp_size_in_bytes // _TRIAL_WIDTH
        fitting = (_DEVICE_SHARE * memory if memory else _CPU_BYTES) / max(each, 1)
        return 2 ** int(math.log2(min(max(fitting, 1 if memory else 4), _MOST_MEMBERS)))


def program_for(fn: Callable, member: Member, chunk_size: int | None) -> tuple[Program, Any]:
    """The program, and those arrays of a pytree `fn` that it takes as arguments."""
    arrays, static = eqx.partition(fn, eqx.is_array)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype), arrays)
    leaves, structure = jax.tree.flatten((static, types))
    program = _cached(tuple(leaves), structure, member, chunk_size, jax.enable_x64.value)
    return program, jax.device_put(arrays, NamedSharding(program.mesh, PartitionSpec()))


@functools.lru_cache(maxsize=16)
def _cached(leaves: tuple, structure: Any, *rest: Any) -> Program:
    return Program(*jax.tree.unflatten(structure, leaves), *rest)


def _equations(jaxpr: Any, skipped: str | None = None) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if skipped and skipped in str(equation.source_info.name_stack):
            continue
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, skipped)
