"""Linear algebra on many small matrices at once, in NumPy or in compiled code.

A matrix is the first two axes of an array, and a vector the first. Further axes broadcast. Small
matrices are worked on a row at a time, which is several times faster than LAPACK one by one.
"""

from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from hvi._jax.arrays import namespace

# `Any` stands for a NumPy array or a traced one.
Matrices: TypeAlias = Float[Any, "row column ..."]
Vectors: TypeAlias = Float[Any, "row ..."]
_SMALL = 6  # beyond so many rows, a matrix product is quicker through BLAS


def _matrix_last(a: Matrices) -> Any:
    return namespace(a).moveaxis(a, (0, 1), (-2, -1))


def _matrix_first(a: Any) -> Matrices:
    return namespace(a).moveaxis(a, (-2, -1), (0, 1))


def assigned(a: Any, index: Any, values: Any) -> Any:
    """`a` with `values` at `index`. A NumPy array is changed in place."""
    if namespace(a, values) is np:
        a[index] = values
        return a
    return namespace(a, values).asarray(a).at[index].set(values)


def flip(a: Matrices) -> Matrices:
    """The transposes."""
    return a.swapaxes(0, 1)


def eye_like(a: Matrices) -> Matrices:
    return np.eye(len(a)).reshape(len(a), len(a), *[1] * (a.ndim - 2))


def diagonal(a: Matrices) -> Vectors:
    if namespace(a) is np:
        return np.einsum("ii...->i...", a)
    return (a * eye_like(a)).sum(axis=1)


def diagonal_matrix(x: Vectors) -> Matrices:
    return x[None] * eye_like(x[:, None])


def _product(a: Matrices, b: Matrices) -> Matrices:
    small = min(len(a), b.shape[1]) <= _SMALL
    if namespace(a, b) is not np:
        if small:  # this form fuses with its neighbours
            return (a[:, :, None] * b[None]).sum(axis=1)
        return _matrix_first(_matrix_last(a) @ _matrix_last(b))
    if small:
        return np.einsum("ik...,kj...->ij...", a, b)
    left = np.ascontiguousarray(_matrix_last(a))
    right = np.ascontiguousarray(_matrix_last(b))
    return _matrix_first(left @ right)


def times(a: Matrices, *others: Matrices) -> Matrices:
    """The matrix product."""
    for b in others:
        a = _product(a, b)
    return a


def apply(a: Matrices, x: Vectors) -> Vectors:
    return _product(a, x[:, None])[:, 0]


def dot(x: Vectors, y: Vectors) -> Any:
    if namespace(x, y) is np:
        return np.einsum("k...,k...->...", x, y)
    return (x * y).sum(axis=0)


def outer(x: Vectors, y: Vectors) -> Matrices:
    return x[:, None] * y[None]


def cholesky(a: Matrices) -> Matrices:
    """The lower factors. A matrix that is not positive definite gives NaN, and no error."""
    xp = namespace(a)
    if xp is not np and len(a) > _SMALL:
        return _matrix_first(xp.linalg.cholesky(_matrix_last(a)))
    factor = xp.zeros(a.shape)
    with np.errstate(invalid="ignore", divide="ignore"):
        for j in range(len(a)):
            column = a[j:, j]
            if j:
                column = column - apply(factor[j:, :j], factor[j, :j])
            factor = assigned(factor, np.s_[j:, j], column / xp.sqrt(column[:1]))
    return factor


def invert_lower(factor: Matrices) -> Matrices:
    """The inverses of lower triangular matrices."""
    xp = namespace(factor)
    if xp is not np and len(factor) > _SMALL:
        return _matrix_first(xp.linalg.inv(_matrix_last(factor)))
    inverse = xp.zeros(factor.shape)
    for j in range(len(factor)):
        pivot = 1 / factor[j, j]
        inverse = assigned(inverse, np.s_[j, j], pivot)
        if j:
            row = -pivot[None] * apply(flip(inverse[:j, :j]), factor[j, :j])
            inverse = assigned(inverse, np.s_[j, :j], row)
    return inverse


def inverse(a: Matrices) -> Matrices:
    """Of positive definite matrices."""
    root = invert_lower(cholesky(a))
    return times(flip(root), root)


def eigen(a: Matrices) -> tuple[Vectors, Matrices]:
    """The eigenvalues of symmetric matrices, and their eigenvectors as columns.

    A matrix that is not finite counts as zero, where LAPACK would raise an error.
    """
    xp = namespace(a)
    a = xp.where(xp.isfinite(a).all(axis=(0, 1), keepdims=True), a, 0)
    if len(a) == 1:
        return a[0], xp.ones(a.shape)
    values, vectors = xp.linalg.eigh(_matrix_last(a))
    return xp.moveaxis(values, -1, 0).copy(), _matrix_first(vectors).copy()


def symmetrised(a: Matrices, noise: Vectors) -> Matrices:
    """The symmetric matrix that `a` estimates, where each row's errors have the variance `noise`.

    Each entry is estimated twice, and the two are weighted by their precision:

        s_jk = (noise_k a_jk + noise_j a_kj) / (noise_j + noise_k)
    """
    noise = noise + np.finfo(float).tiny
    weighted = a * (noise[None] / (noise[None] + noise[:, None]))
    return weighted + flip(weighted)
