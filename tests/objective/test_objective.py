"""The loss of each kind of model against its definition, written out in NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import internals, toys
from support.common import (
    as_fitted,
    with_state,
)
from support.toys import PRIORS, SD, assert_close

import hvi

pytestmark = pytest.mark.usefixtures("strict")
HALF_LOG_2PI = 0.5 * np.log(2 * np.pi)


def entropy(L):
    return stats.multivariate_normal(cov=L @ L.T).entropy()


def by_definition(prob, eps, log_var_of, fed=False):
    """nLy, the priors and the entropy of the linear model, for a covariate-only family."""
    q, data = prob.state.q, prob.train_data
    L_P = toys.factor(q["log_var_P"], q["rho_P"])
    means = toys.network_means(prob, extra=q["mu_P"] if fed else ())
    L = [toys.factor(v, q["rho_M"] if q["rho_M"].size else 0) for v in log_var_of(q, means)]
    nLy = prior = 0
    for eps_P, eps_M in zip(*eps, strict=True):
        c = q["mu_P"] + L_P @ eps_P
        zeta = toys.network_means(prob, extra=c if fed else ())
        zeta = zeta + np.einsum("ijk,ik->ij", L, eps_M)
        zeta += q.get("coupling", np.zeros((2, 1))) @ (c - q["mu_P"])
        y = toys.lines({"a": zeta[:, 0], "b": zeta[:, 1], "c": c}, data.xP)
        nLy -= np.sum(stats.norm(y, SD).logpdf(data.y_o) + HALF_LOG_2PI)
        for name, value in zip("abc", (*zeta.T, c), strict=True):
            prior -= stats.norm(*PRIORS[name]).logpdf(value).sum()
    return nLy / len(eps[0]), prior / len(eps[0]), entropy(L_P) + sum(map(entropy, L))


def linear_variance(q, means):
    return q["log_var_M"] + q["slope_M"] * (means - [1.0, -1.0]) / [1.5, 0.7]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"approx": hvi.MeanHVIApproximation(coupling=False), "cor_blocks": []},
        {"pbm_covars": "c"},
        {"f": hvi.PopulationModel(toys.lines)},
        {"approx": hvi.MeanVarSepHVIApproximation()},
        {"approx": hvi.MeanScalingHVIApproximation()},
        {"approx": hvi.MeanScalingHVIApproximation([("b",)])},
    ],
    ids=["default", "independent", "pbm_covars", "population", "sepvar", "scaling", "two scales"],
)
def test_the_terms_match_their_definition(changes):
    prob = as_fitted(toys.problem(**changes))

    def log_var_of(q, means):
        if isinstance(prob.approx, hvi.MeanScalingHVIApproximation):
            return q["log_var_M"] + toys.network_outputs(prob)[:, :1:-1]
        return prob.state.rows["log_var"] if prob.state.rows else linear_variance(q, means)

    eps = toys.noise(prob)
    nLy, prior, H = by_definition(prob, eps, log_var_of, fed="pbm_covars" in changes)
    found = hvi.elbo_components(0, prob, eps=eps)
    assert_close((found.nLy, found.neg_log_prior, found.entropy), (nLy, prior, H))
    assert_close(found.total, nLy + prior - H)


def test_the_gradient_matches_differences_of_the_definition():
    prob = as_fitted(toys.problem())
    eps, start = toys.noise(prob), {"g": prob.built.weights, "q": prob.state.q}
    gradient = hvi.elbo_components(0, prob, eps=eps, gradient=True).gradient
    assert gradient.pop("rows") == {}
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda a: rng.normal(size=a.shape), start)

    def total(h):
        at = jax.tree.map(lambda a, d: a + h * d, start, direction)
        moved = with_state(prob, at["g"], q=at["q"])
        nLy, prior, H = by_definition(moved, eps, linear_variance)
        return nLy + prior - H

    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert_close(slope, (total(1e-6) - total(-1e-6)) / 2e-6)


def test_chunks_of_sites_add_up_to_the_whole(monkeypatch):
    prob = as_fitted(toys.problem(approx=hvi.MeanVarSepHVIApproximation()))
    whole = hvi.elbo_components(0, prob, eps=toys.noise(prob), gradient=True)
    internals.patch(monkeypatch, "CHUNK_BYTES", 400)
    parts = hvi.elbo_components(0, prob, eps=toys.noise(prob), gradient=True)
    assert_close(vars(parts), vars(whole), atol=2e-3)


def test_draws_of_a_step_are_antithetic():
    prob = as_fitted(toys.problem(penalty=lambda y, theta, x: theta["a"] + theta["c"]))
    theta = toys.centre(prob)[0]
    found = hvi.elbo_components(3, prob, n_MC=2).loss_penalty
    assert_close(found, np.sum(theta["a"] + theta["c"]), rtol=1e-5)


def test_penalties_omitted_priors_and_a_custom_likelihood():
    prob = toys.problem(
        f=lambda theta, x: {"y": toys.line(theta, x), "pool": theta["k"] * theta["a"]},
        theta_fix={"k": [1.0, 2.0]},
        py=lambda y_o, y_pred, y_unc: jnp.abs(y_o - y_pred) * y_unc,
        train_data=toys.sites(y_sd=None, y_unc=3.0),
        penalty=lambda y, theta, x: jnp.sum(y["pool"]) * x["t"][0],
        weight_penalty=lambda g: jnp.sum(g.weights[0] ** 2),
    )
    prob = as_fitted(prob)
    (theta, y), data = toys.centre(prob), prob.train_data
    found = toys.point_loss(prob, omit_priors=True)
    assert_close(found.nLy, 3 * np.abs(data.y_o - y).sum())
    per_site = np.sum(3 * theta["a"] * data.xP["t"][:, 0])
    assert_close(found.loss_penalty, per_site + np.sum(prob.g.weights[0] ** 2))
    assert found.neg_log_prior == found.neg_log_jac == found.entropy == 0
