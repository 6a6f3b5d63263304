"""Training on fresh sites from a simulator, which runs compiled on stage P's devices."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.arrays import streams_of
from hvi._data.batch import Batch, Shuffle, prepare, site_bytes
from hvi._data.schema import Schema
from hvi._data.site_data import SiteData
from hvi._devices.placement import BY_SITE
from hvi._errors import require_count
from hvi._fit.faults import explain
from hvi._fit.feeds import Block, Feed, Steps, block_length, require_step_room
from hvi._jax.arrays import UNTRACEABLE, full_precision
from hvi._jax.jaxpr import Traced
from hvi._jax.random import Stream, derive, key_of
from hvi._jax.static import program
from hvi._objective.loss import Objective
from hvi._objective.particles import Particles
from hvi._problem.build import check_data
from hvi._problem.problem import HybridProblem, batch_size_for
from hvi._types import Array, Count, Scalar, Seed

Simulator = Callable[[jax.Array, int], SiteData]
_SITES_AT_ONCE = 4096  # bounds the simulator's working memory
_TYPICAL_SITES = 512
_UNUSED_STEP = np.uint32(2**32 - 1)  # no fit gets this far


@dataclass
class _FreshSites(Shuffle):
    """Batches in which no site comes twice. `n_site` is that of one batch.

    `seed` shuffles nothing; processes compare it, to see that they run the same fit.
    """

    steps_per_epoch: int = 1

    @property
    def per_epoch(self) -> int:
        return self.steps_per_epoch

    @property
    def width(self) -> int:
        return self.n_batch

    def sites(self, start: int, stop: int) -> np.ndarray:
        """All are -1, since no site can be followed from step to step."""
        return np.full((stop - start, 1), -1, np.int32)


def _simulate(simulator: Simulator, n: int, seed: Seed, step: Array) -> SiteData:
    """The sites of one step."""
    with full_precision():
        data = simulator(key_of(derive(seed, Stream.SIMULATOR, step)), n)
    if not isinstance(data, SiteData):
        raise TypeError(f"simulator must return an hvi.SiteData, not {type(data).__name__}.")
    if data.n_site != n or data.y_o is None or data.on_disk:
        raise ValueError(
            f"simulator(key, {n}) returned {data}. It must return exactly n sites in memory, "
            "with observations y_o."
        )
    return data


@dataclass(frozen=True)
class _Plan:
    """All that the compiled block depends on, apart from arrays. `layout` stands for `schema`."""

    simulate: Traced
    n_batch: int
    width: int
    length: int
    at_once: int
    layout: str
    schema: Schema = field(compare=False)


def _compiled(objective: Objective, simulate: Traced) -> Callable[[Seed, Count], SiteData]:
    return objective.programs.jit(Traced.__call__, simulate)


def _malformed(data: SiteData) -> Array:
    """Whether a batch has a fault that preparing it would hide."""
    faults = [jnp.isnan(data.xM).any()] if data.xM is not None and not data.impute else []
    for name, y in streams_of(data.y_o).items():
        unc = streams_of(data.y_unc).get(name)
        if unc is not None and unc.shape == y.shape:
            faults.append((~jnp.isnan(y) & ~jnp.isfinite(unc)).any())
    return functools.reduce(jnp.logical_or, faults, jnp.asarray(False))


@program(2)
def _batches(
    objective: Objective,
    plan: _Plan,
    seed: Seed,
    moments: list[Array],
    weight: Scalar,
    first: Array,
) -> Batch:
    """The batches from step `first` on, all on stage P's devices."""
    number, place = np.arange(plan.width, dtype=np.int32), objective.places.P
    number[plan.n_batch :] = 0

    def laid_out(a: Array) -> Array:
        full = jnp.broadcast_to(a, (plan.n_batch, *a.shape[1:]))
        return jnp.moveaxis(full[number] if plan.width > plan.n_batch else full, 0, -1)

    def one_step(step: Array) -> Batch:
        data = plan.schema.match(_compiled(objective, plan.simulate)(seed, step))
        batch = prepare(data, moments[0], moments[1], objective.model.dtype)
        # A driver that a batch's sites share may still change from step to step.
        x = batch.x | {name: a[None] for name, a in batch.shared.items()}
        counted = jnp.where(np.arange(plan.width) < plan.n_batch, weight, 0)
        counted = jnp.where(_malformed(data), jnp.nan, counted)  # so that the step is skipped
        batch = batch.by_site._replace(x=x).map(laid_out)
        return place.pin(batch._replace(number=number, weight=counted), BY_SITE)

    steps = first + jnp.arange(plan.length, dtype=first.dtype)
    grouped = jax.lax.map(jax.vmap(one_step), steps.reshape(-1, plan.at_once))
    return place.pin(grouped.map(lambda a: a.reshape(plan.length, *a.shape[2:])), BY_SITE)


class OnlineFeed(Feed):
    """Fresh sites at every step. A step's batch is a function of the key and the step alone."""

    repeats_sites = False

    def __init__(
        self,
        prob: HybridProblem,
        particles: Particles,
        seed: Seed,
        simulator: Simulator | None,
        n_site: int | None,
    ) -> None:
        self._simulator = _checked(prob, simulator, n_site)
        self._objective, self._seed = particles.objective, seed
        self.n_site, places = require_count("n_site", n_site), particles.objective.places
        n_batch = batch_size_for(prob.n_batch, self.n_site)
        marks, per_epoch = (*seed.tolist(), self.n_site), -(-self.n_site // n_batch)
        self.shuffle = _FreshSites(n_batch, n_batch, marks, None, per_epoch)
        simulate, first = self._checked_first(prob)
        self.sample = sample = prob.prepare(first)
        n_bytes = site_bytes(sample.by_site) + sum(a.nbytes for a in sample.shared.values())
        width = places.padded(n_batch, "sites")
        require_step_room(particles, sample, width)
        most = block_length(n_bytes + particles.site_bytes, width)
        at_once = int(np.clip(_SITES_AT_ONCE // n_batch, 1, most))
        self.length = most - most % at_once
        dtype, schema = prob.model.dtype, dataclasses.replace(prob.schema, y_unc={})
        self._plan = _Plan(simulate, n_batch, width, self.length, at_once, repr(schema), schema)
        weight = self.n_site / n_batch if self._objective.scales_batch else 1
        kind = np.result_type(dtype if first.xM is None else first.xM.dtype, np.float32)
        moments = [np.asarray(a, kind)[None] for a in (prob.state.x_mean, prob.state.x_sd)]
        self._values = places.P.put((seed, moments, np.asarray(weight, dtype)))
        self._fixed = places.P.put(prob.built.fixed)

    def _traced(self, n: int) -> Traced:
        """The simulator as it computes now, for `n` sites."""
        return Traced(functools.partial(_simulate, self._simulator, n), self._seed, _UNUSED_STEP)

    def _checked_first(self, prob: HybridProblem) -> tuple[Traced, SiteData]:
        """The simulator and its first batch, after all the checks that stored data get."""
        try:
            simulate = self._traced(self.shuffle.n_batch)
            first = self._sites(simulate, 0)
            check_data(prob.built, first)
        except UNTRACEABLE as error:
            raise TypeError(
                "JAX cannot trace the simulator. Use jax.random and jax.numpy in it. One that "
                "must stay as it is can write its sites with hvi.write_sites, to train from disk."
            ) from error
        except ValueError as error:
            raise ValueError(f"The simulator's first batch cannot be used. {error}") from error
        return simulate, first

    def _sites(self, simulate: Traced, step: Count) -> SiteData:
        """A step's batch on the host, checked as any `SiteData` is."""
        data = _compiled(self._objective, simulate)(
            self._objective.places.P.one.put(self._seed), np.uint32(step)
        )
        return jax.tree.map(np.asarray, data).replace()

    def block(self, j: int) -> Block:
        batch = _batches(self._objective, self._plan, *self._values, np.uint32(j * self.length))
        for_M = self._objective.places.M.put(batch.for_M, BY_SITE)
        return Block(Steps(for_M), Steps(batch.for_P._replace(shared={}, fixed=self._fixed)))

    def typical(self, prob: HybridProblem) -> HybridProblem | None:
        try:
            fresh = self._sites(self._traced(_TYPICAL_SITES), _UNUSED_STEP)
            return prob.replace(train_data=prob.schema.match(fresh))
        except ValueError:  # the fit has skipped such batches, and has said so
            return None

    def explain(self, prob: HybridProblem, steps: list[int]) -> str:
        where = f"The last was step {steps[-1]:,}, whose simulated sites count from 0. "
        try:
            last = self._sites(self._plan.simulate, steps[-1])
            prob = prob.replace(train_data=prob.schema.match(last))
        except ValueError as error:
            return f"{where}{error}"
        return where + explain(prob, self._objective, np.arange(prob.n_site))


def _checked(prob: HybridProblem, simulator: Simulator | None, n_site: int | None) -> Simulator:
    if simulator is None:
        raise ValueError("n_site goes with simulator=. Stored data have their own number of sites.")
    if not callable(simulator):
        raise TypeError(f"simulator must be a function (key, n) -> SiteData, got {simulator!r}.")
    if n_site is None:
        raise ValueError(
            "A simulator needs n_site, the number of sites that the posterior stands for. It "
            "weighs the likelihood against the globals' priors, and sets the length of an epoch."
        )
    if prob.state.rows:
        raise ValueError(
            f"{type(prob.approx).__name__} has values for each site, and a simulator never shows "
            "a site twice. Use MeanHVIApproximation or MeanScalingHVIApproximation, or store "
            "the simulated sites (hvi.write_sites) and train on those."
        )
    return simulator
