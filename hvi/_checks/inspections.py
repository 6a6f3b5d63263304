"""Which inspections `check` makes, and which of them `solve` makes and when."""

import numpy as np

from hvi._checks.autocorrelation import Autocorrelation, IndependentReplicates
from hvi._checks.conflict import PriorConflict
from hvi._checks.course import NoPosterior, Unconverged, UndrawnPopulation
from hvi._checks.finding import Examined, Finding, Inspection
from hvi._checks.importance import FarFromGaussian, NotFinite
from hvi._checks.knots import CoarseKnots
from hvi._checks.outliers import OutlyingSites
from hvi._checks.replicates import LowCoverage, MissedSites
from hvi._checks.totals import NarrowTotals
from hvi._checks.variation import SiteVariation
from hvi._checks.windows import ShortWarmUp

# What `solve` warns of once a posterior has had its time. They run the model little or not at all.
OF_A_POSTERIOR: tuple[Inspection, ...] = (SiteVariation(), Autocorrelation(), OutlyingSites())

# In the order of a report: a fault of the fit's course can explain all that follows it.
_ALL: tuple[Inspection, ...] = (
    Unconverged(),
    UndrawnPopulation(),
    NotFinite(),
    CoarseKnots(),
    ShortWarmUp(),
    *OF_A_POSTERIOR,
    MissedSites(),
    FarFromGaussian(),
    LowCoverage(),
    NarrowTotals(),
    IndependentReplicates(),
    PriorConflict(),
)
# These need no posterior, and `solve` warns of them after a point fit too.
_OF_A_POINT: tuple[Inspection, ...] = (NoPosterior(), Unconverged(), NotFinite(), ShortWarmUp())
_BY_STAGE = {"posterior": _ALL, "point": _OF_A_POINT}


def all_findings(fit: Examined) -> tuple[Finding, ...]:
    """Everything that speaks against a fit."""
    inspections = _BY_STAGE.get(fit.prob.state.stage, (NoPosterior(),))
    with np.errstate(all="ignore"):
        return tuple(finding for one in inspections for finding in one.findings(fit))
