"""Chains, ensembles and simulators on real GPUs: the checks that other tests run on CPUs."""

import jax
import pytest
from support import chain_checks as checks

import hvi

pytestmark = pytest.mark.gpu


def test_hmc_matches_the_closed_form():
    checks.check_hmc(jax.local_devices()[:2])


def test_members_match_those_on_the_cpu():
    checks.check_ensemble(jax.local_devices())


def test_simulations_stay_on_the_gpu():
    checks.check_simulate(hvi.gpu_device(force=True), jax.local_devices()[:1])


@pytest.mark.parametrize("on_gpu", ["M", "P", "MP"])
def test_online_training_matches_the_cpu(on_gpu):
    checks.check_online(hvi.GDevs(**{f"gdev_{s}": hvi.gpu_device(force=True) for s in on_gpu}))


def test_online_training_on_a_mesh_of_all_gpus():
    checks.check_online(hvi.GDevs(hvi.device_mesh(), hvi.device_mesh()))
