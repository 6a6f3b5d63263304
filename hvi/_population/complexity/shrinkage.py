"""A regression on blocks of features, each with a variance of its own that is integrated out.

The blocks of one kind make a family. With n of them, and a variance T to share,

    weights of block k ~ N(0, v_k I),     v_k ~ Gamma(a, mean T / n),     T ~ Gamma, as given

A small concentration a means that few blocks matter, and a large one that all do a little. The data
choose among several. Expectation propagation finds, for each block, the normal prior that gives it
the posterior mean and variance of that mixture. So no weight becomes certain because
one likely variance is zero, and the rest of the population needs only normal priors.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy import linalg, special

from hvi._population.complexity.evidence import BySite, Columns, Response
from hvi._population.system import whitening

ByFeature: TypeAlias = Float[np.ndarray, "block feature"]
ByPair: TypeAlias = Float[np.ndarray, "block feature feature"]

# The grid of v and of T, over the mean of T: from effects that no data can see to any that the
# prior allows. A step changes an sd by a factor of 1.6.
_VARIANCES = 2.5 ** np.arange(-25.0, 7.0)
_LOG_LEAST = -200.0  # no chance is smaller, so that a product of three does not underflow
_NEGLIGIBLE = np.exp(_LOG_LEAST)
_SPARSEST = 0.25  # n times the least concentration, at which one block has nearly all the variance
_DENSEST = 4.0  # the greatest concentration, at which the blocks' sds differ by a quarter
_N_CONCENTRATION = 5
# Where a block may or may not matter, its posterior can be wider than its likelihood, which no
# normal prior gives. The prior keeps this share of the precision that would give the right mean.
_LEAST_PRECISION = 0.1
_DAMPING = 0.6  # the share of each update that is taken, since all blocks change at once
_SETTLED = 0.02  # in posterior sds, the largest move of a weight at which the updates end
_MOST_WIDENING = 0.1  # as a share of the sites' scatter, what wider slopes may add at a new site
_FAINT = 0.05  # of the mean precision; a site that says less has no residual to speak of
_PRIOR_SITES = 2  # so many sites' worth of belief that the own effects are as large as they seem


def _gamma_masses(shape: np.ndarray | float, mean: np.ndarray | float) -> np.ndarray:
    """Of the cells around `_VARIANCES`, along a new last axis. The outer two take the tails."""
    edges = np.sqrt(_VARIANCES[1:] * _VARIANCES[:-1])
    shape, mean = (np.asarray(a)[..., None] for a in (shape, mean))
    above = special.gammaincc(shape, shape * edges / mean)
    return -np.diff(above, prepend=1, append=0)


def concentrations(n_block: int) -> Float[np.ndarray, " concentration"]:
    return np.geomspace(_SPARSEST / n_block, _DENSEST, _N_CONCENTRATION)


@lru_cache(maxsize=256)
def _on_grid(
    total_shape: float, n_block: int
) -> tuple[Float[np.ndarray, " hyper"], Float[np.ndarray, "hyper variance"]]:
    """The log prior of each pair of a and T, and the prior of a block's variance given each."""
    given = _gamma_masses(concentrations(n_block)[:, None], _VARIANCES / n_block)
    of_hyper = np.tile(_gamma_masses(total_shape, 1.0), _N_CONCENTRATION)
    return np.log(of_hyper + _NEGLIGIBLE), given.reshape(-1, len(_VARIANCES)) + _NEGLIGIBLE


class Total(NamedTuple):
    """The gamma prior of a family's variance T. The smaller its shape, the likelier is T near 0."""

    shape: float
    mean: float

    def draw_variances(self, rng: np.random.Generator, n_block: int) -> Float[np.ndarray, " block"]:
        total = rng.gamma(self.shape, self.mean / self.shape)
        concentration = rng.choice(concentrations(n_block))
        return rng.gamma(concentration, total / n_block / concentration, n_block)


class Normal(NamedTuple):
    """For each block, a density exp(shift'w - w' precision w / 2) of its weights."""

    precision: ByPair
    shift: ByFeature


class Family(NamedTuple):
    """Blocks of one kind and size.

    Attributes:
        n_candidate: How many blocks there are, with those that were left out as unpromising.
        prior: The normal that stands for that of each block so far. Later ones have none yet.
    """

    total: Total
    n_candidate: int
    values: Float[np.ndarray, "site block feature"]
    prior: Normal

    @staticmethod
    def empty(total: Total, n_candidate: int, n_site: int, size: int) -> Family:
        prior = Normal(np.zeros((0, size, size)), np.zeros((0, size)))
        return Family(total, n_candidate, np.zeros((n_site, 0, size)), prior)

    def with_blocks(self, values: Float[np.ndarray, "site block feature"]) -> Family:
        return self._replace(values=np.concatenate([self.values, values], axis=1))

    def _variance_posterior(
        self, gains: ByFeature, shifts: ByFeature
    ) -> Float[np.ndarray, "block variance"]:
        """Each block's, under likelihoods exp(shift w - gain w**2 / 2) of independent weights.

        A block that was left out counts as a typical one whose estimates are one sd from zero.
        """
        typical = np.median(gains, axis=0, keepdims=True)
        gains = np.vstack([gains, typical])[..., None]
        squares = np.vstack([shifts**2, typical])[..., None]
        v = self.total.mean * _VARIANCES
        log_evidence = 0.5 * np.sum(squares * v / (1 + v * gains) - np.log1p(v * gains), axis=1)
        evidence = np.exp(np.maximum(log_evidence - log_evidence.max(1, keepdims=True), _LOG_LEAST))
        log_hyper, given = _on_grid(self.total.shape, self.n_candidate)
        by_hyper = evidence @ given.T
        counts = np.append(np.ones(len(shifts)), self.n_candidate - len(shifts))
        hyper = special.softmax(log_hyper + counts @ np.log(by_hyper)) + _NEGLIGIBLE
        return (evidence * (hyper / by_hyper @ given))[:-1]

    def matched(self, cavity: Normal, least: float = _LEAST_PRECISION) -> Normal:
        """The priors that give each block the moments of its mixture, under this likelihood.

        Each keeps the share `least` of the precision with which it would be centred at zero.
        """
        gains, axes = np.linalg.eigh(cavity.precision)
        gains = np.maximum(gains, 0)
        shifts = (cavity.shift[:, None] @ axes)[:, 0]
        chances = self._variance_posterior(gains, shifts)[:, None]
        v = self.total.mean * _VARIANCES
        left = 1 / (1 + v * gains[..., None])
        within = np.sum(chances * v * left, axis=2)
        between = shifts**2 * np.sum(chances * (v * left - within[..., None]) ** 2, axis=2)
        # Both are 1 / variance - gain, written so that nothing cancels.
        kept = np.sum(chances * left, axis=2)
        for_the_mean = kept / within
        precision = (kept - gains * between) / (within + between)
        precision = np.maximum(precision, least * for_the_mean)
        shift = shifts * within * (precision - for_the_mean)
        back = axes.swapaxes(1, 2)
        return Normal((axes * precision[:, None]) @ back, (shift[:, None] @ back)[:, 0])


class Lost(NamedTuple):
    """What narrower priors take from a regression's uncertainty.

    Attributes:
        covariance: Of the weights.
        residuals: The weights seem to take fewer degrees of freedom. Residuals that are so much
            larger give the sites the scatter that they had.
    """

    covariance: Float[np.ndarray, "weight weight"]
    residuals: BySite


class Regression:
    """The posterior of a mean with a normal prior, and then of each family's weights.

    Attributes:
        columns: The features, in that order.
        gram: Their products under the response's precision.
        noise: By how much the response's variance is less or more than it is said to be.
    """

    def __init__(
        self, response: Response, mean_variance: float, families: list[Family], noise: float = 1.0
    ) -> None:
        self._response = response
        self._mean_variance = mean_variance
        self.families = list(families)
        self.noise = noise
        n_site = len(response.pull)
        blocks = [family.values.reshape(n_site, -1) for family in families]
        self.columns: Columns = np.hstack([np.ones((n_site, 1)), *blocks])
        self._weighed = response.weighed(self.columns)
        self.gram = self.columns.T @ self._weighed
        self._scores = response.pull @ self.columns
        ends = np.cumsum([1, *(a.shape[1] for a in blocks)])
        self.positions = [
            np.arange(start, stop).reshape(family.values.shape[1:])
            for family, start, stop in zip(families, ends[:-1], ends[1:], strict=True)
        ]
        self._solve()

    def _solve(self) -> None:
        """The posterior of the weights that have a prior. The others are zero."""
        precision = self.gram / self.noise
        shift = self._scores / self.noise
        precision[0, 0] += 1 / self._mean_variance
        fitted = [np.zeros(1, int)]
        for family, positions in zip(self.families, self.positions, strict=True):
            at = positions[: len(family.prior.shift)]
            precision[at[:, :, None], at[:, None]] += family.prior.precision
            shift[at] += family.prior.shift
            fitted.append(at.ravel())
        at = np.concatenate(fitted)
        whiten = whitening(precision[np.ix_(at, at)])
        self._covariance = np.zeros(precision.shape)
        self._covariance[np.ix_(at, at)] = linalg.blas.dtrmm(
            1.0, whiten, whiten, lower=1, trans_a=1
        )
        self.weights: Float[np.ndarray, " weight"] = self._covariance @ shift

    @property
    def residual_pull(self) -> BySite:
        """P times what the regression leaves of the response."""
        return self._response.pull - self._weighed @ self.weights

    def _cavity(self, prior: Normal, positions: np.ndarray) -> Normal:
        """What the data and all other blocks say of each of these."""
        old, new = np.split(positions, [len(prior.shift)])
        precision = np.linalg.inv(self._covariance[old[:, :, None], old[:, None]])
        shift = (precision @ self.weights[old][..., None])[..., 0]
        rows = self.gram[new] / self.noise
        of_new = np.take_along_axis(rows, new[:, None], 2) - rows @ self._covariance @ rows.mT
        left = self._scores[new] / self.noise - rows @ self.weights
        return Normal(
            np.concatenate([precision - prior.precision, of_new]),
            np.concatenate([shift - prior.shift, left]),
        )

    def _n_left(self) -> float:
        """The degrees of freedom that the weights leave to the sites' scatter, with its prior's."""
        n_fitted = np.vdot(self.gram, self._covariance) / self.noise
        return float(np.sum(self._response.weights > 0) - n_fitted + _PRIOR_SITES)

    def _noise(self) -> float:
        """From the residuals' squares, over their degrees of freedom.

        The sites' own effects were fitted to an earlier g, and still hold what this one explains.
        """
        response = self._response
        if response.shared.exists:
            return 1.0
        seen = response.weights > 0
        squares = np.sum(self.residual_pull[seen] ** 2 / response.weights[seen])
        noise = (squares + _PRIOR_SITES) / self._n_left()
        return float(np.clip(noise, 1 - response.own_share, 1 + response.own_share))

    def settle(self, most_updates: int) -> Regression:
        """Update all priors, until the weights no longer move."""
        for _ in range(most_updates):
            for k, (family, at) in enumerate(zip(self.families, self.positions, strict=True)):
                if len(at):
                    prior = family.matched(self._cavity(family.prior, at))
                    for new, old in zip(prior, family.prior, strict=True):
                        new[: len(old)] += (1 - _DAMPING) * (old - new[: len(old)])
                    self.families[k] = family._replace(prior=prior)
            before = self.weights
            self.noise = self._noise()
            self._solve()
            if np.all((self.weights - before) ** 2 <= _SETTLED**2 * np.diag(self._covariance)):
                break
        return self

    def centre_priors(self) -> Lost:
        """Narrow each prior until it is centred at zero. If the updates settled, no mean changes.

        A wider prior is centred on the other side of zero, and only the likelihood holds the
        weights away from there. The fit goes on under these priors, and that likelihood can level
        off: where a block rests on a few sites, or where Omega grows to take up the difference.
        """
        covariance = self._covariance
        n_left = self._n_left()
        for k, (family, at) in enumerate(zip(self.families, self.positions, strict=True)):
            if len(at):
                prior = family.matched(self._cavity(family.prior, at), least=1)
                self.families[k] = family._replace(prior=prior)
        self._solve()
        weights = self._response.weights
        residuals = self.residual_pull / (weights + _FAINT * weights.mean())
        growth = np.sqrt(self._n_left() / n_left) - 1
        return Lost(covariance - self._covariance, growth * residuals)

    def informed(self, k: int) -> Float[np.ndarray, " block"]:
        """The share of its expected prior variance that the data alone take from each weight."""
        family = self.families[k]
        at = self.positions[k][:, 0]
        gains = self.gram[at, at] * family.total.mean / family.n_candidate
        return gains / (1 + gains)

    def second_moments(self, k: int) -> Float[np.ndarray, " block"]:
        """Of family k's single weights."""
        at = self.positions[k][:, 0]
        return self.weights[at] ** 2 + self._covariance[at, at]

    def loosen(self, k: int, variances: Float[np.ndarray, " block"]) -> None:
        """Add to the variance of each centred prior of family k's single weights."""
        family = self.families[k]
        left = 1 / (1 + variances[:, None] * family.prior.precision[..., 0])
        prior = family.prior._replace(precision=family.prior.precision * left[..., None])
        self.families[k] = family._replace(prior=prior)
        self._solve()

    def tails(self, k: int) -> Float[np.ndarray, " block"]:
        """The sds to add to family k's single weights, so that they reach their unshrunk estimates.

        A shrunk weight's posterior has a long tail towards that estimate, which a normal with its
        variance lacks. They are added once the fit has ended. A prior that gave the same mean and
        this width would be centred far from the data, and could pull Omega after it.
        """
        family = self.families[k]
        at = self.positions[k][:, 0]
        cavity = self._cavity(family.prior, self.positions[k])
        gains = np.maximum(cavity.precision[:, 0, 0], 0)
        unshrunk = cavity.shift[:, 0] / (gains + 1 / family.total.mean)
        distances = np.abs(unshrunk - self.weights[at])
        at_a_new_site = self.gram[at, at] @ distances**2 / (self.noise * len(self.columns))
        return distances * np.sqrt(_MOST_WIDENING / max(at_a_new_site, _MOST_WIDENING))

    def extended(self, families: list[Family]) -> Regression:
        """With these families, which have more blocks."""
        return Regression(self._response, self._mean_variance, families, self.noise)

    def n_fitted(self, family: int) -> float:
        """The degrees of freedom that one family takes."""
        at = self.positions[family].ravel()
        return float(np.vdot(self.gram[at], self._covariance[at]) / self.noise)
