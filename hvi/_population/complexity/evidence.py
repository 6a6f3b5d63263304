"""What the sites say of `g`, as a Gaussian in its values around the present ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from hvi._population.design import Design, Links
from hvi._population.population import Estimate, Population
from hvi._population.system import Prior, System
from hvi._sites.factor import Factors, Integrated, floored
from hvi._sites.stacks import diagonal

BySite: TypeAlias = Float[np.ndarray, " site"]
Columns: TypeAlias = Float[np.ndarray, "site column"]
# In sds. A factor with a slope and hardly any curvature would put its site infinitely far away.
_FURTHEST = 5.0
# In sds. A site beyond it counts as so much less precise, or a step would be spent on it alone.
_OUTLYING = 2.5


@dataclass(frozen=True)
class Evidence:
    """A move m of the sites' centres adds m'H m / 2 - pull'm to minus their log evidence.

    The sites' own effects are integrated out, and the coordinates are those of v.

    Attributes:
        precision: H.
        own_variances: Of each coordinate's own effect, or 0.
        design, priors, values: Those of the shared effects, which are part of the centres.
    """

    precision: Float[np.ndarray, "site coordinate coordinate"]
    pull: Float[np.ndarray, "site coordinate"]
    own_variances: Float[np.ndarray, " coordinate"]
    design: Design
    priors: Sequence[Prior]
    values: Float[np.ndarray, " value"]

    @staticmethod
    def of(
        population: Population, now: Estimate, factors: Factors, sites: Int[np.ndarray, " site"]
    ) -> Evidence:
        """At some of the sites, with own effects that are taken as uncorrelated.

        A curve that two parameters share, and that g does not have yet, would otherwise pass for
        a correlation of their effects.
        """
        variances = np.sum(population.scatter(now.hyper).root[..., 0] ** 2, axis=1)
        root = np.diag(np.sqrt(variances))[:, population.rows, None]
        factors = Factors(*(a[..., sites] for a in factors))
        centres = now.centres.mean[:, sites]
        scales = np.diag(population.space.scale)[:, population.g.n_global :]
        factors = floored(factors, centres, factors.precision, scales, 0)
        integrated = Integrated(factors.precision, root)
        pull = integrated.at(factors.slope(centres))[1]
        precision = integrated.precision()
        kept = np.minimum(_OUTLYING * np.sqrt(diagonal(precision)) / np.abs(pull), 1)
        kept = np.where(kept > 0, kept, 1)
        effects = [
            one._replace(links=Links(*(a[..., sites] for a in one.links)))
            for one in population.design.effects
        ]
        return Evidence(
            precision=np.moveaxis(kept[:, None] * precision * kept, -1, 0),
            pull=(kept**2 * pull).T,
            own_variances=variances,
            design=Design(effects, len(variances), len(sites)),
            priors=population.priors(now.hyper),
            values=now.values,
        )


class Shared:
    """The shared effects, to be integrated out.

    Sites that share an effect are not independent. If they counted as such, g would be fitted to
    the groups' scatter through any covariate that tells the groups apart.

    Attributes:
        precision: H.
        pull: The sites', with the effects integrated out.
    """

    def __init__(self, evidence: Evidence) -> None:
        self._design = evidence.design
        self.precision = evidence.precision
        no_slopes = np.zeros((*evidence.pull.shape, 0))
        self._system = System(
            self._design, self.precision[None], no_slopes, np.zeros((0, 0)), evidence.priors
        )
        added = self._design(evidence.values).T[..., None]
        pull = evidence.pull[..., None] + self.precision @ added
        self.pull = (pull - self.precision @ self._followed(pull))[..., 0]

    @property
    def exists(self) -> bool:
        return self._design.n_value > 0

    def _followed(self, pulls: Float[np.ndarray, "site coordinate column"]) -> np.ndarray:
        """How far the effects move the centres under these: Z inv(Z'H Z + inv(S)) Z' pulls."""
        return self._design.moves(self._system.solve(self._design.pull_back(pulls[None])))[0]

    def taken_up(self, row: int, moves: Columns) -> Columns:
        """The part of H times these moves of one coordinate that the effects absorb."""
        if not self.exists:
            return np.zeros(moves.shape)
        column = self.precision[:, :, row, None]
        return np.sum(column * self._followed(column * moves[:, None]), axis=1)


class Response(NamedTuple):
    """One site parameter as the response y of a regression, with the precision P.

    The other parameters' centres are held. It is measured from its prior's centre, in its sds.

    Attributes:
        weights: The diagonal of P, but for the shared effects.
        pull: P y.
        own_share: The mean share of the sites' own effects in the variance of y.
    """

    shared: Shared
    row: int
    scale: float
    weights: BySite
    pull: BySite
    own_share: float

    @staticmethod
    def of(shared: Shared, row: int, scale: float, own_variance: float, g: BySite) -> Response:
        """`g` has its present values, in these units."""
        pull = scale * shared.pull[:, row]
        weights = np.maximum(scale**2 * shared.precision[:, row, row], (pull / _FURTHEST) ** 2)
        own_share = float(np.mean(np.minimum(weights * own_variance / scale**2, 1)))
        response = Response(shared, row, scale, weights, pull, own_share)
        return response._replace(pull=pull + response.weighed(g[:, None])[:, 0])

    def weighed(self, columns: Columns) -> Columns:
        """P times these."""
        taken_up = self.scale**2 * self.shared.taken_up(self.row, columns)
        return self.weights[:, None] * columns - taken_up
