"""The shapes that a covariate's effect may take, as blocks of features.

Each block but a slope is a sum of tanh units with independent normal weights. That is a Gaussian
process which levels off beyond the data. Its constant and linear parts are taken out, since other
blocks have those. Its leading principal components are the features, with a variance of 1 in all.

There are too many such blocks to fit them all. So each kind ranks its own by how well they match a
fit's residuals.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from hvi._population.complexity.evidence import BySite, Columns

Directions: TypeAlias = Float[np.ndarray, "unit covariate"]


class Shape(NamedTuple):
    """A kind of block.

    Attributes:
        share: Of the covariates' variance, what all blocks of this kind have a priori.
        most: How many of them a fit can hold.
    """

    share: float
    n_unit: int
    n_feature: int
    most: int


SLOPE_SHARE = 0.6
CURVE = Shape(share=0.14, n_unit=7, n_feature=5, most=12)  # of one covariate
RIPPLE = Shape(share=0.065, n_unit=14, n_feature=10, most=2)  # the same, with finer turns
STEP = Shape(share=0.065, n_unit=1, n_feature=1, most=4)  # at a threshold of one covariate
PAIR = Shape(share=0.065, n_unit=30, n_feature=14, most=4)  # a surface over two covariates
SURFACE = Shape(share=0.065, n_unit=48, n_feature=24, most=1)  # over the directions that matter

_CURVE_KNOTS = (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)  # as quantiles
_CURVE_WIDTH = 1.5  # of a unit, in distances between knots
_THRESHOLDS = 8  # of a covariate, that a study of the usual size can tell apart
_STEP_WIDTH = 0.01  # a step rises over twice this share of the sites, and at least over four
_PAIR_OFFSETS = (-2.0, -1.0, 0.0, 1.0, 2.0)  # in sds, along each of six directions
_PAIR_WIDTHS = (1.5, 1.5, 0.7, 1.5, 1.5)
_SURFACE_WIDTHS = (0.7, 1.5)  # in sds, of every other unit
_SURFACE_AXES = 3  # along which its linear part is taken out
_BULK = 0.9  # the central share of the sites that sets a covariate's unit
_FAR = 3.0  # in such units; for ranking pairs, no value counts as further out
_LEAST_LEFT = 0.01  # of its units' variance; where a line explains more, a block stays small


class Block(NamedTuple):
    """Its features are [1, x, tanh(directions x + offsets)] times `loadings`."""

    directions: Directions
    offsets: Float[np.ndarray, " unit"]
    loadings: Float[np.ndarray, "basis feature"]
    values: Float[np.ndarray, "site feature"]


def n_unit_for(n_covariate: int) -> int:
    """How many units the blocks of one fit can have."""
    n_pair = n_covariate * (n_covariate - 1) // 2
    counts = {
        CURVE: n_covariate,
        RIPPLE: n_covariate,
        STEP: n_covariate * STEP.most,
        PAIR: n_pair,
        SURFACE: n_pair,
    }
    return sum(shape.n_unit * min(count, shape.most) for shape, count in counts.items())


def _match(features: Float[np.ndarray, "... site"], weights: BySite, pull: BySite) -> np.ndarray:
    """The square of each feature's score, over its variance."""
    return (features @ pull) ** 2 / (features**2 @ weights + np.finfo(float).tiny)


class Dictionary:
    """The blocks over the covariates x of some sites.

    Attributes:
        varying: The covariates that are not constant.
        graded: Those with more than two values, in which an effect can bend.
        bounds: The lowest and the highest value of each.
        slopes: A feature for each varying covariate, which is that covariate standardised.
    """

    def __init__(self, x: Float[np.ndarray, "site covariate"]) -> None:
        self.x = x
        self._order = np.argsort(x, axis=0, kind="stable")
        self._sorted = np.take_along_axis(x, self._order, 0)
        self.bounds = self._sorted[[0, -1]]
        n_value = 1 + np.count_nonzero(np.diff(self._sorted, axis=0), axis=0)
        self.varying = np.flatnonzero(n_value > 1)
        self.graded = np.flatnonzero(n_value > 2)
        sd = np.where(n_value > 1, x.std(axis=0), 1)
        low, self._median, high = self._quantiles(np.array([1 - _BULK, 1, 1 + _BULK]) / 2)
        bulk = (high - low) / (2 * special.ndtri((1 + _BULK) / 2))
        self._unit = np.where((n_value > 2) & (bulk > 0), bulk, sd)
        loadings = np.vstack([-x.mean(axis=0) / sd, np.diag(1 / sd)])[:, self.varying]
        values = loadings[0] + x @ loadings[1:]
        self.slopes = Block(np.zeros((0, x.shape[1])), np.zeros(0), loadings, values)

    def _quantiles(self, levels: np.ndarray) -> Float[np.ndarray, "level covariate"]:
        """Rounded inwards, so that no wild value has a part in them."""
        middle = (len(self.x) - 1) / 2
        ranks = levels * (len(self.x) - 1)
        return self._sorted[np.where(ranks < middle, np.ceil(ranks), ranks).astype(int)]

    def _axes(self, covariates: Sequence[int]) -> Directions:
        return np.eye(self.x.shape[1])[list(covariates)] / self._unit

    def _block(
        self, shape: Shape, directions: Directions, offsets: np.ndarray, axes: Directions
    ) -> Block:
        """Of these units, less what is linear along `axes`."""
        units = np.tanh(self.x @ directions.T + offsets)
        line = np.column_stack([np.ones(len(units)), self.x @ axes.T])
        fitted = np.linalg.lstsq(line, units, rcond=None)[0]
        left = units - line @ fitted
        variances, components = np.linalg.eigh(left.T @ left / len(left))
        variances = variances[::-1][: shape.n_feature]
        components = components[:, ::-1][:, : shape.n_feature]
        total = max(variances.sum(), _LEAST_LEFT * units.var(axis=0).sum(), np.finfo(float).eps)
        components = components / np.sqrt(total)
        loadings = np.vstack([-fitted[:1], -axes.T @ fitted[1:], np.eye(len(offsets))]) @ components
        return Block(directions, offsets, loadings, left @ components)

    def _along(self, shape: Shape, k: int, levels: np.ndarray, width: float) -> Block:
        """With knots at quantiles of covariate k, so that a skewed one is resolved evenly."""
        knots = self._quantiles(levels)[:, k]
        if len(np.unique(knots)) < len(knots):  # few values, or many sites with the same
            distinct = np.unique(self._sorted[:, k])
            knots = np.quantile(distinct, levels)
        widths = width * np.gradient(knots)
        axis = self._axes([k])
        return self._block(shape, axis * self._unit[k] / widths[:, None], -knots / widths, axis)

    @cached_property
    def _curves(self) -> list[Block]:
        return [
            self._along(CURVE, k, np.array(_CURVE_KNOTS), _CURVE_WIDTH)
            for k in self.graded.tolist()
        ]

    @cached_property
    def _ripples(self) -> list[Block]:
        levels = (np.arange(RIPPLE.n_unit) + 0.5) / RIPPLE.n_unit
        return [self._along(RIPPLE, k, levels, 1.0) for k in self.graded.tolist()]

    @staticmethod
    def _best(blocks: list[Block], count: int, weights: BySite, pull: BySite) -> list[Block]:
        """By the match of their features, each of which counts by the square root of its size."""
        scores = [
            (_match(one.values.T, weights, pull) - 1) @ one.values.std(axis=0) for one in blocks
        ]
        return [blocks[k] for k in np.argsort(scores, kind="stable")[::-1][:count]]

    def curves(self, weights: BySite, pull: BySite) -> list[Block]:
        """The best, for residuals with these weights whose weighted values are `pull`."""
        return self._best(self._curves, CURVE.most, weights, pull)

    def ripples(self, weights: BySite, pull: BySite) -> list[Block]:
        return self._best(self._ripples, RIPPLE.most, weights, pull)

    @property
    def n_step(self) -> int:
        return _THRESHOLDS * len(self.graded)

    def steps(
        self, count: int, weights: BySite, pull: BySite, others: Sequence[Block] = ()
    ) -> list[Block]:
        """Each at the threshold of its covariate that parts the residuals best.

        None lies near one of the `others`, with which it would compete for the same effect.
        """
        order = self._order[:, self.graded]
        values = self._sorted[:, self.graded]
        below = np.cumsum(weights[order], axis=0)[:-1]
        variances = below * (1 - below / (weights.sum() + np.finfo(float).tiny))
        scores = np.cumsum(pull[order], axis=0)[:-1] ** 2 / (
            np.abs(variances) + np.finfo(float).eps
        )
        scores[np.diff(values, axis=0) == 0] = -1
        for other in others:
            (j,) = np.flatnonzero(other.directions[0, self.graded])
            at = np.searchsorted(values[:, j], -other.offsets[0] / other.directions.sum())
            scores[np.abs(np.arange(len(scores)) + 1 - at) <= len(values) / _THRESHOLDS, j] = -1
        best = scores.max(axis=0, initial=-1)
        reach = max(round(_STEP_WIDTH * len(values)), 2)
        blocks = []
        for j in np.argsort(-best, kind="stable")[: min(count, np.sum(best >= 0))]:
            at = int(scores[:, j].argmax())
            near = np.diff(values[max(at - reach + 1, 0) : at + reach + 1, j])
            width = reach * np.median(near) or np.diff(values[at : at + 2, j])[0] / 4
            axis = self._axes([self.graded[j]])
            direction = axis * self._unit[self.graded[j]] / width
            offset = -values[at : at + 2, j].mean(keepdims=True) / width
            blocks.append(self._block(STEP, direction, offset, axis))
        return blocks

    @property
    def n_pair(self) -> int:
        return len(self.varying) * (len(self.varying) - 1) // 2

    @cached_property
    def _factors(self) -> tuple[Columns, Columns]:
        """Of each varying covariate, a straight and a bent feature whose products rank pairs."""
        straight = np.clip((self.x - self._median) / self._unit, -_FAR, _FAR)[:, self.varying]
        bent = np.abs(straight) * np.isin(self.varying, self.graded)
        return straight - straight.mean(axis=0), bent - bent.mean(axis=0)

    def ranked_pairs(self, weights: BySite, pull: BySite) -> Int[np.ndarray, "pair 2"]:
        """All pairs of covariates, the best first."""

        def match(a: Columns, b: Columns) -> np.ndarray:
            return ((a.T * pull) @ b) ** 2 / ((a.T**2 * weights) @ b**2 + np.finfo(float).tiny)

        straight, bent = self._factors
        mixed = match(straight, bent)
        # Each order counts half as much as the one below, as it does in a smooth surface.
        scores = match(straight, straight) + (mixed + mixed.T) / 2 + match(bent, bent) / 4
        pairs = np.column_stack(np.triu_indices(len(scores), 1))
        return self.varying[pairs[np.argsort(-scores[*pairs.T], kind="stable")]]

    def pair(self, covariates: Sequence[int]) -> Block:
        n_direction = PAIR.n_unit // len(_PAIR_OFFSETS)
        angles = np.pi * (np.arange(n_direction) + 0.5) / n_direction
        axes = self._axes(covariates)
        directions = np.column_stack([np.cos(angles), np.sin(angles)]) @ axes
        widths = np.tile(_PAIR_WIDTHS, n_direction)
        directions = directions.repeat(len(_PAIR_OFFSETS), 0) / widths[:, None]
        offsets = np.tile(_PAIR_OFFSETS, n_direction) / widths - directions @ self._median
        return self._block(PAIR, directions, offsets, axes)

    def surface(self, gradients: Float[np.ndarray, "site covariate"]) -> Block:
        """With random directions, drawn as these gradients of a fit are distributed.

        So it resolves the few directions in which that fit varies.
        """
        scaled = (gradients * self._unit)[:, self.varying]
        sizes, axes = np.linalg.eigh(scaled.T @ scaled + np.finfo(float).tiny)
        root = (axes * np.sqrt(np.maximum(sizes / sizes[-1], 0))) @ axes.T
        own = self._axes(self.varying.tolist())
        directions = (
            np.random.default_rng(0).standard_normal((SURFACE.n_unit, len(root))) @ root @ own
        )
        levels = (np.arange(SURFACE.n_unit) + 0.5) / SURFACE.n_unit
        along = self.x @ directions.T
        low, high = np.quantile(along, special.ndtr([-1, 1]), axis=0)
        spread = np.where(high > low, (high - low) / 2, along.std(axis=0) + np.finfo(float).eps)
        widths = spread * np.resize(_SURFACE_WIDTHS, SURFACE.n_unit)
        knots = np.diag(np.quantile(along, levels, axis=0))
        leading = axes.T[::-1][:_SURFACE_AXES] @ own
        return self._block(SURFACE, directions / widths[:, None], -knots / widths, leading)

    def gradients(
        self, block: Block, weights: Float[np.ndarray, " feature"]
    ) -> Float[np.ndarray, "site covariate"]:
        """Those in x of the block's features, summed with these weights."""
        of_x, of_units = np.split(block.loadings[1:] @ weights, [self.x.shape[1]])
        units = np.tanh(self.x @ block.directions.T + block.offsets)
        return of_x + (of_units * (1 - units**2)) @ block.directions
