"""A Gaussian's named values as a covariance matrix and back, in NumPy float64."""

import numpy as np

from hvi._model.parameters import Blocks
from hvi._sites.stacks import Matrices, Vectors, cholesky, diagonal, eye_like


def correlated_pairs(blocks: Blocks) -> list[tuple[int, int]]:
    """The entries (row, column) of L that `rho` stands for, in its order."""
    return [(j, i) for block in blocks for k, j in enumerate(block) for i in block[:k]]


def _pairs(blocks: Blocks) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = np.array(correlated_pairs(blocks), int).reshape(-1, 2).T
    return rows, columns


def factor_of(log_var: Vectors, rho: Vectors, blocks: Blocks) -> Matrices:
    """L, as `families.Normal` has it."""
    rows = np.zeros((len(log_var), *np.shape(log_var)))
    rows += eye_like(rows)
    rows[_pairs(blocks)] = rho
    sd = np.exp(0.5 * np.asarray(log_var, float))
    return rows * (sd / np.linalg.norm(rows, axis=1))[:, None]


def values_of(covariance: Matrices, blocks: Blocks) -> dict[str, Vectors]:
    """`log_var` and `rho`. Correlations between blocks are left out."""
    within, (rows, columns) = np.eye(len(covariance)) * (1 + 1e-12), _pairs(blocks)
    within[rows, columns] = 1
    factor = cholesky(covariance * within.reshape(eye_like(covariance).shape))
    rho = factor[rows, columns] / diagonal(factor)[rows]
    return {"log_var": np.log(diagonal(covariance)), "rho": rho}
