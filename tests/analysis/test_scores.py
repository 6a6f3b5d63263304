import dataclasses
import math

import numpy as np
import pytest
from scipy import stats
from support import internals
from support.analysis_models import SD, decay_data, line_data, line_problem
from support.common import (
    quietly,
)

import hvi


def prediction(y, y_rep=None):
    n_draw, n_site = y.shape[:2]
    sites = {"site": np.arange(n_site)}
    y, y_rep = (
        a if a is None else hvi.LabelledArray(a, ("draw", "site", "obs"), sites) for a in (y, y_rep)
    )
    theta_M = hvi.LabelledArray(np.zeros((n_draw, n_site, 1)), ("draw", "site", "par"), sites)
    return hvi.Prediction(None, theta_M, y, y_rep=y_rep)


def observed(y_o, **options):
    return hvi.SiteData(None, {}, y_o, **options)


def test_by_hand_with_a_missing_value_and_sites_in_another_order():
    y = np.array([[[1.0, 2.0], [3.0, 9.0]]]) + np.array([-1.0, 1.0])[:, None, None]
    data = observed([[7, 7], [6, np.nan], [1, 2]], site_ids=[5, 1, 0])
    found = hvi.score_prediction(prediction(y), data)
    assert (found.n, found.bias) == (3, -1)
    assert (found.rmse, found.nse) == pytest.approx((math.sqrt(3), 1 - 9 / 14))
    assert math.isnan(found.coverage) and "noise=True" in repr(found)


def dated(values, labels):
    found = prediction(np.array(values, float)[None])
    labels, dims = np.asarray(labels), found.y.dims
    extra = {"obs_label": (dims[1:], labels)} if labels.ndim == 2 else {}
    coords = found.y.coords | ({} if extra else {"obs": labels})
    return dataclasses.replace(found, y=hvi.LabelledArray(found.y.data, dims, coords, extra))


@pytest.mark.filterwarnings("ignore:.*(order|repeat|absent):hvi.DataWarning")
@pytest.mark.parametrize("by_site", [False, True])
def test_values_are_paired_by_date(by_site):
    days = np.arange("2001-01-01", "2001-01-07", dtype="M8[D]")
    pred = dated(
        [[0, 1, 2, 3], [10, 11, 12, 13]], np.tile(days[:4], (2, 1)) if by_site else days[:4]
    )
    backwards = observed([[3, 2, 1], [13, 12, 11]], obs_labels=days[3:0:-1].astype("M8[ns]"))
    assert hvi.score_prediction(pred, backwards)["y"][:2] == (6, 0)
    later = observed([[2, 3, 4, 5], [12, 13, 14, np.nan]], obs_labels=days[2:].astype(str))
    with pytest.warns(hvi.DataWarning, match="3 of 7 observed.*covers 2001-01-01 to 2001-01-04"):
        assert hvi.score_prediction(pred, later)["y"][:2] == (4, 0)


def test_other_labels_that_differ_are_warned_of():
    with pytest.warns(hvi.DataWarning, match="paired by position"):
        hvi.score_prediction(dated([[0, 1]], [2001, 2002]), observed([[0, 1]], obs_labels=[5, 6]))


def test_crps_and_width_of_a_normal():
    y_rep = 2 * stats.norm.ppf((np.arange(4000) + 0.5) / 4000)[:, None, None]
    found, z = hvi.score_prediction(prediction(0 * y_rep, y_rep), observed([[1.4]]), level=0.8), 0.7
    exact = 2 * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - 1 / math.sqrt(math.pi))
    assert (found.crps, found.width) == pytest.approx((exact, 4 * 1.28155), rel=1e-3)
    assert found.coverage == 1 and math.isnan(found.nse)


def test_few_draws_bias_neither_crps_nor_coverage():
    draws = np.random.default_rng(0).normal(size=(20, 20_000, 5))
    found = hvi.score_prediction(prediction(0 * draws[1:], draws[1:]), observed(draws[0]))
    assert found.crps == pytest.approx(1 / math.sqrt(math.pi), rel=0.01)
    assert found.coverage == pytest.approx(0.9, abs=0.005)


def test_values_without_a_prediction_are_counted_and_warned_of():
    y = np.ones((2, 1, 3))
    y[0, 0, 1] = np.nan
    with pytest.warns(hvi.NonFiniteWarning, match="1 observed value"):
        found = hvi.score_prediction(prediction(y, y), observed([[1, 5, 1]]))
    assert (found.n, found.unpredicted, found.rmse) == (2, 1, 0) and "unpredicted" in repr(found)


def test_fitted_and_held_out_sites_score_as_the_model_implies(line_fit):
    fitted, held_out = hvi.score(0, line_fit), hvi.score(0, line_fit, line_data(600, seed=1))
    assert fitted.rmse == pytest.approx(SD * math.sqrt(5 / 6), rel=0.1)
    assert held_out.rmse == pytest.approx(math.hypot(SD, 0.5), rel=0.12)
    assert held_out.coverage == pytest.approx(0.9, abs=0.04)
    known = hvi.score(0, line_fit, line_data().replace(xM=None), sites="fitted")
    assert known["y"] == pytest.approx(fitted["y"])


def test_parts_of_the_sites_add_up_to_the_whole(decay_fit, monkeypatch):
    prob = decay_fit.probo
    whole = hvi.score_prediction(hvi.predict_hvi(0, prob, noise=True), prob.train_data)
    internals.patch(monkeypatch, "SCORED_AT_ONCE", 200 * 8 * 4)
    parts = hvi.score(0, prob, n_sample_pred=200)
    assert (parts["pool"].n, parts["flux"].n) == (59, 36)
    for name in ("pool", "flux"):
        assert parts[name] == pytest.approx(whole[name], rel=1e-4, abs=1e-6)
    with pytest.raises(AttributeError, match="Name one of the streams"):
        _ = parts.rmse
    assert "<th>pool</th>" in parts._repr_html_()


def test_a_likelihood_that_cannot_draw_gives_no_coverage(line_fit):
    found = hvi.score(0, line_fit.probo.replace(py=lambda y_o, y, unc: (y_o - y) ** 2))
    assert found.rmse == pytest.approx(hvi.score(0, line_fit).rmse) and math.isnan(found.coverage)


def test_data_that_do_not_belong_to_the_prediction(line_fit):
    pred = prediction(np.ones((2, 2, 3)))
    for data, message in [
        (observed(np.ones((2, 4))), r"\(2, 3\).*\(2, 4\)"),
        (observed(np.ones((2, 3)), site_ids=[0, 7]), "lack the predicted site"),
        (hvi.SiteData(np.ones(2), {}), "no observations"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvi.score_prediction(pred, data)
    with pytest.raises(ValueError, match="no output"):
        hvi.score_prediction(dataclasses.replace(pred, y=None), observed(np.ones((2, 3))))
    with pytest.raises(TypeError, match="Expected an"):
        hvi.score_prediction(line_fit, line_data())


@pytest.fixture(scope="module")
def validated(line_fit):
    """Folds of 60 training sites, like `line_fit`, so that they share its compiled code."""
    prob = line_fit.probo.replace(train_data=line_data(120, site_ids=np.arange(120)[::-1]))
    return prob, hvi.cross_validate(prob, key=0, k=2, groups=np.arange(120) // 3)


def test_each_site_is_predicted_by_the_fit_that_did_not_see_it(validated):
    prob, found = validated
    data, fold = prob.train_data, np.asarray(found.fold)
    assert (fold.reshape(-1, 3) == fold[::3, None]).all()
    np.testing.assert_array_equal(found.prediction.y.coords["site"], data.site_ids)
    assert found.prediction.theta_P.sizes == {"draw": 400, "fold": 2, "par": 1}
    for k, fit in enumerate(found.fits):
        np.testing.assert_array_equal(fit.probo.site_ids, data.site_ids[fold != k])
        np.testing.assert_allclose(fit.probo.state.x_mean, data.xM[fold != k].mean(axis=0))
        centre = hvi.predict_point_hvi(fit.probo, data.subset(fold == k)).y
        np.testing.assert_allclose(found.prediction.y.mean().data[fold == k], centre, atol=0.12)


def test_pooled_scores_are_those_of_all_held_out_values(validated):
    prob, found = validated
    errors = np.asarray(found.prediction.y.mean()) - prob.train_data.y_o
    assert found.pooled.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)
    assert found.pooled.crps == pytest.approx(np.mean([s.crps for s in found.folds]))
    assert found.pooled.rmse == pytest.approx(math.hypot(SD, 0.5), rel=0.15)
    assert "fold 1" in repr(found) and "<th>pooled</th>" in found._repr_html_()
    assert hvi.to_datatree(found.prediction)["posterior/b"].dims == ("chain", "draw", "fold")


def test_nothing_fitted_reaches_a_fold(line_fit):
    prob = line_fit.probo.replace(train_data=line_data(120))
    found = quietly(hvi.cross_validate, prob, key=0, folds=np.arange(120) % 2, epochs=0)
    fresh = line_problem(approx=prob.approx, train_data=prob.train_data.subset(slice(1, None, 2)))
    fresh = quietly(hvi.solve, fresh, hvi.HybridPosteriorSolver(), key=0, epochs=0).probo
    np.testing.assert_equal(*(vars(p.state) for p in (found.fits[0].probo, fresh)))
    np.testing.assert_equal(found.fits[0].probo.g.weights, fresh.g.weights)


def test_a_point_solver_with_streams_and_labels(decay_fit):
    data = decay_data()
    data = data.replace(obs_labels={"pool": np.arange(60).reshape(12, 5)})
    prob = decay_fit.probo.replace(approx=hvi.MeanHVIApproximation(), train_data=data)
    with pytest.warns(hvi.ConvergenceWarning):
        found = hvi.cross_validate(prob, hvi.HybridPointSolver(), key=0, k=2, epochs=3)
    labels = found.prediction.y["pool"].extra_coords["obs_label"][1]
    np.testing.assert_array_equal(labels, data.obs_labels["pool"])
    assert found.pooled["pool"].n == 59 and math.isnan(found.pooled["flux"].crps)
    assert "have not converged" in repr(found)


def test_cross_validation_refuses_early(line_fit):
    with pytest.raises(TypeError, match="no option 'checkpoint'"):
        hvi.cross_validate(line_fit, key=0, checkpoint="fit.ckpt")
    with pytest.raises(MemoryError, match="Lower n_sample_pred"):
        hvi.cross_validate(line_fit, key=0, n_sample_pred=10**12)
    with pytest.raises(ValueError, match="at least 5 groups"):
        hvi.cross_validate(line_fit, key=0, groups=np.arange(60) % 2)
