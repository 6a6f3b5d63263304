"""Cross-validation: a fit from scratch for each fold, scored on the sites that it never saw."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from hvi._analysis.pairing import on_host
from hvi._analysis.scores import Scores, predict_observations, score_prediction, score_table
from hvi._analysis.summary import require_level
from hvi._analysis.tables import Table, as_html, as_text
from hvi._data.arrays import streams_of
from hvi._data.site_data import SiteData
from hvi._data.splits import k_fold
from hvi._devices.memory import host_memory
from hvi._devices.movers import GDevs
from hvi._devices.placement import require_room
from hvi._devices.threads import deferred_interrupt
from hvi._errors import ConvergenceWarning, listing, require_count, warn
from hvi._fit.solve import solve
from hvi._fit.solvers import HybridPointSolver, HybridPosteriorSolver, Solver
from hvi._guide.state import State
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._problem.problem import HybridProblem, rebuilt
from hvi._problem.results import Fit, Prediction, problem_of
from hvi._types import Key

_SOLVE_OPTIONS = ("epochs", "callback", "progress", "patience")


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """The result of `cross_validate`, on the host.

    Attributes:
        pooled: The scores of all held-out observations together.
        folds: The scores of each fold's held-out sites.
        prediction: Each site as predicted by the fit that did not see it, in the order of the
            training data. Its `theta_P` has a further axis, "fold".
        fold: The fold in which each site was held out, (site,).
        fits: Each fold's fit.
        unfinished: The folds that Ctrl-C cut off. All of the above leave them and their sites out.
    """

    pooled: Scores
    folds: tuple[Scores, ...]
    prediction: Prediction
    fold: LabelledArray
    fits: tuple[Fit, ...]
    unfinished: tuple[int, ...] = field(default=(), kw_only=True)

    def _page(self) -> tuple[str, list[Table], list[str]]:
        labelled = {f"fold {k}": s for k, s in enumerate(self.folds)} | {"pooled": self.pooled}
        tables = [
            score_table(f"Stream {name!r}", [(label, s[name]) for label, s in labelled.items()])
            for name in self.pooled
        ]
        heading = (
            f"Cross-validation of {self.fold.shape[0]:,} sites, with "
            f"{100 * self.pooled.level:.6g}% intervals"
        )
        early = [k for k, fit in enumerate(self.fits) if not fit.info.converged]
        notes = [f"The fit(s) of fold {listing(early)} have not converged."] if early else []
        notes += [_left_out(self.unfinished)] if self.unfinished else []
        return heading, tables, notes + self.pooled.notes()

    def __repr__(self) -> str:
        return as_text(*self._page())

    def _repr_html_(self) -> str:
        return as_html(*self._page())


def _left_out(unfinished: tuple[int, ...]) -> str:
    return (
        f"The cross-validation was interrupted before the end of fold {listing(unfinished)}. The "
        "scores are those of the finished folds' sites alone."
    )


class _Fold(NamedTuple):
    """A finished fold."""

    site_ids: np.ndarray
    fit: Fit
    prediction: Prediction
    scores: Scores


def _afresh(prob: HybridProblem, train: SiteData) -> HybridProblem:
    """The same settings on other sites, with no value that a fit or the held-out sites set."""
    layout, theta_P = prob.model.pars.P, prob.theta_P
    if prob.state.stage != "start":  # its theta_P are estimates from all sites
        theta_P = {name: float(value) for name, value in layout.on_host(layout.loc).items()}
    return rebuilt(prob, State(), train_data=train, theta_P=theta_P)


def _in_order(arrays: tuple[LabelledArray, ...], fold: np.ndarray) -> LabelledArray:
    """Join the folds' arrays along the sites, each site at its place in the data."""

    def joined(parts: list[np.ndarray], dims: tuple[str, ...]) -> np.ndarray:
        if "site" not in dims:
            return parts[0]
        axis = dims.index("site")
        shape = (*parts[0].shape[:axis], len(fold), *parts[0].shape[axis + 1 :])
        whole = np.empty(shape, parts[0].dtype)
        for k, part in enumerate(parts):
            whole[(slice(None),) * axis + (fold == k,)] = part
        return whole

    first = arrays[0]
    return LabelledArray(
        joined([on_host(a) for a in arrays], first.dims),
        first.dims,
        {dim: joined([a.coords[dim] for a in arrays], (dim,)) for dim in first.coords},
        {
            name: (dims, joined([a.extra_coords[name][1] for a in arrays], dims))
            for name, (dims, _) in first.extra_coords.items()
        },
    )


def _held_out(parts: list[Prediction], fold: np.ndarray) -> Prediction:
    by_site = jax.tree.map(
        lambda *arrays: _in_order(arrays, fold),
        *({"theta_M": p.theta_M, "y": p.y, "y_rep": p.y_rep} for p in parts),
        is_leaf=lambda node: isinstance(node, LabelledArray),
    )
    first = parts[0].theta_P
    theta_P = np.stack([on_host(p.theta_P) for p in parts], axis=-2)
    dims = (*first.dims[:-1], "fold", "par")
    return Prediction(theta_P=LabelledArray(theta_P, dims, first.coords), **by_site)


def _pooled(done: list[_Fold], n_fold: int, data: SiteData, level: float) -> CrossValidation:
    """The result of the first folds, at their sites."""
    fold = np.full(data.n_site, -1)
    for number, one in enumerate(done):
        fold[np.isin(data.site_ids, one.site_ids)] = number
    site_ids, fold = data.site_ids[fold >= 0], fold[fold >= 0]
    prediction = _held_out([one.prediction for one in done], fold)
    return CrossValidation(
        pooled=score_prediction(prediction, data, level=level),
        folds=tuple(one.scores for one in done),
        prediction=prediction,
        fold=LabelledArray(fold, ("site",), {"site": site_ids}),
        fits=tuple(one.fit for one in done),
        unfinished=tuple(range(len(done), n_fold)),
    )


@own_settings()
def cross_validate(
    prob: Fit | HybridProblem,
    solver: Solver | None = None,
    *,
    key: Key,
    k: int | None = None,
    groups: Any = None,
    folds: Any = None,
    level: float = 0.9,
    n_sample_pred: int = 400,
    gdevs: GDevs | None = None,
    **options: Any,
) -> CrossValidation:
    """Hold out each fold of the training sites in turn, fit the rest, and score the fold.

    Every fold starts afresh and is standardised on its own training sites. Of a problem that
    is already fitted only the settings are used, and its globals start at their priors' centre.
    A `g` that was given as a module starts from the weights that it was given with.

    Ctrl-C returns the finished folds, with a warning. If a later fold raises an error, they are
    in that error's attribute `finished`.

    Args:
        prob: The problem or a fit, with its training data.
        solver: The default is `HybridPosteriorSolver()`.
        key: An int seed or a JAX key. The folds are those of `k_fold` with this key.
        k: The number of folds; 5 unless `folds` is given.
        groups: Labels of sites that must be held out together, as in `k_fold`.
        folds: Instead of `k` and `groups`, each site's fold.
        level: The probability of the central intervals.
        n_sample_pred: The number of draws at held-out sites.
        gdevs: Where the network and the process model run.
        options: `epochs`, `callback`, `progress` and `patience`, for `solve`. Patience watches
            the problem's `test_data`, never the held-out fold.

    Returns:
        The scores, each fold's fit, and the held-out prediction, with `y` (draw, site, obs).
    """
    problem, level = problem_of(prob), require_level(level)
    if unknown := [name for name in options if name not in _SOLVE_OPTIONS]:
        raise TypeError(
            f"cross_validate has no option {listing(unknown)}. It passes "
            f"{listing(_SOLVE_OPTIONS)} on to solve."
        )
    solver = HybridPosteriorSolver() if solver is None else solver
    data, n_draw = problem.require_data(), require_count("n_sample_pred", n_sample_pred, 2)
    splits = k_fold(
        data, 5 if k is None and folds is None else k, key=key, groups=groups, folds=folds
    )
    numbers = len(problem.theta_M) + 2 * sum(y.shape[1] for y in streams_of(data.y_o).values())
    numbers *= data.n_site * (1 if isinstance(solver, HybridPointSolver) else n_draw)
    require_room(
        f"Keeping the predictions of {data.n_site:,} held-out sites",
        2 * numbers * np.dtype(problem.model.dtype).itemsize,
        host_memory(),
        "Lower n_sample_pred, or loop over hvi.k_fold with hvi.solve and hvi.score.",
    )
    done: list[_Fold] = []
    seeds = np.random.SeedSequence(seed_of(key)).generate_state(2 * len(splits)).reshape(-1, 2)
    with deferred_interrupt() as pressed, contextlib.suppress(KeyboardInterrupt):
        for (train, test), (to_fit, to_draw) in zip(splits, seeds, strict=True):
            try:
                fit = solve(_afresh(problem, train), solver, key=to_fit, gdevs=gdevs, **options)
                if fit.info.reason == "interrupted":
                    break
                pred = predict_observations(to_draw, fit.probo, test, n_draw, gdevs=gdevs)
                pred = jax.device_get(pred)
                scores = score_prediction(pred, test, level=level)
            except Exception as error:
                error.add_note(f"This happened in fold {len(done)} of the cross-validation.")
                if done:
                    vars(error)["finished"] = _pooled(done, len(splits), data, level)
                    error.add_note("The error's attribute `finished` has the earlier folds.")
                raise
            done.append(_Fold(test.site_ids, fit, pred, scores))
            if pressed.is_set():
                break
    if not done:
        raise KeyboardInterrupt
    with deferred_interrupt():  # a late Ctrl-C must not lose the folds
        result = _pooled(done, len(splits), data, level)
    if result.unfinished:
        warn(_left_out(result.unfinished), ConvergenceWarning)
    return result
