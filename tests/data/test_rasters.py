"""Reading the cells of a raster as sites."""

import pickle

import numpy as np
import pytest
import xarray as xr

import hvi
from hvi import SiteData

CLAY = np.array([[np.nan, 1, 2], [3, 4, np.nan]])
RAIN = np.arange(24.0).reshape(4, 2, 3)
RASTER = xr.Dataset(
    {
        "clay": (("lat", "lon"), CLAY),
        "sand": (("lon", "lat"), 10 * CLAY.T),
        "rain": (("time", "lat", "lon"), RAIN),
        "basin": (("lat", "lon"), [[1, 1, np.nan], [2, 2, 2]]),
    },
    {"lat": [51.0, 50], "lon": [10.0, 11, 12], "time": np.arange(4).astype("M8[D]")},
)


def read(source=RASTER, **changes):
    names = {"site": ("lat", "lon"), "covariates": ["clay", "sand"], "drivers": None}
    return SiteData.from_xarray(source, **names | {"observed": None} | changes)


@pytest.mark.parametrize("site", [("lat", "lon"), ["lon", "lat"]])
@pytest.mark.parametrize("lazy", [False, True])
def test_cells_with_covariates_are_sites(site, lazy, tmp_path):
    packed = {"rain": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}}
    RASTER.to_netcdf(path := tmp_path / "raster.nc", encoding=packed)
    names = {"drivers": ["rain", "time", "lat"], "observed": "rain", "groups": "basin"}
    data = read(path, site=site, lazy=lazy, **names)
    assert data.on_disk == lazy and data.site_ids.tolist() == [1, 2, 3, 4]
    assert data.xM.tolist() == [[1, 10], [2, 20], [3, 30], [4, 40]]
    assert data.groups["basin"].tolist() == ["1", "", "2", "2"]
    np.testing.assert_equal(data.coords, {"lat": [51, 51, 50, 50], "lon": [11, 12, 10, 11]})
    some = pickle.loads(pickle.dumps(data)).load([3, 1])
    np.testing.assert_equal([some.xP["rain"], some.y_o], [RAIN[:, [1, 0], [1, 2]].T] * 2)
    assert some.xP["time"].shape == (1, 4) and some.xP["lat"].tolist() == [50, 51]
    assert some.raster == data.raster and some.raster.dims == ("lat", "lon")


def test_a_lazy_raster_reads_only_the_rows_that_are_asked_for(tmp_path, monkeypatch):
    RASTER.to_netcdf(path := tmp_path / "raster.nc", engine="h5netcdf")
    wrapper, shapes = xr.backends.h5netcdf_.H5NetCDFArrayWrapper, []
    original = wrapper._getitem

    def recorded(self, key):
        shapes.append((values := original(self, key)).shape)
        return values

    monkeypatch.setattr(wrapper, "_getitem", recorded)
    with xr.open_dataset(path, engine="h5netcdf") as dataset:
        read(dataset, drivers="rain", lazy=True).load([2, 3])
    assert [shape for shape in shapes if len(shape) == 3] == [(4, 1, 3)]


def test_cells_that_lack_only_some_covariates_are_pointed_out_or_imputed():
    patchy = RASTER.assign(sand=RASTER.sand.where(RASTER.sand != 20))
    with pytest.warns(hvi.DataWarning, match="1 of 4 sites lack covariates: 'sand' at 2"):
        assert read(patchy).site_ids.tolist() == [1, 3, 4]
    assert read(patchy, impute=True).site_ids.tolist() == [1, 2, 3, 4]
    assert read(covariates=["clay", "lat"]).xM[:, 1].tolist() == [51, 51, 50, 50]
    assert len(read(covariates=None)) == 6


def test_coords_are_degrees_only_where_the_raster_says_so():
    plane, site = RASTER.rename(lat="y", lon="x"), ("x", "y")
    assert list(read(plane, site=site).coords) == ["y", "x"]
    crs = xr.Variable((), 0, {"grid_mapping_name": "latitude_longitude"})
    np.testing.assert_equal(read(plane.assign(crs=crs), site=site).coords, read().coords)
    curved = plane.assign_coords(latitude=plane.y + 0 * plane.x, longitude=plane.x - plane.y)
    coords = read(curved, site=site, coords=["latitude", "longitude"]).coords
    assert coords["lon"].tolist() == [-40, -39, -40, -39]
    assert read(coords=[]).coords == read(RASTER.drop_vars("lon")).coords == {}


@pytest.mark.parametrize("name", ["cells", "cells.nc"])
def test_a_store_keeps_the_raster(name, tmp_path):
    data = read(covariates=None)
    hvi.write_sites(tmp_path / name, [data.subset(slice(2)), data.subset([5, 4])])
    stored = SiteData.open(tmp_path / name)
    assert stored.raster == data.raster and stored.site_ids.tolist() == [0, 1, 5, 4]
    assert stored.replace(site_ids=list("abcd")).raster is None


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        (RASTER, {"site": ("lat", "x")}, "two dimensions of a raster"),
        (RASTER.sel(lat=slice(50, 51)), {}, "neither of them empty"),
        (RASTER.where(RASTER.lat > 90), {}, "No cell of the raster has a value"),
        ([RASTER, RASTER], {}, "xarray.merge"),
        (RASTER.assign(a=((), 0, {"crs_wkt": "A"}), b=((), 0, {"crs_wkt": "B"})), {}, "'a', 'b'"),
    ],
)
def test_what_is_no_raster_is_refused(source, changes, message):
    with pytest.raises(ValueError, match=message):
        read(source, **changes)
