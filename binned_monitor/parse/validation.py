"""Stops a job whose table cannot be parsed reliably, with an error that names the parameter to set."""

from __future__ import annotations

from collections.abc import Iterator

from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_count, join_words
from binned_monitor.core.names import make_class_key
from binned_monitor.parse.classes import FALSE, MAX_CLASSES, TRUE, UNKNOWN, make_class_limit_error
from binned_monitor.parse.format_counts import FormatCounts
from binned_monitor.parse.options import ParseOptions, get_numeric_columns, iter_binary_columns
from binned_monitor.parse.privacy import describe_value
from binned_monitor.parse.time_formats import get_ambiguous_format_error

# For each kind of value that a column must hold, what an error says that it should hold, and the remedy.
_EXPECTATIONS = {
    "time": "times. Correct them, or set TIMESTAMP_FORMAT.",
    "number": "numbers, with one decimal mark and in one notation. Correct them, or list them in SPECIAL_VALUES.",
    "probability": "values from 0 to 1. Divide percentages by 100, or name another column.",
    "weight": "weights of 0 or more. Correct them, or name another column in WEIGHT_COLUMN_NAME.",
    "LABEL": (
        "outcomes. List each in LABEL_TRUE_VALUE or LABEL_FALSE_VALUE, or in SPECIAL_VALUES if it means pending."
        " For more classes or for amounts, set TASK."
    ),
    "SCORE": (
        "predicted classes. List each in SCORE_TRUE_VALUE or SCORE_FALSE_VALUE. Name probabilities in"
        " PROBABILITY_COLUMN_NAME. To cut scores into classes, set THRESHOLD and SCORE_DIRECTION."
    ),
    "class": "classes. Correct them, or give each class a column in PROBABILITY_COLUMN_NAME.",
}


def get_time_format_error(config: JobConfig, counts: FormatCounts) -> MonitorError | None:
    """Return the error to raise if neither `config` nor `counts` decide the timestamp format, or else None."""
    return None if config.timestamp_format else get_ambiguous_format_error(config.timestamp_column, counts.times)


def get_unusable_limit(config: JobConfig, counts: FormatCounts, row_count: int) -> float:
    """Return how many of a table's `row_count` rows may be unusable under `config`.

    A weight column from the schema has passed MAX_UNUSABLE_SHARE separately, so its missing values in `counts` raise
    the limit.
    """
    missing_weights = counts.unweighted if "WEIGHT_COLUMN_NAME" in config.from_schema else 0
    return config.max_unusable_share * row_count + missing_weights


def validate_not_identifier(config: JobConfig, column: str, value_count: int, row_count: int) -> None:
    """Raise MonitorError if `config` names a drift `column` whose distinct `value_count` is near its `row_count`."""
    if value_count >= max(50, 0.9 * row_count) and column not in config.unnamed_drift_columns:
        raise MonitorError(
            f"DRIFT_COLUMNS: {column!r} looks like an identifier, with {value_count:,} different values in"
            f" {row_count:,} rows. It would always seem to drift, so leave it out."
        )


def validate_parsed_rows(config: JobConfig, options: ParseOptions, counts: FormatCounts) -> None:
    """Raise MonitorError if the `counts` of a table parsed under `options` do not fit `config`."""
    for column in options.undecided_separators:
        example = describe_value(counts.numbers[column].separators.ambiguous_examples[0])
        raise MonitorError(
            f"Column {column!r}: the separator in {example} could mark decimals or thousands."
            " Set DECIMAL_MARK to the one that marks decimals, '.' or ','."
        )
    for column, names in counts.classes.items():
        if len(names) > MAX_CLASSES and len(set(map(make_class_key, names))) > MAX_CLASSES:
            raise make_class_limit_error(column)
    invalid = [_describe_invalid(counts, *key) for key in counts.examples if key[1] in ("probability", "weight")]
    # Each later kind of error may only follow from an earlier one.
    errors = [*_check_numeric_score(config, counts), *invalid] or list(_check_both_classes(config, options, counts))
    errors = errors or list(_check_unusable_rows(config, options, counts))
    if errors:
        raise MonitorError("\n".join(errors))


def _describe_invalid(counts: FormatCounts, column: str, expected: str) -> str:
    """Return a sentence on the values of `column` that are not of the `expected` kind. Rows count from 1."""
    examples = [f"{text} in row {row_index + 1:,}" for text, row_index in counts.examples.get((column, expected), ())]
    values = ", ".join(examples) or "missing values"
    return f"Column {column!r} holds {values}, but should hold {_EXPECTATIONS[expected]}"


def _check_numeric_score(config: JobConfig, counts: FormatCounts) -> Iterator[str]:
    if not config.numeric_score:
        return
    column = config.scores[0]
    ranking_metrics = [name for name, metric in config.requested_metrics.items() if metric.ranks]
    has_two_values = len(counts.scores[column]) <= 2 < counts.numbers[column].numbers
    if not counts.numbers[column].is_numeric or (ranking_metrics and has_two_values):
        purpose = join_words(ranking_metrics) if ranking_metrics else "THRESHOLD"
        yield (
            f"Column {column!r} holds classes, not the range of numbers needed for {purpose}. Name a column of"
            f" probabilities in PROBABILITY_COLUMN_NAME, or of scores in SCORE_COLUMN_NAME, or leave out {purpose}."
        )


def _check_both_classes(config: JobConfig, options: ParseOptions, counts: FormatCounts) -> Iterator[str]:
    """A rare class under another name would otherwise pass as a few unusable rows."""
    for column, role, classes in iter_binary_columns(config, options):
        present = set(map(classes.classify, counts.classes[column]))
        absent = [f"{role}_{name}_VALUE" for name, side in (("FALSE", FALSE), ("TRUE", TRUE)) if side not in present]
        if absent and UNKNOWN in present:
            yield f"No row of column {column!r} matches {' or '.join(absent)}."
            yield _describe_invalid(counts, column, role)


def _check_unusable_rows(config: JobConfig, options: ParseOptions, counts: FormatCounts) -> Iterator[str]:
    """Check the rows, and then the columns that the user named. An input that was only inferred stops no job."""
    limit = f"of {format_count(counts.row_count, 'row')}, more than MAX_UNUSABLE_SHARE ({config.max_unusable_share:g}),"
    if counts.unusable > get_unusable_limit(config, counts, counts.row_count):
        yield f"{counts.unusable:,} {limit} cannot be used."
        columns = [config.timestamp_column, *config.labels, *config.scores, *config.probabilities.values()]
        # A class column that also drifts is read as numbers too, which says nothing about its classes.
        keys = [key for key in counts.examples if key[1] != "number" or key[0] not in counts.classes]
        yield from (_describe_invalid(counts, *key) for key in keys if key[0] in columns)
        if counts.unweighted:
            yield f"Column {config.weight_column_name!r} has no weight in {format_count(counts.unweighted, 'row')}."
    features = ["metrics_to_calc", "weight_column_name", "challenger_column_name", "correlation_columns"]
    features += [] if "SEGMENT_COLUMNS" in config.from_schema else ["segment_columns"]
    features += ["numeric_aggs_to_calc"] if "NUMERIC_AGGS_TO_CALC" in config.given else []
    kinds = {name: kind for name, kind in options.kinds.items() if name not in config.unnamed_drift_columns}
    columns = get_numeric_columns(config.restrict_to(*features), kinds, options.challenger_is_numeric)
    unreadable = {(column, "number"): counts.numbers[column].unreadable for column in columns}
    if config.challengers and config.task.is_classification and not options.challenger_is_numeric:
        unreadable[config.challengers[0], "SCORE" if config.task.is_binary else "class"] = counts.unknown_challenger
    for (column, expected), row_count in unreadable.items():
        if row_count > config.max_unusable_share * counts.row_count:
            yield f"{row_count:,} {limit} are unreadable. {_describe_invalid(counts, column, expected)}"
