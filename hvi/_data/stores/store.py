"""The layout of stored sites, and reading and writing it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Shaped

from hvi._data.arrays import as_ids
from hvi._data.lazy import LazyRows
from hvi._data.stores.formats import Variable, decoded, format_for, format_of
from hvi._errors import listing
from hvi._files import PathLike, append_array, replacing
from hvi._raster import Raster, blanks

VERSION = 1
_MANIFEST = "hvi_sites"
_BLOCK_BYTES = 16 * 2**20
_SETTINGS = ("covariates", "categories", "date_origins", "impute")
_IN_MEMORY = ("site_ids", "groups", "coords")
_Key = tuple[str, str | None]  # an attribute of SiteData, and the name within it
_Block: TypeAlias = Shaped[np.ndarray, "site ..."]


def _arrays(chunk: Mapping[str, Any]) -> Iterator[tuple[_Key, np.ndarray | LazyRows]]:
    noise = "y_unc" if chunk["y_sd"] is None else "y_sd"
    for field in ("site_ids", "xM", "xP", "y_o", noise, "obs_labels", "groups", "coords"):
        value = chunk[field]
        for name, array in value.items() if isinstance(value, dict) else [(None, value)]:
            if array is not None:
                yield (field, name), array if isinstance(array, LazyRows) else np.asarray(array)


def _title(key: _Key) -> str:
    return key[0] if key[1] is None else f"{key[0]}[{key[1]!r}]"


class _Spool:
    """The rows of one array, kept on disk until its final shape and type are known.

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

    def add(self, array: _Block | LazyRows, n_site: int) -> None:
        """Append `n_site` rows. An `array` of one row stands for that many equal ones."""
        self._widen(array)
        if isinstance(array, np.ndarray) and array.strides[0] == 0:
            array = array[:1]
        row_bytes = max(1, int(np.prod(array.shape[1:])) * array.dtype.itemsize)
        step = max(1, _BLOCK_BYTES // row_bytes)
        for start in range(0, array.shape[0], step):
            rows = np.arange(start, min(start + step, array.shape[0]))
            block = array.read(rows) if isinstance(array, LazyRows) else array[rows]
            if not self._counts:
                self._first = block[:1].copy()
            self.uniform = self.uniform and _all_equal(block, self._first)
            append_array(self._file, block)
            self._counts.append(n_site if array.shape[0] == 1 else len(block))
        self.n_row += n_site

    def _widen(self, array: _Block | LazyRows) -> None:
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

    def first(self) -> _Block:
        """The first row, as an array of one row."""
        return self._padded(self._first)

    def blocks(self) -> Iterator[_Block]:
        """Every row, in the final shape and type. The scratch file is removed afterwards."""
        step = max(1, _BLOCK_BYTES // max(1, int(np.prod(self.tail)) * self.dtype.itemsize))
        with open(self._file, "rb") as file:
            for count in self._counts:
                stored = np.load(file)
                block = np.broadcast_to(stored, (count, *stored.shape[1:]))
                for start in range(0, count, step):
                    yield self._padded(block[start : start + step])
        self._file.unlink()

    def _padded(self, block: _Block) -> _Block:
        if block.shape[1:] == self.tail:
            return np.ascontiguousarray(block, self.dtype)
        padded = blanks((len(block), *self.tail), self.dtype)
        padded[:, : block.shape[1]] = block
        return padded


def _all_equal(block: _Block, row: Shaped[np.ndarray, "1 ..."]) -> bool:
    if block.shape[1:] != row.shape[1:]:
        return False
    return all(
        ((part == row) | ((part != part) & (row != row))).all() for part in (block[-1:], block)
    )


class _Collector:
    """Gathers chunks, given as the attributes of `SiteData`, in a scratch folder."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.spools: dict[_Key, _Spool] = {}
        self.settings: dict[str, Any] = {}
        self.per_site: set[_Key] = set()  # the arrays that some chunk gave site by site
        self.default_ids = True

    def add(self, chunk: Mapping[str, Any], number: int) -> None:
        arrays, n_site = dict(_arrays(chunk)), len(chunk["site_ids"])
        settings = {name: chunk[name] for name in (*_SETTINGS, "raster")}
        if not self.spools:
            self.settings = settings
            for i, key in enumerate(arrays):
                self.spools[key] = _Spool(_title(key), self.scratch / str(i), key[0] != "xM")
        differing = [_title(key) for key in arrays.keys() ^ self.spools.keys()]
        differing += [name for name in settings if settings[name] != self.settings[name]]
        if differing:
            raise ValueError(
                f"Chunk {number} differs from chunk 1 in {listing(sorted(differing))}. Give all "
                "chunks the same covariates, categories, drivers, streams, groups, coords and "
                "options."
            )
        counted = np.array_equal(chunk["site_ids"], np.arange(n_site))
        self.default_ids &= counted and chunk["raster"] is None
        for key, array in arrays.items():
            if key[0] == "obs_labels" and array.ndim == 1:
                array = np.asarray(array)[None]
            elif key[0] in (*_IN_MEMORY, "xM", "y_o", "obs_labels") or (
                key[0] == "xP" and array.shape[0] > 1
            ):
                self.per_site.add(key)
            if array.dtype.kind in "OST":
                array = np.array(np.asarray(array).tolist()).astype(str)
            self.spools[key].add(array, n_site)

    def finish(self) -> tuple[list[tuple[Variable, Iterable[_Block]]], str]:
        """The variables to store with their rows, and the manifest that describes them."""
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
                variable = Variable(name, dims, shape, spool.dtype, {"long_name": spool.title})
                variables.append((variable, blocks))
            entries.append(
                {"variable": name, "field": field, "name": label, "shared": shared}
                | {"shape": shape, "dtype": spool.dtype.str}
            )
        manifest = {"version": VERSION, **self.settings, "arrays": entries}
        return variables, json.dumps(manifest, default=Raster.to_json)


def write_store(path: PathLike, chunks: Iterable[Mapping[str, Any]]) -> None:
    """Write chunks, given as the attributes of `SiteData`, and move the result into place."""
    named = Path(path).expanduser()
    container = format_for(named)
    with replacing(named.resolve(), _check_replaceable) as new, container.writer(new) as writer:
        collector = _Collector(new.parent)
        for number, chunk in enumerate(chunks, 1):
            collector.add(chunk, number)
        if not collector.spools:
            raise ValueError("There are no chunks to write. Give at least one SiteData.")
        variables, manifest = collector.finish()
        for variable, blocks in variables:
            put, start = writer.create(variable), 0
            for block in _regrouped(blocks, container.rows_per_write(variable)):
                put((slice(start, start + len(block)),), block)
                start += len(block)
        writer.attributes[_MANIFEST] = manifest


def _regrouped(blocks: Iterable[_Block], rows: int) -> Iterator[_Block]:
    """The same rows, in blocks that are multiples of `rows` long but for the last."""
    pending, count = [], 0
    for block in blocks:
        pending.append(block)
        if (count := count + len(block)) >= rows:
            joined, count = np.concatenate(pending) if len(pending) > 1 else block, count % rows
            yield joined[: len(joined) - count]
            pending = [joined[-count:]] if count else []
    if pending:
        yield np.concatenate(pending)


def _check_replaceable(path: Path) -> None:
    """Refuse to write over anything but an empty folder or a store that holds nothing else."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    try:
        ours = {entry["variable"] for entry in _manifest(path)["arrays"]}
        others = format_of(path).names(path) - ours - {f"{_MANIFEST}.json"}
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
        text = format_of(path).attribute(path, _MANIFEST)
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
        if raster := manifest.get("raster"):
            arguments["raster"] = Raster.from_json(raster)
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


def _open_array(path: Path, entry: Mapping[str, Any]) -> np.ndarray | LazyRows:
    shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"])
    if not all(shape):
        return np.zeros(shape, dtype)
    array = decoded(format_of(path).rows(path, entry["variable"]), dtype)
    if array.shape != shape:
        raise ValueError(f"{entry['variable']} has shape {array.shape} instead of {shape}")
    if entry["field"] == "obs_labels" and entry["shared"]:
        return np.asarray(array)[0]
    return np.asarray(array) if shape[0] == 1 or entry["field"] in _IN_MEMORY else array
