"""Two processes with two virtual devices each, under jax.distributed on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import host_worker as worker
import jax
import pytest
import xarray as xr
from support import placement_checks as check

import hvi

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="JAX's Gloo is tested on Linux"),
    pytest.mark.usefixtures("x64"),
]


def launch(folder, *tasks):
    """Run both processes to their end, and give their exit codes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    paths = [str(Path(file).parents[1]) for file in (__file__, hvi.__file__)]
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(paths)}
    # Under JAX 0.12.1, processes on CPUs hang in programs that they load from its cache on disk.
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, worker.__file__]
    started = [
        subprocess.Popen([*command, str(rank), str(port), str(folder), *tasks], env=env)
        for rank in range(2)
    ]
    try:
        return [process.wait(timeout=400) for process in started]
    finally:
        for process in started:
            process.kill()


def results(folder, task):
    return [json.loads((folder / f"{task}{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    check.sites(11).write(folder / "sites.nc")
    return folder, launch(folder, "plain", "by_messages", "reads", "one_sided", "killed")


@pytest.fixture(scope="module")
def alone(run):
    with jax.enable_x64():
        return worker.values(worker.fit(run[0], gdevs=None))


def test_two_processes_match_one(run, alone):
    first, second = results(run[0], "plain")
    assert first == second
    check.assert_same(first, alone, 1e-8)


def test_under_site_effects_each_works_on_its_own_half(run):
    first, second = results(run[0], "by_messages")
    assert first["values"] == second["values"]
    alone = worker.by_messages(0, run[0], hvi.GDevs())
    check.assert_same(first["values"], alone["values"], 1e-6)
    assert (first["read"], second["read"]) == (alone["read"][:6], alone["read"][6:])


def test_each_reads_only_its_share_of_a_batch(run):
    first, second = results(run[0], "reads")
    batch = first["batch"]
    assert second["batch"] == batch and len(batch) == 6
    assert set(first["read"]) == set(batch[:4])
    assert set(second["read"]) == {*batch[4:], batch[0]}  # padding repeats the first site


def test_what_stops_one_process_stops_both(run):
    first, second = results(run[0], "one_sided")
    assert first["stop"] == second["stop"] == ["callback", 4]
    assert first["press"] == second["press"] == ["interrupted", 4]
    assert "Process 1 failed" in first["raise"] and "ZeroDivisionError" in second["raise"]


def test_processes_that_differ_are_refused(run):
    for found in results(run[0], "one_sided"):
        assert "differ in 'key'" in found["key"]
        assert "same checkpoint" in found["path"]
        assert "local_devices" in found["foreign"]


def copied(run, folder):
    for name in ("sites.nc", "fit.npz"):
        shutil.copy(run[0] / name, folder)
    return folder


def test_after_a_kill_the_other_ends_and_the_fit_resumes(run, alone, tmp_path):
    survivor, killed = run[1]
    assert killed == -signal.SIGKILL and survivor != 0
    found = worker.resumed(0, copied(run, tmp_path), gdevs=None)
    assert found["first"] > 2
    check.assert_same(found["values"], alone, 1e-8)


def test_resuming_on_both_is_exact_and_every_call_works(run, tmp_path):
    assert launch(copied(run, tmp_path), "resumed", "everything") == [0, 0]
    for found in results(tmp_path, "resumed"):
        assert found["first"] > 2 and found["values"] == results(run[0], "plain")[0]
    wanted = worker.everything(0, tmp_path, hvi.GDevs())
    for found in results(tmp_path, "everything"):
        check.assert_same(found, wanted, 1e-7)
    xr.testing.assert_allclose(*(xr.load_dataset(tmp_path / f"{n}.nc") for n in ("hosts", "alone")))
