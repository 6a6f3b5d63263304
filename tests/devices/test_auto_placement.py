"""Comparing placements, and gdevs="auto"."""

import math
import re
import signal

import jax
import pytest
from support import internals
from support import placement_checks as check
from support.common import (
    devices_of,
)

import hvi

pytestmark = pytest.mark.usefixtures("x64")
SOLVER = hvi.HybridPosteriorSolver(n_MC=5)


def split():
    return hvi.GDevs(hvi.device_mesh(jax.devices("cpu")[:3]), jax.devices("cpu")[2])


@pytest.mark.slow
def test_every_available_placement_is_timed():
    names = [p.name for p in check.check_auto().placements]
    assert any("sites over" in n for n in names) and any("particles over" in n for n in names)


def test_the_table_is_printed_and_auto_takes_its_winner(monkeypatch, capsys):
    internals.patch(monkeypatch, "available_placements", lambda _: [split(), hvi.GDevs()])
    found = check.check_auto()
    assert found.placements[0].transfers > 0 == found.placements[1].transfers
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("stage M", "stage P", "transfers", found.why))


def test_auto_times_once_and_takes_the_fastest(monkeypatch):
    seen = []

    def step(trial):
        seen.append(trial)
        return 1.0 if internals.splits_stage_M(trial) else 2.0

    internals.patch(monkeypatch, "available_placements", lambda _: [hvi.GDevs(), split()])
    internals.patch(monkeypatch, "trial_step", step)
    prob = check.problem().replace(f=check.problem().f)  # it remembers no other test's times
    for _ in range(2):
        fit = check.solve_quietly(prob, SOLVER, gdevs="auto")
        assert fit.info.devices["M"].startswith("sites over") and len(set(seen)) == 2


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
def test_auto_costs_nothing_with_one_device(monkeypatch):
    one = jax.devices("cpu")[:1]
    monkeypatch.setattr(jax, "local_devices", lambda backend: one * (backend == "cpu"))
    internals.patch(monkeypatch, "timed", None)
    fit = check.solve_quietly(check.problem(), SOLVER, gdevs="auto")
    assert fit.info.devices == {"M": "cpu:0", "P": "cpu:0"}
    assert devices_of(hvi.predict_point_hvi(fit.probo, gdevs="auto")) == set(one)


@pytest.mark.parametrize(
    ("rival", "reason"),
    [
        ((3.0, 0.5, 2.4, 0.1), "3.00 times as fast .* stage P"),
        ((3.0, 0.5, 0.5, 2.0), "transfers"),
        ((3.0, 0.5, 0.5, 0.1), "called one by one"),
        ((0.99, 0.5, 0.4, 0.1), "ties"),
        ((math.inf,), "No other"),
    ],
)
def test_the_reason_follows_the_times(rival, reason):
    best = hvi.Placement(hvi.GDevs(), 1.0, 0.5, 0.5, 0.0)
    times = hvi.PlacementTimes((best, hvi.Placement(split(), *rival)))
    assert times.best is best and re.search(reason, repr(times))


def test_ctrl_c_keeps_the_placements_so_far(usual_sigint, monkeypatch):
    presses = [signal.SIGINT]
    internals.patch(
        monkeypatch, "trial_step", lambda _: (presses and signal.raise_signal(presses.pop())) or 1.0
    )
    with pytest.warns(UserWarning, match="Ctrl-C came after 1 of 2 placements"):
        times = hvi.compare_placements(check.problem(), SOLVER, [hvi.GDevs(), split()], show=False)
    assert [p.gdevs for p in times.placements] == [hvi.GDevs()]


def test_bad_candidates_are_refused():
    with pytest.raises(TypeError, match=r"list of hvi\.GDevs"):
        hvi.compare_placements(check.problem(), SOLVER, [hvi.cpu_device()])


def test_under_site_effects_the_steps_of_messages_are_timed(monkeypatch):
    prob = check.problem().replace(approx=hvi.SiteEffectsApproximation())
    internals.patch(monkeypatch, "trial_step", pytest.fail)
    internals.patch(monkeypatch, "available_placements", lambda _: [hvi.GDevs(), split()])
    times = hvi.compare_placements(prob, SOLVER, show=False)
    assert all(p.stage_M > 0 and p.stage_P > 0 for p in times.placements)
    internals.patch(monkeypatch, "timed", pytest.fail)
    fit = check.solve_quietly(prob, SOLVER, gdevs="auto")
    assert fit.info.devices == check.device_names(times.best.gdevs)
