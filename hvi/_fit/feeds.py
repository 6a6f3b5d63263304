"""The batches of many steps at once, gathered and laid out for the two stages."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from hvi._data.arrays import namespace
from hvi._data.batching import Batches
from hvi._data.site_data import SiteData
from hvi._devices.hosts import Team
from hvi._devices.place import BY_SITE, Place
from hvi._devices.tuning import step_options
from hvi._fit.probe import require_step_room
from hvi._objective.particles import Particles
from hvi._problem.gaps import check_gaps
from hvi._problem.problem import HybridProblem

_BLOCK_BYTES, _MOST_STEPS = 2 << 20, 1000  # larger blocks make the allocator map fresh pages
_FEW_STEPS = 32


class ForM(NamedTuple):
    """Stage M's part of a batch. `site` numbers the sites; one that only pads has weight 0.

    `eps` is the batch's noise, where that was made ahead.
    """

    xM: Any
    site: Any
    weight: Any
    eps: Any = None


class ForP(NamedTuple):
    """Stage P's part of a batch. `sites` are `Sites`, which a block may hold `Pooled`."""

    sites: Any
    weight: Any


class Pooled(NamedTuple):
    """In a block, arrays that each step gathers for itself: all sites, and `site` (step, site)."""

    arrays: Any
    site: Any


class Block(NamedTuple):
    """Several batches, each part on its stage's devices. Arrays are (step, ..., site)."""

    M: ForM
    P: ForP


class Feed(Protocol):
    """A source of blocks. Block j holds the steps from `j * length` on.

    Attributes:
        batches: Which sites each step uses.
        length: The number of steps in a block.
        shared: The drivers that all sites share.
    """

    batches: Batches
    length: int
    shared: dict[str, Any]

    def block(self, j: int) -> Block:
        """Block `j`. Blocks are mostly asked for in order."""

    def close(self) -> None:
        """Stop any work in the background."""


def gather(pool: Any, index: Any) -> Any:
    """The rows `index` (step, site) of sites-first arrays, as (step, ..., site)."""

    def rows(a: Any) -> Any:
        if namespace(a) is np:
            return np.moveaxis(a[index], 1, -1)
        return jax.numpy.moveaxis(a.at[index].get(mode="promise_in_bounds"), 1, -1)

    return jax.tree.map(rows, pool)


def at_step(block: Any, i: Any) -> Any:
    """The batch at position `i` of a block, or of a part of one."""

    def taken(a: Any) -> Any:
        if isinstance(a, Pooled):
            return jax.tree.map(lambda rows: rows[0], gather(a.arrays, taken(a.site)[None]))
        return jax.lax.dynamic_index_in_dim(a, i, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(taken, block, is_leaf=lambda node: isinstance(node, Pooled))


@functools.lru_cache(maxsize=32)
def _compiled_gather(place: Place, small: bool) -> Any:
    return jax.jit(
        lambda pool, index: place.pin(gather(pool, index), BY_SITE),
        compiler_options=step_options(place, small),
    )


def _gather_on(place: Place, pool: Any, index: Any) -> Any:
    return _compiled_gather(place, len(index) > 1)(pool, index)  # only one step can be large


def site_bytes(tree: Any) -> int:
    """The bytes that one site takes in sites-first arrays."""
    return sum(a.dtype.itemsize * int(np.prod(a.shape[1:])) for a in jax.tree.leaves(tree))


def block_length(n_bytes: int, width: int) -> int:
    """How many steps of `width` sites, with `n_bytes` each, go in a block."""
    return int(np.clip(_BLOCK_BYTES // ((n_bytes + 12) * width), 1, _MOST_STEPS))


def weighted_sites(
    chosen: np.ndarray, width: int, n_site: int | None, dtype: str
) -> tuple[np.ndarray, np.ndarray]:
    """Site numbers and weights (step, width), from batches that -1 pads.

    A batch's weights sum to `n_site`, or for None are 1. Padding repeats its first site.
    """
    if width > chosen.shape[1]:
        chosen = np.pad(chosen, ((0, 0), (0, width - chosen.shape[1])), constant_values=-1)
    used = chosen >= 0
    weight = used.astype(dtype)
    if n_site is not None:
        weight *= n_site / weight.sum(axis=1, keepdims=True)
    return np.where(used, chosen, chosen[:, :1]), weight


class _Layout:
    """What the feeds of stored data share: the batches, their weights and their places."""

    def __init__(self, prob: HybridProblem, particles: Particles, batches: Batches) -> None:
        places, scaled = particles.objective.places, particles.objective.kind != "julia"
        self.places, self.batches, self._dtype = places, batches, prob.model.dtype
        self.width = places.padded(batches.width, "sites")
        self._n_site, self._on_host = batches.n_site if scaled else None, prob.model.on_host
        sample = prob.prepare(prob.require_data().load(slice(2)))
        require_step_room(prob, particles, sample, self.width)
        self.shared = sample.shared
        self._bytes_M = site_bytes(sample.xM) + particles.site_bytes
        self.length = block_length(self._bytes_M + site_bytes(sample.sites), self.width)

    def pool_long_records(self) -> bool:
        """Leave stage P's arrays out of the blocks if they make those short, and say so."""
        if self.length >= _FEW_STEPS or self.places.P.split is not None or self._on_host:
            return False
        self.length = block_length(self._bytes_M, self.width)
        return True

    def sites(self, j: int) -> tuple[np.ndarray, np.ndarray]:
        chosen = self.batches.sites(j * self.length, (j + 1) * self.length)
        return weighted_sites(chosen, self.width, self._n_site, self._dtype)


class ResidentFeed:
    """Data that stay on the stages' devices, where batches are gathered."""

    def __init__(self, prob: HybridProblem, layout: _Layout) -> None:
        self._layout, places, self._pooled = layout, layout.places, layout.pool_long_records()
        self.batches, self.length, self.shared = layout.batches, layout.length, layout.shared
        whole = prob.prepare(prob.require_data())
        self._xM, self._sites = places.M.put(whole.xM), places.P.put(whole.sites)

    def block(self, j: int) -> Block:
        M, P = self._layout.places.M, self._layout.places.P
        on_M = M.put(self._layout.sites(j), BY_SITE)
        if M == P and not self._pooled:
            xM, sites = _gather_on(M, (self._xM, self._sites), on_M[0])
            return Block(ForM(xM, *on_M), ForP(sites, on_M[1]))
        site, weight = on_M if M == P else P.put(self._layout.sites(j), BY_SITE)
        sites = Pooled(self._sites, site) if self._pooled else _gather_on(P, self._sites, site)
        return Block(ForM(_gather_on(M, self._xM, on_M[0]), *on_M), ForP(sites, weight))

    def close(self) -> None:
        """Nothing runs in the background."""


class StreamedFeed:
    """Data that stay on disk or on the host. A thread reads the next block during this one.

    Of each batch, a process reads only the sites that go to its own devices.
    """

    def __init__(self, prob: HybridProblem, layout: _Layout) -> None:
        self._prob, self._layout = prob, layout
        self.batches, self.length, self.shared = layout.batches, layout.length, layout.shared
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="hvi-prefetch")
        self._ahead: dict[int, Future[tuple[SiteData, Block]]] = {}
        self._own = [place.own_sites(layout.width) for place in (layout.places.M, layout.places.P)]

    def _read(self, j: int) -> tuple[SiteData, Block]:
        site, weight = self._layout.sites(j)
        for_M, for_P = self._own
        own = np.union1d(for_M, for_P)
        wanted, found = np.unique(site[:, own], return_inverse=True)
        index = np.zeros(site.shape, found.dtype)
        index[:, own] = found.reshape(len(site), -1)
        if len(wanted) == 1 < self._prob.n_site:  # a lone site's drivers would count as shared
            wanted = np.append(wanted, (wanted[0] + 1) % self._prob.n_site)
        data = self._prob.require_data().load(wanted)
        read = self._prob.prepare(data)
        block = Block(
            ForM(gather(read.xM, index[:, for_M]), site[:, for_M], weight[:, for_M]),
            ForP(gather(read.sites, index[:, for_P]), weight[:, for_P]),
        )
        return data, jax.tree.map(np.ascontiguousarray, block)

    def block(self, j: int) -> Block:
        prob, places, width = self._prob, self._layout.places, self._layout.width
        with Team.of(places).together():
            data, block = (self._ahead.pop(j, None) or self._reader.submit(self._read, j)).result()
            self._ahead = {j + 1: self._reader.submit(self._read, j + 1)}
            if j * self.length < self.batches.per_epoch and prob.require_data().on_disk:
                check_gaps(prob.model, prob.built.fixed, prob.schema.match(data))
        return Block(places.M.put_own(block.M, width), places.P.put_own(block.P, width))

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)


def stored_feed(prob: HybridProblem, particles: Particles, words: Any) -> Feed:
    """The feed of a problem's training data."""
    data, places = prob.require_data(), particles.objective.places
    batches = Batches(data.n_site, prob.batch_size, tuple(words.tolist()))
    layout = _Layout(prob, particles, batches)
    room = min(places.M.memory(), places.P.memory()) // 4
    fits = not data.on_disk and site_bytes(data) * data.n_site <= room
    alone = Team.of(places).size == 1
    return ResidentFeed(prob, layout) if fits and alone else StreamedFeed(prob, layout)
