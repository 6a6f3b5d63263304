"""NetCDF's conventions for packed and missing values.

xarray decodes packing, `_FillValue` and `missing_value`. It leaves the default fill of unwritten
cells, a raster's `nodata` and the valid range, which are applied here to the values that it gives.
"""

import base64
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from jaxtyping import Shaped
from numpy.typing import ArrayLike

from hvi._data.codes import MissingCodes, Span, Values, Where
from hvi._data.lazy import LazyRows, converted, first_sites
from hvi._errors import DataWarning, warn
from hvi._files import PathLike

_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_CODING = (*_PACKING, "_FillValue", "missing_value")
_RANGE = ("valid_range", "valid_min", "valid_max")
_NO_DATA = ("nodata", "nodatavals", "NoData", "NODATA_value")  # as tools for rasters write it
# From netcdf.h. Bytes have too few values to spare one.
_DEFAULT_FILL = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}

_Mask: TypeAlias = Callable[[Values], Values]


def _default_fill(dtype: np.dtype) -> np.generic | None:
    fill = _DEFAULT_FILL.get(dtype.str[1:])
    return None if fill is None else dtype.type(fill)


def open_dataset(path: PathLike) -> xr.Dataset:
    """A NetCDF file or Zarr store, read as it is needed."""
    engine = "zarr" if Path(path).is_dir() else None
    raw = xr.open_dataset(path, engine=engine, cache=False, decode_cf=False)
    for name, variable in raw.variables.items():
        # An unwritten date has to be masked before it is decoded, which would overflow.
        dated = " since " in str(variable.attrs.get("units")) and name not in raw.dims
        fill = _default_fill(variable.dtype) if dated else None
        if fill is not None and "missing_value" not in variable.attrs:
            variable.attrs.setdefault("_FillValue", fill)
    return xr.decode_cf(raw)


def unpacked(variable: xr.Variable) -> xr.Variable:
    """`variable` after xarray's masking and scaling, if it has not had them. Nothing is read."""
    if variable.dtype.kind not in "iuf" or not any(key in variable.attrs for key in _CODING):
        return variable
    dataset = xr.Dataset({"values": variable.to_base_variable()})
    decoded = xr.decode_cf(dataset, decode_times=False, decode_timedelta=False, decode_coords=False)
    return decoded.variables["values"]


class Validity:
    """Which values of an unpacked variable are unwritten or outside its valid range."""

    def __init__(self, name: Hashable, variable: xr.Variable) -> None:
        self.name, self.encoding, self.dtype = name, variable.encoding, variable.dtype
        self.fills: list[np.generic] = []
        self.bounds: list[tuple[np.ufunc, np.ndarray]] = []
        if self.dtype.kind not in "iuf":
            return
        self.stored = np.dtype(self.encoding.get("dtype", self.dtype))
        # Arithmetic drops the encoding. An integer may then be a value, but 1e37 never is.
        self.as_stored = "dtype" in self.encoding
        fill = _default_fill(self.stored) if self.as_stored or self.dtype.kind == "f" else None
        if fill is not None and (self.stored.kind == "f" or "_FillValue" not in self.encoding):
            self.fills.append(self._unpack(fill)[0])
        for key in _NO_DATA:
            marks = np.ravel(variable.attrs.get(key, ()))
            if marks.dtype.kind in "iuf":
                self.fills += [self._unpack(mark)[0] for mark in marks[np.isfinite(marks)]]
        limits = [variable.attrs.get(key, ()) for key in _RANGE[1:]]
        if np.size(variable.attrs.get("valid_range", ())) == 2:
            limits = list(variable.attrs["valid_range"])
        for limit, is_lower in zip(limits, (True, False), strict=True):
            if np.size(limit) == 1 and np.asarray(limit).dtype.kind in "iuf":
                self.bounds.append(self._bound(np.ravel(limit)[0], is_lower))

    def _unpack(self, stored: np.generic) -> np.ndarray:
        packing = {key: self.encoding[key] for key in _PACKING if key in self.encoding}
        return unpacked(
            xr.Variable("value", np.array([stored]).astype(self.stored), packing)
        ).values

    def _bound(self, limit: np.generic, is_lower: bool) -> tuple[np.ufunc, np.ndarray]:
        """The test for values beyond `limit`, and what they are compared with."""
        scale, value = np.ravel(self.encoding.get("scale_factor", 0))[0], np.array([limit])
        if self.stored.kind in "iu" and limit.dtype.kind == "f":  # given in unpacked units
            value = value + abs(scale) * (-0.5 if is_lower else 0.5)
        elif self.stored.kind == "f" or any(key in self.encoding for key in _PACKING):
            value, is_lower = self._unpack(limit), is_lower != (scale < 0)
        return np.less if is_lower else np.greater, value

    def mask(self, values: Shaped[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"]:
        """`values` with NaN for the invalid ones. Integers stay integers if all are valid."""
        for fill in self.fills:
            if (values == fill).any():
                values = np.where(values == fill, np.nan, values)
        if not self.bounds:
            return values
        outside = np.any([beyond(values, limit[0]) for beyond, limit in self.bounds], axis=0)
        if not (count := np.count_nonzero(outside)):
            return values
        cause = f"{count:,} value(s) of {self.name!r} lie outside its valid range"
        remedy = (
            "If its units have changed, delete valid_range, valid_min and valid_max from attrs."
        )
        if not self.as_stored:
            warn(
                f"{cause}. They are kept, since the variable is not as a file gave it. Mask them "
                f"with where() if they are invalid. {remedy}",
                DataWarning,
            )
            return values
        if 2 * count > np.count_nonzero(values == values):
            warn(f"{cause}, which is most of them, and are read as missing. {remedy}", DataWarning)
        return np.where(outside, np.nan, values)

    def lazily(self, rows: LazyRows, keep_integers: bool) -> LazyRows:
        """`rows`, masked as they are read. Their type has to be settled before that."""
        if not self.fills and not self.bounds:
            return rows
        return _masked_rows(self.name, rows, self.mask, keep_integers and not self.bounds)


def _masked_rows(name: Hashable, rows: LazyRows, mask: _Mask, keep_integers: bool) -> LazyRows:
    dtype = rows.dtype if rows.dtype.kind == "f" or keep_integers else np.dtype(float)
    return converted(rows, partial(_mask_as, name, mask, dtype), dtype)


def _mask_as(name: Hashable, mask: _Mask, dtype: np.dtype, values: Values) -> Values:
    masked = mask(values)
    if masked is not values and dtype.kind != "f":
        raise ValueError(
            f"{name!r} has unwritten cells or missing values, but is a driver of integers on disk, "
            "which cannot hold NaN. Read it into memory, or give it a _FillValue in the file."
        )
    return masked.astype(dtype, copy=False)


def without_codes(
    name: Hashable,
    values: Any,
    codes: MissingCodes,
    keep_integers: bool,
    where: Where | None = None,
) -> Any:
    """A variable's values with NaN for undeclared codes. Those on disk stay there."""
    if not isinstance(values, LazyRows):
        return codes.masked(values, where or (lambda _: f"Variable {name!r}"))
    if values.dtype.kind not in "iuf":
        return values
    mask = _CodesOnDisk(name, values, codes)
    if keep_integers and values.dtype.kind != "f":
        sample = first_sites(values)
        keep_integers = mask(sample) is sample
    return _masked_rows(name, values, mask, keep_integers)


@dataclass(frozen=True, eq=False)
class _CodesOnDisk:
    """Masks the codes in a few sites, which alone would show too little of the other values."""

    name: Hashable
    rows: LazyRows
    codes: MissingCodes

    @cached_property
    def _span(self) -> Span:
        return Span.of(first_sites(self.rows))

    def __call__(self, values: Values) -> Values:
        return self.codes.masked(values, lambda _: f"Variable {self.name!r}", lambda: self._span)


def decoded(name: Hashable, variable: xr.Variable) -> xr.Variable:
    """`variable` in memory, with all conventions applied and none left to apply."""
    variable = unpacked(variable)
    attrs = {key: value for key, value in variable.attrs.items() if key not in (*_RANGE, *_NO_DATA)}
    return xr.Variable(variable.dims, Validity(name, variable).mask(variable.values), attrs)


def _raw(attrs: Mapping[str, Any], stored: np.ndarray) -> xr.Variable:
    dims = [f"axis{i}" for i in range(stored.ndim)]
    return xr.Variable(dims, stored, attrs, {"dtype": stored.dtype})


def _unpack_rows(attrs: Mapping[str, Any], stored: np.ndarray) -> np.ndarray:
    return unpacked(_raw(attrs, stored)).values


def _conventions(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that bear on values. HDF5 gives a number as an array, and text as bytes."""
    kept = {
        key: np.squeeze(attrs[key])[()] for key in (*_CODING, *_RANGE, *_NO_DATA) if key in attrs
    }
    return {key: a.decode() if isinstance(a, bytes) else a for key, a in kept.items()}


def _stored(name: str, array: Any, attrs: Mapping[str, Any], keep_integers: bool) -> ArrayLike:
    if not array.shape or array.shape[0] <= 1:
        return decoded(name, _raw(attrs, np.asarray(array[...]))).values
    sample, rows = unpacked(_raw(attrs, np.zeros(0, array.dtype))), LazyRows(array)
    if any(key in attrs for key in _CODING):
        rows = converted(rows, partial(_unpack_rows, attrs), sample.dtype)
    return Validity(name, sample).lazily(rows, keep_integers)


def _of_xarray(name: str, array: Any, keep_integers: bool) -> ArrayLike:
    return decoded(name, getattr(array, "variable", array)).values


def _of_netcdf4(name: str, array: Any, keep_integers: bool) -> ArrayLike:
    masks, scales = array.mask, array.scale
    array.set_auto_maskandscale(False)
    try:
        return decoded(name, _raw(_conventions(array.__dict__), np.asarray(array[...]))).values
    finally:
        array.set_auto_mask(masks)
        array.set_auto_scale(scales)


def _of_h5netcdf(name: str, array: Any, keep_integers: bool) -> ArrayLike:
    return _stored(name, array, _conventions(array.attrs), keep_integers)


def _of_h5py(name: str, array: Any, keep_integers: bool) -> ArrayLike:
    attrs = _conventions(array.attrs)
    if attrs or array.fillvalue == _default_fill(array.dtype):
        return _stored(name, array, attrs, keep_integers)
    return array


def _of_zarr(name: str, array: Any, keep_integers: bool) -> ArrayLike:
    attrs = _conventions(array.attrs)
    # xarray keeps _FillValue as the array's own in Zarr 2, and a float's as base64 in Zarr 3.
    if "_ARRAY_DIMENSIONS" in array.attrs and array.fill_value is not None:
        attrs.setdefault("_FillValue", array.fill_value)
    elif isinstance(fill := attrs.get("_FillValue"), str):
        attrs["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")[0]
    return _stored(name, array, attrs, keep_integers) if attrs else array


# What each library's variable means: (name, variable, whether integers on disk stay integers).
_VALUES_OF = {
    "xarray": _of_xarray,
    "netCDF4": _of_netcdf4,
    "h5netcdf": _of_h5netcdf,
    "h5py": _of_h5py,
    "zarr": _of_zarr,
}
_IN_VARIABLES = MissingCodes(
    declare="give the variable the attribute missing_value={}", keep="pass it as a NumPy array"
)


def values_of(library: str, name: str, array: Any, keep_integers: bool) -> ArrayLike:
    """What a variable of `library` means: unpacked, and with NaN for what is missing."""
    values: Any = _VALUES_OF[library](name, array, keep_integers)
    if values is array:  # it has no conventions, and was left unread
        values = LazyRows(array) if array.shape and array.shape[0] > 1 else np.asarray(array)
    return without_codes(name, values, _IN_VARIABLES, keep_integers)
