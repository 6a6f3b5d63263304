"""Site effects against NUTS, on the reference cases and on simulated ones.

    python benchmarks/mixed_effects.py accuracy|time|loo [case ...]
    python benchmarks/mixed_effects.py time --sites 5000 [--chains 1]
    python benchmarks/mixed_effects.py scale|calibration

Each timed fit has a process of its own, and counts all but the imports.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from mixed_effects_cases import NAMES, case, gaps, problem
from mixed_effects_quadrature import exact_fit

import hvi

SOLVER = hvi.HybridPosteriorSolver()


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def simulated(n_site: int, seed: int = 0, sd: Any = (0.4, 0.7)) -> Any:
    """`sparse_mm`, with designs drawn from its own."""
    c, rng = case("sparse_mm"), np.random.default_rng(seed)
    S, x = c.xP["S"][rng.integers(len(c.y), size=n_site)], rng.normal(size=(n_site, 1))
    effects = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], n_site) * sd
    Vmax, K = np.exp([2.3, 0.7] + x * [0.3, -0.4] + effects).T[..., None]
    c.xM, c.xP, c.y = x, {"S": S}, rng.normal(Vmax * np.nan_to_num(S) / (K + S), 1)
    return c


def numpyro_model(c: Any) -> None:
    """The same model, non-centred."""
    loc, scale = (jnp.array([getattr(p, k) for p in c.M.values()]) for k in ("loc", "scale"))
    theta, size = {name: numpyro.sample(name, prior) for name, prior in c.P.items()}, len(loc)
    mean = numpyro.sample("mean", dist.Normal(loc, scale))
    if c.xM is not None:
        mean += (c.xM - c.xM.mean()) / c.xM.std() * numpyro.sample("slope", dist.Normal(0, scale))
    factor = jnp.diag(numpyro.sample("sd", dist.HalfCauchy(scale)))
    if size > 1:
        factor @= numpyro.sample("cor", dist.LKJCholesky(size, 2.0))
    zeta = mean + numpyro.sample("eps", dist.Normal().expand([len(c.y), size])) @ factor.T
    for j, (name, prior) in enumerate(c.M.items()):
        theta[name] = dist.biject_to(prior.support)(zeta[:, j, None])
    y = c.f(theta, {k: np.nan_to_num(a.reshape(len(a), -1), nan=1) for k, a in c.xP.items()})
    errors = c.lik(y, None, theta) if c.lik else dist.Normal(y, c.y_sd)
    numpyro.sample("y", errors.mask(~np.isnan(c.y)), obs=np.nan_to_num(c.y))


def once(who: str, name: str, n_site: int, number: int) -> None:
    """`number` is hvi's key, or NUTS's chains."""
    c, result = simulated(n_site) if n_site else case(name), {}
    began = time.perf_counter()
    if who == "hvi":
        fit = hvi.solve(problem(c), SOLVER, key=number)
        summary = hvi.summary(fit) if n_site > 5000 else None
        tables = [summary.theta_P, summary.population] if summary else []
        result = {
            "steps": fit.info.steps,
            "moments": [r[:2].tolist() for t in tables for r in t.data],
        }
    else:
        sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": number}
        mcmc = numpyro.infer.MCMC(
            numpyro.infer.NUTS(lambda: numpyro_model(c)), **sizes, progress_bar=False
        )
        mcmc.run(jax.random.key(0))
        jax.block_until_ready(mcmc.get_samples())
    result["seconds"] = time.perf_counter() - began
    print(json.dumps(result | {"MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}))


def cold(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, __file__, "once", *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def accuracy(args: argparse.Namespace) -> None:
    row(
        "case",
        "most steps",
        *(f"{kind}: gap; sd ratio" for kind in ("population", "sites", "new")),
    )
    for name in args.cases or NAMES:
        prob = problem(case(name))
        fits = [hvi.solve(prob, SOLVER, key=key) for key in range(10)]
        each = np.array([list(gaps(name, fit).values()) for fit in fits])
        worst = zip(each[..., 0].max(0), each[..., 1].min(0), each[..., 2].max(0), strict=True)
        steps = max(fit.info.steps for fit in fits)
        row(name, steps, *("{:.2f}; {:.2f} to {:.2f}".format(*cells) for cells in worst))


def timing(args: argparse.Namespace) -> None:
    row("case", "hvi, s", "NUTS, s", "ratio")
    for name in ["sparse_mm"] if args.sites else args.cases or NAMES:
        ours = cold("hvi", name, args.sites, 0)["seconds"]
        theirs = cold("nuts", name, args.sites, args.chains)["seconds"] * 4 / args.chains
        row(name, f"{ours:.1f}", f"{theirs:.1f}", f"1/{theirs / ours:.1f}")


def scale(args: argparse.Namespace) -> None:
    """The gaps are those of the globals and the population, from `exact_fit`."""
    row("sites", "key", "steps", "s", "MB", "largest gap, in sds", "sd over the exact one")
    for n_site in [args.sites] if args.sites else (20_000, 200_000, 1_000_000):
        found = [cold("hvi", "sparse_mm", n_site, key) for key in (0, 1)]
        exact, exact_sd = exact_fit(simulated(n_site))
        for key, one in enumerate(found):
            mean, sd = np.transpose(one["moments"])
            gap = np.max(np.abs(mean - exact) / exact_sd)
            ratios = f"{min(sd / exact_sd):.2f} to {max(sd / exact_sd):.2f}"
            costs = one["steps"], f"{one['seconds']:.0f}", f"{one['MB']:.0f}"
            row(f"{n_site:,}", key, *costs, f"{gap:.2f}", ratios)


def calibration(args: argparse.Namespace) -> None:
    """Data sets from the model's own prior. With 2 observations a site, K's sd is hardly known."""
    c = simulated(30)
    c.y[:, 2:] = np.nan
    c.M = {"Vmax": dist.LogNormal(2.0, 0.3), "K": dist.LogNormal(0.0, 0.3)}
    c.P = {"sigma": dist.LogNormal(0.0, 0.3)}
    approx = hvi.SiteEffectsApproximation(sd_priors=dict.fromkeys(c.M, dist.HalfNormal(0.5)))
    prob = problem(c, approx=approx)
    sets, inside = hvi.simulate(0, prob, n_set=args.sets), []
    for k in range(args.sets):
        fit = hvi.solve(prob.replace(train_data=sets.data(k)), SOLVER, key=k)
        drawn, true = hvi.sample_population(0, fit, 4000).by_name(), sets.population.by_name()
        inside.append([0.05 < np.mean(drawn[name] < true[name][k]) < 0.95 for name in true])
    for name, share in zip(true, np.mean(inside, axis=0), strict=True):
        row(name, f"{share:.0%}")


def refits(args: argparse.Namespace) -> None:
    row("case", "loo", "refitted", "flagged sites", "largest gap at another")
    for name in args.cases or NAMES[:2]:
        c, each = case(name), []
        data, prob = problem(c).train_data, problem(c)
        found = hvi.loo(0, hvi.solve(prob, SOLVER, key=0))
        for i in range(data.n_site):
            left = np.arange(data.n_site) == i
            fit, site = (
                hvi.solve(prob.replace(train_data=data.subset(~left)), SOLVER, key=0),
                data.subset(left),
            )
            pred = hvi.predict_hvi(0, fit, site, sites="new", n_sample_pred=400_000)
            logs = hvi.to_datatree(pred, site)["log_likelihood"]["y"].data.reshape(400_000, -1)
            each.append(np.logaddexp.reduce(logs.sum(axis=1, dtype=float)) - np.log(len(logs)))
        gap = np.abs(found.pointwise.data - each)[found.pareto_k.data <= 0.7].max()
        row(name, f"{found.elpd:.1f}", f"{sum(each):.1f}", len(found.doubtful), f"{gap:.2f}")


def main() -> None:
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["once"]:
        return once(*sys.argv[2:4], *map(int, sys.argv[4:]))
    jobs = {"accuracy": accuracy, "time": timing, "scale": scale}
    jobs |= {"calibration": calibration, "loo": refits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("cases", nargs="*", help=", ".join(NAMES))
    parser.add_argument("--sites", type=int, default=0, help="simulate sparse_mm at so many")
    parser.add_argument("--chains", type=int, default=4, help="run so many, and scale to four")
    parser.add_argument("--sets", type=int, default=100, help="data sets for the calibration")
    args = parser.parse_args()
    jobs[args.job](args)


if __name__ == "__main__":
    main()
