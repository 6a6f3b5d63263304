"""What a fit learns of the covariates: its error, its intervals, and its time.

    python benchmarks/covariate_effects.py error [effect ...] [--seeds 4] [--first 0]
    python benchmarks/covariate_effects.py coverage [--deep] [--seeds 4]
    python benchmarks/covariate_effects.py time
    python benchmarks/covariate_effects.py priors|law [--seeds 4]

The curves of the first three are simulated by `../shared/data/covariate_effects/studies.py`. Its baselines need
scikit-learn. `error` is that of the mean log parameters at 400 new sites, as a mean over seeds.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

import hvi

STUDIES = Path(__file__).resolve().parents[2] / "shared" / "data" / "covariate_effects"
LEVELS = (0.05, 0.5, 0.95)
LEAST_ERROR = 0.03  # a baseline's counts as at least this
NETWORKS = {
    "default": None,
    "linear": lambda key, n_in, n_out: hvi.MLP.create(key, [n_in, n_out]),
    "deep": lambda key, n_in, n_out: hvi.MLP.create(key, [n_in, 32, 32, n_out]),
}


def interactions(x):
    each = x[:, 0] * x[:, 1], np.tanh(x[:, 1] + x[:, 2]) * x[:, 0], np.sin(x[:, 2] - x[:, 3])
    return 0.25 * np.stack(each, 1)


def thresholds(x):
    each = x[:, 0] > 0.5, np.maximum(x[:, 1], 0), (x[:, 2] < -0.3) * 1.0
    return 0.4 * np.stack(each, 1)


def small_slopes(x):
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


def reference():
    if not STUDIES.exists():
        raise SystemExit(f"This needs the reference data, {STUDIES}.")
    sys.path.insert(0, str(STUDIES))
    import studies

    return studies


def curve(theta, x):
    return theta["a"] * x["t"] / (theta["b"] + x["t"]) * jnp.exp(-theta["c"] * x["t"] / 10)


def fitted(study, network="default"):
    prob = hvi.HybridProblem(
        f=curve,
        g=NETWORKS[network],
        train_data=hvi.SiteData(study.x, {"t": study.t}, study.y, y_sd=reference().NOISE),
        theta_M=dict.fromkeys("abc", 1.0),
        priors=dict.fromkeys("abc", dist.LogNormal(0, 1)),
    )
    return hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0, progress=False)


def holds(draws, truth):
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    return (low < truth) & (truth < high)


def judged(study, network="default"):
    """The error, and the shares of new sites and of slopes other than zero that are held."""
    fit = fitted(study, network)
    new = hvi.SiteData(study.x_new, {"t": study.t[:1]}, site_ids=10**6 + np.arange(400))
    centres = np.log(np.asarray(hvi.predict_point_hvi(fit, new).theta_M))
    draws = np.log(np.asarray(hvi.sample_posterior(0, fit, new, n_sample_pred=400).theta_M))
    slopes = holds(np.asarray(hvi.sample_population(0, fit).slope), study.slope)
    slopes = slopes[np.abs(study.slope) > 1e-9]
    held = holds(draws, study.zeta_new).mean()
    return reference().error(study, centres), held, slopes.mean() if slopes.size else np.nan


def baselines(study):
    return [reference().error(study, one) for one in reference().two_stage(study)]


def simulated(name, n_site, n_covariate, seeds):
    effect = (reference().EFFECTS | FURTHER)[name]
    return [reference().simulate(effect, n_site, n_covariate, seed) for seed in seeds]


def error(arguments, seeds):
    print("| effects | sites x covariates | lasso | GP | hvi | ratio | new sites | slopes |")
    for name, *size in reference().STUDIES + SIZES:
        if name in (arguments.effects or [name]):
            studies = simulated(name, *size, seeds)
            lasso, process = np.mean([baselines(study) for study in studies], axis=0)
            own, held, slopes = np.mean([judged(study) for study in studies], axis=0)
            ratio = own / max(min(lasso, process), LEAST_ERROR)
            errors = f"{lasso:.3f} | {process:.3f} | {own:.3f} | {ratio:.2f}"
            print(f"| {name} | {size[0]} x {size[1]} | {errors} | {held:.0%} | {slopes:.0%} |")


def coverage(arguments, seeds):
    network = "deep" if arguments.deep else "default"
    print("| sites x covariates | linear: error, new sites held | curved |")
    for size in (30, 3), (30, 30), (100, 9), (300, 20), (1000, 3), (1000, 30):
        cells = []
        for name in "linear", "curved":
            results = [judged(study, network) for study in simulated(name, *size, seeds)]
            own, held, _ = np.mean(results, axis=0)
            cells.append(f"{own:.3f}, {held:.1%}")
        print(f"| {size[0]} x {size[1]} | {' | '.join(cells)} |")


def one_fit(arguments, seeds):
    network, n_site, n_covariate = arguments.effects
    (study,) = simulated("curved", int(n_site), int(n_covariate), [0])
    began = time.perf_counter()
    fitted(study, network)
    print(time.perf_counter() - began)


def timed(arguments, seeds):
    """Each fit has a process of its own, and counts all but the imports."""
    print(f"| sites x covariates | {' | '.join(NETWORKS)} |")
    for size in ("100", "8"), ("1000", "30"), ("10000", "8"), ("100000", "8"):
        commands = ([sys.executable, __file__, "one", network, *size] for network in NETWORKS)
        seconds = [float(subprocess.check_output(command)) for command in commands]
        print(f"| {' x '.join(size)} | {' | '.join(f'{one:.1f}' for one in seconds)} |")


def priors(arguments, seeds):
    """Gaps at the 5%, 50% and 95% quantiles of a parameter without data, in its prior's sds."""
    each = {
        "log-normal": (dist.LogNormal(np.log(50), 0.9), np.log),
        "uniform": (dist.Uniform(0.0, 1.0), special.logit),
        "beta": (dist.Beta(2.0, 5.0), special.logit),
        "half-normal": (dist.HalfNormal(2.0), np.log),
    }
    rng = np.random.default_rng(seeds[0])
    x = rng.normal(size=(200, 5))
    y = 0.3 * x[:, :1] + 0.2 * rng.normal(size=(200, 1)) + 0.1 * rng.normal(size=(200, 6))
    data = hvi.SiteData(x, {"t": np.ones((1, 6))}, y, y_sd=0.1)
    print("| prior | fitted sites | new sites | simulate |")
    for name, (prior, unconstrained) in each.items():
        prob = hvi.HybridProblem(
            f=lambda theta, x: theta["a"] * x["t"] + 1e-9 * jnp.log(theta["idle"]),
            train_data=data.subset(np.arange(100)),
            theta_M={"a": 0.0, "idle": 0.5},
            priors={"a": dist.Normal(0, 1), "idle": prior},
        )
        fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0, progress=False)
        results = (
            hvi.sample_posterior(0, fit, n_sample_pred=2000),
            hvi.sample_posterior(0, fit, data.subset(np.arange(100, 200)), n_sample_pred=2000),
            hvi.simulate(0, prob, n_set=2000),
        )
        wanted = unconstrained(np.asarray(prior.sample(jax.random.key(0), (10**6,))))
        cells = []
        for result in results:
            drawn = unconstrained(np.asarray(result.theta_M.sel(par="idle")))
            gaps = np.quantile(drawn, LEVELS, method="nearest") - np.quantile(wanted, LEVELS)
            cells.append(
                ", ".join(f"{gap:+.2f}" for gap in gaps / wanted[np.isfinite(wanted)].std())
            )
        print(f"| {name} | {' | '.join(cells)} |")


def response(warmth):
    return 1.5 * np.exp(-(((warmth - 0.4) / 0.9) ** 2)) + 0.2


def flux(theta, x):
    learned = jnp.exp(theta["law"](x["warmth"][None])[0])
    return theta["rate"] * learned, {"shape": learned / jnp.exp(theta["law"](jnp.zeros(1))[0])}


def law(arguments, seeds):
    """A network learns how a flux responds to warmth, from sites that each see a part of its range."""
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


def main():
    jobs = {"error": error, "coverage": coverage, "time": timed, "one": one_fit}
    jobs |= {"priors": priors, "law": law}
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
