"""A fit by messages under each setting of `solve`: resumed, saved, placed, and with bad sites."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from support import hierarchy, internals
from support.hierarchy import SOLVER, assert_exact, exact, line, problem, sample, sites
from support.toys import assert_close, assert_same

import hvi

GRADIENT = hvi.HybridPosteriorSolver(method="gradient", n_MC=2)


def numbers(fit):
    state = fit.probo.state
    return fit.losses, fit.probo.built.weights, state.q, state.rows, tuple(state.draws)


@pytest.mark.parametrize("stop", [1, 4, 8])
def test_a_resumed_fit_is_the_same(tmp_path, stop):
    options = {"key": 0, "checkpoint": tmp_path / "fit.ckpt"}
    early = hvi.solve(problem(), SOLVER, callback=lambda state: state.step == stop, **options)
    assert (early.info.reason, early.info.steps) == ("callback", stop)
    assert_same(numbers(hvi.solve(problem(), SOLVER, **options)), numbers(hierarchy.fit()))


def test_a_fit_under_way_draws_from_its_gaussian():
    seen = []
    hvi.solve(
        hierarchy.fit(), SOLVER, key=1, callback=lambda s: seen.append(s.probo) or s.step == 9
    )
    with pytest.warns(UserWarning, match="Omega is a point"):
        population = hvi.sample_population(0, seen[-1], 2000)
    assert np.ptp(population.sd.data) == 0
    assert population.mean.data.std() == pytest.approx(exact(sites()).sd[1], rel=0.25)
    assert_same(
        hvi.predict_hvi(0, seen[-1], n_sample_pred=2000).population.mean.data, population.mean.data
    )


def test_a_second_fit_compiles_nothing(compilations):
    hierarchy.fit()
    with compilations() as seen:
        hvi.solve(problem(train_data=sites(seed=2)), SOLVER, key=1)
    assert not seen


def test_a_fit_that_is_too_short_says_so():
    with pytest.warns(hvi.ConvergenceWarning, match="after 4 steps: it was still moving"):
        assert not hvi.solve(problem(), SOLVER, key=0, epochs=4).info.converged
    assert hvi.solve(problem(), SOLVER, key=0, epochs=60).info.converged


def test_patience_returns_the_best_state():
    fit = hvi.solve(problem(test_data=sites(seed=4)), SOLVER, key=0, patience=2)
    assert fit.info.reason == "patience" and np.isfinite(np.asarray(sample(fit).theta_M)).all()


def test_a_mesh_gives_the_same_fit():
    split = "sites"
    gdevs = hvi.GDevs(*[hvi.device_mesh(jax.devices("cpu")[:3], split)] * 2)
    fit = hvi.solve(problem(), SOLVER, key=0, gdevs=gdevs)
    assert_close(numbers(fit)[:4], numbers(hierarchy.fit())[:4], atol=0.01)
    here, there = (hvi.predict_hvi(0, fit, n_sample_pred=7, gdevs=on) for on in (gdevs, None))
    assert_close(*(jax.tree.leaves((pred.y, pred.population)) for pred in (here, there)))
    assert hvi.log_evidence(0, fit, gdevs=gdevs) == pytest.approx(exact(sites()).evidence, abs=0.25)


def test_a_host_model_on_stored_sites_in_chunks(tmp_path):
    rows = []

    def counted(theta, x):
        rows.append(len(x["t"]))
        return line({name: value[:, None] for name, value in theta.items()}, x)

    def vjp(theta, x, y_bar):
        return {"a": y_bar.sum(axis=1), "c": (y_bar * x["t"]).sum(axis=1)}

    hvi.write_sites(tmp_path / "sites.nc", [sites()])
    data, devices = hvi.SiteData.open(tmp_path / "sites.nc"), jax.devices("cpu")
    prob = problem(f=hvi.HostModel(counted, vjp), train_data=data, n_batch=5)
    rows.clear()
    solver, gdevs = hvi.HybridPosteriorSolver(n_MC_chunk=16), hvi.GDevs(devices[1], devices[0])
    fit = hvi.solve(prob, solver, key=0, gdevs=gdevs)
    assert set(rows) == {5 * 16} and sum(rows) / 10 < 2000
    assert_exact(sample(fit), exact(sites()))


def test_a_site_that_is_not_finite_is_named_and_spoils_no_other():
    bad = np.arange(10) == 6
    data = sites().replace(xP=sites().xP | {"ok": 1.0 - 2 * bad})
    prob = problem(f=lambda theta, x: line(theta, x) * jnp.sqrt(x["ok"]), train_data=data)
    with pytest.warns(hvi.NonFiniteWarning, match=r"1 site\(s\) gave no finite.*population: 6\."):
        fit = hvi.solve(prob, SOLVER, key=0)
    assert_exact(sample(fit), exact(sites(), ~bad))
    assert "site(s) 6." in hvi.check(0, fit).findings[0].cause
    with pytest.warns(hvi.NonFiniteWarning, match="10 site"):
        none = prob.replace(train_data=data.replace(xP=data.xP | {"ok": -np.ones(10)}))
        assert hvi.solve(none, SOLVER, key=0).info.reason == "non_finite"


def test_a_site_at_which_the_model_raises_is_named():
    def fussy(theta, x):
        if np.any((x["t"][:, 0] == np.float32(sites().xP["t"][7, 0])) & (theta["a"] != 1)):
            raise ArithmeticError("no solution")
        return theta["a"][:, None] + theta["c"][:, None] * x["t"]

    with pytest.raises(ArithmeticError, match=r"site\(s\) 7; at the first, with c=.*, a="):
        hvi.solve(problem(f=hvi.HostModel(fussy)), SOLVER, key=0)


def test_a_saved_fit_keeps_its_population_and_settings(tmp_path):
    approx = hvi.SiteEffectsApproximation(effects=["a"], sd_priors={"a": dist.HalfNormal(1.0)})
    fit = hvi.solve(problem(approx=approx, likelihood_weight=0.5), SOLVER, key=0)
    hvi.save(tmp_path / "fit.hvi", fit)
    hvi.julia.save_exchange(tmp_path / "fit.hvix", fit)
    with pytest.raises(ValueError, match="pass likelihood_weight="):
        hvi.julia.load_exchange(tmp_path / "fit.hvix", f=line)
    parts = {"f": line, "likelihood_weight": 0.5}
    loaded = hvi.load(tmp_path / "fit.hvi", f=line).probo
    for prob in (loaded, hvi.julia.load_exchange(tmp_path / "fit.hvix", **parts)):
        assert (prob.likelihood_weight, prob.approx.sd_priors["a"].scale) == (0.5, 1)
        assert_same(hierarchy.draws_of(sample(prob)), hierarchy.draws_of(sample(fit)))


@pytest.mark.slow
def test_ensembles_and_folds_use_messages():
    pooled = hvi.solve_ensemble(problem(), SOLVER, key=0, n_member=2).predict(0, n_sample_pred=4000)
    assert_exact(pooled, exact(sites()))
    folds = hvi.cross_validate(problem(), key=0, k=2)
    assert all(fit.probo.state.draws is not None for fit in folds.fits)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hvi.HybridPosteriorSolver(method="ep"), "method must be one of"),
        (lambda: problem(likelihood_weight=0), "positive number or"),
        (lambda: problem(approx=hvi.SiteEffectsApproximation(effects=["c"])), "Name site param"),
        (
            lambda: problem(approx=hvi.SiteEffectsApproximation(sd_priors={"a": dist.Normal()})),
            "allow a negative value",
        ),
        (lambda: hvi.sample_population(0, problem()), "not fitted yet"),
        (lambda: hvi.loo(0, problem()), "needs a posterior"),
        (
            lambda: hvi.solve(
                problem(approx=hvi.MeanHVIApproximation()),
                hvi.HybridPosteriorSolver(method="messages"),
                key=0,
            ),
            "needs approx=",
        ),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_site_that_is_improper_under_a_drawn_population_keeps_its_own_draw():
    rng, size = np.random.default_rng(0), 13
    root, (push, eps), least = rng.normal(size=(size, size)), rng.normal(size=(2, size)), 1e-3
    proper = root @ root.T + np.eye(size)
    factor = np.linalg.cholesky(proper)
    x, log_jacobian = internals.shaken(proper, push, eps, np.full(size, least))
    expected = np.linalg.solve(proper, push) + np.linalg.solve(factor.T, eps)
    np.testing.assert_allclose(x, expected, atol=1e-4)
    np.testing.assert_allclose(log_jacobian, -np.log(np.diag(factor)).sum(), rtol=1e-5)
    x, log_jacobian = internals.shaken(-proper, push, eps, np.full(size, least))
    np.testing.assert_allclose(x, eps, rtol=1e-6)
    assert log_jacobian == 0


def test_a_fit_by_gradients_gets_the_deep_default_network():
    prob = problem().replace(g=None, approx=None)
    assert len(hvi.solve(prob, GRADIENT, key=0, epochs=0).probo.g.weights) == 3
