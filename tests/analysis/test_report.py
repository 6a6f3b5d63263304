"""The report: what it holds, and that users' text stays text."""

import re
from html.parser import HTMLParser

import numpy as np
import numpyro.distributions as dist
import pytest
from support import hierarchy
from support.common import quietly

import hvi

pyplot = pytest.importorskip("matplotlib.pyplot")
HOSTILE = '<script>alert("$x^$")</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += f" {data}"


def test_it_holds_each_section_and_needs_no_network(tmp_path):
    fit = hierarchy.fit()
    figures = pyplot.get_fignums()
    page = Page(hvi.report(0, fit, tmp_path / "report.html"))
    assert "left out" not in page.text
    assert "def line(theta, x)" in page.text and hvi.__version__ in page.text
    assert f"{hvi.parameter_table(0, fit).loc['c', 'median']:.4g}" in page.text
    assert f"{hvi.score(0, fit, n_sample_pred=200).crps:.4g}" in page.text
    assert sum(address.startswith("data:image/png") for address in page.addresses) == 5
    assert all(re.match("#|data:", address) for address in page.addresses)
    assert pyplot.get_fignums() == figures


@pytest.mark.slow
def test_names_stay_text(tmp_path):
    plain = hierarchy.sites()
    data = hvi.SiteData(
        plain.xM,
        {HOSTILE: plain.xP["t"]},
        {HOSTILE: plain.y_o},
        y_sd=0.5,
        covariates=[HOSTILE],
        site_ids=[f"{HOSTILE}{k}" for k in range(plain.n_site)],
    )
    prob = hvi.HybridProblem(
        f=lambda theta, x: {HOSTILE: theta["<b>a"] - x[HOSTILE]},
        train_data=data,
        test_data=data.subset([0, 1]).replace(site_ids=["<i>", "&"]),
        theta_M={"<b>a": 0.0},
        priors={"<b>a": dist.Normal(0.0, 2.0)},
    )
    page = Page(hvi.report(0, hvi.solve(prob, hierarchy.SOLVER, key=0), tmp_path / "report.html"))
    assert not page.tags & {"script", "b", "i"}
    assert HOSTILE in page.text and "<b>a" in page.text and "left out" not in page.text


@pytest.mark.slow
def test_a_point_fit_says_what_it_lacks_and_a_pooled_one_lacks_nothing(tmp_path):
    point = quietly(hvi.solve, hierarchy.problem(approx=None), hvi.HybridPointSolver(), key=0)
    text = Page(hvi.report(0, point, tmp_path / "point.html")).text
    assert "left out" in text and "HybridPosteriorSolver" in text and "rmse" in text
    assert "Global parameters" in text and f"{float(point.probo.theta_P['c']):.4g}" in text
    pooled = hierarchy.problem(theta_M={}, theta_P={"a": 0.0, "c": 0.0})
    text = Page(
        hvi.report(0, hvi.solve(pooled, hierarchy.SOLVER, key=0), tmp_path / "one.html")
    ).text
    assert "No covariate predicts" in text and "left out" not in text


@pytest.mark.slow
def test_it_states_the_whole_model(tmp_path):
    def decay(theta, state, x):
        return {"soil": state["soil"] * (1 - theta["rate"]) + x["litter"]}, state["soil"].sum()

    def depleted(state, theta):
        return {"soil": theta["full"] * state["soil"]}

    def heavy_tails(y_pred, y_unc, theta):
        return dist.StudentT(4.0, y_pred, 0.5)

    spin_up = hvi.SteadyState("soil", 1, depleted)
    prob = hvi.HybridProblem(
        f=hvi.StepModel(decay, lambda theta, x: {"soil": np.zeros(2)}, spin_up=spin_up),
        train_data=hvi.SiteData(None, {"litter": np.ones((1, 5))}, np.full((1, 5), 12.0)),
        theta_M={"rate": np.array([0.1, 0.3]), "full": 0.9},
        priors={"rate": dist.Beta(np.array([2.0, 6.0]), 20.0), "full": dist.Uniform(0.5, 1.25)},
        py=hvi.Likelihood(heavy_tails),
    )
    text = Page(
        hvi.report(0, quietly(hvi.solve, prob, hierarchy.SOLVER, key=0), tmp_path / "r.html")
    ).text
    assert "Uniform(low=0.5, high=1.25)" in text and "Beta(concentration1=[2, 6]" in text
    assert "def depleted" in text and "dist.StudentT(4.0, y_pred, 0.5)" in text


def test_it_refuses_before_any_work_and_replaces_no_other_kind_of_file(tmp_path):
    np.save(tmp_path / "data.npy", np.ones(2))
    with pytest.raises(ValueError, match=r"end its name with \.html"):
        hvi.report(0, hierarchy.fit(), tmp_path / "data.npy")
    with pytest.raises(ValueError, match="Solve the problem first"):
        hvi.report(0, hierarchy.problem(), tmp_path / "report.html")
    with pytest.raises(FileNotFoundError, match="Create the folder"):
        hvi.report(0, hierarchy.fit(), tmp_path / "absent" / "report.html")
    assert [path.name for path in tmp_path.iterdir()] == ["data.npy"]
