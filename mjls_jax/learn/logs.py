"""Trajectories as users hold them, joined into one table with a row for each step."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mjls_jax.model.indices import read_index
from mjls_jax.model.layout import Layout, read_array
from mjls_jax.model.values import is_traced, namespace_for, real_array


class Log(NamedTuple):
    inputs: Float[Array, "N n+m"]  # the state and the action
    outcomes: Float[Array, "N n"]  # the next state
    first: Bool[Array, " N"]  # the step opens a trajectory
    modes: Int[Array, " N"] | None
    following: Int[Array, " N"] | None  # the next mode, or −1 if it was not recorded


def is_several(states: Any) -> bool:
    """Whether this holds trajectories. A list of vectors of one length is a single one."""
    if isinstance(states, list | tuple) and len(states):
        return np.ndim(states[0]) > 1 or len({np.shape(row) for row in states}) > 1
    return getattr(states, "ndim", 0) > 2


def read_log(states: Any, actions: Any, modes: Any, num_modes: int | None) -> tuple[Log, list[int]]:
    """The table, and the number of steps in each trajectory."""
    given, several = {"states": states, "actions": actions, "modes": modes}, is_several(states)
    for name, value in given.items():
        if several and value is not None and len(value) != len(states):
            raise ValueError(
                f"{name} has {len(value)} entries, but states has {len(states)} trajectories."
            )
    sizes: dict[str, int] = {}
    rows = [
        _read_one([x if x is None else x[i] for x in given.values()], f"[{i}]", sizes, num_modes)
        for i in range(len(states) if several else 0)
    ] or [_read_one(list(given.values()), "", sizes, num_modes)]
    xp = namespace_for(rows)
    columns: Any = (
        None if column[0] is None else xp.concatenate(column) for column in zip(*rows, strict=True)
    )
    return Log(*columns), [len(row.first) for row in rows]


def _read_one(parts: list, index: str, sizes: dict[str, int], num_modes: int | None) -> Log:
    def table(name: str, value: Any, axis: str) -> Any:
        array = real_array(name + index, value)
        array = array[:, None] if array.ndim == 1 else array
        array = read_array(name + index, array, f"steps {axis}", **sizes)
        sizes[axis] = array.shape[1]
        return array

    def cover(name: str, array: Any) -> Any:
        if len(array) not in (steps, steps + 1):
            raise ValueError(
                f"{name}{index} has {len(array)} rows, but {steps + 1} states make {steps} steps."
            )
        return array[:steps]

    xp = namespace_for(parts)
    states, actions, modes = table("states", parts[0], "n"), *parts[1:]
    steps, inputs, following = len(states) - 1, states[:-1], None
    if steps == 0:
        raise ValueError(
            f"states{index} has shape {states.shape}, which holds no step: time comes first."
        )
    if actions is not None:
        inputs = xp.concatenate([inputs, cover("actions", table("actions", actions, "m"))], axis=1)
    if modes is not None:
        recorded = read_index(f"modes{index}", modes, num_modes)
        Layout((), ("steps",), takes_scalar=False).check(f"modes{index}", recorded.shape, {})
        modes, following = cover("modes", recorded), xp.append(recorded[1:], np.int32(-1))[:steps]
    return Log(inputs, states[1:], np.arange(steps) == 0, modes, following)


def require_informative(log: Log, num_modes: int, shared_noise: bool) -> None:
    """Raise unless the data determine every mode. Traced values are left to the status."""
    (steps, width), states = log.inputs.shape, log.outcomes.shape[1]
    least = least_steps(width, states, shared_noise)
    if steps < num_modes * least:
        raise ValueError(
            f"Too little data: {steps} steps, but {num_modes} modes of {states} states need at "
            f"least {num_modes * least}. Time is the first axis of states."
        )
    if is_traced(log):
        return
    groups = (
        {"": log.inputs}
        if log.modes is None
        else {f" in mode {z}": log.inputs[log.modes == z] for z in range(num_modes)}
    )
    names = [f"state {i}" for i in range(states)] + [f"action {i}" for i in range(width - states)]
    for where, rows in groups.items():
        if len(rows) < least:
            raise ValueError(
                f"Too little data{where}: {len(rows)} steps, but it needs at least {least}."
            )
        shifted = rows.astype(float) - rows[0]  # so that a constant centres to exactly 0
        centred, eps = shifted - shifted.mean(0), np.finfo(rows.dtype).eps
        novel = np.abs(np.diagonal(np.linalg.qr(centred, mode="r")))
        floor = 8 * eps * np.linalg.norm(rows, axis=0) + eps**0.5 * np.linalg.norm(centred, axis=0)
        if (novel <= floor).any():
            raise ValueError(
                f"Degenerate data{where}: {names[np.argmax(novel <= floor)]} is constant, or a "
                "linear function of the states and actions before it, so its effect cannot be told "
                "apart. Drop it or, for an action under feedback, add noise to it."
            )


def least_steps(width: int, states: int, shared_noise: bool) -> int:
    """For one mode's coefficients, and a covariance of full rank."""
    return width + 1 + (1 if shared_noise else states)
