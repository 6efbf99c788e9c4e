"""Maps the values of a label or prediction column to classes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.names import MISSING_KEYS, ClassPair, make_binary_key

MAX_CLASSES = 1000
FALSE, TRUE, MISSING, UNKNOWN = range(4)

_SPACING = re.compile(r"[\s\xad\u200b-\u200f\ufeff]")
_OPPOSITE_KEYS = {"true": "false", "false": "true"}


class BinaryClasses(NamedTuple):
    """The keys of all the values that count as each class."""

    false: Sequence[str | None]
    true: Sequence[str | None]

    def classify(self, name: str) -> int:
        """Return FALSE, TRUE, MISSING or UNKNOWN for the value `name`."""
        key = make_binary_key(name)
        if key in self.true:
            return TRUE
        if key in self.false:
            return FALSE
        return MISSING if key in MISSING_KEYS else UNKNOWN

    def classify_rows(self, codes: Array, names: Sequence[str]) -> Array:
        """Return the class of each row, given its index among `names` in `codes`."""
        classes = [self.classify(name) for name in names]
        if sorted(classes) == [FALSE, TRUE] and codes.min() >= 0:
            return codes.astype(np.uint8, copy=False) ^ np.uint8(classes[0])
        return np.array([*classes, MISSING], np.uint8).take(codes)

    def select_names(self, names: Iterable[str], expected_class: int) -> list[str]:
        """Return those of `names` that belong to `expected_class`, sorted."""
        return sorted(name for name in names if self.classify(name) == expected_class)


def is_spreadsheet_error(key: str) -> bool:
    """Return whether the class `key` is the result of a failed formula, such as #REF!, and so no class at all."""
    return re.fullmatch(r"#[a-z/0]+[!?]", key) is not None


def has_spelling_variants(names: Set[str]) -> bool:
    """Return whether any two `names` differ only in case, character width, spaces or invisible characters."""
    folded = {_SPACING.sub("", unicodedata.normalize("NFKC", name).casefold()) for name in names}
    return len(folded) < len(names)


def resolve_binary_classes(given: ClassPair, names: Iterable[str]) -> ClassPair:
    """Return the pair of classes `given`, completed from the `names` that occur in the column."""
    given_key = given.true if given.true is not None else given.false
    if given_key is None:
        return ClassPair("false", "true")
    if None not in given:
        return given
    other_keys = {key for key in map(make_binary_key, names) if key != given_key and not is_spreadsheet_error(key)}
    # "None" may be a class, but not beside a more likely one.
    if other_keys - MISSING_KEYS or given_key in _OPPOSITE_KEYS:
        other_keys -= MISSING_KEYS
    default_key = _OPPOSITE_KEYS.get(given_key, "false" if given.false is None else "true")
    other_key = other_keys.pop() if len(other_keys) == 1 else default_key
    return ClassPair(other_key, given_key) if given.false is None else ClassPair(given_key, other_key)


def make_class_limit_error(column: str) -> MonitorError:
    """Return the error for a `column` with more than MAX_CLASSES values."""
    return MonitorError(
        f"Column {column!r} has more than {MAX_CLASSES:,} classes. If these are"
        " scores, set THRESHOLD and SCORE_DIRECTION; if probabilities, name the column in PROBABILITY_COLUMN_NAME;"
        " if amounts, set TASK to 'regression'."
    )
