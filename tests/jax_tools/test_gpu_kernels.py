"""A loop over time as one GPU kernel, as far as that can be tested without a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import internals
from support import kernel_checks as checks

import hvi

CPU = jax.devices("cpu")[0]
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name == "gr4j")) for name in checks.MODELS]


@pytest.fixture
def emulated(monkeypatch):
    internals.emulate_kernels(monkeypatch)


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(emulated, name):
    assert checks.check_against_vmap(checks.MODELS[name], CPU) == checks.FUSED


@pytest.mark.parametrize("shape", [(1, 1), (5, 2)])
def test_few_lanes_and_more_draws_than_sites(emulated, shape):
    assert checks.check_against_vmap(checks.MODELS["forgetful"], CPU, shape) == checks.FUSED


def test_elementary_operations(emulated):
    checks.check_operations(CPU)


@pytest.mark.parametrize("name", NAMES)
def test_the_kernels_lower_for_cuda(monkeypatch, name):
    internals.skip_trials(monkeypatch)
    run, values, _ = checks.prepared(checks.MODELS[name], CPU)
    traced = checks.with_gradient(run).trace(*values)
    code = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert code.count("custom_call @mosaic_gpu") == 2
    assert "stablehlo.while" not in code


def test_a_masked_step_with_an_infinite_slope_leaves_the_gradient_finite(emulated):
    def step(a, v, state, s, rain):
        dry = rain < 1
        return state, jnp.where(dry, 0, jnp.sqrt(a * jnp.where(dry, 0, rain)))

    run, (theta, x), looping = checks.prepared(checks.of_step(step), CPU)
    slope = jax.grad(lambda theta: run(theta, x)[1].sum())(theta)["a"]
    expected = np.where(x["rain"] < 1, 0, np.sqrt(x["rain"] / theta["a"]) / 2).sum(axis=0)
    np.testing.assert_allclose(slope, expected, rtol=1e-4)
    assert looping.notes == checks.FUSED


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (lambda v, rain: jnp.sort(v)[0] * rain, "uses sort"),
        (lambda v, rain: v[(rain > 1).astype(int)], "indexes an array"),
        (lambda v, rain: jnp.sin(rain * v[0] * jnp.arange(300.0) / 300).sum(), "over 256 numbers"),
    ],
)
def test_what_cannot_be_a_kernel_runs_as_xlas_loop(emulated, output, reason):
    case = checks.of_step(lambda a, v, state, s, rain: (state, a * output(v, rain)))
    (note,) = checks.check_against_vmap(case, CPU, (2, 3))
    assert note.startswith("XLA's loop, because")
    assert reason in note


def test_a_trial_in_which_nothing_is_finite_proves_nothing(emulated):
    case = checks.of_step(lambda a, v, state, s, rain: (state, a * jnp.log(rain - 273)))
    run, values, looping = checks.prepared(case, CPU)
    jax.eval_shape(run, *values)
    assert "not finite" in min(looping.notes)


def test_a_kernel_that_is_wrong_is_not_used(emulated, monkeypatch):
    monkeypatch.setitem(internals.ELEMENTARY_FORMULAS, "sqrt", lambda x, **_: x)
    notes = checks.check_against_vmap(checks.MODELS["day_length"], CPU, (2, 3))
    assert notes == {"XLA's loop, because the kernel and XLA's loop disagree on this device"}


def test_a_device_that_cannot_run_kernels_gets_xlas_loop():
    notes = checks.check_against_vmap(checks.MODELS["forgetful"], CPU, (2, 3))
    assert all("Pallas cannot run the step here" in note for note in notes)
    assert notes


@pytest.mark.slow
def test_a_fit_takes_the_gpus_ways(monkeypatch):
    checks.check_fit(internals.pretend_gpu(monkeypatch, free_bytes=1 << 30))


@pytest.mark.slow
def test_calls_narrow_where_memory_runs_out(monkeypatch):
    checks.check_narrowing(internals.pretend_gpu(monkeypatch, free_bytes=1 << 30), monkeypatch)


@pytest.mark.slow
def test_a_checkpoint_from_the_cpu_resumes(monkeypatch, tmp_path):
    checks.check_resume(internals.pretend_gpu(monkeypatch, 1 << 30), tmp_path / "fit.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["network", "time_varying", "windows", "gradients"])
def test_other_kinds_of_problem(monkeypatch, name):
    gpu = internals.pretend_gpu(monkeypatch, 1 << 30)
    checks.check_first_steps(name, hvi.GDevs(gpu, gpu))
