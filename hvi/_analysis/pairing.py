"""Setting a prediction's outputs beside the observations that they predict."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Shaped

from hvi._analysis.periods import PeriodRows, Periods
from hvi._analysis.spread import Draws, Spread, Values, spread_of, with_lead
from hvi._data.arrays import Ids, streams_of
from hvi._data.batch import counted
from hvi._data.site_data import SiteData
from hvi._data.splits import as_dates, labels_of
from hvi._errors import DataWarning, listing, warn
from hvi._labelled import LabelledArray, raster_of
from hvi._problem.results import Prediction
from hvi._raster import require_same_cells

Labels: TypeAlias = Shaped[np.ndarray, "*site obs"]


class Paired(NamedTuple):
    """One stream on the host. The dots stand for (site, obs), or for one axis of values.

    `y_o` is NaN in the warm-up, and `spread` reads the first axis of `y` and `y_rep`.
    """

    y_o: Float[np.ndarray, "..."]
    y: Values
    y_rep: Values | None
    spread: Spread

    def at(self, *index: slice | np.ndarray) -> "Paired":
        """Some of the sites or values."""
        y_rep = None if self.y_rep is None else self.y_rep[:, *index]
        return Paired(self.y_o[index], self.y[:, *index], y_rep, self.spread)

    def predicted(self) -> tuple[Float[np.ndarray, "..."], Bool[np.ndarray, "..."]]:
        """The mean of `y`, and which observed values have a finite prediction."""
        mean = self.spread.mean(self.y)
        usable = ~np.isnan(self.y_o) & np.isfinite(mean)
        if self.y_rep is not None:
            usable &= np.isfinite(self.spread.mean(self.y_rep))
        return mean, usable


def require_prediction(pred: object) -> Prediction:
    if not isinstance(pred, Prediction):
        raise TypeError(
            f"Expected an hvi.Prediction, got {type(pred).__name__}. Pass the result of "
            "hvi.predict_hvi, or the prediction that another result holds."
        )
    return pred


def on_host(array: LabelledArray) -> np.ndarray:
    return np.asarray(jax.device_get(array.data))


def site_ids(array: LabelledArray) -> Ids:
    return array.coords.get("site", np.arange(array.sizes["site"]))


def sites_of(array: LabelledArray, data: SiteData) -> SiteData:
    """The sites of a predicted array, taken from `data` by id and read into memory."""
    if not isinstance(data, SiteData):
        raise TypeError(f"data must be an hvi.SiteData, got {type(data).__name__}.")
    require_same_cells(raster_of(array), data.raster)
    asked = site_ids(array)
    if np.array_equal(asked, data.site_ids):
        return data.load() if data.on_disk else data
    where = {str(site): k for k, site in enumerate(data.site_ids.tolist())}
    if absent := [site for site in asked.tolist() if str(site) not in where]:
        raise ValueError(
            f"The data lack the predicted site(s) {listing(absent)}. Pass the data that were "
            "predicted."
        )
    return data.load([where[str(site)] for site in asked.tolist()])


def by_stream(
    outputs: LabelledArray | Mapping[str, LabelledArray] | None, data: SiteData | None
) -> dict[str, LabelledArray]:
    """`y` or `y_rep` by name. A lone array belongs to the only stream."""
    observed = streams_of(None if data is None else data.y_o)
    if outputs is None or isinstance(outputs, Mapping) or len(observed) != 1:
        return streams_of(outputs)
    return dict.fromkeys(observed, outputs)


def predicted_labels(output: LabelledArray) -> Labels | None:
    """The labels of an output's rows."""
    return output.coords.get("obs", output.extra_coords.get("obs_label", (None, None))[1])


def shaped_like(
    name: str, output: LabelledArray, y_o: Float[np.ndarray, "site obs"]
) -> Float[np.ndarray, "lead site obs"]:
    """An output's values, which must have a row for each of these observations."""
    values = with_lead(output)
    values = values[..., None] if values.ndim == 2 else values
    if values.shape[1:] != y_o.shape:
        raise ValueError(
            f"The prediction of {name!r} is {values.shape[1:]} (site, obs), and the observations "
            f"are {y_o.shape}. Pass the data that were predicted."
        )
    return values


def _numbered(dates: Shaped[np.ndarray, " obs"]) -> dict[tuple[int, int], int]:
    """The row of each date, with a count that tells its repeats apart."""
    repeats: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
    rows = np.flatnonzero(~np.isnat(dates))
    times = dates[rows].astype(np.int64).tolist()
    return {(t, next(repeats[t])): row for t, row in zip(times, rows.tolist(), strict=True)}


def _on_predicted_rows(
    name: str, output: LabelledArray, y_o: Float[np.ndarray, "site obs"], labels: Labels | None
) -> Float[np.ndarray, "site obs"]:
    """Observations laid out like `output`: by date where both have dates, and else as they are."""
    ours = predicted_labels(output)
    if ours is None or labels is None:
        return y_o
    seen = ~np.isnan(y_o)
    if ours.shape[-1] == y_o.shape[1] and not np.any((ours != labels) & seen):
        return y_o
    predicted, observed = as_dates(ours), as_dates(labels)
    if predicted is None or observed is None:
        warn(
            f"The prediction of {name!r} and its observations have other obs labels, and are "
            "paired by position. Pass the data that were predicted.",
            DataWarning,
        )
        return y_o
    moved = np.full((len(y_o), ours.shape[-1]), np.nan)
    by_site = predicted.ndim + observed.ndim > 2
    for sites in range(len(y_o)) if by_site else [slice(None)]:
        to, of = (_numbered(a if a.ndim == 1 else a[sites]) for a in (predicted, observed))
        both = to.keys() & of.keys()
        moved[sites, [to[k] for k in both]] = y_o[sites, [of[k] for k in both]]
    if left := int(seen.sum() - np.sum(~np.isnan(moved))):
        spans = [" to ".join(_span(a)) for a in (predicted, observed)]
        warn(
            f"{left:,} of {seen.sum():,} observed value(s) of {name!r} are left out, since their "
            f"dates were not predicted. The prediction covers {spans[0]}, and the data {spans[1]}.",
            DataWarning,
        )
    return moved


def _span(dates: Labels) -> np.ndarray:
    return np.datetime_as_string(np.array([np.nanmin(dates), np.nanmax(dates)]), "auto")


def scored(pred: Prediction, y_o: Float[np.ndarray, "site obs"]) -> Float[np.ndarray, "site obs"]:
    """Observations on the predicted rows, in float64 and without those that a fit ignores."""
    return np.where(counted(y_o, pred.warm_up), np.asarray(y_o, np.float64), np.nan)


def paired(pred: Prediction, data: SiteData) -> dict[str, Paired]:
    """Each observed stream of `data`, at the predicted sites and dates after the warm-up."""
    data = sites_of(require_prediction(pred).theta_M, data)
    if data.y_o is None:
        raise ValueError("These data have no observations to compare with. Give them y_o.")
    y, y_rep, streams = by_stream(pred.y, data), by_stream(pred.y_rep, data), {}
    for name, y_o in streams_of(data.y_o).items():
        if name not in y:
            raise ValueError(
                f"The prediction has no output {name!r}; it has {listing(y) or 'none'}. Predict "
                "these data with hvi.predict_hvi."
            )
        y_o = scored(pred, _on_predicted_rows(name, y[name], y_o, labels_of(data, name)))
        fullest = y_rep.get(name, y[name])
        if not np.array_equal(fullest.coords.get("stat", ()), y[name].coords.get("stat", ())):
            raise ValueError(
                f"y and y_rep of {name!r} hold different statistics. Pass the whole result of "
                "hvi.predict_summary."
            )
        values = shaped_like(name, y[name], y_o)
        replicated = shaped_like(name, y_rep[name], y_o) if name in y_rep else None
        streams[name] = Paired(y_o, values, replicated, spread_of(fullest))
    return streams


def dates_of(output: LabelledArray) -> Labels | None:
    """Those of an output's rows, if its labels are such."""
    labels = predicted_labels(output)
    return None if labels is None else as_dates(labels)


def paired_over(pred: Prediction, data: SiteData, periods: Periods, how: str) -> dict[str, Paired]:
    """`paired`, with one value for each period in place of its observed rows."""
    streams = {}
    for name, stream in paired(pred, data).items():
        output = by_stream(pred.y, data)[name]
        if "stat" in output.dims:
            raise ValueError(
                "over= needs draws, since the quantiles of rows do not give those of a period. "
                "Use hvi.score, or score a result of hvi.predict_hvi."
            )
        period = periods.of_rows(name, dates_of(output), stream.y_o.shape[1], pred.warm_up)
        counted = ~np.isnan(stream.y_o) & ~np.isnan(period)
        totals = functools.partial(PeriodRows.of(period, counted).by_site, how=how)
        y_rep = None if stream.y_rep is None else totals(stream.y_rep)
        streams[name] = Paired(totals(stream.y_o), totals(stream.y), y_rep, stream.spread)
    return streams


interval = Draws().interval
