"""A fit that is stopped or killed goes on from its checkpoint, bit for bit."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import toys
from support.toys import CONSTANT, assert_same_fit, problem, solve

import hvi

KILLED = """
import os, sys, time
import numpy as np
import hvi
from support import toys

def kill(state):
    if state.step > 2800:
        with np.load(sys.argv[1]) as saved:
            if len(saved["losses.0"]) >= 2800:
                os.kill(os.getpid(), 9)
        time.sleep(0.5)  # until a checkpoint falls due

kill.every = 20
prob = toys.problem(approx=hvi.MeanVarSepHVIApproximation())
solver = hvi.HybridPosteriorSolver(n_MC=2)
toys.solve(prob, solver, epochs=None, callback=kill, checkpoint=sys.argv[1])
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.ckpt"


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_killed_and_resumed_in_a_new_process_with_values_for_each_site(path):
    folders = [Path(__file__).parents[1], Path(hvi.__file__).parents[1]]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    with subprocess.Popen([sys.executable, "-c", KILLED, path], env=env) as child:
        prob = problem(approx=hvi.MeanVarSepHVIApproximation())
        whole = solve(prob, hvi.HybridPosteriorSolver(n_MC=2), epochs=None)
    assert child.returncode == -9
    seen = []
    resumed = solve(prob, epochs=None, checkpoint=path, callback=lambda s: seen.append(s.step))
    assert 2800 <= seen[0] < whole.info.steps
    assert resumed.info.reason == whole.info.reason == "converged"
    assert_same_fit(resumed, whole)


@pytest.mark.parametrize("step", [3, 3000])
def test_stopped_before_or_during_the_decay(strict, path, step):
    solve(problem(), epochs=None, checkpoint=path, callback=lambda s: s.step == step)
    whole = solve(problem(), epochs=None)
    assert_same_fit(solve(problem(), epochs=None, checkpoint=path), whole)
    again = solve(problem(), epochs=None, checkpoint=path, callback=pytest.fail)
    assert_same_fit(again, whole)
    assert [p.name for p in path.parent.iterdir()] == [path.name]


def test_a_fit_with_a_users_rate_can_be_made_longer(strict, path):
    solve(problem(), CONSTANT, epochs=2, checkpoint=path)
    assert_same_fit(solve(problem(), CONSTANT, checkpoint=path), solve(problem(), CONSTANT))
    with pytest.raises(ValueError, match="already past"):
        solve(problem(), CONSTANT, epochs=3, checkpoint=path)


def test_patience_is_resumed_too(strict, path):
    held_out = toys.sites(seed=1)
    prob = problem(test_data=held_out.replace(y_o=held_out.y_o - 0.5))
    options = {"epochs": None, "patience": 5}
    whole = solve(prob, **options)
    assert whole.info.reason == "patience"
    solve(prob, **options, checkpoint=path, callback=lambda s: s.epoch == whole.info.epochs - 2)
    assert_same_fit(solve(prob, **options, checkpoint=path), whole)
    with pytest.raises(ValueError, match="differs in 'data'"):
        solve(prob.replace(test_data=held_out), **options, checkpoint=path)


def test_an_error_in_a_callback_leaves_a_current_checkpoint(strict, path):
    with pytest.raises(ZeroDivisionError):
        solve(problem(), checkpoint=path, callback=lambda s: 1 / (s.step - 9))
    seen = []
    fit = solve(problem(), checkpoint=path, callback=lambda s: seen.append(s.step))
    assert seen == [12]
    assert_same_fit(fit, solve(problem()))


@pytest.mark.parametrize("approx", [hvi.MeanHVIApproximation(), hvi.SiteEffectsApproximation()])
def test_last_bits_may_differ_as_on_another_processor(path, approx):
    def made(factor):
        data = toys.sites()
        prob = problem(approx=approx)
        data = data.replace(xM=data.xM * factor, y_o=data.y_o * factor)
        starts = {name: value * factor for name, value in prob.theta_M.items()}
        return problem(approx=approx, train_data=data, theta_M=starts)

    solver, seen = hvi.HybridPosteriorSolver(), []
    solve(made(1.0), solver, epochs=6, checkpoint=path, callback=lambda s: s.epoch == 3)
    solve(
        made(1 + 2e-7), solver, epochs=6, checkpoint=path, callback=lambda s: seen.append(s.epoch)
    )
    assert seen == [4, 5, 6]


def test_a_full_disk_does_not_end_the_fit(strict, path, monkeypatch):
    def full(*args, **arrays):
        raise OSError("No space left on device")

    with pytest.warns(UserWarning, match="could not be updated: No space"):
        fit = solve(
            problem(),
            checkpoint=path,
            callback=lambda _: monkeypatch.setattr(np, "savez", full),
        )
    monkeypatch.undo()
    assert_same_fit(solve(problem(), checkpoint=path), fit)


def test_a_fit_whose_only_write_fails_is_returned(strict, path, monkeypatch):
    monkeypatch.setattr(np, "savez", mock.Mock(side_effect=OSError("No space left on device")))
    with pytest.warns(UserWarning, match="No space.*Keep the fit with hvi.save"):
        assert solve(problem(n_batch=12), epochs=1, checkpoint=path).info.steps == 1
    assert not list(path.parent.iterdir())


def test_a_missing_folder_is_refused_before_any_step(strict, path):
    with pytest.raises(FileNotFoundError, match="Create the folder"):
        solve(problem(), checkpoint=path / "fit.ckpt", callback=pytest.fail)


def refused(path, message, prob=None, **options):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"{message}.*left as it is"):
        solve(prob or problem(), checkpoint=path, **options)
    assert path.read_bytes() == before


def test_another_fits_checkpoint_is_refused(strict, path):
    solve(problem(), checkpoint=path)
    data = toys.sites()
    refused(path, "'key'", key=1)
    refused(path, "'epochs'", epochs=5)
    refused(path, "'solver'", solver=CONSTANT)
    one_value = 1e-3 * (np.arange(data.y_o.size) == 5).reshape(data.y_o.shape)
    refused(path, "'data'", problem(train_data=data.replace(y_o=data.y_o + one_value)))
    refused(path, "'data'", problem(train_data=data.replace(y_o=data.y_o[::-1])))
    refused(path, "'start values'", problem(init_key=1))
    refused(path, "'penalties'", problem(penalty=lambda y, theta, x: 1e-9 * theta["a"]))
    refused(path, "f, g, py", problem(f=lambda theta, x: 1.1 * toys.line(theta, x)))


def test_each_site_of_a_store_counts(path, tmp_path):
    data = toys.sites(600)
    corrected = data.replace(y_o=data.y_o + 1e-3 * (np.arange(600) == 1)[:, None])
    data.write(tmp_path / "first")
    corrected.write(tmp_path / "second")
    first, second = (
        problem(train_data=hvi.SiteData.open(tmp_path / name), n_batch=300)
        for name in ("first", "second")
    )
    whole = solve(first, checkpoint=path)
    refused(path, "differs in 'data'", second)
    with np.load(path) as saved:
        arrays = dict(saved)
    header = json.loads(arrays["header"].item())
    del header["on_disk"]  # as the first release wrote it
    with open(path, "wb") as file:
        np.savez(file, **arrays | {"header": json.dumps(header)})
    assert_same_fit(solve(first, checkpoint=path, callback=pytest.fail), whole)


def test_damaged_and_foreign_files_are_refused(strict, path):
    solve(problem(), checkpoint=path)
    good = path.read_bytes()
    with np.load(path) as saved:
        arrays = dict(saved)

    def rewrite(**changes):
        with open(path, "wb") as file:
            np.savez(file, **{k: a for k, a in (arrays | changes).items() if a is not None})

    flipped = bytearray(good)
    flipped[good.index(arrays["carry.0"].tobytes()) + 9] ^= 1
    for content in (b"", b"site,y\n1,2\n", good[: len(good) // 2], bytes(flipped)):
        path.write_bytes(content)
        refused(path, "not an hvi checkpoint, or it is damaged")
    for changes in ({"header": None}, {"header": "[1]"}, {"losses.0": None}):
        rewrite(**changes)
        refused(path, "not an hvi checkpoint")
    rewrite(**{"carry.0": arrays["carry.0"][1:]})
    refused(path, "shapes")
    rewrite(header=json.dumps(json.loads(arrays["header"].item()) | {"version": 99}))
    refused(path, "a newer hvi")
