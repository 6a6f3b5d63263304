"""A linear model with one site effect, whose exact posterior is a sum over a grid of its sd.

y_ij = a_i + c t_ij + noise,      a_i = mean + slope x_i + sd e_i
"""

import functools
from types import SimpleNamespace

import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

import hvi

NOISE, LOC, SCALE, C_SD = 0.5, 1.0, 2.0, 1.5
# The sd's default prior. Its mean square is a third of the variance of a's prior.
SD_PRIOR = stats.expon(scale=SCALE / np.sqrt(6))
SOLVER = hvi.HybridPosteriorSolver()


def line(theta, x):
    return theta["a"] + theta["c"] * x["t"]


def linear(key, n_in, n_out):
    return hvi.MLP.create(key, [n_in, n_out])


def sites(n_site=10, seed=0, sd=0.6, n_obs=3):
    rng = np.random.default_rng(seed)
    x, t = rng.normal(size=(n_site, 1)), rng.uniform(0, 2, (n_site, n_obs))
    y = 0.5 + 0.8 * x + sd * rng.normal(size=x.shape) - t + NOISE * rng.normal(size=t.shape)
    return hvi.SiteData(5 + 3 * x, {"t": t}, y, y_sd=NOISE, covariates=["x"])


@functools.cache
def _problem():
    return hvi.HybridProblem(
        f=line,
        g=linear,
        train_data=sites(),
        theta_P={"c": 0.0},
        theta_M={"a": LOC},
        priors={"a": dist.Normal(LOC, SCALE), "c": dist.Normal(0.0, C_SD)},
        approx=hvi.SiteEffectsApproximation(),
    )


def problem(**changes):
    return _problem().replace(**changes)


@functools.cache
def fit():
    return hvi.solve(problem(), SOLVER, key=0)


def exact(data, keep=None, weight=1.0, sd_prior=SD_PRIOR):
    """Means and sds of c, mean, slope, sd and the sites; and the log evidence of sites `keep`."""
    n, x = data.n_site, ((data.xM - data.xM.mean()) / data.xM.std())[:, 0]
    seen = ~np.isnan(data.y_o) & (np.ones(n, bool) if keep is None else keep)[:, None]
    to_sites = np.column_stack([np.zeros(n), np.ones(n), x, np.eye(n)])
    design = to_sites[np.nonzero(seen)[0]]
    design[:, 0], residual = data.xP["t"][seen], data.y_o[seen] - LOC
    reported = np.vstack([np.eye(3, 3 + n), to_sites])
    grid, logs, moments = np.exp(np.linspace(-9, 4, 260)), [], []
    for sd in grid:
        prior = np.diag(np.array([C_SD, SCALE, SCALE, *[sd] * n]) ** 2)
        marginal = design @ prior @ design.T + NOISE**2 / weight * np.eye(len(design))
        gain = np.linalg.solve(marginal, design @ prior).T
        mean = reported @ gain @ residual + np.r_[0, LOC, 0, [LOC] * n]
        variance = np.diag(reported @ (prior - gain @ design @ prior) @ reported.T)
        moments.append([np.insert(mean, 3, sd), np.insert(variance + mean**2, 3, sd**2)])
        logs.append(stats.multivariate_normal.logpdf(residual, cov=marginal))
    logs = logs + sd_prior.logpdf(grid) + np.log(grid * np.log(grid[1] / grid[0]))
    mean, square = np.tensordot(special.softmax(logs), moments, 1)
    return SimpleNamespace(
        mean=mean, sd=np.sqrt(square - mean**2), evidence=special.logsumexp(logs)
    )


def draws_of(pred):
    """In the order of `exact`."""
    above = pred.population.by_name().values()
    return np.column_stack([np.asarray(pred.theta_P), *above, np.asarray(pred.theta_M)[..., 0]])


def assert_exact(pred, truth, gap=0.12, ratio=0.1):
    draws = draws_of(pred)
    np.testing.assert_allclose((draws.mean(axis=0) - truth.mean) / truth.sd, 0, atol=gap)
    np.testing.assert_allclose(draws.std(axis=0) / truth.sd, 1, atol=ratio)


def sample(fit, **options):
    return hvi.sample_posterior(0, fit, n_sample_pred=4000, **options)
