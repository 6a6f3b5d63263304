"""Warm steps of hvi beside the same fit written in NumPyro, in one run.

NumPyro gets SVI with a subsampled plate, vectorised particles and one compiled scan. Both sides
have the same data, network, posterior family (coupling included), Adam and number of draws.
hvi's step is timed twice: as a share of a whole `solve` call, with its set-up and final checks, and
once that is set up, as NumPyro's is. Compile time is given apart.

    python benchmarks/against_numpyro.py [--quick] [case ...]
"""

import argparse
import contextlib
import io
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from models import two_pool, wide_network
from numpyro.infer import SVI, Trace_ELBO

import hvi
from hvi.examples import double_mm

RATE = 0.002


class Case(NamedTuple):
    problem: Callable[[], hvi.HybridProblem]
    n_MC: int
    steps: int
    target: float


CASES = {
    "batch20": Case(partial(double_mm.problem, "omit_r0", n_batch=20), 3, 8000, 5),
    "batch200": Case(partial(double_mm.problem, "omit_r0", n_batch=200), 12, 1000, 5),
    "two_pool": Case(two_pool, 6, 80, 4),
    "wide": Case(wide_network, 3, 200, 1),
}


def numpyro_steps(prob: hvi.HybridProblem, n_MC: int, steps: int) -> Callable[[], Any]:
    """A function that runs that many SVI steps."""
    data, pars = prob.train_data, prob.model.pars
    n_P, n_M, g0 = len(pars.P), len(pars.M), jax.tree.map(jnp.asarray, prob.g)
    xM = jnp.asarray((data.xM - data.xM.mean(0)) / data.xM.std(0), "float32")
    x, y_o = jax.tree.map(lambda a: jnp.asarray(a, "float32"), (data.xP, data.y_o))
    sd = float(np.mean(data.y_sd))
    (loc_P, scale_P), (loc_M, scale_M) = (
        jnp.array([(p.loc, p.scale) for p in group]).T for group in (pars.P, pars.M)
    )
    plate = partial(numpyro.plate, "site", data.n_site, subsample_size=prob.batch_size)

    def model() -> None:
        zeta_P = numpyro.sample("zeta_P", dist.Normal(loc_P, scale_P).to_event(1))
        with plate() as batch:
            zeta_M = numpyro.sample("zeta_M", dist.Normal(loc_M, scale_M).to_event(1))

            def one_site(zeta: Any, drivers: Any) -> Any:
                values = (*jnp.exp(zeta_P), *jnp.exp(zeta))
                theta = dict(zip(pars.names_P + pars.names_M, values, strict=True))
                return prob.f(theta | prob.theta_fix, drivers)

            y = jax.vmap(one_site)(zeta_M, {name: a[batch] for name, a in x.items()})
            numpyro.sample("y", dist.Normal(y, sd).to_event(1), obs=y_o[batch])

    def guide() -> None:
        mu_P = numpyro.param("mu_P", loc_P)
        sd_P = jnp.exp(0.5 * numpyro.param("log_var_P", jnp.full(n_P, -7.0)))
        zeta_P = numpyro.sample("zeta_P", dist.Normal(mu_P, sd_P).to_event(1))
        weights = numpyro.param("g", {"w": list(g0.weights), "b": list(g0.biases)})
        log_var = numpyro.param("log_var_M", jnp.full(n_M, -7.0))
        slope = numpyro.param("slope_M", jnp.zeros(n_M))
        lower = jnp.tril(numpyro.param("rho_M", jnp.zeros((n_M, n_M))), -1) + jnp.eye(n_M)
        lower = lower / jnp.linalg.norm(lower, axis=1, keepdims=True)
        B = numpyro.param("coupling", jnp.zeros((n_M, n_P)))
        with plate() as batch:
            h = xM[batch]
            for w, b in zip(weights["w"][:-1], weights["b"], strict=False):
                h = jnp.tanh(h @ w.T + b)
            h = h @ weights["w"][-1].T + weights["b"][-1]
            L = jnp.exp(0.5 * (log_var + slope * h))[:, :, None] * lower
            mean = loc_M + scale_M * h + B @ (zeta_P - mu_P)
            numpyro.sample("zeta_M", dist.MultivariateNormal(mean, scale_tril=L))

    svi = SVI(model, guide, optax.adam(RATE), Trace_ELBO(num_particles=n_MC))
    start = svi.init(jax.random.key(0))
    run = jax.jit(lambda state: jax.lax.scan(lambda s, _: svi.update(s), state, length=steps))
    return lambda: np.asarray(run(start)[1])


def hvi_steps(prob: hvi.HybridProblem, n_MC: int, steps: int, **options: Any) -> Callable[[], Any]:
    """A function that runs that many steps of `solve`."""
    solver = hvi.HybridPosteriorSolver(alg=optax.adam(RATE), n_MC=n_MC)
    epochs = steps * prob.batch_size // prob.n_site

    def run() -> Any:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return hvi.solve(prob, solver, key=0, epochs=epochs, **options)

    return run


class Watcher:
    """A user's callback, which could stop the fit, so that the steps wait for it."""

    every = 100

    def __call__(self, state: hvi.FitState) -> bool:
        return state.loss == np.inf


def compare(name: str, case: Case, repeats: int) -> None:
    prob = case.problem()
    runs = {
        "numpyro": numpyro_steps(prob, case.n_MC, case.steps),
        "hvi": hvi_steps(prob, case.n_MC, case.steps, progress=False),
        "watched": hvi_steps(
            prob, case.n_MC, case.steps, progress=True, callback=hvi.callback_loss(100)
        ),
        "paused": hvi_steps(prob, case.n_MC, case.steps, progress=True, callback=Watcher()),
    }
    seconds: dict[str, list[float]] = {side: [] for side in runs}
    set_up = []
    for _ in range(1 + repeats):  # interleaved, so that a busy moment hits all sides
        for side, run in runs.items():
            began, result = time.perf_counter(), run()
            seconds[side].append(time.perf_counter() - began)
            losses = result if side == "numpyro" else result.losses
            if side == "hvi":
                set_up.append(result.info.run_seconds * case.steps / (case.steps - 1))
            assert len(losses) == case.steps
            assert np.isfinite(losses).all()
    warm = {side: min(times[1:]) for side, times in seconds.items()}
    print(
        f"| {name} | {1e6 * warm['numpyro'] / case.steps:,.0f} | "
        + "".join(
            f"{1e6 * ours / case.steps:,.1f} | {warm['numpyro'] / ours:.1f} | "
            for ours in (warm["hvi"], min(set_up))
        )
        + f"{case.target} | "
        + "".join(f"{warm[side] / warm['hvi'] - 1:+.0%} | " for side in ("watched", "paused"))
        + " | ".join(f"{seconds[side][0] - warm[side]:.1f}" for side in ("numpyro", "hvi"))
        + " |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; the default is all")
    parser.add_argument("--quick", action="store_true", help="two repeats, not fifteen")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"JAX {jax.__version__}, NumPyro {numpyro.__version__}")
    print(
        "| case | NumPyro, us a step | whole solve | ratio | once set up | ratio | target | "
        "watched | paused | NumPyro compiles, s | hvi compiles, s |\n" + "|---" * 11 + "|"
    )
    with jax.default_device(hvi.cpu_device().device):
        for name in args.cases or CASES:
            compare(name, CASES[name], 2 if args.quick else 15)


if __name__ == "__main__":
    main()
