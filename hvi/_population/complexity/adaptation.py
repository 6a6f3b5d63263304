"""The interface of the ways in which a fit chooses how complex `g` may be."""

from __future__ import annotations

from abc import ABC, abstractmethod

from hvi._population.population import Estimate, Population
from hvi._sites.factor import Factors


class Complexity(ABC):
    """Chooses the network's `form` from the sites' factors, with no run of the process model."""

    @abstractmethod
    def adapted(self, population: Population, now: Estimate, factors: Factors) -> Estimate:
        """With another form, weights that suit it, and the network linearised there."""


class Fixed(Complexity):
    """For a network that is held, or whose weights are integrated out well enough as they are."""

    def adapted(self, population: Population, now: Estimate, factors: Factors) -> Estimate:
        return now
