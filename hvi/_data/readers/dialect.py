"""The options that say how a table's cells are written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hvi._data.readers.numerals import readings
from hvi._errors import require_choice

DEFAULT_NA = ("NA", "N/A", "#N/A", "n.a.", "<NA>", "NaN", "NaT", "null", -9999)


@dataclass(frozen=True)
class Dialect:
    """How cells are written. The fields are arguments of `SiteData.from_tables`."""

    decimal: str | None
    date_format: str | Mapping[str, str] | None
    na_values: Sequence[Any]

    @cached_property
    def na_texts(self) -> set[str]:
        return {str(value).strip().casefold() for value in self.na_values} | {""}

    @cached_property
    def na_numbers(self) -> list[float]:
        found = [readings(str(value)).point for value in self.na_values]
        return [value for value in found if value is not None]


def make_dialect(decimal: Any, date_format: Any, na_values: Any, keep_default_na: bool) -> Dialect:
    """Check the options that say how cells are written."""
    require_choice("decimal", decimal, (None, ".", ","))
    extra = [na_values] if np.isscalar(na_values) else list(() if na_values is None else na_values)
    return Dialect(decimal, date_format, [*(DEFAULT_NA if keep_default_na else ()), *extra])
