"""The interfaces for adding a likelihood, a family of posteriors, or a block of unknowns.

Subclass `Observation`, `Family` or `Latent`. An `Approximation` lists the latents of a posterior.
"""

from hvi._guide.approximations import Approximation
from hvi._guide.families import Deviation, Family, Gaussian
from hvi._guide.latents import Draw, Globals, Latent, Sites, Trace
from hvi._guide.state import SITE, Role, Slot
from hvi._model.likelihood import Observation
from hvi._model.standardising import Standardiser

__all__ = [
    "SITE",
    "Approximation",
    "Deviation",
    "Draw",
    "Family",
    "Gaussian",
    "Globals",
    "Latent",
    "Observation",
    "Role",
    "Sites",
    "Slot",
    "Standardiser",
    "Trace",
]
