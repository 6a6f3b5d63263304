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
