"""What whole fits learn of the covariates, and what they keep of the user's priors.

Each site has a line, y = a + b t.
"""

import functools

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import hvi

SOLVER = hvi.HybridPosteriorSolver()
N_SITE = 100
T = np.linspace(-1, 1, 6)[None]
OWN_SDS = np.array([0.3, 0.2])
FITTED = np.arange(N_SITE)
NEW = np.arange(N_SITE, 4 * N_SITE)
LEVELS = (0.05, 0.5, 0.95)


def line(theta, x):
    return theta["a"] + theta["b"] * x["t"]


def linear(key, n_in, n_out):
    return hvi.MLP.create(key, [n_in, n_out])


def deep(key, n_in, n_out):
    return hvi.MLP.create(key, [n_in, 20, 20, n_out])


def study(seed=0):
    """Covariates, of which the first raises a and the second bends b; the sites; their data."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4 * N_SITE, 9))
    means = np.column_stack([1 + 0.5 * x[:, 0], 0.5 * np.sin(1.5 * x[:, 1])])
    theta = rng.normal(means, OWN_SDS)
    return x, theta, rng.normal(theta[:, :1] + theta[:, 1:] * T, 0.2)


def sites(x, y, at, **options):
    return hvi.SiteData(x, {"t": T}, y, y_sd=0.2, **options).subset(at)


def problem_of(data, g=None):
    return hvi.HybridProblem(
        f=line,
        g=g,
        train_data=data,
        theta_M={"a": 0.0, "b": 0.0},
        priors=dict.fromkeys("ab", dist.Normal(0, 2)),
    )


@functools.cache
def problem(g=None):
    x, _, y = study()
    return problem_of(sites(x, y, FITTED), g)


def fit_of(data, g=None):
    return hvi.solve(problem(g).replace(train_data=data), SOLVER, key=0)


@pytest.fixture(scope="module")
def fit():
    return hvi.solve(problem(), SOLVER, key=0)


def draws_at(fit, data):
    return np.asarray(hvi.sample_posterior(0, fit, data).theta_M)


def held(draws, truth):
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    return np.mean((low < truth) & (truth < high))


@pytest.mark.parametrize("g", [None, pytest.param(deep, marks=pytest.mark.slow)])
def test_no_network_memorises_the_sites(g):
    shares = []
    for seed in range(3):
        x, theta, y = study(seed)
        fit = fit_of(sites(x, y, FITTED), g)
        shares.append(held(draws_at(fit, sites(x, y, NEW)), theta[NEW]))
        sds = np.sqrt(np.diag(np.asarray(hvi.site_effects_covariance(fit))))
        assert np.all(sds > 0.7 * OWN_SDS)
    assert 0.86 < np.mean(shares) < 0.95


@pytest.mark.parametrize("g", [None, pytest.param(deep, marks=pytest.mark.slow)])
def test_noise_explains_nothing(g):
    x, _, y = study()
    fit = fit_of(sites(x[::-1], y, FITTED), g)
    assert np.all(np.asarray(hvi.explained_variance(fit)) < 0.15)


@pytest.mark.slow
def test_a_deep_network_on_a_dozen_sites_leaves_omega_near_that_of_a_line():
    """The first site has no observations, and so must lie where a new one would."""
    x, _, y = study()
    y[0] = np.nan
    data = sites(x[:, :1], y, np.arange(12))
    straight = fit_of(data, linear)
    wanted = np.asarray(hvi.sample_population(0, straight).sd).mean(axis=0)
    for key in range(4):
        fit = hvi.solve(problem(deep).replace(train_data=data), SOLVER, key=key)
        assert_allclose(np.asarray(hvi.sample_population(0, fit).sd).mean(axis=0), wanted, rtol=0.4)
        fitted, new = (hvi.predict_point_hvi(fit, data, sites=kind) for kind in ("fitted", "new"))
        assert_allclose(fitted.theta_M.data[0], new.theta_M.data[0], atol=0.01)


def test_as_many_idle_covariates_as_sites_hide_no_effect():
    for seed in range(4):
        x, _, y = study(seed)
        idle = np.random.default_rng(100 + seed).normal(size=(len(x), 21))
        wide = np.hstack([x, idle])
        data = sites(wide, y, np.arange(30))
        fit = hvi.solve(problem_of(data), SOLVER, key=0)
        centres = np.asarray(hvi.predict_point_hvi(fit, sites(wide, y, NEW)).theta_M)
        assert np.std(centres[:, 0] - 0.5 * x[NEW, 0]) < 0.25  # half the effect's own sd
        sds = np.asarray(hvi.sample_population(0, fit).sd).mean(axis=0)
        assert np.all(sds < 0.6)  # the scatter is at most 0.4, with all of the curve in it


def test_more_covariates_than_sites_do_not_carry_the_scatter_away():
    for seed in range(20):
        x, _, y = study(seed)
        wide = np.hstack([x, np.random.default_rng(100 + seed).normal(size=(len(x), 11))])
        fit = hvi.solve(problem_of(sites(wide, y, np.arange(12))), SOLVER, key=0)
        sds = np.asarray(hvi.sample_population(0, fit).sd).mean(axis=0)
        assert np.all(sds < 1)  # the sites' values have sds of 0.6 and 0.4


def test_the_band_of_an_effect_holds_its_curve(fit):
    effect = hvi.covariate_effects(fit, covariates=["xM[1]"], key=0)["xM[1]"]
    assert effect.dims == ("draw", "value", "par")
    draws = np.asarray(effect.sel(par="b"))
    truth = 0.5 * np.sin(1.5 * np.asarray(effect.coords["value"], float))
    assert held(draws, truth) > 0.7
    assert draws.std(axis=0).mean() < 0.1


def test_a_slope_is_not_certain_because_its_variance_may_be_zero(fit):
    slopes = np.asarray(hvi.sample_population(0, fit).slope.sel(par="a"))
    truth = 0.5 * study()[0][FITTED, 0].std()
    assert abs(slopes[:, 0].mean() - truth) < 2.5 * slopes[:, 0].std() < 0.15
    assert np.all(slopes[:, 1:].std(axis=0) > 0.003)


def test_the_default_g_is_saved_whole(fit, tmp_path):
    hvi.save(tmp_path / "fit.hvi", fit)
    loaded = hvi.load(tmp_path / "fit.hvi", f=line)
    x, _, y = study()
    assert_array_equal(draws_at(loaded, sites(x, y, NEW)), draws_at(fit, sites(x, y, NEW)))
    assert loaded.probo.approx == fit.probo.approx


def test_one_wild_value_erases_no_effect(fit):
    x, _, y = study()
    new = sites(x, y, NEW)
    x = x.copy()
    x[3, 0] = 1000.0
    with pytest.warns(hvi.DataWarning, match=r"site\(s\) 3 the covariate 'xM\[0\]' lies far"):
        spoilt = fit_of(sites(x, y, FITTED))
    gaps = draws_at(spoilt, new).mean(axis=0) - draws_at(fit, new).mean(axis=0)
    assert np.sqrt(np.mean(gaps**2)) < 0.06


def test_far_beyond_the_fitted_sites_an_effect_levels_off_and_may_go_on(fit):
    """The first covariate raises a by 0.5 for each unit."""
    highest = study()[0][FITTED, 0].max()
    x = np.zeros((3, 9))
    x[:, 0] = highest + np.array([0.3, 5, 10])
    with pytest.warns(hvi.DataWarning):
        a = draws_at(fit, hvi.SiteData(x, {"t": T}))[..., 0]
    near, far, further = a.mean(axis=0)
    assert_allclose(near, 1 + 0.5 * x[0, 0], atol=0.3)
    assert far - near < 0.7
    assert abs(further - far) < 0.5  # the draws' own noise
    assert held(a, 1 + 0.5 * x[:, 0]) == 1
    assert held(a, 1 + 0.5 * highest) == 1


def test_a_new_site_that_lacks_a_covariate_has_its_variance_too(fit):
    x, theta, y = study()
    x[NEW, 0] = np.nan
    draws = draws_at(fit, sites(x, y, NEW, impute=True))
    assert_allclose(draws.std(axis=0).mean(axis=0)[0], np.hypot(0.5, OWN_SDS[0]), rtol=0.15)
    assert held(draws, theta[NEW]) > 0.85


def test_the_slope_of_a_level_is_its_difference_from_the_first():
    rng = np.random.default_rng(0)
    level = np.arange(N_SITE) % 3
    a = rng.normal(np.array([0, 0.7, -0.4])[level], 0.15)
    names = ["soil=clay", "soil=loam", "soil=sand"]
    labels = {"covariates": names, "categories": {"soil": ["clay", "loam", "sand"]}}
    y = rng.normal(a[:, None] + rng.normal(0, 0.2, (N_SITE, 1)) * T, 0.2)
    fit = fit_of(sites(np.eye(3)[level], y, FITTED, **labels))
    slopes = np.asarray(hvi.sample_population(0, fit).slope.sel(par="a"))
    means = np.array([y[level == k].mean() for k in range(3)])
    assert_allclose(slopes.mean(axis=0), means - means[0], atol=0.03)
    standard_error = np.sqrt((0.15**2 + 0.2**2 / T.size) * 6 / N_SITE)
    assert_allclose(slopes.std(axis=0)[1:], standard_error, rtol=0.3)


def test_parameters_without_data_keep_their_priors():
    """Each comes with its unconstrained scale, and the gap that is allowed there, in its sds."""
    idle = {
        "lognormal": (dist.LogNormal(np.log(50), 0.9), np.log, 0.2),
        "uniform": (dist.Uniform(0.0, 1.0), special.logit, 0.2),
        "beta": (dist.Beta(2.0, 5.0), special.logit, 0.5),
        "halfnormal": (dist.HalfNormal(2.0), np.log, 0.5),
    }
    x, _, y = study()
    prob = hvi.HybridProblem(
        f=lambda theta, x: line(theta, x) + 1e-12 * sum(theta[name] for name in idle),
        train_data=sites(x, y, FITTED),
        theta_M={"a": 0.0, "b": 0.0} | dict.fromkeys(idle, 0.5),
        priors=dict.fromkeys("ab", dist.Normal(0, 2)) | {k: one[0] for k, one in idle.items()},
    )
    fit = hvi.solve(prob, SOLVER, key=0)
    for data in None, sites(x, y, NEW[:N_SITE]):
        theta = hvi.sample_posterior(0, fit, data, n_sample_pred=2000).theta_M
        for name, (prior, unconstrained, most) in idle.items():
            truth = unconstrained(np.asarray(prior.sample(jax.random.key(0), (10**5,)), float))
            found = unconstrained(np.quantile(np.asarray(theta.sel(par=name), float), LEVELS))
            assert_allclose(
                found, np.quantile(truth, LEVELS), atol=most * truth.std(), err_msg=name
            )
