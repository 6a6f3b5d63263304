"""The learning rate's course, and the decision that a fit has converged.

The rate warms up, stays level until the loss stops falling, and then decays to zero. Every
decision rests on step counts and losses alone, so a resumed fit makes the same ones.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

WARM_UP = 30
NEVER = 2**31 - 1
_LEVEL_STEPS = 2000, 30_000  # the least and the most
_LEVEL_EPOCHS = 100, 2000  # the same, where sites have values that move once an epoch
_DECAY_PER_LEVEL = 2


def rate_factor(step: Any, decay_from: Any, decay_steps: Any, dtype: Any) -> Any:
    """The share of the full learning rate at a step."""
    warm = jnp.minimum((step + 1).astype(dtype) / WARM_UP, 1)
    left = 1 - jnp.clip((step - decay_from).astype(dtype) / decay_steps.astype(dtype), 0, 1)
    return warm * left * left


def omega_rests(step: Any, waits: Any, decay_from: Any, decay_steps: Any) -> Any:
    """Where the values that have `waits`, those of Omega, stay as they are at a step.

    Fresh sites are narrow and alike: Omega would shrink onto them, and be slow to recover. And at
    the end the sites must catch up with it, since the network's uncertainty rests on the small
    difference between their covariances and Omega.
    """
    early, late = step < jnp.minimum(waits, decay_from // 2), step - decay_from > decay_steps // 2
    return early | (late & (waits > 0))


def reviews(first: int, per_epoch: int) -> Iterator[int]:
    """Steps from `first` on, each a quarter later than the last, at ends of epochs if short."""
    step = first
    while True:
        step = -(-step // per_epoch) * per_epoch if per_epoch <= step else step
        yield step
        step += max(step // 4, 1)


def still_falling(losses: np.ndarray, per_epoch: int, n_value: float) -> bool:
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


@dataclass
class Schedule:
    """When the rate decays and when the fit ends. `total` is None until that is known."""

    per_epoch: int
    n_value: int
    has_rows: bool
    total: int | None
    decay_from: int = NEVER
    gave_up: bool = False

    def __post_init__(self) -> None:
        if self.total is not None:
            self.decay_from = self.total // (1 + _DECAY_PER_LEVEL)

    @property
    def decay_steps(self) -> int:
        return max((self.total or 0) - self.decay_from, 1)

    def _level_steps(self, end: int) -> int:
        return max(_LEVEL_STEPS[end], _LEVEL_EPOCHS[end] * self.per_epoch * self.has_rows)

    def next_stop(self, step: int) -> int:
        """The next step after this one at which `review` must be called, or the last of all."""
        if self.total is not None:
            return self.total
        return next(s for s in reviews(self._level_steps(0), self.per_epoch) if s > step)

    def review(self, losses: np.ndarray, misfit: Callable[[], float]) -> None:
        """Start the decay if the loss has levelled off, or if it never seems to.

        Sites that the covariates do not explain (`misfit` above 1) leave more to memorise.
        """
        falling = still_falling(losses, self.per_epoch, self.n_value)
        if falling and (excess := misfit() - 1) > 0:
            falling = still_falling(losses, self.per_epoch, self.n_value * (1 + 2 * excess))
        if not falling or len(losses) >= self._level_steps(1):
            self.decay_from, self.gave_up = len(losses), falling
            self.total = (1 + _DECAY_PER_LEVEL) * len(losses)

    def settled(self, losses: np.ndarray) -> bool:
        """Whether a fit of a given length was long enough, and its loss no longer fell."""
        if len(losses) < self._level_steps(0) // 4:
            return False
        return not still_falling(losses, self.per_epoch, self.n_value)
