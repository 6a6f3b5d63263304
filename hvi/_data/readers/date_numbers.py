"""Spotting dates that a table stores as numbers, such as 45322 or 20240131."""

import re

import numpy as np

from hvi._data.readers.headers import fold

_DATE = re.compile(r"dates?|datetime|datum|fecha|timestamp")
# Words that often name dates, but also other things: "time", "day", "planted".
_HINT = re.compile(r"time|day|when|start|end|zeit|tag|jour|dt|born|sown|\w+date|\w+datum|\w{3,}ed")
_RANGES = {
    "excel": (2e4, 8e4),
    "%Y%m%d": (18e6, 22e6),
    "%Y%m%d%H": (18e8, 22e8),
    "%Y%m%d%H%M": (18e10, 22e10),
    "%Y%m%d%H%M%S": (18e12, 22e12),
}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d]+", fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))


def named_date(name: str) -> bool:
    """Whether a column's name says that it holds dates."""
    return any(_DATE.fullmatch(word) for word in _words(name))


def number_layout(name: str, values: np.ndarray) -> str | None:
    """The `date_format` that a column's name and the size of its numbers suggest, if any."""
    if not named_date(name) and not any(_HINT.fullmatch(word) for word in _words(name)):
        return None
    known = values[~np.isnan(values)]
    for layout, (low, high) in _RANGES.items():
        if known.size and low < known.min() and known.max() < high:
            return layout
    return None
