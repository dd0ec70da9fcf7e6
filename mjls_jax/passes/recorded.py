"""Conditioning on a recorded sequence of modes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mjls_jax.model.indices import in_range, read_index
from mjls_jax.model.problem import Problem
from mjls_jax.model.values import Numbers
from mjls_jax.numerics.status import Status, unless
from mjls_jax.passes.system import System


def read_modes(problem: Problem, modes: Numbers, samples: int | None = None) -> Int[Array, "..."]:
    """One sequence of T + 1 or T modes or, if `samples` is given, possibly one for each."""
    modes = read_index("modes", modes, problem.num_modes)
    lengths = (problem.horizon + 1, problem.horizon)
    batches = [()] if samples is None else [(), (samples,)]
    if modes.shape not in [(*batch, length) for batch in batches for length in lengths]:
        wanted = " or ".join(str((*batch, lengths[0])) for batch in batches)
        raise ValueError(
            f"modes has shape {modes.shape}, but must have shape {wanted}: one mode for each "
            "state, of which the last may be left out."
        )
    return modes


def modes_status(system: System, modes: Int[Array, "..."]) -> Int[Array, ""]:
    return unless(in_range(modes, len(system.modes)), Status.INVALID_MODES)


def following(system: System, modes: Int[Array, " length"]) -> System:
    """The system whose chain takes these modes for certain. Steps past them are left as is."""
    certain = jax.nn.one_hot(modes.astype(jnp.int32), len(system.modes), dtype=system.chain.dtype)
    own = system.at_transitions(system.chain).at[: len(modes) - 1].set(certain[1:, None])
    chain = system.from_transitions(own, system.chain)
    if system.delay is not None:
        return system._replace(chain=chain.at[0].set(certain[:1]))
    return system._replace(modes=certain[0], chain=chain)
