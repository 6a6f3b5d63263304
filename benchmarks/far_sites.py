"""Soil respiration at sites that were left out, some of which lie far beyond all the others.

    python benchmarks/far_sites.py

It needs ../shared/data/cosore_respiration. The covariates are the latitude and the elevation.
"""

import runpy
import sys
import warnings
from pathlib import Path

import numpy as np

import hvi

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
N_FOLD = 5
N_SPLIT = 3


def scores(prob: hvi.HybridProblem, seed: int) -> tuple[float, float]:
    """Of one split into folds: the RMSE of the log flux, and the share in 90% intervals."""
    data = prob.train_data
    fold = np.random.default_rng(seed).permutation(data.n_site) % N_FOLD
    errors = []
    held = []
    for k in range(N_FOLD):
        train = data.subset(np.flatnonzero(fold != k))
        test = data.subset(np.flatnonzero(fold == k))
        fit = hvi.solve(prob.replace(train_data=train), hvi.HybridPosteriorSolver(), key=k)
        pred = hvi.predict_hvi(0, fit, test, noise=True)
        seen = ~np.isnan(test.y_o)
        errors.append((np.log(np.asarray(pred.y)).mean(axis=0) - np.log(test.y_o))[seen])
        held.append(float(hvi.score_prediction(pred, test).coverage) * seen.sum())
    errors = np.concatenate(errors)
    return np.sqrt(np.mean(errors**2)), np.sum(held) / len(errors)


def main() -> None:
    if not (SHARED / "data" / "cosore_respiration").is_dir():
        sys.exit(f"Skipped: the reference data are not in {SHARED}.")
    warnings.simplefilter("ignore", hvi.DataWarning)
    real = runpy.run_path(str(ROOT / "tests" / "accuracy" / "real_problems.py"))
    prob = real["cosore"](SHARED, lambda days: days.tsoil_c.notna() & (days.suspect == 0))
    for seed in range(N_SPLIT):
        rmse, held = scores(prob, seed)
        print(f"RMSE of the log flux {rmse:.3f}; 90% intervals hold {held:.1%}", flush=True)


if __name__ == "__main__":
    main()
