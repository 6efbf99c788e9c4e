"""Counts of how a table's values are written. They add up over batches, so that all rows decide each format."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from binned_monitor.core.arrays import Array

Counts = TypeVar("Counts")

MAX_EXAMPLES = 3
# Up to this many values, or this proportion of a column, are exceptions that decide nothing for the others.
MAX_RARE_COUNT, MAX_RARE_PROPORTION = 3, 0.05


class Example(NamedTuple):
    """An invalid value, for an error message."""

    description: str  # from privacy.describe_value
    row_index: int


@dataclass(frozen=True)
class SeparatorCounts:
    """How many numbers in a column fit each decimal separator."""

    total: int = 0  # numbers that are written as text
    only_point: int = 0  # such as 2.5
    only_comma: int = 0
    ambiguous: int = 0  # such as 1.250, which has a different value under each separator
    ambiguous_commas: int = 0  # those of them that are written like 1,250
    ambiguous_examples: tuple[str, ...] = ()

    @property
    def unambiguous(self) -> int:
        return self.only_point + self.only_comma


@dataclass(frozen=True)
class NumberFormatCounts:
    """How many values in a column are of each kind."""

    numbers: int = 0  # under either decimal separator, in any notation
    booleans: int = 0
    words: int = 0
    percentages: int = 0
    accounting_negatives: int = 0  # such as (12) or 12-
    unreadable: int = 0  # words, and numbers with the other decimal separator or a rejected notation
    separators: SeparatorCounts = SeparatorCounts()

    @property
    def is_numeric(self) -> bool:
        return self.numbers >= self.booleans + self.words


@dataclass(frozen=True)
class FormatMatches:
    """The timestamps that one format reads."""

    row_count: int = 0
    future_count: int = 0  # rows more than a year after today
    examples: tuple[str, ...] = ()
    bounds: frozenset[int] = frozenset()  # the first and last time of each batch
    exclusive_examples: tuple[str, ...] = ()  # values that are invalid with day and month swapped

    @property
    def span(self) -> int:
        return max(self.bounds, default=0) - min(self.bounds, default=0)


@dataclass(frozen=True)
class TimeFormatCounts:
    """The formats that read the timestamp column, and how far its rows are from 1970-01-01."""

    formats: dict[str, FormatMatches] = field(default_factory=dict)
    on_epoch: int = 0
    near_epoch: int = 0
    far_from_epoch: int = 0


@dataclass
class FormatCounts:
    """Filled in while one batch is parsed, and afterwards only merged. The dicts are keyed by column."""

    row_count: int = 0
    times: TimeFormatCounts = field(default_factory=TimeFormatCounts)
    numbers: dict[str, NumberFormatCounts] = field(default_factory=lambda: defaultdict(NumberFormatCounts))
    identities: dict[str, NumberFormatCounts] = field(default_factory=lambda: defaultdict(NumberFormatCounts))
    classes: dict[str, frozenset[str]] = field(default_factory=lambda: defaultdict(frozenset))
    scores: dict[str, frozenset[float]] = field(default_factory=lambda: defaultdict(frozenset))  # up to 3 a batch
    # Keyed by column and by what was expected there, such as "time" or "number". validation.py words each.
    examples: dict[tuple[str, str], tuple[Example, ...]] = field(default_factory=dict)
    numeric_class_columns: frozenset[str] = frozenset()  # those that store their classes as numbers
    unusable: int = 0  # rows without a time, and unrecognised rows except those that lack a prediction
    unweighted: int = 0  # rows whose weight is missing
    unknown_challenger: int = 0  # rows whose challenger's prediction is unreadable


def merge_format_counts(first: Counts, second: Counts) -> Counts:
    """Return the counts of the rows of `first` followed by those of `second`, for any of this module's types."""
    if isinstance(first, FormatCounts) and isinstance(second, FormatCounts) and second.examples:
        shifted = {
            key: tuple(Example(description, first.row_count + row_index) for description, row_index in examples)
            for key, examples in second.examples.items()
        }
        return _add(first, replace(second, examples=shifted))
    return _add(first, second)


def _add(first: Any, second: Any) -> Any:
    """Add numbers, unite sets, keep the first few of two tuples of examples, and recurse into anything else."""
    if isinstance(first, frozenset):
        return first | second
    if isinstance(first, tuple):
        return tuple(dict.fromkeys(first + second))[:MAX_EXAMPLES]
    if isinstance(first, dict):
        total = first.copy()
        total.update({key: _add(first[key], value) if key in first else value for key, value in second.items()})
        return total
    if is_dataclass(first):
        return type(first)(**_add(vars(first), vars(second)))  # type: ignore[misc]
    return first + second


def restore_separator_counts(earlier: FormatCounts, counts: FormatCounts) -> FormatCounts:
    """Return `counts` with the separators of an `earlier` pass, for columns that a file's parser has converted."""
    numbers = counts.numbers.copy()
    for column, earlier_counts in earlier.numbers.items():
        separators = numbers[column].separators
        if separators.total < numbers[column].numbers:
            numbers[column] = replace(numbers[column], separators=_add(earlier_counts.separators, separators))
    return replace(counts, numbers=numbers)


def is_rare(count: int, other_count: int) -> bool:
    """Return whether `count` values are mere exceptions among `other_count` others."""
    limit = max(MAX_RARE_COUNT, MAX_RARE_PROPORTION * (count + other_count))
    return count == 0 or (count < other_count and count <= limit)


def count_true(mask: Array | None) -> int:
    """Return the number of true entries in `mask`, of which None has none."""
    return 0 if mask is None else int(np.count_nonzero(mask))
