"""How well observations are predicted: RMSE, NSE, KGE, CRPS and interval coverage."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hvi._analysis.pairing import Paired, paired, paired_over, site_ids
from hvi._analysis.periods import Over, periods_for, require_how
from hvi._analysis.scorecards import Scores
from hvi._analysis.summary import require_level
from hvi._analysis.tallies import Tally, tally_for
from hvi._data.arrays import Ids
from hvi._data.batch import parts
from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._errors import require_count
from hvi._jax.settings import own_settings
from hvi._predict.outputs import labelled
from hvi._predict.predict import observations_predictor, predict_hvi, predict_point_hvi
from hvi._predict.selection import NEW, observed_selection
from hvi._predict.summaries import unpadded
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, Prediction
from hvi._types import Indices, Key

_NUMBERS_AT_ONCE = 1 << 20  # draws of observations that one core scores


def _tallied(tally: Tally, pieces: Iterable[dict[str, Paired]], ids: Ids) -> Scores:
    for piece in pieces:
        for name, stream in piece.items():
            width = max(_NUMBERS_AT_ONCE // max(stream.y[:, 0].size, 1), 1)
            tally.add(name, [stream.at(sites) for sites in parts(len(stream.y_o), width)])
    return tally.scores(ids)


def pairing_for(over: Over, how: str) -> Callable[[Prediction, SiteData], dict[str, Paired]]:
    """What sets a prediction beside its observations, for these arguments."""
    how = require_how(how)
    if over is None:
        return paired
    return functools.partial(paired_over, periods=periods_for(over), how=how)


@own_settings()
def score_prediction(
    pred: Prediction,
    data: SiteData,
    *,
    level: float = 0.9,
    by: str | None = None,
    over: str | int | None = None,
    how: str = "sum",
) -> Scores:
    """Score any prediction against the observations in `data`, whose sites are matched by id.

    CRPS, coverage and width are NaN unless the prediction has `y_rep`. Its warm-up is left out.

    Args:
        pred: Any prediction with `y`. A result of `predict_summary` has no CRPS, and has coverage
            and width if its quantiles are those of `level`.
        data: Sites with observations, which include the predicted ones.
        level: The probability of the central intervals.
        by: As in `score`.
        over: As in `score`. It needs draws.
        how: As in `score`.

    Returns:
        `Scores` by stream. Each score is one number, or with `by="site"` an array (site,).
    """
    tally = tally_for(by, require_level(level))
    return _tallied(tally, [pairing_for(over, how)(pred, data)], site_ids(pred.theta_M))


def predict_observations(
    key: Key,
    prob: HybridProblem,
    data: SiteData | None,
    n_draw: int,
    also: tuple[str, ...] | None = None,
    **options: Any,
) -> Prediction:
    """The fullest prediction that the problem allows: with noise, with draws, or a point.

    A `StepModel`'s fluxes would take much memory, so it keeps the streams, and those in `also`.
    """
    if (prob.model.process.has_state or also is not None) and prob.schema.streams:
        options["outputs"] = (*prob.schema.streams, *(also or ()))
    if prob.state.stage == "point":
        return predict_point_hvi(prob, data, **options)
    noise = prob.model.can_draw
    return predict_hvi(key, prob, data, n_sample_pred=n_draw, noise=noise, **options)


@own_settings()
def score(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = NEW,
    i_sites: Indices | None = None,
    level: float = 0.9,
    by: str | None = None,
    over: str | int | None = None,
    how: str = "sum",
    n_sample_pred: int = 400,
    gdevs: GDevs | None = None,
) -> Scores:
    """Predict observations and score them, by stream, a few sites at a time.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a fitted problem. A point fit has no CRPS, coverage or width.
        data: Held-out sites with observations, such as `prob.test_data`. None means the fitted
            sites. Missing observations and those in the model's warm-up are left out.
        sites: As in `predict_hvi`. "fitted" scores further observations at known sites.
        i_sites: As in `predict_hvi`.
        level: The probability of the central intervals.
        by: "site" scores each site on its own. By default all values are pooled, so that NSE and
            KGE also reward telling the sites' means apart.
        over: Score one value for each "week", "month" or "year" of the calendar, or for each run
            of so many rows. Only a period's observed rows count, also in the prediction.
        how: Whether that value is their "sum", "mean" or "max".
        n_sample_pred: The number of draws.
        gdevs: Where the network and the process model run.

    Returns:
        `Scores` by stream. Each score is one number, or with `by="site"` an array (site,).

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem()
        >>> scores = hvi.score(0, prob, prob.test_data)
        >>> rmse, coverage = scores.rmse, scores.coverage
        >>> nse = hvi.score(0, prob, prob.test_data, by="site").nse.sel(site=3)
    """
    tally = tally_for(by, require_level(level))
    n_draw = require_count("n_sample_pred", n_sample_pred, 2)
    pairs = pairing_for(over, how)
    selection = observed_selection(prob, data, sites, i_sites)
    predictor = observations_predictor(key, selection, n_draw, gdevs)

    def pieces() -> Iterator[dict[str, Paired]]:
        for chunk, results in predictor:
            some = selection.of(chunk.part)
            pred = labelled(some, unpadded(results, predictor.n_draw, len(some)))
            yield pairs(pred, chunk.data)

    return _tallied(tally, pieces(), selection.site_ids)
