"""What the network has learnt: each covariate's effect on each site parameter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hvi._analysis.plots import BLUE, GREY, PLAIN, chosen, grid, label
from hvi._data.batch import site_sample
from hvi._data.site_data import SiteData
from hvi._devices.placement import host
from hvi._errors import require_count
from hvi._guide.state import PopulationDraws
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._predict.draws import has_population, posterior_draws
from hvi._predict.predict import predict_point_hvi
from hvi._predict.selection import select
from hvi._problem.alone import require_population
from hvi._problem.features import regressor_of
from hvi._problem.problem import HybridProblem, fitted_of
from hvi._problem.results import Fit, problem_of
from hvi._types import Key

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SITES, _STEPS = 200, 25
_DRAWS = 400  # which give the ends of a 90% band to a tenth of an sd
_JITTER = 0.2  # of the distance between two levels
_MARGIN = 0.25  # of a covariate's span


class _Varied(NamedTuple):
    """Some sites, with one covariate set to each of its `values` in turn.

    Attributes:
        own: The value that each site really has, or the number of its level.
    """

    name: str
    values: np.ndarray
    xM: Float[np.ndarray, "value site covariate"]
    site_ids: np.ndarray
    own: Float[np.ndarray, " site"]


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


def _varied(
    prob: HybridProblem, data: SiteData | None, covariates: Sequence[str] | None
) -> Iterator[_Varied]:
    source = select(prob, data, "new", runs_model=False).data
    columns = _columns(prob)
    sample = prob.schema.match(source.load(site_sample(source.n_site, _SITES)))
    xM = np.where(np.isnan(sample.xM), np.asarray(prob.state.x_mean), sample.xM)
    for name in chosen("covariates", covariates, list(columns)):
        values: Any = prob.schema.categories.get(name)
        own = sample.xM[:, columns[name]]
        if values is None:
            own = own[:, 0]
            values = np.unique(xM[:, columns[name][0]])
            if len(values) > _STEPS:
                low, high = np.nanquantile(own, [0.025, 0.975])
                values = np.linspace(low, high, _STEPS)
            steps = values[:, None]
        else:
            own = own @ np.arange(len(values))
            steps = np.eye(len(values))
        varied = np.repeat(xM[None], len(values), axis=0)
        varied[:, :, columns[name]] = steps[:, None]
        yield _Varied(name, np.asarray(values), varied, sample.site_ids, own)


def _entries(
    prob: HybridProblem, zeta: Float[np.ndarray, "par ..."]
) -> Float[np.ndarray, "... par"]:
    return np.stack(list(prob.model.pars.M.by_entry(zeta).values()), axis=-1)


def _at_centre(prob: HybridProblem, varied: _Varied) -> LabelledArray:
    n_value, n_site, n_covariate = varied.xM.shape
    zeta = _network_means(prob, varied.xM.reshape(-1, n_covariate))
    coords = {"value": varied.values, "site": varied.site_ids, "par": prob.model.pars.M.entries}
    return LabelledArray(_entries(prob, zeta.T).reshape(n_value, n_site, -1), tuple(coords), coords)


def _drawn(prob: HybridProblem, varied: _Varied, draws: PopulationDraws) -> LabelledArray:
    """The mean over sites at each draw of the weights, in which g is linearised."""
    g = regressor_of(prob, host())
    each = []
    for xM in varied.xM:
        standardised = ((xM - prob.state.x_mean) / prob.state.x_sd).T.astype(prob.model.dtype)
        chunks = g.slopes(g.start, np.arange(len(xM)), standardised)
        moves = [slopes[:, g.n_global :, : len(draws.shift)] @ draws.shift for _, slopes in chunks]
        zeta = _network_means(prob, xM)[..., None] + np.concatenate(moves)
        each.append(_entries(prob, zeta.swapaxes(0, 1)).mean(axis=0))
    coords = {"value": varied.values, "par": prob.model.pars.M.entries}
    return LabelledArray(np.stack(each, axis=1), ("draw", *coords), coords)


@own_settings()
def covariate_effects(
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    covariates: Sequence[str] | None = None,
    key: Key | None = None,
    n_sample: int = _DRAWS,
) -> dict[str, LabelledArray]:
    """The network's site parameters, T(g(x)), as one covariate varies and the others stay.

    Args:
        prob: A fit, or a fitted problem.
        data: The sites whose other covariates are kept, of which at most 200 are taken at
            random. None means the fitted sites.
        covariates: The covariates to vary. The default is all.
        key: An int seed or a JAX key, for draws from the posterior of a fit with site effects.
        n_sample: The number of those draws.

    Returns:
        By covariate, an array (value, site, par). The values are its levels, or span its 2.5% to
        97.5% quantiles. The mean over sites is the partial dependence. With a `key` it is draws
        of that mean, (draw, value, par), whose quantiles give its band.
    """
    problem = problem_of(prob)
    each = _varied(problem, data, covariates)
    if key is None:
        return {varied.name: _at_centre(problem, varied) for varied in each}
    if not has_population(problem):
        raise ValueError(
            "Draws of an effect need a posterior of the network, which only a fit with site "
            "effects has. Solve with hvi.HybridPosteriorSolver and no approx, or leave key out."
        )
    draws = posterior_draws(key, problem, require_count("n_sample", n_sample))
    return {varied.name: _drawn(problem, varied, draws) for varied in each}


def strongest_effects(prob: HybridProblem, most: int) -> tuple[list[str], list[str]]:
    """So many site parameters and covariates, by their effects against the sites' spread."""
    effects = covariate_effects(prob)
    sizes = np.array([one.data.mean(axis=1).std(axis=0) for one in effects.values()])
    spreads = np.mean([one.data.std(axis=(0, 1)) for one in effects.values()], axis=0)
    sizes = np.divide(sizes, spreads, out=np.zeros_like(sizes), where=spreads > 0)

    def largest(names: Sequence[str], size: Float[np.ndarray, " name"]) -> list[str]:
        return [names[k] for k in np.sort(np.argsort(-size, kind="stable")[:most])]

    entries = prob.model.pars.M.entries
    return largest(entries, sizes.max(axis=0)), largest(list(effects), sizes.max(axis=1))


def _network_means(prob: HybridProblem, xM: np.ndarray) -> np.ndarray:
    """g at raw covariates in the fit's layout. It needs no drivers, so they are stand-ins."""
    return fitted_of(prob, prob.schema.for_network(SiteData(xM, {}))).means(np.arange(len(xM)))


def _effect(ax: Axes, values: np.ndarray, theta: Float[np.ndarray, "value member"]) -> None:
    """One panel, with the mean and the central 90% of the members."""
    low, high = np.quantile(theta, [0.05, 0.95], axis=1)
    if values.dtype.kind == "U":
        at = np.arange(len(values))
        ax.vlines(at, low, high, BLUE, alpha=0.3, linewidth=6)
        ax.plot(at, theta.mean(axis=1), "o", color=BLUE)
        ax.set_xticks(at, values.tolist(), rotation=45, ha="right", rotation_mode="anchor", **PLAIN)
        ax.set_xlim(-0.5, len(values) - 0.5)
    else:
        ax.fill_between(values, low, high, color=BLUE, alpha=0.2, linewidth=0)
        ax.plot(values, theta.mean(axis=1), color=BLUE, marker="." if len(values) < 6 else None)


def _own_estimates(ax: Axes, varied: _Varied, theta: Float[np.ndarray, " site"]) -> None:
    """As dots. Those of a level are spread sideways, and none lies far beside the line."""
    at = varied.own
    if varied.values.dtype.kind == "U":
        at = at + np.random.default_rng(0).uniform(-_JITTER, _JITTER, len(at))
    else:
        margin = _MARGIN * np.ptp(varied.values)
        at = np.where(
            (at >= varied.values[0] - margin) & (at <= varied.values[-1] + margin), at, np.nan
        )
    ax.scatter(at, theta, s=5, color=GREY, alpha=0.6, linewidths=0, zorder=0)


@own_settings()
def plot_covariate_effects(
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    covariates: Sequence[str] | None = None,
    pars: Sequence[str] | None = None,
) -> Figure:
    """`covariate_effects` as a grid of site parameters by covariates.

    The line is the mean over sites. With site effects, the band is its 90% posterior interval,
    and without `data` the dots are the fitted sites' own estimates. With another approximation
    the band holds 90% of the sites: it shows what the other covariates do, and is no uncertainty.

    Args:
        prob: A fit, or a fitted problem.
        data: As in `covariate_effects`.
        covariates: As in `covariate_effects`.
        pars: The site parameters to show. The default is all.

    Returns:
        A new figure, with (par, covariate) panels.
    """
    problem = problem_of(prob)
    each = list(_varied(problem, data, covariates))
    entries = problem.model.pars.M.entries
    names = chosen("pars", pars, entries)
    remedy = "Choose covariates or pars."
    figure, axes = grid(len(names), len(each), (2.3, 2.1), remedy, sharey="row")
    draws = posterior_draws(0, problem, _DRAWS) if has_population(problem) else None
    estimates = None
    if draws is not None and data is None:
        sites = site_sample(problem.n_site, _SITES)
        estimates = predict_point_hvi(problem, i_sites=sites).theta_M
    for j, varied in enumerate(each):
        effect = _at_centre(problem, varied) if draws is None else _drawn(problem, varied, draws)
        for i, name in enumerate(names):
            theta = effect.sel(par=name).data
            _effect(axes[i, j], varied.values, theta if draws is None else theta.T)
            if estimates is not None:
                _own_estimates(axes[i, j], varied, np.asarray(estimates.sel(par=name)))
            last = i == len(names) - 1
            axes[i, j].tick_params(labelbottom=last)
            label(axes[i, j], varied.name if last else None, None if j else name)
    return figure
