"""Each approximation's draws and learned prior, against closed forms."""

import numpy as np
import pytest
from scipy import stats
from support import toys
from support.common import (
    as_fitted,
    with_state,
)
from support.toys import assert_close

import hvi

pytestmark = pytest.mark.usefixtures("strict")
FITTED = as_fitted(toys.problem())
EFFECTS = as_fitted(toys.problem(approx=hvi.SiteEffectsApproximation()))
NEW = toys.sites(seed=1)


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
    q, mean = FITTED.state.q, toys.network_means(FITTED)[3]
    L = toys.factor(q["log_var_M"] + q["slope_M"] * (mean - [1, -1]) / [1.5, 0.7], q["rho_M"])
    assert_gaussian(joint_draws(FITTED), FITTED, mean, L, q["coupling"])


def test_new_sites_get_the_median_of_separate_variances():
    prob = as_fitted(toys.problem(approx=hvi.MeanVarSepHVIApproximation()))
    q, mean = prob.state.q, toys.network_means(prob, NEW.xM)[3]
    L = toys.factor(np.median(prob.state.rows["log_var"], axis=0), q["rho_M"])
    assert_gaussian(joint_draws(prob, NEW), prob, mean, L, q["coupling"])


def test_site_effects_at_fitted_sites_and_at_new_ones_with_the_same_ids():
    q, own = EFFECTS.state.q, {name: a[3] for name, a in EFFECTS.state.rows.items()}
    L = toys.factor(own["log_var"], own["rho"])
    assert_gaussian(joint_draws(EFFECTS), EFFECTS, own["mean"], L, own["coupling"])
    L, mean = toys.factor(q["log_var_omega"], q["rho_omega"]), toys.network_means(EFFECTS)[3]
    assert_gaussian(joint_draws(EFFECTS, EFFECTS.train_data), EFFECTS, mean, L, np.zeros((2, 1)))
    assert_close(np.asarray(hvi.site_effects_covariance(EFFECTS)), L @ L.T)


def test_the_loss_with_site_effects_uses_the_learned_prior():
    eps, q, rows = toys.noise(EFFECTS), EFFECTS.state.q, EFFECTS.state.rows

    def prior(prob):
        return hvi.elbo_components(0, prob, eps=tuple(0 * e for e in eps)).neg_log_prior

    L, means = toys.factor(q["log_var_omega"], q["rho_omega"]), toys.network_means(EFFECTS)
    means += rows["unseen"]
    density = stats.multivariate_normal(cov=L @ L.T).logpdf
    centred = with_state(EFFECTS, rows=rows | {"mean": means.astype("f4")})
    expected = 12 * density([0, 0]) - density(rows["mean"] - means).sum()
    assert_close(prior(EFFECTS) - prior(centred), expected)
