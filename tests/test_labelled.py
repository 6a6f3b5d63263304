"""Labelled arrays."""

import datetime as dt
import operator

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import hvi

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
DAYS = np.arange("2020-01-01", "2020-01-05", dtype="M8[D]")


@pytest.fixture(params=[np.asarray, jax.device_put], ids=["numpy", "jax"])
def array(request):
    coords = {"site": ["x", "y", "z"], "obs": DAYS}
    extra = {"depth": (("site", "obs"), VALUES[1])}
    return hvi.LabelledArray(request.param(VALUES), ("draw", "site", "obs"), coords, extra)


@pytest.mark.parametrize(
    "how, asked",
    [
        ("sel", {"site": "y"}),
        ("sel", {"site": ["z", "x"], "obs": DAYS[[3, 0]]}),
        ("sel", {"obs": "2020-01-02", "draw": 1}),
        ("sel", {"obs": slice("2020-01-02", "2020-01-03"), "site": "z"}),
        ("sel", {"site": slice("x", "y"), "obs": "2020-01"}),
        ("sel", {"draw": [False, True], "site": np.array([True, False, True])}),
        ("sel", {"obs": pd.Timestamp("2020-01-02")}),
        ("sel", {"obs": ["2020-01-03", "2020-01-01"]}),
        ("isel", {"draw": -1, "obs": [2, 0]}),
        ("isel", {"site": np.array([True, False, True]), "obs": slice(1, 3)}),
        ("isel", {"draw": 0, "site": np.int64(1), "obs": 2}),
    ],
)
def test_selection_agrees_with_xarray(array, how, asked):
    found, expected = getattr(array, how)(**asked), getattr(array.to_xarray(), how)(**asked)
    assert found.dims == expected.dims and isinstance(
        found.data, jax.Array | np.ndarray | np.generic
    )
    assert_array_equal(found, expected)
    for name, labels in found.to_xarray().coords.items():
        assert_array_equal(labels, expected.coords[name])


def test_what_is_not_there_is_refused(array):
    with pytest.raises(KeyError, match=r"no 'w'. It has 'x', 'y', 'z'"):
        array.sel(site="w")
    with pytest.raises(KeyError, match="has no"):
        array.sel(obs=np.datetime64("2020-01-02T12"))
    with pytest.raises(KeyError, match="no axis 'par'"):
        array.isel(par=0)
    with pytest.raises(KeyError, match="more than once"):
        array.isel(site=[0, 0]).sel(site=["x"])
    for position in (3, "x"):
        with pytest.raises(IndexError, match="positions among the 3"):
            array.isel(site=position)
    with pytest.raises(KeyError, match="no label True"):
        array.sel(draw=True)
    with pytest.raises(IndexError, match="the same labels"):
        array.sel(site=array.isel(draw=0, obs=0, site=[2, 1, 0]) > 0)
    with pytest.raises(ValueError, match="length 2 but 1 labels"):
        hvi.LabelledArray(np.zeros(2), ["site"], {"site": ["x"]})


def test_float32_labels_are_found():
    assert (
        float(hvi.LabelledArray(np.arange(2), ["t"], {"t": np.float32([0, 0.1])}).sel(t=0.1)) == 1
    )


def test_it_is_a_pytree_with_reductions(array):
    found = jax.jit(lambda a: a.mean().sel(site="y"))(array)
    assert_array_equal(found, VALUES.mean(axis=0)[1])
    assert_array_equal(found.coords["obs"], DAYS)
    assert_array_equal(array.std(), np.full((3, 4), 6))


def test_printing_shows_the_numbers_and_of_many_only_the_ends():
    assert repr(hvi.LabelledArray(jax.numpy.array([1.5, 2.25]), ["par"])).endswith("\n[1.5  2.25]")
    many = hvi.LabelledArray(np.arange(1000), ["draw"])
    assert repr(many).endswith("\n[  0   1   2 ... 997 998 999]")
    assert "\n" not in repr(hvi.LabelledArray(np.ones((20, 20)), ["draw", "site"]))


def test_moving_keeps_labels_and_the_repr_moves_nothing(array):
    moved = hvi.apply_preserve_axes(hvi.cpu_device(1), {"y": array})["y"]
    with jax.transfer_guard("disallow_explicit"):
        assert repr(moved).startswith("<LabelledArray (draw: 2, site: 3, obs: 4) float32 on cpu:1>")
    back = hvi.to_cpu(moved)
    assert back.data.devices() == {jax.devices("cpu")[0]}
    assert back.to_xarray().identical(array.to_xarray())
    with pytest.raises(ValueError, match="changed the shape"):
        hvi.apply_preserve_axes(np.ravel, array)


def test_to_cpu_does_not_round_host_arrays():
    assert hvi.to_cpu({"a": np.array([1 + 1e-12])})["a"][0] > 1


HOURS = np.arange("2009-12-30", "2011-01-03", 6, dtype="M8[h]").astype("M8[ns]")


def series(labels):
    return hvi.LabelledArray(np.arange(len(labels)), ["obs"], {"obs": labels})


@pytest.mark.parametrize(
    "asked",
    [
        slice("2010-01-01", "2010-12-31"),
        slice("2010", "2010"),
        slice("2010-02", "2010-03"),
        slice(None, "2009"),
        slice("2010-12-31 06:00", None),
        slice(None),
        slice("2010-03", "2010-04", 7),
        slice(dt.datetime(2010, 5, 1, 1), dt.datetime(2010, 5, 3)),
        slice(pd.Timestamp("2010-05-01"), pd.Timestamp("2010-05-03 06:00")),
        slice(HOURS[5], HOURS[9]),
        slice("2015", "2016"),
    ],
    ids=str,
)
def test_a_range_of_dates_agrees_with_xarray(asked):
    found, expected = series(HOURS).sel(obs=asked), series(HOURS).to_xarray().sel(obs=asked)
    assert_array_equal(found, expected)
    assert_array_equal(found.coords["obs"], expected["obs"])


def test_the_ends_of_a_range():
    def rows(labels, *ends):
        return series(np.asarray(labels)).sel(obs=slice(*ends)).data.tolist()

    assert rows(HOURS, dt.date(2009, 12, 31), dt.date(2009, 12, 31)) == [4, 5, 6, 7]
    assert rows(HOURS, "1500", np.datetime64("2009-12-30")) == [0, 1, 2, 3]
    assert rows(HOURS, None, pd.Timestamp("2009-12-30 07:00+02:00")) == [0]
    for labels in (DAYS.astype(str), DAYS.astype(object), pd.PeriodIndex(DAYS, freq="D")):
        assert rows(labels, "2020-01-02", "2020-01-03") == [1, 2]
    assert rows([55, 50, 45], 55, 50) == [0, 1]
    assert rows([2001, 2002, 2003], 2001.5, 2003) == [1, 2]
    assert rows(np.float32([0, 0.1, np.nan, 0.2]), 0.1, None) == [1, 3]
    assert rows([5, 1, 9, 4, 4], 4, 5) == [0, 3, 4]
    assert rows([5, 1, 9, 4, 4], 4, 5, 2) == [0, 4]
    assert rows(DAYS - DAYS[0], dt.timedelta(hours=12), np.timedelta64(2, "D")) == [1, 2]


@pytest.mark.parametrize(
    "labels, asked, message",
    [
        (DAYS, slice(2020, 2021), "must be dates"),
        (DAYS, slice("20200101", None), "must be dates"),
        (DAYS, slice(None, "2020-13"), "must be dates"),
        (DAYS, slice(pd.NaT, None), "must be dates"),
        (DAYS, slice("2020-01-03", "2020-01-02"), "backwards"),
        (DAYS, slice(None, None, -1), "step must be a whole number"),
        (np.arange(3), slice("2020", None), "must be numbers"),
        (np.arange(3), slice(np.nan, None), "must be numbers"),
    ],
)
def test_a_wrong_range_is_refused(labels, asked, message):
    with pytest.raises((TypeError, ValueError), match=message):
        series(labels).sel(obs=asked)


def test_sites_with_their_own_dates():
    dates = np.stack([DAYS, DAYS, DAYS + np.timedelta64(1, "D")])
    dates[1, 2:] = "NaT"
    extra = {"obs_label": (("site", "obs"), dates)}
    flow = hvi.LabelledArray(VALUES[0], ("site", "obs"), {"site": list("xyz")}, extra)
    asked = slice("2020-01-02", "2020-01-03")
    assert_array_equal(flow.sel(obs=asked, site="z"), VALUES[0, 2, :2])
    assert_array_equal(flow.sel(site="y").sel(obs=slice("2020-01-02", None)), VALUES[0, 1, 1:2])
    assert_array_equal(flow.sel(obs=asked, site=["x", "y"]), VALUES[0, :2, 1:3])
    assert_array_equal(flow.sel(obs=slice("2020", "2020")), VALUES[0])
    assert float(flow.sel(obs="2020-01-02", site="z")) == VALUES[0, 2, 0]
    assert_array_equal(flow.sel(obs=1), VALUES[0, :, 1])
    for differing in (asked, "2020-01-02"):
        with pytest.raises(ValueError, match="one site at a time"):
            flow.sel(obs=differing)


@pytest.mark.parametrize("asked", ["2010", "2010-03", "2010-03-31", "2010-03-31 06:00"])
@pytest.mark.parametrize("labels", [HOURS, HOURS[::-1], HOURS.repeat(2)], ids=["", "back", "twice"])
def test_a_text_takes_all_dates_that_it_names(asked, labels):
    assert_same(series(labels).sel(obs=asked), series(labels).to_xarray().sel(obs=asked))


def test_a_period_among_other_kinds_of_dates():
    assert series(DAYS.astype(str)).sel(obs="2020-01").shape == (4,)
    assert series(DAYS).sel(obs=dt.date(2020, 1, 2)).data == 1
    assert series(np.arange("2010-01", "2010-04", dtype="M8[M]")).sel(obs="2010-02").dims == ()
    with pytest.raises(KeyError, match="has no '2015-01'"):
        series(HOURS).sel(obs="2015-01")
    with pytest.warns(UserWarning, match="several dates in '2010-02'"):
        assert series(HOURS).sel(obs=["2010-02"]).shape == (1,)


def assert_same(found, expected):
    assert getattr(found, "dims", ()) == getattr(expected, "dims", ())
    assert_allclose(found, expected, rtol=1e-6)
    for dim, labels in getattr(expected, "indexes", {}).items():
        assert_array_equal(found.coords[dim], labels)


REDUCTIONS = {
    "sum": lambda a: a.sum("obs"),
    "total": lambda a: a.sum(),
    "mean": lambda a: a.mean(["draw", "obs"]),
    "no draws": lambda a: a.isel(draw=0).std(),
    "with NaN": lambda a: a.mean("site", skipna=False),
    "quantile": lambda a: a.quantile(0.3, "site"),
    "quantiles": lambda a: a.quantile([0.1, 0.9], "obs"),
    "mask": lambda a: a.sel(site=(a > 16).any(["draw", "obs"])),
    "index": lambda a: a[1, ..., :2],
    "np.mean": np.mean,
    "np.std": lambda a: np.std(a, axis=-1, ddof=1),
    "np.sum": lambda a: np.sum(a, (0, 1)),
    "np.max": lambda a: np.max(a, axis=0),
    "np.quantile": lambda a: np.quantile(a, [0.1, 0.9], axis=0),
    "np.stack": lambda a: np.stack([a, a]),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_agree_with_xarray(array, name):
    gappy = array * np.where(VALUES == 5, np.nan, 1).astype(np.float32)
    found = REDUCTIONS[name](gappy)
    assert_same(found, REDUCTIONS[name](gappy.to_xarray()))
    if not name.startswith("np."):
        assert isinstance(found.data, jax.Array) == isinstance(array.data, jax.Array)


@pytest.mark.parametrize("operation", [operator.sub, operator.truediv, operator.ge])
def test_arithmetic_agrees_with_xarray(array, operation):
    coords = {"obs": DAYS[[2, 1]], "site": ["z", "w", "x"]}
    other = hvi.LabelledArray(VALUES[:, :, 1:2] + 1, ("obs", "site", "part"), coords)
    array = array + 1
    for operand in (other, other.to_xarray(), 2, np.float32(2), VALUES[1, 0]):
        theirs = other.to_xarray() if operand is other else operand
        assert_same(operation(array, operand), operation(array.to_xarray(), theirs))
        if not isinstance(operand, xr.DataArray | np.ndarray):
            assert_same(operation(operand, array), operation(theirs, array.to_xarray()))
    assert_array_equal(operation(VALUES, array), operation(VALUES, VALUES + 1), strict=True)


def test_arithmetic_refuses_rows_that_do_not_belong_together(array):
    with pytest.raises(ValueError, match="lengths 2 and 1"):
        array - array.isel(draw=[0])
    early, late = (
        hvi.LabelledArray(VALUES[0, :1], ("site", "obs"), {}, {"obs_label": (("site", "obs"), d)})
        for d in (DAYS[None], DAYS[None] + np.timedelta64(1, "D"))
    )
    with pytest.raises(ValueError, match="other labels on axis 'obs'"):
        early - late


def test_an_array_parameter_is_selected_by_its_name():
    names = ["r", "k[0]", "k[1]", "kk[0]", "m[0,0]", "m[0,1]"]
    theta = hvi.LabelledArray(np.arange(6), ["par"], {"par": names})
    assert theta.sel(par="k").coords["par"].tolist() == ["k[0]", "k[1]"]
    assert theta.sel(par="kk").dims == ("par",) and theta.sel(par="k[1]").dims == ()
    assert theta.sel(par=["m", "r", "k[1]"]).data.tolist() == [4, 5, 0, 2]
    with pytest.raises(KeyError, match="has no 'q'"):
        theta.sel(par=["k", "q"])


@pytest.mark.parametrize("index", [1, [2, 0], slice(2), []], ids=str)
def test_selecting_on_a_cpu_compiles_nothing_and_keeps_the_device_and_float64(index, compilations):
    values = np.arange(12.0).reshape(3, 4) + 1e-12
    device = jax.devices("cpu")[1]
    with jax.enable_x64():
        array = hvi.LabelledArray(jax.device_put(values, device), ("site", "obs"))
    with compilations() as seen:
        found = array.isel(site=index).data
    assert not seen
    assert found.devices() == {device}
    np.testing.assert_array_equal(found, values[index], strict=True)
