"""Bad input gets an error that names the cause and the remedy, before anything compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from support import toys
from support.common import (
    as_fitted,
)

import hvi

DATA = toys.sites()
NORMAL = {name: dist.Normal(*p) for name, p in toys.PRIORS.items()}
POSITIVE = NORMAL | {"b": hvi.lognormal_from_mode(1.0, q95=3.0)}


def wrong_vjp(theta, x, y_bar):
    return {"a": y_bar.sum(axis=1)}


PROBLEMS = {
    "no prior for 'b'.*Add one": {"priors": {k: NORMAL[k] for k in "ac"}},
    "'c' is in both theta_P and theta_fix. Keep": {"theta_fix": {"c": 1.0}},
    "'a' is in both theta_P and theta_M": {"theta_P": {"a": 1.0, "c": 1.0}},
    r"b = -0.8 is outside its prior's support, \(0, inf\). Choose": {"priors": POSITIVE},
    "b = -0.8 is outside its prior's support": {
        "priors": POSITIVE,
        "transforms": {"b": "identity"},
    },
    r"c = 1.5 is outside its transform's range, \(0, 1\)": {
        "theta_P": {"c": 1.5},
        "priors": NORMAL | {"c": dist.Normal(0.5, 0.1)},
        "transforms": {"c": "logistic"},
    },
    "c = nan is outside": {"theta_P": {"c": np.nan}},
    r"'c' has shape \(2,\), as the start does": {"theta_P": {"c": [1.0, 2.0]}},
    "nothing to fit": {"theta_M": {}, "theta_P": {}},
    "theta_M must be a dict": {"theta_M": [1.0, 2.0]},
    "theta_fix has NaN for 'k'": {"theta_fix": {"k": np.nan}},
    "prior of 'c' is 1.0. Give an instance": {"priors": NORMAL | {"c": 1.0}},
    "'c' must be a continuous": {"priors": NORMAL | {"c": dist.Poisson(2.0)}},
    r"f returns shape \(4,\).*5 observations.*Return one": {"f": lambda t, x: x["t"][1:]},
    r"f returns shape \(5, 1\)": {"f": lambda t, x: x["t"][:, None]},
    "f's 'z' is not an array": {"f": lambda t, x: {"y": x["t"], "z": {"k": t["a"]}}},
    r'f gets dicts: write theta\["a"\]': {"f": lambda t, x: t.a * x["t"]},
    r"(?s)broadcast.*\[:, None\]": {"f": hvi.PopulationModel(toys.line)},
    "f returned NoneType": {"f": lambda t, x: None},
    "f returns 'z', but.*'y'": {"f": lambda t, x: {"z": x["t"]}},
    "f asks for 'k'.*theta holds 'c', 'a', 'b'": {"f": lambda t, x: t["k"] * x["t"]},
    "JAX cannot trace f.*HostModel": {"f": lambda t, x: np.exp(t["a"]) * x["t"]},
    "PopulationModel returned.*sites first": {"f": hvi.PopulationModel(lambda t, x: x["t"].T)},
    "HostModel returned.*sites first": {"f": hvi.HostModel(lambda t, x: x["t"].T)},
    "vjp must return.*'c', 'b'": {"f": hvi.HostModel(toys.lines, wrong_vjp)},
    r"g returns shape \(3,\).*must return \(2,\).*last layer": {"g": hvi.MLP.create(0, [2, 3])},
    "(?s)g fails on.*Give g 2 inputs": {"g": hvi.MLP.create(0, [3, 2])},
    "g must be an Equinox": {"g": lambda x: x},
    "64-bit mode.*jax_enable_x64": {"dtype": "float64"},
    "dtype must be": {"dtype": "float16"},
    "scaling must be one of": {"scaling": "unit"},
    "one value per observation.*Do not sum": {"py": lambda y, m, u: jnp.sum((y - m) ** 2)},
    "one number a site.*mask": {"py": hvi.JointLikelihood(lambda y, *rest: y)},
    "must return a NumPyro distribution": {"py": hvi.Likelihood(lambda m, u, t: m)},
    "py asks for 'rho'": {"py": hvi.ar1_likelihood("rho")},
    "py has 'z'.*each of 'y'": {"py": {"z": hvi.neg_logden_indep_normal}},
    "needs the noise.*y_sd": {"train_data": DATA.replace(y_sd=None)},
    "^penalty must return one number": {"penalty": lambda y, t, x: y},
    "weight_penalty must return one number": {"weight_penalty": lambda g: g.biases[0]},
    "only global parameters.*or only site": {"cor_blocks": [("a", "c")]},
    "repeats a name": {"cor_blocks": [("a", "b"), ("a",)]},
    "list of name tuples": {"cor_blocks": ("a", "b")},
    "pbm_covars names 'a'": {"pbm_covars": ["a"]},
    "transforms names 'k'": {"transforms": {"k": "exp"}},
    "n_batch must be a whole number": {"n_batch": 0},
    "approx must be an instance": {"approx": hvi.MeanHVIApproximation},
    "train_data must be an hvi.SiteData": {"train_data": {"xM": DATA.xM}},
    "train_data has no observations": {"train_data": DATA.replace(y_o=None)},
    "Every observation is missing": {"train_data": DATA.replace(y_o=DATA.y_o * np.nan)},
    "lack the covariate.*'v'": {"test_data": DATA.replace(covariates=["u", "w"])},
}
SITES = {
    "sites last, as in Julia: transpose": {"xM": DATA.xM.T, "covariates": None},
    "as in Julia: transpose": {"xM": DATA.xM.T, "xP": {"t": DATA.xP["t"].T}, "y_o": DATA.y_o.T},
    "NaN or infinite in column.*'v'.*Fill": {"xM": DATA.xM * [1, np.nan]},
    "y_sd must be positive": {"y_sd": 0.0},
    "y_sd is not a positive.*'s0-0'": {"y_sd": -np.ones((12, 5))},
}
FITS = {
    "solver must be": {"solver": hvi.HybridPosteriorSolver},
    "key must be an int seed": {"key": 0.5},
    "epochs must be a whole number": {"epochs": 2.5},
    "at most.*fewer epochs": {"epochs": 2**31},
    "patience needs held-out sites": {"patience": 3},
    "callback must be a function": {"callback": 100},
    "progress must be one of": {"progress": "yes"},
    "gdevs must be hvi.GDevs": {"gdevs": "gpu"},
    "(?s)fails.*'g', 'q'.*first-order": {"solver": hvi.HybridPointSolver(optax.lbfgs())},
    "(?s)optimiser fails.*match masks": {
        "solver": hvi.HybridPointSolver(optax.masked(optax.adam(0.1), {"net": True}))
    },
}


@pytest.fixture
def refused(compilations):
    def check(message, fn, *args, **options):
        with compilations() as seen, pytest.raises((TypeError, ValueError), match=message):
            fn(*args, **options)
        assert not seen

    return check


@pytest.mark.parametrize("message", PROBLEMS)
def test_a_bad_problem(refused, message):
    refused(message, toys.problem.afresh, **{"priors": NORMAL} | PROBLEMS[message])


@pytest.mark.parametrize("message", SITES)
def test_bad_data(refused, message):
    refused(message, toys.sites, **SITES[message])


@pytest.mark.parametrize("message", FITS)
def test_a_bad_fit(compilations, message):
    with compilations() as seen, pytest.raises((TypeError, ValueError), match=message):
        toys.solve(toys.problem(), **FITS[message])
    assert not seen


def test_calls_that_make_no_sense(refused):
    prob, effects = toys.problem(), toys.problem(approx=hvi.SiteEffectsApproximation())
    refused("collapses Omega", toys.solve, effects, hvi.HybridPointSolver())
    refused("learn a prior", toys.solve, effects, hvi.HybridPosteriorSolver(omit_priors=True))
    refused("key, that comes first", hvi.predict_hvi, prob, 0)
    refused("n_sample_pred must be", hvi.predict_hvi, 0, prob, n_sample_pred=0)
    refused("i_sites does not fit 12", hvi.predict_hvi, 0, prob, i_sites=[12])
    refused("'s1-0'.*not fitted", hvi.predict_hvi, 0, prob, toys.sites(seed=1), sites="fitted")
    refused("lack the driver.*'t'", hvi.predict_hvi, 0, prob, DATA.replace(xP={}))
    refused("no observations", hvi.elbo_components, 0, prob, DATA.replace(y_o=None))
    refused("'elbo', 'julia', 'point'", hvi.elbo_components, 0, prob, objective="map")
    refused("SiteEffectsApproximation", hvi.condition, 0, prob, DATA)
    refused("with observations", hvi.condition, 0, as_fitted(effects), None)
    refused("no site effects", hvi.site_effects_covariance, prob)
    refused("replace has no 'batch'", prob.replace, batch=3)
    refused("Optax optimiser", hvi.HybridPosteriorSolver, alg=optax.adam)
    refused("n_MC must be", hvi.HybridPosteriorSolver, n_MC=0)


def test_float64_is_refused_once_x64_is_off_again(refused):
    with jax.enable_x64():
        prob = toys.problem(dtype="float64")
    refused("64-bit mode", toys.solve, prob)
    refused("64-bit mode", hvi.predict_hvi, 0, prob)
