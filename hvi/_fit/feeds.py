"""The batches of many steps at once, gathered and laid out for the two stages."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from hvi._data.batch import Batch, Shuffle, site_bytes
from hvi._data.site_data import SiteData
from hvi._devices.hosts import Hosts
from hvi._devices.memory import require_room
from hvi._devices.placement import BY_SITE, Place
from hvi._fit.faults import explain
from hvi._jax.tuning import step_options
from hvi._objective.gradient import on_one_device, trace_gradient
from hvi._objective.particles import Particles
from hvi._problem.gaps import check_gaps
from hvi._problem.problem import HybridProblem
from hvi._types import Array, Arrays, Seed

_BLOCK_BYTES, _MOST_STEPS = 2 << 20, 1000  # larger blocks make the allocator map fresh pages
_FEW_STEPS, _MOST_SUSPECTS = 32, 4096
# A step with fewer draws, and observations under this share of memory, is not worth compiling
# twice to learn its size.
_MANY_DRAWS, _SMALL_SHARE = 50_000, 1 / 200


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
        repeats_sites: Whether the sites are the problem's own, which come again every epoch.
        looks_ahead: Whether the next block is best asked for while this one's steps run.
    """

    n_site: int
    shuffle: Shuffle
    length: int
    sample: Batch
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
    if large and needed <= free and model.process.traceable:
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

    def __init__(self, prob: HybridProblem, particles: Particles, seed: Seed) -> None:
        self._prob, self._objective = prob, particles.objective
        self._places, self.n_site = particles.objective.places, prob.n_site
        self.shuffle = Shuffle(prob.n_site, prob.batch_size, tuple(seed.tolist()))
        self._width = self._places.padded(self.shuffle.width, "sites")
        self.sample = sample = prob.prepare(prob.require_data().load(slice(2)))
        require_step_room(particles, sample, self._width)
        self._for_all = self._places.P.put({"shared": sample.shared, "fixed": sample.fixed})
        self._bytes_M = site_bytes(sample.xM) + particles.site_bytes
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
        return np.where(used, chosen, chosen[:, :1]), weight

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

    def __init__(self, prob: HybridProblem, particles: Particles, seed: Seed) -> None:
        super().__init__(prob, particles, seed)
        M, P = self._places.M, self._places.P
        # Long records would make blocks short, so each step then gathers stage P's arrays itself.
        self._pooled = self.length < _FEW_STEPS and P.split is None and prob.model.process.traceable
        if self._pooled:
            self.length = block_length(self._bytes_M, self._width)
        whole = prob.prepare(prob.require_data()).by_site
        self._for_M, self._for_P = M.put(whole.for_M), P.put(whole.for_P)

    def block(self, j: int) -> Block:
        M, P = self._places.M, self._places.P
        number, weight = M.put(self._sites(j), BY_SITE)
        number_P, weight_P = (number, weight) if M == P else P.put(self._sites(j), BY_SITE)
        if M == P and not self._pooled:
            for_M = for_P = _gather(M, self._for_P._replace(xM=self._for_M.xM), number)
        else:
            for_M = _gather(M, self._for_M, number)
            for_P = Batch(number=number_P) if self._pooled else _gather(P, self._for_P, number_P)
        for_P = for_P.for_P._replace(weight=weight_P, **self._for_all)
        pool = self._for_P if self._pooled else None
        return Block(Steps(Batch(for_M.xM, number, weight=weight)), Steps(for_P, pool=pool))


class StreamedFeed(_StoredFeed):
    """Data that stay on disk or on the host. A thread reads the next block during this one.

    Of each batch, a process reads only the sites that go to its own devices.
    """

    def __init__(self, prob: HybridProblem, particles: Particles, seed: Seed) -> None:
        super().__init__(prob, particles, seed)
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
        read = self._prob.prepare(data).by_site
        for_M = read.for_M.take(index[:, at_M])._replace(
            number=number[:, at_M], weight=weight[:, at_M]
        )
        for_P = read.for_P.take(index[:, at_P])._replace(weight=weight[:, at_P])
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


def stored_feed(prob: HybridProblem, particles: Particles, seed: Seed) -> Feed:
    """The feed of a problem's training data."""
    data, places = prob.require_data(), particles.objective.places
    room = min(places.M.memory(), places.P.memory()) // 4
    fits = not data.on_disk and site_bytes(data) * data.n_site <= room
    alone = Hosts.of(places).size == 1
    return (ResidentFeed if fits and alone else StreamedFeed)(prob, particles, seed)
