"""Draws as an `xarray.DataTree` in ArviZ's layout, and as a NetCDF file."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hvi._analysis.pairing import by_stream, on_host, paired, require_prediction, sites_of
from hvi._analysis.pointwise import FLAT, log_likelihood
from hvi._chains.hmc import HMCInfo, HMCResult
from hvi._data.site_data import SiteData
from hvi._data.stores.shield import Shield, ShieldedFile
from hvi._errors import require_count, warn
from hvi._files import PathLike, replacing
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._model.entries import Shape, entry_labels
from hvi._problem.model import EXTRA
from hvi._problem.results import Prediction

if TYPE_CHECKING:
    import xarray as xr

_RESERVED = ("chain", "draw", "sample", "site", "fold", "member", "covariate")


class _Names:
    """Gives each label a name of its own that NetCDF accepts."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def __call__(self, role: str, label: str) -> str:
        if (role, label) not in self._names:
            name = re.sub(r"[/\x00-\x1f\x7f]|^\W|\s$|^$", "_", str(label))
            while name in _RESERVED or name in self._names.values():
                name += "_"
            self._names[role, label] = name
        return self._names[role, label]


def _storable(labels: np.ndarray) -> np.ndarray:
    """Labels that are Python objects or bytes become text."""
    return labels.astype(str) if labels.dtype.kind in "OST" else labels


class _Chains(NamedTuple):
    """Each chain's label, and where its draws lie along a prediction's draw axis."""

    labels: np.ndarray
    draws: Int[np.ndarray, "chain draw"]


def _variable(
    array: LabelledArray, label: str, renamed: dict[str, str], chains: _Chains
) -> xr.DataArray:
    import xarray as xr

    def by_chain(own: tuple[str, ...], values: np.ndarray) -> tuple[list[str], np.ndarray]:
        dims = [renamed.get(dim, dim) for dim in own]
        if own[0] != "draw":
            return dims, values.copy()
        return ["chain", *dims], values[chains.draws]

    coords: dict[str, Any] = {
        renamed.get(dim, dim): _storable(labels)
        for dim, labels in array.coords.items()
        if dim != "draw"
    }
    for name, (own, labels) in array.extra_coords.items():
        if own and name != "chain":
            coords[renamed.get(name, name)] = by_chain(own, _storable(labels))
    dims, values = by_chain(array.dims, on_host(array))
    if "draw" in dims:
        coords |= {"chain": chains.labels, "draw": np.arange(values.shape[1])}
    return xr.DataArray(values, coords, dims, attrs={"long_name": str(label)})


def _own_axes(output: LabelledArray, label: str, lone: bool, names: _Names) -> dict[str, str]:
    """Outputs differ in length, so each of several gets its own obs axes."""
    own = [dim for dim in output.dims if dim not in ("draw", "site")]
    own += [name for name, (dims, _) in output.extra_coords.items() if set(dims) & set(own)]
    return {name: names("axis", name if lone else f"{label}_{name}") for name in own}


def _shapes(labels: list[str], arrays: dict[str, Shape]) -> dict[str, Shape]:
    """Of the parameters with these labels. An array of which some were left out stays apart."""
    owners: dict[str, tuple[str, Shape]] = {}
    for name, shape in arrays.items():
        if set(entries := entry_labels(name, shape)) <= set(labels):
            owners |= dict.fromkeys(entries, (name, shape))
    return dict(owners.get(label, (label, ())) for label in labels)


def _parameter(theta: LabelledArray, name: str, shape: Shape) -> LabelledArray:
    """With its own axes last, under the names that ArviZ would give them."""
    labels = theta.coords["par"].tolist()
    at, like = [labels.index(label) for label in entry_labels(name, shape)], theta.isel(par=0)
    own = {f"{name}_dim_{k}": np.arange(n) for k, n in enumerate(shape)}
    values = on_host(theta.isel(par=at)).reshape(like.shape + shape)
    return LabelledArray(values, (*like.dims, *own), like.coords | own, like.extra_coords)


def _observed(output: LabelledArray, y_o: Float[np.ndarray, "site obs"]) -> LabelledArray:
    like = output.isel(draw=0)
    return LabelledArray(y_o.reshape(like.shape), like.dims, like.coords, like.extra_coords)


def _flat(array: LabelledArray, seen: Bool[np.ndarray, "site ..."]) -> LabelledArray:
    if FLAT in array.dims:
        return array
    return LabelledArray(on_host(array)[..., seen], (*array.dims[: -seen.ndim], FLAT))


def _covariates(data: SiteData) -> LabelledArray:
    named = {} if data.covariates is None else {"covariate": data.covariates}
    return LabelledArray(data.xM, ("site", "covariate"), {"site": data.site_ids, **named})


def _chains(theta: LabelledArray, n_chain: int | None) -> _Chains:
    """The chains or members that the draws are labelled with, or else `n_chain` equal parts."""
    n_draw, extra = theta.sizes["draw"], theta.extra_coords
    _, source = extra.get("chain") or extra.get("member") or ((), np.zeros(n_draw, int))
    labels, counts = np.unique(source, return_counts=True)
    if n_chain is not None and require_count("n_chain", n_chain) != len(labels):
        if n_draw % n_chain:
            raise ValueError(f"{n_draw} draws do not make {n_chain} equal chains. Check n_chain.")
        if len(labels) > 1 and n_chain > 1:
            warn(
                f"These draws come from {len(labels)} chains or members, which n_chain={n_chain} "
                "cuts up or mixes. Leave it out, so that R-hat compares them."
            )
        return _Chains(np.arange(n_chain), np.arange(n_draw).reshape(n_chain, -1))
    if surplus := n_draw - len(labels) * counts.min():
        warn(
            f"ArviZ needs chains of one length, so {surplus:,} of the {n_draw:,} draws are left "
            f"out. To keep all, take as many from each of the {len(labels)} chains or members, or "
            "pass n_chain=1."
        )
    return _Chains(labels, np.stack([np.flatnonzero(source == k)[: counts.min()] for k in labels]))


def _sample_stats(info: HMCInfo) -> dict[str, LabelledArray]:
    """The sampler's record of each transition, under ArviZ's names."""
    stats = {
        "diverging": info.diverging,
        "n_steps": info.n_step,
        "acceptance_rate": info.accept_prob,
        "energy": info.energy,
    }
    return {name: LabelledArray(a.ravel(), ("draw",)) for name, a in stats.items() if a is not None}


@own_settings()
def to_datatree(
    pred: Prediction,
    data: SiteData | None = None,
    *,
    n_chain: int | None = None,
    flat: bool = False,
) -> xr.DataTree:
    """Draws in the layout that ArviZ reads, with one variable per parameter and output.

    The groups are `posterior` (the parameters, and any population), `predictions` (`y`),
    `posterior_predictive` (`y_rep`), and with `data` also `observed_data`, `log_likelihood` and
    `constant_data` (the covariates). The result of `sample_hmc` also gives `sample_stats`.
    A name that NetCDF forbids or that an axis has gets underscores; `long_name` keeps it.
    Observations in the warm-up count as gaps.

    Args:
        pred: Any prediction with a draw axis.
        data: The predicted sites, matched by id.
        n_chain: The number of equally long chains that follow each other along the draw axis.
            By default each chain of `sample_hmc`, or member of an ensemble, is one chain, cut to
            the length of the shortest. Any other prediction is a single chain.
        flat: Put the observations, their replicates and their log likelihoods on one axis,
            `observation`, without the gaps. ArviZ's plots of intervals and of PIT need that.

    Returns:
        The tree, on the host. Global parameters are (chain, draw), site parameters
        (chain, draw, site), outputs (chain, draw, site, obs) and observations (site, obs).
        An array `k` has the further axes `k_dim_0`, `k_dim_1` and so on.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem()
        >>> tree = hvi.to_datatree(hvi.sample_posterior(0, prob))
        >>> means = tree["posterior"].mean(["chain", "draw"])
    """
    import xarray as xr

    if "draw" not in require_prediction(pred).theta_M.dims:
        raise ValueError(
            "A point prediction or summary has no draws to export. Use pred.theta_M.to_xarray()."
        )
    chains = _chains(pred.theta_M, n_chain)
    data, names = None if data is None else sites_of(pred.theta_M, data), _Names()
    groups: dict[str, dict[str, xr.DataArray]] = {}

    def add(group: str, role: str, label: str, array: LabelledArray, axes: dict[str, str]) -> None:
        groups.setdefault(group, {})[names(role, label)] = _variable(array, label, axes, chains)

    for theta in (pred.theta_P, pred.theta_M):
        for label, shape in _shapes(theta.coords["par"].tolist(), dict(pred._arrays)).items():
            draws = _parameter(theta, label, shape)
            own = draws.dims[theta.data.ndim - 1 :]
            add("posterior", "par", label, draws, {dim: names("axis", dim) for dim in own})
    for label, values in pred.population.by_name().items() if pred.population else ():
        add("posterior", "population", label, LabelledArray(values, ("draw",)), {})
    y, y_rep = by_stream(pred.y, data), by_stream(pred.y_rep, data)
    observed = paired(pred, data) if y and data is not None and data.y_o is not None else {}
    if flat and not observed:
        raise ValueError("flat=True keeps what is observed. Pass a prediction and its data.")
    for label, output in y.items():
        axes = _own_axes(output, label, len(y) == 1, names)
        add("predictions", "output", label, output, axes)
        arrays = {"posterior_predictive": y_rep.get(label)}
        if label in observed:
            assert data is not None
            arrays["observed_data"] = y_o = _observed(output, observed[label].y_o)
            arrays["log_likelihood"] = log_likelihood(pred, data, label, output, observed[label])
            axes[FLAT] = names("axis", FLAT if len(y) == 1 else f"{label}_{FLAT}")
            if flat:
                seen = ~np.isnan(on_host(y_o))
                arrays = {k: _flat(a, seen) for k, a in arrays.items() if a is not None}
        for group, array in arrays.items():
            if array is not None:
                add(group, "output", label, array, axes)
    extra = pred.extra if isinstance(pred.extra, Mapping | None) else {EXTRA: pred.extra}
    for label, output in (extra or {}).items():
        add("predictions", "output", label, output, _own_axes(output, label, False, names))
    if isinstance(pred, HMCResult) and pred.info.diverging.size == pred.theta_M.sizes["draw"]:
        for label, stat in _sample_stats(pred.info).items():
            add("sample_stats", "stat", label, stat, {})
    if data is not None and data.xM is not None:
        add("constant_data", "data", "xM", _covariates(data), {})
    attrs = {
        "inference_library": "hvi",
        "inference_library_version": sys.modules["hvi"].__version__,
    }
    return xr.DataTree.from_dict({k: xr.Dataset(v, attrs=attrs) for k, v in groups.items()})


def to_netcdf(
    path: PathLike,
    pred: Prediction,
    data: SiteData | None = None,
    *,
    n_chain: int | None = None,
    flat: bool = False,
) -> None:
    """Write the tree of `to_datatree` to a NetCDF-4 file, which appears only once complete.

    Read it with `xarray.open_datatree`.

    Args:
        path: The file to write. An earlier file there is replaced.
        pred: Any prediction with a draw axis.
        data: The predicted sites, matched by id.
        n_chain: As in `to_datatree`.
        flat: As in `to_datatree`.
    """
    tree, shield = to_datatree(pred, data, n_chain=n_chain, flat=flat), Shield()
    with (
        replacing(Path(path).expanduser()) as partial,
        ShieldedFile(partial, shield) as file,
        shield.call(),
    ):
        tree.to_netcdf(file, engine="h5netcdf")
