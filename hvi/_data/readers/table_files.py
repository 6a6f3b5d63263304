"""Reading the named columns of a text file, a workbook or a DataFrame."""

import gzip
import io
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hvi._data.readers.headers import Table, find_columns, texts_of
from hvi._data.readers.text_files import decode, from_text
from hvi._data.readers.workbooks import from_workbook
from hvi._errors import listing


def read_table(
    source: Any,
    role: str,
    site: str,
    wanted: Sequence[str],
    typical: Sequence[str],
    encoding: str | None,
    sheet: str | None,
) -> Table:
    """Read `site` and whichever of `wanted` exist. `typical` columns single out a worksheet."""
    names = list(dict.fromkeys([site, *wanted]))
    if isinstance(source, pd.DataFrame):
        table = _from_frame(source, f"the {role} table", names)
    else:
        label, content = _content(source, role)
        if isinstance(content, bytes) and content.startswith(b"PK\x03\x04"):
            table = from_workbook(content, label, names, typical, sheet)
        else:
            text = content if isinstance(content, str) else decode(content, label, encoding)
            table = from_text(text, label, names)
    if site not in table.columns:
        raise ValueError(
            f"There is no column {site!r} in {table.label}, whose columns seem to be "
            f"{listing(table.header, 30)}. Pass the column of site ids as site=."
        )
    if not len(table.rows):
        raise ValueError(f"There are no rows below the header in {table.label}. Add the data.")
    return table


def _content(source: Any, role: str) -> tuple[str, bytes | str]:
    if isinstance(source, io.IOBase):
        return f"the {role} table", source.read()
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"{role} must be a path or a DataFrame, not {type(source).__name__}.")
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}. Check the path of the {role}.")
    label, content = f"'{path}'", path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{label} is a damaged gzip file ({error}). Copy it again.") from error
    return label, content


def _from_frame(frame: pd.DataFrame, label: str, names: Sequence[str]) -> Table:
    levels = [n for n in frame.index.names if n is not None and n not in frame.columns]
    flat = frame.reset_index(levels) if levels else frame
    header = texts_of(list(flat.columns))
    columns = {name: flat.iloc[:, j] for name, j in find_columns(header, names, label).items()}
    filled = flat.notna().any(axis=1).to_numpy()
    rows = np.arange(len(frame)) if levels else frame.index.to_numpy()
    return Table(label, header, {k: cells[filled] for k, cells in columns.items()}, rows[filled])
