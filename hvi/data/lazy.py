"""Arrays that stay on disk, and are read a few sites at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class LazyRows:
    """Rows of an array on disk, with sites first.

    `source` has `shape` and `dtype`, and gives rows when indexed with increasing positions:
    a memory map, an HDF5 dataset or a Zarr array. `rows` picks a subset of them.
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
        """Read rows, in the order asked for."""
        wanted = indices if self.rows is None else self.rows[indices]
        unique, back = np.unique(wanted, return_inverse=True)
        if len(unique) and unique[-1] - unique[0] + 1 == len(unique):
            return np.asarray(self.source[int(unique[0]) : int(unique[-1]) + 1])[back]
        return np.asarray(self.source[unique])[back]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(np.arange(self.shape[0])), dtype=dtype)


def is_on_disk(array: Any) -> bool:
    """Whether `array` is a memory map, an HDF5 dataset or a Zarr array."""
    library = type(array).__module__.partition(".")[0]
    return isinstance(array, np.memmap) or library in ("h5py", "h5netcdf", "zarr")
