"""Setting a prediction's outputs beside the observations that they predict."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Shaped

from hvi._data.arrays import streams_of
from hvi._data.site_data import SiteData
from hvi._errors import DataWarning, listing, warn
from hvi._labelled import LabelledArray
from hvi._problem.results import Prediction

Labels: TypeAlias = Shaped[np.ndarray, "*site obs"]


class Paired(NamedTuple):
    """One stream on the host. The dots stand for (site, obs), or for one axis of values."""

    y_o: Float[np.ndarray, "..."]
    y: Float[np.ndarray, "draw ..."]
    y_rep: Float[np.ndarray, "draw ..."] | None

    def observed(self) -> "Paired":
        """The same with one axis of observed values in place of (site, obs)."""
        seen = ~np.isnan(self.y_o)
        y_rep = None if self.y_rep is None else self.y_rep[:, seen]
        return Paired(self.y_o[seen], self.y[:, seen], y_rep)


def require_prediction(pred: object) -> Prediction:
    if not isinstance(pred, Prediction):
        raise TypeError(
            f"Expected an hvi.Prediction, got {type(pred).__name__}. Pass the result of "
            "hvi.predict_hvi, or the prediction that another result holds."
        )
    return pred


def on_host(array: LabelledArray) -> np.ndarray:
    return np.asarray(jax.device_get(array.data))


def sites_of(pred: Prediction, data: SiteData) -> SiteData:
    """The predicted sites, taken from `data` by id and read into memory."""
    if not isinstance(data, SiteData):
        raise TypeError(f"data must be an hvi.SiteData, got {type(data).__name__}.")
    asked = pred.theta_M.coords.get("site", np.arange(pred.theta_M.sizes["site"]))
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


def _draws(
    name: str, output: LabelledArray, y_o: Float[np.ndarray, "site obs"]
) -> Float[np.ndarray, "draw site obs"]:
    values = on_host(output) if "draw" in output.dims else on_host(output)[None]
    values = values[..., None] if values.ndim == 2 else values
    if values.shape[1:] != y_o.shape:
        raise ValueError(
            f"The prediction of {name!r} is {values.shape[1:]} (site, obs), and the observations "
            f"are {y_o.shape}. Pass the data that were predicted."
        )
    return values


def _as_dates(labels: Labels) -> Labels | None:
    """Labels that are dates, also as ISO text or as objects."""
    if labels.dtype.kind in "MOU":
        with contextlib.suppress(ValueError, TypeError):
            return labels.astype("M8[us]")
    return None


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
    ours = output.coords.get("obs", output.extra_coords.get("obs_label", (None, None))[1])
    if ours is None or labels is None:
        return y_o
    seen = ~np.isnan(y_o)
    if ours.shape[-1] == y_o.shape[1] and not np.any((ours != labels) & seen):
        return y_o
    predicted, observed = _as_dates(ours), _as_dates(labels)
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


def paired(pred: Prediction, data: SiteData) -> dict[str, Paired]:
    """Each observed stream of `data`, at the predicted sites and dates."""
    data = sites_of(require_prediction(pred), data)
    if data.y_o is None:
        raise ValueError("These data have no observations to compare with. Give them y_o.")
    y, y_rep, streams = by_stream(pred.y, data), by_stream(pred.y_rep, data), {}
    for name, y_o in streams_of(data.y_o).items():
        if name not in y:
            raise ValueError(
                f"The prediction has no output {name!r}; it has {listing(y) or 'none'}. Predict "
                "these data with hvi.predict_hvi."
            )
        labels = data.obs_labels
        labels = labels.get(name) if isinstance(labels, Mapping) else labels
        y_o = _on_predicted_rows(name, y[name], y_o, labels)
        replicated = _draws(name, y_rep[name], y_o) if name in y_rep else None
        streams[name] = Paired(np.asarray(y_o, np.float64), _draws(name, y[name], y_o), replicated)
    return streams


def interval(
    draws: Float[np.ndarray, "draw ..."], level: float | Float[np.ndarray, " level"]
) -> Float[np.ndarray, "2 ..."]:
    """The central interval over axis 0, which holds a further draw with probability `level`.

    NumPy's default quantiles would fall short of that by 2 / draws.
    """
    return np.quantile(draws, np.array([1 - level, 1 + level]) / 2, axis=0, method="weibull")
