"""A fit's parameters and population, read off its state."""

import dataclasses
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._analysis.tables import Table, as_html, as_text
from hvi._data.batch import Batch, padded, parts, power_of_two_from, site_sample
from hvi._devices.placement import host, host_places
from hvi._guide.families import Gaussian, Normal
from hvi._guide.guide import Guide
from hvi._guide.latents import Block, Globals
from hvi._guide.shared.effect import SharedEffect
from hvi._guide.site_effects.joint import covariance_in
from hvi._guide.site_effects.population import Omega, omega_values, population
from hvi._guide.state import SITE, Role, Values
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._jax.tuning import unoptimised_options
from hvi._labelled import LabelledArray
from hvi._model.parameters import Blocks
from hvi._objective.loss import Objective
from hvi._population.arrays import factor_of
from hvi._predict.draws import drawn_state, has_population, omega_is_point, with_draws
from hvi._predict.evaluate import USUAL_DRAWS, batch_sampler
from hvi._predict.population import labelled_population
from hvi._predict.widening import InnerDraws
from hvi._problem.alone import (
    lacks_population,
    require_population,
    require_site_parameters,
    takes_users_priors,
)
from hvi._problem.problem import HybridProblem, fitted_of, precision_of, values_of
from hvi._problem.results import Fit, print_fits_as, problem_of, runnable
from hvi._types import Array, PyTree

MOST_SITES = 2048
_MOST_PRINTED = 12
_DRAWS = 1000  # a site's sd can rest on the few draws in which Omega is wide
_DRAWN_SITES = 8, 256  # the least and the most
_NUMBERS_AT_ONCE = 1 << 22  # each draw of a site takes a few matrices of its parameters
_STAGES = {
    "start": "Not fitted: these are start values.",
    "restart": "The network has been reset since the last fit. Solve again.",
    "point": "A point fit has no uncertainty.",
}


def _shortened(table: LabelledArray | None) -> LabelledArray | None:
    """All means and sds, and those slopes and correlations that are most clearly not zero."""
    if table is None:
        return None
    always = np.char.startswith(table.coords["par"][:, None], ["mean ", "sd ", "range "]).any(
        axis=1
    )
    clear = np.where(always, np.inf, np.abs(table.data[:, 0]) / (table.data[:, 1] + 1e-300))
    return table.isel(par=np.sort(np.argsort(-clear)[: always.sum() + _MOST_PRINTED]))


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """Statistics of the parameters, each table as a `LabelledArray` (par, stat).

    Attributes:
        heading: What was fitted, and how that went.
        theta_P: The globals' posterior "mean", "sd" and interval, on their own scale.
        theta_M: How the centres of the fitted sites spread: their "mean", "sd" and interval.
            "posterior sd" is the median uncertainty of one site. None where that needs the
            training data and the problem has none, and in a pooled model. For one site with no
            population, the posterior's own "mean", "sd" and interval.
        site_effects: The "sd" and correlations of Omega, on the unconstrained scale, and the
            share of the variance that covariates have "explained". None without site effects,
            and for one site.
        notes: What limits these numbers.
        population: The posterior "mean", "sd" and interval of each of `Population.by_name`. None
            without a posterior of site effects.
    """

    heading: str
    theta_P: LabelledArray
    theta_M: LabelledArray | None
    site_effects: LabelledArray | None
    notes: tuple[str, ...]
    population: LabelledArray | None = None

    def _tables(self) -> list[Table]:
        is_spread = self.theta_M is not None and "posterior sd" in self.theta_M.coords["stat"]
        titled = {
            "Global parameters": self.theta_P,
            "Site parameters" + ", across sites" * is_spread: self.theta_M,
            "Site effects (Omega, unconstrained scale)": self.site_effects,
            "Population (unconstrained scale)": _shortened(self.population),
        }
        return [
            Table(
                title,
                table.coords["stat"].tolist(),
                [(name, *row) for name, row in zip(table.coords["par"], table.data, strict=True)],
            )
            for title, table in titled.items()
            if table is not None and table.shape[0]
        ]

    def __repr__(self) -> str:
        return as_text(self.heading, self._tables(), self.notes)

    def _repr_html_(self) -> str:
        return as_html(self.heading, self._tables(), self.notes)


def require_level(level: object) -> float:
    """The probability of a central interval."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.9, got {level!r}.")
    return float(level)


def _site_values(
    guide: Guide, values: Values, batch: Batch
) -> tuple[Array, Array, Array, Array | None]:
    """g(x) and each site's centre, (par, site); its steps, (par, noise, site); and Omega.

    A step comes from moving one source of noise by one sd.
    """
    sizes, predicted = [latent.n_noise for latent in guide.latents], guide.means(values, batch.xM)
    steps = np.split(np.eye(sum(sizes), sum(sizes) + 1, 1, guide.g.dtype), np.cumsum(sizes)[:-1])
    noise = {latent.name: eps for latent, eps in zip(guide.latents, steps, strict=True)}
    rows = dict(batch.rows)
    for slot in guide.slots_on(SITE, Role.LOCATION):
        rows[slot.name] = jnp.where(jnp.isnan(rows[slot.name]), predicted, rows[slot.name])
    noise = guide.noise(sum(sizes) + 1, batch.xM.shape[1], noise)
    zeta = guide.draw(values, batch._replace(rows=rows), noise)[0].M
    omega = population(guide.pars.M, values.q).covariance() if guide.find(Omega) else None
    return predicted, zeta[:, 0], zeta[:, 1:] - zeta[:, :1], omega


def _batch_at(prob: HybridProblem, at: np.ndarray) -> Batch:
    """Stage M's part of some fitted sites. Without training data, their covariates are 0."""
    fitted = fitted_of(prob)
    xM = np.zeros((prob.schema.n_covariate, len(at)), prob.model.dtype)
    if prob.train_data is not None:
        xM = np.concatenate([batch.xM[:, :n] for n, batch in fitted.chunks(at, 256)], axis=1)
    inputs = fitted.guide.inputs(prob.state, at)
    number = at.astype(np.uint32)
    weight = np.ones(len(at), prob.model.dtype)
    return Batch(xM, number, fitted.rows_at(at), weight, inputs=inputs, identity=number)


def _table(labels: Sequence[str], stats: list[str], rows: PyTree) -> LabelledArray:
    coords = {"par": np.array(labels, str), "stat": stats}
    return LabelledArray(np.reshape(rows, (len(labels), len(stats))), ("par", "stat"), coords)


def _of_draws(draws: dict[str, np.ndarray], tails: list[float], stats: list[str]) -> LabelledArray:
    each = [np.asarray(a, np.float64) for a in draws.values()]
    return _table(list(draws), stats, [[a.mean(), a.std(), *np.quantile(a, tails)] for a in each])


def _has_effect(prob: HybridProblem) -> np.ndarray:
    effects = covariance_in(prob.model.guide).effects
    return np.isin(range(len(prob.model.pars.M)), effects)


def _unexplained(prob: HybridProblem, of_sites: np.ndarray) -> np.ndarray:
    """The variances of the site effects, with those of the groups and of space added."""
    effects, structure = prob.model.guide.all_of(SharedEffect), prob.state.structure
    return of_sites + sum(one.variances(structure[one.name]["hyper"]) for one in effects)


def _covariance_of_globals(prob: HybridProblem) -> Float[np.ndarray, "par par"]:
    q, layout, globals_ = prob.state.q, prob.model.pars.P, prob.model.guide.find(Globals)
    assert globals_ is not None
    factor = np.diag(np.sqrt(globals_.variances(q)))
    if "rho_P" in q:
        factor = factor @ factor_of(np.zeros(len(layout)), q["rho_P"], layout.blocks)
    return factor @ factor.T


def _globals(prob: HybridProblem, tails: list[float], stats: list[str]) -> LabelledArray:
    q, layout, rows = prob.state.q, prob.model.pars.P, list[np.ndarray]()
    if (draws := prob.state.draws) is not None:
        zeta = q["mu_P"][:, None] + draws.shift[: len(q["mu_P"])]
        return _of_draws(layout.by_entry(zeta), tails, stats)
    centre = np.asarray(q["mu_P"], np.float64)
    if prob.state.stage != "posterior":
        points = [[a, np.nan, np.nan, np.nan] for a in layout.by_entry(centre).values()]
        return _table(layout.entries, stats, points)
    covariance = _covariance_of_globals(prob)
    for p, at in layout.spans:
        rows.extend(np.column_stack(p.statistics(centre[at], covariance[at, at], tails)))
    return _table(layout.entries, stats, rows)


def _drawn_sites(prob: HybridProblem) -> dict[str, Float[np.ndarray, "draw site"]]:
    """At a sample of sites. Omega, the networks and shared effects can hold most of their doubt."""
    layout = prob.model.pars.M
    n_site = np.clip(_NUMBERS_AT_ONCE // (_DRAWS * len(layout) ** 2), *_DRAWN_SITES)
    at = site_sample(prob.n_site, int(n_site))
    batch = _batch_at(prob, at[padded(len(at), power_of_two_from(len(at)))])
    state = drawn_state(0, prob, _DRAWS)
    assert state.draws is not None
    objective = Objective(prob.model, host_places())
    rounds = []
    for key, part in enumerate(parts(_DRAWS, USUAL_DRAWS)):
        some = dataclasses.replace(state, draws=state.draws.at(np.arange(_DRAWS)[part]))
        with precision_of(prob):
            drawn = batch_sampler(key, prob, some, objective, USUAL_DRAWS)(batch, len(at))
        rounds.append(np.asarray(drawn.zeta.M, np.float64))
    zeta = np.concatenate(rounds, axis=1)
    inner = InnerDraws.of(prob, seed_of(0), _DRAWS)
    if inner is not None:
        zeta += inner.of_fitted_sites(batch)
    return layout.by_entry(zeta[..., : len(at)])


def _drawn_sds(prob: HybridProblem) -> Float[np.ndarray, " entry"] | float:
    if prob.train_data is None:
        return np.nan
    return np.array([np.median(theta.std(axis=0)) for theta in _drawn_sites(prob).values()])


def _sites(
    prob: HybridProblem, tails: list[float], stats: list[str]
) -> tuple[LabelledArray, LabelledArray | None]:
    pars, rows = prob.model.pars.M, []
    batch = _batch_at(prob, site_sample(prob.n_site, MOST_SITES))
    guide = prob.model.guide
    # It runs for less time than optimising it would take.
    compiled = guide.programs.jit(_site_values, guide, compiler_options=unoptimised_options())
    with precision_of(prob):
        read = compiled(*host().put((values_of(prob), batch)))
    predicted, centre, steps, omega = jax.tree.map(lambda a: np.asarray(a, np.float64), read)
    for p, at in pars.spans:
        sds = p.statistics(centre[at], np.einsum("jns,kns->jks", steps[at], steps[at])).sd
        for theta, sd in zip(p.entries_on_host(centre[at]), sds, strict=True):
            own = np.median(sd) if prob.state.stage == "posterior" and steps[at].any() else np.nan
            rows.append([theta.mean(), theta.std(), *np.quantile(theta, tails), own])
    sites = _table(pars.entries, [*stats, "posterior sd"], rows)
    if has_population(prob):
        sites.data[:, -1] = _drawn_sds(prob)
    if omega is None or lacks_population(prob):
        return sites, None
    left = np.diag(omega := omega * np.outer(*[_has_effect(prob)] * 2))
    explained = np.nan * left if prob.train_data is None else predicted.var(axis=1)
    columns = [
        np.sqrt(left),
        explained / (explained + _unexplained(prob, left)),
        omega / np.sqrt(np.outer(left, left)),
    ]
    names = ["sd", "explained", *(f"cor {p.name}" for p in pars)]
    return sites, _table(pars.labels, names, np.column_stack(columns))


def _heading(fit_or_problem: Fit | HybridProblem, prob: HybridProblem) -> str:
    sites = "1 site" if prob.n_site == 1 else f"{prob.n_site:,} sites"
    what = f"{sites}, {type(prob.approx).__name__ if prob.model.pars.M else 'pooled'}"
    if not isinstance(fit_or_problem, Fit):
        return f"HybridProblem of {what}"
    info = fit_or_problem.info
    ending = "converged" if info.converged else f"not converged, stopped by {info.reason}"
    return f"Fit of {what}: {ending} after {info.steps:,} steps"


@own_settings()
def summary(fit_or_problem: Fit | HybridProblem, *, level: float = 0.9) -> Summary:
    """A table of the global and site parameters, and of the site effects. It is a fit's repr.

    Args:
        fit_or_problem: The result of `solve`, or a problem.
        level: The probability of the central intervals.

    Returns:
        The tables, each (par, stat), which print as text and show as HTML in a notebook.
    """
    level = require_level(level)
    prob = with_draws(problem_of(fit_or_problem))
    tails = [(1 - level) / 2, (1 + level) / 2]
    stats = ["mean", "sd", *(f"{100 * t:.6g}%" for t in tails)]
    notes = [_STAGES[prob.state.stage]] if prob.state.stage in _STAGES else []
    sites = effects = None
    is_one_site = prob.n_site == 1 and has_population(prob) and takes_users_priors(prob)
    with np.errstate(all="ignore"):
        theta_P = _globals(prob, tails, stats)
        located = prob.model.guide.locates_sites and prob.state.trained
        if is_one_site:
            sites = _of_draws(_drawn_sites(prob), tails, stats)
        elif prob.model.pars.M and (prob.train_data is not None or located):
            sites, effects = _sites(prob, tails, stats)
    if prob.train_data is None and prob.model.pars.M and not is_one_site:
        lacking = "the site parameters are" if sites is None else "the explained share is"
        if sites is not None and has_population(prob):
            lacking = "the posterior sd and the explained share are"
        notes.append(f"Without training data, {lacking} not shown.")
    if sites is not None and prob.n_site > MOST_SITES:
        notes.append(f"Site statistics are those of {MOST_SITES:,} sites taken at random.")
    families = [latent.family for latent in prob.model.guide.latents if isinstance(latent, Block)]
    if not all(isinstance(family, Gaussian) for family in families):
        notes.append(
            "This posterior is not Gaussian, and these are a Gaussian's figures. Use draws."
        )
    if isinstance(fit_or_problem, Fit) and fit_or_problem.info.message:
        notes.append(fit_or_problem.info.message)
    above = None
    if takes_users_priors(prob):
        notes.append("One site has no population, so the site parameters have your priors.")
    if prob.state.draws is not None and not lacks_population(prob):
        above = _of_draws(labelled_population(prob, prob.state.draws).by_name(), tails, stats)
        if (shown := _shortened(above)) is not None and shown.shape != above.shape:
            notes.append(f"The {_MOST_PRINTED} clearest slopes and correlations are printed.")
        if omega_is_point(prob):
            notes.append("Omega is a point. Solving again gives it a posterior.")
    return Summary(_heading(fit_or_problem, prob), theta_P, sites, effects, tuple(notes), above)


@jax.jit(static_argnums=2)
def _covariance(log_var: Array, rho: Array, blocks: Blocks) -> Array:
    return Normal(log_var, rho, blocks).covariance()


def _matrix(prob: HybridProblem, values: np.ndarray) -> LabelledArray:
    names = prob.model.pars.names_M
    return LabelledArray(values, ("par", "par_2"), {"par": names, "par_2": names})


@own_settings()
def site_correlation(prob: Fit | HybridProblem) -> LabelledArray:
    """The posterior correlation of a site's parameters given the globals, unconstrained.

    Args:
        prob: A fit, or a fitted problem.

    Returns:
        (par, par_2). With site effects each site has its own, and this is their mean.
    """
    prob = runnable(prob)
    require_site_parameters(prob, "site_correlation")
    state, layout = prob.state, prob.model.pars.M
    rho = state.rows["rho"].T if "rho" in state.rows else state.q["rho_M"][:, None]
    log_var = np.zeros((len(layout), rho.shape[1]), rho.dtype)
    each = np.asarray(_covariance(*host().put((log_var, rho)), layout.blocks))
    return _matrix(prob, each.mean(axis=0, dtype=np.float64))


@own_settings()
def site_effects_covariance(prob: Fit | HybridProblem) -> LabelledArray:
    """Omega: how sites scatter around the network's prediction, on the unconstrained scale.

    Args:
        prob: A fit, or a problem, with site effects.

    Returns:
        The covariance, (par, par_2).
    """
    prob = runnable(prob)
    require_population(prob, "site_effects_covariance")
    if not prob.model.guide.find(Omega):
        raise ValueError(
            "This problem has no site effects. Fit it with approx=hvi.SiteEffectsApproximation()."
        )
    values = host().put(omega_values(dict(prob.state.q)))
    omega = _covariance(values["log_var"], values["rho"], prob.model.pars.M.blocks)
    return _matrix(prob, np.asarray(omega, np.float64) * np.outer(*[_has_effect(prob)] * 2))


@own_settings()
def explained_variance(prob: Fit | HybridProblem) -> LabelledArray:
    """For each site parameter, the share of its variance among sites that covariates explain.

    Args:
        prob: A fit, or a problem, with site effects.

    Returns:
        `var(g(x)) / (var(g(x)) + Omega)` over the fitted sites on the unconstrained scale, (par,).
        The variances of groups and of a spatial effect are added to Omega's.
    """
    prob = problem_of(prob)
    require_population(prob, "explained_variance")
    left = _unexplained(prob, np.diag(np.asarray(site_effects_covariance(prob))))
    explained = fitted_of(prob).means(np.arange(prob.n_site)).var(axis=0, dtype=np.float64)
    return LabelledArray(explained / (explained + left), ("par",), {"par": prob.model.pars.names_M})


print_fits_as(summary)
