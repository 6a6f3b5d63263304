"""Priors, their transforms, and the scalings of the network that follow from them."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import internals, toys
from support.toys import assert_close

import hvi

pytestmark = pytest.mark.usefixtures("strict")


def affine(base, loc, scale):
    return dist.TransformedDistribution(base, dist.transforms.AffineTransform(loc, scale))


FAMILIES = {
    "lognormal": (dist.LogNormal(0.2, 0.5), stats.lognorm(0.5, scale=np.exp(0.2))),
    "gamma": (dist.Gamma(2.0, 3.0), stats.gamma(2, scale=1 / 3)),
    "beta": (dist.Beta(2.0, 5.0), stats.beta(2, 5)),
    "uniform": (dist.Uniform(-2.0, 3.0), stats.uniform(-2, 5)),
    "student": (dist.StudentT(3.0, 1.0, 2.0), stats.t(3, 1, 2)),
    "halfnormal": (dist.HalfNormal(2.0), stats.halfnorm(scale=2)),
    "halfcauchy": (dist.HalfCauchy(2.0), stats.halfcauchy(scale=2)),
    "exponential": (dist.Exponential(2.0), stats.expon(scale=0.5)),
    "inversegamma": (dist.InverseGamma(3.0, 2.0), stats.invgamma(3, scale=2)),
    "weibull": (dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    "laplace": (dist.Laplace(100.0, 0.01), stats.laplace(100, 0.01)),
    "truncated": (
        dist.TruncatedNormal(1.0, 2.0, low=0.0, high=4.0),
        stats.truncnorm(-0.5, 1.5, 1, 2),
    ),
    "negative": (dist.TruncatedNormal(0.0, 1.0, high=0.0), stats.truncnorm(-np.inf, 0)),
    "loguniform": (dist.LogUniform(0.1, 10.0), stats.loguniform(0.1, 10)),
    "scaled": (affine(dist.Beta(2.0, 5.0), 0.25, 0.3), stats.beta(2, 5, 0.25, 0.3)),
    "shifted": (affine(dist.Gamma(2.0, 3.0), -4.0, 2.0), stats.gamma(2, -4, 2 / 3)),
    "mirrored": (affine(dist.Weibull(2.0, 1.5), 1.0, -1.0), stats.weibull_max(1.5, 1, 2)),
    "twice": (affine(affine(dist.Uniform(), 1.0, 2.0), 0.0, 3.0), stats.uniform(3, 6)),
    "exponentiated": (
        dist.TransformedDistribution(dist.Uniform(-1.0, 2.0), dist.transforms.ExpTransform()),
        stats.loguniform(np.exp(-1), np.exp(2)),
    ),
    "open": (dist.TruncatedNormal(0.0, 1.0, low=1.0, high=np.inf), stats.truncnorm(1, np.inf)),
    "pareto": (dist.Pareto(2.0, 3.0), stats.pareto(3, scale=2)),
}


def drivers_only(theta, x):
    return x["t"]


def families():
    return toys.problem(
        f=drivers_only,
        theta_P={},
        theta_M={name: known.ppf(0.3) for name, (_, known) in FAMILIES.items()},
        priors={name: prior for name, (prior, _) in FAMILIES.items()},
        cor_blocks=[],
    )


def test_priors_of_many_families(compilations):
    # NumPyro's own code mixes types and ranks.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        prob = families()
        theta = hvi.predict_point_hvi(prob).theta_M
        found = toys.point_loss(prob)
        with compilations() as seen:
            toys.point_loss(prob.replace(train_data=toys.sites(seed=1)))
    assert not seen
    expected = 0
    for p, (name, (_, known)) in zip(prob.model.pars.M, FAMILIES.items(), strict=True):
        ends = p.transform.on_host(p.loc + p.scale * stats.norm.ppf([0.05, 0.95]))
        assert_close(np.sort(known.cdf(ends)), np.array([0.05, 0.95]))
        at = np.asarray(theta.sel(par=name), float)
        assert np.abs(known.cdf(at) - 0.3).max() < 0.15, name  # near the start
        expected -= known.logpdf(at).sum()
        step = p.transform.on_host(0.3 + 1e-6) - p.transform.on_host(0.3 - 1e-6)
        assert_close(p.transform.slope(np.array(0.3)), step / 2e-6)
    assert_close(found.neg_log_prior, expected)


def test_an_improper_prior_is_refused():
    flat = dist.ImproperUniform(dist.constraints.positive, (), ())
    with pytest.raises(ValueError, match="Give a proper prior"):
        toys.problem(priors=toys.problem().priors | {"c": flat})


def test_the_jacobian_carries_priors_to_the_unconstrained_scale():
    softplus = dist.transforms.SoftplusTransform()
    priors = {"c": dist.Gamma(2.0, 3.0), "a": dist.Uniform(1.0, 4.0), "b": dist.Normal(0.0, 1.0)}
    prob = toys.problem(priors=priors, transforms={"c": softplus})
    found = hvi.elbo_components(0, prob, eps=jax.tree.map(np.zeros_like, toys.noise(prob)))
    a = np.asarray(hvi.predict_point_hvi(prob).theta_M.sel(par="a"))
    assert_close(found.neg_log_jac, -np.log((a - 1) * (4 - a) / 3).sum() - np.log(-np.expm1(-0.4)))


def test_lognormal_from_mode():
    prior = hvi.lognormal_from_mode(2.0, q95=7.0)
    assert np.exp(prior.loc - prior.scale**2) == pytest.approx(2.0)
    assert stats.lognorm(prior.scale, scale=np.exp(prior.loc)).ppf(0.95) == pytest.approx(7.0)


@pytest.mark.parametrize("scaling", ["prior", "normal", "range", "none"])
def test_scalings(scaling):
    last = "logistic" if scaling in ("normal", "range") else "identity"
    g = hvi.MLP([np.zeros((2, 2))], [np.array([0.4, -2.0])], [last])
    found = np.asarray(hvi.predict_point_hvi(toys.problem(g=g, scaling=scaling)).theta_M)[0]
    h, prior = g.biases[0], stats.norm([1.0, -1.0], [1.5, 0.7])
    u, low, high = stats.logistic.cdf(h), prior.ppf(0.05), prior.ppf(0.95)
    expected = {
        "prior": prior.ppf(stats.norm.cdf(h)),
        "normal": prior.ppf(u),
        "range": low + u * (high - low),
        "none": h,
    }
    assert_close(found, expected[scaling])


def test_julias_scalings_need_outputs_in_the_unit_interval():
    with pytest.raises(ValueError, match="End g with a sigmoid"):
        toys.problem(g=hvi.MLP.create(0, [2, 4, 2]), scaling="normal")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_default_transform_is_onto_the_support(name):
    prior, known = FAMILIES[name]
    ends = internals.default_transform(name, prior).on_host([-np.inf, np.inf])
    assert_close(np.sort(ends), np.array(known.support()), rtol=1e-6, atol=1e-7)
