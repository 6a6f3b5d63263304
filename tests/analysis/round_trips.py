"""What the tests of saved files share."""

import dataclasses

import jax
import numpy as np
from analysis_models import line

import hvi
from hvi._guide.state import State


def reloaded(tmp_path, saved, data=True, f=line, **parts):
    hvi.save(tmp_path / "saved.hvi", saved, data=data)
    return hvi.load(tmp_path / "saved.hvi", f=f, **parts)


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def moved(prob):
    """The problem with values that no start has, as after a fit."""
    rng = np.random.default_rng(0)
    weights, q, rows = jax.tree.map(
        lambda a: (np.nan_to_num(a) + 0.1 * rng.normal(size=a.shape)).astype(a.dtype),
        (prob.built.weights, prob.state.q, prob.state.rows),
    )
    changes = {"q": q, "rows": rows, "stage": "posterior"}
    return prob.with_values(weights, State(**vars(prob.state) | changes))


def structure(prob):
    """The model, with the numbers of its priors in place of the objects."""
    pars = prob.model.pars
    P, M = ([dataclasses.replace(p, prior_key=None) for p in group] for group in (pars.P, pars.M))
    return dataclasses.replace(prob.model, pars=dataclasses.replace(pars, P=P, M=M))


def values(prob):
    state = prob.state
    return prob.built.weights, state.q, state.rows, state.spread, state.x_mean, state.x_sd
