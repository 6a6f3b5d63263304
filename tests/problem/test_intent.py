"""Calls that would answer another question than the one that was meant."""

import functools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from support import toys
from support.common import as_fitted, assert_identical, values

import hvi

DATA = toys.sites()


def said(call, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args, **options)
    return [str(w.message) for w in caught if w.category is not hvi.ConvergenceWarning]


def effects(data=DATA):
    return as_fitted(toys.problem(approx=hvi.SiteEffectsApproximation(), train_data=data))


def test_fitted_sites_that_are_treated_as_new_are_named():
    later = DATA.replace(y_o=DATA.y_o + 1)
    for call in (hvi.predict_hvi, hvi.sample_posterior, hvi.score, hvi.elbo_components):
        (message,) = said(call, 0, effects(), later)
        assert "'s0-0'" in message and 'sites="fitted"' in message
    for sites in ("new", "fitted"):
        assert not said(hvi.score, 0, effects(), later, sites=sites)
    assert not said(hvi.predict_hvi, 0, effects(), toys.sites(seed=1))
    assert not said(hvi.predict_hvi, 0, as_fitted(toys.problem()), later)


def test_default_ids_are_fitted_ones_only_with_the_same_covariates():
    prob = effects(toys.sites(site_ids=None))
    assert said(hvi.predict_hvi, 0, prob, toys.sites(site_ids=None))
    assert not said(hvi.predict_hvi, 0, prob, toys.sites(seed=1, site_ids=None))


def test_a_fit_without_a_step_changes_nothing(line_fit):
    assert toys.solve(toys.problem(), epochs=0).probo.state.stage == "start"
    again = toys.solve(line_fit, epochs=0).probo
    assert_identical(*((values(p), p.state.spread) for p in (again, line_fit.probo)))
    assert again.state.stage == "posterior"


class Corrected(eqx.Module):
    net: eqx.nn.Linear

    def __call__(self, theta, x):
        return toys.line(theta, x) + jax.vmap(self.net)(x["t"][:, None])[:, :2].sum(axis=1)


def test_weights_that_no_fit_reaches_are_warned_of():
    module, dense = Corrected(eqx.nn.Linear(1, 2, key=jax.random.key(0))), linen.Dense(1)
    params = dense.init(jax.random.key(0), jnp.ones(1))

    def with_linen(theta, x):
        return toys.line(theta, x) + dense.apply(params, x["t"][:, None])[:, 0]

    for f in (
        module,
        module.__call__,
        lambda theta, x: module(theta, x),
        functools.partial(Corrected.__call__, module),
        hvi.PopulationModel(jax.vmap(module)),
        with_linen,
    ):
        (message,) = said(toys.solve, toys.problem(f=f), epochs=0)
        assert message.startswith("`f` holds a module with weights")
    kernel = np.float32([0.5, 0.5])
    plain = toys.problem(f=lambda theta, x: jnp.convolve(toys.line(theta, x), kernel, "same"))
    assert not said(toys.solve, plain, epochs=0)


@pytest.mark.parametrize("value", [0.3, 1013.3, -1 / 3])
def test_a_covariate_that_differs_by_rounding_is_constant(value):
    rounded = np.where(np.arange(12) % 2, value, float(np.float32(value)))
    precise = 45 + 1e-6 * np.arange(12)
    prob = toys.problem(train_data=DATA.replace(xM=np.c_[rounded, precise]))
    np.testing.assert_allclose(prob.state.x_sd, [1, precise.std()])


def test_new_sites_far_outside_the_fitted_covariates_are_named():
    new = toys.sites(seed=1)
    far = new.replace(xM=new.xM * np.where(np.arange(12) == 5, [[1], [1000]], 1).T)
    (message,) = said(hvi.predict_hvi, 0, as_fitted(toys.problem()), far)
    assert "covariate(s) 'v' at the site(s) 's1-5' lie far" in message
