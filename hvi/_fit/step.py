"""One step of a fit, in the pieces that the fused and the staged way of running share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvi._fit.feeds import ForM
from hvi._fit.natural import NaturalGradient
from hvi._fit.optimiser import Optimiser
from hvi._fit.schedule import omega_rests, rate_factor
from hvi._jax.packing import Packing
from hvi._objective.loss import Loss, Objective, Weights, Zeta, site_control, stage_M
from hvi._objective.particles import Particles


class Carry(NamedTuple):
    """All that a step changes. It lives with stage M.

    Attributes:
        shared: The network's weights and the shared posterior values, packed.
        state: Their optimiser's state.
        table: One row a site, of its own values and their optimiser's state; or None.
    """

    shared: list[Any]
    state: Any
    table: Any


class Constants(NamedTuple):
    """What stage M needs and no step changes.

    Attributes:
        held: The posterior values that are not fitted.
        caps, row_caps: The `step_caps` of the shared values and of a site's.
        waits: For each small shared value of Omega, the steps that it waits; for others, 0.
    """

    words: Any
    frozen: Any
    held: dict[str, Any]
    caps: Any
    row_caps: Any
    waits: Any


class Clock(NamedTuple):
    """A run covers steps `start` to `stop` of the block that begins at step `first`."""

    first: Any
    start: Any
    stop: Any
    decay_from: Any
    decay_steps: Any
    scale_users: Any


class Values(NamedTuple):
    """What a step differentiates by, packed: the shared values, and the batch's rows or None."""

    shared: list[Any]
    rows: Any


@dataclass(frozen=True)
class Stepper:
    """The settings of a step. Its methods are pure, and equal steppers share compiled code."""

    particles: Particles
    shared: Optimiser
    rows: Optimiser | NaturalGradient | None

    @property
    def objective(self) -> Objective:
        return self.particles.objective

    @cached_property
    def table_packing(self) -> Packing:
        """How a site's values and optimiser state lie in its row of the table."""
        assert self.rows is not None
        dtype, size = self.objective.model.dtype, self.row_size
        values = [jax.ShapeDtypeStruct((size,), dtype)]
        state = jax.eval_shape(self.rows.init, values)
        if any(a.dtype.name.startswith(("key", "uint32")) for a in jax.tree.leaves(state)):
            raise ValueError("alg_sites cannot hold a random key. Use an optimiser without noise.")
        return Packing.of((values, state), dtype)

    @property
    def row_size(self) -> int:
        """How many values a site has. They come first in its row."""
        return 0 if self.rows is None else self.rows.packing.size

    def start(self, shared: list[Any], rows: Any) -> Carry:
        """The carry at packed values. `rows` has sites last."""
        table = None
        if self.rows is not None:
            state = jax.vmap(self.rows.init, -1, -1)(rows)
            table = self.table_packing.pack((rows, state))[0].T
        state = jax.tree.map(lambda a: jnp.array(a, jnp.result_type(a)), self.shared.init(shared))
        return Carry(shared, state, table)

    def read(self, carry: Carry, batch: ForM) -> tuple[Values, Any]:
        """The values that a batch uses, and its rows' optimiser state."""
        if self.rows is None:
            return Values(carry.shared, None), None
        own = carry.table.at[batch.site].get(mode="promise_in_bounds").T
        rows, state = self.table_packing.unpack([jax.lax.optimization_barrier(own)])
        if isinstance(self.rows, NaturalGradient):
            rows = self.rows.caught_up(rows, state, self.shared.packing.unpack(carry.shared)["q"])
        return Values(carry.shared, rows), state

    def forward(
        self, values: Values, constants: Constants, batch: ForM, step: Any, chunk: Any
    ) -> tuple[Zeta, Loss]:
        """Stage M for one chunk of particles."""
        params, eps = self.shared.packing.unpack(values.shared), batch.eps
        if eps is None:
            eps = self.particles.noise(constants.words, step, chunk, batch.site)
        rows = None if self.rows is None else self.rows.packing.unpack(values.rows)
        weights = Weights(self.particles.weights(chunk), batch.weight)
        zeta, loss = stage_M(
            self.objective,
            {"g": params["g"], "q": constants.held | params["q"]},
            constants.frozen,
            rows,
            batch.xM,
            self.particles.dropout_words(constants.words, step, batch.site),
            eps,
            weights,
        )
        if self.objective.model.site_effects:
            moved = zeta.P - params["q"]["mu_P"][:, None]
            quiet = site_control(self.objective.model, rows, moved, eps.M, weights)
            loss = loss._replace(total=loss.total + quiet)
        return zeta, loss

    def update(
        self,
        carry: Carry,
        constants: Constants,
        batch: ForM,
        clock: Clock,
        step: Any,
        found: tuple[Any, Values],
    ) -> tuple[Carry, Any]:
        """Apply a loss's gradient. If anything is not finite, change nothing and give NaN."""
        (loss, gradient), (values, row_state) = found, self.read(carry, batch)
        factor = rate_factor(step, clock.decay_from, clock.decay_steps, loss.dtype)

        def factor_of(optimiser: Optimiser | NaturalGradient) -> Any:
            default = optimiser.rate is not None
            return factor if default else jnp.where(clock.scale_users, factor, 1)

        shared, state = self.shared.update(
            carry.shared, carry.state, gradient.shared, factor_of(self.shared), constants.caps
        )
        if constants.waits is not None:
            resting = omega_rests(step, constants.waits, clock.decay_from, clock.decay_steps)
            resting &= (self.shared.rate is not None) | (clock.scale_users > 0)
            shared[0] = jnp.where(resting, carry.shared[0], shared[0])
        watched = list(zip(gradient.shared, shared, strict=True))
        if self.rows is not None:
            own = [gradient.rows[0] / jnp.where(batch.weight > 0, batch.weight, 1)[None]]
            args = values.rows, row_state, own, factor_of(self.rows), constants.row_caps
            if isinstance(self.rows, NaturalGradient):
                rows = self.rows.update(*args, self.shared.packing.unpack(carry.shared)["q"])
            else:
                rows = jax.vmap(self.rows.update, (-1, -1, -1, None, None), -1)(*args)
            watched.append((own[0], rows[0][0]))
        # Squares count too: one that overflowed would stay in Adam's state for good.
        good = jnp.isfinite(loss + sum(jnp.sum(g * g + new) for g, new in watched))
        shared, state = jax.tree.map(
            lambda new, old: jnp.where(good, new, old), (shared, state), carry[:2]
        )
        table = carry.table
        if self.rows is not None:
            target = jnp.where(good & (batch.weight > 0), batch.site, len(table))
            table = table.at[target].set(self.table_packing.pack(rows)[0].T, mode="drop")
        return self.objective.places.M.pin(Carry(shared, state, table)), jnp.where(
            good, loss, jnp.nan
        )
