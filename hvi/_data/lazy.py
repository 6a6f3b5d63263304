"""Arrays that stay on disk, and are read a few sites at a time."""

import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from jaxtyping import Int, Shaped
from numpy.typing import DTypeLike

from hvi._types import Array

_WINDOW_BYTES = 16 * 2**20  # the most that is read at once in order to pick rows from it
_GAP_BYTES = 256 * 2**10  # a longer gap costs more to read through than a second request


Positions: TypeAlias = Int[np.ndarray, " site"]
_VALUES_FROM_DISK = 100_000  # the most that are read only in order to check them


class Source(Protocol):
    """What gives rows when indexed with a slice: a memory map, an HDF5 dataset or a Zarr array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class LazyRows:
    """Rows of an array on disk, with sites first. `rows` picks a subset of those of `source`."""

    source: "Source | _Converted"
    rows: Positions | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.source.shape)
        return shape if self.rows is None else (len(self.rows), *shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.source.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.source.dtype)

    def view(self, indices: Positions) -> "LazyRows":
        """Pick rows without reading them."""
        return LazyRows(self.source, indices if self.rows is None else self.rows[indices])

    def read(self, indices: Positions) -> Shaped[np.ndarray, "site ..."]:
        """Read rows, in the order asked for. Little more than the result is ever in memory."""
        return _take(self.source, np.asarray(indices if self.rows is None else self.rows[indices]))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(np.arange(self.shape[0])), dtype=dtype)


@dataclass(frozen=True, eq=False)
class _Converted:
    """A source whose values pass through an elementwise function as they are read."""

    source: "Source | _Converted"
    convert: Callable[[np.ndarray], np.ndarray]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)


def converted(
    array: np.ndarray | LazyRows, convert: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike
) -> Any:
    """`convert(array)`, put off until rows are read if `array` is on disk."""
    if isinstance(array, LazyRows):
        return LazyRows(_Converted(array.source, convert, np.dtype(dtype)), array.rows)
    return convert(array)


def _take(source: Source | _Converted, wanted: Positions) -> Shaped[np.ndarray, "site ..."]:
    if isinstance(source, _Converted):
        return source.convert(_take(source.source, wanted))
    if isinstance(source, np.ndarray):
        return np.asarray(source)[wanted]
    rows = np.empty((len(wanted), *source.shape[1:]), source.dtype)
    if not rows.size:
        return rows
    order = None if (wanted[1:] >= wanted[:-1]).all() else np.argsort(wanted)
    rising = wanted if order is None else wanted[order]
    for run in _runs(source, rising):
        # Slices only: HDF5 and Zarr are many times slower at scattered positions.
        first, last = int(rising[run.start]), int(rising[run.stop - 1])
        block = np.asarray(source[first : last + 1])
        rows[run if order is None else order[run]] = block.take(rising[run] - first, axis=0)
    return rows


def _runs(source: Source, rising: Positions) -> Iterator[slice]:
    """Cut sorted positions into runs, each of which one bounded slice of `source` covers."""
    row_bytes = max(1, math.prod(source.shape[1:]) * np.dtype(source.dtype).itemsize)
    window = max(1, _WINDOW_BYTES // row_bytes)
    if isinstance(source, MappedRows):
        file, row = np.divmod(rising, source.rows_per_file)
        cuts = (np.diff(file) != 0) | (np.diff(row // window) != 0)
    else:
        chunks = getattr(source, "chunks", None)
        chunk = chunks[0] if chunks else 1
        window = max(chunk, window - window % chunk)  # no chunk is decoded twice
        skipped = (np.diff(rising // chunk) - 1) * chunk * row_bytes
        cuts = (np.diff(rising // window) != 0) | (skipped > _GAP_BYTES)
    edges = [0, *(np.flatnonzero(cuts) + 1).tolist(), len(rising)]
    return (slice(start, stop) for start, stop in pairwise(edges))


def is_on_disk(array: object) -> bool:
    """Whether `array` is a memory map, an HDF5 dataset or a Zarr array."""
    library = type(array).__module__.partition(".")[0]
    in_file = isinstance(array, np.memmap) or library in ("h5py", "h5netcdf", "zarr")
    return in_file and hasattr(array, "shape")


class MappedRows:
    """A C-ordered array whose rows lie in one file, or in several of `rows_per_file` each.

    Each slice is its own short-lived map, so resident memory does not grow with the pages
    touched. No file stays open, which makes the object safe to share among threads and to pickle.
    """

    def __init__(
        self,
        files: Sequence[Path],
        offset: int,
        rows_per_file: int,
        shape: Sequence[int],
        dtype: DTypeLike,
    ) -> None:
        self.files = [file.absolute() for file in files]
        self.offset, self.rows_per_file = offset, rows_per_file
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._versions = [_version(file.stat()) for file in self.files]
        for file, (size, _) in zip(self.files, self._versions, strict=True):
            if size < offset + rows_per_file * self._row_bytes:
                raise ValueError(f"{file.name} is cut short")

    def __getitem__(self, rows: slice) -> np.ndarray:
        """A view of consecutive rows of one file, which is unmapped when the view is dropped."""
        i, first = divmod(rows.start, self.rows_per_file)
        count = rows.stop - rows.start
        start = self.offset + first * self._row_bytes
        lead = start % mmap.ALLOCATIONGRANULARITY
        with open(self.files[i], "rb", buffering=0) as file:
            if _version(os.fstat(file.fileno())) != self._versions[i]:
                raise OSError(
                    f"{str(self.files[i])!r} has changed since it was opened. Call SiteData.open "
                    "again."
                )
            size = lead + count * self._row_bytes
            window = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start - lead)
        return np.ndarray((count, *self.shape[1:]), self.dtype, window, lead)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def first_sites(array: Shaped[Array | LazyRows, "site ..."]) -> Shaped[np.ndarray, "site ..."]:
    """`array`, or its first sites if it is on disk."""
    if not isinstance(array, LazyRows):
        return np.asarray(array)
    per_site = max(math.prod(array.shape[1:]), 1)
    return array.read(np.arange(min(array.shape[0], 1 + _VALUES_FROM_DISK // per_site)))
