from pathlib import Path

import pytest
from analysis_models import decay, line_problem

import hvi


@pytest.fixture(scope="session")
def line_fit():
    prob = line_problem(approx=hvi.SiteEffectsApproximation())
    return hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)


@pytest.fixture(scope="session")
def format_1():
    """A fit of `decay_problem` in format 1. It is never written again."""
    return Path(__file__).parents[1] / "released" / "files" / "format_1.hvi"


@pytest.fixture(scope="session")
def decay_fit(format_1):
    return hvi.load(format_1, f=decay)
