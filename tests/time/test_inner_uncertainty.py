"""The uncertainty of the networks inside the process, in a model whose posterior is Gaussian.

y_ij = a_i + w t_ij + noise,      a_i = mean + sd e_i,      where w is a network's only weight
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.buckets import bucket_problem, by_loop, rows

import hvi

SOLVER = hvi.HybridPosteriorSolver()
N_SITE, N_OBS, NOISE, SD = 8, 4, 0.3, 0.5


def learned_line(theta, x):
    law = theta["law"]
    return theta["a"] + law(x["t"][None])[0], {"w": law(jnp.ones(1))[0]}


def line_sites(seed=0):
    """Each has its own level of t, so its a can mimic most of what w does."""
    rng = np.random.default_rng(seed)
    t = np.linspace(-1, 1, N_SITE)[:, None] + 0.3 * rng.normal(size=(N_SITE, N_OBS))
    t -= t.mean()
    y = rng.normal(SD * rng.normal(size=(N_SITE, 1)) + 0.6 * t, NOISE)
    return hvi.SiteData(None, {"t": t}, y, y_sd=NOISE, site_ids=100 * seed + np.arange(N_SITE))


@pytest.fixture(scope="module")
def fit():
    prob = hvi.HybridProblem(
        f=learned_line,
        train_data=line_sites(),
        theta_M={"a": 0.0},
        priors={"a": dist.Normal(0, 1)},
        networks={"law": hvi.MLP([np.zeros((1, 1))], [None], ["identity"])},
        approx=hvi.SiteEffectsApproximation(sd_priors={"a": dist.LogNormal(np.log(SD), 0.01)}),
    )
    return hvi.solve(prob, SOLVER, key=0)


def drawn(fit, *args, **options):
    """(draw, w and each a)."""
    pred = hvi.predict_hvi(0, fit, *args, n_sample_pred=2000, **options)
    return np.column_stack([np.asarray(pred.extra["w"])[:, 0], np.asarray(pred.theta_M)[..., 0]])


def exact(data):
    """The mean and the covariance of w and each a."""
    design = np.column_stack([data.xP["t"].ravel(), np.eye(N_SITE).repeat(N_OBS, axis=0)])
    prior = np.diag([1, *[SD**2] * N_SITE]) + np.pad(np.ones((N_SITE, N_SITE)), (1, 0))
    covariance = np.linalg.inv(np.linalg.inv(prior) + design.T @ design / NOISE**2)
    return covariance @ design.T @ data.y_o.ravel() / NOISE**2, covariance


def correlations_with_w(covariance):
    return covariance[0, 1:] / np.sqrt(covariance[0, 0] * np.diag(covariance)[1:])


def test_the_weight_and_the_sites_have_their_joint_posterior(fit):
    draws = drawn(fit)
    mean, covariance = exact(line_sites())
    sds = np.sqrt(np.diag(covariance))
    assert_allclose((draws.mean(axis=0) - mean) / sds, 0, atol=0.2)
    assert_allclose(draws.std(axis=0), sds, rtol=0.1)
    assert_allclose(correlations_with_w(np.cov(draws.T)), correlations_with_w(covariance), atol=0.1)


def test_the_summary_counts_what_the_sites_owe_to_the_weight(fit):
    sds = np.sqrt(np.diag(exact(line_sites())[1]))[1:]
    found = hvi.summary(fit).theta_M.sel(par="a", stat="posterior sd")
    assert_allclose(found, np.median(sds), rtol=0.07)


@pytest.mark.parametrize(("alg", "falls_short"), [(optax.sgd(1e-8), 1), (optax.set_to_zero(), 0)])
def test_a_weight_that_ends_before_its_mode_has_that_error_too(fit, alg, falls_short):
    """Unless it was frozen."""
    start = fit.probo.replace(networks={"law": hvi.MLP([np.zeros((1, 1))], [None], ["identity"])})
    w = drawn(hvi.solve(start, hvi.HybridPosteriorSolver(alg=alg), key=0))[:, 0]
    mean, covariance = exact(line_sites())
    assert mean[0] > np.sqrt(covariance[0, 0])
    assert_allclose(w.mean(), 0, atol=0.05)
    assert_allclose(w.std(), np.sqrt(covariance[0, 0] + falls_short * mean[0] ** 2), rtol=0.1)


def test_it_is_saved(fit, tmp_path):
    hvi.save(tmp_path / "fit.hvi", fit)
    assert_array_equal(drawn(hvi.load(tmp_path / "fit.hvi", f=learned_line)), drawn(fit))


def test_conditioned_sites_follow_the_weight_too(fit):
    new = line_sites(1)
    before, after = drawn(fit), drawn(hvi.condition(0, fit, new))
    assert_allclose(after[:, 0], before[:, 0], rtol=1e-5)
    wanted = -new.xP["t"].sum(axis=1) / (N_OBS + (NOISE / SD) ** 2)
    assert_allclose(np.polyfit(after[:, 0], after[:, 1:], 1)[0], wanted, atol=0.12)


def test_a_mesh_draws_the_same(fit):
    mesh = hvi.device_mesh(split=("particles",))
    assert_allclose(drawn(fit, gdevs=hvi.GDevs(mesh, mesh)), drawn(fit), atol=1e-5)


@pytest.fixture(scope="module")
def without_drift():
    """A fit with a drift in k, of buckets whose k is constant; and that k."""
    rng = np.random.default_rng(0)
    k = 1 / (1 + np.exp(1 - 0.4 * rng.normal(size=12)))
    rain = rng.exponential(3, (12, 100))
    flow = np.array([by_loop(a, 1.0, 1.1, b)[0] for a, b in zip(k, rain, strict=True)])
    observed = {"flow": rng.normal(flow, 0.2)}
    data = hvi.SiteData(None, {"rain": rain}, observed, 0.2, obs_labels=np.arange(100))
    prob = bucket_problem(data, time_varying="k", approx=hvi.SiteEffectsApproximation())
    return hvi.solve(prob, SOLVER, key=0), k


@pytest.mark.slow
def test_a_drift_leaves_the_level_to_the_sites_and_is_uncertain(without_drift):
    fit, k = without_drift
    pred = hvi.predict_hvi(0, fit, n_sample_pred=400)
    level = np.asarray(pred.theta_M.sel(par="k"))
    assert np.all(np.abs(level.mean(axis=0) - k) < 3.5 * level.std(axis=0))
    low, high = np.quantile(np.asarray(pred.theta_T)[..., 0] - level[..., None], [0.05, 0.95], 0)
    assert np.mean((low < 0) & (high > 0)) > 0.8


@pytest.mark.slow
def test_a_run_in_parts_keeps_each_draws_drift(without_drift):
    fit = without_drift[0]
    data = fit.probo.train_data
    options = {"sites": "fitted", "n_sample_pred": 8}
    first = hvi.predict_hvi(0, fit, rows(data, slice(50)), **options)
    second = hvi.predict_hvi(1, fit, rows(data, slice(50, None)), start=first, **options)
    whole = hvi.predict_hvi(0, fit, data, **options)
    assert_allclose(second.theta_T.data, whole.theta_T.data[:, :, 50:], rtol=1e-4)
