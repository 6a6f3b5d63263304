"""Timing a fit's step on each placement of its two stages, and choosing the fastest."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hvi._devices.hosts import Team
from hvi._devices.movers import GDevs, device_mesh, identity, local_gpus
from hvi._devices.place import Places, places_of
from hvi._fit.feeds import Block, stored_feed
from hvi._fit.fitter import Fitter, particles_of
from hvi._fit.schedule import NEVER
from hvi._fit.solvers import Solver
from hvi._fit.staged import Staged
from hvi._fit.step import Clock
from hvi._jax.random import key_words
from hvi._predict.selection import require_problem
from hvi._problem.problem import HybridProblem

_ROUNDS, _SECONDS_PER_ROUND = 5, 0.04
_TIE = 1.03  # an earlier, simpler placement wins unless it is slower by more than this
_MOST_REMEMBERED = 64
_chosen: dict[Any, GDevs] = {}


@dataclass(frozen=True)
class Placement:
    """One placement, with its seconds per step.

    Attributes:
        gdevs: What to pass to `solve`.
        step: A whole step, as `solve` runs it. Infinite if it does not fit in memory.
        stage_M, stage_P, transfers: The parts of a step when each is run and awaited on its own.
            A fused step takes less than their sum.
    """

    gdevs: GDevs
    step: float
    stage_M: float = math.nan
    stage_P: float = math.nan
    transfers: float = math.nan

    @property
    def name(self) -> str:
        """Where the stages run, in words."""
        places = places_of(self.gdevs)
        return f"both: {places.M}" if places.M == places.P else f"M: {places.M}; P: {places.P}"


@dataclass(frozen=True, repr=False)
class PlacementTimes:
    """The result of `compare_placements`. `placements` are in the order they were tried."""

    placements: tuple[Placement, ...]

    @property
    def best(self) -> Placement:
        """The fastest placement, or the first one that is within 3% of it."""
        least = min(p.step for p in self.placements)
        return next(p for p in self.placements if p.step <= _TIE * least)

    @property
    def why(self) -> str:
        """Why the best placement beats the next."""
        best = self.best
        others = [p for p in self.placements if p is not best and math.isfinite(p.step)]
        if not others:
            return "No other placement could be timed."
        rival = min(others, key=lambda p: p.step)
        if rival.step <= _TIE * best.step:
            return f"It ties with [{rival.name}], and comes first."
        lead = f"It is {rival.step / best.step:.2f} times as fast as [{rival.name}]"
        parts = {"stage_M": "stage M", "stage_P": "stage P", "transfers": "transfers"}
        saved = {text: getattr(rival, k) - getattr(best, k) for k, text in parts.items()}
        most, apart = max(saved, key=saved.__getitem__), places_of(rival.gdevs)
        if apart.M != apart.P and sum(saved.values()) < (rival.step - best.step) / 2:
            return f"{lead}, whose stages are on different devices and are called one by one."
        if saved[most] <= 0:
            return f"{lead}, though neither stage alone is: a step has less overhead there."
        return f"{lead}, mostly from less time in {most}."

    def __repr__(self) -> str:
        import pandas as pd

        rows = [
            [f"{1e3 * t:.3f}" for t in (p.step, p.stage_M, p.stage_P, p.transfers)]
            if p.step < math.inf
            else ["out of memory", "", "", ""]
            for p in self.placements
        ]
        columns = pd.Index(["step", "stage M", "stage P", "transfers"], name="ms per step")
        table = pd.DataFrame(rows, [p.name for p in self.placements], columns)
        return f"{table.to_string(col_space=10)}\nBest is [{self.best.name}]. {self.why}"


def available_placements(prob: HybridProblem) -> list[GDevs]:
    """The placements on this process's devices that can be the fastest, simplest first."""
    gpus, found = local_gpus(), [GDevs()]
    if gpus:
        found += [GDevs(gpus[0], gpus[0])] * (not prob.model.on_host)
        found += [GDevs(gpus[0], identity)]
        found += [GDevs(identity, gpus[0])] * (not prob.model.on_host)
    devices = gpus or jax.local_devices(backend="cpu")
    if len(devices) > 1 and not prob.model.on_host:
        meshes = device_mesh(devices, "sites"), device_mesh(devices, "particles")
        found += [GDevs(mesh, mesh) for mesh in meshes]
    return found


def _seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - began, result


class _Trial:
    """A throwaway fit on one placement."""

    def __init__(self, prob: HybridProblem, solver: Solver, places: Places) -> None:
        particles, words = particles_of(prob, solver, places), key_words(0)
        self._feed, self._team = stored_feed(prob, particles, words), Team.of(places)
        self._fitter = Fitter(prob, solver, particles, words, self._feed.shared)
        try:
            times, blocks = zip(*(_seconds(self._next) for _ in range(3)), strict=True)
        finally:
            self._feed.close()
        self._feeding, self._block = min(times) / self._feed.length, blocks[0]
        self._run(1)
        self._count = 1
        for _ in range(2):
            count = int(np.clip(_SECONDS_PER_ROUND / self.step(), 1, self._feed.length))
            self._count = self._team.least(count)

    def _next(self) -> Block:
        return self._fitter.with_noise(self._feed.block(0), 0)

    def _run(self, count: int) -> None:
        self._fitter.engine.run(self._block, Clock(0, 0, count, NEVER, 1, False), [])

    def step(self) -> float:
        """The seconds of a step, with its share of gathering the batches."""
        return _seconds(lambda: self._run(self._count))[0] / self._count + self._feeding

    def parts(self) -> list[float]:
        """The seconds of a step in stage M, in stage P and in transfers."""
        fitter, block = self._fitter, self._block
        engine = fitter.engine
        if not isinstance(engine, Staged):
            engine = Staged(fitter.stepper, engine.constants, engine.given, engine.carry)
        places = fitter.stepper.objective.places

        def once() -> np.ndarray:
            spent, sums = np.zeros(3), None

            def timed(part: int, method: Any, *args: Any) -> Any:
                seconds, result = _seconds(lambda: method(*args))
                spent[part] += seconds
                return result

            for chunk in range(fitter.stepper.particles.n_chunk):
                times = np.array(Clock(0, 0, chunk, NEVER, 1, False), np.int32)
                zeta = timed(2, engine.to_P, timed(0, engine.forward, block, times))
                zeta_bar = timed(2, engine.to_M, timed(1, engine.process, block, times, zeta)[1])
                sums = timed(0, engine.backward, block, times, zeta_bar, sums)
            return spent * [1, 1, places.M != places.P]

        once()
        return list(np.median([once() for _ in range(min(2 + self._count, 15))], axis=0))


def _timed(
    prob: HybridProblem, solver: Solver, candidates: Sequence[GDevs], parts: bool
) -> PlacementTimes:
    trials: dict[int, _Trial] = {}
    for k, gdevs in enumerate(candidates):
        try:
            trials[k] = _Trial(prob, solver, places_of(gdevs))
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            no_room = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            if not no_room or (not trials and k == len(candidates) - 1):
                raise
    # Taking turns spreads a passing load on the machine over all placements.
    rounds = [{k: trial.step() for k, trial in trials.items()} for _ in range(_ROUNDS)]
    found = []
    for k, gdevs in enumerate(candidates):
        seconds = [min(one.get(k, math.inf) for one in rounds)]
        seconds += trials[k].parts() if parts and k in trials else []
        found.append(Placement(gdevs, *map(float, seconds)))
    return PlacementTimes(tuple(found))


def _workload(prob: HybridProblem, solver: Solver, candidates: Sequence[GDevs]) -> Any:
    """What the cost of a step depends on."""
    data = prob.require_data()
    shapes = tuple(a.shape[1:] for a in jax.tree.leaves(data))
    settings = particles_of(prob, solver, places_of(None))
    return settings, prob.batch_size, shapes, data.on_disk, tuple(map(places_of, candidates))


def _remember(workload: Any, gdevs: GDevs) -> None:
    _chosen[workload] = gdevs
    if len(_chosen) > _MOST_REMEMBERED:
        del _chosen[next(iter(_chosen))]


def compare_placements(
    prob: HybridProblem,
    solver: Solver,
    candidates: Sequence[GDevs] | None = None,
    *,
    show: bool = True,
) -> PlacementTimes:
    """Time a step of a fit on each placement, and print the times and why the best one wins.

    Nothing is fitted. `result.best.gdevs` is the placement to pass to `solve`.

    Args:
        prob: The problem.
        solver: The solver, whose particles are part of the work.
        candidates: The `GDevs` to try. The default is the CPU, the first GPU for either stage or
            both, and meshes of this process's devices. `gdevs="auto"` then takes the winner.
        show: Print the result.
    """
    require_problem(prob)
    tried = available_placements(prob) if candidates is None else candidates
    if not (isinstance(tried, Sequence) and tried and all(isinstance(g, GDevs) for g in tried)):
        raise TypeError(f"candidates must be a list of hvi.GDevs, got {candidates!r}.")
    found = _timed(prob, solver, tried, parts=True)
    if any(Team.of(places_of(gdevs)).size > 1 for gdevs in tried):  # all must pick the same
        team = Team(jax.process_count(), jax.process_index())
        steps = team.gathered(np.array([p.step for p in found.placements], np.float32)).max(axis=0)
        pairs = zip(found.placements, steps.tolist(), strict=True)
        found = PlacementTimes(tuple(dataclasses.replace(p, step=step) for p, step in pairs))
    _remember(_workload(prob, solver, tried), found.best.gdevs)
    if show:
        print(found)
    return found


def places_for(prob: HybridProblem, solver: Solver, gdevs: GDevs | str | None) -> Places:
    """Resolve a fit's `gdevs`. "auto" times the placements, once for each kind of step."""
    if gdevs != "auto":
        return places_of(gdevs)
    candidates = available_placements(prob)
    if len(candidates) == 1:
        return places_of(candidates[0])
    workload = _workload(prob, solver, candidates)
    if workload not in _chosen:
        _remember(workload, _timed(prob, solver, candidates, parts=False).best.gdevs)
    return places_of(_chosen[workload])
