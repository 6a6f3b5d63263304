"""The checks of tests/devices, on real GPUs. Those that need two skip with one."""

import itertools

import jax
import pytest
from support import placement_checks as check

import hvi

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("x64")]


def gpus(least=1):
    if len(found := jax.local_devices(backend="gpu")) < least:
        pytest.skip(f"needs {least} GPUs")
    return found


MOVERS = {
    "identity": lambda: hvi.identity,
    "first": lambda: hvi.gpu_device(force=True),
    "second": lambda: gpus(2)[1],
    "sites": lambda: hvi.device_mesh(gpus(2)),
    "particles": lambda: hvi.device_mesh(gpus(2), "particles"),
}
APART = [("first", "identity"), ("identity", "first"), ("first", "second")]


def gdevs_of(M, P):
    return hvi.GDevs(MOVERS[M](), MOVERS[P]())


@pytest.mark.parametrize(("M", "P"), APART)
def test_only_zeta_and_its_cotangent_cross(M, P):
    check.check_only_zeta_crosses(gdevs_of(M, P))


@pytest.mark.parametrize(("M", "P"), list(itertools.product(MOVERS, repeat=2)))
def test_both_solvers_and_every_prediction(M, P):
    check.check_every_call(gdevs_of(M, P), gpus()[0])


@pytest.mark.parametrize(("M", "P"), [("first", "first"), *APART, ("sites", "particles")])
def test_elbo_components(M, P):
    check.check_components(gdevs_of(M, P))


def test_step_and_prediction_do_not_call_the_host():
    check.check_lowering(gdevs_of("first", "first"))


@pytest.mark.parametrize("split", ["sites", "particles"])
def test_gradient_is_the_same_and_work_is_shared(split):
    check.check_mesh_shares_the_work(gpus(2)[:2], split)


@pytest.mark.parametrize("split", ["weights", ("weights", "sites")])
def test_fit_is_the_same_and_weights_are_shared(split):
    check.check_mesh_shares_the_weights(gpus(2)[:2], split)


@pytest.mark.parametrize("mover", ["first", "sites", "particles"])
def test_unmodified_diffrax_model(mover):
    pytest.importorskip("diffrax")
    check.check_gradient(check.problem(f=check.ode_pool), gdevs_of(mover, mover))


def test_an_error_on_one_device_is_raised():
    check.check_error_on_one_device(gpus(2))


def test_chunks_bound_memory_and_keep_the_gradient():
    check.check_chunks_bound_memory(gdevs_of("first", "first"))


def test_prediction_does_not_depend_on_chunks():
    check.check_prediction_chunks(gdevs_of("first", "first"))


def test_auto_chooses_among_cpu_and_gpu():
    found = check.check_auto()
    assert sum("gpu" in p.name for p in found.placements) >= 3
