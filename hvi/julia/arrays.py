"""Between `LabelledArray` and Julia's ComponentArray. Axes keep their order and their indices."""

from collections.abc import Sequence

import numpy as np

from hvi._errors import listing
from hvi._labelled import LabelledArray
from hvi.julia.runtime import JuliaValue, bridge, call

_MOST_NAMES = 1000


def to_component_array(array: LabelledArray, named: Sequence[str] | None = None) -> JuliaValue:
    """Copy `array` to Julia, with the same order of axes.

    Args:
        array: The array, on any device.
        named: The axes whose labels become components. The default is those with text labels.
            Julia compiles the names into the type, so an axis can have 1,000 at the most.

    Returns:
        A ComponentArray of the same shape.
    """
    if not isinstance(array, LabelledArray) or not array.ndim:
        raise TypeError(f"Give a LabelledArray with at least one axis, not {array!r}.")
    if named is None:
        named = [dim for dim, labels in array.coords.items() if labels.dtype.kind == "U"]
    if absent := [dim for dim in named if dim not in array.coords]:
        raise ValueError(f"{listing(absent)} has no labels. Choose from {listing(array.coords)}.")
    labels = {dim: tuple(array.coords[dim].astype(str).tolist()) for dim in named}
    if bad := [d for d, v in labels.items() if len(v) > _MOST_NAMES or len(set(v)) < len(v)]:
        raise ValueError(
            f"A named axis needs distinct labels, {_MOST_NAMES:,} at the most, and {listing(bad)} "
            'does not have them. Choose other axes, as in named=["par"].'
        )
    by_axis = tuple(labels.get(dim, ()) for dim in array.dims)
    return call(bridge("ComponentArrays", "Zygote").component_array, np.array(array), by_axis)


def from_component_array(array: JuliaValue, dims: Sequence[str]) -> LabelledArray:
    """Copy a Julia array to the host, with the same order of axes.

    Args:
        array: A ComponentArray or a plain Julia array. Components become labels, nested ones
            as "a.b" and elements as "a[1]".
        dims: A name for each axis, which Julia does not keep: `("site", "par", "draw")` for
            HVI.jl's draws of the site parameters.

    Returns:
        An array of the same shape.
    """
    values, labels = call(bridge("ComponentArrays", "Zygote").axis_labels, array)
    by_dim = zip(dims, ([str(label) for label in axis] for axis in labels), strict=False)
    return LabelledArray(np.array(values), dims, {dim: names for dim, names in by_dim if names})
