"""The learning rate's course, and the decision that a fit has converged.

The rate warms up, stays level until the loss stops falling, and then decays to zero. Every
decision rests on step counts and losses alone, so a resumed fit makes the same ones.
"""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float

from hvi._fit.residuals import site_misfit
from hvi._fit.trainer import Trainer
from hvi._guide.training import Hook, next_review

_LEVEL_STEPS = 2000, 30_000  # the least and the most
_LEVEL_EPOCHS = 100, 2000  # the same, where sites have values that move once an epoch
_DECAY_PER_LEVEL = 2


def still_falling(losses: Float[np.ndarray, " step"], per_epoch: int, n_value: float) -> bool:
    """Whether the last quarter of `losses` lies clearly below the quarter before it.

    A fall counts if it passes two standard errors, and one nat plus a fortieth for each of the
    `n_value` site parameters. A network gains that much by memorising noise, for a long time.
    """
    quarter = len(losses) // 4
    group = max(quarter // 10, 1)
    group -= group % per_epoch if group >= per_epoch else 0  # whole epochs have no batch noise
    used = losses[len(losses) - 2 * (quarter // group) * group :].astype(np.float64)
    means = np.ma.masked_invalid(used).reshape(2, -1, group).mean(axis=2)
    before, after = means[0].compressed(), means[1].compressed()
    if min(len(before), len(after)) < 5:
        return True
    scatter = np.median(np.abs(np.diff(means.compressed())))  # about one sd, whatever the trend
    error = 1.25 * scatter * math.sqrt(2 / len(after))
    return bool(np.median(before) - np.median(after) > max(2 * error, 1 + n_value / 40))


class Schedule(Hook[Trainer]):
    """Sets when the rate decays and when the fit ends: from `epochs`, or else by the losses."""

    def __init__(self, fit: Trainer) -> None:
        self._n_value = fit.feed.n_site * len(fit.prob.model.pars.M)
        self._least, self._most = (
            max(steps, n_epoch * fit.per_epoch * (fit.stepper.rows is not None))
            for steps, n_epoch in zip(_LEVEL_STEPS, _LEVEL_EPOCHS, strict=True)
        )
        if fit.state.total is not None:
            fit.state.decay_from = fit.state.total // (1 + _DECAY_PER_LEVEL)

    def next_stop(self, fit: Trainer) -> int:
        total = fit.state.total
        return next_review(fit.step, self._least, fit.per_epoch) if total is None else total

    def act(self, fit: Trainer) -> None:
        """Start the decay if the loss has levelled off, or if it never seems to."""
        state = fit.state
        if state.total is not None or fit.step != next_review(
            fit.step - 1, self._least, fit.per_epoch
        ):
            return
        falling = still_falling(state.losses, fit.per_epoch, self._n_value)
        # Sites that the covariates do not explain, with a misfit above 1, leave more to memorise.
        if (
            falling
            and fit.feed.repeats_sites
            and (misfit := site_misfit(fit.problem(), fit.objective)).size
        ):
            excess = max(float(np.mean(np.where(np.isfinite(misfit), misfit, 0))) - 1, 0)
            falling = still_falling(state.losses, fit.per_epoch, self._n_value * (1 + 2 * excess))
        if not falling or fit.step >= self._most:
            state.decay_from, state.gave_up = fit.step, falling
            state.total = (1 + _DECAY_PER_LEVEL) * fit.step

    def reason(self, fit: Trainer) -> str | None:
        if fit.state.total is None or fit.step < fit.state.total:
            return None
        return "max_steps" if fit.state.gave_up else "converged" if fit.open_ended else "epochs"

    def levelled_off(self, fit: Trainer) -> bool:
        """Whether a fit of a given length was long enough, and its loss no longer fell."""
        long_enough = fit.step >= self._least // 4
        return long_enough and not still_falling(fit.state.losses, fit.per_epoch, self._n_value)
