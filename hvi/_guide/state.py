"""The numbers of a problem that fitting sets, apart from the network's weights."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hvi._data.schema import Schema
from hvi._model.scaling import Scaling


class NetworkSpread(NamedTuple):
    """The network's uncertainty under site effects, as a Gaussian over some of its weights.

    Attributes:
        index: Which arrays of weights it covers, by their position in pytree order.
        factor: F, such that those weights, flattened and joined, have the covariance F F'.
            Any rows past a square one give the shift of each global that goes with them.
    """

    index: Any
    factor: Any

    @property
    def of_globals(self) -> Any:
        """The variance that the network's uncertainty adds to each global; 0 if to none."""
        rows = np.asarray(self.factor, np.float64)[self.factor.shape[1] :]
        return np.sum(rows**2, axis=1) if len(rows) else 0.0


@dataclass(frozen=True, eq=False)
class State:
    """Fitted values, as NumPy arrays. A part that is None or absent is started afresh.

    Attributes:
        schema: The layout of the training data.
        site_ids: The ids of the fitted sites.
        x_mean, x_sd: The network sees `(xM - x_mean) / x_sd`.
        scaling: The map from the network's outputs to the unconstrained scale.
        q: The shared values of the posterior: `mu_P`, `log_var_P` and `rho_P` for the globals,
            and those of the approximation.
        rows: The approximation's per-site values, with sites first.
        spread: The network's uncertainty, after a fit with site effects.
        stage: How far the problem has been fitted: "start", "point" or "posterior", or "restart"
            where fitted values are kept beside a network that is not.
    """

    schema: Schema | None = None
    site_ids: np.ndarray | None = None
    x_mean: np.ndarray | None = None
    x_sd: np.ndarray | None = None
    scaling: Scaling | None = None
    q: dict[str, np.ndarray] = field(default_factory=dict)
    rows: dict[str, np.ndarray] = field(default_factory=dict)
    spread: NetworkSpread | None = None
    stage: str = "start"

    @property
    def trained(self) -> bool:
        """Whether the network has been fitted."""
        return self.stage in ("point", "posterior")
