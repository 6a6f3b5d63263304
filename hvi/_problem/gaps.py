"""Which of the process model's outputs depend on drivers that are missing.

The model is run with the gaps filled in two ways. An output that changes rests on a gap.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend import core

from hvi._data.arrays import streams_of
from hvi._data.batch import fill_gaps, neighbours, prepare_drivers, sites_last
from hvi._data.site_data import SiteData
from hvi._devices.place import host
from hvi._errors import listing
from hvi._model.host import HostCall
from hvi._problem.model import Given, Model

# Longer padding moves an adaptive solver's last step, so there its effect is judged leniently.
_ROUNDING, _SOLVER_ERROR = 1e-6, 5e-3


def run_at(model: Model, zeta_P: Any, zeta_M: Any, x: Any, given: Given) -> Any:
    """A JAX process model's result at draws of zeta."""
    theta = model.theta(zeta_P, zeta_M, given)
    return model.run(theta, model.drivers(x, given), zeta_M.shape[1:])


def _arguments(model: Model, fixed: Any, drivers: dict[str, Any], n_site: int) -> Any:
    """The model's inputs, at parameters that are typical but have no special value."""
    zeta_P, zeta_M = (
        np.array([p.loc + 0.37 * min(p.scale, 1.0) for p in group], model.dtype)[:, None]
        for group in (model.pars.P, model.pars.M)
    )
    x, shared = prepare_drivers(drivers, model.dtype)
    return zeta_P, np.repeat(zeta_M[:, :, None], n_site, 2), sites_last(x), Given(fixed, shared)


def _has_open_loop(jaxpr: Any) -> bool:
    return any(eqn.primitive.name == "while" for eqn in jaxpr.eqns) or any(
        map(_has_open_loop, core.subjaxprs(jaxpr))
    )


def _may_adapt(model: Model, args: Any) -> bool:
    """Whether the model may choose its own steps, as an adaptive solver does."""
    return model.on_host or _has_open_loop(run_traced.trace(model, *host().put(args)).jaxpr)


run_traced = jax.jit(run_at, static_argnums=0)


def _run(model: Model, args: Any) -> dict[str, np.ndarray]:
    """Outputs with sites first."""
    y = HostCall(model, *args).y if model.on_host else run_traced(model, *host().put(args))
    return {k: np.moveaxis(np.asarray(a)[..., 0, :], -1, 0) for k, a in model.outputs(y).items()}


def _gaps(values: np.ndarray) -> dict[str, np.ndarray]:
    missing = np.isnan(values)
    trailing = neighbours(~missing)[1] < 0 if values.ndim > 1 else np.zeros_like(missing)
    return {"interior": missing & ~trailing, "trailing": trailing}


def _other_fill(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Fill differently at `where`. A driver that never falls, such as time, still does not."""
    valid = ~np.isnan(values)
    usual = fill_gaps(values, valid)
    spread = np.std(usual, axis=1, keepdims=True) if values.ndim > 1 else 0
    other = usual + np.where(spread > 0, spread, np.where(usual == 0, 0.5, 0.25 * np.abs(usual)))
    if values.ndim > 1:
        following = fill_gaps(values[:, ::-1], valid[:, ::-1])[:, ::-1]
        rising = (np.diff(usual, axis=1) >= 0).all(axis=1, keepdims=True)
        other = np.where(rising & (following > usual), (usual + following) / 2, other)
        leading = neighbours(valid)[0] < 0
        other = np.where(rising & leading, 2 * usual - other, other)
    return np.where(where, other, usual)


def undetermined(model: Model, fixed: Any, data: SiteData) -> dict[str, np.ndarray]:
    """For each output, a sites-first mask of where it rests on a gap. Empty without gaps."""
    gaps = {k: _gaps(a) for k, a in data.xP.items() if a.dtype.kind == "f" and np.isnan(a).any()}
    if not gaps:
        return {}
    args = _arguments(model, fixed, data.xP, data.n_site)
    usual = _run(model, args)
    found = {name: np.zeros(y.shape, bool) for name, y in usual.items()}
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
            found[name] |= ~np.isclose(other[name], y, rtol=0, atol=bound, equal_nan=True)
    for mask in found.values():
        rows = [a for a in data.xP.values() if a.ndim > 1 and a.shape[1:2] == mask.shape[1:2]]
        rows = [np.isnan(a).all(axis=tuple(range(2, a.ndim))) for a in rows]
        if rows:  # rows in which every driver is missing are padding, whatever f makes of them
            padding = functools.reduce(np.logical_and, rows)
            mask |= _gaps(np.where(padding, np.nan, 0))["trailing"][
                (..., *[None] * (mask.ndim - 2))
            ]
    return found


def check_gaps(model: Model, fixed: Any, data: SiteData) -> None:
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
