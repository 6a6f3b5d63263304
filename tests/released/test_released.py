"""The results, the signatures and the files of the first release hold. See `record.py`."""

import dataclasses
import json
import shutil
import sys

import numpy as np
import pytest
import released_api
import released_cases as cases
from support import internals

import hvi

pytestmark = pytest.mark.usefixtures("x64")
TOLERANCE = 1e-10
LOOSER = {
    "host_model_by_differences": 1e-8,  # differences divide the rounding by their step
    "unsoda": 1e-8,  # the first steps of its sites are steep, and enlarge rounding
}


def assert_as_recorded(tree, path, tolerance=TOLERANCE):
    """Each array is within `tolerance` of the recorded one, relative to its largest value."""
    found, wrong = cases.arrays(tree, path), []
    with np.load(cases.RESULTS) as results:
        recorded = {key: results[key] for key in results if key.startswith(f"{path}/")}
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
        if not error <= tolerance * scale:
            wrong.append(f"{key}: {error / scale:.1e}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("name", cases.CASES)
def test_results(name, request):
    if name == "unsoda":
        request.getfixturevalue("shared")
    assert_as_recorded(cases.CASES[name](), name, LOOSER.get(name, TOLERANCE))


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


@pytest.mark.parametrize("name", ["demo", "unsoda"])
def test_many_steps_run_in_one_compiled_loop(name, request, monkeypatch):
    internals.patch(monkeypatch, "SECONDS_PER_RUN", 1e6)  # a busy machine would make more runs
    internals.patch(monkeypatch, "find_scatter", lambda *_: None)  # once a fit, not once a step
    if name == "unsoda":
        request.getfixturevalue("shared")
        prob, solver = cases.unsoda_problem(), hvi.HybridPosteriorSolver(method="gradient")
    else:
        prob, solver = cases.demo_problem(), cases.SOLVER
    assert cases.solve(prob, solver, epochs=1).info.devices == {"M": "cpu:0", "P": "cpu:0"}
    assert python_calls_a_step(prob, solver) < 15  # about 5; steps called one by one take 37


def test_steps_that_python_drives_are_told_apart():
    assert python_calls_a_step(cases.host_fit().probo, cases.SOLVER) > 15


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
        "approx",
        "n_batch",
        "pbm_covars",
        "scaling",
        "cor_blocks",
        "dtype",
    ]:
        assert getattr(prob, setting) == getattr(start, setting), setting
    assert_as_recorded(cases.predictions(prob), f"{name}/predictions")


@pytest.mark.parametrize("name", cases.CODE)
def test_a_saved_fit_opens(name):
    fit = hvi.load(cases.FILES / f"{name}.hvi", **cases.CODE[name])
    assert_as_recorded(cases.of_fit(fit), f"{name}/fit")
    assert_as_recorded(cases.components(fit.probo), f"{name}/components")
    assert_whole(fit.probo, name)


def test_an_exchange_file_opens():
    assert_whole(hvi.julia.load_exchange(cases.FILES / "effects.hvix", f=cases.decay), "effects")


@pytest.mark.parametrize("kind", cases.STORES)
def test_a_store_opens(kind):
    if kind == "zarr":
        pytest.importorskip("zarr")
    found = hvi.SiteData.open(cases.FILES / cases.STORES[kind])
    assert found.on_disk
    assert_same_data(found, cases.stored_sites())


@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_checkpoint_resumes_to_the_uninterrupted_result(name, tmp_path):
    interrupted, steps = cases.CHECKPOINTS[name], []
    path = shutil.copy(cases.FILES / f"{name}.ckpt", tmp_path)

    def note(state):
        steps.append(state.step)

    note.every = interrupted.step // 2
    fit = interrupted.run(checkpoint=path, callback=note)
    assert min(steps, default=np.inf) > interrupted.step and fit.info.steps > interrupted.step
    assert_as_recorded(cases.of_long_fit(fit), f"uninterrupted {name}")


def test_a_checkpoint_of_messages_resumes(tmp_path):
    path, steps = shutil.copy(cases.FILES / "messages.ckpt", tmp_path), []
    fit = cases.by_messages(checkpoint=path, callback=lambda state: steps.append(state.step))
    found, saved = (
        hvi.summary(one).population.data
        for one in (fit, hvi.load(cases.FILES / "messages.hvi", f=cases.decay))
    )
    assert steps[0] == 31 and np.all(np.abs(found[:, 0] - saved[:, 0]) < 0.3 * saved[:, 1])


def test_a_checkpoint_of_site_effects_resumes_under_the_default_method(tmp_path):
    path = shutil.copy(cases.FILES / "site_effects.ckpt", tmp_path)
    solver = hvi.HybridPosteriorSolver(n_MC=4)
    fit = dataclasses.replace(cases.CHECKPOINTS["site_effects"], solver=solver).run(checkpoint=path)
    assert_as_recorded(cases.of_long_fit(fit), "uninterrupted site_effects")
