"""Sums, means and maxima of a series over calendar periods, or over runs of rows."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from hvi._data.domain import SECONDS_PER_DAY, in_seconds, usual_steps
from hvi._errors import require_choice, require_count

Over = str | int | None
_THURSDAY = np.timedelta64(3, "D")  # NumPy's weeks begin so long after a Monday
# The share of a row that a whole period may lack: twelve steps of 31 days overrun a year by 0.23.
_OVERRUN = 0.25
# In seconds. Shorter steps do not follow the calendar: 30 days may hold only three steps of 8.
_SHORTEST_MONTH = 28 * SECONDS_PER_DAY


class Periods(ABC):
    """Says which rows of a series belong together."""

    @abstractmethod
    def of_rows(
        self, name: str, dates: Shaped[np.ndarray, "*site obs"] | None, n_row: int, warm_up: int
    ) -> Shaped[np.ndarray, "*site obs"]:
        """The first date, or the first row, of each row's period in the output `name`."""

    @abstractmethod
    def rows_in_whole(
        self, period: Shaped[np.ndarray, "site obs"], dates: Shaped[np.ndarray, "site obs"] | None
    ) -> Float[np.ndarray, "site obs"]:
        """How many rows each row's period has if it is whole. NaN where dates are not regular."""


@dataclass(frozen=True)
class _Calendar(Periods):
    unit: str

    def of_rows(
        self, name: str, dates: Shaped[np.ndarray, "*site obs"] | None, n_row: int, warm_up: int
    ) -> Shaped[np.ndarray, "*site obs"]:
        if dates is None:
            raise ValueError(
                f"over={self.unit!r} needs dates, and the rows of {name!r} have none. Give the "
                "data dates as obs_labels, or pass a number of rows."
            )
        if self.unit == "week":
            return (dates + _THURSDAY).astype("M8[W]").astype("M8[D]") - _THURSDAY
        return dates.astype(f"M8[{self.unit[0].upper()}]")

    def rows_in_whole(
        self, period: Shaped[np.ndarray, "site obs"], dates: Shaped[np.ndarray, "site obs"] | None
    ) -> Float[np.ndarray, "site obs"]:
        assert dates is not None
        length = np.array(1, f"m8[{self.unit[0].upper()}]")
        seconds = in_seconds(period + length) - in_seconds(period)
        step = usual_steps(in_seconds(dates))[:, None]
        return np.floor(seconds / step + np.where(step >= _SHORTEST_MONTH, _OVERRUN, 0))


@dataclass(frozen=True)
class _Runs(Periods):
    """So many rows each, from the end of the warm-up."""

    length: int

    def of_rows(
        self, name: str, dates: Shaped[np.ndarray, "*site obs"] | None, n_row: int, warm_up: int
    ) -> Shaped[np.ndarray, " obs"]:
        return warm_up + (np.arange(n_row) - warm_up) // self.length * self.length

    def rows_in_whole(
        self, period: Shaped[np.ndarray, "site obs"], dates: Shaped[np.ndarray, "site obs"] | None
    ) -> Float[np.ndarray, "site obs"]:
        return np.full(period.shape, float(self.length))


def periods_for(over: str | int) -> Periods:
    """What users give as `over`."""
    if isinstance(over, numbers.Number):
        return _Runs(require_count("over", over))
    if over not in ("week", "month", "year"):
        raise ValueError(f'over must be "week", "month", "year" or a number of rows, got {over!r}.')
    return _Calendar(str(over))


def require_how(how: str) -> str:
    require_choice("how", how, ("sum", "mean", "max"))
    return how


class PeriodRows(NamedTuple):
    """Rows in the order of their site and period. A piece is those of one site in one period.

    Attributes:
        site, row: Where each lies.
        starts: The first of each piece.
    """

    site: Int[np.ndarray, " value"]
    row: Int[np.ndarray, " value"]
    starts: Int[np.ndarray, " piece"]

    @classmethod
    def of(
        cls, period: Shaped[np.ndarray, "*site obs"], counted: Bool[np.ndarray, "site obs"]
    ) -> PeriodRows:
        site, row = np.nonzero(counted)
        own = np.broadcast_to(period, counted.shape)[site, row].astype(np.int64)
        order = np.lexsort((own, site))
        site = site[order]
        own = own[order]
        starts = np.flatnonzero(np.diff(site, prepend=-1) | np.diff(own, prepend=own[:1]))
        return cls(site, row[order], starts)

    @property
    def counts(self) -> Int[np.ndarray, " piece"]:
        """The number of rows in each piece."""
        return np.diff(self.starts, append=len(self.site))

    def reduced(
        self, values: Float[np.ndarray, "... site obs"], how: str
    ) -> Float[np.ndarray, "... piece"]:
        """The "sum", "mean" or "max" of each piece, in float64. There must be a piece."""
        reduce = np.maximum if how == "max" else np.add
        totals = reduce.reduceat(values[..., self.site, self.row], self.starts, -1, dtype=float)
        return totals / self.counts if how == "mean" else totals

    def by_site(
        self, values: Float[np.ndarray, "... site obs"], how: str
    ) -> Float[np.ndarray, "... site period"]:
        """The same, with each site's pieces first, and then NaN."""
        sites = self.site[self.starts]
        places = np.arange(len(sites)) - np.searchsorted(sites, sites)
        result = np.full((*values.shape[:-1], places.max(initial=0) + 1), np.nan)
        if len(sites):
            result[..., sites, places] = self.reduced(values, how)
        return result
