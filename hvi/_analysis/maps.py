"""Maps of predictions: as a file of layers, and as a figure."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from hvi._analysis.pairing import on_host, site_ids, sites_of
from hvi._analysis.plots import _panels, label
from hvi._data.schema import without_series
from hvi._data.site_data import SiteData
from hvi._data.space import coord_name, eastwards, on_sphere
from hvi._devices.movers import GDevs
from hvi._errors import listing, require_choice
from hvi._files import PathLike
from hvi._fit.callbacks import ProgressBar
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray, raster_of
from hvi._predict.maps import survey, write_map
from hvi._predict.outputs import Wanted, output_names
from hvi._predict.predict import posterior_predictor
from hvi._predict.summaries import checked_quantiles, summariser
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, runnable
from hvi._raster import Raster
from hvi._types import Key

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.figure import Figure

    Painter = Callable[[Axes, Float[np.ndarray, " site"]], ScalarMappable]


@own_settings()
def predict_map(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData,
    path: PathLike,
    *,
    outputs: str | Sequence[str] | None = (),
    quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    n_sample_pred: int = 200,
    noise: bool = False,
    gdevs: GDevs | str | None = None,
    chunk_size: int | None = None,
    progress: bool | str = "auto",
) -> Path:
    """Write posterior summaries of a raster's cells, holding one chunk of draws at a time.

    Each site parameter and statistic is a layer, such as `K_mean`, `K_sd` and `K_q5`, with the
    raster's coordinates and reference system. The layer `outside` is 1 where a covariate lies
    outside its range at the fitted sites. Cells that are no site are NaN, and so are those with a
    level of a category that the fit does not know.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a fitted problem.
        data: The cells, from `SiteData.from_xarray(raster, site=("lat", "lon"), ...)`. They are
            predicted as new sites, and need drivers only for `outputs`.
        path: NetCDF for a name that ends in .nc, Zarr for .zarr. The file appears once it is
            complete. An earlier prediction there is replaced, and anything else there is an error.
        outputs: The outputs of `f`, or states of a `StepModel`, to map too. None means all
            outputs. By default the process model does not run.
        quantiles: The quantiles to give beside the mean and the standard deviation.
        n_sample_pred: As in `predict_hvi`.
        noise: Also map replicated observations of the streams among `outputs`, as `y_rep`.
        gdevs: As in `predict_hvi`.
        chunk_size: As in `predict_hvi`.
        progress: Show a progress bar. "auto" does so in a terminal or a notebook.

    Returns:
        The path, for `xarray.open_dataset`. Parameters are (row, column), and outputs
        (obs, row, column).

    Examples:
        >>> import hvi, numpy as np, tempfile, xarray as xr
        >>> prob = hvi.examples.double_mm.problem("few_sites")
        >>> layers = {name: (("y", "x"), np.full((3, 4), 0.1)) for name in prob.schema.covariates}
        >>> cells = hvi.SiteData.from_xarray(
        ...     xr.Dataset(layers), site=("y", "x"), covariates=layers.keys(), drivers=None,
        ...     observed=None,
        ... )
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     xr.load_dataset(hvi.predict_map(0, prob, cells, f"{folder}/map.nc"))["r1_sd"].shape
        (3, 4)
    """
    problem, levels, names = runnable(prob), checked_quantiles(quantiles), output_names(outputs)
    require_choice("progress", progress, ("auto", True, False))
    if not isinstance(data, SiteData) or data.raster is None:
        raise TypeError(
            "predict_map needs the cells of a raster. Read them with SiteData.from_xarray(raster, "
            'site=("lat", "lon"), ...), or summarise other sites with predict_summary.'
        )
    outside, predictable = survey(problem, data)
    order = np.argsort(data.site_ids)
    order = order[predictable[order]]
    options: dict[str, Any] = {"gdevs": gdevs, "chunk_size": chunk_size, "wanted": Wanted(names)}
    options |= {"run": names != () or noise, "noise": noise}
    predictor = posterior_predictor(key, problem, data, "new", order, n_sample_pred, **options)
    target = Path(path).expanduser()
    with contextlib.closing(ProgressBar(progress, 0, "cell")) as bar:
        summarised, stats = summariser(predictor, levels)
        write_map(target, predictor, summarised, stats, outside, lambda n: bar.show(n, len(order)))
    return target


def _frame(ax: Axes, x: str, y: str, north: Float[np.ndarray, " value"]) -> None:
    """Label the axes, and give a km the same length on both, at the middle latitude."""
    middle = (np.nanmin(north) + np.nanmax(north)) / 2 if coord_name(y) == "lat" else 0
    ax.set_aspect(1 / max(math.cos(math.radians(middle)), 0.2))
    label(ax, x, y)


def _mesh(raster: Raster, cells: np.ndarray) -> Painter:
    def axis(dim: str, size: int) -> Float[np.ndarray, " value"]:
        own = raster.coords.get(dim)
        if own is None or own.values.dtype.kind not in "iuf":
            return np.arange(size, dtype=float)
        return np.unwrap(own.values, period=360) if coord_name(dim) == "lon" else own.values

    y, x = map(axis, raster.dims, raster.shape)

    def paint(ax: Axes, values: Float[np.ndarray, " site"]) -> ScalarMappable:
        _frame(ax, *raster.dims[::-1], y)
        return ax.pcolormesh(x, y, raster.gridded(("site",), values, cells)[1], rasterized=True)

    return paint


def _scatter(data: SiteData) -> Painter:
    names = ["lon", "lat"] if on_sphere(data.coords) else sorted(data.coords)
    if len(names) != 2:
        raise ValueError(
            f"A map needs two coordinates, and the data have {listing(names) or 'none'}. Read "
            'them with coords=["lat", "lon"], or another pair.'
        )
    x, y = (data.coords[name] for name in names)
    if not (placed := ~np.isnan(x + y)).any():
        raise ValueError("None of these sites has both coordinates. Fill them in.")
    x, y = eastwards(x[placed]) if on_sphere(data.coords) else x[placed], y[placed]
    size = float(np.clip(10_000 / len(x), 1, 30))

    def paint(ax: Axes, values: Float[np.ndarray, " site"]) -> ScalarMappable:
        _frame(ax, names[0], names[1], y)
        return ax.scatter(x, y, size, values[placed], linewidths=0)

    return paint


def _painter(labelled: LabelledArray, data: SiteData | None) -> Painter:
    if (raster := raster_of(labelled)) is not None:
        return _mesh(raster, site_ids(labelled))
    if data is None:
        raise ValueError(
            "These sites are not the cells of a raster, so plot_map needs their coordinates. Pass "
            "the data too."
        )
    sites = sites_of(labelled, without_series(data) if isinstance(data, SiteData) else data)
    return _scatter(sites) if sites.raster is None else _mesh(sites.raster, sites.site_ids)


@own_settings()
def plot_map(labelled: LabelledArray, data: SiteData | None = None) -> Figure:
    """Values by site on a map: the cells of a raster, or a dot for each site with coordinates.

    Args:
        labelled: Any result with an axis "site". Of draws, the mean is shown.
        data: The sites, matched by id. Predictions of a raster's cells do not need them.

    Returns:
        A figure with one panel, and one colour scale, for each entry of the other axes.

    Examples:
        >>> import hvi
        >>> data = hvi.SiteData(None, {}, coords={"lat": [48, 52], "lon": [2, 13]}, site_ids=[0, 1])
        >>> figure = hvi.plot_map(hvi.LabelledArray(data.coords["lat"], ["site"]), data)
    """
    if not isinstance(labelled, LabelledArray) or "site" not in labelled.dims:
        raise TypeError(
            'plot_map needs a LabelledArray with an axis "site", such as pred.theta_M. An xarray '
            "DataArray has its own plot()."
        )
    paint = _painter(labelled, data)
    shown = labelled.mean("draw") if "draw" in labelled.dims else labelled
    values = np.moveaxis(on_host(shown), shown.dims.index("site"), -1)
    others = {d: shown.coords.get(d, range(n)) for d, n in shown.sizes.items() if d != "site"}
    remedy = f"Choose along {listing(others)} with sel."
    figure, axes = _panels(math.prod(values.shape[:-1]), remedy)
    for ax, index in zip(axes, np.ndindex(values.shape[:-1]), strict=True):
        figure.colorbar(paint(ax, values[index].astype(float)), ax=ax, shrink=0.7)
        entries = zip(others.items(), index, strict=True)
        label(ax, title=", ".join(f"{dim}: {labels[k]}" for (dim, labels), k in entries))
    return figure
