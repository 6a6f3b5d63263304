"""Site data as the objective takes it: one dtype, no NaN, and masks for what is missing."""

from typing import Any, NamedTuple

import jax
import numpy as np

from hvi._data.arrays import namespace, streams_of
from hvi._data.site_data import SiteData


class Sites(NamedTuple):
    """What the process model and the likelihood need, for some sites. Dicts are by name."""

    x: dict[str, Any]
    y: dict[str, Any]
    unc: dict[str, Any]
    mask: dict[str, Any]


class Prepared(NamedTuple):
    """Standardised covariates, per-site arrays, and the drivers that all sites share."""

    xM: Any
    sites: Sites
    shared: dict[str, Any]


def neighbours(valid: Any) -> tuple[Any, Any]:
    """For each entry, the position on axis 1 of the last valid one and of the next (-1: none)."""
    xp = namespace(valid)
    length = valid.shape[1]
    position = np.arange(length, dtype=np.int32).reshape((1, length) + (1,) * (valid.ndim - 2))

    def last(flags: Any) -> Any:
        marked = xp.where(flags, position, -1)
        return np.maximum.accumulate(marked, axis=1) if xp is np else jax.lax.cummax(marked, 1)

    from_end = last(valid[:, ::-1])[:, ::-1]
    return last(valid), xp.where(from_end < 0, -1, length - 1 - from_end)


def fill_gaps(values: Any, valid: Any) -> Any:
    """Replace each invalid entry by the last valid one of its site, or else by the next.

    A site with no valid entry takes the first one of any site, or 1.
    """
    xp = namespace(values, valid)
    if values.size == 0 or (xp is np and valid.all()):
        return values
    anywhere = xp.where(valid.any(), values.ravel()[valid.argmax()], 1).astype(values.dtype)
    if values.ndim == 1:
        return xp.where(valid, values, anywhere)
    before, after = neighbours(valid)
    source = xp.where(before < 0, after, before)
    return xp.where(source < 0, anywhere, xp.take_along_axis(values, xp.maximum(source, 0), 1))


def cast(values: Any, dtype: str) -> Any:
    """Cast numbers to `dtype`; flags stay flags."""
    if values.dtype.kind == "b":
        return values
    with np.errstate(over="raise"):
        try:
            return values.astype(dtype)
        except FloatingPointError:
            raise ValueError(
                f'The data hold values too large for {dtype}. Rescale them, or use dtype="float64".'
            ) from None


def prepare_drivers(drivers: dict[str, Any], dtype: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Fill the gaps of drivers, and part the per-site ones from the shared ones."""
    typed = {name: cast(a, dtype) for name, a in drivers.items()}
    filled = {name: fill_gaps(a, ~namespace(a).isnan(a)) for name, a in typed.items()}
    return (
        {name: a for name, a in filled.items() if a.shape[0] != 1},
        {name: a[0] for name, a in filled.items() if a.shape[0] == 1},
    )


def prepare(data: SiteData, x_mean: Any, x_sd: Any, dtype: str, observed: bool = True) -> Prepared:
    """Prepare in-memory or traced data. With `observed=False` observations are left out."""
    if data.xM is None:
        xM = np.zeros((data.n_site, 0), dtype)
    else:
        xp = namespace(data.xM, x_mean)
        xM = ((xp.where(xp.isnan(data.xM), x_mean, data.xM) - x_mean) / x_sd).astype(dtype)
    x, shared = prepare_drivers(data.xP, dtype)
    y, unc, mask = {}, {}, {}
    for name, values in streams_of(data.y_o if observed else None).items():
        mask[name] = ~namespace(values).isnan(values)
        y[name] = fill_gaps(cast(values, dtype).astype(dtype), mask[name])
        given = streams_of(data.y_unc).get(name)
        if given is not None:
            usable = namespace(given).isfinite(given)
            usable = usable & mask[name] if given.shape == values.shape else usable
            unc[name] = fill_gaps(cast(given, dtype), usable)
    return Prepared(xM, Sites(x, y, unc, mask), shared)


def sites_last(tree: Any) -> Any:
    """Move the site axis of every array from first to last, as the stages want it."""
    return jax.tree.map(lambda a: namespace(a).moveaxis(a, 0, -1), tree)
