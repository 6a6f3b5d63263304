import dataclasses

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import hierarchy
from support.analysis_models import line_data, line_problem
from support.common import (
    with_state,
)

import hvi


def test_globals_have_the_moments_of_their_log_normal():
    prob = line_problem(approx=hvi.MeanHVIApproximation())
    q = prob.state.q | {"mu_P": np.float32([0.5]), "log_var_P": np.float32([-1.0])}
    table = hvi.summary(with_state(prob, q=q, stage="posterior"), level=0.95).theta_P.sel(par="b")
    exact = stats.lognorm(np.exp(-0.5), scale=np.exp(0.5))
    assert table.coords["stat"].tolist() == ["mean", "sd", "2.5%", "97.5%"]
    np.testing.assert_allclose(table, [exact.mean(), exact.std(), *exact.interval(0.95)], 1e-6)


def test_sites_agree_with_the_draws(line_fit):
    draws = np.asarray(hvi.predict_hvi(0, line_fit.probo, noise=True, n_sample_pred=400).theta_M)
    centre = draws.mean(axis=0)
    expected = [centre.mean(), centre.std(), *np.quantile(centre, [0.05, 0.95])]
    found = hvi.summary(line_fit).theta_M.data[0]
    np.testing.assert_allclose(found[:4], expected, atol=0.02)
    assert found[4] == pytest.approx(np.median(draws.std(axis=0)), rel=0.03)


def test_a_sites_sd_includes_the_populations_uncertainty():
    """Sites that hardly differ know little but what they share."""
    data = hierarchy.sites(sd=0.0)
    fit = hvi.solve(hierarchy.problem(train_data=data), hierarchy.SOLVER, key=0)
    found = hvi.summary(fit).theta_M.data[0, -1]
    assert found == pytest.approx(np.median(hierarchy.exact(data).sd[4:]), rel=0.05)


def test_site_effects_are_those_of_the_problem(decay_fit):
    table = hvi.summary(decay_fit).site_effects
    omega = np.asarray(hvi.site_effects_covariance(decay_fit.probo))
    sd = np.asarray(table.sel(stat="sd"))
    correlation = np.asarray(table.sel(stat=["cor k", "cor c0"]))
    np.testing.assert_allclose(correlation * np.outer(sd, sd), omega, rtol=1e-5)
    explained = hvi.explained_variance(decay_fit.probo)
    np.testing.assert_allclose(table.sel(stat="explained"), explained, rtol=1e-4)


def test_the_table_is_the_repr(line_fit):
    assert repr(line_fit) == repr(hvi.summary(line_fit))
    assert repr(line_fit).startswith("Fit of 60 sites, SiteEffectsApproximation: converged")
    mean = f"{hvi.summary(line_fit).theta_P.data[0, 0]:.4g}"
    assert mean in repr(line_fit) and f"<td>{mean}</td>" in line_fit._repr_html_()


def test_labels_and_messages_stay_text(line_fit):
    name = "<b>a&\n</b>"
    prob = line_problem(
        f=lambda theta, x: theta[name] + x["t"],
        theta_P={},
        theta_M={name: 0.0},
        priors={name: dist.Normal(0.0, 1.0)},
        approx=hvi.SiteEffectsApproximation(),
    )
    fit = hvi.Fit(prob, np.zeros(0), dataclasses.replace(line_fit.info, message="site <i>"))
    page = fit._repr_html_()
    assert "<b>" not in page and "<i>" not in page
    assert page.count("&lt;b&gt;a&amp;") == 3 and "site &lt;i&gt;" in page
    assert "<b>a&\\n</b>" in repr(fit) and "Global" not in repr(fit)


def test_what_was_not_fitted_is_not_shown():
    start = hvi.summary(line_problem())
    point = hvi.summary(with_state(line_problem(), stage="point"))
    assert "Not fitted" in repr(start) and "no uncertainty" in repr(point)
    for found in (start, point):
        np.testing.assert_allclose(found.theta_P.data, [[1.0, np.nan, np.nan, np.nan]])
        assert np.isnan(found.theta_M.sel(stat="posterior sd")).all()


def test_without_data(line_fit):
    whole, bare = hvi.summary(line_fit), hvi.summary(line_fit.probo.replace(train_data=None))
    np.testing.assert_array_equal(bare.theta_M.data[:, :-1], whole.theta_M.data[:, :-1])
    assert np.isnan(bare.theta_M.data[:, -1]).all() and "the posterior sd and" in repr(bare)
    assert np.isnan(bare.site_effects.sel(stat="explained")).all()
    covariate_only = hvi.summary(
        line_problem(approx=hvi.MeanHVIApproximation()).replace(train_data=None)
    )
    assert covariate_only.theta_M is None and "Without training data" in repr(covariate_only)


def test_a_million_sites_are_sampled_not_read(monkeypatch):
    y = np.broadcast_to(np.float32(1), (10**6, 1))
    data = line_data().replace(
        xM=np.zeros((10**6, 2), np.float32), xP={"t": [[1.0]]}, y_o=y, site_ids=None
    )
    prob, read, load = line_problem.afresh(train_data=data), [], hvi.SiteData.load
    monkeypatch.setattr(hvi.SiteData, "load", lambda d, at: read.append(len(at)) or load(d, at))
    assert "2,048 sites taken at random" in repr(hvi.summary(prob))
    assert sum(read) == 2048


def test_float64_outside_64_bit_mode():
    with jax.enable_x64():
        prob = line_problem(dtype="float64")
    assert hvi.summary(prob).theta_P.data[0, 0] == 1


def test_bad_arguments(line_fit):
    with pytest.raises(ValueError, match="between 0 and 1"):
        hvi.summary(line_fit, level=90)
    with pytest.raises(TypeError, match="Fit or a HybridProblem"):
        hvi.summary(line_fit.info)
