"""The warning that readers give when they leave something out or doubt it."""

import inspect
import warnings
from pathlib import Path


class DataWarning(UserWarning):
    """Sites were left out of the data, or a value may not mean what it says."""


def warn(message: str) -> None:
    """Give a `DataWarning` that points at the first caller outside this folder."""
    frame, level, here = inspect.currentframe(), 1, Path(__file__).parent
    while frame is not None and Path(frame.f_code.co_filename).parent == here:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)
