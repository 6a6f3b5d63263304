"""How compiling grows with the number of parameters: 30 against 3, each in a fresh process.

    python benchmarks/compiling.py [--globals] [--repeats N] [approximation ...]

The times are CPU seconds from a cold start, tracing included, with no cache of programs. `solve`
takes one epoch, so nearly all of its time is compiling. The process model is one matrix product,
whose own cost hardly grows.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import hvi

FEW, MANY = 3, 30
N_SITE, N_OBS = 64, 40
CASES = {
    "mean": (hvi.MeanHVIApproximation(), hvi.HybridPosteriorSolver()),
    "var_sep": (hvi.MeanVarSepHVIApproximation(), hvi.HybridPosteriorSolver()),
    "scaling": (hvi.MeanScalingHVIApproximation(), hvi.HybridPosteriorSolver()),
    "site_effects": (hvi.SiteEffectsApproximation(), hvi.HybridPosteriorSolver()),
}


def product(theta: Any, x: Any) -> Any:
    return x["design"] @ jnp.stack(list(theta.values()))


def problem(approx: Any, n_M: int, n_P: int) -> hvi.HybridProblem:
    """A regression at each site. Normal and log-normal priors alternate, and no two are alike."""
    rng, names = np.random.default_rng(0), [f"p{k}" for k in range(n_M + n_P)]
    design = rng.normal(size=(N_SITE, N_OBS, len(names)))
    y = design.sum(axis=2) + rng.normal(size=(N_SITE, N_OBS))
    kinds = dist.Normal, dist.LogNormal
    return hvi.HybridProblem(
        f=product,
        train_data=hvi.SiteData(rng.normal(size=(N_SITE, 3)), {"design": design}, y, y_sd=1.0),
        theta_M=dict.fromkeys(names[:n_M], 1.0),
        theta_P=dict.fromkeys(names[n_M:], 1.0),
        priors={name: kinds[k % 2](k / 100, 0.5 + k / 100) for k, name in enumerate(names)},
        approx=approx,
        n_batch=16,
    )


def measure(case: str, n_M: int, n_P: int) -> list[float]:
    """The seconds of a first `solve`, the problem's building included, and of `predict_hvi`."""
    warnings.simplefilter("ignore")
    approx, solver = CASES[case]
    jax.block_until_ready(jnp.zeros(1) + 1)  # starting JAX is the same for any size
    began = time.process_time()
    fit = hvi.solve(problem(approx, n_M, n_P), solver, key=0, epochs=1, progress=False)
    solved = time.process_time()
    hvi.predict_hvi(0, fit, n_sample_pred=16)
    return [solved - began, time.process_time() - solved]


def in_fresh_process(case: str, n_M: int, n_P: int) -> list[float]:
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, __file__, "--measure", str(n_M), str(n_P), case]
    return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--globals", action="store_true", help="let the globals grow as well")
    parser.add_argument("--repeats", type=int, default=1, help="take the least of so many times")
    parser.add_argument("--measure", type=int, nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return print(json.dumps(measure(*args.cases, *args.measure)))
    print(f"JAX {jax.__version__}; CPU seconds with {FEW} and with {MANY} parameters")
    print("| approximation | solve | ratio | predict_hvi | ratio |")
    print("|---" * 5 + "|")
    for case in args.cases:
        sizes = [(n, n if args.globals else 2) for n in (FEW, MANY)]
        runs = [[in_fresh_process(case, *size) for size in sizes] for _ in range(args.repeats)]
        cells = [f"{few:.1f}, {many:.1f} | {many / few:.2f}" for few, many in np.min(runs, 0).T]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
