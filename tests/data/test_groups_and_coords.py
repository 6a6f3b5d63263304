"""The groups and coordinates of sites."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

import hvi
from hvi import SiteData
from hvi._data.schema import schema_of
from hvi._data.space import blocks_of, points_of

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


PLOTS = "plot;basin;Lat;lon\nb;007;52,25;-9999\na;7;48,5;2,5\nc;n/a;50;10,125\n"
ROWS = pd.DataFrame({"plot": list("aabbc"), "year": [2020, None, 2021, 2021, None], "y": 1.0})
NAMES = {"site": "plot", "drivers": None, "observed": "y", "coords": ["Lat", "lon"]}


@pytest.mark.parametrize("reader", ["from_tables", "from_xarray"])
def test_groups_and_coords_come_from_either_source(reader, tmp_path):
    (sites := tmp_path / "plots.csv").write_text(PLOTS)
    rows = ROWS.assign(t=[0, 1, 0, 1, 0])
    source = rows if reader == "from_tables" else rows.set_index(["plot", "t"]).to_xarray()
    groups = {"river": "basin", "year": "year"}
    read = getattr(SiteData, reader)
    data = read(
        source, sites=sites, covariates=["Lat", "basin"], impute=True, groups=groups, **NAMES
    )
    assert data.groups["river"].tolist() == ["7", "007", ""]
    assert data.groups["year"].tolist() == ["2020", "2021", ""]
    np.testing.assert_equal(data.coords, {"lat": [48.5, 52.25, 50], "lon": [2.5, np.nan, 10.125]})
    np.testing.assert_equal(data.xM, [[48.5, 7], [52.25, 7], [50, np.nan]])
    with pytest.warns(hvi.DataWarning, match="left out"):
        data = read(
            source, sites=sites, covariates="lon", missing_covariates="drop", groups="year", **NAMES
        )
    assert (data.groups["year"].tolist(), data.coords["lat"].tolist()) == (["2020", ""], [48.5, 50])


def test_whole_labels_in_a_file_lose_the_decimals_that_a_gap_gave_them(tmp_path):
    ROWS.to_csv(path := tmp_path / "rows.csv", index=False)
    data = SiteData.from_tables(path, covariates=None, groups="year", **NAMES | {"coords": None})
    assert data.groups["year"].tolist() == ["2020", "2021", ""]


def test_groups_and_coords_must_be_constant_within_a_site():
    rows, names = ROWS.assign(t=[0, 1, 0, 1, 0]), NAMES | {"covariates": None, "coords": None}
    with pytest.raises(ValueError, match=r"column 't': the group is 1 here but 0.*site 'a'"):
        SiteData.from_tables(rows, groups="t", **names)
    dataset = rows.assign(x=rows.t).set_index(["plot", "t"]).to_xarray()
    with pytest.raises(ValueError, match=r"'x' in coords varies along 't' at site\(s\) 'a', 'b'"):
        SiteData.from_xarray(dataset, **names | {"coords": "x"})
    with pytest.warns(hvi.DataWarning, match="'north' is read as another level than 'North'"):
        SiteData.from_tables(rows.assign(g=["North"] * 4 + ["north"]), groups="g", **names)


def at(**coords):
    return SiteData(None, {}, np.ones((len(next(iter(coords.values()))), 1)), coords=coords)


def held_out(*arguments, **options):
    return sorted(test.site_ids.tolist() for _, test in hvi.k_fold(*arguments, key=0, **options))


def test_folds_take_a_grouping_by_name():
    assert held_out(PLACED, 3, groups="region") == [[0, 3], [1], [2]]
    assert held_out(PLACED.subset([0, 2, 3]), folds="region") == [[0, 3], [2]]
    alone = PLACED.replace(groups={"region": [None, None, "a", "a"]})
    assert held_out(alone, 3, groups="region") == [[0], [1], [2, 3]]


def test_blocks_of_a_plane_are_squares():
    y, x = np.divmod(np.arange(36), 6)
    data = at(x=0.7 + 0.1 * x, y=-0.1 * y)
    squares = (x // 3 + 2 * (y // 3)).tolist()
    folds = held_out(data, 4, block_size=0.3)
    assert sorted([squares[k] for k in fold] for fold in folds) == [[k] * 9 for k in range(4)]
    train, test = hvi.split_sites(data, 0.25, key=0, block_size=0.3)
    assert test.site_ids.tolist() in folds and len(train) == 27


def test_blocks_reach_across_the_date_line_and_the_poles():
    lat = [0, 0, 0, 89.9, 89.9, 89.9, -89.9, -89.9, 0]
    lon = [179.9, -179.9, 180.2, 179, -10, -100, 185, -5, -170]
    assert held_out(at(lat=lat, lon=lon), 4, block_size=100) == [[0, 1, 2], [3, 4, 5], [6, 7], [8]]


def test_blocks_have_one_size_at_all_latitudes():
    rng = np.random.default_rng(0)
    lat, lon = np.degrees(np.arcsin(rng.uniform(-1, 1, 50_000))), rng.uniform(0, 360, 50_000)
    blocks, points = blocks_of({"lat": lat, "lon": lon}, 2000), points_of({"lat": lat, "lon": lon})
    area = np.bincount(blocks) / len(blocks) * 4 * np.pi * 6371**2
    assert area.min() / 2000**2 > 0.7 and area.max() / 2000**2 < 1.3
    assert max(pdist(points[blocks == k]).max() for k in range(len(area))) < 1.6 * 2000


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (PLACED, {"groups": "regio"}, "not among data.groups, which has 'region'"),
        (PLACED, {"folds": "region"}, r"no label for site\(s\) 1"),
        (PLACED, {"block_size": 100}, r"missing at site\(s\) 2"),
        (PLACED, {"block_size": 0}, "positive length"),
        (PLACED, {"block_size": 1, "groups": "region"}, "not both"),
        (PLACED.replace(coords=None), {"block_size": 1}, "needs coordinates"),
        (at(x=[0, 1]), {"block_size": 5}, "2 blocks, but the data have 1. Lower block_size"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        hvi.k_fold(data, 2, key=0, **options)
