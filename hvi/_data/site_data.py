"""The container for covariates, drivers and observations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hvi._data.arrays import (
    as_array,
    as_ids,
    as_positions,
    count_sites,
    refuse_sites,
    streams_of,
)
from hvi._data.fields import (
    as_matrix,
    checked_categories,
    checked_labels,
    checked_origins,
    compact,
    covariate_names,
    log_variance,
    per_stream,
    uncertainty,
)
from hvi._data.lazy import LazyRows
from hvi._data.sources import Sources
from hvi._data.stores.store import write_store
from hvi._errors import listing
from hvi._files import PathLike
from hvi._jax.static import Static

_ARRAYS = ("xM", "xP", "y_o", "y_sd", "y_unc")


@jax.tree_util.register_pytree_node_class
class SiteData(Sources):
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
        obs_labels: Static of the obs axis, (obs,) or (site, obs), or a dict by stream.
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
        xM = None if xM is None else as_matrix("xM", xM, "(site, covariate)")
        drivers = {name: as_array(f"xP[{name!r}]", a) for name, a in xP.items()}
        drivers = {name: a if a.ndim else a[None] for name, a in drivers.items()}
        y_o = per_stream(y_o, lambda name, y: as_matrix(f"y_o{name}", y, "(site, obs)"))
        ids = None if site_ids is None else as_ids(site_ids)
        per_site = {} if xM is None else {"xM": xM}
        if isinstance(y_o, dict):
            per_site |= {f"y_o[{name!r}]": y for name, y in y_o.items()}
        elif y_o is not None:
            per_site["y_o"] = y_o
        n_site = count_sites(per_site, drivers, None if ids is None else len(ids))
        y_sd, y_unc = uncertainty(y_o, y_sd, y_unc, n_site)
        names = covariate_names(covariates, xM)
        vars(self).update(
            xM=xM,
            xP=drivers,
            y_o=y_o,
            y_sd=y_sd,
            y_unc=y_unc,
            site_ids=np.arange(n_site) if ids is None else ids,
            covariates=names,
            categories=checked_categories(categories, names),
            obs_labels=checked_labels(obs_labels, y_o, n_site),
            date_origins=checked_origins(date_origins, drivers),
            impute=bool(impute),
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
        for sd in streams_of(self.y_sd if self.y_o is None else None).values():
            if isinstance(sd, np.ndarray):
                bad = (sd <= 0) | np.isinf(sd)
                refuse_sites(bad, ids, "y_sd is not positive and finite", "Use NaN for gaps.")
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

    def tree_flatten(self) -> tuple[tuple[Any, ...], Static]:
        rest = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
        return tuple(vars(self)[name] for name in _ARRAYS), Static(rest)

    @classmethod
    def tree_unflatten(cls, labels: Static, arrays: tuple[Any, ...]) -> SiteData:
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
        return any(isinstance(a, LazyRows) for a in jax.tree.leaves((self, self.obs_labels)))

    def replace(self, **changes: Any) -> SiteData:
        """A copy with some constructor arguments changed."""
        kept = dict(vars(self))
        if self.y_sd is not None or "y_sd" in changes:
            kept["y_unc"] = None
        if "y_unc" in changes:
            kept["y_sd"] = None
        if changes.get("y_o", True) is None:
            kept.update(y_sd=None, y_unc=None)
        elif "y_o" in changes:
            kept.update({name: per_stream(kept[name], compact) for name in ("y_sd", "y_unc")})
        if "xM" in changes:
            xM = changes["xM"]
            if type(xM).__name__ == "DataFrame":
                kept["covariates"] = tuple(map(str, xM.columns))
            elif xM is None or (np.shape(xM)[1:] or (1,)) != (self.n_covariate,):
                kept["covariates"] = None
        if tuple(changes.get("covariates", kept["covariates"]) or ()) != self.covariates:
            kept["categories"] = None
        drivers = changes.get("xP", self.xP)
        kept["date_origins"] = {k: v for k, v in self.date_origins.items() if k in drivers}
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
        return part

    def write(self, path: PathLike) -> None:
        """Store the sites for `SiteData.open`, as `write_sites` does."""
        write_sites(path, [self])

    def _pick(self, rows: np.ndarray, lazily: Callable[[LazyRows, np.ndarray], Any]) -> SiteData:
        def pick(a: Any) -> Any:
            if isinstance(a, np.ndarray) and a.strides[0] == 0:
                return np.broadcast_to(a[:1], (len(rows), *a.shape[1:]))
            picked = lazily(a, rows) if isinstance(a, LazyRows) else a[rows]
            if isinstance(picked, np.ndarray):
                picked.flags.writeable = False
            return picked

        def pick_driver(a: Any) -> Any:
            return a if a.shape[0] == 1 and not isinstance(a, LazyRows) else pick(a)

        def pick_streams(value: Any) -> Any:
            return per_stream(value, lambda _, a: pick(a) if a.ndim > 1 else a)

        part = object.__new__(SiteData)
        vars(part).update(
            vars(self),
            xM=None if self.xM is None else pick(self.xM),
            xP={name: pick_driver(a) for name, a in self.xP.items()},
            site_ids=pick(self.site_ids),
            **{k: pick_streams(vars(self)[k]) for k in ("y_o", "y_sd", "obs_labels")},
        )
        if self.y_sd is not None and self.on_disk:  # cheaper than reading y_sd a second time
            vars(part)["y_unc"] = per_stream(part.y_sd, lambda _, sd: log_variance(sd))
        else:
            vars(part)["y_unc"] = pick_streams(self.y_unc)
        return part

    def __repr__(self) -> str:
        observed = {name: y.shape[1] for name, y in streams_of(self.y_o).items()}
        return (
            f"SiteData({self.n_site} sites, covariates={self.covariates or self.n_covariate}, "
            f"drivers={list(self.xP)}, observations per site={observed})"
        )


def write_sites(path: PathLike, chunks: Iterable[SiteData]) -> None:
    """Write sites chunk by chunk, with one chunk in memory at a time. Read with `SiteData.open`.

    The store appears under its name only once it is complete. An earlier store there is
    replaced, and anything else there is an error.

    Args:
        path: Ending in .nc for NetCDF or .zarr for Zarr. Any other name gives a folder of
            .npy files.
        chunks: `SiteData` with the same covariates, drivers and streams; shorter obs axes are
            padded. If no chunk has ids of its own, the sites are numbered from 0.
    """

    def attributes(chunk: Any) -> dict[str, Any]:
        if not isinstance(chunk, SiteData):
            raise TypeError(f"Each chunk must be a SiteData, not {type(chunk).__name__}.")
        return vars(chunk)

    write_store(path, map(attributes, [chunks] if isinstance(chunks, SiteData) else chunks))
