"""How well a parameter that the data do not inform keeps its prior.

Each cell has the gaps at the 5%, 50% and 95% quantiles, in the prior's sds on the unconstrained
scale.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

import hvi

LEVELS = (0.05, 0.5, 0.95)


def main() -> None:
    each = {
        "log-normal": (dist.LogNormal(np.log(50), 0.9), np.log),
        "uniform": (dist.Uniform(0.0, 1.0), special.logit),
        "beta": (dist.Beta(2.0, 5.0), special.logit),
        "half-normal": (dist.HalfNormal(2.0), np.log),
    }
    rng = np.random.default_rng(0)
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


if __name__ == "__main__":
    main()
