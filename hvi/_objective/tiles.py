"""Stage P on a CPU for models with long loops: tiles of draws and sites, shared among the cores.

A tile is small enough for the cache, and holds all draws of its sites, which share their drivers.
Sites of like length go together, and a tile stops soon after its last observation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from hvi._data.batch import Batch, padded, parts
from hvi._devices.threads import n_core, on_cores
from hvi._jax.loops.blocks import VECTOR
from hvi._jax.static import Static
from hvi._jax.tuning import tile_options
from hvi._model.parameters import Zeta
from hvi._model.process import Crossing
from hvi._objective.loss import Loss, Objective, ParticleWeights, process_gradient
from hvi._problem.failures import attempt
from hvi._problem.rows import cropped, n_row_of
from hvi._types import Array, PyTree

_LANES, _MOST_NUMBERS = 128, 1 << 23  # the last bounds lanes times steps
_WORTH_TILING, _JOB = 1 << 16, 1 << 19  # lanes times steps; handing out less takes too long
_SHORTEST, _WORTH_COMPILING = 64, 0.1  # a length must save that share of all rows
_ROUNDING = 1e-4


class _Job(NamedTuple):
    """The tiles that a core runs in one call."""

    draws: slice
    sites: Int[np.ndarray, " site"]
    n_row: int


class _Shape(NamedTuple):
    """The draws and sites of a tile, and the tiles of a job."""

    n_draw: int
    n_site: int
    n_tile: int

    @property
    def width(self) -> int:
        return self.n_site * self.n_tile


def is_tiled(objective: Objective, batch: Batch, n_lane: int) -> bool:
    """Whether stage P runs in tiles, for so many pairs of a draw and a site like these."""
    place = objective.places.P
    on_a_cpu = place.platform == "cpu" and place.split is None
    return on_a_cpu and objective.model.longest_loop(batch) * n_lane >= _WORTH_TILING


def _even(count: int, most: int, at_once: int = 1) -> int:
    """The size of parts, of about `most`, that get through `count` soonest so many at a time."""
    sizes = range(min(most, -(-count // at_once)), 0, -1)
    return min(sizes[: len(sizes) // 2 + 1], key=lambda size: size * -(-count // (size * at_once)))


def _shape(n_draw: int, n_site: int, n_step: int) -> _Shape:
    """A CPU's vectors are filled by the draws of one site, or where those are few, by sites."""
    lanes = int(np.clip(_MOST_NUMBERS // n_step, VECTOR, _LANES))
    draws, sites = -(-n_draw // -(-n_draw // lanes)), 1
    if draws < VECTOR:
        vectors = _even(-(-n_site // VECTOR), max(lanes // (draws * VECTOR), 1), n_core())
        sites = min(VECTOR * vectors, n_site)
    most = max(_JOB // (draws * sites * n_step), 1)
    return _Shape(draws, sites, _even(-(-n_site // sites), most, n_core()))


def _gradients(
    objective: Objective, plain: bool, zeta: Zeta, batch: Batch, weights: ParticleWeights
) -> tuple[Loss, Crossing]:
    """Arrays with sites have a first axis of tiles, and so have the results."""

    def of_tile(own: tuple[Array, Batch]) -> tuple[Loss, Crossing]:
        whole = own[1]._replace(shared=batch.shared, fixed=batch.fixed)
        return process_gradient(objective, Zeta(zeta.P, own[0]), whole, weights, None, plain)

    return jax.lax.map(of_tile, (zeta.M, batch.by_site))


class _Work:
    """The arguments of one gradient, on the host."""

    def __init__(
        self, objective: Objective, zeta: Zeta, batch: Batch, weights: ParticleWeights
    ) -> None:
        self._objective, self._process = objective, objective.model.process
        self._zeta, self._batch, self._weights = jax.tree.map(np.asarray, (zeta, batch, weights))
        self._n_draw, self._n_site = map(int, zeta.M.shape[1:])
        self._shape = _shape(self._n_draw, self._n_site, objective.model.longest_loop(batch))
        self._n_row = n_row_of(self._process, batch)

    def _arguments(self, job: _Job) -> tuple[Zeta, Batch, ParticleWeights]:
        """Every tile comes with the globals' priors, of which it counts only its share."""
        shape, batch, count = self._shape, self._batch, job.draws.stop - job.draws.start
        draws = job.draws.start + padded(count, shape.n_draw)
        sites = job.sites[padded(len(job.sites), shape.width)].reshape(shape.n_tile, -1)

        def tiled(a: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(np.moveaxis(a.take(sites, axis=-1), -2, 0))

        batch = cropped(self._process, batch, job.n_row) if job.n_row < self._n_row else batch
        batch, n_tile = batch.map(tiled), shape.n_tile * -(-self._n_site // shape.width)
        real = np.arange(shape.width).reshape(sites.shape) < len(job.sites)
        weights = np.where(np.arange(shape.n_draw) < count, self._weights[draws] / n_tile, 0)
        zeta = Zeta(self._zeta.P[:, draws], tiled(self._zeta.M).take(draws, axis=2))
        return zeta, batch._replace(weight=np.where(real, batch.weight * n_tile, 0)), weights

    def _compiled(self, plain: bool, arguments: PyTree) -> Callable[..., tuple[Loss, Crossing]]:
        objective = self._objective
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)

        def make() -> Any:
            fn = objective.programs.jit(
                _gradients, objective, plain, compiler_options=tile_options()
            )
            return fn.lower(*objective.places.P.put(arguments)).compile()

        return objective.programs.get((_gradients, objective, plain, Static(shapes)), make)

    def _may_stop_at(self, n_row: int, longest: int) -> bool:
        """Whether rows after that change nothing before it. It is tried on the `longest` site."""

        def tried() -> bool:
            job = _Job(slice(0, self._shape.n_draw), np.array([longest]), self._n_row)
            whole, short = self._arguments(job), self._arguments(job._replace(n_row=n_row))
            early = (np.arange(self._n_row) < n_row)[:, None]
            for _, batch, _ in (whole, short):
                for mask in batch.mask.values():
                    mask[:] = early[: mask.shape[1]]
            each = [self._compiled(True, a)(*a)[0].each for a in (whole, short)]
            return bool(np.allclose(each[0], each[1], _ROUNDING, 0))

        key = _Work._may_stop_at, self._objective.model, self._n_row, n_row
        return self._objective.programs.get(key, lambda: bool(attempt(tried)))

    def _lengths(self) -> Int[np.ndarray, " site"]:
        """The rows to run at each site: all, or a half, or a quarter and so on."""
        lengths = np.full(self._n_site, self._n_row)
        if self._n_row < 2 * _SHORTEST:
            return lengths
        seen = functools.reduce(np.logical_or, self._batch.mask.values())
        needed = np.where(seen.any(axis=0), self._n_row - seen[::-1].argmax(axis=0), 0)
        for halvings in range(int(math.log2(self._n_row / _SHORTEST)), 0, -1):
            n_row = -(-self._n_row >> halvings)
            short = (needed <= n_row) & (lengths == self._n_row)
            n_short = np.count_nonzero(self._batch.weight[short])  # padding is worth no program
            saves = n_short * (self._n_row - n_row) >= _WORTH_COMPILING * lengths.sum()
            if saves and n_short >= self._shape.width:
                if not self._may_stop_at(n_row, int(needed.argmax())):
                    break
                lengths[short] = n_row
        return lengths

    def _jobs(self) -> Iterator[_Job]:
        """The longest come first, so that the cores finish together."""
        lengths = self._lengths()
        order = np.argsort(-lengths, kind="stable")
        for part in parts(self._n_site, self._shape.width):
            pads = part.start and not self._batch.weight[order[part]].any()
            if pads and not len(self._zeta.P):  # otherwise it holds a share of the globals' priors
                continue
            for draws in parts(self._n_draw, self._shape.n_draw):
                yield _Job(draws, order[part], int(lengths[order[part.start]]))

    def _run(self, plain: bool, jobs: list[_Job]) -> list[tuple[Loss, Crossing]]:
        kinds = {job.n_row: job for job in jobs}
        compiled = {n: self._compiled(plain, self._arguments(job)) for n, job in kinds.items()}

        def run(job: _Job) -> tuple[Loss, Crossing]:
            return jax.tree.map(np.asarray, compiled[job.n_row](*self._arguments(job)))

        return on_cores(run, jobs)

    def results(self) -> tuple[Loss, Crossing]:
        results = self._run(True, jobs := list(self._jobs()))
        # The gradient with strong zeros is slower, and is compiled only if it is needed.
        again = [k for k, one in enumerate(results) if _wants_strong_zeros(*one)]
        for k, one in zip(again, self._run(False, [jobs[k] for k in again]), strict=True):
            results[k] = one
        return self._joined(jobs, results)

    def _joined(
        self, jobs: list[_Job], results: list[tuple[Loss, Crossing]]
    ) -> tuple[Loss, Crossing]:
        at = self._zeta, self._objective.model.inner_of(self._batch)
        zeta_bar, inner = jax.tree.map(np.zeros_like, at)
        each = np.zeros(zeta_bar.M.shape[1:], zeta_bar.M.dtype)
        for (draws, sites, _), (loss, slopes) in zip(jobs, results, strict=True):
            count = draws.stop - draws.start
            for whole, tiles in ((each, loss.each), (zeta_bar.M, slopes.zeta.M)):
                whole[..., draws, sites] = np.concatenate(tiles, -1)[..., :count, : len(sites)]
            zeta_bar.P[:, draws] += slopes.zeta.P.sum(axis=0)[:, :count]
            if slopes.inner is not None:
                jax.tree.map(
                    lambda whole, a: np.add(whole, a.sum(axis=0), whole),
                    inner.networks,
                    slopes.inner.networks,
                )
                for name, tiles in (slopes.inner.drift or {}).items():
                    inner.drift[name][: tiles.shape[1], sites] += np.concatenate(tiles, -1)[
                        :, : len(sites)
                    ]
        sums = [loss._replace(each=None) for loss, _ in results]
        loss = jax.tree.map(lambda *a: np.sum(a, dtype=float).astype(each.dtype), *sums)
        return loss._replace(each=each), Crossing(zeta_bar, inner)


def _finite(values: Any) -> bool:
    return bool(np.isfinite(values).all())


def _wants_strong_zeros(loss: Loss, slopes: Crossing) -> bool:
    """Whether a slope is not finite although its term of the loss is."""
    if np.any(
        np.isfinite(np.asarray(loss.each)) & ~np.isfinite(np.asarray(slopes.zeta.M)).all(axis=1)
    ):
        return True
    shared = jax.tree.leaves((slopes.zeta.P, slopes.inner))
    return _finite(loss.total) and not all(map(_finite, shared))


def tiled_gradient(
    objective: Objective, zeta: Zeta, batch: Batch, weights: ParticleWeights
) -> tuple[Loss, Crossing]:
    """`process_gradient`, in NumPy arrays."""
    with np.errstate(all="ignore"):
        return _Work(objective, zeta, batch, weights).results()
