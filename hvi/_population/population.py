"""The population: the model above the sites, and an estimate of it.

A site's centre is a sum of terms, and the site scatters around it by its own effects:

    v_i = (globals, g(x_i)) + sum over groups and fields of their values at the site
    u_i = v_i + own effects

It is fitted to the sites' factors, with no run of the process model.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from jaxtyping import Bool, Float
from scipy import linalg

from hvi._population.covariates import Basis, Beta, Linearisation, Network, Square, prior_sds
from hvi._population.density import MOST_WIDENING, Conditional, Correction, Linearised, scatter_root
from hvi._population.design import Design
from hvi._population.system import Prior
from hvi._population.terms import Hyper, Terms
from hvi._sites.factor import Factors, Integrated, Normals, Scatter, floored
from hvi._sites.settings import Space
from hvi._sites.stacks import Vectors, diagonal
from hvi._types import PyTree

Loss: TypeAlias = Callable[[Beta], tuple[float, Beta]]  # with its gradient
_STEP = 1e-4  # in `widths`, of the differences that give the curvature of the globals' prior
_LEAST_CURVATURE = 0.05  # of that prior, as a share of its normal's; a heavy tail has none
_MOST_INFLATION = 1.0  # of a log sd, from its mode to its mean
_WIDEST = 4.0  # so many of a log sd's own sds above its mode, each site must keep a posterior;
_MOST_WIDER = 3.0  # but no further than this
_LEAST_PRECISION = -0.5  # of a factor, as a share of that widest population's


class Descent(NamedTuple):
    """The progress of the user's optimiser with `g`.

    Attributes:
        trainable: The globals, and the weights that it has ever moved. The others it has frozen.
    """

    state: PyTree
    trainable: Bool[np.ndarray, " value"]


class Optimiser(Protocol):
    """Takes the first steps of each search for the weights."""

    def first_descent(self, g: Network, beta: Beta) -> Descent: ...

    def descend(self, g: Network, loss: Loss, beta: Beta, descent: Descent) -> tuple[Beta, Descent]:
        """The best beta among some steps, and the progress."""


class NoOptimiser:
    """Leaves all steps to the search."""

    def first_descent(self, g: Network, beta: Beta) -> Descent:
        return Descent(None, np.ones(len(beta), bool))

    def descend(self, g: Network, loss: Loss, beta: Beta, descent: Descent) -> tuple[Beta, Descent]:
        return beta, descent


class Estimate(NamedTuple):
    """The centre of all that lies above the sites, and its spread.

    Attributes:
        values: Those of the shared effects, in the design's order.
        hyper, hyper_sd: The hyperparameters of all terms, and the sd of each.
        centres: The distribution of each site's v.
        penalty: The weight penalty.
        anchored: Whether the prior pulls the weights to g's anchor.
        n_update: How often it has been fitted to the factors.
        form: The network's.
        tails: The sd that is added to each value of beta in the end, for what a normal lacks.
        resting: The values of beta that move only when the form is chosen.
        unseen: What is added to each site's centre, to undo what g has memorised of that site.
    """

    beta: Beta
    values: Float[np.ndarray, " value"]
    hyper: Hyper
    hyper_sd: Hyper
    centres: Normals
    penalty: Float[np.ndarray, ""]
    linearisation: Linearisation
    anchored: Bool[np.ndarray, ""]
    descent: Descent
    n_update: np.ndarray
    form: PyTree
    tails: Beta
    resting: Bool[np.ndarray, " value"]
    unseen: Vectors


def at_least(precision: Square, floor: Square) -> Square:
    """`precision`, raised in each direction in which it is below `floor`."""
    if not len(precision):
        return precision
    values, axes = linalg.eigh(np.nan_to_num(precision), floor)
    back = floor @ axes
    return (back * np.maximum(values, 1)) @ back.T


@dataclass(frozen=True)
class Population:
    """The model above the sites.

    Attributes:
        terms: That of the sites' own effects, and then those of the design's effects.
        movable: Which values of beta are fitted.
        known: What is added to each site's v by all that is held, with its uncertainty.
        variances: What the held terms add to the variance of a new site's v.
    """

    space: Space
    g: Network
    terms: Terms
    design: Design
    movable: Bool[np.ndarray, " value"]
    known: Normals
    variances: Float[np.ndarray, " coordinate"]
    optimiser: Optimiser
    _bases: list[tuple[Linearisation, Basis]] = field(default_factory=list, init=False)

    @property
    def rows(self) -> np.ndarray:
        """The coordinates in which sites have their own effects."""
        return np.flatnonzero(self.space.has_effect)

    @property
    def fits_weights(self) -> bool:
        return bool(self.movable[self.g.n_global :].any())

    def network(self, now: Estimate) -> Network:
        """g, in the estimate's form."""
        return self.g.with_form(now.form)

    def added(self, now: Estimate, values: np.ndarray) -> Vectors:
        """All that the sites' centres have beside the globals and g."""
        return self.known.mean + now.unseen + self.design(values)

    def with_weights_held(self) -> Population:
        globals_only = np.arange(len(self.movable)) < self.g.n_global
        return dataclasses.replace(self, movable=self.movable & globals_only)

    def scatter(self, hyper: Hyper) -> Scatter:
        """How the sites scatter around their centres."""
        own = self.terms.each[0].covariances(hyper[self.terms.parts[0], None])
        return Scatter.of(scatter_root(own, self.rows, len(self.space)))

    def _wider(self, hyper: Hyper, by: Hyper) -> Hyper:
        wider = hyper.copy()
        wider[self.terms.sds] += by[self.terms.sds]
        return wider

    def cavity(self, now: Estimate) -> Hyper:
        """With each sd at its posterior mean. Factors must hold over the range that it may have."""
        return self._wider(now.hyper, np.minimum(now.hyper_sd**2, _MOST_INFLATION))

    def priors(self, hyper: Hyper) -> list[Prior]:
        """Those of the shared effects' values."""
        pairs = zip(self.terms.covariances(hyper[:, None])[1:], self.design.effects, strict=True)
        return [Prior.of(covariance, one.shape[0]) for covariance, one in pairs]

    def at(self, now: Estimate, beta: Beta, values: np.ndarray) -> Estimate:
        """`now`, moved there."""
        centres, penalty = self.network(now).centres(beta)
        centres = now.centres._replace(mean=centres + self.added(now, values))
        return now._replace(beta=beta, values=values, centres=centres, penalty=np.array(penalty))

    def neg_log_prior(self, now: Estimate, priors: list[Prior]) -> float:
        """Of beta and of the values, with the weight penalty, and but for a constant."""
        of_beta = self.network(now).neg_log_prior(now.beta[:, None], None, bool(now.anchored))[0][0]
        weighed = self.design.by_block([p.precision for p in priors], now.values[None, :, None])
        return float(of_beta + now.penalty + 0.5 * now.values @ weighed[0, :, 0])

    def globals_prior(self, mu_P: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Minus its log at points (global, point), and the gradient."""
        return self.g.neg_log_prior(mu_P, np.arange(self.g.n_global))

    def globals_precision(self, now: Estimate) -> Square:
        """The curvature of their prior."""
        n = self.g.n_global
        centre = now.beta[:n, None]
        steps = _STEP * self.space.widths(now.centres.mean[:, :1])[:n, 0]
        slopes = self.globals_prior(centre + np.hstack([np.diag(steps), -np.diag(steps)]))[1]
        curvature = (slopes[:, :n] - slopes[:, n:]) / (2 * steps)
        floor = _LEAST_CURVATURE * np.diag(np.array(self.space.scale[:n]) ** -2.0)
        return at_least(0.5 * (curvature + curvature.T), floor)

    def basis(self, now: Estimate) -> Basis:
        """That of the estimate's linearisation. The latest is kept, since it serves many steps."""
        if not self._bases or self._bases[0][0] is not now.linearisation:
            self._bases.clear()
            basis = Basis.of(self.network(now), now.linearisation, self.movable, len(self.space))
            self._bases.append((now.linearisation, basis))
        return self._bases[0][1]

    def linearised(self, now: Estimate, factors: Factors) -> Linearised:
        """Around `now`. beta is taken to be at its mode, where its prior balances the sites."""
        n = self.g.n_global
        basis = self.basis(now)
        of_weights = basis.directions[n:] / prior_sds(self.network(now))[:, None]
        precision = of_weights.T @ of_weights
        precision += basis.directions[:n].T @ self.globals_precision(now) @ basis.directions[:n]
        slope = factors.slope(now.centres.mean)
        pull = Integrated(factors.precision, self.scatter(now.hyper).root).at(slope)[1]
        tilt = np.tensordot(pull.T, basis.J, 2)
        none = Correction.none(len(tilt), self.terms.size)
        shape = self.terms, self.rows, self.design
        return Linearised(*shape, factors, slope, basis.J, precision, tilt, now.values, none)

    def site_means(self, now: Estimate, factors: Factors) -> Vectors:
        """The posterior mean of each site's u."""
        sites = Integrated(factors.precision, self.scatter(now.hyper).root)
        return now.centres.mean + sites.effects(factors.slope(now.centres.mean))

    def bounded(self, now: Estimate, factors: Factors) -> Factors:
        """Factors that leave each site a posterior, under any population that is plausible.

        A likelihood that is not log-concave can widen a prior. If it did so without bound, a
        slightly wider population would leave no posterior.
        """
        hyper = self._wider(now.hyper, np.minimum(_WIDEST * now.hyper_sd, _MOST_WIDER))
        root = self.scatter(hyper).root[..., 0]
        variances = self.variances.copy()
        for one, covariance in zip(
            self.design.effects, self.terms.covariances(hyper[:, None])[1:], strict=True
        ):
            each = np.diagonal(covariance[0], 0, 1, 2)
            variances[one.rows] += each[0] if one.term.by_node else each[:, 0]
        n = self.g.n_global
        # A likelihood that bends upwards in a parameter without an effect would drive g away.
        of_centres = np.mean(diagonal(now.centres.covariance), axis=-1)
        variances += ~self.space.own[:, 0] * MOST_WIDENING * of_centres
        widest = root[n:] @ root[n:].T + np.diag(variances[n:])
        values, axes = np.linalg.eigh(widest)
        root = np.pad(axes * np.sqrt(np.maximum(values, 0)), ((n, 0), (0, 0)))
        centre = np.nan_to_num(self.site_means(now, factors))
        return floored(factors, centre, factors.precision, root, _LEAST_PRECISION)

    def conditional(self, now: Estimate, factors: Factors) -> tuple[Linearised, Conditional]:
        """At the estimate's hyperparameters. It may be one that is not trusted.

        Factors that bend upwards can leave what many sites share without a posterior. They then
        count as flat in those directions: first within the own and the shared coordinates, which
        changes least, and if need be across them.
        """
        model = self.linearised(now, factors)
        here = model.at(now.hyper)
        if here.is_trusted[0]:
            return model, here
        centre = np.nan_to_num(self.site_means(now, factors))
        scales = np.diag(self.space.scale)
        factors = floored(factors, centre, factors.precision, scales[:, self.rows], 0)
        left = Integrated(factors.precision, self.scatter(now.hyper).root).precision()
        flat = floored(factors, centre, left, scales[:, ~self.space.own[:, 0]], 0)
        model = self.linearised(now, flat)
        here = model.at(now.hyper)
        if here.is_trusted[0]:
            return model, here
        model = self.linearised(now, floored(flat, centre, flat.precision, scales, 0))
        return model, model.at(now.hyper)

    def with_spread(self, now: Estimate, here: Conditional) -> Estimate:
        """With the covariance that the sites' centres have `here`, if that is trusted."""
        if not here.is_trusted[0]:
            return now
        covariance = np.moveaxis(here.at_sites[0], 0, -1) + self.known.covariance
        return now._replace(centres=now.centres._replace(covariance=covariance))

    def covariance(self, now: Estimate, factors: Factors) -> Square:
        """That of the uncertain values of beta, or their prior's if they have no posterior."""
        model, here = self.conditional(now, factors)
        tails = self.tail_root(now, model, here)
        return self._normal_covariance(now, model, here, slice(None)) + tails @ tails.T

    def tail_root(
        self, now: Estimate, model: Linearised, here: Conditional
    ) -> Float[np.ndarray, "value tail"]:
        """How the uncertain values of beta move with each tail: by t_j S[:, j] / S[j, j].

        S is their normal covariance. So as value j goes out along its tail, those that can stand
        in for it give way, and a contrast that the data fix stays as certain as it was.
        """
        sds = now.tails[self.g.uncertain]
        (tailed,) = np.nonzero(sds)
        columns = self._normal_covariance(now, model, here, tailed)
        return columns * sds[tailed] / np.diag(columns[tailed])

    def _normal_covariance(
        self, now: Estimate, model: Linearised, here: Conditional, columns: np.ndarray | slice
    ) -> Float[np.ndarray, "value column"]:
        """Some columns of the uncertain values' covariance, without the tails."""
        basis = self.basis(now)
        of_x = here.system.of_x[0] if here.is_trusted[0] else np.linalg.pinv(model.precision)
        informed = basis.directions @ (of_x @ basis.directions[columns].T)
        return informed + basis.rest @ basis.rest[columns].T
