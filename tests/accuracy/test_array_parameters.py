"""Default fits with an array at each site, against NumPyro's NUTS on the same hierarchy."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.distributions.transforms import ExpTransform, OrderedTransform, StickBreakingTransform
from numpyro.infer import MCMC, NUTS
from scipy import special, stats
from support.hierarchy import linear

import hvi

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]

N_SITE = 30
SOURCES = np.array([[2.0, 0.0, -1.0], [0.0, 1.5, -1.0], [1.0, -1.0, 0.5], [-0.5, 0.5, 1.0]])
TIMES = np.array([0.0, 0.2, 0.5, 1.0, 2.0, 4.0, 7.0, 12.0])


class Mixing:
    """The shares of three sources in four tracers, of which two have correlated offsets."""

    sd, drivers, transform = 0.2, {"sources": SOURCES}, StickBreakingTransform()
    priors: ClassVar = {
        "shared": dist.MultivariateNormal(np.zeros(2), 0.05**2 * np.array([[1, 0.9], [0.9, 1]])),
        "own": dist.Dirichlet(np.array([2.0, 2.0, 2.0])),
    }
    starts: ClassVar = {"shared": np.zeros(2), "own": np.full(3, 1 / 3)}
    true_shared, true_mean, true_slope = np.array([0.06, 0.04]), [0.3, -0.2], [0.5, -0.4]
    true_covariance = 0.6**2 * np.array([[1, 0.4], [0.4, 1]])
    # The first source takes a Beta(2, 4) share of the stick, and the second Beta(2, 2) of the rest.
    ends = special.logit(stats.beta(2, [4, 2]).ppf([[0.05], [0.95]])) + np.log([2, 1])
    loc, scale = ends.mean(axis=0), np.ptp(ends, axis=0) / (2 * stats.norm.ppf(0.95))

    @staticmethod
    def f(theta, x):
        return x["sources"] @ theta["own"] + jnp.pad(theta["shared"], (0, 2))


class Pools:
    """The sizes of three pools, of which two decay at ordered log rates that all sites share."""

    sd, drivers, transform = 0.15, {"t": TIMES}, ExpTransform()
    loc, scale = np.array([0.0, 0.5, -0.5]), np.array([0.7, 0.7, 0.5])
    priors: ClassVar = {
        "shared": dist.TransformedDistribution(
            dist.Normal(np.array([-1.0, 0.7]), 0.3), OrderedTransform()
        ),
        "own": dist.LogNormal(loc, scale),
    }
    starts: ClassVar = {"shared": np.array([-1.0, 1.0]), "own": np.ones(3)}
    true_shared, true_mean, true_slope = np.array([-1.2, 1.1]), [0.3, 0.4, -0.3], [0.3, -0.2, 0.1]
    true_covariance = 0.35**2 * (0.7 * np.eye(3) + 0.3)

    @staticmethod
    def f(theta, x):
        left = jnp.exp(-jnp.exp(theta["shared"]) * x["t"][:, None])
        return left @ theta["own"][:2] + theta["own"][2]


def outputs(case, shared, own):
    return jax.vmap(lambda own: case.f({"shared": shared, "own": own}, case.drivers))(own)


def simulated(case, seed=0):
    rng = np.random.default_rng(seed)
    x = stats.zscore(rng.normal(size=(N_SITE, 1)))
    effects = rng.multivariate_normal(case.true_mean, case.true_covariance, N_SITE)
    own = case.transform(effects + x * case.true_slope)
    return x, rng.normal(outputs(case, case.true_shared, own), case.sd)


def by_nuts(case, x, y):
    size = len(case.loc)

    def model():
        shared = numpyro.sample("shared", case.priors["shared"])
        mean = numpyro.sample("mean", dist.Normal(case.loc, case.scale))
        slope = numpyro.sample("slope", dist.Normal(0.0, case.scale))
        sd = numpyro.sample("sd", dist.Exponential(np.sqrt(6) / case.scale))
        factor = sd[:, None] * numpyro.sample("factor", dist.LKJCholesky(size, 2.0))
        effects = numpyro.sample("effects", dist.Normal().expand([N_SITE, size])) @ factor.T
        own = numpyro.deterministic("own", case.transform(mean + x * slope + effects))
        numpyro.sample("y", dist.Normal(outputs(case, shared, own), case.sd), obs=y)

    chain = MCMC(
        NUTS(model, target_accept_prob=0.9), num_warmup=1000, num_samples=6000, progress_bar=False
    )
    chain.run(jax.random.key(0))
    return {name: np.asarray(a, float) for name, a in chain.get_samples().items()}


def by_hvi(case, x, y):
    prob = hvi.HybridProblem(
        f=case.f,
        g=linear,
        train_data=hvi.SiteData(x, {k: a[None] for k, a in case.drivers.items()}, y, y_sd=case.sd),
        theta_P={"shared": case.starts["shared"]},
        theta_M={"own": case.starts["own"]},
        priors=case.priors,
        approx=hvi.SiteEffectsApproximation(),
    )
    fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)
    assert fit.info.converged
    pred = hvi.sample_posterior(0, fit, n_sample_pred=4000)
    above = {name: getattr(pred.population, name) for name in ("mean", "slope", "sd")}
    return above | {"shared": pred.theta_P.sel(par="shared"), "own": pred.theta_M.sel(par="own")}


@pytest.mark.parametrize("case", [Mixing, Pools], ids=["simplex", "vector"])
def test_an_array_at_each_site_matches_nuts(case):
    data = simulated(case)
    ours, theirs, misses = by_hvi(case, *data), by_nuts(case, *data), []
    for name, draws in ours.items():
        exact = theirs[name]
        draws = np.asarray(draws, float).reshape(-1, *exact.shape[1:])
        assert effective_sample_size(exact[None]).min() > 400
        gap = np.abs(draws.mean(axis=0) - exact.mean(axis=0)) / exact.std(axis=0)
        ratio = draws.std(axis=0) / exact.std(axis=0)
        print(line := f"{name}: gap {gap.max():.2f}, sds {ratio.min():.2f} to {ratio.max():.2f}")
        misses += [line] * (not (gap.max() < 0.3 and ratio.min() > 0.8 and ratio.max() < 1.25))
    assert not misses
