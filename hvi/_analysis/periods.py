"""Sums, means and maxima of a series over calendar periods, or over runs of rows."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Shaped

from hvi._errors import require_choice, require_count

Over = str | int | None
_THURSDAY = np.timedelta64(3, "D")  # NumPy's weeks begin so long after a Monday


class Periods(ABC):
    """Says which rows of a series belong together."""

    @abstractmethod
    def of_rows(
        self, name: str, dates: Shaped[np.ndarray, "*site obs"] | None, n_row: int, warm_up: int
    ) -> Shaped[np.ndarray, "*site obs"]:
        """The first date, or the first row, of each row's period in the output `name`."""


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


@dataclass(frozen=True)
class _Runs(Periods):
    """So many rows each, from the end of the warm-up."""

    length: int

    def of_rows(
        self, name: str, dates: Shaped[np.ndarray, "*site obs"] | None, n_row: int, warm_up: int
    ) -> Shaped[np.ndarray, " obs"]:
        return warm_up + (np.arange(n_row) - warm_up) // self.length * self.length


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


def by_period(
    values: Float[np.ndarray, "... site obs"],
    period: Shaped[np.ndarray, "*site obs"],
    counted: Bool[np.ndarray, "site obs"],
    how: str,
) -> Float[np.ndarray, "... site period"]:
    """Over the `counted` rows. Each site's periods that have any come first, and then NaN."""
    site, row = np.nonzero(counted)
    own = np.broadcast_to(period, counted.shape)[site, row].astype(np.int64)
    order = np.lexsort((own, site))
    site, row, own = site[order], row[order], own[order]
    starts = np.flatnonzero(np.diff(site, prepend=-1) | np.diff(own, prepend=own[:1]))
    places = np.arange(len(starts)) - np.searchsorted(site[starts], site[starts])
    result = np.full((*values.shape[:-1], places.max(initial=0) + 1), np.nan)
    if len(starts):
        reduce = np.maximum if how == "max" else np.add
        totals = reduce.reduceat(values[..., site, row], starts, axis=-1, dtype=float)
        counts = np.diff(starts, append=len(site))
        result[..., site[starts], places] = totals / counts if how == "mean" else totals
    return result
