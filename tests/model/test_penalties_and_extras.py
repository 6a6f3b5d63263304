"""Process models that return `(y, extra)`, and penalties that see it and the observations."""

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from support import toys
from support.common import as_fitted, quietly
from support.toys import assert_close

import hvi


def with_slope(theta, x):
    return toys.line(theta, x), theta["b"] + 2 * theta["c"] * x["t"]


def with_slopes(theta, x):
    return toys.lines(theta, x), theta["b"][:, None] + 2 * theta["c"][:, None] * x["t"]


def one_step(theta, state, x):
    return state, with_slope(theta, x)


def misfit_and_slope(y_pred, theta, x, y_o):
    y, slope = y_pred
    return {"misfit": jnp.nansum((y - y_o) ** 2), "slope": jnp.sum(slope**2)}


def gappy():
    y_o = np.array(toys.sites().y_o)
    y_o[::2, 1] = np.nan
    return toys.sites(y_o=y_o)


def slopes(theta, t):
    return theta["b"][..., None] + 2 * theta["c"][..., None] * t


@pytest.mark.parametrize(
    "f",
    [
        with_slope,
        hvi.PopulationModel(with_slopes),
        hvi.HostModel(with_slopes),
        hvi.StepModel(one_step, lambda theta, x: 0.0),
    ],
    ids=["site", "population", "host", "steps"],
)
def test_parts_and_their_gradient(f):
    data = gappy()
    prob = as_fitted(toys.problem(f=f, train_data=data, penalty=misfit_and_slope))
    theta, y = toys.centre(prob)
    slope, t = slopes(theta, data.xP["t"]), data.xP["t"]
    wanted = {"misfit": np.nansum((y - data.y_o) ** 2), "slope": np.sum(slope**2)}
    parts = toys.point_loss(prob, gradient=True, omit_priors=True)
    assert_close((parts.penalties, parts.loss_penalty), (wanted, sum(wanted.values())))
    by_c = np.nansum((2 + toys.SD**-2) * (y - data.y_o) * t**2) + np.sum(4 * slope * t)
    assert_close(parts.gradient["q"]["mu_P"], np.array([by_c]), 1e-3)
    pred = hvi.predict_point_hvi(prob)
    assert_close((np.asarray(pred.y), np.asarray(pred.extra)), (y, slope))
    assert pred.extra.dims == ("site", "obs")


def test_a_part_named_penalty_is_the_total():
    def penalty(y, theta, x):
        return {"penalty": 3.0, "first": 1, "second": 2.0}

    parts = toys.point_loss(toys.problem(penalty=penalty))
    assert_close(parts.loss_penalty, 36)
    assert_close(parts.penalties, {"penalty": 36, "first": 12, "second": 24})


def test_a_fourth_argument_with_a_default_keeps_it():
    parts = toys.point_loss(toys.problem(penalty=lambda y, theta, x, y_o=2.0: y_o))
    assert_close(parts.loss_penalty, 24)


def named(theta, x):
    y, slope = with_slope(theta, x)
    return {"level": y}, {"slope": slope, "top": y.max()}


def by_stream(y_pred, theta, x, y_o):
    return jnp.maximum(y_pred[1]["top"] - jnp.nanmax(y_o["level"]), 0)


def test_named_extras_through_a_fit_and_its_files(tmp_path):
    data = toys.sites(y_o={"level": gappy().y_o})
    fit = toys.solve(toys.problem(f=named, train_data=data, penalty=by_stream))
    assert fit.info.skipped_steps == 0
    hvi.save(tmp_path / "fit.hvi", fit)
    fit = hvi.load(tmp_path / "fit.hvi", f=named, penalty=by_stream)
    pred = hvi.to_cpu(hvi.predict_hvi(0, fit, n_sample_pred=4, noise=True))
    assert (set(pred.y), set(pred.y_rep), set(pred.extra)) == (
        {"level"},
        {"level"},
        {"slope", "top"},
    )
    assert_close(np.asarray(pred.extra["top"]), np.asarray(pred.y["level"]).max(axis=-1))
    assert {"level", "slope", "top"} == set(hvi.to_datatree(pred)["predictions"].data_vars)
    chosen = hvi.predict_hvi(0, fit, n_sample_pred=4, outputs=["top"])
    assert_close(np.asarray(chosen.y["top"]), np.asarray(pred.extra["top"]))
    path = hvi.predict_summary(0, fit, n_sample_pred=4, path=tmp_path / "stats.nc")
    with xr.open_dataset(path) as stats:
        assert_close(stats["extra_top"].sel(stat="mean").values, np.mean(pred.extra["top"].data, 0))

    def changed(theta, x):
        y, extra = named(theta, x)
        return y, extra | {"slope": 2 * extra["slope"]}

    with pytest.raises(ValueError, match="f"):
        hvi.load(tmp_path / "fit.hvi", f=changed, penalty=by_stream)


def test_messages_take_a_penalty_as_part_of_the_likelihood():
    """Half the squared misfit in each is the whole of it in the likelihood alone."""

    def half(y_pred, theta, x, y_o):
        return 0.25 * jnp.nansum((y_pred[0] - y_o) ** 2) / toys.SD**2

    common = {"f": with_slope, "train_data": gappy(), "approx": hvi.SiteEffectsApproximation()}
    probs = toys.problem(**common), toys.problem(**common, penalty=half, likelihood_weight=0.5)
    fits = [quietly(hvi.solve, p, hvi.HybridPosteriorSolver(), key=0, epochs=8) for p in probs]
    assert_close(*(fit.probo.state.rows["mean"] for fit in fits), 0, 0.01)


def test_extras_that_rest_on_missing_drivers_are_nan():
    t = np.array(toys.sites().xP["t"])
    t[3, 2] = np.nan
    new = toys.sites(seed=1, xP={"t": t}, y_o=None)
    pred = quietly(hvi.predict_hvi, 0, as_fitted(toys.problem(f=with_slope)), new, n_sample_pred=2)
    assert (np.isnan(pred.extra.data) == np.isnan(t)).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"f": lambda theta, x: (x["t"],) * 3}, TypeError, r"a pair \(y, extra\)"),
        ({"f": lambda theta, x: (x["t"], {"y": 1})}, ValueError, "both y and extra"),
        ({"penalty": lambda y, theta: 0}, TypeError, r"\(y_pred, theta, x, y_o\)"),
        ({"penalty": lambda y, theta, x: {"a": 0, "b": y}}, ValueError, "for 'b'"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        toys.problem(**changes)
