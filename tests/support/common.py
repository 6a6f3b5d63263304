"""Helpers that suit any problem."""

import dataclasses
import functools
import warnings

import jax
import numpy as np

import hvi

_NOT_CODE = {"train_data", "test_data", "n_batch"}


def shared_problems(build):
    """Let equal calls of `build(**changes)` share a problem, since compiled code belongs to one.

    Other data and batch sizes come through `replace`, which keeps the code. `.afresh` is `build`.
    """
    cached = functools.cache(build)

    @functools.wraps(build)
    def problem(**changes):
        code = {name: changes[name] for name in sorted(changes) if name not in _NOT_CODE}
        try:
            hash(tuple(code.values()))
        except TypeError:
            return build(**changes)
        if code.keys() == changes.keys():
            return cached(**code)
        if code.keys() <= {"approx"}:  # other code may not suit the usual data
            return cached(**code).replace(**{k: changes[k] for k in changes.keys() & _NOT_CODE})
        return build(**changes)

    problem.afresh = build
    return problem


def quietly(call, *args, **options):
    """A call that is meant to be too short to converge."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hvi.ConvergenceWarning)
        return call(*args, **options)


def with_state(prob, weights=None, **changes):
    state = dataclasses.replace(prob.state, **changes)
    return prob.with_values(prob.built.weights if weights is None else weights, state)


def values(prob):
    return prob.built.weights, prob.state.q, prob.state.rows


def as_fitted(prob, seed=0, sd=0.3):
    """`prob` with arbitrary values in place of fitted ones, none of them zero."""
    rng = np.random.default_rng(seed)

    def moved(a):
        return (np.nan_to_num(a) + rng.normal(0, sd, a.shape)).astype(a.dtype)

    weights, q, rows = jax.tree.map(moved, values(prob))
    return with_state(prob, weights, q=q, rows=rows, stage="posterior")


def assert_identical(ours, theirs):
    """Equal structure, types and bits."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def structure(prob):
    """What makes up the model, apart from its arrays and the priors' objects."""
    pars = prob.model.pars
    each = [[(p.name, p.transform, p.loc, p.scale) for p in group] for group in (pars.P, pars.M)]
    names = "f py penalty weight_penalty approx cor_blocks pbm_covars standardize dtype"
    settings = {name: getattr(prob, name) for name in names.split()}
    if getattr(prob.approx, "sd_priors", None):
        priors = prob.approx.sd_priors.items()
        settings["sd_priors"] = {k: (type(d), jax.tree.leaves(d)) for k, d in priors}
        settings["approx"] = dataclasses.replace(prob.approx, sd_priors=None)
    return each, settings, prob.state.scaling, jax.tree.structure(prob.built.weights)


def fixed(prob):
    return {name: np.asarray(value, prob.dtype) for name, value in prob.theta_fix.items()}


def devices_of(tree):
    return {device for a in jax.tree.leaves(tree) for device in a.devices()}


def devices_for(mover):
    """The devices that a mover names."""
    if mover is hvi.identity:
        return {jax.devices("cpu")[0]}
    if isinstance(mover, jax.Device):
        return {mover}
    return set(mover.devices) if hasattr(mover, "devices") else {mover.device}
