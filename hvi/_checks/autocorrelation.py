"""Noticing errors that are not independent, where the likelihood takes them to be."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._checks.series import Series, centred, of_series
from hvi._data.arrays import streams_of
from hvi._data.batch import site_sample
from hvi._devices.placement import host_places
from hvi._errors import AutocorrelationWarning

_LEAST_SERIES = 20  # observations; a correlation from fewer is mostly noise
_MOST_SITES = 64  # enough for the median of their correlations
_STRONG = 0.5  # at this correlation, each observation counts three times too much


def _correlations(series: Series) -> Float[np.ndarray, " site"]:
    """rho = sum r_t r_(t+1) / sum r_t^2 at the sites with long series, if those hold most rows."""
    seen = series.seen
    # With the observed rows first, the neighbours are the next observations.
    order = np.argsort(-seen, axis=0, kind="stable")
    residual = np.take_along_axis(centred(series.slope, seen), order, 0)[:, 0]
    total = np.sum(residual**2, axis=0)
    long = seen.sum((0, 1)) >= _LEAST_SERIES
    long &= seen[..., long].sum() > 0.5 * seen.sum()
    return (np.sum(residual[1:] * residual[:-1], axis=0) / (total + 1e-300))[long]


class Autocorrelation(Inspection):
    """Neighbouring residuals are alike, and the fit does not allow for it."""

    name = "autocorrelation"
    category = AutocorrelationWarning

    def findings(self, fit: Examined) -> Iterator[Finding]:
        prob = fit.prob
        longest = max(y.shape[1] for y in streams_of(prob.require_data().y_o).values())
        if prob.likelihood_weight != 1 or longest < _LEAST_SERIES:
            return
        at = site_sample(prob.n_site, _MOST_SITES)
        each = of_series(_correlations, prob, host_places(), at, 0)
        rho = max((np.median(one) for one in each if len(one)), default=0.0)
        if rho >= _STRONG:
            yield self.found(
                f"Neighbouring residuals have a correlation of {rho:.2f}, which the likelihood "
                f"ignores. So each observation counts about {(1 + rho) / (1 - rho):.0f} times too "
                "much, and intervals are too narrow.",
                'Give the problem likelihood_weight="auto", or model the correlation with '
                "py=hvi.ar1_likelihood(...).",
            )
