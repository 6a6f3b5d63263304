"""Writing NetCDF or Zarr variables side by side, a range of sites at a time."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvi._data.stores.store import flush, move_into_place
from hvi._data.stores.store_formats import Variable, import_zarr, portable
from hvi._files import PathLike

_Create = Callable[[Variable, tuple[int, ...], Mapping[str, str]], Any]


class Slab(NamedTuple):
    """Part of a variable: some sites if one of its `dims` is "site", or else all of it."""

    name: str
    dims: tuple[str, ...]
    values: np.ndarray
    attributes: Mapping[str, str] = {}


@contextmanager
def _netcdf(path: Path, mark: str) -> Iterator[_Create]:
    import h5netcdf
    import h5py

    with h5netcdf.File(path, "w") as file:

        def create(variable: Variable, _: tuple[int, ...], attributes: Mapping[str, str]) -> Any:
            for dim, size in zip(variable.dims, variable.shape, strict=True):
                if dim not in file.dimensions:
                    file.dimensions[dim] = size
            stored = h5py.string_dtype() if variable.dtype.kind == "O" else variable.dtype
            target = file.create_variable(variable.name, tuple(variable.dims), stored)
            target.attrs.update(attributes)
            return target

        yield create
        file.attrs[mark] = 1


@contextmanager
def _zarr(path: Path, mark: str) -> Iterator[_Create]:
    group = import_zarr().open_group(path, mode="w-", zarr_format=3)

    def create(variable: Variable, chunks: tuple[int, ...], attributes: Mapping[str, str]) -> Any:
        return group.create_array(
            variable.name,
            shape=variable.shape,
            dtype=str if variable.dtype.kind == "O" else variable.dtype,
            chunks=chunks,
            dimension_names=variable.dims,
            attributes=dict(attributes),
        )

    yield create
    group.attrs[mark] = 1


def _container(path: Path) -> Callable[[Path, str], AbstractContextManager[_Create]]:
    found = {".nc": _netcdf, ".nc4": _netcdf, ".zarr": _zarr}.get(path.suffix.lower())
    if found is None:
        raise ValueError(f"{str(path)!r} names no format. End it in .nc for NetCDF, or in .zarr.")
    return found


def _check_replaceable(path: Path, mark: str) -> None:
    import h5py

    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    try:
        if path.is_dir():
            ours = mark in import_zarr().open_group(path, mode="r").attrs
        else:
            with h5py.File(path, "r") as file:
                ours = mark in file.attrs
    except (OSError, ValueError):
        ours = False
    if not ours:
        raise FileExistsError(
            f"{str(path)!r} is not overwritten, because it is not an earlier result of this kind. "
            "Remove it, or choose another path."
        )


@contextmanager
def slab_writer(
    path: PathLike, mark: str, n_site: int, n_bytes: int
) -> Iterator[Callable[[Iterable[Slab], slice], None]]:
    """Yield `write(slabs, sites)`. The file, of about `n_bytes`, appears if the block succeeds.

    It gets the attribute `mark`, and replaces only a file that has it. Empty arrays are left out.
    """
    named = Path(path).expanduser()
    container, target = _container(named), named.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {str(named)!r}: its folder does not exist. Create the folder first."
        )
    _check_replaceable(target, mark)
    if n_bytes > (free := shutil.disk_usage(target.parent).free):
        raise OSError(
            f"{str(named)!r} needs {n_bytes / 1e9:,.1f} GB, and its disk has {free / 1e9:,.1f} GB "
            "free. Choose another disk, or write fewer draws or sites."
        )
    scratch = Path(tempfile.mkdtemp(".partial", f".{target.name}.", target.parent))
    made: dict[str, tuple[Any, np.dtype]] = {}

    def write(slabs: Iterable[Slab], sites: slice) -> None:
        for name, dims, values, attributes in slabs:
            if not values.size or (name in made and "site" not in dims):
                continue
            if values.dtype.kind in "OST":
                values = values.astype(object).astype(str)
            if name not in made:
                sizes = zip(dims, values.shape, strict=True)
                shape = tuple(n_site if dim == "site" else size for dim, size in sizes)
                dtype, units = portable(Variable(name, name, dims, shape, values.dtype, ()))
                variable = Variable(name, name, dims, shape, dtype, ())
                made[name] = create(variable, values.shape, units | dict(attributes)), dtype
            array, dtype = made[name]
            where = tuple(sites if dim == "site" else slice(None) for dim in dims)
            array[where or ...] = values.astype(dtype, copy=False)

    try:
        with container(scratch / "new", mark) as create:
            yield write
        flush(scratch / "new")
        _check_replaceable(target, mark)
        move_into_place(scratch / "new", target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
