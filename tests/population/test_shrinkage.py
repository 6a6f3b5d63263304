"""The regression behind the default g, against closed forms and draws from its own prior."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from hvi._data.bulk import Bulk
from hvi._model.adaptive import AdaptiveRegression, Features
from hvi._population.complexity.dictionary import Dictionary
from hvi._population.complexity.evidence import Response
from hvi._population.complexity.selection import Sizes, Variances, selected
from hvi._population.complexity.shrinkage import Family, Normal, Regression, Total

NO_SHARED_EFFECTS = SimpleNamespace(exists=False, taken_up=lambda row, moves: 0 * moves)
NOISE = 0.2


def regression_of(x, y):
    """The function that is fitted to y, which has the sd `NOISE` around it."""
    weights = np.full(len(y), NOISE**-2)
    response = Response(NO_SHARED_EFFECTS, 0, 1.0, weights, weights * y, 0.0)
    sizes = Sizes.of(x.shape[1], 1)
    ((features, weights, *_),) = selected(
        Dictionary(x), [response], [Variances(1 / 3, 1 / 3)], sizes
    )
    g = AdaptiveRegression(weights[None], [a[None] for a in features])
    return lambda at: np.asarray(g(np.asarray(at).T))[0]


def error_of(effect, covariates, n_site):
    """The rms error at new sites, as a mean over three data sets."""
    errors = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x, new = np.split(covariates(rng, n_site + 500), [n_site])
        fitted = regression_of(x, rng.normal(effect(x), NOISE))
        errors.append(np.sqrt(np.mean((fitted(new) - effect(new)) ** 2)))
    return np.mean(errors)


@pytest.mark.parametrize("estimates", [[0.0] * 6, [6, 0.5, -1, 0, 0.3, 1], [3, -3, 2, 4, -2, 3]])
def test_a_block_gets_the_posterior_mean_of_its_mixture(estimates):
    """The truth is by importance sampling from the prior. The estimates are in their sds."""
    gain = 100.0
    shifts = np.sqrt(gain) * np.array(estimates, float)
    total = Total(shape=0.5, mean=0.3)
    rng = np.random.default_rng(0)
    v = np.array([total.draw_variances(rng, len(shifts)) for _ in range(40_000)])
    given_v = v / (1 + v * gain)
    chances = special.softmax(0.5 * np.sum(shifts**2 * given_v - np.log1p(v * gain), axis=1))

    cavity = Normal(np.full((len(shifts), 1, 1), gain), shifts[:, None])
    prior = Family.empty(total, len(shifts), 1, 1).matched(cavity)
    variances = 1 / (gain + prior.precision.ravel())
    means = variances * (shifts + prior.shift.ravel())
    assert_allclose(means, shifts * (chances @ given_v), atol=0.05 / np.sqrt(gain))
    assert np.all(variances > 0)
    if not any(estimates):
        assert_allclose(variances, chances @ given_v, rtol=0.15)


def test_the_variances_of_a_family_add_up_to_its_mean():
    rng = np.random.default_rng(0)
    sums = [Total(0.5, 0.3).draw_variances(rng, 8).sum() for _ in range(20_000)]
    assert_allclose(np.mean(sums), 0.3, rtol=0.08)


@pytest.mark.parametrize(
    "effect, most",
    [
        pytest.param(lambda x: 0 * x[:, 0], 0.03, id="none"),
        pytest.param(lambda x: 0.4 * x[:, 0] - 0.2 * x[:, 3], 0.04, id="slopes"),
        pytest.param(lambda x: 0.5 * np.sin(1.5 * x[:, 1]), 0.07, id="curve"),
        pytest.param(lambda x: 0.5 * (x[:, 2] > 0.4), 0.07, id="step"),
        pytest.param(lambda x: 0.3 * x[:, 0] * x[:, 4], 0.12, id="interaction"),
    ],
)
def test_a_shape_is_found_among_idle_covariates(effect, most):
    """Least squares has the error 0.047 where the truth is a line, and over 0.13 for the others."""
    assert error_of(effect, lambda rng, n: rng.normal(size=(n, 10)), 200) < most


def _collinear(rng, n):
    x = rng.normal(size=(n, 2))
    return np.column_stack([x, x[:, 0], x.sum(axis=1)])


@pytest.mark.parametrize(
    "covariates",
    [
        pytest.param(_collinear, id="collinear"),
        pytest.param(lambda rng, n: rng.normal(size=(n, 3)) * [1, 0, 1], id="constant"),
        pytest.param(lambda rng, n: rng.standard_t([30, 1, 2], (n, 3)), id="heavy tails"),
        pytest.param(lambda rng, n: rng.integers(2, size=(n, 4)) * 1.0, id="levels"),
        pytest.param(lambda rng, n: rng.normal(size=(n, 150)), id="more than sites"),
    ],
)
def test_awkward_covariates_hide_no_slope(covariates):
    assert error_of(lambda x: 0.5 * x[:, 0], covariates, 50) < 0.12


@pytest.mark.parametrize("n_site", [2, 3, 5])
def test_a_handful_of_sites_gives_a_finite_function(n_site):
    assert error_of(lambda x: 0.2 * x[:, 0], lambda rng, n: rng.normal(size=(n, 3)), n_site) < 0.5


def test_the_mlp_of_a_regression_has_its_values():
    rng = np.random.default_rng(0)
    shapes = (2, 5, 3), (2, 5), (2, 7, 9)
    arrays = (rng.normal(size=shape).astype("float32") for shape in shapes)
    bounds = np.broadcast_to(np.float32([[-5], [5]]), (2, 2, 3))
    features = Features(*arrays, bounds, np.ones((2, 3), "float32"))
    g = AdaptiveRegression(0.2 * rng.normal(size=(2, 6)).astype("float32"), features)
    x = rng.normal(size=(3, 40)).astype("float32")
    assert_allclose(g.as_mlp()(x), g(x), rtol=2e-3, atol=5e-3)
    assert_allclose(g(x[:, 0]), g(x)[:, 0], atol=1e-5)


def test_only_a_value_far_from_the_bulk_is_wild():
    rng = np.random.default_rng(0)
    rare_level = np.arange(100) == 7
    x = np.column_stack([rng.normal(size=100), rng.lognormal(size=100), rare_level])
    x[:2, 0] = -9999, np.nan
    assert np.argwhere(~Bulk.of(x).holds(x)).tolist() == [[0, 0]]


def test_no_prior_is_left_centred_on_the_far_side_of_zero():
    """The weights would go there if the likelihood levelled off later in the fit."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 20))
    y = rng.normal(x @ np.append([0.3, 0.04, 0.035, 0.03], np.zeros(16)), NOISE)
    weights = np.full(len(y), NOISE**-2)
    response = Response(NO_SHARED_EFFECTS, 0, 1.0, weights, weights * y, 0.0)
    slopes = Family.empty(Total(0.5, 0.2), 20, 200, 1).with_blocks(x[..., None])
    regression = Regression(response, 1.0, [slopes]).settle(100)
    means = regression.weights[1:]

    def centres_over_means():
        prior = regression.families[0].prior
        return prior.shift[:, 0] / prior.precision[:, 0, 0] / means

    assert centres_over_means().min() < -1
    second_moments = regression.second_moments(0)
    lost = regression.centre_priors()
    assert_allclose(regression.weights[1:], means, atol=1e-3)
    assert_allclose(centres_over_means(), 0, atol=1e-10)
    assert_allclose(
        regression.second_moments(0) + np.diag(lost.covariance)[1:], second_moments, 0.05
    )
    assert lost.residuals @ (y - regression.columns @ regression.weights) > 0
