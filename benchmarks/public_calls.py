"""The seconds of each public call, the first time and again, at a small and a large size.

    python benchmarks/public_calls.py small|large [call ...] [--profile]

The model is a daily crop water balance with errors that last, which nothing in hvi was tuned to.
"""

import argparse
import cProfile
import pstats
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
from scipy import signal

import hvi

SIZES = {"small": (12, 200), "large": (300, 1500)}  # sites and days
TYPICAL = {"capacity": 80.0, "crop": 0.8, "drainage": 0.05}
SOLVER = hvi.HybridPosteriorSolver()


def day(theta: dict, water: jax.Array, x: dict) -> tuple[jax.Array, jax.Array]:
    wetness = water / (water + 0.3 * theta["capacity"])
    used = theta["crop"] * x["demand"] * wetness
    drained = theta["drainage"] * water * jax.nn.sigmoid(4 * (water / theta["capacity"] - 1))
    return jnp.maximum(water + x["rain"] - used - drained, 0.1), used


MODEL = hvi.StepModel(day, lambda theta, x: 0.5 * theta["capacity"], warm_up=30)


def problem(n_site: int, n_day: int) -> hvi.HybridProblem:
    rng = np.random.default_rng(0)
    soil = rng.normal(size=(n_site, 4))
    logs = 0.2 * soil[:, :3] + 0.1 * rng.normal(size=(n_site, 3))
    theta = {name: value * np.exp(logs[:, k]) for k, (name, value) in enumerate(TYPICAL.items())}
    season = 3 - 2.5 * np.cos(2 * np.pi * np.arange(n_day) / 365)
    weather = {
        "rain": rng.gamma(0.3, 7, (n_site, n_day)),
        "demand": season * rng.uniform(0.6, 1.4, (n_site, n_day)),
    }
    errors = signal.lfilter([0.15], [1, -0.8], rng.normal(size=(n_site, n_day)))
    observed = np.asarray(jax.vmap(MODEL)(theta, weather)) + errors
    observed[rng.uniform(size=observed.shape) < 0.2] = np.nan
    dates = np.datetime64("2015-01-01") + np.arange(n_day)
    return hvi.HybridProblem(
        f=MODEL,
        train_data=hvi.SiteData(soil, weather, observed, y_sd=0.25, obs_labels=dates),
        theta_M=TYPICAL,
        priors={name: dist.LogNormal(np.log(value), 0.5) for name, value in TYPICAL.items()},
    )


def calls(fit: hvi.Fit, folder: Path) -> dict[str, Callable[[], Any]]:
    """Later ones read the results of earlier ones."""
    data = fit.probo.train_data
    made = {}

    def kept(name: str, make: Callable[[], Any]) -> Any:
        return made[name] if name in made else made.setdefault(name, make())

    def pred() -> hvi.Prediction:
        return kept("pred", lambda: hvi.predict_hvi(0, fit, noise=True))

    def loaded() -> hvi.Fit:
        kept("file", lambda: hvi.save(folder / "kept.hvi", fit))
        return hvi.load(folder / "kept.hvi", f=MODEL)

    return {
        "summary": lambda: repr(hvi.summary(fit)),
        "check": lambda: hvi.check(0, fit),
        "sample_posterior": lambda: hvi.sample_posterior(0, fit),
        "sample_population": lambda: hvi.sample_population(0, fit),
        "predict_point_hvi": lambda: hvi.predict_point_hvi(fit),
        "predict_hvi": lambda: hvi.predict_hvi(0, fit),
        "predict_hvi, noise": lambda: hvi.predict_hvi(0, fit, noise=True),
        "predict_summary": lambda: hvi.predict_summary(0, fit, noise=True),
        "fill_gaps": lambda: hvi.fill_gaps(0, fit),
        "simulate": lambda: hvi.simulate(0, fit),
        "score": lambda: hvi.score(0, fit),
        "score, by month": lambda: hvi.score(0, fit, over="month"),
        "score_prediction": lambda: hvi.score_prediction(pred(), data),
        "condition": lambda: hvi.condition(0, fit, data.subset(np.arange(6)), sites="new"),
        "loo": lambda: hvi.loo(0, fit),
        "log_evidence": lambda: hvi.log_evidence(0, fit),
        "pareto_k": lambda: hvi.pareto_k(0, fit),
        "elbo_components": lambda: hvi.elbo_components(0, fit),
        "explained_variance": lambda: hvi.explained_variance(fit),
        "covariate_effects": lambda: hvi.covariate_effects(fit, key=0),
        "cross_validate": lambda: hvi.cross_validate(fit, key=0, k=2, n_sample_pred=100),
        "plot_series": lambda: hvi.plot_series(pred(), data, sites=[0, 1]),
        "plot_calibration": lambda: hvi.plot_calibration(pred(), data),
        "plot_observed_vs_predicted": lambda: hvi.plot_observed_vs_predicted(pred(), data),
        "plot_covariate_effects": lambda: hvi.plot_covariate_effects(fit),
        "plot_pairs": lambda: hvi.plot_pairs(pred()),
        "to_datatree": lambda: hvi.to_datatree(pred(), data),
        "save": lambda: hvi.save(folder / "fit.hvi", fit),
        "load": loaded,
    }


def seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(call())
    plt.close("all")
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("calls", nargs="*", help="the default is all")
    parser.add_argument("--profile", action="store_true", help="of each second call")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    warnings.simplefilter("ignore")
    prob = problem(*SIZES[options.size])
    fits = []
    times = [seconds(lambda: fits.append(hvi.solve(prob, SOLVER, key=0))) for _ in range(2)]
    print(f"| call | first | again |\n| solve | {times[0]:.1f} | {times[1]:.1f} |")
    with tempfile.TemporaryDirectory() as folder:
        for name, call in calls(fits[0], Path(folder)).items():
            if name in (options.calls or [name]):
                first = seconds(call)
                profile = cProfile.Profile()
                again = profile.runcall(seconds, call) if options.profile else seconds(call)
                print(f"| {name} | {first:.1f} | {again:.1f} |")
                if options.profile:
                    pstats.Stats(profile).sort_stats("tottime").print_stats(8)


if __name__ == "__main__":
    main()
