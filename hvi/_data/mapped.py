"""Uncompressed rows in files, mapped into memory one slice at a time."""

import math
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


class MappedRows:
    """A C-ordered array whose rows lie in one file, or in several of `rows_per_file` each.

    Each slice is its own short-lived map, so resident memory does not grow with the pages
    touched. No file stays open, which makes the object safe to share among threads and to pickle.
    """

    def __init__(
        self, files: Sequence[Path], offset: int, rows_per_file: int, shape: Any, dtype: Any
    ) -> None:
        self.files = [file.absolute() for file in files]
        self.offset, self.rows_per_file = offset, rows_per_file
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._stamps = [_stamp(file.stat()) for file in self.files]
        for file, (size, _) in zip(self.files, self._stamps, strict=True):
            if size < offset + rows_per_file * self._row_bytes:
                raise ValueError(f"{file.name} is cut short")

    def __getitem__(self, rows: slice) -> np.ndarray:
        """A view of consecutive rows of one file, which is unmapped when the view is dropped."""
        i, first = divmod(rows.start, self.rows_per_file)
        count = rows.stop - rows.start
        start = self.offset + first * self._row_bytes
        lead = start % mmap.ALLOCATIONGRANULARITY
        with open(self.files[i], "rb", buffering=0) as file:
            if _stamp(os.fstat(file.fileno())) != self._stamps[i]:
                raise OSError(
                    f"{str(self.files[i])!r} has changed since it was opened. Call SiteData.open "
                    "again."
                )
            size = lead + count * self._row_bytes
            window = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start - lead)
        return np.ndarray((count, *self.shape[1:]), self.dtype, window, lead)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
