"""No observed or predicted value rests on a driver that was made up, and padding is harmless."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from support import internals, toys
from support.toys import assert_close

import hvi

DATA = toys.sites()


def gap(name, site, rows, **drivers):
    xP = {k: np.array(a) for k, a in (DATA.xP | drivers).items()}
    xP[name][site, rows] = np.nan
    return DATA.replace(xP=xP)


@pytest.mark.parametrize("row", [0, 2, 4])
def test_a_missing_driver_that_feeds_an_observation(compilations, row):
    message = rf"'t' are missing.*'s0-7' rows {row} .*Fill the gaps"
    with compilations() as seen, pytest.raises(ValueError, match=message):
        toys.problem.afresh(train_data=gap("t", 7, row))
    assert len(set(seen)) <= 1  # f alone, to see what the gap reaches


def test_a_trailing_gap_with_a_small_effect_is_still_found():
    def kelvin(theta, x):
        return 290 + toys.line(theta, x) + 0.1 * x["wind"]

    with pytest.raises(ValueError, match=r"'wind' are missing.*'s0-3' rows 3, 4 "):
        toys.problem(f=kelvin, train_data=gap("wind", 3, slice(3, None), wind=DATA.xP["t"]))


def test_a_gap_reaches_later_rows_through_a_state():
    data = gap("t", 2, 1)
    data = data.replace(y_o=np.where(np.isnan(data.xP["t"]), np.nan, data.y_o))
    assert toys.problem(train_data=data).n_site == 12
    with pytest.raises(ValueError, match="'s0-2' rows 2, 3, 4 "):
        toys.problem(f=lambda t, x: jnp.cumsum(toys.line(t, x)), train_data=data)


def problem(f, xP, y_o, **options):
    data = hvi.SiteData(None, xP, y_o, y_sd=0.1)
    priors = {"k": dist.LogNormal(-1.0, 0.5)}
    return hvi.HybridProblem(f=f, train_data=data, theta_M={"k": 0.3}, priors=priors, **options)


def on_host(f):
    run = jax.jit(jax.vmap(f))
    return hvi.HostModel(lambda theta, x: np.asarray(run(theta, x)))


def stored(flux, k):
    return jax.lax.scan(lambda s, u: ((1 - k) * s + u, s), 0 * k, flux)[1]


WARM = np.tile(np.linspace(4.5, 14, 8) * [1, 1.2, 0.9, 1.1, 0.8, 1, 0.7, 1], (3, 1))
CODES = np.tile([0.0, 1, 0, 1, 0, 1, 1, 0], (3, 1))
HIDDEN = {
    "frost": (lambda th, x: stored(jnp.where(x["v"] < 0, 0.0, 1.0), th["k"]), WARM),
    "deep frost": (lambda th, x: stored(jnp.where(x["v"] < -90, 0.0, 1.0), th["k"]), WARM),
    "window": (lambda th, x: stored(1.0 * ((x["v"] > 30) & (x["v"] < 31)), th["k"]), WARM),
    "clipped": (lambda th, x: stored(jnp.minimum(x["v"], 2.0), th["k"]), WARM),
    "parameter": (lambda th, x: stored(jnp.where(th["k"] > 0.8, x["v"], 1.0), th["k"]), WARM),
    "table": (lambda th, x: stored(jnp.array([1.0, 5.0])[x["v"].astype(int)], th["k"]), CODES),
    "unseen code": (lambda th, x: stored(1.0 * (x["v"] == 7), th["k"]), CODES),
}
HIDDEN |= {f"{k} on the host": (on_host(HIDDEN[k][0]), HIDDEN[k][1]) for k in ("frost", "table")}


@pytest.mark.parametrize("name", HIDDEN)
def test_thresholds_and_codes_do_not_hide_a_gap(name):
    f, whole = HIDDEN[name]
    gappy = whole.copy()
    gappy[1, 3] = np.nan
    prob = problem(f, {"v": whole}, np.ones((3, 8)))
    with pytest.raises(ValueError, match=r"'v' are missing.*site 1 rows 4, 5, 6, 7 "):
        prob.replace(train_data=prob.train_data.replace(xP={"v": gappy}))
    y = hvi.predict_point_hvi(prob, hvi.SiteData(None, {"v": gappy})).y
    assert np.argwhere(np.isnan(np.asarray(y))).tolist() == [[1, row] for row in range(4, 8)]


def test_a_gap_that_no_trial_shows_is_warned_of():
    def narrow(theta, x):
        return stored(1.0 * (jnp.abs(x["v"] * x["v"] - 1000) < 1), theta["k"])

    gappy = np.where(np.arange(8) == 3, np.nan, WARM)
    for f, rows in ((narrow, "4, 5, 6, 7;"), (on_host(narrow), "0, 1")):
        with pytest.warns(hvi.DataWarning, match=f"may depend on them: site 0 rows {rows}"):
            problem(f, {"v": gappy}, np.ones((3, 8)))


def test_a_gap_whose_effect_has_faded_is_still_accepted():
    rain = np.where(np.arange(400) == 2, np.nan, np.random.default_rng(0).random((2, 400)))

    def after_spin_up(theta, x):
        return theta["k"] * stored(x["v"], 0.5)[-3:]

    with pytest.warns(hvi.DataWarning, match="may depend"):
        prob = problem(after_spin_up, {"v": rain}, rain[:, -3:])
    with pytest.warns(hvi.DataWarning, match="may depend"):
        assert np.isfinite(np.asarray(hvi.predict_point_hvi(prob).y)).all()


HARMLESS = {
    "branch": lambda th, x: th["k"] * jnp.where(x["day"] > 0, x["v"], 1.0),
    "factor": lambda th, x: stored(x["day"] * x["v"], th["k"]),
    "matrix": lambda th, x: th["k"] * (jnp.diag(x["day"]) @ x["v"]),
    "unused": lambda th, x: th["k"] * x["day"],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_gap_that_cannot_matter_is_passed_in_silence(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error", hvi.DataWarning)
        prob = problem(HARMLESS[name], {"v": np.where(CODES, WARM, np.nan), "day": CODES}, WARM)
        whole = hvi.SiteData(None, {"v": WARM, "day": CODES})
        assert_close(*(np.asarray(hvi.predict_point_hvi(prob, d).y) for d in (None, whole)))


def test_padding_that_passes_a_threshold_is_found():
    padded = np.where(np.arange(8) < [[8], [5], [8]], WARM, np.nan)
    with pytest.raises(ValueError, match="site 1 rows 0 "):
        problem(lambda th, x: th["k"] * jnp.sum(x["v"] > 0), {"v": padded}, np.ones(3))


def test_a_likelihood_does_not_read_a_made_up_driver():
    t = np.tile(np.arange(8.0), (3, 1))
    t[2, 4] = np.nan
    options = {"py": hvi.ar1_likelihood("k", time="t")}
    with pytest.raises(ValueError, match=r"'t' are missing.*likelihood.*site 2"):
        problem(lambda th, x: x["v"], {"v": WARM, "t": t}, WARM, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", hvi.DataWarning)
        problem(lambda th, x: x["v"], {"v": WARM, "t": t}, WARM + 0 * t, **options)


def mixed(v):
    scanned = jax.lax.scan(lambda s, u: (0.5 * s + u, s), 0.0, v, reverse=True)[1]
    return {
        "moved": jnp.concatenate([v[::-1], jnp.roll(v, 2), jnp.tile(v[:4], 2), jnp.pad(v, 1)]),
        "summed": jnp.stack([jnp.cumsum(v), jnp.convolve(v, jnp.ones(3), "same"), scanned]),
        "reduced": v.reshape(4, 2).T.sum(axis=0),
        "indexed": v[jnp.array([3, 0, 5])] + jnp.zeros(3).at[jnp.array([2, 0])].add(v[2:4]),
        "called": jax.checkpoint(jax.nn.softplus)(jnp.interp(jnp.arange(8) / 2, jnp.arange(8), v)),
    }


def test_marks_reach_what_the_jacobian_does():
    v, marked = np.float32(WARM[0]), np.arange(8) == 3
    values, marks = jax.jit(lambda v, m: internals.follow(mixed, v, m))(v, marked)
    expected, slopes = jax.jit(lambda v: jax.jvp(mixed, (v,), (np.float32(marked),)))(v)
    assert_close(values, expected)
    toys.assert_same(marks, jax.tree.map(lambda a: a != 0, slopes))


def rate(theta, x):
    return -jnp.diff(jnp.exp(-theta["k"] * x["t"]), prepend=1.0) / jnp.diff(x["t"], prepend=0.0)


def stepped_rate(theta, x):
    @jax.checkpoint
    def step(left, dt):
        new = left * jnp.exp(-theta["k"] * dt)
        return new, (left - new) / dt

    return jax.lax.scan(step, 1.0 + 0 * theta["k"], jnp.diff(x["t"], prepend=0.0))[1]


def through_a_layer(theta, x):
    return jnp.stack([rate(theta, x), x["t"]], axis=1) @ (theta["k"] * jnp.ones(2))


@pytest.mark.parametrize("f", [rate, stepped_rate, through_a_layer])
def test_padding_gives_the_gradient_of_the_shorter_series(f):
    t, y = (
        np.tile([0.5, 1, 2, np.nan, np.nan], (2, 1)),
        np.tile([0.3, 0.2, 0.1, np.nan, np.nan], (2, 1)),
    )
    found, expected = (
        toys.point_loss(problem(f, {"t": t[:, :n]}, y[:, :n]), gradient=True) for n in (5, 3)
    )
    assert np.isfinite(expected.gradient["g"].biases[0]).all()
    assert_close((found.total, found.gradient), (expected.total, expected.gradient))


def test_a_fit_takes_the_steps_that_padding_would_spoil():
    t, y = np.tile([0.5, 1, 2, 3], (4, 1)), np.tile([0.3, 0.2, 0.1, 0.05], (4, 1))
    y[2, 3] = np.nan
    whole = problem(rate, {"t": t}, y, n_batch=1)
    padded = whole.replace(train_data=whole.train_data.replace(xP={"t": t + 0 * y}))
    for key in range(4):  # the padded site comes first under some, and later under others
        found, expected = (toys.solve(prob, key=key) for prob in (padded, whole))
        assert found.info.skipped_steps == 0
        assert_close(found.losses, expected.losses)


def test_an_unobserved_row_at_which_f_is_infinite_is_harmless():
    def logged(theta, x):
        return theta["k"] * jnp.log(1 - jnp.exp(-theta["k"] * x["t"]))

    t, y = np.array([[0.0, 1, 2]]), np.array([[np.nan, -1, -0.5]] * 2)
    found, expected = (
        toys.point_loss(problem(logged, {"t": t[:, n:]}, y[:, n:]), gradient=True) for n in (0, 1)
    )
    assert np.isfinite(expected.gradient["g"].biases[0]).all()
    assert_close(found.gradient, expected.gradient)


def test_a_trial_value_that_the_model_refuses_is_passed_over():
    def checked(theta, x):
        return theta["k"] * eqx.error_if(x["v"], x["v"] < 0, "negative")

    gappy = np.where(np.arange(8) == 3, np.nan, WARM)
    y = hvi.predict_point_hvi(problem(checked, {"v": gappy}, gappy)).y
    assert (np.isnan(np.asarray(y)) == np.isnan(gappy)).all()
