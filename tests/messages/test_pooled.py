"""Pooled models, sites without effects of their own, and one site, against closed forms."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from support import hierarchy
from support.hierarchy import C_SD, LOC, NOISE, SCALE, SOLVER

import hvi

POOLED = {"theta_M": {}, "theta_P": {"c": 0.0, "a": LOC}, "g": None, "approx": None}
GAMMA = 2.0, 2.0  # the shape and rate of one site's prior, whose log is skewed
N_DRAW = 4000  # gives means to 0.02 sds, and sds to 1%


def solved(prob, solver=SOLVER, **options):
    return hvi.solve(prob, solver, key=0, **options)


def new_sites(n_site=4):
    return hierarchy.sites(n_site, seed=1).replace(site_ids=100 + np.arange(n_site))


def linear_model(data, columns, sds):
    """The posterior of c and of the weights of `columns` (site, weight) in a; and the evidence."""
    n_obs = data.y_o.shape[1]
    design = np.column_stack([data.xP["t"].ravel(), np.repeat(columns, n_obs, axis=0)])
    prior = np.diag(np.square([C_SD, *sds]))
    residual = data.y_o.ravel() - LOC
    marginal = design @ prior @ design.T + NOISE**2 * np.eye(len(design))
    gain = np.linalg.solve(marginal, design @ prior).T
    mean = gain @ residual
    mean[1] += LOC
    sd = np.sqrt(np.diag(prior - gain @ design @ prior))
    evidence = stats.multivariate_normal.logpdf(residual, cov=marginal)
    return SimpleNamespace(mean=mean, sd=sd, evidence=evidence)


def assert_moments(draws, truth, gap=0.1, ratio=0.08):
    np.testing.assert_allclose((draws.mean(axis=0) - truth.mean) / truth.sd, 0, atol=gap)
    np.testing.assert_allclose(draws.std(axis=0) / truth.sd, 1, atol=ratio)


def reloaded(fit, tmp_path):
    hvi.save(tmp_path / "fit.hvi", fit)
    return hvi.load(tmp_path / "fit.hvi", f=hierarchy.line)


@functools.cache
def pooled():
    return solved(hierarchy.problem(**POOLED))


def exactly_pooled(data):
    return linear_model(data, np.ones((data.n_site, 1)), [SCALE])


@pytest.mark.parametrize("approx", [None, hvi.MeanHVIApproximation()], ids=["default", "mean"])
def test_a_pooled_model_has_the_exact_posterior_and_evidence(approx):
    fit = solved(hierarchy.problem(**POOLED | {"approx": approx})) if approx else pooled()
    truth = exactly_pooled(hierarchy.sites())
    drawn = hierarchy.sample(fit)
    assert drawn.theta_M.shape == (N_DRAW, 10, 0)
    assert drawn.population is None
    assert_moments(np.asarray(drawn.theta_P), truth)
    assert hvi.log_evidence(0, fit) == pytest.approx(truth.evidence, abs=0.15)


def test_a_pooled_model_predicts_a_site_that_is_left_out():
    data = hierarchy.sites()
    whole = exactly_pooled(data).evidence
    others = [data.subset(np.delete(np.arange(10), k)) for k in range(10)]
    exact = np.array([whole - exactly_pooled(some).evidence for some in others])
    with pytest.warns(UserWarning, match="Pareto k"):  # these sites do differ
        found = hvi.loo(0, pooled())
    assert np.median(np.abs(found.pointwise.data - exact)) < 0.1


def test_a_pooled_model_reads_no_covariates(tmp_path):
    fit = reloaded(pooled(), tmp_path)
    data = new_sites()
    bare = hvi.SiteData(None, data.xP, site_ids=data.site_ids)
    y = np.asarray(hvi.predict_hvi(0, fit, bare).y)
    np.testing.assert_array_equal(y, hvi.predict_hvi(0, pooled(), data).y)
    assert "pooled" in repr(fit)
    assert "Site" not in repr(fit)


def test_a_pooled_fit_takes_up_the_covariates_with_its_first_site_parameter():
    prob = pooled().probo.replace(theta_M={"a": LOC}, theta_P={"c": 0.0}, g=hierarchy.linear)
    hierarchy.assert_exact(hierarchy.sample(solved(prob)), hierarchy.exact(hierarchy.sites()))


def test_a_pooled_model_predicts_on_a_mesh():
    mesh = hvi.device_mesh(jax.devices()[:2])
    found = hvi.predict_hvi(0, pooled(), gdevs=hvi.GDevs(mesh, mesh))
    np.testing.assert_allclose(found.y, hvi.predict_hvi(0, pooled()).y, atol=1e-5)


def test_a_network_inside_f_may_be_the_only_unknown():
    def f(theta, x):
        return jax.vmap(theta["net"])(x["t"][:, None])[:, 0]

    data = hierarchy.sites()
    networks = {"net": hvi.MLP.create(0, [1, 1])}
    prob = hvi.HybridProblem(f=f, train_data=data, theta_M={}, priors={}, networks=networks)
    y = np.asarray(hvi.predict_point_hvi(solved(prob)).y)
    design = np.column_stack([data.xP["t"].ravel(), np.ones(y.size)])
    mode = np.linalg.solve(design.T @ design + NOISE**2 * np.eye(2), design.T @ data.y_o.ravel())
    np.testing.assert_allclose(y.ravel(), design @ mode, atol=0.05)


@pytest.mark.parametrize(
    "call",
    [
        functools.partial(hvi.sample_population, 0),
        functools.partial(hvi.sample_hmc, 0, population=True),
        hvi.site_effects_covariance,
        hvi.explained_variance,
        hvi.covariate_effects,
    ],
)
def test_there_is_no_population_to_report(call):
    with pytest.raises(ValueError, match="pooled: theta_M is empty"):
        call(pooled())
    with pytest.raises(ValueError, match="one site has none"):
        call(alone())


def test_settings_that_need_site_parameters_are_refused():
    with pytest.raises(ValueError, match="Leave pbm_covars out"):
        hierarchy.problem(**POOLED, pbm_covars=["c"])
    with pytest.raises(ValueError, match="groups and spatial shift the site parameters"):
        hierarchy.problem(**POOLED | {"approx": hvi.SiteEffectsApproximation(groups=["region"])})
    with pytest.raises(ValueError, match="would shift nothing"):
        hvi.Group("region", effects=[])
    with pytest.raises(ValueError, match="would shift nothing"):
        hvi.Matern(effects=[])


def standardised(data):
    return ((data.xM - data.xM.mean()) / data.xM.std())[:, 0]


def test_sites_without_effects_are_a_regression(tmp_path):
    data = hierarchy.sites()
    truth = linear_model(data, np.column_stack([np.ones(10), standardised(data)]), [SCALE] * 2)
    fit = reloaded(
        solved(hierarchy.problem(approx=hvi.SiteEffectsApproximation(effects=[]))), tmp_path
    )
    assert "effects=()" in repr(fit.probo.approx)
    draws = hierarchy.draws_of(hierarchy.sample(fit))
    assert_moments(draws[:, :3], truth)
    on_the_line = draws[:, 1:2] + draws[:, 2:3] * standardised(data)
    np.testing.assert_allclose(draws[:, 3:], on_the_line, atol=1e-3)
    assert hvi.log_evidence(0, fit) == pytest.approx(truth.evidence, abs=0.15)


def test_a_group_shifts_sites_that_have_no_effects():
    region = np.arange(10) % 5
    data = hierarchy.sites().replace(groups={"region": region})
    approx = hvi.SiteEffectsApproximation(effects=[], groups=["region"])
    fit = solved(hierarchy.problem(train_data=data, approx=approx))

    columns = np.column_stack([np.ones(10), standardised(data), np.eye(5)[region]])
    log_sds = np.linspace(-9, 4, 131)
    each = [linear_model(data, columns, [SCALE, SCALE, *[sd] * 5]) for sd in np.exp(log_sds)]
    logs = np.array([one.evidence for one in each]) + log_sds + np.log(log_sds[1] - log_sds[0])
    logs += hierarchy.SD_PRIOR.logpdf(np.exp(log_sds))
    weights = special.softmax(logs)
    mean = weights @ [one.mean[:3] for one in each]
    square = weights @ [one.mean[:3] ** 2 + one.sd[:3] ** 2 for one in each]
    truth = SimpleNamespace(mean=mean, sd=np.sqrt(square - mean**2))
    assert_moments(hierarchy.draws_of(hierarchy.sample(fit))[:, :3], truth, 0.12, 0.12)
    assert hvi.log_evidence(0, fit) == pytest.approx(special.logsumexp(logs), abs=0.3)


def one_site():
    return hierarchy.sites(1, n_obs=6)


@functools.cache
def alone():
    priors = {"a": dist.Gamma(*GAMMA), "c": dist.Normal(0.0, C_SD)}
    return solved(hierarchy.problem(train_data=one_site(), priors=priors, g=None))


@functools.cache
def exactly_alone():
    """The moments of c and log a, and the evidence, by quadrature."""
    data = one_site()
    cs = np.linspace(-4, 2, 301)
    log_as = np.linspace(-8, 2, 401)
    c, log_a = np.meshgrid(cs, log_as)
    y = np.exp(log_a)[..., None] + c[..., None] * data.xP["t"][0]
    logs = stats.norm.logpdf(data.y_o[0], y, NOISE).sum(axis=-1) + stats.norm.logpdf(c, 0, C_SD)
    logs += stats.gamma.logpdf(np.exp(log_a), GAMMA[0], scale=1 / GAMMA[1]) + log_a
    weights = special.softmax(logs).ravel()
    points = np.column_stack([c.ravel(), log_a.ravel()])
    mean = weights @ points
    evidence = special.logsumexp(logs) + np.log((cs[1] - cs[0]) * (log_as[1] - log_as[0]))
    return SimpleNamespace(mean=mean, sd=np.sqrt(weights @ points**2 - mean**2), evidence=evidence)


def unconstrained(drawn):
    return np.column_stack([drawn.theta_P, np.log(np.asarray(drawn.theta_M)[:, 0])])


def test_one_site_takes_the_users_prior():
    assert_moments(unconstrained(hierarchy.sample(alone())), exactly_alone(), 0.2, 0.2)
    assert hvi.log_evidence(0, alone()) == pytest.approx(exactly_alone().evidence, abs=0.06)


def test_the_terms_of_one_sites_loss_hold_the_users_prior():
    """The normal that stands for it has no Jacobian."""
    terms = hvi.elbo_components(0, alone(), n_MC=N_DRAW)
    log_a = unconstrained(hierarchy.sample(alone()))[:, 1]
    assert terms.neg_log_jac == pytest.approx(-log_a.mean(), abs=0.03)


@pytest.mark.slow
def test_chains_sample_one_site_under_the_users_prior():
    drawn = hvi.sample_hmc(0, alone(), n_sample=2000, target_accept=0.95, outputs=False)
    assert_moments(unconstrained(drawn), exactly_alone(), 0.07, 0.07)


def test_one_site_shows_no_population(tmp_path):
    fit = reloaded(alone(), tmp_path)
    shown = hvi.summary(fit)
    assert shown.site_effects is None
    assert shown.population is None
    assert "Omega" not in repr(fit)
    drawn = hierarchy.sample(fit)
    assert drawn.population is None
    sd = float(shown.theta_M.sel(par="a", stat="sd"))
    assert sd == pytest.approx(np.asarray(drawn.theta_M).std(), rel=0.1)
    with pytest.raises(ValueError, match="the only site"):
        hvi.loo(0, fit)


def test_new_sites_beside_one_follow_the_prior_whatever_their_covariates():
    prior = stats.gamma(GAMMA[0], scale=1 / GAMMA[1])
    data = new_sites()
    data = data.replace(xM=100 * data.xM)
    log_a = np.log(np.asarray(hvi.sample_posterior(0, alone(), data, n_sample_pred=N_DRAW).theta_M))
    ends = np.quantile(log_a[..., 0], [0.05, 0.95], axis=0).T
    np.testing.assert_allclose(ends, np.tile(np.log(prior.ppf([0.05, 0.95])), (4, 1)), atol=0.1)
    simulated = np.asarray(hvi.simulate(0, alone(), n_set=N_DRAW).theta_M).ravel()
    assert stats.kstest(simulated, prior.cdf).pvalue > 0.001


def test_one_site_is_no_start_for_the_network_of_many():
    fit = solved(hierarchy.problem(train_data=one_site()))
    more = solved(fit.probo.replace(train_data=hierarchy.sites()))
    hierarchy.assert_exact(hierarchy.sample(more), hierarchy.exact(hierarchy.sites()))


def test_a_population_stays_when_it_is_conditioned_on_one_site():
    one = hvi.condition(0, hierarchy.fit(), new_sites(1))
    sds = (hvi.sample_population(0, fit).sd for fit in (one, hierarchy.fit()))
    np.testing.assert_array_equal(*sds)
