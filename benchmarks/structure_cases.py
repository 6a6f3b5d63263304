"""Simulated saturation curves in groups or in space, as an hvi problem and as a NumPyro model.

log (Vmax, K) = mean + slope x + the effects of groups + a Matérn field + the site's own effect
"""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import spatial

import hvi

NAMES = ("nested", "crossed", "spatial")
PRIORS = {"Vmax": dist.LogNormal(2.0, 0.7), "K": dist.LogNormal(0.5, 0.7)}
SIGMA, RANGE, LEVELS = dist.LogNormal(-0.5, 0.7), dist.LogNormal(-1.5, 0.7), [0.3, 1, 2, 4, 8, 16]
SITE_SD, GROUP_SD, FIELD_SD = (0.2, 0.25), (0.3, 0.35), (0.4, 0.4)


def curve(theta: dict[str, Any], x: dict[str, Any]) -> Any:
    return theta["Vmax"] * x["S"] / (theta["K"] + x["S"])


def matern(scaled: Any) -> Any:
    return (1 + 3**0.5 * scaled) * np.e ** (-(3**0.5) * scaled)


def _field(rng: np.random.Generator, places: np.ndarray, length: float) -> np.ndarray:
    """Exact for few sites, and a sum of many waves for more."""
    if len(places) <= 2000:
        correlation = matern(spatial.distance.cdist(places, places) / length)
        return np.linalg.cholesky(correlation + 1e-9 * np.eye(len(places))) @ rng.normal(
            size=len(places)
        )
    waves = rng.normal(size=(2000, 2)) / np.sqrt(rng.chisquare(3, (2000, 1)) / 3) / length
    return sum(np.cos(places @ k + rng.uniform(0, 2 * np.pi)) for k in waves) / np.sqrt(1000)


def simulated(
    rng: np.random.Generator,
    groups: dict[str, np.ndarray],
    places: np.ndarray | None,
    length: float = 0.2,
) -> SimpleNamespace:
    """The sites as `data`, and their true parameters as `theta` (site, par)."""
    n_site = len(next(iter(groups.values()), places))
    x, correlation = rng.normal(size=(n_site, 1)), [[1, 0.4], [0.4, 1]]
    zeta = (
        [2.3, 0.7]
        + x * [0.2, -0.3]
        + rng.multivariate_normal([0, 0], correlation, n_site) * SITE_SD
    )
    for level in groups.values():
        zeta += (rng.multivariate_normal([0, 0], correlation, level.max() + 1) * GROUP_SD)[level]
    if places is not None:
        zeta += np.column_stack([sd * _field(rng, places, length) for sd in FIELD_SD])
    drivers, theta = {"S": np.array([LEVELS], float)}, np.exp(zeta)
    y = rng.normal(curve(dict(zip(PRIORS, theta.T[..., None], strict=True)), drivers), 0.6)
    coords = None if places is None else {"x": places[:, 0], "y": places[:, 1]}
    data = hvi.SiteData(x, drivers, y, covariates=["c"], groups=groups, coords=coords)
    return SimpleNamespace(data=data, theta=theta)


def case(name: str, seed: int = 0, n_site: int | None = None) -> SimpleNamespace:
    rng = np.random.default_rng(seed)
    if name == "spatial":
        return simulated(rng, {}, rng.random((n_site or 80, 2)))
    site = np.arange(n_site or 120)
    if name == "nested":
        return simulated(rng, {"region": site // 12, "plot": site // 4}, None)
    return simulated(rng, {"year": rng.permutation(site % 8), "soil": site % 12}, None)


def _linear(key: Any, n_in: int, n_out: int) -> hvi.MLP:
    return hvi.MLP.create(key, [n_in, n_out])


def problem(data: hvi.SiteData, **changes: Any) -> hvi.HybridProblem:
    field = hvi.Matern(range_prior=RANGE) if data.coords else None
    arguments = {
        "f": curve,
        "g": _linear,
        "theta_P": {"sigma": 1.0},
        "theta_M": {"Vmax": 7.0, "K": 1.5},
        "priors": PRIORS | {"sigma": SIGMA},
        "py": hvi.Likelihood(lambda y, unc, theta: dist.Normal(y, theta["sigma"])),
        "approx": hvi.SiteEffectsApproximation(groups=list(data.groups), spatial=field),
    }
    return hvi.HybridProblem(train_data=data, **arguments | changes)


def numpyro_model(data: hvi.SiteData) -> None:
    """The same model. Any field is integrated out. Its sites are named as in `drawn`."""
    loc, scale = (jnp.array([getattr(p, k) for p in PRIORS.values()]) for k in ("loc", "scale"))
    # The effects share a third of each prior's variance.
    n_effect = 1 + len(data.groups) + bool(data.coords)
    sd_prior = dist.Exponential(np.sqrt(6 * n_effect) / scale)

    def factor(of: str) -> Any:
        sd = numpyro.sample(f"sd{of}", sd_prior)
        unit = numpyro.sample(f"_factor{of}", dist.LKJCholesky(2, 2.0))
        numpyro.deterministic(f"cor{of}", unit[1, 0])
        return sd[:, None] * unit

    x, own = (data.xM - data.xM.mean()) / data.xM.std(), factor("")
    mean = numpyro.sample("mean", dist.Normal(loc, scale))
    mean += x * numpyro.sample("slope", dist.Normal(0, scale))
    for name, labels in data.groups.items():
        levels, at = np.unique(labels, return_inverse=True)
        eps = numpyro.sample(f"_eps {name}", dist.Normal().expand([len(levels), 2]))
        mean += numpyro.deterministic(f"effect {name}", eps @ factor(f" {name}").T)[at]
    if data.coords:
        apart = spatial.distance.cdist(*[np.column_stack(list(data.coords.values()))] * 2)
        sd = numpyro.sample("sd space", sd_prior)[:, None, None]
        fields = sd**2 * matern(apart / numpyro.sample("range", RANGE.expand([2]))[:, None, None])
        total = jnp.kron(own @ own.T, np.eye(len(apart))) + jax.scipy.linalg.block_diag(*fields)
        flat = numpyro.sample("_sites", dist.MultivariateNormal(mean.T.ravel(), total))
        zeta = flat.reshape(2, -1).T
    else:
        zeta = mean + numpyro.sample("_eps", dist.Normal().expand([data.n_site, 2])) @ own.T
    theta = jnp.exp(numpyro.deterministic("sites", zeta)).T[..., None]
    y = curve(dict(zip(PRIORS, theta, strict=True)), data.xP)
    numpyro.sample("y", dist.Normal(y, numpyro.sample("sigma", SIGMA)), obs=data.y_o)


def nuts(data: hvi.SiteData, n_draw: int = 1500) -> dict[str, np.ndarray]:
    with jax.enable_x64():
        kernel = numpyro.infer.NUTS(lambda: numpyro_model(data), target_accept_prob=0.85)
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=400, num_samples=n_draw, progress_bar=False)
        mcmc.run(jax.random.key(0))
        return {k: np.asarray(a) for k, a in mcmc.get_samples().items() if not k.startswith("_")}


def drawn(fit: hvi.Fit) -> dict[str, np.ndarray]:
    pred = hvi.sample_posterior(0, fit, n_sample_pred=2000)
    above = pred.population
    each = {"sigma": pred.theta_P.data[:, 0], "sites": np.log(pred.theta_M), "mean": above.mean}
    each |= {"slope": above.slope.data[:, 0], "sd": above.sd, "cor": above.cor.data[:, 0, 1]}
    for name, group in above.groups.items():
        own = {"sd": group.sd, "cor": group.cor.data[:, 0, 1], "effect": group.effect}
        each |= {f"{what} {name}": a for what, a in own.items()}
    if above.spatial is not None:
        each |= {"sd space": above.spatial.sd, "range": above.spatial.range}
    return {name: np.asarray(a, float) for name, a in each.items()}


def gaps(
    ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]
) -> dict[str, tuple[float, ...]]:
    """By name: the largest gap between means in NUTS's sds, and the least and largest sd ratio."""

    def of(a: np.ndarray, b: np.ndarray) -> tuple[float, ...]:
        ratio = a.std(axis=0) / b.std(axis=0)
        return (
            np.max(np.abs(a.mean(axis=0) - b.mean(axis=0)) / b.std(axis=0)),
            ratio.min(),
            ratio.max(),
        )

    return {name: of(ours[name], a) for name, a in theirs.items()}
