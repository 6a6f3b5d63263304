"""The container for covariates, drivers and observations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hvi.data.arrays import (
    as_array,
    as_ids,
    as_positions,
    count_sites,
    fit_uncertainty,
    namespace,
    refuse_sites,
    streams_of,
)
from hvi.data.lazy import LazyRows
from hvi.devices.labelled import Labels
from hvi.errors import listing

_ARRAYS = ("xM", "xP", "y_o", "y_sd", "y_unc")


@jax.tree_util.register_pytree_node_class
class SiteData:
    """Covariates, drivers and observations of many sites. Every array has sites first.

    NaN means missing. The attributes keep raw values and NaNs, and cannot be changed.

    Args:
        xM: Covariates (site, covariate), a DataFrame of them, or None.
        xP: Drivers by name. (site,) is one value a site, and a first axis of length 1 is
            shared by all sites.
        y_o: Observations (site, obs), or a dict of such streams.
        y_sd: Their standard deviation: a number, an array, or a dict by stream.
        y_unc: Instead of `y_sd`, whatever the likelihood wants; log variance for the default.
        site_ids: One distinct label per site. The default counts from 0.
        covariates: The name of each column of `xM`. New data are matched to a fit by name.
        categories: The levels of each categorical covariate. Its 0/1 columns in `xM` are
            named `"name=level"`.
        obs_labels: Labels of the obs axis, (obs,) or (site, obs), or a dict by stream.
        date_origins: For each driver that counts days, the ISO date that it counts from.
        impute: Allow NaN covariates, and replace each with the training sites' mean.
    """

    xM: Any
    xP: dict[str, Any]
    y_o: Any
    y_sd: Any
    y_unc: Any
    site_ids: np.ndarray
    covariates: tuple[str, ...] | None
    categories: dict[str, tuple[str, ...]]
    obs_labels: Any
    date_origins: dict[str, str]
    impute: bool

    def __init__(
        self,
        xM: Any,
        xP: Mapping[str, Any],
        y_o: Any = None,
        y_sd: Any = None,
        y_unc: Any = None,
        site_ids: Any = None,
        *,
        covariates: Sequence[str] | None = None,
        categories: Mapping[str, Sequence[str]] | None = None,
        obs_labels: Any = None,
        date_origins: Mapping[str, str] | None = None,
        impute: bool = False,
    ) -> None:
        if not isinstance(xP, Mapping):
            raise TypeError('xP must map names to arrays, such as {"rain": rain}; use {} for none.')
        if covariates is None and type(xM).__name__ == "DataFrame":
            covariates = list(xM.columns)
        xM = None if xM is None else _matrix("xM", xM, "(site, covariate)")
        drivers = {name: as_array(f"xP[{name!r}]", a) for name, a in xP.items()}
        drivers = {name: a if a.ndim else a[None] for name, a in drivers.items()}
        y_o = _per_stream(y_o, lambda name, y: _matrix(f"y_o{name}", y, "(site, obs)"))
        ids = None if site_ids is None else as_ids(site_ids)
        per_site = {} if xM is None else {"xM": xM}
        if isinstance(y_o, dict):
            per_site |= {f"y_o[{name!r}]": y for name, y in y_o.items()}
        elif y_o is not None:
            per_site["y_o"] = y_o
        n_site = count_sites(per_site, drivers, None if ids is None else len(ids))
        y_sd, y_unc = _uncertainty(y_o, y_sd, y_unc, n_site)
        vars(self).update(
            xM=xM,
            xP=drivers,
            y_o=y_o,
            y_sd=y_sd,
            y_unc=y_unc,
            site_ids=np.arange(n_site) if ids is None else ids,
            covariates=_covariate_names(covariates, xM),
            categories={name: tuple(levels) for name, levels in (categories or {}).items()},
            obs_labels=_obs_labels(obs_labels, y_o, n_site),
            date_origins=dict(date_origins or {}),
            impute=impute,
        )
        self._check_values()

    def _check_values(self) -> None:
        """Refuse impossible values in arrays that are in memory."""
        ids = self.site_ids
        if isinstance(self.xM, np.ndarray):
            bad = np.isinf(self.xM) if self.impute else ~np.isfinite(self.xM)
            columns = np.flatnonzero(bad.any(axis=0)).tolist()
            names = [self.covariates[j] for j in columns] if self.covariates else columns
            refuse_sites(
                bad.any(axis=1),
                ids,
                f"The covariates xM are NaN or infinite in column(s) {listing(names)}",
                "Fill them in, drop those sites, or pass impute=True to use the mean for NaN.",
            )
        for name, a in self.xP.items():
            if isinstance(a, np.ndarray):
                refuse_sites(np.isinf(a), ids, f"Driver {name!r} is infinite", "Use NaN for gaps.")
        for name, y in streams_of(self.y_o).items():
            if not isinstance(y, np.ndarray):
                continue
            label = f"[{name!r}]" if isinstance(self.y_o, dict) else ""
            refuse_sites(np.isinf(y), ids, f"y_o{label} is infinite", "Use NaN for missing values.")
            sd, unc = streams_of(self.y_sd).get(name), streams_of(self.y_unc).get(name)
            remedy = "Give each observed value its own, or set that observation to NaN."
            if isinstance(sd, np.ndarray):
                bad = ~np.isnan(y) & ~(np.isfinite(sd) & (sd > 0))
                refuse_sites(bad, ids, f"y_sd{label} is not a positive, finite number", remedy)
            elif isinstance(unc, np.ndarray) and unc.shape == y.shape:
                bad = ~np.isnan(y) & ~np.isfinite(unc)
                refuse_sites(bad, ids, f"y_unc{label} is not finite", remedy)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"SiteData cannot be changed. Use data.replace({name}=...).")

    def tree_flatten(self) -> tuple[tuple[Any, ...], Labels]:
        rest = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
        return tuple(vars(self)[name] for name in _ARRAYS), Labels(rest)

    @classmethod
    def tree_unflatten(cls, labels: Labels, arrays: tuple[Any, ...]) -> SiteData:
        self = object.__new__(cls)
        vars(self).update(labels.value, **dict(zip(_ARRAYS, arrays, strict=True)))
        return self

    @property
    def n_site(self) -> int:
        """The number of sites."""
        return len(self.site_ids)

    def __len__(self) -> int:
        return self.n_site

    @property
    def n_covariate(self) -> int:
        """The number of columns of `xM`."""
        return 0 if self.xM is None else int(self.xM.shape[1])

    @property
    def on_disk(self) -> bool:
        """Whether any array is read from disk as it is needed."""
        return any(isinstance(a, LazyRows) for a in jax.tree.leaves(self))

    def replace(self, **changes: Any) -> SiteData:
        """A copy with some constructor arguments changed."""
        kept = dict(vars(self))
        if self.y_sd is not None or "y_sd" in changes:
            kept["y_unc"] = None
        if "y_unc" in changes:
            kept["y_sd"] = None
        if changes.get("y_o", True) is None:
            kept.update(y_sd=None, y_unc=None)
        if "xM" in changes and np.shape(changes["xM"])[1:] != (self.n_covariate,):
            kept.update(covariates=None, categories=None)
        return SiteData(**(kept | changes))

    def subset(self, indices: Any) -> SiteData:
        """The sites at some positions (ints, a mask or a slice), with their ids.

        Arrays on disk stay there.
        """
        return self._pick(as_positions("indices", indices, self.n_site), LazyRows.view)

    def load(self, indices: Any = slice(None)) -> SiteData:
        """Like `subset`, but arrays on disk are read into memory and checked."""
        part = self._pick(as_positions("indices", indices, self.n_site), LazyRows.read)
        if self.on_disk:
            part._check_values()
            if part.y_sd is not None:
                vars(part)["y_unc"] = _per_stream(part.y_sd, lambda _, sd: _log_variance(sd))
        return part

    def _pick(self, rows: np.ndarray, lazily: Callable[[LazyRows, np.ndarray], Any]) -> SiteData:
        def pick(a: Any) -> Any:
            if isinstance(a, LazyRows):
                return lazily(a, rows)
            if isinstance(a, np.ndarray) and a.strides[0] == 0:
                return np.broadcast_to(a[:1], (len(rows), *a.shape[1:]))
            return a[rows]

        def pick_streams(value: Any) -> Any:
            return _per_stream(value, lambda _, a: pick(a) if a.ndim > 1 else a)

        part = object.__new__(SiteData)
        vars(part).update(
            vars(self),
            xM=None if self.xM is None else pick(self.xM),
            xP={name: a if a.shape[0] == 1 else pick(a) for name, a in self.xP.items()},
            site_ids=self.site_ids[rows],
            **{k: pick_streams(vars(self)[k]) for k in ("y_o", "y_sd", "y_unc", "obs_labels")},
        )
        return part

    def __repr__(self) -> str:
        observed = {name: y.shape[1] for name, y in streams_of(self.y_o).items()}
        return (
            f"SiteData({self.n_site} sites, covariates={self.covariates or self.n_covariate}, "
            f"drivers={list(self.xP)}, observations per site={observed})"
        )


def _per_stream(value: Any, fn: Callable[[str, Any], Any]) -> Any:
    """Apply `fn(suffix for messages, array)` to one array or to each stream of a dict."""
    if isinstance(value, Mapping):
        return {name: fn(f"[{name!r}]", a) for name, a in value.items()}
    return None if value is None else fn("", value)


def _matrix(name: str, value: Any, layout: str) -> Any:
    array = as_array(name, value)
    if array.ndim == 1 and not isinstance(array, LazyRows):
        return array[:, None]
    if array.ndim != 2:
        raise ValueError(f"{name} has shape {array.shape}. Reshape it to {layout}.")
    return array


def _covariate_names(names: Sequence[str] | None, xM: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    found = tuple(str(name) for name in names)
    if len(set(found)) != len(found) or len(found) != (0 if xM is None else xM.shape[1]):
        raise ValueError(f"Give one distinct name per column of xM, not {listing(found)}.")
    return found


def _obs_labels(labels: Any, y_o: Any, n_site: int) -> Any:
    def checked(suffix: str, value: Any) -> Any:
        array = value if isinstance(value, LazyRows) else np.asarray(value)
        if array.ndim not in (1, 2) or (array.ndim == 2 and array.shape[0] != n_site):
            raise ValueError(f"obs_labels{suffix} must be (obs,) or (site, obs): {array.shape}.")
        return array

    found = _per_stream(labels, checked)
    for name, y in streams_of(y_o).items():
        if name in streams_of(found) and streams_of(found)[name].shape[-1] != y.shape[1]:
            raise ValueError(f"Give one obs label for each of the {y.shape[1]} observations.")
    return found


def _log_variance(sd: Any) -> Any:
    with np.errstate(all="ignore"):
        if isinstance(sd, np.ndarray) and sd.strides[0] == 0:
            return np.broadcast_to(2 * np.log(sd[:1]), sd.shape)
        return None if isinstance(sd, LazyRows) else 2 * namespace(sd).log(sd)


def _by_site(name: str, value: Any, n_site: int) -> Any:
    array = as_array(name, value)
    if array.ndim < 2:
        array = array.reshape((-1, 1) if array.size == n_site else (1, -1))
    if array.shape[0] not in (1, n_site):
        raise ValueError(f"{name} has shape {array.shape}. Give it one row, or one per site.")
    if isinstance(array, LazyRows):
        return array
    return namespace(array).broadcast_to(array, (n_site, *array.shape[1:]))


def _uncertainty(y_o: Any, y_sd: Any, y_unc: Any, n_site: int) -> tuple[Any, Any]:
    """`y_sd` and `y_unc`, each shaped like the observations where it can be."""
    if y_sd is not None and y_unc is not None:
        raise ValueError("Give y_sd or y_unc, not both: y_unc is derived from y_sd.")
    name, given = ("y_unc", y_unc) if y_sd is None else ("y_sd", y_sd)
    if given is None:
        return None, None
    if name == "y_sd" and np.isscalar(given) and not as_array(name, given) > 0:
        raise ValueError(f"y_sd must be positive, got {given}. Give the noise's standard deviation.")
    shaped: Any
    if y_o is None:
        # Without observations the length of the obs axis is known only once f has run.
        shaped = _per_stream(given, lambda suffix, a: _by_site(name + suffix, a, n_site))
    elif isinstance(y_o, dict):
        by_stream = given if isinstance(given, Mapping) else dict.fromkeys(y_o, given)
        if unknown := [k for k in by_stream if k not in y_o]:
            raise ValueError(f"{name} names {listing(unknown)}; the streams are {listing(y_o)}.")
        shaped = {
            k: fit_uncertainty(f"{name}[{k!r}]", a, y_o[k], name == "y_unc")
            for k, a in by_stream.items()
        }
    elif isinstance(given, Mapping):
        raise ValueError(f"{name} is a dict but y_o is one array. Make both dicts, or neither.")
    else:
        shaped = fit_uncertainty(name, given, y_o, name == "y_unc")
    if name == "y_unc":
        return None, shaped
    return shaped, _per_stream(shaped, lambda _, sd: _log_variance(sd))
