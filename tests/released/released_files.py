"""One file of each kind that a release can write: how it was made, and how it is opened.

`record.py` writes each file once, with a release. Like the cases, this uses only the public API.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import released_cases as cases
import xarray as xr
from released_cases import FILES, N_SITE, SOLVER, decay, solve, start, stream_sites

import hvi

N_DRAW = 4000  # of these, a mean is good to 0.016 sd

# The fits by messages. Only their files are kept, since the method may improve.


def by_messages(**options):
    approx = hvi.SiteEffectsApproximation(
        effects=["rate"], sd_priors={"rate": dist.HalfNormal(1.0)}
    )
    prob = start("effects").replace(approx=approx, likelihood_weight="auto")
    return solve(prob, hvi.HybridPosteriorSolver(), **{"epochs": None} | options)


def by_default():
    return solve(cases.problem(), hvi.HybridPosteriorSolver(), epochs=None)


def draining(theta, state, x):
    store = state["store"] + x["rain"]
    flow = theta["k"] * store * jax.nn.sigmoid(theta["gate"](jnp.atleast_1d(store / 10))[0])
    return {"store": store - flow}, flow


DRAINING = hvi.StepModel(draining, lambda theta, x: {"store": 0}, warm_up=5)


def rainy_sites(seed):
    rng = np.random.default_rng(seed)
    rain, flow = rng.exponential(2, (2, 4, 30))
    dates = np.datetime64("2001-01-01") + np.arange(30)
    return hvi.SiteData(rng.normal(size=(4, 1)), {"rain": rain}, flow, obs_labels=dates)


def rainy_problem():
    return hvi.HybridProblem(
        f=DRAINING,
        train_data=rainy_sites(0),
        theta_M={"k": 0.4},
        theta_P={"sd": 0.5},
        priors={"k": dist.Uniform(0.0, 1.0), "sd": dist.LogNormal(-1.0, 1.0)},
        py=hvi.skewed_likelihood("sd"),
        networks={"gate": hvi.MLP.create(0, [1, 2, 1])},
        time_varying="k",
        window=10,
        dtype="float64",
    )


def through_time(**options):
    return solve(rainy_problem(), **{"epochs": 5} | options)


def with_every_part(**options):
    """Inner networks, an optimiser, derived weights, and groups of which the first is larger."""
    data = rainy_sites(0).replace(groups={"river": [0, 1, 2, 2], "side": [0, 1, 0, 1]})
    approx = hvi.SiteEffectsApproximation(groups=["river", "side"])
    prob = rainy_problem().replace(train_data=data, approx=approx, likelihood_weight="auto")
    return solve(prob, hvi.HybridPosteriorSolver(optax.adam(0.02)), **{"epochs": 12} | options)


def mixture(theta, x):
    return theta["share"] @ jnp.exp(-theta["rate"] * x["t"] ** jnp.array([[1.0], [0.5]]))


def structured_sites(first):
    """With each `first` there is another year, and other places."""
    rng, site = np.random.default_rng(first), np.arange(8)
    return hvi.SiteData(
        rng.normal(size=(8, 1)),
        {"t": np.array([[0.5, 1.0, 3.0]])},
        rng.normal([0.7, 0.5, 0.3], 0.05, (8, 3)),
        y_sd=0.05,
        site_ids=site + 8 * first,
        groups={"year": first + site % 3},
        coords={"lat": rng.uniform(50, 52, 8), "lon": rng.uniform(0, 3, 8)},
    )


def with_structure(**options):
    prob = hvi.HybridProblem(
        f=mixture,
        g=hvi.MLP.create(0, [1, 1]),
        train_data=structured_sites(0),
        theta_P={"share": [0.5, 0.5]},
        theta_M={"rate": 0.5},
        priors={"share": dist.Dirichlet(np.array([2.0, 3.0])), "rate": dist.LogNormal(-0.7, 0.5)},
        approx=hvi.SiteEffectsApproximation(groups=[hvi.Group("year")], spatial=hvi.Matern(0.5)),
        dtype="float64",
    )
    return solve(prob, hvi.HybridPosteriorSolver(), **{"epochs": None} | options)


def stored_sites():
    data = stream_sites()
    forest = np.arange(N_SITE) % 2
    return data.replace(
        xM=np.column_stack([data.xM, 1 - forest, forest]),
        covariates=["clay", "density", "cover=crop", "cover=forest"],
        categories={"cover": ["crop", "forest"]},
        xP=data.xP | {"depth": np.array([[0.1, 0.3]])},
        y_sd={"pool": 0.2, "loss": np.arange(1, 2 * N_SITE + 1).reshape(-1, 2) / 64},
        obs_labels={"pool": np.datetime64("2024-05-01") + np.arange(4)},
        date_origins={"t": "2024-05-01"},
    )


def raster_cells():
    """With groups and coordinates, and one cell that is no site."""
    clay = np.arange(6.0).reshape(2, 3)
    clay[0, 1] = np.nan
    layers = {"clay": clay, "region": np.array([["north"] * 3, ["south"] * 3])}
    raster = xr.Dataset(
        {name: (("lat", "lon"), layer) for name, layer in layers.items()},
        {"lat": [51.0, 50.0], "lon": [1.0, 2.0, 3.0]},
    )
    names = {"covariates": "clay", "drivers": None, "observed": None, "groups": "region"}
    return hvi.SiteData.from_xarray(raster, site=("lat", "lon"), **names)


STORES = {
    "sites.nc": stored_sites,
    "sites.zarr": stored_sites,
    "sites": stored_sites,
    "cells.nc": raster_cells,
}

# Saved fits, and exchange files.


def with_fewer_draws(fit):
    """So that the file is small."""
    state = fit.probo.state
    state = dataclasses.replace(state, draws=state.draws.at(np.arange(0, state.draws.n_draw, 16)))
    return dataclasses.replace(fit, probo=fit.probo.with_values(fit.probo.built.weights, state))


def with_a_linear_output():
    """One output skips the normal quantile, which takes version 2 of the exchange format."""
    prob = cases.problem(scaling="normal")
    scaling = dataclasses.replace(prob.state.scaling, linear=(1,))
    return solve(
        cases.problem(scaling="normal", state=dataclasses.replace(prob.state, scaling=scaling))
    )


def other_sites():
    return cases.sites(1)


@dataclasses.dataclass(frozen=True)
class Saved:
    """A saved fit or an exchange file, with the `code` that opens it and some `new` sites."""

    make: Callable
    code: dict = dataclasses.field(default_factory=lambda: {"f": decay})
    new: Callable = other_sites
    data: bool = True

    def write(self, path):
        if path.suffix == ".hvix":
            hvi.julia.save_exchange(path, self.make().probo)
        else:
            hvi.save(path, self.make(), data=self.data)


def of_approximation(name, **options):
    return Saved(functools.partial(cases.fitted, name), cases.CODE[name], **options)


SAVED = {
    # Format 1.
    "mean.hvi": of_approximation("mean"),
    "separate.hvi": of_approximation("separate"),
    "scaling.hvi": of_approximation("scaling", new=functools.partial(stream_sites, 1)),
    "effects.hvi": of_approximation("effects"),
    "effects.hvix": of_approximation("effects"),
    # Formats 2 and 3.
    "messages.hvi": Saved(lambda: with_fewer_draws(by_messages())),
    "through_time.hvi": Saved(through_time, {"f": DRAINING}, lambda: rainy_sites(1)),
    # Format 4, and version 2 of the exchange format.
    "structure.hvi": Saved(
        lambda: with_fewer_draws(with_structure()), {"f": mixture}, lambda: structured_sites(1)
    ),
    "effects_by_gradients.hvi": Saved(cases.long_effects),
    "without_data.hvi": Saved(lambda: with_fewer_draws(by_messages()), data=False),
    "conditioned.hvi": Saved(
        lambda: hvi.condition(1, opened("messages.hvi"), cases.sites(2)),
    ),
    "point_with_own_network.hvi": Saved(
        lambda: solve(cases.problem(g=cases.with_dropout), hvi.HybridPointSolver()),
        {"f": decay, "g": cases.with_dropout},
    ),
    "unsolved.hvi": Saved(cases.problem),
    "linear_output.hvix": Saved(with_a_linear_output),
    # Format 5.
    "by_default.hvi": Saved(lambda: with_fewer_draws(by_default()), data=False),
}


def opened(name):
    load = hvi.julia.load_exchange if name.endswith(".hvix") else hvi.load
    return load(FILES / name, **SAVED[name].code)


def _at_sites(name):
    """The arguments that predict the file's fitted sites, and new ones."""
    fitted = {} if SAVED[name].data else {"data": cases.sites(), "sites": "fitted"}
    return {"fitted": fitted, "new": {"data": SAVED[name].new(), "sites": "new"}}


def points(name, fit):
    found = {kind: hvi.predict_point_hvi(fit, **at) for kind, at in _at_sites(name).items()}
    return {
        kind: cases.of_prediction(pred) | {"theta_T": pred.theta_T} for kind, pred in found.items()
    }


def moments(name, fit):
    """The mean and sd of each parameter's draws. Positive ones are long-tailed, so take logs."""
    found = {}
    for kind, at in _at_sites(name).items():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This problem has a point fit")
            drawn = hvi.sample_posterior(3, fit, n_sample_pred=N_DRAW, **at)
        for part in (drawn.theta_P, drawn.theta_M):
            for par in part.coords["par"]:
                draws = np.asarray(part.sel(par=par))
                draws = draws if par == "floor" else np.log(draws)
                found[f"{kind} {par}"] = np.stack([draws.mean(axis=0), draws.std(axis=0)])
    return found


# Checkpoints.


@dataclasses.dataclass(frozen=True)
class Interrupted:
    """A fit whose checkpoint was written at `step`. `run` takes further arguments of `solve`."""

    run: Callable
    step: int


def from_start(name, solver=SOLVER, **given):
    return lambda **options: solve(start(name), solver, **{"epochs": None} | given | options)


USERS = hvi.HybridPosteriorSolver(optax.adam(optax.cosine_decay_schedule(0.02, 60)), n_MC=4)
# These go on to the very result of a fit that was never interrupted.
BY_GRADIENTS = {
    "open_ended": Interrupted(from_start("mean"), 100),
    "decaying": Interrupted(from_start("mean"), 2600),
    "users_optimiser": Interrupted(from_start("mean", USERS, epochs=cases.EPOCHS), 20),
    "patience": Interrupted(from_start("mean", patience=20), 60),
    "online": Interrupted(from_start("mean", simulator=cases.simulator, n_site=60, epochs=5), 20),
}
# Its steps are not recorded. It names no approximation, and was fitted without site effects.
THROUGH_TIME = Interrupted(
    functools.partial(through_time, solver=hvi.HybridPosteriorSolver(), epochs=12), 6
)
# Site effects in version 1, which start a new fit. The first two were fitted by gradients.
# What the release that wrote each had fitted by then is recorded, as "posterior of NAME".
STARTS = {
    "site_effects": from_start("effects", hvi.HybridPosteriorSolver()),
    "effects_with_alg": from_start("effects", hvi.HybridPosteriorSolver(USERS.alg)),
    "messages": by_messages,
    "structure": with_structure,
    "every_part": with_every_part,
}


def of_start(prob):
    """What a new fit takes from an earlier one, but for the globals' spread."""
    found = cases.of_problem(prob)
    found["q"] = {name: a for name, a in found["q"].items() if name not in ("log_var_P", "rho_P")}
    shared = {
        k: {"value": s["value"], "hyper": s["hyper"]} for k, s in prob.state.structure.items()
    }
    return found | {"shared": shared, "likelihood_weights": prob.state.likelihood_weights}


def of_long_fit(fit):
    return cases.of_fit(fit) | {"losses": fit.losses[:: 1 + len(fit.losses) // 100]}
