"""Totals and scenarios, against NumPy's and pandas' sums over the draws of predict_hvi."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support import buckets
from support.analysis_models import T, decay_data, line_data
from support.internals import patch

import hvi

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

N_DRAW, WARM_UP = 20, 20
AREA = np.linspace(1, 4, 60)
LENGTHS = [131, 131, 90, 131, 59, 131]
aggregate = functools.partial(hvi.aggregate, 1, n_sample_pred=N_DRAW)
predict = functools.partial(hvi.predict_hvi, 1, n_sample_pred=N_DRAW)
assert_close = functools.partial(assert_allclose, rtol=2e-5, atol=1e-4)


def wide(array):
    return np.asarray(array, float)


@pytest.fixture(scope="module")
def y(line_fit):
    return wide(predict(line_fit).y)


@pytest.fixture(scope="module")
def bucket():
    return buckets.shared_problem()


def ragged():
    return buckets.sites(lengths=LENGTHS)[0]


def test_the_default_is_the_sum_over_sites_and_rows(line_fit, y):
    total = aggregate(line_fit)
    assert total.dims == ("draw",) and total.dtype == np.float64
    assert_allclose(total, y.sum(axis=(1, 2)), rtol=1e-12)
    as_new = wide(predict(line_fit, sites="new").y)
    assert_close(aggregate(line_fit, sites="new"), as_new.sum(axis=(1, 2)))


def test_a_second_total_compiles_nothing(line_fit, compilations):
    first = aggregate(line_fit, by="site", over=2)
    with compilations() as seen:
        assert_array_equal(aggregate(line_fit.probo, by="site", over=2), first)
    assert not seen


def test_chunks_and_devices_change_nothing(line_fit, y, monkeypatch):
    def quantity(y, theta, x):
        return theta["a"] * y.max()

    whole = aggregate(line_fit, None, quantity, weights=AREA, by="site", over=2)
    mesh = hvi.GDevs(gdev_P=hvi.device_mesh(jax.devices()[:2], split="particles"))
    odd = hvi.aggregate(1, line_fit, weights=AREA, n_sample_pred=N_DRAW - 1, gdevs=mesh)
    assert_close(odd, y[:-1].sum(axis=2) @ AREA)
    patch(monkeypatch, "PREDICTED_BYTES", 12_000)
    assert_close(aggregate(line_fit, None, quantity, weights=AREA, by="site", over=2), whole)


def test_weights_in_each_form(line_fit, y):
    ids = np.arange(60)[::-1]
    data = line_data().replace(xP={"t": T[None], "area": AREA})
    forms = (
        AREA,
        list(AREA),
        dict(zip(ids.tolist(), AREA[ids], strict=True)) | {99: 5.0},
        pd.Series(AREA[ids], ids.astype(str)),
        xr.DataArray(AREA[ids], {"gauge": ids}),
        hvi.LabelledArray(AREA[ids], ["site"], {"site": ids}),
        "area",
    )
    for weights in forms:
        assert_close(aggregate(line_fit, data, weights=weights, sites="fitted"), y.sum(2) @ AREA)
    assert_close(aggregate(line_fit, weights=1 / 60), y.sum(axis=2).mean(axis=1))
    bare = hvi.SiteData(None, {"t": T[None]}, site_ids=ids)  # the covariate is the fit's
    assert_close(aggregate(line_fit, bare, weights="x1", sites="fitted"), y.sum(2) @ data.xM[:, 1])


def test_levels_add_up_to_the_total(line_fit, y):
    region = np.array(["north", "south", ""])[np.arange(60) % 3]
    data = line_data(groups={"region": region})
    totals = aggregate(line_fit, data, weights=AREA, by="region", sites="fitted")
    assert totals.dims == ("draw", "level") and list(totals.coords["level"]) == [
        "",
        "north",
        "south",
    ]
    for name in totals.coords["level"]:
        assert_close(totals.sel(level=name), y.sum(axis=2) @ (AREA * (region == name)))
    assert_close(aggregate(line_fit, weights=AREA > 2, by="site"), y.sum(axis=2) * (AREA > 2))


def test_sites_on_disk(line_fit, tmp_path):
    data = line_data(seed=1, site_ids=100 + np.arange(60)).replace(xP={"t": T[None], "area": AREA})
    data.write(tmp_path / "sites")
    stored = hvi.SiteData.open(tmp_path / "sites")
    for weights in "area", "x0":
        arguments = {"quantity": lambda y, theta, x: y[-1] / x["area"], "weights": weights}
        assert_close(
            aggregate(line_fit, stored, **arguments), aggregate(line_fit, data, **arguments)
        )


def test_a_function_reads_outputs_parameters_and_drivers(decay_fit):
    data = decay_fit.probo.train_data.subset(slice(1, None))
    pred = predict(decay_fit, data, sites="fitted")

    def quantity(y, theta, x):
        return (
            (y["pool"] * x["day"]).sum() * theta["k"] + theta["share"] * theta["unit"] + y["total"]
        )

    k, share = wide(pred.theta_M.sel(par="k")), wide(pred.theta_P.sel(par="share"))
    each = wide(pred.y["pool"]) @ np.arange(5) * k + share[:, None] + wide(pred.y["total"])
    assert_close(aggregate(decay_fit, data, quantity, by="site", sites="fitted"), each)
    for name in "total", "flux":
        wanted = wide(pred.y[name]).reshape(N_DRAW, -1).sum(axis=1)
        assert_close(aggregate(decay_fit, data, name, sites="fitted"), wanted)


def test_array_parameters_and_those_that_vary_in_time():
    def f(theta, x):
        return theta["v"][0] + theta["v"][1] * x["t"] + theta["a"]

    prob = hvi.HybridProblem(
        f=f,
        train_data=line_data(5),
        theta_M={"v": [0.0, 1.0], "a": 0.0},
        priors=dict.fromkeys("va", dist.Normal(0.0, 1.0)),
        approx=hvi.MeanHVIApproximation(),
        time_varying=["a"],
    )
    pred = predict(prob)
    in_time = wide(pred.theta_T.sel(par="a")).reshape(N_DRAW, 5, 2, 3).sum(axis=-1)
    wanted = in_time * wide(pred.theta_M.sel(par="v[1]"))[..., None]
    found = aggregate(prob, None, lambda y, theta, x: theta["a"] * theta["v"][1], by="site", over=3)
    assert_close(found, wanted)


def test_the_warm_up_and_the_padding_are_left_out(bucket):
    pred = predict(bucket, ragged(), outputs=["flow", "store"])
    flow, store = (wide(pred.y[name]) for name in ("flow", "store"))
    sums = np.nansum(flow[..., WARM_UP:], axis=2)
    last = store[:, np.arange(6), np.array(LENGTHS) - 1]
    each = functools.partial(aggregate, bucket, ragged(), by="site")
    assert_close(each("flow"), sums)
    assert_close(each("store"), last)
    means = np.nanmean(flow[..., WARM_UP:], axis=2)
    assert_close(each(lambda y, theta, x: y["flow"].mean() + y["store"][-1]), means + last)
    with pytest.warns(hvi.DataWarning, match=r"site\(s\) 2, 4 of data have fewer rows.* 70 of 111"):
        assert_close(aggregate(bucket, ragged(), "flow"), sums.sum(axis=1))
    k = wide(pred.theta_M.sel(par="k")).sum(axis=1)
    assert_close(aggregate(bucket, ragged(), lambda y, theta, x: theta["k"]), k)


def test_a_shared_driver_does_not_hide_the_padding(bucket):
    data = ragged().replace(xP=ragged().xP | {"time": np.arange(131.0)[None]})
    model = hvi.StepModel(
        lambda theta, s, x: (s + x["rain"], theta["k"] * x["rain"] + 0 * x["time"]),
        lambda theta, x: 0.0,
    )
    prob = buckets.bucket_problem(
        data.replace(y_o=data.y_o["flow"], y_sd=0.2, obs_labels=None), f=model
    )
    rain = np.nansum(data.xP["rain"], axis=1)
    k = wide(predict(prob).theta_M.sel(par="k"))
    assert_close(aggregate(prob, by="site"), k * rain)
    # Its one output is a plain array, until it is asked for a name.
    assert_close(aggregate(prob, None, lambda y, theta, x: y.sum(), by="site"), k * rain)
    stored = aggregate(prob, None, lambda y, theta, x: y["state"][-1], by="site")
    assert_close(stored, np.broadcast_to(rain, k.shape))
    assert_close(aggregate(prob, None, lambda y, theta, x: theta["k"]), k.sum(axis=1))


def own_dates():
    """Each site begins a month after the one before, and two end early."""
    first = np.arange("2000-12", "2001-06", dtype="M8[M]").astype("M8[D]") - WARM_UP
    dates = first[:, None] + np.arange(131)
    dates[np.arange(131) >= np.array(LENGTHS)[:, None]] = np.datetime64("NaT")
    return ragged().replace(obs_labels=dates), dates


@pytest.mark.parametrize(("over", "unit"), [("week", "W"), ("month", "M"), ("year", "Y")])
def test_periods_line_up_across_sites_with_their_own_dates(bucket, over, unit):
    data, dates = own_dates()
    flow = wide(predict(bucket, data).y["flow"])[..., WARM_UP:].reshape(N_DRAW, -1).T
    periods = pd.DatetimeIndex(dates[:, WARM_UP:].ravel()).to_period(unit).start_time
    pieces = pd.DataFrame(flow).groupby([np.arange(6).repeat(131 - WARM_UP), periods])
    with pytest.warns(hvi.DataWarning, match="lack some or all rows"):
        totals = aggregate(bucket, data, "flow", over=over)
        peaks = aggregate(bucket, data, lambda y, theta, x: y["flow"].max(), over=over, by="site")
    wanted = pieces.sum().groupby(level=1).sum()
    assert_array_equal(totals.coords["period"], wanted.index.to_numpy())
    assert_close(totals, wanted.T)
    assert not totals.extra_coords["complete"][1].any()
    assert_close(peaks, pieces.max().unstack().to_numpy().reshape(6, N_DRAW, -1).swapaxes(0, 1))
    days = pieces.size().unstack()
    whole = [(p.end_time - p.start_time).days + 1 for p in days.columns.to_period(unit)]
    assert_array_equal(peaks.extra_coords["complete"][1], days == whole)


def test_whole_periods_give_no_warning(bucket, line_fit):
    flow = wide(predict(bucket).y["flow"])
    runs = aggregate(bucket, None, "flow", over=37)
    assert list(runs.coords["period"]) == [20, 57, 94] and runs.extra_coords["complete"][1].all()
    assert_close(runs, flow[..., WARM_UP:].reshape(N_DRAW, 6, 3, 37).sum(axis=(1, 3)))
    months = np.arange("2003-01", "2005-01", dtype="M8[M]").astype("M8[D]")
    data = hvi.SiteData(None, {"t": np.ones((1, 24))}, site_ids=[0, 1], obs_labels=months)
    for over, count in ("year", 2), ("month", 24):
        assert aggregate(line_fit, data, over=over, sites="fitted").sizes["period"] == count


@pytest.mark.parametrize("step", [5, 8, 10])
def test_a_month_is_whole_with_steps_that_do_not_divide_it(line_fit, step):
    dates = np.arange("2019-01-01", "2021-01-01", step, dtype="M8[D]")
    data = hvi.SiteData(None, {"t": np.ones((1, len(dates)))}, site_ids=[0, 1], obs_labels=dates)
    monthly = aggregate(line_fit, data, over="month", sites="fitted")
    assert monthly.extra_coords["complete"][1].tolist() == [True] * 24


def with_a_gap():
    data = buckets.sites()[0]
    rain = np.array(data.xP["rain"])
    rain[3, 100] = np.nan
    return hvi.SiteData(data.xM, {"rain": rain})


def test_a_prediction_that_is_missing_never_passes_for_zero(bucket):
    flow = wide(predict(bucket, with_a_gap()).y["flow"])[..., WARM_UP:]
    with pytest.warns(hvi.NonFiniteWarning, match=r"site\(s\) 3 of data.* not finite"):
        runs = wide(aggregate(bucket, with_a_gap(), "flow", over=37))
    assert np.isnan(runs[:, 2]).all()
    assert_close(runs[:, 0], flow[..., :37].sum(axis=(1, 2)))
    others = np.arange(6) != 3
    assert_close(
        aggregate(bucket, with_a_gap(), "flow", weights=others), flow[:, others].sum((1, 2))
    )
    with pytest.warns(hvi.NonFiniteWarning, match=r"site\(s\) 3 of data, quantity was given NaN"):
        aggregate(bucket, with_a_gap(), lambda y, theta, x: y["flow"] > 2)


def test_a_scenario_has_the_same_parameters_and_noise(line_fit, y):
    later = line_data().replace(xP={"t": T[None] + 0.1})
    slope = wide(predict(line_fit).theta_P)[:, 0]
    gain = 0.1 * len(T) * slope * AREA.sum()
    compare = functools.partial(aggregate, line_fit, weights=AREA, sites="fitted")
    backwards = line_data().subset(np.arange(60)[::-1])
    assert_allclose(compare(later, against=backwards, noise=True), gain, rtol=1e-4)
    assert_allclose(aggregate(line_fit, weights=AREA, against=later), -gain, rtol=1e-4)
    base = y.sum(axis=2) @ AREA
    assert_allclose(compare(later, against=backwards, relative=True), gain / base, rtol=1e-4)
    as_texts = backwards.replace(site_ids=backwards.site_ids.astype(str))
    assert_allclose(compare(later, against=as_texts, sites="new", noise=True), gain, rtol=1e-4)


@pytest.mark.parametrize("sites", ["fitted", "new"])
def test_a_scenario_moves_each_site_with_its_covariates(line_fit, sites):
    """The truth is a = 1 + x0 + the site's own effect, which must cancel."""
    now = line_data()
    then = now.replace(xM=now.xM + np.array([0.2, 0]))
    options = {"by": "site", "sites": sites}
    change = wide(aggregate(line_fit, then, lambda y, theta, x: y.mean(), against=now, **options))
    both = [wide(predict(line_fit, data, sites=sites).y).mean(axis=2) for data in (then, now)]
    assert_close(change, both[0] - both[1])
    assert change.mean() == pytest.approx(0.2, abs=0.04) and change.std(axis=0).max() < 0.1


def test_named_weights_may_change_in_a_scenario(line_fit, y):
    now, then = (line_data().replace(xP={"t": T[None], "area": a}) for a in (AREA, 2 * AREA))
    compare = functools.partial(aggregate, line_fit, then, weights="area", sites="fitted")
    assert_close(compare(against=now), y.sum(axis=2) @ AREA)
    assert_array_equal(compare(against=line_data()), 0)


def test_scenarios_that_do_not_compare_say_so(bucket):
    data = buckets.sites()[0]
    shorter = buckets.rows(data, slice(94))
    with pytest.warns(hvi.DataWarning, match="another number of rows.* 111 and 74"):
        aggregate(bucket, data, "flow", against=shorter)
    with pytest.warns(hvi.DataWarning, match=r"period\(s\) 94 are in only one"):
        assert_close(aggregate(bucket, data, "flow", against=shorter, over=37), np.zeros((20, 2)))
    later = data.replace(obs_labels=data.obs_labels["flow"] + 3650)
    with pytest.warns(hvi.DataWarning), pytest.raises(ValueError, match="no period in common"):
        aggregate(bucket, data, "flow", against=later, over="year")
    with pytest.warns(hvi.NonFiniteWarning, match="are 0 or change their sign"):
        change = aggregate(bucket, data, lambda y, theta, x: 0.0, against=data, relative=True)
    assert np.isnan(wide(change)).all()


def test_noise_is_that_of_y_rep(line_fit):
    y_rep = wide(predict(line_fit, noise=True).y_rep)
    assert_close(aggregate(line_fit, weights=AREA, noise=True), y_rep.sum(axis=2) @ AREA)


def test_a_regional_total_has_the_error_that_sites_share():
    """Errors have an sd of 1, are AR(1) with 0.8, and half of their variance is common."""
    n_site, n_day, rho = 16, 720, 0.8
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(n_site + 1, n_day))
    for day in range(1, n_day):
        errors[:, day] = rho * errors[:, day - 1] + np.sqrt(1 - rho**2) * errors[:, day]
    x = 10 + rng.normal(size=(n_site, n_day))
    y_o = rng.lognormal(0, 0.2, (n_site, 1)) * x + np.sqrt(0.5) * (errors[1:] + errors[0])
    prob = hvi.HybridProblem(
        f=lambda theta, x: theta["a"] * x["x"],
        train_data=hvi.SiteData(
            None, {"x": x}, y_o, 1.0, obs_labels=buckets.FIRST_DAY + range(720)
        ),
        theta_M={"a": 1.0},
        priors={"a": dist.LogNormal(0.0, 0.5)},
    )
    with warnings.catch_warnings(action="ignore"):
        fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)
    noisy, plain = (wide(aggregate(fit, over=30, noise=noise)) for noise in (True, False))
    y_rep = wide(predict(fit, noise=True).y_rep)
    assert_close(noisy, y_rep.reshape(N_DRAW, n_site, -1, 30).sum(axis=(1, 3)))
    in_a_month = np.sum(rho ** np.abs(np.arange(30)[:, None] - np.arange(30)))
    true_sd = np.sqrt(in_a_month * 0.5 * (n_site + n_site**2))
    assert (noisy - plain).std() == pytest.approx(true_sd, rel=0.25)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"quantity": None}, ValueError, "has the outputs 'flow', 'input'. Name the one"),
        ({"quantity": "snow"}, ValueError, "no output or state. Choose from .*'store'"),
        ({"quantity": 3}, TypeError, "name of an output or state, or a function"),
        ({"quantity": lambda y, t, x: y["snow"]}, ValueError, "asks for 'snow'.* y holds"),
        ({"quantity": lambda y, t, x: t["snow"]}, ValueError, "asks for 'snow'.* theta holds"),
        ({"quantity": lambda y, t, x: y.sum()}, TypeError, r"as in y\['flow'\].sum"),
        ({"quantity": lambda y, t, x: y[-1]}, TypeError, "y is a dict of"),
        ({"quantity": lambda y, t, x: np.exp(y["flow"])}, ValueError, "Use jax.numpy"),
        ({"quantity": lambda y, t, x: y["flow"][y["flow"] > 1]}, ValueError, "jnp.where"),
        ({"quantity": lambda y, t, x: (t["k"], t["lag"])}, ValueError, "got tuple"),
        ({"quantity": lambda y, t, x: jnp.ones(2)}, ValueError, r"shape \(2,\) for 131 rows"),
        ({"quantity": "input", "noise": True}, ValueError, "reads an observed stream, 'flow'"),
        ({"weights": np.ones(5)}, ValueError, "one value for each of the 6 sites"),
        ({"weights": [1, 1, np.nan, 1, 1, 1]}, ValueError, r"missing .* site\(s\) 2"),
        ({"weights": np.ma.masked_equal(range(6), 4)}, ValueError, r"missing .* site\(s\) 4"),
        ({"weights": np.zeros(6)}, ValueError, "0 at every site"),
        ({"weights": {0: 1.0}}, ValueError, "lack 1, 2, 3, 4, 5"),
        ({"weights": {}}, ValueError, "weights are empty"),
        ({"weights": pd.Series([1, 2], [0, 0])}, ValueError, "repeat the site id"),
        ({"weights": "rain"}, ValueError, "neither a covariate nor a driver with one value"),
        ({"weights": list("abcdef")}, TypeError, "weights must be numbers"),
        ({"by": "region"}, ValueError, "no group of the data. Choose from 'site'"),
        ({"by": np.arange(6)}, TypeError, "data.replace"),
        ({"over": "decade"}, ValueError, "over must be"),
        ({"relative": True}, ValueError, "needs against="),
        ({"against": {}}, TypeError, "against must be an hvi.SiteData"),
        ({"against": buckets.sites(4)[0]}, ValueError, r"against lacks the site\(s\) 4, 5"),
        ({"data": with_a_gap().subset([0]), "over": "year"}, ValueError, "needs dates"),
        ({"data": buckets.sites(lengths=[9] * 6)[0]}, ValueError, "No site has a row"),
        ({"n_sample_pred": 0}, ValueError, "n_sample_pred must be"),
    ],
)
def test_bad_input_is_explained(bucket, arguments, error, text):
    with pytest.raises(error, match=text):
        aggregate(bucket, **{"quantity": "flow"} | arguments)


def test_periods_need_one_dated_series(decay_fit, line_fit):
    def both(y, theta, x):
        return y["pool"].sum() + y["flux"].sum()

    data = decay_data().subset([1, 2])
    with pytest.raises(ValueError, match="'total' is one number a site"):
        aggregate(decay_fit, data, "total", over="week", sites="fitted")
    with pytest.raises(ValueError, match="whose lengths differ"):
        aggregate(decay_fit, data, both, over="week", sites="fitted")
    dates = buckets.FIRST_DAY + np.arange(6)
    dates[2] = np.datetime64("NaT")
    with pytest.warns(hvi.DataWarning):
        undated = line_data(obs_labels=dates)
    with pytest.raises(ValueError, match="rows without a date"):
        aggregate(line_fit, undated, over="week", sites="fitted")
