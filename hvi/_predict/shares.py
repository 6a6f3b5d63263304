"""Each site's share of the loss at draws from the posterior, a chunk of sites at a time."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from hvi._data.site_data import SiteData
from hvi._devices.place import BY_SITE
from hvi._fit.feeds import site_bytes
from hvi._objective.loss import (
    ZETA_AXES,
    Objective,
    Terms,
    full_precision,
    spread_site_terms,
)
from hvi._objective.seam import host_result
from hvi._predict.draws import Drawn, Sampler
from hvi._predict.selection import Chunk, Selection, select
from hvi._problem.build import check_data
from hvi._problem.problem import HybridProblem

_CHUNK_BYTES = 32 << 20


def observed_selection(
    prob: HybridProblem, data: SiteData | None, sites: str = "new", i_sites: Any = None
) -> Selection:
    """Like `select`, for sites whose observations will be used."""
    selection = select(prob, data, sites, i_sites)
    if data is not None and data is not prob.train_data and data is not prob.test_data:
        if data.y_o is None:
            raise ValueError("These data have no observations to compare with. Give them y_o.")
        check_data(prob.built, data, covariates=selection.fitted is None)
    return selection


def chunk_width(selection: Selection, objective: Objective, n_draw: int) -> int:
    """A number of sites whose draws fit in a bounded amount of memory."""
    one = selection.prob.prepare(selection.chunk(0, 2).data)
    most = max(_CHUNK_BYTES // (site_bytes((one.xM, one.sites)) * n_draw + 1), 1)
    n_chunk = -(-len(selection) // most)
    return objective.places.padded(-(-len(selection) // n_chunk), "sites")


class SiteShares(NamedTuple):
    """A chunk's draws, and stage P's terms for each (draw, site), padding included."""

    chunk: Chunk
    drawn: Drawn
    terms: Terms


@functools.partial(jax.jit, static_argnums=0)
def _site_terms(objective: Objective, *args: Any) -> Terms:
    with full_precision():
        return spread_site_terms(objective, objective.places.P)(*args)


def site_shares(
    key: Any, selection: Selection, objective: Objective, n_draw: int, network: bool = False
) -> Iterator[SiteShares]:
    """Each site's terms at independent draws. `network` lets the network's weights vary too."""
    sampler, place = Sampler(key, selection.prob, objective, n_draw, network), objective.places.P
    for chunk in selection.chunks(chunk_width(selection, objective, n_draw), observed=True):
        drawn = sampler(chunk)
        zeta = place.put(drawn.zeta, ZETA_AXES)
        y = host_result(objective, chunk.given, zeta, chunk.sites.x)
        sites = place.put(chunk.sites, BY_SITE)
        yield SiteShares(
            chunk, drawn, _site_terms(objective, place.put(chunk.given), zeta, sites, y)
        )
