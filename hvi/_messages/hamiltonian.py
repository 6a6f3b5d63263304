"""Hamiltonian Monte Carlo in NumPy, for a density that a Gaussian already fits roughly."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from hvi._model.densities import Points
from hvi._stacks import dot

Energy: TypeAlias = Callable[[Points], tuple[np.ndarray, Points]]  # with its gradient
_ACCEPTANCE = 0.8


class Plan(NamedTuple):
    n_chain: int
    n_warmup: int
    n_kept: int
    n_leap: int = 4

    @property
    def n_gradient(self) -> int:
        return self.n_chain * (self.n_warmup + self.n_kept) * self.n_leap


def hamiltonian(
    rng: np.random.Generator,
    density: Energy,
    centre: Points,
    factor: np.ndarray,
    plan: Plan,
) -> Points:
    """Draws from `exp(-density)`, which the Gaussian with this `centre` and `factor` resembles."""
    with np.errstate(all="ignore"):
        start = centre + factor @ rng.standard_normal((len(factor), plan.n_chain))
        start = np.where(np.isfinite(density(start)[0]), start, centre)
        return np.hstack(list(_chains(rng, density, start, factor, plan)))


def _chains(
    rng: np.random.Generator,
    density: Energy,
    start: Points,
    factor: np.ndarray,
    plan: Plan,
) -> Iterator[Points]:
    """Chains side by side, in the frame in which `factor` makes the Gaussian standard."""
    points, step = start, 0.9 * len(start) ** -0.25
    energy, slope = density(points)
    for i in range(plan.n_warmup + plan.n_kept):
        steps = step * rng.uniform(0.4, 1.2, plan.n_chain)
        first = rng.standard_normal(points.shape)
        new, new_slope, momentum = points, slope, first
        for _ in range(plan.n_leap):
            momentum = momentum - 0.5 * steps * (factor.T @ new_slope)
            new = np.nan_to_num(new + steps * (factor @ momentum))
            new_energy, new_slope = density(new)
            momentum = momentum - 0.5 * steps * (factor.T @ new_slope)
        gain = energy - new_energy + 0.5 * (dot(first, first) - dot(momentum, momentum))
        chance = np.nan_to_num(np.exp(np.minimum(gain, 0)))
        taken = rng.random(plan.n_chain) < chance
        points, slope = np.where(taken, new, points), np.where(taken, new_slope, slope)
        energy = np.where(taken, new_energy, energy)
        if i < plan.n_warmup:
            step *= np.exp(1.5 * (chance.mean() - _ACCEPTANCE))
        else:
            yield points
