"""Warning categories, and the wording that messages share."""

from collections.abc import Iterable
from typing import Any


class ConvergenceWarning(UserWarning):
    """A fit ended while its loss was still falling."""


class SiteVariationWarning(UserWarning):
    """The residuals show that the covariates do not explain the sites."""


class NonFiniteWarning(UserWarning):
    """Steps were skipped because their loss or gradient was not finite."""


class DeviceWarning(UserWarning):
    """A requested device is absent, and another is used in its place."""


def listing(items: Iterable[Any], most: int = 8) -> str:
    """Quote the first few items for a message, and count the rest."""
    found = list(items)
    shown = ", ".join(repr(str(x)) if isinstance(x, str) else str(x) for x in found[:most])
    return shown + (f" and {len(found) - most:,} more" if len(found) > most else "")


def require_count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, or raise if it is not a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Raise if `value` is not one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {listing(choices)}, got {value!r}.")
