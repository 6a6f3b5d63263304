"""An array with named axes that can live on any device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped
from numpy.typing import ArrayLike, DTypeLike

from hvi._devices.movers import Mover, as_mover
from hvi._errors import listing
from hvi._jax.settings import own_settings
from hvi._jax.static import Static
from hvi._types import Array, PyTree

if TYPE_CHECKING:
    import xarray as xr

Extra = Mapping[str, tuple[tuple[str, ...], np.ndarray]]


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

    def sel(self, **labels: ArrayLike) -> LabelledArray:
        """Select by label.

        Args:
            **labels: For any axis, by its name: one label or a list of them.

        Returns:
            The selection, on the same device, without the axes that were given one label.
        """
        positions: dict[str, Any] = {}
        for dim, wanted in labels.items():
            known = self.coords.get(dim, np.arange(self.shape[self._axis(dim)]))
            if isinstance(wanted, slice):
                raise TypeError("sel takes labels. For a range, use isel, or to_xarray().sel.")
            asked = np.asarray(wanted, dtype="M8" if known.dtype.kind == "M" else None)
            if known.dtype.kind == "M":  # the finer unit, so that no time is rounded to a label
                unit = np.promote_types(known.dtype, asked.dtype)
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
            positions[dim] = matches if asked.ndim else matches[0]
        return self.isel(**positions)

    @own_settings()
    def _reduce(self, fn: Callable[..., Any], dim: str) -> LabelledArray:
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
        return self._reduce(jnp.mean if isinstance(self.data, jax.Array) else np.mean, dim)

    def std(self, dim: str = "draw") -> LabelledArray:
        """The standard deviation along one axis, computed where the data are.

        Args:
            dim: The axis to reduce.

        Returns:
            The standard deviation (with `ddof=0`), with all other axes and their labels.
        """
        return self._reduce(jnp.std if isinstance(self.data, jax.Array) else np.std, dim)

    def to_xarray(self) -> xr.DataArray:
        """A copy on the host, as an `xarray.DataArray` with the same axes and labels."""
        import xarray as xr

        coords = {**self.coords, **self.extra_coords}
        return xr.DataArray(np.array(self.data), dims=self.dims, coords=coords)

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
