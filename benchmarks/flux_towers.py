"""A carbon model at FLUXNET towers with no option set: the fit's time, and its annual GPP.

    python benchmarks/flux_towers.py [--covariates-only]

It needs ../shared/data/fluxnet_monthly, whose `dalec.py` has the model, the split and the scores.
"""

import argparse
import runpy
import sys
import time
from pathlib import Path

import numpy as np

import hvi

TASK = Path(__file__).parents[2] / "shared" / "data" / "fluxnet_monthly" / "dalec.py"
N_DRAW = 400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--covariates-only", action="store_true", help="MeanHVIApproximation")
    parser.add_argument("--key", type=int, default=0)
    args = parser.parse_args()
    if not TASK.exists():
        sys.exit(f"Skipped: {TASK} is absent.")
    task = runpy.run_path(str(TASK))
    train, later, new = task["split"]()
    plain = {"approx": hvi.MeanHVIApproximation(), "likelihood_weight": 1, "model_error": None}
    options = plain if args.covariates_only else {}

    began = time.perf_counter()
    fit = hvi.solve(task["problem"](train, **options), hvi.HybridPosteriorSolver(), key=args.key)
    seconds = time.perf_counter() - began
    print(f"{seconds:.0f} s, {fit.info.reason} after {fit.info.steps:,} steps", flush=True)

    for title, data, sites in (("new towers", new, "new"), ("later years", later, "fitted")):
        options = {"sites": sites, "noise": True, "outputs": "gpp", "n_sample_pred": N_DRAW}
        pred = hvi.predict_hvi(1, fit, data, **options)
        mean = np.asarray(pred.y["gpp"]).mean(axis=0)
        scores = task["scores"](np.asarray(pred.y_rep["gpp"]), data.y_o["gpp"], mean)
        print(
            f"{title}: RMSE of months {scores['month_rmse']:.2f}, of years "
            f"{scores['year_rmse']:.0f}; 90% intervals hold {scores['year_cover']:.0%} of "
            f"{scores['year_n']} years"
        )


if __name__ == "__main__":
    main()
