"""Arrays that stay on disk, and are read a few sites at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from hvi._data.mapped import MappedRows

_WINDOW_BYTES = 16 * 2**20  # the most that is read at once in order to pick rows from it
_GAP_BYTES = 256 * 2**10  # a longer gap costs more to read through than a second request


@dataclass(frozen=True, eq=False)
class LazyRows:
    """Rows of an array on disk, with sites first.

    `source` has `shape` and `dtype`, and gives rows when indexed with a slice: a memory map, an
    HDF5 dataset or a Zarr array. `rows` picks a subset of them.
    """

    source: Any
    rows: np.ndarray | None = None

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

    def view(self, indices: np.ndarray) -> "LazyRows":
        """Pick rows without reading them."""
        return LazyRows(self.source, indices if self.rows is None else self.rows[indices])

    def read(self, indices: np.ndarray) -> np.ndarray:
        """Read rows, in the order asked for. Little more than the result is ever in memory."""
        return _take(self.source, np.asarray(indices if self.rows is None else self.rows[indices]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(np.arange(self.shape[0])), dtype=dtype)


@dataclass(frozen=True, eq=False)
class _Converted:
    """A source whose values pass through an elementwise function as they are read."""

    source: Any
    convert: Callable[[np.ndarray], np.ndarray]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)


def converted(array: Any, convert: Callable[[np.ndarray], np.ndarray], dtype: Any) -> Any:
    """`convert(array)`, put off until rows are read if `array` is on disk."""
    if isinstance(array, LazyRows):
        return LazyRows(_Converted(array.source, convert, np.dtype(dtype)), array.rows)
    return convert(array)


def _take(source: Any, wanted: np.ndarray) -> np.ndarray:
    if isinstance(source, _Converted):
        return source.convert(_take(source.source, wanted))
    if isinstance(source, np.ndarray):
        return np.asarray(source)[wanted]
    found = np.empty((len(wanted), *source.shape[1:]), source.dtype)
    if not found.size:
        return found
    order = None if (wanted[1:] >= wanted[:-1]).all() else np.argsort(wanted)
    rising = wanted if order is None else wanted[order]
    for run in _runs(source, rising):
        # Slices only: HDF5 and Zarr are many times slower at scattered positions.
        first, last = int(rising[run.start]), int(rising[run.stop - 1])
        block = np.asarray(source[first : last + 1])
        found[run if order is None else order[run]] = block.take(rising[run] - first, axis=0)
    return found


def _runs(source: Any, rising: np.ndarray) -> Iterator[slice]:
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


def is_on_disk(array: Any) -> bool:
    """Whether `array` is a memory map, an HDF5 dataset or a Zarr array."""
    library = type(array).__module__.partition(".")[0]
    in_file = isinstance(array, np.memmap) or library in ("h5py", "h5netcdf", "zarr")
    return in_file and hasattr(array, "shape")
