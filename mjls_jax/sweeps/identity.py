"""Digests that tell one sweep from another, in any process and on any number of devices."""

import enum
import functools
import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from mjls_jax.numerics.lanes import opened
from mjls_jax.sweeps.members import Member, as_data

_BYTES_AT_ONCE = 2**22


def digest_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in (np.asarray(as_data(x) if isinstance(x, jax.Array) else x) for x in arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        rows = np.atleast_1d(array)
        step = max(_BYTES_AT_ONCE // max(rows[:1].nbytes, 1), 1)
        for first in range(0, len(rows), step):
            digest.update(rows[first : first + step].tobytes())
    return digest.hexdigest()


def digest_function(traced: ClosedJaxpr, arrays: Any, result: Member) -> str:
    """Of what a function computes, with every number that it closes over."""

    @functools.cache  # a library's kernel recurs hundreds of times
    def of_jaxpr(traced: Any) -> str:
        jaxpr, constants = opened(traced)
        numbers: dict[Any, int] = {}

        def name(variable: Any) -> str:
            if isinstance(variable, Literal):
                return digest_arrays([variable.val])
            number = numbers.setdefault(variable, len(numbers))
            return f"{number}:{variable.aval.str_short()}"

        lines = [digest_arrays(constants), *map(name, [*jaxpr.constvars, *jaxpr.invars])]
        for equation in jaxpr.eqns:
            lines += [equation.primitive.name, *map(name, [*equation.invars, *equation.outvars])]
            lines += [describe(value) for key, value in equation.params.items() if key != "name"]
        return hashlib.sha256("\n".join([*lines, *map(name, jaxpr.outvars)]).encode()).hexdigest()

    def describe(value: Any) -> str:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return of_jaxpr(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(describe, value))})"
        if isinstance(value, int | float | str | np.dtype | np.generic | enum.Enum | None):
            return str(value)
        return type(value).__name__  # rules and placements, whose text holds addresses

    text = of_jaxpr(traced) + digest_arrays(jax.tree.leaves(arrays)) + str(result.names)
    return hashlib.sha256(text.encode()).hexdigest()
