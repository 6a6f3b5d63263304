"""A site's factor, and what follows from it in closed form.

The factor stands for the site's likelihood. It is `exp(b'u - u'A u / 2)`, over u = (the globals,
the site's coordinates z). The population says that z ~ N(m, L L'), and v = (the globals, m) is
the site's centre. L may have fewer columns than rows, and A may be singular. Sites are the last
axis.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from hvi._jax.arrays import namespace
from hvi._sites.settings import Space
from hvi._sites.stacks import (
    Matrices,
    Vectors,
    apply,
    cholesky,
    diagonal,
    diagonal_matrix,
    dot,
    eigen,
    eye_like,
    flip,
    invert_lower,
    times,
)

_RESOLUTION = 8  # the rounding steps that a posterior's sd spans at the least
_JITTER = 1e-12  # as a share of a variance, what lets a singular covariance be factored


class Factors(NamedTuple):
    """`precision` is A, and `shift` is b."""

    precision: Matrices
    shift: Vectors

    @staticmethod
    def around(u: Vectors, slope: Vectors, precision: Matrices) -> Factors:
        """Those whose log has this slope at u."""
        return Factors(precision, slope + apply(precision, u))

    def towards(self, other: Factors, share: float) -> Factors:
        """Their weighted mean, in which `other` has this share."""
        if not share:
            return self
        return Factors(*(a + share * (b - a) for a, b in zip(self, other, strict=True)))

    def where(self, chosen: Bool[np.ndarray, " site"], others: Factors) -> Factors:
        """These at the chosen sites, and the `others` elsewhere."""
        xp = namespace(chosen)
        return Factors(*(xp.where(chosen, a, b) for a, b in zip(self, others, strict=True)))

    def slope(self, u: Vectors) -> Vectors:
        """The gradient of the log."""
        return self.shift - apply(self.precision, u)


class Normals(NamedTuple):
    mean: Vectors
    covariance: Matrices


class Scatter(NamedTuple):
    """How sites scatter around their centres: u = v + root eta, where eta is standard normal.

    Attributes:
        root: L, below zeros for the globals. It is (coordinate, effect, 1).
        whiten: Its pseudo-inverse.
    """

    root: Matrices
    whiten: Matrices

    @staticmethod
    def of(root: Matrices) -> Scatter:
        return Scatter(root, np.linalg.pinv(root[..., 0], rcond=0)[..., None])

    def neg_log_density(self, effects: Vectors) -> Any:
        """|eta|**2 / 2, where `effects` is u - v. It may have an axis of draws."""
        whiten = self.whiten if effects.ndim == 2 else self.whiten[..., None]
        eta = apply(whiten, effects)
        return 0.5 * dot(eta, eta)


class Integrated:
    """Factors with the sites' own effects integrated out, which leaves Gaussian factors in v.

    With M = I + L'A L, and s the factor's slope at v, the log of the integral is

        log factor(v) + s'L inv(M) L's / 2 - log det(M) / 2

    Attributes:
        pivots: The diagonal of M's Cholesky factor.
        root: A root of L inv(M) L', which is the covariance of u given v.
        pulled: A times that root.
    """

    def __init__(self, precision: Matrices, scatter_root: Matrices) -> None:
        self._precision = precision
        narrowing = times(flip(scatter_root), precision, scatter_root)
        lower = cholesky(narrowing + eye_like(narrowing))
        self.pivots = diagonal(lower)
        self.root = times(scatter_root, flip(invert_lower(lower)))
        self.pulled = times(precision, self.root)

    @property
    def half_log_det(self) -> Any:
        return namespace(self.pivots).log(self.pivots).sum(axis=0)

    def precision(self) -> Matrices:
        """That of the factor in v: A - A L inv(M) L'A."""
        return self._precision - times(self.pulled, flip(self.pulled))

    def at(self, slope: Vectors) -> tuple[Any, Vectors]:
        """Where the factor has this slope: what integrating adds to its log, and the new slope."""
        along = apply(flip(self.root), slope)
        gain = 0.5 * dot(along, along) - self.half_log_det
        return gain, slope - apply(self.pulled, along)

    def effects(self, slope: Vectors) -> Vectors:
        """The mean of u - v, where the factor has this slope at v."""
        return apply(self.root, apply(flip(self.root), slope))

    def response(self) -> Matrices:
        """The slope in v of the mean of u."""
        return eye_like(self._precision) - times(self.root, flip(self.pulled))

    def posterior(self, slope: Vectors, centres: Normals) -> Normals:
        """That of u, where v is normal and the factor has this slope at its mean."""
        response = self.response()
        covariance = times(response, centres.covariance, flip(response))
        covariance = covariance + times(self.root, flip(self.root))
        return Normals(centres.mean + self.effects(slope), covariance)


def _with_shared_first(
    space: Space, operation: Callable[[Matrices], Matrices], matrices: Matrices
) -> Matrices:
    """The operation's result where the shared coordinates stand first, in the original order."""
    order = np.argsort(space.has_effect, kind="stable")
    back = np.argsort(order)
    return operation(matrices[np.ix_(order, order)])[np.ix_(back, back)]


def frame_of(space: Space, normals: Normals) -> Matrices:
    """The Cholesky factors, none narrower than the likelihood's numbers can tell.

    The shared coordinates are factored first. So a step along one of a site's own axes moves only
    its own effects, and a step along a shared one takes the site along.
    """
    rounding = _RESOLUTION * float(np.finfo(space.dtype).eps) * normals.mean
    least = rounding**2 + _JITTER * diagonal(normals.covariance)
    least = least + (_JITTER * np.array(space.scale)[:, None]) ** 2
    return _with_shared_first(space, cholesky, normals.covariance + diagonal_matrix(least))


def inverse_frame(space: Space, frame: Matrices) -> Matrices:
    return _with_shared_first(space, invert_lower, frame)


def floored(
    factors: Factors, centre: Vectors, precision: Matrices, root: np.ndarray, least: float
) -> Factors:
    """NumPy factors, raised until no eigenvalue of root' precision root is below `least`.

    `precision` is their own, or what is left of it with the sites' effects integrated out. The
    slope at `centre` is kept, since that is where it was measured.
    """
    if not root.size:
        return factors
    relative = times(root.T[..., None], precision, root[..., None])
    pivots = diagonal(cholesky(relative - least * eye_like(relative)))
    low = np.flatnonzero(np.isnan(pivots[-1]))
    if not len(low):
        return factors
    values, axes = eigen(relative[..., low])
    back = times(np.linalg.pinv(root, rcond=0).T[..., None], axes)
    added = times(back * np.maximum(least - values, 0)[None], flip(back))
    precision = factors.precision.copy()
    shift = factors.shift.copy()
    precision[..., low] += added
    shift[:, low] += apply(added, centre[:, low])
    return Factors(precision, shift)
