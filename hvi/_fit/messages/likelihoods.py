"""Stage P for the sites' work: each site's log likelihood and gradient, at points of its own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from hvi._data.arrays import Ids
from hvi._data.batch import BATCH_AXES, Batch, Inner, padded, parts, site_bytes
from hvi._devices.hosts import Hosts
from hvi._devices.placement import BY_PARTICLE, BY_SITE, Places, fetch, host
from hvi._fit.messages.inner import InnerNetworks, Weights
from hvi._fit.messages.reading import Reader
from hvi._jax.arrays import namespace
from hvi._jax.settings import is_out_of_memory
from hvi._model.parameters import ZETA_AXES, Layout, Parameters, Zeta
from hvi._objective.gradient import cotangent
from hvi._objective.loss import Objective
from hvi._objective.tiles import is_tiled
from hvi._problem.failures import attempt
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem
from hvi._problem.weights import weights_in
from hvi._sites.settings import Space
from hvi._sites.work import ByPoint, Evaluation, Points

Sites: TypeAlias = Int[np.ndarray, " site"]
_BYTES_AT_ONCE = 16 << 20  # of a chunk's data, as the process model holds them
_WIDTHS = (8, 4096)  # of a chunk; a wider one's arrays leave the processor's cache
_MEMORY_SHARE = 8  # data stay in a memory if they take at most one of so many parts of it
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
        weights: The likelihood's, where the fit derives them.
        inner: The weights of the networks inside the process model.
        turn: Which of its windows each site takes, if the problem has windows.
    """

    weights: Float[np.ndarray, "stream site"] | None
    inner: Weights
    turn: int


@dataclasses.dataclass
class ChunkLikelihood:
    """The `LogLikelihood` of a chunk of sites, perhaps with the last one repeated as padding.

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
        except Exception as error:
            if is_out_of_memory(error):
                raise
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


def _pieces(u: Points, n_point: int, n_site: int) -> list[Points]:
    """Of so many points and sites each. The last point and the last site are the padding."""
    if u.shape[2] < n_site:
        u = namespace(u).take(u, padded(u.shape[2], n_site), axis=2)

    def piece(part: slice) -> Points:
        count = part.stop - part.start
        return u[:, part] if count == n_point else u[:, part][:, padded(count, n_point)]

    return list(map(piece, parts(u.shape[1], n_point)))


def _joined(
    losses: list[tuple[ByPoint, Points]], n_point: int, n_site: int
) -> tuple[ByPoint, Points]:
    """The log likelihood and its gradient without the padding, from the pieces' losses."""
    xp = namespace(*losses[0])
    value, gradient = (
        -xp.concatenate([a[..., :n_site] for a in arrays], axis=-2)[..., :n_point, :]
        for arrays in zip(*losses, strict=True)
    )
    return value, gradient


_compiled_pieces = jax.jit(_pieces, static_argnums=(1, 2))
_compiled_joined = jax.jit(_joined, static_argnums=(1, 2))


class Likelihoods:
    """Runs a problem's process model and likelihood, a chunk of sites and of points at a time.

    Sites are counted in the `order` of their ids, so that a fit does not depend on the data's own.
    Where several processes share the fit, each runs and reads only its own sites.

    Attributes:
        width: The sites in a chunk, with any padding that a mesh needs.
        is_threaded: Whether one call keeps all cores or devices busy, or must be the only one.
        failure: What the model was running on when it last raised an error, and the sites' ids.
    """

    def __init__(
        self, prob: HybridProblem, places: Places, space: Space, n_point: int, most_sites: int
    ) -> None:
        model = prob.model
        data = prob.require_data()
        self.hosts = Hosts.of(places)
        places = Places(places.M.here, places.P.here)
        own = np.flatnonzero(self.hosts.owns(np.arange(prob.n_site), prob.n_site))
        by_site = model.programs.get(_all_by_site, lambda: _all_by_site(model))
        self.objective = Objective(by_site, Places(places.P, places.P))
        self.inner = InnerNetworks(model, places.M.one)
        self.order = np.argsort(prob.site_ids, kind="stable")
        self.failure: tuple[Zeta, Batch, Ids]
        self._prob = prob
        self._places = places
        self._given_weights = weights_in(prob.built, prob.likelihood_weight)
        self._most_sites = -(-most_sites // self.hosts.size)
        self._n_own = len(own)
        self._n_point = places.padded(n_point, "particles")
        sample = prob.prepare(data.load(slice(2)))
        n_bytes = site_bytes(sample.for_P.by_site)
        tiled = is_tiled(self.objective, sample.for_f.take(), n_point * prob.n_site)
        in_cache = np.clip(_BYTES_AT_ONCE // (n_bytes * (1 if tiled else n_point) + 1), *_WIDTHS)

        def working_bytes() -> int:
            of_a_point = n_bytes + model.run_bytes(sample.for_f.take())
            return n_point * of_a_point + space.site_bytes

        alone = data.on_disk or places.P.split or not model.process.traceable
        self.is_threaded = bool(tiled or alone or places.P.platform != "cpu")
        resident = not data.on_disk and 0 < n_bytes * len(own) <= host().memory() // _MEMORY_SHARE
        self._stays = resident and n_bytes * len(own) <= places.P.memory() // _MEMORY_SHARE
        self._reader = Reader(prob, places, own if resident else None)
        self._cut(prob.n_batch or self.objective.sites_at_once(int(in_cache), working_bytes))

    def _cut(self, most: int) -> None:
        """Into equal chunks of about `most` sites."""
        n_part = -(-self._most_sites // most)
        self.width = self._places.padded(-(-self._most_sites // n_part), "sites")
        n_chunk = -(-self._n_own // self._most_sites) * n_part
        # In main memory, many chunks are quicker to gather again than worth a second copy.
        kept = 1 if host() == self._places.P and n_chunk > _FEW_CHUNKS else n_chunk
        read = functools.partial(self._reader, self.width)
        self._batch = functools.lru_cache(_KEPT_PASSES * kept * self._stays)(read)

    def narrowed(self) -> bool:
        """Halve the chunks, as when memory has run out. False if that cannot be done."""
        before = self.width
        self._cut(-(-before // 2))
        return self.width < before

    def owns(self, sites: Sites) -> Bool[np.ndarray, " site"]:
        """Whether these are for this process."""
        return self.hosts.owns(self.order[sites], len(self.order))

    def chunks(self, sites: Sites) -> list[Int[np.ndarray, " site"]]:
        """Which of `sites` go together. A store is read fastest in its own order."""
        stored = np.argsort(self.order[sites], kind="stable")
        return [stored[part] for part in parts(len(sites), self.width)]

    def of(self, sites: Sites, setting: Setting, n_column: int) -> ChunkLikelihood:
        """That of one chunk, for points of `n_column` sites. The process model gets `width`."""
        model = self._prob.model
        place = self.objective.places.P
        positions = self.order[sites]
        index = padded(len(sites), self.width)
        batch, identities, counts = self._batch(positions.tobytes())
        if setting.weights is not None:
            weights = setting.weights[:, sites[index]].astype(model.dtype)
            tempering = dict(zip(model.observations, weights, strict=True))
            batch = batch._replace(
                tempering=tempering if model.window else place.put(tempering, BY_SITE)
            )
        else:
            weights = np.array([a[positions[index]] for a in self._given_weights.values()])
        counts = np.sum(weights * counts, axis=0)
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
        return ChunkLikelihood(self, for_P, ids, identities[:n_column], counts[:n_column], for_M)

    def evaluate(self, batch: Batch, ids: Ids, u: Points) -> tuple[Evaluation, Inner | None]:
        """With the inner networks' cotangent. The results stay where `u` is."""
        place = self.objective.places.P
        on_device = isinstance(u, jax.Array) and place.split is None and place != host()
        u = u if on_device else np.asarray(u)
        cut: Callable[..., list[Points]] = _compiled_pieces if on_device else _pieces
        joined: Callable[..., tuple[ByPoint, Points]] = _compiled_joined if on_device else _joined
        pieces = cut(u, self._n_point, len(ids))
        no_globals = np.zeros((0, self._n_point), u.dtype)
        results = []
        inner = []
        for part, some in zip(parts(u.shape[1], self._n_point), pieces, strict=True):
            count = part.stop - part.start
            zeta = place.passed(Zeta(no_globals, some), ZETA_AXES)
            weights = place.passed((np.arange(self._n_point) < count).astype(u.dtype), BY_PARTICLE)
            try:
                loss, slopes = jax.block_until_ready(
                    cotangent(self.objective, zeta, batch, weights)
                )
            except Exception:
                self.failure = zeta, batch, ids
                raise
            result = loss.each, slopes.zeta.M
            results.append(result if on_device else fetch(result))
            inner.append(fetch(slopes.inner))
        found = Evaluation(u, *joined(results, *u.shape[1:]))
        return found, jax.tree.map(lambda *a: sum(a) / u.shape[1], *inner)
