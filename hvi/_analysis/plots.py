"""Plots of a fit and of predictions. Each returns a new Matplotlib figure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from hvi._analysis.pairing import Paired, on_host, paired, require_prediction, site_ids
from hvi._analysis.spread import Spread, spread_of
from hvi._analysis.summary import require_level
from hvi._data.batch import site_sample
from hvi._data.site_data import SiteData
from hvi._errors import listing, require_count, warn
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray, name_in
from hvi._problem.results import Fit, Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#1f6fb4", "#d95f02", "#777777"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_PANELS, _LOSS_POINTS, _MOST_DOTS, _MOST_CALIBRATED = 100, 200, 5000, 20_000
_NEEDS_DRAWS = "This plot needs draws. Use hvi.predict_hvi or hvi.sample_posterior."


def pyplot() -> ModuleType:
    """Matplotlib's, which is optional and slow to import."""
    try:
        from matplotlib import pyplot as module
    except ImportError as error:
        raise ImportError("Plots need Matplotlib. Install it: pip install matplotlib") from error
    return module


def grid(
    n_row: int, n_column: int, size: tuple[float, float], remedy: str, **options: Any
) -> tuple[Figure, Any]:
    """A figure and its (row, column) panels, each `size` inches large."""
    if n_row * n_column > _MOST_PANELS:
        raise ValueError(
            f"This plot would have {n_row * n_column} panels, and {_MOST_PANELS} is the most. "
            + remedy
        )
    inches = n_column * size[0] + 0.6, n_row * size[1] + 0.6
    figure, axes = pyplot().subplots(
        n_row, n_column, figsize=inches, squeeze=False, layout="constrained", **options
    )
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.locator_params(nbins=4)
    return figure, axes


def _panels(count: int, remedy: str) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels, in rows of up to four."""
    n_row = math.ceil(count / 4)
    figure, axes = grid(n_row, math.ceil(count / n_row), (3.4, 3.2), remedy)
    for ax in axes.flat[count:]:
        ax.remove()
    return figure, list(axes.flat[:count])


def label(ax: Axes, x: object = None, y: object = None, title: object = None) -> None:
    """Set labels as they are, so that dollar signs do not start a formula."""
    for setter, text in ((ax.set_xlabel, x), (ax.set_ylabel, y), (ax.set_title, title)):
        if text is not None:
            setter(str(text), **PLAIN)


def add_legend(figure: Figure, **options: Any) -> None:
    """One legend for all panels, with each text once."""
    handles = {
        text: handle
        for ax in figure.axes
        for handle, text in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, frameon=False, **options)


def _dots(ax: Axes, x: Float[np.ndarray, " dot"], y: Float[np.ndarray, " dot"]) -> None:
    """A scatter that fades as it gets crowded."""
    alpha = float(np.clip(15 / math.sqrt(max(len(x), 1)), 0.15, 0.9))
    ax.plot(x, y, "o", color=BLUE, markersize=3, markeredgewidth=0, alpha=alpha)


def chosen(argument: str, asked: str | Sequence[str] | None, known: Sequence[str]) -> list[str]:
    """The names that were asked for, or all. That of an array stands for its entries."""
    names = list(known) if asked is None else [asked] if isinstance(asked, str) else list(asked)
    found = [[k] if k in known else [own for own in known if name_in(own) == k] for k in names]
    if not (found and all(found)):
        raise ValueError(f"{argument} must name some of {listing(known, 30)}, got {asked!r}.")
    return [label for labels in found for label in labels]


def _trace(ax: Axes, steps: Int[np.ndarray, " step"], losses: Float[np.ndarray, " step"]) -> None:
    """The losses, as the range and the mean of runs of steps."""
    starts = np.arange(0, len(steps), -(-len(steps) // _LOSS_POINTS))
    counts = np.diff(starts, append=len(steps))
    at, mean = (np.add.reduceat(a, starts) / counts for a in (steps, losses))
    low, high = np.minimum.reduceat(losses, starts), np.maximum.reduceat(losses, starts)
    ax.fill_between(at, low, high, color=BLUE, alpha=0.2, linewidth=0)
    ax.plot(at, mean, color=BLUE, marker="." if len(at) < 30 else None)


def plot_loss(fit: Fit) -> Figure:
    """The loss by step: the whole fit, and its second half. Ticks mark skipped steps.

    Args:
        fit: The result of `solve`.

    Returns:
        A figure of two panels.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"plot_loss needs the Fit that solve returned, got {type(fit).__name__}.")
    losses = np.asarray(fit.losses, np.float64)
    steps, finite = np.arange(1, len(losses) + 1), np.isfinite(losses)
    if not finite.any():
        raise ValueError("This fit has no finite loss to plot. See fit.info.")
    figure, (whole, late) = _panels(2, "")
    steps, skipped, losses = steps[finite], steps[~finite], losses[finite]
    _trace(whole, steps, losses)
    _trace(late, steps[len(steps) // 2 :], losses[len(steps) // 2 :])
    if len(skipped):
        at = skipped[site_sample(len(skipped), _MOST_DOTS)]
        place = whole.get_xaxis_transform()
        whole.plot(at, np.full(len(at), 0.02), "|", color=ORANGE, transform=place, label="skipped")
        whole.legend(frameon=False)
    label(whole, "step", "loss", "all steps")
    label(late, "step", None, "second half")
    return figure


def _site_parameters(pred: Prediction) -> LabelledArray:
    if "fold" in require_prediction(pred).theta_M.dims:
        raise ValueError(
            "Each period's fit has its own site parameters. Plot a prediction of one of cv.fits."
        )
    return pred.theta_M


def has_interval(spread: Spread, level: float) -> bool:
    """Whether there is one to draw. A summary that has others instead is warned of."""
    if (lacks := spread.lacks(level)) and spread.levels([]):
        warn(lacks)
    return spread.varies and not lacks


@own_settings()
def plot_pairs(
    pred: Prediction, *, site: int | float | str | None = None, pars: Sequence[str] | None = None
) -> Figure:
    """The joint draws of the global parameters and of one site's.

    Args:
        pred: Any prediction with draws.
        site: The site's id. The default is the first site.
        pars: The parameters to show, at most 10. The default is all.

    Returns:
        A figure with each parameter's histogram on the diagonal, and each pair below it.
    """
    theta_M, theta_P = _site_parameters(pred), pred.theta_P
    if theta_M.sizes.get("draw", 0) < 2:
        raise ValueError(_NEEDS_DRAWS)
    site = site_ids(theta_M)[0] if site is None else site
    if np.ndim(site):
        raise ValueError(f"site must be one site's id, got {site!r}.")
    if "fold" in theta_P.dims:  # each fold has its own globals, so they pair with no one site
        theta_P = theta_P.isel(fold=0, par=[])
    draws = {
        name: values
        for theta in (theta_P, theta_M.sel(site=site))
        for name, values in zip(theta.coords["par"].tolist(), on_host(theta).T, strict=True)
    }
    names = chosen("pars", pars, list(draws))
    size = max(1.8, 3.2 / len(names))
    figure, axes = grid(len(names), len(names), (size, size), "Choose pars.", sharex="col")
    for i, j in np.ndindex(axes.shape):
        x, y, ax = draws[names[j]].astype(np.float64), draws[names[i]], axes[i, j]
        if j > i:
            ax.remove()
            continue
        if j == i:
            ax.hist(x[np.isfinite(x)], bins=25, color=BLUE)
            ax.set_yticks([])
            ax.spines["left"].set_visible(False)
        else:
            shown = site_sample(len(x), _MOST_DOTS)
            _dots(ax, x[shown], y[shown])
            ax.tick_params(labelleft=j == 0)
        ax.tick_params(axis="x", labelrotation=45)
        label(ax, names[j] if i == len(names) - 1 else None, names[i] if j == 0 < i else None)
    figure.suptitle(f"site {site}", **PLAIN)
    return figure


@own_settings()
def plot_sd_vs_mean(pred: Prediction, *, pars: Sequence[str] | None = None) -> Figure:
    """For each site parameter, the sites' posterior sd against their posterior mean.

    Args:
        pred: Any prediction with draws, or their summary.
        pars: The site parameters to show. The default is all.

    Returns:
        A figure with one panel a parameter, and one dot a site for up to 5,000 sites.
    """
    theta = _site_parameters(pred)
    if not (spread := spread_of(theta)).varies:
        raise ValueError(_NEEDS_DRAWS)
    if not theta.sizes["par"]:
        raise ValueError("A pooled model has no site parameters. hvi.plot_pairs shows the globals.")
    names = chosen("pars", pars, theta.coords["par"].tolist())
    theta = theta.isel(site=site_sample(theta.sizes["site"], _MOST_DOTS))
    figure, axes = _panels(len(names), "Choose pars.")
    for ax, name in zip(axes, names, strict=True):
        values = on_host(theta.sel(par=name))
        _dots(ax, spread.mean(values), spread.sd(values))
        ax.update_datalim([(0, 0)], updatex=False)
        ax.autoscale_view()
        ax.set_ylim(bottom=0)
        label(ax, "posterior mean", "posterior sd", name)
    return figure


def _streams(
    pred: Prediction, data: SiteData, streams: Sequence[str] | None, most: int
) -> dict[str, Paired]:
    """For each stream, up to `most` observed values after the warm-up, with finite predictions."""
    shown, known = {}, paired(pred, data)
    for name in chosen("streams", streams, list(known)):
        _, usable = known[name].predicted()
        shown[name] = known[name].at(*np.argwhere(usable)[site_sample(int(usable.sum()), most)].T)
    return shown


@own_settings()
def plot_observed_vs_predicted(
    pred: Prediction,
    data: SiteData,
    *,
    level: float = 0.9,
    streams: Sequence[str] | None = None,
    max_points: int = 1000,
) -> Figure:
    """Observations against their predicted mean, with the intervals as horizontal bars.

    Args:
        pred: Any prediction or summary. Intervals are those of `y_rep`, or else of the noise-free
            `y`. The warm-up is left out.
        data: The predicted sites, with observations.
        level: The probability of the intervals.
        streams: The streams to show. The default is all.
        max_points: The most observations to show in a panel, taken at random.

    Returns:
        A figure with one panel a stream. Intervals that miss their observation are orange.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem()
        >>> pred = hvi.predict_hvi(0, prob, prob.test_data, noise=True)
        >>> figure = hvi.plot_observed_vs_predicted(pred, prob.test_data)
    """
    shown = _streams(pred, data, streams, require_count("max_points", max_points))
    level = require_level(level)
    figure, axes = _panels(len(shown), "Choose streams.")
    for ax, (name, (y_o, y, y_rep, spread)) in zip(axes, shown.items(), strict=True):
        caption = "predicted"
        if has_interval(spread, level) and len(y_o):
            low, high = spread.interval(y if y_rep is None else y_rep, level)
            missed = (y_o < low) | (y_o > high)
            ax.hlines(
                y_o,
                low,
                high,
                [ORANGE if miss else BLUE for miss in missed],
                alpha=0.25,
                linewidth=0.8,
            )
            noise = "without" if y_rep is None else "with"
            caption += f", {100 * level:.6g}% interval {noise} noise"
        _dots(ax, spread.mean(y), y_o)
        limits = min(ax.get_xlim() + ax.get_ylim()), max(ax.get_xlim() + ax.get_ylim())
        ax.plot(limits, limits, color=GREY, linewidth=0.8)
        ax.set(xlim=limits, ylim=limits, box_aspect=1)
        label(ax, caption, "observed", name)
    return figure


@own_settings()
def plot_calibration(
    pred: Prediction, data: SiteData, *, streams: Sequence[str] | None = None
) -> Figure:
    """The share of observations inside central intervals, against the intervals' probability.

    Below the diagonal, intervals are too narrow.

    Args:
        pred: A prediction that was drawn with `noise=True`. Of a summary, each pair of quantiles
            such as 0.05 and 0.95 gives one point. The warm-up is left out.
        data: The predicted sites, with observations.
        streams: The streams to show. The default is all.

    Returns:
        A figure with one panel a stream.
    """
    shown = _streams(pred, data, streams, _MOST_CALIBRATED)
    spread = next(iter(shown.values())).spread
    if not (levels := spread.levels([*np.linspace(0.05, 0.95, 19), 0.99])):
        raise ValueError(spread.lacks(0.9) or _NEEDS_DRAWS)
    if any(stream.y_rep is None for stream in shown.values()):
        raise ValueError("Calibration needs replicated observations. Predict with noise=True.")
    figure, axes = _panels(len(shown), "Choose streams.")
    for ax, (name, (y_o, _, y_rep, _)) in zip(axes, shown.items(), strict=True):
        ax.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
        if y_rep is not None and len(y_o):
            low, high = spread.intervals(y_rep, levels)
            ax.plot(levels, ((low <= y_o) & (y_o <= high)).mean(axis=1), ".-", color=BLUE)
        ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), box_aspect=1)
        label(ax, "probability of the interval", "share of observations inside", name)
    return figure
