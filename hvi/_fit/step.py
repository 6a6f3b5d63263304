"""One step of a fit, in the pieces that the engines share, and the state that steps advance."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._data.batch import Batch
from hvi._devices.placement import BY_WEIGHT, WHOLE, Axes
from hvi._guide.state import Values
from hvi._guide.training import NEVER, Optimiser, Push
from hvi._jax.packing import Packing
from hvi._jax.programs import Programs
from hvi._jax.shards import is_sharded
from hvi._model.process import Crossing
from hvi._objective.loss import Loss, Objective, stage_M
from hvi._objective.particles import Particles
from hvi._types import Array, Arrays, Count, PyTree, Scalar, Seed

_WARM_UP = 30


class Carry(NamedTuple):
    """All that a step changes. It lives with stage M.

    Attributes:
        shared: `{"g": weights, "q": the active shared slots}`, packed.
        state: Their optimiser's state.
        table: One row a site, of its own values and their optimiser's state; or None.
    """

    shared: list[Array]
    state: PyTree
    table: Any


@dataclass
class TrainState:
    """All that a fit knows, which is what its checkpoint holds.

    Attributes:
        carry: What the steps change.
        inactive: What hooks keep up to date, such as entries of `q` that the steps only read.
        total, decay_from: The step at which the fit ends, once known, and that from which it
            averages its noise away.
        gave_up: Whether the end was set although the fit had not converged.
        score, best, waited: Under patience, the best score, its carry, and the epochs since.
    """

    carry: PyTree
    inactive: dict[str, PyTree]
    _losses: np.ndarray = field(repr=False)
    step: int = 0
    total: int | None = None
    decay_from: int = NEVER
    gave_up: bool = False
    score: float = math.inf
    best: PyTree = None
    waited: int = 0

    @property
    def losses(self) -> Float[np.ndarray, " step"]:
        return self._losses[: self.step]

    def record(self, losses: Float[np.ndarray, " step"]) -> None:
        """Count these steps as taken."""
        if (stop := self.step + len(losses)) > len(self._losses):
            self._losses = np.resize(self._losses, 2 * stop)
        self._losses[self.step : stop] = losses
        self.step = stop


class Constants(NamedTuple):
    """What stage M needs and no step changes.

    Attributes:
        values: The shared values that are not in the carry.
        units, row_units: The slots' units, packed like the shared values and like a site's.
    """

    seed: Seed
    values: Values
    units: list[Array]
    row_units: list[Array]


class Clock(NamedTuple):
    """A run covers steps `start` to `stop` of the block that begins at step `first`.

    Only in a fit that is `open_ended` does the schedule apply to a user's optimiser.
    """

    first: Any
    start: Any
    stop: Any
    decay_from: Any = NEVER
    decay_steps: Any = 1
    open_ended: Any = False

    def factor(self, step: Array, dtype: np.dtype) -> Scalar:
        """The share of the full learning rate at a step."""
        warm = jnp.minimum((step + 1).astype(dtype) / _WARM_UP, 1)
        decayed = (step - self.decay_from).astype(dtype) / self.decay_steps.astype(dtype)
        left = 1 - jnp.clip(decayed, 0, 1)
        return warm * left * left


class Active(NamedTuple):
    """What a step differentiates by, packed: the shared values, and the batch's rows or None."""

    shared: list[Array]
    rows: Any


@dataclass(frozen=True)
class Stepper:
    """The settings of a step. Its methods are pure, and equal steppers share compiled code.

    Attributes:
        axes: Those of the shared values' slots, for each packed array.
    """

    particles: Particles
    shared: Optimiser
    axes: tuple[Axes, ...]
    rows: Optimiser | None
    per_epoch: int = 1  # only windows need it

    @property
    def objective(self) -> Objective:
        return self.particles.objective

    @property
    def programs(self) -> Programs:
        return self.objective.programs

    @property
    def active_axes(self) -> Active:
        axes: PyTree = list(self.axes)
        return Active(axes, WHOLE)

    def carry_axes(self, carry: Carry) -> Carry:
        """An array of the optimiser's lies as the values of its shape do, or else as weights."""
        whole = {a.shape for a, axes in zip(carry.shared, self.axes, strict=True) if axes == WHOLE}
        whole -= {a.shape for a, axes in zip(carry.shared, self.axes, strict=True) if axes != WHOLE}
        state = jax.tree.map(
            lambda a: WHOLE if a.shape in whole else BY_WEIGHT, carry.state, is_leaf=is_sharded
        )
        return Carry(self.active_axes.shared, state, WHOLE)

    def pinned(self, carry: Carry) -> Carry:
        return self.objective.places.M.pin(carry, self.carry_axes(carry))

    @cached_property
    def table_packing(self) -> Packing:
        """How a site's values, and after them their optimiser's state, lie in its row."""
        assert self.rows is not None
        rows, dtype = self.rows, self.objective.model.dtype
        values = [jax.ShapeDtypeStruct((rows.packing.size,), dtype)]
        state = jax.eval_shape(lambda packed: rows.init(packed), values)
        if any(a.dtype.name.startswith(("key", "uint32")) for a in jax.tree.leaves(state)):
            raise ValueError("alg_sites cannot hold a random key. Use an optimiser without noise.")
        return Packing.of((values, state), dtype)

    def start(self, active: Active) -> Carry:
        """The carry at these values, whose rows are those of all sites."""
        table = None
        if self.rows is not None:
            state = jax.vmap(self.rows.init, -1, -1)(active.rows)
            table = self.table_packing.pack((active.rows, state))[0].T
        return self.pinned(Carry(active.shared, self.shared.init(active.shared), table))

    def values(self, shared: list[Array], inactive: Values) -> Values:
        active = self.shared.packing.unpack(shared)
        weights = active.get("g", inactive.weights)
        return Values(weights, inactive.frozen, inactive.q | active["q"])

    def read(self, carry: Carry, batch: Batch) -> tuple[Active, PyTree]:
        """The values that a batch uses, and its rows' optimiser state."""
        if self.rows is None:
            return Active(carry.shared, None), None
        own = carry.table.at[batch.number].get(mode="promise_in_bounds").T
        rows, state = self.table_packing.unpack([jax.lax.optimization_barrier(own)])
        return Active(carry.shared, rows), state

    def forward(
        self,
        active: Active,
        constants: Constants,
        batch: Batch,
        noise: Arrays | None,
        step: Array,
        chunk: Count,
    ) -> tuple[Crossing, Loss]:
        """Stage M for one chunk of particles. `noise` is None unless it was made ahead."""
        particles, seed = self.particles, constants.seed
        if self.rows is not None:
            batch = batch._replace(rows=self.rows.packing.unpack(active.rows))
        values, model = self.values(active.shared, constants.values), self.objective.model
        if model.window is not None:
            batch = model.window.for_M(batch, step // self.per_epoch)
        zeta, loss = stage_M(
            self.objective,
            values,
            batch._replace(series=None, n_window=None),
            particles.noise(seed, step, chunk, batch.number) if noise is None else noise,
            particles.weights(chunk),
            particles.dropout(seed, step, batch.number),
        )
        return Crossing(zeta, model.inner(values.q, batch)), loss

    def for_P(self, batch: Batch, step: Array) -> Batch:
        """Of stage P's batch, the rows that this step fits."""
        model = self.objective.model
        return (
            model.window.for_P(model.process, batch, step // self.per_epoch)
            if model.window
            else batch
        )

    def update(
        self,
        carry: Carry,
        constants: Constants,
        batch: Batch,
        clock: Clock,
        step: Array,
        loss: Scalar,
        gradient: Active,
    ) -> tuple[Carry, Scalar]:
        """Apply a loss's gradient. If anything is not finite, change nothing and give NaN."""
        active, row_state = self.read(carry, batch)
        factor = clock.factor(step, loss.dtype)

        def factor_of(optimiser: Optimiser) -> Scalar:
            return jnp.where(clock.open_ended, factor, 1) if optimiser.rate is None else factor

        push = Push(gradient.shared, factor_of(self.shared), constants.units)
        shared, state = self.shared.update(carry.shared, carry.state, push)
        watched = list(zip(gradient.shared, shared, strict=True))
        if self.rows is not None:
            own = [gradient.rows[0] / jnp.where(batch.weight > 0, batch.weight, 1)[None]]
            push = Push(own, factor_of(self.rows), constants.row_units)
            rows = self.rows.update(active.rows, row_state, push)
            watched.append((own[0], rows[0][0]))
        # Squares count too: one that overflowed would stay in Adam's state for good.
        good = jnp.isfinite(loss + sum(jnp.sum(g * g + new) for g, new in watched))
        shared, state = jax.tree.map(
            lambda new, old: jnp.where(good, new, old), (shared, state), carry[:2]
        )
        table = carry.table
        if self.rows is not None:
            target = jnp.where(good & (batch.weight > 0), batch.number, len(table))
            table = table.at[target].set(self.table_packing.pack(rows)[0].T, mode="drop")
        return self.pinned(Carry(shared, state, table)), jnp.where(good, loss, jnp.nan)
