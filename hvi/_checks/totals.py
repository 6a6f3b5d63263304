"""Whether the intervals hold for sums and peaks over long periods, by periods left out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._checks.left_out import MOST_PERIODS, left_out
from hvi._checks.replicates import replicated, replicates, sample_of
from hvi._checks.series import Series, of_series, series_in
from hvi._devices.placement import host_places
from hvi._model_error.learned import FEWEST
from hvi._predict.model_error import errors_in_use

_LEVEL = 0.9  # of the intervals
_LEAST_COVERAGE = 0.75  # periods left out are harder than new ones, which a whole fit predicts
_FALSE_ALARMS = 1e-3  # the chance of so few hits, at that coverage


class _Total(NamedTuple):
    """What is worked out of each period that is left out, or of each of so many parts of it."""

    name: str
    reduce: Callable[..., np.ndarray]
    n_part: int

    def hits(
        self,
        y_o: Float[np.ndarray, "site obs"],
        y_rep: Float[np.ndarray, "draw site obs"],
        period: Int[np.ndarray, "site obs"],
    ) -> Bool[np.ndarray, " total"]:
        """For each that has enough rows. Rows that do not count have the period -1."""
        hits = []
        for site, k in np.ndindex(len(y_o), MOST_PERIODS):
            for rows in np.array_split(np.flatnonzero(period[site] == k), self.n_part):
                if len(rows) >= FEWEST:
                    drawn = self.reduce(y_rep[:, site, rows], axis=1)
                    low, high = np.quantile(drawn, [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2])
                    hits.append(low <= self.reduce(y_o[site, rows]) <= high)
        return np.array(hits, bool)


_TOTALS = (
    _Total("sums over years", np.sum, 1),
    _Total("sums over months", np.sum, 12),
    _Total("peaks of years", np.max, 1),
)


class NarrowTotals(Inspection):
    """The intervals hold too few of the sums, or of the peaks, of periods that a fit lacks."""

    name = "totals"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        prob = fit.prob
        names = series_in(prob) if prob.model.can_draw else []
        if not names:
            return

        def work(at: np.ndarray, streams: dict[str, Series]) -> dict[str, np.ndarray]:
            """By stream, each row's period, and how its prediction moves without that."""
            found = {}
            for name in names:
                series = streams[name]
                without = left_out(prob, at, streams, name)
                period = np.where(series.seen, without.period, -1)
                found[name] = np.array([period, without.shift(series.change)])
            return found

        parts = list(of_series(work, prob, host_places(), sample_of(prob)))
        sample = replicated(fit, prob) if errors_in_use(prob) else fit.once(replicates)
        remedy = "Add what the model lacks, and do not trust such intervals until then."
        if prob.model_error is None:
            remedy = 'Solve with model_error="auto", which learns the errors that last.'
        for name in names:
            y_o, y_rep = sample.streams[name]
            period, shift = np.concatenate([part[name] for part in parts], axis=1)
            y_rep = y_rep + shift
            period = np.where(np.isfinite(y_rep).all(axis=0), period, -1)
            for total in _TOTALS:
                hits = total.hits(y_o, y_rep, period)
                if special.bdtr(hits.sum(), len(hits), _LEAST_COVERAGE) < _FALSE_ALARMS:
                    yield self.found(
                        f"The {_LEVEL:.0%} intervals of {name!r} hold only {hits.mean():.0%} of "
                        f"the {total.name}, or like shares of a record, that the fit has not seen.",
                        remedy,
                    )
                    break
