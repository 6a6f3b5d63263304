"""A fit and what speaks for and against it, as one HTML file."""

from __future__ import annotations

import base64
import html
import inspect
import io
import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hvi._analysis.check import check
from hvi._analysis.effects import plot_covariate_effects, strongest_effects
from hvi._analysis.parameter_table import parameter_table
from hvi._analysis.plots import plot_calibration, plot_observed_vs_predicted, pyplot
from hvi._analysis.predictive import plot_predictive
from hvi._analysis.scores import predict_observations, score
from hvi._analysis.series import plot_series
from hvi._analysis.summary import summary
from hvi._analysis.tables import Table, as_html
from hvi._checks.replicates import sample_of
from hvi._checks.series import series_in
from hvi._data.arrays import streams_of
from hvi._data.batch import site_sample
from hvi._data.site_data import SiteData
from hvi._data.splits import as_dates, labels_of
from hvi._devices.movers import GDevs
from hvi._files import PathLike, replacing
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._predict.evaluate import USUAL_DRAWS
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, runnable
from hvi._problem.weights import weights_in
from hvi._storage.catalogue import is_supplied, record_of
from hvi._types import Key

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SITES = 512  # that are described and scored; of more, a fixed sample is
_SERIES_SHOWN = 3  # sites
_MOST_STREAMS = 12  # in one figure
_MOST_EFFECTS = 6  # parameters, and covariates, in their figure
_DPI = 100
_PACKAGES = ("hvi", "jax", "numpyro", "numpy", "scipy")

# The policy lets the page load nothing and run nothing, whatever text it holds.
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Report of a fit</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }}
h2 {{ border-bottom: 1px solid #bbb; margin-top: 2em }}
nav a {{ margin-right: 1em }}
div, pre {{ overflow-x: auto }}
pre {{ background: #f4f4f4; padding: 1em; font-size: 85% }}
table {{ border-collapse: collapse; margin: 1em 0; font-size: 90% }}
caption {{ text-align: left; font-weight: bold; white-space: nowrap }}
th, td {{ padding: 0.15em 0.7em; text-align: right; border-bottom: 1px solid #e4e4e4 }}
tbody th {{ text-align: left }}
figure {{ margin: 1.5em 0 }}
img {{ max-width: 100% }}
</style>
</head>
<body>
<h1>Report of a fit</h1>
<nav>{links}</nav>
{sections}
</body>
</html>
"""


def _text(words: str) -> str:
    return f"<p>{html.escape(words)}</p>"


def _image(figure: Figure, caption: str) -> str:
    png = io.BytesIO()
    try:
        figure.savefig(png, format="png", dpi=_DPI)
    finally:
        pyplot().close(figure)
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    words = html.escape(caption)
    return f'<figure><img src="{source}" alt="{words}"><figcaption>{words}</figcaption></figure>'


def _name_of(part: object) -> str:
    """That of a function, or of an object's class."""
    return getattr(part, "__name__", type(part).__name__)


def _spelled_out(record: object) -> str:
    """A record of the catalogue, written as a call."""
    if isinstance(record, dict):
        arguments = [f"{k}={_spelled_out(value)}" for k, value in record.items() if k != "type"]
        return f"{record['type']}({', '.join(arguments)})" if arguments else record["type"]
    if isinstance(record, list | np.ndarray):
        return f"[{', '.join(map(_spelled_out, record))}]"
    return f"{record:.4g}" if isinstance(record, float | np.floating) else str(record)


def _described(part: object) -> str:
    """A prior or a likelihood with its arguments, or only its name if it is the user's code."""
    record = record_of(part)
    return _name_of(part) if is_supplied(record) else _spelled_out(record)


def _sources(f: object, likelihoods: Iterable[object]) -> Iterator[str]:
    """Those of a process model's functions and of the user's likelihoods, where Python has them."""
    parts = [f, *(getattr(f, name, None) for name in ("step", "init", "finish", "f"))]
    parts.append(getattr(getattr(f, "spin_up", None), "then", None))
    parts += [getattr(py, "fn", py) for py in likelihoods if is_supplied(record_of(py))]
    for part in filter(inspect.isfunction, parts):
        try:
            yield inspect.getsource(part)
        except OSError:  # it was typed at a prompt
            yield f"# The source of {_name_of(part)} is not available.\n"


@dataclass(frozen=True)
class _Report:
    """Each section is a method that gives its pieces of HTML."""

    key: Key
    fit: Fit | HybridProblem
    prob: HybridProblem
    gdevs: GDevs | None

    @property
    def _sites(self) -> np.ndarray:
        return site_sample(self.prob.n_site, _MOST_SITES)

    @property
    def _streams(self) -> list[str]:
        return list(self.prob.model.observations)[:_MOST_STREAMS]

    def model(self) -> Iterator[str]:
        prob = self.prob
        priors = prob.priors
        kinds = {"global": prob.theta_P, "by site": prob.theta_M}
        rows = [(k, kind, _described(priors[k])) for kind, names in kinds.items() for k in names]
        rows += [(k, "fixed", np.array2string(np.asarray(a))) for k, a in prob.theta_fix.items()]
        parameters = Table("Parameters", ("kind", "prior or value"), rows)
        weights = weights_in(prob.built, prob.likelihood_weight)
        py = prob.py if isinstance(prob.py, dict) else dict.fromkeys(weights, prob.py)
        learned = prob.state.model_error if prob.model_error else {}
        by_stream = [
            (k, _described(py[k]), f"{np.median(a):.2g}", "learned" if k in learned else "none")
            for k, a in weights.items()
        ]
        streams = Table("Streams", ("likelihood", "median weight", "model's own error"), by_stream)
        heading = f"Approximation: {prob.approx!r}. Network g: {_name_of(prob.g)}."
        yield as_html(heading, [parameters, streams])
        source = "\n".join(dict.fromkeys(_sources(prob.f, py.values())))
        if source:
            yield f"<details><summary>Source</summary><pre>{html.escape(source)}</pre></details>"

    def data(self) -> Iterator[str]:
        data = self.prob.require_data().load(self._sites)

        def spread(values: np.ndarray) -> list[float]:
            known = np.asarray(values, float)[np.isfinite(values)]
            return [known.size, *(np.quantile(known, [0, 0.5, 1]) if known.size else [np.nan] * 3)]

        def span(name: str, y_o: np.ndarray) -> list[str]:
            labels = labels_of(data, name)
            dates = None if labels is None else as_dates(np.asarray(labels))
            if dates is None or np.isnan(y_o).all():
                return ["-", "-"]
            seen = np.broadcast_to(dates, y_o.shape)[~np.isnan(y_o)]
            return np.datetime_as_string(np.array([np.nanmin(seen), np.nanmax(seen)]), "D").tolist()

        columns = "values", "least", "median", "greatest"
        observed = [(k, *spread(a), *span(k, a)) for k, a in streams_of(data.y_o).items()]
        names = data.covariates or [f"xM[{k}]" for k in range(data.n_covariate)]
        tables = [
            Table("Observations", (*columns, "first", "last"), observed),
            Table("Drivers", columns, [(k, *spread(a)) for k, a in data.xP.items()]),
            Table(
                "Covariates", columns, [(k, *spread(data.xM[:, j])) for j, k in enumerate(names)]
            ),
        ]
        heading = f"The fit has {self.prob.n_site:,} site(s)."
        if data.n_site < self.prob.n_site:
            heading += f" The tables here, and the scores, are of a sample of {data.n_site:,}."
        yield as_html(heading, [table for table in tables if table.rows])

    def findings(self) -> Iterator[str]:
        yield check(self.key, self.fit, gdevs=self.gdevs)._repr_html_()

    def parameters(self) -> Iterator[str]:
        # It comes first, since a point fit has estimates and no table of the posterior.
        yield summary(self.fit)._repr_html_()
        frame = parameter_table(self.key, self.prob)
        yield as_html(
            "Where little variance is left, the data have informed a parameter. Where nearly all "
            "is, its posterior is still the prior. A site parameter's row is for a typical site.",
            [Table("", list(frame.columns), list(frame.itertuples()))],
        )

    def effects(self) -> Iterator[str]:
        if not (self.prob.schema.n_covariate and self.prob.model.pars.M):
            yield _text("No covariate predicts a parameter of this model.")
            return
        pars, covariates = strongest_effects(self.prob, _MOST_EFFECTS)
        yield _image(
            plot_covariate_effects(self.prob, covariates=covariates, pars=pars),
            "How each site parameter changes with one covariate, while the others stay as they "
            f"are. Of more than {_MOST_EFFECTS} of either, those with the largest effects show.",
        )

    def predictive_checks(self) -> Iterator[str]:
        prob = self.prob
        at = sample_of(prob)
        data = prob.require_data().load(at)
        pred = predict_observations(self.key, prob, None, USUAL_DRAWS, i_sites=at, gdevs=self.gdevs)
        shown = data.site_ids[:_SERIES_SHOWN]
        yield _image(
            plot_series(pred, data, shown, streams=self._streams),
            "Some fitted sites: their observations, and what the fit predicts there.",
        )
        yield _image(
            plot_observed_vs_predicted(pred, data, streams=self._streams),
            "Observations against their predictions, at fitted sites.",
        )
        yield _image(
            plot_calibration(pred, data, streams=self._streams),
            "The share of the fitted observations that intervals hold. Below the diagonal they "
            "are too narrow.",
        )
        yield _image(
            plot_predictive(self.key, prob, streams=self._streams, gdevs=self.gdevs),
            "The observations' quantiles, over those of data sets that the fit simulates. Orange "
            "ones lie outside their band.",
        )

    def scores(self) -> Iterator[str]:
        prob = self.prob

        def scored(data: SiteData | None, over: str | None = None) -> str:
            at = self._sites if data is None else site_sample(data.n_site, _MOST_SITES)
            scores = score(
                self.key,
                prob,
                data,
                i_sites=at,
                over=over,
                n_sample_pred=USUAL_DRAWS,
                gdevs=self.gdevs,
            )
            return scores._repr_html_()

        yield _text(
            "At the fitted sites, the same observations fit and score, so these figures flatter "
            "the model. hvi.cross_validate gives honest ones."
        )
        yield scored(None)
        if prob.test_data is not None:
            yield _text("At the sites of test_data, which are predicted as new ones:")
            yield scored(prob.test_data)
        labels = [labels_of(prob.require_data(), name) for name in prob.model.observations]
        if series_in(prob) and all(a is not None and a.dtype.kind == "M" for a in labels):
            yield _text("For the sums over each year's observed rows, at the fitted sites:")
            yield scored(None, "year")

    def versions(self) -> Iterator[str]:
        rows = [("Python", platform.python_version())]
        rows += [(name, metadata.version(name)) for name in _PACKAGES]
        rows += [("dtype", self.prob.model.dtype), ("key's data", str(seed_of(self.key).tolist()))]
        yield as_html("What this report was made with.", [Table("", ("",), rows)])


_SECTIONS: dict[str, Callable[[_Report], Iterator[str]]] = {
    "The model": _Report.model,
    "The data": _Report.data,
    "Checks": _Report.findings,
    "Parameters": _Report.parameters,
    "Effects of covariates": _Report.effects,
    "Predictive checks": _Report.predictive_checks,
    "Scores": _Report.scores,
    "Versions": _Report.versions,
}


def _section(number: int, title: str, pieces: Iterator[str]) -> str:
    """Where hvi refuses a piece for this fit, its reason stands in for the rest."""
    parts = [f'<h2 id="s{number}">{title}</h2>']
    try:
        parts.extend(pieces)
    except ValueError as error:
        parts.append(_text(f"The rest of this section is left out. {error}"))
    return "\n".join(parts)


@own_settings()
def report(
    key: Key, fit: Fit | HybridProblem, path: PathLike, *, gdevs: GDevs | None = None
) -> Path:
    """Write the model, the data, the checks, the parameters, plots and scores to one HTML file.

    The file needs no network. It shows site ids, some observations, and the model's source.

    Args:
        key: An int seed or a JAX key.
        fit: A fit, or a fitted problem, with its training data.
        path: The file, whose name ends in .html. One that exists is replaced.
        gdevs: Where the network and the process model run.

    Returns:
        That path.
    """
    prob = runnable(fit)
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report is HTML, so end its name with .html. Got {str(target)!r}.")
    if not prob.state.trained:
        raise ValueError("A report needs a fit. Solve the problem first.")
    prob.require_data()
    pyplot()  # so that a missing library costs no work
    with replacing(target) as new:
        content = _Report(key, fit, prob, gdevs)
        numbered = list(enumerate(_SECTIONS.items()))
        page = _PAGE.format(
            links=" ".join(f'<a href="#s{k}">{title}</a>' for k, (title, _) in numbered),
            sections="\n".join(_section(k, title, make(content)) for k, (title, make) in numbered),
        )
        new.write_text(page, "utf-8", errors="backslashreplace")
    return target
