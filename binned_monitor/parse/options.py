"""The options under which a table is parsed, resolved once for all its rows, and notes on what they assume."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.calendar import EPOCH_FORMATS
from binned_monitor.core.formatting import format_count
from binned_monitor.core.names import MISSING_KEYS, ClassPair, make_binary_key, make_class_key, make_value_key
from binned_monitor.parse.classes import FALSE, TRUE, BinaryClasses, has_spelling_variants, resolve_binary_classes
from binned_monitor.parse.format_counts import FormatCounts, is_rare
from binned_monitor.parse.numbers import choose_decimal_separators, get_rejected_notations
from binned_monitor.parse.privacy import describe_value
from binned_monitor.parse.time_formats import (
    choose_time_format,
    collect_format_notes,
    validate_format_has_month,
)

COUNTING_AGGREGATIONS = ("count", "nunique")


class ParseOptions(NamedTuple):
    time_format: str | None
    label: ClassPair
    score: ClassPair
    decimal_separators: dict[str, str]  # of each column that is parsed as numbers
    kinds: dict[str, str]  # "number" or "category", of each drift column
    text_identities: set[str]  # counted columns that hold text, in which NA is a value
    challenger_is_numeric: bool = False  # whether it holds probabilities or scores, and not classes
    rejected_notations: Mapping[str, frozenset[int]] = {}  # of each column that is parsed as numbers
    missing_like_classes: tuple[str, ...] = ()  # the keys of multiclass classes that are spelled like a missing value
    numeric_codes: tuple[tuple[str, str], ...] = ()  # classes that are stored as numbers, each with its code as text
    keep_epoch: bool = False  # whether 1970-01-01 is a date, and not a placeholder
    assumed_separators: tuple[str, ...] = ()  # the columns whose values do not prove their decimal separator
    undecided_separators: tuple[str, ...] = ()  # the columns that both separators fit

    def reads_like(self, other: ParseOptions) -> bool:
        """Return whether these options and `other` parse every value alike."""
        remarks = {"assumed_separators": (), "undecided_separators": ()}
        return {**self._asdict(), **remarks} == {**other._asdict(), **remarks}


def resolve_parse_options(
    config: JobConfig, counts: FormatCounts, default_decimal_separator: str | None
) -> ParseOptions:
    """Return the options that `config` and a table's `counts` imply, given its format's `default_decimal_separator`."""
    validate_format_has_month(config.timestamp_format or "")
    kinds = {
        column: kind or ("number" if counts.numbers[column].is_numeric else "category")
        for column, kind in config.drift_columns.items()
    }
    challenger_is_numeric = may_have_numeric_challenger(config) and has_numeric_scores(config.challengers[0], counts)
    numbers = {column: counts.numbers[column] for column in get_numeric_columns(config, kinds, challenger_is_numeric)}
    choices = choose_decimal_separators(numbers, config.decimal_mark, default_decimal_separator)
    class_scores = [] if config.numeric_score else config.scores
    times = counts.times
    return ParseOptions(
        time_format=config.timestamp_format or choose_time_format(times),
        label=_resolve_class_pair(config, "LABEL", config.labels, counts),
        score=_resolve_class_pair(config, "SCORE", class_scores or config.challengers, counts),
        decimal_separators={column: choice.separator for column, choice in choices.items()},
        kinds=kinds,
        text_identities={
            column for column, kind in counts.identities.items() if not is_rare(kind.words, kind.numbers)
        }.intersection(get_counted_columns(config)),
        challenger_is_numeric=challenger_is_numeric,
        rejected_notations={column: get_rejected_notations(numbers[column]) for column in numbers},
        missing_like_classes=_find_missing_like_classes(config, counts) if config.task.is_multiclass else (),
        numeric_codes=_match_numeric_codes(config, counts) if config.task.is_multiclass else (),
        # Many systems write 1970-01-01 for no time. It is a date if other rows are near it, or there are none.
        keep_epoch=times.on_epoch > 0 and (times.near_epoch > 0 or times.far_from_epoch == 0),
        assumed_separators=tuple(column for column, choice in choices.items() if choice.assumed),
        undecided_separators=tuple(column for column, choice in choices.items() if choice.undecided),
    )


def get_numeric_columns(config: JobConfig, kinds: Mapping[str, str | None], challenger_is_numeric: bool) -> list[str]:
    """Return the columns of `config` that are parsed as numbers, with each drift column in `kinds` that may be one."""
    columns = [*config.probabilities.values(), *config.correlation_columns, *config.banded_columns]
    columns += [column for column, name in config.numeric_aggs_to_calc if name not in COUNTING_AGGREGATIONS]
    columns += [column for column, kind in kinds.items() if kind != "category"]
    if config.weight_column_name:
        columns.append(config.weight_column_name)
    if config.numeric_score:
        columns += config.scores
    if challenger_is_numeric:
        columns += config.challengers
    if not config.task.is_classification:
        columns += [*config.labels, *config.scores, *config.challengers]
    return list(dict.fromkeys(columns))


def get_counted_columns(config: JobConfig) -> list[str]:
    """Return the columns whose values `config` counts."""
    return list(dict.fromkeys(column for column, name in config.numeric_aggs_to_calc if name in COUNTING_AGGREGATIONS))


def get_verbatim_columns(config: JobConfig, options: ParseOptions) -> list[str]:
    """Return the columns that a file's parser must leave as text under `config` and `options`, as 01 is not 1."""
    columns = [*config.categorical_segment_columns, *get_counted_columns(config)]
    columns += [column for column, kind in options.kinds.items() if kind == "category"]
    if config.entity_column_name:
        columns.append(config.entity_column_name)
    if config.task.is_multiclass:
        columns += [*config.labels, *config.scores, *config.challengers]
    # As a number, October in 2024.10 would become January.
    if options.time_format and options.time_format not in EPOCH_FORMATS:
        columns.append(config.timestamp_column)
    return columns


def may_have_numeric_challenger(config: JobConfig) -> bool:
    """Return whether `config` has a challenger and could use its scores or probabilities."""
    return bool(config.challengers) and config.task.is_binary and (config.numeric_score or config.needs_probability)


def has_numeric_scores(column: str, counts: FormatCounts) -> bool:
    """Return whether `counts` show that the numbers in `column` are more than the codes of two classes."""
    values = counts.scores[column]
    return counts.numbers[column].is_numeric and (len(values) > 2 or any(value % 1 for value in values))


def _list_given_keys(config: JobConfig, role: str) -> list[Sequence[str]]:
    """Return the keys that `config` lists as false and as true for `role`, LABEL or SCORE."""
    names = (f"{role}_FALSE_VALUE", f"{role}_TRUE_VALUE")
    return [getattr(config, name.lower()) if name in config.given else () for name in names]


def _resolve_class_pair(config: JobConfig, role: str, columns: list[str], counts: FormatCounts) -> ClassPair:
    if not (config.task.is_binary and columns):
        return ClassPair("false", "true")
    false, true = _list_given_keys(config, role)
    other_names = [name for name in counts.classes[columns[0]] if make_binary_key(name) not in (*false, *true)]
    return resolve_binary_classes(config.get_class_pair(role), other_names)


def get_binary_classes(config: JobConfig, options: ParseOptions, role: str) -> BinaryClasses:
    """Return the classes of `role`, LABEL or SCORE: those that `config` lists, or else those in `options`."""
    (false, true), pair = _list_given_keys(config, role), options.label if role == "LABEL" else options.score
    return BinaryClasses(false or [pair.false], true or [pair.true])


def iter_binary_columns(config: JobConfig, options: ParseOptions) -> Iterator[tuple[str, str, BinaryClasses]]:
    """Yield each column that holds one of two classes under `config` and `options`, its role, and those classes."""
    if not config.task.is_binary:
        return
    scores = [] if config.numeric_score else config.scores
    challengers = [] if options.challenger_is_numeric else config.challengers
    for role, columns in (("LABEL", config.labels), ("SCORE", scores + challengers)):
        yield from ((column, role, get_binary_classes(config, options, role)) for column in columns)


def _get_class_keys(columns: list[str], counts: FormatCounts) -> set[str]:
    return {make_class_key(name) for column in columns for name in counts.classes[column]}


def _find_missing_like_classes(config: JobConfig, counts: FormatCounts) -> tuple[str, ...]:
    """A word such as None is a class if both labels and predictions use it, or if it has a probability column."""
    shared_keys = _get_class_keys(config.labels, counts) & _get_class_keys(config.scores, counts)
    return tuple(sorted(MISSING_KEYS & {*shared_keys, *config.probabilities} - {""}))


def _match_numeric_codes(config: JobConfig, counts: FormatCounts) -> tuple[tuple[str, str], ...]:
    """A numeric column has lost its zeros, so its 1 is another column's 01, if only that code has the value."""
    columns = [*config.labels, *config.scores, *config.challengers]
    numeric = [column for column in columns if column in counts.numeric_class_columns]
    codes = _get_class_keys([column for column in columns if column not in numeric], counts).union(config.probabilities)
    codes_by_value = defaultdict(list)
    for code in codes:
        codes_by_value[make_value_key(code)].append(code)
    numbers = sorted(_get_class_keys(numeric, counts) - codes)
    return tuple((number, codes_by_value[number][0]) for number in numbers if len(codes_by_value[number]) == 1)


def get_class_display_names(config: JobConfig, counts: FormatCounts) -> dict[str, str]:
    """Return the name of each class key in `counts`: the first spelling in the labels of `config`, or in its scores."""
    columns = config.scores + config.labels
    return {make_class_key(name): name for column in columns for name in sorted(counts.classes[column], reverse=True)}


def get_true_outcome_values(config: JobConfig, options: ParseOptions, counts: FormatCounts) -> list[str]:
    """Return the labels in `counts` that are true under `config` and `options`, as the table spells them."""
    if not (config.task.is_binary and config.labels):
        return []
    return get_binary_classes(config, options, "LABEL").select_names(counts.classes[config.labels[0]], TRUE)


def collect_parse_notes(config: JobConfig, options: ParseOptions, counts: FormatCounts) -> Iterator[str]:
    """Yield a note for each assumption in `options` that `config` does not state, and for unreadable `counts`."""
    if not config.timestamp_format:
        yield from collect_format_notes(config.timestamp_column, counts.times)
    for column in options.assumed_separators:
        decimal, thousands = ("comma", "point") if options.decimal_separators[column] == "," else ("point", "comma")
        yield (
            f"Numbers in column {column!r} read both ways. It was assumed that a {decimal} marks decimals and a"
            f" {thousands} thousands. Set DECIMAL_MARK to confirm or change that."
        )
    for column in options.decimal_separators:
        if unreadable := counts.numbers[column].unreadable:
            yield f"Column {column!r} has no readable number in {format_count(unreadable, 'row')}, taken as missing."
    for column, role, classes in iter_binary_columns(config, options):
        for side, side_class, keys in (("false", FALSE, classes.false), ("true", TRUE, classes.true)):
            is_inferred = side not in keys and f"{role}_{side.upper()}_VALUE" not in config.given
            names = classes.select_names(counts.classes[column], side_class) if is_inferred else []
            if names and column not in config.challengers:
                yield f"In column {column!r}, {describe_value(names[0], True)} was taken as the {side} value."
    if config.task.is_multiclass:
        yield from _collect_multiclass_notes(config, options, counts)


def _collect_multiclass_notes(config: JobConfig, options: ParseOptions, counts: FormatCounts) -> Iterator[str]:
    names = get_class_display_names(config, counts)
    # Of the words for a missing value, None is the one that often names a class.
    for key in sorted(names.keys() & {"none", *options.missing_like_classes} - config.probabilities.keys()):
        meaning = "a class" if key in options.missing_like_classes else "missing"
        yield f"{names[key]!r} was taken as {meaning}. It is a class only if labels and predictions both hold it."
    labels, predictions = _get_class_keys(config.labels, counts), _get_class_keys(config.scores, counts)
    unmatched = (labels ^ predictions).difference(*options.numeric_codes)
    if has_spelling_variants(labels | predictions) or len(set(map(make_value_key, unmatched))) < len(unmatched):
        yield "Some labels or predictions differ only in width, spacing or zeros, as in 01 and 1. They are two classes."
