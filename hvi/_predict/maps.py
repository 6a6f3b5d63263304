"""Posterior summaries of a raster's cells, written as layers that GIS tools open."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from hvi._data.schema import covariate_blocks, spelt_as
from hvi._data.site_data import SiteData
from hvi._data.stores.formats import Put, Variable, Writer
from hvi._devices.hosts import Hosts
from hvi._errors import DataWarning, listing, warn
from hvi._predict.comparison import fitted_domain, outside_of_fit
from hvi._predict.outputs import Results
from hvi._predict.predict import Predictor
from hvi._predict.summaries import Slab, slabs_of, unpadded, writing
from hvi._problem.problem import HybridProblem
from hvi._raster import Raster, blanks

_BAND_BYTES = 32 << 20
_OUTSIDE = {
    "long_name": "whether a covariate or the place lies outside the range of the fitted sites",
    "flag_values": [0.0, 1.0],
    "flag_meanings": "inside outside",
}


class Survey(NamedTuple):
    """How cells compare with the fitted sites.

    Attributes:
        outside: Which have a covariate outside the fitted range, or lie far from a spatial field.
            None if that is not known.
        predictable: Which have only levels that the network has an input for.
    """

    outside: Bool[np.ndarray, " site"] | None
    predictable: Bool[np.ndarray, " site"]


def survey(prob: HybridProblem, data: SiteData) -> Survey:
    """Which cells can be predicted, and which of those are unlike the fitted sites."""
    schema = prob.schema
    new = [
        f"{name}={level}"
        for name, levels in schema.categories.items()
        for level in data.categories.get(name, ())
        if spelt_as(levels, [level])[0] not in levels
    ]
    columns = [k for k, name in enumerate(data.covariates or ()) if name in new]
    predictable = np.ones(data.n_site, bool)
    for part, some in covariate_blocks(data) if columns else ():
        predictable[part] = ~(some.xM[:, columns] > 0).any(axis=1)
    if not predictable.all():
        count = (~predictable).sum()
        cause = f"{count:,} cell(s) have a level that no fitted site has: {listing(new)}."
        if not predictable.any():
            raise ValueError(f"{cause} Write the levels as the training data do.")
        warn(f"{cause} They are NaN on the map. Recode them, or refit with them.", DataWarning)
    domain = fitted_domain(prob)
    if domain is None:
        warn(
            'The map has no layer "outside": this fit has neither its training data nor the range '
            "of their covariates. Attach them with prob.replace(train_data=...)."
        )
        return Survey(None, predictable)
    outside = ~predictable
    outside[predictable] = outside_of_fit(prob, domain, data, np.flatnonzero(predictable)).sites
    return Survey(outside, predictable)


class _Layers:
    """Variables on a raster, filled in the order of the cells and written a band of rows at a time.

    Args:
        cell_bytes: The size of one cell's values in all layers.
    """

    def __init__(self, writer: Writer, raster: Raster, cell_bytes: int) -> None:
        self._writer, self._raster = writer, raster
        n_row, self._width = raster.shape
        self._n_row = min(max(_BAND_BYTES // (cell_bytes * self._width), 1), n_row)
        self._top = 0
        self._bands: dict[str, tuple[Put, np.ndarray]] = {}
        self._whole: set[str] = set()

    def _write_whole(self, slab: Slab) -> None:
        name, dims, values, attributes = slab
        if name not in self._whole:
            self._whole.add(name)
            variable = Variable(name, dims, values.shape, values.dtype, attributes, values.shape)
            self._writer.create(variable)((slice(None),) * len(dims), values)

    def _band(self, slab: Slab) -> np.ndarray:
        """The present rows of a layer, as (..., row, column)."""
        if slab.name not in self._bands:
            own = slab.values.shape[1:]
            band = blanks((*own, self._n_row, self._width), slab.values.dtype)
            attributes = {**slab.attributes, **self._raster.attributes}
            # Listing the grid mapping makes xarray keep it with each layer.
            listed = [name for name in self._raster.coords if name not in self._raster.dims]
            if listed := [*listed, *attributes.get("coordinates", "").split()]:
                attributes["coordinates"] = " ".join(listed)
            dims, shape = (*slab.dims[1:], *self._raster.dims), (*own, *self._raster.shape)
            fill = np.nan if band.dtype.kind == "f" else None
            variable = Variable(slab.name, dims, shape, band.dtype, attributes, band.shape, fill)
            self._bands[slab.name] = self._writer.create(variable), band
        return self._bands[slab.name][1]

    def write(self, slabs: Iterable[Slab], cells: Int[np.ndarray, " site"]) -> None:
        """Take values, with any sites first, of rising cells that come after all earlier ones."""
        layers = []
        for slab in slabs:
            if "site" in slab.dims:
                layers.append((self._band(slab), np.moveaxis(slab.values, 0, -1)))
            else:
                self._write_whole(slab)
        rows, columns = np.divmod(cells, self._width)
        for top in np.unique(rows - rows % self._n_row):
            self._write_above(top)
            own = slice(*np.searchsorted(rows, [top, top + self._n_row]))
            for band, values in layers:
                band[..., rows[own] - top, columns[own]] = values[..., own]

    def _write_above(self, row: int) -> None:
        while self._top < row:
            count = min(self._n_row, self._raster.shape[0] - self._top)
            for put, band in self._bands.values():
                rows = slice(self._top, self._top + count)
                put((*[slice(None)] * (band.ndim - 2), rows), band[..., :count, :])
                band[...] = blanks((), band.dtype)
            self._top += self._n_row

    def finish(self) -> None:
        self._write_above(self._raster.shape[0])


def _by_layer(slabs: Iterable[Slab], stats: list[str], raster: Raster) -> Iterator[Slab]:
    """A slab for each site parameter or output and each statistic, with a name of its own."""
    taken = {"outside", *raster.dims, *raster.coords}
    by_name = {slab.name: slab for slab in slabs if slab.values.size}
    theta, pars = by_name.pop("theta_M", None), by_name.pop("par_M", None)
    layers = [slab for slab in by_name.values() if slab.dims[:2] == ("stat", "site")]
    if theta is not None and pars is not None:
        for k, par in enumerate(pars.values.tolist()):
            layers.insert(k, Slab(par, theta.dims[:2], theta.values[..., k], {"long_name": par}))
    labels = [slab for slab in by_name.values() if not {"stat", "par_P"} & {*slab.dims}]
    taken |= {slab.name for slab in labels}
    yield from labels
    for name, dims, values, attributes in layers:
        for stat, own in zip(stats, values, strict=True):
            plain = re.sub(r"\W+", "_", f"{name} {stat}").lstrip("_")
            while plain in taken:
                plain += "_"
            taken.add(plain)
            title = {"long_name": f"{attributes['long_name']}, {stat}"}
            yield Slab(plain, dims[1:], own, {**attributes, **title})


def _write_grid(
    writer: Writer,
    raster: Raster,
    cells: Int[np.ndarray, " site"],
    outside: Bool[np.ndarray, " site"] | None,
) -> None:
    """What is known before any cell is predicted: the coordinates and the flags."""
    slabs, order = [Slab(name, *coord) for name, coord in raster.coords.items()], np.argsort(cells)
    if outside is not None:
        slabs.append(Slab("outside", ("site",), outside[order].astype(np.float32), _OUTSIDE))
    layers = _Layers(writer, raster, 4)
    layers.write(slabs, cells[order])
    layers.finish()


def write_map(
    path: Path,
    predictor: Predictor,
    summarised: Callable[[Results], Results],
    stats: list[str],
    outside: Bool[np.ndarray, " site"] | None,
    show: Callable[[int], None],
) -> None:
    """Write the summaries called `stats` of rising cells, and `show` how many are done."""
    selection = predictor.selection
    hosts, raster = Hosts.of(predictor.objective.places), selection.data.raster
    assert raster is not None
    cell_bytes = predictor.draw_bytes * len(stats) + 4
    with ExitStack() as stack:
        with hosts.together():
            if hosts.leads:
                writer = stack.enter_context(writing(path, cell_bytes * math.prod(raster.shape)))
                writer.attributes["Conventions"] = "CF-1.11"
                _write_grid(writer, raster, selection.data.site_ids, outside)
                layers = _Layers(writer, raster, cell_bytes)
        for chunk, results in predictor.reduced(summarised):
            these = selection.of(chunk.part)
            slabs = slabs_of(these, unpadded(results, len(stats), len(these)), "stat")
            with hosts.together():
                if hosts.leads:
                    layers.write(_by_layer(slabs, stats, raster), these.site_ids)
                    show(chunk.part.stop)
        with hosts.together():
            if hosts.leads:
                layers.finish()
            stack.close()
