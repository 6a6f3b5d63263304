"""Whole-array algebra against the unrolled form, and the size of its programs."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms as nt
from scipy import stats
from support import toys
from support.common import as_fitted, quietly, values

import hvi
from hvi._guide.families import Normal, correlated_pairs
from hvi._jax.coordinates import joined

BLOCKS = {
    "full": ((0, 1, 2, 3),),
    "interleaved": ((0, 2, 3), (1,)),
    "diagonal": ((0,), (1,), (2,), (3,)),
}
APPROXIMATIONS = [
    hvi.MeanHVIApproximation(),
    hvi.MeanVarSepHVIApproximation(),
    hvi.MeanScalingHVIApproximation([("a",)]),
    hvi.SiteEffectsApproximation(),
]


@contextlib.contextmanager
def unrolled_up_to(count):
    with mock.patch("hvi._jax.coordinates._MOST_UNROLLED", count):
        yield


def in_both_forms(compute):
    """`compute` must trace afresh each time."""
    results = []
    for count in (100, 0):
        with unrolled_up_to(count):
            results.append(compute())
    toys.assert_close(*results, rtol=1e-9, atol=1e-10)
    return results[1]


def with_gradient(fn, *args):
    """The results, and the gradient of a sum in which each entry has another weight."""

    def total(*args):
        results = fn(*args)
        flat = jnp.concatenate([jnp.ravel(a) for a in jax.tree.leaves(results)])
        return jnp.sum(flat * np.cos(np.arange(len(flat)))), results

    return jax.jit(jax.grad(total, range(len(args)), has_aux=True))(*args)


@pytest.mark.parametrize(
    ("blocks", "sites_of_var", "sites_of_rho"),
    [
        ("full", (), ()),
        ("full", (5,), ()),
        ("interleaved", (5,), (5,)),
        ("diagonal", (5,), (5,)),
    ],
)
def test_both_normals_give_the_same_values_and_gradients(blocks, sites_of_var, sites_of_rho, x64):
    rng, blocks = np.random.default_rng(0), BLOCKS[blocks]
    shapes = (4, *sites_of_var), (len(correlated_pairs(blocks)), *sites_of_rho), (4, 3, 5)

    def everything(log_var, rho, eps):
        normal = Normal(log_var, rho, blocks)
        maps = [joined(method(eps)) for method in (normal, normal.whiten)]
        numbers = normal.neg_log_density(eps), normal.entropy(eps), normal.log_det_correlation()
        return maps, numbers, normal.factor(), normal.covariance()

    args = [rng.normal(size=shape) for shape in shapes]
    with jax.numpy_rank_promotion("raise"):
        in_both_forms(lambda: with_gradient(everything, *args))


def test_a_large_normal_has_the_density_of_its_definition(x64):
    rng, size = np.random.default_rng(0), 30
    log_var, rho = rng.normal(size=size), rng.normal(0, 0.3, size * (size - 1) // 2)
    L, x = toys.factor(log_var, rho), rng.normal(size=(size, 3))
    normal = Normal(log_var, rho, (tuple(range(size)),))
    np.testing.assert_allclose(normal.factor(), L, atol=1e-12)
    np.testing.assert_allclose(normal.whiten(x), np.linalg.solve(L, x), rtol=1e-9)
    exact = stats.multivariate_normal(cov=L @ L.T).logpdf(x.T)
    np.testing.assert_allclose(normal.neg_log_density(x), -exact, rtol=1e-9)


def regression(priors, **changes):
    """All parameters are the sites', and each has a driver of its own."""
    rng = np.random.default_rng(0)
    xP = {"design": rng.normal(size=(4, 3, len(priors)))}
    return hvi.HybridProblem(
        f=lambda theta, x: x["design"] @ jnp.stack(list(theta.values())),
        train_data=hvi.SiteData(rng.normal(size=(4, 2)), xP, rng.normal(size=(4, 3)), y_sd=1.0),
        theta_M={f"p{k}": 0.5 for k in range(len(priors))},
        priors={f"p{k}": prior for k, prior in enumerate(priors)},
        **changes,
    )


def test_both_layouts_give_the_same_parameters_and_priors(x64):
    priors = [
        dist.Normal(1.0, 200.0),
        dist.Gamma(2.0, 3.0),
        dist.LogNormal(0.5, 0.7),
        dist.Uniform(-1.0, 3.0),
        dist.Gamma(4.0, 1.0),
        dist.Uniform(0.0, 2.0),
        dist.LogNormal(0.0, 1.0),
        dist.TruncatedNormal(0.0, 1.0, high=2.0),
        dist.TruncatedNormal(1.0, 2.0, high=3.0),
        dist.Beta(2.0, 3.0),
    ]
    layout = regression(priors, transforms={"p6": nt.SoftplusTransform()}).model.pars.M
    zeta = np.random.default_rng(0).normal(size=(len(priors), 2, 3))
    zeta[0] = 800  # which overflows another row's exponential

    def everything(zeta):
        return layout.constrain(zeta), layout.stacked(zeta), layout.prior_terms(zeta)

    (slope,), _ = in_both_forms(lambda: with_gradient(everything, zeta))
    assert np.isfinite(slope).all()


def small_problem(approx, **changes):
    """With two globals, one of which the network sees."""
    return toys.problem.afresh(
        f=lambda theta, x: toys.line(theta, x) * theta["d"],
        theta_P={"c": 0.4, "d": 1.0},
        priors=toys.problem().priors | {"d": dist.LogNormal(0.0, 0.3)},
        pbm_covars=["c"],
        approx=approx,
        dtype="float64",
        **changes,
    )


@pytest.mark.slow
@pytest.mark.parametrize("approx", APPROXIMATIONS[2:], ids=lambda approx: type(approx).__name__)
def test_both_forms_give_the_same_fit_and_draws(approx, x64):
    def fitted():
        prob = as_fitted(small_problem(approx))
        fit = quietly(hvi.solve, prob, toys.SOLVER, key=0, epochs=3)
        assert np.isfinite(fit.losses).all()
        drawn = hvi.sample_posterior(0, fit, n_sample_pred=3)
        return fit.losses, values(fit.probo), drawn.theta_P.data, drawn.theta_M.data

    in_both_forms(fitted)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has no coupling")
def test_both_forms_give_the_same_point_loss_and_julia_loss(x64):
    def losses():
        prob = as_fitted(small_problem(APPROXIMATIONS[2], scaling="normal"))
        return [hvi.elbo_components(0, prob, objective=name).total for name in ("point", "julia")]

    in_both_forms(losses)


@pytest.mark.parametrize("approx", APPROXIMATIONS[::3], ids=lambda approx: type(approx).__name__)
def test_the_guide_is_no_longer_a_program_with_more_parameters(approx):
    from hvi._problem.problem import fitted_of

    def length(count):
        fitted = fitted_of(regression([dist.LogNormal(0.0, 1.0)] * count, approx=approx))
        ((_, batch),) = fitted.chunks(np.arange(4), 4)
        guide, batch = fitted.guide, batch._replace(rows=fitted.rows_at(batch.number))

        def loss(values, batch):
            zeta, *terms = guide.draw(values, batch, guide.noise(2, 4, {}))
            return sum(map(jnp.sum, jax.tree.leaves((terms, guide.pars.M.prior_terms(zeta.M)))))

        return len(jax.make_jaxpr(jax.grad(loss))(fitted.values, batch).eqns)

    assert length(30) == length(10)
