"""The applicators around a saved network, gathered into one standardisation and one scaling."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hvi.julia.exchange import Record
from hvi.julia.jld2 import Stored
from hvi.julia.jld2_values import BRIDGE, HVI, as_numbers, is_a

_MU, _SIGMA = "\N{GREEK SMALL LETTER MU}", "\N{GREEK SMALL LETTER SIGMA}"


class Unwrapped(NamedTuple):
    """An applicator without the wrappers that hvi knows, and what those do.

    Attributes:
        normal, loc, scale: A site mean is `loc + scale * h(output)`. h is the normal quantile
            where `normal` says so, and else the identity.
        n_factor: How many outputs follow the means, as factors of the variances.
        log_factors: Whether those are log factors. Else their logits are.
    """

    inner: Stored
    normal: Bool[np.ndarray, " par"]
    loc: Float[np.ndarray, " par"]
    scale: Float[np.ndarray, " par"]
    n_factor: int
    log_factors: bool = False
    x_mean: Float[np.ndarray, " input"] | None = None
    x_sd: Float[np.ndarray, " input"] | None = None


def _scaling(app: Stored) -> tuple[bool, Stored, Stored] | None:
    """Whether a wrapper takes the normal quantile, and its loc and scale."""
    if is_a(app, HVI, "NormalScalingModelApplicator"):
        return True, app[_MU], app[_SIGMA]
    if is_a(app, HVI, "RangeScalingModelApplicator"):
        return False, app["offset"], app["width"]
    if is_a(app, HVI, "MagnitudeModelApplicator"):
        return False, 0.0, app["multiplier"]
    return None


def _peeled(outer: Unwrapped) -> Unwrapped | None:
    """With one more wrapper gathered, or None if the next one does not fit hvi's scaling."""
    app, n_mean = outer.inner, len(outer.loc)
    if is_a(app, BRIDGE, "StandardizingApplicator") and outer.x_mean is None:
        mean, sd = as_numbers(app["mean"]), as_numbers(app["sd"])
        return outer._replace(inner=app["app"], x_mean=mean, x_sd=sd)
    if is_a(app, BRIDGE, "VarianceFactorApplicator"):
        fits = app["n_mean"] == n_mean and not (outer.log_factors or outer.normal.any())
        return outer._replace(inner=app["app"], log_factors=True) if fits else None
    if (scaling := _scaling(app)) is None:
        return None
    n_out = n_mean + outer.n_factor
    # An empty range stands for all outputs.
    rows = np.array(("range_scaled" in app and app["range_scaled"]) or range(1, n_out + 1)) - 1
    normal, loc, scale = np.zeros(n_out, bool), np.zeros(n_out), np.ones(n_out)
    given = [as_numbers(a).ravel() for a in scaling[1:]]
    if not 0 <= rows[0] <= rows[-1] < n_out or any(len(a) not in (1, len(rows)) for a in given):
        return None
    normal[rows], loc[rows], scale[rows] = scaling[0], *given
    changed = normal | (loc != 0) | (scale != 1)
    if changed[n_mean:].any() or (changed[:n_mean] & outer.normal).any():
        return None
    if scaling[0] and outer.log_factors:
        return None
    return outer._replace(
        inner=app["app"],
        normal=outer.normal | normal[:n_mean],
        loc=outer.loc + outer.scale * loc[:n_mean],
        scale=outer.scale * scale[:n_mean],
    )


def unwrap(app: Stored, n_mean: int, n_factor: int) -> Unwrapped:
    """Gather the wrappers of `app`, from the outside, as far as they fit."""
    outer = Unwrapped(app, np.zeros(n_mean, bool), np.zeros(n_mean), np.ones(n_mean), n_factor)
    while (inner := _peeled(outer)) is not None:
        outer = inner
    return outer


def scaling_record(wrappers: Unwrapped, layers: list[Record] | None) -> Record:
    """Under "normal" and "range", hvi takes the factors' logits, and needs a last logistic."""
    record = {"loc": wrappers.loc.tolist(), "scale": wrappers.scale.tolist()}
    if wrappers.normal.any():
        return record | {"kind": "normal", "linear": np.flatnonzero(~wrappers.normal).tolist()}
    is_identity = not wrappers.loc.any() and (wrappers.scale == 1).all()
    if wrappers.n_factor:
        in_unit = layers is not None and not wrappers.log_factors
    else:
        in_unit = layers is not None and layers[-1]["activation"] == "logistic" and not is_identity
    return record | {"kind": "range" if in_unit else "none" if is_identity else "prior"}
