"""Noticing that a fit's windows had too short a warm-up."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._data.batch import Batch, site_sample
from hvi._devices.placement import fetch, host, host_places
from hvi._errors import listing
from hvi._jax.programs import program
from hvi._objective.loss import Mode
from hvi._predict.evaluate import Visit, evaluate_posterior, visit_at
from hvi._predict.selection import select
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem
from hvi._problem.rows import Window
from hvi._types import Arrays

_MOST_SITES = 256  # each runs all its windows and its whole series once
_MOST_GAP = 1.0  # in a site's log likelihood; a shift by one posterior sd changes that by 0.5


@program()
def _drift(model: Model, weights: Arrays, batch: Batch) -> Arrays | None:
    return model.drift_at(weights, batch)


def _in_window(prob: HybridProblem, window: Window, batch: Batch, turn: int) -> Batch:
    """Stage P's batch as the fit had it, where `g_t` too has read only that window."""
    model = prob.model
    part = window.for_P(model.process, batch.for_P, turn)
    if model.varying is None:
        return part
    read = Batch(batch.xM, series=window.for_M(batch.for_M, turn).series)
    weights = model.inner_weights(prob.state.q)
    return part._replace(drift=fetch(_drift(model, *host().put((weights, read)))))


def _gaps(prob: HybridProblem, window: Window, visit: Visit) -> Float[np.ndarray, " site"]:
    """Minus the log likelihood of each site's windows together, less that of its whole series."""
    chunk = visit.chunk
    counts = np.asarray(chunk.batch.n_window)
    total = -fetch(visit.terms().nLy)[0].astype(float)
    for turn in range(counts.max()):
        part = chunk._replace(batch=_in_window(prob, window, chunk.batch, turn))
        nLy = fetch(visit_at(visit.objective, part, visit.drawn).terms().nLy)[0]
        total += np.where(turn < counts, nLy / counts, 0)
    return total[: chunk.n_site]


class ShortWarmUp(Inspection):
    """The windows' likelihood is not that of the whole series: `f` or `g_t` remembers further."""

    name = "warm_up"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        prob = fit.prob
        window = prob.model.window
        if window is None:
            return
        at = site_sample(prob.n_site, _MOST_SITES)
        visits = evaluate_posterior(0, select(prob, i_sites=at), Mode(prob.model, host_places()), 1)
        gaps = np.abs(np.concatenate([_gaps(prob, window, visit) for visit in visits]))
        off = gaps > _MOST_GAP
        if off.any():
            yield self.found(
                f"A warm-up of {window.warm_up:,} steps is too short for window=: the start still "
                f"shows at site(s) {listing(prob.site_ids[at][off].tolist())}, where it changes "
                f"the log likelihood by up to {gaps[off].max():,.1f}. Their parameters may be "
                "biased.",
                "Lengthen the warm-up, start nearer to a typical state, or leave window out.",
            )
