"""Moves of the sites' centres that undo what `g` has memorised, so that Omega is not too small."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hvi._population.population import Estimate, Population
from hvi._sites.factor import Factors, Integrated
from hvi._sites.stacks import Matrices, Vectors, apply, diagonal, flip

_FAINT = 0.02  # of the mean precision; of a site that says less, g has memorised nothing


class Misfit(NamedTuple):
    """Minus the sites' log evidence, as a quadratic in the network's values around `origin`."""

    origin: Vectors
    precision: Matrices
    pull: Vectors

    @staticmethod
    def of(population: Population, now: Estimate, factors: Factors) -> Misfit:
        sites = Integrated(factors.precision, population.scatter(now.hyper).root)
        pull = sites.at(factors.slope(now.centres.mean))[1]
        origin = now.centres.mean - population.design(now.values)
        return Misfit(origin, sites.precision(), pull)

    def at(self, values: Vectors) -> tuple[Float[np.ndarray, " site"], Vectors]:
        """Each site's, and its slope."""
        moved = values - self.origin
        bend = apply(self.precision, moved)
        return np.sum((0.5 * bend - self.pull) * moved, axis=0), bend - self.pull


def as_residuals(
    moves: Vectors, values: Vectors, population: Population, now: Estimate, factors: Factors
) -> Vectors:
    """These moves of g's `values`, without what its weights could undo, but as large in effect.

    A fit's residuals are nearly orthogonal to the network's slopes J. Any others would say that a
    strong prior holds the weights away from the sites, and that a far wider Omega would relieve it.
    With H and P the precisions of the sites and of the weights, the result is

        s (moves - J inv(P + J'H J) J'H moves)

    and s leaves the sum of squares of the sites' whitened effects as `moves` make it.
    """
    n = population.g.n_global
    misfit = Misfit.of(population, now, factors)
    model = population.linearised(now, factors)
    J = model.J[..., n:] * np.array(population.space.has_effect)[:, None]
    weighed = np.moveaxis(misfit.precision, -1, 0) @ J
    curvature = model.precision[n:, n:] + np.tensordot(J, weighed, ([0, 1], [0, 1]))
    left = moves - (J @ np.linalg.solve(curvature, np.tensordot(moves.T, weighed, 2))).T
    informed = diagonal(misfit.precision)
    left *= np.nan_to_num(informed / (informed + _FAINT * informed.mean(axis=1, keepdims=True)))

    whitened = flip(population.scatter(now.hyper).root)
    before = apply(whitened, misfit.at(values)[1])
    wanted = apply(whitened, misfit.at(values + moves)[1])
    change = apply(whitened, apply(misfit.precision, left))
    added = np.sum(wanted**2 - before**2)
    if not added > 0:
        return left
    along = np.vdot(before, change)
    return left * added / (along + np.sqrt(along**2 + added * np.vdot(change, change)))
