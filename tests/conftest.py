"""Four virtual CPU devices, quick compiling, and the fixtures that all tests may use."""

import contextlib
import gc
import os
import signal
import tempfile
from pathlib import Path

import jax
import pytest

SHARED = Path(__file__).parents[2] / "shared"
# Nearly all of the tests' time goes into tracing and compiling, and little into running.
QUICK_COMPILING = {
    "jax_disable_most_optimizations": True,
    "jax_include_full_tracebacks_in_locations": False,
    "jax_persistent_cache_min_compile_time_secs": 0.0,
}

jax.config.update("jax_num_cpu_devices", 4)
if jax.__version_info__[:2] == (0, 10):  # XLA's older emitters halve the time; later ones lack them
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("MPLBACKEND", "Agg")
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long checks")


def pytest_configure(config):
    """Workers and subprocesses inherit the environment, and so share one cache of programs."""
    settings = dict(QUICK_COMPILING)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="hvi-tests-")
        config.add_cleanup(folder.cleanup)
        settings["jax_compilation_cache_dir"] = folder.name
    for name, value in settings.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)
    gc.set_threshold(100_000)  # tracing makes many small objects, and keeps most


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


@pytest.fixture
def optimised():
    """For fits so long that optimising their code pays."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def usual_sigint():
    """Shells turn SIGINT off for jobs in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the reference data (../shared) are absent")
    return SHARED


@pytest.fixture
def compilations():
    """A context manager that yields the list of what is lowered or compiled inside it.

    A program that the persistent cache holds is still lowered, and so is listed.
    """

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


@pytest.fixture(scope="session")
def line_fit():
    """A converged fit of `line_problem` with site effects."""
    from support.analysis_models import line_problem

    import hvi

    prob = line_problem(approx=hvi.SiteEffectsApproximation())
    return hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)


@pytest.fixture(scope="session")
def format_1():
    """A fit of `decay_problem` in format 1. It is never written again."""
    return Path(__file__).parent / "released" / "files" / "format_1.hvi"


@pytest.fixture(scope="session")
def decay_fit(format_1):
    from support.analysis_models import decay

    import hvi

    return hvi.load(format_1, f=decay)
