"""The settings of JAX under which hvi's public calls run, whatever the caller's are."""

import contextlib
import contextvars
import re
from collections.abc import Hashable, Iterator

import jax
from jax._src import config

from hvi._jax.arrays import full_precision
from hvi._types import PyTree

_MESH_IN_TYPE = re.compile(r"\{Explicit: |axis_types=\(Explicit")  # as JAX's errors print one
_JAX_DEFAULT_SECONDS = 1.0
_NO_MEMORY = (
    "A device ran out of memory. Free some, or ask for less at once: fewer draws (n_sample_pred, "
    "n_MC_chunk), fewer sites (chunk_size, n_batch) or shorter series (window, start=). A stage "
    "that is too large for a GPU can run on the CPU, by gdevs."
)
_done_in_call = contextvars.ContextVar[set[Hashable] | None]("done_in_call", default=None)


def first_in_call(task: Hashable) -> bool:
    """Whether a public call is under way, and neither it nor a call inside it has had this task."""
    done = _done_in_call.get()
    if done is None or task in done:
        return False
    done.add(task)
    return True


def is_out_of_memory(error: BaseException) -> bool:
    """JAX says so of a device in an error of its own, or on a later call in a `ValueError`."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def has_cpu() -> bool:
    """Whether JAX will have that backend. Asking it would start them all."""
    return "cpu" in (jax.config.values["jax_platforms"] or "cpu").split(",")


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Set aside, on this thread, what would break a call or change its numbers.

    The caller's 64-bit mode, promotion rules and kind of key stay: their own code needs them.
    What has not been put on a device runs on the CPU, and not on JAX's default device.
    """
    with (
        full_precision(),
        jax.threefry_partitionable(True),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),  # NaN stands for a missing value, or a skipped step
        jax.debug_infs(False),
        contextlib.ExitStack() as stack,
    ):
        if _done_in_call.get() is None:
            stack.callback(_done_in_call.reset, _done_in_call.set(set()))
        if has_cpu():
            stack.enter_context(jax.default_device("cpu"))
        # JAX's cache on disk leaves out what compiles within a second, as most of a fit does.
        # No public name changes that for one thread alone.
        if config.persistent_cache_min_compile_time_secs.value == _JAX_DEFAULT_SECONDS:
            stack.enter_context(config.persistent_cache_min_compile_time_secs(0.0))
        if not jax.sharding.get_abstract_mesh().empty:
            with contextlib.suppress(ValueError):  # under the caller's jit, their mesh must stay
                stack.enter_context(jax.set_mesh(None))
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryError(f"{_NO_MEMORY} JAX says: {error}") from error
            if not _MESH_IN_TYPE.search(str(error)):
                raise
            raise ValueError(
                "One of your functions uses a JAX array that was made under jax.set_mesh, and so "
                "belongs to that mesh. hvi chooses its devices by gdevs: make it a NumPy array."
            ) from error


def off_mesh(tree: PyTree) -> PyTree:
    """`tree` with NumPy arrays if it has any that were made under a mesh, or else itself."""
    arrays = [a for a in jax.tree.leaves(tree) if isinstance(a, jax.Array)]
    return tree if all(jax.typeof(a).sharding.mesh.empty for a in arrays) else jax.device_get(tree)
