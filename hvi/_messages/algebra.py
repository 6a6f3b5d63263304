"""A message, and what follows from it in closed form.

A site's message is `exp(b'u - u'A u / 2)`, over u = (the globals, the site's coordinates z). With
z ~ N(mu, Omega) integrated out, it leaves a function of v = (the globals, mu) of the same form.
Omega enters by a factor L, so it may be singular, and so may A. Sites are the last axis.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from hvi._stacks import (
    Matrices,
    Vectors,
    apply,
    cholesky,
    diagonal,
    dot,
    eye_like,
    flip,
    invert_lower,
    times,
)


class Messages(NamedTuple):
    """`precision` is A, and `shift` is b."""

    precision: Matrices
    shift: Vectors

    def at(self, sites: slice | np.ndarray) -> Messages:
        return Messages(self.precision[..., sites], self.shift[..., sites])

    def slope(self, u: Vectors) -> Vectors:
        """The gradient of the log."""
        return self.shift - apply(self.precision, u)


class Normals(NamedTuple):
    mean: Vectors
    covariance: Matrices

    def at(self, sites: slice | np.ndarray) -> Normals:
        return Normals(self.mean[..., sites], self.covariance[..., sites])


class Integrated:
    """Messages under the population, with z integrated out. `factor` broadcasts against them.

    Attributes:
        z: Where z lies in u.
        pivots: The diagonal of the Cholesky factor of I + L'A L.
        root: Its square is the covariance of z, given v.
        pulled: A times that.
    """

    def __init__(self, precision: Matrices, factor: Matrices) -> None:
        self.z, self._precision = slice(len(precision) - len(factor), None), precision
        narrowing = times(flip(factor), precision[self.z, self.z], factor)
        lower = cholesky(narrowing + eye_like(narrowing))
        self.pivots, self.root = diagonal(lower), times(factor, flip(invert_lower(lower)))
        self.pulled = times(precision[:, self.z], self.root)

    def precision(self, part: slice = slice(None)) -> Matrices:
        """That of the function of v, in some of its coordinates."""
        return self._precision[part, part] - times(self.pulled[part], flip(self.pulled[part]))

    def at(self, slope: Vectors) -> tuple[np.ndarray, Vectors]:
        """Where the message has this slope: the log of the integral over it, and the new slope."""
        along = apply(flip(self.root), slope[self.z])
        gain = 0.5 * dot(along, along) - np.log(self.pivots).sum(axis=0)
        return gain, slope - apply(self.pulled, along)

    def response(self) -> Matrices:
        """The slope in v of the mean of u."""
        response = np.repeat(eye_like(self._precision), self.root.shape[-1], -1)
        response[self.z] -= times(self.root, flip(self.pulled))
        return response

    def posterior(self, slope: Vectors, prior: Normals) -> Normals:
        """That of u, where v is normal, and the message has this slope at its mean."""
        mean, response = prior.mean.copy(), self.response()
        mean[self.z] += apply(self.root, apply(flip(self.root), slope[self.z]))
        covariance = times(response, prior.covariance, flip(response))
        covariance[self.z, self.z] += times(self.root, flip(self.root))
        return Normals(mean, covariance)


def at_least(
    precision: Float[np.ndarray, "value value"], floor: Float[np.ndarray, "value value"]
) -> Float[np.ndarray, "value value"]:
    """`precision`, raised in each direction in which it is below `floor`."""
    values, axes = linalg.eigh(precision, floor)
    back = floor @ axes
    return precision + (back * np.maximum(1 - values, 0)) @ back.T
