"""A test of whether the network has memorised the sites.

With more weights than sites, a network can meet each site's own value. Nothing then scatters
around its prediction, and yet the covariates explain nothing. What shows it is that the
predictions are rough: sites with like covariates get unlike values.

So each parameter's predictions are taken as a Gaussian process over the covariates, plus the error
that each site's observations leave. That is compared, by the marginal likelihood, with the same
plus an independent effect at each site. A process with a short length scale is such an effect too,
so the length has a lower limit: what varies faster than that counts as unexplained.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from hvi._data.batch import site_sample

_MOST_SITES = 200  # the cost grows with their cube
_LENGTHS = (1.0, 2.0, 4.0, 16.0)  # in the covariates' sds
_SHARES = (0.2, 0.35, 0.6, 1.0)  # the effect's sd over that of the predictions
_VARIANCES = 2.0 ** np.arange(-8, 16, 0.5)  # the process's, over that of the predictions


def _kernels(xM: Float[np.ndarray, "covariate site"]) -> list[Float[np.ndarray, "site site"]]:
    """A constant plus a Matérn 3/2 kernel, for each of `_LENGTHS`."""
    sd = xM.std(axis=1)
    x = (xM - xM.mean(axis=1, keepdims=True))[sd > 0] / sd[sd > 0, None]
    squares = np.sum(x * x, axis=0)
    apart = np.sqrt(3 * np.maximum(squares + squares[:, None] - 2 * x.T @ x, 0))
    return [1 + (1 + apart / length) * np.exp(-apart / length) for length in _LENGTHS]


def _log_evidence(
    kernel: Float[np.ndarray, "site site"],
    values: Float[np.ndarray, " site"],
    sd: Float[np.ndarray, " site"],
) -> float:
    """Of `values` with independent errors of `sd`, at the process's likeliest variance."""
    spectrum, basis = np.linalg.eigh(kernel / np.outer(sd, sd))
    variance = 1 + _VARIANCES[:, None] * np.maximum(spectrum, 0)
    terms = (values / sd @ basis) ** 2 / variance + np.log(variance)
    return float(-0.5 * terms.sum(axis=1).min() - np.log(sd).sum())


def roughness(
    xM: Float[np.ndarray, "covariate site"],
    means: Float[np.ndarray, "par site"],
    sds: Float[np.ndarray, "par site"],
) -> Float[np.ndarray, "par 2"]:
    """For each parameter, the log ratio in favour of an independent effect, and its sd."""
    sample = site_sample(xM.shape[1], _MOST_SITES)
    kernels = _kernels(xM[:, sample])
    means = means[:, sample]
    sds = sds[:, sample]

    def of_one(
        mean: Float[np.ndarray, " site"], sd: Float[np.ndarray, " site"]
    ) -> tuple[float, float]:
        spread = float(mean.std())
        if spread <= sd.min():
            return 0.0, 0.0
        values = (mean - mean.mean()) / spread
        smooth, *rough = (
            max(_log_evidence(kernel, values, np.hypot(sd / spread, share)) for kernel in kernels)
            for share in (0.0, *_SHARES)
        )
        return max(rough) - smooth, spread * _SHARES[int(np.argmax(rough))]

    return np.array([of_one(mean, sd) for mean, sd in zip(means, sds, strict=True)])
