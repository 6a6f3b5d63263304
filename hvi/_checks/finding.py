"""A finding, the interface of what looks for one, and the fit that is looked at."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar, cast

from hvi._devices.movers import GDevs
from hvi._devices.placement import host_places, places_of
from hvi._errors import warn
from hvi._objective.loss import Objective
from hvi._problem.problem import HybridProblem
from hvi._problem.results import FitInfo
from hvi._types import Key

T = TypeVar("T")


class Finding(NamedTuple):
    """Something that speaks against a fit.

    Attributes:
        name: Its kind: "posterior", "convergence", "non_finite", "structure", "warm_up",
            "site_variation", "autocorrelation", "outlier", "misfit", "approximation", "coverage",
            "totals" or "prior".
        cause: What is wrong.
        remedy: What to do about it.
    """

    name: str
    cause: str
    remedy: str


@dataclass(frozen=True, eq=False)
class Examined:
    """A fit under examination.

    Attributes:
        info: How the fit went, if that is known.
        key: For the inspections that draw.
        gdevs: Where those run the network and the process model. None is the host.
        shared: What several inspections read and one has worked out, by the function that did.
    """

    prob: HybridProblem
    info: FitInfo | None = None
    key: Key = 0
    gdevs: GDevs | None = None
    shared: dict[object, object] = field(default_factory=dict, init=False)

    @property
    def objective(self) -> Objective:
        places = host_places() if self.gdevs is None else places_of(self.gdevs)
        return Objective(self.prob.model, places)

    def once(self, work: Callable[[Examined], T]) -> T:
        """`work(self)`, which runs only for the first inspection that asks for it."""
        if work not in self.shared:
            self.shared[work] = work(self)
        return cast(T, self.shared[work])


class Inspection(ABC):
    """Looks for one kind of finding.

    Attributes:
        name: That of its findings.
        category: That of its warnings, where `solve` gives any.
    """

    name: ClassVar[str]
    category: ClassVar[type[Warning]] = UserWarning

    @abstractmethod
    def findings(self, fit: Examined) -> Iterator[Finding]:
        """There are none where the fit is in order, or where this does not apply to it."""

    def found(self, cause: str, remedy: str) -> Finding:
        return Finding(self.name, cause, remedy)

    def warn(self, fit: Examined) -> None:
        """Give each finding as a warning."""
        for finding in self.findings(fit):
            warn(f"{finding.cause} {finding.remedy}", self.category)
