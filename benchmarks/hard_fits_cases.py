"""Small simulated studies that are hard for an inference engine. `hard_fits.py` fits them.

Every parameter is positive, has a log-normal prior, and scatters log-normally over the sites. Each
design informs every parameter well, so the posterior lies near the truth.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import hvi

Values = dict[str, Any]

# Of each parameter's log: the user knows it to a factor of 2.
PRIOR_SD = 0.7


class Parameter(NamedTuple):
    """A parameter's truth, and what the user believes of it.

    Attributes:
        truth: A global's value, or the median over the sites.
        guess: The prior's median.
        sd: The sd of the sites' own effects on its log.
        slopes: The change of its log with each of the first covariates.
        start: Where the fit starts, in prior sds from the guess.
    """

    truth: float
    guess: float
    sd: float = 0.0
    slopes: tuple[float, ...] = ()
    start: float = 0.0


class Study(NamedTuple):
    """Simulated data, and the true globals, () each, and site parameters, (site,) each."""

    data: hvi.SiteData
    theta_P: Values
    theta_M: Values


@dataclass(frozen=True)
class Case:
    """A model and a design.

    Attributes:
        f: The process model.
        x: Drivers that all sites share.
        errors: `errors(y, theta)`, the distribution of a site's observations.
        theta_M: The site parameters. Those with an sd of 0 have no effect in the fit either.
        theta_P: The globals.
        n_site: The number of sites.
        n_covariate: The number of standard normal covariates.
        outliers: Factors on a parameter of the first sites, as from data in a wrong unit.
        needs: A package that `f` imports.
    """

    f: Callable[[Values, Values], Any]
    x: Mapping[str, Any]
    errors: Callable[[Any, Values], dist.Distribution]
    theta_M: Mapping[str, Parameter]
    theta_P: Mapping[str, Parameter]
    n_site: int = 30
    n_covariate: int = 0
    outliers: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    needs: str | None = None

    @property
    def effects(self) -> list[str]:
        return [name for name, parameter in self.theta_M.items() if parameter.sd]

    def distribution(self, theta_P: Values, site: Values) -> dist.Distribution:
        theta = theta_P | site
        x = {name: jnp.asarray(driver, jnp.float32) for name, driver in self.x.items()}
        return self.errors(self.f(theta, x), theta)

    def log_likelihoods(self, theta_P: Values, theta_M: Values, y: np.ndarray) -> np.ndarray:
        """Of each site, computed without hvi."""

        def of_site(site: Values, observed: jax.Array) -> jax.Array:
            return self.distribution(theta_P, site).log_prob(observed).sum()

        return np.asarray(jax.vmap(of_site)(theta_M, y))

    def simulate(self, key: int) -> Study:
        rng = np.random.default_rng(key)
        covariates = rng.normal(size=(self.n_site, self.n_covariate))
        theta_P = {name: parameter.truth for name, parameter in self.theta_P.items()}
        theta_M = {}
        for name, parameter in self.theta_M.items():
            explained = covariates[:, : len(parameter.slopes)] @ np.array(parameter.slopes)
            effects = rng.normal(0, parameter.sd, self.n_site)
            theta_M[name] = parameter.truth * np.exp(explained + effects)
        for name, factors in self.outliers.items():
            theta_M[name][: len(factors)] *= factors

        def observe(site_key: jax.Array, site: Values) -> jax.Array:
            return self.distribution(theta_P, site).sample(site_key)

        y = jax.vmap(observe)(jax.random.split(jax.random.key(key), self.n_site), theta_M)
        drivers = {name: np.asarray(driver, float)[None] for name, driver in self.x.items()}
        xM = covariates if self.n_covariate else None
        return Study(hvi.SiteData(xM, drivers, np.asarray(y, float)), theta_P, theta_M)

    def problem(self, data: hvi.SiteData) -> hvi.HybridProblem:
        """With no option set, but for `effects` where some parameters have none."""

        def starts(parameters: Mapping[str, Parameter]) -> Values:
            return {name: p.guess * np.exp(p.start * PRIOR_SD) for name, p in parameters.items()}

        parameters = {**self.theta_P, **self.theta_M}
        priors = {name: dist.LogNormal(np.log(p.guess), PRIOR_SD) for name, p in parameters.items()}
        all_scatter = len(self.effects) == len(self.theta_M)
        return hvi.HybridProblem(
            f=self.f,
            train_data=data,
            theta_P=starts(self.theta_P),
            theta_M=starts(self.theta_M),
            priors=priors,
            py=hvi.Likelihood(lambda y, y_unc, theta: self.errors(y, theta)),
            approx=None if all_scatter else hvi.SiteEffectsApproximation(effects=self.effects),
        )


# Errors


def additive(y: jax.Array, theta: Values) -> dist.Distribution:
    return dist.Normal(y, theta["add"])


def proportional(y: jax.Array, theta: Values) -> dist.Distribution:
    return dist.Normal(y, theta["prop"] * y)


def combined(y: jax.Array, theta: Values) -> dist.Distribution:
    return dist.Normal(y, jnp.hypot(theta["add"], theta["prop"] * y))


# Process models


def repeated_oral_doses(theta: Values, x: Values) -> jax.Array:
    """Levels at steady state, under 200 mg every 24 hours."""

    def accumulated(rate: jax.Array) -> jax.Array:
        return jnp.exp(-rate * x["t"]) / -jnp.expm1(-24 * rate)

    k = theta["cl"] / theta["v"]
    scale = 200 / theta["v"] * theta["ka"] / (theta["ka"] - k)
    return scale * (accumulated(k) - accumulated(theta["ka"]))


def two_compartments(theta: Values, x: Values) -> jax.Array:
    """Levels after a bolus of 500 mg."""
    k10 = theta["cl"] / theta["v1"]
    k12 = theta["q"] / theta["v1"]
    k21 = theta["q"] / theta["v2"]
    total = k10 + k12 + k21
    fast = (total + jnp.sqrt(total**2 - 4 * k10 * k21)) / 2
    slow = k10 * k21 / fast
    share = (fast - k21) / (fast - slow)
    left = share * jnp.exp(-fast * x["t"]) + (1 - share) * jnp.exp(-slow * x["t"])
    return 500 / theta["v1"] * left


def infusion(theta: Values, x: Values) -> jax.Array:
    """Levels during and after 50 mg an hour for two hours."""
    k = theta["cl"] / theta["v"]
    infused = jnp.minimum(x["t"], 2.0)
    return 50 / theta["cl"] * -jnp.expm1(-k * infused) * jnp.exp(-k * (x["t"] - infused))


def decay(theta: Values, x: Values) -> jax.Array:
    return theta["y0"] * jnp.exp(-theta["k"] * x["t"])


def logistic_growth(theta: Values, x: Values) -> jax.Array:
    room = theta["capacity"] / theta["y0"] - 1
    return theta["capacity"] / (1 + room * jnp.exp(-theta["r"] * x["t"]))


def respiration(theta: Values, x: Values) -> jax.Array:
    moisture = x["water"] / (theta["half"] + x["water"])
    return theta["base"] * theta["q10"] ** ((x["temp"] - 15) / 10) * moisture


def michaelis_menten(theta: Values, x: Values) -> jax.Array:
    return theta["vmax"] * x["s"] / (theta["km"] + x["s"])


def gompertz(theta: Values, x: Values) -> jax.Array:
    return theta["size"] * jnp.exp(-theta["delay"] * jnp.exp(-theta["r"] * x["t"]))


def least_of_two_rates(theta: Values, x: Values) -> jax.Array:
    """Photosynthesis that light or the enzyme limits, less respiration."""
    return jnp.minimum(theta["yield"] * x["light"], theta["amax"]) - theta["dark"]


def spilling_bucket(theta: Values, x: Values) -> jax.Array:
    """The store, which spills above its capacity, and dries only above a temperature."""

    def day(store: jax.Array, weather: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rain, temp = weather
        dried = theta["drying"] * jnp.maximum(temp - theta["threshold"], 0)
        store = jnp.clip(store + rain - dried, 0, theta["capacity"])
        return store, store

    return jax.lax.scan(day, theta["capacity"] / 2, (x["rain"], x["temp"]))[1]


def lagged_absorption(theta: Values, x: Values) -> jax.Array:
    """Levels after 100 mg by mouth. `faster` is ka - k, which leaves no mirror mode."""
    t = jnp.maximum(x["t"] - theta["lag"], 0)
    scale = 100 / theta["v"] * (1 + theta["k"] / theta["faster"])
    return scale * jnp.exp(-theta["k"] * t) * -jnp.expm1(-theta["faster"] * t)


def damped_oscillation(theta: Values, x: Values) -> jax.Array:
    return theta["a"] * jnp.exp(-theta["damping"] * x["t"]) * jnp.cos(theta["w"] * x["t"])


def pulse(theta: Values, x: Values) -> jax.Array:
    """Far from the observed pulse, the likelihood has no slope in `arrival`."""
    return theta["height"] * jnp.exp(-0.5 * ((x["t"] - theta["arrival"]) / theta["width"]) ** 2)


def shared_cycle(theta: Values, x: Values) -> jax.Array:
    return theta["level"] + theta["a"] * jnp.sin(2 * jnp.pi * x["t"] / theta["period"])


def binding_rates(t: Any, state: jax.Array, theta: Values) -> jax.Array:
    """A free drug binds to 5 units of a protein, hundreds of times faster than it is cleared.

    Were it faster yet, rounding in float32 would stall Diffrax's Newton steps.
    """
    free, bound = state
    binding = 10 * (free * (5 - bound) - theta["kd"] * bound)
    return jnp.stack([-theta["k"] * free - binding, binding])


def binding_by_implicit_steps(theta: Values, x: Values) -> jax.Array:
    """The free drug by implicit Euler steps, each solved by Newton's method."""
    # Enough for the first step, which starts far from the balance of binding.
    n_newton = 6

    def step(state: jax.Array, dt: jax.Array) -> tuple[jax.Array, jax.Array]:
        def residual(new: jax.Array) -> jax.Array:
            return new - state - dt * binding_rates(0, new, theta)

        def newton(_: int, new: jax.Array) -> jax.Array:
            (a, b), (c, d) = jax.jacfwd(residual)(new)
            first, second = residual(new)
            change = jnp.stack([d * first - b * second, a * second - c * first])
            return new - change / (a * d - b * c)

        new = jax.lax.fori_loop(0, n_newton, newton, state)
        return new, new[0]

    start = jnp.stack([theta["y0"], 0.0])
    return jax.lax.scan(step, start, jnp.diff(x["t"], prepend=0))[1]


def binding_by_diffrax(theta: Values, x: Values) -> jax.Array:
    """The free drug by an adaptive implicit solver, which gives infinities where it fails."""
    import diffrax
    import optimistix

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(binding_rates),
        diffrax.Kvaerno3(root_finder=optimistix.Newton(rtol=1e-3, atol=1e-4)),
        t0=0.0,
        t1=x["t"][-1],
        dt0=1e-3,
        y0=jnp.stack([theta["y0"], 0.0]),
        args=theta,
        saveat=diffrax.SaveAt(ts=x["t"]),
        stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-4),
        max_steps=256,
        throw=False,
    )
    return solution.ys[:, 0]


def log_of_growth(theta: Values, x: Values) -> jax.Array:
    return jnp.log(theta["y0"]) + theta["r"] * x["t"] - theta["slowing"] * x["t"] ** 2


def hill(theta: Values, x: Values) -> jax.Array:
    occupied = (x["dose"] / theta["ec50"]) ** theta["hill"]
    return theta["e0"] + theta["emax"] * occupied / (1 + occupied)


# Cases

PROP = {"prop": Parameter(0.12, 0.2)}
DAYS = np.arange(40)
BINDING = {"y0": Parameter(20, 14, 0.2), "k": Parameter(0.4, 0.6, 0.25)}

CASES = {
    # Proportional errors: a prediction that is far too low has a huge loss.
    "repeated_doses": Case(
        f=repeated_oral_doses,
        x={"t": [0.25, 0.5, 1, 2, 3, 5, 8, 12, 18, 24]},
        errors=proportional,
        theta_M={
            "ka": Parameter(1.8, 2.5, 0.35),
            "cl": Parameter(5, 3, 0.25, slopes=(0.25,)),
            "v": Parameter(35, 50, 0.25, slopes=(0.2,)),
        },
        theta_P=PROP,
        n_site=40,
        n_covariate=1,
    ),
    "two_compartments": Case(
        f=two_compartments,
        x={"t": [0.05, 0.15, 0.3, 0.5, 0.75, 1, 1.5, 2.5, 4, 8, 14, 24]},
        errors=proportional,
        theta_M={
            "cl": Parameter(6, 9, 0.3),
            "v1": Parameter(10, 15, 0.3),
            "q": Parameter(14, 8, 0.3),
            "v2": Parameter(40, 25, 0.3),
        },
        theta_P=PROP,
        n_site=40,
    ),
    "combined_error": Case(
        f=infusion,
        x={"t": [0.5, 1, 2, 3, 5, 8, 12, 18, 24, 36]},
        errors=combined,
        theta_M={"cl": Parameter(4, 2.5, 0.35), "v": Parameter(15, 25, 0.3)},
        theta_P=PROP | {"add": Parameter(0.02, 0.05)},
    ),
    # The levels fall by four orders of magnitude, and by more at some sites.
    "long_washout": Case(
        f=decay,
        x={"t": [0.5, 2, 5, 10, 16, 24]},
        errors=proportional,
        theta_M={"y0": Parameter(80, 50, 0.4), "k": Parameter(0.4, 0.3, 0.25)},
        theta_P=PROP,
    ),
    # Starts three prior sds off.
    "far_growth": Case(
        f=logistic_growth,
        x={"t": np.linspace(0, 14, 10)},
        errors=additive,
        theta_M={
            "capacity": Parameter(30, 25, 0.25, slopes=(0.3,), start=-3),
            "r": Parameter(0.6, 0.7, 0.2, slopes=(0.0, 0.2), start=3),
        },
        theta_P={"y0": Parameter(1, 1.2, start=3), "add": Parameter(0.8, 0.6, start=-3)},
        n_site=50,
        n_covariate=3,
    ),
    "far_proportional": Case(
        f=respiration,
        x={"temp": np.linspace(0, 30, 12), "water": np.tile([0.05, 0.9, 0.2, 0.5], 3)},
        errors=proportional,
        theta_M={
            "base": Parameter(3, 2.5, 0.4, start=-3),
            "q10": Parameter(2, 2.2, 0.15, start=3),
        },
        theta_P={"half": Parameter(0.15, 0.2, start=3), "prop": Parameter(0.1, 0.1, start=-3)},
    ),
    # Sites in a wrong unit. The model can fit them, with a population that is wider.
    "one_site_too_high": Case(
        f=decay,
        x={"t": [0.25, 1, 2, 4, 6, 9, 12]},
        errors=proportional,
        theta_M={"y0": Parameter(12, 18, 0.3), "k": Parameter(0.25, 0.15, 0.3)},
        theta_P=PROP,
        n_site=40,
        outliers={"y0": (1000,)},
    ),
    "two_sites_too_low": Case(
        f=michaelis_menten,
        x={"s": np.geomspace(0.2, 40, 8)},
        errors=proportional,
        theta_M={"vmax": Parameter(9, 6, 0.3, slopes=(0.3,)), "km": Parameter(3, 2, 0.35)},
        theta_P=PROP,
        n_site=60,
        n_covariate=1,
        outliers={"vmax": (1 / 1000, 1 / 60)},
    ),
    # Tiny noise: posteriors that are thousands of times narrower than the priors.
    "tiny_known_noise": Case(
        f=gompertz,
        x={"t": np.linspace(0, 10, 9)},
        errors=lambda y, theta: dist.Normal(y, 2e-4),
        theta_M={
            "size": Parameter(4, 3, 0.25, slopes=(0.2,)),
            "r": Parameter(0.5, 0.7, 0.25),
        },
        theta_P={"delay": Parameter(3, 2)},
        n_covariate=2,
    ),
    "tiny_fitted_noise": Case(
        f=michaelis_menten,
        x={"s": np.geomspace(0.2, 40, 8)},
        errors=additive,
        theta_M={"vmax": Parameter(2, 3, 0.3), "km": Parameter(3, 2, 0.35)},
        theta_P={"add": Parameter(3e-4, 1e-3)},
        n_site=20,
    ),
    # Kinks.
    "least_of_two_rates": Case(
        f=least_of_two_rates,
        x={"light": [0, 30, 60, 100, 150, 220, 300, 450, 700, 1000, 1500, 2000]},
        errors=additive,
        theta_M={"yield": Parameter(0.05, 0.03, 0.25), "amax": Parameter(15, 25, 0.3)},
        theta_P={"dark": Parameter(1.5, 1), "add": Parameter(0.5, 1)},
    ),
    "spilling_bucket": Case(
        f=spilling_bucket,
        x={
            "rain": np.where(DAYS % 10 < 2, 30.0, 0.0),
            "temp": 11 + 9 * np.sin(0.9 * DAYS),
        },
        errors=additive,
        theta_M={"capacity": Parameter(50, 80, 0.25), "drying": Parameter(0.8, 0.5, 0.25)},
        theta_P={"threshold": Parameter(8, 5), "add": Parameter(2, 3)},
        n_site=20,
    ),
    "lag_time": Case(
        f=lagged_absorption,
        x={"t": [0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 9, 14]},
        errors=combined,
        theta_M={
            "lag": Parameter(0.8, 0.5, 0.35),
            "faster": Parameter(1.5, 1, 0.35),
            "k": Parameter(0.2, 0.15, 0.25),
            "v": Parameter(20, 30, 0.25),
        },
        theta_P={"prop": Parameter(0.08, 0.15), "add": Parameter(0.05, 0.1)},
    ),
    # Several modes, of which one is far the best. Uneven times leave no exact aliases.
    "site_frequency": Case(
        f=damped_oscillation,
        x={"t": 12 * np.linspace(0, 1, 30) ** 1.3},
        errors=additive,
        theta_M={"a": Parameter(3, 2, 0.25), "w": Parameter(2, 1.7, 0.25)},
        theta_P={"damping": Parameter(0.06, 0.1), "add": Parameter(0.3, 0.5)},
    ),
    "site_arrival": Case(
        f=pulse,
        x={"t": np.linspace(0, 24, 49)},
        errors=additive,
        theta_M={"height": Parameter(5, 4, 0.25), "arrival": Parameter(8, 7, 0.25)},
        theta_P={"width": Parameter(0.7, 1), "add": Parameter(0.3, 0.5)},
    ),
    "global_period": Case(
        f=shared_cycle,
        x={"t": 20 * np.linspace(0, 1, 24) ** 1.3},
        errors=additive,
        theta_M={"level": Parameter(5, 4, 0.25), "a": Parameter(2, 1.5, 0.3)},
        theta_P={"period": Parameter(5, 7), "add": Parameter(0.4, 0.6)},
        n_site=20,
    ),
    # Stiff ODEs.
    "stiff_scan": Case(
        f=binding_by_implicit_steps,
        x={"t": np.geomspace(0.1, 16, 14)},
        errors=proportional,
        theta_M=BINDING,
        theta_P=PROP | {"kd": Parameter(0.5, 0.8)},
        n_site=20,
    ),
    "stiff_diffrax": Case(
        f=binding_by_diffrax,
        x={"t": [0.25, 1, 2, 4, 6, 9, 12, 16]},
        errors=proportional,
        theta_M=BINDING,
        theta_P=PROP | {"kd": Parameter(0.5, 0.8)},
        n_site=20,
        needs="diffrax",
    ),
    # Counts from 0 to thousands. A rate that is one prior sd too high gives millions.
    "counts": Case(
        f=log_of_growth,
        x={"t": np.arange(12)},
        errors=lambda y, theta: dist.Poisson(jnp.exp(y)),
        theta_M={
            "y0": Parameter(3, 5, 0.6, slopes=(0.4,)),
            "r": Parameter(0.7, 0.9, 0.15),
        },
        theta_P={"slowing": Parameter(0.03, 0.02)},
        n_site=40,
        n_covariate=2,
    ),
    # Saturating curves. The first stops short of its plateau, so vmax and km trade off.
    "barely_saturating": Case(
        f=michaelis_menten,
        x={"s": np.linspace(0.5, 6, 8)},
        errors=additive,
        theta_M={"vmax": Parameter(10, 6, 0.35), "km": Parameter(6, 3, 0.4)},
        theta_P={"add": Parameter(0.08, 0.15)},
        n_site=50,
    ),
    "some_effects": Case(
        f=hill,
        x={"dose": [0, 1, 2, 4, 8, 16, 32, 64, 128]},
        errors=additive,
        theta_M={
            "e0": Parameter(5, 8, 0.3),
            "emax": Parameter(20, 12, slopes=(0.2,)),
            "ec50": Parameter(10, 25, 0.5, slopes=(0.0, 0.3)),
        },
        theta_P={"hill": Parameter(2.5, 1.2), "add": Parameter(0.8, 1.5)},
        n_site=40,
        n_covariate=2,
    ),
}
