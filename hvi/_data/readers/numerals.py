"""Numbers in text, with either decimal mark."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_PLAIN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_WORDS = {"true": 1.0, "false": 0.0}
_WORDS |= {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} '])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?")
    for mark, other in (".,", ",.")
}
# Full-width forms, and the typographic minus, dash, apostrophe and spaces.
_ASCII = {0xFF01 + i: 0x21 + i for i in range(94)} | {0x2212: 0x2D, 0x2013: 0x2D, 0x2019: 0x27}
_ASCII |= dict.fromkeys((0xA0, 0x2009, 0x202F), 0x20)


class Readings(NamedTuple):
    """What a text means with a decimal point and with a decimal comma. None: not a number."""

    point: float | None
    comma: float | None


def readings(text: str) -> Readings:
    """Both readings of `text`."""
    if not text.isascii():
        text = text.translate(_ASCII)
    if (word := _WORDS.get(text.lower())) is not None:
        return Readings(word, word)
    return Readings(_read(text, "."), _read(text, ","))


def _read(text: str, mark: str) -> float | None:
    if grouped := _GROUPED[mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    if mark == ",":
        if "." in text:
            return None
        text = text.replace(",", ".")
    return float(text) if _PLAIN.fullmatch(text) else None


def plain_numbers(texts: list[str]) -> np.ndarray | None:
    """All of `texts` at once, if they are numbers that need a decimal point or have no mark.

    Empty texts give NaN. None means that the texts have to be read one by one.
    """
    joined = "\n".join(texts)
    if re.search(r"[^-+.0-9eE\n]", joined):
        return None
    if "." in joined and not re.search(r"\.(?!\d{3}$)|^-?0\.", joined, re.MULTILINE):
        return None
    try:
        return np.array([float(text or "nan") for text in texts])
    except ValueError:
        return None


def may_be_grouped(texts: Iterable[str]) -> bool:
    """Whether there are numbers like 1.200 and like 117. With three decimals that is 117.000."""
    cells = list(texts)
    padded = any(re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d\d0", text) for text in cells)
    return padded and any(re.fullmatch(r"[-+]?[1-9]\d{0,2}", text) for text in cells)


def starts_like_number(text: str) -> bool:
    """Whether `text` is a number with something attached, such as "12 kg", "<0.1" or "(3)"."""
    for character in text:
        if character.isdigit():
            return True
        if unicodedata.category(character).startswith("L"):
            break
    return False
