"""Process models that JAX cannot trace give the gradient and the fit of their JAX version."""

import functools
import signal
import threading

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from support import toys
from support.common import (
    as_fitted,
    values,
)
from support.toys import assert_close

import hvi

pytestmark = pytest.mark.usefixtures("strict")


def decay(theta, x, xp=jnp):
    y = theta["a"] * xp.exp(theta["b"] * x["t"]) + theta["c"] * theta["k"]
    return {"y": y, "twice": 2 * y}


class Host:
    """The NumPy version, which notes its calls and spoils its arguments."""

    def __init__(self):
        self.threads, self.fail_at = [], None

    def __call__(self, theta, x):
        self.threads.append(threading.current_thread())
        if len(self.threads) == self.fail_at:
            raise KeyboardInterrupt
        assert all(type(a) is np.ndarray and a.dtype == "f8" for a in (theta | x).values())
        y = decay({name: a[:, None] for name, a in theta.items()}, x, np)
        for a in (theta | x).values():
            a[:] = np.nan
        return y


def vjp(theta, x, y_bar):
    bar, curve = y_bar["y"] + 2 * y_bar["twice"], np.exp(theta["b"][:, None] * x["t"])
    return {
        "a": (bar * curve).sum(axis=1),
        "b": (bar * curve * x["t"]).sum(axis=1) * theta["a"],
        "c": bar.sum(axis=1) * theta["k"],
    }


def penalty(y, theta, x):
    return y["twice"][0] * theta["b"]


HOST = Host()
WITH_VJP, WITH_DIFFERENCES = hvi.HostModel(HOST, vjp), hvi.HostModel(HOST)


@functools.cache
def problem(f, n_site=12):
    data = toys.sites(n_site)
    t, y = np.array(data.xP["t"]), np.array(data.y_o)
    t[0, 3:] = y[0, 3:] = np.nan
    priors = {"a": dist.LogNormal(0.0, 0.5), "b": dist.Normal(-1.0, 0.7), "c": dist.Uniform(-1, 2)}
    data = data.replace(xP={"t": t}, y_o=y)
    return toys.problem(f=f, train_data=data, priors=priors, theta_fix={"k": 0.5}, penalty=penalty)


@pytest.mark.parametrize("f", [WITH_VJP, WITH_DIFFERENCES], ids=["vjp", "differences"])
def test_gradient_fit_and_prediction_are_those_of_the_jax_version(f):
    found = []
    for prob in (problem(f), problem(decay)):
        loss = hvi.elbo_components(0, as_fitted(prob), n_MC=2, gradient=True)
        fit = toys.solve(prob, epochs=20)
        y = hvi.predict_hvi(0, fit.probo).y
        found.append((vars(loss), fit.losses, values(fit.probo), y))
    assert_close(*found, rtol=1e-3, atol=1e-3)
    assert set(HOST.threads) == {threading.main_thread()}


@pytest.mark.parametrize("n_site", [12, 20_000])
def test_calls_grow_with_parameters_and_not_with_sites(n_site):
    prob = problem(WITH_DIFFERENCES, n_site).replace(n_batch=n_site // 3)
    HOST.threads.clear()
    steps = toys.solve(prob, epochs=1).info.steps
    assert HOST.threads == [threading.main_thread()] * steps * (1 + 2 * 3)


def test_ctrl_c_inside_the_model_returns_the_fit_and_saves_it(tmp_path, monkeypatch):
    prob, path = problem(WITH_VJP), tmp_path / "fit.ckpt"
    whole = toys.solve(prob)
    monkeypatch.setattr(HOST, "fail_at", len(HOST.threads) + 8)
    fit = toys.solve(prob, checkpoint=path)
    assert fit.info.reason == "interrupted"
    toys.assert_same(fit.losses, whole.losses[:7])
    seen = []
    resumed = toys.solve(prob, checkpoint=path, callback=lambda state: seen.append(state.step))
    assert seen == [9, 12]
    toys.assert_same_fit(resumed, whole)


def test_ctrl_c_that_makes_the_model_fail_returns_the_fit(usual_sigint, monkeypatch):
    def killed(self, theta, x):
        signal.raise_signal(signal.SIGINT)
        raise OSError("the program ended with status 130")

    fit = toys.solve(
        problem(WITH_VJP), callback=lambda _: monkeypatch.setattr(Host, "__call__", killed)
    )
    assert (fit.info.reason, fit.info.steps) == ("interrupted", 3)


def test_a_site_where_the_model_fails_is_named(monkeypatch):
    prob = problem(WITH_VJP)
    first, usual = prob.train_data.xP["t"][4, 0], Host.__call__

    def failing(self, theta, x):
        bad = np.isclose(x["t"][:, :1], first)
        return {name: np.where(bad, np.nan, y) for name, y in usual(self, theta, x).items()}

    monkeypatch.setattr(Host, "__call__", failing)
    with pytest.warns(hvi.NonFiniteWarning, match=r"4 of 12 steps.* 1 site\(s\), 's0-4'"):
        toys.solve(prob)
