"""The prior predictive check and the visual predictive check: quantiles, observed and simulated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from hvi._analysis.pairing import interval
from hvi._analysis.plots import BLUE, GREY, ORANGE, PLAIN, add_legend, chosen, grid, label
from hvi._analysis.series import label_time
from hvi._analysis.summary import require_level
from hvi._data.arrays import streams_of
from hvi._data.batch import counted, site_sample
from hvi._data.schema import without_series
from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._devices.placement import fetch
from hvi._errors import NonFiniteWarning, listing, require_count, warn
from hvi._jax.settings import own_settings
from hvi._labelled import ordered
from hvi._predict.outputs import Wanted, require_drawable
from hvi._predict.predict import Predictor
from hvi._predict.selection import Selection, observed_selection
from hvi._predict.simulate import simulating
from hvi._problem.alone import takes_users_priors
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, runnable
from hvi._types import Key

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The model runs at a sample of sites with about so many rows, within these numbers of sites.
_MOST_ROWS = 1_000_000
_FEWEST_SITES = 32
_MOST_SITES = 2000
_MOST_VALUES = 100_000  # observed values whose replicates are kept: 80 MB at 200 draws
_MOST_DOTS = 2000  # more would hide the bands

_MOST_BINS = 50  # about what a panel can show
_FEWEST_BINS = 8  # with very few observations, small bins say more than a single one
_LEAST_IN_BIN = 10  # below that, the outer quantiles are little more than the extremes
# Where each site has times of its own, a bin has at least this share of a row's values. It may hold
# twice as many, so the samples that all sites give at about one time are not parted.
_OF_A_ROW = 0.7
# In time, no bin or line spans a step that is so many times the median one, if that step is also
# wider than a bin would be.
_GAP = 10

_BAND = 0.95  # the share of simulations in a band, as is usual in a visual predictive check
# Bands so many times as high as the observations' range would flatten those on a linear axis.
_DWARFS = 10


class _Axis(NamedTuple):
    """Where one stream's values lie along the plot.

    Attributes:
        values: Numbers or dates. They broadcast to (site, obs).
        title: None for dates.
        is_time: Whether a stretch without values is a gap in a series.
    """

    values: Shaped[np.ndarray, "..."]
    title: str | None
    is_time: bool


class _Observed(NamedTuple):
    """The values of one stream that are shown, in the order of `x`."""

    site: Int[np.ndarray, " value"]
    row: Int[np.ndarray, " value"]
    x: Shaped[np.ndarray, " value"]
    y: Float[np.ndarray, " value"]


def _along_rows(selection: Selection, name: str, n_row: int) -> _Axis:
    """By the rows' dates or numeric labels, or else their positions."""
    labels = selection.labels(name, n_row)
    times = None if labels is None else ordered(labels)
    if times is None:
        return _Axis(np.arange(n_row), "row", is_time=True)
    if times.dtype.kind == "M":
        return _Axis(times, None, is_time=True)
    if times.dtype.kind == "m":
        return _Axis(times / np.timedelta64(1, "D"), "days", is_time=False)
    return _Axis(times, "obs", is_time=False)


def _along(x: str, selection: Selection, n_row: int) -> _Axis | None:
    """By a driver or a covariate. None if the driver has other rows than the stream."""
    data = selection.data
    if x not in data.xP:
        column = list(data.covariates or ()).index(x)
        return _Axis(selection.rows_of(data.xM)[:, column, None], x, is_time=False)
    if data.xP[x].shape[1:] not in ((), (1,), (n_row,)):
        return None
    values = without_series(data, {x: data.xP[x]}).load(selection.positions).xP[x]
    values = np.asarray(values, float).reshape(len(values), -1)
    if x not in data.date_origins:
        return _Axis(values, x, is_time=False)
    seconds = np.round(86_400 * values).astype("m8[s]")
    return _Axis(np.datetime64(data.date_origins[x], "s") + seconds, x, is_time=True)


def _axes_for(x: str | None, selection: Selection, n_rows: dict[str, int]) -> dict[str, _Axis]:
    """A stream with other rows than the driver `x` is drawn along its own."""
    data = selection.data
    known = [*data.xP, *(data.covariates or ())]
    if x is not None and not (isinstance(x, str) and x in known):
        given = repr(x) if isinstance(x, str) else type(x).__name__
        raise ValueError(
            f"x must name a driver or a covariate, got {given}. The data have "
            f"{listing(known, 30) or 'none'}. Leave x out to plot along the rows."
        )
    axes = {name: None if x is None else _along(x, selection, n) for name, n in n_rows.items()}
    if x is not None and not any(axes.values()):
        raise ValueError(
            f"The driver {x!r} has the shape {data.xP[x].shape[1:]} at a site, and the streams "
            f"have {listing(dict.fromkeys(n_rows.values()))} rows. Name a driver with one value a "
            "row or a site, or leave x out to plot along the rows."
        )
    return {name: axes[name] or _along_rows(selection, name, n) for name, n in n_rows.items()}


def _observed(
    y_o: Float[np.ndarray, "site obs"], axis: _Axis, warm_up: int, most: int
) -> _Observed:
    """Up to `most` of the values after the warm-up that have a place on the axis."""
    x = np.broadcast_to(axis.values, y_o.shape)
    site, row = np.nonzero(counted(y_o, warm_up) & ~np.isnan(x))
    kept = site_sample(len(site), most)
    kept = kept[np.argsort(x[site[kept], row[kept]], kind="stable")]
    site = site[kept]
    row = row[kept]
    return _Observed(site, row, x[site, row], y_o[site, row].astype(float))


def _replicates(
    predictor: Predictor, observed: dict[str, _Observed]
) -> dict[str, Float[np.ndarray, "draw value"]]:
    """Those of the shown values alone. What is not finite becomes NaN."""
    dtype = predictor.selection.prob.model.dtype
    n_draw = predictor.n_draw
    kept = {name: np.empty((n_draw, len(one.y)), dtype) for name, one in observed.items()}
    for chunk, results in predictor:
        for name, one in observed.items():
            y_rep = fetch(results.y_rep[name])
            y_rep = y_rep.reshape(*y_rep.shape[:2], -1)
            here = (chunk.part.start <= one.site) & (one.site < chunk.part.stop)
            values = y_rep[:n_draw, one.site[here] - chunk.part.start, one.row[here]]
            kept[name][:, here] = np.where(np.isfinite(values), values, np.nan)
    for name, values in kept.items():
        if np.isnan(values).any():
            warn(
                f"{100 * np.isnan(values).mean():.3g}% of the simulated values of {name!r} are not "
                "finite, and are left out. Check the drivers, and whether the priors allow "
                "parameters at which the model fails.",
                NonFiniteWarning,
            )
    return kept


def _stretches(x: Float[np.ndarray, " value"], is_time: bool) -> list[slice]:
    """The parts of rising `x` between its gaps."""
    steps = np.diff(x)
    cuts = np.zeros(0, int)
    if is_time and steps.any():
        longest = max(_GAP * np.median(steps[steps > 0]), (x[-1] - x[0]) / _MOST_BINS)
        cuts = 1 + np.flatnonzero(steps > longest)
    return list(map(slice, [0, *cuts], [*cuts, len(x)]))


def _bin_size(observed: _Observed) -> int:
    """The least number of values in a bin."""
    n_value = len(observed.y)
    wanted = max(n_value / _MOST_BINS, _LEAST_IN_BIN)
    if len(np.unique(observed.x)) > _MOST_BINS:
        wanted = max(wanted, _OF_A_ROW * n_value / len(np.unique(observed.row)))
    return max(int(min(wanted, n_value / _FEWEST_BINS)), 1)


def _bins(x: Float[np.ndarray, " value"], stretch: slice, size: int) -> list[slice]:
    """Cut a stretch of rising `x` into bins of `size` to twice as many values.

    Each cut is at the widest step that this allows, so that samples which were taken at about the
    same time stay together. Equal `x` are never parted, however many they are.
    """
    cuts = stretch.start + 1 + np.flatnonzero(np.diff(x[stretch]))
    cuts = cuts[stretch.stop - cuts >= size / 2]  # a smaller rest joins the last bin
    edges = [stretch.start]
    while cuts.size and cuts[-1] >= edges[-1] + size:
        first, last = np.searchsorted(cuts, [edges[-1] + size, edges[-1] + 2 * size])
        allowed = cuts[first : max(last, first + 1)]
        edges.append(allowed[np.argmax(x[allowed] - x[allowed - 1])])
    return list(map(slice, edges, [*edges[1:], stretch.stop]))


def _statistics(
    values: Float[np.ndarray, "draw value"], shares: list[float] | None
) -> Float[np.ndarray, "draw statistic"]:
    """Each draw's quantiles at these shares, or else its mean. NaN are left out."""
    is_known = ~np.isnan(values)
    has_any = is_known.any(axis=1)
    found = np.full((len(values), len(shares or [0])), np.nan)
    if shares is None:
        found[has_any, 0] = np.nanmean(values[has_any], axis=1, dtype=float)
    elif has_any.any():
        quantile = np.quantile if is_known.all() else np.nanquantile  # the first is much faster
        found[has_any] = quantile(values[has_any].astype(float), shares, axis=1).T
    return found


class _Curves(NamedTuple):
    """The statistics of the bins in one stretch, observed and as the ends of their bands."""

    x: Shaped[np.ndarray, " bin"]
    observed: Float[np.ndarray, "statistic bin"]
    bands: Float[np.ndarray, "2 statistic bin"]

    @property
    def is_outside(self) -> Bool[np.ndarray, "statistic bin"]:
        return (self.observed < self.bands[0]) | (self.observed > self.bands[1])


def _curves(
    observed: _Observed,
    replicates: Float[np.ndarray, "draw value"],
    is_time: bool,
    shares: list[float] | None,
) -> list[_Curves]:
    x = observed.x.astype(float)
    size = _bin_size(observed)
    curves = []
    for stretch in _stretches(x, is_time):
        bins = _bins(x, stretch, size)
        middles = observed.x[[(one.start + one.stop - 1) // 2 for one in bins]]
        seen = [_statistics(observed.y[None, one], shares)[0] for one in bins]
        bands = [interval(_statistics(replicates[:, one], shares), _BAND) for one in bins]
        curves.append(_Curves(middles, np.stack(seen, axis=-1), np.stack(bands, axis=-1)))
    return curves


def _draw_curves(ax: Axes, curves: _Curves, titles: list[str]) -> None:
    """The middle statistic is drawn stronger than the outer two."""
    for k, title in enumerate(titles):
        is_middle = k == len(titles) // 2
        alpha = 0.4 if is_middle else 0.18
        band: dict[str, Any] = {"color": BLUE, "alpha": alpha, "label": f"simulated {title}"}
        if len(curves.x) > 1:
            # The edge shows a band that has no height, as those of small counts may.
            ax.fill_between(curves.x, *curves.bands[:, k], linewidth=1, **band)
        else:
            ax.vlines(curves.x, *curves.bands[:, k], linewidth=8, **band)
        style = "k.-" if is_middle else "k.--"
        line: dict[str, Any] = {"linewidth": 1.2 if is_middle else 0.8, "markersize": 4}
        ax.plot(curves.x, curves.observed[k], style, label=f"observed {title}", **line)
    statistic, outside = np.nonzero(curves.is_outside)
    if len(outside):
        marks = curves.x[outside], curves.observed[statistic, outside]
        ax.plot(*marks, "o", color=ORANGE, markersize=4.5, label="outside its band")


def _scale_to_both(ax: Axes, y_o: Float[np.ndarray, " value"], curves: list[_Curves]) -> None:
    """Take logarithms where the bands dwarf the observations, as wide priors make them do."""
    ends = np.concatenate([one.bands.ravel() for one in curves])
    ends = ends[~np.isnan(ends)]
    spread = np.ptp(y_o)
    if not (ends.size and np.ptp(ends) > _DWARFS * spread > 0):
        return
    if min(ends.min(), y_o.min()) > 0:
        ax.set_yscale("log")
    else:
        # It is linear up to the power of ten below the largest observation, where it has a tick.
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(np.abs(y_o).max())))


def _draw_stream(
    ax: Axes,
    observed: _Observed,
    replicates: Float[np.ndarray, "draw value"],
    is_time: bool,
    level: float,
) -> None:
    if not len(observed.y):
        ax.text(0.5, 0.5, "no observations", ha="center", color=GREY, transform=ax.transAxes)
        return
    low = (1 - level) / 2
    outer = f"{100 * low:.6g}% and {100 * (1 - low):.6g}% quantiles"
    shares: list[float] | None = [low, 0.5, 1 - low]
    titles = [outer, "median", outer]
    is_binary = all(np.all((a == 0) | (a == 1) | np.isnan(a)) for a in (observed.y, replicates))
    if is_binary:  # its quantiles are 0 or 1, and say next to nothing
        shares = None
        titles = ["share of ones"]
    shown = site_sample(len(observed.y), _MOST_DOTS)
    dots: dict[str, Any] = {"markersize": 2.5, "markeredgewidth": 0, "alpha": 0.4, "zorder": 0}
    ax.plot(observed.x[shown], observed.y[shown], "o", color=GREY, label="observations", **dots)
    curves = _curves(observed, replicates, is_time, shares)
    for one in curves:
        _draw_curves(ax, one, titles)
    _scale_to_both(ax, observed.y, curves)


def _sample_of_sites(selection: Selection) -> Selection:
    n_row = sum(y_o.shape[1] for y_o in streams_of(selection.data.y_o).values())
    most = int(np.clip(_MOST_ROWS // n_row, _FEWEST_SITES, _MOST_SITES))
    return selection.of(site_sample(len(selection), most))


def _source(prob: HybridProblem) -> str:
    require_drawable(prob, "plot_predictive")
    if prob.state.stage == "point":
        raise ValueError(
            "A point fit has no spread to simulate from. Solve with hvi.HybridPosteriorSolver, or "
            "pass the unsolved problem to check its priors."
        )
    return "posterior" if prob.state.stage == "posterior" else "prior"


@own_settings()
def plot_predictive(
    key: Key,
    prob_or_fit: Fit | HybridProblem,
    x: str | None = None,
    *,
    data: SiteData | None = None,
    sites: str | None = None,
    streams: str | Sequence[str] | None = None,
    level: float = 0.9,
    n_sample_pred: int = 200,
    gdevs: GDevs | str | None = None,
) -> Figure:
    """The observations' quantiles over those of simulated data sets, in bins along `x`.

    Before a fit the sets come from the priors, which is the prior predictive check. After one they
    come from the posterior, which is a visual predictive check. Each set has the rows and the gaps
    of the observations, so its quantiles are computed from as many values as theirs. A band holds
    95% of the sets' quantiles. The warm-up is left out, and large data are sampled.

    Args:
        key: An int seed or a JAX key.
        prob_or_fit: An unsolved problem, or a fit with a posterior.
        x: A driver with one value a row or a site, or a covariate. The default is the rows' dates
            or labels, which also serve a stream that has other rows than the driver.
        data: Sites with observations. None means the training sites.
        sites: After a fit, "new" draws each site from the population, as if it had not been
            observed, and "fitted" from its own posterior. The default is "new", unless the fit has
            only one site.
        streams: The streams to show. The default is all.
        level: The share of the values between the two outer quantiles.
        n_sample_pred: The number of simulated data sets.
        gdevs: Where the network and the process model run.

    Returns:
        A figure with one panel a stream. An observed quantile outside its band is orange. A stream
        of zeros and ones shows their mean in place of quantiles.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem("sites20")
        >>> figure = hvi.plot_predictive(0, prob, x="S1")
    """
    prob = runnable(prob_or_fit)
    source = _source(prob)
    level = require_level(level)
    n_draw = require_count("n_sample_pred", n_sample_pred, 2)
    if sites is None:
        is_alone = source == "posterior" and data is None and takes_users_priors(prob)
        sites = "fitted" if is_alone else "new"
    everywhere = observed_selection(prob, data, sites)
    selection = _sample_of_sites(everywhere)
    names = list(dict.fromkeys(chosen("streams", streams, list(prob.model.observations))))
    y_o = {name: selection.rows_of(streams_of(selection.data.y_o)[name]) for name in names}
    axes = _axes_for(x, selection, {name: y_o[name].shape[1] for name in names})
    most = _MOST_VALUES // len(names)
    warm_up = prob.model.process.warm_up
    observed = {name: _observed(y_o[name], axes[name], warm_up, most) for name in names}
    predictor = simulating(key, selection, source, n_draw, gdevs, wanted=Wanted(tuple(names)))
    replicates = _replicates(predictor, observed)

    figure, panels = grid(len(names), 1, (8.5, 3.6 if len(names) == 1 else 2.6), "Choose streams.")
    for ax, name in zip(panels[:, 0], names, strict=True):
        ax.locator_params(nbins=7)
        _draw_stream(ax, observed[name], replicates[name], axes[name].is_time, level)
        if len(observed[name].x):
            label_time([ax], observed[name].x)
        label(ax, axes[name].title, name)
    title = "prior predictive check" if source == "prior" else "visual predictive check"
    if len(selection) < len(everywhere):
        title += f", {len(selection):,} of {len(everywhere):,} sites"
    panels[0, 0].set_title(title, loc="left", fontsize="medium", **PLAIN)
    add_legend(figure, loc="outside lower center", ncols=3, fontsize="small")
    return figure
