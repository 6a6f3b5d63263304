"""GR4J, a daily rainfall-runoff model with four parameters and no snow.

The equations are those of Perrin, Michel and Andréassian (2003), "Improvement of a parsimonious
model for streamflow simulation", Journal of Hydrology 279.

| | |
|---|---|
| drivers | `precipitation` and `pet`, in mm a day |
| outputs | `discharge`, `et`, and the gain from groundwater `exchange`, in mm a day |
| states | the stores `production` and `routing`, and the unit hydrographs `uh1` and `uh2`, in mm |

A unit hydrograph holds what is due on each later day. They span 5 and 10 days, so with an `X4`
above its bound the rest comes on their last day.

Attributes:
    model: The `StepModel`, with a warm-up of 365 days.
    BOUNDS: The range of each parameter.
    START: Typical values, from which a fit starts.
    priors: Uniform on `BOUNDS`, and that of the errors' size `sigma`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._data.site_data import SiteData
from hvi._model.steps import StepModel
from hvi._problem.problem import HybridProblem
from hvi._types import Array, Arrays, Key, Scalar
from hvi.examples._catchments import ERRORS, NOISE, WARM_UP, gauged, priors_on
from hvi.examples._sites import Sites, problem_for

_LONGEST = 5
BOUNDS = {
    "X1": (20, 2000),  # the capacity of the production store, mm
    "X2": (-10, 5),  # the exchange with groundwater when the routing store is full, mm a day
    "X3": (10, 500),  # the capacity of the routing store, mm
    "X4": (0.5, _LONGEST),  # the time base of the first unit hydrograph, days
}
START = {"X1": 350.0, "X2": 0.0, "X3": 90.0, "X4": 1.7}
_EFFECTS = {
    "X1": {"forest": 0.5, "elevation": -0.5},
    "X2": {"clay": 0.3},
    "X3": {"clay": -0.6},
    "X4": {"rainfall": -0.4},
}
_TINY = 1e-12  # keeps the gradient of a square root finite


def _init(theta: Arrays, x: Arrays) -> Arrays:
    dtype = jnp.result_type(theta["X1"])
    return {
        "production": 0.3 * theta["X1"],
        "routing": 0.5 * theta["X3"],
        "uh1": jnp.zeros(_LONGEST - 1, dtype),
        "uh2": jnp.zeros(2 * _LONGEST - 1, dtype),
    }


def _five_halves(base: Float[Array, "*day"]) -> Float[Array, "*day"]:
    return base * base * jnp.sqrt(jnp.maximum(base, _TINY))


def _drained(fill: Scalar) -> Array:
    """`1 - (1 + fill**4) ** -0.25`, in a form that keeps its digits in a nearly empty store."""
    square = jnp.sqrt(1 + fill**4)
    root = jnp.sqrt(square)
    return fill**4 / (root * (1 + root) * (1 + square))


def _s_curves(x4: Scalar) -> tuple[Float[Array, " day"], Float[Array, " longer"]]:
    """The share that each unit hydrograph has passed on after 1, 2, ... days, up to its last."""
    time = jnp.arange(1, 2 * _LONGEST, dtype=jnp.result_type(x4)) / x4
    rising, falling = _five_halves(jnp.minimum(time, 1)), _five_halves(jnp.clip(2 - time, 0, 1))
    return rising[: _LONGEST - 1], (rising + 1 - falling) / 2


def _delayed(
    due: Float[Array, " day"], water: Scalar, s_curve: Float[Array, " day"]
) -> tuple[Array, Float[Array, " day"]]:
    """What a unit hydrograph yields today, and what is then due on each later day."""
    due = jnp.pad(due, (0, 1)) + water * jnp.diff(s_curve, prepend=0.0, append=1.0)
    return due[0], due[1:]


def _production(x1: Scalar, store: Scalar, x: Arrays) -> tuple[Array, Array, Array]:
    """The production store, the water that goes on to be routed, and the evapotranspiration."""
    surplus, fill = x["precipitation"] - x["pet"], store * (1 / x1)
    # A day has net rain or net evaporation, so the two formulas can share their terms.
    reach, wet = jnp.tanh(jnp.abs(surplus) * (1 / x1)), surplus > 0
    gain = reach * jnp.where(wet, x1 * (1 - fill**2), -store * (2 - fill))
    gain = gain / (1 + reach * jnp.where(wet, fill, 1 - fill))
    store = store + gain
    percolation = store * _drained(store * (4 / 9 / x1))
    passed = jnp.where(wet, jax.nn.relu(surplus - gain), 0)
    et = jnp.where(wet, x["pet"], x["precipitation"] - gain)
    return store - percolation, percolation + passed, et


def _day(theta: Arrays, state: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
    production, water, et = _production(theta["X1"], state["production"], x)
    first, second = _s_curves(theta["X4"])
    q9, uh1 = _delayed(state["uh1"], 0.9 * water, first)
    q1, uh2 = _delayed(state["uh2"], 0.1 * water, second)
    fill = state["routing"] * (1 / theta["X3"])
    exchange = theta["X2"] * fill * _five_halves(fill)
    # Groundwater can take no more than each branch holds.
    to_store, to_direct = jnp.maximum(exchange, -state["routing"] - q9), jnp.maximum(exchange, -q1)
    routing = state["routing"] + q9 + to_store
    outflow = routing * _drained(routing * (1 / theta["X3"]))
    stores = {"production": production, "routing": routing - outflow, "uh1": uh1, "uh2": uh2}
    discharge = outflow + (q1 + to_direct)
    return stores, {"discharge": discharge, "et": et, "exchange": to_store + to_direct}


model = StepModel(_day, _init, warm_up=WARM_UP)
priors = priors_on(BOUNDS)


def true_parameters(
    key: Key = 0, n_site: int = 30, *, unexplained: float = 0.2
) -> dict[str, Float[np.ndarray, " site"]]:
    """The parameters behind `synthetic` with the same arguments.

    Args:
        key: An int seed or a JAX key.
        n_site: The number of catchments.
        unexplained: As in `synthetic`.

    Returns:
        Each parameter of `model`, and the errors' `sigma`, (site,).
    """
    return Sites(key, n_site).parameters(priors, START | NOISE, _EFFECTS, unexplained)


def synthetic(
    key: Key = 0, n_site: int = 30, n_day: int = 1461, *, unexplained: float = 0.2
) -> SiteData:
    """Simulate catchments with four covariates, daily weather from 2000-10-01, and observations.

    Args:
        key: An int seed or a JAX key. All keys share one relation of covariates to parameters.
        n_site: The number of catchments.
        n_day: The number of days. More days continue the same series.
        unexplained: The sd of the parameters' variation that no covariate explains, on the
            unconstrained scale.

    Returns:
        The drivers "precipitation", "temperature" and "pet", and the noisy stream "discharge",
        each (site, day).
    """
    theta = true_parameters(key, n_site, unexplained=unexplained)
    return gauged(Sites(key, n_site), model, theta, n_day)


def problem(data: SiteData | None = None, **changes: Any) -> HybridProblem:
    """GR4J with `skewed_likelihood(sd="sigma")`, and defaults for the rest.

    All parameters vary by site, `sigma` included.

    Args:
        data: Catchments with the drivers, and `y_o={"discharge": ...}`. The default is
            `synthetic()`, with `synthetic(1, 10)` as test data.
        changes: Arguments of `HybridProblem` to set otherwise.

    Returns:
        The problem, not yet fitted.
    """
    settings = {"f": model, "theta_M": START | NOISE, "priors": priors, **ERRORS}
    return problem_for(data, synthetic, settings | changes)
