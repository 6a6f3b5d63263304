"""Any library's DataFrame as a pandas one."""

from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from jaxtyping import Shaped
from narwhals.typing import IntoFrame


def as_pandas(source: IntoFrame | pd.DataFrame) -> pd.DataFrame:
    """`source` with its dates, categories and nulls."""
    if isinstance(source, pd.DataFrame):
        return source
    frame: Any = nw.from_native(source)
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    # Column by column, because Polars' own to_pandas needs pyarrow.
    return pd.DataFrame({column.name: _cells(column) for column in frame.iter_columns()})


def _cells(column: nw.Series[Any]) -> Shaped[np.ndarray, " row"] | pd.Categorical | pd.Series:
    if column.dtype in (nw.Categorical, nw.Enum):
        return pd.Categorical(column.to_list())
    if column.dtype.is_nested():
        return pd.Series(column.to_list(), dtype=object)
    return (column.cast(nw.Float64) if column.dtype.is_decimal() else column).to_numpy()
