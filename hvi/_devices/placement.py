"""A mover resolved to what compiled code needs: shardings, memory, and splitting a function."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from hvi._devices.memory import host_memory
from hvi._devices.movers import (
    AXIS,
    Device,
    DeviceMover,
    GDevs,
    MeshMover,
    Mover,
    as_mover,
    cpu_device,
    local_cpus,
    local_gpus,
)
from hvi._jax.loops.blocks import InBlocks
from hvi._jax.loops.one_kernel import OneKernel
from hvi._jax.loops.scans import Looping
from hvi._jax.shards import Sharded, cut, is_large, is_sharded
from hvi._types import Array, PyTree

_WORKING_SHARE = 0.5  # of a GPU's free memory, for one call; results and data need room too
_MOST_SITES_AT_ONCE = 1 << 16  # with a few draws each they fill any GPU, and padding costs too


def require_room(what: str, needed: int, free: int, remedy: str) -> None:
    """Raise if `what` needs more bytes than are free."""
    if needed > free:
        raise MemoryError(
            f"{what} needs {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free. "
            + remedy
        )


@dataclass(frozen=True)
class Axes:
    """What a mesh can split an array by.

    Attributes:
        particles, sites: The axis that runs over them. None: it has none.
        weights: A mesh that splits weights keeps it, if it is large, as `Sharded`.
    """

    particles: int | None = None
    sites: int | None = None
    weights: bool = False


WHOLE, BY_SITE, BY_PARTICLE = Axes(), Axes(sites=-1), Axes(particles=-1)
BY_DRAW, BY_WEIGHT = Axes(particles=-2, sites=-1), Axes(weights=True)


def _each(fn: Callable[[Axes, Any], PyTree], axes: PyTree, tree: PyTree) -> PyTree:
    """`fn` of each array of `tree` and its `Axes`, of which `axes` is a tree prefix."""
    return jax.tree.map(
        lambda these, part: jax.tree.map(partial(fn, these), part, is_leaf=is_sharded), axes, tree
    )


@dataclass(frozen=True)
class Place:
    """The devices of one stage, and what they share out. `split` is None for a single device."""

    devices: tuple[Device, ...]
    split: tuple[str, ...] | None = None

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (AXIS,))

    @cached_property
    def whole(self) -> Sharding:
        """The sharding that gives every device the whole array."""
        if self.split is None:
            return jax.sharding.make_single_device_sharding(self.devices[0])
        return NamedSharding(self.mesh, PartitionSpec())

    @cached_property
    def spans_hosts(self) -> bool:
        """Whether the devices belong to several processes."""
        return len({d.process_index for d in self.devices}) > 1

    @cached_property
    def local(self) -> list[int]:
        """The positions of this process's devices."""
        return [k for k, d in enumerate(self.devices) if d.process_index == jax.process_index()]

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @property
    def one(self) -> "Place":
        """The first of this process's devices, alone."""
        return Place((self.devices[self.local[0]],))

    @property
    def here(self) -> "Place":
        """This process's devices."""
        devices = tuple(self.devices[k] for k in self.local)
        return Place(devices, self.split if len(devices) > 1 else None)

    @property
    def for_network(self) -> "Place":
        """The fewest of these devices that hold the network, with no split of sites or draws."""
        return Place(self.devices, ("weights",)) if self.splits("weights") else self.one

    @property
    def sharing(self) -> int:
        """How many of these devices draw on one `memory`, as virtual CPU devices do."""
        return len(self.local) if self.platform == "cpu" else 1

    def own_sites(self, width: int) -> np.ndarray:
        """Which of a batch's `width` sites this process's devices hold."""
        sites = np.arange(width)
        if not self.splits("sites"):
            return sites
        return sites.reshape(len(self.devices), -1)[self.local].ravel()

    def splits(self, what: str) -> bool:
        return what in (self.split or ())

    def parts(self, what: str) -> int:
        """Into how many parts this place cuts "sites" or "particles"."""
        return len(self.devices) if self.splits(what) else 1

    def _specs(self, axes: PyTree, tree: PyTree) -> PyTree:
        """A partition spec for each array of `tree`, of which `axes` is a tree prefix."""

        def spec(these: Axes, array: Array | Sharded) -> PyTree:
            if isinstance(array, Sharded):
                return jax.tree.map(lambda _: array.sharding.spec, array)
            for what, axis in (("sites", these.sites), ("particles", these.particles)):
                if axis is not None and self.splits(what):
                    return PartitionSpec(*[None] * (axis % np.ndim(array)), AXIS)
            return PartitionSpec()

        return _each(spec, axes, tree)

    def _cut(self, tree: PyTree, axes: PyTree) -> PyTree:
        if not self.splits("weights"):
            return tree
        return _each(lambda these, a: cut(a, self.mesh) if these.weights else a, axes, tree)

    def shardings(self, axes: PyTree, tree: PyTree) -> PyTree:
        """How `tree` lies here. `axes` is a tree prefix of `Axes`."""
        if self.split is None:
            return self.whole
        return jax.tree.map(partial(NamedSharding, self.mesh), self._specs(axes, tree))

    def put(self, tree: PyTree, axes: PyTree = WHOLE) -> PyTree:
        """Move `tree` here, split as `axes` says."""
        shardings = self.shardings(axes, tree := self._cut(tree, axes))
        if jax.process_count() == 1:
            return jax.device_put(tree, shardings)
        if self.split is None:
            shardings = jax.tree.map(lambda _: self.whole, tree)
        return jax.tree.map(_put_among_hosts, tree, shardings)

    def passed(self, tree: PyTree, axes: PyTree) -> PyTree:
        """For one call of compiled code. One CPU takes NumPy arrays faster than `put` works."""
        return tree if self.split is None and self.platform == "cpu" else self.put(tree, axes)

    def put_own(self, tree: PyTree, width: int) -> PyTree:
        """Move arrays here whose last axis holds only the `own_sites` of `width`."""
        if not self.spans_hosts:
            return self.put(tree, BY_SITE)
        return jax.tree.map(
            lambda a, to: jax.make_array_from_process_local_data(to, a, (*a.shape[:-1], width)),
            tree,
            self.shardings(BY_SITE, tree),
        )

    def pin(self, tree: PyTree, axes: PyTree = WHOLE) -> PyTree:
        """Inside compiled code, keep `tree` as `put` would leave it."""
        if self.split is None:
            return tree
        tree = self._cut(tree, axes)
        return jax.lax.with_sharding_constraint(tree, self.shardings(axes, tree))

    def shard_map(
        self, fn: Callable[..., Any], in_axes: PyTree, out_axes: PyTree
    ) -> Callable[..., Any]:
        """Make `fn` run on each device's share of its arguments."""
        if self.split is None:
            return fn

        def shared_out(*args: PyTree) -> PyTree:
            # The check of varying axes rejects ordinary models, such as a scan from a constant.
            return jax.shard_map(
                fn,
                mesh=self.mesh,
                in_specs=self._specs(in_axes, args),
                out_specs=self._specs(out_axes, jax.eval_shape(fn, *args)),
                check_vma=False,
            )(*args)

        return shared_out

    def with_weights(
        self, fn: Callable[..., Any], in_axes: PyTree, out_axes: PyTree
    ) -> Callable[..., Any]:
        """`shard_map` for a function whose first argument holds the network's weights.

        Where those are split, each device takes all sites and draws through its part of a layer.
        To work on sites of its own, it would need all the weights.
        """
        if not self.splits("weights"):
            return self.shard_map(fn, in_axes, out_axes)

        def on_all(values: PyTree, *rest: PyTree) -> PyTree:
            # XLA would split a bias like its layer, and then all that it is packed with.
            values = jax.tree.map(lambda a: a if is_large(a) else self.pin(a), values)
            return self.pin(self.pin(fn(values, *self.pin(rest))), out_axes)

        return on_all

    def memory(self) -> int:
        """The bytes that one of these devices can still take, as far as is known."""
        (device,) = self.one.devices
        stats = device.memory_stats() if device.platform != "cpu" else None
        if stats and "bytes_limit" in stats:
            return int(stats["bytes_limit"] - stats.get("bytes_in_use", 0))
        return host_memory()

    def sites_at_once(self, in_cache: int, site_bytes: Callable[[], int]) -> int:
        """The most sites for one call here.

        A CPU is fastest with those that stay `in_cache`. A GPU gets as many as its memory holds,
        where one needs `site_bytes()`. That is a power of two, so that it seldom changes.
        """
        if self.platform == "cpu":
            return max(in_cache, 1)
        free = min(self.memory(), host_memory())
        most = np.clip(_WORKING_SHARE * free / max(site_bytes(), 1), 1, _MOST_SITES_AT_ONCE)
        return self.parts("sites") << int(math.log2(most))

    def new_looping(self) -> Looping:
        """How long scans run here."""
        if self.platform == "cpu":
            return InBlocks()
        return OneKernel(self.one.devices[0])

    def __str__(self) -> str:
        names = ", ".join(f"{d.platform}:{d.id}" for d in self.devices)
        return names if self.split is None else f"{' and '.join(self.split)} over {names}"


def _unchanged(array: Array) -> PyTree:
    return array


def fetch(tree: PyTree) -> PyTree:
    """`tree` as NumPy arrays. Where hosts each hold a part of one, all of them must call this."""

    def whole(a: Array) -> np.ndarray:
        if isinstance(a, jax.Array) and not (a.is_fully_addressable or a.is_fully_replicated):
            assert isinstance(a.sharding, NamedSharding)
            a = jax.jit(_unchanged, out_shardings=a.sharding.update(spec=PartitionSpec()))(a)
        return np.asarray(a)

    return jax.tree.map(whole, tree, is_leaf=is_sharded)


def _put_among_hosts(array: Array, to: Sharding) -> PyTree:
    """Move an array that every process has, or that they hold between them."""
    if isinstance(array, jax.Array) and array.sharding.device_set == to.device_set:
        return jax.device_put(array, to)
    values = fetch(array)
    if to.is_fully_addressable:
        return jax.device_put(values, to)
    # device_put would send the array to every host, only to compare the copies.
    return jax.make_array_from_callback(values.shape, to, lambda part: values[part])


def host() -> Place:
    """Where small jobs beside the stages run: the first CPU device, if JAX has one."""
    return Place(((local_cpus() or jax.local_devices())[0],))


@contextmanager
def in_main_memory() -> Iterator[None]:
    """Make new arrays on the `host`. JAX's default device may be too small for a whole network."""
    with jax.default_device(host().devices[0]):
        yield


def _reachable(place: Place) -> Place:
    owners = {d.process_index for d in place.devices}
    if owners != {jax.process_index()} and len(owners) < jax.process_count():
        raise ValueError(
            f"Process {jax.process_index()} cannot run a stage on {place}. Use its own devices, "
            "jax.local_devices(), or a mesh with devices of every process, hvi.device_mesh()."
        )
    return place


def place_of(mover: Mover) -> Place:
    """Find where a mover puts arrays. One that leaves them in NumPy means the host."""
    mover = as_mover(mover)
    if isinstance(mover, DeviceMover):
        return _reachable(Place((mover.device,)))
    if isinstance(mover, MeshMover):
        return _reachable(Place(mover.devices, mover.splits if len(mover.devices) > 1 else None))
    moved = mover(np.zeros(1, np.float32))
    if not isinstance(moved, jax.Array):
        return place_of(cpu_device())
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


def host_places() -> Places:
    """Both stages on the `host`."""
    return Places(host(), host())


def places_of(gdevs: GDevs | str | None) -> Places:
    """Resolve `gdevs`. None puts both stages on the CPU, and "auto" on a GPU if there is one."""
    if gdevs is None or gdevs == "auto":
        place = place_of(gpus[0] if gdevs and (gpus := local_gpus()) else cpu_device())
        return Places(place, place)
    if not isinstance(gdevs, GDevs):
        raise TypeError(f'gdevs must be hvi.GDevs(gdev_M, gdev_P) or "auto", got {gdevs!r}.')
    M, P = place_of(gdevs.gdev_M), place_of(gdevs.gdev_P)
    if P.splits("weights") and not M.splits("weights"):
        raise ValueError(
            "gdev_P splits the weights, but the network runs on gdev_M. Give that mesh to gdev_M."
        )
    return Places(M, P)
