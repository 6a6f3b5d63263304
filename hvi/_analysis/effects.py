"""What the network has learnt: each covariate's effect on each site parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hvi._analysis.plots import BLUE, GREY, PLAIN, chosen, grid, label
from hvi._analysis.summary import some_sites
from hvi._data.site_data import SiteData
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._predict.selection import select
from hvi._problem.alone import require_population
from hvi._problem.problem import HybridProblem, fitted_of
from hvi._problem.results import Fit, problem_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SITES, _STEPS = 200, 25


def _columns(prob: HybridProblem) -> dict[str, list[int]]:
    """Each covariate's columns in `xM`. A categorical one has a column for each level."""
    require_population(prob, "An effect of a covariate")
    schema = prob.schema
    names = schema.covariates or [f"xM[{j}]" for j in range(schema.n_covariate)]
    if not names:
        raise ValueError("This problem has no covariates, so there are no effects to show.")
    owner = {f"{name}={k}": name for name, levels in schema.categories.items() for k in levels}
    columns = {owner.get(name, name): [j] for j, name in enumerate(names)}
    for name, levels in schema.categories.items():
        columns[name] = [names.index(f"{name}={k}") for k in levels]
    return columns


@own_settings()
def covariate_effects(
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    covariates: Sequence[str] | None = None,
) -> dict[str, LabelledArray]:
    """The network's site parameters, T(g(x)), as one covariate varies and the others stay.

    Args:
        prob: A fit, or a fitted problem.
        data: The sites whose other covariates are kept, of which at most 200 are taken at
            random. None means the fitted sites.
        covariates: The covariates to vary. The default is all.

    Returns:
        By covariate, an array (value, site, par). The values are its levels, or span its 2.5% to
        97.5% quantiles. The mean over sites is the partial dependence.
    """
    problem = problem_of(prob)
    source, columns = select(problem, data, "new", runs_model=False).data, _columns(problem)
    sample = problem.schema.match(source.load(some_sites(source.n_site, _SITES)))
    xM = np.where(np.isnan(sample.xM), np.asarray(problem.state.x_mean), sample.xM)
    pars, effects = problem.model.pars, {}
    for name in chosen("covariates", covariates, list(columns)):
        values: Any = problem.schema.categories.get(name)
        if values is None:
            known = xM[:, columns[name][0]]
            values = np.unique(known)
            if len(values) > _STEPS:
                low, high = np.quantile(known, [0.025, 0.975])
                values = np.linspace(low, high, _STEPS)
        steps = np.eye(len(values)) if name in problem.schema.categories else values[:, None]
        varied = np.repeat(xM[None], len(values), axis=0)
        varied[:, :, columns[name]] = steps[:, None]
        zeta = _network_means(problem, varied.reshape(-1, xM.shape[1]))
        theta = np.stack(list(pars.M.by_entry(zeta.T).values()), axis=1)
        effects[name] = LabelledArray(
            theta.reshape(len(values), len(xM), -1),
            ("value", "site", "par"),
            {"value": values, "site": sample.site_ids, "par": pars.M.entries},
        )
    return effects


def _network_means(prob: HybridProblem, xM: np.ndarray) -> np.ndarray:
    """g at raw covariates in the fit's layout. It needs no drivers, so they are stand-ins."""
    return fitted_of(prob, prob.schema.for_network(SiteData(xM, {}))).means(np.arange(len(xM)))


def _effect(ax: Axes, values: np.ndarray, theta: np.ndarray) -> None:
    """One panel. `theta` is (value, site)."""
    low, high = np.quantile(theta, [0.05, 0.95], axis=1)
    if values.dtype.kind == "U":
        at = np.arange(len(values))
        ax.vlines(at, low, high, GREY, alpha=0.4, linewidth=6)
        ax.plot(at, theta.mean(axis=1), "o", color=BLUE)
        ax.set_xticks(at, values.tolist(), rotation=45, ha="right", rotation_mode="anchor", **PLAIN)
        ax.set_xlim(-0.5, len(values) - 0.5)
    else:
        ax.fill_between(values, low, high, color=GREY, alpha=0.25, linewidth=0)
        ax.plot(values, theta.mean(axis=1), color=BLUE, marker="." if len(values) < 6 else None)


@own_settings()
def plot_covariate_effects(
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    covariates: Sequence[str] | None = None,
    pars: Sequence[str] | None = None,
) -> Figure:
    """`covariate_effects` as a grid of site parameters by covariates.

    The line is the mean over sites. The band holds 90% of the sites: it shows what the other
    covariates do, and is not an uncertainty.

    Args:
        prob: A fit, or a fitted problem.
        data: As in `covariate_effects`.
        covariates: As in `covariate_effects`.
        pars: The site parameters to show. The default is all.

    Returns:
        A new figure, with (par, covariate) panels.
    """
    varied = chosen("covariates", covariates, list(_columns(problem_of(prob))))
    names = chosen("pars", pars, problem_of(prob).model.pars.M.entries)
    effects = covariate_effects(prob, data, covariates=varied)
    remedy = "Choose covariates or pars."
    figure, axes = grid(len(names), len(effects), (2.3, 2.1), remedy, sharey="row")
    for j, (covariate, effect) in enumerate(effects.items()):
        for i, name in enumerate(names):
            last = i == len(names) - 1
            _effect(axes[i, j], effect.coords["value"], effect.sel(par=name).data)
            axes[i, j].tick_params(labelbottom=last)
            label(axes[i, j], covariate if last else None, None if j else name)
    return figure
