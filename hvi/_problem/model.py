"""The structure of a hybrid model, without its numbers: the key of all compiled code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvi._data.arrays import SINGLE
from hvi._errors import listing
from hvi._guide.approximations import Approximation, Predicted, SiteEffectsApproximation
from hvi._jax.static import Keyed
from hvi._jax.trailing import map_trailing
from hvi._model.network import Network
from hvi._model.parameters import Parameters
from hvi._model.process import HostModel, PopulationModel
from hvi._model.scaling import Scaling


class Given(NamedTuple):
    """What is the same at all sites and is not estimated: fixed parameters and shared drivers."""

    fixed: dict[str, Any]
    shared: dict[str, Any]


@dataclass(frozen=True)
class Model:
    """Everything that compiled code depends on, apart from arrays. It can be hashed.

    In the methods, arrays end in (particle, site) or (site,).
    """

    pars: Parameters
    network: Network
    scaling: Scaling
    approx: Approximation
    f: Keyed
    py: tuple[tuple[str, Keyed], ...]
    penalty: Keyed
    weight_penalty: Keyed
    dtype: str
    stamp: str = ""  # what the user's functions computed when the problem was built

    @property
    def on_host(self) -> bool:
        """Whether the process model runs outside JAX."""
        return isinstance(self.f.value, HostModel)

    @property
    def site_effects(self) -> SiteEffectsApproximation | None:
        """The approximation, if it learns the sites' prior."""
        return self.approx if isinstance(self.approx, SiteEffectsApproximation) else None

    def predict(self, weights: Any, frozen: Any, xM: Any, zeta_P: Any, keys: Any) -> Predicted:
        """The network at covariates (covariate, site), for one value of the globals."""
        if self.pars.pbm_covars:
            extra = [jnp.broadcast_to(zeta_P[k], (1, xM.shape[1])) for k in self.pars.pbm_covars]
            xM = jnp.concatenate([xM, *extra])
        outputs = self.network.apply(weights, frozen, xM, keys)
        return Predicted(*self.scaling(outputs.reshape(-1, xM.shape[1]).astype(self.dtype)))

    def theta(self, zeta_P: Any, zeta_M: Any, given: Given) -> dict[str, Any]:
        """All parameters by name. Axes that a parameter does not vary along have length 1."""
        return (
            {name: value[..., None, None] for name, value in given.fixed.items()}
            | {p.name: p.transform(zeta_P[k])[:, None] for k, p in enumerate(self.pars.P)}
            | {p.name: p.transform(zeta_M[j]) for j, p in enumerate(self.pars.M)}
        )

    def drivers(self, x: dict[str, Any], given: Given) -> dict[str, Any]:
        """All drivers by name, with axes for particle and site."""
        shared = {name: a[..., None, None] for name, a in given.shared.items()}
        return shared | {name: a[..., None, :] for name, a in x.items()}

    def run(
        self, theta: dict[str, Any], x: dict[str, Any], shape: tuple[int, int], loss: bool = False
    ) -> Any:
        """A JAX process model's result: an array or a dict, ending in `shape`."""
        f = self.f.value
        if not isinstance(f, PopulationModel):
            return map_trailing(lambda t, d: self._typed(f(t, d)), shape, theta, x, loss=loss)

        def by_site(a: Any, n_particle: int) -> Any:
            full = jnp.broadcast_to(a, (*a.shape[:-2], n_particle, shape[1]))
            return jnp.moveaxis(full, (-2, -1), (0, 1))

        drivers = {name: by_site(a, 1)[0] for name, a in x.items()}
        y = jax.vmap(lambda t: self._typed(f.f(t, drivers)))(
            {name: by_site(a, shape[0]) for name, a in theta.items()}
        )
        for leaf in jax.tree.leaves(y):
            if leaf.shape[1:2] != shape[1:]:
                raise ValueError(
                    f"For {shape[1]} sites the PopulationModel returned shape {leaf.shape[1:]}. "
                    "Return (site, obs), with sites first."
                )
        return jax.tree.map(lambda a: jnp.moveaxis(a, (0, 1), (-2, -1)), y)

    def _typed(self, y: Any) -> Any:
        if isinstance(y, Mapping):
            if nested := [name for name, a in y.items() if a is None or isinstance(a, Mapping)]:
                raise TypeError(f"f's {listing(nested)} is not an array. Return one flat dict.")
            return {name: jnp.asarray(a, self.dtype) for name, a in y.items()}
        if y is None or isinstance(y, tuple):
            raise TypeError(f"f returned {type(y).__name__}. Return an array, or a dict of them.")
        return jnp.asarray(y, self.dtype)

    def outputs(self, y: Any) -> dict[str, Any]:
        """The process model's result by name. A lone array belongs to the only stream."""
        return dict(y) if isinstance(y, Mapping) else {self.py[0][0] if self.py else SINGLE: y}
