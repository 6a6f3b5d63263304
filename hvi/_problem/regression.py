"""The network as a function of one flat vector, beta: the globals, and then all its weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import linalg

from hvi._data.batch import padded, parts, site_sample
from hvi._devices.placement import Place, fetch
from hvi._guide.site_effects import laplace
from hvi._guide.site_effects.weights import NetworkWeights
from hvi._guide.state import Values
from hvi._jax.arrays import full_precision
from hvi._jax.programs import program
from hvi._jax.random import seed_of
from hvi._model.densities import neg_log_prior
from hvi._population.complexity.adaptation import Complexity, Fixed
from hvi._population.complexity.folds import ChosenByFolds
from hvi._population.covariates import Beta
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem, fitted_of
from hvi._sites.stacks import Vectors
from hvi._types import Array, PyTree, Scalar

Covariates: TypeAlias = Float[np.ndarray, "covariate site"]
_STEP = 0.1  # in a covariate's sds, each way, of the differences that give its slope
_MOST_SLOPES = 1 << 26  # numbers in the Jacobian at the ends of those steps
_COLLAPSED = 0.1  # in prior variances; one path through a network takes more than 1
_FEW_WEIGHTS = 0.05  # for each site and parameter; a network can memorise no larger a share
_REDRAWN = 1  # joins the key of the first weights, so that those drawn from it differ
_AFFINE = 1e-3  # the relative bend of a network in its weights that is only rounding
_SITES_AT_ONCE, _SLOPES_AT_ONCE, _MOST_OPERATIONS = 1 << 16, 1 << 22, 2e10


@program(2)
def _pulled_back(
    model: Model, place: Place, values: Values, xM: Array, slope: Array, share: Scalar
) -> tuple[tuple[Array, Scalar], PyTree]:
    """g and a `share` of the weight penalty; and the gradient of that plus `slope` times g."""

    def of(mu_P: Array, weights: PyTree) -> tuple[Array, Scalar]:
        penalty = model.weight_penalty or (lambda g: jnp.zeros(()))
        with full_precision():
            own = jnp.asarray(penalty(model.network.penalised(weights, values.frozen)), model.dtype)
        return model.guide.means(Values(weights, values.frozen, {"mu_P": mu_P}), xM), share * own

    results, pull_back = jax.vjp(of, values.mu_P, values.weights)
    by_global, by_weight = pull_back((slope, jnp.ones((), model.dtype)))
    return results, (by_global, place.pin(by_weight, model.guide.axes(values).weights))


@program(2)
def _slopes(model: Model, index: tuple[int, ...], values: Values, xM: Array) -> Array:
    """The Jacobian of g, (site, par, value), in the globals and the weights at `index`."""
    guide = model.guide
    by_global = jnp.zeros((xM.shape[1], len(model.pars.M), len(model.pars.P)), model.dtype)
    if model.pars.pbm_covars:
        at = jax.jacfwd(lambda mu_P: guide.means(values._replace(q={"mu_P": mu_P}), xM).T)
        by_global = at(values.mu_P)
    by_weight = [laplace.jacobians(guide, index, values, xM)] if index else []
    return jnp.concatenate([by_global, *by_weight], axis=2)


def _levels_of(prob: HybridProblem) -> list[tuple[list[int], Float[np.ndarray, "level level"]]]:
    """For each category, its columns, and what the network reads there at each level."""
    schema = prob.schema
    state = prob.state
    assert state.x_mean is not None and state.x_sd is not None
    each = []
    for name, levels in schema.categories.items():
        at = [(schema.covariates or ()).index(f"{name}={level}") for level in levels]
        each.append((at, (np.eye(len(at)) - state.x_mean[at]) / state.x_sd[at]))
    return each


class Regressor:
    """Runs a problem's network at all its sites, at `place`. Without data, at their mean.

    The sites stand in `order`, if that is given.

    Attributes:
        index: The arrays of weights that get a distribution, by their position in pytree order.
        uncertain: Where those and the globals lie in beta.
        precision: The prior precision of each weight.
        sample: The sites from which curvatures are taken.
        start: The problem's own beta.
        xM: The covariates, as the network reads them.
        in_output_layer: The values of beta whose arrays have an axis for the site parameters.
        form: The factor by which the matrices' prior precision exceeds the stated one.
    """

    def __init__(self, prob: HybridProblem, place: Place, order: np.ndarray | None = None) -> None:
        latent = prob.model.guide.find(NetworkWeights)
        assert latent is not None
        self._model, self._place = prob.model, place
        self._axes = prob.model.guide.axes(Values(prob.built.weights, None, {}))
        self._frozen_on_host = prob.built.frozen
        arrays, self._structure = jax.tree.flatten(prob.built.weights)
        self.n_global = len(prob.model.pars.P)
        self._shapes = [(self.n_global,), *(a.shape for a in arrays)]
        self.sizes = [a.size for a in arrays]
        self._ends = np.cumsum([self.n_global, *self.sizes])
        self.index = laplace.uncertain_arrays(len(prob.model.pars.M), arrays)
        own = (np.arange(self._ends[k], self._ends[k + 1]) for k in self.index)
        self.uncertain = np.concatenate([np.arange(self.n_global), *own])
        each = laplace.weight_precisions(prob.model.guide, arrays, latent.prior_sd)
        self.precision = np.repeat(each, self.sizes)
        self._in_matrix = np.repeat([a.ndim > 1 for a in arrays], self.sizes)
        is_last = [len(prob.model.pars.M) in a.shape for a in arrays]
        self.in_output_layer = np.repeat([False, *is_last], [self.n_global, *self.sizes])
        self.form: PyTree = np.array(1.0)
        self._latest: Regressor | None = None
        self._seed = [*np.asarray(seed_of(prob.init_key)).tolist(), _REDRAWN]
        self._levels = _levels_of(prob)
        self.xM = np.zeros((prob.schema.n_covariate, 1), prob.model.dtype)
        if prob.train_data is not None:
            chunks = fitted_of(prob).chunks(np.arange(prob.n_site), _SITES_AT_ONCE)
            self.xM = np.concatenate([batch.xM[:, :count] for count, batch in chunks], axis=1)
            if order is not None:
                self.xM = self.xM[:, order]
        self.n_site = self.xM.shape[1]
        self._standardised = prob.standardize
        self._width = -(-self.n_site // -(-self.n_site // _SITES_AT_ONCE))
        self.start = self.joined(prob.state.q["mu_P"], prob.built.weights)
        operations = len(prob.model.pars.M) * len(self.uncertain) ** 2 + 1
        self.sample = site_sample(self.n_site, max(int(_MOST_OPERATIONS / operations), 512))

    def with_form(self, form: PyTree) -> Regressor:
        """The latest is kept, since it serves many steps."""
        if form is self.form:
            return self
        if self._latest is None or form is not self._latest.form:
            self._latest = None
            self._latest = self._formed(form)
        return self._latest

    def _formed(self, form: PyTree) -> Regressor:
        other = copy.copy(self)
        other.form = form
        other.precision = self.precision * np.where(self._in_matrix, form / self.form, 1)
        vars(other).pop("anchor", None)
        return other

    def redrawn(self, beta: Beta) -> Beta:
        """With one fixed draw from the stated prior for each matrix, and other weights of zero."""
        drawn = np.random.default_rng(self._seed).normal(0, np.sqrt(self.form / self.precision))
        return np.concatenate([beta[: self.n_global], drawn * self._in_matrix])

    def _is_affine(self) -> bool:
        """Whether g is a straight line in its weights, on the way from its own to random ones."""
        end = self.redrawn(self.start)
        first, middle, last = (self.centres(at)[0] for at in np.linspace(self.start, end, 3))
        return np.abs(first + last - 2 * middle).max() <= _AFFINE * np.abs(last - first).max()

    def complexity(self) -> Complexity:
        """Folds, for a network that could memorise the sites unnoticed."""
        if len(self.precision) <= _FEW_WEIGHTS * self.n_site * len(self._model.pars.M):
            return Fixed()
        is_exact = len(self.uncertain) == len(self.start) and self._is_affine()
        return Fixed() if is_exact else ChosenByFolds(self.n_site)

    def put_in(self, prob: HybridProblem, beta: Beta) -> HybridProblem:
        """`prob` with this network, at these weights."""
        return prob.with_values(self.split(beta)[1], prob.state)

    @cached_property
    def _frozen(self) -> PyTree:
        return self._place.put(self._frozen_on_host, self._axes.frozen)

    @cached_property
    def _chunks(self) -> list[tuple[slice, Array]]:
        return self._chunked(self.xM)

    @cached_property
    def anchor(self) -> Float[np.ndarray, " weight"]:
        """One fixed draw from the prior for the hidden layers, and zero for all other weights.

        A network whose weights are all zero has no slope in any layer. That is always a mode, and
        one at which the Laplace approximation is certain that no covariate matters. A fit that
        falls into it pulls the weights here instead (Pearce, Leibfried and Brintrup 2020).
        """
        rng, n, shapes = np.random.default_rng(0), self.n_global, self._shapes[1:]
        matrices = [k for k, shape in enumerate(shapes) if len(shape) > 1]
        if len(matrices) < 2:
            return np.zeros(len(self.precision))
        n_par = len(self._model.pars.M)
        output = max(matrices, key=lambda k: (n_par in shapes[k], k))
        slope = self.pull_back(0 * self.start, rng.standard_normal((n + n_par, self.n_site)))
        flat = [not a.any() for a in np.split(slope, self._ends[:-1])[1:]]
        hidden = [k in matrices and k != output and flat[k] for k in range(len(shapes))]
        return np.repeat(hidden, self.sizes) * rng.normal(0, self.precision**-0.5)

    def has_collapsed(self, beta: Beta) -> bool:
        sizes = (self.precision * beta[self.n_global :] ** 2)[self.anchor != 0]
        return len(sizes) > 0 and sizes.sum() < _COLLAPSED

    def is_anchored(self, beta: Beta) -> bool:
        """Whether fitted weights lie nearer to the `anchor` than to zero."""
        return bool(
            np.sum(self.precision * self.anchor * (2 * beta[self.n_global :] - self.anchor)) > 0
        )

    def _chunked(self, xM: Covariates) -> list[tuple[slice, Array]]:
        return [
            (part, self._place.put(xM[:, part][:, padded(part.stop - part.start, self._width)]))
            for part in parts(xM.shape[1], self._width)
        ]

    def joined(self, mu_P: Array, weights: PyTree) -> Beta:
        return np.concatenate([np.ravel(a) for a in jax.tree.leaves((mu_P, weights))], dtype=float)

    def split(self, beta: Beta) -> tuple[np.ndarray, PyTree]:
        """The globals and the weights, in the problem's dtype."""
        pieces = np.split(beta.astype(self._model.dtype), self._ends[:-1])
        mu_P, *arrays = (a.reshape(shape) for a, shape in zip(pieces, self._shapes, strict=True))
        return mu_P, jax.tree.unflatten(self._structure, arrays)

    def _values(self, beta: Beta) -> Values:
        mu_P, weights = self.split(beta)
        return Values(self._place.passed(weights, self._axes.weights), self._frozen, {"mu_P": mu_P})

    def _run(
        self, beta: Beta, slope: Vectors | None, chunks: list[tuple[slice, Array]]
    ) -> Iterator[PyTree]:
        values, dtype = self._values(beta), self._model.dtype
        for part, xM in chunks:
            own = np.zeros((len(self._model.pars.M), self._width), dtype)
            if slope is not None:
                own[:, : part.stop - part.start] = slope[:, part]
            share = np.array(part.start == 0, dtype)
            yield _pulled_back(self._model, self._place, values, xM, own, share)[slope is not None]

    def _means(self, betas: list[Beta], xM: Covariates) -> Iterator[tuple[Vectors, float]]:
        """For each beta, g at these covariates and the weight penalty."""
        chunks = self._chunks if xM is self.xM else self._chunked(xM)
        for beta in betas:
            means, penalties = zip(*self._run(beta, None, chunks), strict=True)
            yield np.hstack(means)[:, : xM.shape[1]], float(penalties[0])

    def centres(self, beta: Beta) -> tuple[Vectors, float]:
        """v at each site: the globals and g. And the weight penalty."""
        ((means, penalty),) = self._means([beta], self.xM)
        return np.vstack([np.repeat(beta[: self.n_global, None], self.n_site, 1), means]), penalty

    def _pulled_back(self, beta: Beta, slope: Vectors) -> Beta:
        each = self._run(beta, slope, self._chunks)
        return np.sum([self.joined(*fetch(a)) for a in each], axis=0)

    def pull_back(self, beta: Beta, slope: Vectors) -> Beta:
        """The gradient in beta of the weight penalty, and of what has this slope in v."""
        gradient = self._pulled_back(beta, slope[self.n_global :])
        gradient[: self.n_global] += slope[: self.n_global].sum(axis=1)
        return gradient

    def neg_log_prior(
        self,
        beta: Float[np.ndarray, "value point"],
        at: np.ndarray | None = None,
        anchored: bool = False,
    ) -> tuple[Float[np.ndarray, " point"], Float[np.ndarray, "value point"]]:
        """With its gradient, for all of beta or its values `at` the globals and some weights."""
        of_globals, weights = np.split(beta, [self.n_global])
        total, slope = neg_log_prior(self._model.programs, self._model.pars.P, of_globals)
        own = slice(None) if at is None else at[self.n_global :] - self.n_global
        weights = weights - anchored * self.anchor[own, None]
        pull = self.precision[own, None] * weights
        return total + 0.5 * np.sum(pull * weights, axis=0), np.concatenate([slope, pull])

    @property
    def _slopes_width(self) -> int:
        most = _SLOPES_AT_ONCE // (len(self._model.pars.M) * len(self.uncertain) + 1)
        return int(np.clip(most, 1, len(self.sample)))

    def _jacobians(
        self, beta: Beta, chunks: list[np.ndarray], xM: Covariates
    ) -> Iterator[Float[np.ndarray, "site par value"]]:
        values = self._values(beta)
        for at in chunks:
            some = self._place.put(xM[:, at[padded(len(at), self._slopes_width)]])
            yield np.asarray(_slopes(self._model, self.index, values, some), float)[: len(at)]

    def slopes(
        self, beta: Beta, sites: np.ndarray, xM: Covariates | None = None
    ) -> Iterator[tuple[np.ndarray, Float[np.ndarray, "site coordinate value"]]]:
        """Chunks of `sites`, each with the Jacobian of v in the `uncertain` values."""
        chunks = [sites[part] for part in parts(len(sites), self._slopes_width)]
        each = self._jacobians(beta, chunks, self.xM if xM is None else xM)
        shared = np.eye(self.n_global, len(self.uncertain))
        for at, own in zip(chunks, each, strict=True):
            yield at, np.concatenate([np.broadcast_to(shared, (len(at), *shared.shape)), own], 1)

    def moves(
        self, beta: Beta, directions: Float[np.ndarray, "value column"]
    ) -> Float[np.ndarray, "site coordinate column"]:
        """The slope of v at every site, along these directions of the `uncertain` values."""
        n = self.n_global
        moves = np.zeros((self.n_site, n + len(self._model.pars.M), directions.shape[1]))
        moves[:, :n] = directions[:n]
        if self._model.pars.pbm_covars or directions[n:].any():
            for at, slopes in self.slopes(beta, np.arange(self.n_site)):
                moves[at] = np.tensordot(slopes, directions, 1)
        return moves

    def _design(self, most: int) -> tuple[Covariates, Float[np.ndarray, "line point"]]:
        """Covariates, and the sums of g at them that give its mean and then its slopes."""
        size = len(self.xM)
        sites = self.xM[:, site_sample(self.n_site, int(np.clip(most // (2 * size + 1), 32, 512)))]
        mean, sd = np.zeros((size, 1)), np.ones(size)
        if not self._standardised:
            mean, sd = self.xM.mean(axis=1, keepdims=True), self.xM.std(axis=1)
        ends = np.stack([sites + sign * _STEP * np.diag(sd)[..., None] for sign in (1, -1)], 1)
        lengths = np.full(size, 2 * _STEP)
        for at, levels in self._levels:
            ends[at] = sites
            ends[np.ix_(at, [0], at)] = levels[:, None, :, None]
            ends[np.ix_(at, [1], at)] = levels[0, :, None]
            lengths[at] = 1
        difference = np.repeat([1, -1], sites.shape[1]) / sites.shape[1]
        sums = linalg.block_diag(1, *(difference / length for length in lengths))
        moved = (end for pair in ends for end in pair)
        return np.hstack([mean, *moved]).astype(self._model.dtype), sums

    def lines(
        self, beta: Beta, shift: Float[np.ndarray, "value draw"], linearised: bool
    ) -> Float[np.ndarray, "line par draw"]:
        """g at the mean covariates, and then its mean slope per sd of each, at draws of beta.

        A level of a category has its mean difference from the first level in place of a slope.
        `shift` moves the `uncertain` values if g is `linearised` in them, and else those or all.
        """
        n_par, size = len(self._model.pars.M), len(self.uncertain)
        xM, sums = self._design(_MOST_SLOPES // (n_par * size + 1) if linearised else 0)

        def at(betas: list[Beta]) -> np.ndarray:
            return np.stack([sums @ means.T for means, _ in self._means(betas, xM)], axis=-1)

        if not linearised:
            where = self.uncertain if len(shift) == size else np.arange(len(beta))
            return at([beta + np.bincount(where, one, len(beta)) for one in shift.T])
        slopes = sum(
            np.tensordot(sums[:, points], jacobian[:, self.n_global :], 1)
            for points, jacobian in self.slopes(beta, np.arange(xM.shape[1]), xM)
        )
        return at([beta]) + np.matmul(slopes, shift)
