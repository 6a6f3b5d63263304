"""An array with named axes that can live on any device."""

from __future__ import annotations

import contextlib
import datetime as dt
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Shaped
from numpy.typing import ArrayLike, DTypeLike

from hvi._devices.movers import Mover, as_mover
from hvi._errors import listing, require_count, warn
from hvi._jax.settings import own_settings
from hvi._jax.static import Static
from hvi._raster import Raster
from hvi._types import Array, PyTree

if TYPE_CHECKING:
    import xarray as xr

Extra = Mapping[str, tuple[tuple[str, ...], np.ndarray]]
RASTER = "raster"  # the extra coordinate, with no axes, of sites that are a raster's cells
# NumPy alone would take "20100101" for a year, and "today" for a date.
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ][\d:.]+)?)?")
_BLANK = ("", "None", "nan", "NaT")
_OWN_LABELS = (
    "The sites have their own labels on axis {0!r}, so this would mean other rows at each. Choose "
    "one site at a time: sel(site=..., {0}=...)."
)


def on_raster(raster: Raster | None) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """The `extra_coords` that say which raster, if any, the site ids are cells of."""
    return {} if raster is None else {RASTER: ((), np.array(raster, object))}


def raster_of(array: LabelledArray) -> Raster | None:
    """That which an array's sites are cells of, if it still has sites."""
    if RASTER not in array.extra_coords or "site" not in array.coords:
        return None
    return array.extra_coords[RASTER][1].item()


def name_in(label: str) -> str:
    """The name of the array that a label is an entry of, or else the label."""
    return str(label).rpartition("[")[0] or label


def _with_entries(known: Shaped[np.ndarray, " label"], wanted: ArrayLike) -> ArrayLike:
    """`wanted`, with the name of an array parameter replaced by "k[0]", "k[1]" and so on."""
    if known.dtype.kind not in "UO" or (asked := np.asarray(wanted)).dtype.kind not in "UO":
        return wanted
    labels, entries = known.tolist(), dict[str, list[str]]()
    absent = {*asked.flat}.difference(labels)
    for label in labels if absent else ():
        if (name := name_in(label)) in absent:
            entries.setdefault(name, []).append(label)
    if not entries:
        return wanted
    return [label for name in asked.flat for label in entries.get(name) or [name]]


def _date(value: object, year: bool = False) -> np.datetime64:
    """A date as precise as it was given, in UTC. With `year`, a text may be just a year."""
    if isinstance(value, dt.datetime) and value.tzinfo:
        value = value.astimezone(dt.UTC).replace(tzinfo=None)
    if (text := str(value)) in _BLANK:
        return np.datetime64("NaT", "us")
    is_year = year and not isinstance(value, numbers.Number) and re.fullmatch(r"\d{4}", text)
    if not (is_year or _ISO_DATE.fullmatch(text)):
        raise ValueError(f"{value!r} is no date.")
    return np.datetime64(text, "us") if isinstance(value, dt.datetime) else np.datetime64(text)


def ordered(labels: Shaped[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"] | None:
    """Labels as numbers, durations or dates, which may have been texts or objects. Or else None."""
    if labels.dtype.kind in "iufm":
        return labels
    if labels.dtype.kind == "M":
        return labels.astype("M8[us]", copy=False)
    with contextlib.suppress(ValueError):
        dates = {label: _date(label) for label in set(labels.flat)}
        return np.array([dates[label] for label in labels.flat], "M8[us]").reshape(labels.shape)
    return None


class Range(NamedTuple):
    """The labels from `first` to `last`, both included. None leaves an end open."""

    first: Any
    last: Any

    @classmethod
    def among(cls, dtype: np.dtype, first: object, last: object) -> Range:
        """The range that a user's ends mean for `ordered` labels of that type."""
        ends = cls(_end(first, dtype, last=False), _end(last, dtype, last=True))
        if first is not None and last is not None and ends.first > ends.last:
            raise ValueError(f"The range from {first} to {last} runs backwards. Swap its ends.")
        return ends

    def holds(self, labels: Shaped[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
        """Which of these `ordered` labels lie inside. NaN and NaT never do."""
        inside = ~np.isnan(labels)
        if self.first is not None:
            inside &= labels >= self.first
        if self.last is not None:
            inside &= labels <= self.last
        return inside

    def overlaps(self, other: Range) -> bool:
        pairs = (self.first, other.last), (other.first, self.last)
        return all(first is None or last is None or first <= last for first, last in pairs)


def _end(value: Any, dtype: np.dtype, last: bool) -> Any:
    """An end of a range, as a label. A year, month or day stands for all of its moments."""
    if value is None:
        return None
    is_duration = isinstance(value, dt.timedelta | np.timedelta64)
    with contextlib.suppress(ValueError, TypeError):
        if dtype.kind == "M" and not np.isnat(date := _date(value, year=True)):
            if not last or np.can_cast("M8[us]", date.dtype):
                return date.astype("M8[us]")
            whole = np.ones((), date.dtype.str.replace("M8", "m8"))
            return (date + whole).astype("M8[us]") - np.timedelta64(1, "us")
        if dtype.kind == "m" and is_duration:
            return np.timedelta64(value)
        number = np.asarray(value)
        if dtype.kind in "iuf" and number.dtype.kind in "iuf" and not np.isnan(number.item()):
            return dtype.type(number.item()) if dtype.kind == "f" else number.item()
    wanted = {"M": 'dates, such as "2010", "2010-03" or "2010-03-31"', "m": "durations"}
    raise TypeError(
        f"{value!r} cannot end a range of these labels. Like them, its ends must be "
        f"{wanted.get(dtype.kind, 'numbers (for dates, give the data obs_labels)')}."
    )


def _index(
    array: Array, dims: tuple[str, ...], indexers: Mapping[str, int | slice | np.ndarray]
) -> tuple[tuple[str, ...], Any]:
    """Index each named axis on its own; a scalar drops its axis."""
    for axis in reversed(range(len(dims))):
        if dims[axis] in indexers:
            array = array[(slice(None),) * axis + (indexers[dims[axis]],)]
    return tuple(d for d in dims if not isinstance(indexers.get(d), int)), array


@jax.tree_util.register_pytree_node_class
class LabelledArray:
    """An array with named, labelled axes. It is a pytree whose one leaf is `data`.

    Each argument is an attribute too.

    Args:
        data: The values, on any device.
        dims: The name of each axis.
        coords: Labels by axis name. An axis without labels is labelled by position.
        extra_coords: Labels that span several axes, as `name: (dims, values)`.

    Examples:
        >>> import hvi, numpy as np
        >>> theta = hvi.LabelledArray(np.ones((100, 2)), ("draw", "par"), {"par": ["r", "K"]})
        >>> mean = float(theta.sel(par="K").mean("draw"))
    """

    def __init__(
        self,
        data: Shaped[Array, "..."] | np.generic,
        dims: Sequence[str],
        coords: Mapping[str, Any] | None = None,
        extra_coords: Extra | None = None,
    ) -> None:
        self.data: Any = data  # JAX may put any leaf here
        self.dims = tuple(dims)
        self.coords = {name: np.asarray(labels) for name, labels in (coords or {}).items()}
        self.extra_coords = dict(extra_coords or {})
        if len(set(self.dims)) != np.ndim(data) or len(self.dims) != np.ndim(data):
            raise ValueError(f"Give one distinct name per axis: {dims} for {np.shape(data)}.")
        for name, labels in self.coords.items():
            if labels.shape != (self.shape[self._axis(name)],):
                raise ValueError(
                    f"Axis {name!r} has length {self.sizes[name]} but {labels.size} labels. "
                    "Give one label per entry."
                )

    def tree_flatten(self) -> tuple[tuple[Any], Static]:
        """The data and the labels, for JAX."""
        return (self.data,), Static((self.dims, self.coords, self.extra_coords))

    @classmethod
    def tree_unflatten(cls, labels: Static, leaves: tuple[Any]) -> LabelledArray:
        """Undo `tree_flatten`, for JAX. Nothing is checked.

        Args:
            labels: `dims`, `coords` and `extra_coords`.
            leaves: The data alone.

        Returns:
            The labelled array.
        """
        self = object.__new__(cls)
        (self.data,) = leaves
        self.dims, self.coords, self.extra_coords = labels.value
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis, in the order of `dims`."""
        return tuple(np.shape(self.data))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.dims)

    @property
    def dtype(self) -> np.dtype:
        """The type of the values."""
        return self.data.dtype

    @property
    def sizes(self) -> dict[str, int]:
        """The length of each axis, by name."""
        return dict(zip(self.dims, self.shape, strict=True))

    def _axis(self, dim: str) -> int:
        if dim not in self.dims:
            raise KeyError(f"There is no axis {dim!r}. Use one of {listing(self.dims)}.")
        return self.dims.index(dim)

    @own_settings()
    def isel(self, **indexers: ArrayLike | slice) -> LabelledArray:
        """Select by position.

        Args:
            **indexers: For any axis, by its name: an int, a slice, a list or a mask.

        Returns:
            The selection, on the same device, without the axes that were given an int.
        """
        chosen: dict[str, Any] = {}
        for dim, index in indexers.items():
            size = self.shape[self._axis(dim)]
            if not isinstance(index, slice):
                try:  # NumPy checks the bounds; JAX would clamp them silently
                    index = np.arange(size)[np.asarray(index) if np.size(index) else []]
                except IndexError as error:
                    raise IndexError(
                        f"isel needs positions among the {size} of axis {dim!r}: {error}. For "
                        "labels, use sel."
                    ) from None
                if index.ndim > 1:
                    raise IndexError(f"Give axis {dim!r} one position, or a flat list or mask.")
                index = int(index) if index.ndim == 0 else index
            chosen[dim] = index
        dims, data = _index(self.data, self.dims, chosen)
        coords = {d: _index(v, (d,), chosen)[1] for d, v in self.coords.items() if d in dims}
        extra = {name: _index(v, ds, chosen) for name, (ds, v) in self.extra_coords.items()}
        return LabelledArray(data, dims, coords, extra)

    def sel(self, **labels: ArrayLike | slice) -> LabelledArray:
        """Select by label.

        A slice is a range of numbers or dates, with both ends included. It takes the labels whose
        values lie in it, in their order, and a step takes every so many of those. There a date
        stands for all that it names: "2010" is the whole year, and "2010-03-31" the whole day.

        Where sites have dates of their own, a range must mean the same rows at all chosen sites.
        The name of an array parameter, "k", stands for the list of "k[0]", "k[1]" and so on.

        Args:
            **labels: For any axis, by its name: one label, a list of them, or a slice.

        Returns:
            The selection, on the same device, without the axes that were given one label.

        Examples:
            >>> import hvi, numpy as np
            >>> days = np.arange("2010-01", "2011-01", dtype="M8[D]")
            >>> flow = hvi.LabelledArray(np.ones(365), ["obs"], {"obs": days})
            >>> flow.sel(obs=slice("2010-02", "2010-03")).sizes
            {'obs': 59}
        """
        selection = self
        # Labels that differ by site come last, when the sites have been chosen.
        for dim in sorted(labels, key=lambda dim: dim not in self.coords and dim != "site"):
            wanted = labels[dim]
            if isinstance(wanted, slice):
                selection = selection.isel(**{dim: selection._in_range(dim, wanted)})
            else:
                selection = selection.isel(**{dim: selection._positions(dim, wanted)})
        return selection

    def _labels(self, dim: str) -> Shaped[np.ndarray, "site label"]:
        """An axis's labels at each site, or in one row for all."""
        positions = np.arange(self.shape[self._axis(dim)])
        dims, own = self.extra_coords.get(f"{dim}_label", ((), positions))
        if dim in self.coords or dim not in dims:
            return self.coords.get(dim, positions)[None]
        own = np.moveaxis(own, dims.index(dim), -1)
        return own.reshape(int(np.prod(own.shape[:-1])), len(positions))

    def _in_range(self, dim: str, wanted: slice) -> slice | np.ndarray:
        if (known := ordered(self._labels(dim))) is None:
            raise TypeError(
                f"The labels of axis {dim!r} are neither numbers nor dates, so they have no "
                "range. Give a list of them, or use isel."
            )
        step = 1 if wanted.step is None else require_count("A range's step", wanted.step)
        inside = Range.among(known.dtype, wanted.start, wanted.stop).holds(known)
        rows = np.flatnonzero(inside.any(axis=0))
        if not (inside | np.isnan(known))[:, rows].all():
            raise ValueError(_OWN_LABELS.format(dim))
        if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
            return slice(int(rows[0]), int(rows[-1]) + 1, step)  # NumPy copies nothing for this
        return rows[::step]

    def _positions(self, dim: str, wanted: ArrayLike) -> int | list[int]:
        known = self.coords.get(dim, np.arange(self.shape[self._axis(dim)]))
        if dim not in self.coords and np.asarray(wanted).dtype.kind not in "iuf":
            own = self._labels(dim)
            if ((own != own[:1]) & (own == own)).any():  # padding differs even from itself
                raise ValueError(_OWN_LABELS.format(dim))
            known = own[0]
        wanted = _with_entries(known, wanted)
        asked = np.asarray(wanted, dtype="M8" if known.dtype.kind == "M" else None)
        if known.dtype.kind == "M":  # the finer unit, so that no time is rounded to a label
            unit = np.promote_types(known.dtype, asked.dtype)
            if unit != asked.dtype and np.isin(known.astype(asked.dtype), asked).sum() > asked.size:
                named = listing(asked.astype(str).ravel().tolist())
                warn(
                    f"Axis {dim!r} has several dates in {named}, and one label selects only the "
                    "first instant. For all of them, use slice(first, last)."
                )
            known, asked = known.astype(unit), asked.astype(unit)
        elif known.dtype.kind == asked.dtype.kind == "f":
            asked = asked.astype(known.dtype)
        where = {label: i for i, label in enumerate(known.tolist())}
        absent = [label for label in asked.ravel().tolist() if label not in where]
        if absent:
            raise KeyError(f"Axis {dim!r} has no {listing(absent)}. It has {listing(where)}.")
        matches = [where[label] for label in asked.ravel().tolist()]
        if len(where) < len(known) and np.isin(known, asked).sum() > len(set(matches)):
            raise KeyError(f"Axis {dim!r} has that label more than once. Use isel.")
        return matches if asked.ndim else matches[0]

    @own_settings()
    def _reduce(self, name: str, dim: str) -> LabelledArray:
        fn = getattr(jnp if isinstance(self.data, jax.Array) else np, name)
        return LabelledArray(
            fn(self.data, axis=self._axis(dim)),
            [d for d in self.dims if d != dim],
            {d: v for d, v in self.coords.items() if d != dim},
            {name: entry for name, entry in self.extra_coords.items() if dim not in entry[0]},
        )

    def mean(self, dim: str = "draw") -> LabelledArray:
        """The mean along one axis, computed where the data are.

        Args:
            dim: The axis to reduce.

        Returns:
            The mean, with all other axes and their labels.
        """
        return self._reduce("mean", dim)

    def std(self, dim: str = "draw") -> LabelledArray:
        """The standard deviation along one axis, computed where the data are.

        Args:
            dim: The axis to reduce.

        Returns:
            The standard deviation (with `ddof=0`), with all other axes and their labels.
        """
        return self._reduce("std", dim)

    def to_xarray(self) -> xr.DataArray:
        """A copy on the host, as an `xarray.DataArray` with the same axes and labels.

        Sites that are cells of a raster become its two dimensions, which come last, with NaN at
        all other cells.
        """
        import xarray as xr

        coords: dict[str, Any] = {dim: ((dim,), labels) for dim, labels in self.coords.items()}
        coords |= {name: entry for name, entry in self.extra_coords.items() if name != RASTER}
        if (raster := raster_of(self)) is None:
            return xr.DataArray(np.array(self.data), dims=self.dims, coords=coords)
        _, cells = coords.pop("site")
        coords = {name: raster.gridded(dims, a, cells) for name, (dims, a) in coords.items()}
        coords |= {name: tuple(entry) for name, entry in raster.coords.items()}
        dims, values = raster.gridded(self.dims, np.asarray(self.data), cells)
        return xr.DataArray(values, dims=dims, coords=coords, attrs=raster.attributes)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.data, dtype=dtype, copy=copy)

    def __float__(self) -> float:
        return float(self.data)

    def __repr__(self) -> str:
        if not isinstance(self.data, jax.Array | np.ndarray | np.generic):
            return f"LabelledArray({self.data!r}, dims={self.dims})"
        where = "host"
        if isinstance(self.data, jax.core.Tracer):
            where = "traced"
        elif isinstance(self.data, jax.Array):
            where = ", ".join(sorted(f"{d.platform}:{d.id}" for d in self.data.devices()))
        sizes = ", ".join(f"{d}: {n}" for d, n in self.sizes.items())
        labels = [f"\n  {d}: {listing(v[:9].tolist())}" for d, v in self.coords.items()]
        labels = [line.replace(" and 1 more", ", ...") for line in labels]
        return f"<LabelledArray ({sizes}) {self.dtype} on {where}>" + "".join(labels)


@own_settings()
def apply_preserve_axes(fn: Mover, labelled: PyTree) -> PyTree:
    """Apply a function to the data, and keep the labels.

    Args:
        fn: A mover, a `jax.Device`, or any function of an array that keeps its shape.
        labelled: A `LabelledArray`, or a dict or result that holds some.

    Returns:
        The same structure, with the same axes and labels.

    Examples:
        >>> import hvi, numpy as np
        >>> theta = hvi.LabelledArray(np.ones((100, 2)), ("draw", "par"))
        >>> log_theta = hvi.apply_preserve_axes(np.log, theta)
    """

    def apply(item: LabelledArray | Array) -> LabelledArray | Array:
        if not isinstance(item, LabelledArray):
            return as_mover(fn)(item)
        data = as_mover(fn)(item.data)
        if np.shape(data) != item.shape:
            raise ValueError(
                f"The function changed the shape from {item.shape} to {np.shape(data)}, so the "
                "labels no longer fit. Use sel, isel or to_xarray to change axes."
            )
        return LabelledArray(data, item.dims, item.coords, item.extra_coords)

    return jax.tree.map(apply, labelled, is_leaf=lambda x: isinstance(x, LabelledArray))
