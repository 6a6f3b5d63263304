"""Long scans on a GPU: one kernel where that is possible and has proved right, else XLA's loop.

XLA's loop starts several kernels for each step, and each start takes longer than the step itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from hvi._jax.jaxpr import contents
from hvi._jax.loops.arithmetic import Unfit
from hvi._jax.loops.kernels import THREADS, Kernels, is_float
from hvi._jax.loops.scans import Looping, Operands, Scan, Scanned
from hvi._jax.settings import own_settings
from hvi._jax.tuning import common_options
from hvi._types import Array, PyTree

# From the cotangents of the float results, to the slopes in the operands that vary.
PullBack: TypeAlias = Callable[[Scanned], Operands]
_UNROLLED = 2  # steps of XLA's loop; four run a fifth faster, and compile five times as long
_TRIAL_STEPS = 3
_TRIAL_LANES = 2, THREADS + 2  # more than one row, and more than one block
_TRIAL_RANGE = 0.05, 3.0  # of the operands: positive, as most are, and on both sides of 1
_ROUNDING = 1e-4  # relative; a fault in a kernel is far larger
# Where terms cancel, rounding is larger. It shows in XLA's own results as the operands are nudged.
_NUDGES = (3e-5,) * 4  # the sd of the relative change, in each further run
_NOISES = 10  # by so many times that, a kernel may differ
_MOST_APART = 0.02  # the share of numbers that may differ more, as at a threshold


def _floats(results: Scanned) -> Scanned:
    carry, ys = results
    return list(filter(is_float, carry)), list(filter(is_float, ys))


def _with_outputs_at_all_lanes(scan: Scan) -> Scan:
    """As a kernel gives them, also where lanes could share one."""

    def on_lanes(operands: Operands) -> Scanned:
        lanes = operands.lanes
        results = scan.on_lanes(operands)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, a.shape[:-2] + lanes), results)

    return scan._replace(on_lanes=on_lanes)


def _by_xla(
    scan: Scan, varies: Operands, operands: Operands, unroll: int = 1
) -> tuple[Scanned, PullBack]:
    def run(varied: Operands) -> tuple[Scanned, Scanned]:
        results = scan.plain(operands.with_others(varies, varied), unroll)
        return _floats(results), results

    _, pull_back, results = jax.vjp(run, operands.where(varies), has_aux=True)
    return results, Partial(lambda pull_back, bars: pull_back(bars)[0], pull_back)


def _by_kernels(kernels: Kernels, n_step: int, operands: Operands) -> tuple[Scanned, PullBack]:
    results, kept = kernels.forward(operands, n_step, keep=True)
    return results, Partial(functools.partial(kernels.backward, n_step), operands, kept)


def _random_like(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.floating):
        low, high = np.log(_TRIAL_RANGE)
        return np.exp(rng.uniform(low, high, shape)).astype(dtype)
    return rng.integers(0, 3, shape).astype(dtype)


def _trial_operands(rng: np.random.Generator, operands: Operands) -> Operands:
    """For a few steps and lanes, shared among lanes as these are."""

    def like(a: Array, *lead: int) -> np.ndarray:
        lanes = [n if own > 1 else 1 for n, own in zip(_TRIAL_LANES, a.shape[-2:], strict=True)]
        return _random_like(rng, (*lead, *a.shape[len(lead) : -2], *lanes), a.dtype)

    constants, carry, xs = operands
    return Operands(
        [*map(like, constants)], [*map(like, carry)], [like(a, _TRIAL_STEPS) for a in xs]
    )


def _require_alike(found: np.ndarray, expected: np.ndarray, *nudged: np.ndarray) -> None:
    # Where XLA's slope is NaN, strong zeros may give a number.
    finite = np.isfinite(expected)
    if not finite.any():
        raise Unfit("the step is not finite at the values with which its kernel is tried")
    found, expected, *others = (a[finite].astype(float) for a in (found, expected, *nudged))
    noise = np.fmax.reduce(np.abs(np.subtract(others, expected)), initial=0)
    noise = np.maximum(noise, np.median(noise))  # a number's own may be zero by chance
    alike = np.abs(found - expected) <= _ROUNDING * np.abs(expected) + _NOISES * noise
    if np.mean(~alike) > _MOST_APART:
        raise Unfit("the kernel and XLA's loop disagree on this device")


def _nudged(rng: np.random.Generator, operands: Operands, sd: float) -> Operands:
    def nudged(a: Array) -> Array:
        return a * rng.normal(1, sd, a.shape).astype(a.dtype) if is_float(a) else a

    return jax.tree.map(nudged, operands)


class OneKernel(Looping):
    """For GPUs. A kernel is compared with XLA's loop on `device` before it is used."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.device = device
        self._tried: dict[Hashable, Kernels | None] = {}

    def run(self, scan: Scan, operands: Operands) -> Scanned:
        scan = _with_outputs_at_all_lanes(scan)
        nothing = jax.tree.map(lambda _: False, operands)

        @jax.custom_vjp
        def loop(operands: Operands) -> Scanned:
            kernels = self._kernels(scan, nothing, operands)
            if kernels is None:
                return scan.plain(operands, _UNROLLED)
            return kernels.forward(operands, scan.n_step, keep=False)[0]

        def forward(primals: Operands) -> tuple[Scanned, Any]:
            operands = jax.tree.map(lambda primal: primal.value, primals)
            varies = jax.tree.map(
                lambda primal: primal.perturbed and is_float(primal.value), primals
            )
            varies = varies._replace(carry=list(map(is_float, operands.carry)))
            kernels = self._kernels(scan, varies, operands)
            if kernels is None:
                results, pull_back = _by_xla(scan, varies, operands, _UNROLLED)
            else:
                results, pull_back = _by_kernels(kernels, scan.n_step, operands)
            return results, Partial(functools.partial(backward, varies), pull_back)

        def backward(varies: Operands, pull_back: PullBack, cotangents: Scanned) -> Operands:
            def filled(a: Any) -> Array:
                is_zero = isinstance(a, jax.custom_derivatives.SymbolicZero)
                return jnp.zeros(a.shape, a.dtype) if is_zero else a

            slopes = pull_back(jax.tree.map(filled, _floats(cotangents)))
            return jax.tree.map(lambda _: None, varies).with_others(varies, slopes)

        loop.defvjp(forward, lambda rest, cotangents: (rest(cotangents),), symbolic_zeros=True)
        return loop(operands)

    def _kernels(self, scan: Scan, varies: Operands, operands: Operands) -> Kernels | None:
        """Those that have passed their trial, or None."""
        small = _trial_operands(np.random.default_rng(0), operands)
        shapes = tuple(a.shape for a in jax.tree.leaves(small))
        key = contents(scan.step), tuple(map(tuple, varies)), shapes
        if key not in self._tried:
            try:
                kernels = Kernels(scan.step, varies)
                self._try(kernels, scan._replace(n_step=_TRIAL_STEPS), small)
            except Unfit as reason:
                self._tried[key] = None
                self.note_plain(reason)
            else:
                self._tried[key] = kernels
                self.notes.add("one GPU kernel for all steps")
        return self._tried[key]

    def _try(self, kernels: Kernels, scan: Scan, operands: Operands) -> None:
        """Raise `Unfit` unless the kernels run here, and give XLA's values and slopes."""

        def with_gradient(results: Scanned, pull_back: PullBack) -> PyTree:
            rng = np.random.default_rng(1)
            bars = jax.tree.map(lambda a: _random_like(rng, a.shape, a.dtype), _floats(results))
            return results, pull_back(bars)

        def by_kernels(operands: Operands) -> PyTree:
            if kernels.has_slopes:
                return with_gradient(*_by_kernels(kernels, scan.n_step, operands))
            return kernels.forward(operands, scan.n_step, keep=False)[0]

        def by_xla(operands: Operands) -> PyTree:
            if kernels.has_slopes:
                return with_gradient(*_by_xla(scan, kernels.varies, operands))
            return scan.plain(operands)

        x64 = jax.enable_x64.value

        def results_of(fn: Callable[[Operands], PyTree], nudges: Sequence[float]) -> list[PyTree]:
            compiled = jax.jit(fn, compiler_options=common_options())
            rng = np.random.default_rng(2)
            with jax.enable_x64(x64), own_settings():
                each = [jax.device_put(_nudged(rng, operands, sd), self.device) for sd in nudges]
                return jax.device_get(list(map(compiled, each)))

        # Another thread is outside the trace that is under way. There is only one, since Mosaic
        # changes the environment as it loads, and XLA then can fail to start its assembler.
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(results_of, by_kernels, [0])
            expected = thread.submit(results_of, by_xla, [0, *_NUDGES])
        if found.exception() is None:
            jax.tree.map(_require_alike, *found.result(), *expected.result())
            return
        # Mosaic has no one kind of error for what it lacks, or for a card that is too old.
        first_line = f"{found.exception()!r}".partition("\\n")[0]
        raise Unfit(f"Pallas cannot run the step here: {first_line:.200}")
