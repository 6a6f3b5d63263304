"""`loo`, `compare`, `log_evidence`, `check`, and what ArviZ makes of the export."""

import pickle

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import hierarchy
from support.common import quietly
from support.hierarchy import SOLVER, exact, problem, sites

import hvi


def test_loo_matches_refitting_without_each_site():
    whole = exact(sites()).evidence
    expected = [whole - exact(sites(), np.arange(10) != i).evidence for i in range(10)]
    found = quietly(hvi.loo, 0, hierarchy.fit())
    trusted = found.pareto_k.data < 0.7
    assert trusted.sum() >= 8 and f"{found.elpd:.4g}" in repr(found)
    assert_allclose(found.pointwise.data[trusted], np.array(expected)[trusted], atol=0.15)
    assert found.se == pytest.approx(np.std(expected, ddof=1) * 10**0.5, rel=0.2)


def test_loo_flags_a_site_that_the_fit_leans_on():
    y = sites().y_o + 30 * (np.arange(10) == 4)[:, None]
    fit = hvi.solve(problem(train_data=sites().replace(y_o=y)), SOLVER, key=0)
    with pytest.warns(UserWarning, match="Pareto k is above 0.7.*cross_validate"):
        assert 4 in hvi.loo(0, fit).doubtful


@pytest.mark.parametrize("sd", [0.6, 0.0])
def test_the_evidence_matches_quadrature(sd):
    fit = hvi.solve(problem(train_data=sites(sd=sd)), SOLVER, key=0)
    assert hvi.log_evidence(0, fit) == pytest.approx(exact(sites(sd=sd)).evidence, abs=0.25)


def test_compare_ranks_the_true_model_first():
    priors = problem().priors | {"c": dist.Normal(1.0, 0.01)}
    wrong = hvi.solve(problem(priors=priors, theta_P={"c": 1.0}), SOLVER, key=0)
    table = quietly(hvi.compare, 0, {"wrong": wrong, "right": hierarchy.fit()})
    assert list(table.index) == ["right", "wrong"]
    assert table["elpd_diff"]["wrong"] < -2 * table["se_diff"]["wrong"] < 0
    with pytest.raises(ValueError, match="'other' and 'one' differ in their sites or observations"):
        hvi.compare(0, {"one": wrong, "other": wrong.probo.replace(train_data=sites(seed=1))})


def test_check_passes_a_right_fit_and_names_what_is_wrong_with_others():
    def names(fit):
        findings = hvi.check(0, fit).findings
        assert all(one.cause.endswith(".") and one.remedy.endswith(".") for one in findings)
        return [one.name for one in findings]

    assert hvi.check(0, hierarchy.fit()).ok and names(problem()) == ["posterior"]
    assert "convergence" in names(quietly(hvi.solve, problem(), SOLVER, key=0, epochs=3))
    tight = problem(train_data=sites().replace(y_sd=0.05))
    assert names(hvi.solve(tight, SOLVER, key=0)) == ["coverage"]
    moved = sites().replace(y_o=sites().y_o + 12 * sites().xP["t"])
    found = hvi.check(0, hvi.solve(problem(train_data=moved), SOLVER, key=0))
    assert not found.ok and "put 'c' far outside the prior" in repr(found)


def test_check_notices_sites_with_two_modes():
    def squared(theta, x):
        return theta["a"] ** 2 + theta["c"] * x["t"]

    priors = problem().priors | {"a": dist.Normal(0.0, 1.0)}
    data = sites(20).replace(y_o=0.8 + 0 * sites(20).y_o)
    approx = hvi.SiteEffectsApproximation(sd_priors={"a": dist.LogNormal(0.0, 0.01)})
    prob = problem(f=squared, priors=priors, train_data=data.replace(y_sd=0.3), approx=approx)
    fit = quietly(hvi.solve, prob, SOLVER, key=0)
    assert "approximation" in [one.name for one in hvi.check(0, fit).findings]


@pytest.mark.parametrize("gaps", [False, True])
def test_the_export_has_the_population_and_each_log_likelihood(gaps):
    arviz = pytest.importorskip("arviz_stats")
    y = np.where(gaps & (np.arange(30).reshape(10, 3) % 7 == 0), np.nan, sites().y_o)
    pred = hvi.to_cpu(hvi.predict_hvi(0, hierarchy.fit(), noise=True, n_sample_pred=400))
    tree = hvi.to_datatree(pred, sites().replace(y_o=y))
    expected = stats.norm.logpdf(y, np.asarray(pred.y), hierarchy.NOISE)[:, ~np.isnan(y)]
    assert_allclose(tree["log_likelihood"]["y"].data.reshape(400, -1), expected, atol=1e-4)
    assert_allclose(tree["posterior"]["sd a"][0], pred.population.sd.data[:, 0])
    in_sample = np.log(np.exp(expected).mean(axis=0)).sum()
    assert in_sample - 15 < quietly(arviz.loo, tree).elpd < in_sample
    flat, seen = hvi.to_datatree(pred, sites().replace(y_o=y), flat=True), ~np.isnan(y)
    assert_allclose(flat["observed_data"]["y"], y[seen])
    assert_allclose(flat["posterior_predictive"]["y"][0], pred.y_rep.data[:, seen])
    assert_allclose(flat["log_likelihood"]["y"][0], expected, atol=1e-4)
    assert flat["log_likelihood"]["y"].dims == ("chain", "draw", "observation")
    with pytest.raises(ValueError, match="Pass a prediction and its data"):
        hvi.to_datatree(pred, flat=True)
    assert "log_likelihood" not in hvi.to_datatree(pickle.loads(pickle.dumps(pred)), sites())


def test_the_summary_shows_the_population():
    table, truth = hvi.summary(hierarchy.fit()).population, exact(sites())
    assert table.coords["par"].tolist() == ["mean a", "slope a ~ x", "sd a"]
    assert_allclose(table.data[:, :2].T, [truth.mean[1:4], truth.sd[1:4]], rtol=0.1)
    assert "slope a ~ x" in repr(hierarchy.fit())
