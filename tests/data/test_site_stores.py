"""Writing sites to disk, and streaming them back."""

import json
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import xarray as xr

from hvi._data import lazy
from hvi._data.lazy import LazyRows
from hvi._data.schema import covariate_moments, schema_of
from hvi._data.site_data import SiteData, write_sites
from hvi._data.stores import formats, store

RNG = np.random.default_rng(0)
Y = np.where(RNG.random((50, 4)) < 0.2, np.nan, RNG.random((50, 4)))
DATES = np.datetime64("2020-01-01") + np.arange(200).reshape(50, 4)
DATES[3, 2] = "NaT"
RICH = SiteData(
    np.column_stack([Y[:, 0], np.ones(50)]),
    {
        "rain/day": Y.astype(np.float32),
        "T": np.arange(50),
        "t": np.arange(4.0)[None],
        "wet": np.ones((50, 4, 2), bool),
    },
    {"flux": Y, "Höhe": Y[:, :2], "count": np.zeros((50, 1), np.int16)},
    y_sd={"flux": RNG.random((50, 4)) + 1, "Höhe": 0.5},
    site_ids=[f"ü{i}" for i in range(50)],
    covariates=["clay", "soil=sand"],
    categories={"soil": ["sand"]},
    obs_labels={"flux": DATES, "Höhe": ["früh", ""], "count": np.full((50, 1), "a")},
    date_origins={"t": "2020-01-01"},
    impute=True,
    groups={"région": [None, "Süd"] * 25, "all": [1] * 50, "none": [None] * 50},
    coords={"lat": Y[:, 0], "lon": np.zeros(50)},
)
CASES = {
    "rich": RICH,
    "one site": RICH.subset(7),
    "free-form y_unc": SiteData(None, {}, Y, y_unc=RNG.random((50, 4, 4)), obs_labels=DATES[0]),
    "no observations": SiteData(np.zeros((3, 0)), {"t": np.ones((3, 2))}, y_sd=0.1),
}


@pytest.fixture(params=["sites", "sites.nc", "sites.zarr"])
def path(request, tmp_path):
    if request.param.endswith("zarr"):
        pytest.importorskip("zarr")
    return tmp_path / request.param


def assert_same(actual, wanted):
    if isinstance(wanted, SiteData):
        assert_same(*(dict(sorted(vars(data).items())) for data in (actual, wanted)))
    elif isinstance(wanted, dict):
        assert list(actual) == list(wanted)
        for name in wanted:
            assert_same(actual[name], wanted[name])
    elif isinstance(wanted, np.ndarray):
        assert isinstance(actual, np.ndarray)
        np.testing.assert_array_equal(actual, wanted, strict=True)
    else:
        assert actual == wanted


@pytest.mark.parametrize("case", CASES)
def test_every_attribute_comes_back(path, case):
    CASES[case].write(path)
    assert_same(SiteData.open(path).load(), CASES[case])
    assert list(path.parent.iterdir()) == [path]


def test_any_positions_across_windows_and_chunks(path, monkeypatch):
    monkeypatch.setattr(lazy, "_WINDOW_BYTES", 200)
    monkeypatch.setattr(store, "_BLOCK_BYTES", 300)
    monkeypatch.setattr(formats, "_ZARR_CHUNK_BYTES", 700)
    write_sites(path, (RICH.subset(slice(*ends)) for ends in [(0, 1), (1, 20), (20, 50)]))
    data = SiteData.open(path)
    assert isinstance(data.y_o["flux"], LazyRows) and isinstance(data.y_unc["flux"], LazyRows)
    picks = [np.random.default_rng(1).integers(50, size=80), slice(5, 45), [49, 0], [3]]
    with ThreadPoolExecutor(2) as pool:
        for found, pick in zip(pool.map(data.load, picks), picks, strict=True):
            assert_same(found, RICH.subset(pick))
    assert_same(data.subset([9, 30, 2]).subset([2, 1]).load(), RICH.subset([2, 30]))
    assert_same(data.subset(9).load(), RICH.subset(9))
    assert_same(data.replace(impute=True).load(), RICH)
    assert schema_of(data) == schema_of(RICH)
    np.testing.assert_array_equal(covariate_moments(data), covariate_moments(RICH))
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(data.y_unc["flux"])), RICH.y_unc["flux"]
    )


def test_chunks_are_numbered_padded_and_unshared(path):
    first = SiteData(None, {"t": [[1, 2]], "k": 5.0}, [[1, 2], [3, 4]], 0.5)
    second = SiteData(None, {"t": [[7]], "k": 5.0}, [[5.5]], 2.0)
    write_sites(path, [first, second])
    data = SiteData.open(path).load()
    assert data.site_ids.tolist() == [0, 1, 2] and data.xP["k"].tolist() == [5]
    np.testing.assert_array_equal(data.xP["t"], [[1, 2], [1, 2], [7, np.nan]])
    np.testing.assert_array_equal(data.y_o, [[1, 2], [3, 4], [5.5, np.nan]])
    np.testing.assert_array_equal(data.y_sd, [[0.5, 0.5], [0.5, 0.5], [2, np.nan]])


def test_a_failed_write_leaves_the_old_store(path):
    def failing():
        yield RICH
        raise KeyboardInterrupt

    RICH.write(path)
    for chunks, error, message in [
        (failing(), KeyboardInterrupt, None),
        ([RICH, RICH], ValueError, "site_ids repeats"),
        ([RICH, RICH.replace(xP={})], ValueError, "Chunk 2 differs"),
        ([], ValueError, "no chunks"),
        ([Y], TypeError, "must be a SiteData"),
    ]:
        with pytest.raises(error, match=message):
            write_sites(path, chunks)
    assert_same(SiteData.open(path).load(), RICH)
    assert list(path.parent.iterdir()) == [path]


def test_a_store_can_be_rewritten_from_itself(path):
    CASES["free-form y_unc"].write(path)
    old = SiteData.open(path)
    old.subset([4, 2]).write(path)
    np.testing.assert_array_equal(SiteData.open(path).y_o, Y[[4, 2]])
    with pytest.raises(OSError, match="has changed since it was opened"):
        old.load()


def test_other_files_are_not_overwritten(path):
    path.write_text("thesis")
    with pytest.raises(FileExistsError, match="not a store"):
        RICH.write(path)
    with pytest.raises(ValueError, match="from_xarray"):
        SiteData.open(path)
    assert path.read_text() == "thesis"
    path.unlink()
    RICH.write(path)
    if path.is_dir():
        (path / "notes").write_text("mine")
    else:
        xr.Dataset({"notes": 1.0}).to_netcdf(path, mode="a", engine="h5netcdf")
    with pytest.raises(FileExistsError, match="'notes'"):
        RICH.write(path)


def test_a_truncated_store_is_refused(path):
    RICH.write(path)
    file = {"": path / "xM.npy", ".nc": path, ".zarr": path / "xM/c/0/0"}[path.suffix]
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="is damaged"):
        SiteData.open(path)


def test_a_newer_layout_is_refused(tmp_path):
    RICH.write(tmp_path / "sites")
    manifest = tmp_path / "sites" / "hvi_sites.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match="Upgrade hvi"):
        SiteData.open(tmp_path / "sites")


@pytest.mark.filterwarnings("ignore:.*onsolidated")
def test_other_programs_can_read_a_store(path):
    RICH.write(path)
    if not path.suffix:
        np.testing.assert_array_equal(np.load(path / "y_o_0.npy"), Y)
        return
    options = dict(engine="zarr", consolidated=False) if path.is_dir() else dict(engine="h5netcdf")
    with xr.open_dataset(path, **options) as dataset:
        np.testing.assert_array_equal(dataset["y_o_0"], Y)
        np.testing.assert_array_equal(dataset["obs_labels_0"], DATES)
        assert dataset["site_ids"].values[3] == "ü3"


def test_compressed_arrays_are_streamed_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "_GAP_BYTES", 100)
    with h5py.File(tmp_path / "own.h5", "w") as file:
        y = file.create_dataset("y", data=Y, chunks=(4, 2), compression="gzip")
        y[20, 1] = np.inf
        data = SiteData(None, {}, y, 0.1)
        np.testing.assert_array_equal(data.load([49, 1, 2, 1, 30]).y_o, Y[[49, 1, 2, 1, 30]])
        with pytest.raises(ValueError, match=r"infinite at site\(s\) 20"):
            data.load([19, 20])


def test_writing_holds_a_few_chunks_at_the_most(tmp_path):
    chunks = (SiteData(None, {}, np.full((100, 1250), float(i))) for i in range(30))  # 1 MB each
    tracemalloc.start()
    try:
        write_sites(tmp_path / "sites", chunks)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6e6
    assert SiteData.open(tmp_path / "sites").load([-1]).y_o[0, 0] == 29
