"""Training from a simulator: what it learns, its keys, its placements and its faults."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import chain_checks as checks
from support import internals
from support.common import (
    devices_for,
)

import hvi


def with_dice(key, n):
    """Shared drivers that change from step to step."""
    for_data, for_dice = jax.random.split(key)
    data, dice = checks.simulator(for_data, n), jax.random.uniform(for_dice, dtype=jnp.float32)
    xP = {"u": dice * checks.U[None], "t": checks.T[None]}
    return hvi.SiteData(data.xM, xP, data.y_o, y_sd=checks.SD)


@pytest.fixture(scope="module")
def dice_of():
    """A function that gives the dice of each step of a fit, as its process model saw them."""
    seen = []

    def vjp(theta, x, y_bar):
        seen.append(x["u"][0, 0])
        return dict.fromkeys("abc", np.zeros(len(y_bar)))

    prob = checks.problem(f=hvi.HostModel(lambda theta, x: x["t"], vjp))

    def run(**options):
        dice = []

        def note(state):
            dice.append(seen[-1])

        note.every = 1
        checks.online(prob, simulator=with_dice, callback=note, **options)
        return np.array(dice)

    return run


@pytest.mark.slow
def test_it_learns_the_simulator_with_the_nominal_weight():
    data = checks.problem().train_data
    layout = checks.problem(train_data=data.replace(y_o=data.y_o + 50))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # the layout's absurd observations must not be looked at
        fit = hvi.solve(layout, checks.SOLVER, key=0, simulator=checks.simulator, n_site=300)
    design = np.stack([checks.U, np.ones(4), checks.T], axis=1) / checks.SD
    gram = design.T @ design + np.diag([0, 1.5**-2, 0.7**-2])
    sd = (300 / np.linalg.inv(gram)[0, 0] + 2.0**-2) ** -0.5
    mean = np.linalg.solve(
        gram, design.T @ design @ [checks.TRUE_A, 1, -0.5] + [0, 1 / 1.5**2, -0.5 / 0.49]
    )
    assert fit.info.converged
    assert np.exp(0.5 * fit.probo.state.q["log_var_P"][0]) == pytest.approx(sd, rel=0.1)
    assert fit.theta_P["a"] == pytest.approx(mean[0], abs=sd)
    found = np.asarray(hvi.predict_point_hvi(fit.probo).theta_M)
    np.testing.assert_allclose(found, np.hstack(checks.true_sites(data.xM)), atol=0.08)


def test_a_batch_is_a_function_of_key_and_step(dice_of):
    dice = dice_of(epochs=110)  # more steps than are simulated at once
    assert len(np.unique(dice)) > 0.99 * len(dice)
    np.testing.assert_array_equal(dice_of(n_site=90), dice[:30])
    assert not np.isin(dice_of(key=1), dice[:20]).any()


def test_a_second_fit_compiles_nothing_and_resumes_exactly(tmp_path, compilations):
    whole, path = checks.online(epochs=4), tmp_path / "fit.npz"
    assert (whole.info.steps, whole.info.epochs) == (4 * 60 // checks.N_BATCH, 4)
    with compilations() as seen:
        checks.online(key=1, n_site=90)
        part = checks.online(epochs=4, checkpoint=path, callback=lambda state: state.epoch == 2)
        steps = []
        resumed = checks.online(epochs=4, checkpoint=path, callback=steps.append)
    assert not seen and part.info.steps == 20 and len(steps) == 2
    np.testing.assert_array_equal(resumed.losses, whole.losses)
    with pytest.raises(ValueError, match="n_site"):
        checks.online(epochs=4, checkpoint=path, n_site=59)


@pytest.mark.slow
def test_a_checkpoint_of_another_simulator_is_refused(tmp_path):
    path = tmp_path / "fit.npz"
    checks.online(epochs=4, checkpoint=path)
    with pytest.raises(ValueError, match="simulator"):
        checks.online(epochs=4, checkpoint=path, simulator=with_faults)


def test_a_huge_nominal_number_costs_nothing():
    def stop(state):
        return True

    stop.every = 5
    assert checks.online(n_site=10**9, callback=stop).info.steps == 5


def test_a_mesh_agrees_and_batches_stay_on_their_devices():
    sites = hvi.device_mesh()  # four devices do not divide the batch
    gdevs = hvi.GDevs(sites, sites)
    checks.check_online(gdevs)
    parts = internals.online_batches(checks.problem(), checks.SOLVER, checks.simulator, 60, gdevs)
    for part, mover in zip(parts, (gdevs.gdev_M, gdevs.gdev_P), strict=True):
        assert all(a.devices() == devices_for(mover) for a in jax.tree.leaves(part))


def with_faults(key, n):
    """A missing value at every step, and now and then a fault."""
    data = with_dice(key, n)
    dice = data.xP["u"][0, 0]
    xM = data.xM.at[4].set(jnp.where(dice < 0.1, jnp.nan, 0))
    y = data.y_o.at[0, 0].set(jnp.nan).at[3, 1].set(jnp.where(dice > 0.9, 1e30, 0))
    return hvi.SiteData(xM, data.xP, y, y_sd=checks.SD)


def test_faulty_batches_are_skipped_and_explained(dice_of):
    dice = dice_of(epochs=6)
    with pytest.warns(hvi.NonFiniteWarning, match="simulated sites"):
        fit = checks.online(simulator=with_faults, epochs=6)
    np.testing.assert_array_equal(np.isnan(fit.losses), (dice < 0.1) | (dice > 0.9))

    def stop(state):
        return True

    for last, cause in ((dice.argmin(), "xM are NaN"), (dice.argmax(), r"1 site\(s\), 3,")):
        stop.every = int(last) + 1
        with pytest.warns(hvi.NonFiniteWarning, match=cause):
            checks.online(simulator=with_faults, epochs=6, callback=stop)


@pytest.mark.slow
def test_unexplained_sites_are_noticed_in_the_simulator():
    def scattered(key, n):
        for_data, for_sites = jax.random.split(key)
        data = checks.simulator(for_data, n)
        y = data.y_o + jax.random.normal(for_sites, (n, 1))
        return hvi.SiteData(data.xM, data.xP, y, y_sd=checks.SD)

    with pytest.warns(hvi.SiteVariationWarning):
        checks.online(simulator=scattered, epochs=None)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"n_site": None}, "needs n_site"),
        ({"n_site": 0}, "n_site must"),
        ({"simulator": None}, "goes with simulator"),
        ({"simulator": 3}, "must be a function"),
        ({"simulator": lambda key, n: {}}, "must return an hvi.SiteData"),
        ({"simulator": lambda key, n: checks.simulator(key, 3)}, "exactly n sites"),
        ({"simulator": lambda key, n: np.asarray(jax.random.key_data(key))}, "cannot trace"),
        ({"simulator": lambda key, n: hvi.SiteData(np.ones(n), {}, np.ones((n, 4)))}, "lack the"),
    ],
)
def test_refusals(options, match):
    with pytest.raises((ValueError, TypeError), match=match):
        checks.online(**options)


@pytest.mark.parametrize("epochs", [0, 2])
def test_likelihood_weights_cannot_be_derived(epochs):
    with pytest.raises(ValueError, match="needs stored sites"):
        checks.online(checks.problem().replace(likelihood_weight="auto"), epochs=epochs)


@pytest.mark.parametrize(
    ("approx", "message"),
    [
        (hvi.SiteEffectsApproximation, "a simulator gives each only once. Store"),
        (hvi.MeanVarSepHVIApproximation, "MeanVarSepHVIApproximation has values for each site"),
    ],
)
def test_per_site_values_are_refused(approx, message):
    with pytest.raises(ValueError, match=message):
        checks.online(checks.problem(approx=approx()))


def test_rare_gaps_in_simulated_drivers_are_noticed():
    def with_gaps(key, n):
        data = checks.simulator(key, n)
        t = jnp.where(jnp.arange(n)[:, None] == 500, jnp.nan, checks.T[None])
        return hvi.SiteData(data.xM, data.xP | {"t": t}, data.y_o, y_sd=checks.SD)

    with pytest.warns(hvi.DataWarning, match="made-up drivers of simulated sites.*'t'"):
        checks.online(checks.problem(), simulator=with_gaps)
