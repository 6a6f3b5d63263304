"""Sites that lie far outside the population."""

import numpy as np
import pytest
from support import hierarchy, internals

import hvi


def named(estimates, variances):
    z = internals.robust_scores(estimates, variances)
    return np.flatnonzero(np.abs(z) > internals.furthest_by_chance(len(z), 1)).tolist()


def moved(data, by):
    return data.replace(y_o=data.y_o + np.asarray(by)[:, None])


def test_the_scores_of_a_normal_population_are_standard():
    rng = np.random.default_rng(0)
    variances = rng.lognormal(0, 2, 20_000)
    z = internals.robust_scores(5 + rng.normal(0, np.sqrt(0.5 + variances)), variances)
    for part in (variances < 0.1, variances > 10):
        assert z[part].std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("n_site", "degrees", "n_study"),
    [
        (6, 1e6, 300),
        (12, 1e6, 300),
        (200_000, 1e6, 3),
        (12, 5, 300),
        (200, 10, 300),
        (200_000, 10, 3),
    ],
)
def test_ordinary_sites_are_not_named(n_site, degrees, n_study):
    studies = np.random.default_rng(0).standard_t(degrees, (n_study, n_site))
    assert np.mean([bool(named(one, np.full(n_site, 0.01))) for one in studies]) <= 0.01


@pytest.mark.parametrize(("n_site", "n_outlier"), [(12, 1), (40, 6), (200_000, 1)])
def test_outliers_do_not_hide_each_other(n_site, n_outlier):
    estimates = np.random.default_rng(0).normal(size=n_site)
    estimates[:n_outlier] = 25
    assert named(estimates, np.full(n_site, 0.01)) == list(range(n_outlier))


def test_a_site_is_not_named_for_its_own_uncertainty():
    estimates = np.append(np.random.default_rng(0).normal(size=39), 25)
    assert not named(estimates, np.append(np.full(39, 0.01), 200))


def test_solve_and_check_name_the_same_site():
    data = moved(hierarchy.sites(30), 20 * (np.arange(30) == 7))
    with pytest.warns(hvi.DataWarning, match=r"site\(s\) 7 lie far outside.* in 'a'") as said:
        fit = hvi.solve(hierarchy.problem(train_data=data), hierarchy.SOLVER, key=0)
    (finding,) = hvi.check(0, fit).findings
    assert finding.name == "outlier"
    assert [str(one.message) for one in said] == [f"{finding.cause} {finding.remedy}"]


@pytest.mark.filterwarnings("error::hvi.DataWarning")
def test_a_site_is_judged_against_its_own_group():
    labels = np.repeat(list("abcdefgh"), 5)
    of_group = np.repeat([20, 0, 1, -1, 0, 2, -2, 0], 5)
    data = hierarchy.sites(40, sd=0.3).replace(groups={"region": labels})
    approx = hvi.SiteEffectsApproximation(groups=[hvi.Group("region")])
    prob = hierarchy.problem(train_data=moved(data, of_group), approx=approx)
    hvi.solve(prob, hierarchy.SOLVER, key=0)
    stray = moved(data, of_group + 20 * (np.arange(40) == 12))
    with pytest.warns(hvi.DataWarning, match=r"site\(s\) 12 lie far"):
        hvi.solve(prob.replace(train_data=stray), hierarchy.SOLVER, key=0)
