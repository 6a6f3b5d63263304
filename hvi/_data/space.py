"""Where sites lie: their coordinates, and the positions that distances are measured between."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from hvi._data.arrays import Ids, as_array, by_name, one_per_site, refuse_sites
from hvi._errors import listing

EARTH_RADIUS = 6371.0  # km
_DEGREES = {"lat": "lat", "latitude": "lat", "lon": "lon", "longitude": "lon"}
# Ocean grids run on past 360 degrees. A code for missing values, or metres, lie further out.
_LIMITS = {"lat": 90, "lon": 720}

Coords: TypeAlias = Mapping[str, Float[np.ndarray, " site"]]


def coord_name(name: str) -> str:
    """The name as it is, but "lat" or "lon" for any spelling of those."""
    return _DEGREES.get(name.strip().lower(), name)


def on_sphere(coords: Coords) -> bool:
    """Whether these are degrees."""
    return coords.keys() == _LIMITS.keys()


def checked_coords(coords: Mapping[str, ArrayLike] | None, ids: Ids) -> dict[str, np.ndarray]:
    """Each coordinate as float64 (site,), under its `coord_name`."""
    checked: dict[str, np.ndarray] = {}
    for name, value in by_name("coords", coords, '{"lat": lat, "lon": lon}').items():
        title, own = f"coords[{name!r}]", coord_name(name)
        if own in checked:
            raise ValueError(
                f"coords has {own!r} in two spellings, one of them {name!r}. Keep one."
            )
        values = one_per_site(title, np.asarray(as_array(title, value), np.float64), len(ids))
        refuse_sites(np.isinf(values), ids, f"{title} is infinite", "Use NaN where it is unknown.")
        if own in _LIMITS:
            refuse_sites(
                np.abs(values) > _LIMITS[own],
                ids,
                f"{title} lies outside -{_LIMITS[own]} to {_LIMITS[own]} degrees",
                "Check that latitude and longitude are not swapped, and use NaN where they are "
                'unknown. Call projected coordinates "x" and "y".',
            )
        checked[own] = values
    if checked.keys() & _LIMITS.keys() and not on_sphere(checked):
        raise ValueError(
            f'coords has {listing(checked)}, but degrees on the sphere need "lat" and "lon", and '
            'nothing beside them. Give that pair, or other names such as "x" and "y" for '
            "coordinates that share one unit of length."
        )
    return checked


def points_of(coords: Coords) -> Float[np.ndarray, "site axis"]:
    """Euclidean positions, with a row of NaN for a site that lacks a coordinate.

    Degrees become points on the Earth's sphere, so that distances are chords in km. Other
    coordinates are the axes, in the sorted order of their names.
    """
    columns = {coord_name(name): np.asarray(a, np.float64) for name, a in coords.items()}
    if on_sphere(columns):
        lat, lon = np.radians(columns["lat"]), np.radians(columns["lon"] % 360)
        axes = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
        points = EARTH_RADIUS * np.stack(axes, axis=1)
    else:
        points = np.stack([columns[name] for name in sorted(columns)], axis=1)
    return np.where(np.isnan(points).any(axis=1, keepdims=True), np.nan, points)


def eastwards(lon: Float[np.ndarray, " site"]) -> Float[np.ndarray, " site"]:
    """Longitudes that rise from the end of their widest gap, so that no jump parts neighbours."""
    turned = (lon + 180) % 360 - 180
    rising = np.unique(turned)
    west = rising[np.diff(rising, prepend=rising[-1] - 360).argmax()]
    return np.where(turned < west, turned + 360, turned)


def blocks_of(coords: Coords, size: float) -> Int[np.ndarray, " site"]:
    """Each site's square block, whose sides are `size` long. Blocks are numbered from 0.

    On the sphere they are bands of latitude, each cut into as many equal parts as fit around it,
    and a cap about each pole. So their sides are only near `size`, in km.
    """
    if on_sphere(coords):
        n_step = max(round(np.pi * EARTH_RADIUS / size), 1)
        band = np.round((coords["lat"] + 90) / 180 * n_step)
        around = 2 * np.pi * EARTH_RADIUS * np.sin(np.pi * band / n_step)
        lon = eastwards(coords["lon"])
        part = (lon - lon.min()) / 360 * np.maximum(np.round(around / size), 1)
        cells = np.stack([band, part], axis=1)
    else:
        points = points_of(coords)
        cells = (points - points.min(axis=0)) / size
    # The cells of a raster lie on the blocks' edges, where rounding must not choose the side.
    return np.unique(np.floor(cells + 1e-9), axis=0, return_inverse=True)[1].ravel()
