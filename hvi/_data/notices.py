"""The warning that readers give when they leave something out or doubt it."""

from collections.abc import Callable

import numpy as np

from hvi import _errors

_USUAL_CODES = (-999, -999.9, -999.99, -6999, -9999, -9999.9, -9999.99, -99999, -999999)


class DataWarning(UserWarning):
    """Sites were left out of the data, or a value may not mean what it says."""


def warn(message: str) -> None:
    _errors.warn(message, DataWarning)


def doubt_codes(values: np.ndarray, where: Callable[[int], str], remedy: str) -> None:
    """Point out the first number that often means missing. It fills the {} in `remedy`."""
    codes = np.array(_USUAL_CODES, values.dtype if values.dtype == np.float32 else np.float64)
    if (found := np.isin(values, codes)).any():
        i = int(found.argmax())
        code = f"{values.flat[i]:g}"
        warn(
            f"{where(i)}: {code} is read as a number. If it marks missing values, "
            f"{remedy.format(code)}."
        )
