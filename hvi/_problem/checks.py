"""Checks of the user's functions against the data, by shape, before any fit is compiled."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.batch import Prepared, sites_last
from hvi._devices.place import host
from hvi._errors import listing
from hvi._model.host import HostCall
from hvi._model.likelihood import neg_log_likelihood, neg_logden_indep_normal
from hvi._model.mlp import MLP
from hvi._model.process import HostModel, PopulationModel
from hvi._problem.gaps import run_at, run_traced
from hvi._problem.model import Given, Model
from hvi._problem.stamps import Stamp

_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_MANY_SITES = (
    "This f gets every parameter as (site,) and drivers as (site, ...). To combine them, write "
    'theta["name"][:, None].'
)


@contextmanager
def _explained(what: str, theta: Any, x: Any, layout: str = "") -> Iterator[None]:
    """Turn the usual failures of users' functions into messages that name the remedy."""
    try:
        yield
    except KeyError as error:
        raise ValueError(
            f"{what} asks for {error}, which does not exist. theta holds {listing(theta, 30)} and "
            f"x holds {listing(x, 30) or 'nothing'}. Add it, or correct the name."
        ) from error
    except AttributeError as error:
        if not isinstance(error.obj, dict):
            raise
        raise TypeError(
            f'{what} gets dicts: write theta["{error.name}"] or x["{error.name}"], without a dot.'
        ) from error
    except _UNTRACEABLE as error:
        raise TypeError(
            f"JAX cannot trace {what}. Use jax.numpy in place of numpy or math, and jnp.where in "
            "place of if. A process model that must stay as it is can go in hvi.HostModel."
        ) from error
    except (TypeError, ValueError) as error:
        if "broadcast" in str(error) and layout:
            error.add_note(layout)
        raise


def check_network(model: Model, weights: Any, frozen: Any, n_in: int, n_out: int) -> None:
    """Raise unless the network maps `n_in` inputs to `n_out` outputs in the scaling's range."""
    inputs = f"{n_in - len(model.pars.pbm_covars)} covariate(s)"
    inputs += f" and {len(model.pars.pbm_covars)} pbm_covars" if model.pars.pbm_covars else ""
    x = (4 * np.random.default_rng(0).standard_t(3, (n_in, 257))).astype(model.dtype)

    def apply(weights: Any, frozen: Any, x: Any) -> Any:
        return model.network.apply(weights, frozen, x, None)

    try:
        shape = jax.eval_shape(apply, weights, frozen, x).shape[:-1]
    except Exception as error:
        raise ValueError(
            f"g fails on one site's input, a vector of {inputs}: {error}\nGive g {n_in} inputs, "
            "or pass a factory g(key, n_in, n_out)."
        ) from error
    if shape != (n_out,) and (shape, n_out) != ((), 1):
        extra = n_out - len(model.pars.M)
        raise ValueError(
            f"g returns shape {shape} for one site, but must return ({n_out},): one output for "
            f"each of {listing(model.pars.names_M)}"
            f"{f' and {extra} for the variance' if extra else ''}. Change its last layer."
        )
    module = model.network.module(weights, frozen) if model.scaling.needs_unit_outputs else None
    if module is not None and not (type(module) is MLP and module.activations[-1] == "logistic"):
        # Large weights expose an unbounded last layer whose outputs happen to be small.
        probes = [jax.tree.map(lambda w, k=k: k * w, weights) for k in (1, 3, -3)]
        compiled = jax.jit(apply)
        found = np.array([compiled(*host().put((w, frozen, x))) for w in probes])
        if found.min() < 0 or found.max() > 1:
            raise ValueError(
                f'scaling="{model.scaling.kind}" needs a g whose outputs lie in (0, 1), and this '
                'one leaves that range. End g with a sigmoid, or use scaling="prior".'
            )


def check_weight_penalty(model: Model, weights: Any, frozen: Any, stamp: Stamp) -> None:
    """Raise unless any `weight_penalty` gives one number."""
    if (penalty := model.weight_penalty.value) is None:
        return
    shape = stamp.shapes(
        lambda *a: jnp.asarray(penalty(model.network.penalised(*a))), weights, frozen
    ).shape
    if shape != ():
        raise ValueError(f"weight_penalty must return one number, not shape {shape}. Sum it.")


def output_shapes(model: Model, fixed: Any, sample: Prepared, stamp: Stamp | None = None) -> Any:
    """The process model's result for one site, as shapes. With `stamp`, a host VJP is tried too."""
    zeta_P = np.array([p.loc for p in model.pars.P], model.dtype)[:, None]
    zeta_M = np.array([[[p.loc] * len(sample.xM)] for p in model.pars.M], model.dtype)
    x, given = sites_last(sample.sites.x), Given(fixed, sample.shared)
    args = zeta_P, zeta_M, x, given
    names = (*model.pars.names_P, *model.pars.names_M, *fixed)
    many = isinstance(model.f.value, PopulationModel | HostModel)
    with _explained("f", names, x | sample.shared, _MANY_SITES if many else ""):
        if model.on_host:
            call = HostCall(model, *args)
            y = call.y
            if stamp and model.f.value.vjp is not None:
                call.pull_back(jax.tree.map(np.ones_like, y))
        elif stamp:
            y = stamp.shapes(functools.partial(run_at, model), *args)
        else:
            y = run_traced.eval_shape(model, *args)  # traced once for each model and shape
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-2], a.dtype), y)


def check_process(model: Model, fixed: Any, sample: Prepared, stamp: Stamp) -> None:
    """Raise unless `f`, `py` and `penalty` fit each other and the observations in `sample`."""
    y = output_shapes(model, fixed, sample, stamp)
    streams = [name for name, _ in model.py]
    if set(streams) != set(sample.sites.y):
        raise ValueError(
            f"The data observe {listing(sample.sites.y) or 'nothing'}, but the problem has the "
            f"stream(s) {listing(streams)}. Give y_o in the form of the training data."
        )
    outputs = model.outputs(y)
    if not set(streams) <= set(outputs):
        returned = listing(y) if isinstance(y, Mapping) else "one array"
        raise ValueError(
            f"f returns {returned}, but the observed stream(s) are {listing(streams)}. Return a "
            "dict from f, and give y_o as a dict with the observed ones among its names."
        )
    names = (*model.pars.names_P, *model.pars.names_M)
    theta = fixed | {name: np.zeros((), model.dtype) for name in names}
    site = jax.tree.map(lambda a: a[0], sample.sites)
    x = site.x | sample.shared
    for name, py in model.py:
        wanted, got = site.y[name].shape, outputs[name].shape
        if got != wanted and (got, wanted) != ((), (1,)):
            raise ValueError(
                f"f returns shape {got} for one site, but {name!r} has {wanted[0]} observations a "
                f"site, shape {wanted}. Return one prediction per observation. If the data have "
                "sites last, as in Julia, transpose them."
            )
        if py.value is neg_logden_indep_normal and np.shape(site.unc.get(name)) != wanted:
            raise ValueError(
                f"The default likelihood needs the noise of each observation of {name!r}. Give "
                "the data y_sd (sd= for tables), or estimate the noise with hvi.Likelihood."
            )
        with _explained("py", theta, x):
            args = site.y[name], site.y[name], site.unc.get(name), site.mask[name], theta, x
            stamp.shapes(lambda *a, py=py.value: neg_log_likelihood(py, *a), *args)
    if model.penalty.value is not None:
        with _explained("penalty", theta, x):
            shape = stamp.shapes(lambda *a: jnp.asarray(model.penalty.value(*a)), y, theta, x).shape
        if shape != ():
            raise ValueError(f"penalty must return one number a site, not shape {shape}. Sum it.")
