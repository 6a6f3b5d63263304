"""Groups and spatial effects: against NUTS, their coverage, their cost, and on real data.

    python benchmarks/structure.py accuracy|coverage|scaling|camels|unsoda

The last two need the reference data, ../shared/data. Times count compiling.
"""

import argparse
import importlib
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np
import time_series
from streaming import peak_megabytes
from structure_cases import NAMES, case, drawn, gaps, nuts, problem, simulated

import hvi
from hvi.examples import hbv

SHARED = Path(__file__).parents[2] / "shared"
SOLVER = hvi.HybridPosteriorSolver()


def accuracy(options: argparse.Namespace) -> None:
    for name in options.cases:
        data = case(name, n_site=options.sites).data
        # A field's sd has a long tail, and 3,000 draws leave its spread uncertain by 8%.
        theirs, prob = nuts(data, 12_000 if data.coords else 3000), problem(data)
        each = [gaps(drawn(hvi.solve(prob, SOLVER, key=key)), theirs) for key in range(3)]
        gap, low, high = np.array([row for one in each for row in one.values()]).T
        print(f"{name}: gap {gap.max():.2f}, sd ratios {low.min():.2f} to {high.max():.2f}")


def _held(fit: hvi.Fit, data: hvi.SiteData, theta: np.ndarray) -> tuple[float, float]:
    """The share of true parameters in their 90% intervals, and the intervals' mean log width."""
    draws = hvi.sample_posterior(0, fit, data, n_sample_pred=1000).theta_M
    low, high = np.quantile(np.asarray(draws), [0.05, 0.95], axis=0)
    return np.mean((low <= theta) & (theta <= high)), np.log(high / low).mean()


def coverage(options: argparse.Namespace) -> None:
    """Each study has 200 fitted sites, and 200 new ones of each kind."""
    site, found, probs = np.arange(600), {}, {}
    fitted, first, second = np.split(site, 3)
    for study in range(options.studies):
        rng = np.random.default_rng(study)
        places = rng.random((600, 2)) + [3, 0] * (site >= 400)[:, None] * (site % 10 + 1)[:, None]
        grouped = simulated(rng, {"region": np.where(site < 400, site % 20, site)}, None)
        for kinds, truth in (
            (("in a known group", "in a new group"), grouped),
            (("near fitted sites", "far from them"), simulated(rng, {}, places)),
        ):
            data = truth.data.subset(fitted)
            probs[kinds] = probs[kinds].replace(train_data=data) if study else problem(data)
            fit = hvi.solve(probs[kinds], SOLVER, key=study)
            for kind, at in zip(kinds, (first, second), strict=True):
                held = _held(fit, truth.data.subset(at), truth.theta[at])
                found.setdefault(kind, []).append(held)
    for kind, each in found.items():
        (share, width), error = np.mean(each, 0), np.std(each, 0, ddof=1)[0] / len(each) ** 0.5
        print(f"{kind}: {share:.1%} +- {error:.1%}, log width {width:.2f}")


def _timed(n_site: int) -> tuple[float, str]:
    truth = case("spatial", n_site=n_site + 1000)
    data, new = (truth.data.subset(at) for at in np.split(np.arange(n_site + 1000), [n_site]))
    began = time.perf_counter()
    fit = hvi.solve(problem(data), SOLVER, key=0)
    seconds, peak = time.perf_counter() - began, peak_megabytes()
    field = hvi.sample_population(0, fit).spatial
    sd, length = (np.mean(a.data, 0, float).round(2).tolist() for a in (field.sd, field.range))
    held = _held(fit, new, truth.theta[n_site:])[0]
    return seconds, f"{fit.info.steps} visits, {peak:,.0f} MB; {sd=}, {length=}; {held:.1%} held"


def scaling(_: argparse.Namespace) -> None:
    """Each fit has its own process. The true sds are 0.4, and the ranges 0.2."""
    first = None
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for n_site in (5_000, 50_000):
            seconds, text = pool.apply(_timed, (n_site,))
            first = first or seconds
            print(f"{n_site:,} sites: {seconds:.0f} s, {seconds / first:.1f}x; {text}", flush=True)


def camels(options: argparse.Namespace) -> None:
    """The task of `time_series.py`, whose covariates include the position."""
    periods = time_series.reference()
    train, test, ungauged = (
        time_series.catchments(name, period, options.others)
        for name, period in (
            ("gauged", periods.TRAIN),
            ("gauged", periods.TEST),
            ("ungauged", periods.TEST),
        )
    )
    for field in (None, hvi.Matern()):
        began = time.perf_counter()
        approx = hvi.SiteEffectsApproximation(spatial=field)
        fit = hvi.solve(hbv.problem(train, approx=approx), SOLVER, key=0)
        print(f"spatial={field}: {time.perf_counter() - began:.0f} s, {fit.info.steps} visits")
        time_series.report("gauged", fit, test, "fitted")
        time_series.report("ungauged", fit, ungauged, "new")


def unsoda(_: argparse.Namespace) -> None:
    """Five folds of soil profiles, whose publication is mostly known, and of publications."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "accuracy"))
    real = importlib.import_module("real_problems")
    data = real.unsoda_sites(SHARED)
    for held_out in ("profile_group", "publication_id"):
        for groups in ([], ["publication_id"]):
            prob = real.unsoda(data, approx=hvi.SiteEffectsApproximation(groups=groups))
            scores = hvi.cross_validate(
                prob, key=0, folds=data.groups[held_out].astype(int) % 5
            ).pooled
            print(
                f"folds by {held_out}, {groups=}: RMSE {scores.rmse:.4f}, CRPS {scores.crps:.4f}, "
                f"90% intervals hold {scores.coverage:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, coverage, scaling, camels, unsoda)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--cases", nargs="*", choices=NAMES, default=NAMES)
    parser.add_argument("--sites", type=int, help="for accuracy, in place of each case's own")
    parser.add_argument("--studies", type=int, default=20, help="the data sets for coverage")
    parser.add_argument("--others", action="store_true", help="the other 100 gauged catchments")
    arguments = parser.parse_args()
    if arguments.part in ("camels", "unsoda") and not SHARED.is_dir():
        sys.exit(f"Skipped: the reference data are not at {SHARED}.")
    parts[arguments.part](arguments)
