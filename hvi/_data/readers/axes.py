"""Pairing the variables of a dataset that lie on different axes of dates."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Int, Shaped

from hvi._data.arrays import SiteArray
from hvi._data.dates import as_ticks, shown
from hvi._data.lazy import LazyRows
from hvi._errors import DataWarning, listing, warn

_Dims: TypeAlias = Mapping[str, Sequence[Hashable]]  # each variable's, but for that of the sites


@dataclass(frozen=True, eq=False)
class DateAxis:
    """A dimension and its dates. `name` is the variable that holds them."""

    dim: Hashable
    name: str
    dates: Shaped[np.ndarray, " obs"]

    @property
    def ticks(self) -> Int[np.ndarray, " obs"]:
        return np.asarray(as_ticks(self.dates))

    @property
    def step(self) -> float:
        steps = np.diff(np.unique(self.ticks))
        return float(np.median(steps)) if len(steps) else np.inf

    def __str__(self) -> str:
        first, last = self.dates[self.ticks.argmin()], self.dates[self.ticks.argmax()]
        return f"{self.name!r} ({shown(first)} to {shown(last)})"

    def has_step_of(self, other: "DateAxis") -> bool:
        """Whether both axes are daily, say, or both monthly."""
        return 0.8 < self.step / other.step < 1.25

    def reaches_past(self, other: "DateAxis") -> bool:
        """Whether some date lies a whole step outside the period of `other`."""
        beyond = max(other.ticks.min() - self.ticks.min(), self.ticks.max() - other.ticks.max())
        return bool(beyond >= max(self.step, other.step))

    def positions(self, target: "DateAxis") -> Int[np.ndarray, " obs"] | None:
        """Where each date of `target` is on this axis, or -1. None if they share no date."""
        ours, theirs = self._keys(), target._keys()
        # Daily values may be stamped at midnight or at noon, and monthly ones on any day.
        for own, other in zip(ours, theirs, strict=True):
            if not (own.is_unique and other.is_unique):
                break
            if ((at := own.get_indexer(other)) >= 0).any():
                return np.asarray(at)
        return None

    def _keys(self) -> list[pd.Index]:
        """The dates exactly, and then to the day, the month and the year, in any calendar."""
        texts = pd.Index([shown(date) for date in self.dates])
        return [texts, *(texts.str[:length] for length in (10, 7, 4))]


@dataclass(frozen=True, eq=False)
class Move:
    """Takes values to the dates of `target`, with NaN for those that they lack."""

    target: DateAxis
    positions: Int[np.ndarray, " obs"]

    def apply(self, values: SiteArray, axis: int) -> SiteArray:
        """`values` with `axis` on the target's dates. Those on disk stay there."""
        if isinstance(values, LazyRows):
            return LazyRows(_Moved(values, self, axis))
        moved = np.take(values, self.positions, axis).astype(self.dtype(values.dtype), copy=False)
        if (absent := self.positions < 0).any():
            np.moveaxis(moved, axis, 0)[absent] = "NaT" if moved.dtype.kind in "Mm" else np.nan
        return moved

    def dtype(self, dtype: np.dtype) -> np.dtype:
        """The type of moved values."""
        return np.dtype(float) if dtype.kind in "biu" and (self.positions < 0).any() else dtype


@dataclass(frozen=True, eq=False)
class _Moved:
    """Rows on disk that are put on other dates as they are read."""

    rows: LazyRows
    move: Move
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.rows.shape
        return (*shape[: self.axis], len(self.move.positions), *shape[self.axis + 1 :])

    @property
    def dtype(self) -> np.dtype:
        return self.move.dtype(self.rows.dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        values = self.rows.read(np.arange(rows.start, rows.stop))
        return np.asarray(self.move.apply(values, self.axis))


def _mostly_shared(axis: DateAxis, positions: Int[np.ndarray, " obs"]) -> bool:
    return 2 * int((positions >= 0).sum()) >= max(len(positions), len(axis.dates))


def pair_by_date(
    drivers: _Dims, streams: _Dims, axes: Mapping[Hashable, DateAxis]
) -> dict[Hashable, Move]:
    """The moves, by dimension, that put variables on the dates of the drivers beside them."""
    forced, observed = (
        [axes[dim] for dims in variables.values() for dim in dims if dim in axes]
        for variables in (drivers, streams)
    )
    targets = sorted(forced, key=lambda axis: axis not in observed)
    used, moves = {**drivers, **streams}, {}
    for axis in dict.fromkeys([*targets, *observed]):
        # An axis of another length is the model's to pair, as after a spin-up or a monthly sum.
        rivals = [target for target in targets if len(target.dates) == len(axis.dates)]
        if not rivals and all(map(axis.reaches_past, targets)):
            rivals = targets
        if not rivals or np.array_equal(axis.ticks, (target := rivals[0]).ticks):
            continue
        names = [name for name, dims in used.items() if axis.dim in dims]
        model_pairs = {axis.name, target.name} <= {*drivers}
        if model_pairs or any(target.dim in used[name] for name in names):
            continue
        cause = f"{listing(names)} lie(s) on {axis}, but the drivers on {target}."
        positions = None if axis.name in used else axis.positions(target)
        # A daily and a monthly series share dates, but a value means another thing in each.
        if positions is None or not (axis.has_step_of(target) or _mostly_shared(axis, positions)):
            warn(
                f"{cause} They cannot be paired by date, and stay as they are. Select the same "
                "dates on both axes, unless that is meant.",
                DataWarning,
            )
            continue
        moves[axis.dim] = Move(target, positions)
        if len(left := np.sort(np.delete(axis.dates, positions[positions >= 0]))):
            warn(
                f"{cause} They are put on the drivers' dates, which leaves out {len(left):,} "
                f"date(s) from {shown(left[0])} to {shown(left[-1])}, and gives NaN on "
                f"{(positions < 0).sum():,}. Select the same dates on both axes to avoid that.",
                DataWarning,
            )
    return moves
