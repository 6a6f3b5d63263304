"""Timing the steps of a fit, by the engine that would take them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hvi._devices.placement import Places
from hvi._devices.threads import n_core, one_blas_thread
from hvi._fit.engines import Run, Staged, send
from hvi._fit.feeds import stored_feed
from hvi._fit.gradient import GradientTrainer
from hvi._fit.messages.sweeps import newton_sweep
from hvi._fit.messages.trainer import MessageTrainer
from hvi._fit.solvers import HybridPosteriorSolver, Solver, particles_of
from hvi._fit.step import Clock
from hvi._guide.approximations import has_site_effects
from hvi._jax.random import seed_of
from hvi._population.mode import ITERATIONS
from hvi._problem.problem import HybridProblem
from hvi._types import PyTree

_SECONDS_PER_ROUND = 0.04  # of gradient steps, which are timed together


def _seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - began, result


class Trial(ABC):
    """A throwaway fit on one placement, compiled and ready to be timed."""

    @abstractmethod
    def step(self) -> float:
        """The seconds of a step."""

    @abstractmethod
    def parts(self) -> list[float]:
        """The seconds of a step in stage M, in stage P and in transfers."""


class GradientTrial(Trial):
    """A step is one batch's gradient and update."""

    def __init__(self, prob: HybridProblem, solver: Solver, places: Places) -> None:
        particles, seed = particles_of(solver, prob.model, places), seed_of(0)
        feed = stored_feed(prob, particles, seed)
        self._fit = fit = GradientTrainer(prob, solver, particles, seed, feed)
        try:
            times, blocks = zip(
                *(_seconds(lambda: fit.make_block(0)) for _ in range(3)), strict=True
            )
        finally:
            feed.close()
        self._feeding, self._block = min(times) / feed.length, blocks[0]
        self._run(1)
        self._count = 1
        for _ in range(2):
            count = int(np.clip(_SECONDS_PER_ROUND / self.step(), 1, feed.length))
            self._count = fit.hosts.minimum(count)

    def _run(self, count: int) -> None:
        fit = self._fit
        fit.engine.run(fit.state, Run(fit.constants, self._block, Clock(0, 0, count)))

    def step(self) -> float:
        """The seconds of a step, with its share of gathering the batches."""
        return _seconds(lambda: self._run(self._count))[0] / self._count + self._feeding

    def parts(self) -> list[float]:
        fit, block, places = self._fit, self._block, self._fit.objective.places
        engine = fit.engine if isinstance(fit.engine, Staged) else Staged(fit.stepper)
        state, constants = fit.state, fit.constants

        def once() -> np.ndarray:
            spent, sums = np.zeros(3), None

            def timed(part: int, method: Callable[..., Any], *args: PyTree) -> Any:
                seconds, result = _seconds(lambda: method(*args))
                spent[part] += seconds
                return result

            for chunk in range(fit.stepper.particles.n_chunk):
                times = np.array(Clock(0, 0, chunk), np.int32)
                zeta = timed(0, engine.forward, state.carry, constants, block.M, times)
                _, zeta_bar = timed(
                    1, engine.process, block.P, times, timed(2, send, zeta, places.P)
                )
                zeta_bar = timed(2, send, zeta_bar, places.M)
                sums = timed(0, engine.backward, state, constants, block.M, times, zeta_bar, sums)
            return spent * [1, 1, places.M != places.P]

        once()
        return list(np.median([once() for _ in range(min(2 + self._count, 15))], axis=0))


class MessageTrial(Trial):
    """A step works once through the sites, and then fits g to them. Each part has its transfers."""

    def __init__(self, prob: HybridProblem, solver: HybridPosteriorSolver, places: Places) -> None:
        objective = particles_of(solver, prob.model, places).objective
        self._fit = MessageTrainer(prob, solver, objective, seed_of(0))
        self.parts()

    def step(self) -> float:
        return sum(self.parts())

    def parts(self) -> list[float]:
        engine = self._fit.engine
        progress = self._fit.state.carry
        g = engine.population.g
        beta = progress.estimate.beta
        # The first chunk goes alone, and then each core takes one.
        sites = engine.sites[: engine.workers.likelihoods.width * (1 + 2 * n_core())]
        with np.errstate(all="ignore"), one_blas_thread:
            of_g = _seconds(lambda: g.pull_back(beta, g.centres(beta)[0]))[0]
            of_sites = _seconds(lambda: newton_sweep(engine, progress, sites).modes)[0]
        return [ITERATIONS * of_g, of_sites * engine.n_site / len(sites), 0.0]


def trial_of(prob: HybridProblem, solver: Solver, places: Places) -> Trial:
    if isinstance(solver, HybridPosteriorSolver) and has_site_effects(prob.model.guide):
        return MessageTrial(prob, solver, places)
    return GradientTrial(prob, solver, places)
