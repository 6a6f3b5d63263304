import numpy as np
import pytest
from scipy import stats
from support import internals
from support.analysis_models import SD, T, line_problem
from support.common import (
    with_state,
)

import hvi


def test_the_shape_of_pareto_ratios_is_recovered():
    shapes = np.repeat([0.1, 0.5, 0.9], 50)
    ratios = stats.genpareto(shapes).rvs((20_000, 150), random_state=0)
    found = internals.tail_shape(np.log(ratios)).reshape(3, 50).mean(axis=1)
    np.testing.assert_allclose(found, [0.1, 0.5, 0.9], atol=0.03)


def test_against_arviz():
    base = pytest.importorskip("arviz_stats.base")
    log_ratios = np.random.default_rng(0).chisquare(1, (4, 1000)) * [[0.05], [0.2], [0.4], [1.0]]
    _, expected = base.array_stats.psislw(-log_ratios, axis=-1)  # psislw negates its input
    np.testing.assert_allclose(internals.tail_shape(log_ratios.T), expected, atol=0.02)
    assert expected[-1] > 1


def test_degenerate_ratios():
    noise = np.random.default_rng(0).normal(size=500)
    broken, impossible = noise.copy(), np.where(noise < 0, -np.inf, noise)
    broken[3] = np.nan
    found = internals.tail_shape(
        np.stack([0 * noise, 1e5 * noise, broken, impossible, noise], axis=1)
    )
    np.testing.assert_equal(found[:3], [-np.inf, np.inf, np.nan])
    assert found[3] == found[4]


@pytest.mark.parametrize("site_effects", [True, False])
def test_a_normal_that_is_too_narrow_by_a_known_factor(line_fit, site_effects):
    """For q = N(m, v) and the exact N(m, V), the ratios' tail has k = 1 - v / V.

    Estimates from a finite tail lie a little lower, so the reference is the same estimator on
    that closed form. The globals are made very uncertain, which must not show.
    """
    share = np.repeat([0.1, 0.5, 0.9], 20)
    if site_effects:
        prob = line_fit.probo
        prior = hvi.predict_point_hvi(prob, prob.train_data).theta_M.data[:, 0]
        prior_var = float(hvi.site_effects_covariance(prob).data[0, 0])
    else:
        prob, prior, prior_var = line_problem(approx=hvi.MeanVarSepHVIApproximation()), 0.0, 9.0
    variance, y = 1 / (len(T) / SD**2 + 1 / prior_var), prob.train_data.y_o
    mean = variance * ((y - prob.theta_P["b"] * T).sum(axis=1) / SD**2 + prior / prior_var)
    rows = prob.state.rows | {"log_var": np.float32(np.log(share * variance))[:, None]}
    if site_effects:
        rows["mean"] = np.float32(mean)[:, None]
    else:  # move the observations, until the exact mean is the network's
        gap = hvi.predict_point_hvi(prob).theta_M.data[:, 0] - mean
        y = y + np.asarray(gap)[:, None] / variance * SD**2 / len(T)
        prob = prob.replace(train_data=prob.train_data.replace(y_o=y))
    q = prob.state.q | {"log_var_P": np.float32([0.0])}
    prob = with_state(prob, q=q, rows=rows)
    found = np.asarray(hvi.pareto_k(0, prob, n_sample=10_000)).reshape(3, 20).mean(axis=1)
    squares = np.random.default_rng(0).chisquare(1, (10_000, 60))
    reference = internals.tail_shape(0.5 * (1 - share) * squares).reshape(3, 20).mean(axis=1)
    np.testing.assert_allclose(found, reference, atol=0.07)
    np.testing.assert_allclose(found, [0.9, 0.5, 0.1], atol=0.15)


def test_a_good_fit_passes_and_a_shifted_site_does_not(line_fit):
    prob = line_fit.probo
    rows = prob.state.rows | {"mean": prob.state.rows["mean"] + np.float32(np.eye(60, 1, -7))}
    shifted = with_state(prob, rows=rows)
    found = hvi.pareto_k(0, shifted, n_sample=10_000)
    assert found.coords["site"][found.data > 0.7].tolist() == [7]


def test_bad_arguments_for_pareto_k(line_fit):
    prob = line_fit.probo
    point = with_state(prob, stage="point")
    with pytest.raises(ValueError, match="point fit"):
        hvi.pareto_k(0, point)
    with pytest.raises(ValueError, match="at least 100"):
        hvi.pareto_k(0, prob, n_sample=10)
