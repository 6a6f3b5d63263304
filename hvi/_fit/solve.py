"""Fitting a problem, or only new sites under a fitted one."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from hvi._checks.finding import Examined
from hvi._checks.inspections import OF_A_POSTERIOR
from hvi._checks.windows import ShortWarmUp
from hvi._data.domain import domain_of
from hvi._data.joining import joined_rows
from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._devices.placement import places_of
from hvi._devices.threads import deferred_interrupt
from hvi._errors import (
    ConvergenceWarning,
    NonFiniteWarning,
    require_choice,
    require_count,
    warn,
)
from hvi._files import PathLike
from hvi._fit.callbacks import FitState, Progress, callback_hook
from hvi._fit.checkpoint import Checkpoint, saved_at
from hvi._fit.feeds import Feed, OnlineFeed, Simulator, stored_feed
from hvi._fit.gradient import GradientTrainer
from hvi._fit.hooks import Patience, SameFit, Schedule, SkippedSteps
from hvi._fit.loop import Ending, Trainer, run
from hvi._fit.messages.start import suits
from hvi._fit.messages.trainer import MessageTrainer, Reviews
from hvi._fit.model_error import with_learned_errors
from hvi._fit.placement import places_for
from hvi._fit.solvers import (
    DRAWS,
    HybridPosteriorSolver,
    Solver,
    allows_site_effects,
    particles_of,
    weighs_by_default,
)
from hvi._fit.tempering import derived_weights, weighted_streams
from hvi._guide.approximations import has_site_effects
from hvi._guide.training import NEVER, Hook
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._objective.clusters import Clusters, has_clusters, shares_of
from hvi._objective.particles import Particles
from hvi._predict.comparison import fitted_domain
from hvi._predict.draws import with_draws
from hvi._predict.selection import NEW, Selection, select
from hvi._problem.defaults import settled, with_default_network
from hvi._problem.problem import HybridProblem, rebuilt, with_state
from hvi._problem.results import Fit, FitInfo, runnable
from hvi._problem.unfitted import warn_of_unfitted_weights
from hvi._problem.weights import as_stored, is_asked_for
from hvi._storage.checkpoints import Saved
from hvi._storage.earlier_checkpoints import earlier_fit_in, started_from
from hvi._types import Key, Seed

_PILOT_STEPS, _PILOT_EPOCHS = 1500, 30


def _unfinished(fit: Trainer, ending: Ending[Any], reason: str) -> str:
    """What to say of a fit that has not converged. Whoever stopped it by a rule knows already."""
    if reason == "interrupted":
        again = "Call condition again" if fit.sites_only else "Solve again from fit.probo"
        return f"Ctrl-C came after {fit.step:,} steps, before the fit had converged. {again}."
    if reason not in ("epochs", "max_steps"):
        return ""
    again = "Leave epochs out, or solve" if reason == "epochs" else "Solve"
    return (
        f"The fit has not converged after {fit.step:,} steps: {ending.unsettled}. {again} again "
        "from fit.probo."
    )


def _outcome(
    fit: Trainer,
    ending: Ending[Any],
    reason: str,
    began: float,
    stored: bool = True,
    conditioned: str | None = None,
) -> Fit:
    """The fit that a loop ended with, and its warnings.

    `stored` says that it has fitted its training data, and `conditioned` is as in `State`.
    """
    state, places = fit.state, fit.objective.places
    ran_out = reason in ("patience", "converged", "epochs", "max_steps")
    carry = state.best if ran_out and state.best is not None else state.carry
    converged = reason == "converged" or (reason == "epochs" and ending.levelled_off(fit))
    moved = np.isfinite(state.losses).any()
    probo = fit.concluded(carry, reason, converged) if moved else fit.prob
    if moved or conditioned:
        probo = with_state(probo, conditioned=conditioned)
    if moved and stored and reason not in ("interrupted", "non_finite"):
        probo = with_learned_errors(probo, places, fit.sites_only)
    elif moved and not fit.sites_only:
        probo = with_state(probo, model_error={})
    ended = time.perf_counter()
    faults = fit.faults(probo, reason)
    if faults and reason == "non_finite":
        faults += " The fit has not converged."
    unfinished = "" if converged else _unfinished(fit, ending, reason)
    if faults:
        warn(faults, NonFiniteWarning)
    if unfinished:
        warn(unfinished, ConvergenceWarning)
    compiled = float(np.fmin(fit.first_step_ended, ended))
    info = FitInfo(
        reason=reason,
        converged=converged,
        steps=fit.step,
        skipped_steps=int(np.sum(~np.isfinite(state.losses))),
        epochs=fit.step // fit.per_epoch,
        devices={"M": str(places.M), "P": str(places.P)},
        compile_seconds=compiled - began,
        run_seconds=ended - compiled,
        message=f"{faults} {unfinished}".strip(),
        time_loop="; ".join(sorted(fit.objective.looping.notes)),
    )
    return Fit(probo, state.losses.copy(), info)


def _warn_of_findings(fit: Trainer, result: Fit) -> None:
    """Make the inspections that are quick enough to follow every fit that has run to its end."""
    reason = result.info.reason
    # A loss that never levels off is often a network memorising what it cannot explain.
    had_its_time = result.info.converged or reason == "max_steps"
    typical = fit.typical(result.probo) if fit.step else None
    if typical is not None and had_its_time and fit.objective.is_bound:
        for inspection in OF_A_POSTERIOR:
            inspection.warn(Examined(typical))
    if reason in ("converged", "epochs", "max_steps", "patience"):
        ShortWarmUp().warn(Examined(result.probo))


def _require_messages(prob: HybridProblem, solver: HybridPosteriorSolver, online: bool) -> None:
    """Raise unless messages can fit these site effects."""
    lead = "Site effects are fitted by messages, which"
    if not suits(prob.model.guide):
        raise ValueError(
            f"{lead} know only the built-in latents and families, and this approximation has "
            "others. Add yours to hvi.MeanHVIApproximation, or use groups= and spatial= instead."
        )
    if online:
        raise ValueError(
            f"{lead} visit each site many times, and a simulator gives each only once. Store its "
            "sites as train_data, or use hvi.MeanHVIApproximation()."
        )
    if solver.method == "gradient":
        raise ValueError(
            f'{lead} take no gradient steps. Leave out method="gradient", or fit another '
            "approximation, such as hvi.MeanHVIApproximation()."
        )
    if solver.alg_sites is not None:
        raise ValueError(
            f"{lead} need no optimiser for a site's own values. Leave out alg_sites, or name the "
            "approximation that it is for, such as hvi.MeanVarSepHVIApproximation()."
        )


def _by_messages(prob: HybridProblem, solver: Solver, online: bool) -> bool:
    """Whether the method is messages, as for site effects. Raise if the settings rule that out."""
    if not isinstance(solver, HybridPosteriorSolver):
        return False
    if not has_site_effects(prob.model.guide):
        if solver.method == "messages":
            raise ValueError(
                'method="messages" needs approx=hvi.SiteEffectsApproximation(), with stored sites '
                'and no clusters. Use method="auto".'
            )
        return False
    _require_messages(prob, solver, online)
    return True


def _begun(
    prob: HybridProblem,
    solver: Solver,
    particles: Particles,
    seed: Seed,
    epochs: int | None,
    feed: Feed | None,
    sites_only: bool = False,
) -> tuple[Trainer, Ending[Any], list[Hook[Any]]]:
    """A fit by gradients on this `feed`, or without one by messages; and its own hooks."""
    if feed is None:
        assert isinstance(solver, HybridPosteriorSolver)
        visits = MessageTrainer(prob, solver, particles.objective, seed, epochs, sites_only)
        return visits, Reviews(), []
    total = None if epochs is None else epochs * feed.shuffle.per_epoch
    if (total or 0) >= NEVER:
        raise ValueError(f"A fit can have at most {NEVER - 1:,} steps. Ask for fewer epochs.")
    fit = GradientTrainer(prob, solver, particles, seed, feed, total)
    return fit, Schedule(fit), [SkippedSteps(fit)]


def _derives_weights(prob: HybridProblem, solver: Solver, online: bool) -> bool:
    """Whether this fit derives likelihood weights. Raise if it is asked to, and cannot."""
    asked = is_asked_for(prob.likelihood_weight)
    if online and asked:
        raise ValueError('likelihood_weight="auto" needs stored sites. Give it a number.')
    by_default = not online and weighs_by_default(solver)
    return (asked or by_default) and bool(weighted_streams(prob))


def _with_first_weights(prob: HybridProblem, derived: bool) -> HybridProblem:
    """Under "auto", with weights of 1, unless they will be `derived` from those that it has."""
    if prob.likelihood_weight != "auto" or (derived and prob.state.likelihood_weights is not None):
        return prob
    ones = as_stored(np.ones(prob.n_site), prob.model.observations)
    return with_state(prob, likelihood_weights=ones)


def _piloted(
    prob: HybridProblem, solver: Solver, particles: Particles, seed: Seed, epochs: int | None
) -> HybridProblem:
    """For a fit by gradients of so many `epochs`: with the likelihood weights of a short one.

    Unless the weights were asked for, a fit that is shorter still keeps those that it has.
    """
    feed = stored_feed(prob, particles, seed)
    is_brief = epochs is not None and epochs * feed.shuffle.per_epoch < _PILOT_STEPS
    if is_brief and not is_asked_for(prob.likelihood_weight):
        return prob
    epochs = max(
        _PILOT_STEPS // feed.shuffle.per_epoch, min(epochs or _PILOT_EPOCHS, _PILOT_EPOCHS)
    )
    fit, ending, hooks = _begun(prob, solver, particles, seed, epochs, feed)
    if run(fit, [SameFit(None), ending, *hooks]) == "interrupted":
        raise KeyboardInterrupt
    weights = derived_weights(fit.problem(), fit.objective.places)
    return with_state(prob, likelihood_weights=as_stored(weights, prob.model.observations))


def _settled_by(
    checkpoint: PathLike | None, prob: HybridProblem, site_effects: bool
) -> tuple[HybridProblem, Saved | None]:
    """`settled`, where a checkpoint decides first; and any earlier fit there that is its start."""
    saved = saved_at(checkpoint)
    if saved is None:
        return settled(prob, site_effects), None
    earlier = earlier_fit_in(saved)
    if earlier is None:
        return settled(prob, site_effects and saved.method != "gradient"), None
    prob = settled(prob, site_effects=True)
    return prob, earlier if has_site_effects(prob.model.guide) else None


def _with_stored_rows(selection: Selection) -> SiteData:
    """The selected fitted sites, with the rows of the fit and those of the selection."""
    prob = selection.prob
    if prob.train_data is None:
        raise ValueError(
            'sites="fitted" joins the new rows with those that were fitted, and this fit was saved '
            "without its data. Attach them with prob.replace(train_data=...)."
        )
    assert selection.fitted is not None
    stored = prob.schema.match(prob.train_data.load(selection.fitted))
    new = selection.chunk(0, len(selection)).data
    return joined_rows(stored, new).replace(xM=new.xM)


@own_settings()
def solve(
    prob: Fit | HybridProblem,
    solver: Solver,
    *,
    key: Key,
    epochs: int | None = None,
    gdevs: GDevs | str | None = None,
    callback: Callable[[FitState], object] | None = None,
    progress: bool | str = "auto",
    patience: int | None = None,
    checkpoint: PathLike | None = None,
    simulator: Simulator | None = None,
    n_site: int | None = None,
    clusters: Clusters = None,
    cluster_rep: float = 1,
) -> Fit:
    """Fit a problem, starting from its current values. Ctrl-C returns the fit so far.

    Args:
        prob: The problem, or a fit to go on from. It is not changed.
        solver: A `HybridPosteriorSolver` or a `HybridPointSolver`.
        key: An int seed or a JAX key, for the shuffle and the noise.
        epochs: Passes over the sites: `ceil(n / n_batch)` gradient steps each, or one step of
            messages. None runs until the fit has settled; the learning rate then decays, that of
            a user's `alg` too.
        gdevs: Where the network and the process model run. The default is the CPU for both.
            "auto" times the placements, as `compare_placements` does, and takes the fastest.
        callback: A function of a `FitState` that returns True to stop.
        progress: Show a progress bar. "auto" does so in a terminal or a notebook.
        patience: Stop once `test_data` have not been predicted better for so many epochs, and
            return the best state.
        checkpoint: A file that is written now and then. If it exists and belongs to this same
            fit, the fit goes on from it; any other file there is an error. One of site effects in
            version 1 of the format gives the start of a new fit.
        simulator: A JAX function `(key, n) -> SiteData` that gives fresh sites for every step,
            on `gdev_P`. The training data then give only the layout and the standardisation.
        n_site: With a simulator, the number of sites that the posterior stands for.
        clusters: A label for each site, or the name of one of the data's `groups`. The sites of a
            cluster count as one in their priors, entropy and penalty, so each becomes as certain
            as their pooled observations would make it.
        cluster_rep: Each cluster stands for so many like it, and becomes more certain still.

    Returns:
        The fitted problem `probo`, the `losses` (step,), and `info` on how the fit went.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem("sites20")
        >>> hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0).info.converged
        True
    """
    began, seed, prob = time.perf_counter(), seed_of(key), runnable(prob)
    require_choice("progress", progress, ("auto", True, False))
    if not (callback is None or callable(callback)):
        raise TypeError("callback must be a function of one FitState, such as hvi.callback_loss().")
    warn_of_unfitted_weights({name: prob.settings[name] for name in ("f", "py", "penalty")})
    online = not (simulator is None and n_site is None)
    needs_gradients = online or has_clusters(clusters, cluster_rep)
    prob, earlier = _settled_by(
        checkpoint, prob, allows_site_effects(solver) and not needs_gradients
    )
    by_messages = _by_messages(prob, solver, online)
    prob = with_default_network(prob, by_messages)
    if earlier is not None:
        prob = started_from(earlier, prob, seed)
    if prob.train_data is not None:
        prob = with_state(prob, domain=domain_of(prob.schema, prob.train_data))
    derives_weights = _derives_weights(prob, solver, online)
    if epochs != 0:
        prob = _with_first_weights(prob, derives_weights)
    places = places_for(prob, solver, gdevs) if simulator is None else places_of(gdevs)
    shares = shares_of(prob.model, None if online else prob.train_data, clusters, cluster_rep)
    feed: Feed | None = None
    particles = particles_of(solver, prob.model, places)
    stopping: list[Hook[Any]] = [] if patience is None else [Patience(prob, patience)]
    epochs = None if epochs is None else require_count("epochs", epochs, 0)
    if not by_messages:
        if online:
            feed = OnlineFeed(prob, particles, seed, simulator, n_site)
        else:
            if epochs != 0 and derives_weights:
                prob = _piloted(prob, solver, particles, seed, epochs)
            feed = stored_feed(prob, particles, seed, shares)
    fit, ending, steering = _begun(prob, solver, particles, seed, epochs, feed)
    stopping += [] if callback is None else [callback_hook(callback, fit.per_epoch)]
    saving = [] if checkpoint is None else [Checkpoint(checkpoint, fit, epochs, patience, earlier)]
    hooks = [SameFit(patience), *saving, Progress(progress), ending, *steering, *stopping]
    reason = run(fit, hooks)
    with deferred_interrupt():  # a Ctrl-C that comes just too late must not lose the fit
        result = _outcome(fit, ending, reason, began, stored=not online)
        _warn_of_findings(fit, result)
        return result


@own_settings()
def condition(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData,
    *,
    n_MC: int = DRAWS,
    gdevs: GDevs | None = None,
    progress: bool | str = "auto",
    method: str = "auto",
    sites: str = NEW,
) -> HybridProblem:
    """The posterior of sites given new observations, with everything shared held fixed.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a problem, fitted with `SiteEffectsApproximation`.
        data: The sites, with observations.
        n_MC: As in `HybridPosteriorSolver`.
        gdevs: Where the network and the process model run.
        progress: As in `solve`.
        method: "auto" or "messages", which are the same here.
        sites: Whether the sites are "new", or "fitted" ones, matched by id. Those keep the rows
            that they were fitted with. Rows are joined by date, and a date that both have counts
            once, with its new values. Rows without dates follow the stored ones.

    Returns:
        A problem whose fitted sites are those of `data`, for `predict_hvi` and the rest.
    """
    began, seed, places, prob = time.perf_counter(), seed_of(key), places_of(gdevs), runnable(prob)
    if not has_site_effects(prob.model.guide) or prob.state.stage != "posterior":
        raise ValueError(
            "condition needs a problem fitted with hvi.SiteEffectsApproximation(): no other "
            "approximation lets a site's observations move its mean. Fit with that one first."
        )
    require_choice("progress", progress, ("auto", True, False))
    solver = HybridPosteriorSolver(n_MC=n_MC, method=method)
    _require_messages(prob, solver, online=False)
    if not isinstance(data, SiteData) or data.y_o is None:
        raise ValueError(
            "condition needs an hvi.SiteData with observations, y_o. For sites without any, use "
            "predict_hvi(key, prob, data)."
        )
    selection = select(prob, data, sites)
    if selection.fitted is not None:
        data = _with_stored_rows(selection)
    prob = with_state(with_draws(prob), domain=fitted_domain(prob))
    errors = {k: one.at_new_sites(data.n_site) for k, one in prob.state.model_error.items()}
    state = dataclasses.replace(prob.state, rows={}, likelihood_weights=None, model_error=errors)
    new = rebuilt(prob, state, train_data=data, test_data=None, n_batch=None, g=prob.g)
    new = _with_first_weights(new, derived=False)
    particles = particles_of(solver, new.model, places)
    fit, ending, steering = _begun(new, solver, particles, seed, None, None, sites_only=True)
    reason = run(fit, [SameFit(None), Progress(progress), ending, *steering])
    return _outcome(fit, ending, reason, began, conditioned=str(sites)).probo
