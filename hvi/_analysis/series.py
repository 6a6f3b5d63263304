"""Predicted series and their observations against time, such as hydrographs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from hvi._analysis.pairing import (
    by_stream,
    predicted_labels,
    require_prediction,
    shaped_like,
    site_ids,
    sites_of,
)
from hvi._analysis.plots import BLUE, GREY, PLAIN, add_legend, chosen, grid, has_interval, label
from hvi._analysis.spread import spread_of, with_lead
from hvi._analysis.summary import require_level
from hvi._data.arrays import Ids, streams_of
from hvi._data.site_data import SiteData
from hvi._data.splits import ends_of, labels_of
from hvi._errors import DataWarning, listing, warn
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray, Range, ordered
from hvi._problem.results import Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FIRST_SITES = 4
# A gap is a step so many times the upper quartile of the steps: where they are regular, one that
# skips a row; and else one longer than the last of samples that thin out, as after a dose.
_REGULAR_GAP = 1.5
_UNEVEN_GAP = 10
_REGULAR = 0.85  # the least ratio of the steps' quartiles; months have 28 to 31 days


class _Times(NamedTuple):
    """Where rows lie on the x axis, and the part of it to show."""

    values: Shaped[np.ndarray, "site obs"]
    period: tuple[Any, Any]

    def rows(self, site: int) -> Int[np.ndarray, " row"]:
        """Those in the period, in the order of time."""
        times = self.values[site]
        rows = np.flatnonzero(Range.among(times.dtype, *self.period).holds(times))
        return rows[np.argsort(times[rows], kind="stable")]

    def at(self, site: int, rows: Int[np.ndarray, " row"]) -> Shaped[np.ndarray, " row"]:
        times = self.values[site, rows]
        return times / np.timedelta64(1, "D") if times.dtype.kind == "m" else times

    def gaps(self, site: int, rows: Int[np.ndarray, " row"]) -> Int[np.ndarray, " gap"]:
        """The positions in `rows` that follow a time with no row, judged by the whole series."""
        steps = np.diff(self.values[site, self._replace(period=(None, None)).rows(site)])
        steps = steps.astype(float)
        steps = steps[steps > 0]
        if not len(steps):
            return np.zeros(0, int)
        short, long = np.quantile(steps, [0.25, 0.75], method="lower")
        if short >= _REGULAR * long:
            longest = _REGULAR_GAP * long
        else:
            longest = _UNEVEN_GAP * np.quantile(steps, 0.75, method="higher")
        return 1 + np.flatnonzero(np.diff(self.values[site, rows]).astype(float) > longest)


def _kind(times: np.ndarray) -> str:
    return times.dtype.kind if times.dtype.kind in "mM" else "number"


def _first_ordered(candidates: Iterable[np.ndarray | None], n_row: int) -> np.ndarray:
    """The first labels that give so many rows a time, or else their positions."""
    fitting = (ordered(a) for a in candidates if a is not None and a.shape[-1] == n_row)
    return next((times for times in fitting if times is not None), np.arange(n_row))


def _observed_times(
    name: str, output: LabelledArray, predicted: np.ndarray, data: SiteData
) -> Shaped[np.ndarray, "*site obs"]:
    """Observations keep their own times, if those compare with the prediction's."""
    labels = labels_of(data, name)
    own = None if labels is None or predicted_labels(output) is None else ordered(labels)
    if own is not None and _kind(own) == _kind(predicted):
        return own
    shaped_like(name, output, streams_of(data.y_o)[name])
    if own is not None:
        warn(
            f"The prediction of {name!r} and its observations have other kinds of obs labels, and "
            "are paired by position. Pass the data that were predicted.",
            DataWarning,
        )
    return predicted


def _sites(theta: LabelledArray, sites: object) -> Ids:
    if sites is None:
        return site_ids(theta)[:_FIRST_SITES]
    if not np.size(asked := np.atleast_1d(np.asarray(sites))):
        raise ValueError("sites is empty. Give the id of one site, or a list of them.")
    return asked


def _at(array: LabelledArray, ids: Ids) -> LabelledArray:
    """Those sites alone, which keep their ids also where these were positions."""
    named = {**array.coords, "site": site_ids(array)}
    return LabelledArray(array.data, array.dims, named, array.extra_coords).sel(site=ids)


def _alone(values: Float[np.ndarray, " row"]) -> Bool[np.ndarray, " row"]:
    """Those between two gaps, which no line or band would show."""
    known = np.pad(np.isfinite(values), 1)
    return known[1:-1] & ~known[:-2] & ~known[2:]


def _draw_prediction(
    axes: Sequence[Axes],
    y: LabelledArray,
    y_rep: LabelledArray | None,
    times: _Times,
    level: float,
    warm_up: int,
) -> None:
    title = f"{100 * level:.6g}% interval"
    bands = [
        (array, alpha, text)
        for array, alpha, text in ((y_rep, 0.18, f"{title} with noise"), (y, 0.4, title))
        if array is not None and has_interval(spread_of(array), level)
    ]
    for site, ax in enumerate(axes):
        x = times.at(site, rows := times.rows(site))
        if len(warm := x[rows < warm_up]):
            ax.axvspan(warm[0], warm[-1], color=GREY, alpha=0.15, linewidth=0, label="warm-up")
        # Matplotlib ends a line or a band at a NaN.
        gaps = times.gaps(site, rows)
        x = np.insert(x, gaps, x[gaps])
        mean = np.insert(spread_of(y).mean(with_lead(y.isel(site=site))[:, rows]), gaps, np.nan)
        alone = _alone(mean)
        for array, alpha, text in bands:
            ends = spread_of(array).interval(with_lead(array.isel(site=site))[:, rows], level)
            ends = np.insert(ends, gaps, np.nan, axis=1)
            ax.fill_between(x, *ends, color=BLUE, alpha=alpha, linewidth=0, label=text)
            if alone.any():
                ax.vlines(x[alone], *ends[:, alone], color=BLUE, alpha=alpha)
        marked = alone | (len(rows) < 30)
        style: dict[str, Any] = {"marker": ".", "markevery": marked} if marked.any() else {}
        ax.plot(x, mean, color=BLUE, linewidth=0.9, label="predicted", **style)


def _draw_observations(
    axes: Sequence[Axes], y_o: Float[np.ndarray, "site obs"], times: _Times
) -> None:
    for site, ax in enumerate(axes):
        rows = times.rows(site)
        rows = rows[~np.isnan(y_o[site, rows])]
        style: dict[str, Any] = {"markersize": 3.5 if len(rows) > 200 else 6, "markeredgewidth": 0}
        ax.plot(times.at(site, rows), y_o[site, rows], "k.", label="observed", **style)


def label_time(axes: Sequence[Axes], times: np.ndarray) -> None:
    from matplotlib import dates

    for ax in axes:
        ax.margins(x=0.01)
        if _kind(times) == "M":
            ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    label(axes[-1], {"M": None, "m": "days"}.get(_kind(times), "obs"))


@own_settings()
def plot_series(
    pred: Prediction,
    data: SiteData | None = None,
    sites: int | float | str | Sequence[Any] | np.ndarray | None = None,
    *,
    streams: str | Sequence[str] | None = None,
    level: float = 0.9,
    period: tuple[Any, Any] | slice | None = None,
) -> Figure:
    """The predicted mean, its intervals and the observations, against their dates or labels.

    The dark band is the interval of `y`, and the light one that of `y_rep`. The warm-up is shaded.
    Nothing is drawn across a time that has no rows.

    Args:
        pred: Any prediction with `y`: draws, a point, or the result of `predict_summary`.
        data: Sites with observations, matched by id. They may cover other dates than `pred`.
        sites: The id of a site, or several. The default is the first four.
        streams: The outputs to show, observed or not. The default is those that `data` observes,
            or else all that are series.
        level: The probability of the intervals.
        period: `(first, last)`, to show only that range, as in `LabelledArray.sel`.

    Returns:
        A figure with a row of panels for each site, and a column for each output.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem("sites20")
        >>> pred = hvi.predict_hvi(0, prob, noise=True)
        >>> figure = hvi.plot_series(pred, prob.train_data, sites=[3, 7])
    """
    ids, level = _sites(require_prediction(pred).theta_M, sites), require_level(level)
    ends = (None, None) if period is None else ends_of("period", period)
    data = None if data is None else sites_of(_at(pred.theta_M, ids), data)
    outputs, y_rep = by_stream(pred.y, data), by_stream(pred.y_rep, data)
    series = [k for k, a in outputs.items() if set(a.dims) - {"draw", "stat"} == {"site", "obs"}]
    if not series:
        raise ValueError(
            "This prediction has no series, with one value for each site and row; it has "
            f"{listing(outputs) or 'no outputs'}. Pass the result of hvi.predict_hvi."
        )
    y_o = streams_of(None if data is None else data.y_o)
    if streams is None:
        streams = [name for name in series if name in y_o] or None
    y = {name: _at(outputs[name], ids) for name in chosen("streams", streams, series)}
    # An output without labels takes those of another, or failing that those of the data.
    known = [predicted_labels(_at(outputs[name], ids)) for name in series]
    known += [labels_of(data, name) for name in y_o] if data is not None else []

    def by_site(times: np.ndarray) -> _Times:
        return _Times(np.broadcast_to(times, (len(ids), times.shape[-1])), ends)

    predicted, observed = {}, {}
    for name, output in y.items():
        own = [predicted_labels(output), None if data is None else labels_of(data, name)]
        times = _first_ordered([*own, *known], output.sizes["obs"])
        predicted[name] = by_site(times)
        if data is not None and name in y_o:
            observed[name] = by_site(_observed_times(name, output, times, data))
    every = [*predicted.values(), *observed.values()]
    if not any([len(times.rows(site)) for times in every for site in range(len(ids))]):
        raise ValueError(f"Nothing is predicted or observed from {ends[0]} to {ends[1]}.")
    figure, axes = grid(len(ids), len(y), (max(10 / len(y), 4.5), 2), "Choose sites or streams.")
    for column, (name, output) in zip(axes.T, y.items(), strict=True):
        noisy = _at(y_rep[name], ids) if name in y_rep else None
        _draw_prediction(column, output, noisy, predicted[name], level, pred.warm_up)
        if name in observed:
            _draw_observations(column, y_o[name], observed[name])
        label_time(column, predicted[name].values)
        for ax, site in zip(column, ids.tolist(), strict=True):
            ax.set_title(f"site {site}", loc="left", fontsize="medium", **PLAIN)
            label(ax, y=name)
    add_legend(figure, loc="outside upper right", ncols=5)
    return figure
