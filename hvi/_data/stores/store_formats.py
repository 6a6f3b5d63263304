"""The three containers of stored sites: NetCDF, Zarr, and a folder of .npy files.

All keep numbers uncompressed and row after row, so that any site is one seek away.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hvi._data.lazy import LazyRows, MappedRows, converted

MANIFEST = "hvi_sites"
_ZARR_CHUNK_BYTES = 4 * 2**20
_TIME_UNITS = {"D": "days", "s": "seconds", "ms": "milliseconds", "us": "microseconds"}
_TIME_UNITS |= {"ns": "nanoseconds", "h": "hours", "m": "minutes"}


@dataclass(frozen=True)
class Variable:
    """An array to store. `blocks` gives its rows in order."""

    name: str
    title: str
    dims: Sequence[str]
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Iterable[np.ndarray]


class Format(Protocol):
    """One kind of container."""

    def check_available(self) -> None:
        """Raise if a package that the container needs is not installed."""

    def write(self, path: Path, variables: Iterable[Variable], manifest: str) -> None:
        """Create the container."""

    def manifest(self, path: Path) -> Any:
        """The manifest's text, or None if there is none."""

    def names(self, path: Path) -> set[str]:
        """The names of everything in the container, apart from the manifest."""

    def rows(self, path: Path, name: str) -> Any:
        """A stored array, as a source for `LazyRows`."""


def format_for(path: Path) -> Format:
    """The format that a new store gets from its name."""
    suffix = path.suffix.lower()
    return NetCDF() if suffix in (".nc", ".nc4") else Zarr() if suffix == ".zarr" else Folder()


def format_of(path: Path) -> Format:
    """The format of an existing store, whatever its name."""
    if not path.is_dir():
        return NetCDF()
    return Zarr() if (path / "zarr.json").exists() or (path / ".zgroup").exists() else Folder()


def decoded(source: Any, dtype: np.dtype) -> Any:
    """A stored array with the type that it had before it was stored."""
    rows = LazyRows(source)
    return rows if rows.dtype == dtype else converted(rows, partial(_cast, dtype=dtype), dtype)


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "U" and values.dtype.kind == "O" and isinstance(values.flat[0], bytes):
        return np.array([text.decode() for text in values.flat], dtype).reshape(values.shape)
    return values.astype(dtype)


def portable(variable: Variable) -> tuple[np.dtype, dict[str, str]]:
    """The nearest type that every NetCDF and Zarr reader knows, and attributes to go with it."""
    dtype, attributes = variable.dtype, {"long_name": variable.title}
    if dtype.kind in "Mm":
        if unit := _TIME_UNITS.get(np.datetime_data(dtype)[0]):
            attributes["units"] = unit + (" since 1970-01-01" if dtype.kind == "M" else "")
        return np.dtype(np.int64), attributes
    nearest = {"?": np.int8, "e": np.float32, "U": object}.get(dtype.char, dtype)
    return np.dtype(nearest), attributes


def _placed(blocks: Iterable[np.ndarray], dtype: np.dtype) -> Iterator[tuple[slice, np.ndarray]]:
    start = 0
    for block in blocks:
        yield slice(start, start + len(block)), block.astype(dtype, copy=False)
        start += len(block)


def _regrouped(blocks: Iterable[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    """The same rows, in blocks that are multiples of `rows` long but for the last."""
    held: list[np.ndarray] = []
    count = 0
    for block in blocks:
        held.append(block)
        if (count := count + len(block)) >= rows:
            joined, count = np.concatenate(held), count % rows
            yield joined[: len(joined) - count]
            held = [joined[len(joined) - count :]]
    if count:
        yield np.concatenate(held)


class Folder:
    """One .npy file an array, and the manifest as JSON."""

    def check_available(self) -> None:
        pass

    def write(self, path: Path, variables: Iterable[Variable], manifest: str) -> None:
        path.mkdir()
        for variable in variables:
            with open(path / f"{variable.name}.npy", "wb") as file:
                header = {"descr": variable.dtype.str, "fortran_order": False}
                np.lib.format.write_array_header_1_0(file, header | {"shape": variable.shape})
                for block in variable.blocks:
                    file.write(block.tobytes())
        (path / f"{MANIFEST}.json").write_text(manifest, encoding="utf-8")

    def manifest(self, path: Path) -> Any:
        file = path / f"{MANIFEST}.json"
        return file.read_text(encoding="utf-8") if file.is_file() else None

    def names(self, path: Path) -> set[str]:
        return {file.name.removesuffix(".npy") for file in path.iterdir()} - {f"{MANIFEST}.json"}

    def rows(self, path: Path, name: str) -> Any:
        file = path / f"{name}.npy"
        array = np.load(file, mmap_mode="r")
        if not array.flags.c_contiguous:
            return array
        return MappedRows([file], array.offset, len(array), array.shape, array.dtype)


class NetCDF:
    """A NetCDF-4 file, with the manifest as a global attribute."""

    def check_available(self) -> None:
        pass

    def write(self, path: Path, variables: Iterable[Variable], manifest: str) -> None:
        import h5netcdf
        import h5py

        with h5netcdf.File(path, "w") as file:
            for variable in variables:
                for dim, size in zip(variable.dims, variable.shape, strict=True):
                    if dim not in file.dimensions:
                        file.dimensions[dim] = size
                dtype, attributes = portable(variable)
                stored = h5py.string_dtype() if dtype.kind == "O" else dtype
                target = file.create_variable(variable.name, tuple(variable.dims), stored)
                target.attrs.update(attributes)
                for rows, block in _placed(variable.blocks, dtype):
                    target[rows] = block
            file.attrs[MANIFEST] = manifest

    def manifest(self, path: Path) -> Any:
        import h5py

        if not h5py.is_hdf5(path):
            return None
        with h5py.File(path, "r") as file:
            return file.attrs.get(MANIFEST)

    def names(self, path: Path) -> set[str]:
        import h5netcdf

        with h5netcdf.File(path, "r") as file:
            return {*file.variables, *file.groups}

    def rows(self, path: Path, name: str) -> Any:
        import h5py

        with h5py.File(path, "r") as file:
            dataset = file[name]
            offset = dataset.id.get_offset()
            if dataset.chunks is None and offset is not None and dataset.dtype.kind in "iuf":
                return MappedRows([path], offset, len(dataset), dataset.shape, dataset.dtype)
        return h5py.File(path, "r")[name]  # closed when the dataset is dropped


class Zarr:
    """A Zarr 3 group, with the manifest as an attribute."""

    def check_available(self) -> None:
        import_zarr()

    def write(self, path: Path, variables: Iterable[Variable], manifest: str) -> None:
        group = import_zarr().open_group(path, mode="w-", zarr_format=3)
        for variable in variables:
            dtype, attributes = portable(variable)
            row_bytes = math.prod(variable.shape[1:]) * variable.dtype.itemsize
            rows = min(variable.shape[0], max(1, _ZARR_CHUNK_BYTES // row_bytes))
            target = group.create_array(
                variable.name,
                shape=variable.shape,
                dtype=str if dtype.kind == "O" else dtype,
                chunks=(rows, *variable.shape[1:]),
                compressors=None,
                dimension_names=variable.dims,
                attributes=attributes,
                config={"write_empty_chunks": True},
            )
            for place, block in _placed(_regrouped(variable.blocks, rows), dtype):
                target[place] = block
        group.attrs[MANIFEST] = manifest

    def manifest(self, path: Path) -> Any:
        return import_zarr().open_group(path, mode="r").attrs.get(MANIFEST)

    def names(self, path: Path) -> set[str]:
        return {entry.name for entry in path.iterdir()} - {"zarr.json"}

    def rows(self, path: Path, name: str) -> Any:
        array = import_zarr().open_array(path / name, mode="r")
        if not _is_raw(array.metadata.to_dict()) or tuple(array.chunks[1:]) != array.shape[1:]:
            return array
        rows, rest = array.chunks[0], (0,) * (array.ndim - 1)
        count = math.ceil(array.shape[0] / rows)
        files = [path / name / array.metadata.encode_chunk_key((i, *rest)) for i in range(count)]
        return MappedRows(files, 0, rows, array.shape, array.dtype.newbyteorder("<"))


def _is_raw(metadata: Mapping[str, Any]) -> bool:
    """Whether a Zarr array's chunk files are its little-endian values and nothing else."""
    little = {"name": "bytes", "configuration": {"endian": "little"}}
    return list(metadata.get("codecs", ())) in ([little], [{"name": "bytes"}])


def import_zarr() -> Any:
    try:
        import zarr
    except ImportError as error:
        raise ImportError(
            'Zarr stores need the zarr package: pip install "hvi[zarr]". NetCDF needs nothing.'
        ) from error
    return zarr
