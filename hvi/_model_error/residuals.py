"""The residuals of one stream that its errors are learned from, and whether they call for that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from hvi._model_error.marginal import Level

ByRow: TypeAlias = Float[np.ndarray, "site obs"]

_FURTHEST = 4.0  # in sds; a residual counts as no larger in the comparison with replicates
_MEMORY = 32  # observations, over which slow errors add up
_STANDARD_ERRORS = 4.0  # ten such tests give about one false alarm in a thousand
_LEAST_EFFECT = (
    0.03  # in sds of a statistic's terms; a smaller one changes no interval that matters
)


class Residuals(NamedTuple):
    """Standardised ones. Each site's `counts` come first, in the order of time, and then zeros.

    Attributes:
        times: In seconds, in the unit of the likelihood's own time, or in rows.
        step: The usual time from one row to the next; NaN where times are rows.
        left_out: Those of a fit that has not seen the period around each.
        drawn: Those at a draw from the posterior. If the model is right they follow the likelihood.
        replicated: Those of observations that were drawn from the likelihood.
        censored: Where the residual is only known to be no larger.
        features: Those of the prediction, for the network.
    """

    counts: Int[np.ndarray, " site"]
    step: Float[np.ndarray, " site"]
    mean: Float[np.ndarray, " site"]
    sd: Float[np.ndarray, " site"]
    times: ByRow
    left_out: ByRow
    drawn: ByRow
    replicated: ByRow
    censored: Bool[np.ndarray, "site obs"]
    features: Float[np.ndarray, "site obs feature"]

    @staticmethod
    def joined(parts: Sequence[Residuals]) -> Residuals:
        return Residuals(*map(np.concatenate, zip(*parts, strict=True)))

    def at(self, sites: np.ndarray) -> Residuals:
        return Residuals(*(a[sites] for a in self))

    @property
    def seen(self) -> Bool[np.ndarray, "site obs"]:
        return np.arange(self.times.shape[1]) < self.counts[:, None]

    @property
    def level(self) -> Level:
        return Level(self.mean, self.sd)

    def _statistics(self, residuals: ByRow) -> Iterator[Float[np.ndarray, " value"]]:
        """Terms whose means tell of a bias, a size, a shape, and of errors that go together."""
        seen = self.seen
        z = np.where(seen, np.clip(residuals, -_FURTHEST, _FURTHEST), 0)
        excess = np.where(seen, z**2 - 1, 0)
        height = self.features[..., 0]
        each = z, excess, z * excess, excess**2, z * height, excess * height
        yield from (a[seen] for a in each)
        yield (z * _sum_before(z, 1))[seen]
        yield (z * _sum_before(z, _MEMORY))[seen]
        yield (excess * _sum_before(excess, _MEMORY))[seen]
        by_date = z[seen][np.argsort(self.times[seen], kind="stable")]
        yield by_date * _sum_before(by_date[None], min(len(z), _MEMORY))[0]

    def are_unlike_replicates(self) -> bool:
        """Whether they clearly do not follow the likelihood."""
        pairs = zip(self._statistics(self.drawn), self._statistics(self.replicated), strict=True)
        # A draw from the Gaussian misses by a little more than an exact one, most in short series.
        harmless = _LEAST_EFFECT + 1 / np.median(self.counts)
        for observed, replicated in pairs:
            limit = max(_STANDARD_ERRORS * np.sqrt(2 / len(observed)), harmless)
            if abs(observed.mean() - replicated.mean()) > limit * replicated.std():
                return True
        return False


def _sum_before(values: ByRow, count: int) -> ByRow:
    """The sum of so many values before each."""
    sums = np.cumsum(np.pad(values, ((0, 0), (count + 1, 0))), axis=1, dtype=float)
    return sums[:, count:-1] - sums[:, : values.shape[1]]
