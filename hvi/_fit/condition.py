"""Fitting new sites to their observations, under a population that is already fitted."""

import dataclasses
import time
from typing import Any

from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._devices.place import places_of
from hvi._errors import require_choice
from hvi._fit.feeds import stored_feed
from hvi._fit.fitter import Fitter, particles_of
from hvi._fit.loop import Loop
from hvi._fit.outcome import outcome
from hvi._fit.schedule import Schedule
from hvi._fit.solvers import HybridPosteriorSolver
from hvi._jax.random import key_words
from hvi._predict.selection import require_problem
from hvi._problem.problem import HybridProblem


def condition(
    key: Any,
    prob: HybridProblem,
    data: SiteData,
    *,
    n_MC: int = 12,
    gdevs: GDevs | None = None,
    progress: bool | str = "auto",
) -> HybridProblem:
    """The posterior of new sites that have observations, with everything shared held fixed.

    Args:
        key: An int seed or a JAX key.
        prob: A problem fitted with `SiteEffectsApproximation`.
        data: The new sites, with observations.
        n_MC: Draws per step.
        gdevs: Where the network and the process model run.
        progress: As in `solve`.

    Returns:
        A problem whose fitted sites are those of `data`, for `predict_hvi` and the rest.
    """
    began, words, places = time.perf_counter(), key_words(key), places_of(gdevs)
    if not require_problem(prob).model.site_effects or prob.state.stage != "posterior":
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
    changes: dict[str, Any] = {"train_data": data, "test_data": None, "n_batch": None, "g": prob.g}
    state = dataclasses.replace(prob.state, rows={})
    new = HybridProblem(**{**prob.settings, **changes}, state=state)
    solver = HybridPosteriorSolver(n_MC=n_MC)
    particles = particles_of(new, solver, places)
    feed = stored_feed(new, particles, words)
    fitter = Fitter(new, solver, particles, words, feed.shared, shared=False)
    schedule = Schedule(feed.batches.per_epoch, new.n_site * len(new.theta_M), True, None)
    loop = Loop(fitter, feed, schedule, True, False, None, 1, None, None)
    return outcome(loop, loop.run(progress), began).probo
