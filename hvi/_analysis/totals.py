"""Draws of totals over sites and of their change in a scenario, a chunk of sites at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from hvi._analysis.periods import PeriodRows, Periods, periods_for
from hvi._analysis.quantities import Quantity, quantity_for
from hvi._analysis.quantity_code import Offer, SiteFunction
from hvi._analysis.scenarios import same_sites, warn_of_other_spin_ups
from hvi._analysis.site_weights import Levels, Weights, levels_of, weights_of
from hvi._data.arrays import Ids
from hvi._data.site_data import SiteData
from hvi._data.splits import as_dates
from hvi._data.trials import padding_of
from hvi._devices.memory import host_memory
from hvi._devices.movers import GDevs
from hvi._devices.placement import require_room
from hvi._errors import DataWarning, NonFiniteWarning, listing, require_count, warn
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._predict.outputs import Results, Wanted
from hvi._predict.predict import Predictor, warn_of_unfitted_values
from hvi._predict.selection import NEW, Chunk, Selection, select
from hvi._predict.summaries import unpadded
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit
from hvi._types import Key


class _Pieces(NamedTuple):
    """The rows of a chunk that count, cut into each site's periods.

    Attributes:
        period: The first date, or the first row, of each piece's period.
        is_whole: Whether the piece has all rows of its period.
    """

    rows: PeriodRows
    period: Shaped[np.ndarray, " piece"]
    is_whole: Bool[np.ndarray, " piece"]


class _Cutter:
    """Finds the rows of `quantity` that count: after the warm-up, and before a site's padding."""

    def __init__(
        self, selection: Selection, offer: Offer, quantity: Quantity, periods: Periods | None
    ) -> None:
        process = selection.prob.model.process
        self._selection = selection
        self._quantity = quantity
        self._periods = periods
        self._warm_up = 0
        self._series: list[str] = []
        if quantity.reads_rows or periods is not None:
            self._warm_up = process.warm_up if quantity.n_row == offer.n_step else 0
            series = process.series(offer.drivers, quantity.n_row)
            # A driver that all sites share, such as the time, goes on through a site's padding.
            own = [name for name in series if selection.data.xP[name].shape[0] > 1]
            self._series = own or series
        if periods is not None:
            _require_one_series(quantity)

    def _dates(self, chunk: Chunk, name: str) -> Shaped[np.ndarray, "site obs"] | None:
        labels = self._selection.of(chunk.part).labels(name, self._quantity.n_row)
        dates = None if labels is None else as_dates(labels)
        return None if dates is None else np.atleast_2d(dates)

    def _shared_dates(self, chunk: Chunk) -> Shaped[np.ndarray, "site obs"] | None:
        """Those of all outputs that the quantity reads."""
        each = [self._dates(chunk, name) for name in self._quantity.shapes]
        dated = [dates for dates in each if dates is not None]
        for other in dated[1:]:
            if np.any((other != dated[0]) & ~(np.isnat(other) & np.isnat(dated[0]))):
                raise ValueError(
                    f"over= needs one set of dates, and quantity reads "
                    f"{listing(self._quantity.shapes)}, whose dates differ. Aggregate each on its "
                    "own with the same key, and combine the results."
                )
        return dated[0] if dated else None

    def pieces(self, chunk: Chunk) -> _Pieces:
        shape = chunk.n_site, max(self._quantity.n_row, 1)
        padding = padding_of({name: chunk.data.xP[name] for name in self._series}, shape)
        counted = np.broadcast_to(~padding & (np.arange(shape[1]) >= self._warm_up), shape)
        period = np.zeros(shape, int)
        needed = np.zeros(shape)
        if self._periods is not None:
            dates = self._shared_dates(chunk)
            period = self._periods.of_rows(self._quantity.leading, dates, shape[1], self._warm_up)
            needed = self._periods.rows_in_whole(np.atleast_2d(period), dates)
            period = np.broadcast_to(period, shape)
            counted = _dated(counted, period, chunk.data.site_ids)
        rows = PeriodRows.of(period, counted)
        first = rows.site[rows.starts], rows.row[rows.starts]
        is_short = rows.counts < np.broadcast_to(needed, shape)[first]
        return _Pieces(rows, period[first], ~is_short)


def _require_one_series(quantity: Quantity) -> None:
    if not quantity.n_row:
        raise ValueError(
            f"over= needs a series, and {quantity.leading!r} is one number a site. Leave over out."
        )
    if any(shape[:1] != (quantity.n_row,) for shape in quantity.shapes.values()):
        raise ValueError(
            f"over= needs one set of rows, and quantity reads {listing(quantity.shapes)}, whose "
            "lengths differ. Aggregate each on its own with the same key, and combine the results."
        )


def _dated(
    counted: Bool[np.ndarray, "site obs"], period: Shaped[np.ndarray, "site obs"], ids: Ids
) -> Bool[np.ndarray, "site obs"]:
    """Without the rows after a site's last date, which are padding. All others need a date."""
    undated = np.isnan(period)
    counted = counted & ~padding_of({"period": period}, period.shape)
    is_faulty = (counted & undated).any(axis=1)
    if is_faulty.any():
        raise ValueError(
            f"The site(s) {listing(ids[is_faulty].tolist())} have rows without a date, which "
            "belong to no period. Complete obs_labels, or pass a number of rows as over."
        )
    return counted


class _Totals(NamedTuple):
    """The result for one set of data.

    Attributes:
        is_complete: Where every site of the level has all rows of the period.
        n_row: How many rows of each site were counted; -1 where it has no weight.
        adds_rows: Whether the quantity grows with that number.
    """

    periods: Shaped[np.ndarray, " period"]
    draws: Float[np.ndarray, "period level draw"]
    is_complete: Bool[np.ndarray, "period level"]
    n_row: Int[np.ndarray, " site"]
    adds_rows: bool


class _RunningSums:
    """Sums in float64 by period and level. A period is added when a site first has it."""

    def __init__(self, n_level: int, n_draw: int) -> None:
        self._shape = n_level, n_draw
        self._free = host_memory()
        self._sums: dict[Any, Float[np.ndarray, "level draw"]] = {}
        self._n_site: dict[Any, Int[np.ndarray, " level"]] = {}
        self._n_whole: dict[Any, Int[np.ndarray, " level"]] = {}

    def _open(self, period: np.generic) -> None:
        n_level, n_draw = self._shape
        n_period = len(self._sums) + 1
        require_room(
            f"Keeping {n_draw:,} draws of {n_level:,} level(s) in {n_period:,} or more period(s)",
            np.dtype(float).itemsize * n_level * n_draw * n_period,
            self._free,
            "Ask for fewer draws, longer periods or fewer levels (n_sample_pred, over, by).",
        )
        self._sums[period] = np.zeros(self._shape)
        self._n_site[period] = np.zeros(n_level, int)
        self._n_whole[period] = np.zeros(n_level, int)

    def add(
        self,
        pieces: _Pieces,
        level: Int[np.ndarray, " piece"],
        values: Float[np.ndarray, "draw piece"],
    ) -> None:
        order = np.argsort(pieces.period, kind="stable")
        periods, starts = np.unique(pieces.period[order], return_index=True)
        for period, own in zip(periods, np.split(order, starts[1:]), strict=True):
            if period not in self._sums:
                self._open(period)
            np.add.at(self._sums[period], level[own], values[:, own].T)
            np.add.at(self._n_site[period], level[own], 1)
            np.add.at(self._n_whole[period], level[own], pieces.is_whole[own])

    def closed(
        self, n_member: Int[np.ndarray, " level"]
    ) -> tuple[
        Shaped[np.ndarray, " period"],
        Float[np.ndarray, "period level draw"],
        Bool[np.ndarray, "period level"],
    ]:
        """The periods, their sums, and which are complete. Each level has `n_member` sites."""
        if not self._sums:
            raise ValueError(
                "No site has a row after the warm-up and before its padding, so there is nothing "
                "to sum. Give longer drivers."
            )
        periods = sorted(self._sums)
        draws = np.empty((len(periods), *self._shape))
        for k, period in enumerate(periods):
            draws[k] = self._sums.pop(period)  # so that no second copy of all is held
            draws[k, (self._n_site[period] == 0) & (n_member > 0)] = np.nan
        is_complete = np.array([self._n_whole[period] == n_member for period in periods])
        return np.array(periods), draws, is_complete


class _Request(NamedTuple):
    """What the two sides of a scenario have in common."""

    key: Key
    quantity: str | SiteFunction | None
    levels: Levels
    periods: Periods | None
    noise: bool
    n_draw: int
    gdevs: GDevs | str | None


def _results(
    request: _Request, selection: Selection, quantity: Quantity
) -> Iterator[tuple[Chunk, Results]]:
    """Each chunk's on the host, without padding. With noise, `y_rep` takes the place of `y`."""
    wanted = Wanted(tuple(quantity.shapes))
    streams = selection.prob.model.observations
    if request.noise and not streams.keys() & quantity.shapes.keys():
        raise ValueError(
            f"noise=True needs a quantity that reads an observed stream, {listing(streams)}, since "
            f"only those have errors. This one reads {listing(quantity.shapes)}. Leave noise out."
        )
    n_draw = request.n_draw
    predictor = Predictor(
        request.key, selection, n_draw, request.gdevs, noise=request.noise, wanted=wanted
    )
    for chunk, padded in predictor:
        y = padded.y | (padded.y_rep or {})
        yield chunk, unpadded(padded._replace(y=y, y_rep=None, end=None), n_draw, chunk.n_site)


def _totals(
    request: _Request, everywhere: Selection, weights: Float[np.ndarray, " site"], title: str
) -> _Totals:
    """Those of one set of data, which messages call `title`. Sites without weight are not run."""
    weighted = np.flatnonzero(weights)
    selection = everywhere.of(weighted)
    level = request.levels.of_sites[weighted]
    weights = weights[weighted]
    offer = Offer.at(selection)
    quantity = quantity_for(request.quantity, offer, selection)
    cutter = _Cutter(selection, offer, quantity, request.periods)
    n_level = len(request.levels.labels)
    sums = _RunningSums(n_level, request.n_draw)
    n_row = np.zeros(len(selection), int)
    is_lost = np.zeros(len(selection), bool)
    read_gap = np.zeros(len(selection), bool)
    for chunk, results in _results(request, selection, quantity):
        pieces = cutter.pieces(chunk)
        if not len(pieces.period):
            continue
        site = chunk.part.start + pieces.rows.site[pieces.rows.starts]
        with np.errstate(invalid="ignore"):  # infinities of both signs are reported below
            found = quantity.of_pieces(chunk, results, pieces.rows)
        is_finite = np.isfinite(found.values)
        sums.add(pieces, level[site], weights[site] * np.where(is_finite, found.values, np.nan))
        np.add.at(n_row, site, pieces.rows.counts)
        is_lost[site[~is_finite.all(axis=0)]] = True
        read_gap[site[found.read_gap & is_finite.all(axis=0)]] = True
    periods, draws, is_complete = sums.closed(np.bincount(level, minlength=n_level))
    _warn_of_gaps(title, selection.site_ids[is_lost], selection.site_ids[read_gap])
    if request.periods is None:
        is_complete &= _are_equally_long(title, selection.site_ids, n_row, level, n_level)
    else:
        _warn_of_partial_periods(title, periods, draws, is_complete)
    n_row_everywhere = np.full(len(everywhere), -1)
    n_row_everywhere[weighted] = n_row
    return _Totals(periods, draws, is_complete, n_row_everywhere, quantity.adds_rows)


def _warn_of_gaps(title: str, lost: Ids, gappy: Ids) -> None:
    remedy = (
        "Fill the gaps in their drivers, check the model at extreme parameters, or give these "
        "sites the weight 0."
    )
    if len(lost):
        warn(
            f"At the site(s) {listing(lost.tolist())} of {title}, the quantity is not finite in "
            f"some or all draws. The totals that hold them are NaN in those draws. {remedy}",
            NonFiniteWarning,
        )
    if len(gappy):
        warn(
            f"At the site(s) {listing(gappy.tolist())} of {title}, quantity was given NaN and "
            f"returned a number, which is counted. A comparison takes NaN for False. {remedy}",
            NonFiniteWarning,
        )


def _are_equally_long(
    title: str,
    ids: Ids,
    n_row: Int[np.ndarray, " site"],
    level: Int[np.ndarray, " site"],
    n_level: int,
) -> Bool[np.ndarray, " level"]:
    """Whether all sites of each level have as many rows, with a warning where they have not."""
    longest = np.ones(n_level, int)  # a site with no row is short even where it is alone
    np.maximum.at(longest, level, n_row)
    is_short = n_row < longest[level]
    if is_short.any():
        warn(
            f"The site(s) {listing(ids[is_short].tolist())} of {title} have fewer rows than others "
            f"in their total: the first has {n_row[is_short][0]:,} of "
            f"{longest[level[is_short][0]]:,}. Each counts with the rows that it has. To sum the "
            "same times at all sites, complete their drivers, or pass over=.",
            DataWarning,
        )
    return np.bincount(level[is_short], minlength=n_level) == 0


def _warn_of_partial_periods(
    title: str,
    periods: Shaped[np.ndarray, " period"],
    draws: Float[np.ndarray, "period level draw"],
    is_complete: Bool[np.ndarray, "period level"],
) -> None:
    """A total that is NaN misleads nobody, so it needs no warning."""
    is_partial = (~is_complete & ~np.isnan(draws).all(axis=-1)).any(axis=1)
    if is_partial.any():
        warn(
            f"In the period(s) {listing(periods[is_partial])}, sites of {title} lack some or all "
            "rows, so those totals hold only the rows that there are. Leave these periods out: "
            'the result\'s extra_coords["complete"] marks the others.',
            DataWarning,
        )


def _on_shared_periods(ours: _Totals, base: _Totals) -> tuple[_Totals, _Totals]:
    if np.array_equal(ours.periods, base.periods):
        return ours, base
    shared, *places = np.intersect1d(ours.periods, base.periods, return_indices=True)
    if not len(shared):
        raise ValueError(
            f"data and against have no period in common: they begin in {ours.periods[0]} and "
            f"{base.periods[0]}. To compare other times, leave over out or pass a number of rows."
        )
    warn(
        f"The period(s) {listing(np.setxor1d(ours.periods, base.periods))} are in only one of data "
        "and against, and are left out.",
        DataWarning,
    )
    ours, base = (
        one._replace(periods=shared, draws=one.draws[at], is_complete=one.is_complete[at])
        for one, at in zip((ours, base), places, strict=True)
    )
    return ours, base


def _warn_of_other_lengths(ours: _Totals, base: _Totals, ids: Ids) -> None:
    differs = (ours.n_row != base.n_row) & (ours.n_row >= 0) & (base.n_row >= 0)
    if ours.adds_rows and differs.any():
        warn(
            f"The site(s) {listing(ids[differs].tolist())} have another number of rows in data "
            f"than in against: the first has {ours.n_row[differs][0]:,} and "
            f"{base.n_row[differs][0]:,}. That alone changes their sums. Give both the same "
            "length, or let quantity take a mean.",
            DataWarning,
        )


def _change(ours: _Totals, base: _Totals, relative: bool) -> _Totals:
    """T - T0, or (T - T0) / T0. It is written over the draws of `ours`."""
    ours, base = _on_shared_periods(ours, base)
    change = np.subtract(ours.draws, base.draws, out=ours.draws)
    if relative:
        reaches_zero = (base.draws <= 0).any(axis=-1) & (base.draws >= 0).any(axis=-1)
        if reaches_zero.any():
            warn(
                f"{reaches_zero.sum():,} total(s) of against are 0 or change their sign between "
                "draws, so a change relative to them has no meaning. Use relative=False.",
                NonFiniteWarning,
            )
        change /= np.where(base.draws == 0, np.nan, base.draws)
    return ours._replace(draws=change, is_complete=ours.is_complete & base.is_complete)


def _labelled(totals: _Totals, levels: Levels, by: str | None, has_periods: bool) -> LabelledArray:
    labels = {"level": levels.labels, "period": totals.periods}
    is_asked = {"level": by is not None, "period": has_periods}
    dims = tuple(dim for dim in labels if is_asked[dim])
    index = tuple(slice(None) if is_asked[dim] else 0 for dim in labels)
    extra = {"complete": (dims, totals.is_complete.T[index])} if dims else {}
    coords = {dim: labels[dim] for dim in dims}
    return LabelledArray(totals.draws.T[:, *index], ("draw", *dims), coords, extra)


@own_settings()
def aggregate(
    key: Key,
    fit: Fit | HybridProblem,
    data: SiteData | None = None,
    quantity: str | SiteFunction | None = None,
    *,
    weights: Weights = None,
    by: str | None = None,
    over: str | int | None = None,
    against: SiteData | None = None,
    relative: bool = False,
    sites: str | None = None,
    noise: bool = False,
    n_sample_pred: int = 200,
    gdevs: GDevs | str | None = None,
) -> LabelledArray:
    """Draws of a weighted sum over sites, such as a region's total, or of its change in a scenario.

        T[d] = sum_s weights[s] * quantity(y[d, s], theta[d, s], x[s])

    The draws `d` are those of `predict_hvi` for the same key, so what the sites `s` have in common
    does not average out. Only a chunk of sites is held at a time. The warm-up and the padding of
    shorter sites are left out. Where a site's quantity is not finite, the total is NaN, with a
    warning.

    Args:
        key: An int seed or a JAX key.
        fit: A fit, or a fitted problem.
        data: The sites; their observations are not used. None means the fitted ones.
        quantity: One site's number. The name of an output gives its sum over the rows, and that of
            a `StepModel`'s state its value after the last row. The default is the model's one
            output. A function `quantity(y, theta, x)`, written in `jax.numpy` for one site, returns
            a number, or one for each row to be summed. Its `y` is what `f` returns, and holds the
            states too. Its series have only the rows that count: with `over`, those of one period.
        weights: What each site's number is multiplied by, such as its area: an array (site,), a
            dict or pandas Series by site id, or the name of a covariate or of a driver with one
            value a site. The default is 1. A site of weight 0 is not run.
        by: The name of one of the data's `groups`, or "site", for a total of each level.
        over: "week", "month" or "year" for a total of each period of the calendar, or a number of
            rows, which are counted from the end of the warm-up.
        against: Other data for the same sites, matched by id. Their total T0 is subtracted draw by
            draw, with the same parameters and noise. Where their covariates differ, a site keeps
            its own effect and moves by g(new) - g(old). Named weights are read from them too.
        relative: Give (T - T0) / T0 in place of T - T0.
        sites: "new" or "fitted", as in `predict_hvi`, for both `data` and `against`. The default
            is "fitted" without `data`, and otherwise "new".
        noise: Use `y_rep` in place of each observed output. That adds the likelihood's noise, or
            the model's learned error, which lasts through time and which sites share by date.
        n_sample_pred: The number of draws.
        gdevs: Where the network and the process model run. The sums are made on the host.

    Returns:
        The totals in float64, (draw,). `by` adds the axis `level`, and `over` the axis `period`,
        which is labelled by each period's first date or row. Along those, the extra coordinate
        "complete" says where no site lacks a row. A level with no rows in a period is NaN.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem("sites20")
        >>> hvi.aggregate(0, prob, by="site", over=4, n_sample_pred=50).sizes
        {'draw': 50, 'level': 20, 'period': 2}
    """
    if relative and against is None:
        raise ValueError("relative=True needs against=, the data that the change is relative to.")
    n_draw = require_count("n_sample_pred", n_sample_pred)
    periods = None if over is None else periods_for(over)
    selection = select(fit, data, NEW if sites is None else sites)
    baseline = None if against is None else same_sites(selection, against)
    warn_of_unfitted_values(selection, draws=True)
    levels = levels_of(by, selection)
    request = _Request(key, quantity, levels, periods, noise, n_draw, gdevs)
    totals = _totals(request, selection, weights_of(weights, [selection]), "data")
    if baseline is not None:
        base = _totals(request, baseline, weights_of(weights, [baseline, selection]), "against")
        warn_of_other_spin_ups(selection, baseline)
        if periods is None:
            _warn_of_other_lengths(totals, base, selection.site_ids)
        totals = _change(totals, base, relative)
    return _labelled(totals, levels, by, periods is not None)
