"""Default fits against posteriors that are known exactly. No shared file is needed."""

import warnings

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from real_problems import linear
from support import internals

import hvi

N_SITE, SD = 103, 0.3
TIMES = np.linspace(0, 2, 6)
DESIGN_P, DESIGN_M = np.cos(2 * TIMES)[:, None], np.stack([np.ones(6), TIMES], axis=1)


def line(theta, x):
    return theta["wave"] * x["cosine"] + theta["level"] + theta["trend"] * x["time"]


def problem(xM, y, approx=None, **changes):
    drivers = {"time": TIMES[None], "cosine": DESIGN_P.T}
    return hvi.HybridProblem(
        f=line,
        train_data=hvi.SiteData(xM, drivers, y, y_sd=SD),
        theta_P={"wave": 0.0},
        theta_M={"level": 0.0, "trend": 0.0},
        priors=dict.fromkeys(("wave", "level", "trend"), dist.Normal(0.0, 1.0)),
        g=linear,
        approx=approx,
        **changes,
    )


def observe(rng, site_values):
    return 0.7 * DESIGN_P.T + site_values @ DESIGN_M.T + SD * rng.normal(size=(len(site_values), 6))


def exact_posterior(y):
    """The mean and covariance of (wave, level_1, trend_1, level_2, ...)."""
    design = np.hstack([np.tile(DESIGN_P, (len(y), 1)), np.kron(np.eye(len(y)), DESIGN_M)])
    covariance = np.linalg.inv(np.eye(design.shape[1]) + design.T @ design / SD**2)
    return covariance @ design.T @ y.ravel() / SD**2, covariance


def test_linear_gaussian():
    """With each site's least squares fit as its covariates, the family holds the posterior."""
    rng = np.random.default_rng(0)
    y = observe(rng, rng.normal(size=(N_SITE, 2)))
    mean, covariance = exact_posterior(y)
    sd = np.sqrt(np.diag(covariance))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fit = hvi.solve(
            problem(y @ DESIGN_M, y, hvi.MeanHVIApproximation(), n_batch=20),
            hvi.HybridPosteriorSolver(),
            key=1,
        )
    assert fit.info.converged
    pred = hvi.sample_posterior(0, fit.probo, n_sample_pred=20_000)
    draws = np.hstack([pred.theta_P, np.reshape(np.asarray(pred.theta_M), (20_000, -1))])
    assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=0.1)
    assert_allclose(draws.std(axis=0), sd, rtol=0.04)
    assert_allclose(np.corrcoef(draws.T), covariance / np.outer(sd, sd), atol=0.045)


@pytest.fixture(scope="module")
def mixed():
    rng = np.random.default_rng(1)
    xM = rng.normal(size=(N_SITE, 2))
    effects = rng.multivariate_normal([0, 0], [[0.25, 0.1], [0.1, 0.16]], N_SITE)
    return xM, observe(rng, xM @ np.array([[0.5, 0.0], [0.2, -0.4]]) + effects)


def test_site_effects_match_the_mixed_model(mixed):
    """In a balanced design, restricted maximum likelihood has a closed form."""
    xM, y = mixed
    within = np.eye(6) - DESIGN_M @ np.linalg.pinv(DESIGN_M)
    wave = np.linalg.pinv(within @ DESIGN_P) @ y.mean(axis=0)
    own = (y - wave * DESIGN_P.T) @ np.linalg.pinv(DESIGN_M).T
    noise = SD**2 * np.linalg.inv(DESIGN_M.T @ DESIGN_M)
    X = np.hstack([np.ones((N_SITE, 1)), xM])
    slopes = np.linalg.pinv(X) @ own
    total = (own - X @ slopes).T @ (own - X @ slopes) / (N_SITE - 3)
    omega = total - noise

    prob = problem(xM, y, approx=hvi.SiteEffectsApproximation())
    probo = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0).probo
    assert_allclose(hvi.site_effects_covariance(probo), omega, atol=0.012)
    shrunk = X @ slopes + (own - X @ slopes) @ np.linalg.inv(total) @ omega
    assert_allclose(hvi.predict_point_hvi(probo).theta_M, shrunk, atol=0.04)

    # The network's mean can stand in for the part of the wave that lies along the line.
    waves = np.asarray(hvi.sample_posterior(0, probo, i_sites=[0], n_sample_pred=20_000).theta_P)
    exact_sd = SD / np.sqrt(N_SITE) / np.linalg.norm(within @ DESIGN_P)
    assert_allclose(waves.std(), exact_sd, rtol=0.1)
    assert_allclose(hvi.summary(probo).theta_P.sel(par="wave", stat="sd"), waves.std(), rtol=0.02)

    far = np.array([1.0, 8.0, -8.0])  # there the slopes' own uncertainty outweighs Omega
    new = hvi.SiteData(far[None, 1:], prob.train_data.xP)
    draws = np.asarray(hvi.sample_posterior(0, probo, new, n_sample_pred=20_000).theta_M)[:, 0]
    expected = omega + far @ np.linalg.inv(X.T @ X) @ far * total
    assert_allclose(draws.std(axis=0), np.sqrt(np.diag(expected)), rtol=0.05)


@pytest.fixture(scope="module")
def explained():
    xM = np.random.default_rng(2).normal(size=(400, 2))
    y = observe(np.random.default_rng(3), xM @ np.array([[0.5, 0.0], [0.2, -0.4]]))
    return problem(xM, y, approx=hvi.SiteEffectsApproximation())


def test_a_global_keeps_its_sd_when_covariates_leave_no_site_effects(explained):
    fit = hvi.solve(explained, hvi.HybridPosteriorSolver(), key=0)
    within = np.eye(6) - DESIGN_M @ np.linalg.pinv(DESIGN_M)
    exact_sd = SD / np.sqrt(400) / np.linalg.norm(within @ DESIGN_P)
    assert_allclose(hvi.summary(fit).theta_P.sel(par="wave", stat="sd"), exact_sd, rtol=0.1)


def polynomial(theta, x):
    return sum(theta[name] * x[name] for name in x)


def fitted_polynomials(times, sd, n_par, n_site, **changes):
    """A default fit of sites whose coefficients are N(0, 0.25), with the data's precision."""
    rng, design = np.random.default_rng(0), np.vander(times, n_par, increasing=True)
    y = 0.5 * rng.normal(size=(n_site, n_par)) @ design.T + sd * rng.normal(
        size=(n_site, len(times))
    )
    x = {f"b{k}": design[None, :, k] for k in range(n_par)}
    prob = hvi.HybridProblem(
        f=polynomial,
        train_data=hvi.SiteData(None, x, y, y_sd=sd),
        theta_M=dict.fromkeys(x, 0.0),
        priors=dict.fromkeys(x, dist.Normal(0.0, 1.0)),
        approx=hvi.SiteEffectsApproximation(),
        **changes,
    )
    probo = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0).probo
    return probo, design.T @ design / sd**2


def test_many_sites_with_strongly_correlated_parameters(optimised):
    """Each site gets few steps, and its level and trend have a correlation of -0.9995."""
    probo, precision = fitted_polynomials(np.linspace(1, 1.1, 8), 0.01, 2, 3000)
    assert_allclose(hvi.site_effects_covariance(probo), 0.25 * np.eye(2), atol=0.025)
    exact = np.linalg.inv(4 * np.eye(2) + precision)
    assert_allclose(np.exp(probo.state.rows["log_var"]) / np.diag(exact), 1, rtol=0.02)


def test_each_block_gets_the_inverse_of_its_precision():
    cor_blocks = [("b2", "b0")]
    probo, precision = fitted_polynomials(np.linspace(-1, 1, 8), 0.3, 3, 300, cor_blocks=cor_blocks)
    precision = precision + np.linalg.inv(hvi.site_effects_covariance(probo))
    precision[1, [0, 2]] = precision[[0, 2], 1] = 0
    exact = np.diag(np.linalg.inv(precision))
    assert_allclose(np.exp(probo.state.rows["log_var"]) / exact, 1, rtol=0.02)


@pytest.mark.slow
def test_omega_does_not_collapse_where_observations_say_little(optimised):
    probo, _ = fitted_polynomials(np.linspace(0, 1, 8), 2.0, 2, 3000, n_batch=50)
    assert np.diag(hvi.site_effects_covariance(probo)).min() > 0.2


@pytest.fixture(scope="module")
def unexplained(mixed):
    return problem(*mixed, hvi.MeanHVIApproximation(), n_batch=20)


def test_unexplained_sites_are_noticed(unexplained):
    with pytest.warns(hvi.SiteVariationWarning, match="SiteEffectsApproximation"):
        hvi.solve(unexplained, hvi.HybridPosteriorSolver(), key=0)


def test_unexplained_sites_are_noticed_when_the_loss_never_levels_off(unexplained, monkeypatch):
    internals.patch(monkeypatch, "LEVEL_STEPS", (2000, 2000))
    internals.patch(monkeypatch, "still_falling", lambda *_: True)
    with pytest.warns(hvi.ConvergenceWarning), pytest.warns(hvi.SiteVariationWarning):
        fit = hvi.solve(unexplained, hvi.HybridPosteriorSolver(), key=0)
    assert fit.info.reason == "max_steps"


@pytest.mark.slow
def test_a_fit_does_not_wait_for_the_network_to_memorise_sites(optimised):
    data = hvi.examples.double_mm.synthetic(0, 300, unexplained=0.1).data
    prob = hvi.examples.double_mm.problem("omit_r0", train_data=data, test_data=None, n_batch=None)
    with pytest.warns(hvi.SiteVariationWarning):
        fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)
    assert fit.info.reason == "converged"
    assert fit.info.steps < 20_000


def test_a_short_fit_says_that_it_has_not_converged(unexplained):
    with pytest.warns(hvi.ConvergenceWarning, match="not converged"):
        fit = hvi.solve(unexplained, hvi.HybridPosteriorSolver(), key=0, epochs=10)
    assert not fit.info.converged
