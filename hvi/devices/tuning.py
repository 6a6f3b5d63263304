"""Compiler options for hvi's own programs. No global setting is changed."""

import functools
from typing import Any

import jax
import numpy as np

from hvi.devices.place import Place, host

# A step is some seventy tiny kernels. XLA's default order lets threads take them from each other,
# which costs more than it gains; the order that saves memory chains them.
_CPU_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


@functools.cache
def _known_cpu_options() -> dict[str, Any]:
    """XLA's options come and go, and an unknown one is an error, so they are tried first."""
    probe = jax.ShapeDtypeStruct((), np.float32, sharding=host().whole)
    try:
        jax.jit(lambda x: x, compiler_options=_CPU_OPTIONS).lower(probe).compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return _CPU_OPTIONS


def step_options(place: Place) -> dict[str, Any]:
    """The `compiler_options` for a training step on `place`."""
    return dict(_known_cpu_options()) if place.devices[0].platform == "cpu" else {}
