"""Adaptive importance sampling that follows a posterior's heaviest tails.

A posterior can owe much of its variance to a thin, curved ridge, which draws from its Gaussian
never meet, however much that is widened. So each round fits a new Gaussian proposal to the draws
so far, weighted toward one tail of one parameter. With z that parameter in its fitted sds,

    proposal ~ posterior * max(z, 0)^4

which leads further out for as long as the tail is heavy. All draws are then weighted against the
mixture of all proposals.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

# Rounds from the fitted Gaussian, and then from a wider one, which finds where the tails begin.
PLAIN_ROUNDS = 4
_WIDE_ROUNDS = 8
_WIDER = 3.0  # it has 1 + this / sqrt(unknowns) times the sds; half as much can miss a thin ridge
# The tails that are followed in turn, as ranks by their weight. The heaviest gets most rounds.
_RANKS = (0, 1, 2, 0) * 4
_POWER = 4  # of z. A Gaussian tail then peaks at 2 sds, and one like exp(-z / 2) at 8.
_INFLATION = 1.5  # of a proposal's covariance, so that it reaches past the draws that it came from
_RIDGE = 0.02  # of the fitted covariance is added, as a few draws may have all the weight


class Evaluated(NamedTuple):
    """Some draws' parameters on the unconstrained scale, and their exact log density."""

    zeta: Float[np.ndarray, "par draw"]
    log_density: Float[np.ndarray, " draw"]


class Weighted(NamedTuple):
    """Draws of the parameters in the fitted Gaussian's sds from its mean, and their log weights."""

    z: Float[np.ndarray, "par draw"]
    log_weights: Float[np.ndarray, " draw"]


class _Proposal(NamedTuple):
    """N(mean, root root')."""

    mean: Float[np.ndarray, "unknown 1"]
    root: Float[np.ndarray, "unknown unknown"]

    def log_density(self, eps: Float[np.ndarray, "unknown draw"]) -> Float[np.ndarray, " draw"]:
        """Up to a constant that all proposals share."""
        white = np.linalg.inv(self.root) @ (eps - self.mean)
        return -0.5 * np.sum(white**2, axis=0) - np.log(np.diag(self.root)).sum()


def _standardised(
    zeta: Float[np.ndarray, "par draw"], eps: Float[np.ndarray, "unknown draw"]
) -> Float[np.ndarray, "par draw"]:
    """z = (zeta - m) / sd, from the line zeta = m + L eps. Parameters that are fixed drop out."""
    zeta = zeta[np.ptp(zeta, axis=1) > 0]
    line = np.linalg.lstsq(np.vstack([np.ones(eps.shape[1]), eps]).T, zeta.T, rcond=None)[0]
    return (zeta - line[0][:, None]) / np.linalg.norm(line[1:], axis=0)[:, None]


def _toward_a_tail(eps: Float[np.ndarray, "unknown draw"], drawn: Weighted, rank: int) -> _Proposal:
    """The Gaussian with the moments of posterior * max(z, 0)^4, in the tail of that rank."""
    tails = np.maximum(np.vstack([drawn.z, -drawn.z]), 0) ** _POWER
    tails *= special.softmax(drawn.log_weights)
    weights = tails[np.argsort(-tails.sum(axis=1))[rank % len(tails)]]
    weights = weights / max(weights.sum(), np.finfo(float).tiny)
    mean = (eps @ weights)[:, None]
    covariance = _INFLATION * ((eps - mean) * weights) @ (eps - mean).T
    return _Proposal(mean, np.linalg.cholesky(covariance + _RIDGE * np.eye(len(eps))))


def weighted_draws(
    exact: Callable[[Float[np.ndarray, "unknown draw"]], Evaluated],
    shape: tuple[int, int],
    rng: np.random.Generator,
) -> Weighted:
    """Draws from the posterior `exact`, a function of noise eps of this shape.

    The fitted Gaussian is N(0, I) in eps. Where no draw has a finite density, all weights are -inf.
    """
    size = shape[0]
    plain = _Proposal(np.zeros((size, 1)), np.eye(size))
    wide = plain._replace(root=(1 + _WIDER / math.sqrt(size)) * plain.root)
    proposals: list[_Proposal] = []
    noises: list[np.ndarray] = []
    results: list[Evaluated] = []
    log_mixture = np.zeros(0)

    def draw_from(proposal: _Proposal) -> None:
        nonlocal log_mixture
        eps = proposal.mean + proposal.root @ rng.standard_normal(shape)
        if noises:
            log_mixture = np.logaddexp(log_mixture, proposal.log_density(np.hstack(noises)))
        proposals.append(proposal)
        of_new = np.logaddexp.reduce([one.log_density(eps) for one in proposals])
        log_mixture = np.append(log_mixture, of_new)
        noises.append(eps)
        results.append(exact(eps))

    def so_far() -> Weighted:
        zeta, log_density = (np.hstack(parts) for parts in zip(*results, strict=True))
        return Weighted(_standardised(zeta, np.hstack(noises)), log_density - log_mixture)

    for proposal in [plain] * PLAIN_ROUNDS + [wide] * _WIDE_ROUNDS:
        draw_from(proposal)
    for rank in _RANKS:
        drawn = so_far()
        if not (len(drawn.z) and np.isfinite(drawn.log_weights).any()):
            break
        draw_from(_toward_a_tail(np.hstack(noises), drawn, rank))
    return so_far()
