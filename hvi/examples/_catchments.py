"""What the rainfall-runoff models share: their priors, and the errors of their discharge."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpyro.distributions as dist

from hvi._data.site_data import SiteData
from hvi._model.skewed import skewed_likelihood
from hvi._model.steps import StepModel
from hvi.examples._sites import BySite, Sites, outputs

WARM_UP = 365
NOISE = {"sigma": 0.25}  # the errors' sd at a flow of 1 mm a day
ERRORS: dict[str, Any] = {"py": skewed_likelihood(sd="sigma")}


def priors_on(bounds: Mapping[str, tuple[float, float]]) -> dict[str, dist.Distribution]:
    """Uniform on the bounds, and a prior for the size of the errors."""
    uniform = {name: dist.Uniform(float(low), float(high)) for name, (low, high) in bounds.items()}
    return uniform | {"sigma": dist.LogNormal(-1.0, 1.0)}


def gauged(sites: Sites, model: StepModel, theta: BySite, n_day: int) -> SiteData:
    """The sites with their weather, and the model's discharge with the errors of `ERRORS`."""
    x = sites.weather(n_day)
    flow = np.maximum(outputs(model, theta, x)["discharge"], 0)
    py, noise = ERRORS["py"], sites.generator("noise").normal(size=flow.shape[::-1]).T
    sd = theta["sigma"][:, None] * (flow + py.offset) ** (py.growth + py.power - 1)
    observed = np.maximum(flow**py.power + py.power * sd * noise, 0) ** (1 / py.power)
    return sites.data(x, {"discharge": observed})
