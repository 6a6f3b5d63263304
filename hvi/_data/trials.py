"""The gaps in drivers, and values to try in them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from hvi._data.batch import neighbours, without_gaps
from hvi._types import Arrays

Driver: TypeAlias = Float[np.ndarray, "site ..."]
Mask: TypeAlias = Bool[np.ndarray, "site ..."]
Trial: TypeAlias = tuple[Arrays, float]  # filled drivers, and about how many sds they are moved
_MOST_CLASSES, _MOST_CONSTANTS = 32, 24


def _nearby(values: Driver) -> Driver:
    """Another fill than the usual one. A driver that never falls, such as time, still does not."""
    valid = ~np.isnan(values)
    usual = without_gaps(values, valid)
    sd = np.std(usual, axis=1, keepdims=True) if values.ndim > 1 else 0
    other = usual + np.where(sd > 0, sd, np.where(usual == 0, 0.5, 0.25 * np.abs(usual)))
    if values.ndim > 1:
        following = without_gaps(values[:, ::-1], valid[:, ::-1])[:, ::-1]
        rising = (np.diff(usual, axis=1) >= 0).all(axis=1, keepdims=True)
        other = np.where(rising & (following > usual), (usual + following) / 2, other)
        leading = neighbours(valid)[0] < 0
        other = np.where(rising & leading, 2 * usual - other, other)
    return np.asarray(other)


def _is_time(values: Driver) -> bool:
    """Whether a driver never falls and mostly rises. Solvers need it to stay in order."""
    steps = np.diff(values, axis=1) if values.ndim > 1 else np.zeros(0)
    return not (steps < 0).any() and bool((steps > 0).sum() > (steps == 0).sum())


def _candidates(values: Driver, constants: np.ndarray | None) -> tuple[list[float], float]:
    """Values to try, the likeliest to matter first, and the driver's own scale.

    With a model's `constants`, they also lie on and between those, and far outside the data.
    """
    levels = np.unique(values[~np.isnan(values)]).astype(float)
    low, high = (levels[0], levels[-1]) if len(levels) else (0.0, 1.0)
    span = (high - low) or abs(high) or 1.0
    if len(levels) <= _MOST_CLASSES and not np.any(levels % 1):
        tried = [low, high, *levels[1:-1], 0, 1]  # a class code, which may index a host's array
    else:
        tried = [low - 3 * span, high + 3 * span, low, high, 0]
    if constants is not None:
        far = 100 * max(span, abs(low), abs(high))
        near = np.unique(constants[np.abs(constants) < far])
        near = np.sort(near[np.argsort(np.abs(near - (low + high) / 2))[:_MOST_CONSTANTS]])
        tried = [*tried[:2], -far, far, *tried[2:], *near, *(near[1:] + near[:-1]) / 2]
    return tried, span


@dataclass(frozen=True)
class Entries:
    """Some missing entries of the `drivers`. `where` names only those that have any."""

    drivers: Arrays
    where: dict[str, Mask]

    def __or__(self, other: Entries) -> Entries:
        both = {name: mask | self.where.get(name, False) for name, mask in other.where.items()}
        return Entries(self.drivers, self.where | both)

    def trials(self, constants: np.ndarray | None) -> Iterator[Trial]:
        """Ways to fill these entries, while all other gaps keep their usual fill."""
        gappy = {name: np.asarray(self.drivers[name]) for name in self.where}
        usual = {name: without_gaps(a, ~np.isnan(a)) for name, a in gappy.items()}

        def filled(others: Arrays) -> Arrays:
            return {k: np.where(self.where[k], other, usual[k]) for k, other in others.items()}

        if gappy:
            yield filled({name: _nearby(a) for name, a in gappy.items()}), 1.0
        lists = {k: _candidates(a, constants) for k, a in gappy.items() if not _is_time(a)}
        for j in range(max((len(tried) for tried, _ in lists.values()), default=0)):
            fills = filled({k: np.array(tried[j % len(tried)]) for k, (tried, _) in lists.items()})
            spans = max(np.abs(fills[k] - usual[k]).max() / span for k, (_, span) in lists.items())
            yield fills, max(4 * float(spans), 1.0)

    def few_trials(self) -> Iterator[Trial]:
        """A fill nearby, a low one and a high one."""
        return itertools.islice(self.trials(None), 3)


class Gaps(NamedTuple):
    """Missing entries: those with a valid one after them, `padding`, and the others."""

    interior: Entries
    ends: Entries
    padding: Entries


def _trailing(missing: Mask) -> Mask:
    if missing.ndim == 1:
        return np.zeros_like(missing)
    return np.logical_and.accumulate(missing[:, ::-1], axis=1)[:, ::-1]


def padding_of(drivers: Arrays, shape: tuple[int, ...]) -> Mask:
    """For an array of this shape, the last rows in which all drivers as long as it are missing."""
    rows = [a for a in drivers.values() if a.shape[1:2] == shape[1:2]]
    missing = [np.isnan(a).all(axis=tuple(range(2, a.ndim))) for a in rows]
    in_all = functools.reduce(np.logical_and, missing, np.full((1, shape[1]), bool(rows)))
    return np.expand_dims(_trailing(in_all), tuple(range(2, len(shape))))


def gaps_of(drivers: Arrays) -> Gaps | None:
    """The drivers' missing entries by kind, or None if there are none."""
    gaps = Gaps(*(Entries(drivers, {}) for _ in Gaps._fields))
    for name, values in drivers.items():
        if values.dtype.kind != "f" or not (missing := np.isnan(values)).any():
            continue
        trailing = padding = _trailing(missing)
        if values.ndim > 1:
            own = {k: a for k, a in drivers.items() if len(a) == len(values)}
            padding = trailing & padding_of(own, values.shape)
        kinds = missing & ~trailing, trailing & ~padding, padding
        for entries, mask in zip(gaps, kinds, strict=True):
            if mask.any():
                entries.where[name] = mask
    return gaps if any(entries.where for entries in gaps) else None
