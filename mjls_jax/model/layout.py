"""The axes of each input, and how shorter forms broadcast to them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mjls_jax.model.rules import FINITE, Rule, checked
from mjls_jax.model.values import AnyArray, namespace_for, real_array

Sizes = Mapping[str, int]

MAX_ENTRIES = 2**30


def refuse_oversize(entries: int, what: str) -> None:
    """Refuse work that would exhaust memory, before anything is allocated."""
    if entries > MAX_ENTRIES:
        raise ValueError(
            f"{what} would hold about {entries:.2g} numbers in memory; the limit is "
            f"{MAX_ENTRIES:.2g} (2**30)."
        )


class Layout(NamedTuple):
    """Leading axes may be left out from the left, or have size 1. Core axes may not."""

    leading: tuple[str, ...]
    core: tuple[str, ...]
    rule: Rule = FINITE
    takes_scalar: bool = True

    def check(self, name: str, shape: tuple[int, ...], sizes: Sizes) -> None:
        """Raise unless the shape agrees with those sizes that are known."""
        if self._fits(shape, sizes):
            return
        forms = [self.leading[start:] + self.core for start in range(len(self.leading), -1, -1)]
        wanted = " or ".join(f"[{', '.join(form)}]" if form else "one number" for form in forms)
        known = ", ".join(f"{axis} = {sizes[axis]}" for axis in sizes if axis in forms[-1])
        message = f"{name} has shape {shape}, but must be {wanted}{known and ' with ' + known}."
        if len(shape) == len(self.core) + 1 > 1:
            if self._fits(shape[-1:] + shape[:-1], sizes):
                message += (
                    " The mode axis comes first, not last as in MATLAB: try "
                    f"np.moveaxis({name}, -1, 0)."
                )
            elif len(self.leading) == 2 and self._fits((shape[0], 1, *shape[1:]), sizes):
                message += f" To vary it in time alone, add a mode axis: {name}[:, None]."
        raise ValueError(message)

    def _fits(self, shape: tuple[int, ...], sizes: Sizes) -> bool:
        if not shape and self.takes_scalar:
            return True
        if not len(self.core) <= len(shape) <= len(self.leading) + len(self.core):
            return False
        seen = dict(sizes)
        axes = (self.leading + self.core)[-len(shape) :]
        return all(
            seen.setdefault(axis, size) == size
            for position, (axis, size) in enumerate(zip(axes, shape, strict=True))
            if size != 1 or position >= len(shape) - len(self.core)
        )

    def read(self, name: str, value: Any, sizes: Sizes) -> AnyArray:
        """A user's value as a checked array, in the shape that it came in."""
        array = real_array(name, value)
        self.check(name, array.shape, sizes)
        return checked(name, array, self.rule)

    def read_expanded(self, name: str, value: Any, sizes: Sizes) -> Array:
        return self.expand(name, self.read(name, value, sizes), sizes)

    def expand(self, name: str, array: AnyArray, sizes: Sizes) -> Array:
        """The array at full rank. A scalar fills a vector, and scales an identity matrix."""
        self.check(name, np.shape(array), sizes)
        xp = namespace_for(array)
        array = xp.asarray(array)
        core = tuple(sizes[axis] for axis in self.core)
        if array.ndim == 0 and len(core) == 2 and core[0] != core[1]:
            if xp is np and array != 0:
                raise ValueError(f"{name} is a non-zero scalar, but must have shape {core}.")
            array = xp.full(core, xp.where(array == 0, array, xp.nan))
        elif array.ndim == 0:
            array = array * (xp.eye(core[0], dtype=array.dtype) if len(core) == 2 else 1)
            array = xp.broadcast_to(array, core)
        missing = len(self.leading) + len(core) - array.ndim
        return jnp.asarray(array.reshape((1,) * missing + array.shape))


def read_array(name: str, value: Any, axes: str, rule: Rule = FINITE, /, **sizes: int) -> AnyArray:
    """A checked array with exactly these axes, whose names are separated by spaces."""
    return Layout((), tuple(axes.split()), rule, takes_scalar=False).read(name, value, sizes)


def require_shape(name: str, shape: tuple[int, ...], axes: str, **sizes: int) -> None:
    Layout((), tuple(axes.split()), takes_scalar=False).check(name, shape, sizes)


def laid_out(leading: str, core: str, rule: Rule = FINITE, takes_scalar: bool = True) -> Any:
    """Declare a field of a `Part`, with axis names separated by spaces."""
    layout = Layout(tuple(leading.split()), tuple(core.split()), rule, takes_scalar)
    return eqx.field(metadata={"layout": layout})


class Part(eqx.Module):
    """A group of arrays whose fields declare their axes and the rule on their values."""

    @classmethod
    def _layout(cls, name: str) -> Layout:
        return cls.__dataclass_fields__[name].metadata["layout"]

    @classmethod
    def _read(cls, name: str, value: Any, **sizes: int) -> Array:
        return jnp.asarray(cls._layout(name).read(name, value, sizes))

    def _entries(self) -> Iterator[tuple[str, Layout, Array]]:
        for field in dataclasses.fields(self):
            yield field.name, self._layout(field.name), getattr(self, field.name)

    def _with_leaves(self, leaves: list[Array]) -> Self:
        return jax.tree.unflatten(jax.tree.structure(self), leaves)

    def expanded(self, sizes: Sizes) -> Self:
        """Every field at full rank; raises if one does not fit the sizes."""
        prefix = type(self).__name__.lower()
        return self._with_leaves(
            [layout.expand(f"{prefix}.{name}", x, sizes) for name, layout, x in self._entries()]
        )

    def leading_sizes(self) -> dict[str, int]:
        """The sizes of the leading axes along which some field varies."""
        sizes: dict[str, int] = {}
        for _, layout, array in self._entries():
            leading = array.shape[: max(array.ndim - len(layout.core), 0)]
            for axis, size in zip(layout.leading[::-1], leading[::-1], strict=False):
                if size > 1:
                    sizes.setdefault(axis, size)
        return sizes

    def refuse_time(self, prefix: str) -> None:
        for name, layout, x in self._entries():
            if len(layout.leading) == 2 and x.ndim >= 2 + len(layout.core) and x.size > x[0].size:
                raise ValueError(
                    f"{prefix}.{name} has shape {x.shape}, but here it may not vary in time. For a "
                    "batch, use jax.vmap."
                )

    def is_valid(self) -> Bool[Array, ""]:
        return jnp.stack([layout.rule.holds(x) for _, layout, x in self._entries()]).all()

    def normalised(self) -> Self:
        return self._with_leaves([layout.rule.normalise(x) for _, layout, x in self._entries()])
