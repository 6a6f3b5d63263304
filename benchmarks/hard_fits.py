"""How often a fit with no options is right on hard models, and whether the rest say they are not.

    python benchmarks/hard_fits.py [case ...] [--keys 25] [--first 0]

A key sets both the simulated data and the fit. A fit is judged by the truth alone, on the log scale
of each parameter. It is right where all of these hold:

- Each global, and each mean and sd of the population, is within 4 posterior sds of its truth. The
  population's truth is what the simulated sites realised, about their regression on the covariates.
- None of those posteriors is absurdly wide: a global's or a mean's sd is at most half the prior's,
  and an sd's at most half its truth.
- No site's log likelihood at its fitted centre is more than 10 below that at its true parameters.

A wrong fit says so where it has not converged, `solve` warned, or `hvi.check` finds something. A
fit that raises is counted apart. The seconds are those of `solve`; a case's first key compiles.
"""

import argparse
import importlib.util
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from hard_fits_cases import CASES, PRIOR_SD, Case, Study

import hvi

# An exact Gaussian posterior misses by so many sds once in 16,000 quantities, and a run of all
# cases with 25 keys has about 4,000.
MOST_SDS = 4.0
# The data of each case shrink every prior by far more than this.
WIDEST = 0.5
# In nats. A right centre is as a rule above the truth, and a wrong mode is tens of nats below it.
MOST_LOST = 10.0
# Gives means to 0.03 sds.
N_DRAW = 1000

VERDICTS = ("right", "wrong, and said so", "silently wrong", "raised")
RIGHT, SAID, SILENT, RAISED = VERDICTS


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""
    seconds: float = np.nan
    steps: float = np.nan


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def realised_sd(case: Case, study: Study, name: str) -> float:
    """Of a parameter's logs, about their regression on the covariates."""
    design = np.ones((case.n_site, 1))
    if case.n_covariate:
        design = np.hstack([design, study.data.xM])
    squares = np.linalg.lstsq(design, np.log(study.theta_M[name]), rcond=None)[1]
    return float(np.sqrt(squares[0] / (case.n_site - design.shape[1])))


def misses(label: str, draws: np.ndarray, truth: float, scale: float) -> Iterator[str]:
    mean = np.mean(draws, dtype=float)
    sd = np.std(draws, dtype=float)
    if not (abs(mean - truth) <= MOST_SDS * sd and sd <= WIDEST * scale):
        yield f"{label} is {mean:.3f} +- {sd:.2g} for {truth:.3f}"


def faults_above_sites(case: Case, study: Study, fit: hvi.Fit) -> Iterator[str]:
    theta_P = hvi.sample_posterior(0, fit, n_sample_pred=N_DRAW).theta_P
    for name, truth in study.theta_P.items():
        draws = np.log(np.asarray(theta_P.sel(par=name), float))
        yield from misses(f"log {name}", draws, np.log(truth), PRIOR_SD)
    population = hvi.sample_population(0, fit, N_DRAW)
    for name, truths in study.theta_M.items():
        draws = np.asarray(population.mean.sel(par=name))
        yield from misses(f"mean {name}", draws, np.log(truths).mean(), PRIOR_SD)
    for name in case.effects:
        truth = realised_sd(case, study, name)
        yield from misses(f"sd {name}", np.asarray(population.sd.sel(par=name)), truth, truth)


def faults_of_sites(case: Case, study: Study, fit: hvi.Fit) -> Iterator[str]:
    centre = hvi.predict_point_hvi(fit)
    theta_P = {name: np.asarray(centre.theta_P.sel(par=name)) for name in case.theta_P}
    theta_M = {name: np.asarray(centre.theta_M.sel(par=name)) for name in case.theta_M}
    at_truth = case.log_likelihoods(study.theta_P, study.theta_M, study.data.y_o)
    lost = at_truth - case.log_likelihoods(theta_P, theta_M, study.data.y_o)
    n_off = np.sum(~(lost <= MOST_LOST))
    if n_off:
        yield f"{n_off} sites fit worse than the truth, site {lost.argmax()} by {lost.max():.3g}"


def admission(fit: hvi.Fit, warned: list[warnings.WarningMessage]) -> str:
    """How hvi says that a fit is wrong, or nothing."""
    if not fit.info.converged:
        return f"stopped by {fit.info.reason!r}"
    categories = {w.category.__name__ for w in warned if issubclass(w.category, UserWarning)}
    if categories:
        return ", ".join(sorted(categories))
    return ", ".join(f"check: {finding.name}" for finding in hvi.check(0, fit).findings)


def attempt(case: Case, unsolved: hvi.HybridProblem, key: int) -> Outcome:
    study = case.simulate(key)
    prob = unsolved.replace(train_data=study.data)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        began = time.perf_counter()
        fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=key, progress=False)
        seconds = time.perf_counter() - began
    faults = "; ".join([*faults_above_sites(case, study, fit), *faults_of_sites(case, study, fit)])
    if not faults:
        return Outcome(RIGHT, "", seconds, fit.info.steps)
    said = admission(fit, warned)
    if said:
        return Outcome(SAID, f"{faults} ({said})", seconds, fit.info.steps)
    return Outcome(SILENT, faults, seconds, fit.info.steps)


def outcomes(case: Case, keys: range) -> Iterator[Outcome]:
    # One problem for all keys, so that they share compiled code.
    unsolved = case.problem(case.simulate(keys[0]).data)
    for key in keys:
        try:
            yield attempt(case, unsolved, key)
        except Exception as error:
            yield Outcome(RAISED, repr(error))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--keys", type=int, default=25, help="so many keys a case")
    parser.add_argument("--first", type=int, default=0, help="the first key")
    args = parser.parse_args()
    unknown = set(args.cases) - set(CASES)
    if unknown:
        parser.error(f"no case {', '.join(sorted(unknown))}. There are: {', '.join(CASES)}")
    if args.keys < 1:
        parser.error("--keys must be at least 1")
    keys = range(args.first, args.first + args.keys)
    warnings.simplefilter("ignore")
    totals = Counter()
    row("case", *VERDICTS, "median s", "median steps")
    for name in args.cases or CASES:
        case = CASES[name]
        if case.needs and not importlib.util.find_spec(case.needs):
            print(f"{name} is skipped: it needs {case.needs}.")
            continue
        found = list(outcomes(case, keys))
        counts = Counter(outcome.verdict for outcome in found)
        totals += counts
        seconds = np.nanmedian([outcome.seconds for outcome in found])
        steps = np.nanmedian([outcome.steps for outcome in found])
        row(name, *(counts[verdict] for verdict in VERDICTS), f"{seconds:.1f}", f"{steps:.0f}")
        for key, outcome in zip(keys, found, strict=True):
            if outcome.verdict != RIGHT:
                print(f"    key {key}, {outcome.verdict}: {outcome.reason}", flush=True)
    if totals:
        row("all", *(f"{totals[v]} ({totals[v] / totals.total():.1%})" for v in VERDICTS), "", "")


if __name__ == "__main__":
    main()
