"""Watching a fit: the user's callback, the ready-made one, and the progress bar."""

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from hvi._errors import require_count
from hvi._fit.loop import Trainer
from hvi._guide.training import Hook
from hvi._problem.problem import HybridProblem


@dataclass(frozen=True)
class FitState:
    """What a callback is given. The callback returns True to stop the fit.

    A callback is called at the end of each epoch, or, if it has an attribute `every`, each
    time that many steps have passed.

    Attributes:
        step: The number of steps so far.
        epoch: The number of whole epochs so far.
        loss: The last step's loss.
    """

    step: int
    epoch: int
    loss: float
    _problem: Callable[[], HybridProblem] = field(repr=False)

    @functools.cached_property
    def probo(self) -> HybridProblem:
        """The problem as fitted so far. It is copied from the device only if asked for."""
        return self._problem()


@dataclass(frozen=True)
class PrintLoss:
    """Prints the loss. It never stops a fit, so the steps do not wait for it."""

    every: int

    def __call__(self, state: FitState) -> bool:
        print(f"step {state.step}, epoch {state.epoch}: loss {state.loss:.6g}")
        return False


def callback_loss(every: int = 100) -> Callable[[FitState], bool]:
    """A callback that prints the loss every so many steps.

    Args:
        every: The steps between two lines.

    Returns:
        A function for `solve(callback=...)`, which never stops the fit.
    """
    return PrintLoss(require_count("every", every))


def _state_at(fit: Trainer, step: int) -> FitState:
    return FitState(step, step // fit.per_epoch, float(fit.state.losses[step - 1]), fit.problem)


@dataclass
class _Callback(Hook[Trainer]):
    """Stops the steps for the user's function."""

    callback: Callable[[FitState], object]
    every: int
    _reason: str | None = None

    watches = True

    def next_stop(self, fit: Trainer) -> int:
        return (fit.step // self.every + 1) * self.every

    def act(self, fit: Trainer) -> None:
        if fit.step % self.every:
            return
        try:
            state = _state_at(fit, fit.step)
            weak, answer = weakref.ref(state), self.callback(state)
            del state
            if (kept := weak()) is not None:
                kept.probo  # noqa: B018  the callback keeps it, so copy before steps overwrite it
            if isinstance(answer, bool | np.bool_ | jax.Array) and answer:
                self._reason = "callback"
        except KeyboardInterrupt:
            self._reason = "interrupted"

    def reason(self, fit: Trainer) -> str | None:
        return self._reason


@dataclass
class _LossPrinter(Hook[Trainer]):
    """Prints the losses of the last run, which needs no stop at their steps."""

    callback: PrintLoss
    _seen: int = 0

    def start(self, fit: Trainer) -> None:
        self._seen = fit.step

    def act(self, fit: Trainer) -> None:
        every = self.callback.every
        for step in range((self._seen // every + 1) * every, fit.step + 1, every):
            self.callback(_state_at(fit, step))
        self._seen = fit.step


def callback_hook(callback: Callable[[FitState], object], per_epoch: int) -> Hook[Trainer]:
    if isinstance(callback, PrintLoss):
        return _LossPrinter(callback)
    return _Callback(
        callback, require_count("callback.every", getattr(callback, "every", per_epoch))
    )


class ProgressBar:
    """A progress bar on standard error. "auto" shows it in a terminal or a notebook."""

    def __init__(self, progress: bool | str, step: int, unit: str = "step") -> None:
        self._bar: Any = None
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if watched if progress == "auto" else progress:
            from tqdm import tqdm

            delay = 0.5 if progress == "auto" else 0
            self._bar = tqdm(initial=step, unit=unit, leave=progress is True, delay=delay)

    def show(self, step: int, total: int | None, loss: float | None = None) -> None:
        if self._bar is not None:
            self._bar.total, self._bar.postfix = total, None if loss is None else f"loss {loss:.6g}"
            self._bar.update(step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Progress(Hook[Trainer]):
    def __init__(self, progress: bool | str) -> None:
        self._progress, self._bar = progress, ProgressBar(False, 0)

    def start(self, fit: Trainer) -> None:
        self._bar = ProgressBar(fit.hosts.leads and self._progress, fit.step)

    def act(self, fit: Trainer) -> None:
        self._bar.show(fit.step, fit.state.total, fit.state.losses[-1])

    def close(self) -> None:
        self._bar.close()
