"""What fitting and prediction return."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hvi._labelled import LabelledArray
from hvi._problem.build import require_dtype
from hvi._problem.problem import HybridProblem


@dataclass(frozen=True)
class FitInfo:
    """How a fit went.

    Attributes:
        reason: Why it stopped: "converged", "epochs", "max_steps", "patience", "callback",
            "interrupted" or "non_finite".
        converged: Whether the loss had stopped falling.
        steps: The number of steps, skipped ones included.
        skipped_steps: The steps that changed nothing, as their loss or gradient was not finite.
        epochs: The number of whole epochs.
        devices: Where stage "M" and stage "P" ran.
        compile_seconds: The time to set up and compile, up to the end of the first step.
        run_seconds: The time of all later steps.
        message: What went wrong, if anything did.
    """

    reason: str
    converged: bool
    steps: int
    skipped_steps: int
    epochs: int
    devices: dict[str, str]
    compile_seconds: float
    run_seconds: float
    message: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `solve`. Its numbers are on the host.

    Attributes:
        probo: The problem with its fitted values, to predict from or to fit further.
        losses: The loss of each step; NaN for a skipped one.
        info: How the fit went.
    """

    probo: HybridProblem
    losses: np.ndarray
    info: FitInfo

    @property
    def theta_P(self) -> dict[str, float]:
        """The global parameters at the centre of their posterior, T(mu_P)."""
        return self.probo.theta_P

    def __repr__(self) -> str:
        from hvi._analysis.summary import summary

        return repr(summary(self))

    def _repr_html_(self) -> str:
        from hvi._analysis.summary import summary

        return summary(self)._repr_html_()


def problem_of(prob: Fit | HybridProblem) -> HybridProblem:
    """The problem of a fit, or the problem itself."""
    if isinstance(prob, Fit):
        return prob.probo
    if not isinstance(prob, HybridProblem):
        raise TypeError(
            f"Expected a Fit or a HybridProblem, got {type(prob).__name__}. Where a function "
            "takes a key, that comes first."
        )
    return prob


def runnable(prob: Fit | HybridProblem) -> HybridProblem:
    """`problem_of`, if JAX can run it right now."""
    if not isinstance(prob, Fit | HybridProblem):
        raise TypeError(
            f"prob must be an hvi.HybridProblem, got {type(prob).__name__}. A Fit will do too. "
            "Where a function takes a key, that comes first."
        )
    require_dtype(problem_of(prob).model.dtype)
    return problem_of(prob)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Prediction:
    """Draws from the posterior, on the devices of `gdev_P`. A point prediction has no draw axis.

    Attributes:
        theta_P: The global parameters, (draw, par).
        theta_M: The site parameters, (draw, site, par).
        y: The process model's result, (draw, site, obs), or a dict of such where it returns one.
            It is NaN where it rests on missing drivers, and None from `sample_posterior`.
        entropy: The entropy of the posterior of the globals and these sites, unconstrained.
        y_rep: With `noise=True`, replicated observations, shaped like the observed part of `y`.
    """

    theta_P: LabelledArray
    theta_M: LabelledArray
    y: Any = None
    entropy: Any = None
    y_rep: Any = None
