"""The groups and coordinates of sites."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import hvi
from hvi import SiteData
from hvi._data.schema import schema_of
from hvi._data.space import points_of

Y = np.ones((4, 2))
PLACED = SiteData(
    None,
    {},
    Y,
    groups={"region": ["north", None, "south", "north"]},
    coords={"lat": [50, 51, np.nan, 50], "lon": [10, 350, 12, 10]},
)


@pytest.mark.parametrize(
    "labels",
    [
        [3, 3.0, "3", None],
        ["3", b"3", " 3", np.nan],
        np.array([3, 3, 3, np.nan], np.float32),
        np.array(["3", "3", "3", ""]),
        np.ma.masked_equal([3, 3, 3, -1], -1),
        pd.Series([3, 3, 3, pd.NA], dtype="Int64"),
        pd.Series(["3", "3", "3", pd.NA], dtype="string"),
        pd.Categorical([3, 3, 3, None]),
    ],
)
def test_labels_are_the_same_texts_however_they_were_stored(labels):
    region = SiteData(None, {}, Y, groups={"region": labels}).groups["region"]
    np.testing.assert_array_equal(region, np.array(["3", "3", "3", ""]), strict=True)


def test_long_whole_labels_stay_apart_beside_a_missing_one():
    labels = pd.Series([2**60, 2**60 + 1, 7, pd.NA], dtype="Int64")
    basin = SiteData(None, {}, Y, groups={"basin": labels}).groups["basin"]
    assert basin.tolist() == [str(2**60), str(2**60 + 1), "7", ""]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.load(),
        lambda data: data.replace(y_sd=0.1),
        lambda data: pickle.loads(pickle.dumps(data)),
        lambda data: jax.tree.map(lambda a: a, data),
        lambda data: schema_of(data).match(data),
        lambda data: hvi.k_fold(data, periods=2)[0][1],
    ],
)
def test_groups_and_coords_stay_with_their_sites(change):
    data = change(PLACED.subset([2, 1]))
    assert data.groups["region"].tolist() == ["south", ""]
    np.testing.assert_equal(data.coords, {"lat": [np.nan, 51], "lon": [12, 350]})
    assert data.coords["lon"].dtype == np.float64


def test_chunks_of_a_store_keep_their_groups(tmp_path):
    longer = PLACED.replace(groups={"region": ["far north"] * 4})
    hvi.write_sites(tmp_path / "sites.nc", [PLACED, longer])
    data = SiteData.open(tmp_path / "sites.nc")
    assert data.groups["region"][2:5].tolist() == ["south", "north", "far north"]
    np.testing.assert_equal(data.coords["lat"], np.tile(PLACED.coords["lat"], 2))


def test_degrees_are_points_on_the_sphere_in_any_spelling():
    frame = pd.DataFrame({"Latitude": [0, 0, 90, 0], "LONGITUDE": [-170, 190, 5, None]})
    coords = SiteData(None, {}, Y, coords=frame).coords
    assert list(coords) == ["lat", "lon"]
    points = points_of(coords)
    np.testing.assert_array_equal(points[0], points[1])
    assert np.linalg.norm(points[0] - points[2]) == pytest.approx(6371 * 2**0.5)
    assert np.isnan(points[3]).all()


def test_other_coordinates_are_axes_in_the_order_of_their_names():
    points = points_of({"y": np.array([1, np.nan]), "x": np.array([500, 3])})
    np.testing.assert_array_equal(points, [[500, 1], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"coords": {"lat": [0, 91, 0, 0], "lon": [0] * 4}}, r"outside -90 to 90.*\(s\) 1.*swap"),
        ({"coords": {"lat": [0] * 4, "lon": [-9999] * 4}}, "outside -720.*NaN"),
        ({"coords": {"lat": [0] * 4, "long": [0] * 4}}, 'need "lat" and "lon"'),
        ({"coords": dict.fromkeys(["lat", "lon", "depth"], [0] * 4)}, "nothing beside them"),
        ({"coords": dict.fromkeys(["lat", "lon", "Latitude"], [0] * 4)}, "two spellings"),
        ({"coords": {"x": [0, np.inf, 0, 0]}}, "infinite.*NaN"),
        ({"coords": {"x": [0, 1]}}, "each of the 4 sites"),
        ({"groups": {"region": "north"}}, "each of the 4 sites"),
        ({"groups": list("abcd")}, "must map names"),
    ],
)
def test_bad_groups_and_coords_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SiteData(None, {}, Y, **arguments)
