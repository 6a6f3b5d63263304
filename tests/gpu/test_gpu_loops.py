"""Loops over time as kernels on a real GPU."""

import jax
import numpy as np
import pytest
from support import internals
from support import kernel_checks as checks

import hvi

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return hvi.gpu_device(force=True).device


@pytest.mark.parametrize("name", checks.MODELS)
def test_values_and_gradients(gpu, name):
    assert checks.check_against_vmap(checks.MODELS[name], gpu) == checks.FUSED


@pytest.mark.parametrize("name", ["hbv", "day_length"])
def test_in_float64(gpu, x64, name):
    assert checks.check_against_vmap(checks.MODELS[name], gpu, dtype=np.float64) == checks.FUSED


def test_elementary_operations(gpu):
    checks.check_operations(gpu)


def test_under_vmap(gpu):
    run, (theta, x), looping = checks.prepared(checks.MODELS["layers"], gpu)
    slopes = checks.with_gradient(run)
    scales = np.float32([0.5, 1])

    def scaled(scale):
        return slopes(theta | {"a": scale * theta["a"]}, x)[0]["v"]

    np.testing.assert_allclose(jax.vmap(scaled)(scales), list(map(scaled, scales)), rtol=1e-3)
    assert looping.notes == checks.FUSED


def test_an_output_of_more_numbers_than_32_bits_count(gpu):
    if gpu.memory_stats()["bytes_limit"] < 48 << 30:
        pytest.skip("needs a card with 64 GB")
    shape, n_step = (64, 1 << 16), 600
    looping = internals.OneKernel(gpu)

    def model(rate):
        return jax.lax.scan(lambda total, _: (total + rate,) * 2, 0 * rate, length=n_step)[1]

    run = jax.jit(lambda rate: internals.map_trailing(model, shape, rate, looping=looping))
    totals = run(jax.device_put(np.ones(shape, np.float32), gpu))
    np.testing.assert_array_equal(totals.min(axis=(1, 2)), 1 + np.arange(n_step))
    assert looping.notes == checks.FUSED


def test_a_default_fit_matches_the_cpu(gpu):
    checks.check_fit(gpu)


def test_hmc(gpu):
    checks.check_hmc(gpu)


def test_calls_narrow_where_memory_runs_out(gpu, monkeypatch):
    checks.check_narrowing(gpu, monkeypatch)


def test_a_checkpoint_from_the_cpu_resumes(gpu, tmp_path):
    checks.check_resume(gpu, tmp_path / "fit.ckpt")


@pytest.mark.parametrize("name", checks.PROBLEMS)
def test_other_kinds_of_problem(gpu, name):
    checks.check_first_steps(name, hvi.GDevs(gpu, gpu))


def test_the_network_may_stay_on_the_cpu(gpu):
    checks.check_first_steps("network", hvi.GDevs(gdev_P=gpu))


def test_auto_times_the_steps_of_messages():
    times = hvi.compare_placements(checks.PROBLEMS["groups"](), hvi.HybridPosteriorSolver())
    assert sum("gpu" in one.name for one in times.placements) >= 3
    assert all(0 < one.stage_P < one.step + 1 for one in times.placements)
