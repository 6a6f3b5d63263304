"""Which sites a prediction is for, and reading them a chunk at a time."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt32

from hvi._data.arrays import Ids, SiteArray, as_positions, lookup, streams_of
from hvi._data.batch import Batch, padded, take
from hvi._data.domain import in_seconds
from hvi._data.lazy import LazyRows, Positions
from hvi._data.site_data import SiteData
from hvi._devices.placement import Place, fetch, host
from hvi._errors import DataWarning, listing, require_choice, warn
from hvi._jax.programs import program
from hvi._predict.comparison import compare_with_fit, has_moved, warn_of_fitted_sites
from hvi._problem.build import check_data
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, runnable
from hvi._raster import require_same_cells
from hvi._types import Arrays, DefaultText, Indices

NEW = DefaultText("new")
_drift = program()(Model.drift_at)


class Chunk(NamedTuple):
    """Some selected sites.

    Attributes:
        part: Which of the selection's sites these are.
        data: Those sites as given, in the fit's layout.
        batch: The same with sites last, and the last one repeated as padding.
        n_selected: The sites of the whole selection.
    """

    part: slice
    data: SiteData
    batch: Batch
    n_selected: int

    @property
    def n_site(self) -> int:
        """The number of sites, without padding."""
        return self.part.stop - self.part.start


@dataclass(frozen=True)
class Selection:
    """The sites at `positions` in `data`. `fitted` gives their places in the fit, or is None.

    Attributes:
        place: Where `g_t` runs. The default is the host.
        before: Gives a part of the sites what `g_t` has read before, and the rows that are new.
    """

    prob: HybridProblem
    data: SiteData
    positions: Int[np.ndarray, " site"]
    fitted: Int[np.ndarray, " site"] | None
    place: Place | None = None
    before: Callable[[slice, Batch], tuple[Batch, np.ndarray]] | None = None

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def site_ids(self) -> np.ndarray:
        return self.data.site_ids[self.positions]

    def labels(self, name: str, n_row: int) -> np.ndarray | None:
        """Those of an output's rows, (obs,) or (site, obs). One with none of its own gets dates.

        They are the dates that all streams of its length share, or else those of a driver.
        """
        given = self.data.obs_labels
        own = given.get(name) if isinstance(given, Mapping) else given
        if own is None or own.shape[-1] != n_row:
            return self._dates(n_row)
        return self.rows_of(own) if own.ndim > 1 else own

    def times(self, name: str, n_row: int) -> Float[np.ndarray, "site obs"] | None:
        """Those of a stream's rows, if it has any; or (1, obs). Dates are in seconds."""
        clock = self.prob.model.observations[name].clock
        if clock is not None:
            times = self.data.xP[clock]
            shared = times.shape[0] == 1 and not isinstance(times, LazyRows)
            return np.asarray(times if shared else self.rows_of(times), float)
        dates = self.labels(name, n_row)
        if dates is not None and dates.dtype.kind != "M":
            dates = self._dates(n_row)
        return None if dates is None else in_seconds(dates)

    def of(self, part: slice | Positions) -> Selection:
        """Some of its sites."""
        fitted = None if self.fitted is None else self.fitted[part]
        return Selection(self.prob, self.data, self.positions[part], fitted, self.place)

    def rows_of(self, a: SiteArray) -> np.ndarray:
        """The selected sites of one of the data's arrays, in memory."""
        return a.read(self.positions) if isinstance(a, LazyRows) else np.asarray(a)[self.positions]

    def _dates(self, n_row: int) -> np.ndarray | None:
        labels = streams_of(self.data.obs_labels).values()
        found = [a for a in labels if a.shape[-1] == n_row and a.dtype.kind == "M"]
        found = [self.rows_of(a) if a.ndim > 1 else a for a in found]
        for name, origin in () if found else self.data.date_origins.items():
            if (days := self.data.xP[name]).shape[1:] == (n_row,):
                shared = days.shape[0] == 1 and not isinstance(days, LazyRows)
                seconds = np.round(
                    86_400 * np.asarray(days[0] if shared else self.rows_of(days), float)
                )
                found.append(np.datetime64(origin, "s") + seconds.astype("m8[s]"))
        same = found and all(np.array_equal(a, found[0], equal_nan=True) for a in found)
        return found[0] if same else None

    @property
    def dates(self) -> np.ndarray | None:
        """Those of the process model's steps, (site, obs) or (1, obs), if it has any."""
        shapes = {name: self.data.xP[name].shape[1:] for name in self.prob.schema.drivers}
        dates = self._dates(self.prob.model.process.n_step(shapes))
        return None if dates is None else np.atleast_2d(dates)

    def chunk(self, start: int, width: int, observed: bool = False) -> Chunk:
        """`width` sites from `start` on, with their observations if `observed`."""
        part = slice(start, min(start + width, len(self)))
        data = self.data.load(self.positions[part])
        if data.xM is None and self.fitted is not None and self.prob.schema.n_covariate:
            known = self.prob.require_data().load(self.fitted[part])
            layout = {k: getattr(known, k) for k in ("xM", "covariates", "categories", "impute")}
            data = data.replace(**layout)
        data = self.prob.schema.match(data)
        index = padded(data.n_site, width)
        number = (self.positions if self.fitted is None else self.fitted)[part][index]
        batch = self.prob.prepare(
            data, observed, None if self.fitted is None else self.fitted[part]
        )
        if data.n_site == 1 < width:  # its drivers look shared, which would compile anew
            own = {k: a[None] for k, a in batch.shared.items() if self.data.xP[k].shape[0] > 1}
            shared = {name: a for name, a in batch.shared.items() if name not in own}
            batch = batch._replace(x=batch.x | own, shared=shared)
        batch = batch.take(index)
        weight = (np.arange(width) < data.n_site).astype(self.prob.model.dtype)
        state, guide = self.prob.state, self.prob.model.guide
        if self.fitted is None:
            inputs = guide.inputs(state, index, data)
        else:
            inputs = guide.inputs(state, number)
            batch = batch._replace(rows={k: take(a, number) for k, a in state.rows.items()})
            batch = batch._replace(xM_fitted=self._former_covariates(number, batch.xM))
        batch = batch._replace(number=number.astype(np.uint32), weight=weight, inputs=inputs)
        batch = batch._replace(identity=_identities(data.site_ids)[index])
        if batch.series is not None:
            batch = self._drifted(part, batch)
        return Chunk(part, data, batch, len(self))

    def _former_covariates(
        self, at: Positions, xM: Float[np.ndarray, "covariate site"]
    ) -> Float[np.ndarray, "covariate site"] | None:
        """Those of the fitted sites `at`, if they have effects of their own and now have others."""
        prob, stored = self.prob, self.prob.train_data
        if stored is None or stored is self.data or not prob.model.guide.locates_sites:
            return None
        former = take(prob.prepare(prob.schema.for_network(stored).load(at), observed=False).xM)
        return None if np.array_equal(former, xM) else np.asarray(former)

    def _drifted(self, part: slice, batch: Batch) -> Batch:
        model = self.prob.model
        place = self.place or host()
        weights = model.inner_weights(self.prob.state.q)
        drift = self.drift(
            part, batch, lambda read: fetch(_drift(model, *place.one.put((weights, read))))
        )
        return batch._replace(drift=drift)

    def drift(self, part: slice, batch: Batch, g_t: Callable[[Batch], Arrays]) -> Arrays:
        """What `g_t` gives at the batch's rows, once it has read any rows before them."""
        read, rows = (batch, None) if self.before is None else self.before(part, batch)
        drift = g_t(Batch(read.xM, series=read.series))
        if rows is None:
            return drift
        return {
            name: np.take_along_axis(a, rows.reshape(len(rows), *[1] * (a.ndim - 2), -1), 0)
            for name, a in drift.items()
        }

    def chunks(self, width: int, observed: bool = False, first: int = 0) -> Iterator[Chunk]:
        """All sites from the `first` on, in chunks of that width."""
        for start in range(first, len(self), width):
            yield self.chunk(start, width, observed)


def _identities(ids: Ids) -> UInt32[np.ndarray, " site"]:
    """A number for each id. A whole number is its own, however it is stored."""
    if ids.dtype.kind in "iu":
        wide = ids.astype(np.uint64)
        return (wide ^ (wide >> 32)).astype(np.uint32)
    numbers = np.array([zlib.crc32(str(one).encode()) for one in ids.tolist()], np.uint32)
    if ids.dtype.kind == "f":
        whole = ids == np.round(ids)
        numbers[whole] = _identities(ids[whole].astype(np.int64))
    return numbers


def _match_ids(known: Ids, asked: Ids) -> Int[np.ndarray, " site"]:
    at, found = lookup(known, asked)
    if (absent := asked[~found]).size:
        raise ValueError(
            f"The site id(s) {listing(absent.tolist())} were not fitted. Use the ids of "
            'prob.site_ids, or predict these with sites="new".'
        )
    return at


def _require_fitted_covariates(
    prob: HybridProblem, at: Positions, data: SiteData, positions: Positions
) -> None:
    """A site's own effect is measured from the covariates that it was fitted with."""
    if prob.train_data is not None or data.xM is None or not prob.schema.n_covariate:
        return
    remedy = "Attach the training data with prob.replace(train_data=...)"
    if prob.state.checksums is None:
        warn(
            "This fit lacks its data, so the sites are taken to have the covariates that they were "
            f"fitted with, and do not move with others. {remedy} if they have changed.",
            DataWarning,
        )
    elif (moved := has_moved(prob, at, data, positions)).any():
        raise ValueError(
            f"The site(s) {listing(data.site_ids[positions][moved].tolist())} have other "
            "covariates than they were fitted with. To move them, hvi needs those, and this fit "
            f"was saved without its data. {remedy}."
        )


def select(
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    sites: str = NEW,
    i_sites: Indices | None = None,
    runs_model: bool = True,
) -> Selection:
    """The sites of `data`, as new ones or matched by id. They are compared with the fitted ones.

    Without `data` they are the fitted sites, which are taken as new only if `sites` says so.
    """
    prob = runnable(prob)
    require_choice("sites", sites, ("new", "fitted"))
    if not (data is None or isinstance(data, SiteData)):
        raise TypeError(f"data must be an hvi.SiteData or None, got {type(data).__name__}.")
    source = prob.require_data() if data is None else data
    positions = as_positions("i_sites", slice(None) if i_sites is None else i_sites, source.n_site)
    if data is None:
        as_new = sites is not NEW and sites == "new"
        return Selection(prob, source, positions, None if as_new else positions)

    fitted = None
    if sites == "fitted":
        if prob.train_data is not None:
            require_same_cells(prob.train_data.raster, data.raster)
        fitted = _match_ids(prob.site_ids, data.site_ids[positions])
        if prob.model.guide.locates_sites and prob.state.trained:
            _require_fitted_covariates(prob, fitted, data, positions)
    elif sites is NEW and prob.state.rows and prob.state.stage == "posterior":
        warn_of_fitted_sites(prob, data, positions)
    if data is not prob.train_data:
        compare_with_fit(prob, data, positions, runs_model)
    return Selection(prob, data, positions, fitted)


def observed_selection(
    prob: Fit | HybridProblem,
    data: SiteData | None,
    sites: str = NEW,
    i_sites: Indices | None = None,
) -> Selection:
    """Like `select`, for sites whose observations will be used."""
    selection = select(prob, data, sites, i_sites)
    prob = selection.prob
    if data is not None and data is not prob.train_data and data is not prob.test_data:
        if data.y_o is None:
            raise ValueError("These data have no observations to compare with. Give them y_o.")
        check_data(prob.built, data, covariates=selection.fitted is None)
    return selection
