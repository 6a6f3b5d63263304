"""Likelihoods that lead a careless engine astray, and what must not change a fit."""

import functools
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from support import hierarchy, internals
from support.common import quietly
from support.hierarchy import SOLVER
from support.toys import assert_close

import hvi

pytestmark = pytest.mark.filterwarnings("error::hvi.ConvergenceWarning")
HOURS = np.array([1.0, 2, 4, 8, 16, 24])
N_SITE = 16


def washout(theta, x):
    return theta["peak"] * jnp.exp(-theta["k"] * HOURS)


def patients(seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    peak, k = rng.lognormal(np.log([[5], [0.3]]), 0.25, (2, N_SITE))[..., None]
    y = peak * np.exp(-k * HOURS) * rng.normal(1, noise, (N_SITE, len(HOURS)))
    return hvi.SiteData(np.log(k) + rng.normal(0, 0.2, k.shape), {}, y)


@functools.cache
def proportional():
    starts = {"peak": 3.0, "k": 0.2, "prop": 0.2}
    return hvi.HybridProblem(
        f=washout,
        train_data=patients(),
        theta_M={"peak": 3.0, "k": 0.2},
        theta_P={"prop": 0.2},
        priors={name: dist.LogNormal(np.log(value), 1.0) for name, value in starts.items()},
        py=hvi.Likelihood(lambda y, y_unc, theta: dist.Normal(y, theta["prop"] * y)),
    )


@functools.cache
def fit():
    return hvi.solve(proportional(), SOLVER, key=0)


@pytest.mark.parametrize("key", [1, 2, 3])
def test_a_proportional_error_is_found_from_far_starts(key):
    far = proportional().replace(theta_M={"peak": 0.15, "k": 2.0}, theta_P={"prop": 0.01})
    assert_allclose(hvi.solve(far, SOLVER, key=key).theta_P["prop"], fit().theta_P["prop"], 0.02)
    assert_allclose(fit().theta_P["prop"], 0.1, rtol=0.2)


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_a_site_in_another_unit_is_named_and_leaves_the_error_alone(factor):
    y = patients().y_o * np.where(np.arange(N_SITE) == 7, factor, 1)[:, None]
    prob = proportional().replace(train_data=patients().replace(y_o=y))
    with pytest.warns(hvi.DataWarning, match=r"\b7\b"):
        found = hvi.solve(prob, SOLVER, key=0)
    assert_allclose(found.theta_P["prop"], fit().theta_P["prop"], rtol=0.05)


@pytest.mark.parametrize("coordinate", [0, 2], ids=["a global", "the site's own"])
def test_one_wild_factor_does_not_lead_the_population_away(monkeypatch, coordinate):
    ready = internals.ready_for_visits

    def spoilt(engine, progress):
        progress = ready(engine, progress)
        if not progress.course.age:
            progress.factors.shift[coordinate, 3] += 3e4
        return progress

    sound = hvi.summary(fit())
    internals.patch(monkeypatch, "ready_for_visits", spoilt)
    found = hvi.summary(hvi.solve(proportional(), SOLVER, key=0))
    for name in ("theta_P", "population"):
        mean, sd = getattr(sound, name).data[:, :2].T
        assert_allclose((getattr(found, name).data[:, 0] - mean) / sd, 0, atol=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key"), [("repeated_doses", 14), ("lag_time", 12), ("global_period", 14)]
)
def test_the_benchmarks_hardest_studies_are_fitted(monkeypatch, name, key):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("hard_fits")
    [outcome] = benchmark.outcomes(benchmark.CASES[name], range(key, key + 1))
    assert outcome.verdict == "right", outcome.reason


def test_a_global_is_found_along_the_narrow_valley_of_a_tiny_known_noise():
    rng = np.random.default_rng(0)
    y = 1 + patients(noise=0).y_o + 1e-4 * rng.normal(size=(N_SITE, len(HOURS)))
    prob = hvi.HybridProblem(
        f=lambda theta, x: theta["floor"] + washout(theta, x),
        train_data=hvi.SiteData(None, {}, y, y_sd=1e-4),
        theta_M={"peak": 3.0, "k": 0.2},
        theta_P={"floor": 1.3},
        priors={name: dist.LogNormal(0.0, 1.5) for name in ("peak", "k", "floor")},
    )
    assert_allclose(hvi.solve(prob, SOLVER, key=0).theta_P["floor"], 1, atol=1e-4)


def test_a_tiny_noise_is_found():
    found = hvi.solve(proportional().replace(train_data=patients(noise=1e-4)), SOLVER, key=0)
    assert_allclose(found.theta_P["prop"], 1e-4, rtol=0.25)


def numbers(found, order=slice(None)):
    state = found.probo.state
    rows = {name: a[order] for name, a in state.rows.items()}
    return (
        found.losses,
        state.q,
        rows,
        state.draws.omega.mean(axis=1),
        state.draws.mean.mean(axis=1),
    )


def test_the_order_of_the_sites_changes_nothing():
    order = np.random.default_rng(0).permutation(N_SITE)
    found = hvi.solve(proportional().replace(train_data=patients().load(order)), SOLVER, key=0)
    assert_close(numbers(found), numbers(fit(), order), rtol=1e-5, atol=1e-5)


@pytest.fixture(params=["chunks", "mesh", pytest.param("compiled", marks=pytest.mark.slow)])
def other_layout(request, monkeypatch):
    """Changes of the problem, the solver and the devices."""
    devices = jax.devices("cpu")
    if request.param == "chunks":
        return {"n_batch": 6}, hvi.HybridPosteriorSolver(n_MC_chunk=5), None
    if request.param == "mesh":
        return {}, SOLVER, hvi.GDevs(*[hvi.device_mesh(devices[:3], "sites")] * 2)
    internals.compile_the_sites_work(monkeypatch)
    return {"n_batch": 8}, SOLVER, hvi.GDevs(devices[0], devices[1])


def test_chunks_and_devices_change_a_fit_only_by_rounding(other_layout):
    changes, solver, gdevs = other_layout
    prob = proportional().replace(g=hierarchy.linear)
    found = hvi.solve(prob.replace(**changes), solver, key=0, gdevs=gdevs)
    assert_close(numbers(found), numbers(hvi.solve(prob, SOLVER, key=0)), rtol=1e-3, atol=1e-3)


def cycles(**where):
    """Sites whose frequency lies in one of many modes. `where` has it as a start."""
    rng = np.random.default_rng(2)
    t = np.linspace(0, 10, 25)
    size = np.exp(0.7 + 0.2 * rng.normal(size=(N_SITE, 1)))
    spread = 0.3 if "w" in where["theta_M"] else 0
    w = 1.5 * np.exp(spread * rng.normal(size=size.shape))
    y = size * np.sin(w * t) + 0.3 * rng.normal(size=(N_SITE, len(t)))
    return hvi.HybridProblem(
        f=lambda theta, x: theta["a"] * jnp.sin(theta["w"] * t),
        train_data=hvi.SiteData(None, {}, y, y_sd=0.3),
        priors={"a": dist.LogNormal(0.7, 0.5), "w": dist.LogNormal(0.4, 0.5)},
        **where,
    )


@pytest.mark.parametrize(
    "where", [{"theta_M": {"a": 2.0, "w": 1.5}}, {"theta_M": {"a": 2.0}, "theta_P": {"w": 3.0}}]
)
def test_sites_and_globals_leave_a_poor_mode(where):
    prob = cycles(**where)
    residuals = np.asarray(hvi.predict_point_hvi(hvi.solve(prob, SOLVER, key=0)).y)
    residuals = residuals - prob.train_data.y_o
    assert residuals.std(axis=1).max() < 0.45


def test_gradients_that_are_noise_do_not_spoil_a_fit():
    """As those of an adaptive solver are, below its tolerance."""

    def rippled(theta, x):
        return washout(theta, x) * (1 + 0.003 * jnp.sin(1e5 * theta["k"] * HOURS))

    found = quietly(hvi.solve, proportional().replace(f=rippled), SOLVER, key=0)
    ours, clean = (hvi.summary(one) for one in (found, fit()))
    for name in ("theta_P", "population"):
        mean, sd = getattr(clean, name).data[:, :2].T
        assert_allclose((getattr(ours, name).data[:, 0] - mean) / sd, 0, atol=0.7)
        assert_allclose(getattr(ours, name).data[:, 1], sd, rtol=0.35)


def test_a_threshold_is_found_by_values_and_named():
    rng = np.random.default_rng(0)
    temperature = rng.normal(1, 3, (N_SITE, 200))
    y = rng.normal(0, 1, (N_SITE, 1)) + (temperature < 1.5) + rng.normal(0, 1, temperature.shape)
    prob = hvi.HybridProblem(
        f=lambda theta, x: theta["level"] + (x["T"] < theta["threshold"]),
        train_data=hvi.SiteData(None, {"T": temperature}, y, y_sd=1.0),
        theta_M={"level": 0.0},
        theta_P={"threshold": 0.0},
        priors={"level": dist.Normal(0.0, 1.0), "threshold": dist.Normal(0.0, 2.0)},
    )
    with pytest.warns(UserWarning, match="no gradient in 'threshold'"):
        found = hvi.solve(prob, SOLVER, key=0)
    assert_allclose(found.theta_P["threshold"], 1.5, atol=0.1)


def test_a_model_that_raises_far_from_the_posterior_is_fitted():
    def fussy(theta, x):
        if np.any(np.abs(theta["a"]) > 4.5):
            raise ArithmeticError("no solution")
        return theta["a"][:, None] + theta["c"][:, None] * x["t"]

    found = hvi.solve(hierarchy.problem(f=hvi.HostModel(fussy)), SOLVER, key=0)
    hierarchy.assert_exact(hierarchy.sample(found), hierarchy.exact(hierarchy.sites()))
