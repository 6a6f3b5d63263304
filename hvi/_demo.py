"""`hvi demo`: soil respiration at simulated plots, fitted, checked and compared with the truth."""

import importlib.util
import time
from pathlib import Path

import numpy as np
from jaxtyping import Float

import hvi
from hvi._types import Array, Arrays

FIGURE = "hvi-demo.png"
_Q10, _TYPICAL, _SCATTER, _NOISE_SD = 2.2, {"R10": 2.0, "K": 0.1}, 0.2, 0.15
_N_FITTED, _N_NEW = 100, 100
_DRAWS = 2000  # with 200, chance alone moves the share that intervals hold by several points


def _respiration(theta: Arrays, x: Arrays) -> Float[Array, " month"]:
    warmth = theta["Q10"] ** ((x["temp"] - 10) / 10)
    return theta["R10"] * warmth * x["water"] / (theta["K"] + x["water"])


def _plots(rng: np.random.Generator, n: int) -> tuple[hvi.SiteData, Float[np.ndarray, "site par"]]:
    """A year of monthly fluxes, and each plot's true parameters."""
    soil, unknown = rng.normal(size=(2, n, 2))
    true = np.exp(0.3 * soil + _SCATTER * unknown) * list(_TYPICAL.values())
    months = np.arange("2024-01", "2025-01", dtype="datetime64[M]")
    x = {"temp": rng.normal(10 - 9 * np.cos(np.arange(12) * np.pi / 6), 2, (n, 12))}
    x["water"] = rng.uniform(0.05, 0.45, (n, 12))
    theta = {"Q10": np.array(_Q10), "R10": true[:, :1], "K": true[:, 1:]}
    flux = rng.normal(_respiration(theta, x), _NOISE_SD)
    data = hvi.SiteData(soil, x, flux, _NOISE_SD, covariates=["carbon", "clay"], obs_labels=months)
    return data, true


def _problem(data: hvi.SiteData) -> hvi.HybridProblem:
    prior = hvi.lognormal_from_mode
    return hvi.HybridProblem(
        f=_respiration,
        train_data=data,
        theta_P={"Q10": 2.0},
        theta_M={"R10": 1.0, "K": 0.1},
        priors={"Q10": prior(2, q95=4), "R10": prior(1, q95=8), "K": prior(0.1, q95=0.5)},
    )


def _print_shared(pred: hvi.Prediction) -> None:
    assert pred.population is not None
    rows = {"Q10": (_Q10, pred.theta_P.sel(par="Q10"))}
    rows |= {f"scatter of {k}": (_SCATTER, pred.population.sd.sel(par=k)) for k in _TYPICAL}
    print(f"{'':<16}{'true':>7}{'estimate':>10}   90% interval")
    for label, (true, draws) in rows.items():
        low, median, high = np.quantile(np.asarray(draws), [0.05, 0.5, 0.95])
        print(f"{label:<16}{true:>7.3f}{median:>10.3f}   {low:.3f} to {high:.3f}")


def _coverage(pred: hvi.Prediction, true: Float[np.ndarray, "site par"]) -> float:
    low, high = np.quantile(np.asarray(pred.theta_M), [0.05, 0.95], axis=0)
    return float(np.mean((low < true) & (true < high)))


def demo(seed: int, figure: str | Path = FIGURE) -> None:
    """Fit, print what was recovered beside the truth, check the fit, and plot it to `figure`."""
    print("Soil respiration = R10 * Q10 ** ((temp - 10) / 10) * water / (K + water)")
    print("All plots share Q10. R10 and K follow carbon and clay, and scatter for unknown reasons.")
    rng, began = np.random.default_rng(seed % 2**64), time.perf_counter()
    data, true = _plots(rng, _N_FITTED)
    fit = hvi.solve(_problem(data), hvi.HybridPosteriorSolver(), key=seed)
    print(f"Fitted 12 months at {_N_FITTED} plots in {time.perf_counter() - began:.1f} s.\n")
    pred = hvi.predict_hvi(seed, fit, n_sample_pred=_DRAWS, noise=True)
    _print_shared(pred)
    new, true_new = _plots(rng, _N_NEW)
    at_new = hvi.sample_posterior(seed, fit, new, n_sample_pred=_DRAWS)
    shares = _coverage(pred, true), _coverage(at_new, true_new)
    print(f"\n90% intervals hold {shares[0]:.0%} of the fitted plots' true parameters,")
    print(f"and {shares[1]:.0%} of those at {_N_NEW} plots that have no measurement.\n")
    print(f"hvi.check: {hvi.check(seed, fit)}")
    if importlib.util.find_spec("matplotlib") is None:
        print('For a figure too, install the extra: pip install "hvi[plots]"')
    else:
        hvi.plot_series(pred, data, sites=[0, 1, 2]).savefig(figure)
        print(f"The first three plots are drawn in {figure}.")
