"""Hooks that end a fit early: for patience, for steps that are not finite, or for unlike hosts."""

from __future__ import annotations

import dataclasses
import math

import jax
import numpy as np

from hvi._devices.placement import fetch
from hvi._errors import listing, require_count
from hvi._fit.trainer import Trainer
from hvi._guide.training import Hook
from hvi._predict.evaluate import evaluate_posterior
from hvi._predict.selection import select
from hvi._problem.problem import HybridProblem

_DRAWS = 128
_IN_A_ROW, _IN_A_ROW_AT_A_SITE = 50, 20


class Patience(Hook[Trainer]):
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

    def next_stop(self, fit: Trainer) -> int:
        return (fit.step // fit.per_epoch + 1) * fit.per_epoch

    def act(self, fit: Trainer) -> None:
        if fit.step % fit.per_epoch:
            return
        state, n_draw, score = fit.state, _DRAWS if fit.objective.draws else 1, 0.0
        prob = fit.problem(carry := jax.tree.map(np.array, state.carry))
        for visit in evaluate_posterior(0, select(prob, prob.test_data), fit.objective, n_draw):
            nLy = np.asarray(fetch(visit.terms().nLy), np.float64)[:n_draw, : visit.chunk.n_site]
            log_density = np.logaddexp.reduce(np.where(np.isnan(nLy), -np.inf, -nLy), axis=0)
            score -= float(np.sum(log_density - math.log(n_draw)))
        state.waited += 1
        if score < state.score:
            state.score, state.waited, state.best = score, 0, carry

    def reason(self, fit: Trainer) -> str | None:
        return "patience" if fit.state.waited >= self.epochs else None


class SkippedSteps(Hook[Trainer]):
    """Gives up when skipped steps keep coming, in all or at one site."""

    def __init__(self, fit: Trainer) -> None:
        self._shuffle = dataclasses.replace(fit.feed.shuffle)  # the feed's is used by its thread
        self._streaks = np.zeros(self._shuffle.n_site + 1, np.int32)  # the last is padding
        self._in_a_row = self._seen = self._quiet_from = 0
        self._persistent = False

    def start(self, fit: Trainer) -> None:
        self.act(fit)

    def act(self, fit: Trainer) -> None:
        start, self._seen = self._seen, fit.step
        skipped = ~np.isfinite(fit.state.losses[start:])
        if not len(skipped) or (start >= self._quiet_from and not skipped.any()):
            return
        for k, sites in enumerate(self._shuffle.sites(start, fit.step)):
            self._in_a_row = self._in_a_row + 1 if skipped[k] else 0
            self._streaks[sites] = self._streaks[sites] + 1 if skipped[k] else 0
            if skipped[k]:
                self._streaks[-1] = 0
                self._quiet_from = start + k + 2 * fit.per_epoch
                self._persistent |= self._in_a_row >= _IN_A_ROW
                self._persistent |= bool(self._streaks[sites].max() >= _IN_A_ROW_AT_A_SITE)

    def reason(self, fit: Trainer) -> str | None:
        return "non_finite" if self._persistent else None


@dataclasses.dataclass
class SameFit(Hook[Trainer]):
    """Refuses processes that would wait for each other in vain, or mix two fits."""

    patience: int | None

    def start(self, fit: Trainer) -> None:
        if fit.hosts.size == 1:
            return
        shuffle, state = fit.feed.shuffle, fit.state
        numbers = {
            "key": hash(shuffle.seed) % 2**32,
            "number of sites": shuffle.n_site,
            "n_batch": shuffle.width,
            "shape of the data": fit.feed.length,
            "n_MC": fit.stepper.particles.count,
            "epochs": -1 if state.total is None else state.total,
            "patience": self.patience or 0,
            "start values": float(
                sum(
                    np.abs(np.asarray(a)).sum()
                    for a in jax.tree.leaves((state.carry.shared, state.inactive))
                )
            ),
        }
        if differing := fit.hosts.differing(numbers):
            raise ValueError(
                f"The processes differ in {listing(differing)}. Give each the same key, solver "
                "and problem, with all its sites; each then reads only its own share."
            )
