"""Stage P for the sites' work: each site's log likelihood and gradient, at points of its own."""

from __future__ import annotations

import dataclasses
import functools
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Int, UInt32

from hvi._data.arrays import Ids
from hvi._data.batch import BATCH_AXES, Batch, Inner, padded, parts, site_bytes
from hvi._devices.placement import BY_PARTICLE, BY_SITE, Places, fetch, host
from hvi._fit.messages.inner import InnerNetworks, Weights
from hvi._model.parameters import ZETA_AXES, Layout, Parameters, Zeta
from hvi._objective.gradient import cotangent
from hvi._objective.loss import Objective
from hvi._objective.tiles import is_tiled
from hvi._predict.selection import select
from hvi._problem.failures import attempt
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem
from hvi._sites.settings import Space
from hvi._sites.work import Evaluation, Points

Sites: TypeAlias = Int[np.ndarray, " site"]
_BYTES_AT_ONCE = 16 << 20  # of a chunk's data, as the process model holds them
_WIDTHS = (8, 4096)  # of a chunk; a wider one's arrays leave the processor's cache
_MEMORY_SHARE = 8  # data stay in a memory if they take at most one of so many parts of it
_MOST_TURNS = 1 << 24  # so that a number and a count of visits add up within 32 bits
_FEW_CHUNKS = 8
_KEPT_PASSES = 2  # so many passes' chunks stay in memory: the regular ones, and some others


def _all_by_site(model: Model) -> Model:
    """The same model with the globals as site parameters, so that each site has its own slope."""
    pars = Parameters(Layout(()), model.pars.both, ())
    return dataclasses.replace(model, guide=dataclasses.replace(model.guide, pars=pars))


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a likelihood depends on beside the parameters.

    Attributes:
        weights: Each site's likelihood weight, where the fit derives them.
        inner: The weights of the networks inside the process model.
        turn: Which of its windows each site takes, if the problem has windows.
    """

    weights: Float[np.ndarray, " site"] | None
    inner: Weights
    turn: int


@dataclasses.dataclass
class ChunkLikelihood:
    """The `LogLikelihood` of a chunk of sites, whose last one is repeated as padding.

    Attributes:
        for_M: What the inner networks read there, if there are any.
        counts: Each site's observations, times the weight that they have.
        slopes: After a call, the inner networks' cotangent as a mean over its points.
    """

    _owner: Likelihoods
    _batch: Batch
    _ids: Ids
    identities: UInt32[np.ndarray, " site"]
    counts: Float[np.ndarray, " site"]
    for_M: Batch | None
    slopes: Inner | None = None

    def __call__(self, u: Points) -> Evaluation:
        found, self.slopes = self._owner.evaluate(self._batch, self._ids, u)
        return found

    def explore(self, u: Points) -> Evaluation:
        try:
            return self(u)
        except MemoryError:
            raise
        except Exception:
            u = np.asarray(u)
            each = [attempt(functools.partial(self, u[:, [k]])) for k in range(u.shape[1])]
            if None not in each:
                raise  # no point is at fault
        value = np.full(u.shape[1:], np.nan, u.dtype)
        gradient = np.zeros_like(u)
        for k, found in enumerate(each):
            if found is not None:
                value[k] = found.value[0]
                gradient[:, k] = found.gradient[:, 0]
        return Evaluation(u, value, gradient)


class Likelihoods:
    """Runs a problem's process model and likelihood, a chunk of sites and of points at a time.

    Sites are counted in the `order` of their ids, so that a fit does not depend on the data's own.

    Attributes:
        width: The sites in a chunk, with any padding that a mesh needs.
        is_threaded: Whether one call keeps all cores or devices busy, or must be the only one.
        failure: What the model was running on when it last raised an error, and the sites' ids.
    """

    def __init__(self, prob: HybridProblem, places: Places, space: Space, n_point: int, most_sites: int) -> None:
        model = prob.model
        data = prob.require_data()
        by_site = model.programs.get(_all_by_site, lambda: _all_by_site(model))
        self.objective = Objective(by_site, places)
        self.inner = InnerNetworks(model, places.M.one)
        self.order = np.argsort(prob.site_ids, kind="stable")
        self.failure: tuple[Zeta, Batch, Ids]
        self._prob = prob
        self._n_point = places.padded(n_point, "particles")
        sample = prob.prepare(data.load(slice(2)))
        n_bytes = site_bytes(sample.for_P.by_site)
        tiled = is_tiled(self.objective, sample.for_f.take(), n_point * prob.n_site)
        in_cache = np.clip(_BYTES_AT_ONCE // (n_bytes * (1 if tiled else n_point) + 1), *_WIDTHS)

        def working_bytes() -> int:
            of_a_point = n_bytes + model.run_bytes(sample.for_f.take())
            return n_point * of_a_point + space.site_bytes

        most = prob.n_batch or places.P.sites_at_once(int(in_cache), working_bytes)
        most = min(most, most_sites)
        self.width = places.padded(-(-most_sites // -(-most_sites // most)), "sites")
        alone = data.on_disk or places.P.split or not model.process.traceable
        self.is_threaded = bool(tiled or alone or places.P.platform != "cpu")
        resident = not data.on_disk and n_bytes * prob.n_site <= host().memory() // _MEMORY_SHARE
        read = _Reader(prob, places, self.width, resident)
        n_chunk = -(-prob.n_site // most_sites) * -(-most_sites // self.width)
        stays = resident and n_bytes * prob.n_site <= places.P.memory() // _MEMORY_SHARE
        # In main memory, many chunks are quicker to gather again than worth a second copy.
        kept = 1 if host() == places.P and n_chunk > _FEW_CHUNKS else n_chunk
        self._batch = functools.lru_cache(_KEPT_PASSES * kept * stays)(read)

    def chunks(self, sites: Sites) -> list[Int[np.ndarray, " site"]]:
        """Which of `sites` go together. A store is read fastest in its own order."""
        stored = np.argsort(self.order[sites], kind="stable")
        return [stored[part] for part in parts(len(sites), self.width)]

    def of(self, sites: Sites, setting: Setting) -> ChunkLikelihood:
        """That of one chunk."""
        model = self._prob.model
        place = self.objective.places.P
        positions = self.order[sites]
        index = padded(len(sites), self.width)
        batch, identities, counts = self._batch(positions.tobytes())
        if setting.weights is not None:
            weights = setting.weights[sites[index]].astype(model.dtype)
            counts = counts * weights
            batch = batch._replace(
                tempering=weights if model.window else place.put(weights, BY_SITE)
            )
        for_M = batch.for_M if setting.inner else None
        for_P = batch.for_P
        if model.window:
            for_M = for_M and model.window.for_M(for_M, setting.turn)
            for_P = model.window.for_P(model.process, for_P, setting.turn)
        if for_M is not None:
            for_M = Batch(for_M.xM, series=for_M.series, weight=for_M.weight)
            for_P = for_P.with_inner(fetch(self.inner.at(setting.inner, for_M)))
        if model.window or setting.inner:
            for_P = place.put(for_P, BATCH_AXES)
        ids = self._prob.site_ids[positions[index]]
        return ChunkLikelihood(self, for_P, ids, identities, counts, for_M)

    def evaluate(self, batch: Batch, ids: Ids, u: Points) -> tuple[Evaluation, Inner | None]:
        """With the inner networks' cotangent. The results stay where `u` is."""
        place = self.objective.places.P
        on_device = isinstance(u, jax.Array) and place.split is None and place != host()
        if not on_device:
            u = np.asarray(u)
        no_globals = np.zeros((0, self._n_point), u.dtype)
        values = []
        gradients = []
        inner = []
        for part in parts(u.shape[1], self._n_point):
            count = part.stop - part.start
            some = u[:, part]
            if count < self._n_point:
                some = some[:, padded(count, self._n_point)]
            zeta = place.passed(Zeta(no_globals, some), ZETA_AXES)
            weights = place.passed((np.arange(self._n_point) < count).astype(u.dtype), BY_PARTICLE)
            try:
                loss, slopes = jax.block_until_ready(
                    cotangent(self.objective, zeta, batch, weights)
                )
            except Exception:
                self.failure = zeta, batch, ids
                raise
            results = loss.each, slopes.zeta.M
            value, gradient = results if on_device else fetch(results)
            values.append(value[:count])
            gradients.append(gradient[:, :count])
            inner.append(fetch(slopes.inner))
        xp = jax.numpy if on_device else np
        found = Evaluation(u, -xp.concatenate(values), -xp.concatenate(gradients, axis=1))
        return found, jax.tree.map(lambda *a: sum(a) / u.shape[1], *inner)


class _Reader:
    """Reads chunks of `width` sites. If the data are `resident`, they are prepared only once."""

    def __init__(self, prob: HybridProblem, places: Places, width: int, resident: bool) -> None:
        self._prob = prob
        self._places = places
        self._width = width
        self._whole = self._prepared(np.arange(prob.n_site)) if resident else None

    def _prepared(self, positions: Sites) -> Batch:
        selection = select(self._prob, i_sites=positions)
        selection = dataclasses.replace(selection, place=self._places.M)
        batch = selection.chunk(0, max(len(positions), self._width), True).batch
        # The number decides which window a site begins with, which must not depend on its position.
        for_P = batch.for_P._replace(drift=None, number=batch.identity % np.uint32(_MOST_TURNS))
        return for_P._replace(xM=batch.xM, series=batch.series)

    def __call__(
        self, key: bytes
    ) -> tuple[Batch, UInt32[np.ndarray, " site"], Float[np.ndarray, " site"]]:
        """The sites whose positions are in `key`, with their identities and their `counts`."""
        prob = self._prob
        index = np.frombuffer(key, np.intp)
        weight = (np.arange(self._width) < len(index)).astype(prob.model.dtype)
        batch = self._whole
        if batch is None:
            positions, index = np.unique(index, return_inverse=True)
            batch = self._prepared(positions)
        batch = batch.map(lambda a: np.take(a, index[padded(len(index), self._width)], axis=-1))
        counts = np.vstack([mask.reshape(-1, self._width) for mask in batch.mask.values()]).sum(0)
        if prob.likelihood_weight != "auto":
            counts = counts * prob.likelihood_weight
        for_P = batch.for_P._replace(weight=weight)
        if not prob.model.window:
            for_P = self._places.P.put(for_P, BATCH_AXES)
        return for_P._replace(xM=batch.xM, series=batch.series), batch.identity, counts
