"""Which sites a prediction is for, and reading them a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from hvi._data.arrays import as_positions
from hvi._data.batch import Sites, sites_last
from hvi._data.site_data import SiteData
from hvi._errors import listing, require_choice
from hvi._problem.build import require_dtype
from hvi._problem.model import Given
from hvi._problem.problem import HybridProblem


class Chunk(NamedTuple):
    """Some selected sites. Arrays have sites last, and repeat the last site as padding.

    Attributes:
        part: Which of the selection's sites these are.
        data: Those sites as given, in the fit's layout and without padding.
        number: The number under which each site's noise is drawn.
        rows: The sites' own fitted values, or None at new sites.
    """

    part: slice
    data: SiteData
    number: np.ndarray
    xM: np.ndarray
    rows: dict[str, np.ndarray] | None
    sites: Sites
    given: Given

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of sites, without padding."""
        return self.part.stop - self.part.start


@dataclass(frozen=True)
class Selection:
    """The sites at `positions` in `data`. `fitted` gives their places in the fit, or is None."""

    prob: HybridProblem
    data: SiteData
    positions: np.ndarray
    fitted: np.ndarray | None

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
        ready = self.prob.prepare(data, observed)
        padded = np.minimum(np.arange(width), data.n_site - 1)
        number = (self.positions if self.fitted is None else self.fitted)[part][padded]
        rows = (
            None if self.fitted is None else {k: a[number] for k, a in self.prob.state.rows.items()}
        )
        xM, sites = jax.tree.map(lambda a: a[padded], (ready.xM, ready.sites))
        given = Given(self.prob.built.fixed, ready.shared)
        xM, rows, sites = sites_last((xM, rows, sites))
        return Chunk(part, data, number.astype(np.uint32), xM, rows, sites, given)

    def chunks(self, width: int, observed: bool = False) -> Iterator[Chunk]:
        """All sites, in chunks of that width."""
        return (self.chunk(start, width, observed) for start in range(0, len(self), width))


def require_problem(prob: Any) -> HybridProblem:
    """Return `prob`, or raise if it is not a problem that JAX can run right now."""
    if not isinstance(prob, HybridProblem):
        raise TypeError(
            f"prob must be an hvi.HybridProblem, got {type(prob).__name__}. For a fit, pass "
            "fit.probo. Where a function takes a key, that comes first."
        )
    require_dtype(prob.model.dtype)
    return prob


def _match_ids(known: np.ndarray, asked: np.ndarray) -> np.ndarray:
    if (known.dtype.kind in "iuf") != (asked.dtype.kind in "iuf"):
        known, asked = known.astype(str), asked.astype(str)
    order = np.argsort(known)
    found = order[np.minimum(np.searchsorted(known, asked, sorter=order), len(known) - 1)]
    if (absent := asked[known[found] != asked]).size:
        raise ValueError(
            f"The site id(s) {listing(absent.tolist())} were not fitted. Use the ids of "
            'prob.site_ids, or predict these with sites="new".'
        )
    return found


def select(
    prob: HybridProblem, data: SiteData | None = None, sites: str = "new", i_sites: Any = None
) -> Selection:
    """The fitted sites; or those of `data`, as new ones or matched by id."""
    require_problem(prob)
    require_choice("sites", sites, ("new", "fitted"))
    if not (data is None or isinstance(data, SiteData)):
        raise TypeError(f"data must be an hvi.SiteData or None, got {type(data).__name__}.")
    source = prob.require_data() if data is None else data
    positions = as_positions("i_sites", slice(None) if i_sites is None else i_sites, source.n_site)
    if data is None:
        return Selection(prob, source, positions, positions)
    fitted = _match_ids(prob.site_ids, data.site_ids[positions]) if sites == "fitted" else None
    return Selection(prob, data, positions, fitted)
