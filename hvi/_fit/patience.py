"""Stopping early when held-out sites are no longer predicted better."""

import math
from typing import Any

import numpy as np

from hvi._devices.place import fetch
from hvi._errors import require_count
from hvi._fit.fitter import Fitter
from hvi._predict.selection import select
from hvi._predict.shares import site_shares
from hvi._problem.problem import HybridProblem

_DRAWS = 128


class Patience:
    """Scores `test_data` after each epoch, and keeps the best state.

    The score is minus the log predictive density of the held-out sites, always at the same noise.
    """

    def __init__(self, prob: HybridProblem, epochs: int) -> None:
        self.epochs = require_count("patience", epochs)
        if prob.test_data is None:
            raise ValueError(
                "patience needs held-out sites. Give the problem test_data; hvi.split_sites "
                "makes them."
            )
        self.score, self.waited = math.inf, 0
        self.best: Any = None

    def note(self, fitter: Fitter) -> None:
        """Score the current state, and count the epochs since the best."""
        carry, objective = fitter.snapshot(), fitter.stepper.objective
        prob, score = fitter.problem(carry), 0.0
        n_draw = 1 if objective.kind == "point" else _DRAWS
        for chunk, _, terms in site_shares(0, select(prob, prob.test_data), objective, n_draw):
            nLy = np.asarray(fetch(terms.nLy), np.float64)[:n_draw, : chunk.count]
            log_density = np.logaddexp.reduce(np.where(np.isnan(nLy), -np.inf, -nLy), axis=0)
            score -= float(np.sum(log_density - math.log(n_draw)))
        self.waited += 1
        if score < self.score:
            self.score, self.waited, self.best = score, 0, carry
