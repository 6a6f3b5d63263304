"""Compare hvi with HybridVariationalInference.jl in one process, and time both.

    python validation/cross_language.py [noise] [moments] [seconds]

Without arguments all three parts run. The exit status is 1 if the languages disagree. Timings
are reported, and never decide it.
"""

import argparse
import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import hvi
from hvi._predict.selection import select
from hvi._problem.problem import values_of
from hvi._types import Key
from hvi.examples import double_mm
from hvi.julia.problems import stack
from hvi.julia.runtime import JuliaValue, call, definition

NOISE_LIMIT = 1e-9  # relative, in float64
SCATTER_LIMIT = 5.0  # in sds of hvi's own results from key to key
N_KEYS = 16
STAGES = ((0.02, 80), (0.004, 50), (0.0005, 30))  # learning rates and their epochs
TERMS = ("nLy", "neg_log_prior", "neg_log_jac", "entropy", "total")
PACKAGES = ("HybridVariationalInference", "Lux", "SimpleChains", "Zygote", "PythonCall")


class Row(NamedTuple):
    cells: tuple[str, ...]
    agrees: bool = True


def reference() -> JuliaValue:
    stack("Lux", "SimpleChains")
    return definition(f'include(raw"{Path(__file__).resolve().with_name("reference.jl")}")')


def julia_model() -> hvi.HostModel:
    """HVI.jl's own DoubleMM, in the tutorial's faster form."""
    stack()
    code = "HybridVariationalInference.DoubleMM.f_doubleMM_sites"
    return hvi.julia.host_model(code, form="population")


def tutorial_network(key: Key, n_in: int, n_out: int) -> hvi.MLP:
    g = hvi.MLP.create(key, [n_in, 4 * n_in, 4 * n_in, n_out], last="logistic")
    return hvi.MLP(g.weights, [*g.biases[:-1], None], g.activations)


def tutorial(**changes: object) -> hvi.HybridProblem:
    """HVI.jl's tutorial problem: 800 sites in batches of 20, its network and its scaling."""
    settings = {"g": tutorial_network, "scaling": "normal", "standardize": False}
    return double_mm.problem("omit_r0", **settings | changes)


def fitted(
    solve: Callable[..., hvi.Fit],
    prob: hvi.HybridProblem,
    key: int,
    stages: Sequence[tuple[float, int]],
    **options: object,
) -> hvi.HybridProblem:
    for k, (rate, epochs) in enumerate(stages):
        solver = hvi.HybridPosteriorSolver(optax.adam(rate), n_MC=3, objective="julia")
        prob = solve(prob, solver, key=key * len(stages) + k, epochs=epochs, **options).probo
    return prob


def ours_under_noise(
    prob: hvi.HybridProblem, eps_P: np.ndarray, eps_M: np.ndarray, **pooling: object
) -> dict[str, Any]:
    """hvi's values on the first sites, with the gradient in HVI.jl's parameters and order."""
    model, batch = prob.model, slice(eps_M.shape[1])
    elbo = hvi.elbo_components(
        0, prob, i_sites=batch, objective="julia", eps=(eps_P, eps_M), gradient=True, **pooling
    )
    sites = select(prob, i_sites=batch).chunk(0, eps_M.shape[1]).batch
    noise = {"P": eps_P.T, "M": np.moveaxis(eps_M, 2, 0)}
    zeta = model.guide.draw(values_of(prob), sites, noise)[0]
    (zeta_P, zeta_M), y = zeta, jax.tree.leaves(model.evaluate(zeta, sites).result)[0]

    g, q = elbo.gradient["g"], elbo.gradient["q"]
    if prob.state.rows:
        variances = np.zeros_like(prob.state.rows["log_var"])
        variances[batch] = elbo.gradient["rows"]["log_var"]
    elif isinstance(prob.approx, hvi.MeanScalingHVIApproximation):
        variances = q["log_var_M"][:-1]  # of one block, HVI.jl fixes the last
    else:
        loc, scale = model.pars.M.loc, model.pars.M.scale
        variances = np.stack([q["log_var_M"], loc * q["log_var_M"] + scale * q["slope_M"]], 1)
    layers = [
        a for w, b in zip(g.weights, g.biases, strict=True) for a in (w.T, b) if a is not None
    ]
    return {
        "zeta_P": zeta_P,
        "zeta_M": zeta_M,
        "y": y,
        **{name: getattr(elbo, name) for name in TERMS},
        "gradient_g": np.concatenate(layers, axis=None),
        "gradient_q": np.concatenate(
            [q["log_var_P"], variances, q["rho_P"], q["rho_M"], q["mu_P"]], axis=None
        ),
    }


def differences(prob: hvi.HybridProblem, f: hvi.HostModel, **pooling: Any) -> dict[str, float]:
    """For each quantity, the largest difference as a share of its largest value.

    `pooling` holds `clusters`, all of one size, and `cluster_rep`.
    """
    pars, rng = prob.model.pars, np.random.default_rng(0)
    eps_P, eps_M = (
        rng.normal(size=(3, len(pars.P))),
        rng.normal(size=(3, prob.batch_size, len(pars.M))),
    )
    noise = eps_P, eps_M.reshape(3, -1)
    theirs = call(reference().under_noise, hvi.julia.to_julia(prob, f=f), *noise, **pooling)
    found, shares = ours_under_noise(prob, eps_P, eps_M, **pooling), {}
    if pooling:  # HVI.jl counts the constant in a site's entropy in full
        share = len(set(pooling["clusters"])) / (prob.n_site * pooling["cluster_rep"])
        constant = (1 - share) * eps_M[0].size * np.log(2 * np.pi * np.e) / 2
        found |= {"entropy": found["entropy"] + constant, "total": found["total"] - constant}
    for name, ours in found.items():
        other = np.array(theirs[name])
        if np.shape(ours) != other.shape:
            raise ValueError(f"{name} has shape {np.shape(ours)}, and {other.shape} in Julia.")
        shares[name] = float(np.abs(ours - other).max() / np.abs(other).max())
    return shares


def noise_part() -> Iterator[Row]:
    """Largest relative difference under the same weights and noise, in float64."""
    with jax.enable_x64():
        cases: dict[str, tuple[hvi.HybridProblem, dict[str, Any]]] = {
            "tutorial": (tutorial(dtype="float64"), {}),
            "variant": (double_mm.problem("covarK2", "sepvar", dtype="float64"), {}),
        }
        if reference().IS_DEV:
            scaled = tutorial(dtype="float64", approx=hvi.MeanScalingHVIApproximation())
            pooling = {
                "clusters": np.arange(scaled.n_site) % (scaled.n_site // 4),
                "cluster_rep": 2,
            }
            cases["scaled variances, clusters"] = scaled, pooling
        columns = [
            differences(fitted(hvi.solve, prob, 0, [(0.02, 2)]), julia_model(), **pooling)
            for prob, pooling in cases.values()
        ]
    yield Row(("quantity", *cases, "limit"))
    for name in columns[0]:
        values = [column[name] for column in columns]
        agrees = all(value <= NOISE_LIMIT for value in values)
        yield Row((name, *(f"{v:.1e}" for v in [*values, NOISE_LIMIT])), agrees)


def moments(pred: hvi.Prediction) -> dict[str, float]:
    """Posterior moments of the logs. Those of site parameters are averaged over the sites."""
    K2, zeta = np.log(np.float64(pred.theta_P))[:, 0], np.log(np.float64(pred.theta_M))
    mean, sd = zeta.mean(axis=0), zeta.std(axis=0)
    by_name = {"mean log K2": K2.mean(), "sd log K2": K2.std()}
    for j, name in enumerate(pred.theta_M.coords["par"]):
        by_name[f"mean log {name}"] = mean[:, j].mean()
        by_name[f"sd log {name}"] = sd[:, j].mean()
        by_name[f"log {name} between sites"] = mean[:, j].std()
    return by_name


def moments_part() -> Iterator[Row]:
    """Posterior moments after each language's own fit, from one start, without correlations."""
    # HVI.jl's loss has no optimum in a correlation, so a fit with one never settles.
    prob, julia = tutorial(cor_blocks=[]), {"f": julia_model(), "engine": "SimpleChains"}
    probo = fitted(hvi.julia.solve, prob, 0, STAGES, **julia)
    theirs = moments(hvi.julia.predict_hvi(0, probo, n_sample_pred=2000, **julia))
    fits = (fitted(hvi.solve, prob, key, STAGES) for key in range(N_KEYS))
    ours = [moments(hvi.sample_posterior(k, fit, n_sample_pred=2000)) for k, fit in enumerate(fits)]
    yield Row(
        ("moment", "HVI.jl", f"hvi, mean of {N_KEYS} keys", "sd over keys", "difference / sd")
    )
    for name, value in theirs.items():
        each = np.array([of_key[name] for of_key in ours])
        mean, sd = each.mean(), each.std(ddof=1)
        cells = name, f"{value:.5f}", f"{mean:.5f}", f"{sd:.1e}", f"{(value - mean) / sd:+.1f}"
        yield Row(cells, abs(value - mean) <= SCATTER_LIMIT * sd)


def timed(run: Callable[[], object]) -> np.ndarray:
    """Wall and CPU seconds."""
    start = time.perf_counter(), time.process_time()
    jax.block_until_ready(run())
    return np.array([time.perf_counter(), time.process_time()]) - start


def seconds_part() -> Iterator[Row]:
    """Time under HVI.jl's loss in float32. Warm times are medians of five alternating turns."""
    prob = tutorial()
    solver = hvi.HybridPosteriorSolver(optax.adam(0.02), n_MC=3, objective="julia")
    theirs = hvi.julia.to_julia(prob, f=julia_model(), engine="SimpleChains")
    per_epoch, module = prob.n_site // prob.batch_size, reference()

    def solving(in_julia: int, in_python: int) -> list[Callable[[], object]]:
        return [
            lambda: call(module.tutorial_solve, theirs, in_julia),
            lambda: hvi.solve(prob, solver, key=0, epochs=in_python, progress=False).losses,
        ]

    def warm(pair: list[Callable[[], object]]) -> np.ndarray:
        return np.median([[timed(run) for run in pair] for _ in range(6)][1:], axis=0)

    predicting = [
        lambda: call(module.tutorial_predict, theirs, 400),
        lambda: hvi.predict_hvi(0, prob, n_sample_pred=400),
    ]
    epochs = np.array([5, 1000])
    yield Row(
        ("time", "HVI.jl wall", "HVI.jl CPU", "hvi wall", "hvi CPU", "wall ratio", "CPU ratio")
    )
    for name, times in (
        ("first solve, s", np.array([timed(run) for run in solving(1, 1)])),
        ("warm step, ms", 1e3 * warm(solving(*epochs.tolist())) / (epochs[:, None] * per_epoch)),
        ("predict_hvi, 400 draws, ms", 1e3 * warm(predicting)),
    ):
        ratios = (f"{ratio:.1f}" for ratio in times[0] / times[1])
        yield Row((name, *(f"{value:.3g}" for value in times.ravel()), *ratios))


# Timing comes first, so that the first solve includes each language's compilation.
PARTS = {"seconds": seconds_part, "noise": noise_part, "moments": moments_part}


def versions() -> str:
    stack(*PACKAGES[1:])
    julia = [f"{name} {definition(f'string(pkgversion({name}))')}" for name in PACKAGES]
    python = [f"{name} {sys.modules[name].__version__}" for name in ("hvi", "jax", "juliacall")]
    languages = f"Julia {definition('string(VERSION)')}", f"Python {platform.python_version()}"
    julia[0] += " (dev)" if reference().IS_DEV else " (main)"
    return ", ".join([languages[0], *julia, languages[1], *python])


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(PARTS))
    asked = parser.parse_args(arguments).parts or list(PARTS)
    if not set(asked) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    warnings.simplefilter("ignore", hvi.ConvergenceWarning)
    print(versions())
    mismatches = 0
    for part in (part for name, part in PARTS.items() if name in asked):
        print(f"\n{part.__doc__}\n", flush=True)
        for k, row in enumerate(part()):
            print("|", " | ".join(row.cells), "|" if row.agrees else "| MISMATCH", flush=True)
            if k == 0:
                print("|---" * len(row.cells) + "|")
            mismatches += not row.agrees
    print(f"\nMismatches: {mismatches}")
    return 1 if mismatches else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
