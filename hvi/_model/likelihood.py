"""Observation models, and masking them where observations are missing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


def neg_logden_indep_normal(y_o: Any, y_pred: Any, y_unc: Any) -> Any:
    """Minus the log density of independent normal errors, per observation.

    It is `(y_unc + (y_o - y_pred)**2 / exp(y_unc)) / 2`, where `y_unc` is the log variance. As
    in HVI.jl, the constant `log(2 pi) / 2` is left out.
    """
    residual = y_o - y_pred
    return 0.5 * (y_unc + residual * residual * jnp.exp(-y_unc))


@dataclass(frozen=True)
class Likelihood:
    """Independent errors from any NumPyro distribution.

    Attributes:
        fn: `fn(y_pred, y_unc, theta)` returns the distribution of one site's observations, with
            one batch entry each. It can use estimated noise parameters from `theta`. `y_unc` is
            None where the data have none.
    """

    fn: Callable[..., Any]


@dataclass(frozen=True)
class JointLikelihood:
    """Errors that depend on each other within a site: autocorrelated or censored ones.

    Attributes:
        fn: `fn(y_o, y_pred, y_unc, theta, x, mask)` returns one site's negative log density, as
            one number. `mask` is True where there is an observation; elsewhere the arrays hold
            finite stand-ins.
        sample: `sample(key, y_pred, y_unc, theta, x)` draws one site's observations. Only
            `noise=True` needs it.
    """

    fn: Callable[..., Any]
    sample: Callable[..., Any] | None = None


@dataclass(frozen=True)
class _AR1:
    rho: str
    sd: str | None
    time: str | None

    def _parts(self, y_pred: Any, y_unc: Any, theta: Any, x: Any) -> tuple[Any, Any]:
        if self.sd is None and y_unc is None:
            raise ValueError("ar1_likelihood needs the noise's sd: pass sd=, or give y_sd.")
        sd = jnp.exp(0.5 * y_unc) if self.sd is None else theta[self.sd]
        time = jnp.arange(len(y_pred), dtype=y_pred.dtype) if self.time is None else x[self.time]
        return jnp.broadcast_to(sd, y_pred.shape), time

    def _carry(self, theta: Any, lag: Any) -> Any:
        """The correlation across a lag. Lags count rows, or units of `time`."""
        return theta[self.rho] ** lag

    def __call__(self, y_o: Any, y_pred: Any, y_unc: Any, theta: Any, x: Any, mask: Any) -> Any:
        sd, time = self._parts(y_pred, y_unc, theta, x)
        z = (y_o - y_pred) / sd
        latest = jax.lax.cummax(jnp.where(mask, jnp.arange(len(z)), -1))
        before = jnp.concatenate([jnp.full(1, -1, latest.dtype), latest[:-1]])
        linked = mask & (before >= 0)
        lag = jnp.where(linked, jnp.abs(time - time[before]), 1)
        carry = jnp.where(linked, self._carry(theta, lag), 0)
        variance = 1 - carry**2
        each = 0.5 * ((z - carry * z[before]) ** 2 / variance + jnp.log(variance)) + jnp.log(sd)
        return jnp.sum(jnp.where(mask, each + 0.5 * math.log(2 * math.pi), 0))

    def sample(self, key: Any, y_pred: Any, y_unc: Any, theta: Any, x: Any) -> Any:
        sd, time = self._parts(y_pred, y_unc, theta, x)
        carry = self._carry(theta, jnp.abs(jnp.diff(time, prepend=time[:1]))).at[0].set(0)
        shocks = jnp.sqrt(1 - carry**2) * jax.random.normal(key, y_pred.shape, y_pred.dtype)

        def step(z: Any, entry: Any) -> tuple[Any, Any]:
            return (entry[0] * z + entry[1],) * 2

        return y_pred + sd * jax.lax.scan(step, jnp.zeros((), y_pred.dtype), (carry, shocks))[1]


def ar1_likelihood(rho: str, *, sd: str | None = None, time: str | None = None) -> JointLikelihood:
    """Normal errors whose correlation is `rho ** lag`, exact also across missing observations.

    Args:
        rho: The parameter that holds the correlation at lag one.
        sd: The parameter that holds the errors' sd. The default is the data's `y_sd`.
        time: The driver that holds each observation's time, for uneven steps. Times must be
            distinct and in order, and `rho` positive. By default, lags count rows.
    """
    errors = _AR1(rho, sd, time)
    return JointLikelihood(errors, _AR1Sampler(errors))


@dataclass(frozen=True)
class _AR1Sampler:
    errors: _AR1

    def __call__(self, *args: Any) -> Any:
        return self.errors.sample(*args)


def neg_log_likelihood(
    py: Any, y_o: Any, y_pred: Any, y_unc: Any, mask: Any, theta: Any, x: Any
) -> Any:
    """One site's term for one stream. `y_o` and `y_unc` are already finite where masked."""
    if py is neg_logden_indep_normal:
        return jnp.sum(jnp.where(mask, py(y_o, jnp.where(mask, y_pred, y_o), y_unc), 0))
    # Where masked, py sees a copy of the site's first observed entry, so it is harmless there
    # if it is harmless anywhere. At a site with none, no gradient gets through to theta.
    observed = jnp.any(mask)
    first = mask & (jnp.cumsum(mask) == 1)

    def harmless(values: Any) -> Any:
        copy = jnp.sum(jnp.where(first, jax.lax.stop_gradient(values), 0))
        return jnp.where(mask, values, jnp.where(observed, copy, y_o))

    y_pred = harmless(y_pred)
    y_unc = harmless(y_unc) if y_unc is not None and y_unc.shape == mask.shape else y_unc
    y_o = harmless(y_o)
    theta = {name: jnp.where(observed, t, jax.lax.stop_gradient(t)) for name, t in theta.items()}
    if isinstance(py, JointLikelihood):
        total = py.fn(y_o, y_pred, y_unc, theta, x, mask)
        if jnp.shape(total) != ():
            raise ValueError(
                f"A JointLikelihood must return one number a site, not shape {jnp.shape(total)}. "
                "Sum over the observations where mask is True."
            )
        return jnp.where(observed, total, 0)
    each = per_observation(py, y_o, y_pred, y_unc, theta)
    if jnp.shape(each) != mask.shape:
        raise ValueError(
            f"py must give one value per observation, shape {mask.shape}, but gave shape "
            f"{jnp.shape(each)}. Do not sum: hvi masks and sums. For errors that depend on each "
            "other, use hvi.JointLikelihood."
        )
    return jnp.sum(jnp.where(mask, each, 0))


def per_observation(py: Any, y_o: Any, y_pred: Any, y_unc: Any, theta: Any) -> Any:
    """Each observation's negative log density, for a `py` that is not joint."""
    if isinstance(py, Likelihood):
        return -_distribution(py, y_pred, y_unc, theta).log_prob(y_o)
    return py(y_o, y_pred, y_unc)


def _distribution(py: Likelihood, y_pred: Any, y_unc: Any, theta: Any) -> Any:
    import numpyro.distributions as dist

    found = py.fn(y_pred, y_unc, theta)
    if not isinstance(found, dist.Distribution):
        raise TypeError(
            f"A Likelihood's function must return a NumPyro distribution, not "
            f"{type(found).__name__}. For a negative log density, pass the function itself as py."
        )
    return found


def can_draw(py: Any) -> bool:
    """Whether replicated observations can be drawn from `py`."""
    if isinstance(py, JointLikelihood):
        return py.sample is not None
    return py is neg_logden_indep_normal or isinstance(py, Likelihood)


def draw_observations(py: Any, key: Any, y_pred: Any, y_unc: Any, theta: Any, x: Any) -> Any:
    """Draw one site's observations for one stream."""
    if isinstance(py, JointLikelihood):
        assert py.sample is not None
        drawn = py.sample(key, y_pred, y_unc, theta, x)
    elif isinstance(py, Likelihood):
        drawn = _distribution(py, y_pred, y_unc, theta).expand(y_pred.shape).sample(key)
    else:
        drawn = y_pred + jnp.exp(0.5 * y_unc) * jax.random.normal(key, y_pred.shape, y_pred.dtype)
    return drawn.astype(y_pred.dtype)
