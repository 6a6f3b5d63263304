"""The estimated parameters: their names, priors, transforms and correlation blocks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from hvi._errors import listing
from hvi._model.priors import Z95, default_transform, normal_form, unconstrained_quantiles
from hvi._model.transforms import Transform, as_transform, value_key

Blocks = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Parameter:
    """One estimated parameter.

    `loc` and `scale` give the normal through its prior's 5% and 95% quantiles on the
    unconstrained scale. `prior` is None where that normal is the prior exactly.
    """

    name: str
    transform: Transform
    loc: float
    scale: float
    prior: Any = field(default=None, compare=False)
    prior_key: Any = None

    def neg_log_prior(self, zeta: Any) -> Any:
        """Minus the prior's log density at theta = T(zeta)."""
        if self.prior is None:
            constant = math.log(self.scale * math.sqrt(2 * math.pi))
            z = (zeta - self.loc) * (1 / self.scale)
            return 0.5 * z * z + constant + self.transform.log_jacobian(zeta)
        prior = jax.tree.map(lambda a: np.asarray(a, zeta.dtype), self.prior)
        return -prior.log_prob(self.transform(zeta)).astype(zeta.dtype)

    def unconstrain(self, start: Any) -> float:
        """zeta for a start value, which must lie inside the support."""
        if np.ndim(start) or np.asarray(start).dtype.kind not in "iuf":
            raise ValueError(
                f"The start of {self.name!r} must be one number, got {start!r}. Name each "
                "element of a vector as a parameter of its own."
            )
        natural = self.transform if self.prior is None else default_transform(self.name, self.prior)
        for what, onto in (("prior's support", natural), ("transform's range", self.transform)):
            if not np.isfinite(onto.inverse(start)):
                low, high = sorted(onto.on_host([-np.inf, np.inf]).tolist())
                raise ValueError(
                    f"The start {self.name} = {start} is outside its {what}, ({low:g}, {high:g}). "
                    "Choose a start strictly inside it, or change the prior or transform."
                )
        return float(self.transform.inverse(start))


@dataclass(frozen=True)
class Parameters:
    """Global (P) and site (M) parameters. Blocks and `pbm_covars` hold positions."""

    P: tuple[Parameter, ...]
    M: tuple[Parameter, ...]
    blocks_P: Blocks
    blocks_M: Blocks
    pbm_covars: tuple[int, ...]

    @property
    def names_P(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.P)

    @property
    def names_M(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.M)


def _parameter(name: str, prior: Any, given_transform: Any) -> Parameter:
    if not isinstance(prior, dist.Distribution):
        raise TypeError(
            f"The prior of {name!r} is {prior!r}. Give an instance from numpyro.distributions, "
            "such as LogNormal(0.0, 1.0)."
        )
    if prior.shape() != () or prior.support.is_discrete:
        raise ValueError(f"The prior of {name!r} must be a continuous distribution of one number.")
    transform = natural = default_transform(name, prior)
    if given_transform is not None:
        transform = as_transform(name, given_transform)
    normal = normal_form(name, prior)
    if normal is not None and normal[0] == transform:
        if not (math.isfinite(normal[1]) and 0 < normal[2] < math.inf):
            raise ValueError(f"The prior of {name!r} needs a finite mean and a positive sd.")
        return Parameter(name, transform, normal[1], normal[2])
    low, high = unconstrained_quantiles(name, prior, transform)
    if not np.isfinite(natural.inverse(transform.on_host([low, high]))).all():
        raise ValueError(f"The transform of {name!r} leaves its prior's support. Use the default.")
    loc, scale = (low + high) / 2, (high - low) / (2 * Z95)
    return Parameter(name, transform, loc, scale, prior, value_key(prior))


def _blocks(names: Sequence[str], cor_blocks: Sequence[Sequence[str]] | None) -> Blocks:
    """The blocks within one group, by position. A parameter in no block stands alone."""
    if cor_blocks is None:
        return (tuple(range(len(names))),) if names else ()
    given = [tuple(sorted(names.index(n) for n in b)) for b in cor_blocks if b and b[0] in names]
    alone = [(i,) for i in range(len(names)) if not any(i in block for block in given)]
    return tuple(sorted(given + alone))


def _check_blocks(cor_blocks: Any, theta_P: Mapping[str, Any], theta_M: Mapping[str, Any]) -> None:
    seen: set[str] = set()
    for block in cor_blocks or ():
        if not isinstance(block, tuple | list):
            raise TypeError('cor_blocks must be a list of name tuples, such as [("a", "b")].')
        if not (set(block) <= set(theta_P) or set(block) <= set(theta_M)):
            raise ValueError(
                f"The block {tuple(block)} must name only global parameters ({listing(theta_P)}) "
                f"or only site parameters ({listing(theta_M)}). Coupling links the two groups."
            )
        if seen & set(block) or len(set(block)) < len(block):
            raise ValueError(f"The block {tuple(block)} repeats a name. List each name once.")
        seen |= set(block)


def build_parameters(
    groups: Mapping[str, Mapping[str, Any]],
    priors: Mapping[str, Any],
    transforms: Mapping[str, Any] | None,
    cor_blocks: Sequence[Sequence[str]] | None,
    pbm_covars: Sequence[str],
) -> Parameters:
    """Check and combine `groups` (theta_P, theta_M, theta_fix) with their priors."""
    owner: dict[str, str] = {}
    for group, values in groups.items():
        for name in values:
            if name in owner:
                raise ValueError(
                    f"{name!r} is in both {owner[name]} and {group}. Keep it in one of them."
                )
            owner[name] = group
    theta_P, theta_M = groups["theta_P"], groups["theta_M"]
    if not theta_M:
        raise ValueError("theta_M is empty. Name at least one parameter that varies by site.")
    if absent := [name for name in (*theta_P, *theta_M) if name not in priors]:
        raise ValueError(
            f"There is no prior for {listing(absent)}. Add one to priors, such as "
            "hvi.lognormal_from_mode(mode, q95=...), or move the parameter to theta_fix."
        )
    if unknown := [name for name in transforms or {} if name not in owner]:
        raise ValueError(f"transforms names {listing(unknown)}; parameters are {listing(owner)}.")
    if unknown := [name for name in pbm_covars if name not in theta_P]:
        raise ValueError(
            f"pbm_covars names {listing(unknown)}. Name only global parameters (theta_P) there."
        )
    _check_blocks(cor_blocks, theta_P, theta_M)
    P, M = (
        tuple(_parameter(name, priors[name], (transforms or {}).get(name)) for name in names)
        for names in (theta_P, theta_M)
    )
    return Parameters(
        P,
        M,
        _blocks(list(theta_P), cor_blocks),
        _blocks(list(theta_M), cor_blocks),
        tuple(list(theta_P).index(name) for name in pbm_covars),
    )
