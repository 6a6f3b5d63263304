"""What a fit by messages works with, what it knows, and the stages that it goes through."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from hvi._fit.messages.inner import InnerOptimiser, Training, Weights
from hvi._fit.messages.likelihoods import Setting, Sites
from hvi._fit.messages.workers import Workers
from hvi._population.complexity.adaptation import Complexity
from hvi._population.population import Estimate, Population
from hvi._sites.factor import Factors
from hvi._sites.search import Modes
from hvi._sites.settings import Space
from hvi._sites.visit import Tally

_ALL_BUT_ROUNDING = 0.999


class Phase(enum.IntEnum):
    """The stages, in the order in which they first come."""

    APPROACH = 0
    MODES = 1
    OTHER_STARTS = 2
    LEARNING = 3
    VISITS = 4


class Course(NamedTuple):
    """Where a fit stands among its stages.

    Attributes:
        age: The steps that it has taken in this `phase` since it last entered it.
        n_sweep: Those that it has spent on the search for modes.
        n_restart: How often the sites have tried other starts.
        reweighted: Whether the search has begun again under other likelihood weights.
        recent: The losses of the last two sweeps.
        level_at: The age from which the inner networks' learning rate decays, or 0 until then.
        fresh: The share of the factors that is new since the population was fitted to them.
        moved: In posterior sds, how far anything moved between the last two reviews.
        converged: Whether the last review found the fit settled.
    """

    phase: np.ndarray
    age: np.ndarray
    n_sweep: np.ndarray
    n_restart: np.ndarray
    reweighted: np.ndarray
    recent: np.ndarray
    level_at: np.ndarray
    fresh: np.ndarray
    moved: np.ndarray
    converged: np.ndarray

    @staticmethod
    def first(phase: Phase) -> Course:
        return Course(
            phase=np.array(int(phase)),
            age=np.array(0),
            n_sweep=np.array(0),
            n_restart=np.array(0),
            reweighted=np.array(False),
            recent=np.full(2, np.inf),
            level_at=np.array(0),
            fresh=np.array(0.0),
            moved=np.array(np.inf),
            converged=np.array(False),
        )


class Progress(NamedTuple):
    """All that a fit by messages knows, in NumPy. Sites are in the order of their ids.

    Attributes:
        fitted: The factors that the estimate was last fitted to.
        counts: Each site's observations, times the weight that they have.
        weights: The likelihood's, where the fit derives them.
        training: That of the inner networks, if there are any.
        reviewed: Where everything lay at the last review.
        last_moves: How far it had moved then, in posterior sds.
    """

    course: Course
    factors: Factors
    fitted: Factors
    modes: Modes
    tally: Tally
    estimate: Estimate
    counts: Float[np.ndarray, " site"]
    weights: Float[np.ndarray, "stream site"] | None
    training: Training | None
    reviewed: list[np.ndarray]
    last_moves: list[np.ndarray]

    @property
    def phase(self) -> Phase:
        return Phase(int(self.course.phase))

    @property
    def failed(self) -> Bool[np.ndarray, " site"]:
        """The sites at which nothing has been finite."""
        if self.tally.clock.any():
            return self.tally.lost > _ALL_BUT_ROUNDING
        return ~np.isfinite(self.modes.loss)

    def with_course(self, **changes: ArrayLike) -> Progress:
        typed = {k: np.array(v, getattr(self.course, k).dtype) for k, v in changes.items()}
        return self._replace(course=self.course._replace(**typed))

    def entering(self, phase: Phase) -> Progress:
        return self.with_course(phase=phase, age=0, recent=[np.inf] * 2)

    def setting(self, turn: int) -> Setting:
        return Setting(self.weights, self.training.weights if self.training else {}, turn)

    def reweighted(self, weights: Float[np.ndarray, "stream site"]) -> Progress:
        """With other likelihood weights. They scale the factors, roughly where streams differ."""
        assert self.weights is not None
        if np.array_equal(weights, self.weights):
            return self
        ratio = np.mean(weights / self.weights, axis=0)
        factors = Factors(*(ratio * a for a in self.factors))
        progress = self._replace(factors=factors, weights=weights, counts=ratio * self.counts)
        return progress.with_course(recent=[np.inf] * 2)


@dataclass(frozen=True)
class Engine:
    """The parts of a fit that no step changes.

    Attributes:
        complexity: What chooses the form of g.
        inner_optimiser: What trains the inner networks, unless there is nothing to train.
        blind: The coordinates that change the likelihood, and have no gradient.
        windowed: Whether each visit sees only a window of a site's rows.
    """

    population: Population
    complexity: Complexity
    workers: Workers
    inner_optimiser: InnerOptimiser | None
    windowed: bool
    seed: tuple[int, ...]
    blind: tuple[int, ...] = ()

    @property
    def space(self) -> Space:
        return self.population.space

    @property
    def n_site(self) -> int:
        return self.population.g.n_site

    @property
    def sites(self) -> Sites:
        return np.arange(self.n_site)

    @property
    def after_search(self) -> Phase:
        return Phase.VISITS if self.inner_optimiser is None else Phase.LEARNING

    def first_training(self, weights: Weights) -> Training | None:
        if self.inner_optimiser is None:
            return Training(weights, None) if weights else None
        return self.inner_optimiser.start(weights)

    def rng(self, progress: Progress) -> np.random.Generator:
        """That of the next step. It depends on nothing but the key and the course."""
        course = progress.course
        counts = course.phase, course.age, course.n_sweep, course.n_restart
        return np.random.default_rng([*self.seed, *map(int, counts)])


class Schedule(NamedTuple):
    """The steps around the next one.

    Attributes:
        losses: Those of the steps so far.
        n_left: How many there are to take, this one included, if the user has said so.
    """

    losses: Float[np.ndarray, " step"]
    n_left: int | None


class Stage(ABC):
    """One way to improve a fit."""

    @abstractmethod
    def step(
        self, engine: Engine, progress: Progress, schedule: Schedule
    ) -> tuple[Progress, float]:
        """The progress after one step, perhaps in another phase; and the loss."""
