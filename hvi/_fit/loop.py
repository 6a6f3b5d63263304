"""The loop around the compiled steps: it cuts them into runs, and acts between those."""

import contextlib
import dataclasses
import math
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from hvi._devices.hosts import Team
from hvi._errors import listing
from hvi._fit.callbacks import FitState, PrintLoss, Progress
from hvi._fit.checkpoint import Checkpoint
from hvi._fit.faults import SkippedSteps
from hvi._fit.feeds import Block, Feed, ResidentFeed
from hvi._fit.fitter import Fitter
from hvi._fit.fused import Fused
from hvi._fit.interrupts import deferred_interrupt
from hvi._fit.laplace import occam_slopes
from hvi._fit.online import OnlineFeed
from hvi._fit.patience import Patience
from hvi._fit.residuals import site_misfit
from hvi._fit.schedule import NEVER, Schedule, reviews
from hvi._fit.step import Clock

_SECONDS_PER_RUN = 0.2  # how long Ctrl-C and the progress bar may have to wait
_FIRST_OCCAM_STEP = 200


@dataclasses.dataclass
class Loop:
    """Steps a fit until there is a reason to stop. How runs are cut does not change the result.

    Attributes:
        open_ended: No number of epochs was given.
        occam: Whether Omega's Occam term is to be kept up to date.
        every: The steps between calls of `callback`.
    """

    fitter: Fitter
    feed: Feed
    schedule: Schedule
    open_ended: bool
    occam: bool
    callback: Callable[[FitState], Any] | None
    every: int
    patience: Patience | None
    checkpoint: Checkpoint | None

    def __post_init__(self) -> None:
        self.step, self.first_step_ended = 0, math.nan
        self.skipped = SkippedSteps(self.feed.batches)
        self._losses: list[np.ndarray] = [np.zeros(0, self.fitter.stepper.objective.model.dtype)]
        self._latest: tuple[int, Block] | None = None
        self._next_occam = self._next_review = 0
        self._pauses = not (self.callback is None or isinstance(self.callback, PrintLoss))
        self._team = Team.of(self.fitter.stepper.objective.places)

    @property
    def losses(self) -> np.ndarray:
        return np.concatenate(self._losses)

    def run(self, progress: bool | str) -> str:
        """Step to the end, and say why it ended."""
        bar, length, reason, team = None, 1, None, self._team
        with deferred_interrupt() as pressed:
            self._pressed = pressed
            try:
                self._require_same_fit()
                self._resume()
                bar, reason = Progress(team.leads and progress, self.step), self._ended()
                while reason is None:
                    start, began = self.step, time.perf_counter()
                    parts = len(self._losses)
                    stop = team.least(min(self._next_stop(), self.step + length))
                    with self._saved_on_failure(self.fitter.stepper.objective.model.on_host):
                        self._advance(stop)
                    ended = time.perf_counter()
                    if math.isnan(self.first_step_ended):
                        self.first_step_ended = ended
                    pace = (self.step - start) / max(ended - began, 1e-9)
                    length = max(min(int(_SECONDS_PER_RUN * pace), 32 * length), 1)
                    bar.show(self.step, self.schedule.total, self._losses[-1][-1])
                    self._report(start, parts)
                    with team.together():
                        reason = self._act() or ("interrupted" if pressed.is_set() else None)
                    reason = team.first(reason, ("callback", "interrupted"))
                    with team.together():
                        if team.leads and self.checkpoint and (reason or self.checkpoint.due()):
                            self._save()
            except KeyboardInterrupt:
                if any(a.is_deleted() for a in jax.tree.leaves(self.fitter.engine.carry)):
                    raise
                reason = "interrupted"
            except Exception:
                # Ctrl-C also reaches the programs that a host model runs, and makes them fail.
                if not (pressed.is_set() and self.fitter.stepper.objective.model.on_host):
                    raise
                reason = "interrupted"
            finally:
                self.feed.close()
                if bar is not None:
                    bar.close()
        return reason

    def _require_same_fit(self) -> None:
        """Refuse processes that would wait for each other in vain, or mix two fits."""
        if self._team.size == 1:
            return
        batches, start = self.feed.batches, self.fitter.engine.carry.shared
        numbers = {
            "key": hash(batches.seed) % 2**32,
            "number of sites": batches.n_site,
            "n_batch": batches.width,
            "shape of the data": self.feed.length,
            "n_MC": self.fitter.stepper.particles.count,
            "epochs": -1 if self.schedule.total is None else self.schedule.total,
            "patience": self.patience.epochs if self.patience else 0,
            "start values": float(sum(np.abs(np.asarray(a)).sum() for a in start)),
        }
        if differing := self._team.differing(numbers):
            raise ValueError(
                f"The processes differ in {listing(differing)}. Give each the same key, solver "
                "and problem, with all its sites; each then reads only its own share."
            )

    @contextlib.contextmanager
    def _saved_on_failure(self, users_code: bool = True) -> Iterator[None]:
        """Write the checkpoint if a callback or a host model raises, which is between steps."""
        try:
            yield
        except BaseException:
            # A second Ctrl-C can come at any point, even halfway through a step.
            whole = users_code and self.step and not self._pressed.is_set()
            if whole and self.checkpoint and self._team.leads:
                self._save()
            raise

    def _next_stop(self) -> int:
        """The next step at which something other than a step is due."""
        per_epoch = self.schedule.per_epoch
        if self._next_review <= self.step:
            self._next_review = self.schedule.next_stop(self.step)
        if self._next_occam <= self.step:
            due = (s for s in reviews(_FIRST_OCCAM_STEP, per_epoch) if s > self.step)
            self._next_occam = next(due) if self.occam else NEVER
        periods = [self.feed.length]
        periods += [self.every] * self._pauses + [per_epoch] * bool(self.patience)
        return min(
            self._next_review, self._next_occam, *((self.step // k + 1) * k for k in periods)
        )

    def _block(self, j: int) -> Block:
        if self._latest is None or self._latest[0] != j:
            self._latest = j, self.fitter.with_noise(self.feed.block(j), j * self.feed.length)
        return self._latest[1]

    def _advance(self, stop: int) -> None:
        j, engine = self.step // self.feed.length, self.fitter.engine
        first, plan, found = j * self.feed.length, self.schedule, list[np.ndarray]()
        times = first, self.step - first, stop - first, plan.decay_from, plan.decay_steps
        args = self._block(j), Clock(*times, self.open_ended), found
        goes_on = stop == first + self.feed.length and stop != plan.total
        try:
            if goes_on and isinstance(engine, Fused) and isinstance(self.feed, ResidentFeed):
                engine.run(*args, meanwhile=lambda: self._block(j + 1))
            else:
                engine.run(*args)
        finally:
            for losses in found:
                self.skipped.note(self.step, losses)
                self._losses.append(losses)
                self.step += len(losses)

    def _ended(self) -> str | None:
        if self.patience and self.patience.waited >= self.patience.epochs:
            return "patience"
        if self.skipped.persistent:
            return "non_finite"
        if self.schedule.total is None or self.step < self.schedule.total:
            return None
        return (
            "max_steps" if self.schedule.gave_up else "converged" if self.open_ended else "epochs"
        )

    def _act(self) -> str | None:
        """Do what is due at this step, and say why to stop, if there is a reason."""
        if self.step == self._next_review and self.schedule.total is None:
            self.schedule.review(self.losses, self._misfit)
        if self.step == self._next_occam:
            self.fitter.hold(occam=occam_slopes(self.fitter.problem()))
        if self.patience and self.step % self.schedule.per_epoch == 0:
            self.patience.note(self.fitter)
        if self.callback is not None and self._pauses and self.step % self.every == 0:
            try:
                with self._saved_on_failure():
                    if self._call_back(self.callback):
                        return "callback"
            except KeyboardInterrupt:
                return "interrupted"
        return self._ended()

    def _misfit(self) -> float:
        """How far a covariate-only posterior is from stored sites' observations; else 0."""
        objective = self.fitter.stepper.objective
        if (
            objective.kind != "elbo"
            or objective.model.site_effects
            or isinstance(self.feed, OnlineFeed)
        ):
            return 0.0
        found = site_misfit(self.fitter.problem(), objective)
        return float(np.mean(np.where(np.isfinite(found), found, 0)))

    def _report(self, start: int, parts: int) -> None:
        """Give `callback_loss` the steps of the last run. It needs no pause at them."""
        if not isinstance(self.callback, PrintLoss):
            return
        recent = np.concatenate(self._losses[parts:])
        for step in range(start - start % self.every + self.every, self.step + 1, self.every):
            loss = float(recent[step - start - 1])
            self.callback(
                FitState(step, step // self.schedule.per_epoch, loss, self.fitter.problem)
            )

    def _call_back(self, callback: Callable[[FitState], Any]) -> bool:
        epoch, loss = self.step // self.schedule.per_epoch, float(self._losses[-1][-1])
        state = FitState(self.step, epoch, loss, self.fitter.problem)
        kept, answer = weakref.ref(state), callback(state)
        del state
        if (held := kept()) is not None:
            held.probo  # noqa: B018  the callback keeps it, so copy before the next steps overwrite
        return isinstance(answer, bool | np.bool_ | jax.Array) and bool(answer)

    def _save(self) -> None:
        assert self.checkpoint is not None
        plan, engine = self.schedule, self.fitter.engine
        numbers = {name: getattr(plan, name) for name in ("total", "decay_from", "gave_up")}
        groups = {"carry": engine.carry, "held": engine.constants.held, "losses": self.losses}
        if self.patience:
            numbers |= {"score": self.patience.score, "waited": self.patience.waited}
            groups["best"] = self.patience.best
        self.checkpoint.write(numbers, groups)

    def _resume(self) -> None:
        with self._team.together():
            saved = self.checkpoint.read() if self.checkpoint else None
        if self._team.differing({"steps": len(saved[1]["losses"][0]) if saved else 0}):
            raise ValueError(
                "The processes do not see the same checkpoint. Give each the same path, on a file "
                "system that they share."
            )
        if not saved:
            return
        assert self.checkpoint is not None
        (numbers, groups), plan, engine = saved, self.schedule, self.fitter.engine
        (losses,) = groups["losses"]
        refusal = self.checkpoint.refusal
        self._advance(1)  # f, py and the penalties are known only by what they compute
        if not np.allclose(self.losses, losses[:1], rtol=1e-4, equal_nan=True):
            raise refusal("it does not match the f, g, py, penalties or simulator")
        if not self.open_ended and len(losses) > (plan.total or 0):
            raise refusal("it is already past this fit's number of epochs")

        def restored(like: Any, name: str) -> Any:
            (leaves, structure), found = jax.tree.flatten(like), groups.get(name, [])
            if [(a.shape, a.dtype) for a in leaves] != [(a.shape, a.dtype) for a in found]:
                raise refusal("its arrays do not have the shapes of this fit's")
            return jax.tree.unflatten(structure, found)

        engine.carry = self.fitter.stepper.objective.places.M.put(restored(engine.carry, "carry"))
        self.fitter.hold(**restored(engine.constants.held, "held"))
        self._losses, self.step = [losses], len(losses)
        self.skipped = SkippedSteps(self.feed.batches)
        self.skipped.note(0, losses)
        if self.open_ended:
            plan.total, plan.decay_from, plan.gave_up = (
                numbers[name] for name in ("total", "decay_from", "gave_up")
            )
        if self.patience:
            self.patience.score, self.patience.waited = numbers["score"], numbers["waited"]
            self.patience.best = restored(engine.carry, "best") if "best" in groups else None
