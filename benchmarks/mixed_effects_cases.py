"""The reference cases of mixed effects as problems, and a fit's gaps to their NUTS posteriors."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np
import numpyro.distributions as dist

import hvi

FOLDER = Path(__file__).parents[2] / "shared" / "data" / "mixed_effects"
NAMES = "theoph", "eight_schools", "sparse_mm", "toenail"


def case(name: str) -> Any:
    spec = importlib.util.spec_from_file_location("cases", FOLDER / "cases.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return getattr(module, name)()


def problem(c: Any, **changes: Any) -> hvi.HybridProblem:
    """With the references' priors, a linear g, and each parameter started at its prior's median."""
    starts = [{name: float(p.icdf(0.5)) for name, p in priors.items()} for priors in (c.P, c.M)]
    sd_priors = {name: dist.HalfCauchy(float(prior.scale)) for name, prior in c.M.items()}
    settings = {
        "f": c.f,
        "train_data": hvi.SiteData(c.xM, c.xP, c.y, y_sd=getattr(c, "y_sd", None)),
        "theta_P": starts[0],
        "theta_M": starts[1],
        "priors": c.P | c.M,
        "approx": hvi.SiteEffectsApproximation(sd_priors=sd_priors),
        "g": lambda key, n_in, n_out: hvi.MLP.create(key, [n_in, n_out]),
    }
    settings |= {"py": hvi.Likelihood(c.lik)} if c.lik else {}
    return hvi.HybridProblem(**settings | changes)


def quantities(c: Any, fit: hvi.Fit, n_draw: int = 4000) -> tuple[dict, dict]:
    """Draws under the reference's names: the shared quantities, and the sites' (draw, site)."""
    pred = hvi.sample_posterior(0, fit, n_sample_pred=n_draw)
    new = hvi.SiteData(getattr(c, "new_x", None), c.new, site_ids=["new"])
    new, population = hvi.sample_posterior(1, fit, new, n_sample_pred=n_draw), pred.population
    shared, sites = {name: np.asarray(pred.theta_P.sel(par=name)) for name in c.P}, {}
    for j, name in enumerate(c.M):
        logged = type(c.M[name]).__name__ == "LogNormal"
        label, scale = (f"log {name}", np.log) if logged else (name, np.asarray)
        shared[f"pop mean {label}"] = population.mean.data[:, j]
        shared[f"Omega sd {name}"] = population.sd.data[:, j]
        shared[f"new site {label}"] = scale(np.asarray(new.theta_M)[:, 0, j])
        if population.slope is not None:
            shared[f"slope {label}"] = population.slope.data[:, 0, j]
        for k, other in enumerate(list(c.M)[:j]):
            shared[f"Omega cor {other},{name}"] = population.cor.data[:, k, j]
        sites[label] = scale(np.asarray(pred.theta_M)[..., j])
    return shared, sites


def gaps(name: str, fit: hvi.Fit) -> dict[str, Any]:
    """The worst gap in NUTS's sds, and the range of sd ratios, for each kind of quantity."""
    reference = json.loads((FOLDER / f"{name}.nuts.json").read_text())
    shared, sites = quantities(case(name), fit)

    def against(draws: np.ndarray, nuts: dict) -> tuple[float, float]:
        gap = (draws.mean(axis=0) - nuts["mean"]) / nuts["sd"]
        return np.sqrt(np.mean(gap**2)), np.median(draws.std(axis=0) / nuts["sd"])

    each = {key: against(draws, reference["quantities"][key]) for key, draws in shared.items()}
    kinds = {
        "population": [pair for key, pair in each.items() if not key.startswith("new")],
        "sites": [against(draws, reference["sites"][key]) for key, draws in sites.items()],
        "new site": [pair for key, pair in each.items() if key.startswith("new")],
    }
    return {
        kind: (max(gap for gap, _ in pairs), *np.quantile([ratio for _, ratio in pairs], [0, 1]))
        for kind, pairs in kinds.items()
    }
