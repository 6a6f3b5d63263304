"""Checks of the user's functions against the data, by shape, before any fit is compiled."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.arrays import Ids
from hvi._data.batch import Batch
from hvi._devices.placement import host
from hvi._errors import listing, no_such_name, warn
from hvi._jax.arrays import UNTRACEABLE
from hvi._model.adaptive import AdaptiveRegression
from hvi._model.network import MLP, Inputs
from hvi._model.process import Crossing
from hvi._problem.failures import naming_sites
from hvi._problem.model import Model, Outputs
from hvi._types import Array, PyTree


class UnboundedOutputsError(ValueError):
    """The network's outputs leave the range that its scaling needs."""


@contextmanager
def _explained(
    what: str, theta: Collection[str], x: Collection[str], hint: str = ""
) -> Iterator[None]:
    """Turn the usual failures of users' functions into messages that name the remedy."""
    try:
        yield
    except KeyError as error:
        raise no_such_name(what, error, theta=theta, x=x) from error
    except AttributeError as error:
        if not isinstance(error.obj, dict):
            raise
        raise TypeError(
            f'{what} gets dicts: write theta["{error.name}"] or x["{error.name}"], without a dot.'
        ) from error
    except UNTRACEABLE as error:
        raise TypeError(
            f"JAX cannot trace {what}. Use jax.numpy in place of numpy or math, and jnp.where in "
            "place of if. A process model that must stay as it is can go in hvi.HostModel."
        ) from error
    except (TypeError, ValueError) as error:
        if "broadcast" in str(error) and hint:
            error.add_note(hint)
        raise


def _apply(model: Model, weights: PyTree, frozen: PyTree, x: Inputs) -> Array:
    return model.network.apply(weights, frozen, x, None)


def check_network(model: Model, weights: PyTree, frozen: PyTree, n_in: int, n_out: int) -> None:
    """Raise unless the network maps `n_in` inputs to `n_out` outputs in the scaling's range."""
    inputs = f"{n_in - len(model.pars.pbm_covars)} covariate(s)"
    inputs += f" and {len(model.pars.pbm_covars)} pbm_covars" if model.pars.pbm_covars else ""
    x = (4 * np.random.default_rng(0).standard_t(3, (n_in, 257))).astype(model.dtype)

    apply = model.programs.jit(_apply, model)
    try:
        shape = apply.eval_shape(weights, frozen, x).shape[:-1]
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
    if model.scaling.kind == "none":
        return
    in_unit_range = _has_unit_outputs(model, weights, frozen, x)
    if model.scaling.needs_unit_outputs and not in_unit_range:
        raise UnboundedOutputsError(
            f'scaling="{model.scaling.kind}" needs a g whose outputs lie in (0, 1), and this '
            'one leaves that range. End g with a sigmoid, or use scaling="prior".'
        )
    if in_unit_range and not model.scaling.needs_unit_outputs:
        warn(
            'The outputs of g lie in (0, 1), so under scaling="prior" it cannot predict a value '
            'below the centre of a prior. Pass scaling="normal", or leave out its last sigmoid.'
        )


def _has_unit_outputs(model: Model, weights: PyTree, frozen: PyTree, x: Inputs) -> bool:
    module = model.network.module(weights, frozen)
    if type(module) is MLP:
        return module.activations[-1] == "logistic"
    if type(module) is AdaptiveRegression:
        return False
    # Large weights expose an unbounded last layer whose outputs happen to be small.
    apply = model.programs.jit(_apply, model)
    probes = [jax.tree.map(lambda w, k=k: k * w, weights) for k in (1, 3, -3)]
    outputs = np.array([apply(*host().put((w, frozen, x))) for w in probes])
    return bool(outputs.min() >= 0 and 0 < outputs.max() <= 1)


def check_weight_penalty(model: Model, weights: PyTree, frozen: PyTree) -> None:
    """Raise unless any `weight_penalty` gives one number."""
    if (penalty := model.weight_penalty) is None:
        return
    shape = jax.eval_shape(
        lambda *a: jnp.asarray(penalty(model.network.penalised(*a))), weights, frozen
    ).shape
    if shape != ():
        raise ValueError(f"weight_penalty must return one number, not shape {shape}. Sum it.")


def output_shapes(model: Model, sample: Batch, ids: Ids, gradient: bool = False) -> Outputs:
    """The outputs for one site, as shapes. With `gradient`, a user's own is tried too."""
    pars, process = model.pars, model.process
    zeta, batch = model.typical(sample)
    names = (*pars.both.names, *sample.fixed)
    hint = process.hint
    if shapes := ", ".join(f"{name!r} has shape {shape}" for name, shape in pars.both.arrays):
        hint = f"{hint} At a site, {shapes}, as the start does. Index it, or change the start."
    with _explained("f", names, sample.x | sample.shared, hint.strip()):
        with naming_sites(model, lambda: (zeta, batch, ids)):
            y, pull_back = model.run_ahead(zeta, lambda: batch)
        if gradient and process.own_gradient:
            pull_back(Crossing(zeta, y=jax.tree.map(np.ones_like, y)))
        outputs = model.trace(zeta, batch).out_info if y is None else model.outputs(y)
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-2], a.dtype), outputs)


def check_series(model: Model, sample: Batch, warmed_up: bool = False) -> None:
    """Raise unless the drivers make series that outlast any warm-up."""
    process, shapes = model.process, sample.for_f.take().shapes
    process.require_drivers(shapes)
    if (n_step := process.n_step(shapes)) <= process.warm_up > 0 and not warmed_up:
        raise ValueError(
            f"The warm-up of {process.warm_up:,} steps leaves nothing of a series of {n_step:,}. "
            "Give longer drivers or a shorter warm_up, or carry on from an earlier prediction "
            "with start=."
        )
    if not warmed_up:
        process.require_spin_up_rows(n_step)


def check_process(model: Model, sample: Batch, ids: Ids) -> None:
    """Raise unless `f`, `py` and `penalty` fit each other and the observations in `sample`."""
    check_series(model, sample)
    y, streams = output_shapes(model, sample, ids, gradient=True), list(model.observations)
    if set(streams) != set(sample.y):
        raise ValueError(
            f"The data observe {listing(sample.y) or 'nothing'}, but the problem has the "
            f"stream(s) {listing(streams)}. Give y_o in the form of the training data."
        )
    outputs = y.by_name
    if not set(streams) <= set(outputs):
        returned = "one array" if y.lone else listing(outputs)
        raise ValueError(
            f"f returns {returned}, but the observed stream(s) are {listing(streams)}. Return a "
            "dict from f, and give y_o as a dict with the observed ones among its names."
        )
    theta = jax.eval_shape(model.arguments, *model.typical(sample))[0]
    theta = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-2], a.dtype), theta)
    site = sample.map(lambda a: a[0])
    x = site.x | sample.shared
    for name, py in model.observations.items():
        wanted, got = site.y[name].shape, outputs[name].shape
        if got != wanted and (got, wanted) != ((), (1,)):
            raise ValueError(
                f"f returns shape {got} for one site, but {name!r} has {wanted[0]} observations a "
                f"site, shape {wanted}. Return one prediction per observation. If the data have "
                "sites last, as in Julia, transpose them."
            )
        n_step = model.process.n_step(sample.for_f.take().shapes)
        if model.process.warm_up and wanted != (n_step,):
            raise ValueError(
                f"{name!r} has {wanted[0]:,} observations a site and the model {n_step:,} steps, "
                "so it is not known which lie in the warm-up. Give it one for each step, with NaN "
                "where there is none. Or leave warm_up out, and set the early ones to NaN."
            )
        if py.needs_y_unc and np.shape(site.unc.get(name)) != wanted:
            raise ValueError(
                f"The default likelihood needs the noise of each observation of {name!r}. Give "
                "the data y_sd (sd= for tables), or estimate the noise with hvi.Likelihood."
            )
        with _explained("py", theta, x):
            args = site.y[name], site.y[name], site.unc.get(name), theta, x, site.mask[name]
            jax.eval_shape(lambda *a, py=py: py.score(*a), *args)
    if (penalty := model.penalty) is not None:
        with _explained("penalty", theta, x):
            y_o = jax.eval_shape(model.observed, y, site.y, site.mask)
            parts = jax.eval_shape(lambda *a: penalty.parts(*a), y.result, theta, x, y_o)
        for name, part in parts.items():
            if part.shape != ():
                which = f" for {name!r}" * (len(parts) > 1)
                raise ValueError(
                    f"penalty must return one number a site{which}, not shape {part.shape}. Sum it."
                )
