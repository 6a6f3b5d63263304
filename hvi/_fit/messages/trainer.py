"""A fit by messages, and when it ends. A step works once through the sites."""

from __future__ import annotations

import functools
import math

import numpy as np

from hvi._checks.course import UndrawnPopulation
from hvi._checks.faults import explain
from hvi._checks.finding import Examined
from hvi._checks.knots import CoarseKnots
from hvi._data.arrays import Ids
from hvi._data.batch import Batch
from hvi._devices.threads import one_blas_thread
from hvi._errors import ConvergenceWarning, listing, warn
from hvi._fit.loop import Ending, Settings, Trainer
from hvi._fit.messages.conclusion import concluded
from hvi._fit.messages.differences import with_differences
from hvi._fit.messages.engine import Engine, Phase, Progress, Schedule, Stage
from hvi._fit.messages.inner import DefaultOptimiser
from hvi._fit.messages.inner_spread import inner_spread, with_sites_coupled
from hvi._fit.messages.likelihoods import Likelihoods
from hvi._fit.messages.optimiser import UsersOptimiser
from hvi._fit.messages.populations import Alone, Held, Kind, Learned, is_alone
from hvi._fit.messages.searching import Approach, JointModes, OtherStarts
from hvi._fit.messages.start import first_progress, space_of
from hvi._fit.messages.visiting import Learning, Visits, n_batch_of
from hvi._fit.messages.workers import Workers, backend_for
from hvi._fit.optimiser import users_optimiser
from hvi._fit.solvers import Alg, HybridPosteriorSolver
from hvi._fit.step import TrainState
from hvi._fit.tempering import derived_weights
from hvi._jax.loops.blocks import VECTOR
from hvi._jax.packing import Packing
from hvi._model.parameters import Zeta
from hvi._objective.loss import Objective
from hvi._population.draws import Draws
from hvi._population.population import NoOptimiser
from hvi._problem.failures import attempt, naming_sites
from hvi._problem.features import regressor_of
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem, with_state
from hvi._problem.weights import as_stored
from hvi._types import Seed

_MOST_VISITS = 384
_SEARCH_SHARE = 1 / 3  # of a given number of steps, that within which the search for modes ends
_MOST_LOST = 0.02  # the share of a site's draws that may fail to be finite without a warning
_MOST_SUSPECTS = 256  # sites at which the cause is looked for
_OTHER_WEIGHTS = 0.3  # the rms change of their logs at which the modes are searched for once more


def _users_optimiser(prob: HybridProblem, alg: Alg) -> UsersOptimiser | None:
    """`alg`, if there is one and the problem has a network for it to train."""
    if alg is None:
        return None
    model = prob.model
    trains_g = (prob.schema.n_covariate or model.pars.pbm_covars) and not is_alone(prob)
    if not (trains_g or model.inner_networks):
        warn(
            "alg is unused: under site effects it trains the networks, and without covariates "
            "that tell sites apart this problem has none. Leave it out."
        )
        return None
    values = {"g": prob.built.weights, "q": prob.state.q}
    traced = users_optimiser(alg, Packing.of(values, model.dtype), model.programs)
    return UsersOptimiser(model.programs, traced, values)


class MessageTrainer(Trainer):
    """Its carry is a `Progress`."""

    method = "messages"

    def __init__(
        self,
        prob: HybridProblem,
        solver: HybridPosteriorSolver,
        objective: Objective,
        seed: Seed,
        total: int | None = None,
        sites_only: bool = False,
    ) -> None:
        super().__init__(prob, objective, seed, total, sites_only)
        model = prob.model
        places = objective.places
        space = space_of(model, prob.n_site, solver.n_MC)
        learns = bool(model.inner_networks) and not sites_only
        most_sites = -(-prob.n_site // n_batch_of(prob.n_site)) if learns else prob.n_site
        likelihoods = Likelihoods(prob, places, space, solver.n_MC_chunk or VECTOR, most_sites)
        self._users = _users_optimiser(prob, solver.alg)
        parts = prob, space, regressor_of(prob, places.M.for_network, likelihoods.order)
        self._kind: Kind
        if sites_only:
            self._kind = Held(*parts, likelihoods.order)
        elif is_alone(prob):
            self._kind = Alone(*parts, likelihoods.order)
        else:
            self._kind = Learned(*parts, likelihoods.order, self._users or NoOptimiser())
        backend = backend_for(space, model.programs, places, prob.n_site)
        self.engine = Engine(
            population=self._kind.population,
            complexity=self._kind.complexity(),
            workers=Workers(likelihoods, backend, self._kind.amendments),
            inner_optimiser=(self._users or DefaultOptimiser(model.programs)) if learns else None,
            windowed=model.window is not None,
            seed=tuple(np.asarray(seed).tolist()),
        )
        self._stages: dict[Phase, Stage] = {
            Phase.APPROACH: Approach(self.engine),
            Phase.MODES: JointModes(),
            Phase.OTHER_STARTS: OtherStarts(),
            Phase.LEARNING: Learning(),
            Phase.VISITS: Visits(),
        }
        with np.errstate(all="ignore"):
            progress = first_progress(self._kind, self.engine)
        self._first_points = progress.modes.u
        self._first_setting = progress.setting(0)
        self.state = TrainState(progress, {}, np.zeros(0, model.dtype), total=total)

    @functools.cached_property
    def _amended(self) -> Engine:
        """The engine, with differences for any coordinate that has no gradient at the start."""
        return with_differences(self.engine, self._first_points, self._first_setting)

    def settings(self) -> Settings:
        n_draw = self.engine.space.n_draw
        digests = [self._users.optimiser.digest] if self._users else []
        width = self.prob.n_batch or 0
        solver = self.method, n_draw, *digests
        return Settings(solver, False, None, None, n_draw, width, 1, self._kind.g.start)

    def _reweighted(self, before: Progress, progress: Progress) -> Progress:
        """With the likelihood's weights derived anew, if the fit derives them and that is due.

        That is not before the modes are found, and any inner networks have learned what they can.
        Misfit would earn a low weight, under which it would no longer be worth mending.
        """
        has_learned = progress.course.level_at > before.course.level_at
        due = has_learned or (progress.phase is Phase.VISITS and before.phase < Phase.VISITS)
        if progress.weights is None or not due or progress.failed.all():
            return progress
        found = attempt(lambda: derived_weights(self.problem(progress), self.objective.places))
        if found is None:  # the model has raised an error, which the fit reports if it lasts
            return progress
        weights = np.array([*found.values()])[:, self._kind.order]
        change = np.sqrt(np.mean(np.log(weights / progress.weights) ** 2))
        progress = progress.reweighted(weights)
        was_searching = before.phase < Phase.LEARNING and not progress.course.reweighted
        if was_searching and change > _OTHER_WEIGHTS:
            return progress.entering(Phase.MODES).with_course(reweighted=True, n_sweep=0)
        return progress

    def _stepped(self, progress: Progress) -> tuple[Progress, float]:
        """One step. Where few were asked for, one of them holds all that is left of the search."""
        total = None if self.open_ended else self.state.total
        schedule = Schedule(self.state.losses, None if total is None else total - self.step)
        hurried = total is not None and self.step + 1 >= math.ceil(_SEARCH_SHARE * total)
        while True:
            before = progress
            progress, loss = self._stages[progress.phase].step(self._amended, progress, schedule)
            progress = self._reweighted(before, progress)
            if not hurried or progress.phase >= Phase.LEARNING:
                return progress, loss

    def advance(self, stop: int) -> None:
        for _ in range(self.step, stop):
            with np.errstate(all="ignore"), one_blas_thread:
                self.state.carry, loss = self._stepped(self.state.carry)
                self.state.record(np.array([loss]))

    def next_arguments(self) -> tuple[Zeta, Batch, Ids]:
        return self.engine.workers.likelihoods.failure

    @property
    def running(self) -> Model:
        return self.engine.workers.likelihoods.objective.model

    def _problem(self, progress: Progress, draws: Draws | None) -> HybridProblem:
        with np.errstate(all="ignore"):
            prob = self._kind.problem(progress.estimate, progress.factors, draws)
        weights = self.prob.state.likelihood_weights
        if progress.weights is not None:
            streams = prob.model.observations
            each = progress.weights[:, np.argsort(self._kind.order)]
            weights = as_stored(dict(zip(streams, each, strict=True)), streams)
        q = prob.state.q | progress.setting(0).inner
        return with_state(prob, q=q, likelihood_weights=weights, inner_spread=None)

    def problem(self, carry: Progress | None = None) -> HybridProblem:
        return self._problem(carry or self.state.carry, None)

    def concluded(self, carry: Progress, reason: str, converged: bool) -> HybridProblem:
        if self._amended.blind:
            names = [self.prob.model.pars.both.labels[j] for j in self._amended.blind]
            warn(
                f"The likelihood has no gradient in {listing(names)}, as with a threshold. "
                "Differences of its values stood in, so intervals there can be too narrow. Smooth "
                "the comparison, with jax.nn.sigmoid for example."
            )
        if not self._kind.is_drawn:
            return self._with_inner_spread(self.problem(carry), carry)
        exact = carry.tally.clock.any() and reason not in ("interrupted", "patience")
        with np.errstate(all="ignore"), naming_sites(self.running, self.next_arguments):
            progress, draws = concluded(self._amended, carry, exact and not self.engine.windowed)
        if draws is None:
            _, cause, remedy = UndrawnPopulation().finding()
            warn(f"{cause} {remedy}", ConvergenceWarning)
        probo = self._problem(progress, draws)
        CoarseKnots().warn(Examined(probo))
        return probo if reason == "interrupted" else self._with_inner_spread(probo, progress)

    def _with_inner_spread(self, probo: HybridProblem, progress: Progress) -> HybridProblem:
        """Under a population that is held, the weights keep theirs, and only the sites are new."""
        before = self.prob.state.inner_spread
        if not probo.model.inner_networks or (self.sites_only and before is None):
            return probo
        if self.sites_only and before is not None:
            spread = attempt(lambda: with_sites_coupled(before, self.engine, progress))
        else:
            spread = attempt(lambda: inner_spread(self.engine, progress, self._first_setting.inner))
        if spread is None:
            warn(
                "The model failed or was not finite near the fitted weights of its networks, so "
                "intervals leave out their uncertainty. Check that jax.jvp works on each network."
            )
        return with_state(probo, inner_spread=spread)

    def faults(self, probo: HybridProblem, reason: str) -> str:
        progress: Progress = self.state.carry
        order = self._kind.order
        failed = np.sort(order[progress.failed & (self.step > 0)])
        lossy = np.sort(order[(progress.tally.lost > _MOST_LOST) & ~progress.failed])
        ids = self.prob.site_ids
        sentences = []
        if len(failed):
            sentences.append(
                f"{len(failed):,} site(s) gave no finite likelihood, so their observations are "
                f"left out and they follow the population: {listing(ids[failed].tolist())}."
            )
        if len(lossy):
            sentences.append(
                f"At {len(lossy):,} site(s) some draws were not finite and were left out, so "
                f"their posterior may be off: {listing(ids[lossy].tolist())}."
            )
        if sentences:
            suspects = np.union1d(failed, lossy)[:_MOST_SUSPECTS]
            sentences.append(explain(probo, self.objective, suspects))
        return " ".join(sentences)


class Reviews(Ending[MessageTrainer]):
    """Ends a fit without `epochs` once a review has found it settled, or it never seems to."""

    unsettled = "it was still moving by a good part of the posterior's spread"

    def act(self, fit: MessageTrainer) -> None:
        progress: Progress = fit.state.carry
        if fit.open_ended and progress.phase is Phase.VISITS:
            converged = bool(progress.course.converged)
            fit.state.gave_up = not converged and bool(progress.course.age >= _MOST_VISITS)
            fit.state.total = fit.step if converged or fit.state.gave_up else None

    def reason(self, fit: MessageTrainer) -> str | None:
        progress: Progress = fit.state.carry
        if fit.step and progress.phase > Phase.APPROACH and progress.failed.all():
            return "non_finite"
        return super().reason(fit)

    def levelled_off(self, fit: MessageTrainer) -> bool:
        return bool(fit.state.carry.course.converged)
