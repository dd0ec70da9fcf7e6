"""A problem from named values, whether they come nested by part or all in one level."""

import dataclasses
import difflib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from mjls_jax.model.layout import Layout
from mjls_jax.model.parts import Cost, Dynamics, Initial
from mjls_jax.model.problem import CHAIN, Problem

_PARTS: dict[str, Any] = {"dynamics": Dynamics, "cost": Cost, "initial": Initial}
_FIELDS = {
    part: {f.name: f.metadata["layout"] for f in dataclasses.fields(kind)}
    for part, kind in _PARTS.items()
}
_NUMBER = Layout((), ())
_LAYOUTS = {"chain": CHAIN, "horizon": _NUMBER, "discount": _NUMBER, "mode_delay": _NUMBER} | {
    name: layout for fields in _FIELDS.values() for name, layout in fields.items()
}
_REQUIRED = ("A", "B", "chain", "Q", "R", "mean", "horizon")
_NOTES = ("name", "description", "comment", "$schema")


def refuse_unknown(names: Iterable[str], known: Collection[str], what: str = "key") -> None:
    for name in names:
        if name not in known:
            alike = [other for other in known if other.lower() == name.strip().lower()]
            alike = alike or difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {alike[0]!r}?" if alike else f"Known: {', '.join(known)}."
            raise ValueError(f"it has the unknown {what} {name!r}. {advice}")


def problem_from(values: Any, arrange: Callable[[str, Any, Layout], Any] | None = None) -> Problem:
    """`arrange` puts a value's axes in the library's order. None stands for a default."""
    flat: dict[str, Any] = {}

    def gather(level: Any, known: Collection[str], where: str) -> None:
        if not isinstance(level, dict):
            raise ValueError(
                f"{where} must hold named values, such as {', '.join(list(known)[:3])}."
            )
        level = {
            key: x for key, x in level.items() if key not in _NOTES and not key.startswith("_")
        }
        refuse_unknown(level, known, "key" if where == "it" else f"key in {where},")
        for key, value in level.items():
            if key in _PARTS:
                gather(value, _FIELDS[key], key)
            elif key in flat:
                raise ValueError(f"it gives {key!r} twice.")
            elif value is not None:
                flat[key] = arrange(key, value, _LAYOUTS[key]) if arrange else value

    if isinstance(values, dict) and list(values) == ["problem"]:
        values = values["problem"]
    gather(values, [*_PARTS, *_LAYOUTS], "it")
    if missing := [key for key in _REQUIRED if key not in flat]:
        raise ValueError(f"it lacks {', '.join(map(repr, missing))}, which a problem needs.")
    parts = {
        part: kind(**{key: flat.pop(key) for key in _FIELDS[part] if key in flat})
        for part, kind in _PARTS.items()
    }
    return Problem(**parts, **flat)
