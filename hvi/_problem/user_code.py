"""The user's code in a model, in the forms that are traced to see whether it has changed.

A function can read globals, closures and attributes, whose values are compiled into it. Tracing
it for one site shows them at a small part of the cost of tracing a fit or a prediction.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.batch import Batch, padded
from hvi._jax.signatures import formula_of
from hvi._model.network import Inputs
from hvi._model.parameters import Zeta
from hvi._model.process import Result
from hvi._problem.assembled import Assembled
from hvi._problem.model import Model, Outputs
from hvi._types import Array, Arrays, PyTree

_SITES = 2  # with one, a function of many sites could squeeze their axis away


def _first(tree: PyTree) -> PyTree:
    """Of arrays that end in (particle, site), the first of both."""
    return jax.tree.map(lambda a: a[..., 0, 0], tree)


def _process(model: Model, zeta: Zeta, batch: Batch, theta: Arrays, x: Arrays) -> Result:
    """A traceable process model's result at one site."""
    try:
        return model.process.at_one_site(model.call(), theta, x)
    except Exception:  # a PopulationModel need not work at one site
        return _first(model.run(zeta, batch).y.result)


def _scored(model: Model, y: Outputs, theta: Arrays, x: Arrays, batch: Batch) -> PyTree:
    """What each likelihood and the penalty give. Without observations, predictions stand in."""
    y_pred = {name: y.by_name[name].ravel() for name in model.observations}
    stand_ins = y_pred, y_pred, jax.tree.map(jnp.isfinite, y_pred)
    y_o, unc, mask = _first(batch.observed) if batch.y else stand_ins
    results: list[PyTree] = []
    for name, py in model.observations.items():
        results.append(py.score(y_o[name], y_pred[name], unc.get(name), theta, x, mask[name]))
        if py.can_draw and not py.independent:  # its sampler is a function of its own
            results.append(py.draw(jax.random.key(0), y_pred[name], unc.get(name), theta, x))
    if model.penalty is not None:
        results.append(model.penalty.parts(y.result, theta, x, model.observed(y, y_o, mask)))
    return results


def _at_a_site(model: Model, zeta: Zeta, batch: Batch, ahead: Result) -> PyTree:
    """What the transforms, the process model and all that scores it give.

    `ahead` is the result of a model that runs on the host, and so is never stale; or None.
    """
    theta, x = _first(model.arguments(zeta, batch))
    y = model.outputs(_process(model, zeta, batch, theta, x) if ahead is None else _first(ahead))
    try:
        return y, _scored(model, y, theta, x, batch)
    except Exception:  # sites that are only predicted can lack what a likelihood reads
        return y


def _above_sites(model: Model, weights: PyTree, frozen: PyTree, x: Inputs, zeta: Array) -> PyTree:
    """What the network, its penalty and any priors of the user's own give."""
    results = {"g": model.network.apply(weights, frozen, x, None)}
    if model.weight_penalty is not None:
        results["penalty"] = model.weight_penalty(model.network.penalised(weights, frozen))
    for one in model.pars.both:
        if one.prior is not None and not type(one.prior).__module__.startswith("numpyro."):
            results[f"prior {one.name}"] = one.neg_log_prior(zeta)
    return results


def _drift(model: Model, weights: Array, batch: Batch) -> Arrays:
    assert model.varying is not None
    return model.varying.drift(weights, batch.series, batch.xM)


def _watch(model: Model, fn: Callable[..., PyTree], *shapes: PyTree) -> None:
    """Have the model's programs dropped whenever `fn(model, *shapes)` has changed."""

    def formula() -> Hashable:
        with jax.enable_x64(model.dtype == "float64" or jax.config.read("jax_enable_x64")):
            return formula_of(functools.partial(fn, model), shapes)

    model.programs.watch(fn, formula)


def _shapes(tree: PyTree) -> PyTree:
    def shape(leaf: Array) -> jax.ShapeDtypeStruct:
        typed = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        return jax.ShapeDtypeStruct(typed.shape, typed.dtype)

    return jax.tree.map(shape, tree)


def _ahead(model: Model, zeta: Zeta, batch: Batch) -> Result:
    """The result of a model that runs on the host, for its shapes; or None."""
    if batch.y or model.process.traceable:
        return model.run_ahead(zeta, lambda: batch.for_f).y
    # Sites without observations may have mere stand-ins for drivers, on which it must not run.
    n_row = max(model.process.n_step(batch.shapes), 1)
    return dict.fromkeys(model.observations, np.ones((n_row, 1, _SITES), model.dtype))


def _watch_sites(model: Model, sample: Batch) -> None:
    sample = sample.map(lambda a: a[padded(min(len(a), _SITES), _SITES)])
    zeta = model.typical(sample)[0]
    batch = sample.take()
    with contextlib.suppress(Exception):  # the problem's checks say why a host model fails
        _watch(model, _at_a_site, *_shapes((zeta, batch, _ahead(model, zeta, batch))))
    if model.varying is not None:
        _watch(model, _drift, *_shapes((model.varying.network.start.value, batch)))


def _watch_above_sites(built: Assembled) -> None:
    model = built.model
    assert built.state.schema is not None
    n_in = built.state.schema.n_covariate + len(model.pars.pbm_covars)
    x = jax.ShapeDtypeStruct((n_in, _SITES), model.dtype)
    zeta = jax.ShapeDtypeStruct((), model.dtype)
    _watch(model, _above_sites, _shapes(built.weights), _shapes(built.frozen), x, zeta)


def use_present_code(built: Assembled, sample: Batch | None = None) -> None:
    """Drop what was compiled from code that has changed since, and watch it from now on.

    The code that runs at sites is watched at the shapes of the first `sample`, with sites first.
    """
    programs = built.model.programs
    programs.refresh()
    if not programs.watches(_above_sites):
        _watch_above_sites(built)
    if sample is not None and not programs.watches(_at_a_site):
        _watch_sites(built.model, sample)
