"""Dates: reading them from text, and counting them in days."""

import datetime as dt
import re
from functools import lru_cache
from typing import Any

import numpy as np

from hvi._data.notices import warn

# Near the present, so that float32 days stay finer than a minute and a half from 1956 to 2043.
DEFAULT_ORIGIN = "2000-01-01"

_DATE = re.compile(
    r"(?P<day>\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)"
    r"|\d\d?\.?[- ][a-z]{3,9}\.?[- ](?:\d{4}|\d\d)|[a-z]{3,9}\.? \d\d?,? \d{4})"
    r"(?:(?:t|,? +)(?P<time>\d\d?:\d\d[\d:.,]*) ?(?P<half>[ap]m)? ?(?P<zone>z|utc|[-+][\d:]+)?)?",
    re.IGNORECASE,
)
_LAYOUTS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def looks_like_date(text: str) -> bool:
    """Whether `text` has the shape of a date, be it a valid one or not."""
    return _DATE.fullmatch(text) is not None


@lru_cache(maxsize=4096)
def _day(text: str, day_first: bool) -> dt.date | None:
    numeric = "%d %m %Y" if day_first or "." in text else "%m %d %Y"
    for layout in (*_LAYOUTS, numeric):
        try:
            return dt.datetime.strptime(re.sub(r"[-/., ]+", " ", text), layout).date()
        except ValueError:
            continue
    return None


def parse_date(text: str, day_first: bool) -> dt.datetime | None:
    """The date and time in `text`, or None. `day_first` settles forms such as 01/02/2024."""
    match = _DATE.fullmatch(text)
    day = _day(match["day"], day_first) if match else None
    if match is None or day is None:
        return None
    hours, _, rest = (match["time"] or "0:00").partition(":")
    hour = int(hours)
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    zone = (match["zone"] or "").upper().replace("UTC", "Z")
    try:
        return dt.datetime.combine(day, dt.time.fromisoformat(f"{hour:02}:{rest}{zone}"))
    except ValueError:
        return None


def parse_formatted(text: str, layout: str) -> dt.datetime | None:
    """The date in `text` by a `strptime` format, or as a spreadsheet's day count for "excel"."""
    try:
        if layout == "excel":
            seconds = round(float(text.replace(",", ".")) * 86_400)
            return dt.datetime(1899, 12, 30) + dt.timedelta(seconds=seconds)
        return dt.datetime.strptime(text, layout)
    except (ValueError, OverflowError):
        return None


def as_origin(origin: Any) -> str:
    """A `date_origin` as ISO text."""
    try:
        moment = dt.datetime.fromisoformat(str(DEFAULT_ORIGIN if origin is None else origin))
    except ValueError:
        raise ValueError(
            f"date_origin must be an ISO date such as '2020-01-31', got {origin!r}."
        ) from None
    return in_utc(moment).isoformat().removesuffix("T00:00:00")


def in_utc(moment: dt.datetime) -> dt.datetime:
    """`moment` without its time zone: in UTC if it had one."""
    return moment.astimezone(dt.UTC).replace(tzinfo=None) if moment.tzinfo else moment


def as_days(values: np.ndarray, origin: str) -> np.ndarray:
    """Dates as days since `origin`, and durations as days. NaT becomes NaN."""
    if values.dtype.kind == "M":
        values = values.astype("datetime64[us]") - np.datetime64(origin)
    return np.asarray(values / np.timedelta64(1, "D"))


def check_resolution(name: str, days: np.ndarray) -> None:
    """Warn if float32 would change a typical step between (site, obs) dates by more than 1%."""
    if days.ndim < 2:
        return
    steps = np.abs(np.diff(days, axis=1))
    steps = steps[steps > 0]
    error = np.nanmax(np.abs(days.astype(np.float32) - days)) if steps.size else 0.0
    if error and 2 * error > 0.01 * (step := np.median(steps)):
        warn(
            f"Driver {name!r} has steps of {step * 86_400:.3g} s, and float32 rounds its days by "
            f"up to {error * 86_400:.2g} s. Pass a date_origin close to the data, or fit with "
            'dtype="float64".'
        )
