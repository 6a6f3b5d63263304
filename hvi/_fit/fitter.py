"""A problem and a solver made ready to step, and turned back into a problem."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import numpy as np

from hvi._devices.hosts import Team
from hvi._devices.place import Places
from hvi._fit.feeds import Block
from hvi._fit.fused import Fused
from hvi._fit.laplace import OMEGA
from hvi._fit.natural import NaturalGradient
from hvi._fit.optimiser import FOR_SHARED, FOR_SITES, Optimiser, optimiser_for, step_caps
from hvi._fit.probe import may_raise
from hvi._fit.schedule import NEVER
from hvi._fit.solvers import HybridPointSolver, HybridPosteriorSolver, Solver
from hvi._fit.staged import Staged
from hvi._fit.step import Carry, Constants, Stepper
from hvi._jax.packing import Packing
from hvi._objective.loss import Objective
from hvi._objective.particles import Particles, block_noise
from hvi._predict.means import network_means_at
from hvi._problem.model import Given, Model
from hvi._problem.problem import HybridProblem

_EPOCHS_BEFORE_OMEGA = 20
_LARGEST_PACKED = 4096  # copying a larger array into the vector costs more than its own kernels


def objective_of(prob: HybridProblem, solver: Solver, places: Places) -> Objective:
    """The loss that `solver` minimises. Combinations that make no sense are refused."""
    if not isinstance(solver, HybridPointSolver | HybridPosteriorSolver):
        raise TypeError(
            "solver must be hvi.HybridPosteriorSolver() or hvi.HybridPointSolver(), "
            f"got {solver!r}."
        )
    kind = "point" if isinstance(solver, HybridPointSolver) else solver.objective
    if prob.model.site_effects and kind == "point":
        raise ValueError(
            "The point solver cannot fit site effects, because a joint mode collapses Omega. Use "
            "HybridPosteriorSolver, or make the point fit first and then replace approx."
        )
    if prob.model.site_effects and (kind == "julia" or solver.omit_priors):
        raise ValueError(
            'Site effects learn a prior, which objective="julia" and omit_priors=True leave no '
            "room for. Drop that setting, or use another approximation."
        )
    return Objective(prob.model, places, kind, bool(solver.omit_priors))


def particles_of(prob: HybridProblem, solver: Solver, places: Places) -> Particles:
    """The particles of one of `solver`'s steps, with their loss."""
    objective = objective_of(prob, solver, places)
    if isinstance(solver, HybridPointSolver):
        return Particles.of(objective, 1)
    return Particles.of(objective, solver.n_MC, solver.n_MC_chunk)


def uncoupled(q: dict[str, Any]) -> dict[str, Any]:
    """`q` with B = 0, as in HVI.jl."""
    if np.any(q.get("coupling", 0)):
        warnings.warn(
            'objective="julia" has no coupling, so the fitted one is reset to zero.', stacklevel=4
        )
    return {name: np.zeros_like(a) if name == "coupling" else a for name, a in q.items()}


def started_rows(prob: HybridProblem, places: Places) -> dict[str, np.ndarray]:
    """The per-site values, with sites that have no mean yet placed at the network's."""
    rows = dict(prob.state.rows)
    if "mean" in rows and (fresh := np.flatnonzero(np.isnan(rows["mean"]).any(axis=1))).size:
        rows["mean"] = np.array(rows["mean"])
        means_at = functools.partial(network_means_at, prob, prob.require_data())
        rows["mean"][fresh] = Team.of(places).shared_out(means_at, fresh)
    return rows


def _omega_waits(prob: HybridProblem, packing: Packing, params: Any) -> np.ndarray:
    """The `waits` of `omega_rests`, packed."""
    waits = jax.tree.map(lambda a: np.zeros(a.shape), params)
    waits["q"] |= {name: waits["q"][name] + 1 for name in OMEGA}
    steps = _EPOCHS_BEFORE_OMEGA * -(-prob.n_site // prob.batch_size)
    return packing.pack(waits)[0].astype(np.int32) * np.int32(min(steps, NEVER))


def _rows_optimiser(model: Model, alg: Any, packing: Packing) -> Optimiser | NaturalGradient:
    if alg is None and model.site_effects:
        return NaturalGradient(packing, model.pars)
    return optimiser_for(alg, packing, FOR_SITES)


@functools.lru_cache(maxsize=64)
def _compiled_start(stepper: Stepper) -> Any:
    return jax.jit(lambda *values: stepper.objective.places.M.pin(stepper.start(*values)))


class Fitter:
    """The values of a fit on their devices, with the engine that steps them.

    With `shared=False` only the per-site values move.
    """

    def __init__(
        self,
        prob: HybridProblem,
        solver: Solver,
        particles: Particles,
        words: Any,
        drivers: dict[str, Any],
        shared: bool = True,
    ) -> None:
        objective, model, places = particles.objective, prob.model, particles.objective.places
        self._prob, self._fits_shared = prob, shared
        self._q = q = uncoupled(prob.state.q) if objective.kind == "julia" else prob.state.q
        moving = {"point": ["mu_P"], "julia": [name for name in q if name != "coupling"]}
        fitted = {name: q[name] for name in moving.get(objective.kind, list(q))}
        params = {"g": prob.built.weights, "q": fitted}
        packing = Packing.of(params, model.dtype, _LARGEST_PACKED)
        rows, by_row, row_caps = None, None, None
        if isinstance(solver, HybridPosteriorSolver) and (own := started_rows(prob, places)):
            one = {name: a[0] for name, a in own.items()}
            by_row = _rows_optimiser(model, solver.alg_sites, Packing.of(one, model.dtype))
            rows = by_row.packing.pack({k: np.moveaxis(a, 0, -1) for k, a in own.items()})
            row_caps = step_caps(model.pars, by_row.packing, one)
        optimiser = optimiser_for(
            solver.alg, packing, FOR_SHARED if shared else FOR_SHARED._replace(rate=0.0)
        )
        self.stepper = Stepper(particles, optimiser, by_row)
        held: dict[str, Any] = {name: a for name, a in q.items() if name not in fitted}
        waits = None
        if model.site_effects:
            held["occam"] = {k: (np.zeros_like(q[k]), q[k]) for k in OMEGA}
            waits = _omega_waits(prob, packing, params)
        caps = step_caps(model.pars, packing, params)
        constants = places.M.put(Constants(words, prob.built.frozen, held, caps, row_caps, waits))
        carry = _compiled_start(self.stepper)(*places.M.put((packing.pack(params), rows)))
        guarded = places.P.split is not None and not model.on_host and may_raise(prob, objective)
        engine: Any = functools.partial(Staged, guarded=guarded)
        if places.M == places.P and not (model.on_host or guarded):
            engine = Fused
        given = places.P.put(Given(prob.built.fixed, drivers))
        self.engine: Fused | Staged = engine(self.stepper, constants, given, carry)

    def with_noise(self, block: Block, first: int) -> Block:
        """A block that begins at step `first`, with its noise made ahead where that is small."""
        particles = self.stepper.particles
        if particles.n_chunk > 1 or particles.objective.kind == "point":
            return block
        eps = block_noise(particles, self.engine.constants.words, np.int32(first), block.M.site)
        return block._replace(M=block.M._replace(eps=eps))

    def hold(self, **values: Any) -> None:
        """Change values that the steps use and do not fit."""
        constants, place = self.engine.constants, self.stepper.objective.places.M
        self.engine.constants = constants._replace(held=constants.held | place.put(values))

    def snapshot(self) -> Carry:
        """A copy of the carry on the host."""
        return jax.tree.map(np.array, self.engine.carry)

    def problem(self, carry: Carry | None = None) -> HybridProblem:
        """The problem with the values of `carry`, or with the current ones."""
        carry, stepper = carry or self.engine.carry, self.stepper
        params = stepper.shared.packing.unpack([np.array(a) for a in carry.shared])
        rows = self._prob.state.rows
        if stepper.rows is not None:
            own = np.asarray(carry.table)[:, : stepper.row_size].T
            unpacked = stepper.rows.packing.unpack([own])
            rows = {
                name: np.ascontiguousarray(np.moveaxis(a, -1, 0)) for name, a in unpacked.items()
            }
        state = dataclasses.replace(
            self._prob.state,
            q=self._q | params["q"],
            rows=rows,
            spread=None if self._fits_shared else self._prob.state.spread,
            stage="point" if stepper.objective.kind == "point" else "posterior",
        )
        return self._prob.with_values(params["g"], state)
