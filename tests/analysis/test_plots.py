import dataclasses
import io
import sys

import numpy as np
import numpyro.distributions as dist
import pytest
from support.analysis_models import line_data, line_problem

import hvi

pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def closing():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def pred(line_fit):
    return hvi.predict_hvi(0, line_fit.probo, noise=True, n_sample_pred=400)


def test_loss_with_skipped_steps(line_fit):
    fit = dataclasses.replace(line_fit, losses=np.array([4.0, np.nan, 2.0, 1.0, 0.5]))
    whole, late = hvi.plot_loss(fit).axes
    assert whole.lines[0].get_xydata().tolist() == [[1, 4], [3, 2], [4, 1], [5, 0.5]]
    assert whole.lines[1].get_xdata().tolist() == [2]
    assert late.lines[0].get_xdata().tolist() == [4, 5]
    long = dataclasses.replace(line_fit, losses=np.arange(1.0, 100_001))
    steps, means = hvi.plot_loss(long).axes[0].lines[0].get_data()
    assert len(steps) == 200 and np.array_equal(steps, means)


def test_pairs_show_the_chosen_site(pred):
    _, joint, _ = hvi.plot_pairs(pred, site=7).axes
    assert (joint.get_xlabel(), joint.get_ylabel()) == ("b", "a")
    np.testing.assert_array_equal(joint.lines[0].get_ydata(), pred.theta_M.data[:, 7, 0])


def test_sd_against_mean(pred):
    x, y = hvi.plot_sd_vs_mean(pred).axes[0].lines[0].get_data()
    draws = np.asarray(pred.theta_M, float)[..., 0]
    np.testing.assert_allclose([x, y], [draws.mean(axis=0), draws.std(axis=0, ddof=1)])


def test_observed_and_calibration_agree_with_the_scores(pred):
    y_o = np.where(np.arange(6) == 2, np.nan, line_data().y_o)
    data = line_data(y_o=y_o)
    scores, (ax,) = (
        hvi.score_prediction(pred, data),
        hvi.plot_observed_vs_predicted(pred, data).axes,
    )
    x, y = ax.lines[0].get_data()
    bars = np.array(ax.collections[0].get_segments())
    assert len(x) == 300 and np.sqrt(np.mean((x - y) ** 2)) == pytest.approx(scores.rmse, 1e-4)
    assert np.mean(bars[:, 1, 0] - bars[:, 0, 0]) == pytest.approx(scores.width, 1e-4)
    levels, inside = hvi.plot_calibration(pred, data).axes[0].lines[1].get_data()
    assert np.interp(0.9, levels, inside) == pytest.approx(scores.coverage)
    assert (
        hvi.plot_observed_vs_predicted(pred, data, max_points=9).axes[0].lines[0].get_data()[0].size
        == 9
    )


def test_effects_of_a_linear_network_in_raw_units():
    rng = np.random.default_rng(0)
    level = np.eye(3)[rng.integers(3, size=60)]
    layout = {"covariates": ["u=p", "x", "u=q", "u=r"], "categories": {"u": ["p", "q", "r"]}}
    data = line_data(xM=np.insert(level, 1, 50 + 10 * rng.normal(size=60), axis=1), **layout)
    g = hvi.MLP([np.array([[1.0, 2.0, 4.0, 8.0]])], [None], ["identity"])
    prob = line_problem(train_data=data, g=g, scaling="none")
    effects = {k: a.mean("site") for k, a in hvi.covariate_effects(prob).items()}
    np.testing.assert_allclose(np.diff(effects["u"].data[:, 0]), [3, 4], rtol=1e-5)
    slopes = np.diff(effects["x"].data[:, 0]) / np.diff(effects["x"].coords["value"])
    np.testing.assert_allclose(slopes, 2 / data.xM[:, 1].std(), rtol=1e-4)
    categorical, numeric = hvi.plot_covariate_effects(prob).axes
    assert [text.get_text() for text in categorical.get_xticklabels()] == ["p", "q", "r"]
    np.testing.assert_allclose(numeric.lines[0].get_ydata(), effects["x"].data[:, 0])


def test_labels_with_dollar_signs_are_drawn_as_they_are():
    name = r"$\nonsense{$ <b>"
    data = line_data(2, xM=np.eye(2), site_ids=[name, "other"], covariates=[f"{name}={name}", "z"])
    data = data.replace(y_o={name: data.y_o}, categories={name: [name]})
    prob = hvi.HybridProblem(
        f=lambda theta, x: {name: theta[name] + x["t"]},
        train_data=data,
        theta_M={name: 0.0},
        priors={name: dist.Normal(0.0, 1.0)},
    )
    pred = hvi.predict_hvi(0, prob, noise=True, n_sample_pred=20)
    for figure, count in [
        (hvi.plot_pairs(pred), 2),
        (hvi.plot_sd_vs_mean(pred), 1),
        (hvi.plot_observed_vs_predicted(pred, data), 1),
        (hvi.plot_calibration(pred, data), 1),
        (hvi.plot_covariate_effects(prob), 3),
    ]:
        with pyplot.rc_context({"svg.fonttype": "none"}):
            figure.savefig(drawn := io.StringIO(), format="svg")
        assert drawn.getvalue().count(r"$\nonsense{$ &lt;b&gt;</text>") == count


def test_plots_say_what_they_need(pred, line_fit):
    point = hvi.predict_point_hvi(line_fit.probo)
    assert not hvi.plot_observed_vs_predicted(point, line_data()).axes[0].collections
    names = {"par": [f"p{k}" for k in range(11)]}
    many = hvi.LabelledArray(np.ones((400, 11)), ("draw", "par"), names)
    bare = line_problem(train_data=line_data(xM=None, covariates=None))
    for plot, message in [
        (lambda: hvi.plot_pairs(point), "needs draws"),
        (lambda: hvi.plot_pairs(pred, pars=["c"]), "some of 'b', 'a'"),
        (lambda: hvi.plot_pairs(dataclasses.replace(pred, theta_P=many)), "Choose pars"),
        (lambda: hvi.plot_calibration(dataclasses.replace(pred, y_rep=None), line_data()), "noise"),
        (lambda: hvi.plot_covariate_effects(bare), "no covariates"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot()


def test_without_matplotlib(line_fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        hvi.plot_loss(line_fit)
