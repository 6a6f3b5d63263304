"""Timing a fit's step on each placement of its two stages, and choosing the fastest."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from hvi._devices.hosts import Hosts
from hvi._devices.movers import GDevs, device_mesh, identity, local_cpus, local_gpus
from hvi._devices.placement import Places, host_places, places_of
from hvi._devices.threads import deferred_interrupt
from hvi._errors import warn
from hvi._fit.solvers import Solver, allows_site_effects, particles_of
from hvi._fit.trials import Trial, trial_of
from hvi._guide.approximations import has_site_effects
from hvi._jax.settings import is_out_of_memory, own_settings
from hvi._problem.defaults import settled, with_default_network
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, runnable

_ROUNDS = 5
_TIE = 1.03  # an earlier, simpler placement wins unless it is slower by more than this


@dataclass(frozen=True)
class Placement:
    """One placement, with its seconds per step.

    Attributes:
        gdevs: What to pass to `solve`.
        step: A whole step, as `solve` runs it. Infinite if it does not fit in memory.
        stage_M, stage_P, transfers: The parts of a step when each is run and awaited on its own.
            A fused step takes less than their sum. Under site effects the transfers are part of
            the stages' times.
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
    cpus, gpus, traceable = local_cpus(), local_gpus(), prob.model.process.traceable
    candidates = [GDevs()] if cpus or not gpus else []
    if gpus:
        candidates += [GDevs(gpus[0], gpus[0])] * (traceable or not cpus)
    if gpus and cpus:
        candidates += [GDevs(gpus[0], identity)]
        candidates += [GDevs(identity, gpus[0])] * traceable
    devices = gpus or cpus
    if len(devices) > 1 and traceable:
        meshes = device_mesh(devices, "sites"), device_mesh(devices, "particles")
        candidates += [GDevs(mesh, mesh) for mesh in meshes]
    return candidates


def _timed(
    prob: HybridProblem,
    solver: Solver,
    candidates: Sequence[GDevs],
    parts: bool,
    enough: Callable[[], bool] = lambda: False,
) -> PlacementTimes:
    """The times of the candidates that were compiled before there were `enough`."""
    trials: dict[int, Trial] = {}
    for k, gdevs in enumerate(candidates):
        if trials and enough():
            candidates = candidates[:k]
            break
        try:
            trials[k] = trial_of(prob, solver, places_of(gdevs))
        except Exception as error:
            if not is_out_of_memory(error) or (not trials and k == len(candidates) - 1):
                raise
    # Taking turns spreads a passing load on the machine over all placements.
    rounds = [{k: trial.step() for k, trial in trials.items()} for _ in range(_ROUNDS)]
    placements = []
    for k, gdevs in enumerate(candidates):
        seconds = [min(one.get(k, math.inf) for one in rounds)]
        seconds += trials[k].parts() if parts and k in trials else []
        placements.append(Placement(gdevs, *map(float, seconds)))
    return PlacementTimes(tuple(placements))


def _workload(prob: HybridProblem, solver: Solver, candidates: Sequence[GDevs]) -> Hashable:
    """What the cost of a step depends on."""
    data = prob.require_data()
    shapes = tuple(a.shape[1:] for a in jax.tree.leaves(data))
    settings = particles_of(solver, prob.model, host_places())
    n_site = prob.n_site if has_site_effects(prob.model.guide) else prob.batch_size
    return settings, n_site, prob.n_batch, shapes, data.on_disk, tuple(map(places_of, candidates))


@own_settings()
def compare_placements(
    prob: Fit | HybridProblem,
    solver: Solver,
    candidates: Sequence[GDevs] | None = None,
    *,
    show: bool = True,
) -> PlacementTimes:
    """Time a step of a fit on each placement, and print the times and why the best one wins.

    Nothing is fitted. `result.best.gdevs` is the placement to pass to `solve`. Ctrl-C ends the
    comparison with the placement under way. Under site effects, a step is one pass through
    the sites and one update of the network.

    Args:
        prob: The problem, or a fit.
        solver: The solver, whose particles are part of the work.
        candidates: The `GDevs` to try. The default is the CPU, the first GPU for either stage or
            both, and meshes of this process's devices. `gdevs="auto"` then takes the winner.
        show: Print the result.

    Returns:
        The seconds of a step on each placement, and the `best` one.
    """
    prob = settled(runnable(prob), allows_site_effects(solver))
    prob = with_default_network(prob, has_site_effects(prob.model.guide))
    tried = available_placements(prob) if candidates is None else candidates
    if not (isinstance(tried, Sequence) and tried and all(isinstance(g, GDevs) for g in tried)):
        raise TypeError(f"candidates must be a list of hvi.GDevs, got {candidates!r}.")
    hosts = max((Hosts.of(places_of(gdevs)) for gdevs in tried), key=lambda one: one.size)
    with deferred_interrupt() as pressed:
        times = _timed(prob, solver, tried, True, lambda: not hosts.minimum(not pressed.is_set()))
    if hosts.size > 1:  # all must pick the same
        steps = hosts.gathered(np.array([p.step for p in times.placements], np.float32)).max(axis=0)
        pairs = zip(times.placements, steps.tolist(), strict=True)
        times = PlacementTimes(tuple(dataclasses.replace(p, step=step) for p, step in pairs))
    if len(times.placements) < len(tried):
        warn(f"Ctrl-C came after {len(times.placements)} of {len(tried)} placements.")
    else:
        prob.model.programs.put(_workload(prob, solver, tried), times.best.gdevs)
    if show:
        print(times)
    return times


def places_for(prob: HybridProblem, solver: Solver, gdevs: GDevs | str | None) -> Places:
    """Resolve a fit's `gdevs`. "auto" times the placements, once for each kind of step."""
    if gdevs != "auto":
        return places_of(gdevs)
    candidates = available_placements(prob)
    if len(candidates) == 1:
        return places_of(candidates[0])
    best = prob.model.programs.get(
        _workload(prob, solver, candidates),
        lambda: _timed(prob, solver, candidates, parts=False).best.gdevs,
    )
    return places_of(best)
