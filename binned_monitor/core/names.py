"""Canonical names and comparison keys for columns, categories and classes."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

# These mean a missing value in numbers, times and classes. In a segment column they are categories.
MISSING_TOKENS = ("", ".", "NA", "N/A", "NaN", "NaT", "NULL", "None", "<NA>", "#N/A", "\\N")
MISSING_KEYS = {word.casefold() for word in MISSING_TOKENS}

BINARY_NAMES = ["false", "true"]
BINARY_SYNONYMS = {
    **dict.fromkeys(("true", "yes", "y", "t", "1"), "true"),
    **dict.fromkeys(("false", "no", "n", "f", "0"), "false"),
}


class ClassPair(NamedTuple):
    """The keys of a column's two classes. A key is None if the job does not name that class."""

    false: str | None
    true: str | None


def decode_bytes(value: bytes) -> str:
    """Return `value` as text, or in hexadecimal if it is not printable, so that distinct values stay distinct."""
    text = value.decode(errors="surrogateescape")
    return text if text.isprintable() else value.hex()


def normalize_text(value: object) -> str:
    """Return `value` as NFC text, with plain spaces and newlines and without surrounding whitespace."""
    text = decode_bytes(value) if isinstance(value, bytes) else str(value)
    if not text.isascii():
        # A lone surrogate, which truncation leaves, cannot be encoded again.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\u202f", " ")
    return text.replace("\r\n", "\n").strip(" \t\r\n\0\ufeff\u200b\u3000")


def normalize_name(name: object) -> str:
    """Return the column `name` in case-folded form, with underscores for whitespace."""
    return re.sub(r"\s+", "_", normalize_text(name).casefold())


def normalize_category(value: object) -> str:
    """Return a name for `value` that is independent of its type: 1, 1.0 and "1.0" are "1", but "01" stays."""
    if isinstance(value, Decimal) and value.is_finite():
        value = int(value) if value == int(value) else float(value)
    name = normalize_text(value)
    if name.lower() in ("true", "false"):
        return name.capitalize()
    if name.endswith(".0") and re.fullmatch(r"-?\d+\.0", name):
        return "0" if name == "-0.0" else name[:-2]
    return name


def make_class_key(value: object) -> str:
    """Return the key of the class `value`. Trailing zeros matter, as the codes 250.1 and 250.10 differ."""
    name = normalize_category(value).casefold()
    return name[:-2] if re.fullmatch(r"-?\d+,0", name) else name


def make_value_key(value: object) -> str:
    """Return make_class_key(value), except that equal numbers have equal keys."""
    name = make_class_key(value)
    if re.fullmatch(r"[-+]?\d{1,20}([.,]0*)?", name):
        return str(int(re.split("[.,]", name)[0]))
    fraction = re.fullmatch(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", name)
    return normalize_category(float(name.replace(",", "."))) if fraction else name


def make_binary_key(value: object) -> str:
    """Return make_value_key(value), with the synonyms of true and of false mapped to BINARY_NAMES."""
    key = make_value_key(value)
    return BINARY_SYNONYMS.get(key, key)
