"""Plots of a fit and of predictions. Each returns a new Matplotlib figure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hvi._analysis.canvas import BLUE, GREY, ORANGE, PLAIN, chosen, dots, grid, label, panels
from hvi._analysis.pairing import Paired, interval, on_host, paired, require_prediction
from hvi._analysis.summary import require_level, some_sites
from hvi._data.site_data import SiteData
from hvi._errors import require_count
from hvi._problem.results import Fit, Prediction

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LOSS_POINTS, _MOST_DOTS, _MOST_CALIBRATED = 200, 5000, 20_000


def _trace(ax: Any, steps: np.ndarray, losses: np.ndarray) -> None:
    """The losses, as the range and the mean of runs of steps."""
    starts = np.arange(0, len(steps), -(-len(steps) // _LOSS_POINTS))
    counts = np.diff(starts, append=len(steps))
    at, mean = (np.add.reduceat(a, starts) / counts for a in (steps, losses))
    low, high = np.minimum.reduceat(losses, starts), np.maximum.reduceat(losses, starts)
    ax.fill_between(at, low, high, color=BLUE, alpha=0.2, linewidth=0)
    ax.plot(at, mean, color=BLUE, marker="." if len(at) < 30 else None)


def plot_loss(fit: Fit) -> Figure:
    """The loss by step: the whole fit, and its second half. Ticks mark skipped steps."""
    if not isinstance(fit, Fit):
        raise TypeError(f"plot_loss needs the Fit that solve returned, got {type(fit).__name__}.")
    losses = np.asarray(fit.losses, np.float64)
    steps, finite = np.arange(1, len(losses) + 1), np.isfinite(losses)
    if not finite.any():
        raise ValueError("This fit has no finite loss to plot. See fit.info.")
    figure, (whole, late) = panels(2, "")
    steps, skipped, losses = steps[finite], steps[~finite], losses[finite]
    _trace(whole, steps, losses)
    _trace(late, steps[len(steps) // 2 :], losses[len(steps) // 2 :])
    if len(skipped):
        at = skipped[some_sites(len(skipped), _MOST_DOTS)]
        place = whole.get_xaxis_transform()
        whole.plot(at, np.full(len(at), 0.02), "|", color=ORANGE, transform=place, label="skipped")
        whole.legend(frameon=False)
    label(whole, "step", "loss", "all steps")
    label(late, "step", None, "second half")
    return figure


def _with_draws(pred: Prediction) -> Prediction:
    if require_prediction(pred).theta_M.sizes.get("draw", 0) < 2:
        raise ValueError("This plot needs draws. Use hvi.predict_hvi or hvi.sample_posterior.")
    return pred


def plot_pairs(pred: Prediction, *, site: Any = None, pars: Sequence[str] | None = None) -> Figure:
    """The joint draws of the global parameters and of one site's.

    Args:
        pred: Any prediction with draws.
        site: The site's id. The default is the first site.
        pars: The parameters to show, at most 10. The default is all.
    """
    theta_M, theta_P = _with_draws(pred).theta_M, pred.theta_P
    ids = theta_M.coords.get("site", np.arange(theta_M.sizes["site"]))
    site = ids[0] if site is None else site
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
            shown = some_sites(len(x), _MOST_DOTS)
            dots(ax, x[shown], y[shown])
            ax.tick_params(labelleft=j == 0)
        ax.tick_params(axis="x", labelrotation=45)
        label(ax, names[j] if i == len(names) - 1 else None, names[i] if j == 0 < i else None)
    figure.suptitle(f"site {site}", **PLAIN)
    return figure


def plot_sd_vs_mean(pred: Prediction, *, pars: Sequence[str] | None = None) -> Figure:
    """For each site parameter, the sites' posterior sd against their posterior mean."""
    theta = _with_draws(pred).theta_M
    names = chosen("pars", pars, theta.coords["par"].tolist())
    theta = theta.isel(site=some_sites(theta.sizes["site"], _MOST_DOTS))
    figure, axes = panels(len(names), "Choose pars.")
    for ax, name in zip(axes, names, strict=True):
        draws = on_host(theta.sel(par=name)).astype(np.float64)
        dots(ax, draws.mean(axis=0), draws.std(axis=0, ddof=1))
        ax.update_datalim([(0, 0)], updatex=False)
        ax.autoscale_view()
        ax.set_ylim(bottom=0)
        label(ax, "posterior mean", "posterior sd", name)
    return figure


def _streams(pred: Prediction, data: SiteData, streams: Any, most: int) -> dict[str, Paired]:
    """For each stream, up to `most` observed values that have finite predictions."""
    found, known = {}, paired(pred, data)
    for name in chosen("streams", streams, list(known)):
        y_o, y, y_rep = known[name]
        usable = ~np.isnan(y_o) & np.isfinite(y if y_rep is None else y_rep).all(axis=0)
        site, obs = np.argwhere(usable)[some_sites(int(usable.sum()), most)].T
        replicated = None if y_rep is None else y_rep[:, site, obs]
        found[name] = Paired(y_o[site, obs], y[:, site, obs], replicated)
    return found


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
        pred: Any prediction. Intervals are those of `y_rep`, or else of the noise-free `y`.
        data: The predicted sites, with observations.
        level: The probability of the intervals.
        streams: The streams to show. The default is all.
        max_points: The most observations to show in a panel, taken at random.
    """
    found = _streams(pred, data, streams, require_count("max_points", max_points))
    level = require_level(level)
    figure, axes = panels(len(found), "Choose streams.")
    for ax, (name, (y_o, y, y_rep)) in zip(axes, found.items(), strict=True):
        caption = "predicted"
        if len(y) > 1 and len(y_o):
            low, high = interval(y if y_rep is None else y_rep, level)
            missed = (y_o < low) | (y_o > high)
            ax.hlines(y_o, low, high, np.where(missed, ORANGE, BLUE), alpha=0.25, linewidth=0.8)
            noise = "without" if y_rep is None else "with"
            caption += f", {100 * level:.6g}% interval {noise} noise"
        dots(ax, y.mean(axis=0), y_o)
        limits = min(ax.get_xlim() + ax.get_ylim()), max(ax.get_xlim() + ax.get_ylim())
        ax.plot(limits, limits, color=GREY, linewidth=0.8)
        ax.set(xlim=limits, ylim=limits, box_aspect=1)
        label(ax, caption, "observed", name)
    return figure


def plot_calibration(
    pred: Prediction, data: SiteData, *, streams: Sequence[str] | None = None
) -> Figure:
    """The share of observations inside central intervals, against the intervals' probability.

    Below the diagonal, intervals are too narrow. `pred` must have been drawn with `noise=True`.
    """
    found = _streams(_with_draws(pred), data, streams, _MOST_CALIBRATED)
    if any(stream.y_rep is None for stream in found.values()):
        raise ValueError("Calibration needs replicated observations. Predict with noise=True.")
    figure, axes = panels(len(found), "Choose streams.")
    levels = np.array([*np.linspace(0.05, 0.95, 19), 0.99])
    for ax, (name, (y_o, _, y_rep)) in zip(axes, found.items(), strict=True):
        ax.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
        if len(y_o):
            low, high = interval(y_rep, levels)
            ax.plot(levels, ((low <= y_o) & (y_o <= high)).mean(axis=1), ".-", color=BLUE)
        ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), box_aspect=1)
        label(ax, "probability of the interval", "share of observations inside", name)
    return figure
