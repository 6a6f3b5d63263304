"""Four virtual CPU devices, strict promotion rules, and the fixtures that all tests may use."""

import contextlib
import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("MPLBACKEND", "Agg")
pytest.register_assert_rewrite("placement_checks")

SHARED = Path(__file__).parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long statistical checks")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("a long check; run with --slow")
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def strict():
    """No silent change of rank or of dtype."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the reference data (../shared) are absent")
    return SHARED


@pytest.fixture
def compilations():
    """A context manager that yields the list of what is traced or compiled inside it."""

    @contextlib.contextmanager
    def counting():
        seen = []

        def note(event, seconds, **details):
            if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
                seen.append(details.get("fun_name", event))

        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(note)

    return counting
