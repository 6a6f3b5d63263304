"""Holding out sites, or groups of sites."""

import heapq
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from hvi._data.site_data import SiteData
from hvi._errors import listing, require_count
from hvi._jax.settings import own_settings
from hvi._types import Key

SiteLabels: TypeAlias = ArrayLike | Mapping[Any, Any]  # in the order of the sites, or by id


def split_sites(
    data: SiteData, test_fraction: float = 0.2, *, key: Key, groups: SiteLabels | None = None
) -> tuple[SiteData, SiteData]:
    """Split sites at random into training and test sites. Both keep the order of `data`.

    Args:
        data: The sites. Arrays on disk stay there.
        test_fraction: The share of sites to hold out, as nearly as whole groups allow. Neither
            side is ever empty.
        key: An int seed or a JAX key.
        groups: A label for each site; sites with the same label stay together. Either in the
            order of `data`, or by site id: a dict, or a Series with a named index.

    Returns:
        `(train, test)`, which together hold every site once.

    Examples:
        >>> import hvi, numpy as np
        >>> data = hvi.SiteData(None, {}, np.ones((100, 4)), y_sd=0.1)
        >>> train, test = hvi.split_sites(data, 0.2, key=0)
    """
    if not isinstance(test_fraction, numbers.Real) or not 0 < float(test_fraction) < 1:
        raise ValueError(f"test_fraction must lie between 0 and 1, got {test_fraction!r}.")
    codes = _group_codes(data, groups, least=2)
    sizes = np.bincount(codes)
    order = _generator(key).permutation(len(sizes))
    taken = np.abs(np.cumsum(sizes[order])[:-1] - test_fraction * data.n_site).argmin() + 1
    test = np.isin(codes, order[:taken])
    return data.subset(~test), data.subset(test)


def k_fold(
    data: SiteData,
    k: int | None = None,
    *,
    key: Key | None = None,
    groups: SiteLabels | None = None,
    folds: SiteLabels | None = None,
) -> list[tuple[SiteData, SiteData]]:
    """Cross-validation folds, in which every site is held out exactly once.

    Args:
        data: The sites. Arrays on disk stay there.
        k: The number of folds. Their sizes are as even as whole groups allow.
        key: An int seed or a JAX key.
        groups: As in `split_sites`.
        folds: Instead of `k`, `key` and `groups`, each site's fold, given like `groups`. The
            folds come in the sorted order of their labels.

    Returns:
        `(train, test)` for each fold.

    Examples:
        >>> import hvi, numpy as np
        >>> data = hvi.SiteData(None, {}, np.ones((100, 4)), y_sd=0.1)
        >>> for train, test in hvi.k_fold(data, 5, key=0, groups=np.arange(100) // 10):
        ...     assert len(test) == 20
    """
    if folds is not None:
        if groups is not None:
            raise ValueError("Pass groups or folds, not both: folds already place every site.")
        fold = _codes("folds", folds, data)
        n_fold = int(fold.max()) + 1
        if n_fold < 2 or k not in (None, n_fold):
            raise ValueError(f"folds has {n_fold} distinct label(s), but needs {k or '2 or more'}.")
        k = n_fold
    else:
        k = require_count("k", k, 2)
        codes = _group_codes(data, groups, least=k)
        fold = _deal(np.bincount(codes), k, _generator(key))[codes]
    return [(data.subset(fold != i), data.subset(fold == i)) for i in range(k)]


def _deal(
    sizes: Int[np.ndarray, " group"], k: int, generator: np.random.Generator
) -> Int[np.ndarray, " group"]:
    """Each group's fold: largest groups first, each to the fold with the fewest sites."""
    order = generator.permutation(len(sizes))
    if (sizes == sizes[0]).all():
        return order % k
    fold, loads = np.empty(len(sizes), int), [(0, i) for i in range(k)]
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        load, fold[group] = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[group]), loads[0][1]))
    return fold


@own_settings()
def _generator(key: Key | None) -> np.random.Generator:
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        key = jax.random.key(int(key), impl="threefry2x32")
    try:
        seed = np.asarray(jax.random.key_data(key))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        seed = np.zeros(())
    if seed.ndim != 1:
        raise TypeError(f"key must be an int seed or one JAX key, got {key!r}.")
    return np.random.default_rng(seed)


def _group_codes(data: SiteData, groups: SiteLabels | None, least: int) -> Int[np.ndarray, " site"]:
    codes = np.arange(data.n_site) if groups is None else _codes("groups", groups, data)
    if (n_group := int(codes.max()) + 1) < least:
        unit = "site" if groups is None else "group"
        raise ValueError(f"This split needs at least {least} {unit}s, but the data have {n_group}.")
    return codes


def _codes(name: str, labels: SiteLabels, data: SiteData) -> Int[np.ndarray, " site"]:
    """Each site's label, as its rank among the distinct labels."""
    import pandas as pd

    ids = data.site_ids
    if isinstance(labels, Mapping) or (isinstance(labels, pd.Series) and labels.index.name):
        by_id: dict[str, Any] = {}
        for site, label in labels.items():
            if not pd.isna(label) and by_id.setdefault(str(site), label) != label:
                raise ValueError(f"{name} gives site {site!r} two labels. Keep one.")
        labels = np.array([by_id.get(str(site)) for site in ids.tolist()], object)
    values = np.asarray(labels, dtype=object if isinstance(labels, list | tuple) else None)
    if values.shape != ids.shape:
        raise ValueError(
            f"{name} must hold one label for each of the {len(ids)} sites, but has shape "
            f"{values.shape}. Pass labels in the order of data.site_ids, or a dict by site id."
        )
    codes = np.asarray(pd.factorize(values, sort=True)[0])
    if (codes < 0).any():
        raise ValueError(f"{name} has no label for site(s) {listing(ids[codes < 0].tolist())}.")
    return codes
