"""Noticing that a spatial field varies faster than its knots can follow."""

from collections.abc import Iterator

import numpy as np

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._errors import listing
from hvi._guide.shared.field import Field

# A range shorter than so many times the way to the nearest knot falls between the knots.
_COARSE = 2
# A field whose values vary by less than this share of its sd is not seen, and its range is moot.
_SEEN = 0.5


class CoarseKnots(Inspection):
    """A field's range is not much longer than the way from a site to its nearest knot."""

    name = "structure"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        for field in fit.prob.model.guide.all_of(Field):
            structure = fit.prob.state.structure[field.name]
            sd, lengths = (a[:, 0] for a in field.shapes(structure["hyper"][:, None]).values())
            reach = float(structure["reach"])
            seen = structure["value"].std(axis=1) > _SEEN * sd
            short = seen & (lengths < _COARSE * reach)
            if not short.any():
                continue
            names = np.array(field.covariance.layout.labels)[list(field.covariance.effects)]
            yield self.found(
                f"The spatial range of {listing(names[short])} is as short as "
                f"{lengths[short].min():.3g}, and sites lie up to {reach:.3g} from the nearest of "
                f"the {len(structure['nodes']):,} knots. Finer patterns count as site effects, and "
                "the range comes out too long.",
                "Raise Matern(n_knot=), or give fewer parameters a field.",
            )
