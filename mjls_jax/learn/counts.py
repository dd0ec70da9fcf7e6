"""A nominal chain and a budget around it, from recorded modes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import special

from mjls_jax.model.indices import in_range, read_index
from mjls_jax.model.layout import read_array, refuse_oversize
from mjls_jax.model.options import read_positive
from mjls_jax.model.rules import NON_NEGATIVE
from mjls_jax.model.values import (
    Numbers,
    namespace_for,
    real_array,
    refuse_tracers,
    whole_number,
)
from mjls_jax.robust.ball import RowBudget


def count_transitions(modes: Any, num_modes: int) -> Int[Array, "Z Z"]:
    """How often each mode followed each other: `[z, z']`, over one sequence or a list of them.

    Sequences may differ in length. If traced modes are out of range, every count is −1.
    """
    size = whole_number("num_modes", num_modes)
    refuse_oversize(size**2, f"Counting between {size} modes")
    if isinstance(modes, list | tuple) and len(modes) and np.ndim(modes[0]):
        logs = [read_index(f"modes[{i}]", log, size) for i, log in enumerate(modes)]
    else:
        logs = [read_index("modes", modes, size)]
    for log in logs:
        if log.ndim not in (1, 2) or (log.ndim == 2 and log.shape[1] == 1):
            raise ValueError(f"modes has shape {log.shape}, but must hold each sequence in a row.")
    xp = namespace_for(logs)
    pairs = xp.concatenate([(log[..., :-1] * size + log[..., 1:]).ravel() for log in logs])
    if xp is np:
        return jnp.asarray(np.bincount(pairs, minlength=size**2).reshape(size, size))
    valid = jnp.stack([in_range(log, size).all() for log in logs]).all()
    return jnp.where(valid, jnp.bincount(pairs.astype(int), length=size**2), -1).reshape(size, size)


def budget_from_counts(
    counts: Numbers, confidence: float = 0.95, prior: float = 0.5, support: Numbers | None = None
) -> tuple[Float[Array, "Z Z"], RowBudget]:
    """A nominal chain, and row radii that hold the whole true chain with about that confidence.

    Each row has a Dirichlet posterior. The chain is its mean, so a transition never seen stays
    possible. The KL from that mean is taken to be a multiple of χ², with the posterior's mean.
    A mode never visited gets a uniform row, in a ball that holds nearly any other.

    Args:
        counts: `[Z, Z]`, from `count_transitions` or `fit`.
        confidence: in (0, 1), for all the rows together.
        prior: a count added to every possible transition; by default Jeffreys' ½.
        support: a `[Z, Z]` mask of the transitions that can happen at all; by default all.
    """
    refuse_tracers("budget_from_counts", (counts, confidence, prior, support))
    counts = read_array("counts", counts, "Z Z", NON_NEGATIVE).astype(float)
    prior = float(read_positive("prior", prior))
    if real_array("confidence", confidence).ndim or not 0 < confidence < 1:
        raise ValueError(f"confidence is {confidence}, but must lie between 0 and 1, such as 0.95.")
    support = np.ones_like(counts) if support is None else support
    possible = read_array("support", support, "Z Z", NON_NEGATIVE, Z=len(counts)) > 0
    for source, target in np.argwhere(~possible & (counts > 0)):
        raise ValueError(
            f"support rules out [{source}, {target}], but counts shows that transition."
        )
    if not possible.any(1).all():
        raise ValueError(f"support[{possible.any(1).argmin()}] allows no next mode at all.")

    posterior = np.where(possible, counts + prior, 0)
    totals, freedom = posterior.sum(1), possible.sum(1) - 1
    chain = posterior / totals[:, None]

    def excess(x: np.ndarray) -> np.ndarray:
        """ψ(x + 1) − log x, by its series where the two terms cancel."""
        x = np.where(x > 0, x, 1)
        return np.where(x > 1e5, 1 / (2 * x), special.digamma(x + 1) - np.log(x))

    mean_kl = np.sum(chain * excess(posterior), axis=1) - excess(totals)
    miss = -np.expm1(np.log(confidence) / max(np.sum(freedom > 0), 1))
    some = np.maximum(freedom, 1)
    radii = np.where(freedom > 0, mean_kl * special.chdtri(some, miss) / some, 0)
    return jnp.asarray(chain), RowBudget(radii)
