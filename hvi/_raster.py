"""The grid whose cells are sites. A cell's site id is its position, counted row by row."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped


class Coordinate(NamedTuple):
    """A variable that places a raster, with its CF attributes as plain numbers, texts and lists."""

    dims: tuple[str, ...]
    values: np.ndarray
    attributes: dict[str, Any]


def blanks(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """NaN, NaT or "", in the nearest type that has it."""
    dtype = np.dtype(float) if dtype.kind in "biu" else dtype
    return np.full(shape, {"U": "", "M": "NaT", "m": "NaT"}.get(dtype.kind, np.nan), dtype)


@dataclass(frozen=True, eq=False)
class Raster:
    """Two dimensions, and what places them on the Earth.

    Attributes:
        dims: That of the rows and that of the columns, such as ("lat", "lon").
        coords: The axes' values, any coordinates on both axes, and the grid mapping.
        grid_mapping: The name of the scalar among `coords` that holds the reference system.
    """

    dims: tuple[str, str]
    shape: tuple[int, int]
    coords: dict[str, Coordinate]
    grid_mapping: str | None

    @property
    def attributes(self) -> dict[str, str]:
        """Those that tie a variable to the reference system."""
        return {"grid_mapping": self.grid_mapping} if self.grid_mapping else {}

    def gridded(
        self,
        dims: tuple[str, ...],
        values: Shaped[np.ndarray, "..."],
        cells: Int[np.ndarray, " site"],
    ) -> tuple[tuple[str, ...], Shaped[np.ndarray, "... row column"]]:
        """An array with the raster as its last axes, in place of any axis "site"."""
        if "site" not in dims:
            return dims, values
        values = np.moveaxis(values, dims.index("site"), -1)
        grid = blanks((*values.shape[:-1], *self.shape), values.dtype)
        rows, columns = np.divmod(cells, self.shape[1])
        grid[..., rows, columns] = values
        return (*(dim for dim in dims if dim != "site"), *self.dims), grid

    def to_json(self) -> str:
        coords = {
            name: [
                dims,
                (a.astype(np.int64) if a.dtype.kind in "Mm" else a).tolist(),
                a.dtype.str,
                own,
            ]
            for name, (dims, a, own) in self.coords.items()
        }
        return json.dumps(vars(self) | {"coords": coords})

    @classmethod
    def from_json(cls, text: str) -> Raster:
        record = json.loads(text)
        coords = {
            name: Coordinate(tuple(dims), np.array(values, dtype), attributes)
            for name, (dims, values, dtype, attributes) in record["coords"].items()
        }
        return cls(tuple(record["dims"]), tuple(record["shape"]), coords, record["grid_mapping"])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Raster) and self.to_json() == other.to_json())

    def __hash__(self) -> int:
        return hash((self.dims, self.shape))

    def __repr__(self) -> str:
        return f"Raster({dict(zip(self.dims, self.shape, strict=True))})"


def require_same_cells(ours: Raster | None, theirs: Raster | None) -> None:
    """Refuse to match sites by id where both are cells, of rasters with other axes."""
    if ours is None or theirs is None:
        return
    axes = [
        [one.coords[dim].values for dim in one.dims if dim in one.coords] for one in (ours, theirs)
    ]
    # Within a single's rounding, since one file may hold the axes as floats and another as doubles.
    rounded = [[a.astype(np.float32) if a.dtype.kind == "f" else a for a in own] for own in axes]
    if ours.shape != theirs.shape or not all(map(np.array_equal, *rounded)):
        raise ValueError(
            "These data lie on another raster than the sites that they are matched with, so equal "
            "ids do not mean the same cells. Give both the same axes, as reindex_like does."
        )
