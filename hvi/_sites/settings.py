"""The constants of a site's work, and the coordinates that it is done in."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool

from hvi._jax.arrays import namespace
from hvi._sites.stacks import Vectors


@dataclass(frozen=True)
class Settings:
    """Every number that steers the work at a site.

    Attributes:
        first_sd: In `widths`, the steps of the first differences. They are short, since a start
            can lie where the likelihood is violent.
        shared_steps: In `widths`, the range of a step in a coordinate that sites share. A shorter
            one is lost in single precision, and a longer one is no longer local.
        narrowing: The steps of differences shrink at most by this factor from one sweep to the
            next. One wild curvature would otherwise leave steps that measure only rounding.
        lengths: The multiples of a Newton step that are tried. The long ones cross an exponential
            slope, on which Newton's steps are too short, and the short ones get past a kink.
        reach: In `widths`, the furthest that a step may go. Beyond it, a process model may fail or
            take very long.
        n_start: The other starts that are tried together, which fill a processor's vector.
        start_spread: Their sd, over the population's. A lost site tends to be an unusual one.
        margin: The nats that another start must gain. With no margin, sites wander into mirror
            modes, such as that of absorption and elimination, and widen the population.
        least_draws: Those of a visit. It takes more where they would not span the coordinates.
        stretch: How much wider than a site's posterior its draws are, with two coordinates or
            fewer. That tames the importance weights of heavy tails.
        value_noise: The variance of a moment that is taken from the draws themselves: 2 for a
            standard normal's square. Gradients count for less where they are noisier than that.
        agreement: In standard errors, how far the two estimates of a moment may differ before the
            gradients are doubted.
        refuting: A factor loses its part in the shared coordinates where that makes its misfit so
            many times larger. Noise alone does not do that.
        burn_in: The visits before the pooling begins, in which the factors and the population
            leave Laplace's approximation behind.
        forgetting: Pooled visit t changes a factor by the share `forgetting / (t + forgetting)`.
            A plain mean, at 1, would remember the start for too long.
        most_change: The largest share by which one visit may change a variance. Below 1, a
            posterior stays proper.
        evidence_ratio: How far two visits' estimates of a site's evidence can be apart by chance.
            Beyond that the population has moved, and the earlier estimate is out of date.
        most_bias: In the population's sds, the bias that the visits may leave in it.
        tolerance: In posterior sds, the Monte Carlo error below which a site has settled.
        least_visits: Fewer say too little of that error.
    """

    first_sd: float = 0.1
    shared_steps: tuple[float, float] = (1e-3, 0.1)
    narrowing: float = 0.03
    lengths: tuple[float, ...] = (
        *(8.0, 4.0, 2.0, 1.4, 1.0, 0.7, 0.5, 0.35),
        *(0.2, 0.1, 0.05, 0.02, 0.01, 0.003, 0.001),
    )
    reach: float = 2.0
    n_start: int = 16
    start_spread: float = 1.5
    margin: float = 3.0
    least_draws: int = 32
    stretch: float = 0.3
    value_noise: float = 2.0
    agreement: float = 2.5
    refuting: float = 2.0
    burn_in: int = 8
    forgetting: float = 3.0
    most_change: float = 0.75
    evidence_ratio: float = 2.0
    most_bias: float = 0.25
    tolerance: float = 0.05
    least_visits: int = 4


_WORKING_ARRAYS = 16  # a site's matrices and sets of draws that a kernel holds at once, in float64


@dataclass(frozen=True)
class Space:
    """The coordinates u of a site's factor: the globals, and then the site's parameters.

    Attributes:
        n_global: How many globals there are.
        has_effect: For each coordinate, whether a site has an effect of its own in it.
        loc, scale: The centre and the sd of each coordinate's prior.
        dtype: That in which the likelihood is computed.
        n_draw: The draws of a visit.
        n_site: How many sites share the globals, and the coordinates without an effect.
    """

    n_global: int
    has_effect: tuple[bool, ...]
    loc: tuple[float, ...]
    scale: tuple[float, ...]
    dtype: str
    n_draw: int
    n_site: int
    settings: Settings = field(default_factory=Settings)

    def __len__(self) -> int:
        return len(self.has_effect)

    @property
    def site_bytes(self) -> int:
        """About the memory that the work at one site takes, apart from its likelihood."""
        return _WORKING_ARRAYS * 8 * len(self) * (len(self) + self.n_draw)

    @property
    def tolerance(self) -> float:
        """That of the settings, or less where there are very many sites.

        A Monte Carlo error e comes with a bias of up to e**2, in a site's sds. Over n sites the
        errors cancel and the biases do not, while the population's sds shrink as 1 / sqrt(n).
        """
        return min(self.settings.tolerance, (self.settings.most_bias / self.n_site**0.5) ** 0.5)

    @property
    def own(self) -> Bool[np.ndarray, "coordinate 1"]:
        """`has_effect`, with an axis for the sites."""
        return np.array(self.has_effect, bool)[:, None]

    @property
    def across(self) -> Bool[np.ndarray, "coordinate coordinate 1"]:
        """The entries of a matrix that join a site's own coordinate with a shared one."""
        return (self.own != self.own.T)[..., None]

    def widths(self, u: Vectors) -> Vectors:
        """A unit of length for each coordinate near u, (coordinate, site).

        It is the prior's sd, or the distance from the prior's centre where that is greater. Under
        a vague prior it stays as modest as u's own size, or 1.
        """
        xp = namespace(u)
        away = xp.abs(u - np.array(self.loc)[:, None])
        of_prior = xp.maximum(np.array(self.scale)[:, None], away)
        return xp.minimum(of_prior, xp.maximum(xp.abs(u), 1))
