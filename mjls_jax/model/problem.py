"""A finite-horizon control problem."""

from collections.abc import Iterable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mjls_jax.model.layout import Layout, Sizes, read_array, refuse_oversize
from mjls_jax.model.parts import Cost, Dynamics, Initial
from mjls_jax.model.rules import DISCOUNT, PROBABILITIES
from mjls_jax.model.values import Numbers, is_traced, namespace_for, require_type, whole_number
from mjls_jax.numerics.status import Status, first_fault, unless
from mjls_jax.numerics.trees import Tree, fields_of, in_precision, with_fields

CHAIN = Layout(("T",), ("Z", "Z"), PROBABILITIES, takes_scalar=False)


def read_chain(name: str, chain: Numbers) -> Array:
    """A checked `[Z, Z]` or `[T, Z, Z]` chain. The number 1 is the chain of one mode."""
    is_scalar = np.isscalar(chain) or getattr(chain, "shape", None) == ()
    return CHAIN.read(name, [[chain]] if is_scalar else chain, {})


def read_discount(discount: Numbers) -> Float[Array, ""]:
    return read_array("discount", discount, "", DISCOUNT)


def read_delay(mode_delay: Any) -> int:
    if is_traced(mode_delay) or np.asarray(mode_delay).tolist() not in (0, 1):
        raise ValueError(f"mode_delay must be a static 0 or 1, but is {mode_delay!r}.")
    return int(mode_delay)


def admit_model(
    dynamics: Dynamics, chain: Array, sizes: Sizes
) -> tuple[Dynamics, Float[Array, "#T Z Z"], Int[Array, ""]]:
    """Both at full rank and normalised, and a status that says whether they are valid."""
    dynamics, chain = dynamics.expanded(sizes), CHAIN.expand("chain", chain, sizes)
    status = first_fault(
        unless(dynamics.is_valid(), Status.INVALID_DYNAMICS),
        unless(PROBABILITIES.holds(chain), Status.INVALID_CHAIN),
    )
    return dynamics.normalised(), PROBABILITIES.normalise(chain), status


class Problem(eqx.Module):
    """Minimise the expected cost of `horizon` actions, and so `horizon + 1` states.

    The mode at step t is observed, and drives the step to t + 1. `chain[z, z']` is P(z' | z),
    with shape `[Z, Z]` or `[T, Z, Z]`. The cost at step t is weighted by `discount ** t`.

    With `mode_delay=1` the policy and the value are indexed by the previous mode. At the first
    step there is none, and mode 0 stands for it.

    Arrays are stored at full rank, with size 1 on the axes that they share.
    """

    dynamics: Dynamics
    chain: Float[Array, "#T Z Z"]
    cost: Cost
    initial: Initial
    horizon: int = eqx.field(static=True)
    discount: Float[Array, ""]
    mode_delay: int = eqx.field(static=True)

    def __init__(
        self,
        dynamics: Dynamics,
        chain: Numbers,
        cost: Cost,
        initial: Initial,
        horizon: int,
        discount: Numbers = 1.0,
        mode_delay: int = 0,
    ) -> None:
        require_type("dynamics", dynamics, Dynamics)
        require_type("cost", cost, Cost)
        require_type("initial", initial, Initial)
        self.horizon = whole_number("horizon", horizon)
        chain = read_chain("chain", chain)
        sizes = _sizes(dynamics, chain, self.horizon)
        self.dynamics = dynamics.expanded(sizes)
        self.chain = CHAIN.expand("chain", chain, sizes)
        self.cost = cost.expanded(sizes)
        self.initial = initial.expanded(sizes)
        self.discount = jnp.asarray(read_discount(discount))
        self.mode_delay = read_delay(mode_delay)
        checkable = self.mode_delay and not is_traced(initial)
        if checkable and not _ignores_mode(jax.device_get(initial)):
            raise ValueError(
                "With mode_delay, initial.mean and initial.cov may not vary by mode: the first "
                "state would give the first mode away."
            )
        refuse_oversize(8 * self.entries_per_pass, f"A problem with horizon {self.horizon}")

    @property
    def num_modes(self) -> int:
        return self.chain.shape[-1]

    @property
    def num_states(self) -> int:
        return self.dynamics.num_states

    @property
    def num_actions(self) -> int:
        return self.dynamics.num_actions

    @property
    def sizes(self) -> Sizes:
        return _sizes(self.dynamics, self.chain, self.horizon)

    @property
    def entries_per_pass(self) -> int:
        """About how many numbers one sweep over the horizon stores."""
        width = self.num_states + self.num_actions + 1
        return (1 + self.mode_delay) * self.horizon * self.num_modes * (width**2 + self.num_modes)

    def replace(self, **fields: Any) -> "Problem":
        """A copy with some of the constructor's arguments changed, checked afresh."""
        return Problem(**(fields_of(self) | fields))

    def admitted(self) -> tuple[Self, Int[Array, ""]]:
        """The problem as solvers need it, and a status that says whether it is valid.

        Traced values and `tree_at` get past the constructor, so its work is done again.
        """
        if jnp.ndim(self.discount) > 0 or self.dynamics.A.ndim > 4:
            raise ValueError(
                f"This is a stacked batch of problems (A has shape {self.dynamics.A.shape}), but "
                "a solver takes one. Map it over the batch with jax.vmap or sweep."
            )
        given, sizes = in_precision(self), self.sizes
        dynamics, chain, status = admit_model(given.dynamics, given.chain, sizes)
        cost, initial = given.cost.expanded(sizes), given.initial.expanded(sizes)
        status = first_fault(
            status,
            unless(cost.is_valid(), Status.INVALID_COST),
            unless(
                initial.is_valid() & (not self.mode_delay or _ignores_mode(initial)),
                Status.INVALID_INITIAL,
            ),
            unless(DISCOUNT.holds(given.discount), Status.INVALID_DISCOUNT),
        )
        cost, initial = cost.normalised(), initial.normalised()
        return with_fields(
            given, dynamics=dynamics, chain=chain, cost=cost, initial=initial
        ), status


def _ignores_mode(initial: Initial) -> Any:
    mean, cov = initial.mean, initial.cov
    return (mean.ndim < 2 or (mean == mean[:1]).all()) & (cov.ndim < 3 or (cov == cov[:1]).all())


def _sizes(dynamics: Dynamics, chain: Array, horizon: int) -> Sizes:
    return {
        "T": horizon,
        "T+1": horizon + 1,
        "Z": chain.shape[-1],
        "n": dynamics.num_states,
        "m": dynamics.num_actions,
    }


def stack(problems: Iterable[Tree]) -> Tree:
    """Join problems of the same sizes along a new first axis, for `jax.vmap`.

    An array that one problem shares over time or modes is repeated if another varies it.
    Policies stack in the same way.
    """
    members = list(problems)
    if not members:
        raise ValueError("stack needs at least one problem, but the list is empty.")
    first = getattr(members[0], "sizes", None)
    for index, member in enumerate(members):
        require_type(f"problems[{index}]", member, type(members[0]))
        sizes = getattr(member, "sizes", None)
        if getattr(member, "mode_delay", 0) != getattr(members[0], "mode_delay", 0):
            raise ValueError(f"problems[{index}] and problems[0] differ in mode_delay.")
        if sizes != first:
            raise ValueError(
                f"problems[{index}] has sizes {sizes}, but problems[0] has {first}. The horizon "
                "T and the numbers of modes, states and actions must agree."
            )

    def join(*leaves: Array) -> Array:
        # On the host, a long list does not become one huge operation to compile.
        xp = namespace_for(leaves)
        shape = np.broadcast_shapes(*{leaf.shape for leaf in leaves})
        return jnp.asarray(xp.stack([xp.broadcast_to(leaf, shape) for leaf in leaves]))

    return jax.tree.map(join, *members)
