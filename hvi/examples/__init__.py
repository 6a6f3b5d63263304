"""Example problems with known truth."""

from hvi.examples import double_mm

__all__ = ["double_mm"]
