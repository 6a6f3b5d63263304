"""One call that says whether a fit can be trusted, and if not, why and what to do."""

from __future__ import annotations

from dataclasses import dataclass

from hvi._analysis.tables import as_html, as_text
from hvi._checks.finding import Examined, Finding
from hvi._checks.inspections import all_findings
from hvi._devices.movers import GDevs
from hvi._jax.settings import own_settings
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, runnable
from hvi._types import Key


@dataclass(frozen=True, repr=False)
class Check:
    """The result of `check`. It prints in plain words.

    Attributes:
        findings: What speaks against the fit.
    """

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing does."""
        return not self.findings

    def _page(self) -> tuple[str, list, list[str]]:
        heading = "Nothing was found against this fit." if self.ok else "Do not trust this fit yet."
        return heading, [], [f"- {one.cause} {one.remedy}" for one in self.findings]

    def __repr__(self) -> str:
        return as_text(*self._page())

    def _repr_html_(self) -> str:
        return as_html(*self._page())


@own_settings()
def check(key: Key, prob: Fit | HybridProblem, *, gdevs: GDevs | None = None) -> Check:
    """Say whether to trust a fit.

    It lists what `solve` warned of. It also looks at sites that the fit misses, how well a Gaussian
    suits the posterior, the coverage of the observations and of their sums and peaks over years,
    and globals at odds with their prior. Of many sites it takes a sample. It cannot see a distant
    mode that fits the data as well.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a fitted problem, with its training data. Only a fit knows if it converged.
        gdevs: Where the network and the process model run.

    Returns:
        `ok`, and the `findings`, each with its `cause` and `remedy`.
    """
    info = prob.info if isinstance(prob, Fit) else None
    return Check(all_findings(Examined(runnable(prob), info, key, gdevs)))
