"""DoubleMM, the example of HybridVariationalInference.jl: a rate limited by two substrates.

    y = r0 + r1 * S1 / (K1 + S1) * S2 / (K2 + S2)

`r0` and `K2` are the same at all sites. `r1` and `K1` vary with the sites' covariates.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hvi._data.site_data import SiteData
from hvi._errors import require_choice, require_count
from hvi._guide.approximations import (
    MeanHVIApproximation,
    MeanScalingHVIApproximation,
    MeanVarSepHVIApproximation,
    SiteEffectsApproximation,
)
from hvi._jax.random import seed_of
from hvi._model.priors import lognormal_from_mode
from hvi._model.process import PopulationModel
from hvi._problem.problem import HybridProblem
from hvi._types import Array, Arrays, Key

TYPICAL = {"r0": 0.3, "K2": 2.0, "r1": 0.5, "K1": 0.2}
S1 = np.array([0.5, 0.5, 0.5, 0.5, 0.4, 0.3, 0.2, 0.1])
S2 = np.array([1.0, 3.0, 4.0, 5.0, 5.0, 5.0, 5.0, 5.0])
NOISE_SD = 0.01


def model(theta: Arrays, x: Arrays) -> Array:
    """The process model of one site.

    Args:
        theta: The numbers `r0`, `r1`, `K1` and `K2`.
        x: The substrates `S1` and `S2`, each (obs,).

    Returns:
        The rate, (obs,).
    """
    s1, s2 = x["S1"], x["S2"]
    return theta["r0"] + theta["r1"] * s1 / (theta["K1"] + s1) * s2 / (theta["K2"] + s2)


def population_model(theta: Arrays, x: Arrays) -> Array:
    """The same model for many sites at once, in JAX or NumPy.

    Args:
        theta: Each parameter as (site,).
        x: Each substrate as (site, obs).

    Returns:
        The rate, (site, obs).
    """
    return model({name: value[:, None] for name, value in theta.items()}, x)


class Synthetic(NamedTuple):
    """Simulated sites, each parameter's true value at each, and the noise-free observations."""

    data: SiteData
    theta: dict[str, np.ndarray]
    y: Array


def synthetic(
    key: Key = 0,
    n_site: int = 800,
    *,
    site_pars: tuple[str, ...] = ("r1", "K1"),
    unexplained: float = 0.0,
) -> Synthetic:
    """Simulate sites with five covariates, which are mixtures of two hidden factors.

    Args:
        key: An int seed or a JAX key. All keys share one relation of covariates to parameters.
        n_site: The number of sites.
        site_pars: The parameters that vary by site, by about 10%.
        unexplained: The sd of a further variation of their logs, which no covariate explains.

    Returns:
        The `data`, each true `theta` (site,), and the noise-free `y` (site, obs).
    """
    rng = np.random.default_rng(seed_of(key))
    a, b = rng.uniform(-1, 1, (2, require_count("n_site", n_site)))
    xM = np.stack([a + 0.3 * b, b - 0.2 * a, a * b, np.sin(2 * a), (a - b) ** 2], axis=1)
    effects = {"r1": a + 0.6 * b**2 - 0.2, "K1": np.sin(2 * b) - 0.5 * a * b, "r0": b, "K2": a * b}
    theta = {name: np.full(n_site, value) for name, value in TYPICAL.items()}
    for name in site_pars:
        theta[name] *= np.exp(0.15 * effects[name] + unexplained * rng.normal(size=n_site))
    x = {"S1": np.tile(S1, (n_site, 1)), "S2": np.tile(S2, (n_site, 1))}
    y = population_model(theta, x)
    observed = y + NOISE_SD * rng.normal(size=y.shape)
    names = [f"x{k + 1}" for k in range(5)]
    return Synthetic(SiteData(xM, x, observed, y_sd=NOISE_SD, covariates=names), theta, y)


def _move(settings: dict[str, Any], name: str, group: str) -> None:
    for other in ("theta_P", "theta_M", "theta_fix"):
        settings[other].pop(name, None)
    settings[group][name] = TYPICAL[name]


def _no_globals(settings: dict[str, Any]) -> None:
    for name in list(settings["theta_P"]):
        _move(settings, name, "theta_fix")


SCENARIOS: dict[str, Callable[[dict[str, Any]], None]] = {
    "omit_r0": lambda s: _move(s, "r0", "theta_fix"),
    "no_globals": _no_globals,
    "K1global": lambda s: _move(s, "K1", "theta_P"),
    "covarK2": lambda s: s.update(pbm_covars=("K2",)),
    "neglect_cor": lambda s: s.update(cor_blocks=[]),
    "use_rangescaling": lambda s: s.update(scaling="range"),
    "transIdent": lambda s: s.update(transforms=dict.fromkeys(TYPICAL, "identity")),
    "population": lambda s: s.update(f=PopulationModel(population_model)),
    "sepvar": lambda s: s.update(approx=MeanVarSepHVIApproximation()),
    "scalingvar": lambda s: s.update(approx=MeanScalingHVIApproximation()),
    "site_effects": lambda s: s.update(approx=SiteEffectsApproximation(), unexplained=0.1),
    "few_sites": lambda s: s.update(n_site=100),
    "sites20": lambda s: s.update(n_site=20),
    "driverNAN": lambda s: s.update(ragged=True),
}


def _ragged(data: SiteData) -> SiteData:
    """Drop the last two rows, drivers and observations, of every third site."""
    gone = (np.arange(data.n_site)[:, None] % 3 == 0) & (np.arange(len(S1)) >= len(S1) - 2)
    xP = {name: np.where(gone, np.nan, a) for name, a in data.xP.items()}
    return data.replace(xP=xP, y_o=np.where(gone, np.nan, data.y_o))


def problem(*scenarios: str, key: Key = 0, **changes: Any) -> HybridProblem:
    """The example as a problem: 800 training sites, 60 test sites, batches of 20.

    As in HVI.jl, the covariates explain the sites, and the approximation is
    `MeanHVIApproximation()`. Its training sites are those of `synthetic(key)`, with the
    scenarios' settings.

    Args:
        scenarios: Variations, named as in HVI.jl where it has them.

            - "omit_r0", "no_globals": fix `r0`, or all globals.
            - "K1global": make `K1` a global.
            - "covarK2": let the network see `K2`.
            - "neglect_cor": no correlations.
            - "use_rangescaling", "transIdent": range scaling; no transforms.
            - "population": a `PopulationModel`.
            - "sepvar", "scalingvar", "site_effects": the other approximations. The last also
              adds variation that the covariates do not explain.
            - "few_sites", "sites20": 100 sites, or 20.
            - "driverNAN": some sites lack their last rows.
        key: The seed of the data.
        changes: Arguments of `HybridProblem` to set otherwise.

    Returns:
        The problem, not yet fitted.

    Examples:
        >>> import hvi
        >>> hvi.examples.double_mm.problem("omit_r0", "few_sites").theta_fix
        {'r0': 0.3}
    """
    s: dict[str, Any] = {
        "f": model,
        "theta_P": {name: TYPICAL[name] for name in ("r0", "K2")},
        "theta_M": {name: TYPICAL[name] for name in ("r1", "K1")},
        "theta_fix": {},
        "priors": {k: lognormal_from_mode(v, q95=3 * v) for k, v in TYPICAL.items()},
        "n_batch": 20,
        "approx": MeanHVIApproximation(),
        "likelihood_weight": 1.0,
    }
    for name in scenarios:
        require_choice("A scenario", name, tuple(SCENARIOS))
        SCENARIOS[name](s)
    options = {"site_pars": tuple(s["theta_M"]), "unexplained": s.pop("unexplained", 0.0)}
    train = synthetic(key, s.pop("n_site", 800), **options).data
    test = synthetic(~seed_of(key), 60, **options).data
    if s.pop("ragged", False):
        train, test = _ragged(train), _ragged(test)
    s.update({"train_data": train, "test_data": test} | changes)
    return HybridProblem(**s)
