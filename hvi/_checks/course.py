"""Findings on how far a fit has come."""

from collections.abc import Iterator

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._guide.approximations import has_site_effects


class NoPosterior(Inspection):
    """The problem is unsolved, or was fitted as a point."""

    name = "posterior"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        if fit.prob.state.stage != "posterior":
            yield self.found(
                "No posterior has been fitted, so there is no uncertainty.",
                "Solve with hvi.HybridPosteriorSolver().",
            )


class Unconverged(Inspection):
    """The fit stopped early. Patience is a rule of its own for when to stop, and does not count."""

    name = "convergence"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        if fit.info is not None and not fit.info.converged and fit.info.reason != "patience":
            yield self.found(
                f"The fit stopped by {fit.info.reason!r} before it had converged.",
                "Solve again from it, and leave epochs out.",
            )


class UndrawnPopulation(Inspection):
    """A fit of a population has ended without draws of it."""

    name = "convergence"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        prob = fit.prob
        is_drawn = has_site_effects(prob.model.guide) and not prob.state.conditioned
        if is_drawn and prob.state.draws is None and fit.info is not None and fit.info.steps:
            yield self.finding()

    def finding(self) -> Finding:
        return self.found(
            "The population's posterior is too ill-conditioned to draw from, so Omega is a "
            "point and the fit has probably diverged.",
            "Narrow the priors, or give fewer parameters a site effect.",
        )
