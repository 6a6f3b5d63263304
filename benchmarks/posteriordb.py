"""Six posteriors from posteriordb, fitted pooled and as one site, against Stan's reference draws.

    python benchmarks/posteriordb.py [case ...] [--keys 3] [--forms pooled site]

The models and the reference are read from `../shared/data/posteriordb`. A row gives the worst of
all parameters and keys: the gap between means in the reference's sds, and the range of sd ratios.
"""

import argparse
import importlib.util
import time
import warnings
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

import hvi

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data" / "posteriordb"
NAMES = ("lynx_hare", "saturable_elimination", "kilpisjarvi", "garch", "arma", "ar5")
FORMS = ("pooled", "site")

# The target. With these models, 2,500 draws of NUTS have gaps to 0.13 and sd ratios to 1.15.
MOST_GAP = 0.25
MOST_SD_ERROR = 0.15
# Gives means to 0.02 sds, and sds to 1%.
N_DRAW = 4000


class Outcome(NamedTuple):
    gap: float
    least_ratio: float
    most_ratio: float
    findings: set[str]
    seconds: float

    @property
    def on_target(self) -> bool:
        sd_error = max(1 - self.least_ratio, self.most_ratio - 1)
        return self.gap <= MOST_GAP and sd_error <= MOST_SD_ERROR


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def load_cases() -> ModuleType:
    spec = importlib.util.spec_from_file_location("posteriordb_cases", FOLDER / "cases.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def attempt(cases: ModuleType, name: str, prob: hvi.HybridProblem, key: int) -> Outcome:
    began = time.perf_counter()
    fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=key, progress=False)
    seconds = time.perf_counter() - began
    drawn = hvi.sample_posterior(key, fit, n_sample_pred=N_DRAW)
    draws = drawn.theta_M if prob.theta_M else drawn.theta_P
    gaps = cases.gaps(name, lambda parameter: draws.sel(par=parameter))
    findings = {finding.name for finding in hvi.check(key, fit).findings}
    return Outcome(*gaps, findings, seconds)


def cells(found: list[Outcome]) -> list[str]:
    gap = np.max([one.gap for one in found])
    least = np.min([one.least_ratio for one in found])
    most = np.max([one.most_ratio for one in found])
    n_flagged = sum(bool(one.findings) for one in found)
    findings = ", ".join(sorted(set().union(*(one.findings for one in found))))
    return [
        f"{gap:.2f}",
        f"{least:.2f} to {most:.2f}",
        f"{sum(one.on_target for one in found)} of {len(found)}",
        f"{n_flagged}: {findings}" if n_flagged else "0",
        f"{sum(not (one.on_target or one.findings) for one in found)}",
        f"{np.median([one.seconds for one in found]):.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(NAMES))
    parser.add_argument("--keys", type=int, default=3, help="so many keys a case")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    args = parser.parse_args()
    unknown = set(args.cases) - set(NAMES)
    if unknown:
        parser.error(f"no case {', '.join(sorted(unknown))}. There are: {', '.join(NAMES)}")
    if args.keys < 1:
        parser.error("--keys must be at least 1")
    if not (FOLDER / "cases.py").exists():
        print(f"Skipped: the models and their reference draws are not in {FOLDER}.")
        return
    warnings.simplefilter("ignore")
    cases = load_cases()
    row("case", "form", "gap", "sd ratios", "on target", "flagged", "silently off", "median s")
    for name in args.cases or NAMES:
        for form in args.forms:
            try:
                prob = cases.problem(name, pooled=form == "pooled")
                found = [attempt(cases, name, prob, key) for key in range(args.keys)]
            except Exception as error:  # so that one case does not hide the others
                row(name, form, f"raised {error!r}")
            else:
                row(name, form, *cells(found))


if __name__ == "__main__":
    main()
