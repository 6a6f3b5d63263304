"""Independent jobs on several devices at once, each with its own key, under one Ctrl-C."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hvi._devices.movers import DeviceMover, MeshMover, device_mesh
from hvi._fit.interrupts import deferred_interrupt, shared_interrupt
from hvi._jax.random import key_words

# What `with` blocks set in JAX holds for one thread only.
_SETTINGS = (
    jax.enable_x64,
    jax.numpy_rank_promotion,
    jax.numpy_dtype_promotion,
    jax.default_matmul_precision,
    jax.threefry_partitionable,
    jax.debug_nans,
)


def local_devices(devices: Any) -> tuple[Any, ...]:
    """Check a list of devices or movers, one of them, or a mesh. None means all of this process."""
    if isinstance(devices, MeshMover):
        devices = devices.devices
    if isinstance(devices, jax.Device | DeviceMover):
        devices = [devices]
    if not isinstance(devices, Sequence | np.ndarray | None):
        raise TypeError(f"devices must be a list such as jax.local_devices(), got {devices!r}.")
    found = device_mesh(jax.local_devices() if devices is None else list(devices)).devices
    if any(device.process_index != jax.process_index() for device in found):
        raise ValueError("devices must belong to this process. Use jax.local_devices().")
    return found


def member_words(key: Any, count: int) -> np.ndarray:
    """Two independent keys for each job, (job, 2, 2). A job's keys do not depend on `count`."""
    seeds = np.random.SeedSequence(key_words(key).tolist()).spawn(count)
    return np.array([seed.generate_state(4).reshape(2, 2) for seed in seeds])


def run_jobs(job: Callable[[int], Any], count: int, n_thread: int) -> dict[int, Any]:
    """The result or the exception of `job(k)`, by k. Thread t takes the jobs t, t + n_thread, ...

    One thread means the calling one. Ctrl-C asks the fits under way to stop and starts no more;
    a second one returns without waiting for them. Jobs that did not end are absent.
    """
    found: dict[int, Any] = {}
    settings = [(setting, setting.value) for setting in _SETTINGS]

    def work(first: int, pressed: threading.Event, ended: threading.Event) -> None:
        token = shared_interrupt.set(pressed)
        try:
            with contextlib.ExitStack() as stack:
                for setting, value in settings:
                    if setting.value != value:
                        stack.enter_context(setting(value))
                for k in range(first, count, n_thread):
                    if pressed.is_set():
                        break
                    try:
                        found[k] = job(k)
                    except Exception as error:
                        found[k] = error
        except KeyboardInterrupt:
            pressed.set()
        finally:
            shared_interrupt.reset(token)
            ended.set()

    ends = [threading.Event() for _ in range(n_thread)]
    with deferred_interrupt() as pressed, contextlib.suppress(KeyboardInterrupt):
        try:
            if n_thread == 1:
                work(0, pressed, ends[0])
            for t, ended in enumerate(ends if n_thread > 1 else ()):
                threading.Thread(None, work, f"hvi-member-{t}", (t, pressed, ended)).start()
            for ended in ends:
                while not ended.wait(0.1):  # an endless wait would not see Ctrl-C everywhere
                    pass
        finally:
            if not all(ended.is_set() for ended in ends):
                pressed.set()
    return dict(sorted(found.copy().items()))
