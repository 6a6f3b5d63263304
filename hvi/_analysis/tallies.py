"""The sums behind the scores, collected a few sites at a time: pooled, or for each site."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from hvi._analysis.pairing import Paired
from hvi._analysis.scorecards import Scores, SiteScores, StreamScores
from hvi._data.arrays import Ids
from hvi._data.batch import parts
from hvi._devices.threads import on_cores
from hvi._errors import NonFiniteWarning, listing, require_choice, warn
from hvi._labelled import LabelledArray

_DRAWS_AT_ONCE = 1 << 16  # so many stay in a CPU's cache, also in float64
_NO_NOISE = (
    "CRPS, coverage and width need replicated observations: a posterior fit, a likelihood that "
    "can draw them, and noise=True."
)
_NO_DRAWS = "The CRPS needs draws, which a summary lacks. Use hvi.score or hvi.predict_hvi."

BySite: TypeAlias = Float[np.ndarray, " site"]


class Sums(NamedTuple):
    """Of each site's values. Squares and products are about the site's means, `y_o` and `y`.

    `lossy` counts the values that are scored without some of their draws.
    """

    n: Int[np.ndarray, " site"]
    y_o: BySite
    y: BySite
    squares_o: BySite
    squares: BySite
    products: BySite
    unpredicted: Int[np.ndarray, " site"]
    errors: BySite
    squared_errors: BySite
    crps: BySite
    hits: BySite
    widths: BySite
    lossy: Int[np.ndarray, " site"]

    @classmethod
    def of(cls, stream: Paired, level: float) -> Sums:
        """Those of some sites. The draws are sorted once, and only where they are scored."""
        mean, usable = stream.predicted()
        y_o, y = (np.where(usable, a, 0) for a in (stream.y_o, mean))
        site, row = np.nonzero(usable)
        each = np.full((3, len(site)), np.nan)
        if stream.y_rep is not None:
            for part in parts(len(site), max(_DRAWS_AT_ONCE // len(stream.y_rep), 1)):
                observed, draws = y_o[site[part], row[part]], stream.y_rep[:, site[part], row[part]]
                crps, (low, high) = stream.spread.scored(draws, observed, level)
                hit = np.where(np.isnan(low), np.nan, (low <= observed) & (observed <= high))
                each[:, part] = crps, hit, high - low
        unpredicted = np.sum(~np.isnan(stream.y_o) & ~usable, axis=1)
        errors = [np.sum(y - y_o, axis=1), np.sum((y - y_o) ** 2, axis=1)]
        of_draws = [np.bincount(site, values, len(y)) for values in each]
        fullest = stream.y if stream.y_rep is None else stream.y_rep
        lossy = np.sum(usable & (stream.spread.n_lost(fullest) > 0), axis=1)
        return cls._make([*_moments(usable, y_o, y), unpredicted, *errors, *of_draws, lossy])

    @classmethod
    def joined(cls, pieces: Sequence[Sums]) -> Sums:
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    def pooled(self) -> Sums:
        """As if all values were one site's."""
        n, y_o, y, *between = _moments(self.n[None], self.y_o[None], self.y[None])
        within, rest = np.sum(self[3:6], axis=1, keepdims=True), self[6:]
        return Sums(n, y_o, y, *(within + between), *(a.sum(keepdims=True) for a in rest))

    def scores(self) -> dict[str, BySite]:
        """Each score, or NaN where it has no meaning."""
        n, squares_o, y_o = (
            np.where(a == 0, np.nan, a) for a in (self.n, self.squares_o, self.y_o)
        )
        alpha = np.sqrt(self.squares / squares_o)
        r = self.products / squares_o / np.where(alpha == 0, 1, alpha)
        return {
            "n": self.n,
            "rmse": np.sqrt(self.squared_errors / n),
            "bias": self.errors / n,
            "nse": 1 - self.squared_errors / squares_o,
            "kge": 1 - np.sqrt((r - 1) ** 2 + (alpha - 1) ** 2 + (self.y / y_o - 1) ** 2),
            "crps": self.crps / n,
            "coverage": self.hits / n,
            "width": self.widths / n,
            "unpredicted": self.unpredicted,
        }


def _moments(
    counts: Int[np.ndarray, "site value"],
    y_o: Float[np.ndarray, "site value"],
    y: Float[np.ndarray, "site value"],
) -> list[BySite]:
    """The first six of `Sums`, where each value occurs `counts` times."""
    n, both = counts.sum(axis=1), np.stack([y_o, y])
    # Taken from one of the values, so that equal values have exactly no variance.
    some = np.max(both, axis=2, where=counts > 0, initial=-np.inf)
    some = np.where(n > 0, some, 0)
    means = some + np.sum(counts * (both - some[..., None]), axis=2) / np.maximum(n, 1)
    off_o, off = both - means[..., None]
    return [n, *means, *(np.sum(counts * a, axis=1) for a in (off_o**2, off**2, off_o * off))]


class Tally(ABC):
    """Takes the sites in order, and then gives their scores."""

    def __init__(self, level: float) -> None:
        self.level = level
        self._sums: dict[str, list[Sums]] = {}
        self._lacks: dict[str, str] = {}

    def add(self, name: str, pieces: Sequence[Paired]) -> None:
        """The next sites of a stream, in pieces that the cores share out."""
        sums = on_cores(lambda piece: Sums.of(piece, self.level), pieces)
        self._sums.setdefault(name, []).extend(sums)
        stream = pieces[-1]
        lacks = stream.spread.lacks(self.level) if stream.y_rep is not None else ""
        self._lacks[name] = lacks or _NO_NOISE

    def scores(self, ids: Ids) -> Scores:
        sums = {name: Sums.joined(pieces) for name, pieces in self._sums.items()}
        if left := sum(int(one.unpredicted.sum()) for one in sums.values()):
            warn(
                f"{left:,} observed value(s) have predictions that are not finite, and are left "
                "out of the scores. Check the drivers there, and the model at extreme parameters.",
                NonFiniteWarning,
            )
        if lossy := sum(int(one.lossy.sum()) for one in sums.values()):
            warn(
                f"At {lossy:,} observed value(s) some draws are not finite, and the scores rest on "
                "the others. Check the model at extreme parameters.",
                NonFiniteWarning,
            )
        scores = {name: one.scores() for name, one in sums.items()}
        return self._result(scores, ids, tuple(dict.fromkeys(self._notes(sums))))

    def _notes(self, sums: dict[str, Sums]) -> Iterator[str]:
        for name, one in sums.items():
            if not one.n.any() and not one.unpredicted.any():
                yield f"No value of {name!r} is observed on a predicted row after any warm-up."
            elif np.isnan(one.widths).any():
                yield self._lacks[name]
            elif np.isnan(one.crps).any():
                yield _NO_DRAWS

    @abstractmethod
    def _result(
        self, scores: dict[str, dict[str, BySite]], ids: Ids, notes: tuple[str, ...]
    ) -> Scores: ...


class Pooled(Tally):
    """Scores all values together, in memory that does not grow."""

    def add(self, name: str, pieces: Sequence[Paired]) -> None:
        super().add(name, pieces)
        self._sums[name] = [Sums.joined(self._sums[name]).pooled()]

    def _result(
        self, scores: dict[str, dict[str, BySite]], ids: Ids, notes: tuple[str, ...]
    ) -> Scores:
        streams = {
            name: StreamScores(**{k: a.item() for k, a in each.items()})
            for name, each in scores.items()
        }
        return Scores(streams, self.level, _notes=notes)


class EachSite(Tally):
    """Scores each site on its own."""

    def _result(
        self, scores: dict[str, dict[str, BySite]], ids: Ids, notes: tuple[str, ...]
    ) -> Scores:
        streams = {}
        for name, each in scores.items():
            labelled = {k: LabelledArray(a, ("site",), {"site": ids}) for k, a in each.items()}
            streams[name] = StreamScores(**labelled)
            if len(without := ids[np.isnan(each["nse"])]) and each["n"].any():
                notes += (
                    f"The site(s) {listing(without.tolist(), 5)} have no NSE or KGE of {name!r}, "
                    "as no two of their scored values differ. The quantiles leave them out.",
                )
        return SiteScores(streams, self.level, _notes=notes)


def tally_for(by: str | None, level: float) -> Tally:
    """An empty tally for the argument `by`."""
    kinds = {None: Pooled, "site": EachSite}
    require_choice("by", by, tuple(kinds))
    return kinds[by](level)
