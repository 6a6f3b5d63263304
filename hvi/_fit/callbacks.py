"""What a callback sees, the ready-made callback, and the progress bar."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hvi._errors import require_count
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
    """A callback that prints the loss every so many steps."""
    return PrintLoss(require_count("every", every))


class Progress:
    """A progress bar on standard error. "auto" shows it in a terminal or a notebook."""

    def __init__(self, progress: bool | str, step: int) -> None:
        self._bar: Any = None
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if watched if progress == "auto" else progress:
            from tqdm import tqdm

            delay = 0.5 if progress == "auto" else 0
            self._bar = tqdm(initial=step, unit="step", leave=progress is True, delay=delay)

    def show(self, step: int, total: int | None, loss: float) -> None:
        if self._bar is not None:
            self._bar.total, self._bar.postfix = total, f"loss {loss:.6g}"
            self._bar.update(step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
