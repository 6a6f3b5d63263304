"""Collecting an array chunk by chunk on disk, until its final shape and type are known."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hvi._data.lazy import LazyRows

_BLOCK_BYTES = 16 * 2**20


class Spool:
    """The rows of one array.

    Args:
        title: What messages call the array.
        file: A scratch file.
        ragged: Whether chunks may differ in their second axis, to be padded at its end.
    """

    def __init__(self, title: str, file: Path, ragged: bool) -> None:
        self.title, self._file, self._ragged = title, file, ragged
        self.n_row = 0
        self.tail: tuple[int, ...] = ()
        self.dtype: np.dtype = np.dtype(bool)
        self.uniform = True  # whether every row is the same
        self._first = np.zeros(0)
        self._counts: list[int] = []

    def add(self, array: Any, n_site: int) -> None:
        """Append `n_site` rows. An `array` of one row stands for that many equal ones."""
        self._widen(array)
        if isinstance(array, np.ndarray) and array.strides[0] == 0:
            array = array[:1]
        row_bytes = max(1, int(np.prod(array.shape[1:])) * array.dtype.itemsize)
        step = max(1, _BLOCK_BYTES // row_bytes)
        with open(self._file, "ab") as file:
            for start in range(0, array.shape[0], step):
                rows = np.arange(start, min(start + step, array.shape[0]))
                block = array.read(rows) if isinstance(array, LazyRows) else array[rows]
                if not self._counts:
                    self._first = block[:1].copy()
                self.uniform = self.uniform and _all_equal(block, self._first)
                np.save(file, block, allow_pickle=False)
                self._counts.append(n_site if array.shape[0] == 1 else len(block))
        self.n_row += n_site

    def _widen(self, array: Any) -> None:
        tail, dtype = tuple(array.shape[1:]), np.dtype(array.dtype).newbyteorder("=")
        if not self._counts:
            self.tail, self.dtype = tail, dtype
            return
        fixed = int(self._ragged)
        kinds = {"f" if kind in "biu" else kind for kind in (dtype.kind, self.dtype.kind)}
        if len(tail) != len(self.tail) or tail[fixed:] != self.tail[fixed:] or len(kinds) > 1:
            raise ValueError(
                f"{self.title} has rows of shape {tail} and type {dtype} in one chunk, but "
                f"{self.tail} and {self.dtype} before. Give all chunks the same layout."
            )
        self.dtype = np.promote_types(self.dtype, dtype)
        if tail != self.tail:
            self.tail = max(tail, self.tail)
            self.dtype = np.dtype(np.float64) if self.dtype.kind in "biu" else self.dtype

    def first(self) -> np.ndarray:
        """The first row, as an array of one row."""
        return self._padded(self._first)

    def blocks(self) -> Iterator[np.ndarray]:
        """Every row, in the final shape and type. The scratch file is removed afterwards."""
        step = max(1, _BLOCK_BYTES // max(1, int(np.prod(self.tail)) * self.dtype.itemsize))
        with open(self._file, "rb") as file:
            for count in self._counts:
                stored = np.load(file)
                block = np.broadcast_to(stored, (count, *stored.shape[1:]))
                for start in range(0, count, step):
                    yield self._padded(block[start : start + step])
        self._file.unlink()

    def _padded(self, block: np.ndarray) -> np.ndarray:
        if block.shape[1:] == self.tail:
            return np.ascontiguousarray(block, self.dtype)
        blank = np.array({"U": "", "M": "NaT", "m": "NaT"}.get(self.dtype.kind, np.nan), self.dtype)
        padded = np.full((len(block), *self.tail), blank)
        padded[:, : block.shape[1]] = block
        return padded


def _all_equal(block: np.ndarray, row: np.ndarray) -> bool:
    if block.shape[1:] != row.shape[1:]:
        return False
    return all(
        ((part == row) | ((part != part) & (row != row))).all() for part in (block[-1:], block)
    )
