"""Noticing errors that are not independent, where the fit or its replicates take them to be."""

from collections.abc import Collection, Iterator

import numpy as np
from jaxtyping import Float

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._checks.series import Series, centred, in_order, of_series, series_in
from hvi._data.batch import site_sample
from hvi._devices.placement import host_places
from hvi._errors import AutocorrelationWarning
from hvi._guide.approximations import has_site_effects
from hvi._problem.problem import HybridProblem
from hvi._problem.weights import is_weighted

_LEAST_SERIES = 20  # observations; a correlation from fewer is mostly noise
_MOST_SITES = 64  # enough for the median of their correlations
_STRONG = 0.5  # at this correlation, each observation counts three times too much
_TELLING = 0.2  # at this one, the variance of a sum is half as large again
_STANDARD_ERRORS = 4


def _correlations(series: Series) -> Float[np.ndarray, "2 site"]:
    """Each site's observations, and rho = sum r_t r_(t+1) / sum r_t^2."""
    residual = in_order(centred(series.slope[..., None], series.seen), series.order)[..., 0]
    products = np.sum(residual[:, 1:] * residual[:, :-1], axis=1, dtype=float)
    total = np.sum(residual**2, axis=1, dtype=float)
    return np.array([series.seen.sum(axis=1), products / (total + 1e-300)])


def _typical(prob: HybridProblem, names: Collection[str]) -> Iterator[tuple[str, float, bool]]:
    """For each stream whose long series hold most of its rows: their median rho, if it is clear.

    And whether the stream has standardised residuals.
    """

    def work(at: np.ndarray, streams: dict[str, Series]) -> dict[str, tuple[np.ndarray, bool]]:
        return {k: (_correlations(streams[k]), streams[k].standardised is not None) for k in names}

    at = site_sample(prob.n_site, _MOST_SITES)
    parts = list(of_series(work, prob, host_places(), at)) if names else []
    for name in names:
        count, rho = np.hstack([part[name][0] for part in parts])
        long = count >= _LEAST_SERIES
        if count[long].sum() > 0.5 * count.sum():
            median = float(np.median(rho[long]))
            if median > _STANDARD_ERRORS / np.sqrt(count[long].sum()):
                yield name, median, all(part[name][1] for part in parts)


class Autocorrelation(Inspection):
    """Neighbouring residuals are alike, and the fit does not allow for it."""

    name = "autocorrelation"
    category = AutocorrelationWarning

    def findings(self, fit: Examined) -> Iterator[Finding]:
        prob = fit.prob
        # Messages always derive the weights that are "auto". A brief fit by gradients may not have.
        were_derived = prob.likelihood_weight == "auto" and has_site_effects(prob.model.guide)
        if were_derived or is_weighted(prob.built, prob.likelihood_weight):
            return
        rho = max((rho for _, rho, _ in _typical(prob, series_in(prob))), default=0.0)
        if rho >= _STRONG:
            yield self.found(
                f"Neighbouring residuals have a correlation of {rho:.2f}, which the likelihood "
                f"ignores. So each observation counts about {(1 + rho) / (1 - rho):.0f} times too "
                "much, and intervals are too narrow.",
                'Give the problem likelihood_weight="auto", or model the correlation with '
                "py=hvi.ar1_likelihood(...).",
            )


class IndependentReplicates(Inspection):
    """Neighbouring residuals are alike in a stream whose own errors cannot be learned."""

    name = "autocorrelation"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        prob = fit.prob
        names = [name for name in series_in(prob) if name not in prob.state.model_error]
        for name, rho, is_standardised in _typical(prob, names):
            if rho >= _TELLING and not is_standardised:
                yield self.found(
                    f"Neighbouring residuals of {name!r} have a correlation of {rho:.2f}, and hvi "
                    "cannot learn the errors of its likelihood. So intervals for sums over time "
                    "are too narrow.",
                    "Add what the model lacks, or fit the sums that you need. A continuous stream "
                    "can have its errors learned under an hvi.Likelihood.",
                )
