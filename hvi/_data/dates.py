"""Putting dates in order, and pointing out those that are out of order, repeated or absent."""

import datetime as dt
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Int, Shaped

from hvi._data.arrays import Ids, SiteArray, StreamsLike, is_frame, streams_of
from hvi._data.lazy import first_sites
from hvi._data.zones import in_utc
from hvi._errors import DataWarning, listing, warn

NO_DATE = np.iinfo(np.int64).min  # NaT
_HOUR = 3_600_000_000
_DAY = 24 * _HOUR
UNEVEN = 1.2  # two time steps are the same within this factor; months and years differ by less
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
        if type(first).__name__ == "Period":
            return as_ticks(labels.astype(str))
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


def date_order(what: str, dates: Dates, ids: Ids) -> Int[np.ndarray, "site obs"] | None:
    """The positions that sort each site's rows by date, with a warning. None if they are sorted.

    Rows without a date keep their places, and so does the hour that summer time repeats.
    """
    ticks = as_ticks(dates)
    if ticks is None:
        return None
    is_early = (ticks != NO_DATE) & (ticks < np.maximum.accumulate(ticks, axis=1))
    orders = {site: _site_order(ticks[site]) for site in np.flatnonzero(is_early.any(axis=1))}
    orders = {site: order for site, order in orders.items() if (np.diff(order) != 1).any()}
    if not orders:
        return None
    positions = np.tile(np.arange(ticks.shape[1]), (len(ticks), 1))
    for site, order in orders.items():
        positions[site] = order
    site = next(iter(orders))
    early = is_early[site].argmax()
    before = ticks[site, :early].argmax()
    names = (ids if len(ticks) == 1 else ids[list(orders)]).tolist()
    warn(
        f"{what} has dates out of order at site(s) {listing(names, 5)}: "
        f"{shown(dates[site, early])} follows {shown(dates[site, before])}. The rows are sorted by "
        "date, so results come in that order.",
        DataWarning,
    )
    return positions


def _site_order(ticks: Int[np.ndarray, " obs"]) -> Int[np.ndarray, " obs"]:
    order = np.arange(len(ticks))
    dated = np.flatnonzero(ticks != NO_DATE)
    steps = np.diff(ticks[dated])
    # Where the newest row is first, rows of one date are in reverse too.
    if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0) and (steps <= _HOUR).all():
        order[: dated[-1] + 1] = np.arange(dated[-1], -1, -1)
        dated = np.flatnonzero(ticks[order] != NO_DATE)
    times = ticks[order[dated]][None]
    if _without_clock_changes(np.diff(times) < 0, times).any():
        order[dated] = order[dated[np.argsort(times[0], kind="stable")]]
    return order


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
    if _is_even(steps[:, :20], known[:, :21]) and _is_even(steps, known):  # the first is quicker
        return True

    def report(fault: str, marks: _Marks, form: str, remedy: str) -> None:
        marks = _without_clock_changes(marks, times)
        if not len(sites := np.flatnonzero(marks.any(axis=1))):
            return
        site, at = sites[0], np.flatnonzero(marks[sites[0]])
        pairs = [
            [dates[site, (ticks[site] == t).argmax()] for t in times[site, i : i + 2]]
            for i in at[:3]
        ]
        cases = dict.fromkeys(form.format(*map(shown, pair)) for pair in pairs)
        examples = ", ".join(cases) + (f" and {len(at) - 3:,} more" if len(at) > 3 else "")
        names = (ids if len(ticks) == 1 else ids[sites]).tolist()
        first = f"at {listing(names[:1])}, " if len(sites) > 1 else ""
        warn(
            f"{what} has {fault} at site(s) {listing(names, 5)}: {first}{examples}. "
            + (outcome or f"Rows are used as they stand, so {remedy}"),
            DataWarning,
        )

    times = ticks
    if (known[:, 1:] > known[:, :-1]).any():  # rows without a date go to the end, like padding
        times = np.take_along_axis(ticks, np.argsort(~known, axis=1, kind="stable"), axis=1)
        steps, known = np.diff(times), times != NO_DATE
    paired = known[:, 1:]
    rises = not (paired & (steps <= 0)).any()
    if not rises and (backward := paired & (steps < 0)).any():
        remedy = "sort them by date if the model steps through time."
        report("dates out of order", backward, "{1} follows {0}", remedy)
        times = np.where(known, times, np.iinfo(np.int64).max)
        times.sort(axis=1)
        steps = np.diff(times)
    if not rises:
        remedy = "remove those that were entered twice. Replicates may stay."
        report("repeated dates", paired & (steps == 0), "{0}", remedy)
    np.copyto(steps, 0, where=~paired)
    remedy = "add the absent ones if the model takes one step a row."
    report("absent dates", _gaps(steps), "between {0} and {1}", remedy)
    return rises


def doubt_days(drivers: Mapping[str, SiteArray], origins: Mapping[str, str], ids: Ids) -> None:
    """Apply `doubt_dates` to the driver that dates the rows, among those that count days."""
    days = {k: a for k in origins if isinstance(a := drivers[k], np.ndarray) and a.ndim == 2}
    if (name := time_driver(days)) is not None:
        seconds = np.rint(days[name] * np.float64(86_400)).astype("m8[s]")
        doubt_dates(f"Driver {name!r}", np.datetime64(origins[name]) + seconds, ids)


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


def _is_even(steps: _Steps, known: Bool[np.ndarray, "site obs"]) -> bool:
    """Whether each site's dates rise by one step, until its padding."""
    return bool(((steps == np.maximum(steps[:, :1], 1)) & known[:, :-1] | ~known[:, 1:]).all())


def _count(marks: _Marks) -> Int[np.ndarray, " site"]:
    return np.bitwise_count(np.packbits(marks, axis=1)).sum(axis=1, dtype=int)  # faster than a sum


def _gaps(steps: _Steps) -> _Marks:
    """The steps that skip a date of an otherwise regular series. Steps of 0 do not count."""
    n_step = _count(steps > 0)
    first = np.sort(steps[:, :100], axis=1)  # in a regular series, these have the median of all
    median = first.shape[1] - 1 - _count(first > 0) // 2
    usual = np.take_along_axis(first, median[:, None], axis=1)
    # Months and years vary in length, a day has 23 to 25 hours, and loggers drift.
    slack = np.select([usual >= 28 * _DAY, usual >= _DAY], [3 * _DAY + _HOUR, _HOUR], usual // 100)
    n_usual = _count((steps >= np.maximum(usual - slack, 1)) & (steps <= usual + slack))
    if not (regular := 4 * n_usual >= 3 * n_step).any():
        return np.zeros(steps.shape, bool)
    gaps = steps >= np.maximum(2 * usual - slack, 1)
    n_gap = _count(gaps)
    # A short series is even by chance, or because a sampling plan widens towards its end.
    resumes = gaps.argmax(axis=1) < n_step - n_gap
    credible = (n_usual >= 10) | (resumes & (4 * n_usual.sum() >= 3 * n_step.sum()))
    mostly_absent = steps.sum(axis=1) > 2 * n_step * usual[:, 0]
    campaigns = mostly_absent & (n_gap > 1) & (n_usual < 30 * n_gap)
    return gaps & (regular & credible & ~campaigns)[:, None]


def _without_clock_changes(marks: _Marks, times: Ticks) -> _Marks:
    """Unmark the steps that summer time makes, early on a Sunday in spring or autumn."""
    if not 0 < np.count_nonzero(marks) < max(marks.size // 20, 10_000):
        return marks  # none, or more than clocks can account for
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
