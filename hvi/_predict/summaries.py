"""Predictions too large to keep: summaries over the draws, in memory or on disk."""

from __future__ import annotations

import functools
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, overload

import jax
import numpy as np
from jaxtyping import Float

from hvi._data.site_data import SiteData
from hvi._data.stores.formats import Folder, Put, Variable, Writer, format_for, format_of
from hvi._devices.hosts import Hosts
from hvi._devices.movers import GDevs
from hvi._devices.placement import fetch
from hvi._files import PathLike, replacing
from hvi._jax.arrays import namespace
from hvi._jax.settings import own_settings
from hvi._labelled import RASTER, LabelledArray
from hvi._predict.outputs import Results, Wanted, labelled, output_names
from hvi._predict.predict import Predictor, joined_on_host, posterior_predictor
from hvi._predict.selection import NEW, Chunk, Selection
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, Prediction
from hvi._types import Array, Indices, Key

_MARK = "hvi_prediction"
_NUMBERS_AT_ONCE = 1 << 17  # so many stay in a CPU's cache


class Slab(NamedTuple):
    """Part of a variable: some sites if one of its `dims` is "site", or else all of it."""

    name: str
    dims: tuple[str, ...]
    values: np.ndarray
    attributes: Mapping[str, Any] = {}


class _File:
    """A prediction's file, whose variables are filled side by side."""

    def __init__(self, writer: Writer, n_site: int) -> None:
        self._writer, self._n_site = writer, n_site
        self._variables: dict[str, Put] = {}

    def write(self, slabs: Iterable[Slab], sites: slice) -> None:
        """Write the values at `sites`. Empty arrays are left out."""
        for name, dims, values, attributes in slabs:
            if not values.size or (name in self._variables and "site" not in dims):
                continue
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
def writing(path: Path, n_bytes: int) -> Iterator[Writer]:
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
            yield writer
            writer.attributes[_MARK] = 1


def _arrays(
    selection: Selection, results: Results, lead: str
) -> Iterator[tuple[str, str, str, LabelledArray]]:
    """Each labelled result with its name in the file, its title, and the suffix of its own axes."""
    result = labelled(selection, results, lead=(lead,))
    yield "theta_P", "theta_P", "_P", result.theta_P
    yield "theta_M", "theta_M", "_M", result.theta_M
    yield from [("theta_T", "theta_T", "_T", result.theta_T)] if result.theta_T is not None else []
    suffixes: dict[str, str] = {}
    for field, y in (("y", result.y), ("y_rep", result.y_rep), ("extra", result.extra)):
        if not isinstance(y, Mapping):
            yield from [(field, field, "_extra" * (field == "extra"), y)] * (y is not None)
            continue
        for name, array in y.items():
            if name not in suffixes:
                plain = "_" + re.sub(r"[^A-Za-z0-9_]", "_", str(name))
                # "rep_" and "_draws" would be mistaken for the variants of another output.
                taken = plain in suffixes.values() or re.search(r"^_rep(_|$)|_draws$", plain)
                suffixes[name] = f"_{len(suffixes)}{plain}_" if taken else plain
            yield field + suffixes[name], f"{field}[{name!r}]", suffixes[name], array


def _storable(labels: np.ndarray) -> np.ndarray:
    return labels.astype(object).astype(str) if labels.dtype.kind in "OST" else labels


def slabs_of(selection: Selection, results: Results, lead: str) -> Iterator[Slab]:
    """The variables for one chunk's results, and their labels."""
    for name, title, suffix, array in _arrays(selection, results, lead):
        renamed = {dim: dim if dim in (lead, "site") else dim + suffix for dim in array.dims}
        attributes = {"long_name": title}
        for dim, labels in array.coords.items():
            if dim != "site":
                yield Slab(renamed[dim], (renamed[dim],), _storable(labels))
        for label, (dims, labels) in array.extra_coords.items():
            if label != RASTER:
                attributes["coordinates"] = label + suffix
                yield Slab(label + suffix, tuple(renamed[dim] for dim in dims), _storable(labels))
        name += "_draws" if lead == "draw" else ""
        yield Slab(name, tuple(renamed.values()), array.data, attributes)


def unpadded(results: Results, n_lead: int, n_site: int) -> Results:
    """A chunk's results on the host, with so many draws or summaries, and so many sites."""
    results = jax.tree.map(lambda a: a[:n_lead], fetch(results))
    return Results(results.theta_P, *jax.tree.map(lambda a: a[:, :n_site], results[1:]))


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

    def chunks() -> Iterator[tuple[Chunk, tuple[Results, Results | None]]]:
        if draws:
            return predictor.mapped(lambda results: (summarised(results), results))
        return ((chunk, (stats, None)) for chunk, stats in predictor.reduced(summarised))

    with ExitStack() as stack:
        with hosts.together():
            if hosts.leads:
                write = _File(stack.enter_context(writing(target, size)), len(selection)).write
                write(
                    [Slab("site", ("site",), _storable(selection.site_ids))],
                    slice(0, len(selection)),
                )
        for chunk, (stats, results) in chunks():
            part = chunk.part
            these = selection.of(part)
            slabs = [Slab("stat", ("stat",), np.array(names))]
            slabs += slabs_of(these, unpadded(stats, len(names), len(these)), "stat")
            if results:
                slabs += slabs_of(these, unpadded(results, predictor.n_draw, len(these)), "draw")
            with hosts.together():
                if hosts.leads:
                    write(slabs, part)
        with hosts.together():
            if hosts.leads:
                write([Slab("entropy", (), np.asarray(predictor.entropy))], slice(0))
            stack.close()
    return target


def statistics(
    draws: Float[Array, "... draw"], quantiles: tuple[float, ...]
) -> Float[Array, "stat ..."]:
    """The mean, sd and quantiles over the last axis, along a new first one. NaN spreads."""
    xp, last = namespace(draws), draws.shape[-1] - 1
    with np.errstate(invalid="ignore", over="ignore"):
        mean = draws.mean(axis=-1, keepdims=True)
        stats = [mean[..., 0], xp.sqrt(xp.square(draws - mean).mean(axis=-1))]
        rising = xp.sort(draws, axis=-1) if quantiles else draws
        for q in quantiles:
            k, share = int(q * last), q * last % 1
            low, high = rising[..., k], rising[..., k + (share > 0)]
            between = xp.where(low == high, low, (1 - share) * low + share * high)
            stats.append(xp.where(xp.isnan(rising[..., -1]), np.nan, between))  # NaN sorts last
    return xp.stack(stats)


@functools.partial(jax.jit, static_argnums=(1, 2))
def on_device(values: Float[Array, "draw ..."], n_draw: int, quantiles: tuple[float, ...]) -> Array:
    """`statistics` of the first `n_draw` along the first axis, computed where they are."""
    return statistics(jax.numpy.moveaxis(values[:n_draw], 0, -1), quantiles)


def on_host(
    values: Float[Array, "draw ..."], n_draw: int, quantiles: tuple[float, ...]
) -> np.ndarray:
    """The same in NumPy, which sorts many times faster than XLA does on a CPU."""
    flat = fetch(values)[:n_draw].reshape(n_draw, -1)
    stats = np.empty((2 + len(quantiles), flat.shape[1]), flat.dtype)
    step = max(_NUMBERS_AT_ONCE // n_draw, 1)
    for start in range(0, flat.shape[1], step):
        part = slice(start, start + step)
        stats[:, part] = statistics(np.ascontiguousarray(flat[:, part].T), quantiles)
    return stats.reshape(len(stats), *values.shape[1:])


def summariser(
    predictor: Predictor, quantiles: tuple[float, ...]
) -> tuple[Callable[[Results], Results], list[str]]:
    """What turns a chunk's draws into their `statistics`, and the names of those."""
    reduce = on_host if predictor.objective.places.P.platform == "cpu" else on_device

    def summarised(results: Results) -> Results:
        def of(a: Array) -> Array:  # a state may count, or be a flag
            return reduce(a.astype(results.theta_M.dtype), predictor.n_draw, quantiles)

        return jax.tree.map(of, results)

    return summarised, ["mean", "sd", *(f"q{100 * q:.10g}" for q in quantiles)]


def checked_quantiles(quantiles: Sequence[float]) -> tuple[float, ...]:
    try:
        levels = np.atleast_1d(np.asarray(quantiles, np.float64))
    except (TypeError, ValueError):
        levels = np.array([np.nan])
    if (
        levels.ndim > 1
        or not ((levels >= 0) & (levels <= 1)).all()
        or len(set(levels)) < len(levels)
    ):
        raise ValueError(
            "quantiles must be distinct numbers from 0 to 1, such as (0.05, 0.5, 0.95), "
            f"got {quantiles!r}."
        )
    return tuple(levels.tolist())


@overload
def predict_summary(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    path: PathLike,
    **options: Any,
) -> Path: ...
@overload
def predict_summary(
    key: Key, prob: Fit | HybridProblem, data: SiteData | None = None, **options: Any
) -> Prediction: ...
@own_settings()  # type: ignore[misc]
def predict_summary(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    path: PathLike | None = None,
    draws: bool = False,
    sites: str = NEW,
    i_sites: Indices | None = None,
    n_sample_pred: int = 200,
    noise: bool = False,
    gdevs: GDevs | str | None = None,
    chunk_size: int | None = None,
    outputs: str | Sequence[str] | None = None,
    start: Prediction | None = None,
) -> Prediction | Path:
    """Summarise the draws of `predict_hvi`, holding only one chunk of them at a time.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a fitted problem.
        data: As in `predict_hvi`.
        quantiles: The quantiles to give beside the mean and the standard deviation.
        path: Write the results there instead, chunk by chunk: NetCDF for a name that ends in .nc,
            Zarr for .zarr. The file appears once it is complete. An earlier prediction there is
            replaced, and anything else there is an error.
        draws: Write every draw to `path` too.
        sites: As in `predict_hvi`.
        i_sites: As in `predict_hvi`.
        n_sample_pred: As in `predict_hvi`.
        noise: As in `predict_hvi`.
        gdevs: As in `predict_hvi`.
        chunk_size: As in `predict_hvi`.
        outputs: As in `predict_hvi`.
        start: As in `predict_hvi`.

    Returns:
        A `Prediction` with an axis "stat" in place of the draws, as in `y` (stat, site, obs). It
        is labelled "mean", "sd", "q5", "q50" and so on. With `path`, that path, for
        `xarray.open_dataset`.
    """
    levels, wanted = checked_quantiles(quantiles), Wanted(output_names(outputs))
    if draws and path is None:
        raise ValueError(
            "draws=True needs a path to write to. For draws in memory, use predict_hvi."
        )
    options = {"gdevs": gdevs, "noise": noise, "chunk_size": chunk_size, "wanted": wanted}
    predictor = posterior_predictor(
        key, prob, data, sites, i_sites, n_sample_pred, start, **options
    )
    place, selection = predictor.objective.places.P, predictor.selection
    summarised, names = summariser(predictor, levels)
    if path is not None:
        return write_prediction(path, predictor, summarised, names, bool(draws))
    predictor.require_room(
        len(names), "Pass path= to write the summaries to disk, or ask for fewer sites (i_sites)."
    )
    parts = ((chunk.part, stats) for chunk, stats in predictor.reduced(summarised))
    whole = joined_on_host(parts, place, len(names), len(selection))
    return jax.tree.map(
        lambda a: (
            LabelledArray(a.data, a.dims, {"stat": names, **a.coords}, a.extra_coords)
            if isinstance(a, LabelledArray)
            else a
        ),
        predictor.labelled(whole, ("stat",)),
        is_leaf=lambda a: isinstance(a, LabelledArray),
    )
