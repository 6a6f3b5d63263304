"""Predictions too large to keep: summaries over the draws, in memory or on disk."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import jax
import numpy as np
from jaxtyping import Float

from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._devices.placement import fetch
from hvi._files import PathLike
from hvi._jax.arrays import namespace
from hvi._labelled import LabelledArray
from hvi._predict.joining import joined_on_host
from hvi._predict.outputs import Results, labelled
from hvi._predict.predict import posterior_predictor
from hvi._predict.prediction_files import write_prediction
from hvi._predict.selection import select
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, Prediction
from hvi._types import Array, Indices, Key

_NUMBERS_AT_ONCE = 1 << 17  # so many stay in a CPU's cache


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


def _checked(quantiles: Sequence[float]) -> tuple[float, ...]:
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
def predict_summary(  # type: ignore[misc]
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    path: PathLike | None = None,
    draws: bool = False,
    sites: str = "new",
    i_sites: Indices | None = None,
    n_sample_pred: int = 200,
    noise: bool = False,
    gdevs: GDevs | str | None = None,
    chunk_size: int | None = None,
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

    Returns:
        A `Prediction` with an axis "stat" in place of the draws, as in `y` (stat, site, obs). It
        is labelled "mean", "sd", "q5", "q50" and so on. With `path`, that path, for
        `xarray.open_dataset`.
    """
    levels, selection = _checked(quantiles), select(prob, data, sites, i_sites)
    if draws and path is None:
        raise ValueError(
            "draws=True needs a path to write to. For draws in memory, use predict_hvi."
        )
    predictor = posterior_predictor(
        key, selection, n_sample_pred, gdevs, noise=noise, chunk_size=chunk_size
    )
    place, names = (
        predictor.objective.places.P,
        ["mean", "sd", *(f"q{100 * q:.10g}" for q in levels)],
    )
    reduce = on_host if place.platform == "cpu" else on_device

    def summarised(results: Results) -> Results:
        return jax.tree.map(lambda a: reduce(a, predictor.n_draw, levels), results)

    if path is not None:
        return write_prediction(path, predictor, summarised, names, bool(draws))
    predictor.require_room(
        len(names), "Pass path= to write the summaries to disk, or ask for fewer sites (i_sites)."
    )
    parts = ((part, summarised(results)) for part, results in predictor.parts())
    whole = joined_on_host(parts, place, len(names), len(selection))
    return jax.tree.map(
        lambda a: (
            LabelledArray(a.data, a.dims, {"stat": names, **a.coords}, a.extra_coords)
            if isinstance(a, LabelledArray)
            else a
        ),
        labelled(selection, whole, predictor.entropy, lead=("stat",)),
        is_leaf=lambda a: isinstance(a, LabelledArray),
    )
