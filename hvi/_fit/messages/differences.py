"""Slopes from differences of values, for a parameter that enters only through comparisons.

A threshold, such as the temperature below which it snows, has no gradient at all. Each such
coordinate costs two more runs of the process model at every point.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from hvi._data.batch import site_sample
from hvi._fit.messages.amendments import Amended, Evaluate
from hvi._fit.messages.engine import Engine
from hvi._fit.messages.likelihoods import Setting
from hvi._fit.messages.workers import Chunk
from hvi._sites.stacks import Vectors
from hvi._sites.work import Evaluation, LogLikelihood, Points

_STEP = 0.3  # in `widths`; it must span many of the likelihood's own small steps
_SITES = 64  # at which gradients are looked for
_PROBES = (-1.0, -0.3, 0.3, 1.0)  # in `widths`, where a coordinate's effect is looked for


@dataclass(frozen=True)
class Differences:
    """Adds (l(u + h e_j) - l(u - h e_j)) / 2h to the gradient, for each of the `coordinates` j."""

    coordinates: Int[np.ndarray, " coordinate"]
    steps: Float[np.ndarray, " coordinate"]

    def _evaluate(self, evaluate: Evaluate, u: Points) -> Evaluation:
        found = evaluate(u)
        gradient = np.array(found.gradient)
        for j, step in zip(self.coordinates, self.steps, strict=True):
            move = (step * np.eye(len(u))[j, :, None, None]).astype(u.dtype)
            slope = (evaluate(u + move).value - evaluate(u - move).value) / (2 * step)
            gradient[j] += np.where(np.isfinite(slope), slope, 0)
        return found._replace(gradient=gradient)

    def __call__(self, log_likelihood: LogLikelihood) -> LogLikelihood:
        return Amended(log_likelihood, self._evaluate)


def with_differences(engine: Engine, start: Vectors, setting: Setting) -> Engine:
    """With them in each coordinate that changes the likelihood near `start` without a gradient."""
    sites = site_sample(engine.n_site, _SITES)
    start = start[:, sites]
    widths = engine.space.widths(start)

    def work(chunk: Chunk, points: Points) -> Evaluation:
        return chunk.source.explore(points.astype(engine.space.dtype))

    def evaluate(points: Points) -> Evaluation:
        return engine.workers.map(work, sites, setting, points).cleaned()

    at_start = evaluate(start[:, None])
    blind = []
    for j in np.flatnonzero(~at_start.gradient.any(axis=(1, 2))):
        points = start[:, None].repeat(len(_PROBES), axis=1)
        points[j] += np.array(_PROBES)[:, None] * widths[j]
        found = evaluate(points)
        changes = np.isfinite(found.value - at_start.value) & (found.value != at_start.value)
        if changes.any() and not found.gradient[j].any():
            blind.append(int(j))
    if not blind:
        return engine
    differences = Differences(np.array(blind), _STEP * np.median(widths[blind], axis=1))
    amendments = differences, *engine.workers.amendments
    workers = dataclasses.replace(engine.workers, amendments=amendments)
    return dataclasses.replace(engine, workers=workers, blind=tuple(blind))
