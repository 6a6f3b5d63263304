"""What is saved comes back, and predicts and fits as before."""

import datetime
import inspect
import json
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms as nt
from round_trips import edited, moved, reloaded, values
from support import internals
from support.analysis_models import decay, decay_data, decay_problem, line, line_data, line_problem
from support.common import (
    assert_identical,
    fixed,
    structure,
    with_state,
)

import hvi


def test_the_format_1_file_predicts_what_it_always_did(format_1, decay_fit):
    expected, prob = json.loads(format_1.with_suffix(".json").read_text()), decay_fit.probo
    assert decay_fit.theta_P == pytest.approx(expected["theta_P"], rel=1e-6)
    assert decay_fit.losses[-1] == pytest.approx(expected["last_loss"])
    assert prob.site_ids[1] == "Ørsted 0/01"
    for name, data in (("fitted", None), ("new", prob.test_data)):
        point = hvi.predict_point_hvi(prob, data, i_sites=[0, 1])
        for key, found in {"theta_M": point.theta_M, **point.y}.items():
            if key != "total":
                np.testing.assert_allclose(found, np.array(expected[name][key], float), rtol=1e-4)
        draws = hvi.sample_posterior(1, prob, data, i_sites=[0, 1], n_sample_pred=4000)
        np.testing.assert_allclose(draws.theta_M.std(), expected[name]["theta_M_sd"], rtol=0.1)


def test_a_fit_predicts_and_continues_identically(tmp_path, line_fit):
    back = reloaded(tmp_path, line_fit)
    assert back.info == line_fit.info and back.theta_P == line_fit.theta_P
    assert_identical(back.losses, line_fit.losses)
    both = line_fit.probo, back.probo
    for data in (None, line_data(seed=1)):
        assert_identical(
            *(hvi.predict_hvi(0, p, data, noise=True, n_sample_pred=400) for p in both)
        )
    solver = hvi.HybridPosteriorSolver()
    assert_identical(*(values(hvi.solve(p, solver, key=1).probo) for p in both))


def test_a_loaded_fit_runs_on_another_device(tmp_path, line_fit):
    there = hvi.GDevs(hvi.cpu_device(2), hvi.cpu_device(2))
    found = hvi.predict_point_hvi(reloaded(tmp_path, line_fit).probo, gdevs=there)
    assert found.y.data.devices() == {jax.devices("cpu")[2]}
    assert_identical(found, hvi.predict_point_hvi(line_fit.probo))


def test_data_labels_and_settings_come_back(tmp_path):
    prob = moved(decay_problem())
    back = reloaded(tmp_path, prob, f=decay)
    assert isinstance(back, hvi.HybridProblem)
    assert_identical((back.train_data, back.test_data), (prob.train_data, prob.test_data))
    assert_identical(values(back), values(prob))
    assert back.schema == prob.schema and back.state.scaling == prob.state.scaling
    for name in ("theta_P", "theta_M", "theta_fix", "n_batch", "py", "approx", "cor_blocks"):
        assert back.settings[name] == prob.settings[name]
    assert list(back.theta_M) == ["k", "c0"] and back.pbm_covars == ("share",)
    restarted = (hvi.HybridProblem(**p.settings).built.weights for p in (back, prob))
    assert_identical(*restarted)


def test_without_data_the_file_holds_none_and_predicts(tmp_path, decay_fit):
    prob, new = decay_fit.probo, decay_data(4, seed=1)
    back = reloaded(tmp_path, prob, data=False, f=decay)
    assert back.train_data is None and back.test_data is None
    assert prob.train_data.xM.tobytes()[:64] not in (tmp_path / "saved.hvi").read_bytes()
    assert_identical(*(hvi.predict_point_hvi(p, new, i_sites=[0, 1]) for p in (back, prob)))
    with pytest.raises(ValueError, match="no training data"):
        hvi.predict_point_hvi(back)
    again = reloaded(tmp_path, back, f=decay).replace(train_data=prob.train_data)
    assert_identical(values(again), values(prob))


def stored_numbers(path):
    with zipfile.ZipFile(path) as archive:
        arrays = [np.load(archive.open(name)) for name in archive.namelist()[1:]]
    return np.concatenate([a.ravel() for a in arrays if a.dtype.kind == "f"])


@pytest.mark.parametrize("n_site", [1, 3])
def test_without_data_no_observation_or_sd_is_stored(tmp_path, n_site):
    y = np.random.default_rng(0).lognormal(8, 1, (n_site, 6))
    data = line_data(n_site, y_o=y, y_sd=0.1 * y)
    hvi.save(tmp_path / "fit.hvi", line_problem(train_data=data), data=False)
    stored = stored_numbers(tmp_path / "fit.hvi")
    for private in (data.y_o, data.y_sd, data.y_unc):
        assert not np.isclose(stored[:, None], private.ravel(), rtol=1e-6, atol=0).any()


def test_the_observations_in_an_earlier_file_are_not_saved_again(tmp_path, format_1, decay_fit):
    y_o = decay_fit.probo.train_data.y_o["flux"].astype("f4")

    def edit(header):
        header["train_data"] = header["test_data"] = None

    earlier = edited(format_1, tmp_path / "earlier.hvi", edit)
    hvi.save(tmp_path / "again.hvi", hvi.load(earlier, f=decay))
    with zipfile.ZipFile(earlier) as archive:
        entry = json.loads(archive.read("hvi.json"))["probe"]["site"]["y_o"]["flux"]
        assert np.isin(np.load(archive.open(entry["$array"])), y_o).all()
    assert not np.isin(stored_numbers(tmp_path / "again.hvi"), y_o).any()
    with pytest.raises(ValueError, match="f gave other results"):
        hvi.load(tmp_path / "again.hvi", f=lambda theta, x: decay(theta | {"unit": 2.0}, x))


def test_derived_weights_stay_with_their_sites(tmp_path):
    data, weights = line_data(), np.linspace(0.1, 1, 60)
    prob = with_state(moved(line_problem(likelihood_weight="auto")), likelihood_weights=weights)
    again = reloaded(tmp_path, prob, data=False).replace(train_data=data.subset([7, 3, 20]))
    np.testing.assert_array_equal(again.state.likelihood_weights, weights[[7, 3, 20]])
    data.replace(y_o=data.y_o + (np.arange(60) == 1)[:, None]).write(tmp_path / "corrected")
    corrected = prob.replace(train_data=hvi.SiteData.open(tmp_path / "corrected"))
    expected = np.where(np.arange(60) == 1, 0.55, weights)
    np.testing.assert_allclose(corrected.state.likelihood_weights, expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"approx": hvi.MeanHVIApproximation(coupling=False), "scaling": "range"},
        {"approx": hvi.MeanVarSepHVIApproximation(), "scaling": "normal", "standardize": False},
        {"approx": hvi.MeanScalingHVIApproximation([("a",)]), "transforms": {"b": "identity"}},
        {"theta_P": {}, "theta_fix": {"b": np.full(6, 2.0)}, "init_key": 7},
        {"train_data": line_data(xM=None, covariates=None, y_sd=None, y_unc=np.zeros((60, 1)))},
    ],
)
def test_each_kind_of_problem_comes_back(tmp_path, changes):
    prob = moved(line_problem(**changes))
    back = reloaded(tmp_path, prob)
    assert_identical(values(back), values(prob))
    assert_identical((fixed(back), back.train_data), (fixed(prob), prob.train_data))
    assert structure(back) == structure(prob) and back.settings["g"] is None


def test_float64_is_kept_and_needs_64_bit_mode(tmp_path):
    with jax.enable_x64():
        prob = moved(line_problem(dtype="float64"))
    hvi.save(tmp_path / "wide.hvi", prob)
    with pytest.raises(ValueError, match="64-bit mode"):
        hvi.load(tmp_path / "wide.hvi", f=line)
    with jax.enable_x64():
        assert_identical(values(hvi.load(tmp_path / "wide.hvi", f=line)), values(prob))


PRIORS = [
    dist.AsymmetricLaplace(0.1, 0.7, 2.0),
    dist.Beta(2.0, 3.0),
    dist.BetaProportion(0.3, 5.0),
    dist.Cauchy(0.1, 0.7),
    dist.Chi2(3.0),
    dist.Dirichlet(np.array([1.0, 2.0, 3.0])),
    dist.Normal(np.arange(3.0), 0.7).to_event(1),
    dist.Normal(0.1, 0.7).expand([3]),
    dist.MultivariateNormal(np.arange(3.0), 0.5 + np.eye(3)),
    dist.TransformedDistribution(dist.Normal(np.arange(3.0), 0.7), nt.OrderedTransform()),
    dist.Exponential(2.0),
    dist.FoldedDistribution(dist.Normal(0.2, 0.7)),
    dist.Gamma(jnp.array(2.0), jnp.array(3.0)),
    dist.Gompertz(2.0, 3.0),
    dist.Gumbel(0.1, 0.7),
    dist.HalfCauchy(0.7),
    dist.HalfNormal(0.7),
    dist.InverseGamma(2.0, 3.0),
    dist.Kumaraswamy(2.0, 3.0),
    dist.Laplace(0.1, 0.7),
    dist.LogNormal(0.1, 0.7),
    dist.LogUniform(0.1, 0.9),
    dist.Logistic(0.1, 0.7),
    dist.Normal(0, 2),
    dist.Pareto(0.1, 3.0),
    dist.SoftLaplace(0.1, 0.7),
    dist.StudentT(4.0, 0.1, 0.7),
    dist.Uniform(0.1, 0.9),
    dist.Weibull(2.0, 3.0),
    dist.TruncatedCauchy(0.1, 0.7, low=0.0),
    dist.TruncatedNormal(0.1, 0.7, high=1.0),
    dist.TruncatedNormal(0.1, 0.7, low=0.2, high=np.inf),
    dist.TransformedDistribution(
        dist.Beta(2.0, 3.0), nt.AffineTransform(0.1, 2.0, dist.constraints.interval(0.0, 1.0))
    ),
    dist.TransformedDistribution(dist.Gamma(2.0, 3.0), nt.PowerTransform(0.5)),
    dist.TransformedDistribution(
        dist.Normal(0.1, 0.7), nt.ComposeTransform([nt.ExpTransform(), nt.AffineTransform(0.1, 2)])
    ),
]
if hasattr(dist, "TruncatedGamma"):
    _BOUNDS = {"low": 0.1}, {"high": 2.0}, {"low": 0.1, "high": 2.0}
    PRIORS += [dist.TruncatedGamma(2.0, 3.0, **bounds) for bounds in _BOUNDS]


def test_every_listed_prior_is_rebuilt_with_its_density():
    x = np.array([0.2, 0.3, 0.5], np.float32)
    rebuilt = [internals.build_from_record(internals.record_of(prior)) for prior in PRIORS]
    assert [type(prior) for prior in rebuilt] == [type(prior) for prior in PRIORS]
    listed = {name for name in internals.CATALOGUE_PRIORS if hasattr(dist, name)}
    assert listed <= {type(prior).__name__ for prior in PRIORS}
    densities = jax.jit(
        lambda x: [jnp.hstack([p.log_prob(x) for p in ps]) for ps in (rebuilt, PRIORS)]
    )(x)
    assert np.isfinite(densities).all()
    np.testing.assert_allclose(*densities, rtol=1e-6)


def test_data_on_disk_are_copied_in_and_stay_on_disk(tmp_path, monkeypatch):
    internals.patch(monkeypatch, "SAVED_BLOCK_BYTES", 500)
    data = line_data(y_sd=np.linspace(0.2, 0.4, 360).reshape(60, 6))
    data.write(tmp_path / "store")
    prob = line_problem(train_data=hvi.SiteData.open(tmp_path / "store").subset(slice(5, 50)))
    back = reloaded(tmp_path, prob)
    (tmp_path / "store").rename(tmp_path / "elsewhere")
    assert back.train_data.on_disk
    assert_identical(back.train_data.load(), data.subset(slice(5, 50)))
    assert_identical(reloaded(tmp_path, back).train_data.load(), back.train_data.load())


def test_awkward_names_and_labels_are_kept_without_pickle(tmp_path):
    days = np.array([datetime.date(2024, 5, 1 + k) for k in range(6)])
    texts = np.array(["a", None, "$array", "<b>", "é", "f"], object)
    for labels, expected in ((days, days.astype("M8[D]")), (texts, ["a", "", *texts[2:]])):
        data = line_data(obs_labels=labels)
        data = data.replace(xP=data.xP | {"$array": np.ones(60), "../x": np.arange(60) > 3})
        back = reloaded(tmp_path, line_problem(train_data=data)).train_data
        np.testing.assert_array_equal(back.obs_labels, expected)
        assert_identical(back.xP, data.xP)
    with zipfile.ZipFile(tmp_path / "saved.hvi") as archive:
        for name in archive.namelist()[1:]:
            assert np.load(archive.open(name), allow_pickle=False).dtype.kind != "O"


@pytest.mark.parametrize(
    "approx", [getattr(hvi, name) for name in hvi.__all__ if name.endswith("Approximation")]
)
def test_the_format_covers_every_field(tmp_path, decay_fit, approx):
    """Whoever adds a setting or a field must decide how files hold it."""

    def arguments(kind):
        return set(inspect.signature(kind).parameters)

    prob = line_problem(approx=approx())
    hvi.save(tmp_path / "fit.hvi", hvi.Fit(prob, decay_fit.losses, decay_fit.info))
    with zipfile.ZipFile(tmp_path / "fit.hvi") as archive:
        saved = json.loads(archive.read("hvi.json"))
    elsewhere = {"f", "g", "state", "train_data", "test_data"}
    assert arguments(hvi.HybridProblem) - elsewhere == set(saved["settings"]) - {
        "py_by_stream",
        "approx_by_default",
        "weight_by_default",
    }
    elsewhere = {"made_up_site", "approx"}  # under "probe" and "settings"
    assert arguments(type(prob.state)) - elsewhere == set(saved["state"])
    assert arguments(type(prob.schema)) == set(saved["state"]["schema"])
    assert arguments(hvi.SiteData) | {"raster"} == set(saved["train_data"])
    assert arguments(hvi.FitInfo) == set(saved["fit"]["info"])
    assert arguments(approx) == set(saved["settings"]["approx"]) - {"type"}
