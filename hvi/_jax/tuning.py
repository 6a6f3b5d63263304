"""Compiler options for hvi's own programs. No global setting is changed."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.extend import core

from hvi._jax.jaxpr import Equation, Program, operations
from hvi._jax.settings import has_cpu

# A step is some seventy tiny kernels. XLA's default order lets threads take them from each other,
# which costs more than it gains; the order that saves memory chains them.
_ON_CPU = (
    ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
    ("xla_cpu_prefer_vector_width", 512),
)
# XLA also shares out kernels that take less time than waking a thread does.
_ONE_THREAD = (
    ("xla_cpu_multi_thread_eigen", False),
    ("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),
)
# In a tile, the library that takes sums would wake threads that have tiles of their own.
_NO_LIBRARY = (("xla_cpu_experimental_ynn_fusion_type", ""),)
# The highest level of optimisation unrolls short vector loops into scalar code, and takes five
# times as long to compile noise.
_LEVEL_2 = (("xla_backend_optimization_level", 2),)
_UNOPTIMISED: tuple[tuple[str, Any], ...] = (("xla_backend_optimization_level", 0),)
if jax.__version_info__ < (0, 11, 1):  # XLA's older emitters halve the time; later ones lack them
    _UNOPTIMISED += (("xla_cpu_use_fusion_emitters", False),)
# Trying kernels out on the card takes up to ten times as long as compiling, and is not repeatable.
_ON_GPU = (("xla_gpu_autotune_level", 0), ("xla_gpu_enable_triton_gemm", False))
# A loop then runs with no word from the host. That is for one that would wait for the host on each
# trip: a scan, whose kernels are queued without waiting, takes four times as long so.
_WHOLE_LOOP = (("xla_gpu_enable_command_buffer", "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,WHILE"),)
_SMALL_KERNEL, _PRODUCTS_PER_NUMBER = 2**17, 16
_IN_PLACE = ("dynamic_update_slice", "scatter", "sharding_constraint")


@functools.cache
def _accepted(options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    """XLA's options come and go, and an unknown one is an error, so they are tried first."""
    device = jax.local_devices(backend="cpu" if has_cpu() else None)[0]
    there = jax.sharding.make_single_device_sharding(device)
    probe = jax.ShapeDtypeStruct((), np.float32, sharding=there)
    try:
        jax.jit(lambda x: x, compiler_options=dict(options)).lower(probe).compile()
    except jax.errors.JaxRuntimeError:
        return _accepted(options[:-1]) if len(options) > 1 else {}
    return dict(options)


def _largest_kernel(program: Program | core.Jaxpr) -> int:
    """The most numbers that one operation makes. Matrix products count by their work."""
    largest = 0
    eqn: Equation
    for eqn in program.eqns:
        name = eqn.primitive.name
        sizes = [math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars]
        if inner := list(core.jaxprs_in_params(eqn.params)):
            sizes = [_largest_kernel(p) for p in inner]
        elif name == "dot_general":
            summed = (eqn.invars[0].aval.shape[k] for k in eqn.params["dimension_numbers"][0][0])
            sizes.append(sizes[0] * math.prod(summed) // _PRODUCTS_PER_NUMBER)
        if name not in _IN_PLACE:
            largest = max([largest, *sizes])
    return largest


def _on_cpu(options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    optimised = not jax.config.read("jax_disable_most_optimizations")
    return dict(_accepted(options + _LEVEL_2 * optimised))


def common_options() -> dict[str, Any]:
    """The `compiler_options` of all programs. A CPU ignores them."""
    return dict(_accepted(_ON_GPU))


def draw_options(platform: str) -> dict[str, Any]:
    """The `compiler_options` for a program that draws noise, on that platform."""
    return _on_cpu(()) if platform == "cpu" else {}


def unoptimised_options() -> dict[str, Any]:
    """The `compiler_options` for a CPU's program that runs for less time than optimising takes."""
    return dict(_accepted(_UNOPTIMISED))


def step_options(platform: str, small: bool = False) -> dict[str, Any]:
    """The `compiler_options` for a training step, or its inputs, on that platform."""
    return _on_cpu(_ON_CPU + _ONE_THREAD * small) if platform == "cpu" else {}


def loop_options(platform: str, program: Program) -> dict[str, Any]:
    """The `compiler_options` for a traced loop over training steps, on that platform."""
    if platform == "cpu":
        return step_options(platform, _largest_kernel(program) <= _SMALL_KERNEL)
    n_loop = sum(name in ("scan", "while") for name in operations(program))
    return dict(_accepted(_WHOLE_LOOP)) if n_loop == 1 else {}


def tile_options() -> dict[str, Any]:
    """The `compiler_options` for work on a CPU of which each core gets its own."""
    return _on_cpu(_ON_CPU + _ONE_THREAD + _NO_LIBRARY)
