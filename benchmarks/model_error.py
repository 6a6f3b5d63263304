"""How often 90% intervals hold sums and peaks, with no option set and without learned errors.

    python benchmarks/model_error.py rivers [--model gr4j] [--others]
    python benchmarks/model_error.py towers|soils|independent

All but the last need the reference data in ../shared/data. Times count compiling.
"""

import argparse
import importlib
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import numpyro.distributions as dist
import time_series

import hvi
from hvi._devices.placement import host_places
from hvi._fit.model_error import with_learned_errors

T = TypeVar("T")
ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
SOLVER = hvi.HybridPosteriorSolver()
N_DRAW = 400
PERIODS = {
    "days": {},
    "weeks": {"over": "week"},
    "months": {"over": "month"},
    "years": {"over": "year"},
    "annual peaks": {"over": "year", "how": "max"},
}


def timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def variants(prob: hvi.HybridProblem, key: int) -> dict[str, hvi.HybridProblem]:
    """The fit without learned errors and with them."""
    fit, seconds = timed(lambda: hvi.solve(prob.replace(model_error=None), SOLVER, key=key))
    asked = fit.probo.replace(model_error="auto")
    with_errors, more = timed(lambda: with_learned_errors(asked, host_places(), sites_only=False))
    print(f"The fit takes {seconds:.1f} s, and learning its errors {more:.1f} s more.")
    return {"likelihood alone": fit.probo, "learned errors": with_errors}


def holds(draws: np.ndarray, truth: np.ndarray) -> float:
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    return float(np.mean((low <= truth) & (truth <= high)))


def regional_months(pred: hvi.Prediction, data: hvi.SiteData) -> float:
    """The share of the monthly sums over all catchments that are held."""
    y_o = data.y_o["discharge"]
    seen = ~np.isnan(y_o) & (np.arange(y_o.shape[1]) >= pred.warm_up)
    drawn = np.nansum(np.asarray(pred.y_rep["discharge"]) * seen, axis=1)
    months = pred.y_rep["discharge"].coords["obs"].astype("M8[M]")
    inside = months[:, None] == np.unique(months[seen.any(axis=0)])
    return holds(drawn @ inside, np.nansum(y_o * seen, axis=0) @ inside)


def next_days(prob: hvi.HybridProblem, data: hvi.SiteData, n_day: int = 60) -> None:
    """Forecasts one day ahead, each from the one before, against yesterday's flow."""
    y_o = data.y_o["discharge"]
    first = y_o.shape[1] - n_day
    dates = data.obs_labels["discharge"] if isinstance(data.obs_labels, dict) else data.obs_labels

    def rows(part: slice) -> hvi.SiteData:
        xP = {name: a[:, part] for name, a in data.xP.items()}
        return data.replace(xP=xP, y_o={"discharge": y_o[:, part]}, obs_labels=dates[part])

    options = {"sites": "fitted", "outputs": "discharge"}
    pred = hvi.predict_hvi(0, prob, rows(slice(first)), **options)
    means = []
    for day in range(first, first + n_day):
        pred = hvi.predict_hvi(
            0, prob, rows(slice(day, day + 1)), start=pred, noise=True, **options
        )
        means.append(np.asarray(pred.y_rep["discharge"]).mean(axis=0)[:, 0])
    own, last = (
        np.nanmean((a - y_o[:, first:]) ** 2) ** 0.5
        for a in (np.transpose(means), y_o[:, first - 1 : -1])
    )
    print(f"  next day: RMSE {own:.2f}, and {last:.2f} by persistence")


def rivers(options: argparse.Namespace) -> None:
    reference = time_series.reference()
    example = importlib.import_module(f"hvi.examples.{options.model}")
    train = time_series.catchments("gauged", reference.TRAIN, options.others)
    later = time_series.catchments("gauged", reference.TEST, options.others)
    ungauged = time_series.catchments("ungauged", reference.TEST, False)
    for title, prob in variants(example.problem(train), options.key).items():
        print(title)
        for name, data, sites in ("gauged", later, "fitted"), ("ungauged", ungauged, "new"):
            settings = {
                "sites": sites,
                "noise": True,
                "outputs": "discharge",
                "n_sample_pred": N_DRAW,
            }
            pred, seconds = timed(lambda: hvi.predict_hvi(1, prob, data, **settings))  # noqa: B023
            scores = {k: hvi.score_prediction(pred, data, **over) for k, over in PERIODS.items()}
            held = ", ".join(f"{k} {one.coverage:.1%}" for k, one in scores.items())
            print(f"  {name}, in {seconds:.1f} s: CRPS {scores['days'].crps:.4f}; {held}")
            print(f"    monthly sums over all catchments {regional_months(pred, data):.1%}")
        next_days(prob, later)


def towers(options: argparse.Namespace) -> None:
    task = runpy.run_path(str(SHARED / "data" / "fluxnet_monthly" / "dalec.py"))
    train, later, new = task["split"]()
    for title, prob in variants(task["problem"](train), options.key).items():
        print(title)
        for name, data, sites in ("later years", later, "fitted"), ("new towers", new, "new"):
            pred = hvi.predict_hvi(1, prob, data, sites=sites, noise=True, n_sample_pred=N_DRAW)
            months = hvi.score_prediction(pred, data)
            for flux in task["FLUX"]:
                years = task["scores"](np.asarray(pred.y_rep[flux]), data.y_o[flux])
                print(
                    f"  {name}, {flux}: RMSE {months[flux].rmse:.2f} CRPS {months[flux].crps:.3f}; "
                    f"months {months[flux].coverage:.0%}, years {years['year_cover']:.0%}"
                )


def soils(options: argparse.Namespace) -> None:
    real = runpy.run_path(str(ROOT / "tests" / "accuracy" / "real_problems.py"))
    prob = real["cosore"](SHARED, lambda days: days.tsoil_c.notna() & (days.suspect == 0))
    [(train, test)] = hvi.k_fold(prob.train_data, periods="last year")
    for title, fitted in variants(prob.replace(train_data=train), options.key).items():
        days = hvi.score(1, fitted, test, sites="fitted")
        years = hvi.score(1, fitted, test, sites="fitted", over="year")
        print(
            f"{title}: RMSE {days.rmse:.3f}, CRPS {days.crps:.4f}; "
            f"days {days.coverage:.1%}, years {years.coverage:.1%}"
        )


def independent(options: argparse.Namespace) -> None:
    """Studies whose likelihood is right."""
    print("| sites x rows | weighted | with learned errors | rows held | sums of 100 |")
    for n_site, n_row in (1, 400), (10, 30), (30, 1000), (300, 100):
        found = []
        prob = None
        for seed in range(10):
            rng = np.random.default_rng(seed)
            x = rng.gamma(2, 1, (n_site, n_row + 1000))
            y = rng.normal(rng.lognormal(0, 0.3, (n_site, 1)) * x / (1 + x), 0.1)
            train, later = (
                hvi.SiteData(None, {"x": x[:, rows]}, y[:, rows], y_sd=0.1)
                for rows in (slice(n_row), slice(n_row, None))
            )
            prob = saturating_problem(train) if prob is None else prob.replace(train_data=train)
            fit = hvi.solve(prob, SOLVER, key=seed)
            state = fit.probo.state
            held = [hvi.score(0, fit, later, sites="fitted", over=k).coverage for k in (1, 100)]
            found.append([np.any(state.likelihood_weights != 1), bool(state.model_error), *held])
        print(f"| {n_site} x {n_row} | {' | '.join(f'{a:.1%}' for a in np.mean(found, axis=0))} |")


def saturating_problem(data: hvi.SiteData) -> hvi.HybridProblem:
    return hvi.HybridProblem(
        f=lambda theta, x: theta["a"] * x["x"] / (theta["k"] + x["x"]),
        train_data=data,
        theta_M={"a": 1.0},
        theta_P={"k": 1.0},
        priors=dict.fromkeys("ak", dist.LogNormal(0, 0.5)),
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rivers, towers, soils, independent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", choices=("hbv", "gr4j"), default="hbv")
    parser.add_argument("--others", action="store_true", help="the other 100 gauged catchments")
    parser.add_argument("--key", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.part != "independent" and not SHARED.is_dir():
        sys.exit(f"Skipped: the reference data are not at {SHARED}.")
    sys.stdout.reconfigure(line_buffering=True)
    parts[arguments.part](arguments)
