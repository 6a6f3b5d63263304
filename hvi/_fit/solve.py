"""Fitting a problem."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from hvi._devices.movers import GDevs
from hvi._devices.place import places_of
from hvi._errors import require_choice, require_count
from hvi._files import PathLike
from hvi._fit.callbacks import FitState
from hvi._fit.checkpoint import Checkpoint, fingerprint
from hvi._fit.feeds import stored_feed
from hvi._fit.fitter import Fitter, particles_of
from hvi._fit.interrupts import deferred_interrupt
from hvi._fit.laplace import with_network_spread
from hvi._fit.loop import Loop
from hvi._fit.online import OnlineFeed, Simulator
from hvi._fit.outcome import outcome
from hvi._fit.patience import Patience
from hvi._fit.placements import places_for
from hvi._fit.residuals import warn_of_site_variation
from hvi._fit.schedule import NEVER, Schedule
from hvi._fit.solvers import Solver
from hvi._jax.random import key_words
from hvi._predict.selection import require_problem
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit


def solve(
    prob: HybridProblem,
    solver: Solver,
    *,
    key: Any,
    epochs: int | None = None,
    gdevs: GDevs | str | None = None,
    callback: Callable[[FitState], Any] | None = None,
    progress: bool | str = "auto",
    patience: int | None = None,
    checkpoint: PathLike | None = None,
    simulator: Simulator | None = None,
    n_site: int | None = None,
) -> Fit:
    """Fit a problem, starting from its current values. Ctrl-C returns the fit so far.

    Args:
        prob: The problem. It is not changed; the result holds the fitted one.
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
    """
    began, words = time.perf_counter(), key_words(key)
    require_problem(prob)
    require_choice("progress", progress, ("auto", True, False))
    if not (callback is None or callable(callback)):
        raise TypeError("callback must be a function of one FitState, such as hvi.callback_loss().")
    places = places_for(prob, solver, gdevs) if simulator is None else places_of(gdevs)
    particles = particles_of(prob, solver, places)
    objective = particles.objective
    waiting = None if patience is None else Patience(prob, patience)
    online = None
    if simulator is not None or n_site is not None:
        online = OnlineFeed(prob, particles, words, simulator, n_site)
    feed = online or stored_feed(prob, particles, words)
    per_epoch = feed.batches.per_epoch
    total = None if epochs is None else require_count("epochs", epochs, 0) * per_epoch
    if (total or 0) >= NEVER:
        raise ValueError(f"A fit can have at most {NEVER - 1:,} steps. Ask for fewer epochs.")
    every = require_count("callback.every", getattr(callback, "every", per_epoch))
    fitter = Fitter(prob, solver, particles, words, feed.shared)
    n_value = (online or prob).n_site * len(prob.theta_M)
    schedule = Schedule(per_epoch, n_value, fitter.stepper.rows is not None, total)
    saved = None
    if checkpoint is not None:
        decays = any(o and o.rate is not None for o in (fitter.stepper.shared, fitter.stepper.rows))
        course = {"epochs": epochs if decays else epochs is None, "patience": patience}
        course |= {"n_site": online.n_site if online else None, "n_batch": feed.batches.n_batch}
        saved = Checkpoint(checkpoint, fingerprint(prob, fitter, words, **course))
    occam = prob.model.site_effects is not None
    loop = Loop(fitter, feed, schedule, epochs is None, occam, callback, every, waiting, saved)
    reason = loop.run(progress)
    with deferred_interrupt():  # a Ctrl-C that comes just too late must not lose the fit
        fit = outcome(loop, reason, began)
        # A loss that never levels off is often a network memorising what it cannot explain.
        if (fit.info.converged or reason == "max_steps") and objective.kind == "elbo":
            seen = online.on_fresh_sites(fit.probo) if online else fit.probo
            if seen is not None:
                warn_of_site_variation(seen, objective)
        return dataclasses.replace(fit, probo=with_network_spread(fit.probo, fit.info.converged))
