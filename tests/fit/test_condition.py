"""Fitting new sites to their own observations, against the closed form."""

import signal

import numpy as np
import pytest
from support import internals, toys
from support.common import (
    as_fitted,
    values,
)
from support.toys import SD, assert_close, assert_same

import hvi

pytestmark = pytest.mark.usefixtures("strict")
EFFECTS = as_fitted(toys.problem(approx=hvi.SiteEffectsApproximation()))
NEW = toys.sites(seed=1)


def test_condition_gives_the_conjugate_posterior_and_moves_nothing_shared():
    new = hvi.condition(0, EFFECTS, NEW)
    assert_same(values(new)[:2], values(EFFECTS)[:2])
    assert_same(new.site_ids, NEW.site_ids)
    q, rows = new.state.q, new.state.rows
    precision = np.linalg.inv(np.asarray(hvi.site_effects_covariance(new)))
    for i, prior_mean in enumerate(toys.network_means(EFFECTS, NEW.xM)):
        t = NEW.xP["t"][i]
        X = np.column_stack([np.ones(5), t]) / SD
        S = np.linalg.inv(precision + X.T @ X)
        mean = S @ (precision @ prior_mean + X.T @ (NEW.y_o[i] - q["mu_P"] * t**2) / SD)
        L, sd = toys.factor(rows["log_var"][i], rows["rho"][i]), np.sqrt(np.diag(S))
        assert_close((rows["mean"][i] - mean) / sd, 0, atol=0.02)
        assert_close(L @ L.T / np.outer(sd, sd), S / np.outer(sd, sd), atol=0.12)
        assert_close(rows["coupling"][i, :, 0], -S @ X.T @ t**2 / SD, atol=0.2)


def test_condition_says_that_ctrl_c_cut_it_short(usual_sigint, monkeypatch):
    internals.patch(monkeypatch, "reviews_act", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.warns(hvi.ConvergenceWarning, match="Ctrl-C"):
        assert_same(hvi.condition(0, EFFECTS, NEW).site_ids, NEW.site_ids)


def test_condition_takes_no_gradient_steps():
    with pytest.raises(ValueError, match='Leave out method="gradient"'):
        hvi.condition(0, EFFECTS, NEW, method="gradient")
