"""Reading Julia values from a JLD2 file, without Julia.

JLD2 is HDF5 in which each Julia type is a committed datatype, described by its `julia_type`
attribute. h5py cannot convert that description, a variable-length list of references, so values
are read in HDF5's memory layout and taken apart here. Only the fields asked for are followed.

JLD2 writes a compressed array as one chunk, and gives the chunk's dimensions eight bytes each. HDF5
2.0 insists on the shortest encoding and refuses the dataset, so its header is read here.
"""

from __future__ import annotations

import ctypes
import io
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, TypeAlias

import h5py
import numpy as np
from h5py import h5a, h5d, h5s, h5t

from hvi._files import PathLike

Stored: TypeAlias = Any  # a value read from a file, of any of the kinds that `Jld2File` lists
Members: TypeAlias = dict[str, tuple[h5t.TypeID, bytes]]  # the layout and bytes of each field
_DATATYPE, _LAYOUT, _FILTERS = 0x03, 0x08, 0x0B
_DEFLATE, _SHUFFLE = 1, 2
_CHUNKED_V4, _SINGLE_CHUNK = b"\x04\x02", 1
_NUMERIC = (h5t.INTEGER, h5t.FLOAT, h5t.BITFIELD)
_SIGNATURES = (b"HDF5-based Julia Data Format", b"Julia data file (HDF5)")


def _messages(file: BinaryIO, position: int) -> dict[int, tuple[int, bytes]]:
    """The flags and body of each message in an object's header, by type."""
    file.seek(position)
    start = file.read(6)
    if start[:5] != b"OHDR\x02":
        return {}
    size = int.from_bytes(file.read(1 << (start[5] & 3)), "little")
    header, at, messages = file.read(min(size, 1 << 20)), 0, {}
    while at + 4 <= len(header):
        kind, length, flags = struct.unpack_from("<BHB", header, at)
        messages[kind] = flags, header[at + 4 : at + 4 + length]
        at += 4 + length
    return messages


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
        messages = _messages(file, base + address)
        if not {_DATATYPE, _LAYOUT, _FILTERS} <= set(messages):
            return None
        layout, dtype = messages[_LAYOUT][1], _dtype(*messages[_DATATYPE])
        if layout[:2] != _CHUNKED_V4 or layout[4] != 8:
            return None
        *shape, _, index, size, _, start = struct.unpack_from(f"<{layout[3]}QBQIQ", layout, 5)
        if index != _SINGLE_CHUNK:
            return None
        file.seek(base + start)
        data = _undo_filters(messages[_FILTERS][1], file.read(size), dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape).copy()
    except (struct.error, zlib.error, IndexError, ValueError) as error:
        raise OSError(f"a compressed array is damaged ({error})") from error


@dataclass(frozen=True, eq=False)
class JuliaType:
    """A type, by its name with the module's in front, such as `Base.UnitRange`."""

    name: str
    _parameters: Callable[[], list[Stored]] = field(repr=False)

    @property
    def parameters(self) -> list[Stored]:
        return self._parameters()

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]

    @property
    def short(self) -> str:
        """The name alone. The type of the function `tanh` gives "tanh"."""
        return self.name.rpartition(".")[2].removeprefix("#")

    def __str__(self) -> str:
        return self.name.replace(".#", ".", 1)


@dataclass(frozen=True, eq=False)
class Struct:
    """An instance of a struct. One that holds no data has no fields: its type says it all."""

    type: JuliaType
    _fields: dict[str, Callable[[], Stored]] = field(default_factory=dict, repr=False)

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def __getitem__(self, name: str) -> Stored:
        if name not in self._fields:
            raise KeyError(f"{self.type} has no field {name!r}")
        return self._fields[name]()

    def names(self) -> list[str]:
        return list(self._fields)

    def values(self) -> list[Stored]:
        return [read() for read in self._fields.values()]

    def field_or_parameter(self, name: str, position: int) -> Stored:
        """A field, which is stored only as a type parameter when the struct holds no data."""
        return self[name] if name in self else singleton(self.type.parameters[position])


def singleton(kind: JuliaType) -> Stored:
    """The one instance of a type that holds no data."""
    if kind.short == "NTuple":
        count, element = kind.parameters
        return (singleton(element),) * count
    if kind.short == "Tuple":
        return tuple(map(singleton, kind.parameters))
    if kind.name == "Core.NamedTuple":
        return dict(zip(kind.parameters[0], singleton(kind.parameters[1]), strict=True))
    return None if kind.name == "Core.Nothing" else Struct(kind)


def _text(pointer: bytes) -> str:
    (address,) = struct.unpack("P", pointer)
    return ctypes.string_at(address).decode() if address else ""


def _addresses(sequence: bytes) -> list[int]:
    count, address = struct.unpack("NP", sequence)
    return np.frombuffer(ctypes.string_at(address, 8 * count), np.uint64).tolist() if count else []


def _members(layout: h5t.TypeID, raw: bytes) -> Members:
    members = {}
    for i in range(layout.get_nmembers()):
        member, start = layout.get_member_type(i), layout.get_member_offset(i)
        members[layout.get_member_name(i).decode()] = member, raw[start : start + member.get_size()]
    return members


def _attribute(owner: h5t.TypeID | h5d.DatasetID, name: bytes) -> tuple[h5t.TypeID, list[bytes]]:
    attribute = h5a.open(owner, name)
    layout = attribute.get_type()
    raw = np.zeros(attribute.shape, f"V{layout.get_size()}")
    attribute.read(raw, mtype=layout)
    return layout, [entry.tobytes() for entry in raw.ravel()]


class Jld2File:
    """An open file. Arrays of numbers come as NumPy arrays with Julia's axes reversed.

    Other arrays come as lists, tuples as tuples, named tuples and dictionaries as dicts, and
    symbols as strings.
    """

    def __init__(self, file: h5py.File, raw: BinaryIO, scratch: h5py.File) -> None:
        self._file, self._raw = file, raw
        # h5py makes a Reference only by reading one, so addresses go through this cell.
        self._cell = scratch.create_dataset("address", (), dtype=h5py.ref_dtype)

    def names(self) -> list[str]:
        """The names that values were saved under, those in groups included."""

        def below(group: h5py.Group, prefix: str) -> Iterator[str]:
            for name in group:
                if not isinstance(entry := group.get(name), h5py.Group):
                    yield prefix + name
                elif name != "_types":
                    yield from below(entry, f"{prefix}{name}/")

        return list(below(self._file, ""))

    def __getitem__(self, name: str) -> Stored:
        return self._follow(self._file.id.links.get_info(name.encode()).u)

    def type_of(self, name: str) -> JuliaType | None:
        """The type of the struct saved under `name`, without reading it. None for the rest."""
        entry = self._file.get(name)
        if not isinstance(entry, h5py.Dataset) or entry.shape:
            return None
        layout = entry.id.get_type()
        return self._type_of(layout) if layout.committed() else None

    def _open(self, address: int) -> h5t.TypeID | h5d.DatasetID:
        self._cell.id.write(h5s.ALL, h5s.ALL, np.array(address, np.uint64), mtype=h5t.STD_REF_OBJ)
        return h5py.h5r.dereference(self._cell[()], self._file.id)

    def _follow(self, address: int) -> Stored:
        if not address:
            return None
        try:
            node = self._open(address)
        except KeyError:
            if (array := compressed_array(self._raw, self._file.userblock_size, address)) is None:
                raise
            return array
        return self._type_of(node) if isinstance(node, h5t.TypeID) else self._dataset(node)

    def _described(self, layout: h5t.TypeID, raw: bytes) -> JuliaType:
        parts = _members(layout, raw)
        addresses = _addresses(parts["parameters"][1])
        return JuliaType(_text(parts["name"][1]), lambda: [self._follow(a) for a in addresses])

    def _type_of(self, committed: h5t.TypeID) -> JuliaType:
        layout, (raw,) = _attribute(committed, b"julia_type")
        return self._described(layout, raw)

    def _dataset(self, dataset: h5d.DatasetID) -> Stored:
        layout = dataset.get_type()
        committed = layout if layout.committed() else None
        numeric = layout.get_class() in _NUMERIC and not committed
        if dataset.shape is None:
            if not h5a.exists(dataset, b"dimensions"):
                return singleton(self._type_of(committed))
            shape = np.frombuffer(b"".join(_attribute(dataset, b"dimensions")[1]), np.int64)
            if numeric:
                return np.zeros(shape, layout.dtype)
            return [singleton(self._type_of(committed)) for _ in range(shape.prod())]
        values = np.zeros(dataset.shape, layout.dtype if numeric else f"V{layout.get_size()}")
        if values.size:
            dataset.read(h5s.ALL, h5s.ALL, values, mtype=layout)
        if numeric:
            return values if values.ndim else values.item()
        entries = [self._value(layout, committed, entry.tobytes()) for entry in values.ravel()]
        return entries if values.ndim else entries[0]

    def _value(self, layout: h5t.TypeID, committed: h5t.TypeID | None, raw: bytes) -> Stored:
        kind = layout.get_class()
        if kind in _NUMERIC:
            return np.frombuffer(raw, layout.dtype).item()
        if kind == h5t.STRING:
            return _text(raw) if layout.is_variable_str() else raw.rstrip(b"\0").decode()
        if kind == h5t.REFERENCE:
            return self._follow(*struct.unpack("Q", raw))
        if committed is None:
            return raw
        own = self._type_of(committed)
        if kind != h5t.COMPOUND:
            return Struct(own)
        if own.name == "Core.DataType":
            return self._described(layout, raw)
        return _simplified(Struct(own, self._fields(committed, _members(layout, raw))))

    def _fields(self, committed: h5t.TypeID, members: Members) -> dict[str, Callable[[], Stored]]:
        types = dict.fromkeys(members, 0)
        if h5a.exists(committed, b"field_types"):
            names = map(_text, _attribute(committed, b"field_names")[1])
            addresses = np.frombuffer(b"".join(_attribute(committed, b"field_types")[1]), np.uint64)
            types = dict(zip(names, addresses.tolist(), strict=True))

        def read(name: str) -> Stored:
            own = self._open(types[name]) if types[name] else None
            if name not in members:
                return singleton(self._type_of(own))
            return self._value(members[name][0], own, members[name][1])

        return {name: partial(read, name) for name in types}


def _simplified(value: Struct) -> Stored:
    kind = value.type
    if kind.short in ("Tuple", "NTuple"):
        return tuple(value.values())
    if kind.name == "Core.NamedTuple":
        return dict(zip(kind.parameters[0], value.values(), strict=True))
    if kind.name == "Base.UnitRange":
        return range(value["start"], value["stop"] + 1)
    if kind.name == "Base.OneTo":
        return range(1, value["stop"] + 1)
    if "kvvec" in value:
        return {pair["first"]: pair["second"] for pair in value["kvvec"]}
    return value


@contextmanager
def open_jld2(path: PathLike) -> Iterator[Jld2File]:
    """Open a file for reading. Its structs can be followed only while it is open."""
    with open(path, "rb") as raw:
        if not raw.read(64).startswith(_SIGNATURES):
            raise ValueError(
                f"{str(path)!r} is not a JLD2 file. Save the problem in Julia with "
                'jldsave("fit.jld2"; probo).'
            )
        with h5py.File(path, "r") as file, h5py.File(io.BytesIO(), "w") as scratch:
            yield Jld2File(file, raw, scratch)
