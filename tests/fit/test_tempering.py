"""Likelihood weights, and the warning of residuals that are not independent."""

import functools
import warnings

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
        fit = hvi.solve(problem(train_data=series(0.8)), SOLVER, key=0)
    (finding,) = hvi.check(0, fit).findings
    assert finding.remedy.startswith("Give the problem likelihood_weight")
    modelled = {
        "py": hvi.ar1_likelihood("rho"),
        "theta_P": {"c": 0.0, "rho": 0.5},
        "priors": problem().priors | {"rho": dist.Beta(2.0, 2.0)},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hvi.solve(problem(train_data=series(0.2)), SOLVER, key=0)
        hvi.solve(problem(train_data=series(0.8), likelihood_weight=0.1), SOLVER, key=0)
        fit = hvi.solve(problem(train_data=series(0.8), **modelled), SOLVER, key=0)
    assert fit.theta_P["rho"] == pytest.approx(0.8, abs=0.02)


def test_rounding_gives_a_centred_pair_no_variance_and_no_further_lags():
    scores, first = np.zeros((9, 1, 50)), np.random.default_rng(0).normal(size=50)
    scores[:2, 0] = first, -first
    variance, lags = internals.long_run_variance(scores)
    assert not variance.any() and set(lags) == {3}
