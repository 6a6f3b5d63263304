"""The results, the signatures and the files of the releases hold. See `record.py`."""

import dataclasses
import functools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest
import released_api
import released_cases as cases
import released_files as files
from support import internals

import hvi

pytestmark = pytest.mark.usefixtures("x64")
TOLERANCE = 1e-10


def assert_as_recorded(tree, path):
    """Each array is within `TOLERANCE` of the recorded one, relative to its largest value."""
    found, wrong = cases.arrays(tree, path), []
    with np.load(cases.RESULTS) as results:
        recorded = {key: results[key] for key in results if key.startswith(f"{path}/")}
    # No release had these rows, and none of the cases trains a network on folds.
    found = {k: a for k, a in found.items() if k in recorded or not k.endswith("/rows/unseen")}
    assert recorded and sorted(found) == sorted(recorded)
    for key, wanted in recorded.items():
        assert (found[key].shape, found[key].dtype.kind) == (wanted.shape, wanted.dtype.kind), key
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(found[key], wanted, err_msg=key)
            continue
        assert found[key].dtype == wanted.dtype, key
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(found[key][~finite], wanted[~finite], err_msg=key)
        error = np.abs(found[key][finite] - wanted[finite]).max(initial=0)
        scale = np.abs(wanted[finite]).max(initial=0) or 1
        if not error <= TOLERANCE * scale:
            wrong.append(f"{key}: {error / scale:.1e}")
    assert not wrong, "\n".join(wrong)


@pytest.fixture
def noise_by_position(monkeypatch):
    """The cases were recorded when a site's noise followed its position, which ends its id here."""

    def positions(ids):
        return np.array([int(str(one).rpartition("-")[2]) for one in ids], np.uint32)

    internals.patch(monkeypatch, "identities", positions)


@pytest.mark.slow
@pytest.mark.usefixtures("noise_by_position")
@pytest.mark.parametrize("name", cases.CASES)
def test_results(name):
    assert_as_recorded(cases.CASES[name](), name)


@pytest.mark.slow
def test_the_loss_with_site_effects():
    """It was recorded when two pairs of draws had the same noise, but for the globals' sign."""
    prob = cases.fitted("effects").probo
    eps_P, eps_M = internals.noise_of_a_pair(prob, key=2)
    eps = np.concatenate([eps_P, -eps_P]), np.concatenate([eps_M, eps_M])
    found = cases.components(prob, eps=eps)
    for name in "neg_log_prior", "total":  # each half-Cauchy density then lacked its constant
        found[name] -= 2 * np.log(np.pi / 2)
    assert_as_recorded(found, "loss with effects")


def python_calls_a_step(prob, solver, **options):
    """How many more Python functions a fit calls for each further step."""

    def count(epochs):
        calls, before = [], sys.getprofile()
        sys.setprofile(lambda frame, event, arg: event == "call" and calls.append(None))
        try:
            fit = cases.solve(prob, solver, epochs=epochs, **options)
        finally:
            sys.setprofile(before)
        return np.array([len(calls), fit.info.steps])

    for epochs in (20, 2):  # so that nothing is traced while calls are counted
        cases.solve(prob, solver, epochs=epochs, **options)
    calls, steps = count(20) - count(2)
    return calls / steps


def test_many_steps_run_in_one_compiled_loop(monkeypatch):
    internals.patch(monkeypatch, "SECONDS_PER_RUN", 1e6)  # a busy machine would make more runs
    internals.patch(monkeypatch, "find_scatter", lambda *_: None)  # once a fit, not once a step
    prob, solver = cases.demo_problem(), cases.SOLVER
    assert cases.solve(prob, solver, epochs=1).info.devices == {"M": "cpu:0", "P": "cpu:0"}
    assert python_calls_a_step(prob, solver) < 15  # about 5; steps called one by one take 37


def test_public_signatures_only_grow():
    present, changed = released_api.public_api(), {}
    for name, recorded in json.loads(released_api.SIGNATURES.read_text()).items():
        if name not in present:
            changed[name] = "is gone"
        elif recorded is not None:
            found = present[name] or []
            kept = [p for p in found if p in recorded]
            by_position = [p for p in recorded if p[0] not in "*."]
            required = [p for p in found if p not in recorded and "=" not in p and p[:2] != "**"]
            if kept != recorded or found[: len(by_position)] != by_position or required:
                changed[name] = f"took {recorded}, and takes {found}"
    assert not changed


def assert_same_data(found, wanted):
    np.testing.assert_equal(*(cases.arrays(cases.of_data(d.load())) for d in (found, wanted)))


def assert_whole(prob, name):
    start = cases.start(name)
    assert_same_data(prob.train_data, start.train_data)
    assert_same_data(prob.test_data, start.test_data)
    for setting in [
        "theta_M",
        "theta_fix",
        "n_batch",
        "pbm_covars",
        "scaling",
        "cor_blocks",
        "dtype",
    ]:
        assert getattr(prob, setting) == getattr(start, setting), setting
    approx = prob.approx
    if name == "effects":  # with the priors of that time, whose scales are those of the sites'
        scales = {k: prior.scale for k, prior in approx.sd_priors.items()}
        assert scales == {k: start.priors[k].scale for k in start.theta_M}
        assert {type(prior) for prior in approx.sd_priors.values()} == {dist.HalfCauchy}
        approx = dataclasses.replace(approx, sd_priors=None)
    assert approx == (start.settings["approx"] or hvi.MeanHVIApproximation())


@pytest.mark.parametrize("name", cases.CODE)
def test_a_saved_fit_opens_whole(name):
    fit = files.opened(f"{name}.hvi")
    assert_as_recorded(cases.of_fit(fit), f"{name}/fit")
    assert_whole(fit.probo, name)


def test_an_exchange_file_opens_whole():
    assert_whole(files.opened("effects.hvix"), "effects")


@pytest.mark.filterwarnings("ignore:This fit lacks its data")
@pytest.mark.parametrize("name", files.SAVED)
def test_a_saved_file_predicts_as_before(name):
    fit = files.opened(name)
    assert_as_recorded(files.points(name, fit), f"points of {name}")
    with np.load(cases.RESULTS) as results:
        for key, (mean, sd) in files.moments(name, fit).items():
            was_mean, was_sd = results[f"moments of {name}/{key}"]
            # Both sides are estimates, whose difference has an sd of 0.022 sds for a mean.
            assert np.all(np.abs(mean - was_mean) < 0.1 * was_sd), key
            np.testing.assert_allclose(sd, was_sd, rtol=0.1, err_msg=key)


@pytest.mark.parametrize("name", ["effects.hvi", "effects.hvix", "effects_by_gradients.hvi"])
def test_a_fit_of_site_effects_by_gradients_opens_with_draws(name):
    fit = files.opened(name)
    assert getattr(fit, "probo", fit).state.draws.n_draw >= 1024
    with pytest.warns(UserWarning, match="Omega is a point"):
        population = hvi.sample_population(0, fit)
    sd = np.sqrt(np.diag(hvi.site_effects_covariance(fit)))
    np.testing.assert_allclose(population.sd.data, np.broadcast_to(sd, (1000, 2)))
    assert np.all(population.mean.data.std(axis=0) > 0)
    assert "Omega is a point" in repr(hvi.summary(fit))


def test_such_a_fit_is_saved_and_exported_with_its_draws(tmp_path):
    fit = cases.long_effects()
    hvi.save(tmp_path / "fit.hvi", fit)
    hvi.julia.save_exchange(tmp_path / "fit.hvix", fit)
    loaded = hvi.load(tmp_path / "fit.hvi", f=cases.decay).probo
    for prob in (loaded, hvi.julia.load_exchange(tmp_path / "fit.hvix", f=cases.decay)):
        np.testing.assert_equal(tuple(prob.state.draws), tuple(fit.probo.state.draws))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Pareto k", "ignore::hvi.ConvergenceWarning")
def test_such_a_fit_serves_all_that_takes_draws():
    fit = cases.long_effects()
    with pytest.warns(UserWarning, match="Omega is a point"):
        assert np.isfinite(hvi.loo(0, fit, n_sample=100).elpd)
    with pytest.warns(UserWarning, match="Omega is a point"):
        assert np.isfinite(hvi.log_evidence(0, fit, n_sample=100))
    hvi.check(0, fit)
    conditioned = hvi.condition(0, fit, cases.sites(2))
    assert np.isfinite(hvi.predict_hvi(0, conditioned).theta_M.data).all()
    chains = hvi.sample_hmc(0, fit, n_chain=1, n_warmup=20, n_sample=20, population=True)
    assert np.all(np.ptp(np.asarray(chains.population.sd), axis=0) > 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", files.SAVED)
def test_a_saved_file_can_be_fitted_further(name):
    fit = files.opened(name)
    prob = getattr(fit, "probo", fit)
    prob = prob if files.SAVED[name].data else prob.replace(train_data=cases.sites())
    further = cases.solve(prob, hvi.HybridPosteriorSolver(), epochs=3)
    assert np.isfinite(further.losses).all() and further.probo.approx == prob.approx


@pytest.mark.parametrize("name", ["unsolved.hvi", "point_with_own_network.hvi"])
def test_a_problem_that_was_saved_earlier_keeps_its_approximation(name):
    fit = hvi.solve(files.opened(name), hvi.HybridPosteriorSolver(), key=0, epochs=0)
    assert fit.probo.approx == hvi.MeanHVIApproximation()


@pytest.mark.parametrize("name", files.STORES)
def test_a_store_opens(name):
    if name.endswith(".zarr"):
        pytest.importorskip("zarr")
    found, wanted = hvi.SiteData.open(cases.FILES / name), files.STORES[name]()
    assert found.on_disk
    assert_same_data(found, wanted)
    np.testing.assert_equal((found.groups, found.coords), (wanted.groups, wanted.coords))
    assert (found.raster and found.raster.to_json()) == (wanted.raster and wanted.raster.to_json())


def resumed(interrupted, path, **options):
    """The fit that goes on from a checkpoint, and the first step that it took."""
    steps = []

    def note(state):
        steps.append(state.step)

    note.every = interrupted.step // 2
    fit = interrupted.run(checkpoint=path, callback=note, **options)
    assert min(steps, default=np.inf) > interrupted.step and fit.info.steps > interrupted.step
    return fit


@pytest.mark.usefixtures("noise_by_position")
@pytest.mark.parametrize("name", files.BY_GRADIENTS)
def test_a_checkpoint_resumes_to_the_uninterrupted_result(name, tmp_path):
    path = shutil.copy(cases.FILES / f"{name}.ckpt", tmp_path)
    fit = resumed(files.BY_GRADIENTS[name], path)
    assert_as_recorded(files.of_long_fit(fit), f"uninterrupted {name}")


def test_a_checkpoint_with_inner_networks_resumes(tmp_path):
    path = shutil.copy(cases.FILES / "through_time.ckpt", tmp_path)
    with np.load(path) as saved:
        before = saved["losses.0"]
    fit = resumed(files.THROUGH_TIME, path)
    np.testing.assert_array_equal(fit.losses[: len(before)], before)
    assert np.isfinite(fit.losses).all()


def copied(name, folder):
    return Path(shutil.copy(cases.FILES / f"{name}.ckpt", folder))


@pytest.mark.parametrize("name", files.STARTS)
def test_a_checkpoint_of_site_effects_gives_its_posterior_as_the_start(name, tmp_path):
    fit = files.STARTS[name](checkpoint=copied(name, tmp_path), epochs=0)
    assert_as_recorded(files.of_start(fit.probo), f"posterior of {name}")


@pytest.mark.parametrize(
    "name", ["messages", "site_effects", pytest.param("structure", marks=pytest.mark.slow)]
)
def test_a_fit_from_such_a_start_ends_where_a_fresh_one_does(name, tmp_path):
    fit = files.STARTS[name](checkpoint=copied(name, tmp_path))
    assert fit.info.converged
    afresh = files.STARTS[name]()
    found, wanted = (hvi.summary(one).population.data for one in (fit, afresh))
    assert np.all(np.abs(found[:, 0] - wanted[:, 0]) < 0.3 * wanted[:, 1])


@pytest.mark.parametrize(
    "name", ["effects_with_alg", pytest.param("every_part", marks=pytest.mark.slow)]
)
def test_a_fit_from_such_a_start_can_be_resumed_in_turn(name, tmp_path):
    run = functools.partial(files.STARTS[name], epochs=6)
    whole = run(checkpoint=copied(name, tmp_path))
    path = copied(name, tmp_path)
    run(checkpoint=path, callback=lambda state: state.step == 3)
    steps = []
    fit = run(checkpoint=path, callback=lambda state: steps.append(state.step))
    assert steps == [4, 5, 6]
    np.testing.assert_equal(cases.of_fit(fit), cases.of_fit(whole))


@pytest.mark.parametrize(
    "changes",
    [
        {"approx": None},
        {"approx": hvi.SiteEffectsApproximation(effects=["rate"])},
        {"n_batch": 3, "theta_M": {"stock": 1.0, "rate": 1.0}},
        {"g": None},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_settings_keep_the_sites_of_such_a_start(changes, tmp_path):
    prob = cases.start("effects").replace(**changes)
    path = copied("site_effects", tmp_path)
    probo = cases.solve(prob, hvi.HybridPosteriorSolver(), checkpoint=path, epochs=0).probo
    assert probo.state.stage == ("restart" if "g" in changes else "posterior")
    with np.load(cases.RESULTS) as results:
        wanted = results["posterior of site_effects/rows/mean"]
    np.testing.assert_array_equal(probo.state.rows["mean"], wanted)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"key": 8}, "differs in 'key'"),
        ({"train_data": cases.sites(2)}, {}, "differs in 'data'"),
        ({"theta_M": {"rate": 0.5, "stock": 2.0}}, {}, "differs in 'parameters"),
        ({"approx": hvi.MeanHVIApproximation()}, {}, "differs in 'parameters"),
        ({"approx": None}, {"solver": cases.SOLVER}, "Leave out method="),
    ],
)
def test_such_a_start_is_refused_to_another_fit(changes, options, message, tmp_path):
    path = copied("site_effects", tmp_path)
    before = path.read_bytes()
    options = {"solver": hvi.HybridPosteriorSolver(), "checkpoint": path} | options
    with pytest.raises(ValueError, match=message):
        cases.solve(cases.start("effects").replace(**changes), **options)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["site_effects", "messages"])
def test_such_a_start_that_has_diverged_is_refused(name, tmp_path):
    with np.load(cases.FILES / f"{name}.ckpt") as saved:
        arrays = {k: np.nan * a if k in ("carry.0", "carry.15") else a for k, a in saved.items()}
    np.savez(tmp_path / "fit.npz", **arrays)
    with pytest.raises(ValueError, match=r"not finite.*left as it is"):
        files.STARTS[name](checkpoint=tmp_path / "fit.npz")
