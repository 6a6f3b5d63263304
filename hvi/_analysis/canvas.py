"""What the plots share: Matplotlib, a grid of panels, and labels that stay plain text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hvi._errors import listing

BLUE, ORANGE, GREY = "#1f6fb4", "#d95f02", "#777777"
MOST_PANELS = 100
PLAIN = {"parse_math": False, "usetex": False}


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need Matplotlib. Install it: pip install matplotlib") from error
    return pyplot


def grid(n_row: int, n_column: int, size: tuple[float, float], remedy: str, **options: Any) -> Any:
    """A figure and its (row, column) panels, each `size` inches large."""
    if n_row * n_column > MOST_PANELS:
        raise ValueError(
            f"This plot would have {n_row * n_column} panels, and {MOST_PANELS} is the most. "
            + remedy
        )
    inches = n_column * size[0] + 0.6, n_row * size[1] + 0.6
    figure, axes = pyplot().subplots(
        n_row, n_column, figsize=inches, squeeze=False, layout="constrained", **options
    )
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.locator_params(nbins=4)
    return figure, axes


def panels(count: int, remedy: str) -> tuple[Any, list[Any]]:
    """A figure with `count` panels, in rows of up to four."""
    n_row = math.ceil(count / 4)
    figure, axes = grid(n_row, math.ceil(count / n_row), (3.4, 3.2), remedy)
    for ax in axes.flat[count:]:
        ax.remove()
    return figure, list(axes.flat[:count])


def label(ax: Any, x: Any = None, y: Any = None, title: Any = None) -> None:
    """Set labels as they are, so that dollar signs do not start a formula."""
    for setter, text in ((ax.set_xlabel, x), (ax.set_ylabel, y), (ax.set_title, title)):
        if text is not None:
            setter(str(text), **PLAIN)


def dots(ax: Any, x: np.ndarray, y: np.ndarray) -> None:
    """A scatter that fades as it gets crowded."""
    alpha = float(np.clip(15 / math.sqrt(max(len(x), 1)), 0.15, 0.9))
    ax.plot(x, y, "o", color=BLUE, markersize=3, markeredgewidth=0, alpha=alpha)


def chosen(argument: str, asked: Any, known: Sequence[Any]) -> list[Any]:
    """The names that were asked for, or all."""
    names = list(known) if asked is None else [asked] if isinstance(asked, str) else list(asked)
    if not names or any(name not in known for name in names):
        raise ValueError(f"{argument} must name some of {listing(known, 30)}, got {asked!r}.")
    return names
