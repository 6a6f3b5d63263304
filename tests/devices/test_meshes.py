"""Sites or particles split over virtual devices, and particles in chunks."""

import functools

import jax
import numpy as np
import pytest
from support import internals
from support import placement_checks as check

import hvi

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow


def cpus(count):
    return jax.devices("cpu")[:count]


@pytest.mark.parametrize(
    ("count", "split"), [(4, "sites"), pytest.param(2, "particles", marks=slow)]
)
def test_gradient_is_the_same_and_work_is_shared(count, split):
    check.check_mesh_shares_the_work(cpus(count), split)


@pytest.mark.slow
def test_unmodified_diffrax_model():
    split = "sites"
    pytest.importorskip("diffrax")
    gdevs = check.both(hvi.device_mesh(cpus(4), split))
    check.check_gradient(check.problem(f=check.ode_pool), gdevs)


@slow
def test_step_and_prediction_on_a_mesh_lower_for_cuda():
    check.check_lowering(check.both(hvi.device_mesh(cpus(2))))


@pytest.mark.slow
def test_an_error_on_one_device_is_raised():
    check.check_error_on_one_device(cpus(4))


def test_sites_get_distinct_noise_and_share_the_globals():
    prob, gdevs = check.with_site_values(1021, 511), check.both(hvi.device_mesh())
    eps_P, eps_M, weight = internals.Steps(prob, check.recording(63), gdevs).noise()
    own = eps_M[:, ::2][..., weight > 0]  # a pair shares its noise
    assert len(np.unique(own)) > 0.999 * own.size
    first, *others = np.split(eps_M[:, ::2], 4, axis=-1)
    assert all(abs(np.corrcoef(first.ravel(), o.ravel())[0, 1]) < 0.05 for o in others)
    copies = [np.asarray(shard.data) for shard in eps_P.addressable_shards]
    assert len(copies) == 4 and all(np.array_equal(copy, eps_P) for copy in copies)


def test_chunks_bound_memory_and_keep_the_gradient():
    check.check_chunks_bound_memory(None)


def test_a_step_too_large_is_refused_at_once(compilations):
    prob, solver = check.problem(1021, 511), hvi.HybridPosteriorSolver(n_MC=10**10)
    with compilations() as seen, pytest.raises(MemoryError, match=r"GB.*n_MC_chunk=\d.*n_batch"):
        hvi.solve(prob, solver, key=0)
    assert not seen


def test_memory_inside_the_model_counts_too(monkeypatch):
    def long_spin_up(theta, x):  # without a scan, whose states would be made again
        supply = jax.numpy.tile(x["supply"], 1000)
        return jax.numpy.cumsum(jax.numpy.tanh(theta["k"] * supply))[-3:] * theta["gain"]

    internals.patch(monkeypatch, "host_memory", lambda: 10**9)
    prob, solver = check.problem(1021, 511, long_spin_up), hvi.HybridPosteriorSolver(n_MC=128)
    with pytest.raises(MemoryError, match=r"needs \d+\.\d GB.*n_MC_chunk=\d"):
        hvi.solve(prob, solver, key=0, epochs=1)


def test_streamed_data_give_the_same_gradient(tmp_path):
    check.sites(11).write(tmp_path / "sites.nc")
    prob = check.problem().replace(train_data=hvi.SiteData.open(tmp_path / "sites.nc"))
    assert prob.train_data.on_disk
    check.assert_same(check.gradient(prob), check.gradient_on_host(check.problem()))


@slow
def test_only_models_that_need_the_guard_get_it():
    pytest.importorskip("diffrax")
    quiet = functools.partial(check.ode_pool, throw=False)
    for f, wanted in ((check.pool, False), (check.checked_pool, True), (quiet, True)):
        assert internals.has_guard_against_errors(check.problem(f=f)) is wanted
