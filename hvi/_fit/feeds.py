"""The batches of many steps at once, from memory, disk or a simulator, laid out for the stages."""

from __future__ import annotations

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from hvi._checks.faults import explain
from hvi._data.arrays import streams_of
from hvi._data.batch import Batch, Shuffle, site_bytes
from hvi._data.schema import Schema
from hvi._data.site_data import SiteData
from hvi._devices.hosts import Hosts
from hvi._devices.placement import BY_SITE, Place, require_room
from hvi._errors import DataWarning, require_count, warn
from hvi._jax.arrays import UNTRACEABLE, full_precision
from hvi._jax.jaxpr import Traced
from hvi._jax.programs import program
from hvi._jax.random import Stream, derive, key_of
from hvi._jax.tuning import step_options
from hvi._objective.clusters import Shares, pooled
from hvi._objective.gradient import on_one_device, trace_gradient
from hvi._objective.loss import Objective
from hvi._objective.particles import Particles
from hvi._objective.tiles import is_tiled
from hvi._problem.build import check_data
from hvi._problem.gaps import MissingDriverError, check_gaps
from hvi._problem.problem import HybridProblem, batch_size_for
from hvi._problem.weights import weights_at
from hvi._types import Array, Arrays, Count, Scalar, Seed

_BLOCK_BYTES, _MOST_STEPS = 2 << 20, 1000  # larger blocks make the allocator map fresh pages
_FEW_STEPS, _MOST_SUSPECTS = 32, 4096
# A step with fewer draws, and observations under this share of memory, is not worth compiling
# twice to learn its size.
_MANY_DRAWS, _SMALL_SHARE = 50_000, 1 / 200
Simulator = Callable[[jax.Array, int], SiteData]
_SITES_AT_ONCE = 4096  # bounds the simulator's working memory
_TYPICAL_SITES = 512
_UNUSED_STEP = np.uint32(2**32 - 1)  # no fit gets this far


class Steps(NamedTuple):
    """One stage's part of several batches, on its devices. Arrays are (step, ..., site).

    Attributes:
        noise: The steps' noise, where that was made ahead.
        pool: All sites, with sites first, where each step gathers its own by `batch.number`.
    """

    batch: Batch
    noise: Arrays | None = None
    pool: Batch | None = None

    def at(self, i: Array) -> tuple[Batch, Arrays | None]:
        """The batch and the noise at position `i`."""

        def row(a: Array) -> Array:
            return jax.lax.dynamic_index_in_dim(a, i, keepdims=False, allow_negative_indices=False)

        batch = self.batch.map(row)
        if self.pool is not None:
            own = self.pool.take(batch.number)
            batch = batch._replace(x=own.x, y=own.y, unc=own.unc, mask=own.mask)
            batch = batch._replace(tempering=own.tempering, n_window=own.n_window)
        return batch, jax.tree.map(row, self.noise)


class Block(NamedTuple):
    M: Steps
    P: Steps


class Feed(ABC):
    """A source of blocks. Block j holds the steps from `j * length` on.

    Attributes:
        n_site: The number of sites that the posterior stands for.
        shuffle: Which sites each step uses.
        length: The number of steps in a block.
        sample: A few sites like those of the steps, with sites first.
        shares: Where sites are in clusters, each one's share of its own.
        repeats_sites: Whether the sites are the problem's own, which come again every epoch.
        looks_ahead: Whether the next block is best asked for while this one's steps run.
    """

    n_site: int
    shuffle: Shuffle
    length: int
    sample: Batch
    shares: Shares | None = None
    repeats_sites = True
    looks_ahead = False

    @abstractmethod
    def block(self, j: int) -> Block:
        """Block `j`. Blocks are mostly asked for in order."""

    @abstractmethod
    def explain(self, prob: HybridProblem, steps: list[int]) -> str:
        """Say why these steps were not finite."""

    def typical(self, prob: HybridProblem) -> HybridProblem | None:
        """`prob` with training sites like those of the steps, if there are any."""
        return prob

    def close(self) -> None:  # noqa: B027
        """Stop any work in the background."""


def block_length(n_bytes: int, width: int) -> int:
    """How many steps of `width` sites, with `n_bytes` each, go in a block."""
    return int(np.clip(_BLOCK_BYTES // ((n_bytes + 12) * width), 1, _MOST_STEPS))


def require_step_room(particles: Particles, sample: Batch, width: int) -> None:
    """Refuse a step of `width` sites, like those in `sample`, that cannot fit in memory."""
    objective, model = particles.objective, particles.objective.model
    place = objective.places.P
    n_particle, n_site = particles.width // place.parts("particles"), width // place.parts("sites")
    free = place.memory() // place.sharing
    n_obs = sum(math.prod(a.shape[1:]) for a in sample.y.values())
    draw_bytes = n_particle * n_site * np.dtype(model.dtype).itemsize
    needed = draw_bytes * (2 * len(model.pars.M) + n_obs)  # zeta, its cotangent, and y
    large = n_particle * n_site >= _MANY_DRAWS or needed > _SMALL_SHARE * free
    if is_tiled(objective, sample.for_f.take(), n_particle * n_site):
        needed = draw_bytes * 2 * len(model.pars.M)
    elif large and needed <= free and model.process.traceable:
        traced = trace_gradient(on_one_device(objective), sample, n_particle, n_site)
        compiled = model.programs.get((traced.jaxpr, place.one), lambda: traced.lower().compile())
        if (sizes := compiled.memory_analysis()) is not None:
            needed = sizes.temp_size_in_bytes + 2 * sizes.output_size_in_bytes
    share = free / max(needed, 1) / 2  # leaves room for the network and the data
    chunk = int(share * particles.width)
    if chunk >= 1:
        remedy = f"Pass n_MC_chunk={chunk} to the solver, which gives the same gradient, or lower "
        remedy += "the problem's n_batch."
    else:
        remedy = f"Use n_batch={max(int(share * particles.width * width), 1)} or less"
        remedy += ", with n_MC_chunk=1." if particles.width > 1 else "."
    require_room(
        f"A step with {particles.width:,} particle(s) and {width:,} site(s) at once",
        needed * place.sharing,
        free * place.sharing,
        remedy,
    )


class _StoredFeed(Feed):
    """The batches of a problem's training data."""

    def __init__(
        self, prob: HybridProblem, particles: Particles, seed: Seed, shares: Shares | None
    ) -> None:
        self._prob, self._objective, self.shares = prob, particles.objective, shares
        self._places, self.n_site = particles.objective.places, prob.n_site
        self.shuffle = Shuffle(prob.n_site, prob.batch_size, tuple(seed.tolist()))
        self._width = self._places.padded(self.shuffle.width, "sites")
        self.sample = sample = prob.prepare(prob.require_data().load(slice(2)))
        require_step_room(particles, sample, self._width)
        self._for_all = self._places.P.put({"shared": sample.shared, "fixed": sample.fixed})
        inputs = prob.model.guide.inputs(prob.state, np.arange(prob.n_site))
        self._inputs = jax.tree.map(lambda a: np.moveaxis(a, -1, 0), inputs)
        self._bytes_M = site_bytes((sample.for_M, self._inputs)) + particles.site_bytes
        self.length = block_length(self._bytes_M + site_bytes(sample.for_P.by_site), self._width)

    def _sites(self, j: int) -> tuple[Int[np.ndarray, "step site"], Float[np.ndarray, "step site"]]:
        """A block's site numbers and weights. Padding repeats a batch's first site."""
        chosen = self.shuffle.sites(j * self.length, (j + 1) * self.length)
        if self._width > chosen.shape[1]:
            chosen = np.pad(
                chosen, ((0, 0), (0, self._width - chosen.shape[1])), constant_values=-1
            )
        weight = (used := chosen >= 0).astype(self._prob.model.dtype)
        if self._objective.scales_batch:
            weight *= self.n_site / weight.sum(axis=1, keepdims=True)
        number = np.where(used, chosen, chosen[:, :1])
        return number, weight if self.shares is None else weight * self.shares[number]

    def _prepared(self, data: SiteData, at: np.ndarray | slice) -> Batch:
        """The training sites `at` these positions, with sites first."""
        batch = self._prob.prepare(data, at=at).by_site
        batch = batch._replace(inputs=jax.tree.map(lambda a: a[at], self._inputs))
        return batch if self.shares is None else pooled(batch, self.shares[at])

    def explain(self, prob: HybridProblem, steps: list[int]) -> str:
        sites = np.concatenate([self.shuffle.sites(k, k + 1)[0] for k in reversed(steps)])
        return explain(prob, self._objective, np.unique(sites[sites >= 0][:_MOST_SUSPECTS]))


@functools.lru_cache(maxsize=32)
def _compiled_gather(place: Place, small: bool) -> Any:
    def gather(pool: Batch, index: Array) -> Batch:
        return place.pin(pool.take(index), BY_SITE)

    return jax.jit(gather, compiler_options=step_options(place.platform, small))


def _gather(place: Place, pool: Batch, index: Int[Array, "step site"]) -> Batch:
    return _compiled_gather(place, len(index) > 1)(pool, index)  # only one step can be large


class ResidentFeed(_StoredFeed):
    """Data that stay on the stages' devices, where batches are gathered."""

    looks_ahead = True

    def __init__(
        self, prob: HybridProblem, particles: Particles, seed: Seed, shares: Shares | None
    ) -> None:
        super().__init__(prob, particles, seed, shares)
        M, P = self._places.M, self._places.P
        # Long records would make blocks short, so each step then gathers stage P's arrays itself.
        self._pooled = self.length < _FEW_STEPS and P.split is None and prob.model.process.traceable
        if self._pooled:
            self.length = block_length(self._bytes_M, self._width)
        whole = self._prepared(prob.require_data(), slice(None))
        self._for_M, self._for_P = M.put(whole.for_M), P.put(whole.for_P)

    def block(self, j: int) -> Block:
        M, P = self._places.M, self._places.P
        number, weight = M.put(self._sites(j), BY_SITE)
        number_P, weight_P = (number, weight) if M == P else P.put(self._sites(j), BY_SITE)
        if M == P and not self._pooled:
            own = {name: getattr(self._for_M, name) for name in ("xM", "series", "inputs")}
            for_M = for_P = _gather(M, self._for_P._replace(**own), number)
        else:
            for_M = _gather(M, self._for_M, number)
            for_P = Batch(number=number_P) if self._pooled else _gather(P, self._for_P, number_P)
        for_P = for_P.for_P._replace(number=number_P, weight=weight_P, **self._for_all)
        pool = self._for_P if self._pooled else None
        return Block(
            Steps(for_M.for_M._replace(number=number, weight=weight)), Steps(for_P, pool=pool)
        )


class StreamedFeed(_StoredFeed):
    """Data that stay on disk or on the host. A thread reads the next block during this one.

    Of each batch, a process reads only the sites that go to its own devices.
    """

    def __init__(
        self, prob: HybridProblem, particles: Particles, seed: Seed, shares: Shares | None
    ) -> None:
        super().__init__(prob, particles, seed, shares)
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="hvi-prefetch")
        self._ahead: dict[int, Future[tuple[SiteData, Batch, Batch]]] = {}
        self._own = [place.own_sites(self._width) for place in (self._places.M, self._places.P)]

    def _read(self, j: int) -> tuple[SiteData, Batch, Batch]:
        number, weight = self._sites(j)
        at_M, at_P = self._own
        own = np.union1d(at_M, at_P)
        wanted, inverse = np.unique(number[:, own], return_inverse=True)
        index = np.zeros(number.shape, inverse.dtype)
        index[:, own] = inverse.reshape(len(number), -1)
        if len(wanted) == 1 < self.n_site:  # a lone site's drivers would count as shared
            wanted = np.append(wanted, (wanted[0] + 1) % self.n_site)
        data = self._prob.require_data().load(wanted)
        read = self._prepared(data, wanted)
        for_M = read.for_M.take(index[:, at_M])._replace(
            number=number[:, at_M], weight=weight[:, at_M]
        )
        for_P = read.for_P.take(index[:, at_P])._replace(
            number=number[:, at_P], weight=weight[:, at_P]
        )
        return data, for_M.map(np.ascontiguousarray), for_P.map(np.ascontiguousarray)

    def block(self, j: int) -> Block:
        prob, places = self._prob, self._places
        with Hosts.of(places).together():
            reading = self._ahead.pop(j, None) or self._reader.submit(self._read, j)
            data, for_M, for_P = reading.result()
            self._ahead = {j + 1: self._reader.submit(self._read, j + 1)}
            if j * self.length < self.shuffle.per_epoch and prob.require_data().on_disk:
                check_gaps(prob.model, prob.built.fixed, prob.schema.match(data))
        for_P = places.P.put_own(for_P, self._width)._replace(**self._for_all)
        return Block(Steps(places.M.put_own(for_M, self._width)), Steps(for_P))

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)


def stored_feed(
    prob: HybridProblem, particles: Particles, seed: Seed, shares: Shares | None = None
) -> Feed:
    """The feed of a problem's training data."""
    data, places = prob.require_data(), particles.objective.places
    room = min(places.M.memory(), places.P.memory()) // 4
    fits = not data.on_disk and site_bytes(data) * data.n_site <= room
    alone = Hosts.of(places).size == 1
    return (ResidentFeed if fits and alone else StreamedFeed)(prob, particles, seed, shares)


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
    """Other programs call it, so it can have no compiler options of its own."""
    return objective.programs.get((_compiled, simulate), lambda: jax.jit(simulate.__call__))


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
        batch = objective.model.prepare(data, moments[0], moments[1])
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
        tempering = weights_at(prob.built, prob.likelihood_weight, None, self.length * width)
        tempering = jax.tree.map(lambda a: a.reshape(self.length, width), tempering)
        self._for_all = {"shared": {}, "fixed": places.P.put(prob.built.fixed)}
        self._for_all["tempering"] = places.P.put(tempering, BY_SITE)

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
            self._objective.places.P.one.put(self._seed), np.uint32(int(step))
        )
        return jax.tree.map(np.asarray, data).replace()

    def block(self, j: int) -> Block:
        batch = _batches(self._objective, self._plan, *self._values, np.uint32(j * self.length))
        for_M = self._objective.places.M.put(batch.for_M, BY_SITE)
        return Block(Steps(for_M), Steps(batch.for_P._replace(**self._for_all)))

    def typical(self, prob: HybridProblem) -> HybridProblem | None:
        try:
            fresh = self._sites(self._traced(_TYPICAL_SITES), _UNUSED_STEP)
            return prob.replace(train_data=prob.schema.match(fresh))
        except MissingDriverError as error:
            warn(f"The fit has used made-up drivers of simulated sites. {error}", DataWarning)
        except ValueError:  # the fit has skipped such batches, and has said so
            pass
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
    if prob.state.rows or prob.state.structure:
        raise ValueError(
            f"{type(prob.approx).__name__} has values for each site, and a simulator never shows "
            "a site twice. Use MeanHVIApproximation or MeanScalingHVIApproximation, or store "
            "the simulated sites (hvi.write_sites) and train on those."
        )
    return simulator
