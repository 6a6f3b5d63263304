"""Warning categories, and the wording that messages share."""

import contextlib
import inspect
import warnings
from collections.abc import Collection, Iterable
from typing import Any, SupportsIndex

_PASSED_OVER = (__file__.removesuffix("_errors.py"), contextlib.__file__)


class DataWarning(UserWarning):
    """Sites were left out of the data, or a value may not mean what it says."""


class ConvergenceWarning(UserWarning):
    """A fit ended before it had settled."""


class SiteVariationWarning(UserWarning):
    """The sites differ more than the covariates explain, and the fit has no site effects."""


class AutocorrelationWarning(UserWarning):
    """Neighbouring residuals are alike, and the likelihood takes them for independent."""


class NonFiniteWarning(UserWarning):
    """Steps or sites were skipped because their loss or gradient was not finite."""


class DeviceWarning(UserWarning):
    """A requested device is absent, and another is used in its place."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Give a warning that points at the line which called into hvi."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PASSED_OVER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listing(items: Iterable[Any], most: int = 8) -> str:
    """Quote the first few items for a message, and count the rest."""
    items = list(items)
    shown = ", ".join(repr(str(x)) if isinstance(x, str) else str(x) for x in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def require_count(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, or raise if it is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def require_choice(name: str, value: object, choices: tuple[Any, ...]) -> None:
    """Raise if `value` is not one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {listing(choices)}, got {value!r}.")


def no_such_name(function: str, error: KeyError, **holds: Collection[str]) -> ValueError:
    """The error for a user's function that has asked one of its dicts for what none `holds`."""
    known = [f"{name} holds {listing(keys, 30) or 'nothing'}" for name, keys in holds.items()]
    return ValueError(
        f"{function} asks for {error}, which does not exist. {'; '.join(known)}. Add it, or "
        "correct the name."
    )
