"""Arrays of numbers that JLD2 saved with `compress=true`.

JLD2 writes such an array as one chunk, and gives the chunk's dimensions eight bytes each. HDF5
2.0 insists on the shortest encoding and refuses the dataset, so its header is read here.
"""

import struct
import zlib
from typing import BinaryIO

import numpy as np

_DATATYPE, _LAYOUT, _FILTERS = 0x03, 0x08, 0x0B
_DEFLATE, _SHUFFLE = 1, 2
_CHUNKED_V4, _SINGLE_CHUNK = b"\x04\x02", 1


def _messages(file: BinaryIO, position: int) -> dict[int, tuple[int, bytes]]:
    """The flags and body of each message in an object's header, by type."""
    file.seek(position)
    start = file.read(6)
    if start[:5] != b"OHDR\x02":
        return {}
    size = int.from_bytes(file.read(1 << (start[5] & 3)), "little")
    header, at, found = file.read(min(size, 1 << 20)), 0, {}
    while at + 4 <= len(header):
        kind, length, flags = struct.unpack_from("<BHB", header, at)
        found[kind] = flags, header[at + 4 : at + 4 + length]
        at += 4 + length
    return found


def _dtype(flags: int, body: bytes) -> np.dtype:
    kinds = {0: "i" if body[1] & 8 else "u", 1: "f", 4: "u"}
    if flags & 2 or body[0] & 15 not in kinds:
        raise OSError("it holds a compressed array of structs")
    return np.dtype(f"<{kinds[body[0] & 15]}{struct.unpack_from('<I', body, 4)[0]}")


def _undo_filters(body: bytes, data: bytes, itemsize: int) -> bytes:
    filters, at = [], 2
    for _ in range(body[1]):
        kind, _, n_value = struct.unpack_from("<HHH", body, at)
        if kind not in (_DEFLATE, _SHUFFLE):
            raise OSError(f"it is compressed with HDF5's filter {kind}")
        filters.append(kind)
        at += 6 + 4 * n_value
    for kind in reversed(filters):
        if kind == _DEFLATE:
            data = zlib.decompress(data)
        else:
            data = np.frombuffer(data, np.uint8).reshape(itemsize, -1).T.tobytes()
    return data


def compressed_array(file: BinaryIO, base: int, address: int) -> np.ndarray | None:
    """The array whose header is at `base + address`, or None if it is not a compressed one."""
    try:
        found = _messages(file, base + address)
        if not {_DATATYPE, _LAYOUT, _FILTERS} <= set(found):
            return None
        layout, dtype = found[_LAYOUT][1], _dtype(*found[_DATATYPE])
        if layout[:2] != _CHUNKED_V4 or layout[4] != 8:
            return None
        *shape, _, index, size, _, start = struct.unpack_from(f"<{layout[3]}QBQIQ", layout, 5)
        if index != _SINGLE_CHUNK:
            return None
        file.seek(base + start)
        data = _undo_filters(found[_FILTERS][1], file.read(size), dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape).copy()
    except (struct.error, zlib.error, IndexError, ValueError) as error:
        raise OSError(f"a compressed array is damaged ({error})") from error
