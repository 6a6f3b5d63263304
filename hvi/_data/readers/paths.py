"""Several files in place of one, and the sites that their names stand for."""

import glob
import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from hvi._errors import listing


def several(source: object) -> list[Any] | None:
    """The members of a list, or the files that match a pattern. None for a single source."""
    if isinstance(source, str | os.PathLike):
        if os.path.exists(pattern := os.path.expanduser(source)):
            return None
        return sorted(glob.glob(pattern, recursive=True)) or None
    if isinstance(source, io.IOBase) or not isinstance(source, list | tuple | set | Iterator):
        return None
    if not (members := list(source)):
        raise ValueError("The list of files is empty. Check the folder and the pattern.")
    # Path.glob gives files in no particular order.
    unordered = not isinstance(source, Sequence) and isinstance(members[0], str | os.PathLike)
    return sorted(members) if unordered else members


def ids_from_names(sources: Sequence[object], site: str, listed: Collection[str]) -> list[str]:
    """Each file's site: its name, or the id of the sites table that stands in its name."""
    paths = [Path(source).absolute() for source in sources if isinstance(source, str | os.PathLike)]
    if len(paths) < len(sources):
        raise ValueError(f"There is no {site!r} in the data. Add the site ids, or pass paths.")
    names = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    if len(set(names)) == 1 < len(names):  # one folder a site
        names = [path.parent.name for path in paths]
    known = set(listed)
    ids = [_listed_id(name, known) for name in names]
    owners: dict[str, Path] = {}
    for path, name in zip(paths, ids, strict=True):
        if owners.setdefault(name, path) is not path:
            raise ValueError(
                f"'{owners[name]}' and '{path}' are both named for site {name!r}. Keep one file "
                f"a site, or give each file its {site!r}."
            )
    return ids


def _listed_id(name: str, listed: set[str]) -> str:
    words = list(re.finditer(r"[^\W_]+", name))
    parts = {name[a.start() : b.end()] for i, a in enumerate(words) for b in words[i:]}
    hits = sorted(parts & listed, key=len)
    if name in listed or not hits:
        return name
    if any(hit not in hits[-1] for hit in hits):
        raise ValueError(
            f"The file name {name!r} holds the site ids {listing(hits)}. Rename it to one of them."
        )
    return hits[-1]
