"""Site ids in tables, and matching them to those of the sites table."""

import re
from typing import TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Int

from hvi._data.arrays import Ids
from hvi._data.readers.cells import Column, PerRow
from hvi._data.readers.spellings import bare, fold
from hvi._errors import DataWarning, listing, warn

_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0+)?", re.ASCII)
_SPACED = re.compile(r"[1-9]\d{0,2}([ '\u2019\xa0\u2009\u202f]\d{3})+", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]000", re.ASCII)
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|mean|average):?")

Codes: TypeAlias = Int[np.ndarray, " row"]  # the position of each row's site among the ids


def site_codes(column: Column) -> tuple[Codes, list[str]]:
    """Each row's site, and the ids as text in the order in which they first appear."""
    codes, distinct = pd.factorize(column.texts())
    ids = distinct.tolist()
    if "" in ids:
        column.refuse(
            np.argmax(codes == ids.index("")),
            "the site id is empty. Give every row its id, or remove the row if it is not data.",
        )
    return _merged(codes, ids)


def group_labels(column: Column) -> PerRow:
    """Each row's group, written as an id would be, or "" where it is missing."""
    labels = column.levels()
    codes, distinct = pd.factorize(labels[known := labels != ""])
    codes, ids = _merged(codes, distinct.tolist())
    labels[known] = np.array(ids, object)[codes]
    return labels


def _merged(codes: Codes, ids: list[str]) -> tuple[Codes, list[str]]:
    """With 7 and 7.0 as one id, if all are whole numbers."""
    whole = [_WHOLE.fullmatch(re.sub(r"\D", "", t) if _SPACED.fullmatch(t) else t) for t in ids]
    # After 999, 1.000 is a thousand and not site 1 again.
    doubtful = any(map(_THOUSANDS.fullmatch, ids)) and not all(m and m[2] for m in whole)
    if doubtful or not all(whole):
        return codes, ids
    merged, distinct = pd.factorize(np.array([match[1] for match in whole if match], object))
    return merged[codes], distinct.tolist()


def typed_ids(ids: list[str]) -> Ids:
    """Ids as ints if every one is written as an int, and as text otherwise."""
    clean = all((match := _WHOLE.fullmatch(text)) and not match[2] for text in ids)
    return np.array([int(text) for text in ids] if clean else ids)


def doubt_ids(column: Column, codes: Codes, ids: list[str]) -> None:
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
        elif (first := seen.setdefault(text if text.isdigit() else bare(text), text)) != text:
            doubt = f"is read as another site than {first!r}"
        else:
            continue
        warn(
            f"{column.where(np.argmax(codes == i))}: {text!r} {doubt}. Correct it if it is not.",
            DataWarning,
        )
        return


def site_rows(
    observed: Column, codes: Codes, ids: list[str], listed: Column, unlisted: str, unseen: str
) -> Int[np.ndarray, " site"]:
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
        cause = (
            f"{observed.where(np.argmax(codes == absent[0]))}: site(s) "
            f"{listing(ids[i] for i in absent)} have no row in {listed.table.label}."
        )
        if unlisted == "error" or len(absent) == len(ids):
            spare = f" Its unused ids are {listing(listed_ids[i] for i in unused)}."
            raise ValueError(
                f"{cause}{spare if len(unused) else ''} Correct the ids, add the rows, or pass "
                'unlisted_sites="drop".'
            )
        warn(f"{cause} They are left out.", DataWarning)
    if len(unused):
        cause = (
            f"{listed.where(unused[0])}: site(s) {listing(listed_ids[i] for i in unused)} have no "
            f"rows in {observed.table.label}."
        )
        if unseen == "error":
            raise ValueError(f'{cause} Add their rows, or pass unobserved_sites="drop".')
        warn(f"{cause} They are left out.", DataWarning)
    return rows
