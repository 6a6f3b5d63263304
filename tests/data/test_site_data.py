"""SiteData from arrays, and matching new data to a fit's schema."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from hvi._data import schema
from hvi._data.schema import covariate_moments, schema_of
from hvi._data.site_data import SiteData

XM = np.arange(12.0).reshape(6, 2)
Y = np.arange(24.0).reshape(6, 4)


def make(**changes):
    arguments = dict(xM=XM, xP={"t": Y + 1, "dose": np.arange(6.0), "day": Y[:1]}, y_o=Y, y_sd=0.5)
    return SiteData(**(arguments | changes))


def with_value(array, index, value):
    changed = array.copy()
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(xM=XM.T), "sites last"),
        (dict(y_o=Y.T), "sites last"),
        (dict(y_sd=Y.T + 1), "sites last"),
        (dict(xP={"t": Y[0]}), r"shared by all sites takes one row"),
        (dict(xM=with_value(XM, (4, 1), np.nan), covariates=["a", "b"]), r"'b' at site\(s\) 4"),
        (dict(xM=with_value(XM, (4, 1), np.inf), impute=True), "infinite"),
        (dict(y_sd=0.0), "must be positive"),
        (dict(y_sd=with_value(Y + 1, (2, 3), -1)), r"site\(s\) 2 \(first at position 3\)"),
        (dict(y_o=None, y_sd=-np.ones(6)), "not positive"),
        (dict(y_o=np.ones((6, 6)), y_sd=np.ones(6)), "one per site or one per observation"),
        (dict(y_sd=np.ones(5)), "does not fit"),
        (dict(y_unc=0.0), "not both"),
        (dict(y_o=[[1.0], [1.0, 2.0]]), "not a rectangular array"),
        (dict(y_o={"a": Y}, y_sd={"b": 1.0}), "the streams are 'a'"),
        (dict(site_ids=list("abcdea")), "repeats 'a'"),
        (dict(site_ids=[1, 2, 3, 4, 5, np.nan]), "NaN at position 5"),
        (dict(covariates=["a", "b"], categories={"soil": ["sand"]}), "soil=sand"),
        (dict(date_origins={"t": "last week"}), "ISO date"),
        (dict(date_origins={"date": "2000-01-01"}), "the drivers are"),
        (dict(y_o={"a": Y}, obs_labels=[1, 2]), "each of the 4 observations"),
    ],
)
def test_bad_arguments_name_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        make(**changes)


def test_sd_is_broadcast_and_only_checked_where_observed():
    np.testing.assert_allclose(make().y_unc, np.full((6, 4), np.log(0.25)))
    np.testing.assert_array_equal(make(y_sd=np.arange(1, 7)).y_sd[:, 3], np.arange(1, 7))
    np.testing.assert_array_equal(make(y_sd=np.arange(1, 5)).y_sd[5], np.arange(1, 5))
    data = make(y_o=with_value(Y, (0, 0), np.nan), y_sd=Y)
    assert data.y_sd[0, 0] == 0


def test_masked_and_nullable_values_become_nan():
    frame = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [0.5, 1.5]})
    data = SiteData(frame, {}, np.ma.masked_equal([[1, -1], [2, 3]], -1), impute=True)
    assert data.covariates == ("a", "b")
    np.testing.assert_array_equal(data.xM, [[1, 0.5], [np.nan, 1.5]])
    np.testing.assert_array_equal(data.y_o, [[1, np.nan], [2, 3]])


def test_data_cannot_be_changed():
    source = Y.copy()
    data = make(y_o=source)
    source[:] = 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(data)).y_o, Y)
    with pytest.raises(AttributeError, match="replace"):
        data.y_o = source
    with pytest.raises(ValueError, match="read-only"):
        data.subset([1, 2]).y_o[0] = 0


@pytest.mark.parametrize("indices", [[4, 1], slice(1, 5, 3), np.arange(6) % 2 == 0, -1, [2, 2]])
def test_subset_keeps_rows_together(indices):
    rows = np.atleast_1d(np.arange(6)[indices])
    part = make(site_ids=list("abcdef"), y_sd=Y + 1, obs_labels=Y).subset(indices)
    assert part.site_ids.tolist() == ["abcdef"[i] for i in rows]
    np.testing.assert_array_equal(part.xM, XM[rows])
    np.testing.assert_array_equal(part.xP["dose"], rows)
    np.testing.assert_array_equal(part.xP["day"], Y[:1])
    np.testing.assert_array_equal(part.obs_labels, Y[rows])
    np.testing.assert_allclose(part.y_unc, 2 * np.log(Y[rows] + 1))


@pytest.mark.parametrize("indices", [[6], [], ["a"], [True, False], [0.5]])
def test_subset_refuses_what_is_no_position(indices):
    with pytest.raises(ValueError, match="indices"):
        make().subset(indices)


def test_replace_drops_only_what_no_longer_applies():
    data = make(covariates=["a", "b"], date_origins={"t": "2000-01-01"})
    assert data.replace(y_o=Y[:, :2]).y_sd.tolist() == [[0.5, 0.5]] * 6
    assert data.replace(y_unc=1.0).y_sd is None
    assert data.replace(y_o=None).y_unc is None
    assert data.replace(xM=2 * XM).covariates == ("a", "b")
    assert data.replace(xM=pd.DataFrame(XM, columns=["b", "a"])).covariates == ("b", "a")
    assert data.replace(xM=None).covariates is None
    assert data.replace(xP={}).date_origins == {}
    assert data.replace(site_ids=list("abcdef")).date_origins == {"t": "2000-01-01"}


def test_built_and_matched_inside_jit():
    trained = schema_of(SiteData(XM, {"t": Y}, Y, covariates=["a", "b"]))

    @jax.jit
    def build(x, sd):
        data = SiteData(x, {"t": [x[0]], "u": sd}, x[:, 0], sd, covariates=["b", "a"])
        return trained.match(data).subset([5, 0])

    built = build(jnp.asarray(XM, jnp.float32), jnp.float32(2))
    np.testing.assert_array_equal(built.xM, XM[[5, 0], ::-1])
    np.testing.assert_array_equal(built.xP["t"], XM[:1])
    np.testing.assert_allclose(built.y_unc, np.full((2, 1), np.log(4)), rtol=1e-6)
    assert built.site_ids.tolist() == [5, 0]


def table(soil, date="2020-01-01", covariates=("soil", "clay"), **options):
    frame = pd.DataFrame({"id": range(len(soil)), "soil": soil, "clay": 7.0, "date": date})
    return SiteData.from_tables(
        frame, site="id", covariates=covariates, drivers="date", observed=None, **options
    )


def test_match_aligns_names_levels_and_dates():
    trained = schema_of(table(["loam", "peat", "sand"], date_origin="2019-12-31"))
    new = table(["sand", None], "2020-01-03", ["clay", "soil"], impute=True)
    matched = trained.match(new)
    np.testing.assert_array_equal(matched.xM, [[0, 0, 1, 7], [np.nan] * 3 + [7]])
    np.testing.assert_array_equal(matched.xP["date"], [[3], [3]])
    unknown = trained.match(table([None], impute=True))
    np.testing.assert_array_equal(unknown.xM, [[np.nan] * 3 + [7]])


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (lambda: table(["silt"]), "level.*'silt'"),
        (lambda: table([1, 2]), "categorical="),
        (lambda: table(["sand"], covariates=["soil"]), "lack the covariate.*'clay'"),
        (lambda: table(["sand"]).replace(xP={}), "lack the driver.*'date'"),
        (lambda: table(["sand"]).replace(xP={"date": [1.0]}), "same axes"),
        (lambda: SiteData(np.ones((1, 2)), {"date": [[1.0]]}), "network takes 3"),
    ],
)
def test_match_refuses_other_layouts(new, message):
    with pytest.raises(ValueError, match=message):
        schema_of(table(["loam", "sand"])).match(new())


def test_match_refuses_dates_for_numbers():
    trained = schema_of(table(["sand"]).replace(date_origins=None))
    with pytest.raises(ValueError, match="holds dates"):
        trained.match(table(["sand"]))


def test_moments_survive_offsets_constants_and_blocks(monkeypatch):
    monkeypatch.setattr(schema, "_SITES_PER_READ", 300)
    x = np.random.default_rng(0).normal(size=(1000, 4))
    x[:, 1] += 1e9
    x[:, 2] = 0.1
    x[:400, 3] = np.nan
    mean, sd = covariate_moments(SiteData(x, {}, impute=True))
    np.testing.assert_allclose(mean, np.nanmean(x, axis=0))
    np.testing.assert_allclose(sd, with_value(np.nanstd(x, axis=0), 2, 1), rtol=1e-6)
