"""Reading HVI.jl's saved problems without Julia, against what Julia computes from them."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from julia_support import FIXTURES, assert_as_in_julia, expected, saturation

import hvi
from hvi.examples.double_mm import model as double_mm
from hvi.julia.jld2 import open_jld2
from hvi.julia.jld2_values import prior_of
from hvi.julia.records import build_prior, prior_record

FILE = FIXTURES / "problems.jld2"
REFERENCE_FITS = ["basic_cpu_results", "flux", "lux", "lux_pbm_covars", "simplechains_meanvarsep"]
WARNINGS = {"simplechains": "dropout layers are left out", "misindexed": "reuse the values"}


def load(name, **parts):
    if name not in WARNINGS:
        return hvi.julia.load_jld2(FILE, **{"f": saturation, "name": name} | parts)
    with pytest.warns(UserWarning, match=WARNINGS[name]) as caught:
        prob = hvi.julia.load_jld2(FILE, f=saturation, name=name, **parts)
    assert caught[0].filename == __file__
    return prob


@pytest.mark.parametrize("name", ["simplechains", "lux", "flux", "misindexed"])
def test_predictions_and_covariances_are_julias(name):
    assert_as_in_julia(load(name), expected()[name])


def test_a_problem_is_found_inside_a_result():
    prob = hvi.julia.load_jld2(FIXTURES / "result.jld2", f=saturation)
    assert_as_in_julia(prob, expected()["flux"])


def test_structure_and_data_carry_over():
    prob = load("simplechains")
    assert (list(prob.theta_P), list(prob.theta_M)) == (["d", "e"], ["a", "b", "c"])
    assert prob.cor_blocks == [("d", "e"), ("a",), ("b", "c")]
    assert (prob.n_batch, prob.scaling, prob.dtype) == (3, "normal", "float32")
    assert {k: a.shape for k, a in prob.train_data.xP.items()} == {
        "t": (6, 4),
        "depth": (6,),
        "W": (6, 2, 3),
    }
    assert np.argwhere(np.isnan(prob.train_data.y_o)).tolist() == [[1, 3]]
    assert prob.test_data.site_ids.tolist() == [7, 8]
    other = load("lux")
    assert (other.pbm_covars, other.scaling) == (("d",), "range")
    assert isinstance(other.approx, hvi.MeanVarSepHVIApproximation)
    assert other.theta_fix == {"e": pytest.approx(0.2)}
    np.testing.assert_array_equal(other.test_data.xM, prob.test_data.xM)  # a copy and a view


def test_each_prior_family_has_julias_density(x64):
    with open_jld2(FILE) as file:
        records = {name: prior_of(prior) for name, prior in file["families"].items()}
    wanted = expected()["log_density"]
    assert set(records) == set(wanted)
    for name, record in records.items():
        prior = build_prior(record)
        np.testing.assert_allclose(prior.log_prob(np.array([0.3, 0.8])), wanted[name], 1e-9)
        assert prior_record(prior) == record


def test_what_cannot_be_rebuilt_is_named_with_its_argument():
    with pytest.raises(ValueError, match="cannot rebuild") as caught:
        load("custom")
    lines = str(caught.value).splitlines()[1:]
    for what, argument in [
        ("Distributions.Rayleigh", "priors={'b'"),
        ("absolute_error", "py="),
        ("Lux.Scale", "g="),
        ("DirectPBMApplicator", "drivers="),
    ]:
        assert any(what in line and argument in line for line in lines)
    assert len(lines) == 4


def custom_parts():
    w = hvi.julia.read_weights(FILE, "custom")
    layers = [w[:4].reshape(2, 2).T, np.diag(w[6:8])], [w[4:6], w[8:]], ["tanh", "identity"]
    return {
        "f": lambda theta, x: theta["a"] * x["t"] / (theta["b"] + x["t"]),
        "g": hvi.MLP(*layers),
        "priors": {"b": dist.Weibull(0.5 * np.sqrt(2), 2.0)},
        "py": lambda y_o, y_pred, y_unc: jnp.abs(y_o - y_pred),
        "drivers": {"t": 4, "depth": (), "W": (2, 3)},
    }


def test_supplied_parts_complete_the_problem():
    prob = load("custom", **custom_parts())
    assert_as_in_julia(prob, expected()["custom"])
    np.testing.assert_array_equal(prob.train_data.xP["W"], load("lux").train_data.xP["W"])
    with pytest.raises(ValueError, match="covers 4 rows, but xP has 11"):
        load("custom", **custom_parts() | {"drivers": {"t": 4}})


def test_other_priors_leave_the_posterior_as_it_is():
    prob = load("flux", priors={"a": dist.LogNormal(3.0, 2.0)}, n_batch=2)
    assert (prob.n_batch, float(prob.priors["a"].loc)) == (2, 3.0)
    assert_as_in_julia(prob, expected()["flux"])


@pytest.mark.filterwarnings("ignore::hvi.ConvergenceWarning")
def test_an_import_goes_on_training_on_other_devices():
    gdevs = hvi.GDevs(hvi.cpu_device(1), hvi.cpu_device(2))
    solver = hvi.HybridPosteriorSolver(optax.adam(0.02), n_MC=2)
    fit = hvi.solve(load("flux"), solver, key=0, epochs=20, gdevs=gdevs)
    assert fit.info.devices == {"M": "cpu:1", "P": "cpu:2"}
    assert fit.losses[-10:].mean() < 0.7 * fit.losses[:2].mean()


def test_an_import_can_be_saved_in_hvis_own_format(tmp_path):
    hvi.save(tmp_path / "fit.nc", load("simplechains"))
    assert_as_in_julia(hvi.load(tmp_path / "fit.nc", f=saturation), expected()["simplechains"])


def test_bad_files_are_explained(tmp_path):
    with pytest.raises(ValueError, match=r"holds the problems .*'lux'.* Pass name="):
        hvi.julia.load_jld2(FILE, f=saturation)
    with pytest.raises(ValueError, match="no HybridProblem named 'families'"):
        load("families")
    with pytest.raises(FileNotFoundError):
        hvi.julia.load_jld2(tmp_path / "absent.jld2", f=saturation)
    (path := tmp_path / "fit.jld2").write_text("site,y\n")
    with pytest.raises(ValueError, match="not a JLD2 file"):
        hvi.julia.load_jld2(path, f=saturation)
    path.write_bytes(FILE.read_bytes()[:50_000])
    with pytest.raises(ValueError, match="cut short"):
        hvi.julia.load_jld2(path, f=saturation, name="lux")


def test_without_juliacall_files_load_and_the_bridge_says_how_to_install():
    script = f"""
import sys
sys.modules["juliacall"] = None
import hvi
assert len(hvi.julia.read_weights({str(FILE)!r}, "custom")) == 10
hvi.julia.host_model("(theta, x) -> x.t")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: Running Julia from hvi needs juliacall" in done.stderr
    assert 'pip install ".[julia]"' in done.stderr


@pytest.mark.parametrize("name", REFERENCE_FITS)
def test_reference_fits_give_julias_predictions_and_moments(shared, name):
    path = shared / "julia_reference" / "fits" / f"{name}.jld2"
    wanted = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    prob = hvi.julia.load_jld2(path, f=double_mm)
    assert (prob.n_site, prob.test_data.n_site, prob.n_batch) == (800, 60, 20)
    point, theirs = hvi.predict_point_hvi(prob, i_sites=slice(10)), wanted["predict_point_hvi"]
    np.testing.assert_allclose(point.theta_P, theirs["thetaP"]["data"], rtol=1e-5)
    np.testing.assert_allclose(point.theta_M, theirs["thetaMs"]["data"], rtol=1e-5)
    np.testing.assert_allclose(point.y, np.transpose(theirs["y"]["data"]), rtol=1e-5)

    theirs = wanted["sample_posterior"]
    n = theirs["n_draws"]
    draws = hvi.sample_posterior(0, prob, i_sites=slice(10), n_sample_pred=n)
    K2, theta = jax.tree.map(np.float64, (np.array(draws.theta_P)[:, 0], np.array(draws.theta_M)))
    error = 4.5 * np.sqrt(2 / n)  # of a difference between two samples' means, in sds
    for ours, mean, sd in [
        (K2, theirs["K2_mean"], theirs["K2_sd"]),
        (theta, theirs["thetaMs_mean"]["data"], theirs["thetaMs_sd"]["data"]),
    ]:
        assert np.max(np.abs(ours.mean(0) - mean) / sd) < error
        assert np.max(np.abs(ours.std(0) / sd - 1)) < error / np.sqrt(2)
    zeta = np.log(theta)
    within = [np.corrcoef(*site.T)[0, 1] for site in zeta.swapaxes(0, 1)]
    assert np.max(np.abs(np.arctanh(within) - np.arctanh(theirs["zetaMs_cor"]["data"]))) < error
    across = np.corrcoef(np.log(K2), zeta.reshape(n, -1).T)[0, 1:]
    assert np.max(np.abs(across - np.ravel(theirs["cor_zetaK2_zetaMs"]["data"]))) < error
