"""How often `SiteVariationWarning` comes, on simulated sites with and without unexplained scatter.

    python benchmarks/site_variation.py [--repeats N] [case ...]

Each site has a curve with a level and a slope that follow two covariates, and a global bend. The
scatter, where there is any, is in the level alone. Fits use the default network and solver.
"""

import argparse
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import hvi

SD, RHO = 0.3, 0.5


class Errors(NamedTuple):
    """A likelihood, a way to draw from it, and the parameters that it adds with their priors."""

    py: Any
    draw: Callable[[np.random.Generator, np.ndarray], np.ndarray]
    priors: dict[str, Any]


def normal_noise(rng: np.random.Generator, y: np.ndarray) -> np.ndarray:
    return rng.normal(y, SD)


def ar1_noise(rng: np.random.Generator, y: np.ndarray) -> np.ndarray:
    lag = np.abs(np.subtract.outer(*[np.arange(y.shape[1])] * 2))
    return y + SD * rng.normal(size=y.shape) @ np.linalg.cholesky(RHO**lag).T


NOISE = {"sd": dist.LogNormal(-1.0, 1.0)}
NORMAL = Errors(hvi.Likelihood(lambda y, _, p: dist.Normal(y, p["sd"])), normal_noise, NOISE)
STUDENT = Errors(
    hvi.Likelihood(lambda y, _, p: dist.StudentT(3.0, y, p["sd"])),
    lambda rng, y: y + SD * rng.standard_t(3, y.shape),
    NOISE,
)
POISSON = Errors(
    hvi.Likelihood(lambda y, *_: dist.Poisson(jnp.exp(y))), lambda r, y: r.poisson(np.exp(y)), {}
)
BERNOULLI = Errors(
    hvi.Likelihood(lambda y, *_: dist.Bernoulli(logits=y)),
    lambda rng, y: rng.logistic(size=y.shape) < y,
    {},
)
AR1 = Errors(hvi.ar1_likelihood("rho", sd="sd"), ar1_noise, NOISE | {"rho": dist.Beta(2.0, 2.0)})


class Case(NamedTuple):
    errors: Errors
    n_site: int
    n_obs: int
    scatter: float
    n_covariate: int = 2
    n_wave: int = 0  # further site parameters, which do not vary
    noise_by_site: bool = False
    approx: Any = hvi.MeanHVIApproximation()


CASES = {
    "normal": Case(NORMAL, 300, 8, 0.3),
    "few_sites": Case(NORMAL, 12, 10, 0.5, n_covariate=0),
    "few_sites_covariates": Case(NORMAL, 30, 10, 0.5),
    "more_sites_covariates": Case(NORMAL, 80, 10, 0.5),
    "two_observations": Case(NORMAL, 200, 2, 0.5),
    "many_observations": Case(NORMAL, 200, 200, 0.1),
    "site_noise": Case(NORMAL, 200, 8, 0.3, noise_by_site=True),
    "one_of_twelve": Case(NORMAL, 200, 40, 0.2, n_wave=10),
    "student_t": Case(STUDENT, 200, 8, 0.3, approx=hvi.MeanVarSepHVIApproximation()),
    "poisson": Case(POISSON, 200, 6, 0.5, approx=hvi.MeanScalingHVIApproximation()),
    "bernoulli": Case(BERNOULLI, 300, 6, 1.5),
    "ar1": Case(AR1, 200, 30, 0.4),
}


def curve(theta: Any, x: Any) -> Any:
    waves = (theta[k] * jnp.sin(int(k[4:]) * 3 * x["t"]) for k in theta if k.startswith("wave"))
    return sum(waves, theta["level"] + theta["slope"] * x["t"] + theta["bend"] * x["t"] ** 2)


def sites(case: Case, seed: int, scatter: float) -> hvi.SiteData:
    rng = np.random.default_rng(seed)
    t = np.sort(rng.uniform(-1, 1, (case.n_site, case.n_obs)))
    z = rng.normal(size=(case.n_site, 2, 1)) * bool(case.n_covariate)
    level = 0.3 + 0.6 * np.tanh(z[:, 0]) + scatter * rng.normal(size=(case.n_site, 1))
    y = case.errors.draw(rng, level + (0.3 * z[:, 1] - 0.5) * t + 0.4 * t**2)
    return hvi.SiteData(z[..., 0] if case.n_covariate else None, {"t": t}, y.astype(float))


def problem(case: Case) -> hvi.HybridProblem:
    by_site = dict.fromkeys(["level", "slope", *(f"wave{k + 1}" for k in range(case.n_wave))], 0.0)
    noise = dict.fromkeys(case.errors.priors, 0.5)
    return hvi.HybridProblem(
        f=curve,
        py=case.errors.py,
        train_data=sites(case, 0, 0.0),
        theta_M=by_site | (noise if case.noise_by_site else {}),
        theta_P={"bend": 0.0} | ({} if case.noise_by_site else noise),
        priors=dict.fromkeys([*by_site, "bend"], dist.Normal(0.0, 1.0)) | case.errors.priors,
        approx=case.approx,
    )


def warns(prob: hvi.HybridProblem, key: int) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hvi.solve(prob, hvi.HybridPosteriorSolver(), key=key, progress=False)
    return any(w.category is hvi.SiteVariationWarning for w in caught)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=10, help="data sets for each count")
    args = parser.parse_args()
    print("| case | sites | observations | scatter | warned without it | warned with it |")
    print("|---" * 6 + "|")
    for name in args.cases:
        case, counts = CASES[name], []
        prob = problem(case)
        for scatter in (0.0, case.scatter):
            data = (sites(case, seed, scatter) for seed in range(args.repeats))
            fits = (warns(prob.replace(train_data=d), k) for k, d in enumerate(data))
            counts.append(f"{sum(fits)} of {args.repeats}")
        cells = name, case.n_site, case.n_obs, case.scatter, *counts
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
