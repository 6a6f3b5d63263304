"""Total many sites from a saved fit, and give the time and the peak memory.

    python benchmarks/totals.py [--sites 100000]

Each case runs in its own process, so that its peak resident memory is its own. That is the whole
process's: Python and JAX, the fit, the data, compiling and summing. The target for a total of
100,000 sites is under 1 GB.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
from streaming import peak_megabytes

import hvi

DAYS = np.arange("2001-01", "2001-04", dtype="M8[D]")
N_REGION = 20
CASES = ("total", "by region and month", "monthly peaks", "scenario", "noise", "plot_predictive")


def day(theta: dict, state: dict, x: dict) -> tuple[dict, dict]:
    store = state["store"] + x["rain"]
    flow = theta["k"] * store
    return {"store": store - flow}, {"flow": flow}


BUCKET = hvi.StepModel(day, lambda theta, x: {"store": 0.0})


def sites(n_site: int, seed: int) -> hvi.SiteData:
    """With 3 covariates and 90 days of rain and flow, in float32."""
    rng = np.random.default_rng(seed)
    xM = rng.standard_normal((n_site, 3), np.float32)
    rain = rng.standard_exponential((n_site, len(DAYS)), np.float32)
    k = 1 / (1 + np.exp(1 - 0.5 * xM[:, 0] - 0.3 * rng.normal(size=n_site)))
    flow = 0.1 * rng.standard_normal(rain.shape, np.float32)
    state = {"store": 0.0}
    for row in range(len(DAYS)):
        state, outputs = day({"k": k}, state, {"rain": rain[:, row]})
        flow[:, row] += outputs["flow"]
    return hvi.SiteData(
        xM,
        {"rain": rain},
        {"flow": flow},
        y_sd=0.1,
        site_ids=seed * 10**7 + np.arange(n_site),
        obs_labels=DAYS,
        groups={"region": np.arange(n_site) % N_REGION},
    )


def prepare(path: Path) -> None:
    priors = {"k": dist.Uniform(0.0, 1.0)}
    prob = hvi.HybridProblem(f=BUCKET, train_data=sites(100, 0), theta_M={"k": 0.3}, priors=priors)
    hvi.save(path, hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0))


def measured(path: Path, n_site: int, case: str) -> tuple[float, float]:
    fit = hvi.load(path, f=BUCKET)
    data = sites(n_site, 1)
    options = {
        "by region and month": {"by": "region", "over": "month"},
        "monthly peaks": {"quantity": lambda y, theta, x: y["flow"].max(), "over": "month"},
        "noise": {"noise": True},
    }.get(case, {})
    if case == "scenario":
        options = {"against": data.replace(xP={"rain": 0.9 * data.xP["rain"]})}
    start = time.perf_counter()
    if case == "plot_predictive":
        hvi.plot_predictive(0, fit, data=data).savefig(path.with_suffix(".png"))
    else:
        assert np.isfinite(hvi.aggregate(0, fit, data, **options).data).all()
    return time.perf_counter() - start, peak_megabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=100_000)
    n_site = parser.parse_args().sites
    size = 4 * 200 * n_site * len(DAYS)
    print(f"{n_site:,} sites of {len(DAYS)} days. Their 200 draws would take {size / 1e9:.1f} GB.")
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        path = Path(folder) / "fit.hvi"
        pool.apply(prepare, (path,))
        for case in CASES:
            seconds, peak = pool.apply(measured, (path, n_site, case))
            print(f"{case:22}{seconds:4.0f} s, peak {peak:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
