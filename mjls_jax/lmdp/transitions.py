"""A law over next states for every state, and the few operations that all methods are made of."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from mjls_jax.model.indices import in_range, read_index
from mjls_jax.model.layout import Layout, refuse_oversize, require_shape
from mjls_jax.model.rules import sums_to_one
from mjls_jax.model.values import is_traced, namespace_for, real_array
from mjls_jax.numerics.kernels import Scalar, divide_or_zero, epsilon_of, polynomial
from mjls_jax.numerics.status import Status, unless
from mjls_jax.numerics.trees import take, unchecked, with_fields

Entries = Float[Array, "*entries"]  # one for each stored transition
States = Float[Array, " S"]

_MOST_PADDING = 4  # stored entries for each real one, beyond which rows are not padded
_NEAR = 0.1
_EXPM1_OVER_X = [1 / math.factorial(k + 1) for k in reversed(range(10))]
_LOG1P_OVER_X = [(-1) ** k / (k + 1) for k in reversed(range(16))]


class Transitions(eqx.Module):
    """Padded neighbour lists: state x moves to `targets[x, k]` with `probabilities[x, k]`.

    An entry of probability 0 is padding, whatever its target. A SciPy matrix whose rows differ
    widely in length is held as one flat list instead, with the `sources` of its entries.
    """

    targets: Int[Array, "*entries"] | None  # None if dense
    probabilities: Entries
    sources: Int[Array, " entries"] | None
    size: int = eqx.field(static=True)
    width: int = eqx.field(static=True)  # of the longest row

    def __init__(self, targets: Any, probabilities: Any) -> None:
        targets, values = real_array("targets", targets), real_array("probabilities", probabilities)
        require_shape("probabilities", values.shape, "S D")
        if targets.shape != values.shape:
            raise ValueError(f"targets has shape {targets.shape}, but must have {values.shape}.")
        self.size, self.width = values.shape
        xp = namespace_for(targets, values)
        targets = read_index("targets", xp.where(values == 0, 0, targets), self.size)
        self.targets = jnp.asarray(targets, jnp.int32)
        self.probabilities, self.sources = jnp.asarray(values, float), None

    @classmethod
    def dense(cls, probabilities: Float[Array, "... rows outcomes"]) -> Self:
        size, width = probabilities.shape[-2:]
        fields = {"targets": None, "sources": None, "size": size, "width": width}
        return unchecked(cls, probabilities=probabilities, **fields)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        matrix = sparse.csr_array(matrix, copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        size, lengths = matrix.shape[0], np.diff(matrix.indptr)
        width = max(int(lengths.max()), 1)
        if size * width <= _MOST_PADDING * (matrix.nnz + size):
            filled = np.arange(width) < lengths[:, None]
            targets, values = np.zeros(filled.shape, np.int32), np.zeros(filled.shape, matrix.dtype)
            targets[filled], values[filled] = matrix.indices, matrix.data
            return cls(targets, values)
        return unchecked(
            cls,
            targets=jnp.asarray(matrix.indices, jnp.int32),
            probabilities=jnp.asarray(real_array("probabilities", matrix.data), float),
            sources=jnp.asarray(np.repeat(np.arange(size), lengths), jnp.int32),
            size=size,
            width=width,
        )

    @property
    def leading(self) -> tuple[int, ...]:
        """Axes of time or of a batch."""
        return self.probabilities.shape[: -2 if self.sources is None else -1]

    def __getitem__(self, index: int) -> Self:
        """The transitions of one step, or of one member of a batch."""
        if not self.leading:
            raise IndexError("These transitions have no leading axis. Use row, or to_scipy.")
        return take(self, range(self.leading[0])[index])

    def to_scipy(self) -> sparse.csr_array:
        if self.leading:
            raise ValueError(f"These transitions have leading axes {self.leading}. Index them.")
        values = np.asarray(self.probabilities)
        if self.targets is None:
            return sparse.csr_array(values)
        kept = values != 0
        rows = np.nonzero(kept)[0] if self.sources is None else np.asarray(self.sources)[kept]
        places = rows, np.asarray(self.targets)[kept]
        return sparse.csr_array((values[kept], places), shape=(self.size, self.size))

    def toarray(self) -> np.ndarray:
        """The dense matrices, on the host."""
        refuse_oversize(math.prod(self.leading) * self.size**2, "The dense matrix")
        if self.leading:
            return np.stack([self[index].toarray() for index in range(self.leading[0])])
        return self.to_scipy().toarray()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.toarray(), dtype)

    def as_given(self) -> Any:
        """A plain array if dense."""
        return self.probabilities if self.targets is None else self

    def holding(self, probabilities: Entries) -> Self:
        return with_fields(self, probabilities=probabilities)

    def row(self, state: Int[Array, ""]) -> tuple[Int[Array, " width"], Float[Array, " width"]]:
        """One state's targets and their probabilities."""
        places = jnp.arange(self.width, dtype=jnp.int32)
        if self.targets is None:
            return places, self.probabilities[state]
        if self.sources is None:
            return self.targets[state], self.probabilities[state]
        places += jnp.searchsorted(self.sources, state)
        own = (self.sources[places] == state) & (places < len(self.sources))
        return self.targets[places], jnp.where(own, self.probabilities[places], 0)

    def at_targets(self, values: States) -> Entries:
        return values[None] if self.targets is None else values.at[self.targets].get(mode="clip")

    def at_sources(self, values: States) -> Entries:
        return values[:, None] if self.sources is None else values[self.sources]

    def row_sums(self, entries: Entries) -> States:
        if self.sources is None:
            return entries.sum(-1)
        return jax.ops.segment_sum(entries, self.sources, self.size, indices_are_sorted=True)

    def row_maxima(self, entries: Entries) -> States:
        if self.sources is None:
            return entries.max(-1)
        return jax.ops.segment_max(entries, self.sources, self.size, indices_are_sorted=True)

    def expect(self, values: States) -> States:
        """`P @ values`."""
        return self.row_sums(self.probabilities * self.at_targets(values))

    def push(self, weights: States) -> States:
        """`weights @ P`."""
        return jax.linear_transpose(self.expect, weights)(weights)[0]

    def leads_into(self, marked: Bool[Array, " S"]) -> Bool[Array, " S"]:
        return self.expect(marked.astype(self.probabilities.dtype)) > 0

    def leads_from(self, marked: Bool[Array, " S"]) -> Bool[Array, " S"]:
        return self.push(marked.astype(self.probabilities.dtype)) > 0

    def soft_mean(self, scores: Entries, kappa: Scalar) -> tuple[States, Self]:
        """Each row's −log E exp(−κ·score) / κ, and the law ∝ P·exp(−κ·score).

        It is the plain mean at κ = 0, and smooth there. A score may be +∞. A row whose soft mean
        is infinite has no such law.
        """
        p, sign = self.probabilities, jnp.where(kappa < 0, -1, 1)
        usable, divisor = (p != 0) & ~jnp.isposinf(scores), jnp.where(kappa == 0, 1, kappa)
        best = lax.stop_gradient(self.row_maxima(jnp.where(usable, -sign * scores, -jnp.inf)))
        stuck = jnp.isneginf(best) | ((kappa <= 0) & (self.row_sums(jnp.where(usable, 0, p)) != 0))
        reference = jnp.where(jnp.isneginf(best), 0, -sign * best)
        gaps = jnp.where(usable, scores - self.at_sources(reference), 0)
        factors = jnp.where(usable, jnp.exp(-kappa * gaps), 0)
        total = jnp.where(stuck, 1, self.row_sums(p * factors))

        # Near κ = 0 the factors lose the gaps to round-off, and two series take over.
        near = usable & (jnp.abs(kappa * gaps) < _NEAR)
        series = gaps * polynomial(_EXPM1_OVER_X, jnp.where(near, -kappa * gaps, 0))
        mean = self.row_sums(p * jnp.where(near, series, (1 - factors) / divisor))
        near = jnp.abs(kappa * mean) < _NEAR
        series = mean * polynomial(_LOG1P_OVER_X, jnp.where(near, -kappa * mean, 0))
        soft = reference + jnp.where(near, series, -jnp.log(total) / divisor)
        return jnp.where(stuck, jnp.inf, soft), self.holding(p * factors / self.at_sources(total))

    def admitted(self, ignored: Bool[Array, " S"] | bool = False) -> tuple[Self, Int[Array, ""]]:
        """The normalised law, and whether it is valid. Rows that are `ignored` may be empty."""
        if self.leading:
            raise ValueError(
                f"This is a stacked batch, with leading axes {self.leading}, but a solver takes "
                "one problem. Map it over the batch with jax.vmap or sweep."
            )
        p = self.probabilities
        kept = jnp.where(p > 0, p, 0)
        totals = self.row_sums(kept)
        valid = sums_to_one(totals, self.row_sums((p > 0).astype(p.dtype))) | ignored
        valid = valid.all() & jnp.all((p >= -2 * epsilon_of(p)) & (p < jnp.inf))
        if self.targets is not None:
            valid &= in_range(self.targets, self.size).all()
        law = self.holding(kept * self.at_sources(divide_or_zero(jnp.ones_like(totals), totals)))
        return law, unless(valid, Status.INVALID_CHAIN)


def soft_mean(weights: Float[Array, " K"], scores: Float[Array, "... K"], kappa: Scalar) -> Array:
    """`Transitions.soft_mean` along a last axis, for one law."""
    rows = scores.reshape(-1, len(weights))
    law = Transitions.dense(jnp.broadcast_to(weights, rows.shape))
    return law.soft_mean(rows, kappa)[0].reshape(scores.shape[:-1])


def read_transitions(name: str, value: Any, timed: bool = False) -> Transitions:
    """A square matrix, a SciPy sparse one, `Transitions`, or a pair of arguments for them."""
    if isinstance(value, tuple) and len(value) == 2 and np.ndim(value[0]) == 2:
        value = Transitions(*value)
    if isinstance(value, Transitions):
        return jax.tree.map(jnp.asarray, value)
    layout = Layout(("T",) * timed, ("S", "S"), takes_scalar=False)
    value = value if sparse.issparse(value) else real_array(name, value)
    layout.check(name, value.shape, {})
    if sparse.issparse(value):
        return Transitions.from_scipy(value)
    return Transitions.dense(jnp.asarray(value, float))


def require_stochastic(name: str, law: Transitions, ignored: Any = False) -> None:
    """Raise unless the rows are laws. Traced values are left to `admitted`."""
    if is_traced((law, ignored)):
        return
    for index in range(law.leading[0] if law.leading else 0):
        require_stochastic(f"{name}[{index}]", jax.device_get(law)[index], ignored)
    if law.leading:
        return
    matrix = law.to_scipy()
    fine = np.isfinite(matrix.data) & (matrix.data >= -2 * np.finfo(matrix.dtype).eps)
    if not fine.all():
        entries, place = matrix.tocoo(), np.argmin(fine)
        raise ValueError(
            f"{name}[{entries.row[place]}, {entries.col[place]}] is {entries.data[place]:.6g}, but "
            "must be finite and not negative."
        )
    totals = matrix.sum(1)
    fine = sums_to_one(totals, np.diff(matrix.indptr)) | np.asarray(ignored)
    if not fine.all():
        row, transposed = np.argmin(fine), sums_to_one(matrix.sum(0), law.width).all()
        hint = " The columns do: pass the transpose, so that [i, j] is P(j | i)." * bool(transposed)
        raise ValueError(f"{name}[{row}] sums to {totals[row]:.6g}, but must sum to 1.{hint}")
