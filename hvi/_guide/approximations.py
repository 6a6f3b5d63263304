"""The families of approximate posteriors.

Each has the form `zeta_i = m_i + B (zeta_P - mu_P) + L_i eps_i`, and says where m_i, B and L_i
come from. Shared values are in a dict `q`. Per-site values are in a dict `rows`, whose arrays
have sites first where they are stored, and last where `site_gaussian` gets them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from hvi._errors import listing
from hvi._guide.families import Gaussian, count_correlations
from hvi._model.parameters import Parameter, Parameters

Values = dict[str, Any]
_START_SD = 0.05  # as a share of the prior's


class Predicted(NamedTuple):
    """The network's scaled outputs: one array per site parameter, and any extra ones."""

    mean: list[Any]
    extra: list[Any]


class SiteGaussian(NamedTuple):
    """Sites given the globals. `mean` is None where it is the network's prediction."""

    mean: Any
    spread: Gaussian
    coupling: Any


def start_log_var(parameters: Sequence[Parameter]) -> np.ndarray:
    """A narrow start, which also stays narrow under a vague prior."""
    widths = [min(p.scale, max(abs(p.loc), 1.0)) for p in parameters]
    return 2 * np.log(_START_SD * np.array(widths))


@dataclass(frozen=True, kw_only=True)
class Approximation(ABC):
    """The interface of the approximations.

    Attributes:
        coupling: Let site parameters move with the globals (B). Without it, the globals'
            uncertainty comes out several times too small.
    """

    coupling: bool = True

    def n_extra(self, pars: Parameters) -> int:
        """How many outputs the network has beyond one per site parameter."""
        return 0

    def start_rows(self, pars: Parameters) -> Values:
        """The start of one site's own values."""
        return {}

    @abstractmethod
    def start_shared(self, pars: Parameters) -> Values:
        """The start of the values that all sites share."""

    @abstractmethod
    def site_gaussian(
        self, pars: Parameters, q: Values, rows: Values | None, predicted: Predicted
    ) -> SiteGaussian:
        """The distribution of fitted sites, or with `rows=None` of new ones."""


def _shared_start(approx: Approximation, pars: Parameters) -> Values:
    q = {"rho_M": np.zeros(count_correlations(pars.blocks_M))}
    return q | ({"coupling": np.zeros((len(pars.M), len(pars.P)))} if approx.coupling else {})


def _around_network(pars: Parameters, q: Values, log_var: Any) -> SiteGaussian:
    return SiteGaussian(None, Gaussian(log_var, q["rho_M"], pars.blocks_M), q.get("coupling"))


@dataclass(frozen=True, kw_only=True)
class MeanHVIApproximation(Approximation):
    """The network predicts each site's mean, and the log variance is linear in that mean.

    `log sigma_i**2 = log_var_M + slope_M * (m_i - loc) / scale`, with the prior's loc and scale.
    """

    def start_shared(self, pars: Parameters) -> Values:
        own = {"log_var_M": start_log_var(pars.M), "slope_M": np.zeros(len(pars.M))}
        return own | _shared_start(self, pars)

    def site_gaussian(
        self, pars: Parameters, q: Values, rows: Values | None, predicted: Predicted
    ) -> SiteGaussian:
        log_var = [
            q["log_var_M"][j] + q["slope_M"][j] * ((predicted.mean[j] - p.loc) * (1 / p.scale))
            for j, p in enumerate(pars.M)
        ]
        return _around_network(pars, q, log_var)


@dataclass(frozen=True, kw_only=True)
class MeanVarSepHVIApproximation(Approximation):
    """The network predicts each site's mean, and each fitted site has its own variances.

    New sites get the median of those.
    """

    def start_shared(self, pars: Parameters) -> Values:
        return _shared_start(self, pars)

    def start_rows(self, pars: Parameters) -> Values:
        return {"log_var": start_log_var(pars.M)}

    def site_gaussian(
        self, pars: Parameters, q: Values, rows: Values | None, predicted: Predicted
    ) -> SiteGaussian:
        return _around_network(pars, q, q["median_log_var"] if rows is None else rows["log_var"])


@dataclass(frozen=True)
class MeanScalingHVIApproximation(Approximation):
    """The network predicts each site's mean, and factors that scale its variances.

    Attributes:
        blocks: Tuples of site parameters that share one factor; the network has one extra
            output per block. A parameter in no block has its own. None makes one block of all.
    """

    blocks: Sequence[Sequence[str]] | None = None

    def __post_init__(self) -> None:
        if self.blocks is not None:
            if not all(isinstance(block, tuple | list) and block for block in self.blocks):
                raise TypeError('blocks must be a list of name tuples, such as [("a", "b")].')
            object.__setattr__(self, "blocks", tuple(map(tuple, self.blocks)))

    def _block_of(self, pars: Parameters) -> list[int]:
        blocks = [pars.names_M] if self.blocks is None else list(self.blocks)
        named = [name for block in blocks for name in block]
        if len(set(named)) < len(named) or not set(named) <= set(pars.names_M):
            raise ValueError(f"blocks may name each of {listing(pars.names_M)} once at the most.")
        blocks += [(name,) for name in pars.names_M if name not in named]
        return [next(k for k, b in enumerate(blocks) if name in b) for name in pars.names_M]

    def n_extra(self, pars: Parameters) -> int:
        return max(self._block_of(pars)) + 1

    def start_shared(self, pars: Parameters) -> Values:
        return {"log_var_M": start_log_var(pars.M)} | _shared_start(self, pars)

    def site_gaussian(
        self, pars: Parameters, q: Values, rows: Values | None, predicted: Predicted
    ) -> SiteGaussian:
        blocks = self._block_of(pars)
        log_var = [q["log_var_M"][j] + predicted.extra[k] for j, k in enumerate(blocks)]
        return _around_network(pars, q, log_var)


@dataclass(frozen=True, kw_only=True)
class SiteEffectsApproximation(Approximation):
    """A mixed-effects model: sites scatter around the network, `zeta_i ~ N(g(x_i), Omega)`.

    Each fitted site has its own Gaussian, informed by its observations. New sites are drawn
    from the learned population. Use it whenever covariates explain only part of the sites.

    Attributes:
        weight_prior_sd: The network's weights have the prior N(0, weight_prior_sd**2 / fan_in).
    """

    weight_prior_sd: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.weight_prior_sd < math.inf:
            raise ValueError(f"weight_prior_sd must be positive, got {self.weight_prior_sd}.")

    def start_shared(self, pars: Parameters) -> Values:
        return {
            "log_var_omega": 2 * np.log([p.scale for p in pars.M]),
            "rho_omega": np.zeros(count_correlations(pars.blocks_M)),
        }

    def start_rows(self, pars: Parameters) -> Values:
        """A NaN mean stands for the network's prediction, until the site is fitted."""
        own = {"mean": np.full(len(pars.M), np.nan), "log_var": start_log_var(pars.M)}
        shared = _shared_start(self, pars)
        return own | {"rho": shared.pop("rho_M")} | shared

    def population(self, pars: Parameters, q: Values) -> Gaussian:
        """N(0, Omega)."""
        return Gaussian(q["log_var_omega"], q["rho_omega"], pars.blocks_M)

    def neg_log_omega_prior(self, pars: Parameters, q: Values) -> Any:
        """A weak prior that keeps Omega away from singular, up to a constant.

        Each sd is half-Cauchy with the scale of the user's prior, as a density of its log, and
        the correlation matrix is LKJ(2).
        """
        ratio = [q["log_var_omega"][j] - 2 * math.log(p.scale) for j, p in enumerate(pars.M)]
        sds = sum(jnp.logaddexp(0.0, r) - 0.5 * r for r in ratio)
        return sds - self.population(pars, q).log_det_correlation()

    def site_gaussian(
        self, pars: Parameters, q: Values, rows: Values | None, predicted: Predicted
    ) -> SiteGaussian:
        if rows is None:
            return SiteGaussian(None, self.population(pars, q), None)
        spread = Gaussian(rows["log_var"], rows["rho"], pars.blocks_M)
        return SiteGaussian(rows["mean"], spread, rows.get("coupling"))
