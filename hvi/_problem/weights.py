"""What each site's log likelihood of each stream is multiplied by."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np
from jaxtyping import Float

from hvi._problem.assembled import Assembled
from hvi._types import DefaultText

ByStream: TypeAlias = dict[str, Float[np.ndarray, " site"]]
Stored: TypeAlias = Float[np.ndarray, " site"] | ByStream | None  # as a `State` has them

AUTO = DefaultText("auto")
HELD = "held"  # the state's weights count, and no fit derives others; users cannot give it


def is_asked_for(setting: float | str) -> bool:
    """Whether it is an "auto" that the user has given."""
    return setting == "auto" and not isinstance(setting, DefaultText)


def as_stored(weights: Stored, streams: Collection[str]) -> Stored:
    """An array for one stream, and a dict for several. One array serves them all."""
    if weights is None:
        return None
    if not isinstance(weights, Mapping):
        return weights if len(streams) == 1 else dict.fromkeys(streams, weights)
    if set(weights) != set(streams):
        return None
    return next(iter(weights.values())) if len(streams) == 1 else dict(weights)


def weights_in(built: Assembled, setting: float | str) -> ByStream:
    """Those of the fitted sites, under this `likelihood_weight`."""
    assert built.state.site_ids is not None
    weights = built.state.likelihood_weights if isinstance(setting, str) else setting
    if not isinstance(weights, Mapping):
        each = np.broadcast_to(1.0 if weights is None else weights, len(built.state.site_ids))
        return dict.fromkeys(built.model.observations, each)
    return {name: weights[name] for name in built.model.observations}


def is_weighted(built: Assembled, setting: float | str) -> bool:
    """Whether any of them is not 1."""
    if not isinstance(setting, str):
        return setting != 1
    derived = built.state.likelihood_weights is not None
    return derived and any((a != 1).any() for a in weights_in(built, setting).values())


def weights_at(
    built: Assembled, setting: float | str, at: np.ndarray | slice | None, n_site: int
) -> ByStream | None:
    """Those of the fitted sites `at`, or else of as many new ones. None if they are simply 1."""
    if not is_weighted(built, setting):
        return None
    return {
        name: np.broadcast_to(np.median(a) if at is None else a[at], n_site).astype(
            built.model.dtype
        )
        for name, a in weights_in(built, setting).items()
    }
