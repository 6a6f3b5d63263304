"""Likelihood weights, and the warning of residuals that are not independent."""

import functools
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import signal
from support import internals
from support.common import quietly
from support.hierarchy import NOISE, SOLVER, problem

import hvi

N_SITE, N_OBS = 24, 400
LEVELS = np.random.default_rng(1).normal(size=(N_SITE, 1))


@functools.cache
def series(*rhos):
    """Sites with AR(1) errors, whose correlations take turns."""
    rng, errors = np.random.default_rng(0), []
    for rho in np.resize(rhos, N_SITE):
        shocks = NOISE * np.sqrt(1 - rho**2) * rng.normal(size=2 * N_OBS)
        errors.append(signal.lfilter([1], [1, -rho], shocks)[N_OBS:])
    t = np.linspace(-1, 1, N_OBS)[None]
    return hvi.SiteData(None, {"t": t}, LEVELS - t + np.array(errors), y_sd=NOISE)


def test_each_site_gets_the_weight_of_its_own_correlation():
    prob = problem(train_data=series(0.0, 0.8), likelihood_weight="auto")
    fit = quietly(hvi.solve, prob, SOLVER, key=0)
    weights = fit.probo.state.likelihood_weights
    assert np.median(weights[::2]) > 0.7 and np.median(weights[1::2]) == pytest.approx(
        1 / 9, rel=0.3
    )
    a = np.asarray(hvi.sample_posterior(0, fit).theta_M)[..., 0]
    assert 0.7 < np.std((a.mean(axis=0) - LEVELS[:, 0]) / a.std(axis=0)) < 1.4


def test_the_weights_cover_a_global_that_the_errors_hit_harder_than_the_sites():
    """The global is a level, which slow errors shift. Each site has the slope of a rough driver."""
    t = np.random.default_rng(2).normal(size=(N_SITE, N_OBS))
    errors = series(0.8).y_o - LEVELS + series(0.8).xP["t"]
    data = hvi.SiteData(None, {"t": t}, LEVELS * t + errors, y_sd=NOISE)
    prob = problem(train_data=data, f=lambda theta, x: theta["c"] + theta["a"] * x["t"])
    level = np.asarray(hvi.sample_posterior(0, hvi.solve(prob, SOLVER, key=0)).theta_P)
    assert level.std() == pytest.approx(NOISE * np.sqrt(9 / t.size), rel=0.25)


def test_one_site_with_slow_errors_leaves_the_others_their_full_weight():
    fit = hvi.solve(problem(train_data=series(0.9, *[0.0] * 23)), SOLVER, key=0)
    weights = fit.probo.state.likelihood_weights
    assert weights[0] < 0.15 and np.all(weights[1:] == 1)


def test_a_site_that_starts_in_a_wrong_mode_keeps_its_weight_and_leaves_it():
    t = np.linspace(0, 20, 60)[None]
    rng = np.random.default_rng(3)
    arrivals = rng.uniform(3, 17, (N_SITE, 1))
    y = rng.normal(np.exp(-2 * (t - arrivals) ** 2), 0.03)
    prob = hvi.HybridProblem(
        f=lambda theta, x: jnp.exp(-2 * (x["t"] - theta["arrival"]) ** 2),
        train_data=hvi.SiteData(None, {"t": t}, y, y_sd=0.03),
        theta_M={"arrival": 10.0},
        priors={"arrival": dist.Normal(10.0, 5.0)},
    )
    fit = hvi.solve(prob, SOLVER, key=0)
    assert np.all(fit.probo.state.likelihood_weights == 1)
    assert np.abs(np.asarray(hvi.predict_point_hvi(fit).theta_M) - arrivals).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distribution", "draw"),
    [
        (lambda y, sd: dist.Poisson(y), lambda rng, y, sd: rng.poisson(y)),
        (
            lambda y, sd: dist.LogNormal(jnp.log(y), sd),
            lambda rng, y, sd: rng.lognormal(np.log(y), sd),
        ),
    ],
    ids=["counts", "noise by site"],
)
def test_many_short_series_with_a_right_likelihood_are_left_alone(distribution, draw):
    rng = np.random.default_rng(1)
    x = rng.gamma(2, 1, (800, 20))
    a, k, sd = rng.lognormal([[[0]], [[0]], [[-1.5]]], 0.3, (3, len(x), 1))
    prob = hvi.HybridProblem(
        f=lambda theta, x: theta["a"] * x["x"] / (theta["k"] + x["x"]),
        train_data=hvi.SiteData(None, {"x": x}, draw(rng, a * x / (k + x), sd)),
        theta_M={"a": 1.0, "k": 1.0, "sd": 0.3},
        priors=dict.fromkeys(("a", "k", "sd"), dist.LogNormal(0.0, 1.0)),
        py=hvi.Likelihood(lambda y, y_unc, theta: distribution(y, theta["sd"])),
    )
    state = hvi.solve(prob, SOLVER, key=0).probo.state
    assert np.all(state.likelihood_weights == 1) and not state.model_error


def test_a_brief_fit_by_gradients_has_no_pilot_by_default():
    prob = problem(train_data=series(0.8), approx=hvi.MeanHVIApproximation(), g=None)
    state = quietly(hvi.solve, prob, SOLVER, key=0, epochs=2).probo.state
    assert np.all(state.likelihood_weights == 1)


def test_a_point_fit_has_weights_of_one_by_default():
    fitted = hvi.solve(problem(train_data=series(0.8), approx=None), SOLVER, key=0)
    assert np.all(fitted.probo.state.likelihood_weights < 0.3)
    state = quietly(hvi.solve, fitted, hvi.HybridPointSolver(), key=0, epochs=2).probo.state
    assert np.all(state.likelihood_weights == 1) and not state.model_error


def test_compare_does_not_reward_a_worse_model_for_its_lower_weights():
    right = problem(train_data=series(0.0))
    level = right.replace(f=lambda theta, x: theta["a"] + 0 * theta["c"] * x["t"])
    fits = {"right": hvi.solve(right, SOLVER, key=0), "level": hvi.solve(level, SOLVER, key=0)}
    assert np.all(fits["level"].probo.state.likelihood_weights < 0.1)
    table = quietly(hvi.compare, 0, fits, n_sample=200)
    lost = N_SITE * np.sum(series(0.0).xP["t"] ** 2) / (2 * NOISE**2)
    assert table.elpd_diff["level"] == pytest.approx(-lost, rel=0.05)


@pytest.mark.slow
def test_a_fit_by_gradients_takes_its_weights_from_a_pilot():
    data = series(0.0, 0.8).replace(xM=LEVELS)
    prob = problem(
        train_data=data, likelihood_weight="auto", approx=hvi.MeanHVIApproximation(), g=None
    )
    weights = quietly(hvi.solve, prob, SOLVER, key=0, epochs=1).probo.state.likelihood_weights
    assert np.median(weights[::2]) > 0.7
    assert np.median(weights[1::2]) == pytest.approx(1 / 9, rel=0.3)


def test_correlated_residuals_are_warned_of_unless_the_fit_allows_for_them():
    with pytest.warns(hvi.AutocorrelationWarning, match=r"of 0\.7.*likelihood_weight.*ar1_likel"):
        fit = hvi.solve(problem(train_data=series(0.8), likelihood_weight=1), SOLVER, key=0)
    (finding,) = hvi.check(0, fit).findings
    assert finding.remedy.startswith("Give the problem likelihood_weight")
    modelled = {
        "py": hvi.ar1_likelihood("rho"),
        "theta_P": {"c": 0.0, "rho": 0.5},
        "priors": problem().priors | {"rho": dist.Beta(2.0, 2.0)},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hvi.solve(problem(train_data=series(0.2), likelihood_weight=1), SOLVER, key=0)
        hvi.solve(problem(train_data=series(0.8), likelihood_weight=0.1), SOLVER, key=0)
        hvi.solve(problem(train_data=series(0.8)), SOLVER, key=0)
        fit = hvi.solve(problem(train_data=series(0.8), **modelled), SOLVER, key=0)
    assert fit.theta_P["rho"] == pytest.approx(0.8, abs=0.02)


def test_rounding_gives_a_centred_pair_no_variance_and_no_further_lags():
    scores, first = np.zeros((50, 9, 1)), np.random.default_rng(0).normal(size=50)
    scores[:, :2, 0] = np.transpose([first, -first])
    variance, lags = internals.long_run_variance(scores)
    assert not variance.any() and set(lags) == {3}
