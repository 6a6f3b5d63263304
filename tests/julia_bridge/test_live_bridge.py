"""The bridge against the real HVI.jl, in this process. Julia compiles for several minutes.

Run them once with each branch of HVI.jl.
"""

import gc
import importlib.util
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from julia_support import (
    FIXTURES,
    ROOT,
    SATURATION,
    as_if_fitted,
    assert_as_in_julia,
    covariance_at_site_2,
    expected,
    problem,
    require_stack,
    saturation,
    saturation_with_extra,
    site_penalty,
    sites,
)
from support.common import with_state

import hvi
from hvi.julia import JuliaError, evaluate, host_model
from hvi.julia.jld2 import open_jld2
from hvi.julia.jld2_values import prior_of
from hvi.julia.problems import received, stack
from hvi.julia.records import build_prior, prior_record
from hvi.julia.runtime import call, definition

pytestmark = [pytest.mark.julia, pytest.mark.filterwarnings("ignore::hvi.ConvergenceWarning")]

WITH_EXTRA = f"let f = {SATURATION}; (θ, x) -> (y = f(θ, x); (y, 2 .* y[1:1])) end"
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
def is_dev(julia):
    return evaluate("hasfield(HybridVariationalInference.HybridProblem, :penalty_computer)")


@pytest.fixture
def dev(is_dev):
    if not is_dev:
        pytest.skip("needs HVI.jl's dev branch")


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
    ours = hvi.julia.from_julia(getattr(native, name), f=saturation)
    assert_as_in_julia(ours, expected()[name])


def test_devs_own_problems_are_exported_and_go_back(dev, native):
    theirs = definition("Fixtures.dev_problems()")
    for name in ("scaled_variances", "partly_scaled", "penalised"):
        ours = hvi.julia.from_julia(getattr(theirs, name), f=saturation, penalty=None)
        assert_as_in_julia(ours, expected("dev")[name])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*can be negative")
            there = hvi.julia.to_julia(ours, f=SATURATION)
        np.testing.assert_allclose(point_in_julia(there)[1], expected("dev")[name]["y"], 1e-5)
        assert_as_in_julia(hvi.julia.from_julia(there, f=saturation), expected("dev")[name])
    for name, error, message in (
        ("penalised", ValueError, "pass penalty="),
        ("scaled_factors", ValueError, "MagnitudeModelApplicator.*pass g="),
        ("unknown_entry", JuliaError, "skew, which HVIBridge does not know"),
    ):
        with pytest.raises(error, match=message):
            hvi.julia.from_julia(getattr(theirs, name), f=saturation)


@pytest.mark.parametrize("blocks", [None, [("a",)]], ids=["one_block", "out_of_order"])
def test_dev_holds_scaled_variances(dev, prob, blocks, tmp_path):
    ours = as_if_fitted(prob.replace(approx=hvi.MeanScalingHVIApproximation(blocks)))
    theirs = hvi.julia.predict_hvi(0, ours, n_sample_pred=4000)
    assert_same_moments(theirs, hvi.predict_hvi(0, ours, n_sample_pred=4000))
    wanted = hvi.elbo_components(0, ours, objective="julia").entropy
    assert float(theirs.entropy) == pytest.approx(wanted, rel=1e-5)
    stack("JLD2")
    save = definition("(path, probo) -> JLD2.jldsave(path; probo)")
    call(save, str(tmp_path / "fit.jld2"), there := hvi.julia.to_julia(ours))
    for back in (
        hvi.julia.from_julia(there, f=prob.f),
        hvi.julia.load_jld2(tmp_path / "fit.jld2", f=prob.f),
    ):
        np.testing.assert_allclose(*map(covariance_at_site_2, (back, ours)), 1e-5)


def test_dev_fits_clusters_with_a_penalty(dev):
    priors = problem().priors | {"a": dist.Uniform(0.1, 2.0)}  # dev has no Jacobians for its kind
    settings = {"priors": priors, "approx": hvi.MeanScalingHVIApproximation()}
    penalty = "(y, extra, θM, θP, y_o, _...) -> (; penalty=abs2.(extra[1, :] .- y_o[1, :]))"
    ours = problem(
        f=saturation_with_extra, penalty=lambda y, _, x, y_o: (y[1][0] - y_o[0]) ** 2, **settings
    )
    ours, clusters = as_if_fitted(ours), {"clusters": list("abcaabbaccaa")}
    julia = {"f": WITH_EXTRA, "penalty": penalty, "key": 0, **clusters}
    point = hvi.julia.solve(ours, hvi.HybridPointSolver(), epochs=1, **julia)
    first = hvi.elbo_components(0, ours, i_sites=slice(4), objective="point", **clusters).total
    assert point.losses[0] == pytest.approx(first, rel=1e-5)
    assert point.probo.penalty is ours.penalty
    with pytest.raises(JuliaError, match="point solver has no cluster_rep"):
        hvi.julia.solve(ours, hvi.HybridPointSolver(), epochs=1, cluster_rep=2, **julia)

    solver = hvi.HybridPosteriorSolver(optax.adam(0.02), n_MC=3)
    with pytest.warns(UserWarning, match="clusters differ in size"):
        fits = [hvi.julia.solve(ours, solver, epochs=150, cluster_rep=k, **julia) for k in (1, 50)]
    wide, narrow = (hvi.elbo_components(0, fit, objective="julia").entropy for fit in fits)
    assert narrow < wide - 5
    pred = hvi.julia.predict_hvi(0, fits[0], f=WITH_EXTRA, n_sample_pred=5)
    np.testing.assert_allclose(pred.extra, 2 * np.asarray(pred.y)[..., :1], 1e-6)


def test_dev_multiplies_a_scalar_penalty_by_the_batchs_shares(dev, prob):
    reference = definition(f'include(raw"{ROOT / "validation" / "reference.jl"}")')
    theirs = hvi.julia.to_julia(prob, penalty="(_...) -> (; penalty=1f0)")
    noise = np.zeros((1, 2), "float32"), np.zeros((1, 8), "float32")
    terms = call(reference.loss_terms, theirs, *noise, clusters=np.arange(12) % 4)
    assert terms["loss_penalty"] == pytest.approx(4 / 3)


def test_main_says_what_needs_dev(is_dev, prob):
    if is_dev:
        pytest.skip("needs HVI.jl's main branch")
    for options in ({"clusters": np.arange(12) % 2}, {"cluster_rep": 2}, {"penalty": "+"}):
        with pytest.raises(JuliaError, match="Use its dev branch"):
            hvi.julia.solve(prob, hvi.HybridPosteriorSolver(), key=0, epochs=1, **options)
    with pytest.warns(UserWarning, match="Dropped MeanScaling"):
        hvi.julia.to_julia(prob.replace(approx=hvi.MeanScalingHVIApproximation()))


def test_either_branch_takes_a_model_with_an_extra(prob):
    y = point_in_julia(hvi.julia.to_julia(prob, f=WITH_EXTRA))[1]
    np.testing.assert_allclose(y, hvi.predict_point_hvi(prob).y, 1e-5)


def test_custom_parts_are_asked_for_in_both_directions(native):
    with pytest.raises(JuliaError, match="does not name the rows of xP"):
        hvi.julia.from_julia(native.custom, f=saturation)
    drivers = evaluate("import ComponentArrays; ComponentArrays.ComponentVector(t=zeros(11))")
    with pytest.raises(ValueError, match=r"(?s)absolute_error.*py=.*Scale.*g=.*Rayleigh.*priors="):
        hvi.julia.from_julia(native.custom, f=saturation, drivers=drivers)
    ours = problem(priors=problem().priors | {"b": dist.Pareto(0.1, 2.0)})
    with pytest.raises(JuliaError, match="Pareto prior for b: pass priors"):
        hvi.julia.solve(ours, hvi.HybridPointSolver(), key=0, epochs=1, f=SATURATION)
    with pytest.warns(UserWarning, match="Dropped a Pareto prior for b.*pass priors"):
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


def test_what_julia_cannot_hold_is_dropped(prob):
    coupled = as_if_fitted(prob, coupling=True)
    with pytest.warns(UserWarning, match="Dropped the coupling B"):
        theirs = hvi.julia.predict_hvi(0, coupled, n_sample_pred=4000)
    uncoupled = with_state(coupled, q=coupled.state.q | {"coupling": prob.state.q["coupling"]})
    assert_same_moments(theirs, hvi.predict_hvi(0, uncoupled, n_sample_pred=4000))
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


def test_a_fit_that_julia_holds_only_in_part_still_predicts_there():
    y_o = {"flux": np.ones((12, 3)), "level": np.full((12, 1), 2.0)}
    ours = problem(
        f=lambda theta, x: dict(zip(y_o, jnp.split(saturation(theta, x), [3]), strict=True)),
        train_data=sites(y_o=y_o, obs_labels=None, groups={"region": np.arange(12) % 3}),
        test_data=None,
        approx=hvi.SiteEffectsApproximation(groups=["region"]),
        py=lambda y_o, y_pred, y_unc: abs(y_o - y_pred),
        penalty=lambda y, theta, x: theta["a"],
        likelihood_weight=0.5,
    )
    with pytest.warns(UserWarning, match="Dropped|streams") as warned:
        theirs = hvi.julia.to_julia(ours := as_if_fitted(ours), f=SATURATION)
    told = " ".join(str(warning.message) for warning in warned)
    for what in ("groups=", "site effects", "penalties", "weight", "pass py", "flux, level"):
        assert what in told
    np.testing.assert_array_equal(np.array(theirs.train_dataloader.data[2])[:, 0], [1, 1, 1, 2])
    plain = as_if_fitted(problem()).with_values(ours.built.weights, as_if_fitted(problem()).state)
    wanted = hvi.predict_point_hvi(plain).theta_M
    np.testing.assert_allclose(point_in_julia(theirs)[0], wanted, 1e-5)
    with pytest.warns(UserWarning, match="Dropped (the effects of groups|site effects)"):
        pred = hvi.julia.predict_hvi(0, ours, f=SATURATION, n_sample_pred=4000)
    np.testing.assert_allclose(np.median(pred.theta_M, axis=0), wanted, 0.1)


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
    assert_same_gradient(in_jax, in_jax.replace(f=host_model(code, **options)))


def assert_same_gradient(in_jax, in_julia):
    gdevs = hvi.GDevs(gdev_M=hvi.cpu_device(1))
    ours, theirs = (
        hvi.elbo_components(0, p, gradient=True, gdevs=gdevs) for p in (in_jax, in_julia)
    )
    assert theirs.total == pytest.approx(ours.total, rel=1e-12)
    for a, b in zip(*map(jax.tree.leaves, (ours.gradient, theirs.gradient)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    ("code", "options"),
    [
        (WITH_EXTRA, {}),
        (WITH_EXTRA, {"ad": "forwarddiff"}),
        (
            f"let f = {POPULATION}; (θ, x) -> (y = f(θ, x); (y, 2 .* y[1:1, :])) end",
            {"form": "population"},
        ),
    ],
    ids=["site", "forward", "population"],
)
def test_a_julia_models_extra_reaches_the_penalty_and_its_gradient(x64, code, options):
    in_jax = as_if_fitted(problem(dtype="float64", f=saturation_with_extra, penalty=site_penalty))
    assert_same_gradient(in_jax, in_jax.replace(f=host_model(code, **options)))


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


@pytest.mark.filterwarnings("ignore:Dropped")
def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stack("JLD2")
    saved = hvi.julia.to_julia(
        hvi.examples.double_mm.problem("omit_r0", "sites20"),
        f="HybridVariationalInference.DoubleMM.f_doubleMM",
    )
    call(definition('probo -> JLD2.jldsave("fit.jld2"; probo)'), saved)
    page, names = (ROOT / "docs" / "julia.md").read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"^```(py|python|julia)\n(.*?)^```", page, re.M | re.S):
        if language == "julia":
            call(definition("code -> include_string(Module(), code)"), code)
        else:
            exec(code, names)
    assert (tmp_path / "back.hvix").exists()
    assert names["pred"].theta_M.shape == (400, 800, 2)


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
