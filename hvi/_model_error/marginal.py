"""An error at one time: a sinh-arcsinh distribution (Jones and Pewsey 2009) that a network sets.

    error = centre + size sinh((asinh(score) + skew) / tail),      score ~ N(0, 1)

The network reads the prediction's level at its site, and how it rises before and after. So it can
learn that a model misses peaks, or is late on a rising limb.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Bool, Float
from scipy import optimize

from hvi._data.batch import power_of_two_from
from hvi._jax.arrays import namespace
from hvi._types import Array, Scalar

Values: TypeAlias = Float[Array, "*value"]
Features: TypeAlias = Float[Array, "feature ..."]

_N_UNIT = 8  # each is worked out for every number that is drawn, so there are few
_LOW = 0.02  # of a series' magnitude; predictions below it are all alike
_FLAT = 1e-3  # the same for its sd, so that a constant prediction has a level
_LOG_TAIL = 0.7  # the bound of log(tail): errors grow with at most the square of their score
_MOST_VALUES = 1 << 15  # that train the network; a hundredth of them are still 300 peaks
_FEWEST_PADDED = 1 << 10  # smaller samples share one compiled program
_ITERATIONS = 100  # of L-BFGS
# The prior sds of the weights. Without evidence, the errors are normal and do not follow features.
_HIDDEN_SD = 1.0
_OUTPUT_SD = 0.25
_BIAS_SDS = np.array([0.5, 1.0, 0.3, 0.5])


class Level(NamedTuple):
    """The mean and the sd of a site's predictions."""

    mean: Values
    sd: Values

    @property
    def magnitude(self) -> Values:
        return namespace(self.mean).hypot(self.mean, self.sd)


def heights(y: Values, level: Level) -> Float[Array, "2 ..."]:
    """A prediction against its site's: in sds, and as a log ratio, which tells low values apart."""
    xp = namespace(y, level.mean)
    magnitude = level.magnitude + np.finfo(np.float32).tiny
    in_sds = (y - level.mean) / (level.sd + _FLAT * magnitude)
    return xp.stack([xp.arcsinh(in_sds), xp.log(xp.abs(y) / magnitude + _LOW)])


def features(before: Array, now: Array, after: Array) -> Features:
    """From the `heights` of three rows in a row. A neighbour that is NaN means no change."""
    xp = namespace(now)
    each = xp.concatenate([now, now - before, after - now])
    return xp.where(xp.isfinite(each), each, 0)


class Shape(NamedTuple):
    """The distributions of some errors."""

    centre: Values
    log_size: Values
    skew: Values
    log_tail: Values

    def error(self, score: Values) -> Values:
        bent = jnp.sinh((jnp.arcsinh(score) + self.skew) * jnp.exp(-self.log_tail))
        return self.centre + jnp.exp(self.log_size) * bent

    def score(self, error: Values) -> Values:
        xp = namespace(error, self.centre)
        bent = (error - self.centre) * xp.exp(-self.log_size)
        return xp.sinh(xp.exp(self.log_tail) * xp.arcsinh(bent) - self.skew)

    def log_likelihood(self, error: Values, censored: Bool[Array, "*value"]) -> Values:
        """The log density, up to a constant; or where censored, the log chance of less."""
        bent = (error - self.centre) * jnp.exp(-self.log_size)
        score = self.score(error)
        log_slope = self.log_tail - self.log_size + 0.5 * (jnp.log1p(score**2) - jnp.log1p(bent**2))
        return jnp.where(censored, log_ndtr(score), log_slope - 0.5 * score**2)


class Marginal(NamedTuple):
    """The network, with one hidden layer.

    Attributes:
        low, high: The range of the features that it was fitted to. It does not extrapolate.
    """

    low: Float[Array, " feature"]
    high: Float[Array, " feature"]
    hidden: Float[Array, "unit feature"]
    hidden_bias: Float[Array, " unit"]
    output: Float[Array, "4 unit"]
    output_bias: Float[Array, "4"]

    def __call__(self, read: Features) -> Shape:
        xp = namespace(read, self.hidden)
        column = (slice(None), *[None] * (read.ndim - 1))
        read = xp.clip(read, self.low[column], self.high[column])
        units = xp.tanh(xp.tensordot(self.hidden, read, 1) + self.hidden_bias[column])
        centre, log_size, skew, tail = (
            xp.tensordot(self.output, units, 1) + self.output_bias[column]
        )
        return Shape(centre, log_size, skew, _LOG_TAIL * xp.tanh(tail))


class _Sample(NamedTuple):
    """Errors with standardised features, and what each counts."""

    read: Float[Array, "feature value"]
    errors: Float[Array, " value"]
    censored: Bool[Array, " value"]
    weights: Float[Array, " value"]


def _network(whitened: Array, n_feature: int) -> Marginal:
    """From its weights in their prior sds."""
    xp = namespace(whitened)
    hidden, hidden_bias, output, output_bias = xp.split(
        whitened, np.cumsum([_N_UNIT * n_feature, _N_UNIT, 4 * _N_UNIT])
    )
    unbounded = np.full(n_feature, np.inf, np.float32)
    return Marginal(
        low=-unbounded,
        high=unbounded,
        hidden=_HIDDEN_SD / n_feature**0.5 * hidden.reshape(_N_UNIT, n_feature),
        hidden_bias=_HIDDEN_SD * hidden_bias,
        output=_OUTPUT_SD * output.reshape(4, _N_UNIT),
        output_bias=_BIAS_SDS.astype(np.float32) * output_bias,
    )


@jax.jit
@jax.value_and_grad
def _loss(whitened: Array, sample: _Sample) -> Scalar:
    shape = _network(whitened, len(sample.read))(sample.read)
    log_likelihood = shape.log_likelihood(sample.errors, sample.censored)
    return 0.5 * whitened @ whitened - sample.weights @ log_likelihood


def fitted_marginal(
    read: Float[np.ndarray, "feature value"],
    errors: Float[np.ndarray, " value"],
    censored: Bool[np.ndarray, " value"],
    n_effective: float,
) -> Marginal:
    """The posterior mode, where all errors together count as so many independent ones."""
    rng = np.random.default_rng(0)
    kept = rng.permutation(len(errors))[:_MOST_VALUES]
    read = read[:, kept]
    mean = read.mean(axis=1)
    sd = read.std(axis=1) + _FLAT
    width = max(power_of_two_from(len(kept)), _FEWEST_PADDED)
    weights = (np.arange(width) < len(kept)) * min(n_effective / len(kept), 1)
    at = np.arange(width) % len(kept)
    sample = _Sample(
        read=((read - mean[:, None]) / sd[:, None])[:, at].astype(np.float32),
        errors=errors[kept[at]].astype(np.float32),
        censored=censored[kept[at]],
        weights=weights.astype(np.float32),
    )
    sample = jax.device_put(sample)

    def loss(whitened: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _loss(whitened.astype(np.float32), sample)
        return float(value), np.asarray(gradient, float)

    start = np.pad(rng.standard_normal(_N_UNIT * (len(read) + 1)), (0, 4 * (_N_UNIT + 1)))
    options = {"maxiter": _ITERATIONS}
    found = _network(
        optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x, len(read)
    )
    return found._replace(
        low=read.min(axis=1),
        high=read.max(axis=1),
        hidden=found.hidden / sd,
        hidden_bias=found.hidden_bias - found.hidden @ (mean / sd),
    )
