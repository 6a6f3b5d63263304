"""Observation models: how one site's stream is scored and drawn, also where it has gaps."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Bool, Float, Int

from hvi._model.discrete import log_prob, sample
from hvi._model.standardising import Standardiser, by_location_and_scale, standardiser_of
from hvi._types import Array, Arrays, Scalar

Series: TypeAlias = Float[Array, " obs"]
Mask: TypeAlias = Bool[Array, " obs"]
Unc: TypeAlias = Any  # y_unc: None, or an array of whatever shape the likelihood wants


def neg_logden_indep_normal(y_o: Series, y_pred: Series, y_unc: Series) -> Series:
    """Minus the log density of independent normal errors, per observation.

    Args:
        y_o: One site's observations, (obs,).
        y_pred: Their predictions, (obs,).
        y_unc: The errors' log variances, (obs,).

    Returns:
        `(y_unc + (y_o - y_pred)**2 / exp(y_unc)) / 2`, (obs,). As in HVI.jl, the constant
        `log(2 pi) / 2` is left out.
    """
    residual = y_o - y_pred
    return 0.5 * (y_unc + residual * residual * jnp.exp(-y_unc))


class Observation(ABC):
    """How one stream is scored and drawn. The methods are for one site.

    Attributes:
        needs_y_unc: Whether each observation needs a `y_unc` of its own.
        reads_drivers: Whether its score can depend on `x`.
        independent: Whether its score is the sum of `pointwise`.
        constant: What its score leaves out of each observation's negative log density.
    """

    needs_y_unc = reads_drivers = False
    independent, constant = True, 0.0

    @property
    def can_draw(self) -> bool:
        return False

    def draw(self, key: jax.Array, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays) -> Series:
        """Replicated observations."""
        raise NotImplementedError

    @property
    def clock(self) -> str | None:
        """The driver that holds each observation's time, if it names one."""
        return None

    def standardiser(
        self, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays
    ) -> Standardiser | None:
        """With one, and with `draw`, a fit can learn the model's own error of this stream."""
        return None

    def require_possible(self, name: str, y_o: Float[np.ndarray, "site obs"]) -> None:  # noqa: B027
        """Raise if the stream `name` has observations that it rules out."""

    @abstractmethod
    def pointwise(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays | None = None
    ) -> Series:
        """Each observation's negative log density, as far as it has one of its own."""

    def _total(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays, mask: Mask
    ) -> Scalar:
        each = self.pointwise(y_o, y_pred, y_unc, theta, x)
        if jnp.shape(each) != mask.shape:
            raise ValueError(
                f"py must give one value per observation, shape {mask.shape}, but gave shape "
                f"{jnp.shape(each)}. Do not sum: hvi masks and sums. For errors that depend on "
                "each other, use hvi.JointLikelihood."
            )
        return jnp.sum(jnp.where(mask, each, 0))

    def score(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays, mask: Mask
    ) -> Scalar:
        """Minus the log likelihood. `y_o` and `y_unc` are already finite where masked."""
        # Where masked, py sees a copy of the site's first observed entry, so it is harmless there
        # if it is harmless anywhere. At a site with none, no gradient gets through to theta.
        observed = jnp.any(mask)
        first = mask & (jnp.cumsum(mask) == 1)

        def harmless(values: Series) -> Series:
            copy = jnp.sum(jnp.where(first, jax.lax.stop_gradient(values), 0))
            return jnp.where(mask, values, jnp.where(observed, copy, y_o))

        y_unc = harmless(y_unc) if y_unc is not None and y_unc.shape == mask.shape else y_unc
        theta = jax.tree.map(lambda t: jnp.where(observed, t, jax.lax.stop_gradient(t)), theta)
        return self._total(harmless(y_o), harmless(y_pred), y_unc, theta, x, mask)


@dataclass(frozen=True)
class _Density(Observation):
    """A plain function `fn(y_o, y_pred, y_unc)` that gives each negative log density."""

    fn: Callable[..., Series]

    def pointwise(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays | None = None
    ) -> Series:
        return self.fn(y_o, y_pred, y_unc)


class _Normal(_Density):
    """The default. It is finite wherever its arguments are, so it needs no stand-ins."""

    needs_y_unc = can_draw = True
    constant = 0.5 * math.log(2 * math.pi)

    def __reduce__(self) -> str:
        return "NORMAL"  # so that a copy of a problem has the same one

    def draw(self, key: jax.Array, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays) -> Series:
        return y_pred + jnp.exp(0.5 * y_unc) * jax.random.normal(key, y_pred.shape, y_pred.dtype)

    def standardiser(self, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays) -> Standardiser:
        return by_location_and_scale(y_pred, jnp.exp(0.5 * y_unc), is_normal=True)

    def score(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays, mask: Mask
    ) -> Scalar:
        return self._total(y_o, jnp.where(mask, y_pred, y_o), y_unc, theta, x, mask)


NORMAL = _Normal(neg_logden_indep_normal)


@dataclass(frozen=True)
class Likelihood(Observation):
    """Independent errors from any NumPyro distribution.

    Attributes:
        fn: `fn(y_pred, y_unc, theta)` returns the distribution of one site's observations, with
            one batch entry each. It can use estimated noise parameters from `theta`. `y_unc` is
            None where the data have none. A function that asks for a fourth argument gets the
            site's drivers `x` there.
    """

    fn: Callable[..., Any]

    can_draw = True

    @property
    def reads_drivers(self) -> bool:  # type: ignore[override]
        try:
            inspect.signature(self.fn).bind(None, None, None)
        except TypeError:
            return True
        except ValueError:  # it has no signature
            pass
        return False

    def _distribution(
        self, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays | None
    ) -> dist.Distribution:
        distribution = self.fn(y_pred, y_unc, theta, *[x] * self.reads_drivers)
        if not isinstance(distribution, dist.Distribution):
            raise TypeError(
                "A Likelihood's function must return a NumPyro distribution, not "
                f"{type(distribution).__name__}. For a negative log density, pass the function "
                "itself as py."
            )
        return distribution

    def draw(self, key: jax.Array, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays) -> Series:
        return sample(self._distribution(y_pred, y_unc, theta, x).expand(y_pred.shape), key)

    def standardiser(
        self, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays
    ) -> Standardiser | None:
        return standardiser_of(self._distribution(y_pred, y_unc, theta, x))

    def pointwise(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays | None = None
    ) -> Series:
        return -log_prob(self._distribution(y_pred, y_unc, theta, x), y_o)


@dataclass(frozen=True)
class JointLikelihood(Observation):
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

    reads_drivers, independent = True, False

    @property
    def can_draw(self) -> bool:
        return self.sample is not None

    def draw(self, key: jax.Array, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays) -> Series:
        assert self.sample is not None
        return self.sample(key, y_pred, y_unc, theta, x)

    @property
    def clock(self) -> str | None:
        return self.fn.time if isinstance(self.fn, AR1) else None

    def standardiser(
        self, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays
    ) -> Standardiser | None:
        """Only `ar1_likelihood` has one."""
        if not isinstance(self.fn, AR1):
            return None
        return by_location_and_scale(y_pred, self.fn.size(y_unc, theta), is_normal=True)

    def pointwise(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays | None = None
    ) -> Series:
        return jnp.zeros_like(y_pred)

    def _total(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays, mask: Mask
    ) -> Scalar:
        total = self.fn(y_o, y_pred, y_unc, theta, x, mask)
        if jnp.shape(total) != ():
            raise ValueError(
                f"A JointLikelihood must return one number a site, not shape {jnp.shape(total)}. "
                "Sum over the observations where mask is True."
            )
        return jnp.where(jnp.any(mask), total, 0)


def as_observation(py: object) -> Observation:
    """What users give as `py` for one stream."""
    if isinstance(py, Observation):
        return py
    if not callable(py):
        raise TypeError("py must be a function, a Likelihood or a JointLikelihood.")
    return NORMAL if py is neg_logden_indep_normal else _Density(py)


@jax.custom_batching.custom_vmap
def _order(time: Float[Array, "*site obs"]) -> Int[Array, "*site obs"]:
    """`argsort`, which costs nothing where all sites are in order already."""
    rows = jnp.broadcast_to(jnp.arange(time.shape[-1], dtype=np.int32), time.shape)
    in_order = jnp.all(time[..., 1:] >= time[..., :-1])
    return jax.lax.cond(in_order, lambda: rows, lambda: jnp.argsort(time).astype(np.int32))


_order.def_vmap(lambda size, mapped, time: (_order(time), True))


@dataclass(frozen=True)
class AR1:
    """Normal errors whose correlation is `rho ** lag`. The fields name parameters and a driver."""

    rho: str
    sd: str | None
    time: str | None

    def size(self, y_unc: Unc, theta: Arrays) -> Any:
        if self.sd is None and y_unc is None:
            raise ValueError("ar1_likelihood needs the noise's sd: pass sd=, or give y_sd.")
        return jnp.exp(0.5 * y_unc) if self.sd is None else theta[self.sd]

    def _time(self, like: Series, x: Arrays) -> Series:
        return jnp.arange(len(like), dtype=like.dtype) if self.time is None else x[self.time]

    def _carry(self, theta: Arrays, lag: Series) -> Any:
        """The correlation across a lag. Lags count rows, or units of `time`."""
        return theta[self.rho] ** lag

    def _before(self, time: Series, mask: Mask) -> Int[Array, " obs"]:
        """The row of the last observation before each one, or -1."""

        def in_rows(mask: Mask) -> Int[Array, " obs"]:
            latest = jax.lax.cummax(jnp.where(mask, jnp.arange(len(mask)), -1))
            return jnp.concatenate([jnp.full(1, -1, latest.dtype), latest[:-1]])

        if self.time is None:
            return in_rows(mask)
        seen = jnp.where(mask, time, -jnp.inf)
        order = _order(jnp.where(mask, seen, jax.lax.cummax(seen)))
        before = in_rows(mask[order])
        return jnp.zeros_like(order).at[order].set(jnp.where(before < 0, -1, order[before]))

    def shocks(self, z: Series, theta: Arrays, x: Arrays, mask: Mask) -> tuple[Series, Series]:
        """What is new in each standardised error, in units of its sd; and that sd."""
        time = self._time(z, x)
        before = self._before(time, mask)
        linked = mask & (before >= 0)
        lag = jnp.where(linked, jnp.abs(time - time[before]), 1)
        carry = jnp.where(linked, self._carry(theta, lag), 0)
        left = jnp.sqrt(1 - carry**2)
        return (z - carry * z[before]) / left, left

    def __call__(
        self, y_o: Series, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays, mask: Mask
    ) -> Any:
        sd = jnp.broadcast_to(self.size(y_unc, theta), y_pred.shape)
        shock, left = self.shocks((y_o - y_pred) / sd, theta, x, mask)
        each = 0.5 * (shock * shock + math.log(2 * math.pi)) + jnp.log(sd * left)
        return jnp.sum(jnp.where(mask, each, 0))

    def noise(self, key: jax.Array, like: Series, theta: Arrays, x: Arrays) -> Series:
        """Standardised errors."""
        time = self._time(like, x)
        time = time[order := _order(time)]
        carry = self._carry(theta, jnp.diff(time, prepend=time[:1])).at[0].set(0)
        shocks = jnp.sqrt(1 - carry**2) * jax.random.normal(key, like.shape, like.dtype)

        def step(z: Array, entry: tuple[Array, Array]) -> tuple[Any, Any]:
            return (entry[0] * z + entry[1],) * 2

        z = jax.lax.scan(step, jnp.zeros((), like.dtype), (carry, shocks))[1]
        return jnp.zeros_like(z).at[order].set(z)

    def sample(self, key: jax.Array, y_pred: Series, y_unc: Unc, theta: Arrays, x: Arrays) -> Any:
        sd = jnp.broadcast_to(self.size(y_unc, theta), y_pred.shape)
        return y_pred + sd * self.noise(key, y_pred, theta, x)


def ar1_likelihood(rho: str, *, sd: str | None = None, time: str | None = None) -> JointLikelihood:
    """Normal errors whose correlation is `rho ** lag`, exact also across missing observations.

    Args:
        rho: The parameter that holds the correlation at lag one.
        sd: The parameter that holds the errors' sd. The default is the data's `y_sd`.
        time: The driver that holds each observation's time, for uneven steps. Rows may come in
            any order, but times must be distinct, and `rho` positive. By default, lags count rows.

    Returns:
        A likelihood for `py=`, which can also draw observations.
    """
    errors = AR1(rho, sd, time)
    return JointLikelihood(errors, _AR1Sampler(errors))


@dataclass(frozen=True)
class _AR1Sampler:
    errors: AR1

    def __call__(self, *args: Any) -> Any:
        return self.errors.sample(*args)
