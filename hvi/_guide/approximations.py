"""The approximations that users choose from. Each is a list of latents."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from numpyro.distributions import Distribution

from hvi._errors import listing
from hvi._guide.guide import Guide
from hvi._guide.latents import Globals, Latent, Sites
from hvi._guide.shared.effect import checked_choices
from hvi._guide.shared.field import Matern
from hvi._guide.shared.groups import Group
from hvi._guide.site_effects.latents import SiteEffects
from hvi._guide.site_effects.population import Omega
from hvi._guide.site_effects.weights import NetworkWeights
from hvi._guide.sources import FromNetwork, LinearInMean, Source, Table
from hvi._model.parameters import Parameters
from hvi._population.covariance import covariance_of
from hvi._population.shares import Shares


@dataclass(frozen=True, kw_only=True)
class Approximation(ABC):
    """The interface of the approximations.

    Attributes:
        coupling: Let site parameters move with the globals (B). Without it, the globals'
            uncertainty comes out several times too small.
    """

    coupling: bool = True

    @abstractmethod
    def latents(self, pars: Parameters) -> tuple[Latent, ...]:
        """The blocks of unknowns, for these parameters."""

    def shares_values_with(self, other: Approximation) -> bool:
        """Whether the sites' values that were fitted under `other` mean the same here."""
        return type(self) is type(other)

    def _around_network(self, pars: Parameters, log_var: Source) -> tuple[Latent, ...]:
        return Globals(pars), Sites(pars, sources=(log_var,), coupling=bool(self.coupling))


@dataclass(frozen=True, kw_only=True)
class MeanHVIApproximation(Approximation):
    """The network predicts each site's mean, and the log variance is linear in that mean.

    `log sigma_i**2 = log_var_M + slope_M * (m_i - loc) / scale`, with the prior's loc and scale.

    Attributes:
        coupling: Let site parameters move with the globals. Without it, the globals' uncertainty
            comes out several times too small.
    """

    def latents(self, pars: Parameters) -> tuple[Latent, ...]:
        return self._around_network(pars, LinearInMean("log_var"))


@dataclass(frozen=True, kw_only=True)
class MeanVarSepHVIApproximation(Approximation):
    """The network predicts each site's mean, and each fitted site has its own variances.

    New sites get the median of those.

    Attributes:
        coupling: As in `MeanHVIApproximation`.
    """

    def latents(self, pars: Parameters) -> tuple[Latent, ...]:
        return self._around_network(pars, Table("log_var"))


@dataclass(frozen=True)
class MeanScalingHVIApproximation(Approximation):
    """The network predicts each site's mean, and factors that scale its variances.

    Attributes:
        blocks: Tuples of site parameters that share one factor; the network has one extra
            output per block. A parameter in no block has its own. None makes one block of all.
        coupling: As in `MeanHVIApproximation`.
    """

    blocks: Sequence[Sequence[str]] | None = None

    def __post_init__(self) -> None:
        if self.blocks is not None:
            if not all(isinstance(block, tuple | list) and block for block in self.blocks):
                raise TypeError('blocks must be a list of name tuples, such as [("a", "b")].')
            object.__setattr__(self, "blocks", tuple(map(tuple, self.blocks)))

    def latents(self, pars: Parameters) -> tuple[Latent, ...]:
        return self._around_network(pars, FromNetwork("log_var", self.blocks))


@dataclass(frozen=True, kw_only=True, repr=False)
class SiteEffectsApproximation(Approximation):
    """A mixed-effects model: sites scatter around the network, `zeta_i ~ N(g(x_i), Omega)`.

    Each fitted site has its own Gaussian, informed by its observations. New sites are drawn
    from the learned population. Use it whenever covariates explain only part of the sites.

    Attributes:
        weight_prior_sd: Scales the prior of the covariates' effects. The weights of a network of
            your own have the prior N(0, weight_prior_sd**2 / fan_in).
        coupling: As in `MeanHVIApproximation`. Each site has its own.
        effects: The site parameters that scatter. The others follow g exactly. None means all.
            With `[]` none does, and groups and a field that name no effects shift them all.
        sd_priors: By name, a prior of an effect's sd on the unconstrained scale. By default, the
            mean, the covariates and the effects share the variance of the parameter's own prior.
            One that is named here, or in a group or field, shares nothing: its other sds are
            half-Cauchy, with the sd of its prior as their scale.
        groups: Names from `SiteData.groups`, or `Group`s. Each level of each gets an effect, which
            its sites share. Groups may be nested or crossed.
        spatial: A `Matern` field over `SiteData.coords`, which is added too.
    """

    weight_prior_sd: float = 1.0
    effects: Sequence[str] | None = None
    sd_priors: Mapping[str, Distribution] | None = field(default=None, hash=False)
    groups: Sequence[str | Group] = ()
    spatial: Matern | None = None

    def __post_init__(self) -> None:
        if not 0 < self.weight_prior_sd < math.inf:
            raise ValueError(f"weight_prior_sd must be positive, got {self.weight_prior_sd}.")
        if isinstance(self.groups, Mapping):
            raise TypeError(
                'groups takes names, such as ["region"]. The labels go in SiteData(groups=...).'
            )
        groups = (self.groups,) if isinstance(self.groups, str | Group) else self.groups or ()
        choices = checked_choices(self.effects, self.sd_priors, may_be_empty=True)
        vars(self).update(choices, groups=tuple(groups))
        names = [group.name for group in self._groups]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"groups names {listing(repeated)} twice. Name each group once.")
        if not isinstance(self.spatial, Matern | None):
            raise TypeError(f"spatial must be an hvi.Matern() or None, got {self.spatial!r}.")

    @property
    def _groups(self) -> list[Group]:
        return [group if isinstance(group, Group) else Group(group) for group in self.groups]

    @property
    def _shared(self) -> list[Group | Matern]:
        return [*self._groups, *filter(None, [self.spatial])]

    def __repr__(self) -> str:
        text = f"coupling={self.coupling!r}, weight_prior_sd={self.weight_prior_sd!r}"
        text += f", effects={self.effects}" * (self.effects is not None)
        text += f", sd_priors of {tuple(self.sd_priors or ())}" * bool(self.sd_priors)
        text += f", groups={self.groups}" * bool(self.groups)
        text += f", spatial={self.spatial}" * bool(self.spatial)
        return f"{type(self).__qualname__}({text})"

    def shares_values_with(self, other: Approximation) -> bool:
        same = ("effects", "_shared")
        return super().shares_values_with(other) and all(
            getattr(self, name) == getattr(other, name) for name in same
        )

    def latents(self, pars: Parameters) -> tuple[Latent, ...]:
        if self._shared and not pars.M:
            raise ValueError(
                "groups and spatial shift the site parameters, and theta_M is empty. Move those "
                "that should differ there. With effects=[], single sites still do not scatter."
            )
        shifted = self.effects or None
        terms = [(self.effects, self.sd_priors)]
        terms += [(one.effects or shifted, one.sd_priors) for one in self._shared]
        shares = Shares.joined([covariance_of(pars.M, *term).shares for term in terms])
        covariance = covariance_of(pars.M, self.effects, self.sd_priors, shares)
        plain = tuple(j for j in range(len(pars.M)) if j not in covariance.effects)
        sites = SiteEffects(pars, coupling=bool(self.coupling), plain=plain)
        above = Globals(pars), NetworkWeights(float(self.weight_prior_sd)), Omega(covariance)
        shared = [latent for one in self._shared for latent in one.latents(pars.M, shifted, shares)]
        return *above, *shared, sites


def has_site_effects(guide: Guide) -> bool:
    """Whether its sites scatter around the network, with a covariance that is learned."""
    return guide.find(Omega) is not None
