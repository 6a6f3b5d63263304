"""A device that fails to start or runs out of memory, and one that `gdevs` does not name."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import internals, toys
from support.common import quietly

import hvi

BUSY_CARD = """
import hvi
from jax.extend.backend import register_backend_factory

def start():
    raise RuntimeError("the card is busy")

register_backend_factory("rocm", start, priority=500, fail_quietly=False)
print(hvi.gpu_device().device.platform)
hvi.gpu_device(force=True)
"""


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
def test_a_gpu_that_fails_to_start_is_reported_with_the_reason(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    done = subprocess.run([sys.executable, "-c", BUSY_CARD], capture_output=True, text=True)
    assert done.stdout.strip() == "cpu"
    told = [line for line in done.stderr.splitlines() if "could not start the GPU" in line]
    assert ["DeviceWarning" in told[0], "RuntimeError" in told[-1]] == [True, True]
    assert all("the card is busy" in line for line in told)


def test_a_lack_of_memory_names_remedies_and_no_site(monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 TB.")

    internals.patch(monkeypatch, "results_at", exhausted)
    with pytest.raises(MemoryError, match=r"ran out of memory.*n_sample_pred.*9 TB") as raised:
        hvi.predict_hvi(0, toys.problem())
    assert "site(s)" not in str(raised.value)


def test_what_is_not_placed_stays_off_the_default_device():
    seen = []

    def note(state):
        seen.extend(jnp.zeros(1).devices())

    first, other, *_ = jax.devices("cpu")
    with jax.default_device(other):
        toys.solve(toys.problem(), epochs=1, callback=note)
    assert set(seen) == {first}


def test_requests_of_similar_sizes_share_their_programs(compilations):
    prob = toys.problem()
    sites = prob.train_data

    def predict(n_site):
        new = sites.subset(np.arange(n_site))
        return quietly(hvi.predict_hvi, 0, prob, new, sites="new").theta_M.shape[1]

    predict(8)
    with compilations() as seen:
        assert [predict(n) for n in (5, 6, 7)] == [5, 6, 7]
    assert seen == []


@pytest.mark.parametrize("approx", [hvi.SiteEffectsApproximation(), hvi.MeanHVIApproximation()])
def test_a_fit_needs_no_cpu_where_both_stages_are_elsewhere(monkeypatch, approx):
    """As under JAX_PLATFORMS=cuda. The checks after a fit must not lose it."""
    prob = toys.problem(approx=approx, test_data=toys.sites(seed=1))
    device = jax.devices("cpu")[1]
    for module in ("movers", "placement"):
        monkeypatch.setattr(f"hvi._devices.{module}.local_cpus", list)
    gdevs = hvi.GDevs(device, device)
    fit = toys.solve(prob, hvi.HybridPosteriorSolver(), epochs=None, gdevs=gdevs)
    assert fit.info.converged
    assert toys.solve(prob, patience=2, gdevs=gdevs).info.steps
    assert hvi.predict_hvi(0, fit, gdevs=gdevs).y.data.devices() == {device}
    assert np.isfinite(hvi.score(0, fit, gdevs=gdevs).rmse)
