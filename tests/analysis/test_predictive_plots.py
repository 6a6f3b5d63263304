"""plot_predictive, against NumPy's quantiles and those of known distributions."""

import io

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import buckets
from support.analysis_models import SD, T, line_data, line_problem
from support.common import quietly
from support.internals import patch

import hvi

pyplot = pytest.importorskip("matplotlib.pyplot")
SHARES = [0.05, 0.5, 0.95]


@pytest.fixture(autouse=True)
def closing():
    yield
    pyplot.close("all")


def lines(ax, start="observed"):
    return [line for line in ax.lines if line.get_label().startswith(start)]


def observed(ax):
    return np.array([line.get_ydata() for line in lines(ax)])


def bands(ax):
    """(quantile, end, bin)"""
    found = []
    for collection in ax.collections:
        x, y = collection.get_paths()[0].vertices.T
        found.append([[end(y[x == at]) for at in np.unique(x)] for end in (min, max)])
    return np.array(found)


def n_outside(ax):
    return sum(len(line.get_xdata()) for line in lines(ax, "outside"))


def test_before_a_fit_the_bands_are_the_priors():
    """The level is N(0, 3) and the slope 0 at t = 0, so each quantile of 60 sites is known."""
    (ax,) = hvi.plot_predictive(0, line_problem(), "t", n_sample_pred=1000).axes
    assert ax.get_title("left") == "prior predictive check" and ax.get_xlabel() == "t"
    assert_allclose(lines(ax)[0].get_xdata(), T)
    assert_allclose(observed(ax), np.quantile(line_data().y_o, SHARES, axis=0))
    sd_of_a_median = np.hypot(3, SD) * np.sqrt(np.pi / 2 / 60)
    assert_allclose(bands(ax)[1, :, 0], stats.norm.interval(0.95, 0, sd_of_a_median), rtol=0.12)


@pytest.mark.parametrize("sites", [None, "fitted"])
def test_after_a_fit_they_are_those_of_its_replicates(line_fit, sites, monkeypatch):
    y_rep = hvi.predict_hvi(0, line_fit, sites=sites or "new", noise=True, n_sample_pred=79).y_rep
    rising = np.sort(np.quantile(np.asarray(y_rep), SHARES, axis=1), axis=1)
    patch(monkeypatch, "PREDICTED_BYTES", 50_000)
    (ax,) = hvi.plot_predictive(0, line_fit, sites=sites, n_sample_pred=79).axes
    assert ax.get_title("left") == "visual predictive check" and ax.get_xlabel() == "row"
    assert_allclose(bands(ax), rising[:, [1, -2]], atol=1e-5)
    assert n_outside(ax) <= 2


def test_a_misfit_is_marked(line_fit):
    bent = line_data(y_o=line_data().y_o + 4 * (T > 0.5))
    (ax,) = hvi.plot_predictive(0, line_fit, "t", data=bent).axes
    assert n_outside(ax) >= 9 and np.mean(lines(ax, "outside")[0].get_xdata() > 0.5) > 0.8


def test_the_simulated_sets_have_the_gaps_of_the_data(line_fit):
    """Sites with a low covariate drop out, which moves the quantiles of both alike."""
    data = line_data()
    y_o = np.where((data.xM[:, :1] < 0) & (T > 0.5), np.nan, data.y_o)
    (ax,) = hvi.plot_predictive(0, line_fit, "t", data=data.replace(y_o=y_o)).axes
    assert_allclose(observed(ax), np.nanquantile(y_o, SHARES, axis=0))
    assert n_outside(ax) <= 2
    (ax,) = hvi.plot_predictive(0, line_fit, "x0").axes
    assert np.corrcoef(lines(ax)[1].get_xdata(), bands(ax)[1, 0])[0, 1] > 0.9


@pytest.mark.parametrize("n_site", [14, 60])
def test_samples_at_about_one_time_stay_together(line_fit, n_site):
    t = T + np.random.default_rng(0).uniform(-0.02, 0.02, (n_site, 6))
    data = line_data(n_site, xP={"t": t})
    (ax,) = hvi.plot_predictive(0, line_fit, "t", data=data).axes
    assert_allclose(observed(ax), np.quantile(data.y_o, SHARES, axis=0))


def test_dates_ragged_sites_the_warm_up_and_a_gap():
    data = buckets.sites(lengths=[131, 131, 90, 131, 59, 131])[0]
    flow = np.array(data.y_o["flow"])
    flow[:, 60:80] = np.nan
    prob = buckets.shared_problem()
    (ax,) = hvi.plot_predictive(0, prob, data=data.replace(y_o={"flow": flow})).axes
    before, after = (line.get_xdata() for line in lines(ax, "observed median"))
    days = [(a - buckets.FIRST_DAY) // np.timedelta64(1, "D") for a in (before, after)]
    assert days[0].min() >= 20 and days[0].max() < 60 and days[1].min() >= 80
    dots = lines(ax, "observations")[0].get_ydata()
    assert_array_equal(np.sort(dots), np.sort(flow[:, 20:][~np.isnan(flow[:, 20:])]))


def test_each_stream_has_a_panel_and_its_own_axis(decay_fit):
    pool, flux = hvi.plot_predictive(0, decay_fit, "day", streams=["pool", "flux"]).axes
    assert lines(pool)[0].get_xdata()[0] == np.datetime64("2024-05-01")
    assert (pool.get_xlabel(), flux.get_xlabel(), flux.get_ylabel()) == ("day", "row", "flux")
    with pytest.raises(ValueError, match=r"'day' has the shape \(5,\).* have 3 rows"):
        hvi.plot_predictive(0, decay_fit, "day", streams="flux")


def counting_problem():
    rng = np.random.default_rng(0)
    y_o = {"$n^$": rng.poisson(3, (40, 6)), "seen": rng.random((40, 6)) < 0.3}
    return hvi.HybridProblem(
        f=lambda theta, x: {"$n^$": theta["rate"] + 0 * x["$t_$"], "seen": 0.3 + 0 * x["$t_$"]},
        train_data=hvi.SiteData(None, {"$t_$": T[None]}, {k: 1.0 * a for k, a in y_o.items()}),
        theta_M={"rate": 3.0},
        priors={"rate": dist.LogNormal(1.0, 4.0)},
        py={
            "$n^$": hvi.Likelihood(lambda y, y_unc, theta: dist.Poisson(y)),
            "seen": hvi.Likelihood(lambda y, y_unc, theta: dist.Bernoulli(y)),
        },
        approx=hvi.MeanHVIApproximation(),
    )


def test_counts_yes_or_no_and_names_with_dollars():
    prob = counting_problem()
    figure = hvi.plot_predictive(0, prob, "$t_$", n_sample_pred=1000)
    figure.savefig(io.BytesIO())
    counts, seen = figure.axes
    assert counts.get_yscale() == "symlog" and seen.get_yscale() == "linear"
    assert_allclose(observed(seen)[0], prob.train_data.y_o["seen"].mean(axis=0))
    wanted = np.array(stats.binom.interval(0.95, 40, 0.3)) / 40
    assert_allclose(bands(seen)[0].mean(axis=1), wanted, atol=0.026)


def test_many_sites_are_sampled(line_fit, monkeypatch):
    patch(monkeypatch, "MOST_SIMULATED_SITES", 40)
    (ax,) = hvi.plot_predictive(0, line_fit).axes
    assert ax.get_title("left").endswith("40 of 60 sites")
    assert len(lines(ax, "observations")[0].get_xdata()) == 40 * len(T)


def test_one_site_is_simulated_from_its_own_posterior():
    prob = line_problem(train_data=line_data(1), approx=hvi.SiteEffectsApproximation())
    (ax,) = hvi.plot_predictive(0, hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)).axes
    assert np.diff(bands(ax), axis=1).max() < 6 * SD


def test_simulations_that_fail_are_named_and_left_out():
    prob = line_problem(f=lambda theta, x: jnp.sqrt(theta["a"] + 1) + theta["b"] * x["t"])
    with pytest.warns(hvi.NonFiniteWarning, match=r"3\d\S*% of the simulated values of 'y'"):
        (ax,) = hvi.plot_predictive(0, prob).axes
    assert np.isfinite(bands(ax)).all()


def test_bad_input_is_explained(line_fit):
    for x in "time", T:
        with pytest.raises(ValueError, match=r"x must name a driver or a covariate.* 't', 'x0'"):
            hvi.plot_predictive(0, line_fit, x)
    with pytest.raises(ValueError, match="streams must name some of 'y'"):
        hvi.plot_predictive(0, line_fit, streams="flow")
    with pytest.raises(ValueError, match="no observations"):
        hvi.plot_predictive(0, line_fit, data=line_data(y_o=None, y_sd=None))
    with pytest.raises(ValueError, match="needs a likelihood that can draw"):
        hvi.plot_predictive(0, line_problem(py=lambda y_o, y, y_unc: (y - y_o) ** 2))
    point = quietly(hvi.solve, line_problem(), hvi.HybridPointSolver(), key=0, epochs=1)
    with pytest.raises(ValueError, match="A point fit has no spread"):
        hvi.plot_predictive(0, point)
    assert not pyplot.get_fignums()
