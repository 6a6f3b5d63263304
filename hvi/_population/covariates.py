"""The population's first term: the globals and the network, whose values are called beta.

The network is linearised in some of its weights. Of those, the sites inform only a few directions.
These and the globals are the unknowns x, and all other directions keep their prior.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import linalg

from hvi._population.system import Slopes
from hvi._sites.stacks import Matrices, Vectors, diagonal
from hvi._types import PyTree

Beta: TypeAlias = Float[np.ndarray, " value"]
Square: TypeAlias = Float[np.ndarray, "value value"]
_INFORMED = 0.02  # a direction whose precision the sites raise by less than this share is left out
_MOST_SLOPES = 1 << 22  # numbers in J, which take 32 MB; but there is always room for
_LEAST_AXES = 8  # so many directions, which with many sites is all that matters


class Network(Protocol):
    """The globals and the network g, as a function of beta.

    Attributes:
        uncertain: Where the globals, and the weights that get a distribution, lie in beta.
        precision: The prior precision of each weight.
        sizes: Those of the arrays of weights.
        sample: The sites from which curvatures are taken.
        in_output_layer: Which values of beta belong to it.
        form: What a fit chooses of the network, beside its weights.
    """

    n_global: int
    n_site: int
    uncertain: Int[np.ndarray, " value"]
    precision: Float[np.ndarray, " weight"]
    sizes: list[int]
    sample: Int[np.ndarray, " site"]
    in_output_layer: Bool[np.ndarray, " value"]
    form: PyTree

    def with_form(self, form: PyTree) -> Network: ...

    def redrawn(self, beta: Beta) -> Beta:
        """With weights that know nothing of the sites."""

    def centres(self, beta: Beta) -> tuple[Vectors, float]:
        """v at each site, and the weight penalty."""

    def pull_back(self, beta: Beta, slope: Vectors) -> Beta:
        """The gradient in beta of the weight penalty, and of what has this slope in v."""

    def neg_log_prior(
        self, beta: np.ndarray, at: np.ndarray | None = None, anchored: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """With its gradient, for points (value, point) of all of beta or of its values `at`."""

    def slopes(self, beta: Beta, sites: np.ndarray) -> Iterator[tuple[np.ndarray, Slopes]]:
        """Chunks of `sites`, each with the Jacobian of v in the `uncertain` values."""

    def moves(self, beta: Beta, directions: Float[np.ndarray, "value column"]) -> Slopes:
        """That Jacobian at every site, times `directions`."""

    def has_collapsed(self, beta: Beta) -> bool:
        """Whether the hidden layers have all but vanished."""

    def split(self, beta: Beta) -> tuple[np.ndarray, PyTree]:
        """The globals and the weights."""

    def joined(self, mu_P: np.ndarray, weights: PyTree) -> Beta: ...


class Linearisation(NamedTuple):
    """What the sites say of the weights around `origin`, in units of the weights' prior sds.

    Attributes:
        axes: The informed directions as columns, the best informed first, and then zeros.
        gains: The precision that the sites add along each.
        response: How the weights follow each global.
        scales: For all of beta, the size of a useful step in each weight that is not uncertain.
    """

    origin: Beta
    axes: Float[np.ndarray, "weight weight"]
    gains: Float[np.ndarray, " weight"]
    response: Float[np.ndarray, "weight global"]
    scales: Beta

    @staticmethod
    def uninformed(g: Network, beta: Beta) -> Linearisation:
        n_weight = len(g.uncertain) - g.n_global
        axes = np.zeros((n_weight, n_weight))
        response = np.zeros((n_weight, g.n_global))
        return Linearisation(beta, axes, np.zeros(n_weight), response, np.zeros(len(beta)))


def prior_sds(g: Network) -> Float[np.ndarray, " weight"]:
    """Of the uncertain weights."""
    return g.precision[g.uncertain[g.n_global :] - g.n_global] ** -0.5


def _step_sizes(g: Network, beta: Beta, by_site: Matrices, rng: np.random.Generator) -> Beta:
    """The gradient of noise with the sites' precision has a weight's precision as its variance."""
    scales = np.zeros(len(beta))
    if len(g.uncertain) == len(beta):
        return scales
    noise = np.sqrt(np.abs(diagonal(by_site))) * rng.standard_normal(by_site.shape[1:])
    squares = np.split(g.pull_back(beta, noise)[g.n_global :] ** 2, np.cumsum(g.sizes)[:-1])
    precision = np.repeat([a.sum() / max(a.size, 1) for a in squares], g.sizes) + g.precision
    scales[g.n_global :] = precision**-0.5
    scales[g.uncertain] = 0
    return scales


def linearised(
    g: Network, beta: Beta, by_site: Matrices, rng: np.random.Generator
) -> Linearisation:
    """From the eigenvectors of sum_i J_i' H_i J_i, where site i gives its v the precision H_i."""
    n = g.n_global
    sds = prior_sds(g)
    total = np.zeros((len(sds), len(g.uncertain)))
    if not len(sds):
        return Linearisation.uninformed(g, beta)._replace(scales=_step_sizes(g, beta, by_site, rng))
    for at, slopes in g.slopes(beta, g.sample):
        pulled = np.moveaxis(by_site[..., at], -1, 0) @ slopes
        total += slopes[..., n:].reshape(-1, len(sds)).T @ pulled.reshape(-1, len(g.uncertain))
    total = np.nan_to_num(sds[:, None] * total * (g.n_site / len(g.sample)))
    gains, axes = linalg.eigh(total[:, n:] * sds, driver="evd")  # quicker than asking for a part
    informed = np.flatnonzero(gains > _INFORMED)[::-1]
    gains = gains[informed]
    # Rounding can flip an eigenvector, which must not change the draws of a key.
    axes = axes[:, informed] * np.copysign(1, axes[:, informed].sum(axis=0))
    response = axes @ ((gains / (1 + gains))[:, None] * (axes.T @ total[:, :n])) - total[:, :n]
    missing = len(sds) - len(gains)
    axes = np.pad(axes, ((0, 0), (0, missing)))
    scales = _step_sizes(g, beta, by_site, rng)
    return Linearisation(beta, axes, np.pad(gains, (0, missing)), response, scales)


@dataclass(frozen=True)
class Basis:
    """The uncertain values move by `directions` x, plus `rest` times standard normal noise.

    The two parts are independent under the posterior that the linearisation was taken with.

    Attributes:
        J: The slope of v in x.
    """

    directions: Float[np.ndarray, "value column"]
    rest: Float[np.ndarray, "value weight"]
    J: Slopes

    @staticmethod
    def of(
        g: Network, linear: Linearisation, movable: Bool[np.ndarray, " value"], size: int
    ) -> Basis:
        """Only those values of beta move that are `movable`. v has `size` coordinates."""
        n = g.n_global
        sds = prior_sds(g)[:, None]
        n_informed = int(np.count_nonzero(linear.gains))
        n_kept = min(n_informed, max(_MOST_SLOPES // (g.n_site * size), _LEAST_AXES))
        axes = linear.axes[:, :n_informed]
        left = (1 + linear.gains[:n_informed]) ** -0.5
        of_weights = sds * np.hstack([linear.response, (axes * left)[:, :n_kept]])
        directions = np.vstack([np.eye(n, n + n_kept), of_weights]) * movable[g.uncertain, None]
        directions = directions[:, directions.any(axis=0)]
        left[:n_kept] = 0
        rest = sds * (np.eye(len(sds)) - axes * (1 - left) @ axes.T)
        rest = np.pad(rest, ((n, 0), (0, 0))) * movable[g.uncertain, None]
        return Basis(directions, rest, g.moves(linear.origin, directions))
