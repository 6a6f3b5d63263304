"""Which sites a prediction is for, and reading them a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from hvi._data.arrays import as_positions
from hvi._data.batch import Batch, padded, take
from hvi._data.site_data import SiteData
from hvi._errors import listing, require_choice
from hvi._problem.build import check_data
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, runnable
from hvi._types import Indices


class Chunk(NamedTuple):
    """Some selected sites.

    Attributes:
        part: Which of the selection's sites these are.
        data: Those sites as given, in the fit's layout.
        batch: The same with sites last, and the last one repeated as padding.
    """

    part: slice
    data: SiteData
    batch: Batch

    @property
    def n_site(self) -> int:
        """The number of sites, without padding."""
        return self.part.stop - self.part.start


@dataclass(frozen=True)
class Selection:
    """The sites at `positions` in `data`. `fitted` gives their places in the fit, or is None."""

    prob: HybridProblem
    data: SiteData
    positions: Int[np.ndarray, " site"]
    fitted: Int[np.ndarray, " site"] | None

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def site_ids(self) -> np.ndarray:
        return self.data.site_ids[self.positions]

    def chunk(self, start: int, width: int, observed: bool = False) -> Chunk:
        """`width` sites from `start` on, with their observations if `observed`."""
        part = slice(start, min(start + width, len(self)))
        data = self.data.load(self.positions[part])
        if data.xM is None and self.fitted is not None and self.prob.schema.n_covariate:
            known = self.prob.require_data().load(self.fitted[part])
            layout = {k: getattr(known, k) for k in ("xM", "covariates", "categories", "impute")}
            data = data.replace(**layout)
        data = self.prob.schema.match(data)
        index = padded(data.n_site, width)
        number = (self.positions if self.fitted is None else self.fitted)[part][index]
        batch = self.prob.prepare(data, observed).take(index)
        weight = (np.arange(width) < data.n_site).astype(self.prob.model.dtype)
        if self.fitted is not None:
            batch = batch._replace(
                rows={k: take(a, number) for k, a in self.prob.state.rows.items()}
            )
        return Chunk(part, data, batch._replace(number=number.astype(np.uint32), weight=weight))

    def chunks(self, width: int, observed: bool = False) -> Iterator[Chunk]:
        """All sites, in chunks of that width."""
        return (self.chunk(start, width, observed) for start in range(0, len(self), width))


def _match_ids(known: np.ndarray, asked: np.ndarray) -> np.ndarray:
    if (known.dtype.kind in "iuf") != (asked.dtype.kind in "iuf"):
        known, asked = known.astype(str), asked.astype(str)
    order = np.argsort(known)
    at = order[np.minimum(np.searchsorted(known, asked, sorter=order), len(known) - 1)]
    if (absent := asked[known[at] != asked]).size:
        raise ValueError(
            f"The site id(s) {listing(absent.tolist())} were not fitted. Use the ids of "
            'prob.site_ids, or predict these with sites="new".'
        )
    return at


def select(
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    sites: str = "new",
    i_sites: Indices | None = None,
) -> Selection:
    """The fitted sites; or those of `data`, as new ones or matched by id."""
    prob = runnable(prob)
    require_choice("sites", sites, ("new", "fitted"))
    if not (data is None or isinstance(data, SiteData)):
        raise TypeError(f"data must be an hvi.SiteData or None, got {type(data).__name__}.")
    source = prob.require_data() if data is None else data
    positions = as_positions("i_sites", slice(None) if i_sites is None else i_sites, source.n_site)
    if data is None:
        return Selection(prob, source, positions, positions)
    fitted = _match_ids(prob.site_ids, data.site_ids[positions]) if sites == "fitted" else None
    return Selection(prob, data, positions, fitted)


def observed_selection(
    prob: Fit | HybridProblem,
    data: SiteData | None,
    sites: str = "new",
    i_sites: Indices | None = None,
) -> Selection:
    """Like `select`, for sites whose observations will be used."""
    selection = select(prob, data, sites, i_sites)
    prob = selection.prob
    if data is not None and data is not prob.train_data and data is not prob.test_data:
        if data.y_o is None:
            raise ValueError("These data have no observations to compare with. Give them y_o.")
        check_data(prob.built, data, covariates=selection.fitted is None)
    return selection
