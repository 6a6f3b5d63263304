"""Small problems that between them use every feature, and the numbers that hvi gives for them.

`record.py` runs this with a release, and the tests run it with the present code. So it uses only
the public API, and a case must stay as it is once it has been recorded. All needs 64-bit mode and
four CPU devices.
"""

import functools
import warnings
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pandas as pd

import hvi

HERE = Path(__file__).parent
RESULTS, FILES = HERE / "results.npz", HERE / "files"
SOLVER = hvi.HybridPosteriorSolver(n_MC=4, method="gradient")
N_SITE, EPOCHS = 11, 25  # batches of 6 and 5, and so 50 steps
TIMES = np.array([0.25, 0.5, 1.0, 2.0])

# The models.


def decay(theta, x, xp=jnp):
    return theta["floor"] + theta["stock"] * xp.exp(-theta["rate"] * x["t"] ** theta["shape"])


def many_decays(theta, x, xp=jnp):
    return decay({name: a[:, None] for name, a in theta.items()}, x, xp)


def pools(theta, x):
    def step(pool, t):
        pool = pool / (1 + theta["rate"] * t) + theta["floor"]
        return pool, pool

    pool = jax.lax.scan(step, theta["stock"], x["t"])[1]
    return {"pool": pool, "loss": theta["rate"] * pool[:2], "total": pool.sum()}


def penalty(y_pred, theta, x):
    return 0.1 * y_pred[0] * theta["rate"]


def weight_penalty(g):
    return 0.05 * jnp.sum(g.weights[0] ** 2)


def student(y_pred, y_unc, theta):
    return dist.StudentT(4.0, y_pred, theta["shape"])


def with_dropout(key, n_in, n_out):
    first, last = jax.random.split(key)
    layers = eqx.nn.Linear(n_in, 4, key=first), eqx.nn.Linear(4, n_out, key=last)
    return eqx.nn.Sequential([layers[0], eqx.nn.Dropout(0.25), layers[1]])


def simulator(key, n):
    for_sites, for_noise = jax.random.split(key)
    xM = jax.random.normal(for_sites, (n, 2)) * np.array([[10, 0.1]]) + np.array([[30, 1.0]])
    theta = {"floor": 0.1, "shape": 0.9, "stock": 1 + xM[:, :1] / 30, "rate": xM[:, 1:] / 2}
    y = decay(theta, {"t": TIMES[None]}) + 0.1 * jax.random.normal(for_noise, (n, 4))
    return hvi.SiteData(xM, {"t": TIMES[None]}, y, y_sd=0.1, covariates=["clay", "density"])


# The data and the problems. A checkpoint holds digests of their numbers, so those are rounded:
# the last bit of an exponential depends on the processor.


def sites(seed=0):
    rng = np.random.RandomState(seed)  # unlike a Generator's, its numbers never change
    z, own = rng.normal(size=(2, N_SITE, 2))
    t = TIMES * rng.uniform(0.8, 1.2, (N_SITE, 4))
    stock, rate = (np.exp(0.3 * z + 0.1 * own) * [2, 0.5]).T[..., None]
    y = decay({"floor": 0.1, "shape": 0.9, "stock": stock, "rate": rate}, {"t": t}, np)
    y = y + 0.1 * rng.normal(size=y.shape)
    t[0, 3] = y[0, 3] = y[4, 1] = np.nan
    return hvi.SiteData(
        np.round(z * [10, 0.1] + [30, 1], 3),
        {"t": np.round(t, 3)},
        np.round(y, 3),
        y_sd=0.1,
        site_ids=[f"plot {seed}-{k}" for k in range(N_SITE)],
        covariates=["clay", "density"],
    )


def stream_sites(seed=0):
    data = sites(seed)
    y_o = {"pool": data.y_o, "loss": np.round(0.4 * data.y_o[:, :2], 3)}
    return data.replace(y_o=y_o, y_sd={"pool": 0.2})


def network(*sizes):
    rng = np.random.RandomState(1)
    shapes = list(zip(sizes[1:], sizes, strict=False))
    weights = [np.round(0.2 * rng.normal(size=shape), 2) for shape in shapes]
    activations = ["tanh"] * (len(shapes) - 1) + ["identity"]
    return hvi.MLP(weights, [np.zeros(shape[0]) for shape in shapes], activations)


def problem(**changes):
    settings = {
        "f": decay,
        "train_data": sites(),
        "test_data": sites(1),
        "theta_P": {"shape": 1.0, "floor": 0.25},
        "theta_M": {"stock": 2.0, "rate": 0.5},
        "priors": {
            "shape": dist.LogNormal(0.0, 0.25),
            "floor": dist.Normal(0.0, 0.5),
            "stock": dist.LogNormal(0.5, 0.5),
            "rate": dist.LogNormal(-1.0, 0.75),
        },
        "n_batch": 6,
        "dtype": "float64",
    }
    return hvi.HybridProblem(**settings | changes)


# What `hvi.load` must be given for the problem of each approximation.
CODE = {
    "mean": {"f": decay, "penalty": penalty, "weight_penalty": weight_penalty},
    "separate": {"f": hvi.PopulationModel(many_decays)},
    "scaling": {
        "f": pools,
        "py": {"pool": hvi.ar1_likelihood("rho", time="t"), "loss": hvi.Likelihood(student)},
    },
    "effects": {"f": decay},
}


@functools.cache
def start(name):
    """The problem of an approximation, before its fit."""
    usual = problem().priors
    settings = {
        "mean": {"g": network(3, 2), "pbm_covars": ["floor"]},
        "separate": {
            "approx": hvi.MeanVarSepHVIApproximation(),
            "priors": usual | {"floor": dist.Uniform(-0.5, 1.0), "rate": dist.Gamma(2.0, 4.0)},
            "cor_blocks": [("rate", "stock")],
            "scaling": "range",
        },
        "scaling": {
            "approx": hvi.MeanScalingHVIApproximation(),
            "train_data": stream_sites(),
            "test_data": stream_sites(1),
            "theta_P": {"shape": 1.0, "rho": 0.4},
            "theta_fix": {"floor": 0.05},
            "priors": usual | {"rho": dist.Beta(2.0, 2.0)},
            "transforms": {"stock": dist.transforms.SoftplusTransform()},
            "init_key": 3,
        },
        "effects": {"approx": hvi.SiteEffectsApproximation(), "g": network(2, 3, 2)},
    }
    return problem(**settings[name] | CODE[name])


def quietly(call, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hvi.ConvergenceWarning)
        warnings.simplefilter("ignore", hvi.SiteVariationWarning)
        warnings.filterwarnings("ignore", ".*has no coupling")
        return call(*args, **options)


def solve(prob, solver=SOLVER, **options):
    return quietly(hvi.solve, prob, solver, **{"key": 7, "epochs": EPOCHS} | options)


def mesh(split):
    mover = hvi.device_mesh(jax.devices("cpu")[:2], split)
    return hvi.GDevs(mover, mover)


@functools.cache
def fitted(name):
    if name == "effects":  # by gradients, so only its file is left
        return hvi.load(FILES / "effects.hvi", f=decay)
    if name == "separate":
        return solve(start(name), gdevs=mesh("sites"))
    if name == "scaling":
        solver = hvi.HybridPosteriorSolver(n_MC=7, n_MC_chunk=4)
        return solve(start(name), solver, gdevs=mesh("particles"))
    return solve(start(name))


# What is kept of a result.


def joined(tree):
    return np.concatenate([np.ravel(a) for a in jax.tree.leaves(eqx.filter(tree, eqx.is_array))])


def of_problem(prob):
    return {
        "weights": joined(prob.g),
        "q": prob.state.q,
        "rows": prob.state.rows,
        "theta_P": list(prob.theta_P.values()),
    }


def of_fit(fit):
    info = fit.info
    ended = [info.reason, info.converged, info.steps, info.epochs, info.skipped_steps]
    return of_problem(fit.probo) | {"losses": fit.losses, "ended": str(ended)}


def of_prediction(pred):
    return {name: getattr(pred, name) for name in ("theta_P", "theta_M", "y", "y_rep", "entropy")}


def of_summary(fit):
    table = hvi.summary(fit)
    return {name: getattr(table, name) for name in ("theta_P", "theta_M", "site_effects")}


def of_data(data):
    names = "xM xP y_o y_sd site_ids covariates categories obs_labels date_origins"
    return {name: getattr(data, name) for name in names.split()}


def components(prob, **options):
    found = hvi.elbo_components(2, prob, n_MC=4, gradient=True, **options)
    terms = ("nLy", "neg_log_prior", "neg_log_jac", "entropy", "loss_penalty", "total")
    gradient = found.gradient | {"g": joined(found.gradient["g"])}
    return {name: getattr(found, name) for name in terms} | {"gradient": gradient}


def predictions(prob, **options):
    drawn = {"n_sample_pred": 3, **options}
    found = {
        "fitted": hvi.predict_hvi(3, prob, noise=True, **drawn),
        "new": hvi.predict_hvi(4, prob, prob.test_data, noise=True, **drawn),
    }
    return {name: of_prediction(pred) for name, pred in found.items()}


def arrays(tree, path=""):
    """A tree of results as plain arrays by name. Labels become one text."""
    if isinstance(tree, pd.DataFrame):
        tree = {name: tree[name].to_numpy(float) for name in tree}
    if isinstance(tree, hvi.LabelledArray):
        labels = {dim: np.asarray(tree.coords.get(dim, ())).tolist() for dim in tree.dims}
        return {path: np.asarray(tree), f"{path}.labels": np.array(str(labels))}
    if isinstance(tree, dict):
        return {k: a for name in tree for k, a in arrays(tree[name], f"{path}/{name}").items()}
    if tree is None:
        return {}
    found = np.asarray(tree)
    return {path: found.astype(str).astype(object).astype(str) if found.dtype == "O" else found}


# The cases. Each gives a tree of results.

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def of_approximation(name):
    prob = fitted(name).probo
    return {
        "fit": of_fit(fitted(name)),
        "components": components(prob),
        "predictions": predictions(prob),
        "point": of_prediction(hvi.predict_point_hvi(prob)),
        "new point": of_prediction(hvi.predict_point_hvi(prob, prob.test_data)),
        "draws": of_prediction(hvi.sample_posterior(5, prob, n_sample_pred=3)),
        "summary": of_summary(fitted(name)),
    }


for _name in ("mean", "separate", "scaling"):
    CASES[_name] = functools.partial(of_approximation, _name)


@case
def effects():
    prob = fitted("effects").probo
    return {
        "fit": of_fit(fitted("effects")),
        "point": of_prediction(hvi.predict_point_hvi(prob)),
        "new point": of_prediction(hvi.predict_point_hvi(prob, prob.test_data)),
        "summary": {"site_effects": hvi.summary(prob).site_effects},
    }


@case
def objectives():
    prob = fitted("mean").probo
    return {
        "julia": quietly(components, prob, objective="julia", i_sites=[7, 2, 5]),
        "point": components(prob, objective="point"),
        "no priors": components(prob, omit_priors=True),
        "new sites": components(prob, data=prob.test_data),
    }


@case
def point_fit_with_a_users_optimiser():
    groups = {"network": optax.adam(0.01), "rest": optax.sgd(0.005, momentum=0.5)}
    by_group = optax.multi_transform(groups, {"g": "network", "q": "rest"})
    alg = optax.chain(optax.clip_by_global_norm(10.0), by_group)
    point = solve(start("mean"), hvi.HybridPointSolver(alg))
    return {"point": of_fit(point), "then posterior": of_fit(solve(point.probo))}


@functools.cache
def long_effects():
    """A fit by gradients that was long enough for Omega to move."""
    return hvi.load(FILES / "effects_by_gradients.hvi", f=decay)


@case
def population():
    prob = long_effects().probo
    return {
        "fit": of_fit(long_effects()),
        "summary": {"site_effects": hvi.summary(prob).site_effects},
        "omega": hvi.site_effects_covariance(prob),
        "explained": hvi.explained_variance(prob),
    }


@case
def diagnostics():
    prob = fitted("mean").probo
    scores = hvi.score(1, prob, prob.test_data, n_sample_pred=3, level=0.5)["y"]
    return {
        "k": hvi.pareto_k(1, prob, n_sample=100),
        "k with effects": hvi.pareto_k(1, long_effects().probo, n_sample=100),
        "scores": {name: getattr(scores, name) for name in ("n", "rmse", "nse", "crps", "width")},
        "summaries": of_prediction(hvi.predict_summary(3, prob, n_sample_pred=3, noise=True)),
        "correlation": hvi.site_correlation(prob),
    }


@case
def replace():
    mean, effects = fitted("mean").probo, long_effects().probo
    some = effects.train_data.subset([5, 2, 7])
    wider = effects.priors | {"stock": dist.LogNormal(0.0, 2.0), "floor": dist.Uniform(-2.0, 2.0)}
    found = {
        "data": effects.replace(train_data=some.replace(site_ids=[*some.site_ids[:2], "new"])),
        "priors": effects.replace(priors=wider),
        "globals": effects.replace(theta_P={"floor": 0.3}, theta_fix={"shape": 1.0}),
        "blocks": effects.replace(cor_blocks=[("stock", "rate")]),
        "to effects": mean.replace(approx=hvi.SiteEffectsApproximation()),
        "to scaling": mean.replace(approx=hvi.MeanScalingHVIApproximation()),
        "to separate": effects.replace(approx=hvi.MeanVarSepHVIApproximation()),
    }
    return {name: of_problem(prob) for name, prob in found.items()}


@functools.cache
def demo_problem():
    return hvi.examples.double_mm.problem("omit_r0", dtype="float64")
