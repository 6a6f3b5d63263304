"""How much of a series' variance each term through time has, from its Haar wavelet variances.

Neighbouring runs of 1, 2, 4, ... observations are compared by their means. At each such level the
mean square of these contrasts has an expectation that is linear in the terms' variances, at any
dates, and is nearly a scaled chi-square (Guerrier et al. 2013). Unlike the exact likelihood, in
which short lags drown the others, this gives a say to every length of time that people sum over.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int, UInt16
from scipy import special

from hvi._population.hamiltonian import stratified_normals

Candidates: TypeAlias = Float[np.ndarray, "candidate 1+term"]

N_TERM = 5  # from days to years, neighbouring scales then differ by a factor of about 7
_SHORTEST = 1.5  # in steps; a shorter scale is white noise
_BEYOND_THE_SPAN = 2.0  # the longest scale, over a series' length: a bias that hardly changes
_MOST_DEGREES = 100.0  # of freedom at one level; no real series follows the model more closely
N_CANDIDATE = 1024
N_PICK = 16  # draws of each site's variances
_POOLED_STEPS = 200
_POPULATION_STEPS = 40  # EM is slow where each site says little
_PRIOR_SD = 1.0  # between sites, of each log variance
_PRIOR_SITES = 4.0  # what that belief is worth


def scales_for(span: float) -> Float[np.ndarray, " term"]:
    """The terms' time scales for series that are so many steps long."""
    return np.geomspace(_SHORTEST, _BEYOND_THE_SPAN * max(span, _SHORTEST), N_TERM)


class _Runs(NamedTuple):
    """Consecutive observations. With k(s, t) = exp(-|t - s| / scale), sums are over a run's times.

    Attributes:
        within: sum k(s, t), which is the variance of the run's total under a term of variance 1.
        to_first, to_last: sum k(first, t), and sum k(t, last).
    """

    counts: Float[np.ndarray, "site run"]
    total: Float[np.ndarray, "site run"]
    first: Float[np.ndarray, "site run"]
    last: Float[np.ndarray, "site run"]
    within: Float[np.ndarray, "term site run"]
    to_first: Float[np.ndarray, "term site run"]
    to_last: Float[np.ndarray, "term site run"]

    def pairs(self) -> tuple[_Runs, _Runs]:
        """The earlier and the later run of each pair. An odd one is paired with an empty run."""
        odd = self.counts.shape[1] % 2
        even = [np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, odd)]) for a in self]
        return _Runs(*(a[..., ::2] for a in even)), _Runs(*(a[..., 1::2] for a in even))


class Wavelets(NamedTuple):
    """Each site's contrasts by level, in units in which white noise has its own variance.

    Attributes:
        degrees: Of freedom.
        observed: The contrasts' mean square.
        expected: Its expectation under each term with a variance of 1.
    """

    degrees: Float[np.ndarray, "site level"]
    observed: Float[np.ndarray, "site level"]
    expected: Float[np.ndarray, "site level 1+term"]

    @staticmethod
    def of(
        scores: Float[np.ndarray, "site obs"],
        times: Float[np.ndarray, "site obs"],
        count: Int[np.ndarray, " site"],
        scales: Float[np.ndarray, " term"],
    ) -> Wavelets:
        """Of each site's first `count` scores, which are in the order of their times."""

        def decay(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
            return np.exp(-np.maximum(later - earlier, 0) / scales[:, None, None])

        seen = 1.0 * (np.arange(scores.shape[1]) < count[:, None])
        times = np.where(seen, times, 0)
        ones = np.broadcast_to(seen, (len(scales), *seen.shape))
        runs = _Runs(seen, np.where(seen, scores, 0), times, times, ones, ones, ones)
        levels = []
        top = np.zeros(len(count))
        while runs.counts.shape[1] > 1:
            a, b = runs.pairs()
            between = a.to_last * decay(a.last, b.first) * b.to_first
            paired = b.counts > 0
            n_a = np.maximum(a.counts, 1)
            n_b = np.maximum(b.counts, 1)
            weights = paired / (1 / n_a + 1 / n_b) / np.maximum(paired.sum(1, keepdims=True), 1)
            observed = np.sum(weights * (a.total / n_a - b.total / n_b) ** 2, axis=1)
            variances = a.within / n_a**2 + b.within / n_b**2 - 2 * between / (n_a * n_b)
            levels.append((paired.sum(axis=1), observed, np.sum(weights * variances, axis=2).T))
            top = np.where(paired.any(axis=1), observed, top)
            last = np.where(paired, b.last, a.last)
            runs = _Runs(
                counts=a.counts + b.counts,
                total=a.total + b.total,
                first=a.first,
                last=last,
                within=a.within + b.within + 2 * between,
                to_first=a.to_first + decay(a.first, b.first) * b.to_first,
                to_last=b.to_last + decay(a.last, last) * a.to_last,
            )
        # The last level is the series' mean. A site's parameters can take that up, which would
        # speak against all slow terms. So it counts as no less than the contrast of the halves.
        n = np.maximum(count, 1)
        levels.append(
            (count > 0, np.maximum(runs.total[:, 0] ** 2 / n, top), (runs.within[..., 0] / n).T)
        )
        degrees, observed, expected = (np.stack(each, axis=1) for each in zip(*levels, strict=True))
        expected = np.pad(expected, ((0, 0), (0, 0), (1, 0)), constant_values=1)
        return Wavelets(degrees / (1 + degrees / _MOST_DEGREES), observed, expected)

    def log_likelihoods(self, candidates: Candidates) -> Float[np.ndarray, "site candidate"]:
        """-sum degrees (log E + observed / E) / 2 over the levels, with the expectations E."""
        degrees, observed, by_term, candidates = (a.astype(np.float32) for a in (*self, candidates))
        total = np.zeros((len(degrees), len(candidates)), np.float32)
        for level in range(degrees.shape[1]):
            expected = by_term[:, level] @ candidates.T
            each = np.log(expected) + observed[:, level, None] / expected
            total -= 0.5 * degrees[:, level, None] * each
        return total

    def pooled(self) -> Float[np.ndarray, " 1+term"]:
        """The mode of the log variances for all sites, by multiplicative updates (Févotte 2009).

        Each has an exponential prior, whose mean is an equal share of the whole. So a term that
        the data cannot rule out keeps about its standard error, and does not end at zero.
        """
        expected = self.expected.reshape(-1, self.expected.shape[-1])
        degrees = self.degrees.ravel()
        observed = self.observed.ravel()
        share = np.average(observed, weights=degrees) / expected.shape[1]
        variances = np.full(expected.shape[1], share)
        for _ in range(_POOLED_STEPS):
            totals = expected @ variances
            up = variances * ((degrees * observed / totals**2) @ expected)
            variances = (up + 2) / ((degrees / totals) @ expected + 2 / share)
        return variances

    def population(self) -> Candidates:
        """Draws from the log-normal population of the sites' variances, which EM fits."""
        observed = self.degrees.any(axis=1)
        mean = np.log(self.pooled())
        covariance = prior = _PRIOR_SD**2 * np.eye(len(mean))
        noise = stratified_normals(np.random.default_rng(0), len(mean), N_CANDIDATE).T
        for _ in range(_POPULATION_STEPS):
            logs = mean + noise @ np.linalg.cholesky(covariance).T
            counts = special.softmax(self.log_likelihoods(np.exp(logs))[observed], 1).sum(axis=0)
            mean = counts @ logs / counts.sum()
            squares = (counts * (logs - mean).T) @ (logs - mean)
            covariance = (squares + _PRIOR_SITES * prior) / (counts.sum() + _PRIOR_SITES)
        return np.exp(mean + noise @ np.linalg.cholesky(covariance).T)

    def picks(self, candidates: Candidates) -> UInt16[np.ndarray, "site pick"]:
        """Candidates that stand for each site's posterior, by systematic resampling."""
        cumulative = np.cumsum(special.softmax(self.log_likelihoods(candidates), axis=1), axis=1)
        levels = (np.arange(N_PICK) + 0.5) / N_PICK
        return np.stack([np.sum(cumulative < level, axis=1) for level in levels], 1).astype(
            np.uint16
        )


def shared_parts(
    scores: Float[np.ndarray, " value"],
    times: Float[np.ndarray, " value"],
    scales: Float[np.ndarray, " term"],
    variances: Float[np.ndarray, " 1+term"],
) -> Float[np.ndarray, " 1+term"]:
    """The share c of each term's variance v that all sites have in common.

    In the mean over the n sites that are observed on a date, the term has v (c + (1 - c) / n).
    """
    dates, at, counts = np.unique(times, return_inverse=True, return_counts=True)
    busy = counts >= max(counts.max() / 2, 2)
    if busy.sum() < 2:
        return np.zeros(len(variances))
    means = (np.bincount(at, scores) / counts)[busy]
    of_means = Wavelets.of(means[None], dates[busy][None], np.array([len(means)]), scales).pooled()
    alone = np.mean(1 / counts[busy])
    return np.clip((of_means / variances - alone) / (1 - alone), 0, 1)
