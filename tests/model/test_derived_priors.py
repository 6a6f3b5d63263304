"""Priors for which NumPyro's own density or support is not that of their draws."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import transforms as nt
from scipy import integrate, stats

import hvi
from hvi._model.parameters import parameter_of

Folded = dist.FoldedDistribution
Transformed = dist.TransformedDistribution
FOLDED_NORMAL = Folded(dist.Normal(1.0, 2.0))
SHARES = dist.Categorical(np.array([0.25, 0.75]))


def steps(masses, edges):
    return stats.rv_histogram((masses, edges), density=False)


def folded_gamma():
    """|x - 1|, for x from Gamma(2, 1)."""

    class FoldedGamma(stats.rv_continuous):
        def _pdf(self, y):
            return stats.gamma.pdf(1 + y, 2) + stats.gamma.pdf(1 - y, 2)

    return FoldedGamma(a=0)


PRIORS = {
    "normal": (FOLDED_NORMAL, stats.foldnorm(0.5, scale=2)),
    "cauchy": (Folded(dist.Cauchy(1.0, 2.0)), stats.foldcauchy(0.5, scale=2)),
    "by abs": (Transformed(dist.Normal(1.0, 2.0), nt.AbsTransform()), stats.foldnorm(0.5, scale=2)),
    "then shifted": (
        Transformed(FOLDED_NORMAL, nt.AffineTransform(3.0, 2.0)),
        stats.foldnorm(0.5, 3, 4),
    ),
    "first shifted": (
        Folded(Transformed(dist.Gamma(2.0, 1.0), nt.AffineTransform(-1.0, 1.0))),
        folded_gamma(),
    ),
    "positive": (Folded(dist.LogNormal(0.0, 0.5)), stats.lognorm(0.5)),
    "negative": (Folded(dist.Uniform(-3.0, -1.0)), stats.uniform(1, 2)),
    "across zero": (Folded(dist.Uniform(-1.0, 3.0)), steps([1, 1], [0, 1, 3])),
    "mixture": (
        dist.MixtureGeneral(SHARES, [dist.Uniform(0.0, 1.0), dist.Uniform(0.0, 3.0)]),
        steps([1, 1], [0, 1, 3]),
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_support_quantiles_density_and_draws(name):
    prior, known = PRIORS[name]
    (one,) = parameter_of("a", prior, None).coordinates
    assert_allclose(one.transform.on_host([-np.inf, np.inf]), known.support())

    zeta = one.loc + one.scale * stats.norm.ppf([0.05, 0.3, 0.95])
    theta = one.transform.on_host(zeta)
    assert_allclose(known.cdf(theta[[0, 2]]), [0.05, 0.95], atol=2e-3)

    density = jax.jit(jax.vmap(jax.value_and_grad(one.neg_log_prior)))
    values, slopes = density(jnp.asarray(zeta, jnp.float32))
    assert_allclose(-values, known.logpdf(theta), atol=1e-5)
    assert np.isfinite(slopes).all()

    draws = one.prior.sample(jax.random.key(0), (4000,))
    assert np.mean(draws < theta[1]) == pytest.approx(known.cdf(theta[1]), abs=0.03)


def test_each_entry_of_an_array_has_its_own_fold():
    prior = Folded(dist.LogNormal(np.array([0.0, 2.0]), 0.5))
    coordinates = parameter_of("a", prior, None, (2,)).coordinates
    assert_allclose([one.loc for one in coordinates], [0, 2], atol=1e-3)


def test_a_fit_with_a_folded_prior(tmp_path):
    """The global `c` has an observation of its own at each site, so its posterior is known."""
    y = np.column_stack([np.linspace(-1, 1, 8), np.full(8, 2.0)])
    prob = hvi.HybridProblem(
        f=level_and_constant,
        train_data=hvi.SiteData(None, {"t": np.zeros((8, 2))}, y, y_sd=1.0),
        theta_M={"level": 0.0},
        theta_P={"c": 1.0},
        priors={"level": dist.Normal(0.0, 1.0), "c": Folded(dist.Normal(0.3, 0.7))},
    )
    fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0, progress=False)
    grid = np.linspace(0, 5, 2001)
    mass = stats.foldnorm.pdf(grid, 0.3 / 0.7, scale=0.7) * stats.norm.pdf(grid, 2, 8**-0.5)
    mean = integrate.trapezoid(grid * mass) / integrate.trapezoid(mass)
    draws = np.asarray(hvi.sample_posterior(0, fit, n_sample_pred=1000).theta_P)
    assert draws.mean() == pytest.approx(mean, abs=0.1)

    hvi.save(tmp_path / "fit.hvi", fit)
    loaded = hvi.load(tmp_path / "fit.hvi", f=level_and_constant)
    assert_allclose(hvi.sample_posterior(0, loaded, n_sample_pred=1000).theta_P, draws)


def level_and_constant(theta, x):
    return jnp.stack([theta["level"], theta["c"]])
