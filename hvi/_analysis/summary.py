"""The table of a fit's parameters. It draws nothing, and reads a bounded number of sites."""

import contextlib
import functools
import numbers
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._analysis.tables import Table, as_html, as_text
from hvi._devices.place import host, places_of
from hvi._fit.laplace import OMEGA, covariance
from hvi._labelled import LabelledArray
from hvi._model.parameters import Parameter
from hvi._objective.loss import Objective, Zeta, draw_globals, draw_sites, full_precision
from hvi._predict.means import covariate_chunks
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit

MOST_SITES = 2048
_STAGES = {
    "start": "Not fitted: these are start values.",
    "restart": "The network has been reset since the last fit. Solve again.",
    "point": "A point fit has no uncertainty.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """Statistics of the parameters, each table as a `LabelledArray` (par, stat).

    Attributes:
        heading: What was fitted, and how that went.
        theta_P: The globals' posterior "mean", "sd" and interval, on their own scale.
        theta_M: How the centres of the fitted sites spread: their "mean", "sd" and interval.
            "posterior sd" is the median uncertainty of one site. None where that needs the
            training data and the problem has none.
        site_effects: The "sd" and correlations of Omega, on the unconstrained scale, and the
            share of the variance that covariates have "explained". None without site effects.
        notes: What limits these numbers.
    """

    heading: str
    theta_P: LabelledArray
    theta_M: LabelledArray | None
    site_effects: LabelledArray | None
    notes: tuple[str, ...]

    def _tables(self) -> list[Table]:
        titled = {
            "Global parameters": self.theta_P,
            "Site parameters, across sites": self.theta_M,
            "Site effects (Omega, unconstrained scale)": self.site_effects,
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


def require_level(level: Any) -> float:
    """The probability of a central interval."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.9, got {level!r}.")
    return float(level)


def problem_of(fit_or_problem: Any) -> HybridProblem:
    """The problem of a fit, or the problem itself."""
    prob = fit_or_problem.probo if isinstance(fit_or_problem, Fit) else fit_or_problem
    if not isinstance(prob, HybridProblem):
        raise TypeError(
            f"Expected a Fit or a HybridProblem, got {type(prob).__name__}. Where a function "
            "takes a key, that comes first."
        )
    return prob


def precision_of(prob: HybridProblem) -> Any:
    """A context in which `prob` can be read, also after 64-bit mode has been turned off."""
    return jax.enable_x64() if prob.model.dtype == "float64" else contextlib.nullcontext()


def some_sites(n_site: int, most: int) -> np.ndarray:
    """The sorted positions of all sites, or of a fixed random sample of `most`."""
    if n_site <= most:
        return np.arange(n_site)
    return np.sort(np.random.default_rng(0).choice(n_site, most, replace=False))


def _moments(p: Parameter, centre: Any, sd: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mean and sd of T(zeta) for a normal zeta, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(64)
    weights = weights / weights.sum()
    theta = p.transform.on_host(np.asarray(centre)[..., None] + np.asarray(sd)[..., None] * nodes)
    mean = theta @ weights
    return mean, np.sqrt((theta - mean[..., None]) ** 2 @ weights)


@functools.partial(jax.jit, static_argnums=0)
def _site_values(objective: Objective, params: Any, frozen: Any, rows: Any, xM: Any) -> Any:
    """g(x) and each site's centre and sd, as (par, site); and Omega.

    The sd comes from moving each source of noise by one sd in turn.
    """
    model, q = objective.model, params["q"]
    n_P, n_M = len(model.pars.P), len(model.pars.M)
    steps = np.eye(n_P + n_M, n_P + n_M + 1, 1, model.dtype)
    eps_M = jnp.broadcast_to(steps[n_P:, :, None], (*steps[n_P:].shape, xM.shape[1]))
    with full_precision():
        predicted = jnp.stack(model.predict(params["g"], frozen, xM, q["mu_P"], None).mean)
        if "mean" in rows:
            rows = rows | {"mean": jnp.where(jnp.isnan(rows["mean"]), predicted, rows["mean"])}
        zeta_P = draw_globals(model, q, jnp.asarray(steps[:n_P]))[0]
        zeta = draw_sites(objective, params, frozen, rows, xM, None, Zeta(zeta_P, eps_M))[0]
        omega = covariance(q[OMEGA[0]], q[OMEGA[1]], model) if model.site_effects else None
    return predicted, zeta[:, 0], jnp.linalg.norm(zeta[:, 1:] - zeta[:, :1], axis=1), omega


def _read_sites(prob: HybridProblem, at: np.ndarray) -> Any:
    if prob.train_data is None:
        xM = np.zeros((prob.schema.n_covariate, len(at)), prob.model.dtype)
    else:
        parts = list(covariate_chunks(prob, prob.train_data, at, 256))
        xM = np.concatenate([x for _, x in parts], axis=1)[:, : len(at)]
    rows = {name: np.moveaxis(a[at], 0, -1) for name, a in prob.state.rows.items()}
    values = {"g": prob.built.weights, "q": prob.state.q}, prob.built.frozen, rows, xM
    with precision_of(prob):
        found = _site_values(Objective(prob.model, places_of(None)), *host().put(values))
        return jax.tree.map(lambda a: np.asarray(a, np.float64), found)


def _table(parameters: tuple[Parameter, ...], stats: list[str], rows: Any) -> LabelledArray:
    coords = {"par": np.array([p.name for p in parameters], str), "stat": stats}
    return LabelledArray(np.reshape(rows, (len(parameters), len(stats))), ("par", "stat"), coords)


def _globals(prob: HybridProblem, tails: list[float], stats: list[str]) -> LabelledArray:
    q, z, rows = prob.state.q, np.array([NormalDist().inv_cdf(t) for t in tails]), []
    spread = prob.state.spread
    variance = np.exp(q["log_var_P"].astype(np.float64)) + (spread.of_globals if spread else 0)
    for k, p in enumerate(prob.model.pars.P):
        centre, sd = float(q["mu_P"][k]), np.sqrt(variance[k])
        row = [*_moments(p, centre, sd), *np.sort(p.transform.on_host(centre + sd * z))]
        point = [p.transform.on_host(centre), np.nan, np.nan, np.nan]
        rows.append(row if prob.state.stage == "posterior" else point)
    return _table(prob.model.pars.P, stats, rows)


def _sites(
    prob: HybridProblem, tails: list[float], stats: list[str]
) -> tuple[LabelledArray, LabelledArray | None]:
    pars, rows = prob.model.pars.M, []
    predicted, centre, sd, omega = _read_sites(prob, some_sites(prob.n_site, MOST_SITES))
    for j, p in enumerate(pars):
        theta = p.transform.on_host(centre[j])
        own = np.median(_moments(p, centre[j], sd[j])[1])
        own = own if prob.state.stage == "posterior" else np.nan
        rows.append([theta.mean(), theta.std(), *np.quantile(theta, tails), own])
    sites = _table(pars, [*stats, "posterior sd"], rows)
    if omega is None:
        return sites, None
    left = np.diag(omega)
    explained = np.nan * left if prob.train_data is None else predicted.var(axis=1)
    columns = [np.sqrt(left), explained / (explained + left), omega / np.sqrt(np.outer(left, left))]
    names = ["sd", "explained", *(f"cor {p.name}" for p in pars)]
    return sites, _table(pars, names, np.column_stack(columns))


def _heading(fit_or_problem: Any, prob: HybridProblem) -> str:
    what = f"{prob.n_site:,} sites, {type(prob.approx).__name__}"
    if not isinstance(fit_or_problem, Fit):
        return f"HybridProblem of {what}"
    info = fit_or_problem.info
    ending = "converged" if info.converged else f"not converged, stopped by {info.reason}"
    return f"Fit of {what}: {ending} after {info.steps:,} steps"


def summary(fit_or_problem: Fit | HybridProblem, *, level: float = 0.9) -> Summary:
    """A table of the global and site parameters, and of the site effects. It is a fit's repr.

    Args:
        fit_or_problem: The result of `solve`, or a problem.
        level: The probability of the central intervals.
    """
    prob, level = problem_of(fit_or_problem), require_level(level)
    tails = [(1 - level) / 2, (1 + level) / 2]
    stats = ["mean", "sd", *(f"{100 * t:.6g}%" for t in tails)]
    notes = [_STAGES[prob.state.stage]] if prob.state.stage in _STAGES else []
    sites = effects = None
    with np.errstate(all="ignore"):
        theta_P = _globals(prob, tails, stats)
        if prob.train_data is not None or (prob.model.site_effects and prob.state.trained):
            sites, effects = _sites(prob, tails, stats)
    if prob.train_data is None:
        lacking = "the site parameters are" if sites is None else "the explained share is"
        notes.append(f"Without training data, {lacking} not shown.")
    if sites is not None and prob.n_site > MOST_SITES:
        notes.append(f"Site statistics are those of {MOST_SITES:,} sites taken at random.")
    if isinstance(fit_or_problem, Fit) and fit_or_problem.info.message:
        notes.append(fit_or_problem.info.message)
    return Summary(_heading(fit_or_problem, prob), theta_P, sites, effects, tuple(notes))
