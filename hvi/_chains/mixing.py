"""Comparing chains or fits, with a row for each estimated number.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021).
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from hvi._model.parameters import Parameters

if TYPE_CHECKING:
    import pandas as pd


def variable_table(
    pars: Parameters, site_ids: np.ndarray, columns: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """A DataFrame that begins with the columns `par` and `site`. A global's site is None."""
    import pandas as pd

    par = [*pars.names_P, *np.repeat(pars.names_M, len(site_ids)).tolist()]
    site = pd.Series([None] * len(pars.P) + site_ids.tolist() * len(pars.M), dtype=object)
    return pd.DataFrame({"par": par, "site": site, **columns})


def mixing(
    draws: Float[np.ndarray, "chain draw variable"],
) -> dict[str, Float[np.ndarray, " variable"]]:
    """Each variable's "r_hat", "ess_bulk" and "ess_tail". They are NaN if it never moved."""
    from arviz_stats.base import array_stats  # slow to import

    # ArviZ gives no R-hat for a lone chain, so its halves stand in for two.
    half = draws.shape[1] // 2
    chains = draws if len(draws) > 1 else np.concatenate([draws[:, :half], draws[:, -half:]])
    axes = {"chain_axis": 0, "draw_axis": 1}
    with np.errstate(divide="ignore", invalid="ignore"):
        diagnostics = {
            "r_hat": array_stats.rhat(chains, **axes),
            "ess_bulk": array_stats.ess(draws, method="bulk", **axes),
            "ess_tail": array_stats.ess(draws, method="tail", prob=(0.05, 0.95), **axes),
        }
    moved = np.ptp(draws, axis=(0, 1)) > 0  # ArviZ counts every draw of a constant as effective
    return {name: np.where(moved, values, np.nan) for name, values in diagnostics.items()}
