"""Which site each table row belongs to, and where it goes in a (site, obs) array."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hvi._data.covariates import is_missing
from hvi._data.notices import warn
from hvi._data.readers.cells import Column
from hvi._data.readers.headers import fold
from hvi._errors import listing

_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0+)?", re.ASCII)
_SPACED = re.compile(r"[1-9]\d{0,2}([ '\u2019\xa0\u2009\u202f]\d{3})+", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]000", re.ASCII)
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|mean|average):?")


def site_codes(column: Column) -> tuple[np.ndarray, list[str]]:
    """Each row's site, and the ids as text in the order in which they first appear."""
    codes, found = pd.factorize(column.texts())
    ids = found.tolist()
    if "" in ids:
        column.refuse(
            np.argmax(codes == ids.index("")),
            "the site id is empty. Give every row its id, or remove the row if it is not data.",
        )
    whole = [_WHOLE.fullmatch(re.sub(r"\D", "", t) if _SPACED.fullmatch(t) else t) for t in ids]
    # After 999, 1.000 is a thousand and not site 1 again.
    doubtful = any(map(_THOUSANDS.fullmatch, ids)) and not all(m and m[2] for m in whole)
    if doubtful or not all(whole):
        return codes, ids
    merged, found = pd.factorize(np.array([match[1] for match in whole if match], object))
    return merged[codes], found.tolist()


def typed_ids(ids: list[str]) -> np.ndarray:
    """Ids as ints if every one is written as an int, and as text otherwise."""
    clean = all((match := _WHOLE.fullmatch(text)) and not match[2] for text in ids)
    return np.array([int(text) for text in ids] if clean else ids)


def doubt_ids(column: Column, codes: np.ndarray, ids: list[str]) -> None:
    """Point out ids that may be no sites, where no sites table confirms them."""
    if _SUMMARY.fullmatch(fold(ids[-1])) and (codes == codes[-1]).sum() == 1 < len(ids):
        column.refuse(
            np.argmax(codes == len(ids) - 1),
            f"{ids[-1]!r} looks like a summary row. Remove it, or list it in a sites table.",
        )
    seen: dict[str, str] = {}
    for i, text in enumerate(ids):
        if text.casefold() in column.dialect.na_texts:
            doubt = "is read as a site, not as a missing id"
        elif _ROUNDED.fullmatch(text):
            doubt = "is read as one site, but a spreadsheet may have rounded several ids to it"
        elif re.search("[\x00-\x1f]", text):
            doubt = "is read as a site, control characters included"
        elif (first := seen.setdefault(fold(text), text)) != text:
            doubt = f"is read as another site than {first!r}"
        else:
            continue
        warn(f"{column.where(np.argmax(codes == i))}: {text!r} {doubt}. Correct it if it is not.")
        return


def site_rows(
    observed: Column, codes: np.ndarray, ids: list[str], listed: Column, unlisted: str, unseen: str
) -> np.ndarray:
    """Each observed site's row in the sites table, or -1 where it has none and is dropped."""
    listed_codes, listed_ids = site_codes(listed)
    if len(listed_ids) < len(listed_codes):
        row = np.argmax(listed_codes != np.arange(len(listed_codes)))
        listed.refuse(
            row,
            f"site {listed_ids[listed_codes[row]]!r} is also in row "
            f"{listed.table.rows[listed_codes[row]]}. Keep one row for each site.",
        )
    rows = np.asarray(pd.Index(listed_ids).get_indexer(pd.Index(ids)))
    unused = np.setdiff1d(np.arange(len(listed_ids)), rows)
    if len(absent := np.flatnonzero(rows < 0)):
        found = (
            f"{observed.where(np.argmax(codes == absent[0]))}: site(s) "
            f"{listing(ids[i] for i in absent)} have no row in {listed.table.label}."
        )
        if unlisted == "error" or len(absent) == len(ids):
            spare = f" Its unused ids are {listing(listed_ids[i] for i in unused)}."
            raise ValueError(
                f"{found}{spare if len(unused) else ''} Correct the ids, add the rows, or pass "
                'unlisted_sites="drop".'
            )
        warn(f"{found} They are left out.")
    if len(unused):
        found = (
            f"{listed.where(unused[0])}: site(s) {listing(listed_ids[i] for i in unused)} have no "
            f"rows in {observed.table.label}."
        )
        if unseen == "error":
            raise ValueError(f'{found} Add their rows, or pass unobserved_sites="drop".')
        warn(f"{found} They are left out.")
    return rows


def one_per_site(column: Column, values: np.ndarray, codes: np.ndarray, ids: list[str]) -> Any:
    """Each site's value of a column that is constant within sites, apart from empty cells."""
    first = np.unique(codes, return_index=True)[1]
    given = np.flatnonzero(~is_missing(values))
    sites, at = np.unique(codes[given], return_index=True)
    first[sites] = given[at]
    if len(differing := given[values[given] != values[first][codes[given]]]):
        row, site = differing[0], codes[differing[0]]
        column.refuse(
            row,
            f"the covariate is {values[row]} here but {values[first[site]]} in row "
            f"{column.table.rows[first[site]]}, both at site {ids[site]!r}. A covariate has one "
            "value a site: correct it, or list the column in drivers.",
        )
    return values[first]


@dataclass(frozen=True)
class Grid:
    """Lays rows out as (site, obs). `codes` gives each row's site, and `keep` masks the sites."""

    codes: np.ndarray
    keep: np.ndarray

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes)[self.keep]

    @cached_property
    def _order(self) -> np.ndarray:
        order = np.argsort(self.codes, kind="stable")
        return order[self.keep[self.codes[order]]]

    def check_size(self, label: str, ids: np.ndarray, cell_bytes: int, limit: float) -> None:
        """Refuse padding of more than `limit` bytes."""
        longest = int(self.counts.max())
        padding = (longest * len(self.counts) - int(self.counts.sum())) * cell_bytes
        if padding > limit:
            raise ValueError(
                f"Site {listing([ids[self.counts.argmax()].item()])} in {label} has {longest:,} "
                f"rows, and the median site {np.median(self.counts):,.0f}. Padding all "
                f"{len(self.counts):,} sites to that length takes {padding / 1e9:.3g} GB, past the "
                f"limit of {limit / 1e9:.3g} GB. Thin or split the longest sites, or raise "
                "max_padding_bytes."
            )

    def pad(self, values: np.ndarray) -> np.ndarray:
        """One value a row as (site, obs), padded with NaN, NaT or ""."""
        filled = np.arange(self.counts.max()) < self.counts[:, None]
        blank = {"U": "", "M": "NaT", "m": "NaT"}.get(values.dtype.kind, np.nan)
        padded = np.full(filled.shape, np.array(blank, values.dtype))
        padded[filled] = values[self._order]
        return padded
