"""What a `SteadyState` adds to a run and to its gradient, and how near it starts to the truth.

    python benchmarks/spin_up.py

Three carbon pools run for ten years of days, at 16 sites with 32 draws each, laid out as in a
fit. The spin-up repeats the first year, from empty pools.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from time_series import best_times

import hvi
from hvi._jax.tuning import tile_options
from hvi._model.process import Call

N_DAY = 3650
YEAR = 365
LANES = 32, 16  # draws and sites
POOLS = "litter", "humus", "soil"
PASSED_ON = 0.3  # the share of a pool's loss that enters the next
Values = dict[str, Any]


def day(theta: Values, state: Values, x: Values) -> tuple[Values, Any]:
    rate = theta["q10"] ** (x["warmth"] / 10)
    inflow = x["litterfall"]
    new = {}
    respired = 0.0
    for pool in POOLS:
        loss = rate * state[pool] / theta[pool]
        new[pool] = state[pool] + inflow - loss
        inflow = PASSED_ON * loss
        respired += loss - inflow
    return new, {"respired": respired, "soil": state["soil"]}


def empty(theta: Values, x: Values) -> Values:
    return dict.fromkeys(POOLS, 0.0)


def programs(model: hvi.StepModel) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A run at all lanes, and the gradient of a sum over it."""

    def run(theta: Values, x: Values) -> Values:
        return model.run(Call("float32", loss=True), theta, x, LANES)

    def total(theta: Values, x: Values) -> jax.Array:
        return jnp.sum(run(theta, x)["respired"] ** 2)

    options = tile_options()
    return jax.jit(run, compiler_options=options), jax.jit(
        jax.grad(total), compiler_options=options
    )


def exact_soil(theta: Values, x: Values) -> np.ndarray:
    """A year maps the pools to `A pools + b`, so they balance at `(I - A)^-1 b`. In float64."""
    theta = {name: a.astype(float) for name, a in theta.items()}

    def after_a_year(pools: np.ndarray) -> np.ndarray:
        state = dict(zip(POOLS, pools, strict=True))
        for row in range(YEAR):
            state = day(theta, state, {name: a[row].astype(float) for name, a in x.items()})[0]
        return np.stack([state[pool] for pool in POOLS], axis=-1)

    b = after_a_year(np.zeros(3))
    A = np.stack([after_a_year(unit) - b for unit in np.eye(3)], axis=-1)
    return np.linalg.solve(np.eye(3) - A, b[..., None])[..., -1, 0]


def main() -> None:
    rng = np.random.default_rng(0)
    season = np.sin(2 * np.pi * np.arange(N_DAY) / YEAR)[:, None, None]
    noise = rng.normal(size=(2, N_DAY, 1, LANES[1]))
    x = {"warmth": 8 * season + 2 * noise[0], "litterfall": np.exp(season + 0.3 * noise[1])}
    x = {name: a.astype("float32") for name, a in x.items()}
    plain = programs(hvi.StepModel(day, empty))
    spun = programs(hvi.StepModel(day, empty, spin_up=hvi.SteadyState(POOLS, YEAR)))
    print("turnover in steps | worst error of the start | cost of a run | of its gradient")
    for turnover in (400, 4_000, 40_000, 400_000):
        centres = {"q10": 2.0, "litter": 50.0, "humus": 300.0, "soil": turnover}
        theta = {
            k: (a * rng.lognormal(0, 0.1, LANES)).astype("float32") for k, a in centres.items()
        }
        error = np.abs(spun[0](theta, x)["soil"][0] / exact_soil(theta, x) - 1).max()
        works = [
            lambda fn=fn, theta=theta: jax.block_until_ready(fn(theta, x)) for fn in plain + spun
        ]
        run, gradient, spun_run, spun_gradient = best_times(*works, turns=15)
        print(
            f"{turnover:,} | {error:.4%} | {spun_run / run:.2f}x | {spun_gradient / gradient:.2f}x"
        )


if __name__ == "__main__":
    main()
