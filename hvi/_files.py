"""Writing a file or a folder so that a crash never leaves half of it."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

PathLike = str | os.PathLike[str]
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _refuse_folder(target: Path) -> None:
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {str(target)!r}: it is a folder. Name a file.")


@contextmanager
def replacing(path: PathLike, check: Callable[[Path], None] = _refuse_folder) -> Iterator[Path]:
    """Yield a path to write a file or folder to, and move it to `path` if the block succeeds.

    The yielded path lies in a hidden folder beside `path`, which may also hold scratch files.
    `check` raises if what is at `path` must not be replaced.
    """
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {str(target)!r}: its folder does not exist. Create the folder first."
        )
    check(target)
    scratch = Path(tempfile.mkdtemp(".partial", f".{target.name}.", target.parent))
    new = scratch / "new"
    try:
        yield new
        for file in filter(Path.is_file, (new, *new.rglob("*"))):
            with open(file, "rb+") as written:
                os.fsync(written.fileno())
        check(target)  # again, as writing may have taken hours
        if new.is_dir() or target.is_dir():
            _swap(new, target)
        else:
            os.replace(new, target)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(
            error.errno,
            f"{error.strerror}, so {str(target)!r} is left as it was. Make room, or choose "
            "another disk",
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def append_array(path: Path, array: np.ndarray) -> None:
    """Add what `np.load` reads to a file. `np.save` can lose its last bytes without an error."""
    array = np.asarray(array, order="C")
    with open(path, "ab") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.reshape(-1).view(np.uint8).data)


def _swap(new: Path, target: Path) -> None:
    """A folder cannot be replaced in one step. The old one survives a crash between the two."""
    old = target.rename(new.parent.with_suffix(".old")) if target.exists() else None
    try:
        new.rename(target)
    except BaseException:
        if old is not None:
            old.rename(target)
        raise
    if old is not None:
        old.rename(new.with_name("old"))  # to be removed with the scratch folder
