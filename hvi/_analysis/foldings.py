"""What a cross-validation holds out, sites or periods, and joining the folds' predictions."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from hvi._analysis.pairing import on_host, site_ids
from hvi._data.arrays import streams_of
from hvi._data.site_data import SiteData
from hvi._data.splits import Periods, labels_of, periods_of, with_observations
from hvi._labelled import LabelledArray, on_raster
from hvi._problem.results import Prediction

Splits = Sequence[tuple[SiteData, SiteData]]


class HeldOut(NamedTuple):
    """The finished folds together: their prediction, who held what out, and what to score."""

    prediction: Prediction
    fold: LabelledArray | dict[str, LabelledArray]
    data: SiteData


class Folding(ABC):
    """The `(train, test)` of each fold, and how their predictions become one.

    Attributes:
        unit: What is held out.
        copies: How many whole predictions are in memory while they are joined.
    """

    unit: str
    copies: int

    def __init__(self, data: SiteData, splits: Splits) -> None:
        self.data, self.splits = data, splits

    @abstractmethod
    def new_sites(self, k: int) -> SiteData | None:
        """The sites that fold `k` predicts, or None for those that it fitted."""

    def kept(self, k: int, pred: Prediction) -> Prediction:
        """What `joined` needs of fold `k`'s prediction."""
        return pred

    @abstractmethod
    def joined(self, parts: list[Prediction]) -> HeldOut:
        """From what was kept of the first folds."""


def _by_fold(arrays: Sequence[LabelledArray]) -> LabelledArray:
    """With an axis "fold" after any draws."""
    first, at = arrays[0], int("draw" in arrays[0].dims)
    dims = (*first.dims[:at], "fold", *first.dims[at:])
    stacked = np.stack([on_host(a) for a in arrays], axis=at)
    return LabelledArray(stacked, dims, first.coords, first.extra_coords)


def _in_order(arrays: tuple[LabelledArray, ...], fold: Int[np.ndarray, " site"]) -> LabelledArray:
    """Join the folds' arrays along the sites, each site at its place in the data."""

    def joined(parts: list[np.ndarray], dims: tuple[str, ...]) -> np.ndarray:
        if "site" not in dims:
            return parts[0]
        axis = dims.index("site")
        shape = (*parts[0].shape[:axis], len(fold), *parts[0].shape[axis + 1 :])
        whole = np.empty(shape, parts[0].dtype)
        for k, part in enumerate(parts):
            whole[(slice(None),) * axis + (fold == k,)] = part
        return whole

    first = arrays[0]
    return LabelledArray(
        joined([on_host(a) for a in arrays], first.dims),
        first.dims,
        {dim: joined([a.coords[dim] for a in arrays], (dim,)) for dim in first.coords},
        {
            name: (dims, joined([a.extra_coords[name][1] for a in arrays], dims))
            for name, (dims, _) in first.extra_coords.items()
        },
    )


class SiteFolds(Folding):
    """Each fold predicts sites that its fit never saw."""

    unit, copies = "sites", 2

    def new_sites(self, k: int) -> SiteData:
        return self.splits[k][1]

    def joined(self, parts: list[Prediction]) -> HeldOut:
        ids, fold = self.data.site_ids, np.full(self.data.n_site, -1)
        for k, part in enumerate(parts):
            fold[np.isin(ids, site_ids(part.theta_M))] = k
        ids, fold = ids[fold >= 0], fold[fold >= 0]
        by_site = jax.tree.map(
            lambda *arrays: _in_order(arrays, fold),
            *({"theta_M": p.theta_M, "y": p.y, "y_rep": p.y_rep} for p in parts),
            is_leaf=lambda node: isinstance(node, LabelledArray),
        )
        theta_P = _by_fold([p.theta_P for p in parts])
        prediction = Prediction(
            theta_P=theta_P, warm_up=parts[0].warm_up, _arrays=parts[0]._arrays, **by_site
        )
        folds = LabelledArray(fold, ("site",), {"site": ids}, on_raster(self.data.raster))
        return HeldOut(prediction, folds, self.data)


class PeriodFolds(Folding):
    """Each fold predicts rows whose observations its fit never saw, at the fitted sites."""

    unit, copies = "periods", 3

    def __init__(self, data: SiteData, splits: Splits, periods: Periods, warm_up: int) -> None:
        super().__init__(data, splits)
        each = periods_of(periods, warm_up)
        # By stream, each row's fold or -1, as (obs,) or (site, obs).
        self._folds = {
            name: sum(((k + 1) * period.rows(data, name) for k, period in enumerate(each)), -1)
            for name in streams_of(data.y_o)
        }

    def new_sites(self, k: int) -> None:
        return None

    def _fold(self, name: str, output: LabelledArray) -> Int[np.ndarray, "site obs"] | None:
        """An output that is not observed follows the first stream of its length, if any."""
        shape = self.data.n_site, output.sizes.get("obs", 1)
        if name in self._folds:
            return np.broadcast_to(self._folds[name], shape)
        folds = (a for a in self._folds.values() if np.shape(a)[-1] == shape[1])
        fold = next(folds, None) if output.dims[-1] == "obs" else None
        return None if fold is None else np.broadcast_to(fold, shape)

    def _outputs(self, fn: Callable[..., LabelledArray], *preds: Prediction) -> dict[str, Any]:
        """`y` and `y_rep`, from `fn(name, *arrays)` for each of their outputs."""

        def each(*outputs: LabelledArray | Mapping[str, LabelledArray] | None) -> Any:
            if isinstance(first := outputs[0], Mapping):
                return {name: fn(name, *(streams_of(y)[name] for y in outputs)) for name in first}
            return None if first is None else fn(next(iter(self._folds)), *outputs)

        return {"y": each(*(p.y for p in preds)), "y_rep": each(*(p.y_rep for p in preds))}

    def kept(self, k: int, pred: Prediction) -> Prediction:
        """The first fold stays whole, for its labels and its warm-up."""

        def own_rows(name: str, output: LabelledArray) -> LabelledArray:
            if not k or "obs" not in output.dims or (fold := self._fold(name, output)) is None:
                return output
            return output.isel(obs=(fold == k).any(axis=0))

        return dataclasses.replace(pred, **self._outputs(own_rows, pred))

    def joined(self, parts: list[Prediction]) -> HeldOut:
        def by_row(name: str, first: LabelledArray, *later: LabelledArray) -> LabelledArray:
            if (fold := self._fold(name, first)) is None:
                return _by_fold([first, *later])
            as_rows = np.s_[...] if "obs" in first.dims else np.s_[..., None]
            warm = np.arange(fold.shape[1]) < parts[0].warm_up
            whole = np.where((fold == 0) | warm, on_host(first)[as_rows], np.nan)
            for k, part in enumerate(later, 1):
                if (own := fold == k).any():
                    whole[..., own] = on_host(part)[as_rows][..., own[:, own.any(axis=0)]]
            whole = whole.reshape(first.shape)
            return LabelledArray(whole, first.dims, first.coords, first.extra_coords)

        prediction = Prediction(
            theta_P=_by_fold([p.theta_P for p in parts]),
            theta_M=_by_fold([p.theta_M for p in parts]),
            warm_up=parts[0].warm_up,
            _arrays=parts[0]._arrays,
            **self._outputs(by_row, *parts),
        )
        done = {name: np.where(np.less(a, len(parts)), a, -1) for name, a in self._folds.items()}
        data = self.data.load() if self.data.on_disk else self.data
        data = with_observations(data, lambda name, y_o: np.where(done[name] < 0, np.nan, y_o))
        fold = {name: self._labelled(a, labels_of(data, name)) for name, a in done.items()}
        lone = not isinstance(data.y_o, Mapping)
        return HeldOut(prediction, next(iter(fold.values())) if lone else fold, data)

    def _labelled(
        self, fold: Int[np.ndarray, "*site obs"], labels: np.ndarray | None
    ) -> LabelledArray:
        rows = {"obs": labels} if labels is not None and labels.ndim == 1 else {}
        if fold.ndim == 1 and (labels is None or rows):
            return LabelledArray(fold, ("obs",), rows)
        dims, sites = ("site", "obs"), {"site": self.data.site_ids}
        if labels is None or rows:
            return LabelledArray(fold, dims, sites | rows)
        fold = np.broadcast_to(fold, labels.shape)
        return LabelledArray(fold, dims, sites, {"obs_label": (dims, labels)})
