"""What a fit learns of the covariates: its error, its intervals, and its time.

    python benchmarks/covariate_effects.py error [effect ...] [--seeds 4] [--first 0]
    python benchmarks/covariate_effects.py coverage [--deep] [--seeds 4]
    python benchmarks/covariate_effects.py time

`../shared/data/covariate_effects/studies.py` simulates the curves, and its baselines need
scikit-learn. An error is that of the mean log parameters at 400 new sites, as a mean over seeds.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Bool, Float

import hvi

Study = Any  # of the reference module
Covariates = Float[np.ndarray, "site covariate"]
Effects = Float[np.ndarray, "site par"]

STUDIES = Path(__file__).resolve().parents[2] / "shared" / "data" / "covariate_effects"
LEAST_ERROR = 0.03  # a baseline's counts as at least this
NETWORKS = {
    "default": None,
    "linear": lambda key, n_in, n_out: hvi.MLP.create(key, [n_in, n_out]),
    "deep": lambda key, n_in, n_out: hvi.MLP.create(key, [n_in, 32, 32, n_out]),
}


def interactions(x: Covariates) -> Effects:
    each = x[:, 0] * x[:, 1], np.tanh(x[:, 1] + x[:, 2]) * x[:, 0], np.sin(x[:, 2] - x[:, 3])
    return 0.25 * np.stack(each, 1)


def thresholds(x: Covariates) -> Effects:
    each = x[:, 0] > 0.5, np.maximum(x[:, 1], 0), (x[:, 2] < -0.3) * 1.0
    return 0.4 * np.stack(each, 1)


def small_slopes(x: Covariates) -> Effects:
    slopes = np.random.default_rng(7).normal(size=(x.shape[1], 3))
    return 0.25 * x @ slopes / np.sqrt(x.shape[1])


FURTHER = {"interactions": interactions, "thresholds": thresholds, "small slopes": small_slopes}
SIZES = [
    ("interactions", 100, 5),
    ("interactions", 300, 8),
    ("thresholds", 100, 5),
    ("thresholds", 300, 8),
    ("small slopes", 100, 15),
    ("small slopes", 300, 30),
]


def reference() -> ModuleType:
    if not STUDIES.exists():
        raise SystemExit(f"This needs the reference data, {STUDIES}.")
    sys.path.insert(0, str(STUDIES))
    import studies

    return studies


def curve(theta: dict[str, jnp.ndarray], x: dict[str, jnp.ndarray]) -> jnp.ndarray:
    return theta["a"] * x["t"] / (theta["b"] + x["t"]) * jnp.exp(-theta["c"] * x["t"] / 10)


def fitted(study: Study, network: str = "default") -> hvi.Fit:
    prob = hvi.HybridProblem(
        f=curve,
        g=NETWORKS[network],
        train_data=hvi.SiteData(study.x, {"t": study.t}, study.y, y_sd=reference().NOISE),
        theta_M=dict.fromkeys("abc", 1.0),
        priors=dict.fromkeys("abc", dist.LogNormal(0, 1)),
    )
    return hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0, progress=False)


def holds(draws: Float[np.ndarray, "draw ..."], truth: np.ndarray) -> Bool[np.ndarray, "..."]:
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    return (low < truth) & (truth < high)


def judged(study: Study, network: str = "default") -> tuple[float, float, float]:
    """The error, and the shares of new sites and of slopes other than zero that are held."""
    fit = fitted(study, network)
    new = hvi.SiteData(study.x_new, {"t": study.t[:1]}, site_ids=10**6 + np.arange(400))
    centres = np.log(np.asarray(hvi.predict_point_hvi(fit, new).theta_M))
    draws = np.log(np.asarray(hvi.sample_posterior(0, fit, new, n_sample_pred=400).theta_M))
    slopes = holds(np.asarray(hvi.sample_population(0, fit).slope), study.slope)
    slopes = slopes[np.abs(study.slope) > 1e-9]
    held = holds(draws, study.zeta_new).mean()
    return reference().error(study, centres), held, slopes.mean() if slopes.size else np.nan


def baselines(study: Study) -> list[float]:
    return [reference().error(study, one) for one in reference().two_stage(study)]


def simulated(name: str, n_site: int, n_covariate: int, seeds: Sequence[int]) -> list[Study]:
    effect = (reference().EFFECTS | FURTHER)[name]
    return [reference().simulate(effect, n_site, n_covariate, seed) for seed in seeds]


def error(arguments: argparse.Namespace, seeds: Sequence[int]) -> None:
    print("| effects | sites x covariates | lasso | GP | hvi | ratio | new sites | slopes |")
    for name, *size in reference().STUDIES + SIZES:
        if name in (arguments.effects or [name]):
            studies = simulated(name, *size, seeds)
            lasso, process = np.mean([baselines(study) for study in studies], axis=0)
            own, held, slopes = np.mean([judged(study) for study in studies], axis=0)
            ratio = own / max(min(lasso, process), LEAST_ERROR)
            errors = f"{lasso:.3f} | {process:.3f} | {own:.3f} | {ratio:.2f}"
            print(f"| {name} | {size[0]} x {size[1]} | {errors} | {held:.0%} | {slopes:.0%} |")


def coverage(arguments: argparse.Namespace, seeds: Sequence[int]) -> None:
    network = "deep" if arguments.deep else "default"
    print("| sites x covariates | linear: error, new sites held | curved |")
    for size in (30, 3), (30, 30), (100, 9), (300, 20), (1000, 3), (1000, 30):
        cells = []
        for name in "linear", "curved":
            results = [judged(study, network) for study in simulated(name, *size, seeds)]
            own, held, _ = np.mean(results, axis=0)
            cells.append(f"{own:.3f}, {held:.1%}")
        print(f"| {size[0]} x {size[1]} | {' | '.join(cells)} |")


def one_fit(arguments: argparse.Namespace, seeds: Sequence[int]) -> None:
    network, n_site, n_covariate = arguments.effects
    (study,) = simulated("curved", int(n_site), int(n_covariate), [0])
    began = time.perf_counter()
    fitted(study, network)
    print(time.perf_counter() - began)


def timed(arguments: argparse.Namespace, seeds: Sequence[int]) -> None:
    """Each fit has a process of its own, and counts all but the imports."""
    print(f"| sites x covariates | {' | '.join(NETWORKS)} |")
    for size in ("100", "8"), ("1000", "30"), ("10000", "8"), ("100000", "8"):
        commands = ([sys.executable, __file__, "one", network, *size] for network in NETWORKS)
        seconds = [float(subprocess.check_output(command)) for command in commands]
        print(f"| {' x '.join(size)} | {' | '.join(f'{one:.1f}' for one in seconds)} |")


def main() -> None:
    jobs = {"error": error, "coverage": coverage, "time": timed, "one": one_fit}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("effects", nargs="*", help="for error; the default is all")
    parser.add_argument("--seeds", type=int, default=4, help="so many data sets a study")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--deep", action="store_true", help="two hidden layers of 32 as g")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    jobs[arguments.job](arguments, range(arguments.first, arguments.first + arguments.seeds))


if __name__ == "__main__":
    main()
