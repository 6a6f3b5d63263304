"""Laying out a prediction as named variables, and writing it a chunk of sites at a time."""

import dataclasses
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from hvi._data.stores.formats import Folder, Put, Variable, Writer, format_for, format_of
from hvi._devices.hosts import Hosts
from hvi._devices.placement import fetch
from hvi._files import PathLike, replacing
from hvi._labelled import LabelledArray
from hvi._predict.outputs import Results, labelled
from hvi._predict.predict import Predictor
from hvi._predict.selection import Selection

_MARK = "hvi_prediction"


class _Slab(NamedTuple):
    """Part of a variable: some sites if one of its `dims` is "site", or else all of it."""

    name: str
    dims: tuple[str, ...]
    values: np.ndarray
    attributes: Mapping[str, str] = {}


class _File:
    """A prediction's file, whose variables are filled side by side."""

    def __init__(self, writer: Writer, n_site: int) -> None:
        self._writer, self._n_site = writer, n_site
        self._variables: dict[str, Put] = {}

    def write(self, slabs: Iterable[_Slab], sites: slice) -> None:
        """Write the values at `sites`. Empty arrays are left out."""
        for name, dims, values, attributes in slabs:
            if not values.size or (name in self._variables and "site" not in dims):
                continue
            if values.dtype.kind in "OST":
                values = values.astype(object).astype(str)
            if name not in self._variables:
                sizes = zip(dims, values.shape, strict=True)
                shape = tuple(self._n_site if dim == "site" else size for dim, size in sizes)
                titled = {"long_name": name, **attributes}
                variable = Variable(name, dims, shape, values.dtype, titled, chunks=values.shape)
                self._variables[name] = self._writer.create(variable)
            where = tuple(sites if dim == "site" else slice(None) for dim in dims)
            self._variables[name](where, values)


def _check_replaceable(path: Path) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    try:
        ours = format_of(path).attribute(path, _MARK) is not None
    except (OSError, ValueError):
        ours = False
    if not ours:
        raise FileExistsError(
            f"{str(path)!r} is not overwritten, because it is not an earlier result of this kind. "
            "Remove it, or choose another path."
        )


@contextmanager
def _writing(path: Path, n_site: int, n_bytes: int) -> Iterator[_File]:
    """Yield a file of about `n_bytes`, which appears at `path` if the block succeeds."""
    if isinstance(container := format_for(path), Folder):
        raise ValueError(f"{str(path)!r} names no format. End it in .nc for NetCDF, or in .zarr.")
    with replacing(path.resolve(), _check_replaceable) as new:
        if n_bytes > (free := shutil.disk_usage(new.parent).free):
            raise OSError(
                f"{str(path)!r} needs {n_bytes / 1e9:,.1f} GB, and its disk has {free / 1e9:,.1f} "
                "GB free. Choose another disk, or write fewer draws or sites."
            )
        with container.writer(new) as writer:
            yield _File(writer, n_site)
            writer.attributes[_MARK] = 1


def _arrays(
    selection: Selection, results: Results, lead: str
) -> Iterator[tuple[str, str, str, LabelledArray]]:
    """Each labelled result with its name in the file, its title, and the suffix of its own axes."""
    result = labelled(selection, results, lead=(lead,))
    yield "theta_P", "theta_P", "_P", result.theta_P
    yield "theta_M", "theta_M", "_M", result.theta_M
    suffixes: dict[str, str] = {}
    for field, y in (("y", result.y), ("y_rep", result.y_rep)):
        if not isinstance(y, Mapping):
            yield from [(field, field, "", y)] * (y is not None)
            continue
        for name, array in y.items():
            if name not in suffixes:
                plain = "_" + re.sub(r"[^A-Za-z0-9_]", "_", str(name))
                # "rep_" and "_draws" would be mistaken for the variants of another output.
                taken = plain in suffixes.values() or re.search(r"^_rep(_|$)|_draws$", plain)
                suffixes[name] = f"_{len(suffixes)}{plain}_" if taken else plain
            yield field + suffixes[name], f"{field}[{name!r}]", suffixes[name], array


def _slabs(selection: Selection, results: Results, lead: str) -> Iterator[_Slab]:
    """The variables for one chunk's results, and their labels."""
    for name, title, suffix, array in _arrays(selection, results, lead):
        renamed = {dim: dim if dim in (lead, "site") else dim + suffix for dim in array.dims}
        attributes = {"long_name": title}
        for dim, labels in array.coords.items():
            if dim != "site":
                yield _Slab(renamed[dim], (renamed[dim],), labels)
        for label, (dims, labels) in array.extra_coords.items():
            attributes["coordinates"] = label + suffix
            yield _Slab(label + suffix, tuple(renamed[dim] for dim in dims), labels)
        name += "_draws" if lead == "draw" else ""
        yield _Slab(name, tuple(renamed.values()), array.data, attributes)


def write_prediction(
    path: PathLike,
    predictor: Predictor,
    summarised: Callable[[Results], Results],
    names: list[str],
    draws: bool,
) -> Path:
    """Write the summaries called `names`, and the draws if asked. Of several hosts, one writes."""
    selection, hosts = predictor.selection, Hosts.of(predictor.objective.places)
    target = Path(path).expanduser()
    size = predictor.draw_bytes * len(selection) * (len(names) + draws * predictor.n_draw)

    def unpadded(results: Results, n_lead: int, count: int) -> Results:
        results = jax.tree.map(lambda a: a[:n_lead], fetch(results))
        return Results(results.theta_P, *jax.tree.map(lambda a: a[:, :count], results[1:]))

    with ExitStack() as stack:
        with hosts.together():
            if hosts.leads:
                write = stack.enter_context(_writing(target, len(selection), size)).write
                write([_Slab("site", ("site",), selection.site_ids)], slice(0, len(selection)))
        for part, results in predictor.parts():
            these = dataclasses.replace(selection, positions=selection.positions[part])
            slabs = [_Slab("stat", ("stat",), np.array(names))]
            slabs += _slabs(these, unpadded(summarised(results), len(names), len(these)), "stat")
            if draws:
                slabs += _slabs(these, unpadded(results, predictor.n_draw, len(these)), "draw")
            with hosts.together():
                if hosts.leads:
                    write(slabs, part)
        with hosts.together():
            if hosts.leads:
                write([_Slab("entropy", (), np.asarray(predictor.entropy))], slice(0))
            stack.close()
    return target
