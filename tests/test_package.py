"""Importing hvi, its command line and its example."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import hvi
from hvi import cli
from hvi.examples import double_mm

IMPORT = """
import os, sys, jax, jax.extend  # which adds settings of its own
before = dict(jax.config.values), dict(os.environ)
import hvi
assert (dict(jax.config.values), dict(os.environ)) == before
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
assert jax.device_count("cpu") == 3
heavy = {"flax", "h5py", "matplotlib", "pandas", "xarray"} & set(sys.modules)
assert not heavy, heavy
"""


def test_import_changes_no_setting_and_starts_no_backend():
    root = Path(hvi.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", IMPORT], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_public_name_exists():
    assert not [name for name in hvi.__all__ if not hasattr(hvi, name)]


def test_devices_lists_what_jax_sees(capsys):
    assert cli.main(["devices"]) == 0
    printed = capsys.readouterr().out
    assert "hvi.cpu_device(3)" in printed and "GPU" in printed


def test_the_demo_recovers_the_truth(capsys):
    assert cli.main(["demo"]) == 0
    printed = capsys.readouterr().out
    true, estimate = map(float, re.search(r"^K2 +(\S+) +(\S+)", printed, re.MULTILINE).groups())
    assert true == 2 and estimate == pytest.approx(2, rel=0.05)
    correlations = re.findall(r"estimate and truth (\S+)", printed)
    assert len(correlations) == 2 and min(map(float, correlations)) > 0.9


@pytest.mark.parametrize("argv", [[], ["fit"], ["demo", "--seed", "x"]])
def test_a_wrong_command_shows_the_usage(capsys, argv):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    assert "usage: hvi" in capsys.readouterr().err


@pytest.mark.parametrize("scenario", double_mm.SCENARIOS)
def test_every_scenario_builds(scenario):
    prob = double_mm.problem(scenario)
    assert {*prob.theta_P, *prob.theta_M, *prob.theta_fix} == set(double_mm.TYPICAL)
    assert prob.n_site == {"few_sites": 100, "sites20": 20}.get(scenario, 800)
    assert prob.test_data.n_site == 60
