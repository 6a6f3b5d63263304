"""The Gaussian over the population's unknowns, given its hyperparameters.

The sites' centres are linear in the unknowns: v = J x + Z a, where x moves the globals and the
network, and a holds the shared effects. With the sites' precisions H, the unknowns have the
precision Q = [J Z]' H [J Z] + their prior's. The first axis runs over points of hyperparameters.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import lapack

from hvi._population.design import Design, SiteMatrices
from hvi._population.terms import Blocks
from hvi._sites import stacks

Slopes: TypeAlias = Float[np.ndarray, "site coordinate column"]
Moves: TypeAlias = Float[np.ndarray, "point site coordinate column"]
Unknowns: TypeAlias = Float[np.ndarray, "point unknown column"]
_ROW_BY_ROW = 8  # up to this size, many matrices are factored faster together than by LAPACK


def whitening(matrices: Float[np.ndarray, "... size size"]) -> Float[np.ndarray, "... size size"]:
    """The inverses of the lower Cholesky factors; NaN for a matrix that has none."""
    size = matrices.shape[-1]
    if size <= _ROW_BY_ROW:
        roots = stacks.cholesky(np.moveaxis(matrices, (-2, -1), (0, 1)))
        return np.ascontiguousarray(np.moveaxis(stacks.invert_lower(roots), (0, 1), (-2, -1)))
    result = np.full(matrices.shape, np.nan)
    for index in np.ndindex(matrices.shape[:-2]):
        # LAPACK reads columns, so it gets the transpose and gives an upper factor without a copy.
        root, failed = lapack.dpotrf(matrices[index].T, lower=False)
        if not failed:
            result[index] = lapack.dtrtri(root, lower=False, overwrite_c=True)[0].T
    return result


def _log_det(whiten: np.ndarray) -> np.ndarray:
    return -2 * np.log(np.diagonal(whiten, 0, -2, -1)).sum(axis=-1)


def _gram(root: np.ndarray) -> np.ndarray:
    return root.swapaxes(-2, -1) @ root


class Prior(NamedTuple):
    """That of one effect's values: for each block, or one for all."""

    covariance: Blocks
    precision: Blocks
    log_det: Float[np.ndarray, " point"]

    @staticmethod
    def of(covariance: Blocks, n_block: int) -> Prior:
        whiten = whitening(covariance)
        return Prior(covariance, _gram(whiten), n_block * _log_det(whiten).mean(axis=1))


class System:
    """Q, factored. At a point where it is not positive definite, the results are NaN.

    Attributes:
        n_x: The size of x, with which the unknowns begin.
        log_det: That of Q.
    """

    def __init__(
        self,
        design: Design,
        by_site: SiteMatrices,
        J: Slopes,
        prior_of_x: Float[np.ndarray, "column column"],
        priors: Sequence[Prior],
    ) -> None:
        self.design = design
        self.J = J
        self.n_x = n_x = J.shape[-1]
        self._priors = priors
        self._n_dense = n_dense = n_x + design.n_dense
        self._flat = J.reshape(design.n_site * design.size, n_x)
        band = design.gram(by_site)
        columns = np.zeros((len(by_site), n_x + design.n_value, n_dense))
        columns[:, :, :n_x] = self.pull_back(by_site @ J)
        columns[:, n_x:, n_x:] = band[..., : design.n_dense]
        dense = columns[:, :n_dense]  # only its lower triangle is read
        dense[:, :n_x, :n_x] += prior_of_x
        blocks = self._by_level(band[:, design.n_dense :, design.n_dense :])
        for k, prior in enumerate(priors):
            if k == design.last:
                blocks = blocks + prior.precision
            else:
                dense[:, *self._block_indices(k)] += prior.precision
        self._whiten_blocks = whitening(blocks)
        self._cross = self._times_blocks(self._whiten_blocks, columns[:, n_dense:])
        if design.last is not None:
            dense = dense - _gram(self._cross)
        self._whiten = whitening(dense)
        self.log_det = _log_det(self._whiten) + _log_det(self._whiten_blocks).sum(axis=1)

    def _block_indices(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        part = self.design.parts[k]
        at = self.n_x + np.arange(part.start, part.stop).reshape(self.design.effects[k].shape)
        return at[:, :, None], at[:, None]

    def _by_level(self, rows: Unknowns) -> Blocks:
        n_point, n_row, n_column = rows.shape
        return rows.reshape(n_point, n_row // self.design.block, self.design.block, n_column)

    def _times_blocks(self, blocks: Blocks, rows: Unknowns) -> Unknowns:
        return (blocks @ self._by_level(rows)).reshape(len(blocks), *rows.shape[1:])

    def moves(self, unknowns: Unknowns) -> Moves:
        """J x + Z a."""
        moves = (self._flat @ unknowns[:, : self.n_x]).reshape(
            len(unknowns), *self.J.shape[:2], unknowns.shape[-1]
        )
        return moves + self.design.moves(unknowns[:, self.n_x :]) if self.design.n_value else moves

    def pull_back(self, slopes: Moves) -> Unknowns:
        """[J Z]' times `slopes`."""
        flat = slopes.reshape(len(slopes), len(self._flat), slopes.shape[-1])
        return np.concatenate([self._flat.T @ flat, self.design.pull_back(slopes)], axis=1)

    def whitened(self, slopes: Unknowns) -> Unknowns:
        """inv(R) times `slopes`, where R R' = Q."""
        eliminated = self._times_blocks(self._whiten_blocks, slopes[:, self._n_dense :])
        left = slopes[:, : self._n_dense] - self._cross.swapaxes(1, 2) @ eliminated
        return np.concatenate([self._whiten @ left, eliminated], axis=1)

    def coloured(self, noise: Unknowns) -> Unknowns:
        """inv(R') times `noise`. If that is standard normal, the result has the precision Q."""
        dense = self._whiten.swapaxes(1, 2) @ noise[:, : self._n_dense]
        left = noise[:, self._n_dense :] - self._cross @ dense
        eliminated = self._times_blocks(self._whiten_blocks.swapaxes(2, 3), left)
        return np.concatenate([dense, eliminated], axis=1)

    def solve(self, slopes: Unknowns) -> Unknowns:
        return self.coloured(self.whitened(slopes))

    @cached_property
    def _covariance(self) -> tuple[Unknowns, Blocks]:
        """The dense columns of inv(Q), and its eliminated blocks."""
        dense = _gram(self._whiten)
        follows = self._times_blocks(self._whiten_blocks.swapaxes(2, 3), self._cross)
        cross = -follows @ dense
        explained = self._by_level(cross) @ self._by_level(follows).swapaxes(2, 3)
        return np.concatenate([dense, cross], axis=1), _gram(self._whiten_blocks) - explained

    @property
    def of_x(self) -> Float[np.ndarray, "point column column"]:
        """The covariance of x."""
        return _gram(self._whiten[:, :, : self.n_x])

    @property
    def root_of_x(self) -> Float[np.ndarray, "point column column"]:
        """A factor of that. It is triangular, and NaN where there is none."""
        if not self.design.n_dense:
            return self._whiten.swapaxes(1, 2)
        return whitening(_gram(whitening(self.of_x))).swapaxes(1, 2)

    def of_blocks(self, k: int) -> Blocks:
        """The covariance within each block of effect k."""
        columns, blocks = self._covariance
        return blocks if k == self.design.last else columns[:, *self._block_indices(k)]

    def widens_at_most(self, most: float) -> Bool[np.ndarray, " point"]:
        """Whether no effect's value has more than `most` times its prior's variance."""
        within = np.isfinite(self.log_det)
        for k, prior in enumerate(self._priors):
            variances = np.diagonal(self.of_blocks(k), 0, 2, 3)
            within &= np.all(variances <= most * np.diagonal(prior.covariance, 0, 2, 3), (1, 2))
        return within

    def at_sites(self) -> SiteMatrices:
        """The covariance of each site's v."""
        n_x = self.n_x
        design = self.design
        columns, blocks = self._covariance
        n_point = len(columns)
        halved = np.concatenate([0.5 * columns[:, :n_x, :n_x], columns[:, n_x:, :n_x]], axis=1)
        half = self.moves(halved) @ self.J.swapaxes(1, 2)
        covariance = half + half.swapaxes(2, 3)
        if design.n_slot:
            band = np.zeros((n_point, design.n_value, design.n_dense + design.block))
            band[..., : design.n_dense] = columns[:, n_x:, n_x:]
            band[:, design.n_dense :, design.n_dense :] = blocks.reshape(n_point, -1, design.block)
            covariance += design.at_sites(band)
        return covariance
