"""Which of the process model's outputs depend on drivers that are missing.

The model is run with the gaps filled in two ways. An output that changes rests on a gap.
"""

import functools

import numpy as np

from hvi._data.arrays import streams_of
from hvi._data.batch import Batch, fill_gaps, neighbours, prepare_drivers
from hvi._data.site_data import SiteData
from hvi._errors import listing
from hvi._jax.jaxpr import operations
from hvi._model.parameters import Zeta
from hvi._problem.model import Model
from hvi._types import Arrays

# Longer padding moves an adaptive solver's last step, so there its effect is judged leniently.
_ROUNDING, _SOLVER_ERROR = 1e-6, 5e-3


def _arguments(model: Model, fixed: Arrays, drivers: Arrays, n_site: int) -> tuple[Zeta, Batch]:
    """The model's inputs, at parameters that are typical but have no special value."""
    zeta_P, zeta_M = (
        (layout.loc + 0.37 * np.minimum(layout.scale, 1.0)).astype(model.dtype)[:, None]
        for layout in (model.pars.P, model.pars.M)
    )
    batch = prepare_drivers(drivers, model.dtype).take()._replace(fixed=fixed)
    return Zeta(zeta_P, np.repeat(zeta_M[:, :, None], n_site, 2)), batch


def _may_adapt(model: Model, args: tuple[Zeta, Batch]) -> bool:
    """Whether the model may choose its own steps, as an adaptive solver does."""
    return not model.process.traceable or "while" in operations(model.trace(*args).jaxpr)


def _run(model: Model, args: tuple[Zeta, Batch]) -> dict[str, np.ndarray]:
    """Outputs with sites first."""
    outputs = model.evaluate(*args).by_name
    return {name: np.moveaxis(np.asarray(a)[..., 0, :], -1, 0) for name, a in outputs.items()}


def _gaps(values: np.ndarray) -> Arrays:
    missing = np.isnan(values)
    trailing = neighbours(~missing)[1] < 0 if values.ndim > 1 else np.zeros_like(missing)
    return {"interior": missing & ~trailing, "trailing": trailing}


def _other_fill(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Fill differently at `where`. A driver that never falls, such as time, still does not."""
    valid = ~np.isnan(values)
    usual = fill_gaps(values, valid)
    sd = np.std(usual, axis=1, keepdims=True) if values.ndim > 1 else 0
    other = usual + np.where(sd > 0, sd, np.where(usual == 0, 0.5, 0.25 * np.abs(usual)))
    if values.ndim > 1:
        following = fill_gaps(values[:, ::-1], valid[:, ::-1])[:, ::-1]
        rising = (np.diff(usual, axis=1) >= 0).all(axis=1, keepdims=True)
        other = np.where(rising & (following > usual), (usual + following) / 2, other)
        leading = neighbours(valid)[0] < 0
        other = np.where(rising & leading, 2 * usual - other, other)
    return np.where(where, other, usual)


def undetermined(model: Model, fixed: Arrays, data: SiteData) -> dict[str, np.ndarray]:
    """For each output, a sites-first mask of where it rests on a gap. Empty without gaps."""
    gaps = {k: _gaps(a) for k, a in data.xP.items() if a.dtype.kind == "f" and np.isnan(a).any()}
    if not gaps:
        return {}
    args = _arguments(model, fixed, data.xP, data.n_site)
    usual = _run(model, args)
    masks = {name: np.zeros(y.shape, bool) for name, y in usual.items()}
    for kind in ("interior", "trailing"):
        changed = {k: _other_fill(data.xP[k], g[kind]) for k, g in gaps.items() if g[kind].any()}
        if not changed:
            continue
        other = _run(model, _arguments(model, fixed, data.xP | changed, data.n_site))
        lenient = kind == "trailing" and _may_adapt(model, args)
        for name, y in usual.items():
            size = np.where(np.isfinite(y), np.abs(y), 0)
            largest = size.max(axis=tuple(range(1, y.ndim)), keepdims=True, initial=0)
            bound = _SOLVER_ERROR * largest if lenient else _ROUNDING * size
            masks[name] |= ~np.isclose(other[name], y, rtol=0, atol=bound, equal_nan=True)
    for mask in masks.values():
        rows = [a for a in data.xP.values() if a.ndim > 1 and a.shape[1:2] == mask.shape[1:2]]
        rows = [np.isnan(a).all(axis=tuple(range(2, a.ndim))) for a in rows]
        if rows:  # rows in which every driver is missing are padding, whatever f makes of them
            padding = functools.reduce(np.logical_and, rows)
            mask |= _gaps(np.where(padding, np.nan, 0))["trailing"][
                (..., *[None] * (mask.ndim - 2))
            ]
    return masks


def check_gaps(model: Model, fixed: Arrays, data: SiteData) -> None:
    """Raise if a missing driver reaches an observed value."""
    masks = undetermined(model, fixed, data)
    for name, y in streams_of(data.y_o).items() if masks else ():
        bad = masks[name].reshape(y.shape) & ~np.isnan(y)
        sites = np.flatnonzero(bad.any(axis=1))
        if not len(sites):
            continue
        drivers = [k for k, a in data.xP.items() if np.isnan(a if len(a) == 1 else a[sites]).any()]
        where = "; ".join(
            f"{listing([data.site_ids[i].item()])} rows {listing(np.flatnonzero(bad[i]), 5)}"
            for i in sites[:5]
        )
        raise ValueError(
            f"The driver(s) {listing(drivers)} are missing (NaN) where {bad.sum():,} observed "
            f"value(s) at {len(sites):,} site(s) depend on them: site {where}"
            f"{'; ...' if len(sites) > 5 else ''} (rows count from 0 within a site). Fill the "
            "gaps, drop those rows, or set those observations to NaN."
        )
