"""Mapping a function of one site over trailing (particle, site) axes."""

from collections.abc import Callable
from typing import Any

import jax


def map_trailing(fn: Callable[..., Any], shape: tuple[int, int], *args: Any) -> Any:
    """Apply `fn` to each (particle, site), given as the last two axes of every array in `args`.

    An axis of length 1 is shared. Each result ends in `shape`.
    """

    def over(inner: Callable[..., Any], size: int) -> Callable[..., Any]:
        def mapped(*values: Any) -> Any:
            axes = jax.tree.map(lambda a: None if a.shape[-1] == 1 else -1, values)
            values = jax.tree.map(lambda a: a[..., 0] if a.shape[-1] == 1 else a, values)
            return jax.vmap(inner, in_axes=axes, out_axes=-1, axis_size=size)(*values)

        return mapped

    return over(over(fn, shape[0]), shape[1])(*args)
