"""Whole fits of series whose errors last: sums, forecasts, gaps, and what is kept.

Each site has y = a x + error. The errors are AR(1) with an sd of 1, and sites share half of their
variance. The likelihood takes them to be independent.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal
from support import internals

import hvi

SOLVER = hvi.HybridPosteriorSolver()
N_SITE, N_FITTED, N_DAY, RHO = 24, 730, 1460, 0.8
DATES = np.arange("2001", "2005", dtype="M8[D]")[:N_DAY]
FITTED, LATER = slice(N_FITTED), slice(N_FITTED, None)
GAP = slice(300, 330)
MODEL = hvi.StepModel(lambda theta, state, x: (state, theta["a"] * x["x"]), lambda theta, x: 0.0)


@functools.cache
def study(rho=RHO, shared=0.5):
    rng = np.random.default_rng(0)
    x = 10 - 5 * np.cos(2 * np.pi * np.arange(N_DAY) / 365) + rng.normal(size=(N_SITE, N_DAY))
    shocks = rng.normal(size=(N_SITE + 1, N_DAY + 50))
    errors = signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], shocks)[:, 50:]
    errors = np.sqrt(1 - shared) * errors[1:] + np.sqrt(shared) * errors[0]
    return x, rng.lognormal(0, 0.2, (N_SITE, 1)) * x + errors


def sites(rows, observed=True, **kind):
    x, y = study(**kind)
    y_o = y[:, rows] if observed else None
    return hvi.SiteData(None, {"x": x[:, rows]}, y_o, y_sd=1.0, obs_labels=DATES[rows])


def training(**kind):
    """Every other site has a gap, and the last has no observation at all."""
    data = sites(FITTED, **kind)
    y_o = np.array(data.y_o)
    y_o[::2, GAP] = np.nan
    y_o[-1] = np.nan
    return data.replace(y_o=y_o)


@functools.cache
def problem():
    priors = {"a": dist.LogNormal(0.0, 0.5)}
    return hvi.HybridProblem(f=MODEL, train_data=training(), theta_M={"a": 1.0}, priors=priors)


@pytest.fixture(scope="module")
def fit():
    return hvi.solve(problem(), SOLVER, key=0)


def replicates(prob, data, **options):
    options = {"sites": "fitted", "noise": True} | options
    return np.asarray(hvi.predict_hvi(1, prob, data, **options).y_rep)


def sd_of_a_sum(n_row):
    lags = np.abs(np.arange(n_row)[:, None] - np.arange(n_row))
    return np.sqrt(np.sum(RHO**lags))


def test_a_fit_compiles_its_gradient_and_its_residuals_once(compilations):
    priors = {"a": dist.LogNormal(0.0, 0.5)}
    prob = hvi.HybridProblem(f=MODEL, train_data=training(), theta_M={"a": 1.0}, priors=priors)
    with compilations() as seen:
        fit = hvi.solve(prob, SOLVER, key=0)
    assert np.median(fit.probo.state.likelihood_weights) < 0.5
    assert seen.count("jit(_gradients)") in (1, 2)  # lowered, and compiled unless it is cached
    assert seen.count("jit(_at_points)") in (1, 2)


def test_days_and_months_are_held_as_often_as_is_said(fit):
    pred = hvi.predict_hvi(1, fit, sites(LATER), sites="fitted", noise=True)
    for over in None, "week", "month":
        coverage = hvi.score_prediction(pred, sites(LATER), over=over).coverage
        assert 0.85 < coverage < 0.96
    errors = (np.asarray(pred.y_rep) - np.asarray(pred.y))[:, :-1]
    assert errors[..., :30].sum(axis=-1).std() == pytest.approx(sd_of_a_sum(30), rel=0.2)
    between_sites = np.corrcoef(errors.swapaxes(0, 1).reshape(N_SITE - 1, -1))
    assert np.median(between_sites) == pytest.approx(0.5, abs=0.12)
    assert hvi.check(0, fit).ok


def test_without_learned_errors_months_are_missed_and_check_says_so(fit):
    plain = fit.probo.replace(model_error=None)
    assert hvi.score(1, plain, sites(LATER), sites="fitted", over="month").coverage < 0.7
    (finding,) = hvi.check(0, plain).findings
    assert finding.name == "totals" and 'model_error="auto"' in finding.remedy


def test_right_errors_change_nothing():
    prob = problem().replace(train_data=training(rho=0.0, shared=0.0))
    by_default = hvi.solve(prob, SOLVER, key=0)
    plain = hvi.solve(prob.replace(likelihood_weight=1, model_error=None), SOLVER, key=0)
    assert_array_equal(by_default.probo.state.likelihood_weights, 1)
    assert not by_default.probo.state.model_error
    assert_allclose(*(replicates(one, None) for one in (by_default, plain)), atol=1e-4)


def test_replicates_do_not_depend_on_chunks_devices_or_observations(fit):
    data = sites(slice(N_FITTED, N_FITTED + 40))
    whole = replicates(fit, data, n_sample_pred=8)
    others = (
        replicates(fit, data, n_sample_pred=8, chunk_size=5),
        replicates(fit, data.replace(y_o=None), n_sample_pred=8),
        *(
            replicates(
                fit,
                data,
                n_sample_pred=8,
                gdevs=hvi.GDevs(hvi.identity, hvi.device_mesh(split=split)),
            )
            for split in ("sites", "particles")
        ),
    )
    for other in others:
        assert_allclose(other, whole, atol=1e-3)
    one = replicates(fit, data, n_sample_pred=1, i_sites=[3])
    assert_allclose(one, whole[:1, 3:4], atol=1e-3)
    summary = hvi.predict_summary(1, fit, data, sites="fitted", noise=True, n_sample_pred=8)
    assert_allclose(summary.y_rep.sel(stat="mean"), whole.mean(axis=0), atol=1e-3)


def test_a_map_has_the_errors_too(fit, tmp_path):
    x = study()[0][:6, :30].reshape(2, 3, 30)
    raster = xr.Dataset({"x": (("north", "east", "time"), x)}, {"time": DATES[:30]})
    names = {"covariates": [], "drivers": ["x"], "observed": None}
    cells = hvi.SiteData.from_xarray(raster, site=("north", "east"), **names)
    path = hvi.predict_map(1, fit, cells, tmp_path / "map.nc", outputs=None, noise=True)
    expected = replicates(fit, cells, sites="new").std(axis=0)
    assert_allclose(xr.load_dataset(path)["y_rep_sd"].values.reshape(30, 6).T, expected, rtol=1e-3)


def test_errors_follow_the_dates_and_not_the_rows(fit):
    rows = N_FITTED + np.array([400, 0, 200, 1])
    with pytest.warns(hvi.DataWarning, match="out of order"):
        data = sites(rows)
    pred = hvi.predict_hvi(1, fit, data, sites="fitted", noise=True)
    errors = (np.asarray(pred.y_rep) - np.asarray(pred.y)).reshape(-1, 4)
    correlations = np.corrcoef(errors.T)
    assert correlations[1, 3] == pytest.approx(RHO, abs=0.1)
    assert abs(correlations[0, 1]) < 0.15


def test_forecasts_carry_on_from_the_last_observations(fit):
    y = study()[1]
    pred = hvi.predict_hvi(1, fit)
    misses = []
    for day in range(N_FITTED, N_FITTED + 40):
        pred = hvi.predict_hvi(1, fit, sites(slice(day, day + 1)), start=pred, noise=True)
        drawn = np.asarray(pred.y_rep)[:, :-1, 0]
        misses.append((drawn.mean(axis=0) - y[:-1, day], drawn.std(axis=0)))
    errors, sds = np.swapaxes(misses, 0, 1)
    assert_allclose([errors.std(), sds.mean()], np.sqrt(1 - RHO**2), rtol=0.15)


def test_a_run_in_two_parts_has_errors_that_join(fit):
    first, second = (sites(slice(k, k + 20), observed=False) for k in (N_FITTED, N_FITTED + 20))
    before = hvi.predict_hvi(1, fit, first, sites="fitted", noise=True)
    after = hvi.predict_hvi(1, fit, second, start=before, noise=True)
    errors = [np.asarray(one.y_rep) - np.asarray(one.y) for one in (before, after)]
    across = np.corrcoef(errors[0][..., -1].ravel(), errors[1][..., 0].ravel())[0, 1]
    assert across == pytest.approx(RHO, abs=0.1)


def test_gaps_are_filled_from_both_sides(fit):
    y_o = problem().train_data.y_o
    pred = hvi.fill_gaps(2, fit)
    filled = np.asarray(pred.y_rep)
    seen = ~np.isnan(y_o)
    assert_allclose(filled[:, seen], np.broadcast_to(y_o[seen], (200, seen.sum())), rtol=1e-6)
    in_gap = filled[:, :-1:2, GAP]
    sds = in_gap.std(axis=0).mean(axis=0)
    assert_allclose(sds[[0, 15, -1]], [np.sqrt(1 - RHO**2), 1, np.sqrt(1 - RHO**2)], rtol=0.2)
    misses = (in_gap.mean(axis=0) - study()[1][:-1:2, GAP]) / sds
    assert np.sqrt(np.mean(misses**2)) == pytest.approx(1, abs=0.3)
    assert np.isfinite(filled[:, -1]).all()


def test_gaps_of_new_sites_are_filled_under_their_own_parameters(fit):
    x, y = (a[:2, LATER] for a in study())
    y = y + 0.4 * x
    gappy = np.where(np.arange(y.shape[1]) % 100 < 30, np.nan, y)
    data = hvi.SiteData(None, {"x": x}, gappy, y_sd=1.0, obs_labels=DATES[LATER], site_ids=[90, 91])
    sums = np.asarray(hvi.fill_gaps(2, fit, data).y_rep).sum(axis=-1)
    assert np.all(np.abs(sums.mean(axis=0) - y.sum(axis=1)) < 3 * sums.std(axis=0))
    assert np.all(sums.std(axis=0) < 1.5 * sd_of_a_sum(240))


def test_the_errors_are_saved_and_stay_with_their_sites(fit, tmp_path):
    data = sites(slice(N_FITTED, N_FITTED + 40))
    expected = replicates(fit, data, n_sample_pred=8)
    hvi.save(tmp_path / "fit.hvi", fit, data=False)
    loaded = hvi.load(tmp_path / "fit.hvi", f=MODEL)
    assert_array_equal(replicates(loaded, data, n_sample_pred=8), expected)
    fewer = fit.probo.replace(train_data=problem().train_data.subset([5, 2]))
    assert_allclose(
        replicates(fewer, data.subset([2]), n_sample_pred=8), expected[:, 2:3], atol=1e-3
    )
    assert not fit.probo.replace(py=hvi.skewed_likelihood("a")).state.model_error


@pytest.mark.slow
def test_correlated_counts_draw_as_before_and_check_says_so():
    x, y = (a[:, FITTED] for a in study())
    counts = np.random.default_rng(1).poisson(3 * np.maximum(y, 0.1) ** 2 / 10)
    prob = hvi.HybridProblem(
        f=lambda theta, x: 0.3 * (theta["a"] * x["x"]) ** 2,
        train_data=hvi.SiteData(None, {"x": x}, counts),
        theta_M={"a": 1.0},
        priors=problem().priors,
        py=hvi.Likelihood(lambda y, y_unc, theta: dist.Poisson(y)),
    )
    fit = hvi.solve(prob, SOLVER, key=0)
    assert not fit.probo.state.model_error
    assert np.median(fit.probo.state.likelihood_weights) < 0.3
    filled = np.asarray(hvi.fill_gaps(0, fit, n_sample_pred=4).y_rep)
    assert_array_equal(filled, np.broadcast_to(counts, filled.shape))
    assert "autocorrelation" in [one.name for one in hvi.check(0, fit).findings]


def test_a_stream_that_runs_dry_stays_at_or_above_zero_and_a_stock_keeps_its_weight():
    x, y = (a[:, FITTED] for a in study())
    flow = np.maximum(y - 6, 0)
    prob = hvi.HybridProblem(
        f=lambda theta, x: {
            "flow": jax.nn.softplus(theta["a"] * x["x"] - 6),
            "stock": jnp.atleast_1d(theta["a"]),
        },
        train_data=hvi.SiteData(
            None, {"x": x}, {"flow": flow, "stock": (y / x).mean(1, keepdims=True)}, y_sd=0.1
        ),
        theta_M={"a": 1.0},
        theta_P={"sd": 1.0},
        priors=problem().priors | {"sd": dist.LogNormal(0.0, 1.0)},
        py={"flow": hvi.skewed_likelihood("sd", growth=0), "stock": hvi.neg_logden_indep_normal},
    )
    fit = hvi.solve(prob, SOLVER, key=0)
    weights = fit.probo.state.likelihood_weights
    assert np.median(weights["flow"]) < 0.3 and np.all(weights["stock"] == 1)
    assert list(fit.probo.state.model_error) == ["flow"]
    drawn = np.asarray(hvi.predict_hvi(0, fit, noise=True, n_sample_pred=50).y_rep["flow"])
    assert drawn.min() == 0
    assert np.mean(drawn == 0) == pytest.approx(np.mean(flow == 0), abs=0.03)


def test_the_last_year_of_each_site_is_one_fold():
    y_o = np.array(sites(slice(None)).y_o[:3])
    y_o[1, 800:] = np.nan
    y_o[2] = np.nan
    data = sites(slice(None)).subset([0, 1, 2]).replace(y_o=y_o)
    [(train, test)] = hvi.k_fold(data, periods="last year")
    years = DATES.astype("M8[Y]").astype(int) + 1970
    expected = np.array([years == 2004, years == 2003, years == 0]) & ~np.isnan(y_o)
    assert_array_equal(~np.isnan(test.y_o), expected)
    assert_array_equal(~np.isnan(train.y_o), ~expected & ~np.isnan(y_o))
    with pytest.raises(ValueError, match="needs dates"):
        hvi.k_fold(data.replace(obs_labels=None), periods="last year")


@pytest.mark.slow
def test_cross_validation_scores_the_last_year_by_months():
    result = hvi.cross_validate(problem(), key=0, periods="last year", over="month", how="mean")
    assert result.pooled.n == 12 * (N_SITE - 1)
    assert 0.8 < result.pooled.coverage < 0.98
    undated = problem().replace(train_data=problem().train_data.replace(obs_labels=None))
    with pytest.raises(ValueError, match="needs dates"):
        hvi.cross_validate(undated, key=0, over="month")


@pytest.mark.parametrize(
    ("over", "rule", "how"),
    [("week", "W-SUN", "sum"), ("month", "M", "max"), ("year", "Y", "mean")],
)
def test_periods_are_the_calendars_and_count_only_observed_rows(fit, over, rule, how):
    pd = pytest.importorskip("pandas")
    data = problem().train_data
    pred = hvi.predict_point_hvi(fit)
    rows = pd.DataFrame({"y_o": np.ravel(data.y_o), "y": np.ravel(pred.y)})
    rows["site"] = np.arange(N_SITE).repeat(N_FITTED)
    rows["period"] = pd.to_datetime(np.tile(DATES[FITTED], N_SITE)).to_period(rule)
    totals = rows.dropna().groupby(["site", "period"]).agg(how)
    scores = hvi.score_prediction(pred, data, over=over, how=how)
    assert scores.n == len(totals)
    assert scores.rmse == pytest.approx(np.sqrt(np.mean((totals.y - totals.y_o) ** 2)), rel=1e-3)


def test_wrong_periods_are_refused_with_the_remedy(fit):
    data = problem().train_data
    summary = hvi.predict_summary(0, fit, n_sample_pred=4)
    with pytest.raises(ValueError, match="needs draws"):
        hvi.score_prediction(summary, data, over=10)
    with pytest.raises(ValueError, match='"week", "month", "year" or a number'):
        hvi.score(0, fit, over="day")
    with pytest.raises(ValueError, match="how"):
        hvi.score(0, fit, over=10, how="median")
    with pytest.raises(ValueError, match='"auto" or None'):
        problem().replace(model_error=True)


@pytest.mark.slow
def test_the_errors_take_a_gpus_ways(fit, monkeypatch):
    data = sites(slice(N_FITTED, N_FITTED + 60))
    expected = replicates(fit, data, n_sample_pred=8)
    gpu = internals.pretend_gpu(monkeypatch, free_bytes=1 << 30)
    options = {"sites": "fitted", "noise": True, "n_sample_pred": 8, "gdevs": hvi.GDevs(gpu, gpu)}
    y_rep = hvi.predict_hvi(1, fit, data, **options).y_rep
    assert y_rep.data.devices() == {gpu}
    assert_allclose(y_rep, expected, atol=1e-3)


@pytest.mark.slow
def test_in_float64_with_ragged_dates(x64):
    """Each site has a record of its own length, which begins on its own date."""
    x, y = (a[:, :300] for a in study())
    is_there = np.arange(300) < np.linspace(150, 300, N_SITE)[:, None]
    dates = np.where(
        is_there,
        DATES[:300] + np.arange(N_SITE)[:, None].astype("m8[D]"),
        np.datetime64("NaT", "D"),
    )
    x, y = (np.where(is_there, a, np.nan) for a in (x, y))
    data = hvi.SiteData(None, {"x": x}, y, y_sd=1.0, obs_labels=dates)
    fit = hvi.solve(problem().replace(train_data=data, dtype="float64"), SOLVER, key=0)
    pred = hvi.predict_hvi(0, fit, noise=True)
    assert pred.y_rep.data.dtype == np.float64
    assert_array_equal(np.isfinite(np.asarray(pred.y_rep)).all(axis=0), is_there)
    assert 0.85 < hvi.score_prediction(pred, data, over="week").coverage < 0.97

    ends = np.take_along_axis(dates, is_there.sum(axis=1)[:, None] - 1, axis=1)
    following = hvi.SiteData(
        None, {"x": np.ones((N_SITE, 1))}, y_sd=1.0, obs_labels=ends + np.timedelta64(1, "D")
    )
    forecast = hvi.predict_hvi(0, fit, following, start=pred, noise=True)
    errors = (np.asarray(forecast.y_rep) - np.asarray(forecast.y)).mean(axis=0)[:, 0]
    last = (y - np.asarray(pred.y).mean(axis=0))[np.arange(N_SITE), is_there.sum(axis=1) - 1]
    assert np.corrcoef(errors, last)[0, 1] > 0.9
