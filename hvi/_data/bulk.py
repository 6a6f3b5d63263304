"""Telling a covariate's wild values from the bulk of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_TAIL = 0.05  # the share of the values on each side that lies outside the bulk
_WILD = 15  # in widths of the bulk, which makes about 50 sds of a normal covariate
_LEAST_VALUES = 8  # fewer have no bulk to speak of


class Bulk(NamedTuple):
    """Each covariate's limits, beyond which a value is wild."""

    low: Float[np.ndarray, " covariate"]
    high: Float[np.ndarray, " covariate"]

    @staticmethod
    def of(x: Float[np.ndarray, "site covariate"]) -> Bulk:
        """A covariate that is the same at most sites, such as a rare level, has no limits."""
        ordered = np.sort(np.asarray(x, np.float64), axis=0)
        count = np.sum(~np.isnan(ordered), axis=0)
        n_outside = np.ceil(_TAIL * count).astype(int)
        ranks = np.clip([n_outside, count - 1 - n_outside], 0, len(ordered) - 1)
        low, high = np.take_along_axis(ordered, ranks, axis=0)
        margin = np.where((high > low) & (count >= _LEAST_VALUES), _WILD * (high - low), np.inf)
        return Bulk(low - margin, high + margin)

    def holds(self, x: Float[np.ndarray, "site covariate"]) -> Bool[np.ndarray, "site covariate"]:
        """A missing value is not wild."""
        return ~((x < self.low) | (x > self.high))
