"""Maps from the unconstrained scale to a parameter's own: theta = T(zeta)."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike, DTypeLike
from numpyro.distributions import transforms as nt

from hvi._jax.static import Static
from hvi._types import Array

KINDS = ("identity", "exp", "logistic")


@dataclass(frozen=True)
class Transform:
    """`theta = loc + scale * h(zeta)`, where `kind` names h.

    A NumPyro transform that is not of this form has kind "custom" and is kept in `custom`.
    """

    kind: str
    loc: float = 0.0
    scale: float = 1.0
    custom: Any = None  # a Static

    def __call__(self, zeta: Array) -> Array:
        if self.kind == "custom":
            return self.custom.value(zeta).astype(zeta.dtype)
        h = {"identity": lambda z: z, "exp": jnp.exp, "logistic": jax.nn.sigmoid}[self.kind](zeta)
        return h if (self.loc, self.scale) == (0, 1) else self.loc + self.scale * h

    def log_jacobian(self, zeta: Array) -> Array:
        """log |d theta / d zeta|."""
        if self.kind == "custom":
            return self.custom.value.log_abs_det_jacobian(zeta, self.custom.value(zeta)).astype(
                zeta.dtype
            )
        own: Array
        if self.kind == "logistic":
            own = -jax.nn.softplus(zeta) - jax.nn.softplus(-zeta)
        else:
            own = zeta if self.kind == "exp" else jnp.zeros_like(zeta)
        return own if self.scale == 1 else own + float(np.log(abs(self.scale)))

    def on_host(self, zeta: ArrayLike) -> np.ndarray:
        """T(zeta) in NumPy float64."""
        z = np.asarray(zeta, np.float64)
        if self.kind == "custom":
            with jax.enable_x64():
                return np.asarray(self.custom.value(z))
        with np.errstate(over="ignore"):
            h = z if self.kind == "identity" else np.exp(z if self.kind == "exp" else -z)
        return self.loc + self.scale * (1 / (1 + h) if self.kind == "logistic" else h)

    def slope(self, zeta: np.ndarray) -> np.ndarray:
        """d theta / d zeta in NumPy float64."""
        if self.kind == "custom":
            with jax.enable_x64():
                return np.asarray(jax.jvp(self.custom.value, (zeta,), (np.ones_like(zeta),))[1])
        h = Transform(self.kind).on_host(zeta)
        return (
            self.scale * {"identity": np.ones_like(h), "exp": h, "logistic": h - h * h}[self.kind]
        )

    def traced_inverse(self, theta: Array) -> Array:
        """zeta inside compiled code; NaN outside the transform's range."""
        if self.kind == "custom":
            return self.custom.value.inv(theta)
        h = (theta - self.loc) / self.scale
        if self.kind == "identity":
            return h
        return jnp.log(h) if self.kind == "exp" else jnp.log(h) - jnp.log1p(-h)

    def inverse(self, theta: ArrayLike) -> np.ndarray:
        """zeta in NumPy float64; not finite outside the transform's range."""
        if self.kind == "custom":
            with jax.enable_x64():
                return np.asarray(self.custom.value.inv(np.asarray(theta, np.float64)))
        h = (np.asarray(theta, np.float64) - self.loc) / self.scale
        with np.errstate(all="ignore"):
            return (
                h if self.kind == "identity" else np.log(h if self.kind == "exp" else h / (1 - h))
            )


@dataclass(frozen=True)
class Transforms:
    """One transform for each row of an array, applied to all rows at once."""

    each: tuple[Transform, ...]

    def _column(
        self, values: Sequence[object], like: Array, dtype: DTypeLike | None = None
    ) -> np.ndarray:
        return np.array(values, dtype or like.dtype).reshape(-1, *[1] * (like.ndim - 1))

    def _by_shape(
        self, apply: Callable[[Transform, Array], Array], zeta: Float[Array, "par ..."]
    ) -> Float[Array, "par ..."]:
        """Each h at its own rows. At the others it sees zeros, so that it cannot overflow."""
        shapes, result = [Transform(t.kind, custom=t.custom) for t in self.each], None
        for shape in dict.fromkeys(shapes):
            own = self._column([other == shape for other in shapes], zeta, bool)
            value = apply(shape, zeta if own.all() else jnp.where(own, zeta, 0))
            result = value if result is None else jnp.where(own, value, result)
        return zeta if result is None else result

    def __call__(self, zeta: Float[Array, "par ..."]) -> Float[Array, "par ..."]:
        h = self._by_shape(Transform.__call__, zeta)
        loc, scale = zip(*((t.loc, t.scale) for t in self.each), strict=True)
        return self._column(loc, h) + self._column(scale, h) * h

    def log_jacobian(self, zeta: Float[Array, "par ..."]) -> Float[Array, "par ..."]:
        """log |d theta / d zeta|."""
        own = self._by_shape(Transform.log_jacobian, zeta)
        return own + self._column([np.log(abs(t.scale)) for t in self.each], own)


def as_transform(name: str, transform: object) -> Transform:
    """Read a kind's name, a `Transform` or a NumPyro transform."""
    if isinstance(transform, Transform):
        return transform
    if isinstance(transform, str) and transform in KINDS:
        return Transform(transform)
    if not isinstance(transform, nt.Transform):
        raise TypeError(
            f"The transform of {name!r} is {transform!r}. Give one of {KINDS}, or an instance from "
            "numpyro.distributions.transforms."
        )
    kind, loc, scale = "identity", 0.0, 1.0
    for part in parts_of(transform):
        if type(part) is nt.AffineTransform:
            loc, scale = float(part.loc) + float(part.scale) * loc, float(part.scale) * scale
        elif type(part) in (nt.ExpTransform, nt.SigmoidTransform) and (
            (kind, loc, scale) == ("identity", 0, 1)
        ):
            kind = "exp" if type(part) is nt.ExpTransform else "logistic"
        elif type(part) is not nt.IdentityTransform:
            return Transform("custom", custom=Static(transform))
    return Transform(kind, loc, scale)


def numpyro_transform(name: str, transform: object) -> nt.Transform:
    """The reverse of `as_transform`."""
    if isinstance(transform, nt.Transform):
        return transform
    own = as_transform(name, transform)
    if own.kind == "custom":
        return own.custom.value
    h = nt.IdentityTransform, nt.ExpTransform, nt.SigmoidTransform
    return nt.ComposeTransform([h[KINDS.index(own.kind)](), nt.AffineTransform(own.loc, own.scale)])


def parts_of(transform: nt.Transform) -> list[nt.Transform]:
    """The simple transforms that it applies in turn."""
    if isinstance(transform, nt.ComposeTransform):
        return [leaf for part in transform.parts for leaf in parts_of(part)]
    if isinstance(transform, nt.IndependentTransform):
        return parts_of(transform.base_transform)
    return [transform]


def is_entrywise(transform: object) -> bool:
    """Whether it maps each entry of an array on its own, as all but some of NumPyro's do."""
    parts = parts_of(transform) if isinstance(transform, nt.Transform) else []
    return not any(part.domain.event_dim for part in parts)


def entry_transforms(name: str, transform: object, shape: tuple[int, ...]) -> list[Any]:
    """An entrywise transform for each entry of an array, with its own share of any arrays."""
    arrays = jax.tree.leaves(transform) if isinstance(transform, nt.Transform) else []
    if not any(map(np.ndim, arrays)):
        return [transform] * math.prod(shape)
    try:
        whole = jax.tree.map(lambda a: np.broadcast_to(a, shape), transform)
    except ValueError as error:
        raise ValueError(
            f"The transform of {name!r} has arrays that do not suit its shape, {shape}. Give it "
            "numbers, or arrays of that shape."
        ) from error
    return [jax.tree.map(operator.itemgetter(index), whole) for index in np.ndindex(shape)]
