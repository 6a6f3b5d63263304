"""Movers: callables that put the arrays of a pytree on a device."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hvi._errors import DeviceWarning, require_choice, require_count

T = TypeVar("T")
Mover = Callable[[Any], Any] | Any  # or a jax.Device
AXIS = "devices"
GPU_HELP = (
    'To use an NVIDIA GPU, install its driver and run `pip install -U "jax[cuda12]"`, '
    "and make sure JAX_PLATFORMS and CUDA_VISIBLE_DEVICES do not hide it."
)


def identity(tree: T) -> T:
    """Return `tree` unchanged. In `GDevs` this mover stands for the host CPU."""
    return tree


def _move(tree: T, target: Any) -> T:
    def put(leaf: Any) -> Any:
        numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
        return jax.device_put(leaf, target) if numeric or isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(put, tree)


@dataclass(frozen=True)
class DeviceMover:
    """Moves every array of a pytree to one device."""

    device: Any

    def __call__(self, tree: T) -> T:
        return _move(tree, self.device)


@dataclass(frozen=True)
class MeshMover:
    """Spreads a stage over several devices. Called on a pytree, it copies it to each."""

    devices: tuple[Any, ...]
    split: str

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (AXIS,))

    def __call__(self, tree: T) -> T:
        return _move(tree, NamedSharding(self.mesh, PartitionSpec()))


def cpu_device(i: int = 0) -> DeviceMover:
    """The mover to this process's `i`-th CPU device."""
    devices = jax.local_devices(backend="cpu")
    if require_count("i", i, least=0) >= len(devices):
        raise ValueError(
            f"cpu_device({i}) does not exist: JAX has {len(devices)} CPU device(s). For more "
            f"virtual ones, set JAX_NUM_CPU_DEVICES={i + 1} before Python starts."
        )
    return DeviceMover(devices[i])


def local_gpus() -> list[Any]:
    """The GPUs of this process; empty where JAX sees none."""
    try:
        return jax.local_devices(backend="gpu")
    except RuntimeError:
        return []


@functools.cache
def _warn_no_gpu() -> None:
    warnings.warn(f"JAX sees no GPU, so the CPU is used. {GPU_HELP}", DeviceWarning, stacklevel=3)


def gpu_device(i: int = 0, force: bool = False) -> DeviceMover:
    """The mover to the `i`-th GPU.

    Without a GPU it warns once and gives the CPU, or with `force=True` raises.
    """
    require_count("i", i, least=0)
    gpus = local_gpus()
    if not gpus:
        if force:
            raise RuntimeError(f"JAX sees no GPU, and force=True rules out the CPU. {GPU_HELP}")
        _warn_no_gpu()
        return cpu_device()
    if i >= len(gpus):
        raise ValueError(f"gpu_device({i}) does not exist: use an index below {len(gpus)}.")
    return DeviceMover(gpus[i])


def device_mesh(
    devices: Sequence[Any] | None = None, split: Literal["sites", "particles"] = "sites"
) -> MeshMover:
    """The mover that splits a stage's sites, or its particles, over several devices.

    `devices` holds `jax.Device`s or one-device movers. The default is every device of JAX's
    default backend, on all hosts.
    """
    require_choice("split", split, ("sites", "particles"))
    given = jax.devices() if devices is None else devices
    found = tuple(d.device if isinstance(d, DeviceMover) else d for d in given)
    if not found or not all(isinstance(d, jax.Device) for d in found):
        raise ValueError("device_mesh needs a list of devices, such as jax.devices().")
    if len(set(found)) < len(found) or len({d.platform for d in found}) > 1:
        raise ValueError(
            f"A mesh needs distinct devices of one kind, got {list(found)}. "
            "Remove the repeats, and use GDevs to pair a CPU with a GPU."
        )
    return MeshMover(found, split)


@dataclass(frozen=True)
class GDevs:
    """Where the network (`gdev_M`) and the process model (`gdev_P`) run.

    Each is a mover or a `jax.Device`. `identity` means the host CPU, even where JAX's default
    device is a GPU.
    """

    gdev_M: Mover = identity
    gdev_P: Mover = identity

    def __post_init__(self) -> None:
        for name, mover in (("gdev_M", self.gdev_M), ("gdev_P", self.gdev_P)):
            if not (callable(mover) or isinstance(mover, jax.Device)):
                raise TypeError(
                    f"{name} must be a mover or a jax.Device, got {mover!r}. Use hvi.identity, "
                    "hvi.cpu_device(), hvi.gpu_device() or hvi.device_mesh()."
                )
            if mover in (cpu_device, gpu_device, device_mesh):
                raise TypeError(f"{name} is a function that makes a mover. Call it: add ().")


def as_mover(mover: Mover) -> Callable[[Any], Any]:
    """Turn a `jax.Device` into its mover, and leave a mover as it is."""
    return DeviceMover(mover) if isinstance(mover, jax.Device) else mover


def to_cpu(result: T) -> T:
    """Bring every array of a result to the CPU, keeping its type and labels."""
    move = cpu_device()  # NumPy arrays are there already, and JAX might round them to float32
    return jax.tree.map(lambda a: move(a) if isinstance(a, jax.Array) else a, result)
