"""A small linear problem that most tests share, so that they also share compiled code."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from numpy.testing import assert_allclose, assert_array_equal

import hvi
from support.common import (
    quietly,
    shared_problems,
    values,
)

N_SITE, N_OBS, SD = 12, 5, 0.3
PRIORS = {"c": (0.5, 2.0), "a": (1.0, 1.5), "b": (-1.0, 0.7)}
SOLVER = hvi.HybridPosteriorSolver(n_MC=2)
CONSTANT = hvi.HybridPosteriorSolver(alg=optax.adam(0.02), n_MC=2)


def line(theta, x):
    return theta["a"] + theta["b"] * x["t"] + theta["c"] * x["t"] ** 2


def lines(theta, x):
    return line({name: value[:, None] for name, value in theta.items()}, x)


def sites(n_site=N_SITE, seed=0, **changes):
    """Sites whose `a` and `b` follow two covariates in large raw units."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n_site, 2))
    t = np.sort(rng.uniform(0.1, 2, (n_site, N_OBS)), axis=1)
    theta = {"a": 1 + 0.5 * z[:, 0], "b": -1 + 0.3 * z[:, 1], "c": np.full(n_site, 0.8)}
    given = {
        "xM": z * [10, 0.1] + [100, 3],
        "xP": {"t": t},
        "y_o": lines(theta, {"t": t}) + SD * rng.normal(size=t.shape),
        "y_sd": SD,
        "site_ids": [f"s{seed}-{i}" for i in range(n_site)],
        "covariates": ["u", "v"],
    }
    return hvi.SiteData(**given | changes)


@shared_problems
def problem(**changes):
    """A linear model with normal priors, in three batches."""
    given = {
        "f": line,
        "train_data": sites(),
        "theta_P": {"c": 0.4},
        "theta_M": {"a": 1.2, "b": -0.8},
        "priors": {name: dist.Normal(*p) for name, p in PRIORS.items()},
        "n_batch": 4,
        "approx": hvi.MeanHVIApproximation(),
    }
    return hvi.HybridProblem(**given | changes)


def solve(prob, solver=SOLVER, key=0, **options):
    return quietly(hvi.solve, prob, solver, key=key, **{"epochs": 4} | options)


def noise(prob, n_draw=2, seed=1):
    rng = np.random.default_rng(seed)
    shapes = (n_draw, len(prob.theta_P)), (n_draw, prob.n_site, len(prob.theta_M))
    return tuple(rng.normal(size=shape) for shape in shapes)


def assert_same(a, b):
    jax.tree.map(assert_array_equal, a, b)


def assert_close(a, b, rtol=2e-4, atol=2e-4):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=rtol, atol=atol), a, b)


def assert_same_fit(a, b):
    assert_same((a.losses, values(a.probo)), (b.losses, values(b.probo)))


def factor(log_var, rho):
    """L of one full block, from its definition."""
    U = np.eye(len(log_var))
    U.T[np.tril_indices(len(U), -1)] = rho
    return np.exp(0.5 * np.asarray(log_var, float))[:, None] * (U / np.linalg.norm(U, axis=0)).T


def _regression(x, weights, directions, offsets, loadings, bounds, trend):
    """One output of the default g under site effects, as docs/file-format.md defines it."""
    within = np.clip(x, *bounds)
    reach = np.maximum((bounds[1] - bounds[0]) / 4, 1e-30)
    z = within + reach * np.tanh((x - within) / reach)
    basis = np.column_stack([np.ones(len(x)), z, np.tanh(z @ directions.T + offsets)])
    return basis @ (np.append(1, weights) @ loadings) + weights[-1] * (x - z) @ trend


def network_outputs(prob, xM=None, extra=()):
    """The default network in NumPy, from raw covariates: (site, output)."""
    raw = prob.train_data.xM
    h = ((raw if xM is None else xM) - raw.mean(axis=0)) / raw.std(axis=0)
    h = np.column_stack([h, np.tile(extra, (len(h), 1))])
    g = prob.g
    if not isinstance(g, hvi.MLP):
        each = zip(g.weights, *g.features, strict=True)
        return np.column_stack([_regression(h, *of_output) for of_output in each])
    for w, b in zip(g.weights[:-1], g.biases[:-1], strict=True):
        h = np.tanh(h @ w.T + b)
    return h @ g.weights[-1].T + g.biases[-1]


def network_means(prob, xM=None, extra=()):
    loc, scale = np.array([PRIORS[name] for name in prob.theta_M]).T
    return loc + scale * network_outputs(prob, xM, extra)[:, : len(loc)]


def centre(prob):
    """The parameters and the prediction at the centre of a covariate-only posterior."""
    theta = dict(zip(prob.theta_M, network_means(prob).T, strict=True))
    theta |= {name: np.full(prob.n_site, value) for name, value in prob.theta_P.items()}
    return theta, lines(theta, prob.train_data.xP)


def point_loss(prob, data=None, **options):
    return hvi.elbo_components(0, prob, data, objective="point", **options)


def broken_line(theta, x):
    """Finite everywhere, but with an infinite slope in `b` where the driver `bad` is 1."""
    nothing = theta["b"] - jax.lax.stop_gradient(theta["b"])
    return line(theta, x) + jnp.sqrt(1 - x["bad"] + x["bad"] * nothing)
