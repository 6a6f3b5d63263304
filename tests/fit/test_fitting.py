"""The loop of a fit: batches, skipped steps, interrupts, callbacks and stopping."""

import functools
import signal
import threading
import warnings

import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from scipy import stats
from support import internals, toys
from support.common import (
    as_fitted,
    values,
)
from support.toys import CONSTANT, assert_close, assert_same, assert_same_fit, problem, solve

import hvi

pytestmark = pytest.mark.usefixtures("strict")


def stop_at(step, action=lambda: True):
    def callback(state):
        return action() if state.step == step else None

    callback.every = 1
    return callback


def test_every_site_is_used_once_an_epoch_and_counts_n_over_b():
    batches = []

    def spy(theta, x):
        batches.append(np.unique(x["number"]).astype(int))
        return toys.lines(theta, x)

    def no_slope(theta, x, y_bar):
        return dict.fromkeys("abc", np.zeros(len(y_bar)))

    data = toys.sites(103)
    data = data.replace(xP=data.xP | {"number": np.arange(103)})
    prob = problem(f=hvi.HostModel(spy, no_slope), train_data=data, n_batch=20)
    batches.clear()
    fit = solve(prob, hvi.HybridPointSolver(optax.sgd(0.0), omit_priors=True), epochs=3)
    assert fit.info.steps == len(fit.losses) == len(batches) == 3 * 6
    assert {len(batch) for batch in batches} == {17, 18}
    epochs = [np.concatenate(batches[k : k + 6]).tolist() for k in (0, 6, 12)]
    assert all(sorted(epoch) == list(range(103)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in (*epochs, range(103))}) == 4
    each = -stats.norm(toys.centre(prob)[1], toys.SD).logpdf(data.y_o).sum(axis=1)
    each -= 2.5 * np.log(2 * np.pi)
    assert_close(fit.losses, np.array([103 * each[batch].mean() for batch in batches]))


def test_info_and_the_fitted_problem():
    prob = problem()
    before = jax.tree.map(np.copy, values(prob))
    with pytest.warns(hvi.ConvergenceWarning, match="after 12 steps"):
        fit = hvi.solve(prob, toys.SOLVER, key=0, epochs=4)
    info = fit.info
    assert (info.reason, info.steps, info.epochs, info.skipped_steps) == ("epochs", 12, 4, 0)
    assert info.devices == {"M": "cpu:0", "P": "cpu:0"}
    assert info.compile_seconds > 0 and info.run_seconds > 0
    assert fit.theta_P == {"c": pytest.approx(fit.probo.state.q["mu_P"][0])} != prob.theta_P
    assert_same(values(prob), before)


def test_the_key_alone_decides_the_fit():
    fit = solve(problem(), key=5)
    assert_same_fit(fit, solve(problem(), key=jax.random.key(5)))
    assert_same_fit(fit, solve(problem(), key=jax.random.PRNGKey(5), callback=stop_at(-1)))
    assert not np.array_equal(fit.losses, solve(problem(), key=6).losses)


def test_same_shaped_data_compile_nothing(compilations):
    first = problem(priors=problem().priors | {"c": dist.Gamma(2.0, 3.0)})

    def run(seed):
        prob = first.replace(train_data=toys.sites(seed=seed), init_key=seed)
        solver = hvi.HybridPosteriorSolver(alg=CONSTANT.alg, n_MC=2)
        fit = solve(prob, solver, key=seed, epochs=2 + seed, callback=hvi.callback_loss(2))
        hvi.predict_hvi(seed, fit.probo)
        hvi.predict_hvi(seed, fit.probo.replace(n_batch=5), toys.sites(seed=seed + 1))

    run(0)
    with compilations() as seen:
        run(3)
    assert not seen


def test_what_a_callback_sees():
    states = []
    fit = solve(problem(), CONSTANT, callback=states.append)
    assert [(s.step, s.epoch) for s in states] == [(3, 1), (6, 2), (9, 3), (12, 4)]
    assert [s.loss for s in states] == fit.losses[2::3].tolist()
    assert_same(values(states[1].probo), values(solve(problem(), CONSTANT, epochs=2).probo))


def test_a_callback_stops_the_fit():
    fit = solve(problem(), epochs=None, callback=stop_at(7))
    assert (fit.info.reason, fit.info.steps, fit.info.epochs) == ("callback", 7, 2)


def test_callback_loss_and_the_progress_bar(capsys):
    fit = solve(problem(), callback=hvi.callback_loss(5))
    printed = capsys.readouterr()
    assert printed.out.splitlines() == [
        f"step 5, epoch 1: loss {fit.losses[4]:.6g}",
        f"step 10, epoch 3: loss {fit.losses[9]:.6g}",
    ]
    assert printed.err == ""  # "auto", and not a terminal
    solve(problem(), progress=True)
    assert "12/12" in capsys.readouterr().err


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "action", [press_ctrl_c, raise_interrupt, lambda: press_ctrl_c() or press_ctrl_c()]
)
def test_ctrl_c_returns_the_fit_so_far(usual_sigint, action):
    fit = solve(problem(), callback=stop_at(7, action))
    assert (fit.info.reason, fit.info.steps) == ("interrupted", 7)
    assert_same_fit(fit, solve(problem(), callback=stop_at(7)))


def test_ctrl_c_in_the_middle_of_compiled_steps(usual_sigint):
    solve(problem(), CONSTANT)
    timer = threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])

    def start_timer(state):
        if timer.ident is None:
            timer.start()

    start_timer.every = 5000
    fit = solve(problem(), CONSTANT, epochs=10**7, callback=start_timer)
    assert fit.info.reason == "interrupted"
    stop = stop_at(fit.info.steps)
    stop.every = fit.info.steps
    assert_same_fit(fit, solve(problem(), CONSTANT, epochs=10**7, callback=stop))


def test_ctrl_c_just_after_the_last_step_loses_nothing(usual_sigint):
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda *_: press_ctrl_c()
        assert hvi.solve(problem(), toys.SOLVER, key=0, epochs=4).info.steps == 12


def test_a_fit_runs_on_another_thread():
    found = []

    def work():
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            found.append(solve(problem()))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert_same_fit(found[0], solve(problem()))


def with_bad_sites(bad):
    data = toys.sites()
    return data.replace(xP=data.xP | {"bad": np.isin(np.arange(12), bad).astype(float)})


@functools.cache
def breakable():
    approx = hvi.MeanVarSepHVIApproximation()
    return problem(f=toys.broken_line, train_data=with_bad_sites([]), approx=approx)


def broken(bad):
    return breakable().replace(train_data=with_bad_sites(bad))


def test_a_step_that_is_not_finite_changes_nothing_and_is_counted():
    states, prob = [], broken([5])

    def keep(state):
        states.append(values(state.probo))

    keep.every = 1
    with pytest.warns(
        hvi.NonFiniteWarning, match=r"4 of 12 steps.* 1 site\(s\), 's0-5', in .*'b';"
    ):
        fit = solve(prob, callback=keep)
    skipped = np.flatnonzero(np.isnan(fit.losses))
    assert fit.info.skipped_steps == 4 and (skipped // 3).tolist() == [0, 1, 2, 3]
    for k in skipped:
        assert_same(states[k], [values(prob), *states][k])
    assert np.isfinite(np.delete(fit.losses, skipped)).all()


@pytest.mark.parametrize("bad", [[5], range(12)])
def test_steps_that_keep_failing_stop_the_fit(bad):
    with pytest.warns(hvi.NonFiniteWarning, match="last good state"):
        fit = solve(broken(bad), epochs=None)
    assert fit.info.reason == "non_finite" and not fit.info.converged
    assert f"{len(bad)} site(s)" in fit.info.message and "'s0-5'" in fit.info.message
    assert "parameter(s) 'b';" in fit.info.message
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(values(fit.probo)))


def test_patience_returns_the_best_state():
    held_out = toys.sites(seed=1)
    prob = problem(test_data=held_out.replace(y_o=held_out.y_o - 0.5))
    states = []
    solver = hvi.HybridPointSolver()
    fit = solve(prob, solver, epochs=None, patience=5, callback=states.append)
    scores = [toys.point_loss(s.probo, prob.test_data).nLy for s in states]
    assert fit.info.reason == "patience"
    assert 0 < np.argmin(scores) == len(states) - 6
    assert_same(values(fit.probo), values(states[-6].probo))


def exact_posterior(data):
    """The mean and covariance of (c, a, b) when all sites share a and b."""
    t = data.xP["t"].ravel()
    X = np.column_stack([t**2, np.ones_like(t), t])
    loc, scale = np.array(list(toys.PRIORS.values())).T
    covariance = np.linalg.inv(X.T @ X / toys.SD**2 + np.diag(scale**-2))
    return covariance @ (X.T @ data.y_o.ravel() / toys.SD**2 + loc / scale**2), covariance


def test_one_site_without_covariates_in_float64_from_a_point_fit(x64):
    data = toys.sites(1, xM=None, covariates=None)
    mean, covariance = exact_posterior(data)
    point = solve(problem(train_data=data, dtype="float64"), hvi.HybridPointSolver(), epochs=None)
    at = hvi.predict_point_hvi(point.probo)
    assert point.info.reason == "converged" and at.y.dtype == point.losses.dtype == np.float64
    assert_close(np.append(at.theta_P, at.theta_M), mean, atol=2e-3)
    with pytest.warns(UserWarning, match="point fit"):
        hvi.sample_posterior(0, point.probo, n_sample_pred=4000)
    fit = solve(point.probo, hvi.HybridPosteriorSolver(), epochs=None)
    found = hvi.sample_posterior(0, fit.probo, n_sample_pred=4000)
    draws = np.column_stack([found.theta_P, found.theta_M.isel(site=0)])
    assert_close(draws.mean(axis=0), mean, atol=0.1 * np.sqrt(np.diag(covariance)).max())
    assert_close(np.cov(draws.T), covariance, rtol=0.12, atol=0.01)


def test_float32_stays_float32_in_64_bit_mode(x64):
    fit = solve(problem(theta_P={}, theta_fix={"c": 0.8}))
    found = hvi.predict_hvi(0, fit.probo, noise=True)
    arrays = jax.tree.leaves((fit.losses, values(fit.probo), found))
    assert {a.dtype.name for a in arrays} == {"float32"}
    assert found.theta_P.shape == (200, 0) and fit.theta_P == {}


def test_julias_objective_resets_the_coupling():
    solver = hvi.HybridPosteriorSolver(n_MC=2, objective="julia")
    with pytest.warns(UserWarning, match="reset to zero"):
        fit = solve(as_fitted(problem()), solver)
    assert not fit.probo.state.q["coupling"].any()


@pytest.mark.parametrize("gdevs", [None, hvi.GDevs(hvi.identity, hvi.cpu_device(1))])
def test_long_records_are_gathered_step_by_step_with_the_same_result(gdevs, monkeypatch):
    def losses():
        solver = hvi.HybridPosteriorSolver(n_MC=2)
        with pytest.warns(hvi.ConvergenceWarning):
            return hvi.solve(toys.problem(), solver, key=0, epochs=4, gdevs=gdevs).losses

    usual = losses()
    internals.patch(monkeypatch, "FEW_STEPS", 10_000)
    np.testing.assert_allclose(losses(), usual, rtol=1e-5)
