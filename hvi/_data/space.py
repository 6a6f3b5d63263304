"""Where sites lie: their coordinates, and the positions that distances are measured between."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from jaxtyping import Float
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
    if checked.keys() & _LIMITS.keys() and checked.keys() != _LIMITS.keys():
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
    if columns.keys() == _LIMITS.keys():
        lat, lon = np.radians(columns["lat"]), np.radians(columns["lon"] % 360)
        axes = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
        points = EARTH_RADIUS * np.stack(axes, axis=1)
    else:
        points = np.stack([columns[name] for name in sorted(columns)], axis=1)
    return np.where(np.isnan(points).any(axis=1, keepdims=True), np.nan, points)
