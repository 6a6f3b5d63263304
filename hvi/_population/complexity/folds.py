"""Keeping a user's network from memorising the sites, by predicting sites that it has not seen.

The Laplace approximation holds the hidden layers' features as they were fitted, so it does not know
how much those have learned of the sites' scatter. Copies of the network are therefore trained
without one fold of the sites each. Their errors at the sites left out choose the strength of the
weights' prior, and set Omega.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize

from hvi._population import mode
from hvi._population.complexity.adaptation import Complexity
from hvi._population.covariates import Beta, Network
from hvi._population.population import Estimate, Population
from hvi._sites.factor import Factors, Integrated, floored
from hvi._sites.stacks import Matrices, Vectors, apply, diagonal, flip

_N_FOLD = 5  # so each copy sees 80% of the sites, and predicts nearly as well as the whole
_STRENGTHS = 3.0 ** np.arange(6)  # times the stated precision; the last leaves almost a constant
_CLEAR_GAIN = 2.0  # nats; less is the noise of the copies' training, which rounding can decide
_FIRST_ITERATIONS = 100  # of L-BFGS, from random weights
_FURTHER_ITERATIONS = 40  # from those of the strength before
_SCORING_STEPS = 4
_FAINT = 0.02  # of the mean precision; of a site that says less, g has memorised nothing


class _Misfit(NamedTuple):
    """Minus the sites' log evidence, as a quadratic in the network's values around `origin`."""

    origin: Vectors
    precision: Matrices
    pull: Vectors

    @staticmethod
    def of(population: Population, now: Estimate, factors: Factors) -> _Misfit:
        sites = Integrated(factors.precision, population.scatter(now.hyper).root)
        pull = sites.at(factors.slope(now.centres.mean))[1]
        origin = now.centres.mean - population.design(now.values)
        return _Misfit(origin, sites.precision(), pull)

    def at(self, values: Vectors) -> tuple[Float[np.ndarray, " site"], Vectors]:
        """Each site's, and its slope."""
        moved = values - self.origin
        bend = apply(self.precision, moved)
        return np.sum((0.5 * bend - self.pull) * moved, axis=0), bend - self.pull


class _Training(NamedTuple):
    """That of the weights which are `movable`."""

    misfit: _Misfit
    movable: Bool[np.ndarray, " value"]

    def run(
        self, g: Network, beta: Beta, seen: Bool[np.ndarray, " site"], n_iteration: int
    ) -> Beta:
        """By L-BFGS in the weights' prior sds."""
        sds = np.pad(g.precision**-0.5, (g.n_global, 0))[self.movable]

        def beta_at(z: np.ndarray) -> Beta:
            whole = beta.copy()
            whole[self.movable] = sds * z
            return whole

        def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
            values, penalty = g.centres(beta_at(z))
            misfit, slope = self.misfit.at(values)
            total = misfit @ seen + penalty + 0.5 * z @ z
            gradient = sds * g.pull_back(beta_at(z), slope * seen)[self.movable] + z
            return mode.finite(total, gradient)

        options = {"maxiter": n_iteration}
        start = beta[self.movable] / sds
        return beta_at(
            optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x
        )


class _Copies(NamedTuple):
    """The weights of each copy, and at each site the values of the copy that has not seen it."""

    betas: list[Beta]
    values: Vectors


class ChosenByFolds(Complexity):
    """The form is the factor on the prior precision of the network's matrices."""

    def __init__(self, n_site: int) -> None:
        self._fold = np.random.default_rng(0).permutation(n_site) % _N_FOLD

    def _trained(
        self, training: _Training, g: Network, starts: list[Beta], n_iteration: int
    ) -> _Copies:
        values = np.zeros(training.misfit.origin.shape)
        betas = []
        for k, start in enumerate(starts):
            left_out = self._fold == k
            betas.append(training.run(g, start, ~left_out, n_iteration))
            values[:, left_out] = g.centres(betas[-1])[0][:, left_out]
        return _Copies(betas, values)

    def _best(self, training: _Training, g: Network, copies: _Copies) -> tuple[Network, _Copies]:
        """The prior is made stronger while the sites left out are predicted clearly better."""
        best = None
        least = np.inf
        for strength in _STRENGTHS:
            network = g.with_form(np.array(strength))
            copies = self._trained(training, network, copies.betas, _FURTHER_ITERATIONS)
            misfit = training.misfit.at(copies.values)[0].sum()
            if best is not None and not misfit < least - _CLEAR_GAIN:
                break
            best = network, copies
            least = misfit
        assert best is not None
        return best

    def adapted(self, population: Population, now: Estimate, factors: Factors) -> Estimate:
        g = population.network(now)
        movable = now.descent.trainable & (np.arange(len(now.beta)) >= g.n_global)
        if not movable.any():
            return now
        # Factors that bend upwards would reward a copy for any distance from a site.
        sites = np.nan_to_num(population.site_means(now, factors))
        factors = floored(factors, sites, factors.precision, np.diag(population.space.scale), 0)
        # The present weights have seen every site, so no copy may start from them.
        start = np.where(movable, g.redrawn(now.beta), now.beta)
        training = _Training(_Misfit.of(population, now, factors), movable)
        copies = self._trained(training, g, [start] * _N_FOLD, _FIRST_ITERATIONS)
        now = _with_scatter_around(copies.values, population, now, factors)

        training = _Training(_Misfit.of(population, now, factors), movable)
        g, copies = self._best(training, g, copies)
        every = np.ones(g.n_site, bool)
        beta = training.run(g, copies.betas[0], every, _FIRST_ITERATIONS)
        # Trained any further, the hidden layers would no longer be like those of the copies.
        resting = movable & ~g.in_output_layer
        now = now._replace(form=g.form, beta=beta, anchored=np.array(False), resting=resting)
        return _with_scatter_around(copies.values, population, now, factors)


def _as_residuals(
    moves: Vectors, values: Vectors, population: Population, now: Estimate, factors: Factors
) -> Vectors:
    """These moves of g's `values`, without what its weights could undo, but as large in effect.

    A fit's residuals are nearly orthogonal to the network's slopes J. Any others would say that a
    strong prior holds the weights away from the sites, and that a far wider Omega would relieve it.
    With H and P the precisions of the sites and of the weights, the result is

        s (moves - J inv(P + J'H J) J'H moves)

    and s leaves the sum of squares of the sites' whitened effects as `moves` make it.
    """
    n = population.g.n_global
    misfit = _Misfit.of(population, now, factors)
    model = population.linearised(now, factors)
    J = model.J[..., n:] * np.array(population.space.has_effect)[:, None]
    weighed = np.moveaxis(misfit.precision, -1, 0) @ J
    curvature = model.precision[n:, n:] + np.tensordot(J, weighed, ([0, 1], [0, 1]))
    left = moves - (J @ np.linalg.solve(curvature, np.tensordot(moves.T, weighed, 2))).T
    informed = diagonal(misfit.precision)
    left *= np.nan_to_num(informed / (informed + _FAINT * informed.mean(axis=1, keepdims=True)))

    whitened = flip(population.scatter(now.hyper).root)
    before = apply(whitened, misfit.at(values)[1])
    wanted = apply(whitened, misfit.at(values + moves)[1])
    change = apply(whitened, apply(misfit.precision, left))
    added = np.sum(wanted**2 - before**2)
    if not added > 0:
        return left
    along = np.vdot(before, change)
    return left * added / (along + np.sqrt(along**2 + added * np.vdot(change, change)))


def _with_scatter_around(
    left_out: Vectors, population: Population, now: Estimate, factors: Factors
) -> Estimate:
    """With Omega fitted to the errors of these predictions, and with `unseen` set by them.

    The population already allows for what a site does to a linearised network. With C the
    covariance of its centre, that is taken back in:

        centre = left_out + C pull(left_out)
    """
    values = population.network(now).centres(now.beta)[0]
    own = np.array(population.space.has_effect)[:, None]
    now = population.at(now._replace(unseen=0 * values), now.beta, now.values)
    now = mode.relinearised(population, now, factors, np.random.default_rng(0))
    for _ in range(_SCORING_STEPS):
        now = population.with_spread(now, population.conditional(now, factors)[1])
        slope = _Misfit.of(population, now, factors).at(np.where(own, left_out, values))[1]
        unseen = own * (left_out - apply(now.centres.covariance, slope) - values)
        unseen = _as_residuals(np.nan_to_num(unseen), values, population, now, factors)
        now = population.at(now._replace(unseen=np.nan_to_num(unseen)), now.beta, now.values)
        model, here = population.conditional(now, factors)
        if here.is_trusted[0]:
            now = mode.scored(now, model, here)[0]
    return now
