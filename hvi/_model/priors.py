"""Building priors, splitting them by entry, and finding their unconstrained quantiles."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints as c
from numpyro.distributions import transforms as nt

from hvi._jax.settings import own_settings
from hvi._model.transforms import Transform, as_transform, entry_transforms, is_entrywise, parts_of
from hvi._types import Array

Z95 = 1.6448536269514722  # the standard normal's 95% quantile
TAILS = (0.05, 0.95)
_LEVELS = (TAILS[0], 0.5, TAILS[1])
_RANGES = (type(c.real), c.greater_than, c.less_than, c.interval)
# Their `base_dist` and `transforms` say all about them.
_DERIVED = (dist.TransformedDistribution, dist.FoldedDistribution)


@own_settings()
def lognormal_from_mode(mode: float, *, q95: float) -> dist.LogNormal:
    """The log-normal distribution with a given mode and 95% quantile.

    Its log sd s solves `s**2 + 1.645 * s = log(q95 / mode)`, and its log mean is
    `log(mode) + s**2`.

    Args:
        mode: The likeliest value.
        q95: The value below which 95% of the mass lies.

    Returns:
        A NumPyro distribution of one number.

    Examples:
        >>> import hvi
        >>> round(float(hvi.lognormal_from_mode(2.0, q95=6.0).scale), 4)
        0.5099
    """
    if not 0 < mode < q95 < math.inf:
        raise ValueError(f"A log-normal needs 0 < mode < q95, got mode={mode} and q95={q95}.")
    sd = (math.sqrt(Z95**2 + 4 * math.log(q95 / mode)) - Z95) / 2
    return dist.LogNormal(np.float64(math.log(mode) + sd**2), np.float64(sd), validate_args=False)


def unwrapped(prior: dist.Distribution) -> dist.Distribution:
    """Without what `expand` and `to_event` put around it."""
    while type(prior) in (dist.ExpandedDistribution, dist.Independent):
        prior = prior.base_dist  # type: ignore[attr-defined]
    return prior


def repeats_to(prior: dist.Distribution, shape: tuple[int, ...]) -> bool:
    """Whether it has that shape, or its batch can be broadcast so that it has."""
    own, n_batch = tuple(prior.shape()), len(prior.batch_shape)
    return len(own) <= len(shape) and all(
        n == wanted or (n == 1 and k < n_batch)
        for k, (n, wanted) in enumerate(zip(own, shape[len(shape) - len(own) :], strict=True))
    )


def entry_priors(
    prior: dist.Distribution, shape: tuple[int, ...]
) -> list[dist.Distribution] | None:
    """The prior of each entry of an array, or None unless they are known to be independent."""
    if not shape:
        return [prior]
    prior, count = unwrapped(prior), math.prod(shape)
    if not prior.shape():
        return [prior] * count
    if type(prior) in _DERIVED:
        whole = nt.ComposeTransform(parts_of(nt.ComposeTransform(prior.transforms)))
        if not (is_entrywise(whole) and (bases := entry_priors(prior.base_dist, shape))):
            return None
        pairs = zip(bases, entry_transforms("a prior", whole, shape), strict=True)
        return [dist.TransformedDistribution(base, own.parts) for base, own in pairs]
    arguments = [] if prior.event_shape else inspect.signature(type(prior)).parameters
    columns = {k: _by_entry(prior, k, shape) for k in arguments if k != "validate_args"}
    if not columns or not all(columns.values()):
        return None
    rows = zip(*columns.values(), strict=True)
    return [type(prior)(**dict(zip(columns, row, strict=True))) for row in rows]


def _by_entry(prior: dist.Distribution, argument: str, shape: tuple[int, ...]) -> list[Any]:
    """An argument of its constructor for each entry. Empty unless it is a number or a base."""
    if argument.startswith("base_") and hasattr(prior, "base_dist"):
        return entry_priors(prior.base_dist, shape) or []
    if argument not in prior.arg_constraints or prior.arg_constraints[argument].event_dim:
        return []
    return list(np.broadcast_to(getattr(prior, argument), shape).ravel())


def normal_through(low: Any, high: Any) -> tuple[Any, Any]:
    """The mean and sd of the normal with these 5% and 95% quantiles."""
    return (low + high) / 2, (high - low) / (2 * Z95)


def normal_form(name: str, prior: dist.Distribution) -> tuple[Transform, float, float] | None:
    """(T, mean, sd) if `prior` is that of T(zeta) for a normal zeta, as a log-normal is."""
    if type(prior) is dist.Normal:
        return Transform("identity"), float(prior.loc), float(prior.scale)
    if isinstance(prior, dist.TransformedDistribution) and type(prior.base_dist) is dist.Normal:
        if _split_at_fold(prior) is not None:  # T must be one to one
            return None
        transform = as_transform(name, nt.ComposeTransform(prior.transforms))
        return transform, float(prior.base_dist.loc), float(prior.base_dist.scale)
    return None


class _Folded(dist.Distribution):
    """That of |x|, for x from `base_dist`, which lies between `low` and `high`.

    NumPyro's own takes the density of x outside its support too, forgets the transforms that made
    x, and has no density once it is transformed itself.
    """

    pytree_data_fields = ("base_dist",)
    pytree_aux_fields = ("low", "high", "inside")

    def __init__(self, base_dist: dist.Distribution) -> None:
        self.base_dist = base_dist
        self.low, self.high = _bounds(base_dist)
        self.inside = float(default_transform("a prior", base_dist).on_host(0.0))
        super().__init__(validate_args=False)

    @property
    def support(self) -> c.Constraint:  # type: ignore[override]
        low = max(self.low, -self.high, 0.0)
        return _range(low, max(-self.low, self.high))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.abs(self.base_dist.sample(key, sample_shape))

    def log_prob(self, value: Any, intermediates: object = None) -> Array:
        both = jnp.stack([value, -value])
        possible = (self.low <= both) & (both <= self.high)
        # A NaN from outside the support would reach the gradient, though it is masked.
        log_density = self.base_dist.log_prob(jnp.where(possible, both, self.inside))
        return jax.nn.logsumexp(jnp.where(possible, log_density, -jnp.inf), axis=0)


def _range(low: float, high: float) -> c.Constraint:
    if math.isfinite(low):
        return c.interval(low, high) if math.isfinite(high) else c.greater_than(low)
    return c.less_than(high) if math.isfinite(high) else c.real


def _transformed(base: dist.Distribution, parts: list[nt.Transform]) -> dist.Distribution:
    return dist.TransformedDistribution(base, parts) if parts else base


def _split_at_fold(prior: dist.Distribution) -> tuple[dist.Distribution, list[nt.Transform]] | None:
    """The distribution of x and the parts of T, if `prior` is that of T(|x|)."""
    if not isinstance(prior, dist.TransformedDistribution):
        return None
    parts = parts_of(nt.ComposeTransform(prior.transforms))
    folds = [k for k, part in enumerate(parts) if isinstance(part, nt.AbsTransform)]
    if not folds:
        return None
    return _transformed(prior.base_dist, parts[: folds[-1]]), parts[folds[-1] + 1 :]


def mended(prior: dist.Distribution) -> dist.Distribution:
    """A prior of one number, with the density and the support that its draws have.

    NumPyro's are not always those for a fold, or for a mixture of parts with unlike bounds.
    """
    split = _split_at_fold(prior)
    with jax.enable_x64():
        if split is not None:
            return _transformed(_Folded(mended(split[0])), split[1])
        if type(prior) is dist.TransformedDistribution:
            base = mended(prior.base_dist)
            return prior if base is prior.base_dist else _transformed(base, prior.transforms)
        if type(prior) is dist.MixtureGeneral:
            components = [mended(one) for one in prior.component_distributions]
            lows, highs = zip(*map(_bounds, components), strict=True)
            support = _range(min(lows), max(highs))
            return dist.MixtureGeneral(prior.mixing_distribution, components, support=support)
    return prior


def _bounds(prior: dist.Distribution) -> tuple[float, float]:
    """The ends of a prior's support. What NumPyro declares for a derived one can be too wide."""
    low = float(getattr(prior.support, "lower_bound", -math.inf))
    high = float(getattr(prior.support, "upper_bound", math.inf))
    if type(prior) is dist.TransformedDistribution:
        ends = nt.ComposeTransform(prior.transforms)(np.array(_bounds(prior.base_dist)))
        return (low, high) if np.isnan(ends).any() else (float(ends.min()), float(ends.max()))
    if isinstance(prior, dist.ExpandedDistribution | dist.MaskedDistribution):
        return _bounds(prior.base_dist)
    return low, high


def default_transform(name: str, prior: dist.Distribution) -> Transform:
    """The transform onto the prior's support."""
    if (normal := normal_form(name, prior)) is not None:
        return normal[0]
    prior = mended(prior)
    with jax.enable_x64():
        if not isinstance(prior.support, _RANGES):
            return as_transform(name, nt.biject_to(prior.support))
        low, high = _bounds(prior)
    if math.isfinite(low):
        return Transform("logistic", low, high - low) if high < math.inf else Transform("exp", low)
    return Transform("exp", high, -1.0) if high < math.inf else Transform("identity")


def unconstrained_quantiles(
    name: str, prior: dist.Distribution, transform: Transform, levels: Sequence[float] = _LEVELS
) -> list[float]:
    """The prior's quantiles on the unconstrained scale. `levels` are a tail, 0.5 and the other."""
    quantiles = transform.inverse(_known_quantiles(prior, np.array(levels)))
    if not np.isfinite(quantiles).all():
        quantiles = _by_quadrature(prior, transform, levels)
    if not np.isfinite(quantiles).all() or quantiles[0] == quantiles[-1]:
        raise ValueError(
            f"The prior of {name!r} has no finite 5% and 95% quantiles under its transform. "
            "Give a proper prior; a wide one will do."
        )
    return sorted(quantiles.tolist())


def _known_quantiles(prior: dist.Distribution, levels: np.ndarray) -> np.ndarray:
    """Those of the common families, which NumPyro cannot all give; or else NaN."""
    if type(prior) is dist.Uniform:  # spares the second that scipy.stats takes to import
        return levels * (float(prior.high) - float(prior.low)) + float(prior.low)
    from scipy import stats

    twins = {
        dist.Normal: lambda p: stats.norm(p.loc, p.scale),
        dist.LogNormal: lambda p: stats.lognorm(p.scale, scale=math.exp(p.loc)),
        dist.Beta: lambda p: stats.beta(p.concentration1, p.concentration0),
        dist.Gamma: lambda p: stats.gamma(p.concentration, scale=1 / float(p.rate)),
        dist.StudentT: lambda p: stats.t(p.df, p.loc, p.scale),
        dist.Cauchy: lambda p: stats.cauchy(p.loc, p.scale),
        dist.HalfNormal: lambda p: stats.halfnorm(scale=p.scale),
        dist.HalfCauchy: lambda p: stats.halfcauchy(scale=p.scale),
        dist.Exponential: lambda p: stats.expon(scale=1 / float(p.rate)),
    }
    if type(prior) not in twins:
        return np.nan * levels
    return twins[type(prior)](jax.tree.map(lambda a: np.asarray(a, np.float64), prior)).ppf(levels)


def _by_quadrature(
    prior: dist.Distribution, transform: Transform, levels: Sequence[float]
) -> np.ndarray:
    """Integrate the density of zeta on a grid that closes in on its bulk."""
    quantiles = np.full(len(levels), np.nan)
    with jax.enable_x64():
        density = jax.jit(lambda z: prior.log_prob(transform(z)) + transform.log_jacobian(z))
        centre, width = 0.0, 1e-6
        for _ in range(4):
            grid = centre + width * np.sinh(np.linspace(-40, 40, 40_001))
            log_mass = np.nan_to_num(density(grid), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
            log_mass = log_mass + np.log(np.gradient(grid))
            if not np.isfinite(log_mass.max()) or log_mass.argmax() in (0, len(grid) - 1):
                return np.full(len(levels), np.nan)
            mass = np.exp(log_mass - log_mass.max())
            quantiles = np.interp(levels, (np.cumsum(mass) - mass / 2) / mass.sum(), grid)
            centre = quantiles[::2].mean()
            width = max(quantiles[-1] - quantiles[0], 1e-300)
    return quantiles
