"""The parts of a problem: its dynamics, its cost and where it starts."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mjls_jax.model.layout import Part, Sizes, laid_out
from mjls_jax.model.mixture import Mixture
from mjls_jax.model.options import read_positive
from mjls_jax.model.rules import COVARIANCE, PROBABILITIES, WEIGHT
from mjls_jax.model.values import Numbers, is_traced, real_array, require_type
from mjls_jax.numerics.exponential import sampled
from mjls_jax.numerics.kernels import matmul, matvec
from mjls_jax.numerics.trees import with_fields


class Dynamics(Part):
    """s' = A s + B a + offset + N(0, noise), with the terms of the current mode.

    Each term may vary by mode, or by time and mode. With more than one mode, `A` and `B` need
    a mode axis. A scalar `noise` is that multiple of the identity, and `B=0` means no actions.
    """

    A: Float[Array, "#T #Z n n"] = laid_out("T Z", "n n")
    B: Float[Array, "#T #Z n m"] = laid_out("T Z", "n m")
    offset: Float[Array, "#T #Z n"] = laid_out("T Z", "n")
    noise: Float[Array, "#T #Z n n"] = laid_out("T Z", "n n", COVARIANCE)

    def __init__(self, A: Numbers, B: Numbers, offset: Numbers = 0, noise: Numbers = 0) -> None:
        self.A = self._read("A", A)
        self.B = self._read("B", B, **({"n": self.A.shape[-1]} if self.A.ndim else {}))
        if self.B.ndim == 0 and self.num_states > 1:
            if is_traced(B) or B != 0:
                raise ValueError(f"B is a scalar, but must be [n, m] with n = {self.num_states}.")
            self.B = jnp.zeros((1, self.num_states, 1), self.B.dtype)
        self.offset = self._read("offset", offset, n=self.num_states)
        self.noise = self._read("noise", noise, n=self.num_states)

    @classmethod
    def from_continuous(
        cls, A: Numbers, B: Numbers, dt: Numbers, offset: Numbers = 0, noise: Numbers = 0
    ) -> "Dynamics":
        """Sample ds = (A s + B a + offset) dt + dw exactly, where dw has the covariance noise·dt.

        The action and the mode are held for each step, of length `dt`.
        """
        rates, dt = cls(A, B, offset, noise), read_positive("dt", dt)
        sizes = rates.leading_sizes() | {"n": rates.num_states, "m": rates.num_actions}
        A, B, offset, noise = jax.tree.leaves(Part.expanded(rates, sizes))
        A, integral, noise = sampled(A, noise, dt)
        terms = A, matmul(integral, B), matvec(integral, offset), noise
        return cls(*(term[0] if len(term) == 1 else term for term in terms))

    @property
    def num_states(self) -> int:
        if self.A.ndim:
            return self.A.shape[-1]
        return self.B.shape[-2] if self.B.ndim else 1

    @property
    def num_actions(self) -> int:
        return self.B.shape[-1] if self.B.ndim else 1

    def expanded(self, sizes: Sizes) -> Self:
        for name, matrix in (("A", self.A), ("B", self.B)):
            # Without this, one row for each mode would pass for one matrix shared by all.
            if sizes["Z"] > 1 and matrix.ndim < 3:
                raise ValueError(
                    f"dynamics.{name} has shape {matrix.shape}, but the chain has {sizes['Z']} "
                    f"modes, so it needs a leading mode axis: of size {sizes['Z']}, or 1 to share."
                )
        return super().expanded(sizes)


class Cost(Part):
    """The cost to minimise, with e = s − goal and no factor ½.

    Each step costs e'Qe + a'Ra + 2 e'·cross·a + q'e + r'a, and the last state costs
    e'·terminal·e + q'e. `terminal` defaults to `Q`, unless that varies in time. A `goal` or `q`
    that varies in time has T + 1 entries.
    """

    Q: Float[Array, "#T #Z n n"] = laid_out("T Z", "n n", WEIGHT)
    R: Float[Array, "#T #Z m m"] = laid_out("T Z", "m m", WEIGHT)
    terminal: Float[Array, "#Z n n"] = laid_out("Z", "n n", WEIGHT)
    goal: Float[Array, "#T+1 #Z n"] = laid_out("T+1 Z", "n")
    cross: Float[Array, "#T #Z n m"] = laid_out("T Z", "n m")
    q: Float[Array, "#T+1 #Z n"] = laid_out("T+1 Z", "n")
    r: Float[Array, "#T #Z m"] = laid_out("T Z", "m")

    def __init__(
        self,
        Q: Numbers,
        R: Numbers,
        terminal: Numbers | None = None,
        goal: Numbers = 0,
        cross: Numbers = 0,
        q: Numbers = 0,
        r: Numbers = 0,
    ) -> None:
        self.Q = self._read("Q", Q)
        self.R = self._read("R", R)
        if terminal is not None:
            self.terminal = self._read("terminal", terminal)
        elif self.Q.ndim < 4:
            self.terminal = self.Q
        elif len(self.Q) == 1:
            self.terminal = self.Q[0]
        else:
            raise ValueError(f"Q varies in time, with shape {self.Q.shape}, so give terminal too.")
        self.goal = self._read("goal", goal)
        self.cross = self._read("cross", cross)
        self.q = self._read("q", q)
        self.r = self._read("r", r)


class Initial(Part):
    """The first mode is drawn from `modes`, then the first state from N(mean, cov).

    `mean` and `cov` may vary by mode. `modes` holds probabilities, uniform by default.
    """

    mean: Float[Array, "#Z n"] = laid_out("Z", "n")
    cov: Float[Array, "#Z n n"] = laid_out("Z", "n n", COVARIANCE)
    modes: Float[Array, " Z"] = laid_out("", "Z", PROBABILITIES, takes_scalar=False)

    def __init__(self, mean: Numbers, cov: Numbers = 0, modes: Numbers | None = None) -> None:
        self.mean = self._read("mean", mean)
        self.cov = self._read("cov", cov)
        if modes is not None and real_array("modes", modes).ndim == 0:
            raise ValueError(
                "modes is one number, but must hold a probability for each mode: [0, 1] starts "
                "in mode 1 of two."
            )
        # The uniform default waits as None until a problem says how many modes there are.
        self.modes = None if modes is None else self._read("modes", modes)  # type: ignore[assignment]

    @classmethod
    def from_mixture(
        cls, mixture: Mixture | list[Mixture] | tuple[Mixture, ...], modes: Numbers | None = None
    ) -> "Initial":
        """The moments of a mixture, or of one for each mode, which are all that costs depend on.

        If the mixtures hold joint weights, as a forecast's do, those give the default `modes`.
        """
        mean: Numbers
        cov: Numbers
        if isinstance(mixture, list | tuple):
            for index, one in enumerate(mixture):
                require_type(f"mixture[{index}]", one, Mixture)
            mean, cov = [one.mean for one in mixture], [one.cov for one in mixture]
            totals = jnp.array([one.weights.sum() for one in mixture])
        else:
            require_type("mixture", mixture, Mixture)
            mean, cov, totals = mixture.mean, mixture.cov, mixture.weights.sum(-1)
        if modes is None and totals.size > 1:
            modes = totals / totals.sum()
        return cls(mean, cov, modes)

    def expanded(self, sizes: Sizes) -> Self:
        if self.modes is not None:
            return super().expanded(sizes)
        uniform = jnp.asarray(np.full(sizes["Z"], 1 / sizes["Z"]), self.mean.dtype)
        return with_fields(self, modes=uniform).expanded(sizes)
