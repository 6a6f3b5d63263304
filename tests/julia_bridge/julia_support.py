"""What the tests of the Julia bridge share: models, problems, and finding Julia."""

import dataclasses
import tomllib
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import hvi

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = Path(__file__).parent / "fixtures"
SATURATION = """
(θ, x) -> θ.a .* x.t ./ (θ.b .+ x.t) .+ θ.c * x.depth .+ θ.d * x.W[1, 2] .+ θ.e * x.W[2, 3]
"""


def saturation(theta, x):
    level = theta["c"] * x["depth"] + theta["d"] * x["W"][0, 1] + theta["e"] * x["W"][1, 2]
    return theta["a"] * x["t"] / (theta["b"] + x["t"]) + level


def expected():
    """What HVI.jl computes from the problems in the fixture."""
    return tomllib.loads((FIXTURES / "expected.toml").read_text(encoding="utf-8"))


def sites(n=12, seed=0, **changes):
    rng = np.random.default_rng(seed)
    y_o = rng.uniform(0.5, 1.5, (n, 4))
    y_o[1, 3] = np.nan
    given = {
        "xM": rng.normal([100, 0], [20, 0.01], (n, 2)),
        "xP": {
            "t": np.array([[0.2, 0.5, 1.0, 3.0]]),
            "depth": rng.uniform(size=n),
            "W": rng.uniform(size=(n, 2, 3)),
        },
        "y_o": y_o,
        "y_sd": 0.2,
        "site_ids": [f'Tharandt "ü"\n{seed}-{i}' for i in range(n)],
        "covariates": ["height", "slope"],
        "obs_labels": np.arange("2020-01-01", "2020-01-05", dtype="datetime64[D]"),
    }
    return hvi.SiteData(**given | changes)


def problem(**changes):
    settings = {
        "f": saturation,
        "train_data": sites(),
        "test_data": sites(3, 1),
        "theta_P": {"d": 0.6, "c": 0.3},
        "theta_M": {"b": 0.4, "a": 0.8},
        "theta_fix": {"e": 0.2, "unused": np.arange(6.0).reshape(2, 3)},
        "priors": {
            "a": dist.LogNormal(-0.2, 0.5),
            "b": dist.Gamma(2.0, 4.0),
            "c": dist.Beta(2.0, 3.0),
            "d": dist.Uniform(0.25, 1.5),
        },
        "n_batch": 4,
    }
    return hvi.HybridProblem(**settings | changes)


def as_if_fitted(prob, coupling=False):
    """The problem with every fitted value moved from its start, at no cost of compiling."""
    rng = np.random.default_rng(1)

    def moved(a):
        return (np.nan_to_num(a) + 0.3 * rng.normal(size=a.shape)).astype(a.dtype)

    weights, q, rows = jax.tree.map(moved, (prob.built.weights, prob.state.q, prob.state.rows))
    if "coupling" in q and not coupling:
        q["coupling"] = 0 * q["coupling"]
    state = dataclasses.replace(prob.state, q=q, rows=rows, stage="posterior")
    return prob.with_values(weights, state)


def site_means(prob, data):
    """The network's scaled outputs, (par, site)."""
    built, xM = prob.built, prob.prepare(data, observed=False).xM.T
    return prob.model.predict(built.weights, built.frozen, xM, prob.state.q["mu_P"], None)


def covariance_factors(prob):
    """L of the globals, and of each fitted site."""
    from hvi._guide.families import Gaussian

    pars, q = prob.model.pars, prob.state.q
    rows = {name: a.T for name, a in prob.state.rows.items()} or None
    site = prob.approx.site_gaussian(pars, q, rows, site_means(prob, prob.train_data))
    of_P = Gaussian(q["log_var_P"], q["rho_P"], pars.blocks_P)
    return np.asarray(of_P.factor()), np.asarray(site.spread.factor())


def assert_identical(ours, theirs):
    """Equal structure, types and bits."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def assert_nothing_lost(prob, back):
    def structure(p):
        pars = p.model.pars
        each = [(k.name, k.transform, k.loc, k.scale) for k in pars.P + pars.M]
        priors = [(type(p.priors[k[0]]), jax.tree.leaves(p.priors[k[0]])) for k in each]
        model = dataclasses.replace(p.model, pars=dataclasses.replace(pars, P=(), M=()))
        return each, [(kind, np.hstack(values).tolist()) for kind, values in priors], model

    assert structure(back) == structure(prob)
    assert_identical(back.built.weights, prob.built.weights)
    assert_identical(back.built.fixed, prob.built.fixed)
    for name in ("site_ids", "x_mean", "x_sd", "q", "rows", "spread", "stage"):
        assert_identical(getattr(back.state, name), getattr(prob.state, name))
    assert back.schema == prob.schema
    for name in ("train_data", "test_data"):
        assert_identical(getattr(back, name), getattr(prob, name))
    for name in ("theta_P", "theta_M"):
        assert list(getattr(back, name).items()) == list(getattr(prob, name).items())
    for name in ("n_batch", "cor_blocks", "pbm_covars", "standardize", "transforms", "dtype"):
        assert getattr(back, name) == getattr(prob, name)


def require_stack():
    """Skip unless juliacall has been pointed at an environment with HVI.jl.

    Left to itself it would download one, which no test should set off.
    """
    import importlib.util
    import os

    if importlib.util.find_spec("juliacall") is None:
        pytest.skip("juliacall is not installed")
    if not (os.environ.get("PYTHON_JULIACALL_PROJECT") or os.environ.get("HVI_TEST_JULIA")):
        pytest.skip("needs HVI.jl: set HVI_TEST_JULIA=1, or PYTHON_JULIACALL_PROJECT and _EXE")
