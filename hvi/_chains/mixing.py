"""How well chains have mixed: rank-normalised split R-hat, and bulk and tail effective sizes.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021).
"""

import numpy as np
from jaxtyping import Float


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
