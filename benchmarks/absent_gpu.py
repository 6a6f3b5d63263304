"""Count the kernels of a visit on an H100, on a machine that has no GPU.

XLA's compiler needs only a description of the card. Install `jax[cuda13-local]`, and a CUDA
toolkit whose `ptxas` is on the PATH. `gpu.py --count` runs this.
"""

import collections
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

# From NVIDIA's data sheet and CUDA's table of compute capabilities.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84825604096
  memory_bandwidth: 3350000000000
  l2_cache_size: 52428800
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
}
"""
FREE_BYTES = 63_763_906_560  # what JAX takes of that card
FREE_OF_CHARGE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")


def card() -> Any:
    """A device to compile for. This must come before any other use of JAX."""
    ptxas = shutil.which("ptxas")
    if ptxas is None:
        sys.exit("Counting kernels needs a CUDA toolkit. Put its ptxas on the PATH.")
    toolkit = Path(ptxas).resolve().parents[1]
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_autotune_level=0"
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    from jax.experimental import topologies

    return topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1").devices[0]


def n_kernel(program: str) -> int:
    """In one run of a compiled program, from its text. A loop of unknown length counts once."""
    bodies: dict[str, list[str]] = {}
    for line in program.splitlines():
        header = re.match(r"(ENTRY )?%(\S+) \(", line)
        if header:
            body = bodies["ENTRY" if header[1] else header[2]] = []
        elif line.startswith("  ") and " = " in line:
            body.append(line)

    def of_line(line: str) -> int:
        operation = re.findall(r" ([a-z][a-z-]*)\(", line)[0]
        if operation not in ("while", "conditional", "call"):
            return int(operation not in FREE_OF_CHARGE)
        inner = [of_body(name) for name in re.findall(r"%([\w.-]+)", line)[1:] if name in bodies]
        trips = re.findall(r'"known_trip_count":{"n":"(\d+)"', line)
        return max(inner) * int(trips[0] if trips else 1)

    def of_body(name: str) -> int:
        return sum(map(of_line, bodies[name]))

    return of_body("ENTRY")


class Counter:
    """Stands in for `jax.jit`. Programs are compiled for the card, and their results are zeros."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.calls: collections.Counter[Any] = collections.Counter()
        self.programs: dict[Any, dict[str, Any]] = {}

    def counted(self, jitted: Any) -> Callable[..., Any]:
        import jax

        there = jax.sharding.make_single_device_sharding(self.device)

        def shape_of(a: Any) -> Any:
            return jax.ShapeDtypeStruct(a.shape, jax.typeof(a).dtype, sharding=there)

        def call(*arguments: Any) -> Any:
            shapes = jax.tree.map(lambda a: shape_of(a) if hasattr(a, "shape") else a, arguments)
            key = jitted.__name__, str(shapes)
            began = time.perf_counter()
            traced = jitted.trace(*shapes)
            if key not in self.programs:
                compiled = traced.lower().compile()
                self.programs[key] = {
                    "program": jitted.__name__,
                    "kernels": n_kernel(compiled.as_text()),
                    "working_gb": compiled.memory_analysis().temp_size_in_bytes / 1e9,
                    "compile_s": time.perf_counter() - began,
                }
            self.calls[key] += 1
            zeros = jax.tree.map(lambda a: jax.numpy.zeros(a.shape, a.dtype), traced.out_info)
            return jax.device_put(zeros, jax.devices()[1])

        return call


def kernels_of_a_visit(n_site: int, n_day: int) -> Iterator[dict[str, Any]]:
    """For HBV: each program with its calls, and then the total."""
    counter = Counter(card())
    import jax
    import numpy as np

    import hvi
    from hvi._devices import placement
    from hvi._fit.messages import likelihoods, visiting
    from hvi._fit.messages.trainer import MessageTrainer
    from hvi._fit.solvers import particles_of
    from hvi._jax.loops.one_kernel import OneKernel
    from hvi._jax.programs import Programs
    from hvi._problem.defaults import settled
    from hvi.examples import hbv

    few = hbv.synthetic(0, 10, n_day)
    again = np.arange(n_site) % few.n_site
    data = hvi.SiteData(*jax.tree.map(lambda a: a[again], (few.xM, few.xP, few.y_o)))
    prob = settled(hbv.problem(data, test_data=None), site_effects=True)
    stand_in = placement.Place((jax.devices()[1],))
    solver = hvi.HybridPosteriorSolver()
    platform = property(lambda place: "gpu" if place == stand_in else "cpu")
    with (
        mock.patch.object(placement.Place, "platform", platform),
        mock.patch.object(placement, "host_memory", lambda: FREE_BYTES),
        mock.patch.object(OneKernel, "_try"),
    ):
        objective = particles_of(solver, prob.model, placement.Places(stand_in, stand_in)).objective
        fit = MessageTrainer(prob, solver, objective, np.zeros(2, np.uint32))
        jit = Programs.jit
        helpers = "_compiled_pieces", "_compiled_joined"
        counted = {name: counter.counted(getattr(likelihoods, name)) for name in helpers}
        with (
            mock.patch.object(Programs, "jit", lambda *a, **k: counter.counted(jit(*a, **k))),
            mock.patch.multiple(likelihoods, **counted),
            np.errstate(all="ignore"),
        ):
            pace = visiting._pace(fit.engine, 0, stretched=True)
            key = np.zeros(2, np.uint32)
            visiting._visited(fit.engine, fit.state.carry, fit.engine.sites, pace, key, False)
    for key, program in counter.programs.items():
        yield program | {"calls": counter.calls[key]}
    total = sum(counter.calls[key] * one["kernels"] for key, one in counter.programs.items())
    width = fit.engine.workers.likelihoods.width
    yield {"sites": n_site, "sites_a_call": width, "kernels_a_visit": total}
