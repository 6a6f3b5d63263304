"""HVI.jl's guide to GPUs, step by step, and the habits that its users bring."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from support import toys
from support.common import devices_of, quietly

import hvi


def with_sigmoid(key, n_in, n_out):
    return eqx.nn.MLP(n_in, n_out, 4 * n_in, 2, jax.nn.tanh, jax.nn.sigmoid, key=key)


def test_julias_fit_goes_on_with_another_network_on_split_devices(shared):
    path = shared / "julia_reference" / "fits" / "basic_cpu_results.jld2"
    in_julia = hvi.julia.load_jld2(path, f=hvi.examples.double_mm.model)
    prob = hvi.HybridProblem(in_julia, g=with_sigmoid)
    assert prob.state.scaling == in_julia.state.scaling

    solver = hvi.HybridPosteriorSolver(alg=optax.adam(0.02), n_MC=3)
    gdevs = hvi.GDevs(gdev_M=hvi.cpu_device(1), gdev_P=hvi.cpu_device(2))
    fit = quietly(hvi.solve, prob, solver, key=0, epochs=10, gdevs=gdevs)
    pred = hvi.predict_hvi(1, fit.probo, n_sample_pred=400, gdevs=gdevs)
    assert devices_of(pred.theta_P) == {jax.devices("cpu")[2]}
    theta_P = hvi.apply_preserve_axes(hvi.cpu_device(), pred.theta_P)
    assert devices_of(theta_P) == {jax.devices("cpu")[0]}
    assert abs(np.mean(theta_P.sel(par="K2").data) - in_julia.theta_P["K2"]) < 0.2


def test_a_new_network_keeps_the_scaling_or_says_why_not():
    prob = toys.problem(scaling="normal")
    assert prob.replace(g=hvi.MLP.create(0, [2, 2], last="logistic")).scaling == "normal"
    with pytest.warns(UserWarning, match='the scaling is now "prior"'):
        assert prob.replace(g=hvi.MLP.create(0, [2, 2])).scaling == "prior"
    with pytest.warns(UserWarning, match='Pass scaling="normal"'):
        toys.problem().replace(g=with_sigmoid)


def test_unpacking_names_the_remedy(line_fit):
    with pytest.raises(TypeError, match=r"by name: pred\.y"):
        _y, _theta_P, _theta_M = hvi.sample_posterior(0, line_fit)
    with pytest.raises(TypeError, match=r"by name: fit\.probo"):
        _probo, _rest = line_fit
    with pytest.raises(TypeError, match="takes its arguments by name"):
        hvi.HybridProblem(toys.line, toys.sites())


@pytest.mark.slow
def test_ten_epochs_of_site_effects_as_julias_users_ask_for_them(shared):
    path = shared / "julia_reference" / "fits" / "basic_cpu_results.jld2"
    in_julia = hvi.julia.load_jld2(path, f=hvi.examples.double_mm.model)
    prob = hvi.HybridProblem(in_julia, approx=hvi.SiteEffectsApproximation())
    solver = hvi.HybridPosteriorSolver(alg=optax.adam(0.02), n_MC=3)
    fit = quietly(hvi.solve, prob, solver, key=0, epochs=10)
    assert abs(fit.theta_P["K2"] - 2.0) < 0.2
