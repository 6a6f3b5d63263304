"""What each site counts in a total, and which of several totals it belongs to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from hvi._data.arrays import Ids, lookup, one_per_site
from hvi._data.schema import covariate_blocks, without_series
from hvi._data.site_data import SiteData
from hvi._errors import listing
from hvi._predict.selection import Selection

Weights: TypeAlias = str | Mapping[Any, float] | ArrayLike | None


class Levels(NamedTuple):
    """The totals that sites are sorted into: their labels, and the position of each site's."""

    labels: Shaped[np.ndarray, " level"]
    of_sites: Int[np.ndarray, " site"]


def described(selection: Selection) -> list[tuple[SiteData, Int[np.ndarray, " site"]]]:
    """The data that describe these sites, and their places there. Fitted sites have two."""
    sources = [(selection.data, selection.positions)]
    if selection.fitted is not None and selection.prob.train_data is not None:
        sources.append((selection.prob.train_data, selection.fitted))
    return sources


def levels_of(by: str | None, selection: Selection) -> Levels:
    """What users give as `by`. None puts all sites into one level."""
    if by is None:
        return Levels(np.zeros(1, int), np.zeros(len(selection), int))
    if not isinstance(by, str):
        raise TypeError(
            f'by must be "site" or the name of a group, got {type(by).__name__}. Give the data '
            'labels with data.replace(groups={"region": labels}), and pass by="region".'
        )
    if by == "site":
        return Levels(selection.site_ids, np.arange(len(selection)))
    for data, positions in described(selection):
        if by in data.groups:
            return Levels(*np.unique(data.groups[by][positions], return_inverse=True))
    known = dict.fromkeys(name for data, _ in described(selection) for name in data.groups)
    raise ValueError(
        f"by={by!r} is no group of the data. Choose from {listing(['site', *known])}, or add it "
        f"with data.replace(groups={{{by!r}: labels}})."
    )


def _constants(data: SiteData) -> list[str]:
    """The drivers that have one value a site."""
    return [name for name, a in data.xP.items() if a.ndim == 1]


def _column(name: str, data: SiteData) -> Float[np.ndarray, " site"] | None:
    """A driver with one value a site, or else a covariate as it was given."""
    if name in _constants(data):
        driver = without_series(data, {name: data.xP[name]}).load().xP[name]
        return np.broadcast_to(driver, data.n_site)
    if name in (data.covariates or ()):
        column = list(data.covariates or ()).index(name)
        return np.concatenate([block.xM[:, column].copy() for _, block in covariate_blocks(data)])
    return None


def _by_name(name: str, selections: list[Selection]) -> Float[np.ndarray, " site"]:
    sources = [source for selection in selections for source in described(selection)]
    for data, positions in sources:
        column = _column(name, data)
        if column is not None:
            return column[positions]
    known = [own for data, _ in sources for own in (*_constants(data), *(data.covariates or ()))]
    raise ValueError(
        f"weights={name!r} is neither a covariate nor a driver with one value a site. The data "
        f"have {listing(dict.fromkeys(known), 30) or 'none'}. Name one, or pass an array."
    )


def _labelled(weights: Any) -> tuple[Ids, ArrayLike] | None:
    """The ids and the values of a dict, a pandas Series, or a labelled array with one axis."""
    if isinstance(weights, Mapping):
        return np.array(list(weights)), list(weights.values())
    dims: tuple[str, ...] = getattr(weights, "dims", ())
    if len(dims) == 1 and dims[0] in weights.coords:
        return np.asarray(weights.coords[dims[0]]), weights
    if hasattr(weights, "iloc") and weights.ndim == 1:
        return np.array(weights.index.tolist()), weights
    return None


def _numbers(values: ArrayLike) -> Float[np.ndarray, "..."]:
    try:
        return np.array(np.ma.filled(np.ma.asarray(values, float), np.nan))
    except (TypeError, ValueError) as error:
        raise TypeError(
            "weights must be numbers: one for each site, a dict or Series of them by site id, or "
            "the name of a covariate or driver."
        ) from error


def _by_id(known: Ids, values: ArrayLike, ids: Ids) -> Float[np.ndarray, " site"]:
    distinct, counts = np.unique(known, return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"weights repeat the site id(s) {listing(distinct[counts > 1].tolist())}. Give each "
            "site one weight."
        )
    if not len(known):
        raise ValueError("weights are empty. Give each site's id a weight.")
    at, found = lookup(known, ids)
    if not found.all():
        raise ValueError(
            f"weights are matched by site id, and lack {listing(ids[~found].tolist())}. Give each "
            "a weight, 0 to leave it out. If they are in the sites' order, pass a plain array."
        )
    return one_per_site("weights", _numbers(values), len(known))[at]


def weights_of(weights: Weights, selections: list[Selection]) -> Float[np.ndarray, " site"]:
    """What users give as `weights`. A name is read from the first of `selections` that has it."""
    ids = selections[0].site_ids
    labelled = _labelled(weights)
    if weights is None:
        found = np.ones(len(ids))
    elif isinstance(weights, str):
        found = _numbers(_by_name(weights, selections))
    elif labelled is not None:
        found = _by_id(*labelled, ids)
    else:
        assert not isinstance(weights, Mapping)
        found = _numbers(weights)
        found = one_per_site("weights", found if found.ndim else found.repeat(len(ids)), len(ids))
    if not np.isfinite(found).all():
        raise ValueError(
            f"weights are missing or infinite at the site(s) "
            f"{listing(ids[~np.isfinite(found)].tolist())}. Give each a number, 0 to leave it out."
        )
    if not found.any():
        raise ValueError("weights are 0 at every site, so there is nothing to sum. Check them.")
    return found
