"""A cross-validation that ends early keeps its finished folds."""

import signal

import numpy as np
import pytest
from support import toys

import hvi

pytestmark = pytest.mark.filterwarnings("ignore:The fit has not converged")
FOLDS = np.arange(toys.N_SITE) % 3


def validated(action=lambda: None, at=0):
    """Three folds of two epochs, with an `action` after that many epochs in all."""
    seen = []

    def callback(state):
        seen.append(state.step)
        if len(seen) == at:
            action()

    options = {"key": 0, "folds": FOLDS, "epochs": 2, "n_sample_pred": 10, "callback": callback}
    return hvi.cross_validate(toys.problem(), toys.SOLVER, **options)


def press(times=1):
    for _ in range(times):
        signal.raise_signal(signal.SIGINT)


def assert_two_folds(found):
    whole, kept = validated(), FOLDS < 2
    assert found.unfinished == (2,) and whole.unfinished == () and len(found.fits) == 2
    np.testing.assert_array_equal(found.fold, FOLDS[kept])
    np.testing.assert_array_equal(found.prediction.y, whole.prediction.y.data[:, kept])
    np.testing.assert_array_equal(found.prediction.y.coords["site"], toys.sites().site_ids[kept])
    assert found.pooled["y"].n == 8 * toys.N_OBS and "interrupted" in repr(found)
    assert found.pooled["y"].crps == pytest.approx(np.mean([s["y"].crps for s in whole.folds[:2]]))


@pytest.mark.parametrize(("times", "at"), [(1, 5), (2, 5), (1, 4)])  # 4 is a fit's last step
def test_ctrl_c_keeps_the_finished_folds(usual_sigint, times, at):
    with pytest.warns(hvi.ConvergenceWarning, match="interrupted before the end of fold 2"):
        found = validated(lambda: press(times), at)
    assert_two_folds(found)


def test_ctrl_c_in_the_first_fold_interrupts(usual_sigint):
    with pytest.raises(KeyboardInterrupt):
        validated(press, 1)


def test_an_error_carries_the_finished_folds():
    with pytest.raises(ZeroDivisionError, match="fold 2") as raised:
        validated(lambda: 1 / 0, 5)
    assert_two_folds(raised.value.finished)
