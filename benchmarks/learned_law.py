"""The band of a law that a network inside the process learns.

A flux responds to warmth, and each site sees a part of its range.
"""

import argparse
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from covariate_effects import holds

import hvi


def response(warmth: np.ndarray | float) -> np.ndarray:
    return 1.5 * np.exp(-(((warmth - 0.4) / 0.9) ** 2)) + 0.2


def flux(theta: dict[str, Any], x: dict[str, jnp.ndarray]) -> tuple[jnp.ndarray, dict]:
    learned = jnp.exp(theta["law"](x["warmth"][None])[0])
    return theta["rate"] * learned, {"shape": learned / jnp.exp(theta["law"](jnp.zeros(1))[0])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4, help="so many data sets of each size")
    seeds = range(parser.parse_args().seeds)
    grid = np.linspace(-3, 3, 61)
    covered = np.abs(grid) <= 1.2
    print("| sites | held: the law's shape | a site's flux | band at 3 over that inside |")
    for n_site in 10, 60:
        rows = []
        for seed in seeds:
            rng = np.random.default_rng(seed)
            warmth = rng.uniform(-0.7, 0.7, (n_site, 1)) + rng.uniform(-0.6, 0.6, (n_site, 30))
            rate = rng.lognormal(0, 0.3, (n_site, 1))
            y = rng.normal(rate * response(warmth), 0.1)
            prob = hvi.HybridProblem(
                f=flux,
                train_data=hvi.SiteData(None, {"warmth": warmth}, y, y_sd=0.1),
                theta_M={"rate": 1.0},
                priors={"rate": dist.LogNormal(0, 0.5)},
                networks={"law": hvi.MLP.create(seed, [1, 16, 1])},
            )
            fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=seed, progress=False)
            everywhere = hvi.SiteData(None, {"warmth": np.tile(grid, (n_site, 1))})
            pred = hvi.predict_hvi(0, fit, everywhere, sites="fitted", n_sample_pred=400)
            shape = np.asarray(pred.extra["shape"])[:, 0]
            held = holds(shape, response(grid) / response(0))[covered & (np.abs(grid) > 0.05)]
            of_sites = holds(np.asarray(pred.y), rate * response(grid))[:, covered]
            widths = np.log(shape).std(axis=0)
            rows.append(
                [held.mean(), of_sites.mean(), widths[[0, -1]].min() / widths[covered].mean()]
            )
        shapes, fluxes, widening = np.mean(rows, axis=0)
        print(f"| {n_site} | {shapes:.0%} | {fluxes:.0%} | {widening:.1f} |")


if __name__ == "__main__":
    main()
