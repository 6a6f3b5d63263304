"""A fit by stochastic gradients: its state on the devices, with a feed and an engine."""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.arrays import Ids
from hvi._data.batch import Batch, take
from hvi._devices.placement import WHOLE
from hvi._fit.engines import Run, engine_for, step_arguments
from hvi._fit.feeds import Block, Feed
from hvi._fit.loop import Settings, Trainer
from hvi._fit.optimiser import FOR_SHARED, FOR_SITES, Adam, PerSite, users_optimiser
from hvi._fit.solvers import Alg, Solver
from hvi._fit.step import Active, Carry, Clock, Constants, Stepper, TrainState
from hvi._guide.state import SITE, Values, weight_slots
from hvi._guide.training import Optimiser
from hvi._jax.packing import Packing
from hvi._jax.tuning import step_options
from hvi._model.parameters import Zeta
from hvi._objective.particles import Particles
from hvi._problem.problem import HybridProblem, fitted_of
from hvi._types import Array, Arrays, PyTree, Seed

_LARGEST_PACKED = 4096  # copying a larger array into the vector costs more than its own kernels
_STEPS_EXPLAINED = 51


def _units(packing: Packing, slots: PyTree) -> list[Array]:
    """The unit of each value of the slots, packed. That of a large array is 1."""
    tree = jax.tree.map(lambda slot: np.broadcast_to(slot.unit, slot.start.shape), slots)
    joined, *large = packing.pack(tree)
    return [joined, *(np.array(1, packing.dtype) for _ in large)]


def _block_noise(particles: Particles, seed: Seed, first: Array, sites: Array) -> Arrays:
    """The noise of a block's steps, from step `first` on. Made at once, it costs far less."""
    steps, objective = first + jnp.arange(len(sites), dtype=first.dtype), particles.objective
    noise = jax.vmap(lambda step, own: particles.noise(seed, step, 0, own))(steps, sites)
    return objective.places.M.pin(noise, objective.guide.noise_axes)


class GradientTrainer(Trainer):
    """A step takes a batch of sites, and moves all values along the gradient of the loss."""

    method = "gradient"

    def __init__(
        self,
        prob: HybridProblem,
        solver: Solver,
        particles: Particles,
        seed: Seed,
        feed: Feed,
        total: int | None = None,
    ) -> None:
        super().__init__(prob, objective := particles.objective, seed, total, sites_only=False)
        self.feed, self.per_epoch = feed, feed.shuffle.per_epoch
        guide, place, dtype = prob.model.guide, objective.places.M, prob.model.dtype
        self._q = q = objective.start(dict(prob.state.q))
        own = {s.name: s for s in guide.slots_on(None) if objective.fits(s)}
        slots: PyTree = {"g": weight_slots(prob.built.weights), "q": own}
        shared: PyTree = {"g": prob.built.weights, "q": {name: q[name] for name in own}}
        packing = Packing.of(shared, dtype, _LARGEST_PACKED)
        rows, by_row, row_units = self._rows(getattr(solver, "alg_sites", None))
        optimiser = self._optimiser(solver.alg, packing, FOR_SHARED)
        axes = WHOLE, *(slot.axes for slot in packing.large(slots))
        self.stepper = Stepper(
            particles, optimiser, axes, by_row, self.per_epoch if prob.model.window else 1
        )
        self.engine = engine_for(self.stepper, feed.sample, feed.shuffle.width)
        self._calls_python = self.hosts.size == 1 and prob.model.calls_python(feed.sample)
        self.survives_errors = self._calls_python or not prob.model.process.traceable

        inactive = {name: a for name, a in q.items() if name not in shared["q"]}
        values = guide.put(Values(None, prob.built.frozen, {}), place)
        self._constants = place.put(Constants(seed, values, _units(packing, slots), row_units))
        start = self.stepper.programs.jit(Stepper.start, self.stepper)
        carry = start(place.put(Active(packing.pack(shared), rows), self.stepper.active_axes))
        self.state = TrainState(carry, place.put(inactive), np.zeros(0, dtype), total=total)
        self._latest: tuple[int, Block] | None = None

    def _optimiser(self, alg: Alg, packing: Packing, default: tuple[float, ...]) -> Optimiser:
        if alg is None:
            return Adam(packing, *default)
        return users_optimiser(alg, packing, self.objective.programs)

    def _rows(self, alg: Alg) -> tuple[list[Array] | None, Optimiser | None, list[Array]]:
        """The sites' own values packed, their optimiser and their units, if any are active."""
        guide = self.prob.model.guide
        if not any(map(self.objective.fits, slots := guide.slots_on(SITE))):
            return None, None, []
        rows = fitted_of(self.prob).started_rows(self.hosts)
        packing = Packing.of({name: a[0] for name, a in rows.items()}, self.prob.model.dtype)
        optimiser = PerSite(self._optimiser(alg, packing, FOR_SITES))
        packed = packing.pack({name: take(a) for name, a in rows.items()})
        by_name = {slot.name: slot for slot in slots}
        return packed, optimiser, _units(packing, by_name)

    def settings(self) -> Settings:
        stepper, feed, state = self.stepper, self.feed, self.state
        optimisers = [(o.rate, o.digest) for o in (stepper.shared, stepper.rows) if o is not None]
        shares = () if feed.shares is None else (feed.shares,)
        return Settings(
            solver=(optimisers, stepper.particles.count, self.objective.name, *shares),
            # Without a default optimiser no schedule depends on the epochs.
            extensible=all(rate is None for rate, _ in optimisers),
            n_site=None if feed.repeats_sites else feed.n_site,
            n_batch=feed.shuffle.n_batch,
            n_draw=stepper.particles.count,
            width=feed.shuffle.width,
            length=feed.length,
            start=(state.carry.shared, state.inactive),
        )

    def placed(self, tree: PyTree) -> PyTree:
        return self.objective.places.M.put(tree)

    def set_carry(self, carry: Carry) -> None:
        self.state.carry = carry  # lets go of the old one, so that the devices never hold both
        self.state.carry = self.objective.places.M.put(carry, self.stepper.carry_axes(carry))

    @property
    def constants(self) -> Constants:
        values = self._constants.values._replace(q=self.state.inactive)
        return self._constants._replace(values=values)

    def make_block(self, j: int) -> Block:
        """Block `j`, with its noise made ahead where that is small."""
        block, particles = self.feed.block(j), self.stepper.particles
        if not particles.site_bytes:
            return block
        sites = block.M.batch.number
        options = step_options(self.objective.places.M.platform, len(sites) > 1)
        noise = self.stepper.programs.jit(_block_noise, particles, compiler_options=options)
        first = np.int32(j * self.feed.length)
        return block._replace(M=block.M._replace(noise=noise(self._constants.seed, first, sites)))

    def _block(self, j: int) -> Block:
        if self._latest is None or self._latest[0] != j:
            self._latest = j, self.make_block(j)
        return self._latest[1]

    def _run(self, stop: int) -> Run:
        """The steps up to `stop`, which must lie in the present block."""
        state, (j, start) = self.state, divmod(self.step, self.feed.length)
        first, decay_steps = self.step - start, max((state.total or 0) - state.decay_from, 1)
        clock = Clock(first, start, stop - first, state.decay_from, decay_steps, self.open_ended)
        goes_on = self.feed.looks_ahead and stop == first + self.feed.length != state.total
        ahead = functools.partial(self._block, j + 1) if goes_on else lambda: None
        return Run(self.constants, self._block(j), clock, ahead)

    def furthest(self) -> int:
        return (self.step // self.feed.length + 1) * self.feed.length

    def advance(self, stop: int) -> None:
        state, start, run = self.state, self.step, self._run(stop)
        if not self._calls_python:
            return self.engine.run(state, run)
        before = jax.tree.map(jnp.copy, state.carry)  # compiled code uses up the one it gets
        try:
            return self.engine.run(state, run)
        except Exception:
            state.carry, state.step = before, start
            if stop == start + 1:
                raise
        for step in range(start, stop):
            self.advance(step + 1)

    def next_arguments(self) -> tuple[Zeta, Batch, Ids]:
        constants, block, clock, _ = self._run(self.step + 1)
        zeta, batch = step_arguments(self.stepper, self.state.carry, constants, block, clock)
        numbers = np.asarray(block.M.batch.number[clock.start])
        return zeta, batch, self.prob.site_ids[numbers] if self.feed.repeats_sites else numbers

    def problem(self, carry: Carry | None = None) -> HybridProblem:
        carry, stepper, prob = carry or self.state.carry, self.stepper, self.prob
        start = Values(prob.built.weights, None, self._q)
        weights, _, q = stepper.values([np.array(a) for a in carry.shared], start)
        rows = prob.state.rows
        if stepper.rows is not None:
            packing = stepper.rows.packing
            own = packing.unpack([np.asarray(carry.table)[:, : packing.size].T])
            rows = {name: np.ascontiguousarray(np.moveaxis(a, -1, 0)) for name, a in own.items()}
        state = dataclasses.replace(prob.state, q=q, rows=rows, stage=self.objective.stage)
        return prob.with_values(weights, state)

    def faults(self, probo: HybridProblem, reason: str) -> str:
        if not (skipped := np.flatnonzero(~np.isfinite(self.state.losses)).tolist()):
            return ""
        message = f"{len(skipped):,} of {self.step:,} steps were not finite and were skipped"
        message += ", so the fit stopped at its last good state" * (reason == "non_finite")
        return f"{message}. {self.feed.explain(probo, skipped[-_STEPS_EXPLAINED:])}"

    def typical(self, probo: HybridProblem) -> HybridProblem | None:
        return self.feed.typical(probo)

    def concluded(self, carry: Carry, reason: str, converged: bool) -> HybridProblem:
        return self.problem(carry)

    def close(self) -> None:
        self.feed.close()
