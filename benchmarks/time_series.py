"""Models that step through time: the CAMELS-GB task beside its plain baseline, and their speed.

    python benchmarks/time_series.py task [--model gr4j] [--others] [--varying BETA] [--key 0]
    python benchmarks/time_series.py gradient|summary|scaling|lengths

`task` needs the reference data, ../shared/data/camels_gb. Its times count compiling, and neither
imports nor reading. The others run on simulated catchments, and take the best of several turns.
"""

import argparse
import importlib
import re
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hvi
from hvi._devices.placement import host_places
from hvi._model.parameters import Zeta
from hvi._objective.gradient import cotangent
from hvi._objective.loss import Objective
from hvi._predict.selection import select
from hvi.examples import hbv

CAMELS = Path(__file__).parents[2] / "shared" / "data" / "camels_gb"
SOLVER, N_DAY = hvi.HybridPosteriorSolver(), 1827


def best_times(*works: Callable[[], Any], turns: int = 7, in_a_row: int = 1) -> list[float]:
    """Taking turns spreads a passing load over all. In a row, each finds its own cache."""

    def seconds(work: Callable[[], Any]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(work())
        return time.perf_counter() - began

    times = [[[seconds(work) for _ in range(in_a_row)] for work in works] for _ in range(turns + 1)]
    return np.min(times[1:], (0, 2)).tolist()


def reference() -> Any:
    sys.path.insert(0, str(CAMELS))
    return importlib.import_module("hbv")


def catchments(name: str, period: slice, others: bool) -> hvi.SiteData:
    """The task's 100 gauged catchments or the other 100, or the ungauged ones."""
    dataset, covariates = reference().load(name, period)
    if name == "gauged":
        order = np.random.default_rng(0).permutation(200)
        dataset = dataset.isel(gauge_id=np.sort(order[100:] if others else order[:100]))
    return hvi.SiteData.from_xarray(
        dataset,
        site="gauge_id",
        covariates=covariates,
        drivers=["precipitation", "temperature", "pet"],
        observed=["discharge"],
        coords=["lat", "lon"],
    )


def report(name: str, fit: hvi.Fit, data: hvi.SiteData, sites: str) -> None:
    options = {"sites": sites, "noise": True, "outputs": "discharge", "quantiles": (0.05, 0.95)}
    summary = hvi.predict_summary(0, fit, data, n_sample_pred=400, **options)
    scores = hvi.score_prediction(summary, data, by="site")
    y_o, mean = data.y_o["discharge"], np.asarray(summary.y["discharge"].sel(stat="mean"))
    low, high = np.asarray(summary.y_rep["discharge"].sel(stat=["q5", "q95"]))
    inside, mean = (a[~np.isnan(y_o)] for a in ((low <= y_o) & (y_o <= high), mean))
    fifths = [f"{part.mean():.1%}" for part in np.array_split(inside[np.argsort(mean)], 5)]
    print(
        f"{name}: NSE {np.median(scores.nse):.3f}, its tenth percentile "
        f"{np.quantile(scores.nse, 0.1):.2f}, KGE {np.median(scores.kge):.3f}; 90% intervals hold "
        f"{inside.mean():.1%}, by fifth of predicted flow {', '.join(fifths)}",
        flush=True,
    )


def baseline() -> float:
    command = [sys.executable, "-B", "baseline.py", "dpl", "100", "600"]
    text = subprocess.run(command, cwd=CAMELS, capture_output=True, text=True, check=True).stdout
    print(text, end="", flush=True)
    return float(re.findall(r"wall (\d+) s", text)[0])


def task(options: argparse.Namespace) -> None:
    if not CAMELS.is_dir():
        sys.exit(f"Skipped: the reference data are not at {CAMELS}.")
    example, periods = importlib.import_module(f"hvi.examples.{options.model}"), reference()
    train, before = catchments("gauged", periods.TRAIN, options.others), baseline()
    began = time.perf_counter()
    fit = hvi.solve(example.problem(train, time_varying=options.varying), SOLVER, key=options.key)
    seconds = time.perf_counter() - began
    print(f"hvi: {seconds:.1f} s, {fit.info.steps} visits, {fit.info.reason}")
    print(f"That is {seconds / before:.2f} times the baseline's.", flush=True)
    report("gauged", fit, catchments("gauged", periods.TEST, options.others), "fitted")
    report("ungauged", fit, catchments("ungauged", periods.TEST, False), "new")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


def stage_P(prob: hvi.HybridProblem, n_draw: int) -> Callable[[], Any]:
    """The gradient at so many draws of each site, as a fit takes it."""
    batch, shape = select(prob).chunk(0, prob.n_site, True).batch.for_P, (n_draw, prob.n_site)
    zeta_M = np.random.default_rng(0).normal(size=(len(prob.theta_M), *shape)).astype("f4")
    zeta, objective = (
        Zeta(np.zeros((0, n_draw), "f4"), zeta_M),
        Objective(prob.model, host_places()),
    )
    return lambda: cotangent(objective, zeta, batch, np.ones(n_draw, "f4"))


def least_squares(data: hvi.SiteData, **changes: Any) -> hvi.HybridProblem:
    theta_M = {name: hbv.START[name] for name in hbv.BOUNDS}
    settings = {"py": hvi.neg_logden_indep_normal, "theta_M": theta_M, "likelihood_weight": 1}
    return hbv.problem(data.replace(y_sd=1.0), **settings | changes)


def gradient(_: argparse.Namespace) -> None:
    data, (low, high) = hbv.synthetic(0, 16, N_DAY), np.array(list(hbv.BOUNDS.values()), "f4").T
    x, y_o = jax.tree.map(lambda a: jnp.repeat(a.astype("f4"), 32, 0), (data.xP, data.y_o))
    plain = reference().hbv if CAMELS.is_dir() else lambda theta, x: hbv.model(theta, x)

    def loss(zeta: jax.Array, x: Any, y_o: Any) -> jax.Array:
        theta = dict(zip(hbv.BOUNDS, low + (high - low) * jax.nn.sigmoid(zeta), strict=True))
        return jnp.sum((plain(theta, x)["discharge"] - y_o["discharge"]) ** 2)

    by_vmap = jax.jit(jax.grad(lambda *a: jax.vmap(loss)(*a).sum()))
    zeta = jax.random.normal(jax.random.key(0), (512, len(low)))
    ours = [stage_P(least_squares(data, f=f), 32) for f in (hbv.model, plain)]
    times = best_times(lambda: by_vmap(zeta, x, y_o), *ours, turns=10, in_a_row=5)
    print(f"JAX {jax.__version__}, 512 lanes of {N_DAY} days")
    for name, seconds in zip(
        ("vmap of the scan", "StepModel", "the scan as f"), times, strict=True
    ):
        each = seconds / 512 / N_DAY * 1e9
        print(f"{name}: {each:.1f} ns a lane and day, {times[0] / seconds:.1f}x")


def summary(_: argparse.Namespace) -> None:
    prob, options = hbv.problem(hbv.synthetic(0, 100, 2921)), {"outputs": "discharge"}
    drawn = hvi.sample_posterior(0, prob).theta_M
    theta = {name: drawn.sel(par=name).data for name in hbv.BOUNDS}
    x = jax.tree.map(lambda a: jnp.asarray(a, "f4"), prob.train_data.xP)
    by_vmap = jax.jit(jax.vmap(jax.vmap(lambda *a: hbv.model(*a)["discharge"]), (0, None)))
    times = best_times(
        lambda: hvi.predict_summary(0, prob, **options),
        lambda: hvi.predict_hvi(0, prob, **options),
        lambda: by_vmap(theta, x),
        turns=4,
    )
    print("200 draws at 100 sites over 2,921 days")
    for name, seconds in zip(("predict_summary", "predict_hvi", "vmap"), times, strict=True):
        print(f"{name}: {seconds:.2f} s; the summary takes {times[0] / seconds:.2f} times that")


def scaling(_: argparse.Namespace) -> None:
    """A fit of 12 visits, with a warm-up of 36 days, when it is compiled and from a cold start."""
    warnings.simplefilter("ignore", hvi.ConvergenceWarning)
    f = hvi.StepModel(hbv.model.step, hbv.model.init, hbv.model.finish, warm_up=36)
    first = None
    for n_site, n_day in ((50, N_DAY), (50, 10 * N_DAY), (500, N_DAY)):
        prob, times = hbv.problem(hbv.synthetic(0, n_site, n_day), f=f), []
        for _turn in range(2):
            began = time.perf_counter()
            hvi.solve(prob, SOLVER, key=0, epochs=12)
            times.append(time.perf_counter() - began)
        cold, warm = np.divide(times, first := first or times)
        print(
            f"{n_site} sites, {n_day} days: cold {times[0]:.1f} s, {cold:.1f}x; "
            f"compiled {times[1]:.1f} s, {warm:.1f}x",
            flush=True,
        )


def lengths(_: argparse.Namespace) -> None:
    """A tenth of the sites have ten years, and the others 400 days."""
    data = hbv.synthetic(0, 100, 3650)
    padding = np.arange(3650) >= np.where(np.arange(100) % 10, 400, 3650)[:, None]
    y_o, xP = jax.tree.map(lambda a: np.where(padding, np.nan, a), (data.y_o, data.xP))
    ragged = data.replace(xP=xP, y_o=y_o)
    whole, own = best_times(*(stage_P(least_squares(sites), 32) for sites in (data, ragged)))
    print(
        f"They have {1 - padding.mean():.2f} of the rows, and take {own / whole:.2f} of the time."
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (task, gradient, summary, scaling, lengths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", choices=("hbv", "gr4j"), default="hbv")
    parser.add_argument("--others", action="store_true", help="the other 100 gauged catchments")
    parser.add_argument("--varying", nargs="*", default=(), help="parameters that vary in time")
    parser.add_argument("--key", type=int, default=0)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
