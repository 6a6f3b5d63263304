"""Movers: callables that put the arrays of a pytree on a device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hvi._errors import DeviceWarning, require_choice, require_count, warn
from hvi._jax.settings import own_settings

T = TypeVar("T")
Device: TypeAlias = jax.Device  # type: ignore[valid-type]
Mover: TypeAlias = Callable[[Any], Any] | Device
Split: TypeAlias = Literal["sites", "particles", "weights"]
AXIS = "devices"
_GPU_HELP = (
    'To use an NVIDIA GPU, install its driver and run `pip install -U "jax[cuda13]"` (cuda12 '
    "with a driver before 580), and make sure JAX_PLATFORMS and CUDA_VISIBLE_DEVICES do not hide "
    "it."
)
_CPU_HELP = (
    "JAX_PLATFORMS leaves out the CPU. Unset it, or add the CPU as in JAX_PLATFORMS=cuda,cpu. Or "
    "put both stages on a GPU, with gdevs=hvi.GDevs(hvi.gpu_device(), hvi.gpu_device())."
)


def identity(tree: T) -> T:
    """Move nothing. In `GDevs` this mover stands for the host CPU.

    Args:
        tree: Any pytree.

    Returns:
        That same object.
    """
    return tree


def _move(tree: T, target: Device | NamedSharding) -> T:
    def put(leaf: object) -> object:
        numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
        return jax.device_put(leaf, target) if numeric or isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(put, tree)


@dataclass(frozen=True)
class DeviceMover:
    """Moves every array of a pytree to one device."""

    device: Device

    def __call__(self, tree: T) -> T:
        return _move(tree, self.device)


@dataclass(frozen=True)
class MeshMover:
    """Splits a stage over several devices. Called on a pytree, it copies it to each."""

    devices: tuple[Device, ...]
    split: str | tuple[str, ...]

    @property
    def splits(self) -> tuple[str, ...]:
        return (self.split,) if isinstance(self.split, str) else self.split

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (AXIS,))

    def __call__(self, tree: T) -> T:
        return _move(tree, NamedSharding(self.mesh, PartitionSpec()))


def cpu_device(i: int = 0) -> DeviceMover:
    """The mover to one of this process's CPU devices.

    Args:
        i: The device's number, from 0.

    Returns:
        A function that puts every array of a pytree on that device.
    """
    if not (devices := local_cpus()):
        raise RuntimeError(f"This needs a CPU device, but {why_no_cpu()}")
    if require_count("i", i, least=0) >= len(devices):
        raise ValueError(
            f"cpu_device({i}) does not exist: JAX has {len(devices)} CPU device(s). For more "
            f"virtual ones, set JAX_NUM_CPU_DEVICES={i + 1} before Python starts."
        )
    return DeviceMover(devices[i])


@functools.cache
def _start_failure() -> str:
    """JAX's reason, if one of its backends fails to start. It gives that only once."""
    try:
        jax.default_backend()
    except RuntimeError as error:
        return str(error)
    except AssertionError:  # all that JAX says when it finds none of its platforms
        raise RuntimeError(
            f"JAX_PLATFORMS={jax.config.values['jax_platforms']} names no device that JAX finds "
            "here. Unset it to use the CPU."
        ) from None
    return ""


def _local(backend: str) -> list[Device]:
    _start_failure()
    try:
        return jax.local_devices(backend=backend)
    except RuntimeError:
        return []


def why_no_gpu(consequence: str = "") -> str:
    """With what follows from it, and what to do."""
    if _start_failure():
        return f"JAX could not start the GPU{consequence}. It says: {_start_failure()}"
    return f"JAX sees no GPU{consequence}. {_GPU_HELP}"


def why_no_cpu() -> str:
    return f"JAX could not start. It says: {_start_failure()}" if _start_failure() else _CPU_HELP


def local_cpus() -> list[Device]:
    """The CPU devices of this process; empty where JAX_PLATFORMS leaves them out."""
    return _local("cpu")


def local_gpus() -> list[Device]:
    """The GPUs of this process; empty where JAX sees none. One that fails gives a warning."""
    gpus = _local("gpu")
    if not gpus and _start_failure():
        _warn_no_gpu()
    return gpus


@functools.cache
def _warn_no_gpu() -> None:
    warn(why_no_gpu(", so the CPU is used"), DeviceWarning)


def gpu_device(i: int = 0, force: bool = False) -> DeviceMover:
    """The mover to a GPU. Without one it warns once, and gives the mover to the CPU.

    Args:
        i: The GPU's number, from 0.
        force: Raise an error instead if there is no GPU.

    Returns:
        A function that puts every array of a pytree on that device.
    """
    require_count("i", i, least=0)
    gpus = _local("gpu")
    if not gpus:
        if force:
            raise RuntimeError(why_no_gpu(", and force=True rules out the CPU"))
        _warn_no_gpu()
        return cpu_device()
    if i >= len(gpus):
        raise ValueError(f"gpu_device({i}) does not exist: use an index below {len(gpus)}.")
    return DeviceMover(gpus[i])


def device_mesh(
    devices: Sequence[Mover] | None = None, split: Split | Sequence[Split] = "sites"
) -> MeshMover:
    """The mover that splits a stage's sites, its particles or `g`'s weights over several devices.

    Args:
        devices: `jax.Device`s or one-device movers. The default is every device of JAX's default
            backend, on all hosts.
        split: What each device gets a share of: "sites", "particles", or "weights" with their
            optimiser's state. With `("weights", "sites")` or `("weights", "particles")`, the same
            devices share out the network by its weights, and the process model by the other.

    Returns:
        A mover for `GDevs`. Called on a pytree, it copies every array to each device.
    """
    names = tuple(split) if isinstance(split, list | tuple) and split else (split,)
    for name in names:
        require_choice("split", name, ("sites", "particles", "weights"))
    if len(names) > 1 + (names.count("weights") == 1):
        raise ValueError(
            f'A mesh cannot split {split!r}. Name one of them, or pair "weights" with either '
            '"sites" or "particles".'
        )
    asked = jax.devices() if devices is None else devices
    members: tuple[Device, ...] = tuple(
        d.device if isinstance(d, DeviceMover) else d for d in asked
    )
    if not members or not all(isinstance(d, jax.Device) for d in members):
        raise ValueError("device_mesh needs a list of devices, such as jax.devices().")
    if len(set(members)) < len(members) or len({d.platform for d in members}) > 1:
        raise ValueError(
            f"A mesh needs distinct devices of one kind, got {list(members)}. "
            "Remove the repeats, and use GDevs to pair a CPU with a GPU."
        )
    if "weights" in names and len({d.process_index for d in members}) > 1:
        raise ValueError(
            "Weights can be split only among the devices of one process. Pass "
            'jax.local_devices(), and give gdev_P its own mesh of all, with split="sites".'
        )
    ordered: Any = sorted(names, key=lambda name: name != "weights")
    return MeshMover(members, tuple(ordered) if len(ordered) > 1 else ordered[0])


def local_devices(devices: object) -> tuple[Device, ...]:
    """Check a list of devices or movers, one of them, or a mesh. None means all of this process."""
    if isinstance(devices, MeshMover):
        if "weights" in devices.splits:
            raise ValueError(
                "Each chain or member needs the whole network on its device, so devices cannot "
                "split the weights. For a network too large for a GPU, pass hvi.cpu_device()."
            )
        devices = devices.devices
    if isinstance(devices, jax.Device | DeviceMover):
        devices = [devices]
    if not isinstance(devices, Sequence | np.ndarray | None):
        raise TypeError(f"devices must be a list such as jax.local_devices(), got {devices!r}.")
    local = device_mesh(jax.local_devices() if devices is None else list(devices)).devices
    if any(device.process_index != jax.process_index() for device in local):
        raise ValueError("devices must belong to this process. Use jax.local_devices().")
    return local


@dataclass(frozen=True)
class GDevs:
    """Where the two stages run.

    Each is a mover or a `jax.Device`. `identity` means the host CPU, even where JAX's default
    device is a GPU.

    Attributes:
        gdev_M: The place of the network, and of all values that are fitted.
        gdev_P: The place of the process model and the likelihood.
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


@own_settings()
def to_cpu(result: T) -> T:
    """Bring every array of a result to the CPU.

    Args:
        result: A prediction, a `LabelledArray` or any other pytree.

    Returns:
        The same type, with the same shapes and labels.
    """
    move = cpu_device()  # NumPy arrays are there already, and JAX might round them to float32
    return jax.tree.map(lambda a: move(a) if isinstance(a, jax.Array) else a, result)
