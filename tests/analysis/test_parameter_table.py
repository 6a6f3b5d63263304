"""The table of priors and posteriors, on models whose posterior is known in closed form."""

import functools
import tracemalloc

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from support.common import quietly

import hvi

SOLVER = hvi.HybridPosteriorSolver()
N_OBS, SD = 8, 0.3
POSTERIOR, PRIOR = ["5%", "median", "95%"], ["prior 5%", "prior median", "prior 95%"]
LEVELS = [0.05, 0.5, 0.95]
T = np.linspace(-1, 1, N_OBS)


def product(theta, x):
    """Only a * b counts, `slope` is measured apart from it, and `idle` is never read."""
    return jnp.log(theta["a"] * theta["b"]) + theta["slope"] * x["t"]


@functools.cache
def fitted(n_site, at_sites, approx=None):
    rng = np.random.default_rng(0)
    level = np.sqrt(2) * rng.normal(size=(n_site, 1)) if "a" in at_sites else np.ones((n_site, 1))
    y = level + 0.5 * T + SD * rng.normal(size=(n_site, N_OBS))
    priors = dict.fromkeys(("a", "b", "idle"), dist.LogNormal(0.0, 1.0))
    priors["slope"] = dist.Normal(0.0, 2.0)
    prob = hvi.HybridProblem(
        f=product,
        train_data=hvi.SiteData(level, {"t": T[None]}, y, y_sd=SD)
        if approx
        else hvi.SiteData(None, {"t": T[None]}, y, y_sd=SD),
        theta_P={name: 1.0 for name in priors if name not in at_sites},
        theta_M=dict.fromkeys(at_sites, 1.0),
        priors=priors,
        approx=approx and getattr(hvi, approx)(),
        likelihood_weight=1.0,
    )
    return quietly(hvi.solve, prob, SOLVER, key=0)


@pytest.mark.parametrize(
    ("n_site", "at_sites"), [(3, ()), (1, ("a", "b", "idle")), (1, ("b",))], ids=str
)
def test_it_is_the_exact_posterior_when_pooled_or_at_one_site(n_site, at_sites):
    fit = fitted(n_site, at_sites)
    table = hvi.parameter_table(0, fit)
    y = fit.probo.train_data.y_o
    # log a + log b has a prior variance of 2, and is measured with this precision.
    precision = y.size / SD**2
    variance = 1 - 1 / (2 + 1 / precision)
    a = stats.lognorm(np.sqrt(variance), scale=np.exp(y.mean() * (1 - variance)))
    for name, other in ("ab", "ba"):
        row = table.loc[name]
        np.testing.assert_allclose(row[POSTERIOR].astype(float), a.ppf(LEVELS), rtol=0.12)
        np.testing.assert_allclose(row[PRIOR].astype(float), stats.lognorm(1).ppf(LEVELS))
        assert row["variance left"] == pytest.approx(variance, rel=0.12)
        assert row["trades off with"] == other
        assert row["correlation"] == pytest.approx(1 - 1 / variance, abs=0.01)
    assert table.loc["idle", "variance left"] == pytest.approx(1, abs=0.12)
    assert table.loc[["idle", "slope"], ["trades off with", "correlation"]].isna().all(axis=None)
    left = 1 / (1 + 4 * n_site * np.sum(T**2) / SD**2)
    assert table.loc["slope", "variance left"] == pytest.approx(left, rel=0.12)
    assert set(table.index[table["kind"] == "site"]) == set(at_sites)


@pytest.mark.parametrize(
    "approx",
    [
        None,
        "MeanHVIApproximation",
        pytest.param("MeanVarSepHVIApproximation", marks=pytest.mark.slow),
        pytest.param("MeanScalingHVIApproximation", marks=pytest.mark.slow),
    ],
)
def test_it_shows_an_idle_site_parameter_and_a_pair_that_counts_as_a_product(approx):
    table = hvi.parameter_table(0, fitted(40, ("a", "b", "idle"), approx))
    assert table.loc[["a", "b"], "trades off with"].tolist() == ["b", "a"]
    assert table.loc["a", "correlation"] < -0.85
    assert table.loc[["a", "b"], "variance left"].between(0.2, 0.8).all()
    assert 0.7 < table.loc["idle", "variance left"] < 1.3
    assert table["trades off with"].isna()["idle"]
    assert table.loc["slope", "variance left"] < 0.001


def test_a_global_that_trades_off_with_all_sites_is_shown():
    table = hvi.parameter_table(0, fitted(40, ("a",)))
    assert table.loc[["a", "b"], "trades off with"].tolist() == ["b", "a"]


def test_chosen_sites_have_the_quantiles_of_their_own_draws():
    fit = fitted(40, ("a", "b", "idle"), None)
    row = hvi.parameter_table(3, fit, level=0.5, i_sites=[7], n_sample_pred=300).loc["a"]
    draws = hvi.sample_posterior(3, fit, n_sample_pred=300).theta_M.sel(par="a").data[:, 7]
    found = row[["25%", "75%", "prior 75%"]].astype(float)
    expected = [*np.quantile(draws, [0.25, 0.75]), stats.lognorm(1).ppf(0.75)]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_entries_of_arrays_and_priors_of_other_shapes():
    priors = {
        "k": dist.Normal(np.array([0.0, 5.0]), 1.0),
        "shares": dist.Dirichlet(np.array([4.0, 6.0, 10.0])),
        "heavy": dist.HalfCauchy(2.0),
        "bounded": dist.Kumaraswamy(2.0, 3.0),
    }
    prob = hvi.HybridProblem(
        f=lambda theta, x: theta["k"][0] * x["t"],
        train_data=hvi.SiteData(None, {"t": T[None]}, T[None], y_sd=SD),
        theta_P={"shares": np.ones(3) / 3, "heavy": 1.0, "bounded": 0.5},
        theta_M={"k": np.zeros(2)},
        priors=priors,
    )
    table = hvi.parameter_table(0, quietly(hvi.solve, prob, SOLVER, key=0))
    exact = {
        "shares[0]": stats.beta(4, 16).ppf(LEVELS),
        "shares[1]": stats.beta(6, 14).ppf(LEVELS),
        "shares[2]": stats.beta(10, 10).ppf(LEVELS),
        "heavy": stats.halfcauchy(scale=2).ppf(LEVELS),
        "bounded": (1 - (1 - np.array(LEVELS)) ** (1 / 3)) ** 0.5,
        "k[0]": stats.norm.ppf(LEVELS),
        "k[1]": stats.norm(5).ppf(LEVELS),
    }
    assert table.index.tolist() == list(exact)
    np.testing.assert_allclose(table[PRIOR], list(exact.values()), rtol=0.03, atol=1e-9)
    np.testing.assert_allclose(table["variance left"].drop("k[0]"), 1, atol=0.25)
    assert table.loc["k[0]", "variance left"] < 0.05


@pytest.mark.slow
def test_memory_does_not_grow_with_the_sites():
    fit = fitted(5000, ("a", "b", "idle"))
    hvi.parameter_table(0, fit)
    tracemalloc.start()
    table = hvi.parameter_table(0, fit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6  # all sites' draws would take 640 MB
    assert table.loc["a", "trades off with"] == "b"


def test_bad_arguments_say_what_to_give():
    fit = fitted(3, ())
    point = quietly(hvi.solve, fit.probo, hvi.HybridPointSolver(), key=0, epochs=2)
    with pytest.raises(ValueError, match=r"needs a posterior.*HybridPosteriorSolver"):
        hvi.parameter_table(0, point)
    with pytest.raises(TypeError, match="key, that comes first"):
        hvi.parameter_table(fit, 0)
    with pytest.raises(ValueError, match="level must lie between 0 and 1"):
        hvi.parameter_table(0, fit, level=90)
    with pytest.raises(ValueError, match="at least 100"):
        hvi.parameter_table(0, fit, n_sample_pred=5)
