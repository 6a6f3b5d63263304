"""What a problem that names no approximation gets, and what `alg` does under site effects."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from support.analysis_models import SD, T, line, line_data, line_problem
from support.common import assert_identical, quietly

import hvi

EFFECTS, MEAN = hvi.SiteEffectsApproximation(), hvi.MeanHVIApproximation()
POSTERIOR = hvi.HybridPosteriorSolver()


def simulator(key, n):
    xM = jax.random.normal(key, (n, 2))
    return hvi.SiteData(xM, {"t": T[None]}, xM[:, :1] + T[None], y_sd=SD, covariates=["x0", "x1"])


def assert_near(fit, reference):
    """The globals and the population agree within a third of a posterior sd."""
    for table in ("theta_P", "population"):
        ours, theirs = (getattr(hvi.summary(one), table).data for one in (fit, reference))
        assert np.all(np.abs(ours[:, 0] - theirs[:, 0]) < theirs[:, 1] / 3), table


@pytest.mark.parametrize(
    ("solver", "options", "approx"),
    [
        (POSTERIOR, {}, EFFECTS),
        (hvi.HybridPosteriorSolver(optax.adam(0.02), n_MC=3), {}, EFFECTS),
        (hvi.HybridPointSolver(), {}, MEAN),
        (hvi.HybridPosteriorSolver(method="gradient"), {}, MEAN),
        (hvi.HybridPosteriorSolver(objective="julia"), {}, MEAN),
        (hvi.HybridPosteriorSolver(omit_priors=True), {}, MEAN),
        (POSTERIOR, {"clusters": np.arange(60) // 2}, MEAN),
        (POSTERIOR, {"simulator": simulator, "n_site": 100}, MEAN),
    ],
)
def test_solve_settles_the_approximation(solver, options, approx):
    fit = quietly(hvi.solve, line_problem(approx=None), solver, key=0, epochs=0, **options)
    assert fit.probo.approx == approx


def test_other_calls_settle_it_likewise(tmp_path):
    prob = line_problem(approx=None)
    point = hvi.elbo_components(0, prob, objective="point")
    assert point == hvi.elbo_components(0, line_problem(), objective="point")
    hvi.julia.save_exchange(tmp_path / "for Julia", prob)
    assert hvi.julia.load_exchange(tmp_path / "for Julia", f=line).approx == MEAN


def test_a_saved_point_fit_starts_a_fit_with_site_effects(line_fit, tmp_path):
    point = quietly(
        hvi.solve, line_problem(approx=None), hvi.HybridPointSolver(), key=0, epochs=500
    )
    hvi.save(tmp_path / "point.hvi", point)
    loaded = hvi.load(tmp_path / "point.hvi", f=line)
    assert loaded.probo.approx == MEAN

    start = quietly(hvi.solve, loaded, POSTERIOR, key=0, epochs=0).probo
    assert start.approx == EFFECTS and start.theta_P == point.theta_P
    centres = hvi.predict_point_hvi(point).theta_M.data
    np.testing.assert_allclose(start.state.rows["mean"], centres, atol=1e-5)
    x = np.random.default_rng(0).normal(size=(2, 5)).astype("float32")
    assert np.ptp(start.g(x)) == 0  # it has memorised nothing
    assert_near(hvi.solve(loaded, POSTERIOR, key=0), line_fit)


def test_a_users_network_carries_over():
    prob = line_problem(approx=None, g=hvi.MLP.create(0, [2, 1]))
    point = quietly(hvi.solve, prob, hvi.HybridPointSolver(), key=0, epochs=5)
    assert_identical(quietly(hvi.solve, point, POSTERIOR, key=0, epochs=0).probo.g, point.probo.g)


def test_intervals_hold_at_new_sites_and_the_priors_do_not_pull_the_global():
    """The sites' prior is centred 2 sds off, which biases the slope without site effects."""
    priors = {"a": dist.Normal(-1.0, 1.0), "b": dist.LogNormal(0.0, 1.0)}
    fit = hvi.solve(line_problem(approx=None, priors=priors), POSTERIOR, key=0)
    slope, sd = hvi.summary(fit).theta_P.data[0, :2]
    assert abs(slope - 2) < 2.5 * sd
    assert 0.84 < hvi.score(1, fit, line_data(300, seed=1))["y"].coverage < 0.96


@pytest.mark.parametrize("alg", [optax.adam(0.02), optax.sgd(1e3)], ids=["usual", "far too fast"])
def test_an_optimiser_does_not_change_the_model(alg, line_fit):
    fit = hvi.solve(line_problem(approx=EFFECTS), hvi.HybridPosteriorSolver(alg), key=0)
    assert fit.info.converged
    assert_near(fit, line_fit)


def test_an_optimiser_freezes_weights_by_name_and_resumes(tmp_path):
    def labels(tree):
        layers = jax.tree.map(lambda w: "frozen" if w.shape == (8, 2) else "free", tree["g"])
        return {"g": layers, "q": "free"}

    alg = optax.multi_transform({"frozen": optax.set_to_zero(), "free": optax.adam(0.02)}, labels)
    prob = line_problem(approx=EFFECTS, g=hvi.MLP.create(0, [2, 8, 8, 1]))
    solver = hvi.HybridPosteriorSolver(alg)
    whole = quietly(hvi.solve, prob, solver, key=0, epochs=12)
    np.testing.assert_array_equal(whole.probo.g.weights[0], prob.g.weights[0])
    assert not np.allclose(whole.probo.g.weights[1], prob.g.weights[1])

    options = {"key": 0, "epochs": 12, "checkpoint": tmp_path / "fit.ckpt"}
    hvi.solve(prob, solver, callback=lambda state: state.step == 7, **options)
    np.testing.assert_array_equal(quietly(hvi.solve, prob, solver, **options).losses, whole.losses)
    with pytest.raises(ValueError, match="differs in 'solver'"):
        hvi.solve(prob, POSTERIOR, **options)


def test_an_optimiser_trains_the_networks_inside_the_model():
    def bent(theta, x):
        return line(theta, x) + (theta["bend"](jnp.ones(1)) - 1) * x["t"] ** 2

    prob = line_problem(f=bent, approx=None, networks={"bend": hvi.MLP.create(0, [1, 1])})
    moved = {}
    for name, of_inner in {"frozen": optax.set_to_zero(), "free": optax.adam(0.02)}.items():
        alg = optax.multi_transform({"g": optax.adam(0.02), "q": of_inner}, {"g": "g", "q": "q"})
        fit = quietly(hvi.solve, prob, hvi.HybridPosteriorSolver(alg), key=0, epochs=3)
        moved[name] = float(fit.probo.networks["bend"].biases[0][0])
    assert moved["frozen"] == 0 and abs(moved["free"]) > 0.02


def test_optimisers_that_have_nothing_to_do_are_named():
    prob = line_problem(approx=None, train_data=line_data(xM=None, covariates=None))
    with pytest.warns(UserWarning, match="alg is unused"):
        hvi.solve(prob, hvi.HybridPosteriorSolver(optax.adam(0.02)), key=0, epochs=0)
    with pytest.raises(ValueError, match="Leave out alg_sites"):
        hvi.solve(prob, hvi.HybridPosteriorSolver(alg_sites=optax.adam(0.02)), key=0)
