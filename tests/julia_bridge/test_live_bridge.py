"""The bridge against the real HVI.jl, in this process. Julia compiles for several minutes."""

import gc
import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from julia_support import (
    FIXTURES,
    ROOT,
    SATURATION,
    as_if_fitted,
    expected,
    problem,
    require_stack,
    saturation,
    sites,
)
from scipy.linalg import block_diag
from support import internals

import hvi
from hvi.julia import JuliaError, evaluate, host_model
from hvi.julia.jld2 import open_jld2
from hvi.julia.jld2_values import prior_of
from hvi.julia.problems import received, stack
from hvi.julia.records import build_prior, prior_record
from hvi.julia.runtime import call, definition

pytestmark = [pytest.mark.julia, pytest.mark.filterwarnings("ignore::hvi.ConvergenceWarning")]

POPULATION = """
function (θ, x)
    row(name) = getdata(θ[:, name])'
    rows_of_W = Zygote.ChainRules.ignore_derivatives(() -> first(getaxes(x))[:W].idx)
    t, W = getdata(x[:t, :]), getdata(x)[rows_of_W, :]
    level = row(:c) .* getdata(x[:depth, :])' .+ row(:d) .* W[3:3, :] .+ row(:e) .* W[6:6, :]
    row(:a) .* t ./ (row(:b) .+ t) .+ level
end
"""
POPULATION_GLOBAL = """
function (θM, θP, x)
    t, W = getdata(x[:t, :]), reshape(getdata(x[:W, :]), 6, :)
    level = θP.c .* getdata(x[:depth, :])' .+ θP.d .* W[3:3, :] .+ θP.e .* W[6:6, :]
    getdata(θM[:, :a])' .* t ./ (getdata(θM[:, :b])' .+ t) .+ level
end
"""
IN_PLACE = """
function (θ, x)
    y = zeros(eltype(θ), length(x.t))
    for k in eachindex(y)
        y[k] = θ.a * x.t[k] / (θ.b + x.t[k]) + θ.c * x.depth + θ.d * x.W[1, 2] + θ.e * x.W[2, 3]
    end
    y
end
"""


@pytest.fixture(scope="module", autouse=True)
def julia():
    require_stack()
    return stack("Lux")


@pytest.fixture(scope="module")
def prob(julia):
    return as_if_fitted(problem(f=host_model(SATURATION)))


def point_in_julia(theirs):
    code = """prob -> let point = HybridVariationalInference.predict_point_hvi(nothing, prob)
        point.θMs_tr, point.y_pred
    end"""
    theta_M, y = call(definition(code), theirs)
    return hvi.julia.from_component_array(theta_M, ("site", "par")), np.array(y).T


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"scaling": "normal", "pbm_covars": ["c"], "approx": hvi.MeanVarSepHVIApproximation()},
        {"scaling": "range", "theta_P": {}, "theta_fix": {"c": 0.3, "d": 0.6, "e": 0.2}},
        {"train_data": sites(xM=None, covariates=None), "test_data": None, "cor_blocks": []},
    ],
    ids=["prior", "normal", "no_globals", "no_covariates"],
)
def test_a_fit_predicts_the_same_in_julia_and_comes_back(changes):
    ours = as_if_fitted(problem(**changes))
    theirs = hvi.julia.to_julia(ours, f=SATURATION)
    theta_M, y = point_in_julia(theirs)
    back = hvi.julia.from_julia(theirs, f=saturation)
    assert theta_M.coords["par"].tolist() == ["b", "a"]
    for point in map(hvi.predict_point_hvi, (ours, back)):
        np.testing.assert_allclose(point.theta_M, theta_M, rtol=1e-5)
        np.testing.assert_allclose(point.y, y, rtol=1e-5)
    losses = [hvi.elbo_components(0, p).total for p in (ours, back)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_files_go_both_ways_with_their_labels(prob, tmp_path):
    hvi.julia.save_exchange(first := tmp_path / "python.hvix", prob)
    code = "(a, b, f) -> HVIBridge.save_problem(b, HVIBridge.load_problem(a; f); like=a)"
    call(definition(code), str(first), str(tmp_path / "julia.hvix"), definition(SATURATION))
    back = hvi.julia.load_exchange(tmp_path / "julia.hvix", f=prob.f)
    for name in ("site_ids", "covariates", "obs_labels"):
        np.testing.assert_array_equal(getattr(back.test_data, name), getattr(prob.test_data, name))
    np.testing.assert_array_equal(back.state.x_sd, prob.state.x_sd)
    np.testing.assert_array_equal(back.theta_fix["unused"], prob.theta_fix["unused"])
    jax.tree.map(np.testing.assert_array_equal, back.built.weights, prob.built.weights)


def test_a_problem_from_the_bridge_can_be_saved_with_jld2(tmp_path):
    prob = as_if_fitted(problem(f=host_model(SATURATION), pbm_covars=["c"]))
    try:
        stack("JLD2")
    except JuliaError as error:
        pytest.skip(f"JLD2 does not load in this process: {error}")
    code = "(path, probo) -> JLD2.jldsave(path; probo)"
    call(definition(code), str(tmp_path / "fit.jld2"), hvi.julia.to_julia(prob))
    back = hvi.julia.load_jld2(tmp_path / "fit.jld2", f=saturation)
    np.testing.assert_allclose(hvi.predict_point_hvi(back).y, hvi.predict_point_hvi(prob).y, 1e-5)


@pytest.fixture(scope="module")
def native(julia):
    if not evaluate('Base.find_package("Flux") !== nothing'):
        pytest.skip("Flux is not installed")
    return definition(
        f'include(raw"{FIXTURES / "models.jl"}"); invokelatest(() -> Fixtures.problems())'
    )


@pytest.mark.filterwarnings("ignore:.*dropout", "ignore:.*misindexes")
@pytest.mark.parametrize("name", ["simplechains", "lux", "flux", "misindexed"])
def test_julias_own_problems_are_exported(native, name):
    ours, wanted = hvi.julia.from_julia(getattr(native, name), f=saturation), expected()[name]
    np.testing.assert_allclose(hvi.predict_point_hvi(ours).y, wanted["y"], rtol=1e-5)
    of_P, of_M = internals.covariance_factors(ours)
    factor = block_diag(of_P, of_M[1])
    np.testing.assert_allclose(factor @ factor.T, wanted["covariance_at_site_2"], 1e-5, 1e-9)


def test_custom_parts_are_asked_for_in_both_directions(native):
    with pytest.raises(JuliaError, match="does not name the rows of xP"):
        hvi.julia.from_julia(native.custom, f=saturation)
    drivers = evaluate("import ComponentArrays; ComponentArrays.ComponentVector(t=zeros(11))")
    with pytest.raises(ValueError, match=r"(?s)absolute_error.*py=.*Scale.*g=.*Rayleigh.*priors="):
        hvi.julia.from_julia(native.custom, f=saturation, drivers=drivers)
    ours = problem(priors=problem().priors | {"b": dist.Pareto(0.1, 2.0)})
    with pytest.raises(JuliaError, match="Pareto prior for b: pass priors"):
        hvi.julia.to_julia(ours, f=SATURATION)
    priors = "Dict(:b => HybridVariationalInference.Pareto(2f0, 0.1f0))"
    assert "Pareto" in str(hvi.julia.to_julia(ours, f=SATURATION, priors=priors).priors)


def test_each_prior_family_goes_to_julia_and_back(x64):
    with open_jld2(FIXTURES / "problems.jld2") as file:
        priors = [build_prior(prior_of(prior)) for prior in file["families"].values()]
    code = """(record, x) -> let ext = Base.get_extension(HVIBridge, :HVIBridgeProblemsExt)
        prior = ext.build_prior(Float64, pyconvert(Dict{String,Any}, record))
        ext.logpdf(prior, x), HVIBridge.encode(ext.prior_record(prior))
    end"""
    for prior in [*priors, dist.HalfNormal(0.7), dist.HalfCauchy(0.7)]:
        density, back = call(definition(code), prior_record(prior), 0.3)
        assert density == pytest.approx(prior.log_prob(0.3))
        assert density == pytest.approx(build_prior(received(back)).log_prob(0.3))


def test_what_julia_cannot_hold_is_refused_or_dropped(prob):
    coupled = as_if_fitted(prob, coupling=True)
    with pytest.raises(JuliaError, match="cannot hold the coupling B"):
        hvi.julia.predict_hvi(0, coupled)
    effects = as_if_fitted(prob.replace(approx=hvi.SiteEffectsApproximation()))
    with pytest.warns(UserWarning, match="Dropped site effects") as warned:
        theirs = hvi.julia.predict_hvi(0, effects, n_sample_pred=4000, drop="site_effects")
    assert warned[0].filename == __file__
    assert_same_moments(theirs, hvi.predict_hvi(0, effects, sites(), n_sample_pred=4000))
    scaled = as_if_fitted(prob.replace(approx=hvi.MeanScalingHVIApproximation()))
    with pytest.warns(UserWarning, match="Dropped MeanScaling"):
        entropy = hvi.julia.predict_hvi(0, scaled, drop=["variance_scaling"]).entropy
    wanted = hvi.elbo_components(0, scaled, objective="julia").entropy  # linear in log variances
    assert float(entropy) == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(TypeError, match="needs the process model in Julia"):
        hvi.julia.to_julia(problem())


def assert_same_moments(theirs, ours):
    for name in ("theta_P", "theta_M", "y"):
        a, b = getattr(theirs, name), getattr(ours, name)
        assert (a.dims, a.shape, a.dtype) == (b.dims, b.shape, b.dtype)
        np.testing.assert_equal(a.coords, b.coords)
        a, b = np.log(a), np.log(b)
        assert np.max(np.abs(a.mean(0) - b.mean(0)) / b.std(0)) < 4.5 * np.sqrt(2 / len(a))
        np.testing.assert_allclose(a.std(0), b.std(0), rtol=6 / np.sqrt(len(a)))


@pytest.mark.parametrize("approx", [hvi.MeanHVIApproximation, hvi.MeanVarSepHVIApproximation])
def test_julia_predicts_ordinary_results(prob, approx):
    prob = as_if_fitted(prob.replace(approx=approx()))
    gdevs = hvi.GDevs(hvi.cpu_device(1), hvi.cpu_device(2))
    for where in ({"i_sites": [7, 2, 5]}, {"data": sites(5, 3, y_o=None, y_sd=None)}):
        theirs = hvi.julia.predict_hvi(0, prob, n_sample_pred=4000, gdevs=gdevs, **where)
        assert_same_moments(theirs, hvi.predict_hvi(0, prob, n_sample_pred=4000, **where))
        assert theirs.y.data.devices() == {hvi.cpu_device(2).device}


def test_julia_solves_and_the_fit_is_an_ordinary_one(prob):
    solver, seen = hvi.HybridPosteriorSolver(optax.adam(0.02), n_MC=3), []
    gdevs = hvi.GDevs(hvi.cpu_device(), hvi.identity)
    fit = hvi.julia.solve(prob, solver, key=0, epochs=30, callback=seen.append, gdevs=gdevs)
    assert (fit.info.reason, fit.info.steps, len(fit.losses)) == ("epochs", 90, 90)
    assert [state.epoch for state in seen] == list(range(1, 31))
    before, early, after = (
        hvi.elbo_components(0, p, objective="julia").total for p in (prob, seen[1].probo, fit.probo)
    )
    assert before > early > after
    assert fit.probo.site_ids is prob.site_ids
    assert hvi.julia.to_julia(fit).n_site == 12
    assert hvi.julia.predict_hvi(0, fit, n_sample_pred=5).y.shape == (5, 12, 4)
    assert hvi.julia.solve(fit, solver, key=0, epochs=1, gdevs=gdevs).losses[0] < fit.losses[0]
    stopped = hvi.julia.solve(prob, solver, key=0, epochs=30, callback=lambda state: True)
    assert stopped.info.reason == "callback"
    np.testing.assert_array_equal(stopped.losses, fit.losses[:3])
    with pytest.raises(ZeroDivisionError):
        hvi.julia.solve(prob, solver, key=0, epochs=30, callback=lambda state: 1 / 0)


def test_julias_point_solver_starts_from_hvis_loss(prob):
    solver = hvi.HybridPointSolver()
    fit = hvi.julia.solve(prob, solver, key=0, epochs=10, alg="AdamW(0.01)")
    first = hvi.elbo_components(0, prob, i_sites=slice(4), objective="point").total
    assert fit.losses[0] == pytest.approx(first, rel=1e-4)
    assert fit.probo.state.stage == "point"
    before, after = (hvi.elbo_components(0, p, objective="point").total for p in (prob, fit.probo))
    assert after < before
    with pytest.raises(ValueError, match="give its Julia code"):
        hvi.julia.solve(prob, hvi.HybridPointSolver(optax.sgd(0.1)), key=0, epochs=1)


@pytest.mark.parametrize(
    ("code", "options"),
    [
        (SATURATION, {}),
        (IN_PLACE, {"ad": "forwarddiff"}),
        (POPULATION, {"form": "population"}),
        (POPULATION, {"form": "population", "ad": "forwarddiff"}),
        (POPULATION_GLOBAL, {"form": "population_global", "theta_M": ("a", "b")}),
    ],
    ids=["site", "in_place", "population", "population_forward", "population_global"],
)
def test_a_julia_model_gives_jaxs_loss_and_gradient(x64, code, options):
    in_jax = as_if_fitted(problem(dtype="float64"), coupling=True)
    in_julia = in_jax.replace(f=host_model(code, **options))
    gdevs = hvi.GDevs(gdev_M=hvi.cpu_device(1))
    ours, theirs = (
        hvi.elbo_components(0, p, gradient=True, gdevs=gdevs) for p in (in_jax, in_julia)
    )
    assert theirs.total == pytest.approx(ours.total, rel=1e-12)
    for a, b in zip(*map(jax.tree.leaves, (ours.gradient, theirs.gradient)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-10)


def test_a_large_batch_with_garbage_collection_stays_on_the_main_thread():
    collect = "Zygote.ChainRules.ignore_derivatives(GC.gc)"
    code = f"let f = {POPULATION}; (θ, x) -> ({collect}; f(θ, x)) end"
    model, threads = host_model(code, form="population"), set()

    def watched(function):
        def run(*args):
            threads.add(threading.current_thread())
            gc.collect()
            return function(*args)

        return run

    data = sites(20_000, site_ids=None)
    in_jax = problem(train_data=data, test_data=None, n_batch=20_000)
    in_julia = in_jax.replace(f=hvi.HostModel(watched(model.f), watched(model.vjp)))
    solver, gdevs = (
        hvi.HybridPosteriorSolver(optax.adam(0.02), n_MC=4),
        hvi.GDevs(hvi.cpu_device(1)),
    )
    fits = [hvi.solve(p, solver, key=0, epochs=3, gdevs=gdevs) for p in (in_jax, in_julia)]
    np.testing.assert_allclose(fits[1].losses, fits[0].losses, rtol=1e-4)
    assert threads == {threading.main_thread()}
    assert fits[1].info.devices["M"] == "cpu:1"


def test_another_thread_is_refused(prob):
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="main thread"):
        pool.submit(hvi.predict_point_hvi, prob).result(timeout=60)


def test_julias_errors_are_readable():
    with pytest.raises(JuliaError, match="sqrt was called with a negative") as caught:
        problem(f=host_model("failing_model(θ, x) = sqrt(-θ.a) .* x.t"))
    assert caught.value.kind == "DomainError"
    assert "failing_model" in str(caught.value)
    with pytest.raises(JuliaError, match="nonesuch"):
        problem(f=host_model("(θ, x) -> θ.nonesuch .* x.t"))
    with pytest.raises(JuliaError, match="Mutating arrays is not supported"):
        hvi.elbo_components(0, problem(f=host_model(IN_PLACE)), gradient=True)
    with pytest.raises(TypeError, match="must be a Julia function"):
        host_model("1 + 1")


def test_component_arrays_convert_both_ways():
    values = np.arange(12.0, dtype="float32").reshape(2, 3, 2)
    ours = hvi.LabelledArray(
        values, ("draw", "site", "par"), {"site": [5, 6, 7], "par": ["r", "K"]}
    )
    theirs = hvi.julia.to_component_array(ours)
    assert call(definition("a -> a[2, 3, :r]"), theirs) == values[1, 2, 0]
    back = hvi.julia.from_component_array(theirs, ours.dims)
    np.testing.assert_array_equal(back, values, strict=True)
    np.testing.assert_equal(back.coords, {"par": ["r", "K"]})
    named = hvi.julia.to_component_array(ours, named=["site"])
    np.testing.assert_equal(
        hvi.julia.from_component_array(named, ours.dims).coords, {"site": ["5", "6", "7"]}
    )
    nested = evaluate("ComponentArrays.ComponentVector(a=1, b=(; c=[2, 3]))")
    assert hvi.julia.from_component_array(nested, ["par"]).sel(par="b.c[2]").data == 3


def test_the_validation_agrees_and_notices_a_difference(x64, monkeypatch):
    spec = importlib.util.spec_from_file_location("script", ROOT / "validation/cross_language.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    priors = problem().priors | {"d": dist.Beta(3.0, 2.0)}  # HVI.jl needs one family of globals
    ours = as_if_fitted(problem(dtype="float64", pbm_covars=["c"], priors=priors))
    assert max(script.differences(ours, host_model(SATURATION)).values()) < script.NOISE_LIMIT
    wrong = ours.replace(f=lambda theta, x: saturation(theta, x) * 1.00001)
    monkeypatch.setattr(script, "tutorial", lambda **_: wrong)
    monkeypatch.setattr(script.double_mm, "problem", lambda *_, **__: ours)
    monkeypatch.setattr(script, "fitted", lambda solve, prob, *_: prob)
    monkeypatch.setattr(script, "julia_model", lambda: host_model(SATURATION))
    assert script.main(["noise"]) == 1
