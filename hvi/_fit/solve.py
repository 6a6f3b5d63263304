"""Fitting a problem, or only new sites under a fitted one."""

import dataclasses
import time
from collections.abc import Callable

import numpy as np

from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._devices.placement import places_of
from hvi._devices.threads import deferred_interrupt
from hvi._errors import ConvergenceWarning, NonFiniteWarning, require_choice, require_count, warn
from hvi._files import PathLike
from hvi._fit.callbacks import FitState, Progress, callback_hook
from hvi._fit.checkpoint import Checkpoint
from hvi._fit.feeds import OnlineFeed, Simulator, stored_feed
from hvi._fit.hooks import Patience, SameFit, Schedule, SkippedSteps
from hvi._fit.loop import Trainer, run
from hvi._fit.placement import places_for
from hvi._fit.residuals import warn_of_site_variation
from hvi._fit.solvers import HybridPosteriorSolver, Solver, particles_of
from hvi._guide.training import NEVER, Hook
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._problem.problem import HybridProblem, fitted_of, rebuilt
from hvi._problem.results import Fit, FitInfo, runnable
from hvi._problem.unfitted import warn_of_unfitted_weights
from hvi._types import Key

_STEPS_EXPLAINED = 51


def _outcome(fit: Trainer, schedule: Schedule, reason: str, began: float) -> Fit:
    """The fit that a loop ended with, and its warnings."""
    ended, losses, places = time.perf_counter(), fit.state.losses.copy(), fit.objective.places
    ran_out = reason in ("patience", "converged", "epochs", "max_steps")
    moved = np.isfinite(losses).any()
    probo = fit.problem(fit.state.best if ran_out else None) if moved else fit.prob
    converged = reason == "converged" or (reason == "epochs" and schedule.levelled_off(fit))
    skipped, message = np.flatnonzero(~np.isfinite(losses)).tolist(), ""
    if skipped:
        message = f"{len(skipped):,} of {fit.step:,} steps were not finite and were skipped"
        message += ", so the fit stopped at its last good state" * (reason == "non_finite")
        message += f". {fit.feed.explain(probo, skipped[-_STEPS_EXPLAINED:])}"
        warn(message, NonFiniteWarning)
    elif reason in ("epochs", "max_steps") and not converged:
        message = (
            f"The fit has not converged after {fit.step:,} steps: the loss had not levelled off. "
        )
        message += "Leave epochs out, or solve" if reason == "epochs" else "Solve"
        message += " again from fit.probo."
        warn(message, ConvergenceWarning)
    compiled = float(np.fmin(fit.first_step_ended, ended))
    info = FitInfo(
        reason=reason,
        converged=converged,
        steps=fit.step,
        skipped_steps=len(skipped),
        epochs=fit.step // fit.per_epoch,
        devices={"M": str(places.M), "P": str(places.P)},
        compile_seconds=compiled - began,
        run_seconds=ended - compiled,
        message=message,
    )
    return Fit(probo, losses, info)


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
) -> Fit:
    """Fit a problem, starting from its current values. Ctrl-C returns the fit so far.

    Args:
        prob: The problem, or a fit to go on from. It is not changed.
        solver: A `HybridPosteriorSolver` or a `HybridPointSolver`.
        key: An int seed or a JAX key, for the shuffle and the noise.
        epochs: Passes over the sites, of `ceil(n / n_batch)` steps each. None runs until the
            loss levels off and then lets the learning rate decay, that of a user's `alg` too.
        gdevs: Where the network and the process model run. The default is the CPU for both.
            "auto" times the placements, as `compare_placements` does, and takes the fastest.
        callback: A function of a `FitState` that returns True to stop.
        progress: Show a progress bar. "auto" does so in a terminal or a notebook.
        patience: Stop once `test_data` have not been predicted better for so many epochs, and
            return the best state.
        checkpoint: A file that is written now and then. If it exists and belongs to this same
            fit, the fit goes on from it; any other file there is an error.
        simulator: A JAX function `(key, n) -> SiteData` that gives fresh sites for every step,
            on `gdev_P`. The training data then give only the layout and the standardisation.
        n_site: With a simulator, the number of sites that the posterior stands for.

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
    places = places_for(prob, solver, gdevs) if simulator is None else places_of(gdevs)
    particles = particles_of(solver, prob.model, places)
    stopping: list[Hook[Trainer]] = [] if patience is None else [Patience(prob, patience)]
    if simulator is None and n_site is None:
        feed = stored_feed(prob, particles, seed)
    else:
        feed = OnlineFeed(prob, particles, seed, simulator, n_site)
    per_epoch, latents = feed.shuffle.per_epoch, prob.model.guide.latents
    total = None if epochs is None else require_count("epochs", epochs, 0) * per_epoch
    if (total or 0) >= NEVER:
        raise ValueError(f"A fit can have at most {NEVER - 1:,} steps. Ask for fewer epochs.")
    stopping += [] if callback is None else [callback_hook(callback, per_epoch)]
    fit = Trainer(prob, solver, particles, seed, feed, total)
    schedule = Schedule(fit)
    hooks: list[Hook[Trainer]] = [
        SameFit(patience),
        *([] if checkpoint is None else [Checkpoint(checkpoint, fit, epochs, patience)]),
        Progress(progress),
        schedule,
        SkippedSteps(fit),
        *(hook for latent in latents for hook in latent.hooks()),
        *stopping,
    ]
    reason = run(fit, hooks)
    with deferred_interrupt():  # a Ctrl-C that comes just too late must not lose the fit
        result = _outcome(fit, schedule, reason, began)
        probo, converged = result.probo, result.info.converged
        # A loss that never levels off is often a network memorising what it cannot explain.
        checked = (converged or reason == "max_steps") and fit.objective.is_bound
        if fit.step and (typical := feed.typical(probo)) is not None and checked:
            warn_of_site_variation(typical, fit.objective)
        for latent in () if probo is prob else latents:
            state = latent.conclude(fitted_of(probo), converged)
            probo = probo.with_values(probo.built.weights, state)
        return dataclasses.replace(result, probo=probo)


@own_settings()
def condition(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData,
    *,
    n_MC: int = 12,
    gdevs: GDevs | None = None,
    progress: bool | str = "auto",
) -> HybridProblem:
    """The posterior of new sites that have observations, with everything shared held fixed.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a problem, fitted with `SiteEffectsApproximation`.
        data: The new sites, with observations.
        n_MC: Draws per step.
        gdevs: Where the network and the process model run.
        progress: As in `solve`.

    Returns:
        A problem whose fitted sites are those of `data`, for `predict_hvi` and the rest.
    """
    began, seed, places, prob = time.perf_counter(), seed_of(key), places_of(gdevs), runnable(prob)
    if not prob.model.guide.locates_sites or prob.state.stage != "posterior":
        raise ValueError(
            "condition needs a problem fitted with hvi.SiteEffectsApproximation(): no other "
            "approximation lets a site's observations move its mean. Fit with that one first."
        )
    require_choice("progress", progress, ("auto", True, False))
    if not isinstance(data, SiteData) or data.y_o is None:
        raise ValueError(
            "condition needs an hvi.SiteData with observations, y_o. For sites without any, use "
            "predict_hvi(key, prob, data)."
        )
    state = dataclasses.replace(prob.state, rows={})
    new = rebuilt(prob, state, train_data=data, test_data=None, n_batch=None, g=prob.g)
    solver = HybridPosteriorSolver(n_MC=n_MC)
    particles = particles_of(solver, new.model, places)
    fit = Trainer(new, solver, particles, seed, stored_feed(new, particles, seed), sites_only=True)
    schedule = Schedule(fit)
    reason = run(fit, [SameFit(None), Progress(progress), schedule, SkippedSteps(fit)])
    if reason == "interrupted":
        warn("Ctrl-C came before these sites' posterior had converged.", ConvergenceWarning)
    return _outcome(fit, schedule, reason, began).probo
