"""The container of the exchange format: a TOML header, followed by the arrays that it points to.

A record is a dict of numbers, strings, lists, dicts and NumPy arrays. An entry that is None is
left out.
"""

import json
import math
import re
import tomllib
from typing import Any, TypeAlias

import numpy as np

Entry: TypeAlias = Any  # a value in a record, whose type depends on its name
Record: TypeAlias = dict[str, Entry]
VERSION = 2
_FIRST_LINE = re.compile(rb"HVIX (\d+) (\d+) (\d+)\n")
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMBERS = ("bool", "float16", "float32", "float64", *_INTEGERS)


def _toml(value: Entry, payload: bytearray) -> str:
    if isinstance(value, np.ndarray):
        return _toml(_stored(value, payload), payload)
    if isinstance(value, dict):
        entries = (f"{k} = {_toml(v, payload)}" for k, v in value.items() if v is not None)
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_toml(entry, payload) for entry in value) + "]"
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _stored(array: np.ndarray, payload: bytearray) -> Record:
    if array.dtype.name not in _NUMBERS:
        kind = array.dtype.name if array.dtype.kind in "Mm" else "str"
        text = array.astype(np.int64) if array.dtype.kind == "m" else array
        return {"labels": kind, "shape": array.shape, "text": text.astype(str).ravel().tolist()}
    entry = {"array": array.dtype.name, "shape": array.shape, "offset": len(payload)}
    payload += array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return entry


def encode(record: Record) -> bytes:
    """The bytes of a file that holds `record`."""
    payload = bytearray()
    lines = [f"{k} = {_toml(v, payload)}\n" for k, v in record.items() if v is not None]
    header = "".join(lines).encode()
    version = 2 if record.get("scaling", {}).get("linear") else 1  # 1's readers would ignore it
    return b"".join([f"HVIX {version} {len(header)} {len(payload)}\n".encode(), header, payload])


def _loaded(value: Entry, payload: memoryview) -> Entry:
    if isinstance(value, list):
        return [_loaded(entry, payload) for entry in value]
    if not isinstance(value, dict):
        return value
    if "labels" in value:
        return np.array(value["text"], str).astype(value["labels"]).reshape(value["shape"])
    if "array" not in value:
        return {name: _loaded(entry, payload) for name, entry in value.items()}
    if value["array"] not in _NUMBERS or min(value["shape"], default=0) < 0:
        raise ValueError(f"it describes an array as {value}")
    kind = np.dtype(value["array"])
    flat = np.frombuffer(
        payload, kind.newbyteorder("<"), math.prod(value["shape"]), value["offset"]
    )
    return flat.astype(kind).reshape(value["shape"])


def decode(content: bytes, source: str) -> Record:
    """The record in `content`. Messages call it `source`."""
    first = _FIRST_LINE.match(content)
    if first is None:
        raise ValueError(
            f"{source} is not an hvi exchange file. Read JLD2 files with hvi.julia.load_jld2, "
            "and those of hvi.save with hvi.load."
        )
    version, n_header, n_payload = map(int, first.groups())
    if not 1 <= version <= VERSION:
        raise ValueError(
            f"{source} has format {version}, and this hvi reads 1 to {VERSION}. Update it."
        )
    body = memoryview(content)[first.end() :]
    try:
        if len(body) != n_header + n_payload:
            raise ValueError(f"it has {len(body):,} of {n_header + n_payload:,} bytes")
        return _loaded(tomllib.loads(str(body[:n_header], "utf-8")), body[n_header:])
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise ValueError(f"{source} is damaged ({error}). Write or copy it again.") from error


def named(entries: Entry) -> Entry:
    """A dict as a list of names and values, which keeps its order in Julia. Else unchanged."""
    if not isinstance(entries, dict):
        return entries
    return [{"name": name, "value": value} for name, value in entries.items()]


def by_name(entries: Entry) -> Entry:
    """The reverse of `named`."""
    if not isinstance(entries, list):
        return entries
    return {entry["name"]: entry["value"] for entry in entries}


def lack(argument: str, what: str, parameter: str | None = None) -> Record:
    """An entry of `lacks`: something that a record cannot hold, and the argument for it."""
    return {"argument": argument, "what": what, "parameter": parameter}
