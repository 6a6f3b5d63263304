"""What surrounds a call: JAX's settings, its backends, and the limits of a batch job."""

import contextlib
import inspect
import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from support import chain_checks as checks
from support import internals
from support.common import as_fitted, assert_identical

import hvi
from hvi import cli

pytestmark = pytest.mark.filterwarnings("ignore::hvi.ConvergenceWarning")
SHORT = {"n_chain": 1, "n_warmup": 2, "n_sample": 8, "max_tree_depth": 2}


def journey(path, gdevs=None):
    """The numbers of a user's calls, from building a problem to loading its fit."""
    prob = checks.problem().replace(n_batch=checks.N_BATCH)
    fit = hvi.solve(
        prob, checks.SOLVER, key=jax.random.key(0, impl="threefry2x32"), epochs=3, gdevs=gdevs
    )
    pred = hvi.predict_hvi(1, fit, noise=True, gdevs=gdevs)
    hvi.save(path, fit)
    numbers = [
        fit.losses,
        hvi.to_datatree(pred)["posterior_predictive/y"].values,
        pred.theta_M.sel(par="b").mean(),
        hvi.score(2, fit, gdevs=gdevs)["y"].crps,
        hvi.sample_hmc(3, fit, **SHORT).theta_M,
        hvi.simulate(4, fit, gdevs=gdevs).data().y_o,
        hvi.site_correlation(hvi.load(path, f=checks.line)),
        hvi.split_sites(prob.train_data, 0.3, key=5)[1].xM,
    ]
    assert "epochs" in repr(fit)
    return jax.device_get(numbers)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return journey(tmp_path_factory.mktemp("usual") / "fit.hvi")


def users_mesh():
    return jax.make_mesh((2,), ("mine",))


def older_mesh_block():
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        stack.enter_context(jax.sharding.Mesh(jax.devices()[:2], ("mine",)))
        return stack.pop_all()


SETTINGS = {
    "set_mesh": lambda: jax.set_mesh(users_mesh()),
    "with mesh": older_mesh_block,
    "default_device": lambda: jax.default_device(jax.devices()[-1]),
    "default_prng_impl": lambda: jax.default_prng_impl("rbg"),
    "threefry_partitionable": lambda: jax.threefry_partitionable(False),
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "default_matmul_precision": lambda: jax.default_matmul_precision("bfloat16"),
    "rank_promotion": lambda: jax.numpy_rank_promotion("raise"),
}


def test_the_callers_settings_change_no_number(usual, tmp_path):
    with contextlib.ExitStack() as stack:
        for name in SETTINGS.keys() - {"with mesh"}:
            stack.enter_context(SETTINGS[name]())
        found = journey(tmp_path / "fit.hvi")
        assert jax.sharding.get_abstract_mesh().axis_names == ("mine",) and jax.debug_nans.value
    assert_identical(found, usual)


def test_the_older_mesh_block_changes_no_number(usual, tmp_path):
    with older_mesh_block():
        assert_identical(journey(tmp_path / "fit.hvi"), usual)


def test_a_transfer_guard_leaves_hvi_alone(usual):
    prob = checks.problem()
    with jax.transfer_guard("disallow_explicit"):
        fit = hvi.solve(prob.replace(), checks.SOLVER, key=0, epochs=3)
        mean = hvi.predict_hvi(1, fit, noise=True).theta_M.sel(par="b").mean()
    assert_identical([fit.losses, jax.device_get(mean)], [usual[0], usual[2]])


def test_priors_can_be_made_under_the_callers_mesh():
    def losses():
        bounded = dist.TruncatedNormal(jnp.ones(()), 1.0, low=jnp.zeros(()))
        prob = checks.problem()
        prob = prob.replace(priors=prob.priors | {"b": bounded})
        return hvi.solve(prob, checks.SOLVER, key=0, epochs=1).losses

    with jax.set_mesh(users_mesh()):
        inside = losses()
    np.testing.assert_allclose(inside, losses(), rtol=1e-6)


def test_an_array_of_the_callers_mesh_inside_f_is_named():
    with jax.set_mesh(users_mesh()), pytest.raises(ValueError, match=r"set_mesh.*NumPy"):
        one = jnp.ones(4)
        prob = checks.problem(f=lambda theta, x: one * checks.line(theta, x))
        hvi.solve(prob, checks.SOLVER, key=0, epochs=1)


def test_labelled_arrays_work_under_the_callers_jit_and_mesh():
    theta = hvi.LabelledArray(np.arange(6.0).reshape(3, 2), ("draw", "par"))
    with jax.set_mesh(users_mesh()):
        assert float(jax.jit(lambda a: a.isel(par=1).mean())(theta)) == 3


def test_every_call_on_a_problem_has_its_own_settings():
    calls = [getattr(module, name) for module in (hvi, hvi.julia) for name in module.__all__]
    on_problems = [
        call
        for call in filter(inspect.isfunction, calls)
        if "HybridProblem" in str(inspect.signature(call))
    ]
    assert len(on_problems) > 20
    assert not [call for call in on_problems if "@own_settings()" not in inspect.getsource(call)]


@pytest.mark.slow
def test_every_product_has_full_precision():
    def work():
        prob = checks.problem(approx=hvi.MeanVarSepHVIApproximation())
        solver = hvi.HybridPosteriorSolver(alg=optax.contrib.muon(0.01), n_MC=2, method="gradient")
        fit = hvi.solve(prob, solver, key=0, epochs=1)
        hvi.predict_hvi(0, fit)
        hvi.predict_hvi(0, as_fitted(checks.problem(approx=hvi.SiteEffectsApproximation())))
        hvi.sample_hmc(0, checks.fitted(), **SHORT)

    seen = internals.product_precisions(work)
    assert seen["_advance"] and seen["_posterior_draws"]
    assert set().union(*seen.values()) == {jax.lax.Precision.HIGHEST}


@pytest.fixture
def no_cpu(monkeypatch):
    """As under JAX_PLATFORMS=cuda. One virtual device stands for the GPU."""
    gpu = jax.devices("cpu")[0]

    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu. Available backends are ['cuda']")
        return [gpu]

    monkeypatch.setattr(jax, "local_devices", local_devices)
    internals.patch(monkeypatch, "accepted_cpu_options", lambda options: {})


def test_both_stages_on_a_gpu_need_no_cpu_backend(usual, no_cpu, tmp_path):
    gpu = hvi.gpu_device(force=True)
    found = journey(tmp_path / "fit.hvi", hvi.GDevs(gpu, gpu))
    np.testing.assert_allclose(found[0], usual[0], rtol=1e-5)
    auto = hvi.solve(checks.problem(), checks.SOLVER, key=0, epochs=3, gdevs="auto")
    np.testing.assert_array_equal(auto.losses, found[0])
    members = hvi.solve_ensemble(checks.problem(), checks.SOLVER, key=0, n_member=2, epochs=3)
    assert np.isfinite(members.disagreement()["ratio"]).all()


def test_a_stage_on_the_absent_cpu_names_the_remedy(no_cpu, capsys):
    for gdevs in (None, hvi.GDevs(hvi.gpu_device())):
        with pytest.raises(RuntimeError, match="JAX_PLATFORMS=cuda,cpu"):
            hvi.solve(checks.problem(), checks.SOLVER, key=0, gdevs=gdevs)
    assert cli.main(["devices"]) == 0
    printed = capsys.readouterr().out
    assert "hvi.gpu_device(0)" in printed and "cpu_device" not in printed and "cuda,cpu" in printed


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
def test_a_platform_that_is_absent_is_named():
    done = subprocess.run(
        [sys.executable, "-m", "hvi", "devices"],
        cwd=Path(hvi.__file__).parents[1],
        env=os.environ | {"JAX_PLATFORMS": "cuda"},
        capture_output=True,
        text=True,
    )
    assert "JAX_PLATFORMS" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        (
            "0::/slurm/job_1/step_0\n",
            {
                "slurm/memory.max": "9000\n",
                "slurm/job_1/memory.max": "5000\n",
                "slurm/job_1/memory.stat": "anon 1000\nfile 3900\n",
                "slurm/job_1/step_0/memory.max": "max\n",
                "slurm/job_2/memory.max": "10\n",
            },
            4000,
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job:1\n0::/\n",
            {
                "memory/memory.limit_in_bytes": "9223372036854771712\n",
                "memory/slurm/job:1/memory.limit_in_bytes": "7000\n",
                "memory/slurm/job:1/memory.stat": "rss 1\ntotal_rss 500\n",
            },
            6500,
        ),
        ("4:memory:/docker/not-mounted\n", {"memory/memory.limit_in_bytes": "3000\n"}, 3000),
        ("0::/\n", {"memory.max": "2000\n"}, 2000),
    ],
)
def test_the_tightest_cgroup_limits_the_memory(monkeypatch, tmp_path, membership, files, free):
    internals.patch(monkeypatch, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    internals.patch(monkeypatch, "CGROUP_MOUNT", tmp_path)
    assert internals.host_memory() > 10**7
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert internals.host_memory() == free
