"""Cross-validation: a fit from scratch for each fold, scored on what it never saw."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from hvi._analysis.foldings import Folding, PeriodFolds, SiteFolds
from hvi._analysis.periods import Over, periods_for, require_how
from hvi._analysis.scorecards import Scores, score_table
from hvi._analysis.scores import predict_observations, score_prediction
from hvi._analysis.summary import require_level
from hvi._analysis.tables import Table, as_html, as_text
from hvi._analysis.tallies import tally_for
from hvi._data.arrays import streams_of
from hvi._data.site_data import SiteData
from hvi._data.splits import Periods, as_dates, k_fold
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
from hvi._predict.outputs import output_names
from hvi._predict.selection import select
from hvi._problem.problem import HybridProblem, rebuilt
from hvi._problem.results import Fit, Prediction, problem_of
from hvi._types import Key

_SOLVE_OPTIONS = ("epochs", "callback", "progress", "patience")


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """The result of `cross_validate`, on the host.

    Attributes:
        pooled: The scores of all held-out observations together.
        folds: The scores of each fold's held-out observations.
        prediction: Each site as predicted by the fit that did not see it, in the order of the
            training data. Its `theta_P` has a further axis, "fold". With `periods` each row comes
            from the fit that did not see it, and `theta_M` has that axis too. The warm-up is then
            the first fold's, and other rows outside all periods are NaN.
        fold: The fold in which each site was held out, a `LabelledArray` (site,). With `periods`,
            that of each row, or -1: (obs,), or (site, obs) where sites differ in it. It is by
            stream if `y_o` is.
        fits: Each fold's fit.
        unfinished: The folds that Ctrl-C cut off. All of the above leave them out.
    """

    pooled: Scores
    folds: tuple[Scores, ...]
    prediction: Prediction
    fold: Any
    fits: tuple[Fit, ...]
    unfinished: tuple[int, ...] = field(default=(), kw_only=True)
    _unit: str = field(default="sites", kw_only=True)

    def _page(self) -> tuple[str, list[Table], list[str]]:
        tables = []
        for name in self.pooled:
            rows = [one._rows(name, f"fold {k}")[0] for k, one in enumerate(self.folds)]
            tables.append(score_table(f"Stream {name!r}", rows + self.pooled._rows(name, "pooled")))
        heading = (
            f"Cross-validation of {self.prediction.theta_M.sizes['site']:,} sites, holding out "
            f"{self._unit}, with {100 * self.pooled.level:.6g}% intervals"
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
        "scores are those of the finished folds alone."
    )


class _Fold(NamedTuple):
    """A finished fold."""

    fit: Fit
    prediction: Prediction
    scores: Scores


def _afresh(prob: HybridProblem, train: SiteData) -> HybridProblem:
    """The same settings on other data, with no value that a fit or the held-out data set."""
    layout, theta_P = prob.model.pars.P, prob.theta_P
    if prob.state.stage != "start":  # its theta_P are estimates from all sites
        theta_P = layout.as_starts(layout.loc)
    return rebuilt(prob, State(), train_data=train, theta_P=theta_P)


def _require_periods(over: Over, how: str, prob: HybridProblem) -> None:
    """Raise now, and not after a fit, unless the problem's streams can be scored so."""
    require_how(how)
    if over is not None:
        selection = select(prob, i_sites=slice(1))
        for name, y_o in streams_of(selection.data.y_o).items():
            labels = selection.labels(name, y_o.shape[1])
            periods_for(over).of_rows(name, None if labels is None else as_dates(labels), 0, 0)


def _pooled(done: list[_Fold], folding: Folding, scored: Callable[..., Scores]) -> CrossValidation:
    """The result of the first folds."""
    held_out = folding.joined([one.prediction for one in done])
    return CrossValidation(
        pooled=scored(held_out.prediction, held_out.data),
        folds=tuple(one.scores for one in done),
        prediction=held_out.prediction,
        fold=held_out.fold,
        fits=tuple(one.fit for one in done),
        unfinished=tuple(range(len(done), len(folding.splits))),
        _unit=folding.unit,
    )


@own_settings()
def cross_validate(
    prob: Fit | HybridProblem,
    solver: Solver | None = None,
    *,
    key: Key,
    k: int | None = None,
    groups: Any = None,
    block_size: float | None = None,
    folds: Any = None,
    periods: Periods | None = None,
    level: float = 0.9,
    by: str | None = None,
    over: str | int | None = None,
    how: str = "sum",
    n_sample_pred: int = 400,
    outputs: str | Sequence[str] | None = None,
    gdevs: GDevs | None = None,
    **options: Any,
) -> CrossValidation:
    """Hold out each fold of sites, or each period, in turn, fit the rest, and score the fold.

    Every fold starts afresh and is standardised on its own training sites. Of a problem that
    is already fitted only the settings are used, and its globals start at their priors' centre.
    A `g` that was given as a module starts from the weights that it was given with.

    Ctrl-C returns the finished folds, with a warning. If a later fold raises an error, they are
    in that error's attribute `finished`.

    Args:
        prob: The problem or a fit, with its training data.
        solver: The default is `HybridPosteriorSolver()`.
        key: An int seed or a JAX key. The folds are those of `k_fold` with this key.
        k: The number of folds; 5 unless `folds` or `periods` is given.
        groups: Labels of sites that must be held out together, or the name of one of the data's
            `groups`, as in `k_fold`.
        block_size: Instead of `groups`, hold out whole squares of this size: in km for `lat` and
            `lon`, and otherwise in the units of the data's `coords`.
        folds: Instead of `k` and `groups`, each site's fold.
        periods: Instead of sites, hold out periods as in `k_fold`: a number of equal blocks after
            the model's warm-up, a list of `(first, last)`, or "last year". Each fit has all sites
            and drivers, and is scored at those sites on the observations that were hidden from it.
        level: The probability of the central intervals.
        by: As in `score`.
        over: As in `score`.
        how: As in `score`.
        n_sample_pred: The number of draws of each held-out prediction.
        outputs: The outputs or states that it keeps beside the observed streams. The default is
            none for a `StepModel`, and otherwise all outputs.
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
    tally_for(by, level)  # so that a wrong `by` costs no fit
    _require_periods(over, how, problem)
    scored = functools.partial(score_prediction, level=level, by=by, over=over, how=how)
    k = 5 if k is None and folds is None and periods is None else k
    warm_up = problem.model.process.warm_up
    splits = k_fold(
        data,
        k,
        key=key,
        groups=groups,
        folds=folds,
        periods=periods,
        warm_up=warm_up,
        block_size=block_size,
    )
    folding = (
        SiteFolds(data, splits) if periods is None else PeriodFolds(data, splits, periods, warm_up)
    )
    also, lengths = output_names(outputs), [y.shape[1] for y in streams_of(data.y_o).values()]
    numbers = len(problem.model.pars.M.entries) + 2 * sum(lengths) + len(also or ()) * max(lengths)
    numbers *= data.n_site * (1 if isinstance(solver, HybridPointSolver) else n_draw)
    require_room(
        f"Keeping the predictions of {data.n_site:,} held-out sites",
        folding.copies * numbers * np.dtype(problem.model.dtype).itemsize,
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
                sites = folding.new_sites(len(done))
                pred = predict_observations(to_draw, fit.probo, sites, n_draw, also, gdevs=gdevs)
                pred = jax.device_get(pred)
                scores, pred = scored(pred, test), folding.kept(len(done), pred)
            except Exception as error:
                error.add_note(f"This happened in fold {len(done)} of the cross-validation.")
                if done:
                    vars(error)["finished"] = _pooled(done, folding, scored)
                    error.add_note("The error's attribute `finished` has the earlier folds.")
                raise
            done.append(_Fold(fit, pred, scores))
            if pressed.is_set():
                break
    if not done:
        raise KeyboardInterrupt
    with deferred_interrupt():  # a late Ctrl-C must not lose the folds
        result = _pooled(done, folding, scored)
    if result.unfinished:
        warn(_left_out(result.unfinished), ConvergenceWarning)
    return result
