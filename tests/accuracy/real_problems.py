"""The problems on the reference data, as a user would write them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import hvi
from hvi.examples import double_mm

SITE_EFFECTS = hvi.SiteEffectsApproximation()


def tutorial(shared, **changes):
    folder = shared / "data" / "double_mm"
    data = hvi.SiteData.from_tables(
        folder / "observations.csv",
        folder / "sites.csv",
        site="site",
        covariates=["x1", "x2", "x3", "x4", "x5"],
        drivers=["S1", "S2"],
        observed="y",
        sd=0.01,
    )
    return double_mm.problem("omit_r0", train_data=data, test_data=None, **changes)


def van_genuchten(theta, x):
    n, wet = 1 + theta["n_minus_1"], x["suction_cm"] == 0
    log_suction = jnp.log(theta["alpha"] * jnp.where(wet, 1, x["suction_cm"]))
    saturation = jnp.where(wet, 1, jnp.exp((1 / n - 1) * jax.nn.softplus(n * log_suction)))
    return theta["theta_s"] * (theta["residual"] + (1 - theta["residual"]) * saturation)


def unsoda_sites(shared):
    folder = shared / "data" / "unsoda_retention"
    covariates = ["sand_pct", "silt_pct", "clay_pct", "bulk_density"]
    points, sites = (pd.read_csv(folder / f"{name}.csv") for name in ("observations", "sites"))
    sites = sites.dropna(subset=covariates)
    sites = sites[sites.site.map(points.site.value_counts()) >= 5]
    data = hvi.SiteData.from_tables(
        points[points.site.isin(sites.site)],
        sites,
        site="site",
        covariates=covariates,
        drivers=["suction_cm"],
        observed="theta",
        sd=0.015,
        groups=["profile_group", "publication_id"],
    )
    assert data.n_site == 574
    return data


def unsoda_folds(shared):
    data = unsoda_sites(shared)
    fold = data.groups["profile_group"].astype(int) % 5
    return [(data.subset(fold != k), data.subset(fold == k)) for k in range(5)]


def unsoda(train, **changes):
    def logit_normal(mean, sd):
        return dist.TransformedDistribution(
            dist.Normal(mean, sd), dist.transforms.SigmoidTransform()
        )

    settings = dict(
        f=van_genuchten,
        train_data=train,
        theta_M={"theta_s": 0.43, "residual": 0.15, "alpha": 0.02, "n_minus_1": 0.5},
        priors={
            "theta_s": logit_normal(-0.3, 0.6),
            "residual": logit_normal(-1.7, 1.0),
            "alpha": dist.LogNormal(np.log(0.02), 1.5),
            "n_minus_1": dist.LogNormal(np.log(0.5), 1.0),
        },
        approx=SITE_EFFECTS,
    )
    return hvi.HybridProblem(**settings | changes)


def one_compartment(theta, x):
    ka, k, since = (
        theta["ka"],
        theta["Cl"] / theta["V"],
        jnp.maximum(x["time_h"] - theta["Tlag"], 0),
    )
    return (
        x["dose_mg"] * ka / (theta["V"] * (ka - k)) * (jnp.exp(-k * since) - jnp.exp(-ka * since))
    )


def combined_errors(y_pred, y_unc, theta):
    return dist.Normal(y_pred, theta["a"] + theta["b"] * y_pred)


def linear(key, n_in, n_out):
    return hvi.MLP.create(key, [n_in, n_out])


def warfarin(shared, **changes):
    folder = shared / "data" / "warfarin_pk"
    subjects = pd.read_csv(folder / "sites.csv")
    subjects = subjects.assign(log_weight=np.log(subjects.weight_kg / 70))[
        ["subject", "log_weight"]
    ]
    data = hvi.SiteData.from_tables(
        folder / "observations.csv",
        subjects,
        site="subject",
        covariates=["log_weight"],
        drivers=["time_h", "dose_mg"],
        observed="conc_mg_l",
    )
    normals = {"Tlag": (0.8, 0.6), "ka": (1.0, 1.0), "V": (8.0, 0.5), "Cl": (0.13, 0.5)}
    noise = {"a": (0.3, 1.0), "b": (0.1, 1.0)}
    return hvi.HybridProblem(
        f=one_compartment,
        train_data=data,
        theta_P={name: median for name, (median, _) in noise.items()},
        theta_M={name: median for name, (median, _) in normals.items()},
        priors={k: dist.LogNormal(np.log(m), sd) for k, (m, sd) in (normals | noise).items()},
        py=hvi.Likelihood(combined_errors),
        approx=SITE_EFFECTS,
        **changes,
    )


def respiration(theta, x):
    return theta["R15"] * theta["Q10"] ** ((x["tsoil_c"] - 15) / 10)


def lognormal_errors(y_pred, y_unc, theta):
    return dist.LogNormal(jnp.log(y_pred), theta["sd"])


def cosore(shared, keep):
    folder = shared / "data" / "cosore_respiration"
    days = pd.read_csv(folder / "observations.csv")
    data = hvi.SiteData.from_tables(
        days[keep(days)],
        folder / "sites.csv",
        site="site",
        covariates=["lat", "elev_m"],
        drivers=["tsoil_c"],
        observed="rs_umol_m2_s",
        obs_labels="date",
    )
    normals = {"R15": (0.8, 1.0), "Q10": (0.7, 0.5), "sd": (-0.8, 0.5)}
    return hvi.HybridProblem(
        f=respiration,
        train_data=data,
        theta_P={"sd": 0.45},
        theta_M={"R15": 2.2, "Q10": 2.0},
        priors={name: dist.LogNormal(*normal) for name, normal in normals.items()},
        py=hvi.Likelihood(lognormal_errors),
        approx=SITE_EFFECTS,
    )
