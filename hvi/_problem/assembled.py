"""The parts that a problem is built into."""

from typing import NamedTuple

from hvi._guide.state import State
from hvi._problem.model import Model
from hvi._types import Arrays, PyTree


class Assembled(NamedTuple):
    model: Model
    weights: PyTree
    frozen: PyTree
    fixed: Arrays
    state: State
