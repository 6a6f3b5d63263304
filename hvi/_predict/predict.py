"""Predicting from a problem's posterior, in chunks of sites."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._chains.joining import joined, result_axes
from hvi._data.site_data import SiteData
from hvi._devices.memory import host_memory, require_room
from hvi._devices.movers import GDevs
from hvi._devices.place import WHOLE, places_of
from hvi._errors import require_count
from hvi._jax.random import key_words
from hvi._objective.gradient import finished
from hvi._objective.loss import Objective
from hvi._predict.draws import Drawn, Sampler
from hvi._predict.labels import labelled
from hvi._predict.outputs import Outputs, outputs_at
from hvi._predict.selection import Chunk, Selection, select
from hvi._problem.checks import output_shapes
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Prediction

_CHUNK_BYTES = 64 << 20


class Predictor:
    """Draws and outputs for selected sites, a chunk at a time.

    Attributes:
        width: The sites in a chunk. It does not change the results.
        draw_bytes: The size of one draw of one site's results.
        site_bytes: The size of all its draws.
        sampler: Gives each chunk's `Drawn`. None draws from the fitted posterior.
    """

    def __init__(
        self,
        key: Any,
        selection: Selection,
        n_draw: int,
        gdevs: GDevs | str | None,
        *,
        run: bool = True,
        noise: bool = False,
        kind: str = "elbo",
        chunk_size: int | None = None,
    ) -> None:
        prob, places = selection.prob, places_of(gdevs)
        self.selection, self.n_draw, self._run = selection, n_draw, run
        self.sampler: Callable[[Chunk], Drawn] | None = None
        self.objective = Objective(prob.model, places, kind)
        self._key, self._words = key, key_words(key) if noise else None
        numbers = len(prob.model.pars.M)
        sample = prob.prepare(selection.chunk(0, 3).data, observed=False)
        if run:
            shapes = jax.tree.leaves(output_shapes(prob.model, prob.built.fixed, sample))
            numbers += (1 + noise) * sum(math.prod(a.shape) for a in shapes)
        unit = np.dtype(prob.model.dtype).itemsize
        self.draw_bytes, self.site_bytes = unit * numbers, unit * numbers * n_draw
        drivers = sum(a[0].size for a in sample.sites.x.values())
        spread = prob.state.spread
        work = unit * ((drivers + 4 * len(prob.model.pars.M)) * n_draw)
        work += 0 if spread is None else 2 * unit * len(spread.factor) * len(prob.model.pars.M)
        if chunk_size is None:
            chunk_size = max(_CHUNK_BYTES // (self.site_bytes + work), 1)
        n_chunk = -(-len(selection) // require_count("chunk_size", chunk_size))
        self.width = places.padded(-(-len(selection) // n_chunk), "sites")
        self.entropy: Any = None

    def __iter__(self) -> Iterator[tuple[Chunk, Outputs, Any]]:
        """Each chunk, its padded outputs, and its share of the entropy."""
        prob, objective = self.selection.prob, self.objective
        place = objective.places.P
        require_room(
            f"Working on {self.width:,} site(s) at once with {self.n_draw:,} draws",
            self.width * self.site_bytes // len(place.devices) * place.sharing,
            place.memory(),
            "Lower chunk_size or n_sample_pred.",
        )
        network = objective.kind != "point"
        sampler = self.sampler or Sampler(self._key, prob, objective, self.n_draw, network)
        for chunk in self.selection.chunks(self.width):
            drawn = sampler(chunk)
            entropy = _entropy(drawn.terms.entropy, drawn.entropy_P, chunk.count, chunk.part.start)
            args = prob, objective, chunk, drawn.zeta, self._run, self._words
            yield chunk, finished(objective, outputs_at, *args), entropy

    def parts(self) -> Iterator[tuple[slice, Outputs]]:
        """Each chunk's place in the selection and its padded outputs. Then `entropy` is set."""
        total = 0.0
        for chunk, found, entropy in self:
            total += float(entropy)
            yield chunk.part, found
        self.entropy = self.objective.places.P.put(np.asarray(total, self.objective.model.dtype))

    def require_room(self, n_lead: int, remedy: str) -> None:
        """Refuse to keep `n_lead` draws or summaries of every site, if those cannot fit."""
        place, n_site = self.objective.places.P, len(self.selection)
        what = f"Predicting {n_site:,} sites with {self.n_draw:,} draws"
        size = self.draw_bytes * n_lead * n_site
        pieces = 1 if result_axes(place, n_lead, n_site) == WHOLE else len(place.devices)
        require_room(what, size // pieces * place.sharing, place.memory(), remedy)
        if place.split is not None and n_site > self.width:
            require_room(what, size, host_memory(), remedy)

    def whole(self) -> tuple[Outputs, Any]:
        """The outputs at all sites, and their entropy."""
        self.require_room(
            self.n_draw,
            "Use hvi.predict_summary, which keeps only summaries or writes to disk, or ask for "
            "fewer draws or sites (n_sample_pred, i_sites).",
        )
        found = joined(self.parts(), self.objective.places.P, self.n_draw, len(self.selection))
        return found, self.entropy


@jax.jit
def _entropy(by_site: Any, of_globals: Any, count: Any, start: Any) -> Any:
    used = jnp.arange(by_site.shape[1]) < count
    return jnp.sum(jnp.where(used, by_site[0], 0)) + jnp.where(start == 0, of_globals, 0)


def posterior_predictor(
    key: Any, selection: Selection, n_draw: int, gdevs: Any, **options: Any
) -> Predictor:
    """The predictor of a public call, with a warning if there is no posterior to draw from."""
    n_draw = require_count("n_sample_pred", n_draw)
    if selection.prob.state.stage == "point":
        warnings.warn(
            "This problem has a point fit, so the spread of its draws is not fitted. Solve it with "
            "HybridPosteriorSolver, or use predict_point_hvi.",
            stacklevel=3,
        )
    return Predictor(key, selection, n_draw, gdevs, **options)


def predict_hvi(
    key: Any,
    prob: HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = "new",
    i_sites: Any = None,
    n_sample_pred: int = 200,
    noise: bool = False,
    gdevs: GDevs | str | None = None,
    chunk_size: int | None = None,
) -> Prediction:
    """Draw parameters from the posterior, and run the process model at each draw.

    Args:
        key: An int seed or a JAX key.
        prob: A fitted problem, such as `fit.probo`.
        data: The sites to predict; their observations are not used. None means the fitted sites.
        sites: Whether the sites in `data` are "new", or "fitted" ones, matched by id. Fitted
            sites may come without covariates.
        i_sites: Positions, a mask or a slice, to predict only some of those sites. They get the
            same draws as in a prediction of all.
        n_sample_pred: The number of draws, which are independent.
        noise: Also draw replicated observations, `y_rep`.
        gdevs: Where the network and the process model run. Results stay with the latter.
            "auto" is a GPU if there is one.
        chunk_size: The sites computed at once. It bounds working memory and changes no draw.
    """
    selection = select(prob, data, sites, i_sites)
    options = {"noise": noise, "chunk_size": chunk_size}
    predictor = posterior_predictor(key, selection, n_sample_pred, gdevs, **options)
    return labelled(selection, *predictor.whole())


def sample_posterior(
    key: Any,
    prob: HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = "new",
    i_sites: Any = None,
    n_sample_pred: int = 200,
    gdevs: GDevs | str | None = None,
    chunk_size: int | None = None,
) -> Prediction:
    """The parameter draws of `predict_hvi`, without running the process model."""
    selection = select(prob, data, sites, i_sites)
    options = {"run": False, "chunk_size": chunk_size}
    predictor = posterior_predictor(key, selection, n_sample_pred, gdevs, **options)
    return labelled(selection, *predictor.whole())


def predict_point_hvi(
    prob: HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = "new",
    i_sites: Any = None,
    gdevs: GDevs | str | None = None,
) -> Prediction:
    """Parameters and outputs at the centre of the posterior, with no draw axis.

    New sites get T(g(x)). With site effects, fitted sites get their own centre. The arguments
    are those of `predict_hvi`.
    """
    selection = select(prob, data, sites, i_sites)
    found, _ = Predictor(0, selection, 1, gdevs, kind="point").whole()
    return labelled(selection, _first_draw(found), lead=())


@jax.jit
def _first_draw(found: Outputs) -> Outputs:
    return jax.tree.map(lambda a: a[0], found)
