"""How well chains have mixed: rank-normalised split R-hat, and bulk and tail effective sizes.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021).
"""

import math

import numpy as np

_VALUES_AT_ONCE = 1 << 21


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    from scipy import special, stats

    ranks = stats.rankdata(draws.reshape(-1, draws.shape[2]), axis=0)
    return special.ndtri((ranks - 0.375) / (len(ranks) + 0.25)).reshape(draws.shape)


def _effective_size(draws: np.ndarray) -> np.ndarray:
    """Antithetic chains can give a correlation time of zero or less, so it has a floor."""
    from numpyro.diagnostics import effective_sample_size

    count = draws.shape[0] * draws.shape[1]
    return count / np.maximum(count / effective_sample_size(draws), 1 / math.log10(count))


def _of_some(draws: np.ndarray) -> np.ndarray:
    from numpyro.diagnostics import gelman_rubin

    half = draws.shape[1] // 2
    split = np.concatenate([draws[:, :half], draws[:, -half:]]).astype(np.float64)
    bulk, folded = map(_normal_scores, (split, np.abs(split - np.median(split, axis=(0, 1)))))
    tails = [(split <= q).astype(float) for q in np.quantile(split, [0.05, 0.95], axis=(0, 1))]
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = np.maximum(gelman_rubin(bulk), gelman_rubin(folded))
        return np.stack([r_hat, _effective_size(bulk), np.minimum(*map(_effective_size, tails))])


def mixing(draws: np.ndarray) -> dict[str, np.ndarray]:
    """Each variable's diagnostics, from draws (chain, draw, variable). NaN if it never moved."""
    width = max(_VALUES_AT_ONCE // (draws.shape[0] * draws.shape[1]), 1)
    parts = [_of_some(draws[..., k : k + width]) for k in range(0, draws.shape[2], width)]
    return dict(zip(("r_hat", "ess_bulk", "ess_tail"), np.concatenate(parts, 1), strict=True))
