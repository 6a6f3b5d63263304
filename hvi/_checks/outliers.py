"""Naming the sites that lie far outside the population. The process model is not run for this.

A site's fitted effect e is shrunk toward the population. With S its posterior variance, and Omega
the population's, the share of it that its own observations decide is r = 1 - S / Omega. Undoing
the shrinkage leaves what the observations say alone, and that estimate's error:

    d = e / r,      v = S / r,      d ~ N(0, Omega + v)

An outlier pulls the population's centre toward itself and widens Omega, and so hides. Both are
therefore estimated anew from quantiles of d, one parameter at a time.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from scipy import special

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._devices.placement import host
from hvi._errors import DataWarning, listing
from hvi._guide.shared.effect import SharedEffect
from hvi._guide.site_effects.population import Omega, omega_values
from hvi._population.arrays import factor_of
from hvi._problem.features import regressor_of
from hvi._problem.problem import HybridProblem

# With fewer sites, one outlier is among those that set the width.
_FEWEST_SITES = 6
# Where a site's observations decide less of its effect, undoing the shrinkage magnifies rounding.
_LEAST_OWN_SHARE = 0.05
# The quantile of the distances that sets the width. A quarter of the sites may be outliers.
_QUANTILE = 0.75
# That quantile gives the width about as well as the sd of half as many normal sites does.
_EFFICIENCY = 0.5
# The share of studies with a normal population in which some site is named by chance.
_FALSE_ALARMS = 1e-3
# Real populations have heavier tails. Student's t of so many degrees of freedom stands for them,
# and of studies with such tails, this share may have a site named.
_HEAVY_DEGREES = 7
_HEAVY_ALARMS = 0.05


def _own_effects(prob: HybridProblem) -> list[int]:
    """The positions of the site parameters in which each site has an effect of its own."""
    omega = prob.model.guide.find(Omega)
    return [] if omega is None else list(omega.covariance.effects)


def _covariance(
    prob: HybridProblem, values: dict[str, np.ndarray]
) -> Float[np.ndarray, "par par site"]:
    """That which `log_var` and `rho` describe. They have sites first, if they have any."""
    log_var, rho = (np.atleast_2d(values[name]).T for name in ("log_var", "rho"))
    factor = factor_of(log_var, rho, prob.model.pars.M.blocks)
    return np.einsum("iks,jks->ijs", factor, factor)


def _fitted_effects(prob: HybridProblem) -> Float[np.ndarray, "par site"]:
    """How far each site lies from where its covariates, groups and place put it.

    Its stored mean m is that with the shared effects at zero. If they add up to o, and R is its
    response to those in parameters without an own effect, then

        e = m + (S inv(Omega) + R) o - g(x) - o
    """
    state = prob.state
    g = regressor_of(prob, host())  # as the fit has run it, so that nothing more is compiled
    effects = (state.rows["mean"] - state.rows["unseen"]).T - g.centres(g.start)[0][g.n_global :]
    shared = prob.model.guide.all_of(SharedEffect)
    if not shared:
        return effects
    offset = np.zeros_like(effects)
    for one in shared:
        structure = state.structure[one.name]
        offset += one.spread_out(one.values_at(structure, structure["places"], structure["value"]))
    pull = np.linalg.solve(_covariance(prob, omega_values(state.q))[..., 0], offset)
    effects += np.einsum("ijs,js->is", _covariance(prob, state.rows), pull)
    if "response" in state.rows:
        plain = np.delete(offset, _own_effects(prob), axis=0)
        effects += np.einsum("sij,js->is", state.rows["response"], plain)
    return effects - offset


def robust_scores(
    estimates: Float[np.ndarray, " site"], variances: Float[np.ndarray, " site"]
) -> Float[np.ndarray, " site"]:
    """z = (d - median d) / sqrt(tau^2 + v), with tau such that |z| has a normal's upper quartile.

    A site's |z| is at most q if tau^2 >= (d - median d)^2 / q^2 - v. So tau^2 is that quantile of
    the right side, or else 0.
    """
    distances = estimates - np.median(estimates)
    quantile = special.ndtri((1 + _QUANTILE) / 2)
    between = max(np.quantile((distances / quantile) ** 2 - variances, _QUANTILE), 0)
    return distances / np.sqrt(between + variances)


def furthest_by_chance(n_site: int, n_effect: int) -> float:
    """The |z| that no site should reach, by Bonferroni's bound over all sites and parameters.

    Few sites give an uncertain width, and many reach far into any heavy tails.
    """
    n_tail = 2 * n_site * n_effect
    if_normal = -special.stdtrit(_EFFICIENCY * (n_site - 1), _FALSE_ALARMS / n_tail)
    if_heavy = -special.stdtrit(_HEAVY_DEGREES, _HEAVY_ALARMS / n_tail)
    return float(max(if_normal, if_heavy))


def _outlying(prob: HybridProblem, at: list[int]) -> Float[np.ndarray, "effect site"]:
    """|z| where it is beyond chance, and elsewhere 0, for the parameters `at`."""
    effects = _fitted_effects(prob)[at]
    variances = np.exp(prob.state.rows["log_var"].T[at].astype(float))
    omega = np.exp(np.asarray(omega_values(prob.state.q)["log_var"], float)[at])
    shares = 1 - variances / omega[:, None]
    scores = np.zeros_like(effects)
    for score, effect, variance, share in zip(scores, effects, variances, shares, strict=True):
        known = np.isfinite(effect) & (share > _LEAST_OWN_SHARE)
        if known.sum() >= _FEWEST_SITES:
            own = share[known]
            z = np.abs(robust_scores(effect[known] / own, variance[known] / own))
            score[known] = np.where(z > furthest_by_chance(len(z), len(at)), z, 0)
    return scores


class OutlyingSites(Inspection):
    """Some sites' own effects are far larger than the other sites' could be."""

    name = "outlier"
    category = DataWarning

    def findings(self, fit: Examined) -> Iterator[Finding]:
        prob = fit.prob
        at = _own_effects(prob)
        if not at or prob.n_site < _FEWEST_SITES:
            return
        with np.errstate(all="ignore"):
            scores = _outlying(prob, at)
        by_site = scores.max(axis=0)
        if not by_site.any():
            return
        worst_first = np.argsort(-by_site)[: np.count_nonzero(by_site)]
        names = np.array(prob.model.pars.M.labels)[at][scores.any(axis=1)]
        yield self.found(
            f"The site(s) {listing(prob.site_ids[worst_first].tolist())} lie far outside the "
            f"population in {listing(names)}, by up to {by_site.max():.0f} of the other sites' "
            "sds. That widens Omega, and with it the intervals of new sites.",
            "Check their units, drivers and covariates. If they are of another kind, give them a "
            "covariate that says so, or leave them out.",
        )
