"""How the variance of the user's prior is shared among the terms of the population.

A site parameter is a sum: the mean, the covariates' effect, those of groups and of a field, and the
site's own. Each is given a share of the prior's variance as its expected variance. So with the
population integrated out, each site has about the user's prior.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from hvi._model.parameters import Layout

# A third each for the mean, the covariates and the effects. The last two have sds with tails long
# enough for many sites to overrule.
_OF_EFFECTS = 1 / 3  # of the whole, for all of the sites' own effects, the groups and the field
_OF_COVARIATES = 1 / 2  # of what those leave


@dataclass(frozen=True)
class Shares:
    """By site parameter.

    Attributes:
        n_effect: How many effects it has: its own, those of groups, and that of a field.
        outside: Whether the user gave one of their sds a prior. It then shares nothing, and each
            other term has the whole of its prior's width.
    """

    n_effect: tuple[int, ...]
    outside: tuple[bool, ...]

    @staticmethod
    def joined(each: Sequence[Shares]) -> Shares:
        """Of several terms together."""
        n_effect = np.sum([one.n_effect for one in each], axis=0, dtype=int)
        outside = np.any([one.outside for one in each], axis=0)
        return Shares(tuple(n_effect.tolist()), tuple(outside.tolist()))

    @property
    def of_an_effect(self) -> Float[np.ndarray, " par"]:
        return _OF_EFFECTS / np.maximum(self.n_effect, 1)

    def of_g(
        self, has_covariates: bool, weight_prior_sd: float
    ) -> tuple[Float[np.ndarray, " par"], Float[np.ndarray, " par"]]:
        """Those of the mean and of the covariates."""
        left = 1 - _OF_EFFECTS * np.sign(self.n_effect)
        of_covariates = left * _OF_COVARIATES * has_covariates
        of_mean = np.where(self.outside, weight_prior_sd**2, left - of_covariates)
        return of_mean, weight_prior_sd**2 * np.where(self.outside, 1, of_covariates)

    def centres(self, layout: Layout) -> Float[np.ndarray, " par"]:
        """Where the mean's prior lies.

        A sum of such terms is symmetric. Halfway between a skewed prior's median and the middle
        of its 5% and 95% quantiles, it misses all three by the least.
        """
        return layout.loc + np.where(self.outside, 0, [p.skew / 2 for p in layout])
