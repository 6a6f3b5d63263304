"""The features of the default `g` for one site parameter, from what the sites say of it.

Blocks join the regression in stages, each ranked by what the stages before it leave. Its priors are
then written as a few features with standard normal weights, which are fitted with all else.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from hvi._model.adaptive import Features
from hvi._population.complexity import dictionary as shapes
from hvi._population.complexity.dictionary import Block, Dictionary, n_unit_for
from hvi._population.complexity.evidence import Response
from hvi._population.complexity.shrinkage import Family, Lost, Regression, Total

# So many curved features keep a posterior. What the data inform less is held at its mean.
_CURVED = 16
_MOST_WEIGHTS = 4096  # of all parameters together, whose covariance is one dense matrix
# The shapes of the gamma priors of the families' variances. A variance is above a hundredth of its
# mean with a chance of 1/2 for the slopes, and of 1/6 for each of the five other kinds.
_SLOPES_SHAPE = 0.1
_OTHERS_SHAPE = 0.025
_UPDATES_IN_A_STAGE = 6
_LAST_UPDATES = 20
_WORTH_REFINING = 2.0  # the degrees of freedom of a surface that is drawn again from its gradients
_UNBOUNDED = 1e6  # in sds, the bounds of covariates that no site has shown yet
_TIE_BREAK = 1e-6  # where the data say nothing, the features with most prior variance are kept


class Kind(enum.IntEnum):
    """The families, in their order."""

    SLOPE = 0
    CURVE = 1
    RIPPLE = 2
    STEP = 3
    PAIR = 4
    SURFACE = 5


_SHAPES = {
    Kind.CURVE: shapes.CURVE,
    Kind.RIPPLE: shapes.RIPPLE,
    Kind.STEP: shapes.STEP,
    Kind.PAIR: shapes.PAIR,
    Kind.SURFACE: shapes.SURFACE,
}


class Sizes(NamedTuple):
    """Those of each output of the default g."""

    n_covariate: int
    n_unit: int
    n_linear: int
    n_curved: int

    @staticmethod
    def of(n_covariate: int, n_out: int) -> Sizes:
        room = max(_MOST_WEIGHTS // n_out, 1)
        n_curved = min(_CURVED, room // 2) if n_covariate else 0
        n_linear = max(min(1 + n_covariate, room - n_curved - 1), 1)
        return Sizes(n_covariate, n_unit_for(n_covariate), n_linear, n_curved)

    @property
    def n_weight(self) -> int:
        """With one for the trend beyond the fitted sites, if there are covariates."""
        return self.n_linear + self.n_curved + bool(self.n_covariate)

    def zeros(self, n_weight: int) -> Features:
        """The features of one output, without that axis."""
        return Features(
            np.zeros((self.n_unit, self.n_covariate)),
            np.zeros(self.n_unit),
            np.zeros((1 + n_weight, 1 + self.n_covariate + self.n_unit)),
            np.outer([-_UNBOUNDED, _UNBOUNDED], np.ones(self.n_covariate)),
            np.zeros(self.n_covariate),
        )


class Variances(NamedTuple):
    """Those of a parameter's mean and of its covariates' effect a priori, in its prior's."""

    mean: float
    covariates: float

    @property
    def of_slopes(self) -> Total:
        return Total(_SLOPES_SHAPE, shapes.SLOPE_SHARE * self.covariates)

    def of(self, shape: shapes.Shape) -> Total:
        return Total(_OTHERS_SHAPE, shape.share * self.covariates)


class Selection(NamedTuple):
    """The features of one output, without that axis.

    Attributes:
        weights: Those of the features, which are standard normal a priori.
        tails: The sd to add to each, for what a normal posterior lacks.
        unseen: Moves of the sites' centres that undo what the choice of features has memorised.
    """

    features: Features
    weights: Float[np.ndarray, " weight"]
    tails: Float[np.ndarray, " weight"]
    unseen: Float[np.ndarray, " site"]


def _joined(dictionary: Dictionary, sizes: Sizes, blocks: list[Block]) -> Features:
    """The blocks' features over one basis, after a feature of zeros and a constant one."""
    joined = sizes.zeros(1 + sum(block.values.shape[1] for block in blocks))
    joined.loadings[1, 0] = 1
    n_linear = 1 + sizes.n_covariate
    unit = 0
    row = 2
    for block in blocks:
        units = slice(unit, unit + len(block.offsets))
        rows = slice(row, row + block.values.shape[1])
        joined.directions[units] = block.directions
        joined.offsets[units] = block.offsets
        joined.loadings[rows, :n_linear] = block.loadings[:n_linear].T
        joined.loadings[rows, n_linear:][:, units] = block.loadings[n_linear:].T
        unit = units.stop
        row = rows.stop
    return joined._replace(bounds=dictionary.bounds)


class _Search:
    """A regression, and the blocks that have joined it.

    Attributes:
        lost: What it lost at the end, when its priors were centred.
    """

    lost: Lost

    def __init__(self, dictionary: Dictionary, response: Response, variances: Variances) -> None:
        self._dictionary = dictionary
        self._weights = response.weights
        self._pairs: list[tuple[int, int]] = []
        self.blocks: dict[Kind, list[Block]] = {kind: [] for kind in _SHAPES}
        n_site = len(response.pull)
        n_graded = len(dictionary.graded)
        counts = n_graded, n_graded, dictionary.n_step, dictionary.n_pair, 1
        slopes = Family.empty(variances.of_slopes, len(dictionary.varying), n_site, 1)
        families = [slopes.with_blocks(dictionary.slopes.values[..., None])]
        for shape, count in zip(_SHAPES.values(), counts, strict=True):
            families.append(Family.empty(variances.of(shape), count, n_site, shape.n_feature))
        self.regression = Regression(response, variances.mean, families)
        self.regression.settle(_UPDATES_IN_A_STAGE)

    def _add(self, new: dict[Kind, list[Block]], replacing: Kind | None = None) -> None:
        families = list(self.regression.families)
        if replacing is not None:
            old = families[replacing]
            families[replacing] = Family.empty(*old[:2], *old.values.shape[::2])
            self.blocks[replacing] = []
        for kind, blocks in new.items():
            if blocks:
                families[kind] = families[kind].with_blocks(np.stack([b.values for b in blocks], 1))
                self.blocks[kind] += blocks
        self.regression = self.regression.extended(families).settle(_UPDATES_IN_A_STAGE)

    def _new_pairs(self) -> list[Block]:
        ranked = self._dictionary.ranked_pairs(self._weights, self.regression.residual_pull)
        best = [pair for pair in map(tuple, ranked[: shapes.PAIR.most]) if pair not in self._pairs]
        best = best[: shapes.PAIR.most // 2]
        self._pairs += best
        return [self._dictionary.pair(pair) for pair in best]

    def _new_steps(self) -> list[Block]:
        pull = self.regression.residual_pull
        others = self.blocks[Kind.STEP]
        return self._dictionary.steps(shapes.STEP.most // 2, self._weights, pull, others)

    def _gradients(self) -> Float[np.ndarray, "site covariate"]:
        """Those of the fit in the covariates. A step's is all at a few sites, and is left out."""
        dictionary = self._dictionary
        weights = [self.regression.weights[at] for at in self.regression.positions]
        gradients = dictionary.gradients(dictionary.slopes, weights[Kind.SLOPE].ravel())
        for kind, blocks in self.blocks.items():
            if kind is not Kind.STEP:
                gradients = gradients + sum(map(dictionary.gradients, blocks, weights[kind]))
        return gradients

    def _surface(self) -> list[Block]:
        return [self._dictionary.surface(self._gradients())]

    def run(self) -> None:
        dictionary = self._dictionary
        if len(dictionary.graded):
            curves = dictionary.curves(self._weights, self.regression.residual_pull)
            self._add({Kind.CURVE: curves, Kind.STEP: self._new_steps()})
        if len(dictionary.varying):
            ripples = dictionary.ripples(self._weights, self.regression.residual_pull)
            steps = self._new_steps()
            self._add({Kind.RIPPLE: ripples, Kind.STEP: steps, Kind.PAIR: self._new_pairs()})
        if dictionary.n_pair:
            self._add({Kind.PAIR: self._new_pairs(), Kind.SURFACE: self._surface()})
            if self.regression.n_fitted(Kind.SURFACE) > _WORTH_REFINING:
                self._add({Kind.SURFACE: self._surface()}, replacing=Kind.SURFACE)
        self.regression.settle(_LAST_UPDATES)
        self.lost = self.regression.centre_priors()

    def open_slopes(self, elsewhere: Float[np.ndarray, " covariate"]) -> None:
        """Shrink a slope less where its covariate is known to matter.

        It may have a slope that differs from site to site, or one of this mean square on the other
        parameters. Those trade off with this one, and must not follow a covariate without it.
        """
        dictionary = self._dictionary
        bends = (self._gradients().var(axis=0) * dictionary.x.var(axis=0))[dictionary.varying]
        self.regression.loosen(Kind.SLOPE, bends + self.regression.informed(Kind.SLOPE) * elsewhere)


def _prior_root(regression: Regression, mean_variance: float) -> Float[np.ndarray, "weight weight"]:
    """A block diagonal root of the covariance of all weights' centred priors."""
    roots = [np.sqrt([[mean_variance]])]
    for family in regression.families:
        values, axes = np.linalg.eigh(family.prior.precision)
        roots += list(axes / np.sqrt(values[:, None]))
    return linalg.block_diag(*roots)


def selected(
    dictionary: Dictionary, responses: list[Response], variances: list[Variances], sizes: Sizes
) -> list[Selection]:
    """One for each output."""
    searches = [_Search(dictionary, *pair) for pair in zip(responses, variances, strict=True)]
    for search in searches:
        search.run()
    if len(dictionary.varying):
        regressions = [search.regression for search in searches]
        squares = np.array(
            [r.informed(Kind.SLOPE) * r.second_moments(Kind.SLOPE) for r in regressions]
        )
        for search, own in zip(searches, squares, strict=True):
            search.open_slopes((squares.sum(axis=0) - own) / max(len(searches) - 1, 1))
    pairs = zip(searches, variances, strict=True)
    return [_condensed(dictionary, search, own, sizes) for search, own in pairs]


def _condensed(
    dictionary: Dictionary, search: _Search, variances: Variances, sizes: Sizes
) -> Selection:
    """The regression that a search has ended with, in few features.

    With the weights' prior w = R z, z keeps the mean, the slopes, and the directions among
    the other blocks that the data inform best. The first feature holds the rest of z.
    """
    regression = search.regression
    root = _prior_root(regression, variances.mean)
    unweighted = regression.columns.T @ regression.columns
    gram = root.T @ (regression.gram + _TIE_BREAK * unweighted) @ root
    n_linear = 1 + len(dictionary.varying)
    linear = np.sort(np.argsort(-(np.diag(root)[:n_linear] ** 2), kind="stable")[: sizes.n_linear])
    curved = np.linalg.eigh(gram[n_linear:, n_linear:])[1][:, ::-1][:, : sizes.n_curved]
    kept = linalg.block_diag(np.eye(n_linear)[:, linear], curved)
    z = np.linalg.solve(root, regression.weights)
    fixed = root @ (z - kept @ (kept.T @ z))

    blocks = [dictionary.slopes, *(block for own in search.blocks.values() for block in own)]
    every = _joined(dictionary, sizes, blocks)
    loadings = np.column_stack([fixed, root @ kept]).T @ every.loadings[1:]
    # Rounding can flip an eigenvector, which must not change the draws of a key.
    signs = np.copysign(1, loadings[1:] @ np.arange(1.0, 1 + loadings.shape[1]))
    loadings[1:] *= signs[:, None]
    missing = 1 + sizes.n_weight - len(loadings)
    trend = regression.weights @ every.loadings[1:, 1 : 1 + sizes.n_covariate]
    features = every._replace(loadings=np.pad(loadings, ((0, missing), (0, 0))), trend=trend)
    tails = np.zeros(len(z))
    if len(dictionary.varying):
        tails[1:n_linear] = regression.tails(Kind.SLOPE) / np.abs(np.diag(root)[1:n_linear])
    reading = np.linalg.solve(root.T, kept)  # the kept z, from w
    lost = np.maximum(np.sum(reading * (search.lost.covariance @ reading), axis=0), 0)
    tails = np.sqrt((tails @ kept) ** 2 + lost)
    weights = signs * (z @ kept)
    weights, tails = (np.pad(a, (0, missing)) for a in (weights, tails))
    return Selection(features, weights, tails, -search.lost.residuals)


class PriorOfFeatures:
    """The prior of one output before any data. Of each kind of block, some stand for all.

    Attributes:
        features: Without the axis of outputs.
    """

    def __init__(self, dictionary: Dictionary, sizes: Sizes) -> None:
        rng = np.random.default_rng(0)
        residuals = np.ones(len(dictionary.x)), rng.standard_normal(len(dictionary.x))
        pairs = dictionary.ranked_pairs(*residuals)[: shapes.PAIR.most]
        anywhere = rng.standard_normal(dictionary.x.shape)
        self._n_slope = len(dictionary.varying)
        self._blocks = {
            Kind.CURVE: dictionary.curves(*residuals),
            Kind.RIPPLE: dictionary.ripples(*residuals),
            Kind.STEP: dictionary.steps(shapes.STEP.most, *residuals),
            Kind.PAIR: [dictionary.pair(pair) for pair in pairs],
            Kind.SURFACE: [dictionary.surface(anywhere)] if dictionary.n_pair else [],
        }
        blocks = [dictionary.slopes, *(block for own in self._blocks.values() for block in own)]
        self.features = _joined(dictionary, sizes, blocks)

    def draw(self, rng: np.random.Generator, variances: Variances) -> Float[np.ndarray, " weight"]:
        """The weights of those features."""
        families = [(variances.of_slopes, self._n_slope, 1)]
        for kind, shape in _SHAPES.items():
            families.append((variances.of(shape), len(self._blocks[kind]), shape.n_feature))
        each = [
            total.draw_variances(rng, count).repeat(size)
            for total, count, size in families
            if count
        ]
        return rng.normal(0, np.sqrt(np.concatenate([[variances.mean], *each])))
