"""A spatial field under the designs that plots are really laid out in."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy.spatial import distance

import hvi

pytestmark = pytest.mark.slow
OWN_SD, NOISE = 0.2, 0.2


def matern(places, others, length):
    z = np.sqrt(3) * distance.cdist(places, others) / length
    return (1 + z) * np.exp(-z)


def fitted(places, length, approx):
    """A fit to one observation at each place of a field with the sd 1; and those observations."""
    rng = np.random.default_rng(3)
    covariance = matern(places, places, length) + (OWN_SD**2 + NOISE**2) * np.eye(len(places))
    y = np.linalg.cholesky(covariance) @ rng.normal(size=len(places))
    coords = {"x": places[:, 0], "y": places[:, 1]}
    prob = hvi.HybridProblem(
        f=lambda theta, x: theta["level"] * np.ones(1),
        train_data=hvi.SiteData(None, {}, y[:, None], y_sd=NOISE, coords=coords),
        theta_M={"level": 0.0},
        priors={"level": dist.Normal(0, 1)},
        approx=approx,
    )
    return hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0), y


def test_between_tight_clusters_it_is_kriged_from_all_of_them():
    def known(value):
        return dist.LogNormal(np.log(value), 0.01)

    rng = np.random.default_rng(2)
    places = rng.normal(rng.uniform(0, 50, (10, 1, 2)), 0.03, (10, 14, 2)).reshape(-1, 2)
    field = hvi.Matern(sd_priors={"level": known(1)}, range_prior=known(15))
    approx = hvi.SiteEffectsApproximation(sd_priors={"level": known(OWN_SD)}, spatial=field)
    fit, y = fitted(places, 15, approx)

    new = rng.uniform(0, 50, (100, 2))
    cells = hvi.SiteData(None, {}, coords={"x": new[:, 0], "y": new[:, 1]}, site_ids=range(100))
    pred = hvi.sample_posterior(0, fit, cells, sites="new", n_sample_pred=2000)
    draws = np.asarray(pred.theta_M)[..., 0]
    towards = 1 + matern(new, places, 15)  # with the variance of the mean
    among = 1 + matern(places, places, 15) + (OWN_SD**2 + NOISE**2) * np.eye(len(places))
    weights = towards @ np.linalg.inv(among)
    sds = np.sqrt(2 + OWN_SD**2 - np.sum(weights * towards, axis=1))
    assert_allclose((draws.mean(axis=0) - weights @ y) / sds, 0, atol=0.6)
    assert_allclose(draws.std(axis=0), sds, rtol=0.2)


def test_areas_far_apart_hide_no_short_range():
    places = np.random.default_rng(2).uniform(0, 5, (120, 2))
    places[:, 1] += 4000 * (np.arange(120) % 3)
    fit = fitted(places, 1.5, hvi.SiteEffectsApproximation(spatial=hvi.Matern()))[0]
    low, high = np.quantile(np.asarray(hvi.sample_population(0, fit).spatial.range), [0.02, 0.98])
    assert low < 1.5 < high < 6
