"""Linear algebra in NumPy on many small matrices at once.

A matrix is the first two axes of an array, and a vector the first. Further axes broadcast. Small
matrices are worked on a row at a time, which is several times faster than LAPACK one by one.
"""

from typing import TypeAlias

import numpy as np
from jaxtyping import Float

Matrices: TypeAlias = Float[np.ndarray, "row column ..."]
Vectors: TypeAlias = Float[np.ndarray, "row ..."]
_SMALL = 6


def _last(a: Matrices) -> np.ndarray:
    return np.moveaxis(a, (0, 1), (-2, -1))


def _first(a: np.ndarray) -> Matrices:
    return np.moveaxis(a, (-2, -1), (0, 1))


def flip(a: Matrices) -> Matrices:
    """The transposes."""
    return a.swapaxes(0, 1)


def eye_like(a: Matrices) -> Matrices:
    return np.eye(len(a)).reshape(len(a), len(a), *[1] * (a.ndim - 2))


def diagonal(a: Matrices) -> Vectors:
    return np.einsum("ii...->i...", a)


def times(a: Matrices, *others: Matrices) -> Matrices:
    """The matrix product."""
    for b in others:
        if min(len(a), b.shape[1]) <= _SMALL:
            a = np.einsum("ik...,kj...->ij...", a, b)
        else:
            a = _first(np.ascontiguousarray(_last(a)) @ np.ascontiguousarray(_last(b)))
    return a


def apply(a: Matrices, x: Vectors) -> Vectors:
    return np.einsum("ik...,k...->i...", a, x)


def dot(x: Vectors, y: Vectors) -> np.ndarray:
    return np.einsum("k...,k...->...", x, y)


def outer(x: Vectors, y: Vectors) -> Matrices:
    return x[:, None] * y[None]


def cholesky(a: Matrices) -> Matrices:
    """The lower factors. A matrix that is not positive definite gives NaN, and no error."""
    factor = np.zeros(a.shape)
    with np.errstate(invalid="ignore", divide="ignore"):
        for j in range(len(a)):
            column = a[j:, j] - apply(factor[j:, :j], factor[j, :j]) if j else a[:, 0]
            factor[j:, j] = column / np.sqrt(column[0])
    return factor


def invert_lower(factor: Matrices) -> Matrices:
    inverse = np.zeros(factor.shape)
    for j in range(len(factor)):
        inverse[j, j] = 1 / factor[j, j]
        if j:
            inverse[j, :j] = -inverse[j, j] * apply(flip(inverse[:j, :j]), factor[j, :j])
    return inverse


def inverse(a: Matrices) -> Matrices:
    """Of positive definite matrices."""
    root = invert_lower(cholesky(a))
    return times(flip(root), root)


def eigen(a: Matrices) -> tuple[Vectors, Matrices]:
    """The eigenvalues of symmetric matrices, and their eigenvectors as columns."""
    if len(a) == 1:
        return a[0], np.ones(a.shape)
    values, vectors = np.linalg.eigh(_last(a))
    return np.moveaxis(values, -1, 0).copy(), _first(vectors).copy()
