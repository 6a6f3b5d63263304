"""A fit under way, and the loop that cuts its steps into runs and lets hooks act between those."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from hvi._data.arrays import Ids
from hvi._data.batch import Batch
from hvi._devices.hosts import Hosts
from hvi._devices.threads import deferred_interrupt
from hvi._fit.step import TrainState
from hvi._guide.training import Hook
from hvi._model.parameters import Zeta
from hvi._objective.loss import Objective
from hvi._problem.failures import naming_sites
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem
from hvi._types import PyTree, Seed

T = TypeVar("T", bound="Trainer")
_SECONDS_PER_RUN = 0.2  # how long Ctrl-C and the progress bar may have to wait


class Settings(NamedTuple):
    """What decides the course of a fit, apart from its problem and its key.

    Attributes:
        solver: The method's own settings.
        extensible: Whether more epochs would begin with the same steps.
        n_site: The sites that simulated ones stand for.
        width, length: The sites in a step, and the steps in a block.
        start: The shared values that it begins with.
    """

    solver: tuple[object, ...]
    extensible: bool
    n_site: int | None
    n_batch: int | None
    n_draw: int
    width: int
    length: int
    start: PyTree


class Trainer(ABC):
    """A fit under way, by any method.

    Attributes:
        method: What users and checkpoints call it.
        sites_only: Whether the shared values stay as they are.
        open_ended: No `total` number of steps was given.
        survives_errors: Whether the state is whole after the process model has raised one.
        first_step_ended: The time at which compiling was over.
    """

    method: str
    state: TrainState
    per_epoch, survives_errors = 1, True

    def __init__(
        self,
        prob: HybridProblem,
        objective: Objective,
        seed: Seed,
        total: int | None,
        sites_only: bool,
    ) -> None:
        self.prob, self.objective, self.seed, self.sites_only = prob, objective, seed, sites_only
        self.hosts = Hosts.of(objective.places)
        self.open_ended, self.first_step_ended = total is None, math.nan

    @property
    def step(self) -> int:
        return self.state.step

    @abstractmethod
    def settings(self) -> Settings: ...

    def placed(self, tree: PyTree) -> PyTree:
        """A part of the state, moved to where the method keeps it."""
        return tree

    def set_carry(self, carry: PyTree) -> None:
        """Go on from a carry that is in NumPy."""
        self.state.carry = carry

    def set_inactive(self, **values: PyTree) -> None:
        self.state.inactive = self.state.inactive | self.placed(values)

    def furthest(self) -> int:
        """The step at which the next run must end."""
        return self.step + 1

    @abstractmethod
    def advance(self, stop: int) -> None:
        """Step up to `stop`. If the process model raises, the state is that before its step."""

    @property
    def running(self) -> Model:
        """The model that the steps run."""
        return self.prob.model

    @abstractmethod
    def next_arguments(self) -> tuple[Zeta, Batch, Ids]:
        """What the process model gets in the next step, and the ids of its sites."""

    @abstractmethod
    def problem(self, carry: PyTree = None) -> HybridProblem:
        """The problem with the values of `carry`, or with the current ones."""

    @abstractmethod
    def concluded(self, carry: PyTree, reason: str, converged: bool) -> HybridProblem:
        """`problem`, with all that follows from its values."""

    @abstractmethod
    def faults(self, probo: HybridProblem, reason: str) -> str:
        """What was not finite, and where; or nothing."""

    def typical(self, probo: HybridProblem) -> HybridProblem | None:
        """`probo` with training sites like those of the steps, if there are any."""
        return probo

    def close(self) -> None:  # noqa: B027
        """Stop any work in the background."""


class Ending(Hook[T]):
    """The hook that sets a fit's length. `unsettled` says what showed that it was too short."""

    unsettled = "the loss had not levelled off"

    def levelled_off(self, fit: T) -> bool:
        """Whether a fit of a given length has converged."""
        raise NotImplementedError

    def reason(self, fit: T) -> str | None:
        if fit.state.total is None or fit.step < fit.state.total:
            return None
        return "max_steps" if fit.state.gave_up else "converged" if fit.open_ended else "epochs"


def run(fit: Trainer, hooks: Sequence[Hook[Any]]) -> str:
    """Step until a hook gives a reason to stop. How runs are cut does not change the result."""
    with deferred_interrupt() as pressed, contextlib.ExitStack() as closing:
        for close in (fit.close, *(hook.close for hook in hooks)):
            closing.callback(close)
        try:
            return _runs(fit, hooks, pressed)
        except KeyboardInterrupt:
            arrays = jax.tree.leaves(fit.state.carry)
            if any(isinstance(a, jax.Array) and a.is_deleted() for a in arrays):
                raise
        except Exception:
            # Ctrl-C also reaches the programs that a host model runs, and makes them fail.
            if fit.prob.model.process.traceable or not pressed.is_set():
                raise
    return "interrupted"


def _runs(fit: Trainer, hooks: Sequence[Hook[Any]], pressed: threading.Event) -> str:
    def last_reason() -> str | None:
        return next(filter(None, (hook.reason(fit) for hook in reversed(hooks))), None)

    def arguments() -> tuple[Zeta, Batch, Ids]:
        if pressed.is_set():
            raise InterruptedError  # the error comes from Ctrl-C, not from a site
        return fit.next_arguments()

    @contextlib.contextmanager
    def settled_on_failure(between_steps: bool) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # A second Ctrl-C can come at any point, even halfway through a step.
            for hook in hooks if between_steps and fit.step and not pressed.is_set() else ():
                hook.settle(fit, True)
            raise

    for hook in hooks:
        hook.start(fit)
    length, reason, hosts = 1, last_reason(), fit.hosts
    while reason is None:
        start, began = fit.step, time.perf_counter()
        stop = hosts.minimum(
            min(start + length, fit.furthest(), *(h.next_stop(fit) for h in hooks))
        )
        with settled_on_failure(fit.survives_errors), naming_sites(fit.running, arguments):
            fit.advance(stop)
        ended = time.perf_counter()
        if math.isnan(fit.first_step_ended):
            fit.first_step_ended = ended
        pace = (fit.step - start) / max(ended - began, 1e-9)
        length = max(min(int(_SECONDS_PER_RUN * pace), 32 * length), 1)
        with hosts.together():
            for hook in hooks:
                with settled_on_failure(hook.watches):
                    hook.act(fit)
            reason = last_reason() or ("interrupted" if pressed.is_set() else None)
        reason = hosts.first(reason, ("callback", "interrupted"))
        with hosts.together():
            for hook in hooks:
                hook.settle(fit, reason is not None)
    return reason
