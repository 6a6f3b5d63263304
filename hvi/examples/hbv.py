"""HBV, a daily rainfall-runoff model: snow, soil, and two stores of groundwater.

The equations are those of HBV-light (Seibert and Vis 2012, doi:10.5194/hess-16-3315-2012), with
no liquid water in the snow and a smooth change from snow to rain. Runoff is routed by a gamma
distribution, as in Feng et al. (2022, doi:10.1029/2022WR032404).

| | |
|---|---|
| drivers | `precipitation` and `pet` in mm a day, `temperature` in °C |
| outputs | `discharge` and `et`, in mm a day |
| states | `snow`, `soil`, `upper` and `lower`, in mm |

Attributes:
    model: The `StepModel`, with a warm-up of 365 days.
    BOUNDS: The range of each parameter.
    START: Typical values, from which a fit starts.
    priors: Uniform on `BOUNDS`, and that of the errors' size `sigma`.
"""

import math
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

BOUNDS = {
    "BETA": (1, 6),  # how steeply recharge rises with soil moisture
    "FC": (50, 1000),  # the soil's capacity, mm
    "K0": (0.05, 0.9),  # the share of the upper store above UZL that drains in a day
    "K1": (0.01, 0.5),  # that of the whole upper store
    "K2": (0.001, 0.2),  # that of the lower store
    "LP": (0.2, 1),  # the share of FC below which evaporation is limited
    "PERC": (0, 10),  # the most percolation, mm a day
    "UZL": (0, 100),  # mm
    "TT": (-2.5, 2.5),  # the temperature at which snow melts, and half of all that falls is snow
    "CFMAX": (0.5, 10),  # melt in mm a day and degree
    "PCORR": (0.6, 1.4),  # corrects the precipitation
    "RA": (1, 4),  # the shape of the routing's gamma distribution
    "RB": (0.1, 2.5),  # its scale, days
}
START = {
    "BETA": 2.5, "FC": 250.0, "K0": 0.3, "K1": 0.12, "K2": 0.04, "LP": 0.7, "PERC": 2.0,
    "UZL": 25.0, "TT": 0.0, "CFMAX": 3.5, "PCORR": 1.0, "RA": 2.0, "RB": 0.6,
}  # fmt: skip
_EFFECTS = {
    "BETA": {"clay": -0.5},
    "FC": {"forest": 0.5, "elevation": -0.5},
    "K1": {"elevation": 0.5},
    "K2": {"clay": -0.5},
    "PERC": {"clay": -0.8},
    "CFMAX": {"forest": -0.5},
    "PCORR": {"elevation": 0.3},
    "RB": {"rainfall": -0.4},
}
_LAGS = [day + 0.5 for day in range(10)]
_DRIEST = 1e-4  # keeps the logarithm of the soil's wetness finite


def _init(theta: Arrays, x: Arrays) -> Arrays:
    """The lower store starts where it yields 0.3 mm a day."""
    empty = jnp.zeros_like(theta["FC"])
    return {"snow": empty, "soil": 0.6 * theta["FC"], "upper": empty, "lower": 0.3 / theta["K2"]}


def _snow(theta: Arrays, snow: Scalar, x: Arrays) -> tuple[Array, Array]:
    """The snow pack, and the rain and melt that reach the soil."""
    warmth, fallen = x["temperature"] - theta["TT"], theta["PCORR"] * x["precipitation"]
    rain = fallen * jax.nn.sigmoid(2 * warmth)
    snow = snow + (fallen - rain)
    melt = jnp.minimum(theta["CFMAX"] * jax.nn.relu(warmth), snow)
    return snow - melt, rain + melt


def _soil(theta: Arrays, soil: Scalar, water: Scalar, pet: Scalar) -> tuple[Array, Array, Array]:
    """The soil's moisture, the recharge, and the evapotranspiration."""
    wetness = jnp.clip(soil * (1 / theta["FC"]), _DRIEST, 1)
    absorbed = water * (1 - jnp.exp(theta["BETA"] * jnp.log(wetness)))
    absorbed = jnp.minimum(absorbed, theta["FC"] - soil)
    soil = soil + absorbed
    demand = pet * jnp.minimum(soil * (1 / (theta["LP"] * theta["FC"])), 1)
    et = jnp.minimum(demand, soil)
    return soil - et, water - absorbed, et


def _day(theta: Arrays, state: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
    snow, water = _snow(theta, state["snow"], x)
    soil, recharge, et = _soil(theta, state["soil"], water, x["pet"])
    percolation = jnp.minimum(theta["PERC"], state["upper"] + recharge)
    upper, lower = state["upper"] + recharge - percolation, state["lower"] + percolation
    fast = theta["K0"] * jax.nn.relu(upper - theta["UZL"])
    quick, base = fast + theta["K1"] * (upper - fast), theta["K2"] * lower
    stores = {"snow": snow, "soil": soil, "upper": upper - quick, "lower": lower - base}
    return stores, {"discharge": quick + base, "et": et}


def _route(outputs: Arrays, theta: Arrays, x: Arrays) -> Arrays:
    """Spread each day's runoff over ten days, by the gamma density at their middles."""
    runoff = outputs["discharge"]
    logs = [(theta["RA"] - 1) * math.log(lag) - lag / theta["RB"] for lag in _LAGS]
    shares = jax.nn.softmax(jnp.stack(logs))
    earlier = jnp.pad(runoff, (len(_LAGS), 0))
    delayed = (earlier[len(_LAGS) - k :][: len(runoff)] for k in range(len(_LAGS)))
    return {**outputs, "discharge": sum(shares[k] * a for k, a in enumerate(delayed))}


model = StepModel(_day, _init, _route, warm_up=WARM_UP)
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
    """HBV with `skewed_likelihood(sd="sigma")`, and defaults for the rest.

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
