"""The posterior of the inner networks' weights, by Laplace's approximation.

The networks are linearised at their fitted weights, and the curvature comes from differences of
gradients. Data inform only a few directions, which Lanczos' method finds one by one. Along each,
the sites follow: a law that a site's own parameter could mimic is that much less certain.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from hvi._fit.messages.engine import Engine, Progress
from hvi._fit.messages.inner import Weights
from hvi._fit.messages.visiting import inner_gradient
from hvi._fit.messages.workers import Chunk
from hvi._guide.state import InnerSpread
from hvi._model.inner import Shifted
from hvi._sites.factor import Integrated
from hvi._sites.stacks import Vectors, apply, flip, times

Direction = Float[np.ndarray, " weight"]
ByAxis = Float[np.ndarray, " axis"]
_MOST_AXES = 40  # each takes two passes over the sites; a smooth law of two inputs has about 30
_INFORMED = 0.05  # the search ends after two directions that add less than this to the prior's 1
_FIRST_STEP = 1e-3  # in prior sds
_TOO_FAR = 5.0  # a step that turns out so many times too long or short is taken again


class _Response(NamedTuple):
    """To a unit move of the weights in some direction.

    Attributes:
        sites: How far the sites follow.
        by_weight, by_site: The change in the gradient of the loss, with them following.
    """

    sites: Vectors
    by_weight: Direction
    by_site: Vectors


class _Curvature:
    """That of the loss around a fit. Weights are joined, and measured in their prior sds."""

    def __init__(self, engine: Engine, progress: Progress) -> None:
        population = engine.population
        self._engine = engine
        self._setting = progress.setting(turn=1)
        self._model = engine.workers.likelihoods.inner.model
        self.prior_sds = self._model.inner_prior_sds
        fitted = [self._setting.inner[one.key] for one in self._model.inner_networks]
        self.weights = np.concatenate(fitted) / self.prior_sds
        self._u = np.nan_to_num(population.site_means(progress.estimate, progress.factors))
        scatter = population.scatter(progress.estimate.hyper)
        root = np.nan_to_num(Integrated(progress.factors.precision, scatter.root).root)
        self._covariance = times(root, flip(root))
        self._precision = times(flip(scatter.whiten), scatter.whiten)
        self._at_fit = self._gradients(np.zeros(len(self.prior_sds)), self._u)

    def _gradients(self, move: Direction, u: Vectors) -> tuple[Direction, Vectors]:
        """Those of minus the log likelihood, in the weights and in the sites."""
        engine = self._engine
        inner = engine.workers.likelihoods.inner
        shifts = self._model.by_inner_network((self.prior_sds * move).astype(self._model.dtype))
        weights = {key: Shifted(own, shifts[key]) for key, own in self._setting.inner.items()}

        def work(chunk: Chunk, u: Vectors) -> tuple[np.ndarray, Weights]:
            source = chunk.source
            found = source(u[:, None].astype(engine.space.dtype))
            return found.gradient[:, 0], inner.pull_back(weights, source.for_M, source.slopes)

        by_weight = np.zeros(len(move))
        by_site = np.zeros(u.shape)
        setting = dataclasses.replace(self._setting, inner=weights)
        for members, (of_sites, of_weights) in engine.workers.each(work, engine.sites, setting, u):
            by_site[:, members] = -of_sites[:, : len(members)]
            by_weight += np.concatenate([of_weights[key].shift for key in shifts])
        return self.prior_sds * by_weight, np.nan_to_num(by_site, posinf=0, neginf=0)

    def following(self, direction: Direction, step: float) -> Vectors:
        """How far the sites move: their covariance times the change in their pull."""
        change = self._gradients(step * direction, self._u)[1] - self._at_fit[1]
        return -apply(self._covariance, change) / step

    def along(self, direction: Direction, step: float) -> _Response:
        sites = self.following(direction, step)
        moved = self._gradients(step * direction, self._u + step * sites)
        by_weight, by_site = jax.tree.map(lambda a, b: (a - b) / step, moved, self._at_fit)
        return _Response(sites, by_weight, by_site + apply(self._precision, sites))


def _product(direction: Direction, sites: Vectors, response: _Response) -> float:
    """Of two joint moves under the Hessian. An error in how the sites follow hardly changes it."""
    return float(direction @ response.by_weight + np.vdot(sites, response.by_site))


def _measured(curvature: _Curvature, direction: Direction, step: float) -> tuple[_Response, float]:
    """The response, and the posterior sd in that direction, which is the right step."""
    for _ in range(2):
        response = curvature.along(direction, step)
        sd = (1 + abs(_product(direction, response.sites, response))) ** -0.5
        if 1 / _TOO_FAR < step / sd < _TOO_FAR:
            break
        step = sd if np.isfinite(sd) else step / _TOO_FAR**2
    return response, sd


def _error_sds(gains: ByAxis, weights: ByAxis, slopes: ByAxis) -> ByAxis:
    """Of the fitted `weights` along each axis, where the data add the precision `gains`.

    The fit can fall short in two ways. A law may need larger weights than the prior expects: v is
    the true weights' variance, as the fitted ones show it. And the optimiser ends before the mode,
    by the Newton step slope / (1 + gain). So an error has the mean square

        (gain + v + slope**2) / (1 + gain)**2
        v = max(sum(weights**2) / sum(gain / (1 + gain)), 1)
    """
    variance = max(np.sum(weights**2) / max(np.sum(gains / (1 + gains)), 1), 1)
    return np.sqrt(gains + variance + slopes**2) / (1 + gains)


def _slope(engine: Engine, progress: Progress, start: Weights) -> Direction:
    """That of the loss at the fitted weights. One window's says little, and counts as zero.

    So does that of a weight which is still at its `start`, since the user's optimiser froze it.
    """
    model = engine.workers.likelihoods.inner.model
    if engine.windowed:
        return np.zeros(len(model.inner_prior_sds))
    fitted = progress.setting(0).inner
    gradient = inner_gradient(engine, progress)
    keys = [one.key for one in model.inner_networks]
    joined = np.concatenate([gradient[key] * (fitted[key] != start[key]) for key in keys])
    return model.inner_prior_sds * np.nan_to_num(joined, posinf=0, neginf=0)


def _in_order(sites: list[Vectors], n_global: int, order: np.ndarray) -> np.ndarray:
    """As (site, par, axis), in the problem's own order of sites."""
    return np.transpose(sites)[np.argsort(order), n_global:]


def inner_spread(engine: Engine, progress: Progress, start: Weights) -> InnerSpread | None:
    """For a fit that began at the weights `start`. None if the gradients are not finite."""
    curvature = _Curvature(engine, progress)
    size = len(curvature.prior_sds)
    most = min(size, _MOST_AXES)
    basis = np.zeros((0, size))
    sites: list[Vectors] = []
    precision = np.eye(most)
    added = [np.inf, np.inf]
    direction = np.random.default_rng(0).standard_normal(size)
    step = _FIRST_STEP
    while len(basis) < most and max(added[-2:]) > _INFORMED and direction.any():
        k = len(basis)
        basis = np.vstack([basis, direction / np.linalg.norm(direction)])
        response, step = _measured(curvature, basis[k], step)
        if not np.isfinite(step):
            return None
        sites.append(response.sites)
        precision[k, : k + 1] += [
            _product(*move, response) for move in zip(basis, sites, strict=True)
        ]
        added.append(step**-2 - 1)
        direction = response.by_weight
        for _ in range(2):  # once leaves the rounding of the largest part
            direction = direction - basis.T @ (basis @ direction)

    values, axes = np.linalg.eigh(precision[: len(basis), : len(basis)])
    axes = axes * np.copysign(1, axes[0])
    # The loss need not be convex. A negative curvature is of the size of what the model misses.
    gains = np.abs(values - 1)
    weights = curvature.weights @ basis.T @ axes
    slopes = _slope(engine, progress, start) @ basis.T @ axes
    *sds, uninformed = _error_sds(*(np.append(a, 0) for a in (gains, weights, slopes)))
    is_complete = max(added[-2:]) <= _INFORMED
    coupling = _in_order(sites, engine.space.n_global, engine.workers.likelihoods.order) @ axes
    return InnerSpread(
        basis.T @ axes, np.array(sds), float(uninformed if is_complete else max(sds)), coupling
    )


def with_sites_coupled(spread: InnerSpread, engine: Engine, progress: Progress) -> InnerSpread:
    """For other sites than those that it was found with."""
    curvature = _Curvature(engine, progress)
    sites = list(map(curvature.following, spread.axes.T, spread.sds))
    order = engine.workers.likelihoods.order
    return spread._replace(coupling=_in_order(sites, engine.space.n_global, order))
