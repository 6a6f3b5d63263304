"""Prediction in chunks: joined, summarised, or written to disk."""

import shutil
import types

import jax
import numpy as np
import pytest
import xarray as xr
from support import internals
from support import placement_checks as check

import hvi

pytestmark = pytest.mark.usefixtures("x64")
OPTIONS = {"n_sample_pred": 5, "noise": True}
FORMATS = ["out.nc", "out.zarr"]


def opened(path):
    options = {"engine": "zarr", "consolidated": False} if path.suffix == ".zarr" else {}
    with xr.open_dataset(path, **options) as found:
        return found.load()


def by_numpy(draws, levels):
    return np.stack([draws.mean(axis=0), draws.std(axis=0), *np.quantile(draws, levels, axis=0)])


@pytest.fixture(params=FORMATS)
def path(request, tmp_path):
    if request.param.endswith("zarr"):
        pytest.importorskip("zarr")
    return tmp_path / request.param


def test_results_do_not_depend_on_chunks():
    check.check_prediction_chunks(None)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["sites", "particles"])
def test_results_on_a_mesh_do_not_depend_on_chunks(split):
    check.check_prediction_chunks(check.both(hvi.device_mesh(split=split)))


def test_more_chunks_compile_only_the_join(compilations):
    hvi.predict_hvi(0, check.problem(), check.sites(8), chunk_size=4, **OPTIONS)
    with compilations() as seen:
        found = hvi.predict_hvi(0, check.problem(), check.sites(203), chunk_size=4, **OPTIONS)
    assert found.y.shape == (5, 203, 3) and len(seen) <= 6  # three programs, in two steps each


def test_summaries_are_those_of_the_draws():
    levels = (0, 0.025, 0.5, 1)
    drawn = hvi.predict_hvi(0, check.problem(), **OPTIONS)
    found = hvi.predict_summary(0, check.problem(), quantiles=levels, **OPTIONS)
    for name in ("theta_P", "theta_M", "y", "y_rep"):
        summary, draws = getattr(found, name), getattr(drawn, name)
        assert summary.dims == ("stat", *draws.dims[1:])
        assert list(summary.coords["stat"]) == ["mean", "sd", "q0", "q2.5", "q50", "q100"]
        check.assert_same(summary, by_numpy(np.asarray(draws), levels))
    assert found.theta_M.sel(stat="sd", par="k", site=3).shape == ()
    assert found.entropy == drawn.entropy


@pytest.mark.parametrize("reduce", ["summarise_on_host", "summarise_on_device"])
def test_padding_is_left_out_and_nan_spreads(reduce):
    draws = np.random.default_rng(0).normal(size=(9, 4, 2))
    draws[2, 1, 0] = np.nan
    found = getattr(internals, reduce)(jax.numpy.asarray(draws), 7, (0.1, 0.5))
    np.testing.assert_allclose(found, by_numpy(draws[:7], (0.1, 0.5)), 1e-12)


def test_files_hold_the_summaries_and_draws(path):
    prob = check.problem()
    hvi.predict_summary(1, prob, path=path, chunk_size=4, **OPTIONS)
    assert "y_draws" not in opened(path)
    assert hvi.predict_summary(0, prob, path=path, draws=True, chunk_size=4, **OPTIONS) == path
    found, drawn = opened(path), hvi.predict_hvi(0, prob, **OPTIONS)
    summary = hvi.predict_summary(0, prob, **OPTIONS)
    for name in ("theta_P", "theta_M", "y", "y_rep"):
        check.assert_same(found[name].values, getattr(summary, name))
        check.assert_same(found[f"{name}_draws"].values, getattr(drawn, name))
    assert found.theta_M.sel(stat="q95", par_M="gain").dims == ("site",)
    assert float(found.entropy) == pytest.approx(float(drawn.entropy))
    assert list(path.parent.iterdir()) == [path]


def two_outputs(theta, x):
    y = check.pool(theta | {"scale": 1.0}, x)
    return {"CO2/day": y, "CO2 day": y.sum()}


def test_labels_and_odd_names_survive(path):
    data = check.sites(5)
    dates = np.datetime64("2020-01-01") + np.arange(15).reshape(5, 3)
    dates[4, 2], ids = np.datetime64("NaT", "D"), ["a", "b/c", "Zürich", "d", "a longer name"]
    data = data.replace(y_o={"CO2/day": data.y_o}, y_sd=0.5, site_ids=ids, obs_labels=dates)
    prob = check.problem().replace(f=two_outputs, train_data=data, theta_P={})
    found = opened(hvi.predict_summary(0, prob, path=path, chunk_size=3, n_sample_pred=5))
    wanted = hvi.predict_summary(0, prob, chunk_size=3, n_sample_pred=5)
    by_title = {a.attrs["long_name"]: a for a in found.data_vars.values()}
    assert found.site.values.tolist() == ids
    for name, y in wanted.y.items():
        check.assert_same(by_title[f"y[{name!r}]"].values, y)
    (labels,) = (a for a in by_title["y['CO2/day']"].coords.values() if a.ndim == 2)
    np.testing.assert_array_equal(labels.values.astype(dates.dtype), dates)


def test_a_failure_leaves_the_earlier_file(path):
    before = opened(hvi.predict_summary(0, check.problem(), path=path, chunk_size=4, **OPTIONS))
    last = []

    def failing(theta, x):
        if np.isin(last, x["supply"]).any():
            raise KeyboardInterrupt
        return x["supply"]

    prob = check.problem().replace(f=hvi.HostModel(failing))
    last.append(prob.train_data.xP["supply"][-1, 0])
    with pytest.raises(KeyboardInterrupt):
        hvi.predict_summary(1, prob, path=path, chunk_size=4, **OPTIONS)
    assert opened(path).identical(before) and list(path.parent.iterdir()) == [path]


def test_other_files_are_not_replaced(path):
    check.sites(11).write(path)
    with pytest.raises(FileExistsError, match="another path"):
        hvi.predict_summary(0, check.problem(), path=path)
    assert hvi.SiteData.open(path).n_site == 11


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantiles": (5, 95)}, ValueError, "from 0 to 1"),
        ({"quantiles": "median"}, ValueError, "from 0 to 1"),
        ({"draws": True}, ValueError, "needs a path"),
        ({"path": "out.csv"}, ValueError, r"\.nc"),
        ({"path": "absent/out.nc"}, FileNotFoundError, "folder"),
        ({"i_sites": []}, ValueError, "selects no site"),
        ({"i_sites": np.zeros(11, bool)}, ValueError, "selects no site"),
        ({"n_sample_pred": 10**12}, MemoryError, "GB.*n_sample_pred"),
    ],
)
def test_bad_requests_are_refused(options, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        hvi.predict_summary(0, check.problem(), **options)
    assert not list(tmp_path.iterdir())


def test_too_large_requests_name_size_and_remedy(tmp_path, monkeypatch):
    prob, many = check.problem(), check.sites(100_000)
    internals.patch(monkeypatch, "host_memory", lambda: 10**7)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10**8))
    with pytest.raises(MemoryError, match=r"needs 0\.8 GB.*predict_summary"):
        hvi.predict_hvi(0, prob, many)
    with pytest.raises(MemoryError, match="path="):
        hvi.predict_summary(0, prob, many)
    with pytest.raises(OSError, match=r"needs 0\.8 GB.*another disk"):
        hvi.predict_summary(0, prob, many, path=tmp_path / "out.nc", draws=True)
