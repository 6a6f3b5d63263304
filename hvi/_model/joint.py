"""Arrays whose entries are tied, by their prior or by a constraint such as a sum of 1.

With `onto` a bijection onto the support of `base`, and `then` the transforms that a
`TransformedDistribution` adds to it:

    theta = then(onto(zeta)),    onto(zeta) ~ base

The density is taken before `then`, never by inverting it: in float32 two ordered entries can
round to one number, whose gap has no logarithm.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float
from numpy.typing import ArrayLike, DTypeLike
from numpyro.distributions import transforms as nt
from scipy import linalg, special

from hvi._devices.placement import host
from hvi._jax.coordinates import joined
from hvi._jax.static import Static
from hvi._model.coordinate import Coordinate, coordinate_of, first_inside
from hvi._model.entries import (
    FAR,
    Parameter,
    Seeds,
    Shape,
    Statistics,
    entry_labels,
    flat_first,
    last_axes,
)
from hvi._model.priors import TAILS, entry_priors, normal_through, unwrapped
from hvi._model.simplex import Simplex
from hvi._model.transforms import (
    Transform,
    as_transform,
    entry_transforms,
    is_entrywise,
    numpyro_transform,
    parts_of,
)
from hvi._types import Array, Coordinates, PyTree

_FLAT = dist.ImproperUniform(dist.constraints.real, (), (), validate_args=False)
_DRAWS, _LEAST_INSIDE = 1 << 16, 256  # to find a prior's quantiles
_POINTS, _LEAST_POINTS = 1 << 15, 256  # for statistics: at all sites together, and at each
_RULES = {
    Simplex: "Its entries must be positive and sum to 1: divide them by their sum.",
    nt.OrderedTransform: "Its entries must increase strictly, within any range that the prior has.",
}


@contextlib.contextmanager
def _host_float64() -> Iterator[None]:
    with (
        jax.enable_x64(),
        jax.default_device(host().devices[0]),
        jax.numpy_rank_promotion("allow"),  # NumPyro's own code mixes ranks and types
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def _parts(transform: nt.Transform) -> list[nt.Transform]:
    each = parts_of(transform)
    return [Simplex() if type(part) is nt.StickBreakingTransform else part for part in each]


def _typed(tree: PyTree, dtype: DTypeLike) -> PyTree:
    """A copy. JAX fails on a NumPy array that it has compiled in under the other 64-bit mode."""
    return jax.tree.map(
        lambda a: np.array(a, dtype) if np.asarray(a).dtype.kind == "f" else a, tree
    )


def _log_jacobian(parts: Sequence[nt.Transform], x: Array) -> tuple[Array, Any]:
    """The result of transforms in turn at one point, and their log Jacobian."""
    total: Any = 0.0
    for part in parts:
        x, before = part(x), x
        total += jnp.sum(part.log_abs_det_jacobian(before, x))
    return x, total


def _agree(a: Float[np.ndarray, "..."], b: Float[np.ndarray, "..."]) -> bool:
    """Up to the rounding of numbers that were given in float32."""
    return np.allclose(a, b, 1e-5, 1e-6 * np.abs(b).max(initial=0))


@dataclass(frozen=True)
class Joint(Parameter):
    """Its coordinates have flat priors and no transforms of their own.

    Attributes:
        maps: The parts of `onto`, and those of `then`.
        ties: The coordinates' `correlation`.
        share: How much of `base` the transform reaches. The density is divided by it.
    """

    maps: Static[tuple[list[nt.Transform], list[nt.Transform]]]
    ties: Static[Float[np.ndarray, "par par"]]
    share: float
    base: dist.Distribution = field(compare=False)

    @property
    def correlation(self) -> Float[np.ndarray, "par par"]:
        return self.ties.value

    @property
    def _whole(self) -> nt.Transform:
        return nt.ComposeTransform([part for parts in self.maps.value for part in parts])

    @property
    def free_shape(self) -> Shape:
        return tuple(self._whole.inverse_shape(self.shape))

    @property
    def meanings(self) -> list[tuple[str, Hashable]]:
        if is_entrywise(self._whole):
            each = entry_transforms(self.name, self._whole, self.shape)
            return [(k, as_transform(k, one)) for k, one in zip(self.entries, each, strict=True)]
        return [(one.name, (self.shape, Static(self._whole))) for one in self.coordinates]

    def _at_points(self, fn: Callable[[Array], PyTree], zeta: Coordinates) -> PyTree:
        """`fn` of the coordinates in their shape, over the axes that follow theirs."""
        zeta = joined(zeta)
        points = zeta.reshape(*self.free_shape, math.prod(zeta.shape[1:]))
        return jax.tree.map(
            lambda a: a.astype(zeta.dtype).reshape(a.shape[:-1] + zeta.shape[1:]),
            jax.vmap(fn, -1, -1)(points),
        )

    def combine(self, values: Sequence[Array]) -> Sequence[Array]:
        whole = _typed(self._whole, values[0].dtype)
        return list(self._at_points(lambda z: whole(z).ravel(), values))

    def with_joint_terms(
        self, terms: tuple[Any, Any], zeta: Coordinates, at: slice
    ) -> tuple[Any, Any]:
        def own(z: Array) -> tuple[Array, Array]:
            base, (onto, then) = _typed((self.base, self.maps.value), z.dtype)
            value, first = _log_jacobian(onto, z)
            second = _log_jacobian(then, value)[1]
            return second - jnp.sum(base.log_prob(value)) + math.log(self.share), -first - second

        neg_log_prior, neg_log_jacobian = self._at_points(own, zeta[at])
        return terms[0] + neg_log_prior, terms[1] + neg_log_jacobian

    def draw_prior(
        self, eps: Float[Array, "par draw site"], seeds: Seeds, dtype: str
    ) -> Sequence[Array]:
        base, onto = _typed((self.base, nt.ComposeTransform(self.maps.value[0])), dtype)

        def one(seed: Array) -> Array:
            return first_inside(
                lambda key: onto.inv(base.sample(key)), self.free_shape, dtype, seed
            ).ravel()

        return list(jax.vmap(jax.vmap(one, 1, 1), 1, 1)(seeds(0)))

    def entries_on_host(self, zeta: Coordinates) -> Sequence[np.ndarray]:
        with _host_float64():
            theta = self._whole(last_axes(zeta, self.free_shape).astype(np.float64))
        return flat_first(np.asarray(theta), self.shape)

    def pull_back(self, zeta: Coordinates, bar: Float[np.ndarray, "..."]) -> Sequence[np.ndarray]:
        with _host_float64():
            back = jax.vjp(self._whole, last_axes(zeta, self.free_shape).astype(np.float64))[1]
            return flat_first(np.asarray(back(bar.astype(np.float64))[0]), self.free_shape)

    def _free(self, theta: Float[np.ndarray, "..."]) -> list[np.ndarray]:
        with _host_float64(), np.errstate(all="ignore"):
            zeta = self._whole.inv(theta.astype(np.float64))
        return flat_first(np.asarray(zeta), self.free_shape)

    def inverse(self, entries: Float[np.ndarray, "entry ..."]) -> Sequence[np.ndarray]:
        zeta = self._free(last_axes(entries, self.shape))
        return [np.nan_to_num(z, nan=np.nan, posinf=FAR, neginf=-FAR) for z in zeta]

    def unconstrain(self, start: ArrayLike) -> Sequence[float]:
        theta, kinds = np.asarray(start, np.float64), list(map(type, parts_of(self._whole)))
        zeta = np.array(self._free(theta))
        if not (np.isfinite(zeta).all() and _agree(self.on_host(zeta), theta)):
            rules = [_RULES[kind] for kind in kinds if kind in _RULES]
            raise ValueError(
                f"The start {self.name} = {theta.tolist()} is outside its prior's support. "
                + (
                    rules[-1]
                    if rules
                    else "Choose a start strictly inside it, or change the prior."
                )
            )
        return zeta.tolist()

    def statistics(
        self,
        centre: Float[np.ndarray, "par ..."],
        covariance: Float[np.ndarray, "par par ..."],
        levels: Sequence[float] = (),
    ) -> Statistics:
        """For a normal zeta, at fixed quasi-random points."""
        from scipy.stats import qmc  # slow to import

        power = int(math.log2(max(_POINTS // centre[0].size, _LEAST_POINTS)))
        uniform = qmc.Sobol(len(centre), seed=0).random_base2(power)
        eps = special.ndtri(np.clip(uniform, 1e-12, None))
        variances, axes = np.linalg.eigh(np.nan_to_num(np.moveaxis(covariance, (0, 1), (-2, -1))))
        steps = (axes * np.sqrt(np.maximum(variances, 0))[..., None, :]) @ eps.T
        theta = np.array(self.entries_on_host(centre[..., None] + np.moveaxis(steps, -2, 0)))
        quantiles = np.moveaxis(np.quantile(theta, levels, axis=-1), 0, -1)
        return Statistics(theta.mean(axis=-1), theta.std(axis=-1), quantiles)


def _unchecked(prior: dist.Distribution) -> dist.Distribution:
    """NumPyro's check of the support would take a sum that is rounded for a density of 0."""
    prior = copy.copy(prior)
    prior._validate_args = False
    if isinstance(getattr(prior, "base_dist", None), dist.Distribution):
        prior.base_dist = _unchecked(prior.base_dist)  # type: ignore[attr-defined]
    return prior


class _Normals(NamedTuple):
    """The normal that stands for a prior on the unconstrained scale, and the `share` reached."""

    loc: Float[np.ndarray, "..."]
    scale: Float[np.ndarray, "..."]
    correlation: Float[np.ndarray, "par par"]
    share: float = 1.0


def _known_normals(name: str, base: dist.Distribution) -> _Normals | None:
    """Under the default bijection, where no draws are needed."""
    family, shape = unwrapped(base), tuple(base.shape())
    if type(family) is dist.MultivariateNormal:
        factor = np.broadcast_to(family.scale_tril, shape + shape[-1:]).reshape(-1, *shape[-1:] * 2)
        sd = np.linalg.norm(factor, axis=-1)
        rows = linalg.block_diag(*factor / sd[..., None])
        return _Normals(np.broadcast_to(family.loc, shape), sd, rows @ rows.T)
    if type(family) is dist.Dirichlet:  # the pieces take independent Beta shares of what is left
        alpha = np.broadcast_to(family.concentration, shape)
        own, rest = alpha[..., :-1], np.cumsum(alpha[..., :0:-1], axis=-1)[..., ::-1]
        low, high = (
            special.logit(special.betaincinv(a, b, TAILS[0])) for a, b in ((own, rest), (rest, own))
        )
        loc, scale = normal_through(low, -high)
        return _Normals(loc + np.log(np.arange(own.shape[-1], 0, -1)), scale, np.eye(own.size))
    if priors := entry_priors(base, shape):
        each = [coordinate_of(name, prior, nt.biject_to(prior.support)) for prior in priors]
        loc, scale = np.array([(one.loc, one.scale) for one in each]).T
        return _Normals(loc, scale, np.eye(len(each)))
    return None


def _drawn_normals(name: str, base: dist.Distribution, onto: nt.Transform) -> _Normals:
    """The same by fixed draws. A transform that covers part of the support cuts the prior off."""
    remedy = "such as TransformedDistribution(Normal(0.0, 1.0).expand([3]), OrderedTransform())."
    try:
        drawn = np.asarray(base.sample(jax.random.key(0, impl="threefry2x32"), (_DRAWS,)))
    except NotImplementedError as error:
        raise ValueError(
            f"The prior of {name!r} cannot be drawn from. Give a proper prior, {remedy}"
        ) from error
    zeta = np.asarray(onto.inv(drawn))
    inside = np.isfinite(zeta.reshape(_DRAWS, -1)).all(axis=1)
    if inside.sum() < _LEAST_INSIDE or not _agree(np.asarray(onto(zeta[inside])), drawn[inside]):
        raise ValueError(
            f"The transform of {name!r} reaches next to none of its prior. Leave it out, and give "
            f"a prior on the constrained values: a Dirichlet, or one {remedy}"
        )
    loc, scale = normal_through(*np.quantile(zeta := zeta[inside], TAILS, axis=0))
    tried = loc + scale * np.random.default_rng(0).normal(0, 1.5, (_LEAST_INSIDE, *loc.shape))
    if not np.all(base.support(onto(tried))):
        raise ValueError(f"The transform of {name!r} leaves its prior's support. Use the default.")
    bounded = np.clip((zeta - loc) / scale, -5, 5).reshape(len(zeta), -1)  # tails may be heavy
    return _Normals(loc, scale, np.atleast_2d(np.corrcoef(bounded.T)), len(zeta) / _DRAWS)


def joint_of(name: str, shape: Shape, prior: dist.Distribution, chosen: object) -> Joint:
    """For a prior that suits `shape`, and the transform that the user chose or None."""
    prior = _typed(prior, np.float64)
    chosen = _typed(chosen, np.float64) if isinstance(chosen, nt.Transform) else chosen
    base, then = prior, list[nt.Transform]()
    if chosen is None and type(inner := unwrapped(prior)) is dist.TransformedDistribution:
        base, then = inner.base_dist, _parts(nt.ComposeTransform(inner.transforms))
    with _host_float64(), np.errstate(all="ignore"):
        try:
            onto = nt.biject_to(base.support) if chosen is None else numpyro_transform(name, chosen)
            onto = nt.ComposeTransform(_parts(onto))
            whole = nt.ComposeTransform([onto, *then])
            free = tuple(whole.inverse_shape(shape))
        except (NotImplementedError, ValueError) as error:
            raise ValueError(
                f"No transform is known from the unconstrained scale to {name!r}, of shape "
                f"{shape}. Give one of that shape in transforms, or choose another prior."
            ) from error
        if not math.prod(free):
            raise ValueError(f"{name!r} has nothing left to estimate. Move it to theta_fix.")
        own = tuple(onto.forward_shape(free))
        base = _unchecked(base.expand(own[: len(own) - base.event_dim]))
        known = _known_normals(name, base) if chosen is None else None
        loc, scale, ties, share = known or _drawn_normals(name, base, onto)
    if not (np.isfinite(loc).all() and np.isfinite(scale).all() and (scale > 0).all()):
        raise ValueError(
            f"The prior of {name!r} has no finite 5% and 95% quantiles on the unconstrained scale. "
            "Check its arguments: a covariance must be positive definite, a concentration positive."
        )
    labels = [f"{name}[free {k}]" for k in range(math.prod(free))]
    rows = entry_labels(name, shape) if is_entrywise(whole) else labels, loc.flat, scale.flat
    coordinates = tuple(
        Coordinate(label, Transform("identity"), float(centre), float(sd), _FLAT)
        for label, centre, sd in zip(*rows, strict=True)
    )
    return Joint(name, shape, coordinates, Static((onto.parts, then)), Static(ties), share, base)
