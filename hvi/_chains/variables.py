"""Tables with a row for each estimated number: the globals, then each site parameter by site."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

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
