"""A mover resolved to what compiled code needs: shardings, and a way to split a function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from hvi.devices.memory import host_memory
from hvi.devices.movers import AXIS, DeviceMover, GDevs, MeshMover, Mover, as_mover, cpu_device


@dataclass(frozen=True)
class Axes:
    """Which axis of an array runs over particles, and which over sites. None: it has none."""

    particles: int | None = None
    sites: int | None = None


WHOLE, BY_SITE, BY_DRAW = Axes(), Axes(sites=-1), Axes(particles=-2, sites=-1)


@dataclass(frozen=True)
class Place:
    """The devices of one stage. `split` is None for a single device."""

    devices: tuple[Any, ...]
    split: str | None = None

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (AXIS,))

    @cached_property
    def whole(self) -> Sharding:
        """The sharding that gives every device the whole array."""
        if self.split is None:
            return SingleDeviceSharding(self.devices[0])
        return NamedSharding(self.mesh, PartitionSpec())

    def parts(self, what: str) -> int:
        """Into how many parts this place cuts "sites" or "particles"."""
        return len(self.devices) if self.split == what else 1

    def _specs(self, axes: Any, tree: Any) -> Any:
        """A partition spec for each array of `tree`, of which `axes` is a tree prefix."""

        def spec(these: Axes, array: Any) -> PartitionSpec:
            axis = these.sites if self.split == "sites" else these.particles
            if axis is None:
                return PartitionSpec()
            return PartitionSpec(*[None] * (axis % np.ndim(array)), AXIS)

        return jax.tree.map(lambda a, part: jax.tree.map(partial(spec, a), part), axes, tree)

    def shardings(self, axes: Any, tree: Any) -> Any:
        """How `tree` lies here. `axes` is a tree prefix of `Axes`."""
        if self.split is None:
            return self.whole
        return jax.tree.map(partial(NamedSharding, self.mesh), self._specs(axes, tree))

    def put(self, tree: Any, axes: Any = WHOLE) -> Any:
        """Move `tree` here, split as `axes` says."""
        return jax.device_put(tree, self.shardings(axes, tree))

    def pin(self, tree: Any, axes: Any = WHOLE) -> Any:
        """Inside compiled code, keep `tree` split as `axes` says."""
        if self.split is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, self.shardings(axes, tree))

    def spread(self, fn: Callable[..., Any], in_axes: Any, out_axes: Any) -> Callable[..., Any]:
        """Make `fn` run on each device's share of its arguments."""
        if self.split is None:
            return fn

        def shared_out(*args: Any) -> Any:
            # The check of varying axes rejects ordinary models, such as a scan from a constant.
            return jax.shard_map(
                fn,
                mesh=self.mesh,
                in_specs=self._specs(in_axes, args),
                out_specs=self._specs(out_axes, jax.eval_shape(fn, *args)),
                check_vma=False,
            )(*args)

        return shared_out

    def memory(self) -> int:
        """The bytes that one of these devices can still take, as far as is known."""
        local = [d for d in self.devices if d.process_index == jax.process_index()]
        stats = local[0].memory_stats() if local and local[0].platform != "cpu" else None
        if stats and "bytes_limit" in stats:
            return int(stats["bytes_limit"] - stats.get("bytes_in_use", 0))
        return host_memory()

    def __str__(self) -> str:
        names = ", ".join(f"{d.platform}:{d.id}" for d in self.devices)
        return names if self.split is None else f"{self.split} over {names}"


def host() -> Place:
    """This process's first CPU device."""
    return Place((cpu_device().device,))


def place_of(mover: Mover) -> Place:
    """Find where a mover puts arrays. One that leaves them in NumPy means the host."""
    mover = as_mover(mover)
    if isinstance(mover, DeviceMover):
        return Place((mover.device,))
    if isinstance(mover, MeshMover):
        return Place(mover.devices, mover.split if len(mover.devices) > 1 else None)
    moved = mover(np.zeros(1, np.float32))
    if not isinstance(moved, jax.Array):
        return host()
    if len(moved.devices()) > 1:
        raise ValueError("A custom mover must use one device. For several, use hvi.device_mesh.")
    return Place(tuple(moved.devices()))


@dataclass(frozen=True)
class Places:
    """The places of stage M and stage P."""

    M: Place
    P: Place

    def padded(self, count: int, what: str) -> int:
        """Round a number of "sites" or "particles" up, so that both places can split it."""
        unit = math.lcm(self.M.parts(what), self.P.parts(what))
        return -(-count // unit) * unit


def places_of(gdevs: GDevs | None) -> Places:
    """Resolve `gdevs`. None puts both stages on the host."""
    if gdevs is None:
        return Places(host(), host())
    if not isinstance(gdevs, GDevs):
        raise TypeError(f"gdevs must be hvi.GDevs(gdev_M=..., gdev_P=...), got {gdevs!r}.")
    return Places(place_of(gdevs.gdev_M), place_of(gdevs.gdev_P))
