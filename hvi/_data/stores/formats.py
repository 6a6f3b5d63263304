"""The containers of stored sites and predictions: NetCDF, Zarr, and a folder of .npy files.

Sites are kept uncompressed and row after row, so that any site is one seek away.
"""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from hvi._data.lazy import LazyRows, MappedRows, Source, converted
from hvi._data.stores.shield import Shield, ShieldedFile, shielded_store

_ZARR_CHUNK_BYTES = 4 * 2**20
_TIME_UNITS = {"D": "days", "s": "seconds", "ms": "milliseconds", "us": "microseconds"}
_TIME_UNITS |= {"ns": "nanoseconds", "h": "hours", "m": "minutes"}


# Stores values at one slice for each leading axis of a variable.
Put: TypeAlias = Callable[[tuple[slice, ...], np.ndarray], None]


@dataclass(frozen=True)
class Variable:
    """An array to store.

    Attributes:
        chunks: The shape of compressed chunks, which only Zarr has. None keeps the rows raw.
        fill: The value that other tools are to take for no data.
    """

    name: str
    dims: Sequence[str]
    shape: tuple[int, ...]
    dtype: np.dtype
    attributes: Mapping[str, Any]
    chunks: tuple[int, ...] | None = None
    fill: float | None = None


class Writer(NamedTuple):
    """A container that is being written: how to add a variable, and its global attributes."""

    create: Callable[[Variable], Put]
    attributes: MutableMapping[str, Any]


class Format(Protocol):
    """One kind of container."""

    def writer(self, path: Path) -> AbstractContextManager[Writer]:
        """Create the container."""

    def rows_per_write(self, variable: Variable) -> int:
        """Writing a multiple of so many raw rows at a time stores nothing twice."""

    def attribute(self, path: Path, name: str) -> Any:
        """A global attribute, or None if there is none."""

    def names(self, path: Path) -> set[str]:
        """The names of everything in the container."""

    def rows(self, path: Path, name: str) -> Source:
        """A stored array."""


def format_for(path: Path) -> Format:
    """The format that a new store gets from its name."""
    suffix = path.suffix.lower()
    return NetCDF() if suffix in (".nc", ".nc4") else Zarr() if suffix == ".zarr" else Folder()


def format_of(path: Path) -> Format:
    """The format of an existing store, whatever its name."""
    if not path.is_dir():
        return NetCDF()
    return Zarr() if (path / "zarr.json").exists() or (path / ".zgroup").exists() else Folder()


def decoded(source: Source, dtype: np.dtype) -> LazyRows:
    """A stored array with the type that it had before it was stored."""
    rows = LazyRows(source)
    return rows if rows.dtype == dtype else converted(rows, partial(_cast, dtype=dtype), dtype)


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "U" and values.dtype.kind == "O" and isinstance(values.flat[0], bytes):
        return np.array([text.decode() for text in values.flat], dtype).reshape(values.shape)
    return values.astype(dtype)


def _portable(variable: Variable) -> tuple[np.dtype, dict[str, Any]]:
    """The nearest type that every NetCDF and Zarr reader knows, and attributes to go with it."""
    dtype, attributes = variable.dtype, dict(variable.attributes)
    if dtype.kind in "Mm":
        if unit := _TIME_UNITS.get(np.datetime_data(dtype)[0]):
            attributes["units"] = unit + (" since 1970-01-01" if dtype.kind == "M" else "")
        return np.dtype(np.int64), attributes
    nearest = {"?": np.int8, "e": np.float32, "U": object}.get(dtype.char, dtype)
    return np.dtype(nearest), attributes


def _put_into(array: Any, dtype: np.dtype, shield: Shield) -> Put:
    @shield.call()
    def put(where: tuple[slice, ...], values: np.ndarray) -> None:
        array[where or ...] = values.astype(dtype, copy=False)

    return put


class Folder:
    """One .npy file an array, and one .json file an attribute. Rows must be put in order."""

    @contextmanager
    def writer(self, path: Path) -> Iterator[Writer]:
        def create(variable: Variable) -> Put:
            name = path / f"{variable.name}.npy"
            with open(name, "wb") as file:
                header = {"descr": variable.dtype.str, "fortran_order": False}
                np.lib.format.write_array_header_1_0(file, header | {"shape": variable.shape})

            # A writable memory map would keep every written page resident.
            def append(_: tuple[slice, ...], values: np.ndarray) -> None:
                with open(name, "ab") as file:
                    file.write(values.tobytes())

            return append

        path.mkdir()
        attributes: dict[str, str] = {}
        yield Writer(create, attributes)
        for name, text in attributes.items():
            (path / f"{name}.json").write_text(text, encoding="utf-8")

    def rows_per_write(self, variable: Variable) -> int:
        return 1

    def attribute(self, path: Path, name: str) -> Any:
        file = path / f"{name}.json"
        return file.read_text(encoding="utf-8") if file.is_file() else None

    def names(self, path: Path) -> set[str]:
        return {file.name.removesuffix(".npy") for file in path.iterdir()}

    def rows(self, path: Path, name: str) -> Source:
        file = path / f"{name}.npy"
        array = np.load(file, mmap_mode="r")
        if not array.flags.c_contiguous:
            return array
        return MappedRows([file], array.offset, len(array), array.shape, array.dtype)


class NetCDF:
    """A NetCDF-4 file."""

    @contextmanager
    def writer(self, path: Path) -> Iterator[Writer]:
        import h5netcdf
        import h5py

        shield = Shield()
        attributes: dict[str, Any] = {}

        @shield.call()
        def create(variable: Variable) -> Put:
            for dim, size in zip(variable.dims, variable.shape, strict=True):
                if dim not in file.dimensions:
                    file.dimensions[dim] = size
            dtype, own = _portable(variable)
            stored = h5py.string_dtype() if dtype.kind == "O" else dtype
            array = file.create_variable(
                variable.name, tuple(variable.dims), stored, fillvalue=variable.fill
            )
            array.attrs.update(own)
            return _put_into(array, dtype, shield)

        with ShieldedFile(path, shield) as raw, ExitStack() as closing:
            with shield.call():
                file = h5netcdf.File(raw, "w")
                closing.callback(shield.call()(file.close))
            yield Writer(create, attributes)
            with shield.call():
                file.attrs.update(attributes)

    def rows_per_write(self, variable: Variable) -> int:
        return 1

    def attribute(self, path: Path, name: str) -> Any:
        import h5py

        if not h5py.is_hdf5(path):
            return None
        with h5py.File(path, "r") as file:
            return file.attrs.get(name)

    def names(self, path: Path) -> set[str]:
        import h5netcdf

        with h5netcdf.File(path, "r") as file:
            return {*file.variables, *file.groups}

    def rows(self, path: Path, name: str) -> Source:
        import h5py

        with h5py.File(path, "r") as file:
            dataset = file[name]
            offset = dataset.id.get_offset()
            if dataset.chunks is None and offset is not None and dataset.dtype.kind in "iuf":
                return MappedRows([path], offset, len(dataset), dataset.shape, dataset.dtype)
        return h5py.File(path, "r")[name]  # closed when the dataset is dropped


class Zarr:
    """A Zarr 3 group."""

    @contextmanager
    def writer(self, path: Path) -> Iterator[Writer]:
        zarr, shield = _zarr(), Shield()
        attributes: dict[str, Any] = {}
        with shield.call():
            group = zarr.open_group(shielded_store(path, shield), mode="w-", zarr_format=3)

        @shield.call()
        def create(variable: Variable) -> Put:
            dtype, own = _portable(variable)
            # Raw chunks are mapped into memory, so even one of zeros needs its file.
            raw = {"compressors": None, "config": {"write_empty_chunks": True}}
            chunks = variable.chunks
            array = group.create_array(
                variable.name,
                shape=variable.shape,
                dtype=str if dtype.kind == "O" else dtype,
                chunks=(self.rows_per_write(variable), *variable.shape[1:])
                if chunks is None
                else chunks,
                dimension_names=variable.dims,
                attributes=own,
                fill_value=variable.fill,
                **(raw if chunks is None else {}),
            )
            return _put_into(array, dtype, shield)

        yield Writer(create, attributes)
        with shield.call():
            group.attrs.update(attributes)

    def rows_per_write(self, variable: Variable) -> int:
        row_bytes = math.prod(variable.shape[1:]) * variable.dtype.itemsize
        return min(variable.shape[0], max(1, _ZARR_CHUNK_BYTES // row_bytes))

    def attribute(self, path: Path, name: str) -> Any:
        return _zarr().open_group(path, mode="r").attrs.get(name)

    def names(self, path: Path) -> set[str]:
        return {entry.name for entry in path.iterdir()} - {"zarr.json"}

    def rows(self, path: Path, name: str) -> Source:
        array = _zarr().open_array(path / name, mode="r")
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


def _zarr() -> ModuleType:
    try:
        import zarr
    except ImportError as error:
        raise ImportError(
            'Zarr stores need the zarr package: pip install "hvi[zarr]". NetCDF needs nothing.'
        ) from error
    return zarr
