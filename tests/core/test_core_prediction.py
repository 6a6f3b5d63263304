"""Draws at fitted and new sites, and `condition`, against closed forms."""

import core_cases as cases
import numpy as np
import pytest
from core_cases import SD, assert_close, assert_same
from scipy import stats

import hvi

pytestmark = pytest.mark.usefixtures("strict")
FITTED = cases.as_fitted(cases.problem())
EFFECTS = cases.as_fitted(cases.problem(approx=hvi.SiteEffectsApproximation()))
NEW = cases.sites(seed=1)


def joint_draws(prob, *args, **options):
    """Draws of (c, a, b) at the fourth site."""
    found = hvi.sample_posterior(0, prob, *args, n_sample_pred=20_000, **options)
    assert found.y is None
    return np.column_stack([found.theta_P, found.theta_M.isel(site=3)])


def assert_gaussian(draws, prob, mean, L, B):
    q = prob.state.q
    sd_P = np.exp(0.5 * q["log_var_P"])
    joint = np.block([[sd_P, np.zeros(2)], [B * sd_P, L]])
    z = np.linalg.solve(joint, (draws - np.append(q["mu_P"], mean)).T)
    assert_close((z.mean(axis=1), np.cov(z)), (np.zeros(3), np.eye(3)), atol=0.04)
    assert abs(np.mean(z[:, 1:] * z[:, :-1])) < 0.02  # independent, not antithetic


def test_draws_have_the_posteriors_moments():
    q, mean = FITTED.state.q, cases.network_means(FITTED)[3]
    L = cases.factor(q["log_var_M"] + q["slope_M"] * (mean - [1, -1]) / [1.5, 0.7], q["rho_M"])
    assert_gaussian(joint_draws(FITTED), FITTED, mean, L, q["coupling"])


def test_new_sites_get_the_median_of_separate_variances():
    prob = cases.as_fitted(cases.problem(approx=hvi.MeanVarSepHVIApproximation()))
    q, mean = prob.state.q, cases.network_means(prob, NEW.xM)[3]
    L = cases.factor(np.median(prob.state.rows["log_var"], axis=0), q["rho_M"])
    assert_gaussian(joint_draws(prob, NEW), prob, mean, L, q["coupling"])


def test_site_effects_at_fitted_sites_and_at_new_ones_with_the_same_ids():
    q, own = EFFECTS.state.q, {name: a[3] for name, a in EFFECTS.state.rows.items()}
    L = cases.factor(own["log_var"], own["rho"])
    assert_gaussian(joint_draws(EFFECTS), EFFECTS, own["mean"], L, own["coupling"])
    L, mean = cases.factor(q["log_var_omega"], q["rho_omega"]), cases.network_means(EFFECTS)[3]
    assert_gaussian(joint_draws(EFFECTS, EFFECTS.train_data), EFFECTS, mean, L, np.zeros((2, 1)))
    assert_close(np.asarray(hvi.site_effects_covariance(EFFECTS)), L @ L.T)


def test_outputs_labels_and_entropy():
    found = hvi.predict_hvi(0, FITTED)
    assert found.y.sizes == {"draw": 200, "site": 12, "obs": 5}
    assert (found.theta_P.dims, found.theta_M.dims) == (("draw", "par"), ("draw", "site", "par"))
    assert found.theta_M.coords["par"].tolist() == ["a", "b"]
    theta = {k: np.asarray(found.theta_M.sel(site="s0-4", par=k)) for k in "ab"}
    theta["c"] = np.asarray(found.theta_P.sel(par="c"))
    y = cases.lines(theta, {"t": FITTED.train_data.xP["t"][4]})
    assert_close(np.asarray(found.y.sel(site="s0-4")), y)
    assert_close(float(found.entropy), hvi.elbo_components(0, FITTED, n_MC=2).entropy)
    assert_close(hvi.sample_posterior(0, FITTED).theta_M.data, found.theta_M.data)


def test_parameters_keep_the_order_they_were_given_in():
    found = hvi.predict_point_hvi(cases.problem(theta_M={"b": -0.8, "a": 1.2})).theta_M
    assert found.coords["par"].tolist() == ["b", "a"]
    assert_close(np.asarray(found.mean("site")), np.array([-0.8, 1.2]), atol=0.1)


def test_some_sites_get_the_draws_they_have_among_all():
    for data in (None, NEW):
        whole, some = (hvi.predict_hvi(0, FITTED, data, i_sites=i).y for i in (None, [7, 2]))
        assert_close(np.asarray(some), np.asarray(whole)[:, [7, 2]])
        assert_same(some.coords["site"], whole.coords["site"][[7, 2]])


def test_new_data_are_matched_by_name_and_their_observations_ignored():
    other = hvi.SiteData(
        np.column_stack([NEW.xM[:, 1], np.ones(12), NEW.xM[:, 0]]),
        {"unused": np.ones(12), "t": NEW.xP["t"]},
        covariates=["v", "spare", "u"],
    )
    assert_same(hvi.predict_hvi(0, FITTED, other).y.data, hvi.predict_hvi(0, FITTED, NEW).y.data)
    point = hvi.predict_point_hvi(FITTED, other)
    assert point.y.dims == ("site", "obs") and point.theta_P.dims == ("par",)
    assert_close(np.asarray(point.theta_M), cases.network_means(FITTED, NEW.xM))


def test_fitted_sites_under_new_drivers_need_no_covariates():
    later = hvi.SiteData(None, {"t": [[0.0, 3.0, 4.0]]}, site_ids=["s0-9", "s0-1"])
    found = hvi.predict_hvi(0, EFFECTS, later, sites="fitted")
    expected = np.asarray(hvi.sample_posterior(0, EFFECTS).theta_M)[:, [9, 1]]
    assert_close(np.asarray(found.theta_M), expected)
    assert_close(np.asarray(found.y)[..., 0], expected[..., 0])
    bare = FITTED.train_data.replace(xM=None)
    assert cases.point_loss(FITTED, bare, sites="fitted") == cases.point_loss(FITTED)


def test_condition_gives_the_conjugate_posterior_and_moves_nothing_shared():
    new = hvi.condition(0, EFFECTS, NEW)
    assert_same(cases.values(new)[:2], cases.values(EFFECTS)[:2])
    assert_same(new.site_ids, NEW.site_ids)
    q, rows = new.state.q, new.state.rows
    precision = np.linalg.inv(np.asarray(hvi.site_effects_covariance(new)))
    for i, prior_mean in enumerate(cases.network_means(EFFECTS, NEW.xM)):
        t = NEW.xP["t"][i]
        X = np.column_stack([np.ones(5), t]) / SD
        S = np.linalg.inv(precision + X.T @ X)
        mean = S @ (precision @ prior_mean + X.T @ (NEW.y_o[i] - q["mu_P"] * t**2) / SD)
        L, sd = cases.factor(rows["log_var"][i], rows["rho"][i]), np.sqrt(np.diag(S))
        assert_close((rows["mean"][i] - mean) / sd, 0, atol=0.02)
        assert_close(L @ L.T / np.outer(sd, sd), S / np.outer(sd, sd), atol=0.12)
        assert_close(rows["coupling"][i, :, 0], -S @ X.T @ t**2 / SD, atol=0.2)


def test_the_loss_with_site_effects_uses_the_learned_prior():
    eps, q, rows = cases.noise(EFFECTS), EFFECTS.state.q, EFFECTS.state.rows

    def prior(prob):
        return hvi.elbo_components(0, prob, eps=tuple(0 * e for e in eps)).neg_log_prior

    L, means = cases.factor(q["log_var_omega"], q["rho_omega"]), cases.network_means(EFFECTS)
    density = stats.multivariate_normal(cov=L @ L.T).logpdf
    centred = cases.with_state(EFFECTS, rows=rows | {"mean": means.astype("f4")})
    expected = 12 * density([0, 0]) - density(rows["mean"] - means).sum()
    assert_close(prior(EFFECTS) - prior(centred), expected)
