"""Calling a `HostModel`, and differentiating it."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hvi._errors import listing
from hvi._problem.model import Given, Model


class HostCall:
    """A host model at draws `zeta_P` (par, particle) and `zeta_M` (par, particle, site).

    All draws and sites go into each call of `f`, along one leading axis.
    """

    def __init__(self, model: Model, zeta_P: Any, zeta_M: Any, x: Any, given: Given) -> None:
        self._host, self._dtype = model.f.value, model.dtype
        self._parameters, self._n_P = model.pars.P + model.pars.M, len(model.pars.P)
        zeta_P, zeta_M = np.asarray(zeta_P), np.asarray(zeta_M)
        self._shape = zeta_M.shape[1:]
        self._zeta = [self._rows(z[:, None]) for z in zeta_P] + [self._rows(z) for z in zeta_M]
        self._theta = {
            k: self._rows(np.asarray(a)[..., None, None]) for k, a in given.fixed.items()
        }
        for p, zeta in zip(self._parameters, self._zeta, strict=True):
            self._theta[p.name] = p.transform.on_host(zeta)
        drivers = model.drivers(*jax.tree.map(np.asarray, (x, given)))
        self._x = {name: self._rows(a) for name, a in drivers.items()}
        self._result = self._call(self._theta)

    def _rows(self, a: np.ndarray) -> np.ndarray:
        full = np.moveaxis(np.broadcast_to(a, a.shape[:-2] + self._shape), (-2, -1), (0, 1))
        kind = a.dtype if a.dtype.kind in "bi" else np.float64
        return np.array(full, kind, order="C").reshape(full.shape[0] * full.shape[1], *a.shape[:-2])

    def _copies(self, theta: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Compiled models may write to their arguments, so each call gets its own."""
        return {k: a.copy() for k, a in theta.items()}, {k: a.copy() for k, a in self._x.items()}

    def _call(self, theta: dict[str, Any]) -> Any:
        y = self._host.f(*self._copies(theta))
        y = {name: np.array(a) for name, a in y.items()} if isinstance(y, Mapping) else np.array(y)
        n_row = len(self._zeta[0])
        for leaf in jax.tree.leaves(y):
            if leaf.shape[:1] != (n_row,):
                raise ValueError(
                    f"For {n_row} sites the HostModel returned shape {leaf.shape}. "
                    "Return (site, obs), with sites first."
                )
        return y

    @property
    def y(self) -> Any:
        """The result, ending in (particle, site)."""

        def trailing(a: np.ndarray) -> np.ndarray:
            split = a.reshape(self._shape + a.shape[1:])
            with np.errstate(over="ignore"):
                return np.moveaxis(split, (0, 1), (-2, -1)).astype(self._dtype, order="C")

        return jax.tree.map(trailing, self._result)

    def pull_back(self, y_bar: Any) -> tuple[np.ndarray, np.ndarray]:
        """The cotangents of `zeta_P` and `zeta_M`, given that of `y`."""
        y_bar = jax.tree.map(lambda a: self._rows(np.asarray(a)), y_bar)
        with np.errstate(invalid="ignore", over="ignore"):
            found = self._differences(y_bar) if self._host.vjp is None else self._own_vjp(y_bar)
            both = np.reshape(found, (-1, *self._shape))
            at_P, at_M = both[: self._n_P].sum(axis=2), both[self._n_P :]
            return at_P.astype(self._dtype), at_M.astype(self._dtype)

    def _own_vjp(self, y_bar: Any) -> list[np.ndarray]:
        found = self._host.vjp(*self._copies(self._theta), y_bar)
        n_row = len(self._zeta[0])
        given = found if isinstance(found, Mapping) else {}
        if bad := [p.name for p in self._parameters if np.shape(given.get(p.name, 0)) != (n_row,)]:
            raise ValueError(
                f"The HostModel's vjp must return a dict with one gradient per site, shape "
                f"({n_row},), for each estimated parameter. It did not for {listing(bad)}."
            )
        return [
            np.asarray(found[p.name]) * p.transform.slope(zeta)
            for p, zeta in zip(self._parameters, self._zeta, strict=True)
        ]

    def _differences(self, y_bar: Any) -> list[np.ndarray]:
        """Central differences on the unconstrained scale, which never leave the support."""
        single = any(a.dtype == np.float32 for a in jax.tree.leaves(self._result))
        relative = float(np.finfo(np.float32 if single else np.float64).eps) ** (1 / 3)
        found = []
        for p, zeta in zip(self._parameters, self._zeta, strict=True):
            linear = p.transform.kind == "identity"
            h = relative * (np.maximum(np.abs(zeta), min(p.scale, 1.0)) if linear else 1.0)
            up, down = (
                jax.tree.leaves(self._call(self._theta | {p.name: p.transform.on_host(zeta + d)}))
                for d in (h, -h)
            )
            change = sum(
                np.where(bar == 0, 0, bar * (a - b)).reshape(len(zeta), -1).sum(axis=1)
                for bar, a, b in zip(jax.tree.leaves(y_bar), up, down, strict=True)
            )
            found.append(change / (2 * h))
        return found
