"""The gradient of one model of three pools, by how its step is written and how many days it has.

    python benchmarks/step_forms.py

A block of steps divides 1,827 days, and none divides 1,823.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from time_series import best_times, stage_P

import hvi

START = {"fast": 0.1, "slow": 0.01, "kept": 0.4}
PASSIVE = 0.001
N_SITE = 64
N_DRAW = 16


def written_out(theta: dict, pools: tuple, x: dict) -> tuple[tuple, jax.Array]:
    rates = theta["fast"], theta["slow"], PASSIVE
    losses = [x["pace"] * rate * pool for rate, pool in zip(rates, pools, strict=True)]
    gains = x["litter"], theta["kept"] * losses[0], theta["kept"] * losses[1]
    pools = tuple(pool + gain - loss for pool, gain, loss in zip(pools, gains, losses, strict=True))
    return pools, sum(pools)


def by_matrix(theta: dict, pools: jax.Array, x: dict) -> tuple[jax.Array, jax.Array]:
    rates = jnp.diag(jnp.array([theta["fast"], theta["slow"], PASSIVE]))
    transfers = theta["kept"] * jnp.eye(3, k=-1) - jnp.eye(3)
    pools = pools + x["pace"] * (transfers @ rates @ pools) + x["litter"] * jnp.array([1.0, 0, 0])
    return pools, pools.sum()


def weekly_mean(stock: jax.Array, theta: dict, x: dict) -> jax.Array:
    return jnp.convolve(stock, jnp.ones(7) / 7)[: len(stock)]


MODELS = {
    "written out": hvi.StepModel(written_out, lambda theta, x: (0.0, 0.0, 0.0), weekly_mean),
    "by a matrix": hvi.StepModel(by_matrix, lambda theta, x: jnp.zeros(3), weekly_mean),
}


def problem(model: hvi.StepModel, n_day: int) -> hvi.HybridProblem:
    pace, litter, stock = np.random.default_rng(0).uniform(0.5, 1.5, (3, N_SITE, n_day))
    return hvi.HybridProblem(
        f=model,
        train_data=hvi.SiteData(None, {"pace": pace, "litter": litter}, stock, y_sd=1.0),
        theta_M=START,
        priors={name: dist.Uniform(0, 2 * value) for name, value in START.items()},
    )


def main() -> None:
    cases = [(name, n_day) for name in MODELS for n_day in (1827, 1823)]
    times = best_times(*(stage_P(problem(MODELS[name], n), N_DRAW) for name, n in cases), turns=15)
    for (name, n_day), seconds in zip(cases, times, strict=True):
        print(f"{name}, {n_day:,} days: {seconds / times[0]:.2f} times the first")


if __name__ == "__main__":
    main()
