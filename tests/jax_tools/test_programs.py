"""Compiled code goes with its problem, and a process never holds more than a bounded amount.

XLA crashes a process that holds a few hundred large programs, as fifty fits can make.
"""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax.extend.backend
import numpy as np
import pytest
from support.analysis_models import line_problem
from support.common import quietly

import hvi
from hvi._jax import programs as module
from hvi._jax.programs import Programs

MOST = 6


def n_compiled():
    gc.collect()
    return len(jax.extend.backend.get_backend("cpu").live_executables())


def shifted(by, x):
    return x + by


@pytest.fixture
def few(monkeypatch):
    """A low bound, which the other tests' problems do not count towards."""
    monkeypatch.setattr(module, "MOST_PROGRAMS", MOST)
    monkeypatch.setattr(module, "_living", weakref.WeakSet())


@pytest.mark.parametrize("approx", [hvi.SiteEffectsApproximation(), hvi.MeanHVIApproximation()])
def test_a_study_that_is_over_leaves_no_program(approx, monkeypatch):
    monkeypatch.setattr(module, "_living", weakref.WeakSet())  # so that no others are dropped

    def study():
        prob = line_problem.afresh(approx=approx)
        fit = quietly(hvi.solve, prob, hvi.HybridPosteriorSolver(), key=0, epochs=2)
        hvi.predict_hvi(0, fit, noise=True, n_sample_pred=4)
        hvi.sample_posterior(0, fit, n_sample_pred=4)
        return n_compiled()

    study()  # JAX keeps the programs of its own operations
    before = n_compiled()
    during = study()
    assert during > before
    assert n_compiled() == before


def test_programs_stay_while_any_problem_can_use_them(compilations):
    prob = line_problem.afresh()
    hvi.predict_point_hvi(prob)
    changed = hvi.HybridProblem(prob, n_batch=3)
    del prob
    gc.collect()
    with compilations() as seen:
        hvi.predict_point_hvi(changed)
    assert not seen


@pytest.mark.usefixtures("few")
def test_problems_that_are_kept_share_one_bound():
    before = n_compiled()
    kept = [Programs() for _ in range(3 * MOST)]
    for by, programs in enumerate(kept):
        programs.jit(shifted, by)(np.float32(1))
    assert n_compiled() - before == MOST
    assert kept[0].jit(shifted, 0)(np.float32(1)) == 1


@pytest.mark.usefixtures("few")
def test_each_shape_counts_towards_the_bound():
    before = n_compiled()
    programs = Programs()
    for size in range(1, 3 * MOST):
        programs.jit(shifted, 1)(np.zeros(size, np.float32))
    assert 0 < n_compiled() - before <= MOST


@pytest.mark.usefixtures("few")
def test_a_program_in_use_outlasts_newer_ones():
    in_use = Programs()
    first = in_use.jit(shifted, 0)
    others = [Programs() for _ in range(3 * MOST)]
    for programs in others:
        programs.jit(shifted, 0)
        assert in_use.jit(shifted, 0) is first


@pytest.mark.usefixtures("few")
def test_threads_may_drop_each_others_programs():
    def work(by):
        programs = Programs()
        return [programs.get(k % 20, lambda k=k: by + k % 20) for k in range(2000)]

    with ThreadPoolExecutor(4) as pool:
        for by, found in enumerate(pool.map(work, range(8))):
            assert found == [by + k % 20 for k in range(2000)]
