"""What a site's work is handed: its log likelihood, and somewhere to do its arithmetic.

The arithmetic is in kernels: pure functions of a `Space` and of arrays, whose last axis is the
sites. They are written for NumPy and for JAX alike. Between them, the likelihood is called.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from jaxtyping import Float

from hvi._jax.arrays import namespace
from hvi._sites.settings import Space

T = TypeVar("T")
Points: TypeAlias = Float[Any, "coordinate point site"]
ByPoint: TypeAlias = Float[Any, "point site"]
BySite: TypeAlias = Float[Any, " site"]


class Evaluation(NamedTuple):
    """The log likelihood and its gradient at some points u of each site."""

    u: Points
    value: ByPoint
    gradient: Points

    def cleaned(self) -> Evaluation:
        """In float64. Where anything is not finite, the value is -inf and the gradient zero."""
        xp = namespace(*self)
        finite = xp.isfinite(self.value) & xp.isfinite(self.gradient).all(axis=0)
        value = xp.where(finite, self.value.astype(float), -xp.inf)
        gradient = xp.where(finite[None], self.gradient.astype(float), 0)
        return Evaluation(self.u.astype(float), value, gradient)


class LogLikelihood(Protocol):
    """That of some sites."""

    def __call__(self, u: Points) -> Evaluation:
        """At points near the posterior. An error of the process model is raised."""

    def explore(self, u: Points) -> Evaluation:
        """At points that may lie far from it. Where the model raises an error, the value is NaN."""


@dataclass(frozen=True)
class Backend:
    """Runs kernels in NumPy, which compiles nothing."""

    space: Space

    def padded(self, n_site: int, width: int) -> int:
        """The sites that a kernel gets, where a chunk with room for `width` has `n_site`."""
        return n_site

    def __call__(self, kernel: Callable[..., T], *arguments: object) -> T:
        return kernel(self.space, *arguments)


def chosen(values: Any, best: Any) -> Any:
    """Of an array that ends in (point, site), the point `best` of each site."""
    xp = namespace(values, best)
    index = best.reshape(*[1] * (values.ndim - 1), -1)
    return xp.take_along_axis(values, index, axis=-2)[..., 0, :]
