"""Parses one batch: each column by its type, and then outcomes, predictions, weights and the state of each row."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, Dict

import numpy as np
import pandas as pd

from binned_monitor.aggregate.aggregate import validate_segment_count
from binned_monitor.aggregate.specs import UNLABELLED, UNRECOGNISED, Numbers, ParsedColumn
from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.arrays import Array
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_values
from binned_monitor.core.names import BINARY_NAMES, MISSING_KEYS, make_class_key, normalize_category, normalize_name
from binned_monitor.parse.classes import (
    MAX_CLASSES,
    MISSING,
    TRUE,
    UNKNOWN,
    is_spreadsheet_error,
    make_class_limit_error,
)
from binned_monitor.parse.columns import (
    expand_to_rows,
    factorize_column,
    get_objects,
    merge_equal_names,
    prepare_column,
    round_to_dtype,
)
from binned_monitor.parse.format_counts import MAX_EXAMPLES, Example, FormatCounts, count_true
from binned_monitor.parse.numbers import parse_identities, parse_numbers
from binned_monitor.parse.options import (
    ParseOptions,
    get_binary_classes,
    get_counted_columns,
    get_numeric_columns,
    has_numeric_scores,
    may_have_numeric_challenger,
)
from binned_monitor.parse.privacy import MAX_QUOTED_CLASSES, describe_value
from binned_monitor.parse.time_text import NO_TIME
from binned_monitor.parse.timestamps import parse_timestamps
from binned_monitor.parse.validation import validate_not_identifier

# A probability no further than this outside 0 to 1 is a rounding error.
PROBABILITY_TOLERANCE = 1e-4
# The number of invalid rows in a batch from which examples are taken.
EXAMPLE_SAMPLE_SIZE = 200
# In a batch of this size, an identifier is rejected before its values are normalized, which would be slow.
MIN_ROWS_FOR_IDENTIFIER_CHECK = 50_000
_NUMERIC_KINDS = ("integer", "floating", "mixed-integer-float")

Batch = Dict[str, pd.Series]


def count_rows(batch: Batch) -> int:
    """Return the number of rows in `batch`."""
    return max(map(len, batch.values()), default=0)


def prepare_batch(batch: Batch, special_values: Mapping[str, Sequence[Any]]) -> Batch:
    """Return `batch` with the `special_values` of each column as missing values, however its name is spelled."""
    values_by_key: dict[str, list[Any]] = {}
    for name, values in special_values.items():
        values_by_key.setdefault(normalize_name(name), []).extend(values)
    return {name: prepare_column(column, values_by_key.get(normalize_name(name), ())) for name, column in batch.items()}


class BatchParser:
    """Parses the rows of `batch` that have a time under `options`, and records their formats in `counts`."""

    def __init__(self, batch: Batch, config: JobConfig, options: ParseOptions, counts: FormatCounts) -> None:
        self.options, self.counts = options, counts
        self.batch = prepare_batch(batch, config.special_values)
        counts.row_count = count_rows(batch)
        self._numbers: dict[str, Numbers] = {}
        self.untimed_mask: Array | None = None  # the rows of `batch` without a usable time, if there are any
        name = config.timestamp_column
        if name not in batch:
            self.times, self.time_range = np.zeros(counts.row_count, np.int64), (0, 0)
            return
        (self.times, bounds), counts.times = parse_timestamps(
            self.batch[name], config.timestamp_format, options.time_format, config.timezone, options.keep_epoch
        )
        if bounds is None and not (has_time := self.times != NO_TIME).all():
            self.record_examples(name, "time", ~has_time)
            self.batch = {name: column[has_time] for name, column in self.batch.items()}
            self.times, self.untimed_mask = self.times[has_time], ~has_time
            counts.unusable = counts.row_count - len(self.times)
        self.time_range = bounds or ((int(self.times.min()), int(self.times.max())) if len(self.times) else (0, 0))

    def record_examples(self, name: str, expected: str, is_invalid: Array | None, has_classes: bool = False) -> None:
        """Describe the first values of column `name` that `is_invalid` marks as not of the `expected` kind.

        Short text is quoted if it repeats, or if the column `has_classes`.
        """
        if is_invalid is None or not is_invalid.any():
            return
        indices = np.flatnonzero(is_invalid)[:EXAMPLE_SAMPLE_SIZE]
        values = list(map(str, get_objects(self.batch[name].iloc[indices])))
        row_indices = indices if self.untimed_mask is None else np.flatnonzero(~self.untimed_mask)[indices]
        may_be_class = has_classes or len(set(values)) <= min(MAX_QUOTED_CLASSES, len(values) / 5)
        first_rows: dict[str, int] = {}
        for value, row_index in zip(values, row_indices.tolist()):
            if len(first_rows) < MAX_EXAMPLES and normalize_name(value) not in MISSING_KEYS:
                first_rows.setdefault(describe_value(value, may_be_class), row_index)
        self.counts.examples[name, expected] = tuple(map(Example._make, first_rows.items()))

    def parse_numbers(self, name: str) -> Numbers:
        """Return column `name` as numbers."""
        if name not in self._numbers:
            separator, notations = self.options.decimal_separators.get(name), self.options.rejected_notations.get(name)
            self._numbers[name], self.counts.numbers[name] = parse_numbers(self.batch[name], separator, notations)
            self.record_examples(name, "number", self._numbers[name].unreadable)
        return self._numbers[name]

    def parse_probabilities(self, name: str) -> Numbers:
        """Return column `name` as numbers from 0 to 1. Others only stop the job after the scan, as 1,000 may be 1."""
        numbers = self.parse_numbers(name)
        if not (np.fmin.reduce(numbers.values) < 0 or np.fmax.reduce(numbers.values) > 1):
            return numbers
        values = np.clip(numbers.values, 0, 1)
        is_outside = np.abs(values - numbers.values) > PROBABILITY_TOLERANCE
        if not is_outside.any():
            return numbers._replace(values=values)
        self.record_examples(name, "probability", is_outside)
        values[is_outside] = np.nan
        return Numbers(values, present=~np.isnan(values), unreadable=is_outside)

    def parse_classes(self, name: str) -> tuple[Array, list[str]]:
        """Return each row's index among the values of column `name`, or -1 where it is missing, and those values."""
        codes, values = factorize_column(self.batch[name])
        # Several spellings may be one class, so the exact limit is only checked after the scan.
        if len(values) > 4 * MAX_CLASSES:
            raise make_class_limit_error(name)
        names = [normalize_category(value) for value in values]
        self.counts.classes[name] = frozenset(filter(None, names))
        if pd.api.types.infer_dtype(np.asarray(values, object), skipna=True) in _NUMERIC_KINDS:
            self.counts.numeric_class_columns |= {name}
        return codes, names

    def parse_categories(self, name: str, missing_name: str | None) -> tuple[Array, list[str]]:
        """Return each row's index among the categories of column `name`, and those categories.

        A missing value is the category `missing_name`, or gets the index -1 if that is None.
        """
        codes, values = factorize_column(self.batch[name])
        return merge_equal_names(codes, map(normalize_category, values), missing_name)

    def parse_identities(self, name: str) -> Array:
        """Return floats that are equal where the values of column `name` are, and NaN where they are missing."""
        if name in self.options.decimal_separators:
            return self.parse_numbers(name).values
        is_numeric = name not in self.options.text_identities
        identities, self.counts.identities[name] = parse_identities(self.batch[name], is_numeric)
        return identities


class Rows:
    """The ParsedBatch of the rows of `batch` that have a time. Their formats are recorded in `counts`."""

    def __init__(self, batch: Batch, config: JobConfig, options: ParseOptions, counts: FormatCounts) -> None:
        self.config, self.parse_options, self.counts = config, options, counts
        self.task, self.predicts_classes = config.task, config.predicts_classes
        self.parser = BatchParser(batch, config, options, counts)
        self.batch, self.times = self.parser.batch, self.parser.times
        self.size = len(self.times)
        if not self.size:
            return
        for name in config.drift_columns:
            if options.kinds[name] == "category":
                validate_not_identifier(config, name, self._count_identifiers(name), self.size)
        numeric_columns = get_numeric_columns(config, config.drift_columns, options.challenger_is_numeric)
        self.numbers = {name: self.parser.parse_numbers(name) for name in numeric_columns}
        self.identities = {name: self.parser.parse_identities(name) for name in get_counted_columns(config)}

        self.names = BINARY_NAMES if self.task.is_binary else sorted(config.probabilities)
        self.probability = self._parse_probabilities([column for _, column in sorted(config.probabilities.items())])
        self.actual = self._parse_role(config.labels, "LABEL")
        self.predicted, self.ranks = self._parse_predictions()
        self.weights, unweighted = self._parse_weights()
        required = [self.predicted] if config.scores else []
        required += [self.probability] if config.needs_probability else []
        self.unscored = _unite_masks(missing for _, missing, _ in required)
        unknown = [column.unknown for column in (self.actual, *required)]
        unusable = _unite_masks([*unknown, self.unscored, unweighted])
        counts.unusable += count_true(unusable) - count_true(self.unscored)
        self.state = self._compute_states(unusable)
        self.used = None if self.state.max() < UNLABELLED else self.state < UNLABELLED

        self.challenger_ranks: Array | None = None
        if config.challengers:
            self.challenger, self.challenger_ranks = self._parse_challenger(config.challengers)
            _, challenger_missing, challenger_unknown = self.challenger
            counts.unknown_challenger = count_true(challenger_unknown)
            unpaired = _unite_masks([challenger_missing, challenger_unknown, self.state >= UNLABELLED])
            self.paired = np.ones(self.size, bool) if unpaired is None else ~unpaired

    def categories(self, name: str, missing_name: str | None) -> tuple[Array, list[str]]:
        """Return each row's index among the categories of column `name`, and those categories."""
        if missing_name:
            # Several spellings may be one segment, so this only catches gross cases.
            validate_segment_count(name, self._count_identifiers(name) // 10)
        return self.parser.parse_categories(name, missing_name)

    def _count_identifiers(self, name: str) -> int:
        """Return the number of distinct values in column `name` if its first rows seldom repeat, or else 0."""
        column = self.batch[name]
        if self.size >= MIN_ROWS_FOR_IDENTIFIER_CHECK and len(factorize_column(column.iloc[:500])[1]) > 450:
            return len(factorize_column(column)[1])
        return 0

    def _parse_amounts(self, columns: list[str]) -> ParsedColumn:
        return _stack_numbers([self.parser.parse_numbers(name) for name in columns])

    def _parse_probabilities(self, columns: list[str]) -> ParsedColumn:
        self.numbers.update({name: self.parser.parse_probabilities(name) for name in columns})
        probabilities = _stack_numbers([self.numbers[name] for name in columns])
        if len(columns) > 1:
            sums = probabilities.values.sum(axis=0)
            # The tolerance allows for rounding to two decimals.
            is_invalid = np.abs(sums - 1) > min(0.005 * len(columns), 0.02) + 1e-9
            if is_invalid.any():
                raise MonitorError(
                    f"Columns {format_values(columns, 10)} must add up to 1 in each row, but one row has"
                    f" {sums[is_invalid][0]:.6g}."
                )
        return probabilities

    def _parse_role(self, columns: list[str], role: str) -> ParsedColumn:
        """Return `columns` as the task's outcomes or predictions. `role` is LABEL or SCORE."""
        if not columns:
            return ParsedColumn(np.zeros(self.size, np.uint8))
        if not self.task.is_classification:
            return self._parse_probabilities(columns) if self.task.is_distribution else self._parse_amounts(columns)
        codes, names = self.parser.parse_classes(columns[0])
        if self.task.is_binary:
            classes = get_binary_classes(self.config, self.parse_options, role)
            parsed = _split_binary_classes(classes.classify_rows(codes, names))
        else:
            parsed = self._index_classes(codes, names, role == "LABEL" and self.config.needs_probability)
        expected = role if self.task.is_binary else "class"
        self.parser.record_examples(columns[0], expected, parsed.unknown, len(names) <= MAX_QUOTED_CLASSES)
        return parsed

    def _index_classes(self, codes: Array, names: list[str], needs_probability: bool) -> ParsedColumn:
        """Return each row's index in self.names, which gains the classes among `names` that it lacks."""
        options, keys = self.parse_options, [make_class_key(name) for name in names]
        is_error = np.array([is_spreadsheet_error(key) for key in keys], bool)
        unknown = expand_to_rows(is_error, codes, False) if is_error.any() else np.zeros(self.size, bool)
        missing_keys = MISSING_KEYS.difference(options.missing_like_classes).union(filter(is_spreadsheet_error, keys))
        aliases = {**dict.fromkeys(missing_keys, ""), **dict(options.numeric_codes)}
        codes, keys = merge_equal_names(codes, [aliases.get(key, key) for key in keys], None)
        self.names = list(dict.fromkeys(self.names + keys))
        indices = expand_to_rows(pd.Index(self.names, dtype=object).get_indexer(pd.Index(keys, dtype=object)), codes, 0)
        missing = (codes < 0) & ~unknown
        if needs_probability:
            # The classes that have a probability column come first in self.names.
            unknown |= indices >= len(self.config.probabilities)
        return ParsedColumn(indices, missing, unknown)

    def _parse_predictions(self) -> tuple[ParsedColumn, Array]:
        """Return the predictions, and the numbers that rank the rows."""
        config = self.config
        if config.numeric_score:
            scores = self._parse_amounts(config.scores)
            self.counts.scores[config.scores[0]] = _sample_distinct_values(scores.values[0])
            return self._apply_threshold(config.scores[0], scores)
        if config.threshold is not None and config.probabilities:
            return self._apply_threshold(config.probabilities[""], self.probability)
        return self._parse_role(config.scores, "SCORE"), self.probability.values

    def _apply_threshold(self, name: str, scores: ParsedColumn) -> tuple[ParsedColumn, Array]:
        """Return the classes that THRESHOLD makes of `scores`, and the scores signed so that higher means true."""
        is_reversed = self.config.score_direction == "lower"
        # Without a threshold no metric reads the classes.
        is_true = np.zeros(self.size, bool)
        if self.config.threshold is not None:
            threshold = round_to_dtype(self.config.threshold, self.batch[name].dtype)
            is_true = scores.values[0] <= threshold if is_reversed else scores.values[0] >= threshold
        return scores._replace(values=is_true.view(np.uint8)), -scores.values if is_reversed else scores.values

    def _parse_weights(self) -> tuple[Array | None, Array | None]:
        """Return the weights, with 0 for a missing one, and the mask of those that are missing."""
        name = self.config.weight_column_name
        if not name:
            return None, None
        weights = self.numbers[name].values
        self.parser.record_examples(name, "weight", weights < 0)
        is_missing = np.isnan(weights)
        self.counts.unweighted = count_true(is_missing)
        return np.where(weights > 0, weights, 0.0), is_missing

    def _compute_states(self, unusable: Array | None) -> Array:
        outcomes, unlabelled, _ = self.actual
        state = outcomes * np.uint8(2) + self.predicted.values if self.task.is_binary else np.zeros(self.size, np.uint8)
        if unlabelled is not None:
            state[unlabelled] = UNLABELLED
        if unusable is not None:
            state[unusable] = UNRECOGNISED
        return state

    def _parse_challenger(self, columns: list[str]) -> tuple[ParsedColumn, Array | None]:
        """Return the challenger's predictions, and the numbers by which it ranks the rows if it has any."""
        config, name = self.config, columns[0]
        if may_have_numeric_challenger(config):
            self.counts.scores[name] = _sample_distinct_values(self.parser.parse_numbers(name).values)
        if self.parse_options.challenger_is_numeric:
            # Ranking metrics alone can compare scores on any scale.
            by_metric = any(metric.needs_probability and not metric.ranks for metric in config.metrics)
            is_probability = not config.numeric_score and (config.threshold is not None or by_metric)
            scores = self._parse_probabilities(columns) if is_probability else self._parse_amounts(columns)
            return self._apply_threshold(name, scores)
        if has_numeric_scores(name, self.counts):
            # These are too many for classes, and the next pass will parse them as numbers.
            return _split_binary_classes(np.full(self.size, UNKNOWN, np.uint8)), None
        return self._parse_role(columns, "SCORE"), None


def _unite_masks(masks: Iterable[Array | None]) -> Array | None:
    """Return the union of `masks`, or None if it is empty."""
    non_empty = [mask for mask in masks if mask is not None and mask.any()]
    return reduce(np.logical_or, non_empty) if non_empty else None


def _stack_numbers(columns: Sequence[Numbers]) -> ParsedColumn:
    """Return `columns` as one matrix. A row is missing if all its values are, and unknown if only some are numbers."""
    values = columns[0].values[None] if len(columns) == 1 else np.array([numbers.values for numbers in columns])
    unreadable = [numbers.unreadable for numbers in columns if numbers.unreadable is not None]
    if not unreadable:
        return ParsedColumn(values)
    is_nan = np.isnan(values)
    missing = is_nan.all(axis=0) & ~np.any(unreadable, axis=0)
    return ParsedColumn(values, missing, is_nan.any(axis=0) & ~missing)


def _split_binary_classes(classes: Array) -> ParsedColumn:
    if classes.max() <= TRUE:
        return ParsedColumn(classes)
    return ParsedColumn((classes == TRUE).view(np.uint8), classes == MISSING, classes == UNKNOWN)


def _sample_distinct_values(values: Array) -> frozenset[float]:
    """Return up to three distinct `values`, which is enough to tell scores from two classes."""
    minimum, maximum = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    if np.isnan(minimum):
        return frozenset()
    first_between = np.argmax((values > minimum) & (values < maximum))
    return frozenset([minimum, maximum, float(np.nan_to_num(values[first_between], nan=minimum))])
