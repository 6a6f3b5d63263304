"""Pointing out dates that are out of order, repeated or absent."""

import datetime as dt
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Int, Shaped

from hvi._data.arrays import Ids, SiteArray, StreamsLike, in_utc, is_frame, streams_of
from hvi._data.lazy import LazyRows
from hvi._errors import DataWarning, listing, warn

NO_DATE = np.iinfo(np.int64).min  # NaT
_HOUR = 3_600_000_000
_DAY = 24 * _HOUR
_DATES_FROM_DISK = 100_000  # the most that are read only in order to check them
# When clocks change in Europe, North America and Australasia, as 100 * month + day.
_CLOCK_WEEKS = ((308, 314), (325, 407), (924, 1007), (1025, 1107))
_ISO = re.compile(r"\d{4}-\d\d(-\d\d([T ][\d:.]+)?)?")

Dates: TypeAlias = Shaped[np.ndarray, "site obs"]  # datetime64, ISO texts, or objects
Ticks: TypeAlias = Int[np.ndarray, "site obs"]  # microseconds since 1970, or NO_DATE
_Steps: TypeAlias = Int[np.ndarray, "site obs-1"]
_Marks: TypeAlias = Bool[np.ndarray, "site obs-1"]


def as_ticks(labels: Shaped[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"] | None:
    """Dates as microseconds since 1970 in their own calendar. None if these are no dates."""
    if labels.dtype.kind == "M":
        return labels.astype("M8[us]", copy=False).view(np.int64)
    first = labels.item(0) if labels.size else None
    with suppress(TypeError, ValueError):  # only some of the labels are dates
        if isinstance(first, str) and _ISO.fullmatch(first):
            return as_ticks(labels.astype("M8[us]"))
        if isinstance(first, dt.date):
            moments = [in_utc(x) if isinstance(x, dt.datetime) else x for x in labels.flat]
            known = [x if x == x else None for x in moments]
            return as_ticks(np.array(known, "M8[us]").reshape(labels.shape))
        if first is not None and hasattr(first, "calendar"):  # cftime
            epoch = first.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0)
            return (labels - epoch).astype("m8[us]").view(np.int64)
    return None


def shown(date: object) -> str:
    """A date for a message, without the parts that are zero."""
    text = re.sub(r"\.0+$", "", str(date).replace("T", " "))
    return re.sub(r"( \d\d:\d\d):00$", r"\1", text).removesuffix(" 00:00")


def time_driver(drivers: Mapping[str, Dates]) -> str | None:
    """Of several date drivers, the one that dates the rows. A date of sowing, say, does not."""
    changes = {
        name: np.count_nonzero((a[:, 1:] > a[:, :-1]) | (a[:, 1:] < a[:, :-1]))
        for name, a in drivers.items()
    }
    return max(changes, key=changes.__getitem__) if any(changes.values()) else None


def first_sites(array: SiteArray) -> Shaped[np.ndarray, "site ..."]:
    """`array`, or its first sites if it is on disk."""
    if not isinstance(array, LazyRows):
        return np.asarray(array)
    return array.read(np.arange(min(array.shape[0], 1 + _DATES_FROM_DISK // array.shape[-1])))


def doubt_dates(what: str, labels: SiteArray, ids: Ids, outcome: str | None = None) -> bool:
    """Warn of faults in labels that are dates, (obs,) or (site, obs). True if all dates rise.

    `outcome` ends the warnings, where rows are not used as they stand.
    """
    dates = np.atleast_2d(first_sites(labels))
    if dates.shape[1] < 2 or (ticks := as_ticks(dates)) is None:
        return False
    if (ticks[-1] == ticks[0]).all() and (ticks == ticks[0]).all():
        ticks = ticks[:1]
    steps, known = np.diff(ticks), ticks != NO_DATE
    even = (steps[:, 0] > 0) & known[:, 0] & ((steps == steps[:, :1]) | ~known[:, 1:]).all(axis=1)
    if not len(sites := np.flatnonzero(~even)):
        return True

    def report(fault: str, marks: _Marks, order: Ticks | None, form: str, remedy: str) -> None:
        if not len(faulty := np.flatnonzero(marks.any(axis=1))):
            return
        row = faulty[0]
        own = dates[sites[row]] if order is None else dates[sites[row], order[row]]
        at = np.flatnonzero(marks[row])
        cases = dict.fromkeys(form.format(shown(own[i]), shown(own[i + 1])) for i in at[:3])
        examples = ", ".join(cases) + (f" and {len(at) - 3:,} more" if len(at) > 3 else "")
        names = ids if len(ticks) == 1 else ids[sites[faulty]]
        first = f"at {listing(names[:1].tolist())}, " if len(ticks) > 1 and len(names) > 1 else ""
        warn(
            f"{what} has {fault} at site(s) {listing(names.tolist(), 5)}: {first}{examples}. "
            + (outcome or f"Rows are used as they stand, so {remedy}"),
            DataWarning,
        )

    times, order = ticks, None
    if len(sites) < len(ticks):
        times, steps, known = ticks[sites], steps[sites], known[sites]
    if (known[:, 1:] > known[:, :-1]).any():  # rows without a date go to the end, like padding
        order = np.argsort(~known, axis=1, kind="stable")
        times = np.take_along_axis(times, order, axis=1)
        steps, known = np.diff(times), times != NO_DATE
    paired = known[:, 1:]
    backward = paired & (steps < 0)
    if unsorted := backward.any():
        marks = _without_clock_changes(backward, times)
        remedy = "sort them by date if the model steps through time."
        report("dates out of order", marks, order, "{1} follows {0}", remedy)
        by_date = np.argsort(np.where(known, times, np.iinfo(np.int64).max), axis=1)
        order = by_date if order is None else np.take_along_axis(order, by_date, axis=1)
        times = np.take_along_axis(times, by_date, axis=1)
        steps = np.diff(times)
    repeated = paired & (steps == 0)
    remedy = "remove those that were entered twice. Replicates may stay."
    report("repeated dates", _without_clock_changes(repeated, times), order, "{0}", remedy)
    marks = _without_clock_changes(_gaps(np.where(paired, steps, 0)), times)
    remedy = "add the absent ones if the model takes one step a row."
    report("absent dates", marks, order, "between {0} and {1}", remedy)
    return not (unsorted or repeated.any())


def doubt_pairing(arguments: Mapping[str, StreamsLike]) -> None:
    """Apply `doubt_positions` to the dates along the last axes of DataArrays and DataFrames."""
    labels = {}
    for field, value in arguments.items():
        for name, array in streams_of(value).items():
            index = getattr(array, "axes", [None])[-1] if is_frame(array) else None
            if dims := getattr(array, "dims", None):
                index = getattr(array, "indexes", {}).get(dims[-1])
            if index is not None:
                suffix = f"[{name!r}]" if isinstance(value, Mapping) else ""
                labels[field + suffix] = np.asarray(index)[None]
    doubt_positions(labels)


def doubt_positions(labels: Mapping[str, Dates]) -> None:
    """Warn if axes of one length, which a model pairs by position, have other dates."""
    first: dict[int, tuple[str, Dates, Ticks]] = {}
    for name, dates in labels.items():
        if (ticks := as_ticks(dates)) is None:
            continue
        other, theirs, known = first.setdefault(dates.shape[1], (name, dates, ticks))
        differ = (ticks != known) & (ticks != NO_DATE) & (known != NO_DATE)
        if differ.any():
            ours, theirs = (np.broadcast_to(a, differ.shape)[differ][0] for a in (dates, theirs))
            warn(
                f"{name} has {shown(ours)} where {other} has {shown(theirs)}. They are paired by "
                "position, so put them on the same dates unless that is meant.",
                DataWarning,
            )


def _gaps(steps: _Steps) -> _Marks:
    """The steps that skip a date of an otherwise regular series. Steps of 0 do not count."""
    n_step = np.count_nonzero(steps, axis=1)
    median = steps.shape[1] - 1 - n_step // 2
    usual = np.take_along_axis(np.sort(steps, axis=1), median[:, None], axis=1)
    # Months and years vary in length, a day has 23 to 25 hours, and loggers drift.
    slack = np.select([usual >= 28 * _DAY, usual >= _DAY], [3 * _DAY + _HOUR, _HOUR], usual // 100)
    n_usual = np.count_nonzero((steps >= usual - slack) & (steps <= usual + slack), axis=1)
    n_usual = np.minimum(n_usual, n_step)
    gaps = steps >= np.maximum(2 * usual - slack, 1)
    n_gap = np.count_nonzero(gaps, axis=1)
    # A short series is even by chance, or because a sampling plan widens towards its end.
    resumes = gaps.argmax(axis=1) < n_step - n_gap
    credible = (n_usual >= 10) | (resumes & (4 * n_usual.sum() >= 3 * n_step.sum()))
    mostly_absent = steps.sum(axis=1) > 2 * n_step * usual[:, 0]
    campaigns = mostly_absent & (n_gap > 1) & (n_usual < 30 * n_gap)
    return gaps & (credible & ~campaigns & (4 * n_usual >= 3 * n_step))[:, None]


def _without_clock_changes(marks: _Marks, times: Ticks) -> _Marks:
    """Unmark the steps that summer time makes, early on a Sunday in spring or autumn."""
    site, at = np.divmod(np.flatnonzero(marks), marks.shape[1])
    start, end = times[site, at], times[site, at + 1]
    since_sunday = (end - 3 * _DAY) % (7 * _DAY)  # 1970 began on a Thursday
    early = np.flatnonzero((since_sunday >= _HOUR) & (since_sunday <= 4 * _HOUR))
    site, at, step = site[early], at[early], end[early] - start[early]
    day = end[early].view("M8[us]").astype("M8[D]")
    month = day.astype("M8[M]")
    date = 100 * (month.view(np.int64) % 12 + 1) + (day - month).view(np.int64) + 1
    in_season = np.any([(first <= date) & (date <= last) for first, last in _CLOCK_WEEKS], axis=0)
    # The hour is skipped or comes twice in a series whose steps are an hour or less.
    before = start[early] - times[site, np.maximum(at - 1, 0)]
    skipped = (step > _HOUR) & (step == before + _HOUR)
    twice = (step <= 0) & (step > -_HOUR) & (at > 0) & (before > 0) & (before <= _HOUR)
    changed = (skipped | twice) & in_season
    kept = marks.copy()
    kept[site[changed], at[changed]] = False
    return kept
