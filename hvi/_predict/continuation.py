"""Carrying on from an earlier prediction, with its draws and its last states."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
from jaxtyping import Float

from hvi._data.arrays import lookup
from hvi._data.batch import Batch, padded
from hvi._data.domain import in_seconds, usual_steps
from hvi._data.site_data import SiteData
from hvi._devices.placement import fetch
from hvi._errors import DataWarning, listing, warn
from hvi._labelled import LabelledArray, raster_of
from hvi._model.parameters import Layout, Zeta
from hvi._model.process import Start
from hvi._predict.comparison import is_other_step, warn_of_other_step
from hvi._predict.evaluate import Drawn
from hvi._predict.selection import NEW, Chunk, select
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, Prediction, runnable
from hvi._raster import require_same_cells
from hvi._types import Array, Indices, PyTree


def _plain(tree: PyTree) -> PyTree:
    def data(a: LabelledArray | Array) -> Array:
        return a.data if isinstance(a, LabelledArray) else a

    return fetch(jax.tree.map(data, tree, is_leaf=lambda a: isinstance(a, LabelledArray)))


def _unconstrained(layout: Layout, theta: Float[np.ndarray, "... par"]) -> np.ndarray:
    return np.reshape(layout.inverse(theta), (len(layout), *theta.shape[:-1]))


def _require_continuable(prob: HybridProblem, start: object, data: SiteData | None) -> None:
    if not prob.model.process.has_state:
        raise ValueError("start= needs a model with a state. Write f as an hvi.StepModel.")
    if not isinstance(start, Prediction) or start.state is None or start._earlier is None:
        raise TypeError(
            "start must be a result of predict_hvi or predict_point_hvi, which holds the last "
            "state of each draw."
        )
    if data is None:
        raise ValueError("start= needs data, with the drivers of the steps that follow.")
    require_same_cells(raster_of(start.theta_M), getattr(data, "raster", None))
    names = [tuple(theta.coords["par"]) for theta in (start.theta_P, start.theta_M)]
    varies = (start._earlier.read.value is None) != (prob.model.varying is None)
    if varies or names != [prob.model.pars.P.entries, prob.model.pars.M.entries]:
        raise ValueError("start has other parameters than this problem. Predict it with this one.")


class Continuation:
    """The draws and states of `start`, at the sites of `data`, which are matched by id.

    Attributes:
        n_step: How many steps lie behind it.
        read: What `g_t` has read at each site, or None.
        seed: That of its draws of the inner networks' weights, or None.
    """

    def __init__(
        self,
        prob: Fit | HybridProblem,
        start: Prediction,
        data: SiteData | None,
        i_sites: Indices | None,
    ) -> None:
        _require_continuable(prob := runnable(prob), start, data)
        assert start._earlier is not None
        known = isinstance(data, SiteData) and data.xM is None and prob.schema.n_covariate
        self.selection = select(prob, data, "fitted" if known else str(NEW), i_sites)
        self._at, found = lookup(start.theta_M.coords["site"], self.selection.site_ids)
        if not found.all():
            raise ValueError(
                f"start has no state for the site(s) {listing(self.selection.site_ids[~found])}. "
                "Give data of the sites that it predicted."
            )
        self.seed = start._earlier.seed.value
        self.start, self.n_step = start, start._earlier.n_step
        parts = start.theta_P, start.theta_M, Start(start.state, *start._earlier.looked_back)
        has_draws = "draw" in start.theta_M.dims
        drawn = jax.tree.map(lambda a: a if has_draws else a[None], _plain(parts))
        self._theta_P, self._theta_M, self._start = drawn
        self.n_draw = len(self._theta_M)
        self._doubt_dates(start._earlier.ends.value)
        self.read = (read := start._earlier.read.value) and [read[k] for k in self._at]
        if prob.model.varying:
            self.selection = dataclasses.replace(self.selection, before=self._before)

    def _before(self, part: slice, batch: Batch) -> tuple[Batch, np.ndarray]:
        """Each site's series after what was read there before, and the rows where it then lies."""
        assert self.read is not None
        n_row, n_series, width = batch.series.shape
        series = np.zeros((self.n_step + n_row, n_series, width), batch.series.dtype)
        before = [self.read[part][k] for k in padded(part.stop - part.start, width)]
        for k, own in enumerate(before):
            series[: len(own) + n_row, :, k] = np.concatenate([own, batch.series[..., k]])
        return batch._replace(series=series), np.arange(n_row)[:, None] + list(map(len, before))

    def _doubt_dates(self, ends: np.ndarray | None) -> None:
        if ends is None or (dates := self.selection.dates) is None:
            return
        last = ends[self._at, 1]
        seconds = in_seconds(ends[self._at])
        step = seconds[:, 1] - seconds[:, 0]
        own_steps = np.broadcast_to(usual_steps(in_seconds(dates)), step.shape)
        other = is_other_step(own_steps, step, step)
        if other.any():
            ids = self.selection.site_ids[other]
            warn_of_other_step(ids, own_steps[other][0], "start", step[other][0])
        pause = in_seconds(dates[:, :1])[:, 0] - seconds[:, 1]
        if (bad := np.flatnonzero(is_other_step(pause, step, step))).size:
            first = np.broadcast_to(dates[:, 0], last.shape)[bad[0]]
            ended, begin = np.datetime_as_string(np.array([last[bad[0]], first]), "auto")
            warn(
                f"At the site(s) {listing(self.selection.site_ids[bad].tolist())} the data do not "
                f"begin one step after start ends: at the first, it ends on {ended} and they begin "
                f"on {begin}. The state is used as if they did.",
                DataWarning,
            )

    def _own(self, a: np.ndarray, chunk: Chunk, n_draw: int) -> np.ndarray:
        sites = self._at[chunk.part][padded(chunk.n_site, len(chunk.batch.number))]
        return a[:, sites][padded(self.n_draw, n_draw)]

    def drawn(self, n_draw: int, chunk: Chunk) -> Drawn:
        """Its parameters at a chunk, padded to `n_draw`."""
        model = self.selection.prob.model
        theta_P = self._theta_P[padded(self.n_draw, n_draw)]
        theta_M = self._own(self._theta_M, chunk, n_draw)
        zeta = _unconstrained(model.pars.P, theta_P), _unconstrained(model.pars.M, theta_M)
        return Drawn(Zeta(*(a.astype(model.dtype) for a in zeta)))

    def at(self, n_draw: int, chunk: Chunk) -> Start:
        """Where a chunk starts, ending in (particle, site)."""
        return jax.tree.map(
            lambda a: np.moveaxis(self._own(a, chunk, n_draw), (0, 1), (-2, -1)), self._start
        )
