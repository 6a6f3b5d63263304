"""Coverage of 90% intervals of site parameters, where covariates explain the sites only partly.

python benchmarks/calibration.py [--repeats 5] [--covariates-only] [sites ...]
"""

import argparse
import warnings
from typing import Any

import numpy as np

import hvi
from hvi.examples import double_mm

UNEXPLAINED, N_NEW = 0.2, 1000


def covered(pred: hvi.Prediction, truth: dict[str, np.ndarray]) -> np.ndarray:
    """The share of sites whose true value lies in its interval, for each parameter."""
    low, high = np.quantile(np.asarray(pred.theta_M), [0.05, 0.95], axis=0)
    true = np.stack([truth[name] for name in pred.theta_M.coords["par"]], axis=1)
    return ((low <= true) & (true <= high)).mean(axis=0)


def coverage(n_site: int, seed: int, approx: Any) -> np.ndarray:
    """Coverage at fitted sites and at new ones, (2, parameter), after a default fit."""
    fitted = double_mm.synthetic(seed, n_site, unexplained=UNEXPLAINED)
    new = double_mm.synthetic(1000 + seed, N_NEW, unexplained=UNEXPLAINED)
    prob = double_mm.problem(
        "omit_r0", train_data=fitted.data, test_data=None, n_batch=None, approx=approx
    )
    probo = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=seed).probo
    return np.array(
        [
            covered(hvi.sample_posterior(seed, probo, data, n_sample_pred=400), sites.theta)
            for data, sites in ((None, fitted), (new.data, new))
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", nargs="*", type=int, default=[50, 500, 5000])
    parser.add_argument("--repeats", type=int, default=5, help="data sets of each size")
    parser.add_argument("--covariates-only", action="store_true", help="use no site effects")
    args = parser.parse_args()
    approx = hvi.MeanHVIApproximation() if args.covariates_only else hvi.SiteEffectsApproximation()
    warnings.simplefilter("ignore", hvi.SiteVariationWarning)
    print("| sites | fitted: r1, K1 | range | new: r1, K1 | range |\n" + "|---" * 5 + "|")
    for n_site in args.sites:
        found = np.array([coverage(n_site, seed, approx) for seed in range(args.repeats)])
        cells = [
            ", ".join(f"{share:.1%}" for share in part.mean(axis=0))
            + f" | {part.mean(axis=1).min():.0%} to {part.mean(axis=1).max():.0%}"
            for part in found.swapaxes(0, 1)
        ]
        print(f"| {n_site:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
