"""The errors' normal scores through time: white noise and a sum of Ornstein-Uhlenbeck terms.

    score = white + sum_j term_j,       term_j(t + lag) = a_j term_j(t) + shock_j
    a_j = exp(-lag / scale_j),          var(shock_j) = (1 - a_j**2) var(term_j)

That is exact for any lags. Observations enter by Matheron's rule: a draw given them is a free draw,
plus the Kalman estimate from what the free draw misses them by. Arrays end in two axes of lanes.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from hvi._types import Array

Lanes: TypeAlias = Float[Array, "a b"]
Terms: TypeAlias = Float[Array, "term a b"]
Covariance: TypeAlias = Float[Array, "term term a b"]
Rows: TypeAlias = Float[Array, "row a b"]


def _total(terms: Array) -> Array:
    """The sum over the first axis, as additions, which XLA fuses with what is around them."""
    return functools.reduce(jnp.add, terms)


class Forecasts(NamedTuple):
    """What the rows before say of each row's score.

    Attributes:
        expected: Its mean.
        with_score: Its covariance with each term.
        innovation: What it differs by from that mean.
        precision: That of the innovation, or zero where nothing is seen.
    """

    expected: Rows
    with_score: Float[Array, "row term a b"]
    innovation: Rows
    precision: Rows


class Process(NamedTuple):
    """The time scales of the terms, and each lane's variances: of the white noise, then theirs."""

    scales: Float[Array, " term"]
    variances: Float[Array, "1+term a b"]

    def _carried(self, lag: Lanes) -> tuple[Terms, Terms]:
        """Each a_j, and the variance of each shock."""
        kept = jnp.exp(-lag[None] / self.scales[:, None, None])
        return kept, (1 - kept * kept) * self.variances[1:]

    def _diagonal(self, values: Terms) -> Covariance:
        return np.eye(len(values), dtype=values.dtype)[..., None, None] * values[None]

    @property
    def stationary(self) -> Covariance:
        return self._diagonal(self.variances[1:])

    def step(
        self, terms: Terms, lag: Lanes, noise: Float[Array, "1+term a b"]
    ) -> tuple[Terms, Lanes]:
        """The terms after a lag, and the score, from standard normal noise."""
        kept, renewed = self._carried(lag)
        terms = kept * terms + jnp.sqrt(renewed) * noise[1:]
        return terms, jnp.sqrt(self.variances[0]) * noise[0] + _total(terms)

    def filtered(
        self, covariance: Covariance, lags: Rows, misses: Rows, seen: Bool[Array, "row a b"]
    ) -> tuple[tuple[Terms, Covariance], Forecasts]:
        """The Kalman filter of terms that start at zero with this covariance.

        Returns:
            Their last mean and covariance, and the forecast of each row from those before it.
        """

        def step(
            belief: tuple[Terms, Covariance], row: tuple[Lanes, Lanes, Array]
        ) -> tuple[tuple[Terms, Covariance], Forecasts]:
            lag, miss, is_seen = row
            kept, renewed = self._carried(lag)
            mean = kept * belief[0]
            covariance = kept[:, None] * kept[None] * belief[1] + self._diagonal(renewed)
            with_score = _total(covariance)
            precision = jnp.where(is_seen, 1 / (_total(with_score) + self.variances[0]), 0)
            expected = _total(mean)
            innovation = jnp.where(is_seen, miss, 0) - expected
            gain = with_score * precision[None]
            after = mean + gain * innovation[None], covariance - gain[:, None] * with_score[None]
            return after, Forecasts(expected, with_score, innovation, precision)

        start = jnp.zeros_like(covariance[0]), covariance
        return jax.lax.scan(step, start, (lags, misses, seen))

    def smoothed(self, lags: Rows, misses: Rows, seen: Bool[Array, "row a b"]) -> Rows:
        """The mean of the terms' sum at each row, given all rows (Durbin and Koopman 2012, 4.4).

        With a row's `Forecasts` m, c, v and p, and the pull r of all later rows on its terms:

            pull = r + p (v - c'r),      mean = m + c'pull
        """
        forecasts = self.filtered(self.stationary, lags, misses, seen)[1]

        def backward(later: Terms, row: tuple[Lanes, Forecasts]) -> tuple[Terms, Lanes]:
            lag, (expected, with_score, innovation, precision) = row
            pull = later + (precision * (innovation - _total(with_score * later)))[None]
            return self._carried(lag)[0] * pull, expected + _total(with_score * pull)

        after_the_last: Terms = jnp.zeros_like(forecasts.with_score[0])
        return jax.lax.scan(backward, after_the_last, (lags, forecasts), reverse=True)[1]
