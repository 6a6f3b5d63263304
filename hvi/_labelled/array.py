"""The labelled array: its selections, reductions and arithmetic."""

from __future__ import annotations

import inspect
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import jax
import numpy as np
from jaxtyping import Shaped
from numpy.typing import ArrayLike, DTypeLike

from hvi._devices.movers import Mover, as_mover
from hvi._errors import listing
from hvi._jax.arrays import ranked
from hvi._jax.settings import own_settings
from hvi._jax.static import Static
from hvi._labelled.lookup import (
    LabelsBySite,
    Positions,
    common_labels,
    positions_in_range,
    positions_of,
    same_labels,
    shared_positions,
)
from hvi._labelled.reductions import NUMPY_REDUCTIONS, reduced
from hvi._raster import Raster, require_same_cells
from hvi._types import Array, DefaultText, PyTree

if TYPE_CHECKING:
    import xarray as xr

Extra = Mapping[str, tuple[tuple[str, ...], np.ndarray]]
Dims: TypeAlias = str | Sequence[str] | None
_Operation: TypeAlias = Callable[[Any, Any], Any]
RASTER = "raster"  # the extra coordinate, with no axes, of sites that are a raster's cells
_DRAWS = DefaultText("draw")
_MOST_PRINTED = 100  # numbers; a longer vector shows its ends, and a larger array none


def on_raster(raster: Raster | None) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """The `extra_coords` that say which raster, if any, the site ids are cells of."""
    return {} if raster is None else {RASTER: ((), np.array(raster, object))}


def raster_of(array: LabelledArray) -> Raster | None:
    """That which an array's sites are cells of, if it still has sites."""
    if RASTER not in array.extra_coords or "site" not in array.coords:
        return None
    return array.extra_coords[RASTER][1].item()


def _is_on_one_cpu(array: Array) -> TypeGuard[jax.Array]:
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return False
    return array.committed and [device.platform for device in array.devices()] == ["cpu"]


def _index(
    array: Array, dims: tuple[str, ...], indexers: Mapping[str, int | slice | np.ndarray]
) -> tuple[tuple[str, ...], Any]:
    """Index each named axis on its own; a scalar drops its axis."""
    if _is_on_one_cpu(array):  # JAX would compile a program for each new shape
        dims, values = _index(np.asarray(array), dims, indexers)
        with jax.enable_x64():  # or float64 would be narrowed
            return dims, jax.device_put(values, array.sharding, may_alias=False)
    for axis in reversed(range(len(dims))):
        if dims[axis] in indexers:
            array = array[(slice(None),) * axis + (indexers[dims[axis]],)]
    return tuple(d for d in dims if not isinstance(indexers.get(d), int)), array


def _binary(operation: _Operation) -> Callable[[LabelledArray, object], LabelledArray]:
    return lambda array, other: _combined(operation, array, other)


def _reflected(operation: _Operation) -> Callable[[LabelledArray, object], LabelledArray]:
    def method(array: LabelledArray, left: object) -> LabelledArray:
        return _combined(lambda ours, theirs: operation(theirs, ours), array, left)

    return method


def _unary(operation: Callable[[Any], Any]) -> Callable[[LabelledArray], LabelledArray]:
    return lambda array: apply_preserve_axes(operation, array)


@jax.tree_util.register_pytree_node_class
class LabelledArray:
    """An array with named, labelled axes. It is a pytree whose one leaf is `data`.

    It selects, reduces and calculates as an `xarray.DataArray` does, on the device of its data.
    Arithmetic and comparisons pair axes by name, and keep the labels that both arrays have.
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
                self._require_aligned(dim, index)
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
        One text that names a longer period than the labels' steps, such as "2010-03" among days,
        takes all of it. The name of an array parameter, "k", stands for "k[0]", "k[1]" and so on.

        Args:
            **labels: For any axis, by its name: one label, a list of them, a slice or a mask.

        Returns:
            The selection, on the same device, without the axes whose label named one entry.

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
            selection = selection.isel(**{dim: selection._positions(dim, labels[dim])})
        return selection

    def _labels(self, dim: str) -> LabelsBySite:
        """An axis's labels at each site, or in one row for all."""
        positions = np.arange(self.shape[self._axis(dim)])
        dims, own = self.extra_coords.get(f"{dim}_label", ((), positions))
        if dim in self.coords or dim not in dims:
            return self.coords.get(dim, positions)[None]
        own = np.moveaxis(own, dims.index(dim), -1)
        return own.reshape(int(np.prod(own.shape[:-1])), len(positions))

    def _positions(self, dim: str, wanted: ArrayLike | slice) -> Positions | ArrayLike:
        """What `isel` takes for a selection by label."""
        by_site = self._labels(dim)
        if isinstance(wanted, slice):
            return positions_in_range(dim, by_site, wanted)
        kind = np.asarray(wanted).dtype.kind
        if kind == "b" and by_site.dtype.kind != "b":
            if not np.ndim(wanted):
                raise KeyError(f"Axis {dim!r} has no label {wanted}. Give a mask of its length.")
            return wanted
        if dim not in self.coords and kind in "iuf":
            return positions_of(dim, np.arange(self.sizes[dim]), wanted)
        return positions_of(dim, common_labels(dim, by_site), wanted)

    def _require_aligned(self, dim: str, index: ArrayLike) -> None:
        """Refuse a labelled mask that was made for other entries."""
        mask = _as_labelled(index)
        if mask is None or mask.dtype.kind != "b":
            return
        labels = mask.coords.get(dim)
        differs = labels is not None and not same_labels(labels, self.coords.get(dim, labels))
        if mask.dims != (dim,) or differs:
            raise IndexError(
                f"A mask for axis {dim!r} must have only that axis, with the same labels. Reduce "
                "or select it first."
            )

    def __getitem__(self, index: Any) -> LabelledArray:
        indexers = index if isinstance(index, tuple) else (index,)
        ellipses = [i for i, one in enumerate(indexers) if one is ...]
        if ellipses:
            whole = (slice(None),) * (self.ndim - len(indexers) + 1)
            indexers = (*indexers[: ellipses[0]], *whole, *indexers[ellipses[0] + 1 :])
        if len(indexers) > self.ndim:
            raise IndexError(f"Give at most one index for each of the axes {self.dims}.")
        return self.isel(**dict(zip(self.dims, indexers, strict=False)))

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[LabelledArray]:
        return (self[i] for i in range(len(self)))

    def _or_draws(self, dim: Dims) -> Dims:
        return None if dim is _DRAWS and _DRAWS not in self.dims else dim

    @own_settings()
    def _reduce(
        self, name: str, dim: Dims, skipna: bool, new_axis: Sequence[str] = (), **options: Any
    ) -> LabelledArray:
        """NumPy's reduction `name`. `new_axis` names the one that it puts first, if any."""
        gone = [dim] if isinstance(dim, str) else list(self.dims if dim is None else dim)
        axes = tuple(self._axis(one) for one in gone)
        return LabelledArray(
            reduced(name, self.data, skipna, axis=axes, **options),
            [*new_axis, *(d for d in self.dims if d not in gone)],
            {d: labels for d, labels in self.coords.items() if d not in gone},
            {k: entry for k, entry in self.extra_coords.items() if not {*gone} & {*entry[0]}},
        )

    def mean(self, dim: Dims = _DRAWS, *, skipna: bool = True) -> LabelledArray:
        """The mean, computed where the data are.

        Args:
            dim: The axis or axes to reduce, or None for all, which is the default without draws.
            skipna: Leave NaN out.

        Returns:
            The mean, with all other axes and their labels.
        """
        return self._reduce("mean", self._or_draws(dim), skipna)

    def std(self, dim: Dims = _DRAWS, *, skipna: bool = True, ddof: int = 0) -> LabelledArray:
        """The standard deviation, computed where the data are.

        Args:
            dim: The axis or axes to reduce, or None for all, which is the default without draws.
            skipna: Leave NaN out.
            ddof: The variance is divided by the number of values less this.

        Returns:
            The standard deviation, with all other axes and their labels.
        """
        return self._reduce("std", self._or_draws(dim), skipna, ddof=ddof)

    def quantile(self, q: ArrayLike, dim: Dims = _DRAWS, *, skipna: bool = True) -> LabelledArray:
        """Quantiles by linear interpolation, computed where the data are.

        Args:
            q: A probability, or a list of them.
            dim: The axis or axes to reduce, or None for all, which is the default without draws.
            skipna: Leave NaN out.

        Returns:
            The quantiles, with all other axes and their labels. A list adds the first axis,
            "quantile".
        """
        levels = np.asarray(q, float)
        if levels.ndim > 1 or not np.all((levels >= 0) & (levels <= 1)):
            raise ValueError(f"q must be a probability from 0 to 1, or a list of them, got {q!r}.")
        # NumPy's nanquantile loops over the other axes in Python, so it is kept for need.
        is_complete = isinstance(self.data, np.ndarray) and not np.isnan(self.data).any()
        result = self._reduce(
            "quantile",
            self._or_draws(dim),
            skipna and not is_complete,
            new_axis=["quantile"] * levels.ndim,
            q=levels.astype(np.result_type(self.dtype, np.float32)),
        )
        if levels.ndim:
            result.coords["quantile"] = levels
        return result

    def sum(self, dim: Dims = None, *, skipna: bool = True) -> LabelledArray:
        """The sum, computed where the data are.

        Args:
            dim: The axis or axes to reduce. The default is all of them.
            skipna: Leave NaN out.

        Returns:
            The sum, with all other axes and their labels.
        """
        return self._reduce("sum", dim, skipna)

    def min(self, dim: Dims = None, *, skipna: bool = True) -> LabelledArray:
        """The least value, computed where the data are.

        Args:
            dim: The axis or axes to reduce. The default is all of them.
            skipna: Leave NaN out.

        Returns:
            The minimum, with all other axes and their labels.
        """
        return self._reduce("min", dim, skipna)

    def max(self, dim: Dims = None, *, skipna: bool = True) -> LabelledArray:
        """The greatest value, computed where the data are.

        Args:
            dim: The axis or axes to reduce. The default is all of them.
            skipna: Leave NaN out.

        Returns:
            The maximum, with all other axes and their labels.
        """
        return self._reduce("max", dim, skipna)

    def all(self, dim: Dims = None) -> LabelledArray:
        """Whether all values are true.

        Args:
            dim: The axis or axes to reduce. The default is all of them.

        Returns:
            The answer, with all other axes and their labels.
        """
        return self._reduce("all", dim, skipna=False)

    def any(self, dim: Dims = None) -> LabelledArray:
        """Whether any value is true.

        Args:
            dim: The axis or axes to reduce. The default is all of them.

        Returns:
            The answer, with all other axes and their labels.
        """
        return self._reduce("any", dim, skipna=False)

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

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """NumPy's reductions keep the labels, as for xarray. Other functions get the values."""
        name = NUMPY_REDUCTIONS.get(function)
        if name is None:
            args, kwargs = jax.tree.map(_values, (args, kwargs), is_leaf=_is_labelled)
            return function(*args, **kwargs)
        options = inspect.signature(function).bind(*args, **kwargs).arguments
        array = options.pop("a")
        if options.get("axis") is None or options.keys() - {"axis", "ddof", "dtype"}:
            options = {key: _values(value) for key, value in options.items()}
            return reduced(name, np.asarray(array), skipna=True, **options)
        dims = [self.dims[axis] for axis in np.atleast_1d(options.pop("axis"))]
        return self._reduce(name, dims, skipna=True, **options)

    # Above that of NumPy's scalars, which so leave the work to these operators, and below that of
    # its arrays. One of those on the left gives a plain array, as NumPy's functions do.
    __array_priority__ = -1
    __add__ = _binary(operator.add)
    __radd__ = _reflected(operator.add)
    __sub__ = _binary(operator.sub)
    __rsub__ = _reflected(operator.sub)
    __mul__ = _binary(operator.mul)
    __rmul__ = _reflected(operator.mul)
    __truediv__ = _binary(operator.truediv)
    __rtruediv__ = _reflected(operator.truediv)
    __floordiv__ = _binary(operator.floordiv)
    __rfloordiv__ = _reflected(operator.floordiv)
    __mod__ = _binary(operator.mod)
    __rmod__ = _reflected(operator.mod)
    __pow__ = _binary(operator.pow)
    __rpow__ = _reflected(operator.pow)
    __and__ = _binary(operator.and_)
    __rand__ = _reflected(operator.and_)
    __or__ = _binary(operator.or_)
    __ror__ = _reflected(operator.or_)
    __lt__ = _binary(operator.lt)
    __le__ = _binary(operator.le)
    __gt__ = _binary(operator.gt)
    __ge__ = _binary(operator.ge)
    __eq__ = _binary(operator.eq)  # type: ignore[assignment]
    __ne__ = _binary(operator.ne)  # type: ignore[assignment]
    __neg__ = _unary(operator.neg)
    __pos__ = _unary(operator.pos)
    __abs__ = _unary(operator.abs)
    __invert__ = _unary(operator.invert)
    __hash__ = object.__hash__

    def __float__(self) -> float:
        return float(np.asarray(self).item())

    def __int__(self) -> int:
        return int(np.asarray(self).item())

    def __bool__(self) -> bool:
        return bool(self.data)

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self), spec) if spec else repr(self)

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
        heading = f"<LabelledArray ({sizes}) {self.dtype} on {where}>"
        return heading + "".join(labels) + _printed_values(self.data)


def _printed_values(data: Array | np.generic) -> str:
    """On lines of their own, if they lie in one piece in main memory. Printing moves nothing."""
    if isinstance(data, jax.core.Tracer) or (data.ndim > 1 and data.size > _MOST_PRINTED):
        return ""
    if isinstance(data, jax.Array):
        platforms = [device.platform for device in data.devices()]
        if platforms != ["cpu"]:
            return ""
    return "\n" + np.array2string(np.asarray(data), precision=4, threshold=_MOST_PRINTED)


def _is_labelled(value: object) -> bool:
    return isinstance(value, LabelledArray)


def _values(value: object) -> object:
    return np.asarray(value) if _is_labelled(value) else value


def _as_labelled(value: Any) -> LabelledArray | None:
    """`value` if its axes have names, as a DataArray's do too."""
    if isinstance(value, LabelledArray):
        return value
    if not (hasattr(value, "dims") and hasattr(value, "indexes")):
        return None
    coords = {dim: value.indexes[dim] for dim in value.dims if dim in value.indexes}
    return LabelledArray(value.values, value.dims, coords)


@own_settings()
def _combined(operation: _Operation, array: LabelledArray, other: object) -> LabelledArray:
    """An elementwise operation. A plain array is paired with the last axes, as in NumPy."""
    labelled = _as_labelled(other)
    if labelled is None:
        if not isinstance(other, numbers.Number | np.generic | np.ndarray | jax.Array | list):
            return NotImplemented
        operand: Any = np.asarray(other) if isinstance(other, list) else other
        if np.broadcast_shapes(array.shape, np.shape(operand)) != array.shape:
            raise ValueError(
                f"An array of shape {np.shape(operand)} does not fit the axes {array.sizes}. Name "
                "its axes, as a LabelledArray."
            )
        return apply_preserve_axes(lambda data: operation(data, ranked(operand, data)), array)
    left, right = _aligned(array, labelled)
    dims = list(dict.fromkeys([*left.dims, *right.dims]))
    data = operation(_on_axes(left, dims), _on_axes(right, dims))
    return LabelledArray(data, dims, right.coords | left.coords, _common_extra(left, right))


def _aligned(left: LabelledArray, right: LabelledArray) -> tuple[LabelledArray, LabelledArray]:
    """Both arrays at the labels that they share."""
    require_same_cells(raster_of(left), raster_of(right))
    for dim in [dim for dim in left.dims if dim in right.dims]:
        if dim not in left.coords or dim not in right.coords:
            if left.sizes[dim] != right.sizes[dim]:
                raise ValueError(
                    f"Axis {dim!r} has the lengths {left.sizes[dim]} and {right.sizes[dim]}, and "
                    "no labels to pair them by. Select as many of both, with isel."
                )
        elif not same_labels(left.coords[dim], right.coords[dim]):
            in_left, in_right = shared_positions(dim, left.coords[dim], right.coords[dim])
            left = left.isel(**{dim: in_left})
            right = right.isel(**{dim: in_right})
    return left, right


def _on_axes(array: LabelledArray, dims: Sequence[str]) -> Array:
    """The data with their axes in the order of `dims`, and length 1 on those that they lack."""
    order = [array.dims.index(dim) for dim in dims if dim in array.dims]
    return array.data.transpose(order).reshape([array.sizes.get(dim, 1) for dim in dims])


def _common_extra(left: LabelledArray, right: LabelledArray) -> Extra:
    """The `extra_coords` on which two aligned arrays do not disagree."""
    extra = right.extra_coords | left.extra_coords
    for name in (left.extra_coords.keys() & right.extra_coords.keys()) - {RASTER}:
        dims, ours = left.extra_coords[name]
        their_dims, theirs = right.extra_coords[name]
        if dims == their_dims and same_labels(np.asarray(ours), np.asarray(theirs)):
            continue
        dim = name.removesuffix("_label")
        if dims == their_dims and dim in dims:
            raise ValueError(
                f"The arrays' sites have other labels on axis {dim!r}, so their rows do not "
                "belong together. To pair them by position, use the data of one."
            )
        del extra[name]
    return extra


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

    return jax.tree.map(apply, labelled, is_leaf=_is_labelled)
