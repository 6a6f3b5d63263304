"""How well observations are predicted: RMSE, NSE, CRPS and interval coverage."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hvi._analysis.pairing import Paired, interval, paired
from hvi._analysis.summary import require_level
from hvi._analysis.tables import Table, as_html, as_text
from hvi._data.arrays import streams_of
from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._errors import NonFiniteWarning, listing, require_count, warn
from hvi._jax.settings import own_settings
from hvi._predict.predict import predict_hvi, predict_point_hvi
from hvi._predict.selection import NEW, observed_selection
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, Prediction, problem_of
from hvi._types import Indices, Key

_NUMBERS_AT_ONCE = 4 << 20
_NO_NOISE = (
    "CRPS, coverage and width need replicated observations: a posterior fit, a likelihood that "
    "can draw them, and noise=True."
)


class StreamScores(NamedTuple):
    """The scores of one stream, over all its observed values. Each value counts the same.

    Attributes:
        n: The number of values scored.
        rmse: The root mean square error of the posterior mean of `y`.
        bias: The mean of prediction minus observation.
        nse: The Nash-Sutcliffe efficiency, `1 - rmse**2 / var(y_o)`.
        crps: The mean continuous ranked probability score of `y_rep`, in the units of `y`.
        coverage: The share of values inside the central interval of `y_rep`.
        width: That interval's mean width.
        unpredicted: The observed values that are left out, as their prediction is not finite.
    """

    n: int
    rmse: float
    bias: float
    nse: float
    crps: float
    coverage: float
    width: float
    unpredicted: int


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Mapping[str, StreamScores]):
    """`StreamScores` by stream. With one stream, its scores are attributes too: `scores.rmse`.

    Attributes:
        streams: The scores of each stream.
        level: The probability of the intervals.
    """

    streams: dict[str, StreamScores]
    level: float

    def __getitem__(self, name: str) -> StreamScores:
        return self.streams[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.streams)

    def __len__(self) -> int:
        return len(self.streams)

    def __getattr__(self, name: str) -> Any:
        if name not in StreamScores._fields:
            raise AttributeError(f"Scores have no {name!r}. Use {listing(StreamScores._fields)}.")
        if len(self) != 1:
            raise AttributeError(f"Name one of the streams {listing(self)}: scores[name].{name}.")
        return getattr(next(iter(self.values())), name)

    def _repr_html_(self) -> str:
        return as_html(*self._page())

    def __repr__(self) -> str:
        return as_text(*self._page())

    def _page(self) -> tuple[str, list[Table], list[str]]:
        heading = f"Scores, with {100 * self.level:.6g}% intervals"
        return heading, [score_table("", self.items())], self.notes()

    def notes(self) -> list[str]:
        """Why some scores are missing."""
        return [_NO_NOISE] if any(s.n and math.isnan(s.crps) for s in self.values()) else []


def score_table(title: str, rows: Iterable[tuple[str, StreamScores]]) -> Table:
    listed = [(label, *scores) for label, scores in rows]
    columns = StreamScores._fields if any(row[-1] for row in listed) else StreamScores._fields[:-1]
    return Table(title, columns, [row[: len(columns) + 1] for row in listed])


def crps(
    draws: Float[np.ndarray, "draw value"], observed: Float[np.ndarray, " value"]
) -> Float[np.ndarray, " value"]:
    """E|X - y| - E|X - X'| / 2 over axis 0, without bias for any number of draws from two on."""
    m, errors = len(draws), np.sort(draws, axis=0) - observed
    weights = (2 * np.arange(m) - (m - 1)) / (m * (m - 1))
    return np.abs(errors).mean(axis=0) - weights @ errors


class _Tally:
    """Running sums for one stream, so that sites can be scored a few at a time."""

    def __init__(self, level: float) -> None:
        self.level, self.n, self.unpredicted = level, 0, 0
        self.mean = self.squares = 0.0  # of the observations
        self.sums = np.zeros(5)  # of squared errors, errors, CRPS, hits and widths

    def add(self, stream: Paired) -> None:
        step = max(_NUMBERS_AT_ONCE // max(stream.y[:, 0].size, 1), 1)
        for start in range(0, len(stream.y_o), step):
            part = slice(start, start + step)
            y_rep = None if stream.y_rep is None else stream.y_rep[:, part]
            self._add(*Paired(stream.y_o[part], stream.y[:, part], y_rep).observed())

    def _add(
        self,
        y_o: Float[np.ndarray, " value"],
        y: Float[np.ndarray, "draw value"],
        y_rep: Float[np.ndarray, "draw value"] | None,
    ) -> None:
        usable = np.isfinite(y).all(axis=0)
        usable &= True if y_rep is None else np.isfinite(y_rep).all(axis=0)
        self.unpredicted += int(np.sum(~usable))
        if not (n := int(usable.sum())):
            return
        y_o = y_o[usable]
        errors, draw_sums = y[:, usable].mean(axis=0, dtype=np.float64) - y_o, [math.nan] * 3
        if y_rep is not None and len(y_rep) > 1:
            draws = y_rep[:, usable].astype(np.float64)
            low, high = interval(draws, self.level)
            inside = (low <= y_o) & (y_o <= high)
            draw_sums = [crps(draws, y_o).sum(), inside.sum(), (high - low).sum()]
        self.sums += [errors @ errors, errors.sum(), *draw_sums]
        centre = y_o[0] + (y_o - y_o[0]).mean()  # exact where all values are equal
        shift, share = centre - self.mean, n / (self.n + n)
        self.squares += np.sum((y_o - centre) ** 2) + shift**2 * self.n * share
        self.mean, self.n = self.mean + shift * share, self.n + n

    def scores(self) -> StreamScores:
        mse, bias, crps, coverage, width = (self.sums / (self.n or math.nan)).tolist()
        nse = float(1 - self.sums[0] / self.squares) if self.squares else math.nan
        return StreamScores(self.n, mse**0.5, bias, nse, crps, coverage, width, self.unpredicted)


def _tallied(parts: Iterable[dict[str, Paired]], level: float) -> Scores:
    tallies: dict[str, _Tally] = {}
    for part in parts:
        for name, stream in part.items():
            tallies.setdefault(name, _Tally(level)).add(stream)
    if left := sum(tally.unpredicted for tally in tallies.values()):
        warn(
            f"{left:,} observed value(s) have predictions that are not finite, and are left out "
            "of the scores. Check the drivers there, and the model at extreme parameters.",
            NonFiniteWarning,
        )
    return Scores({name: tally.scores() for name, tally in tallies.items()}, level)


@own_settings()
def score_prediction(pred: Prediction, data: SiteData, *, level: float = 0.9) -> Scores:
    """Score any prediction against the observations in `data`, whose sites are matched by id.

    CRPS, coverage and width are NaN unless the prediction has `y_rep`.

    Args:
        pred: Any prediction with `y`.
        data: Sites with observations, which include the predicted ones.
        level: The probability of the central intervals.

    Returns:
        `Scores` by stream. Each score is one number over all sites and observations.
    """
    return _tallied([paired(pred, data)], require_level(level))


def predict_observations(
    key: Key, prob: HybridProblem, data: SiteData | None, n_draw: int, **options: Any
) -> Prediction:
    """The fullest prediction that the problem allows: with noise, with draws, or a point."""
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
    n_sample_pred: int = 400,
    gdevs: GDevs | None = None,
) -> Scores:
    """Predict observations and score them, by stream. Memory does not grow with the sites.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a fitted problem. A point fit has no CRPS, coverage or width.
        data: Held-out sites with observations, such as `prob.test_data`. None means the fitted
            sites. Missing observations are left out.
        sites: As in `predict_hvi`. "fitted" scores further observations at known sites.
        i_sites: As in `predict_hvi`.
        level: The probability of the central intervals.
        n_sample_pred: The number of draws.
        gdevs: Where the network and the process model run.

    Returns:
        `Scores` by stream. Each score is one number over all sites and observations.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem()
        >>> scores = hvi.score(0, prob, prob.test_data)
        >>> rmse, coverage = scores.rmse, scores.coverage
    """
    problem, level = problem_of(prob), require_level(level)
    n_draw = require_count("n_sample_pred", n_sample_pred, 2)
    selection = observed_selection(problem, data, sites, i_sites)
    n_obs = sum(y.shape[1] for y in streams_of(selection.data.y_o).values())
    n_part = min(math.ceil(len(selection) * n_obs * n_draw / _NUMBERS_AT_ONCE), len(selection))

    def parts() -> Iterator[dict[str, Paired]]:
        for at in np.array_split(selection.positions, max(n_part, 1)):
            pred = predict_observations(
                key, problem, data, n_draw, sites=str(sites), i_sites=at, gdevs=gdevs
            )
            yield paired(pred, selection.data.load(at))

    return _tallied(parts(), level)
