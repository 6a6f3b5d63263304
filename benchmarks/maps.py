"""Map a raster from saved fits with site effects, and give the time and the peak memory.

    python benchmarks/maps.py [--side 1000] [--folder PATH]

Each map is made in its own process, so that its peak resident memory is its own. That is the
whole process's: Python and JAX, loading the fit, reading the raster, compiling and writing.
The target for a million cells is under 2 GB.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import xarray as xr
from streaming import peak_megabytes

import hvi
from hvi.examples import double_mm

AXES = ("lat", "lon")
# The fit, the file, and whether the process model runs. "spatial" has a group and a Matérn field.
MAPS = (
    ("plain", "map.nc", False),
    ("plain", "map.nc", True),
    ("plain", "map.zarr", True),
    ("spatial", "map.nc", True),
)


def prepare(folder: Path, side: int) -> None:
    """Fits of 100 sites, and a raster with 5 covariates and 2 drivers of 8 steps in each cell."""
    plain, rng = double_mm.problem("site_effects", "few_sites"), np.random.default_rng(0)
    lat, lon = rng.uniform([40, -10], [60, 30], (plain.n_site, 2)).T
    placed = plain.train_data.replace(groups={"band": lat // 2}, coords={"lat": lat, "lon": lon})
    approx = hvi.SiteEffectsApproximation(groups=["band"], spatial=hvi.Matern())
    spatial = plain.replace(train_data=placed, test_data=None, approx=approx)
    for name, prob in (("plain", plain), ("spatial", spatial)):
        fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)
        hvi.save(folder / f"{name}.hvi", fit, data=False)
    data = double_mm.synthetic(1, side**2).data
    layers = {
        k: (AXES, x.reshape(side, side)) for k, x in zip(data.covariates, data.xM.T, strict=True)
    }
    layers |= {k: (("step", *AXES), x.T.reshape(-1, side, side)) for k, x in data.xP.items()}
    axes = {"lat": np.linspace(60, 40, side), "lon": np.linspace(-10, 30, side)}
    layers["band"] = AXES, np.repeat(axes["lat"][:, None] // 2, side, axis=1)
    xr.Dataset(layers, axes).astype(np.float32).to_netcdf(folder / "raster.nc", engine="h5netcdf")


def mapped(folder: Path, kind: str, name: str, run: bool) -> tuple[float, float, int]:
    start, fit = time.perf_counter(), hvi.load(folder / f"{kind}.hvi", f=double_mm.model)
    cells = hvi.SiteData.from_xarray(
        folder / "raster.nc",
        site=AXES,
        covariates=fit.probo.schema.covariates,
        drivers=["S1", "S2"] if run else None,
        observed=None,
        groups=["band"] if kind == "spatial" else None,
        lazy=True,
    )
    path = hvi.predict_map(0, fit, cells, folder / name, outputs=None if run else ())
    seconds, peak = time.perf_counter() - start, peak_megabytes()
    with xr.open_dataset(path, **{"consolidated": False} if path.is_dir() else {}) as found:
        return seconds, peak, int(found["r1_sd"].count())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1000, help="the cells along each axis")
    parser.add_argument("--folder", help="where to write; the default is the temporary folder")
    options = parser.parse_args()
    print("200 draws a cell; mean, sd and 3 quantiles")
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        pool.apply(prepare, (Path(folder), options.side))
        for kind, name, run in MAPS:
            seconds, peak, count = pool.apply(mapped, (Path(folder), kind, name, run))
            what = "parameters and outputs" if run else "parameters"
            cost = f"{count:,} cells, {seconds:.0f} s, peak {peak:,.0f} MB"
            print(f"{kind:8}{name:9}{what:23}{cost}", flush=True)


if __name__ == "__main__":
    main()
