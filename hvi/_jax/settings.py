"""The settings of JAX under which hvi's public calls run, whatever the caller's are."""

import contextlib
from collections.abc import Iterator

import jax

from hvi._jax.arrays import full_precision


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Set aside, on this thread, what would break a call or change its numbers.

    The caller's 64-bit mode, promotion rules and kind of key stay: their own code needs them.
    """
    with (
        full_precision(),
        jax.threefry_partitionable(True),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),  # NaN stands for a missing value, or a skipped step
        jax.debug_infs(False),
        contextlib.ExitStack() as stack,
    ):
        if not jax.sharding.get_abstract_mesh().empty:
            with contextlib.suppress(ValueError):  # under the caller's jit, their mesh must stay
                stack.enter_context(jax.set_mesh(None))
        yield
