"""The layout of stored sites, and reading and writing it."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hvi._data.arrays import as_ids
from hvi._data.lazy import LazyRows
from hvi._data.stores.spool import Spool
from hvi._data.stores.store_formats import Variable, decoded, format_for, format_of
from hvi._errors import listing
from hvi._files import PathLike

VERSION = 1
_SETTINGS = ("covariates", "categories", "date_origins", "impute")
_Key = tuple[str, str | None]  # an attribute of SiteData, and the name within it


def _arrays(chunk: Mapping[str, Any]) -> Iterator[tuple[_Key, Any]]:
    noise = "y_unc" if chunk["y_sd"] is None else "y_sd"
    for field in ("site_ids", "xM", "xP", "y_o", noise, "obs_labels"):
        value = chunk[field]
        for name, array in value.items() if isinstance(value, dict) else [(None, value)]:
            if array is not None:
                yield (field, name), array if isinstance(array, LazyRows) else np.asarray(array)


def _title(key: _Key) -> str:
    return key[0] if key[1] is None else f"{key[0]}[{key[1]!r}]"


class _Collector:
    """Gathers chunks, given as the attributes of `SiteData`, in a scratch folder."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.spools: dict[_Key, Spool] = {}
        self.settings: dict[str, Any] = {}
        self.per_site: set[_Key] = set()  # the arrays that some chunk gave site by site
        self.default_ids = True

    def add(self, chunk: Mapping[str, Any], number: int) -> None:
        arrays, n_site = dict(_arrays(chunk)), len(chunk["site_ids"])
        settings = {name: chunk[name] for name in _SETTINGS}
        if not self.spools:
            self.settings = settings
            for i, key in enumerate(arrays):
                self.spools[key] = Spool(_title(key), self.scratch / str(i), key[0] != "xM")
        differing = [_title(key) for key in arrays.keys() ^ self.spools.keys()]
        differing += [name for name in _SETTINGS if settings[name] != self.settings[name]]
        if differing:
            raise ValueError(
                f"Chunk {number} differs from chunk 1 in {listing(sorted(differing))}. Give all "
                "chunks the same covariates, categories, drivers, streams and options."
            )
        self.default_ids &= np.array_equal(chunk["site_ids"], np.arange(n_site))
        for key, array in arrays.items():
            if key[0] == "obs_labels" and array.ndim == 1:
                array = np.asarray(array)[None]
            elif key[0] in ("site_ids", "xM", "y_o", "obs_labels") or (
                key[0] == "xP" and array.shape[0] > 1
            ):
                self.per_site.add(key)
            if array.dtype.kind in "OST":
                array = np.array(np.asarray(array).tolist()).astype(str)
            self.spools[key].add(array, n_site)

    def finish(self) -> tuple[list[Variable], str]:
        """The variables to store, and the manifest that describes them."""
        variables, entries = [], []
        for key, spool in self.spools.items():
            field, label = key
            siblings = [other for other in self.spools if other[0] == field]
            name = field if label is None else f"{field}_{siblings.index(key)}"
            shared = spool.uniform and key not in self.per_site
            shape = (1 if shared else spool.n_row, *spool.tail)
            blocks: Iterable[np.ndarray] = [spool.first()] if shared else spool.blocks()
            if field == "site_ids":
                ids = np.arange(spool.n_row) if self.default_ids else np.concatenate(list(blocks))
                blocks = [as_ids(ids.astype(spool.dtype))]
            dims = ["shared" if shared else "site"]
            dims += [f"{name}_axis{axis}" for axis in range(1, len(shape))]
            if all(shape):
                variables.append(Variable(name, spool.title, dims, shape, spool.dtype, blocks))
            entries.append(
                {"variable": name, "field": field, "name": label, "shared": shared}
                | {"shape": shape, "dtype": spool.dtype.str}
            )
        return variables, json.dumps({"version": VERSION, **self.settings, "arrays": entries})


def write_store(path: PathLike, chunks: Iterable[Mapping[str, Any]]) -> None:
    """Write chunks, given as the attributes of `SiteData`, and move the result into place."""
    target = Path(path).expanduser()
    container, target = format_for(target), target.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {str(target)!r}: its folder does not exist. Create the folder first."
        )
    _check_replaceable(target)
    container.check_available()
    scratch = Path(tempfile.mkdtemp(".partial", f".{target.name}.", target.parent))
    try:
        collector = _Collector(scratch)
        for number, chunk in enumerate(chunks, 1):
            collector.add(chunk, number)
        if not collector.spools:
            raise ValueError("There are no chunks to write. Give at least one SiteData.")
        container.write(scratch / "new", *collector.finish())
        flush(scratch / "new")
        _check_replaceable(target)
        move_into_place(scratch / "new", target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def flush(path: Path) -> None:
    for file in (path, *path.rglob("*")):
        if file.is_file():
            with open(file, "rb+") as written:
                os.fsync(written.fileno())


def move_into_place(new: Path, target: Path) -> None:
    if not target.exists() or (new.is_file() and target.is_file()):
        os.replace(new, target)
        return
    # A folder cannot be replaced in one step. The old one survives a crash between the two.
    old = target.rename(new.parent.with_suffix(".old"))
    try:
        new.rename(target)
    except BaseException:
        old.rename(target)
        raise
    if old.is_dir():
        shutil.rmtree(old)
    else:
        old.unlink()


def _check_replaceable(path: Path) -> None:
    """Refuse to write over anything but an empty folder or a store that holds nothing else."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    try:
        ours = {entry["variable"] for entry in _manifest(path)["arrays"]}
        others = format_of(path).names(path) - ours
    except (ValueError, KeyError, OSError):
        cause = "it is not a store of sites that this version can read"
    else:
        if not others:
            return
        cause = f"besides sites it holds {listing(sorted(others))}"
    raise FileExistsError(
        f"{str(path)!r} is not overwritten, because {cause}. Remove it, or choose another path."
    )


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{str(path)!r} is damaged ({error}). Copy or write it again.")


def _manifest(path: Path) -> dict[str, Any]:
    try:
        text = format_of(path).manifest(path)
        manifest = None if text is None else json.loads(text)
        newer = manifest is not None and manifest["version"] > VERSION
    except PermissionError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from error
    if manifest is None:
        raise ValueError(
            f"{str(path)!r} was not written by SiteData.write or write_sites. Read other NetCDF "
            "or Zarr data with SiteData.from_xarray(path, ..., lazy=True), and tables with "
            "SiteData.from_tables."
        )
    if newer:
        raise ValueError(
            f"{str(path)!r} has layout version {manifest['version']}, and this hvi reads up to "
            f"version {VERSION}. Upgrade hvi."
        )
    return dict(manifest)


def open_store(path: PathLike) -> dict[str, Any]:
    """The arguments of `SiteData` for a store, with the per-site arrays left on disk."""
    source = Path(path).expanduser().resolve()
    if not source.exists():
        raise FileNotFoundError(f"There is nothing at {str(path)!r}. Check the path.")
    manifest = _manifest(source)
    try:
        arguments: dict[str, Any] = {"xM": None, "xP": {}}
        arguments |= {name: manifest[name] for name in _SETTINGS}
        for entry in manifest["arrays"]:
            array, field = _open_array(source, entry), entry["field"]
            if entry["name"] is None:
                arguments[field] = array
            else:
                arguments.setdefault(field, {})[entry["name"]] = array
    except PermissionError:
        raise
    except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
        raise _damaged(source, error) from error
    return arguments


def _open_array(path: Path, entry: Mapping[str, Any]) -> Any:
    shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"])
    if not all(shape):
        return np.zeros(shape, dtype)
    array = decoded(format_of(path).rows(path, entry["variable"]), dtype)
    if array.shape != shape:
        raise ValueError(f"{entry['variable']} has shape {array.shape} instead of {shape}")
    if entry["field"] == "obs_labels" and entry["shared"]:
        return np.asarray(array)[0]
    return np.asarray(array) if shape[0] == 1 or entry["field"] == "site_ids" else array
