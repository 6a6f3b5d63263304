"""What a loop of steps ended with: the fit, how it went, and its warnings."""

import time
import warnings

import numpy as np

from hvi._errors import ConvergenceWarning, NonFiniteWarning
from hvi._fit.faults import explain
from hvi._fit.loop import Loop
from hvi._fit.online import OnlineFeed
from hvi._problem.results import Fit, FitInfo


def outcome(loop: Loop, reason: str, began: float) -> Fit:
    """The fit that a loop ended with, and its warnings."""
    ended, losses, objective = time.perf_counter(), loop.losses, loop.fitter.stepper.objective
    ran_out = reason in ("patience", "converged", "epochs", "max_steps")
    probo = loop.fitter.problem(loop.patience.best if loop.patience and ran_out else None)
    converged = reason == "converged" or (reason == "epochs" and loop.schedule.settled(losses))
    skipped, message = int(np.sum(~np.isfinite(losses))), ""
    if skipped:
        message = f"{skipped:,} of {loop.step:,} steps were not finite and were skipped"
        message += (
            ", so the fit stopped at its last good state. " if reason == "non_finite" else ". "
        )
        if isinstance(loop.feed, OnlineFeed):
            message += loop.feed.explain(probo, objective, loop.skipped.last[-1])
        else:
            message += explain(probo, objective, loop.skipped.suspects())
        warnings.warn(message, NonFiniteWarning, stacklevel=3)
    elif reason in ("epochs", "max_steps") and not converged:
        message = (
            f"The fit has not converged after {loop.step:,} steps: the loss had not levelled off. "
        )
        message += "Leave epochs out, or solve" if reason == "epochs" else "Solve"
        message += " again from fit.probo."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    compiled = float(np.fmin(loop.first_step_ended, ended))
    info = FitInfo(
        reason=reason,
        converged=converged,
        steps=loop.step,
        skipped_steps=skipped,
        epochs=loop.step // loop.schedule.per_epoch,
        devices={"M": str(objective.places.M), "P": str(objective.places.P)},
        compile_seconds=compiled - began,
        run_seconds=ended - compiled,
        message=message,
    )
    return Fit(probo, losses, info)
