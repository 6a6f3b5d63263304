"""Doing some work at many sites, a chunk at a time, where the process model runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

import jax
import numpy as np

from hvi._data.batch import gathered, padded
from hvi._devices.placement import Place, Places
from hvi._devices.threads import n_core, side_by_side
from hvi._fit.messages.likelihoods import ChunkLikelihood, Likelihoods, Setting, Sites
from hvi._jax.programs import Programs
from hvi._jax.settings import is_out_of_memory
from hvi._jax.tuning import tile_options
from hvi._sites.settings import Space
from hvi._sites.work import Backend, LogLikelihood
from hvi._types import PyTree

T = TypeVar("T")
# Sites times coordinates. With fewer, compiling the kernels takes longer than it saves.
_WORTH_COMPILING = 40_000
_WORTH_PADDING = 1 / 8  # of a chunk; NumPy is done with fewer sites before a kernel is with all


@dataclass(frozen=True)
class CompiledBackend(Backend):
    """Runs kernels as JAX programs in float64, at `place`."""

    programs: Programs
    place: Place

    def padded(self, n_site: int, width: int) -> int:
        return width

    def __call__(self, kernel: Callable[..., T], *arguments: object) -> T:
        options = tile_options() if self.place.platform == "cpu" else {}
        compiled = self.programs.jit(kernel, self.space, compiler_options=options)
        with (
            jax.enable_x64(),
            jax.default_device(self.place.devices[0]),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            return compiled(*arguments)


def backend_for(space: Space, programs: Programs, places: Places, n_site: int) -> Backend:
    """NumPy for a small fit, and JAX on the process model's device for any other."""
    if n_site * len(space) < _WORTH_COMPILING:
        return Backend(space)
    return CompiledBackend(space, programs, places.P.one)


class Amendment(Protocol):
    """A change to the log likelihood of each chunk."""

    def __call__(self, log_likelihood: LogLikelihood) -> LogLikelihood: ...


@dataclass(frozen=True)
class Chunk:
    """What the work at a chunk is handed.

    Attributes:
        source: The process model's own likelihood, which knows the sites.
        log_likelihood: The same with all amendments.
    """

    run: Backend
    source: ChunkLikelihood
    log_likelihood: LogLikelihood


def at_sites(tree: T, sites: Sites) -> T:
    """Those sites' part of arrays whose last axis is the sites. It may be a view."""
    if len(sites) and np.all(np.diff(sites) == 1):
        return jax.tree.map(lambda a: a[..., sites[0] : sites[-1] + 1], tree)
    return jax.tree.map(lambda a: gathered(a, sites), tree)


def with_sites(tree: T, sites: Sites, new: T) -> T:
    """A copy that has `new` at those sites, which are in order."""

    def replaced(old: np.ndarray, part: np.ndarray) -> np.ndarray:
        if len(sites) == old.shape[-1]:
            return part
        whole = old.copy()
        whole[..., sites] = part
        return whole

    return jax.tree.map(replaced, tree, new)


@dataclass(frozen=True)
class Workers:
    likelihoods: Likelihoods
    backend: Backend
    amendments: tuple[Amendment, ...] = ()

    def chunk(self, sites: Sites, setting: Setting) -> Chunk:
        """For at most one chunk's sites."""
        backend = self.backend
        if len(sites) < _WORTH_PADDING * self.likelihoods.width:
            backend = Backend(backend.space)
        n_column = backend.padded(len(sites), self.likelihoods.width)
        source = self.likelihoods.of(sites, setting, n_column)
        log_likelihood: LogLikelihood = source
        for amend in self.amendments:
            log_likelihood = amend(log_likelihood)
        return Chunk(backend, source, log_likelihood)

    def each(
        self, work: Callable[..., T], sites: Sites, setting: Setting, *arguments: PyTree
    ) -> Iterable[tuple[Sites, T]]:
        """`work(chunk, *arguments)` for each chunk, with which of `sites` it was for.

        The arguments' last axis runs over `sites`, and the work gets its own part, padded.
        Every process gets the results of all.
        """
        return self.likelihoods.hosts.pooled(lambda: self._own(work, sites, setting, arguments))

    def _own(
        self, work: Callable[..., T], sites: Sites, setting: Setting, arguments: PyTree
    ) -> Iterator[tuple[Sites, T]]:
        """This process's part. Where memory runs out, the rest is done in narrower chunks."""

        def of(job: tuple[Sites, Chunk]) -> T:
            members, chunk = job
            index = members[padded(len(members), len(chunk.source.identities))]
            return jax.device_get(work(chunk, *at_sites(arguments, index)))

        n_thread = 1 if self.likelihoods.is_threaded else n_core()
        is_left = self.likelihoods.owns(sites)
        while is_left.any():
            left = np.flatnonzero(is_left)
            chunks = (left[members] for members in self.likelihoods.chunks(sites[left]))
            jobs = ((members, self.chunk(sites[members], setting)) for members in chunks)
            try:
                for (members, _), result in side_by_side(of, jobs, n_thread):
                    is_left[members] = False
                    yield members, result
            except Exception as error:
                if not (is_out_of_memory(error) and self.likelihoods.narrowed()):
                    raise

    def map(self, work: Callable[..., T], sites: Sites, setting: Setting, *arguments: PyTree) -> T:
        """The same, with the results joined along their last axis."""
        whole: PyTree = None
        for members, result in self.each(work, sites, setting, *arguments):
            if whole is None:
                whole = jax.tree.map(
                    lambda a: np.empty((*a.shape[:-1], len(sites)), a.dtype), result
                )
            for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(result), strict=True):
                target[..., members] = part[..., : len(members)]
        return whole
