"""Hamiltonian Monte Carlo in NumPy, for a density that a Gaussian already fits roughly.

All chains step together, so the density is called once for all of them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy import special

from hvi._model.densities import Points
from hvi._sites.stacks import dot

Energy: TypeAlias = Callable[[Points], tuple[Float[np.ndarray, " point"], Points]]  # and gradient
_ACCEPTANCE = 0.85  # what the step size is tuned to; high, since tails are narrower than the bulk
_ADAPTATION = 1.5  # how strongly the log of the step size answers to the acceptance
_FIRST_STEP = 0.9  # in sds, with one coordinate; it shrinks with the fourth root of their number
_JITTER = (0.6, 1.3)  # the range of a chain's step, over the common one
_FALLING = 2.0  # in nats; a skewed density, or a centre that is a little off, falls by less


class Plan(NamedTuple):
    """The chains, and for each its iterations of warm-up and those that are kept."""

    n_chain: int
    n_warmup: int
    n_kept: int


def n_leap(size: int) -> int:
    """The steps of about a quarter turn. Half a turn would only change a draw's sign."""
    return math.ceil(0.5 * math.pi / _FIRST_STEP * size**0.25)


def stratified_normals(rng: np.random.Generator, size: int, count: int) -> Points:
    """A Latin hypercube: each column is standard normal, and each row has one of each stratum."""
    strata = rng.permuted(np.tile(np.arange(count), (size, 1)), axis=1)
    return special.ndtri((strata + rng.uniform(size=strata.shape)) / count)


def within_basin(density: Energy, centre: Points) -> Energy:
    """The energy, but infinite where it falls away from the centre: (point - centre)'slope < -2.

    Far out, Gaussian factors can promise more than any likelihood gives. A chain that got there
    would never come back.
    """

    def restricted(points: Points) -> tuple[Float[np.ndarray, " point"], Points]:
        energy, slope = density(points)
        beyond = dot(points - centre, slope) < -_FALLING
        return np.where(beyond, np.inf, energy), slope

    return restricted


def hamiltonian(
    rng: np.random.Generator, density: Energy, centre: Points, root: np.ndarray, plan: Plan
) -> Points:
    """Draws from `exp(-density)`, which resembles the Gaussian with this `centre` and `root`."""
    size = len(centre)
    points = centre + root @ stratified_normals(rng, size, plan.n_chain)
    energy, slope = density(points)
    if not np.isfinite(energy).all():
        points = np.where(np.isfinite(energy), points, centre)
        energy, slope = density(points)
    step = _FIRST_STEP * size**-0.25
    kept = []
    for iteration in range(plan.n_warmup + plan.n_kept):
        steps = step * rng.uniform(*_JITTER, plan.n_chain)
        first = stratified_normals(rng, size, plan.n_chain)
        momentum = first
        new = points
        new_slope = slope
        for _ in range(n_leap(size)):
            momentum = momentum - 0.5 * steps * (root.T @ new_slope)
            new = np.nan_to_num(new + steps * (root @ momentum))
            new_energy, new_slope = density(new)
            momentum = momentum - 0.5 * steps * (root.T @ new_slope)
        gain = energy - new_energy + 0.5 * (dot(first, first) - dot(momentum, momentum))
        chance = np.nan_to_num(np.exp(np.minimum(gain, 0)))
        taken = rng.random(plan.n_chain) < chance
        points = np.where(taken, new, points)
        slope = np.where(taken, new_slope, slope)
        energy = np.where(taken, new_energy, energy)
        if iteration < plan.n_warmup:
            step *= np.exp(_ADAPTATION * (chance.mean() - _ACCEPTANCE))
        else:
            kept.append(points)
    return np.hstack(kept)
