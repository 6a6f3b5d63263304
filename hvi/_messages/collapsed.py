"""The posterior of Omega and of the shared effects' hyperparameters, with all else integrated out.

Given those, the messages make the globals, the linearised network and the effects one Gaussian. So
the density of a point, `(omega, hyper)`, has a closed form and no funnel. Its curvature is taken as
the average information (Gilmour, Thompson and Cullis 1995), which costs one solve a coordinate.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from scipy import special

from hvi._messages.algebra import Integrated, Messages, at_least
from hvi._messages.hamiltonian import Energy, Plan, hamiltonian
from hvi._messages.linear import Columns, Slopes, System
from hvi._messages.population import Population, with_prior
from hvi._messages.posterior import (
    LEAST_LEFT,
    LEAST_PIVOT,
    LINEAR_WITHIN,
    Curvature,
    antithetic,
    corrected,
)
from hvi._model.densities import Points
from hvi._stacks import apply, dot, times

if TYPE_CHECKING:
    from hvi._messages.shared import SharedAbove

_PLANS = (8, 8, 128), (8, 8, 96), (8, 8, 64), (8, 6, 32), (4, 6, 32)  # chains, warm-up, draws
_N_DRAW, _MOST_PROBED = 1024, 24
_OPERATIONS, _FOR_EACH_SITE = 2e11, 2e7  # that the chains may take


class Collapsed:
    """The sites' messages around the population `now`, where x moves v by `J`."""

    def __init__(self, above: SharedAbove, now: Population, messages: Messages, J: Slopes) -> None:
        assert now.shared is not None
        self.above, self.messages, self.J, self.values = above, messages, J, now.shared.values
        self.slope = messages.slope(now.prior.mean)
        self.point = np.concatenate([now.omega, now.shared.hyper])
        # The weights are taken to be at their mode, so that their prior balances the sites' pull.
        pull = Integrated(messages.precision, above.factor(now.omega)).at(self.slope)[1]
        self.tilt = np.tensordot(pull.T, J, 2)

    @cached_property
    def here(self) -> Given:
        return Given(self, self.point)

    @property
    def gradient(self) -> Float[np.ndarray, " free"]:
        """That of minus the log density, `here`."""
        return self.here.gradient + self.above.hyper_prior(self.point[:, None])[1][:, 0]

    def is_lower(self, point: Float[np.ndarray, " free"]) -> bool:
        here, there = self.above.hyper_prior(np.column_stack([self.point, point]))[0]
        try:
            return bool(Given(self, point).energy + there < self.here.energy + here)
        except np.linalg.LinAlgError:
            return False

    def __call__(self, points: Points) -> tuple[Float[np.ndarray, " point"], Points]:
        """Minus the log density, and its gradient."""
        energy, gradient = np.full(points.shape[1], np.inf), np.zeros(points.shape)
        for k, point in enumerate(points.T):
            try:
                if (given := Given(self, point)).is_trusted:
                    energy[k], gradient[:, k] = given.energy, given.gradient
            except np.linalg.LinAlgError:
                continue
        prior, slope = self.above.hyper_prior(points)
        return energy + prior, gradient + slope

    def operations(self) -> float:
        """About those of one gradient, with the time of small steps counted as such."""
        design, (n_site, size, n_x) = self.above.design, self.J.shape
        n_dense, n_link = n_x + design.n_dense, design.Z.nnz / n_site
        per_site = size * (6 * n_x**2 + 100 * n_x + 200 * size**2) + 200 * n_link**2
        dense = n_dense**2 * (1.5 * n_dense + 500 + 6 * (design.n_value - design.n_dense))
        return 4e7 + n_site * per_site + dense + 1e4 * len(self.point) * size**2


class Given:
    """All that follows from one point.

    Attributes:
        by_site: The precision that each site gives its v.
        mode: That of x and of the effects' values, counted from the population's.
        energy: Minus the log density of the point, but for its prior.
    """

    def __init__(self, whole: Collapsed, point: Float[np.ndarray, " free"]) -> None:
        # Keeping `whole` would make a cycle of large arrays.
        above = self._above = whole.above
        self._point, self._values = point, whole.values
        self._omega, self._hyper = np.split(point, [len(above.covariance)])
        self._sites = Integrated(whole.messages.precision, above.factor(self._omega))
        self.by_site, (gain, pull) = self._sites.precision(), self._sites.at(whole.slope)
        self._priors = above.priors(self._hyper)
        self.system = System(gram := above.design.gram(self.by_site, whole.J), self._priors)
        held = above.design.weighed(self._priors, whole.values)
        slope = gram.pull_back(pull.T[..., None]) - np.concatenate([whole.tilt, held])[:, None]
        self.mode = self.system.solve(slope)[:, 0]
        self._pull = pull - apply(self.by_site, gram(self.mode))
        twice = whole.values @ held - slope[:, 0] @ self.mode + self.system.log_det
        self.energy = 0.5 * (twice + sum(p.log_det for p in self._priors)) - gain.sum()

    @property
    def is_trusted(self) -> bool:
        """Not where messages that bend upwards widen a prior more than they can be trusted to."""
        pivot = min(self._sites.pivots.min(), self.system.widening() ** -0.5)
        return bool(pivot > LEAST_PIVOT and np.isfinite(self.energy))

    @cached_property
    def _weighed(self) -> Float[np.ndarray, " value"]:
        values = self._values + self.mode[self.system.gram.n_x :]
        return self._above.design.weighed(self._priors, values)

    @cached_property
    def _slopes(self) -> list[list[tuple[int, np.ndarray]]]:
        above = self._above
        return [
            p.slopes(own)
            for p, own in zip(above.node_priors, above.split(self._hyper), strict=True)
        ]

    @cached_property
    def gradient(self) -> Float[np.ndarray, " free"]:
        above, shaken = self._above, times(self.by_site, self.system.at_sites())
        each = list(above.omega_slope(self._omega, self.by_site, self._pull, shaken))
        for k, (prior, slopes) in enumerate(zip(self._priors, self._slopes, strict=True)):
            left, weighed = self.system.of_blocks(k), above.design.blocks(k, self._weighed)
            share = len(left) // len(prior.precision)  # the blocks that each covariance serves
            left = left.reshape(-1, share, *left.shape[1:]).sum(axis=1)
            weighed = weighed.reshape(len(left), share, -1)
            learned = share * prior.precision - prior.precision @ left @ prior.precision
            by_covariance = 0.5 * (learned - weighed.swapaxes(1, 2) @ weighed)
            each += [np.vdot(by_covariance[block], slope) for block, slope in slopes]
        return np.array(each)

    def divergence(self, unknowns: Columns) -> Float[np.ndarray, " column"]:
        """At each of these draws, a term whose mean is the values' divergence from their prior."""
        design, system = self._above.design, self.system
        values = self._values[:, None] + unknowns[system.gram.n_x :]
        given_x = system.log_det + np.linalg.slogdet(system.of_x)[1]
        twice = given_x + sum(prior.log_det for prior in self._priors) - design.n_value
        return 0.5 * (twice + dot(values, design.weighed(self._priors, values)))

    def _pushes(self) -> Iterator[Float[np.ndarray, " value"]]:
        """For each hyperparameter, its derivative of the covariance times the weighed values."""
        design = self._above.design
        for k, (prior, slopes) in enumerate(zip(self._priors, self._slopes, strict=True)):
            shape = len(prior.precision), -1, prior.precision.shape[1]
            for block, slope in slopes:
                push = np.zeros(design.n_value)
                weighed = self._weighed[design.parts[k]].reshape(shape)[block]
                push[design.parts[k]].reshape(shape)[block] = weighed @ slope
                yield push

    def curvature(self) -> tuple[Float[np.ndarray, "free free"], Columns]:
        """The information, and the slope of `mode` in the point."""
        above, gram, n = self._above, self.system.gram, len(self._omega)
        pushes = np.column_stack(list(self._pushes()))
        moves = np.zeros((*gram.J.shape[:2], len(self._point)))
        z = self._sites.z
        moves[:, z, :n] = (above.covariance.slopes(self._omega) @ self._pull[z]).T
        moves[..., n:] = (above.design.Z @ pushes).reshape(*moves.shape[:2], -1)
        pulled = np.moveaxis(self.by_site, -1, 0) @ moves
        taken_up = self.system.solve(slopes := gram.pull_back(pulled))
        information = 0.5 * (np.tensordot(moves, pulled, ((0, 1), (0, 1))) - slopes.T @ taken_up)
        response = np.pad(pushes, ((gram.n_x, 0), (n, 0))) - taken_up
        return with_prior(information, above.hyper_prior, self._point), response


def _split_normal(
    density: Energy, centre: Points, factor: Float[np.ndarray, "free free"], noise: Points
) -> Points:
    """Moves from the centre, with a width of their own to each side of each principal axis.

    The density two sds out sets those. Only the longest axes are probed: skew is worst along the
    ridge on which an sd trades off against a range.
    """
    axes, lengths, _ = np.linalg.svd(factor)
    axes, widths = axes * lengths, np.ones((2, len(factor), 1))
    probes = 2 * axes[:, :_MOST_PROBED]
    energy, slopes = density(centre + np.hstack([0 * centre, -probes, probes]))
    tilt = slopes[:, 0] @ probes
    rise = (energy[1:] - energy[0]).reshape(2, -1) + np.stack([tilt, -tilt])
    widths[:, :_MOST_PROBED, 0] = np.sqrt(2 / np.clip(np.where(np.isfinite(rise), rise, 2), 0.5, 8))
    (below, above), level = widths, special.ndtr(noise) * widths.sum(axis=0)
    lower = below * special.ndtri(level / (2 * below))
    upper = -above * special.ndtri((below + above - level) / (2 * above))
    return axes @ (np.where(level < below, lower, upper) - np.clip(axes.T @ slopes[:, :1], -1, 1))


def draw_collapsed(
    rng: np.random.Generator, whole: Collapsed, missing: Curvature
) -> tuple[Points, Columns]:
    """Draws of the point; and with each, one of x and the effects' values, as `Given.mode` is.

    The last row of the second is their `divergence`.
    """
    (information, response), n = whole.here.curvature(), len(missing.omega)
    added = -np.pad(missing.own, (0, len(information) - n))
    added = at_least(information + added, LEAST_LEFT * information) - information
    factor = np.linalg.cholesky(np.linalg.inv(information + added))
    origin = np.concatenate([missing.omega, whole.point[n:]])[:, None]
    density = corrected(whole, added, origin, np.full_like(origin, LINEAR_WITHIN[1]))
    n_gradient = (_OPERATIONS + _FOR_EACH_SITE * len(whole.J)) / whole.operations()
    # About a quarter turn. Half a turn would only change a draw's sign, and tell nothing of an sd.
    plans = (Plan(*sizes, math.ceil(1.5 * len(factor) ** 0.25)) for sizes in _PLANS)
    if plan := next((plan for plan in plans if plan.n_gradient < n_gradient), None):
        points = hamiltonian(rng, density, whole.point[:, None], factor, plan)
        each = max(_N_DRAW // points.shape[1], 2)
        drawn = []
        for given in (Given(whole, point) for point in points.T):
            own = given.mode[:, None] + given.system.coloured(antithetic(rng, len(response), each))
            drawn.append(np.vstack([own, given.divergence(own)]))
        return points.repeat(each, axis=1), np.hstack(drawn)
    noise = antithetic(rng, len(factor), _N_DRAW)
    moved = _split_normal(density, whole.point[:, None], factor, noise)
    here = whole.here
    unknowns = here.mode[:, None] + here.system.coloured(antithetic(rng, len(response), _N_DRAW))
    both = np.vstack([unknowns + response @ moved, here.divergence(unknowns)])
    return whole.point[:, None] + moved, both
