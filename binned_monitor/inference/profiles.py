"""Profiles columns, so that "*", the schema and suggestions can tell numbers, classes, times and identifiers apart."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import add
from typing import Any

import numpy as np
import pandas as pd

from binned_monitor.aggregate.aggregate import MAX_SEGMENTS
from binned_monitor.core.arrays import Array
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.names import MISSING_KEYS, make_binary_key, normalize_category
from binned_monitor.io.headers import find_column_index
from binned_monitor.io.source import Request, Source
from binned_monitor.parse.columns import count_codes, factorize_column, get_stored_numbers
from binned_monitor.parse.numbers import BOOLEAN, read_numbers
from binned_monitor.parse.privacy import count_account_numbers, has_email_address, looks_like_identifier
from binned_monitor.parse.rows import Batch, prepare_batch
from binned_monitor.parse.time_text import NO_TIME
from binned_monitor.parse.timestamps import parse_timestamps

# A batch with more distinct values is profiled by these first ones.
MAX_PROFILED_VALUES, MAX_PROFILED_DATES = 2000, 100
# A kind of value that this proportion of the rows hold is the column's kind.
DOMINANT_PROPORTION = 0.95
# A column with fewer distinct values holds categories, whatever its name.
MIN_IDENTIFIER_VALUES = 50
# Integers that never repeat, where random ones would give this many equal pairs, are serial numbers.
MIN_EXPECTED_COLLISIONS = 20

_TIME_WORDS = {"date", "time", "timestamp", "datetime", "ts", "dt", "year", "yr", "day", "month", "at", "epoch"}
# yyyymm, yyyymmdd, and recent seconds and milliseconds since 1970. No amount stays within one of these.
_TIME_RANGES = ((190001, 210012), (19000101, 21001231), (1e9, 2.2e9), (1e12, 2.2e12))
YEAR_RANGE = (1900, 2100)
# Years, a spreadsheet's days, and any seconds and milliseconds. These are times only if the name says so too.
_NAMED_TIME_RANGES = (YEAR_RANGE, (3e4, 6e4), (6e8, 5e9), (6e11, 5e12))
_IDENTIFIER_WORDS = {"id", "uuid", "guid", "key", "unnamed", "mrn", "ssn", "iban", "passport"}
# These make an identifier only at the end of a name: account_no is one, and account_balance is not.
_IDENTIFIER_SUFFIXES = {"index", "account", "acct", "card", "phone", "email", "name", "user", "no", "number"}


def _add_values(first: Counter[str] | None, second: Counter[str] | None) -> Counter[str] | None:
    return None if first is None or second is None or len(total := first + second) >= MAX_SEGMENTS else total


_MERGE_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("row_count", "present_count", "number_count", "date_count", "identifier_count"), add),
    **dict.fromkeys(("maximum", "has_commas", "has_emails", "is_nested", "is_serial"), max),
    **dict.fromkeys(("minimum", "is_integer"), min),
    "values": _add_values,
}


@dataclass(frozen=True)
class Profile:
    """Statistics of one column, which can be merged over batches and tables."""

    name: str
    row_count: int = 0
    present_count: int = 0  # the rows that are not missing, of which the next three are subsets
    number_count: int = 0
    date_count: int = 0
    identifier_count: int = 0  # those that have the form of an account number, a UUID or the like
    minimum: float = np.inf
    maximum: float = -np.inf
    values: Counter[str] | None = field(default_factory=Counter)  # row counts; None if too many for segments
    is_integer: bool = True
    has_commas: bool = False  # in numbers, where they could separate decimals or thousands
    has_emails: bool = False
    is_nested: bool = False
    is_serial: bool = False  # whether it numbers the rows

    def merge(self, other: Profile) -> Profile:
        """Return the profile of the rows of this one and of `other`."""
        merged = {name: merge(getattr(self, name), getattr(other, name)) for name, merge in _MERGE_FUNCTIONS.items()}
        return replace(self, **merged)

    @cached_property
    def words(self) -> list[str]:
        """The words of the name, which may be in snake_case or camelCase."""
        return re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", self.name).lower())

    @property
    def is_numeric(self) -> bool:
        # Many distinct numbers are measurements, even beside much text such as "<5".
        min_proportion = 0.5 if self.values is None else DOMINANT_PROPORTION
        return self.present_count > 0 and self.number_count >= min_proportion * self.present_count

    @property
    def is_in_unit_interval(self) -> bool:
        return self.lies_in([(-1e-6, 1 + 1e-6)])

    def lies_in(self, ranges: Iterable[tuple[float, float]]) -> bool:
        """Return whether the column is numeric and stays within one of `ranges`."""
        return self.is_numeric and any(low <= self.minimum and self.maximum <= high for low, high in ranges)

    @property
    def is_time(self) -> bool:
        if self.present_count and self.date_count >= 0.8 * self.present_count:
            return True
        is_named = not _TIME_WORDS.isdisjoint(self.words)
        return (self.is_integer and self.lies_in(_TIME_RANGES)) or (is_named and self.lies_in(_NAMED_TIME_RANGES))

    @property
    def is_unique(self) -> bool:
        """Whether the values seldom repeat and measure nothing, as with serial numbers and free text."""
        is_varied = self.values is None or len(self.values) >= max(MIN_IDENTIFIER_VALUES, 0.5 * self.present_count)
        return self.is_serial or (is_varied and not self.is_numeric)

    @property
    def is_identifier(self) -> bool:
        """Whether the form of the values or the name shows that they identify someone, even if they repeat."""
        if self.has_emails or 2 * self.identifier_count > self.present_count:
            return True
        is_named = _IDENTIFIER_WORDS.intersection(self.words) or _IDENTIFIER_SUFFIXES.intersection(self.words[-1:])
        return bool(is_named) and self.is_integer and (self.values is None or len(self.values) >= MIN_IDENTIFIER_VALUES)

    @cached_property
    def class_counts(self) -> Counter[str]:
        """The row count of each class key, under which True, 1 and yes are one. It is empty if values is None."""
        counts: Counter[str] = Counter()
        for value, row_count in (self.values or {}).items():
            counts[make_binary_key(value)] += row_count
        return counts

    @property
    def classes(self) -> set[str]:
        return set(self.class_counts)

    @property
    def is_two_valued(self) -> bool:
        """Whether there are one or two classes, apart from a few ties or typing errors."""
        counts = [count for _, count in self.class_counts.most_common()]
        if len(counts) <= 2:
            return bool(counts)
        return sum(counts[:2]) >= DOMINANT_PROPORTION * self.present_count and counts[2] < 0.2 * counts[1]


def profile_columns(
    names: Sequence[str], sources: Sequence[Source], special_values: Mapping[str, Sequence[Any]]
) -> dict[str, Profile]:
    """Return the profile of each of `names` over all rows of the `sources` that have it, without `special_values`."""
    parts = []
    for source in sources:
        indices = {name: index for name in names if (index := find_column_index(name, source.columns)) is not None}
        parts.append({name: Profile(name) for name in indices})
        profile_batch = partial(_profile_batch, special_values)
        parts.append(source.fold(Request(indices, {}, []), profile_batch, _merge_profiles) if indices else {})
    return _merge_profiles(parts)


def _profile_batch(special_values: Mapping[str, Sequence[Any]], batch: Batch) -> dict[str, Profile]:
    return {name: profile_column(name, column, special_values) for name, column in batch.items()}


def _merge_profiles(parts: Iterable[dict[str, Profile]]) -> dict[str, Profile]:
    total: dict[str, Profile] = {}
    for part in parts:
        total.update({name: total[name].merge(profile) if name in total else profile for name, profile in part.items()})
    return total


def profile_column(name: str, column: pd.Series, special_values: Mapping[str, Sequence[Any]] | None = None) -> Profile:
    """Return the profile of `column`, which is called `name`, without its entry in `special_values`."""
    try:
        column = prepare_batch({name: column}, special_values or {})[name]
        numbers = None if column.dtype.kind == "b" else get_stored_numbers(column)
        return _profile_text(name, column) if numbers is None else _profile_numbers(name, numbers)
    except MonitorError:
        return Profile(name, len(column), is_nested=True)


def _profile_numbers(name: str, numbers: Array) -> Profile:
    finite = numbers[np.isfinite(numbers)]
    sample = finite[:MAX_PROFILED_VALUES]
    distinct_count, values = len(pd.unique(sample)), None
    if distinct_count < MAX_SEGMENTS and len(counts := pd.Series(finite).value_counts(sort=False)) < MAX_SEGMENTS:
        values = Counter(dict(zip(map(normalize_category, counts.index), counts.tolist())))
    minimum, maximum = float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))
    is_integer = bool((finite == np.floor(finite)).all())
    # By the birthday problem, n draws from r integers hold about n * n / 2r equal pairs.
    is_dense = is_integer and len(finite) ** 2 / (2 * (maximum - minimum + 1)) >= MIN_EXPECTED_COLLISIONS
    return Profile(
        name=name,
        row_count=len(numbers),
        present_count=len(numbers) - int(np.isnan(numbers).sum()),
        number_count=len(finite),
        identifier_count=count_account_numbers(sample) * len(finite) // max(len(sample), 1),
        minimum=minimum,
        maximum=maximum,
        values=values,
        is_integer=is_integer,
        is_serial=is_dense and distinct_count == len(sample) and len(pd.unique(finite)) == len(finite),
    )


def _profile_text(name: str, column: pd.Series) -> Profile:
    codes, distinct = factorize_column(column)
    all_counts = count_codes(codes, len(distinct))
    values: Counter[str] = Counter()
    for value, row_count in zip(map(normalize_category, distinct[:MAX_PROFILED_VALUES]), all_counts.tolist()):
        if value.casefold() not in MISSING_KEYS:
            values[value] += row_count
    texts = np.array(list(values), object)
    counts = np.array(list(values.values())) * all_counts.sum() / max(all_counts[:MAX_PROFILED_VALUES].sum(), 1)
    with_point, with_comma, notation = read_numbers(texts)
    numbers = np.where(np.isfinite(with_point), with_point, with_comma)
    # A leading zero marks a code.
    is_code = np.array([re.match(r"0\d", text) is not None for text in texts], bool)
    is_number = np.isfinite(numbers) & (notation != BOOLEAN) & ~is_code
    words, word_counts = texts[~is_number], counts[~is_number]
    profile = _profile_numbers(name, numbers[is_number])
    identifier_count = word_counts[np.array([looks_like_identifier(word) for word in words], bool)].sum()
    return replace(
        profile,
        row_count=len(column),
        present_count=round(counts.sum()),
        number_count=round(counts[is_number].sum()),
        date_count=round(word_counts.sum() * _estimate_date_proportion(words, word_counts)),
        identifier_count=round(identifier_count + (counts[is_number].sum() if profile.identifier_count else 0)),
        values=values if len(values) < MAX_SEGMENTS else None,
        has_commas=any("," in text for text in texts[is_number]),
        has_emails=any(map(has_email_address, words)),
        is_serial=profile.is_serial and len(distinct) == all_counts.sum(),
    )


def _estimate_date_proportion(texts: Array, row_counts: Array) -> float:
    texts, row_counts = texts[:MAX_PROFILED_DATES], row_counts[:MAX_PROFILED_DATES]
    if not len(texts):
        return 0
    times, _ = parse_timestamps(pd.Series(texts, dtype=object), keep_epoch=True)
    return float(np.average(times.values != NO_TIME, weights=row_counts))
