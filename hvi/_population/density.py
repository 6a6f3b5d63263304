"""The density of the hyperparameters, with the sites and all Gaussian unknowns integrated out.

Given the hyperparameters, the sites' factors make the globals, the linearised network and the
shared effects one Gaussian. So this density has a closed form, and no funnel.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hvi._data.batch import parts
from hvi._model.densities import Points
from hvi._population.design import Design, SiteMatrices
from hvi._population.system import Moves, Prior, Slopes, System, Unknowns
from hvi._population.terms import Blocks, Hyper, Terms
from hvi._sites.factor import Factors, Integrated
from hvi._sites.stacks import Matrices, Vectors, apply, cholesky, dot

# Factors that bend upwards can widen a prior. They are trusted up to so many times its variance.
MOST_WIDENING = 2.8
_NUMBERS_AT_ONCE = 1 << 22  # 32 MB


class Correction(NamedTuple):
    """What the factors miss. It adds slope'b + b'own b / 2 + x'cross b to minus the log density.

    b = tanh(hyper - origin), since it was measured at `origin` and holds only near there.
    """

    origin: Hyper
    slope: Hyper
    own: Float[np.ndarray, "free free"]
    cross: Float[np.ndarray, "column free"]

    @staticmethod
    def none(n_x: int, n_hyper: int) -> Correction:
        zeros = np.zeros(n_hyper)
        return Correction(zeros, zeros, np.zeros((n_hyper, n_hyper)), np.zeros((n_x, n_hyper)))


def scatter_root(covariance: Blocks, rows: Int[np.ndarray, " effect"], size: int) -> Matrices:
    """A root of the covariance of the sites' own effects, (coordinate, effect, point)."""
    root = np.zeros((size, len(rows), len(covariance)))
    root[rows] = cholesky(np.moveaxis(covariance[:, 0], 0, -1))
    return root


def sites_first(a: Matrices) -> SiteMatrices:
    """Of (row, column, point, site)."""
    return np.ascontiguousarray(np.moveaxis(a, (0, 1), (2, 3)))


@dataclass(frozen=True)
class Linearised:
    """The population as a linear model around an estimate: v = centres + J x + Z (a - values).

    Attributes:
        terms: That of the sites' own effects, and then those of the design's effects.
        rows: The coordinates in which sites have their own effects.
        slope: That of each site's factor at its centre.
        precision, tilt: Minus the log prior of x is x' precision x / 2 + tilt'x.
    """

    terms: Terms
    rows: Int[np.ndarray, " effect"]
    design: Design
    factors: Factors
    slope: Vectors
    J: Slopes
    precision: Float[np.ndarray, "column column"]
    tilt: Float[np.ndarray, " column"]
    values: Float[np.ndarray, " value"]
    correction: Correction

    def at(self, hyper: Hyper) -> Conditional:
        return Conditional(self, hyper[:, None], np.zeros((0, 1)))


class Conditional:
    """All that follows from some points: hyperparameters, and any first entries of x as `given`.

    With the unknowns' precision Q and the slope s of their log density at zero, minus the log
    density of a point is its `energy`:

        the energy with the unknowns at zero - s' inv(Q) s / 2 + log det(Q) / 2

    Attributes:
        by_site: The precision H that each site gives its v.
        first_pull: The slope of each site's log evidence in its v, with the unknowns at zero.
        mode: That of the rest of x, and of the values' change.
        energy: But for the hyperparameters' prior.
    """

    def __init__(self, model: Linearised, hyper: Points, given: Points) -> None:
        self._model = model
        self._hyper = hyper
        self._given = given
        design = model.design
        n_given = len(given)
        own, *shared = model.terms.covariances(hyper)
        precision = model.factors.precision[:, :, None]
        sites = Integrated(precision, scatter_root(own, model.rows, design.size)[..., None])
        self._least_pivots = sites.pivots.min(axis=(0, 2), initial=1)
        self.by_site = sites_first(sites.precision())
        pairs = zip(shared, design.effects, strict=True)
        self.priors = [Prior.of(covariance, one.shape[0]) for covariance, one in pairs]

        moves = np.moveaxis(model.J[..., :n_given] @ given, 0, -1)
        slope = model.slope[:, None] - apply(precision, moves)
        gain, pull = sites.at(slope)
        log_sites = np.sum(gain + 0.5 * dot(model.slope[:, None] + slope, moves), axis=-1)
        self.first_pull = np.moveaxis(pull, 0, -1)[..., None]
        del sites, moves, slope  # with many sites, they are large

        free = slice(n_given, None)
        self.system = System(
            design, self.by_site, model.J[..., free], model.precision[free, free], self.priors
        )

        self._bent = np.tanh(hyper - model.correction.origin[:, None])
        self._tilt = model.tilt[:, None] + model.correction.cross @ self._bent
        pushed = model.precision[:, :n_given] @ given
        of_x = dot(given, (0.5 * pushed + self._tilt)[:n_given])
        of_x += 0.5 * dot(self._bent, model.correction.own @ self._bent)
        of_x += model.correction.slope @ self._bent
        held = self._weighed(np.broadcast_to(model.values[:, None], (len(own), design.n_value, 1)))
        of_values = 0.5 * (held[..., 0] @ model.values + sum(p.log_det for p in self.priors))

        by_prior = np.concatenate([(pushed + self._tilt)[free].T[..., None], held], axis=1)
        by_unknown = self.system.pull_back(self.first_pull) - by_prior
        self.mode = self.system.solve(by_unknown)
        integral = 0.5 * (self.system.log_det - np.sum(by_unknown * self.mode, axis=(1, 2)))
        self.energy: Float[np.ndarray, " point"] = of_x + of_values - log_sites + integral

    def _weighed(self, values: Unknowns) -> Unknowns:
        """The prior precision times these values."""
        return self._model.design.by_block([prior.precision for prior in self.priors], values)

    @property
    def is_trusted(self) -> Bool[np.ndarray, " point"]:
        """Whether the posterior is proper, and widens no prior by more than `MOST_WIDENING`."""
        narrow_enough = self._least_pivots**2 > 1 / MOST_WIDENING
        return narrow_enough & self.system.widens_at_most(MOST_WIDENING) & np.isfinite(self.energy)

    @cached_property
    def pull(self) -> Moves:
        """The slope of each site's log evidence in its v, at the mode."""
        return self.first_pull - self.by_site @ self.system.moves(self.mode)

    @cached_property
    def at_sites(self) -> SiteMatrices:
        """The covariance of each site's v."""
        return self.system.at_sites()

    @cached_property
    def _weighed_mode(self) -> Unknowns:
        return self._weighed(self._model.values[:, None] + self.mode[:, self.system.n_x :])

    def slopes_in_covariances(self) -> list[Blocks]:
        """That of the energy in each term's covariance S, by Fisher's identity:

            (inv(S) - inv(S) E[a a'] inv(S)) / 2, summed over the blocks that share it

        For a site's own effects that is (H - H Cov(v) H - pull pull') / 2.
        """
        model = self._model
        n_point = len(self.by_site)
        H = self.by_site[:, :, model.rows]
        pull = self.pull[:, :, model.rows, 0]
        flat = n_point, H.shape[1] * H.shape[3], len(model.rows)
        shaken = (self.at_sites @ H.swapaxes(2, 3)).reshape(flat)
        learned = (
            H.sum(axis=1)[..., model.rows] - H.swapaxes(2, 3).reshape(flat).swapaxes(1, 2) @ shaken
        )
        slopes = [0.5 * (learned - pull.swapaxes(1, 2) @ pull)[:, None]]
        for k, prior in enumerate(self.priors):
            _, n_kind, size, _ = prior.precision.shape
            left = self.system.of_blocks(k).reshape(n_point, n_kind, -1, size, size)
            weighed = model.design.blocks(k, self._weighed_mode).reshape(n_point, n_kind, -1, size)
            learned = left.shape[2] * prior.precision
            learned = learned - prior.precision @ left.sum(axis=2) @ prior.precision
            slopes.append(0.5 * (learned - weighed.swapaxes(2, 3) @ weighed))
        return slopes

    def with_gradient(self) -> tuple[Float[np.ndarray, " point"], Points, Points]:
        """Minus the log density, and its gradient in what is given and in the hyperparameters."""
        model = self._model
        n_given = len(self._given)
        prior, by_hyper = model.terms.neg_log_prior(self._hyper)
        by_hyper = by_hyper + model.terms.pull_back(self._hyper, self.slopes_in_covariances())
        x = np.vstack([self._given, self.mode[:, : self.system.n_x, 0].T])
        by_bent = model.correction.own @ self._bent + model.correction.cross.T @ x
        by_bent += model.correction.slope[:, None]
        by_sites = np.tensordot(model.J[..., :n_given], self.pull[..., 0], ((0, 1), (1, 2)))
        by_given = (model.precision @ x + self._tilt)[:n_given] - by_sites
        return self.energy + prior, by_given, by_hyper + by_bent * (1 - self._bent**2)

    def divergence(self, unknowns: Unknowns) -> Float[np.ndarray, "point column"]:
        """At each of these draws, a term whose mean is the values' divergence from their prior."""
        system = self.system
        values = self._model.values[:, None] + unknowns[:, system.n_x :]
        given_x = system.log_det + np.linalg.slogdet(system.of_x)[1]
        twice = given_x + sum(prior.log_det for prior in self.priors) - values.shape[1]
        return 0.5 * (twice[:, None] + np.sum(values * self._weighed(values), axis=1))

    def _pushes(self) -> Float[np.ndarray, "value free"]:
        """For each hyperparameter, its slope of the values' covariance times the weighed values."""
        model = self._model
        design = model.design
        pushes = np.zeros((design.n_value, model.terms.size))
        for k, part in enumerate(design.parts):
            slopes = model.terms.slopes(1 + k, self._hyper[:, 0])
            pushed = slopes @ design.blocks(k, self._weighed_mode)
            pushes[part, model.terms.parts[1 + k]] = pushed.reshape(-1, part.stop - part.start).T
        return pushes

    def average_information(self) -> tuple[Float[np.ndarray, "free free"], np.ndarray]:
        """At one point, the curvature of the energy, and the slope of `mode`, (unknown, free).

        Each hyperparameter k pushes the sites by d_k = (dS / dk) inv(S) a. The curvature is taken
        as d_k' P d_l / 2, where P is H with the unknowns integrated out. That is the mean of the
        observed and the expected one (Gilmour, Thompson and Cullis 1995).
        """
        model = self._model
        design = model.design
        size = model.terms.size
        pushes = self._pushes()
        of_own = model.terms.slopes(0, self._hyper[:, 0])[:, 0]
        information = np.zeros((size, size))
        by_unknown = np.zeros((self.system.n_x + design.n_value, size))
        for part in parts(design.n_site, max(_NUMBERS_AT_ONCE // (design.size * size + 1), 1)):
            n_row = (part.stop - part.start) * design.size
            Z = design.Z[part.start * design.size : part.stop * design.size]
            moves = (Z @ pushes).reshape(n_row // design.size, design.size, size)
            pull = self.pull[0, part, :, 0][:, model.rows]
            moves[:, model.rows, : len(of_own)] += (of_own @ pull.T).T
            pulled = (self.by_site[0, part] @ moves).reshape(n_row, size)
            information += moves.reshape(n_row, size).T @ pulled
            J = self.system.J[part].reshape(n_row, self.system.n_x)
            by_unknown += np.vstack([J.T @ pulled, Z.T @ pulled])
        taken_up = self.system.solve(by_unknown[None])[0]
        response = np.pad(pushes, ((self.system.n_x, 0), (0, 0))) - taken_up
        return 0.5 * (information - by_unknown.T @ taken_up), response
