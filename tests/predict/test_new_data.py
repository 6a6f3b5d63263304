"""New data are compared with the fit, and predictions answer the question that was asked."""

import warnings

import numpy as np
import pytest
from support.analysis_models import SD, T, line, line_data, line_problem
from support.buckets import bucket_problem, sites
from support.common import as_fitted

import hvi

pytestmark = pytest.mark.filterwarnings("error::hvi.DataWarning")
DAYS = np.datetime64("2021-03-01") + np.arange(80)


def others(n_site=60, **changes):
    return line_data(n_site, seed=1, site_ids=1000 + np.arange(n_site), **changes)


def levels(fit, *data, **options):
    """Draws of the sites' parameter, (draw, site)."""
    return np.asarray(hvi.sample_posterior(1, fit, *data, **options).theta_M)[..., 0]


@pytest.fixture(scope="module")
def without_data(line_fit, tmp_path_factory):
    """Saved twice, since what it keeps in place of the data must survive that."""
    path, fit = tmp_path_factory.mktemp("fits") / "fit.hvi", line_fit
    for _ in range(2):
        hvi.save(path, fit, data=False)
        fit = hvi.load(path, f=line)
    return fit


CALLS = {
    "predict_hvi": lambda fit, data: hvi.predict_hvi(0, fit, data),
    "score": lambda fit, data: hvi.score(0, fit, data),
    "simulate": lambda fit, data: hvi.simulate(0, fit, data, source="posterior"),
    "condition": lambda fit, data: hvi.condition(0, fit, data),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_call_names_a_covariate_or_a_driver_in_another_unit(call, line_fit, without_data):
    new = others()
    for fit in (line_fit, without_data):
        with pytest.raises(hvi.DataWarning, match=r"At most sites, the covariate\(s\) 'x1'"):
            call(fit, new.replace(xM=new.xM + np.array([0, 8])))
        with pytest.raises(hvi.DataWarning, match="The driver 't' is typically"):
            call(fit, new.replace(xP={"t": 60 * np.linspace(0.1, 1, 6) * np.ones((60, 1))}))


def test_sites_like_the_fitted_ones_raise_no_alarm(line_fit):
    alarms = 0
    for seed in range(1, 100):
        new = line_data(1, seed, site_ids=["new"])
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            hvi.predict_point_hvi(line_fit, new)
        alarms += len(said)
    assert alarms == 0


def test_a_few_sites_with_huge_drivers_do_not_make_the_others_look_small():
    t = np.linspace(0.1, 1, 6) * np.ones((60, 1))
    t[:2, -1] = 1e4
    prob = line_problem(train_data=line_data(xP={"t": t}))
    fit = hvi.solve(prob, hvi.HybridPointSolver(), key=0, epochs=1).probo
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        hvi.predict_point_hvi(fit, others())
    assert [str(one.message) for one in said] == []


def test_levels_of_a_category_are_matched_whatever_their_case(decay_fit):
    data = decay_fit.probo.test_data
    shouted = data.replace(
        covariates=["clay", "cover=CROP", "cover=Forest "],
        categories={"cover": ["CROP", "Forest "]},
    )
    np.testing.assert_array_equal(levels(decay_fit, shouted), levels(decay_fit, data))


def rainy(first, last, dates=DAYS):
    rain = sites(3, 80)[0].xP["rain"][:, first:last]
    return hvi.SiteData(np.zeros((3, 1)), {"rain": rain}, obs_labels=dates[first:last])


@pytest.fixture(scope="module")
def daily():
    data = sites(3, 40)[0].replace(xM=np.arange(-1.0, 2)[:, None], obs_labels=DAYS[:40])
    return as_fitted(bucket_problem(data))


def test_another_time_step_is_named(daily):
    hours = DAYS[40] + np.arange(-40, 40).astype("m8[h]")
    past = hvi.predict_point_hvi(daily, rainy(0, 40), sites="new")
    hvi.predict_point_hvi(daily, rainy(40, 80), start=past)
    with pytest.raises(hvi.DataWarning, match="1:00:00 apart, and those of the fit were 1 day"):
        hvi.predict_point_hvi(daily, rainy(40, 80, hours), sites="new")
    with pytest.warns(hvi.DataWarning) as said:
        hvi.predict_point_hvi(daily, rainy(40, 80, hours), start=past)
    assert any("those of start were 1 day" in str(one.message) for one in said)


def test_a_state_from_drivers_that_ended_early_is_named(daily):
    rain = np.array(rainy(0, 40).xP["rain"])
    rain[1, 35:] = np.nan
    past = hvi.predict_point_hvi(daily, rainy(0, 40).replace(xP={"rain": rain}), sites="new")
    with pytest.raises(hvi.DataWarning, match=r"site\(s\) 1 the data .* ends on 2021-04-04"):
        hvi.predict_point_hvi(daily, rainy(40, 80), start=past)


def test_a_fitted_site_keeps_its_effect_and_moves_as_a_new_one_does(line_fit, without_data):
    data = line_fit.probo.train_data
    warmer = data.replace(xM=data.xM + np.array([0.5, 0]))
    moved = levels(line_fit, warmer, sites="fitted") - levels(line_fit)
    as_new = levels(line_fit, warmer, sites="new") - levels(line_fit, sites="new")
    np.testing.assert_allclose(moved, as_new, atol=1e-4)
    assert moved.mean() == pytest.approx(0.5, abs=0.1)

    bare = data.replace(xM=None)
    np.testing.assert_array_equal(levels(line_fit, bare, sites="fitted"), levels(line_fit))
    np.testing.assert_array_equal(levels(without_data, data, sites="fitted"), levels(line_fit))
    with pytest.raises(ValueError, match=r"other covariates .* Attach the training data"):
        levels(without_data, warmer, sites="fitted")


def test_the_training_sites_can_be_drawn_as_new_ones(line_fit):
    assert np.median(levels(line_fit).std(axis=0)) == pytest.approx(SD / len(T) ** 0.5, rel=0.15)
    assert np.median(levels(line_fit, sites="new").std(axis=0)) == pytest.approx(0.5, rel=0.25)


def test_the_fitted_data_are_recognised_without_ids_or_covariates(line_fit, without_data):
    with pytest.raises(hvi.DataWarning, match="were fitted, but are treated as new"):
        levels(without_data, line_data())
    bare = {"xM": None, "covariates": None}
    prob = as_fitted(line_fit.probo.replace(g=None, train_data=line_data(**bare)))
    levels(prob, line_data(seed=1, **bare))
    with pytest.raises(hvi.DataWarning, match="were fitted, but are treated as new"):
        levels(prob, line_data(**bare).subset([3, 50]))


@pytest.mark.parametrize(
    "ids", [2**40 + np.arange(60), np.arange(60) / 2 + 100, [f"plot {k}" for k in range(60)]]
)
def test_a_sites_noise_follows_its_id(line_fit, ids):
    new = others().replace(site_ids=ids)
    whole = hvi.predict_hvi(1, line_fit, new, noise=True)
    backwards = hvi.predict_hvi(1, line_fit, new.subset(slice(None, None, -1)), noise=True)
    alone = levels(line_fit, new.subset([0]))
    np.testing.assert_allclose(alone[:, 0], whole.theta_M.data[:, 0, 0], atol=1e-5)
    np.testing.assert_allclose(backwards.y_rep.data[:, ::-1], whole.y_rep.data, atol=1e-5)
    renamed = levels(line_fit, others())
    assert abs(np.corrcoef(renamed[:, 0], whole.theta_M.data[:, 0, 0])[0, 1]) < 0.3


def test_values_that_replace_has_left_unfitted_are_named(line_fit):
    with pytest.warns(UserWarning, match="has not been fitted since"):
        levels(line_fit.probo.replace(g=hvi.MLP.create(0, [2, 1])))
    data = line_fit.probo.train_data
    corrected = data.replace(y_o=data.y_o + (np.arange(60) == 7)[:, None])
    with pytest.warns(UserWarning, match=r"site\(s\) 7 were added or changed"):
        levels(line_fit.probo.replace(train_data=corrected))


def test_condition_keeps_the_rows_of_fitted_sites(line_fit, without_data):
    """Twice the rows make a site's posterior narrower by nearly the square root of 2."""
    data = line_fit.probo.train_data
    more = data.replace(xM=None, y_o=data.y_o + 0.1)
    both = hvi.condition(0, line_fit, more, sites="fitted")
    np.testing.assert_array_equal(both.train_data.y_o, np.hstack([data.y_o, more.y_o]))
    before, after = levels(line_fit, n_sample_pred=1000), levels(both, n_sample_pred=1000)
    assert np.median(after.std(axis=0) / before.std(axis=0)) == pytest.approx(0.73, abs=0.05)
    assert np.mean(after - before) == pytest.approx(0.05, abs=0.015)
    with pytest.raises(ValueError, match="saved without its data"):
        hvi.condition(0, without_data, more, sites="fitted")
