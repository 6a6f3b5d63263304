"""Fits by messages against exact posteriors."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import hierarchy
from support.hierarchy import SOLVER, assert_exact, exact, problem, sample, sites

import hvi

pytestmark = pytest.mark.filterwarnings("error::hvi.ConvergenceWarning")


def test_population_and_sites_match_quadrature():
    fit = hierarchy.fit()
    assert fit.info.converged and 32 * fit.info.steps + 256 <= 4000
    assert_exact(sample(fit), exact(sites()))


def test_an_sd_that_the_data_hardly_inform():
    data = sites(seed=3, sd=0.0)
    assert_exact(sample(hvi.solve(problem(train_data=data), SOLVER, key=1)), exact(data))


def test_a_new_site_has_the_spread_of_the_drawn_population():
    new = hvi.SiteData(sites().xM.mean(keepdims=True), {"t": np.ones((1, 3))}, site_ids=["new"])
    pred = sample(hierarchy.fit(), data=new)
    mean, sd = (np.asarray(a)[:, 0] for a in (pred.population.mean, pred.population.sd))
    assert stats.kstest((np.asarray(pred.theta_M)[:, 0, 0] - mean) / sd, "norm").pvalue > 0.001
    np.testing.assert_array_equal(
        hvi.sample_population(0, hierarchy.fit(), 50).sd.data[:, 0], sd[:50]
    )


def test_the_users_prior_of_an_sd():
    prior = dist.Gamma(20.0, 10.0)
    same = stats.gamma(20, scale=0.1)
    prob = problem(approx=hvi.SiteEffectsApproximation(sd_priors={"a": prior}))
    assert_exact(sample(hvi.solve(prob, SOLVER, key=0)), exact(sites(), sd_prior=same))


def test_a_weighted_likelihood():
    fit = hvi.solve(problem(likelihood_weight=0.25), SOLVER, key=0)
    assert_exact(sample(fit), exact(sites(), weight=0.25))


def test_few_draws_and_few_epochs_still_give_the_posterior():
    with pytest.warns(hvi.ConvergenceWarning):
        fit = hvi.solve(problem(), hvi.HybridPosteriorSolver(n_MC=3), key=0, epochs=3)
    assert_exact(sample(fit), exact(sites()))


def test_a_parameter_without_an_effect_follows_the_network():
    priors, data = problem().priors, sites()
    data = data.replace(xM=None, covariates=None)
    approx = hvi.SiteEffectsApproximation(effects=["a"])
    both = problem(train_data=data, theta_P={}, theta_M={"c": 0.0, "a": 1.0}, approx=approx)
    assert priors["c"].scale == hierarchy.C_SD  # with no covariates, it is a global in all but name
    ours, theirs = (sample(hvi.solve(p, SOLVER, key=0)) for p in (both, problem(train_data=data)))
    c, a = np.moveaxis(np.asarray(ours.theta_M), -1, 0)
    assert np.ptp(c, axis=1).max() < 1e-5 and not ours.population.sd.data[:, 0].any()
    found = np.column_stack([c[:, 0], a, a[:, 0] + c[:, 0]])
    c, a = np.asarray(theirs.theta_P), np.asarray(theirs.theta_M)[..., 0]
    expected = np.column_stack([c, a, a[:, 0] + c[:, 0]])
    assert_allclose(found.mean(axis=0), expected.mean(axis=0), atol=0.03)
    assert_allclose(found.std(axis=0), expected.std(axis=0), rtol=0.08)


@pytest.mark.parametrize("n_other", [0, pytest.param(11, marks=pytest.mark.slow)])
def test_a_site_against_a_steep_wall(n_other):
    """Half of the sites are only known to lie above zero, where hardly a draw has a gradient."""
    names = ["a", *(f"b{k}" for k in range(n_other))]
    wall = np.arange(20)[:, None] % 2 * np.eye(len(names))[0]
    y = np.random.default_rng(0).normal(0, 1, wall.shape)

    def f(theta, x):
        values = jnp.stack([theta[name] for name in names])
        return jnp.where(x["wall"], jnp.minimum(20 * values, 0), values)

    prob = hvi.HybridProblem(
        f=f,
        train_data=hvi.SiteData(None, {"wall": wall}, np.where(wall, 0, y), y_sd=0.5),
        theta_M=dict.fromkeys(names, 0.0),
        priors=dict.fromkeys(names, dist.Normal(0.0, 0.01)),
        cor_blocks=[],
        approx=hvi.SiteEffectsApproximation(
            sd_priors=dict.fromkeys(names, dist.LogNormal(0, 0.01))
        ),
    )
    a = np.linspace(-6, 6, 4001)
    weights = special.softmax(-0.5 * a**2 - 2 * np.minimum(20 * a, 0) ** 2)
    mean, sd = weights @ a, np.sqrt(weights @ a**2 - (weights @ a) ** 2)
    drawn = np.asarray(sample(hvi.solve(prob, SOLVER, key=0)).theta_M)[:, 1::2, 0]
    assert_allclose([drawn.mean() / sd, drawn.std(axis=0).mean() / sd], [mean / sd, 1], atol=0.12)


def test_many_draws_at_many_sites_of_four_parameters():
    """Large arrays take other paths through the compiler."""
    names, y = list("abcd"), np.random.default_rng(0).normal(0, 2**0.5, (200, 4))
    prob = hvi.HybridProblem(
        f=lambda theta, x: jnp.stack([theta[name] for name in names]) * x["one"],
        train_data=hvi.SiteData(None, {"one": np.ones(y.shape)}, y, y_sd=1.0),
        theta_M=dict.fromkeys(names, 0.0),
        priors=dict.fromkeys(names, dist.Normal(0.0, 0.01)),
        cor_blocks=[],
        approx=hvi.SiteEffectsApproximation(
            sd_priors=dict.fromkeys(names, dist.LogNormal(0, 0.01))
        ),
    )
    pred = hvi.sample_posterior(0, hvi.solve(prob, SOLVER, key=0), n_sample_pred=200)
    assert_allclose(np.std(np.asarray(pred.theta_M) - y / 2, axis=(0, 1)), 0.5**0.5, rtol=0.03)


def test_skewed_sites_match_quadrature():
    """Binary outcomes, where Gaussian variational inference is a fifth too narrow."""
    rng = np.random.default_rng(0)
    y = 1.0 * (rng.logistic(size=(60, 4)) < rng.normal(-1, 2.5, (60, 1)))
    prob = hvi.HybridProblem(
        f=lambda theta, x: theta["a"] * x["one"],
        py=hvi.Likelihood(lambda logit, *_: dist.Bernoulli(logits=logit)),
        train_data=hvi.SiteData(None, {"one": np.ones(y.shape)}, y),
        theta_M={"a": 0.0},
        priors={"a": dist.Normal(0.0, 3.0)},
        approx=hvi.SiteEffectsApproximation(),
    )
    mean, sd = np.meshgrid(np.linspace(-5, 2, 60), np.linspace(0.3, 8, 70))
    a, hits = mean[..., None] + sd[..., None] * (e := np.linspace(-6, 6, 200)), y.sum(1).astype(int)
    each = stats.binom.pmf(np.arange(5)[:, None, None, None], 4, special.expit(a)) * np.exp(
        -e * e / 2
    )
    log = np.log(each.sum(-1))[hits].sum(0)
    log += stats.norm.logpdf(mean, 0, 3 * np.sqrt(2 / 3)) + stats.expon.logpdf(
        sd, 0, 3 / np.sqrt(6)
    )
    weights = special.softmax(log)
    above = [[np.sum(weights * v**p) for v in (mean, sd)] for p in (1, 2)]
    own = [
        np.sum(weights * (each * a**p).sum(-1) / each.sum(-1), axis=(1, 2))[hits] for p in (1, 2)
    ]
    first, second = np.hstack([above, own])
    truth = hierarchy.SimpleNamespace(mean=first, sd=np.sqrt(second - first**2))
    assert_exact(sample(hvi.solve(prob, SOLVER, key=0)), truth, gap=0.25, ratio=0.13)


def test_new_sites_are_conditioned_on_their_observations():
    fit, new = hierarchy.fit(), sites(seed=5).replace(site_ids=list("abcdefghij"))
    pred = sample(hvi.condition(0, fit, new))
    x = (new.xM - sites().xM.mean()) / sites().xM.std()
    mean, slope, sd = (draws[:, None] for draws in pred.population.by_name().values())
    left = (new.y_o - np.asarray(pred.theta_P)[..., None] * new.xP["t"]).sum(axis=2)
    precision = sd**-2 + 3 / hierarchy.NOISE**2
    centre = ((mean + slope * x.T) / sd**2 + left / hierarchy.NOISE**2) / precision
    z = (np.asarray(pred.theta_M)[..., 0] - centre) * np.sqrt(precision)
    assert_allclose([z.mean(axis=0), z.std(axis=0) - 1], 0, atol=0.06)


@pytest.mark.slow
def test_hmc_samples_the_whole_model():
    options = {"n_chain": 2, "n_warmup": 150, "n_sample": 1200, "outputs": False}
    result = hvi.sample_hmc(0, hierarchy.fit(), population=True, target_accept=0.9, **options)
    assert_exact(result, exact(sites()), gap=0.15, ratio=0.15)
    table = result.comparison()
    assert list(table.index) == ["c", "a", "mean a", "slope a ~ x", "sd a"]
    assert_allclose(table["sd_ratio"], 1, atol=0.2)
    assert hvi.to_datatree(result)["sample_stats"]["energy"].shape == (2, 1200)


def test_the_prior_of_site_effects_is_simulated():
    sim = hvi.simulate(0, hierarchy.fit(), n_set=600)
    mean, slope, sd = sim.population.by_name().values()
    x = (sites().xM - sites().xM.mean()) / sites().xM.std()
    effects = (np.asarray(sim.theta_M)[..., 0].T - mean - slope * x) / sd
    standard = (mean - 1) / 2, slope / 2, np.asarray(sim.theta_P)[:, 0] / 1.5, effects.ravel()
    assert min(stats.kstest(draws, "norm").pvalue for draws in standard) > 0.001
    assert stats.kstest(sd, hierarchy.SD_PRIOR.cdf).pvalue > 0.001
    fewer = hvi.simulate(0, hierarchy.fit(), n_set=2)
    assert_allclose(np.asarray(fewer.y_rep), np.asarray(sim.y_rep)[:2], rtol=1e-4)


def test_a_curved_network_on_few_sites_has_uncertain_slopes():
    fit = hvi.solve(problem(g=hvi.MLP.create(0, [1, 4, 4, 1])), SOLVER, key=0)
    x = (sites().xM - sites().xM.mean()) / sites().xM.std()
    slope = 2 * jax.vmap(jax.grad(lambda x: fit.probo.g(x)[0]))(jnp.asarray(x, "float32")).mean()
    drawn = hvi.sample_population(0, fit, 4000).slope.data
    assert abs(drawn.mean() - slope) < 0.5 * drawn.std()
    straight = exact(sites())
    assert abs(drawn.mean() - straight.mean[2]) < straight.sd[2] < 2 * drawn.std()


@pytest.mark.slow
def test_errors_proportional_to_a_decay_match_nlmixr2():
    """Early draws meet gradients of 1e20. The reference is FOCEi of nlmixr2 5.0 on these data."""
    rng, t = np.random.default_rng(0), np.array([1.0, 4, 8, 16])
    weight, y = rng.normal(0, 0.2, 40), []
    for w in weight:
        cl, v = rng.lognormal([1 + 0.75 * w, 3 + w], 0.25)
        y.append(100 / v * np.exp(-cl / v * t) * rng.normal(1, 0.1, 4))
    prob = hvi.HybridProblem(
        f=lambda theta, x: 100 / theta["v"] * jnp.exp(-theta["cl"] / theta["v"] * t),
        train_data=hvi.SiteData(weight[:, None], {}, np.array(y)),
        theta_M={"cl": 3.0, "v": 20.0},
        theta_P={"prop": 0.2},
        priors={"cl": dist.LogNormal(1, 1), "v": dist.LogNormal(3, 1), "prop": dist.HalfNormal(1)},
        py=hvi.Likelihood(lambda y, y_unc, theta: dist.Normal(y, theta["prop"] * y)),
        g=lambda key, n_in, n_out: hvi.MLP.create(key, [n_in, n_out]),
        approx=hvi.SiteEffectsApproximation(),
    )
    for key in range(4):
        fit = hvi.solve(prob, SOLVER, key=key)
        population = hvi.sample_population(0, fit)
        means = np.array([0.937, 3.021]) + np.array([0.392, 0.639]) * weight.mean()
        assert fit.info.converged
        assert fit.theta_P["prop"] == pytest.approx(0.0999, abs=0.004)
        np.testing.assert_allclose(population.mean.mean("draw"), means, atol=0.02)
        np.testing.assert_allclose(population.sd.mean("draw"), [0.250, 0.236], atol=0.03)
