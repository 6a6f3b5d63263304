"""A likelihood for positive, skewed series, whose errors grow with the value."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Float

from hvi._model.likelihood import AR1, Mask, Observation, Series, Unc
from hvi._model.standardising import Standardiser
from hvi._types import Arrays, Scalar

_TINY = 1e-20  # a prediction of 0 counts as this, where the transform has a slope


def _value(setting: float | str, theta: Arrays) -> Any:
    return theta[setting] if isinstance(setting, str) else setting


@dataclass(frozen=True)
class Skewed(Observation):
    """Independent normal errors of `y ** power / power`, censored at 0."""

    sd: str
    power: float | str
    growth: float | str
    offset: float | str

    can_draw = True

    def _straightened(self, y: Series, theta: Arrays) -> Series:
        power = _value(self.power, theta)
        return jnp.exp(power * jnp.log(jnp.maximum(y, _TINY))) / power

    def _bent(self, z: Series, theta: Arrays) -> Series:
        power = _value(self.power, theta)
        return jnp.where(z < 0, 0, jnp.exp(jnp.log(power * jnp.abs(z)) / power))

    def _log_sd(self, y_pred: Series, theta: Arrays) -> Series:
        """On the straightened scale."""
        power, growth, offset = (_value(a, theta) for a in (self.power, self.growth, self.offset))
        size = jnp.log(jnp.maximum(y_pred, 0) + offset)
        return jnp.log(theta[self.sd]) + (growth + power - 1) * size

    def _each(self, y_o: Series, error: Series, log_sd: Series, theta: Arrays) -> Series:
        """Minus the log density at these standardised errors; at a zero, of the probability."""
        log_slope = (_value(self.power, theta) - 1) * jnp.log(jnp.where(y_o > 0, y_o, 1))
        each = 0.5 * error * error + log_sd + (0.5 * math.log(2 * math.pi) - log_slope)

        def censored(each: Series, error: Series) -> Series:
            return jnp.where(y_o > 0, each, -log_ndtr(error))

        return jax.lax.cond(jnp.all(y_o > 0), lambda each, _: each, censored, each, error)

    def _errors(self, y_o: Series, y_pred: Series, theta: Arrays) -> tuple[Series, Series]:
        """The standardised errors, and the log of their sd."""
        observed = jnp.where(y_o > 0, self._straightened(y_o, theta), 0)
        log_sd = self._log_sd(y_pred, theta)
        return (observed - self._straightened(y_pred, theta)) * jnp.exp(-log_sd), log_sd

    def pointwise(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays | None = None
    ) -> Series:
        return self._each(y_o, *self._errors(y_o, y_pred, theta), theta)

    def score(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays, mask: Mask
    ) -> Scalar:
        return self._total(y_o, jnp.where(mask, y_pred, y_o), y_unc, theta, x, mask)

    def _noise(self, key: jax.Array, like: Series, theta: Arrays, x: Arrays) -> Series:
        return jax.random.normal(key, like.shape, like.dtype)

    def standardiser(self, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays) -> Standardiser:
        def observations(errors: Series) -> Series:
            noise = jnp.exp(self._log_sd(y_pred, theta)) * errors
            return self._bent(self._straightened(y_pred, theta) + noise, theta)

        return Standardiser(
            residuals=lambda y_o: self._errors(y_o, y_pred, theta)[0],
            observations=observations,
            censored=lambda y_o: y_o <= 0,
            is_normal=True,
        )

    def draw(self, key: jax.Array, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays) -> Series:
        errors = self._noise(key, y_pred, theta, x)
        return self.standardiser(y_pred, y_unc, theta, x).observations(errors)

    def require_possible(self, name: str, y_o: Float[np.ndarray, "site obs"]) -> None:
        if count := np.sum(y_o < 0):
            raise ValueError(
                f"{count:,} observation(s) of {name!r} are negative, which skewed_likelihood rules "
                "out. Set them to NaN if they mark gaps, or else to 0."
            )


@dataclass(frozen=True)
class SkewedAR1(Skewed):
    """The same with errors that follow each other."""

    rho: str
    time: str | None

    reads_drivers, independent = True, False

    @property
    def clock(self) -> str | None:
        return self.time

    @property
    def _process(self) -> AR1:
        return AR1(self.rho, self.sd, self.time)

    def _total(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays, mask: Mask
    ) -> Scalar:
        errors, log_sd = self._errors(y_o, y_pred, theta)
        shock, left = self._process.shocks(errors, theta, x, mask)
        return jnp.sum(jnp.where(mask, self._each(y_o, shock, log_sd + jnp.log(left), theta), 0))

    def _noise(self, key: jax.Array, like: Series, theta: Arrays, x: Arrays) -> Series:
        return self._process.noise(key, like, theta, x)


def _setting(
    name: str, value: object, allowed: Callable[[float], bool], bounds: str
) -> float | str:
    if isinstance(value, str):
        return value
    if not (isinstance(value, numbers.Real) and allowed(float(value))):
        raise ValueError(f"{name} must be {bounds}, or a parameter's name. Got {value!r}.")
    return float(value)


def skewed_likelihood(
    sd: str,
    *,
    growth: float | str = 0.7,
    power: float | str = 0.75,
    offset: float | str = 0.01,
    rho: str | None = None,
    time: str | None = None,
) -> Observation:
    """Errors of a series that cannot be negative, such as flow, which grow with its value.

    They are normal after a Box-Cox transform: `y_o**power / power` scatters around
    `y_pred**power / power`, with the sd `sd * (y_pred + offset)**(growth + power - 1)`. So the
    prediction is the median, and the errors' own sd is about `sd * y_pred**growth`. What would
    fall below zero is observed as zero.

    The defaults were chosen on daily river flow in mm.

    Args:
        sd: The parameter that holds the errors' size. Give it a prior such as `LogNormal(-1, 1)`,
            and make it a site parameter where sites differ in their noise.
        growth: From 0, for errors of one size, to 1, for relative ones. Or the parameter that
            holds it, as for the next two.
        power: Above 0 and at most 1. The lower it is, the more the errors are skewed.
        offset: A value of the series that is small, in its units.
        rho: The parameter that holds the errors' correlation at lag one. The default is none.
        time: With `rho`, as in `ar1_likelihood`.

    Returns:
        A likelihood for `py=`, which can also draw observations.
    """
    for argument, name in dict(sd=sd, rho=rho or "", time=time or "").items():
        if not isinstance(name, str):
            raise TypeError(
                f"{argument} must be a name, got {name!r}. Put a known value in theta_fix."
            )
    if rho is None and time is not None:
        raise ValueError("time goes with rho, since independent errors have no lags.")
    shape = (
        _setting("power", power, lambda a: 0 < a <= 1, "above 0 and at most 1"),
        _setting("growth", growth, lambda a: 0 <= a <= 1, "from 0 to 1"),
        _setting("offset", offset, lambda a: 0 < a < math.inf, "positive"),
    )
    return Skewed(sd, *shape) if rho is None else SkewedAR1(sd, *shape, rho, time)
