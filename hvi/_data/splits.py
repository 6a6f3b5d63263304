"""Holding out sites, groups of sites, or periods."""

import contextlib
import heapq
import itertools
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from hvi._data.arrays import SiteMatrix, group_numbers, refuse_sites, streams_of
from hvi._data.batch import parts
from hvi._data.lazy import LazyRows
from hvi._data.site_data import SiteData
from hvi._data.space import blocks_of, points_of
from hvi._errors import listing, require_count
from hvi._jax.settings import own_settings
from hvi._labelled import Range, ordered
from hvi._types import Key

SiteLabels: TypeAlias = ArrayLike | Mapping[Any, Any] | str  # in order, by id, or a grouping
Periods: TypeAlias = int | str | Sequence[tuple[Any, Any] | slice]
_VALUES_AT_ONCE = 1 << 20


def split_sites(
    data: SiteData,
    test_fraction: float = 0.2,
    *,
    key: Key,
    groups: SiteLabels | None = None,
    block_size: float | None = None,
) -> tuple[SiteData, SiteData]:
    """Split sites at random into training and test sites. Both keep the order of `data`.

    Args:
        data: The sites. Arrays on disk stay there.
        test_fraction: The share of sites to hold out, as nearly as whole groups allow. Neither
            side is ever empty.
        key: An int seed or a JAX key.
        groups: A label for each site; sites with the same label stay together. Either in the
            order of `data`, or by site id: a dict, or a Series with a named index. Or the name
            of one of `data.groups`, where a site that is in no group goes alone.
        block_size: Instead of `groups`, keep together the sites in each square of this size: in
            km for `lat` and `lon`, and otherwise in the units of `data.coords`.

    Returns:
        `(train, test)`, which together hold every site once.

    Examples:
        >>> import hvi, numpy as np
        >>> data = hvi.SiteData(None, {}, np.ones((100, 4)), y_sd=0.1)
        >>> train, test = hvi.split_sites(data, 0.2, key=0)
    """
    if not isinstance(test_fraction, numbers.Real) or not 0 < float(test_fraction) < 1:
        raise ValueError(f"test_fraction must lie between 0 and 1, got {test_fraction!r}.")
    codes = _group_codes(data, groups, block_size, least=2)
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
    periods: Periods | None = None,
    warm_up: int = 0,
    block_size: float | None = None,
) -> list[tuple[SiteData, SiteData]]:
    """Cross-validation folds, in which every site, or every period, is held out exactly once.

    Args:
        data: The sites. Arrays on disk stay there.
        k: The number of folds. Their sizes are as even as whole groups allow.
        key: An int seed or a JAX key.
        groups: As in `split_sites`.
        folds: Instead of `k`, `key` and `groups`, each site's fold, given like `groups`. The
            folds come in the sorted order of their labels.
        periods: Hold out periods instead of sites. A number cuts each stream's rows into so many
            equal, consecutive blocks. A list gives each period as `(first, last)` of the
            `obs_labels`, or else of the positions, as in `LabelledArray.sel`. "last year" is one
            fold: at each site, the calendar year of its last observation.
        warm_up: The number of first rows that belong to no period.
        block_size: As in `split_sites`.

    Returns:
        `(train, test)` for each fold. With `periods` both have all sites and drivers: `test` has
        the period's observations alone, and `train` all others.

    Examples:
        >>> import hvi, numpy as np
        >>> data = hvi.SiteData(None, {}, np.ones((100, 4)), y_sd=0.1)
        >>> for train, test in hvi.k_fold(data, 5, key=0, groups=np.arange(100) // 10):
        ...     assert len(test) == 20
        >>> [(train, test)] = hvi.k_fold(data, periods=[(2, 3)])
        >>> train.y_o[0], test.y_o[0]
        (array([ 1.,  1., nan, nan]), array([nan, nan,  1.,  1.]))
    """
    if periods is not None:
        if any(argument is not None for argument in (k, groups, folds, block_size)):
            raise ValueError(
                "periods holds out times at all sites, while k, groups, block_size and folds hold "
                "out sites. Pass periods alone, or leave it out."
            )
        return _by_period(data, periods_of(periods, require_count("warm_up", warm_up, 0)))
    if folds is not None:
        if groups is not None or block_size is not None:
            other = "block_size" if groups is None else "groups"
            raise ValueError(f"Pass {other} or folds, not both: folds already place every site.")
        if isinstance(folds, str):
            labels = _grouping("folds", folds, data)
            folds = np.array([label or None for label in labels.tolist()], object)
        fold = _codes("folds", folds, data)
        n_fold = int(fold.max()) + 1
        if n_fold < 2 or k not in (None, n_fold):
            raise ValueError(f"folds has {n_fold} distinct label(s), but needs {k or '2 or more'}.")
        k = n_fold
    else:
        k = require_count("k", k, 2)
        codes = _group_codes(data, groups, block_size, least=k)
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


def _group_codes(
    data: SiteData, groups: SiteLabels | None, block_size: float | None, least: int
) -> Int[np.ndarray, " site"]:
    """The same number, counted from 0, for the sites that stay together."""
    unit, remedy = "site" if groups is None else "group", ""
    if block_size is not None:
        if groups is not None:
            raise ValueError("Pass groups or block_size, not both: the blocks are the groups.")
        codes, unit, remedy = _blocks(data, block_size), "block", " Lower block_size."
    elif isinstance(groups, str):
        codes = group_numbers(_grouping("groups", groups, data))
    else:
        codes = np.arange(data.n_site) if groups is None else _codes("groups", groups, data)
    if (n_group := int(codes.max()) + 1) < least:
        raise ValueError(
            f"This split needs at least {least} {unit}s, but the data have {n_group}.{remedy}"
        )
    return codes


def _grouping(argument: str, name: str, data: SiteData) -> np.ndarray:
    if name not in data.groups:
        raise ValueError(
            f"{argument}={name!r} is not among data.groups, which has "
            f"{listing(data.groups) or 'none'}. Give the data that grouping, or pass its labels."
        )
    return data.groups[name]


def _blocks(data: SiteData, size: float) -> Int[np.ndarray, " site"]:
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not 0 < float(size) < np.inf:
        raise ValueError(f"block_size must be a positive length, got {size!r}.")
    if not data.coords:
        raise ValueError("block_size needs coordinates. Read the data with coords=.")
    refuse_sites(
        np.isnan(points_of(data.coords)[:, 0]),
        data.site_ids,
        "block_size needs every site's coordinates, and they are missing",
        "Fill them in, or leave those sites out.",
    )
    return blocks_of(data.coords, float(size))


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


def labels_of(data: SiteData, name: str) -> Any:
    """The labels of a stream's rows, (obs,) or (site, obs), or None."""
    labels = data.obs_labels
    return labels.get(name) if isinstance(labels, Mapping) else labels


def as_dates(labels: np.ndarray) -> np.ndarray | None:
    """Labels that are dates, also as ISO text or as objects."""
    if labels.dtype.kind in "MOU":
        with contextlib.suppress(ValueError, TypeError):
            return labels.astype("M8[us]")
    return None


def with_observations(data: SiteData, fn: Callable[[str, Any], SiteMatrix]) -> SiteData:
    """With `fn(name, y_o)` for each stream. Unlike `replace`, this copies no drivers."""
    y_o = {name: fn(name, y) for name, y in streams_of(data.y_o).items()}
    for y in y_o.values():
        if isinstance(y, np.ndarray):
            y.flags.writeable = False
    changed = object.__new__(SiteData)
    vars(changed).update(vars(data), y_o=y_o if isinstance(data.y_o, dict) else y_o.popitem()[1])
    return changed


@dataclass(frozen=True)
class Period(ABC):
    """Rows after the warm-up that one fold holds out."""

    warm_up: int

    def rows(
        self, data: SiteData, name: str, sites: slice = slice(None)
    ) -> Bool[np.ndarray, "*site obs"]:
        """Which rows of a stream it holds, at those sites."""
        after = self.after_warm_up(streams_of(data.y_o)[name].shape[1])
        return after & self._among(after, data, name, sites)

    def after_warm_up(self, n_row: int) -> Bool[np.ndarray, " obs"]:
        return np.arange(n_row) >= self.warm_up

    @abstractmethod
    def _among(
        self, after: Bool[np.ndarray, " obs"], data: SiteData, name: str, sites: slice
    ) -> Bool[np.ndarray, "*site obs"]: ...

    def overlaps(self, other: Any, data: SiteData) -> bool:
        """Whether it shares a time with another period of its list."""
        return False


@dataclass(frozen=True)
class _Block(Period):
    number: int
    count: int

    def _among(
        self, after: Bool[np.ndarray, " obs"], data: SiteData, name: str, sites: slice
    ) -> Bool[np.ndarray, " obs"]:
        return (np.cumsum(after) - 1) * self.count // max(after.sum(), 1) == self.number

    def __str__(self) -> str:
        return f"block {self.number + 1} of {self.count}"


@dataclass(frozen=True)
class _Span(Period):
    first: Any
    last: Any

    def _range(self, data: SiteData, name: str, sites: slice) -> tuple[Range, np.ndarray]:
        """What its ends mean for a stream, and the labels to compare them with."""
        labels = labels_of(data, name)
        if labels is None:
            labels = np.arange(streams_of(data.y_o)[name].shape[1])
        if (times := ordered(_read(labels, sites) if labels.ndim > 1 else labels)) is None:
            raise TypeError(
                f"The obs_labels of {name!r} are neither numbers nor dates, so they have no "
                "range. Give such labels, or a number of periods."
            )
        try:
            return Range.among(times.dtype, self.first, self.last), times
        except TypeError as error:
            raise TypeError(
                f"The period {self} does not suit the rows of {name!r}. {error}"
            ) from None

    def _among(
        self, after: Bool[np.ndarray, " obs"], data: SiteData, name: str, sites: slice
    ) -> Bool[np.ndarray, "*site obs"]:
        span, times = self._range(data, name, sites)
        return span.holds(times)

    def overlaps(self, other: "_Span", data: SiteData) -> bool:
        name = next(iter(streams_of(data.y_o)))
        return Range.overlaps(*(one._range(data, name, slice(1))[0] for one in (self, other)))

    def __str__(self) -> str:
        return f"({self.first}, {self.last})"


@dataclass(frozen=True)
class _LastYear(Period):
    """At each site, the calendar year of its last observation in any stream with dates."""

    def _years(
        self, data: SiteData, name: str, sites: slice
    ) -> Float[np.ndarray, "*site obs"] | None:
        labels = labels_of(data, name)
        if labels is None:
            return None
        dates = as_dates(_read(labels, sites) if labels.ndim > 1 else labels)
        return (
            None
            if dates is None
            else np.where(np.isnat(dates), np.nan, dates.astype("M8[Y]").astype(int))
        )

    def _among(
        self, after: Bool[np.ndarray, " obs"], data: SiteData, name: str, sites: slice
    ) -> Bool[np.ndarray, "*site obs"]:
        years = {other: self._years(data, other, sites) for other in streams_of(data.y_o)}
        lasts = [
            np.fmax.reduce(np.where(np.isnan(_read(y_o, sites)), np.nan, own), axis=1)
            for y_o, own in zip(streams_of(data.y_o).values(), years.values(), strict=True)
            if own is not None
        ]
        if not lasts:
            raise ValueError(
                'periods="last year" needs dates, and these observations have none. Give the data '
                "dates as obs_labels, or list the periods."
            )
        own = years[name]
        return np.zeros_like(after) if own is None else own == np.fmax.reduce(lasts)[:, None]

    def __str__(self) -> str:
        return "of each site's last year"


def ends_of(what: str, period: Any) -> tuple[Any, Any]:
    """A period's first and last label, from a pair or a slice."""
    if isinstance(period, slice) and period.step is None:
        return period.start, period.stop
    if not isinstance(period, tuple | list | np.ndarray) or np.shape(period) != (2,):
        raise ValueError(
            f'{what} must be a pair (first, last), such as ("2010", "2012-06"), got {period!r}.'
        )
    return period[0], period[1]


def periods_of(periods: Periods, warm_up: int) -> list[Period]:
    """What users give as `periods`."""
    if isinstance(periods, numbers.Number):
        count = require_count("periods", periods, 2)
        return [_Block(warm_up, number, count) for number in range(count)]
    if isinstance(periods, str) and periods == "last year":
        return [_LastYear(warm_up)]
    listed = (
        list(periods) if isinstance(periods, Collection) and not isinstance(periods, str) else []
    )
    if not listed:
        raise ValueError(
            f'periods must be a number, a list of (first, last) or "last year", got {periods!r}.'
        )
    return [_Span(warm_up, *ends_of("Each entry in the list of periods", one)) for one in listed]


def _read(array: SiteMatrix, sites: slice) -> np.ndarray:
    if isinstance(array, LazyRows):
        return array.read(np.arange(*sites.indices(array.shape[0])))
    return np.asarray(array[sites])


@dataclass(frozen=True, eq=False)
class _Side:
    """A stream's observations inside a period, or outside it, read a few sites at a time."""

    data: SiteData
    name: str
    period: Period
    inside: bool

    @property
    def _y_o(self) -> SiteMatrix:
        return streams_of(self.data.y_o)[self.name]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._y_o.shape

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(self._y_o.dtype, np.nan)

    def __getitem__(self, sites: slice) -> Float[np.ndarray, "site obs"]:
        kept = self.period.rows(self.data, self.name, sites) == self.inside
        return np.where(kept, _read(self._y_o, sites), np.nan)

    def array(self) -> SiteMatrix:
        """In memory or on disk, like the whole stream."""
        return LazyRows(self) if isinstance(self._y_o, LazyRows) else self[:]

    def is_observed(self) -> bool:
        """Whether it has a value after the warm-up."""
        n_site, n_row = self.shape
        after = self.period.after_warm_up(n_row)
        some = parts(n_site, max(_VALUES_AT_ONCE // max(n_row, 1), 1))
        return any(not np.isnan(self[sites][:, after]).all() for sites in some)


def _by_period(data: SiteData, periods: list[Period]) -> list[tuple[SiteData, SiteData]]:
    if data.y_o is None:
        raise ValueError("These data have no observations to hold out. Give them y_o.")
    for one, other in itertools.combinations(periods, 2):
        if one.overlaps(other, data):
            raise ValueError(
                f"The periods {one} and {other} overlap, so some observations would be scored "
                "twice. Both ends are included: end each period before the next begins."
            )

    def side(period: Period, inside: bool) -> SiteData:
        sides = {name: _Side(data, name, period, inside) for name in streams_of(data.y_o)}
        if not any(one.is_observed() for one in sides.values()):
            after = f" after the warm-up of {period.warm_up:,} rows" if period.warm_up else ""
            where, use = ("in", "score") if inside else ("outside", "fit")
            raise ValueError(
                f"There are no observations{after} {where} the period {period}, so its fold has "
                f"nothing to {use}. Choose other periods."
            )
        return with_observations(data, lambda name, _: sides[name].array())

    return [(side(period, False), side(period, True)) for period in periods]
