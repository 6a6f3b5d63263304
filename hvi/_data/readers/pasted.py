"""Noticing rows that were pasted into a table twice."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Int, UInt64

from hvi._data.readers.cells import Numbers, PerRow
from hvi._data.readers.files import Table
from hvi._errors import DataWarning, warn

_SHORTEST = 3  # rows in a block
_CHANCE = 0.01  # a block counts if replicates would agree that well in fewer tables than this
_MIX = np.uint64(0x9E3779B97F4A7C15)

_Keys: TypeAlias = UInt64[np.ndarray, " row"]
_Block: TypeAlias = tuple[int, int, int]  # the first row, that of its copy, and the length


def doubt_copies(
    table: Table, codes: Int[np.ndarray, " row"], drivers: Sequence[PerRow], y: Sequence[Numbers]
) -> None:
    """Warn of rows that repeat earlier rows of their sites more exactly than replicates do."""
    if not (columns := [*drivers, *y]):
        return
    keys = _hash([codes, *columns])
    ordered = np.sort(keys)
    if not (n_repeated := int(np.count_nonzero(ordered[1:] == ordered[:-1]))):
        return
    n_distinct, half = len(keys) - n_repeated, len(keys) // 2
    blocks: Iterator[_Block]
    if n_distinct > 1 and np.array_equal(keys[:half], keys[half:]):
        blocks = iter([(0, half, half)])
    elif y and n_distinct >= 8 and np.array_equal(ordered[::2], ordered[1::2]):  # sorted since
        blocks = iter([(0, int(np.flatnonzero(keys == keys[0])[1]), 1)])
    else:
        blocks = _unlikely_blocks(keys, n_repeated, y or drivers, _SHORTEST if y else 20)
    for first, copy, length in islice(blocks, 3):
        # A column that is not in use, such as the replicate's number, may tell the rows apart.
        if table.cells_of(first) == table.cells_of(copy):
            extent = f"{length:,} rows from here on repeat those from"
            if length == 1:
                extent = "every row is there twice, and this one repeats"
            warn(
                f"{table.where(copy)}: {extent} {table.where(first)}. They count twice, so "
                "remove them if they were pasted in twice.",
                DataWarning,
            )
            return


def _hash(columns: Sequence[PerRow]) -> _Keys:
    keys = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        keys ^= column.view(np.uint64)
        keys *= _MIX
        keys ^= keys >> np.uint64(32)
    return keys


def _unlikely_blocks(
    keys: _Keys, n_repeated: int, measured: Sequence[PerRow], least: int
) -> Iterator[_Block]:
    """Runs of rows that came before, with too many distinct values for that to be chance."""
    if (n_window := len(keys) - _SHORTEST + 1) < 2:
        return
    windows = _hash([keys[i : i + n_window] for i in range(_SHORTEST)])
    ordered = np.sort(windows)
    if not len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        return
    at = np.flatnonzero(pd.Index(windows).isin(twice))
    order, lag = np.argsort(windows[at], kind="stable"), np.zeros(len(at), int)
    lag[order[1:]] = np.diff(at[order]) * (np.diff(windows[at[order]]) == 0)  # to the last alike
    at, lag = at[lag >= _SHORTEST], lag[lag >= _SHORTEST]
    starts = np.flatnonzero((np.diff(at, prepend=-2) != 1) | (np.diff(lag, prepend=0) != 0))
    lengths = np.diff(starts, append=len(at)) + _SHORTEST - 1
    # How often rows repeat outside the blocks shows how well this table's replicates agree. It
    # is doubled because the first of two replicates has nothing to repeat.
    in_blocks = min(int(lengths.sum()), n_repeated)
    agreement = min(1.0, 2 * (n_repeated - in_blocks + 1) / (len(keys) - in_blocks + 2))
    for i in np.argsort(-lengths, kind="stable")[:20]:
        copy, length = int(at[starts[i]]), int(lengths[i])
        n_value = len(np.unique(_hash([column[copy : copy + length] for column in measured])))
        if n_value >= least and len(keys) * agreement**n_value < _CHANCE:
            yield copy - int(lag[starts[i]]), copy, length
