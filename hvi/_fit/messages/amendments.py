"""Changes to a site's log likelihood, for cases that its work could not otherwise handle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from hvi._jax.programs import Programs
from hvi._model.densities import neg_log_prior
from hvi._model.parameters import Layout
from hvi._sites.work import Evaluation, LogLikelihood, Points

Evaluate = Callable[[Points], Evaluation]


@dataclass(frozen=True)
class Amended:
    """A `LogLikelihood` that evaluates the `original` through a `change`."""

    original: LogLikelihood
    change: Callable[[Evaluate, Points], Evaluation]

    def __call__(self, u: Points) -> Evaluation:
        return self.change(self.original, np.asarray(u))

    def explore(self, u: Points) -> Evaluation:
        return self.change(self.original.explore, np.asarray(u))


@dataclass(frozen=True)
class UsersPrior:
    """Gives a site the user's own priors, where the population is the normal that stands for them.

    It adds log prior(z) - log N(z; centre, diag(scale**2)), but for a constant.
    """

    programs: Programs
    layout: Layout
    centre: Float[np.ndarray, "par 1"]

    def _evaluate(self, evaluate: Evaluate, u: Points) -> Evaluation:
        found = evaluate(u)
        first = len(u) - len(self.layout)
        z = u[first:].reshape(len(self.layout), -1).astype(float)
        prior, slope = neg_log_prior(self.programs, self.layout, z)
        scale = self.layout.scale[:, None]
        standard = (z - self.centre) / scale
        constant = np.sum(np.log(scale * np.sqrt(2 * np.pi)))
        value = 0.5 * np.sum(standard**2, axis=0) + constant - prior
        gradient = np.pad(standard / scale - slope, ((first, 0), (0, 0)))
        value = found.value + value.reshape(u.shape[1:])
        return Evaluation(u, value, found.gradient + gradient.reshape(u.shape))

    def __call__(self, log_likelihood: LogLikelihood) -> LogLikelihood:
        return Amended(log_likelihood, self._evaluate)
