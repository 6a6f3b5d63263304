"""The exchange format: in Python alone, and through Julia with only its standard library."""

import json
import os
import shutil
import subprocess
import tomllib
from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from julia_support import (
    ROOT,
    as_if_fitted,
    assert_nothing_lost,
    covariance_at_site_2,
    problem,
    saturation,
    sites,
)
from numpyro.distributions.transforms import SoftplusTransform
from support import internals
from support.common import (
    assert_identical,
    with_state,
)

import hvi
from hvi.julia.exchange import decode, encode
from hvi.julia.live import adam_rate, julia_devices


def two_streams(theta, x):
    return {"flux": saturation(theta, x), "level": theta["a"] * x["t"][:2]}


def every_activation(key, n_in, n_out):
    layers = hvi.MLP.create(key, [n_in, *[3] * (len(internals.ACTIVATIONS) - 1), n_out])
    return hvi.MLP(layers.weights, [None, *layers.biases[1:]], list(internals.ACTIVATIONS))


@pytest.fixture(scope="module")
def problems():
    approx = hvi.SiteEffectsApproximation(weight_prior_sd=2.0)
    effects = as_if_fitted(problem(approx=approx, g=hvi.MLP.create(0, [2, 8, 8, 2])))
    sd_priors = hvi.SiteEffectsApproximation(sd_priors={"b": dist.HalfNormal(0.5)})
    spread = internals.NetworkSpread(np.array([5]), np.tri(2, dtype="float32"))
    streams = sites(y_o={"level": np.ones((12, 2)), "flux": np.ones((12, 4))}, obs_labels=None)
    kinds = sites(
        xM=np.array([[1, 0, np.nan], [0, 1, 2.0], [1, 0, 3.0]] * 4),
        covariates=["soil=clay", "soil=sand", "height"],
        categories={"soil": ["clay", "sand"]},
        date_origins={"t": "2020-01-01"},
        impute=True,
    )
    return {
        "unfitted": problem(),
        "coupled": as_if_fitted(problem(pbm_covars=["c"], g=every_activation), coupling=True),
        "per_site": as_if_fitted(
            problem(approx=hvi.MeanVarSepHVIApproximation(), scaling="normal", cor_blocks=[])
        ),
        "scaling": as_if_fitted(problem(approx=hvi.MeanScalingHVIApproximation([("a",)]))),
        "effects": with_state(effects, spread=spread),
        "sd_priors": as_if_fitted(problem(approx=sd_priors, g=every_activation)),
        "some_effects": as_if_fitted(problem(approx=hvi.SiteEffectsApproximation(effects=["a"]))),
        "blocks": as_if_fitted(
            problem(
                theta_P={},
                theta_M={"a": 0.8, "b": 0.4, "c": 0.3, "d": 0.6},
                cor_blocks=[("c", "a"), ("b", "d")],
            )
        ),
        "streams": problem(f=two_streams, train_data=streams, test_data=None, n_batch=None),
        "categories": as_if_fitted(problem(train_data=kinds, test_data=None)),
        "no_covariates": problem(train_data=sites(xM=None, covariates=None), test_data=None),
    }


def test_a_file_loses_nothing(problems, tmp_path):
    for prob in problems.values():
        hvi.julia.save_exchange(tmp_path / "p.hvix", prob)
        assert_nothing_lost(prob, hvi.julia.load_exchange(tmp_path / "p.hvix", f=prob.f))


def test_functions_and_unknown_parts_must_be_supplied(tmp_path):
    parts = {
        "g": eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0)),
        "py": lambda y_o, y_pred, y_unc: abs(y_o - y_pred),
        "penalty": lambda y, theta, x: theta["a"],
        "priors": {"b": dist.Pareto(0.1, 2.0)},
        "transforms": {"a": SoftplusTransform()},
    }
    prob = as_if_fitted(problem(**parts | {"priors": problem().priors | parts["priors"]}))
    hvi.julia.save_exchange(path := tmp_path / "p.hvix", prob)
    with pytest.raises(ValueError, match="cannot rebuild") as caught:
        hvi.julia.load_exchange(path, f=saturation)
    assert all(f"pass {name}=" in str(caught.value) for name in parts)
    assert_nothing_lost(prob, hvi.julia.load_exchange(path, f=saturation, **parts | {"g": prob.g}))


def with_inner_network(theta, x):
    return saturation(theta, x) + theta["gain"](x["t"][:1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {
                "approx": hvi.SiteEffectsApproximation(groups=["the region"]),
                "train_data": sites(groups={"the region": np.arange(12) % 3}),
            },
            "the effects of groups=",
        ),
        (
            {"f": with_inner_network, "networks": {"gain": hvi.MLP.create(0, [1, 1])}},
            "the networks 'gain'",
        ),
        ({"time_varying": ["a"]}, "the variation in time"),
    ],
    ids=["groups", "networks", "time_varying"],
)
def test_what_the_format_has_no_place_for_is_left_out_with_a_warning(changes, message, tmp_path):
    prob = as_if_fitted(problem(test_data=None, **changes))
    with pytest.warns(UserWarning, match=f"leaves out {message}"):
        hvi.julia.save_exchange(tmp_path / "p.hvix", prob)
    with pytest.warns(UserWarning, match=f"leaves out {message}"):
        back = hvi.julia.load_exchange(tmp_path / "p.hvix", f=saturation)
    assert_identical(back.built.weights, prob.built.weights)
    assert_identical(back.state.q, {name: prob.state.q[name] for name in back.state.q})
    assert_identical(back.state.rows, {name: prob.state.rows[name] for name in back.state.rows})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-1], "is damaged"),
        (lambda content: content.replace(b'"int64"', b'"int46"'), "is damaged"),
        (lambda content: content.replace(b"HVIX 1", b"HVIX 3"), "has format 3"),
        (lambda content: b"", "not an hvi exchange file"),
    ],
)
def test_bad_files_are_explained(change, message):
    with pytest.raises(ValueError, match=message):
        decode(change(encode({"a": np.arange(3)})), "The file")


def test_only_plain_adam_is_taken_for_julias():
    assert adam_rate(optax.adam(0.003)) == 0.003
    for other in (
        optax.adam(0.003, b1=0.8),
        optax.adam(0.003, b2=0.99),
        optax.adam(0.003, eps=1e-6),
        optax.adam(optax.piecewise_constant_schedule(0.003, {1000: 0.1})),
        optax.adamw(0.003),
        optax.nadam(0.003),
        optax.sgd(0.003),
    ):
        assert adam_rate(other) is None


def test_devices_map_to_mldatadevices():
    gdevs = hvi.GDevs(hvi.cpu_device(1), hvi.identity)
    assert julia_devices(gdevs) == {"M": "MLDataDevices.cpu_device()", "P": "identity"}
    assert julia_devices("auto") == {"M": "identity", "P": "identity"}
    with pytest.raises(ValueError, match="not a mesh"):
        julia_devices(hvi.GDevs(gdev_P=hvi.device_mesh()))


def test_both_environments_pin_the_same_packages():
    wheel = json.loads((ROOT / "hvi" / "juliapkg.json").read_text())["packages"]
    clone = tomllib.loads((ROOT / "Project.toml").read_text())
    for name, entry in wheel.items():
        pin = clone["sources"].get(name) or {"version": clone["compat"][name]}
        assert entry == {"uuid": clone["deps"][name], **pin}


def run_julia(*args):
    if shutil.which("julia") is None:
        pytest.skip("there is no julia on PATH")
    only_stdlib = os.pathsep.join([str(ROOT / "julia"), "@stdlib"])
    done = subprocess.run(
        ["julia", "--startup-file=no", "-O0", *map(str, args)],
        env=os.environ | {"JULIA_LOAD_PATH": only_stdlib},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.julia
def test_the_julia_packages_own_tests_pass():
    assert "Pass" in run_julia(ROOT / "julia" / "test" / "runtests.jl")


THROUGH_JULIA = """
using HVIBridge
for path in ARGS
    record, notes = read_exchange(path), Any[]
    write_exchange(path * ".back", record)
    write_exchange(path * ".plain", restrict(record; warn=note -> push!(notes, note)))
    write_exchange(path * ".seen", Dict("outputs" => network_outputs(record), "notes" => notes))
end
"""


@pytest.fixture(scope="module")
def from_julia(problems, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    for name, prob in problems.items():
        hvi.julia.save_exchange(folder / name, prob)
    run_julia("-e", THROUGH_JULIA, *(folder / name for name in problems))
    return {
        name: SimpleNamespace(
            back=hvi.julia.load_exchange(folder / f"{name}.back", f=prob.f),
            plain=hvi.julia.load_exchange(folder / f"{name}.plain", f=prob.f),
            **decode((folder / f"{name}.seen").read_bytes(), name),
        )
        for name, prob in problems.items()
    }


def raw_outputs(prob):
    state, mu_P = prob.state, dict(zip(prob.theta_P, prob.state.q["mu_P"], strict=True))
    xM = np.zeros((0, prob.n_site))
    if prob.train_data.xM is not None:  # a missing value is imputed by the mean
        xM = np.nan_to_num((prob.train_data.xM - state.x_mean) / state.x_sd).T
    fed = [np.full(prob.n_site, mu_P[name]) for name in prob.pbm_covars]
    return np.asarray(prob.g(np.vstack([xM, *fed])))


@pytest.mark.julia
def test_python_julia_python_loses_nothing(problems, from_julia):
    for name, prob in problems.items():
        assert_nothing_lost(prob, from_julia[name].back)


@pytest.mark.julia
def test_julia_computes_the_same_network(problems, from_julia):
    for name, prob in problems.items():
        np.testing.assert_allclose(from_julia[name].outputs, raw_outputs(prob).T, 1e-5, 1e-6)


@pytest.mark.julia
def test_dropping_does_what_its_warning_says(problems, from_julia):
    noted = {name for name, seen in from_julia.items() if seen.notes}
    assert noted == {"coupled", "scaling", "effects", "some_effects", "sd_priors", "blocks"}
    q = {name: from_julia[name].plain.state.q for name in noted}
    assert not q["coupled"]["coupling"].any()
    np.testing.assert_array_equal(q["coupled"]["slope_M"], problems["coupled"].state.q["slope_M"])
    omega = problems["effects"].state.q
    np.testing.assert_array_equal(q["effects"]["log_var_M"], omega["log_var_omega"])
    np.testing.assert_array_equal(q["effects"]["rho_M"], omega["rho_omega"])
    of_b, of_a = q["some_effects"]["log_var_M"]
    assert (of_b, of_a) == (-40, problems["some_effects"].state.q["log_var_omega"][1])
    joined = from_julia["blocks"].plain
    assert joined.cor_blocks == [("a", "b", "c", "d")]
    np.testing.assert_allclose(*map(covariance_at_site_2, (joined, problems["blocks"])), 1e-6)
    scaled, outputs = problems["scaling"], raw_outputs(problems["scaling"])
    mean = scaled.state.q["log_var_M"] + outputs[[3, 2]].mean(axis=1)  # "a" has the first block
    np.testing.assert_allclose(q["scaling"]["log_var_M"], mean, rtol=1e-6)
    np.testing.assert_allclose(raw_outputs(from_julia["scaling"].plain), outputs[:2], rtol=1e-5)


def test_julia_gets_an_mlp_with_the_values_of_the_default_g(tmp_path):
    prob = as_if_fitted(problem(approx=hvi.SiteEffectsApproximation()))
    with pytest.warns(UserWarning, match="it gets an MLP with the same values"):
        hvi.julia.save_exchange(tmp_path / "p.hvix", prob)
    layers = decode((tmp_path / "p.hvix").read_bytes(), "the file")["network"]
    hidden, last = layers
    x = np.random.default_rng(0).normal(size=(20, 2)).astype("float32")
    found = np.tanh(x @ hidden["weight"] + hidden["bias"]) @ last["weight"] + last["bias"]
    np.testing.assert_allclose(found, prob.g(x.T).T, atol=1e-4)
