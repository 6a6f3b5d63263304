import dataclasses

import numpy as np
import pytest
import xarray as xr
from support import toys
from support.analysis_models import line_data
from support.common import as_fitted

import hvi


@pytest.fixture(scope="module")
def pred(decay_fit):
    return hvi.predict_hvi(0, decay_fit.probo, noise=True)


def test_the_groups_hold_the_draws_and_the_data(pred, decay_fit):
    data = decay_fit.probo.train_data
    tree = hvi.to_datatree(pred, data.subset(np.arange(12)[::-1]), n_chain=2)
    assert tree["posterior/k"].dims == ("chain", "draw", "site")
    np.testing.assert_array_equal(tree["posterior/k"][1], pred.theta_M.sel(par="k").data[100:])
    np.testing.assert_array_equal(tree["predictions/total"][0], pred.y["total"].data[:100])
    replicated = tree["posterior_predictive/flux"]
    np.testing.assert_array_equal(replicated[0], pred.y_rep["flux"].data[:100])
    np.testing.assert_array_equal(tree["observed_data/pool"], data.y_o["pool"])
    np.testing.assert_array_equal(tree["observed_data/pool_obs"], data.obs_labels["pool"])
    np.testing.assert_array_equal(tree["constant_data/xM"].sel(covariate="clay"), data.xM[:, 0])


def test_arviz_reads_the_file(pred, decay_fit, tmp_path):
    arviz = pytest.importorskip("arviz_stats")
    hvi.to_netcdf(tmp_path / "draws.nc", pred, decay_fit.probo.train_data, n_chain=4)
    with xr.open_datatree(tmp_path / "draws.nc") as tree:
        xr.testing.assert_equal(tree, hvi.to_datatree(pred, decay_fit.probo.train_data, n_chain=4))
        table = arviz.summary(tree, var_names=["share", "rho"], round_to="none")
    np.testing.assert_allclose(table["mean"], pred.theta_P.mean(), rtol=1e-5)
    assert (table["r_hat"] < 1.1).all()


def test_awkward_names_reach_the_file(tmp_path):
    names = ["a/b", "a_b", "site", "$x$ ", "θ"]
    labels = {"obs_label": (("site", "obs"), np.array([["x", None]] * 3, object))}
    y = hvi.LabelledArray(np.ones((4, 3, 2)), ("draw", "site", "obs"), None, labels)
    theta_P = hvi.LabelledArray(np.arange(20.0).reshape(4, 5), ("draw", "par"), {"par": names})
    theta_M = hvi.LabelledArray(np.ones((4, 3, 1)), ("draw", "site", "par"), {"par": ["draw"]})
    hvi.to_netcdf(tmp_path / "odd.nc", hvi.Prediction(theta_P, theta_M, {"CO2/m2": y, "chain": y}))
    with xr.open_datatree(tmp_path / "odd.nc") as tree:
        found = {a.attrs["long_name"]: a.values.flat[0] for a in tree["posterior"].dataset.values()}
        assert found == dict(zip(names, range(5), strict=True)) | {"draw": 1}
        assert set(tree["predictions"].data_vars) == {"CO2_m2", "chain_"}


def test_chains_and_members_keep_their_labels(line_fit):
    plain = hvi.predict_hvi(0, line_fit.probo, noise=True, n_sample_pred=400)
    chain = np.arange(400) // 100
    extra = {"chain": (("draw",), chain), "member": (("draw",), np.arange(400) % 3)}
    arrays = {
        name: hvi.LabelledArray(a.data, a.dims, a.coords, extra)
        for name, a in vars(plain).items()
        if isinstance(a, hvi.LabelledArray)
    }
    each = np.arange(400).reshape(4, 100)
    info = hvi.HMCInfo(**dict.fromkeys((f.name for f in dataclasses.fields(hvi.HMCInfo)), each))
    tree = hvi.to_datatree(hvi.HMCResult(**arrays, info=info), line_data())
    assert tree["posterior/a"].shape == (4, 100, 60)
    assert tree["observed_data/y"].dims == ("site", "obs")
    np.testing.assert_array_equal(tree["posterior/member"], each % 3)
    np.testing.assert_array_equal(tree["sample_stats/n_steps"], each)


def test_what_cannot_be_exported(pred, line_fit):
    assert list(hvi.to_datatree(dataclasses.replace(pred, y=None, y_rep=None))) == ["posterior"]
    with pytest.raises(ValueError, match="3 equal chains"):
        hvi.to_datatree(pred, n_chain=3)
    with pytest.raises(ValueError, match="no draws"):
        hvi.to_datatree(hvi.predict_point_hvi(line_fit.probo))


def test_each_member_is_one_chain():
    probs = [as_fitted(toys.problem(), seed, sd=1) for seed in range(3)]
    ensemble = hvi.Ensemble(tuple(hvi.Fit(p, np.zeros(0), None) for p in probs), (0, 2, 3), {})
    pooled = ensemble.predict(0, n_sample_pred=60)
    for n_chain in (None, 3):
        posterior = hvi.to_datatree(pooled, n_chain=n_chain)["posterior"]
        assert posterior["chain"].values.tolist() == [0, 2, 3]
        np.testing.assert_array_equal(posterior["c"], pooled.theta_P.data.reshape(20, 3).T)
    with pytest.warns(UserWarning, match="2 of the 59 draws are left out"):
        uneven = hvi.to_datatree(ensemble.predict(0, n_sample_pred=59))
    np.testing.assert_array_equal(uneven["posterior/c"], posterior["c"][:, :19])
    np.testing.assert_array_equal(uneven["predictions/y"][1], pooled.y.data[1:57:3])
    with pytest.warns(UserWarning, match="3 chains or members"):
        assert hvi.to_datatree(pooled, n_chain=2)["posterior/c"].shape == (2, 30)


def test_selected_draws_stay_in_their_chains():
    extra = {"chain": (("draw",), np.arange(12) // 4)}
    theta_P = hvi.LabelledArray(np.arange(12.0)[:, None], ("draw", "par"), {"par": ["c"]}, extra)
    theta_M = hvi.LabelledArray(np.ones((12, 2, 1)), ("draw", "site", "par"), {"par": ["a"]}, extra)
    thinned = hvi.Prediction(*(a.isel(draw=[0, 1, 2, 3, 8, 10]) for a in (theta_P, theta_M)))
    with pytest.warns(UserWarning, match="2 of the 6 draws"):
        assert hvi.to_datatree(thinned)["posterior/c"].values.tolist() == [[0, 1], [8, 10]]
