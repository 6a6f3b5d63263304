"""Fitting a long series a window at a time."""

import dataclasses
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.buckets import BUCKET, bucket_problem, sites
from support.common import quietly, with_state

import hvi


def test_a_sites_windows_together_are_its_whole_likelihood():
    data = sites(3, 131, [131, 131, 70])[0]  # 111 rows after the warm-up: 4 windows, or 2
    solver, losses = hvi.HybridPointSolver(optax.set_to_zero()), []
    for window in (None, 30):
        prob = bucket_problem(data, window=window, theta_M={"k": 0.6, "lag": 1.0})
        losses.append(quietly(hvi.solve, prob, solver, key=0, epochs=4).losses)
    assert np.ptp(losses[1]) > 0.01 * losses[0][0]
    np.testing.assert_allclose(losses[1].mean(), losses[0][0], rtol=1e-5)


def warmed(n_step):
    return dataclasses.replace(BUCKET, warm_up=n_step)


@pytest.mark.filterwarnings("ignore::hvi.ConvergenceWarning")
def test_a_warm_up_that_the_store_outlasts_gets_a_warning():
    data, solver = sites(3, 400, [400, 400, 230])[0], hvi.HybridPointSolver()
    with pytest.warns(UserWarning, match="warm-up of 2 steps is too short"):
        fit = hvi.solve(bucket_problem(data, f=warmed(2), window=50), solver, key=0, epochs=5)
    assert "warm_up" in [one.name for one in hvi.check(0, fit).findings]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A warm-up")
        hvi.solve(bucket_problem(data, f=warmed(100), window=50), solver, key=0, epochs=5)


def test_a_window_does_not_cut_the_running_means():
    solver = hvi.HybridPointSolver(optax.set_to_zero())
    losses = []
    for window in (None, 30):
        prob = bucket_problem(sites(3, 140)[0], window=window, time_varying=["k"])
        prob = prob.replace(theta_M={"k": 0.6, "lag": 1.0})
        weights = prob.state.q["g_t"]
        weights = np.random.default_rng(0).normal(0, 0.2, weights.shape).astype(weights.dtype)
        prob = with_state(prob, q=prob.state.q | {"g_t": weights})
        losses.append(quietly(hvi.solve, prob, solver, key=0, epochs=4).losses)
    np.testing.assert_allclose(losses[1].mean(), losses[0][0], rtol=1e-4)


class Accumulating(eqx.Module):
    """A `g_t` that never forgets."""

    gain: jax.Array

    def __call__(self, inputs):
        return self.gain * jnp.cumsum(jnp.abs(inputs[:, :1]), axis=0)


def test_the_memory_of_a_users_own_network_gets_the_warning():
    g_t = Accumulating(jnp.array(0.01))
    prob = bucket_problem(sites(3, 140)[0], window=30, time_varying=["k"], g_t=g_t)
    prob = prob.replace(theta_M={"k": 0.6, "lag": 1.0})
    with pytest.warns(UserWarning, match="warm-up of 20 steps is too short"):
        quietly(hvi.solve, prob, hvi.HybridPointSolver(optax.set_to_zero()), key=0, epochs=1)


@pytest.mark.slow
def test_the_posterior_is_that_of_the_whole_series(optimised):
    effects = hvi.SiteEffectsApproximation()  # the slowest store keeps 94% a step
    prob, draws = bucket_problem(sites(16, 2000)[0], f=warmed(100), approx=effects), []
    for own in (prob, prob.replace(window=250)):
        fit = hvi.solve(own, hvi.HybridPosteriorSolver(), key=0)
        draws.append(hvi.sample_posterior(0, fit, n_sample_pred=1000).theta_M.data)
    whole, windowed = draws
    gaps = (windowed.mean(axis=0) - whole.mean(axis=0)) / whole.std(axis=0)
    assert np.sqrt(np.mean(gaps**2)) < 0.5
    np.testing.assert_allclose(windowed.std(axis=0), whole.std(axis=0), rtol=0.25)
