"""Files of HVI.jl's dev branch and of early commits, against what those compute from them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from julia_support import (
    FIXTURES,
    assert_as_in_julia,
    expected,
    saturation,
    saturation_with_extra,
    site_penalty,
)
from support import internals

import hvi
from hvi.julia import jld2_layouts, jld2_problem

DEV, COMMITS = expected("dev"), "948c892 .* ffa019f .* a31ad10"


def load(name, **parts):
    return hvi.julia.load_jld2(FIXTURES / "dev.jld2", name=name, **{"f": saturation} | parts)


@pytest.mark.parametrize("name", ["scaled_variances", "partly_scaled"])
def test_fits_from_dev_predict_julias_numbers_also_from_hvis_files(name, tmp_path):
    assert_as_in_julia(prob := load(name), DEV[name])
    hvi.save(tmp_path / "fit.hvi", prob)
    assert_as_in_julia(hvi.load(tmp_path / "fit.hvi", f=saturation), DEV[name])
    hvi.julia.save_exchange(tmp_path / "fit.hvix", prob)
    assert_as_in_julia(hvi.julia.load_exchange(tmp_path / "fit.hvix", f=saturation), DEV[name])


@pytest.mark.parametrize(("name", "version"), [("scaled_variances", 1), ("partly_scaled", 2)])
def test_only_a_file_that_older_readers_would_misread_has_version_2(name, version, tmp_path):
    hvi.julia.save_exchange(path := tmp_path / "fit.hvix", load(name))
    assert path.read_bytes().startswith(b"HVIX %d " % version)


def test_the_blocks_of_scaled_variances_carry_over():
    assert load("scaled_variances").approx.blocks == (("a", "b", "c"), ("e",))


def test_a_fit_from_before_test_data_predicts_julias_numbers():
    prob = hvi.julia.load_jld2(FIXTURES / "early.jld2", f=saturation)
    assert_as_in_julia(prob, expected("early")["early"])
    assert prob.test_data is None


def test_a_penalty_is_asked_for():
    with pytest.raises(ValueError, match=r"CustomPenaltyComputer.*pass penalty="):
        load("penalised")
    assert_as_in_julia(load("penalised", penalty=None), DEV["penalised"])


class Halved(eqx.Module):
    """The network of the problem `scaled_factors`, with its scaling."""

    inner: hvi.MLP

    def __call__(self, x):
        u = self.inner(x) / 2
        return jnp.append(u[:2], jax.scipy.special.logit(u[2]))


def test_a_scaling_that_hvi_lacks_is_asked_for_as_part_of_g():
    with pytest.raises(ValueError, match=r"MagnitudeModelApplicator.*log factor.*pass g="):
        load("scaled_factors")
    w = hvi.julia.read_weights(FIXTURES / "dev.jld2", "scaled_factors")
    weights = [w[:6].reshape(2, 3).T, w[9:18].reshape(3, 3).T]
    g = Halved(hvi.MLP(weights, [w[6:9], w[18:]], ["tanh", "logistic"]))
    assert_as_in_julia(load("scaled_factors", g=g), DEV["scaled_factors"])


def test_an_unknown_entry_of_the_posterior_is_refused():
    with pytest.raises(ValueError, match=f"'skew', which hvi does not know.*{COMMITS}"):
        load("unknown_entry")


@pytest.mark.parametrize(
    ("struct", "field"),
    [
        ("HybridProblem", "penalty_computer"),
        ("NormalScalingModelApplicator", "range_scaled"),
        ("PBMPopulationApplicator", "rep_fac"),
        ("MeanScalingHVIApproximation", "idxs_par0"),
    ],
)
def test_a_field_that_the_reader_did_not_know_would_be_refused(struct, field, monkeypatch):
    known = jld2_layouts._FIELDS
    monkeypatch.setitem(known, struct, " ".join(set(known[struct].split()) - {field}))
    with pytest.raises(ValueError, match=f"its {struct} has '{field}'.*{COMMITS}"):
        load("scaled_variances")


def test_an_older_layout_names_the_commits_that_can_be_read(monkeypatch):
    monkeypatch.setattr(jld2_problem, "_PHI_Q", "absent")
    with pytest.raises(ValueError, match=f"as in older commits.*{COMMITS}"):
        load("scaled_variances")


@pytest.mark.parametrize("case", DEV["losses"], ids=["alone", "equal_shares", "unequal_shares"])
def test_the_clustered_loss_with_a_penalty_is_devs(case):
    prob = load("penalised", f=saturation_with_extra, penalty=site_penalty)
    pooling = {name: case[name] for name in ("clusters", "cluster_rep")}
    eps = np.array(case["eps_P"]), np.reshape(case["eps_M"], (2, 3, 2))
    ours = hvi.elbo_components(0, prob, i_sites=slice(3), objective="julia", eps=eps, **pooling)
    for name in ("nLy", "neg_log_prior", "neg_log_jac", "loss_penalty"):
        assert getattr(ours, name) == pytest.approx(case["terms"][name], rel=2e-5)

    # HVI.jl counts the entropy's constant in full, and gives the sds other sites' shares.
    clusters = np.array(case["clusters"])
    share = 1 / (case["cluster_rep"] * np.bincount(clusters)[clusters[:3], None])
    log_sd = np.log(np.linalg.norm(internals.covariance_factors(prob)[1][:3], axis=-1))
    constant = np.sum(1 - share) * np.log(2 * np.pi * np.e)
    misplaced = np.sum(share * (log_sd.reshape(2, 3).T - log_sd))
    assert ours.entropy + constant + misplaced == pytest.approx(case["terms"]["entropy"], abs=2e-5)
    assert (abs(misplaced) > 1e-3) == (np.ptp(share) > 0)
