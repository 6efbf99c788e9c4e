"""The table of job parameters. To add one, add a field here and a row in docs/parameters.md."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from binned_monitor.aggregate.aggregate import CROSS_SEPARATOR, MAX_SEGMENTS
from binned_monitor.config.forms import (
    decode_json,
    is_sequence,
    is_unset,
    make_choice_parser,
    make_number_parser,
    parse_boolean,
    parse_class_keys,
    parse_day_end,
    parse_day_start,
    parse_delay,
    parse_each,
    parse_list,
    parse_mapping,
    parse_number,
    parse_scalars,
    parse_text,
    parse_time_zone,
)
from binned_monitor.core.calendar import (
    EPOCH_FORMATS,
    Delay,
    Frequency,
    make_frequency_key,
    parse_unambiguous_frequency,
)
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_values
from binned_monitor.core.names import make_class_key
from binned_monitor.core.tasks import TASKS, Task
from binned_monitor.metrics.aggregations import AGGREGATIONS, PERCENTILE_PATTERN
from binned_monitor.metrics.catalog import METRIC_BY_NAME, Metric
from binned_monitor.metrics.custom import make_custom_metrics
from binned_monitor.metrics.formula import HIGHER, LOWER, NEITHER

ALERT_METHODS = ("changepoint", "cusum", "ewma", "window", "zscore", "holt_winters", "mahalanobis", "none")
LABEL_SAMPLINGS = ("random", "by_prediction", "by_outcome")
DISTANCES = ("KS", "TV", "PSI", "JS", "WASSERSTEIN")
DIRECTIONS = {"higher": HIGHER, "lower": LOWER, "neither": NEITHER}
CUSTOM_METRIC_EXAMPLE = '{"formula": "(5*FN + FP) / N", "better": "lower"}'


class Parameter(NamedTuple):
    name: str
    default: Any
    parse: Callable[[Any], Any]
    meaning: str  # a few words, for --help


def _declare(default: Any, parse: Callable[[Any], Any], meaning: str) -> Any:
    return field(metadata={"declaration": (default, parse, meaning)})


def _parse_columns(value: Any) -> str | list[str]:
    if is_sequence(value) or (isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value)):
        return [parse_text(column) for column in decode_json(value)]
    return parse_text(value)


def _parse_class_columns(value: Any) -> dict[str, str] | None:
    """Return the column of each class in value. The one class of a binary task is ''."""
    if not isinstance(value, Mapping) and not str(value).strip().startswith("{"):
        return {"": parse_text(value)}
    by_name = parse_mapping(value, '{"cat": "p_cat"}', parse_text)
    by_key = {make_class_key(name): column for name, column in by_name.items()}
    if len(by_key) < len(by_name):
        raise MonitorError(f"{format_values(by_name, 10)} name one class twice, as case and spaces do not count.")
    return by_key or None


def _parse_task(value: Any) -> Task:
    return TASKS[make_choice_parser(TASKS, "a task")(value)]


def _parse_metric_codes(value: Any) -> list[str]:
    """Return the codes in value. They are looked up once the task and the custom metrics are known."""
    return list(dict.fromkeys(code.upper() for code in parse_list(value)))


def _parse_frequencies(value: Any) -> list[Frequency]:
    by_name: dict[str, Frequency] = {}
    for frequency in parse_each(parse_unambiguous_frequency, parse_list(value)):
        name = make_frequency_key(frequency.given) if frequency.name in by_name else frequency.name
        if name in by_name:
            raise MonitorError(f"{by_name[name].given!r} and {frequency.given!r} would share the graph {name!r}.")
        by_name[name] = frequency._replace(name=name)
    if not by_name:
        raise MonitorError("give at least one frequency, such as 'W'.")
    return list(by_name.values())


def _parse_timestamp_format(value: Any) -> str:
    text = parse_text(value).strip()
    if text.lower() in EPOCH_FORMATS:
        return text.lower()
    if not re.search("%[YyGcxFD]", text):
        names = ", ".join(EPOCH_FORMATS)
        raise MonitorError(f"expected a format with a year, such as '%d/%m/%Y', or one of {names}, not {text!r}.")
    return text


def _parse_label(value: Any) -> str:
    """Return value, one outcome such as 0, false or "no event", as text."""
    labels = parse_scalars(value)
    if len(labels) > 1:
        raise MonitorError(f"expected one outcome, such as 0, not {value!r}.")
    return str(labels[0])


def _parse_segment_columns(value: Any) -> list[str]:
    entries = (re.split(r"\s+&\s+", entry) for entry in parse_list(value))
    return list(dict.fromkeys(CROSS_SEPARATOR.join(dict.fromkeys(columns)) for columns in entries))


def _parse_cut_points(value: Any) -> list[float]:
    value = decode_json(value)
    cuts = parse_each(parse_number, value if is_sequence(value) else str(value).split(","))
    if not 0 < len(cuts) < MAX_SEGMENTS - 1 or any(low >= high for low, high in zip(cuts, cuts[1:])):
        raise MonitorError(f"expected up to {MAX_SEGMENTS - 2} increasing numbers such as [40, 65], not {value!r}.")
    return cuts


def _parse_drift_columns(value: Any) -> dict[str, str | None]:
    """Return the kind of each column in value, or None where it is to be inferred."""
    value = decode_json(value)
    if not isinstance(value, Mapping):
        return dict.fromkeys(parse_list(value))
    parse_kind = make_choice_parser(("number", "category"), "a kind of column")
    return parse_mapping(value, '{"age": "number"}', lambda kind: None if is_unset(kind) else parse_kind(kind))


def _parse_drift_metrics(value: Any) -> list[str]:
    return list(dict.fromkeys(parse_each(make_choice_parser(DISTANCES, "a drift metric"), parse_list(value))))


def _parse_bounds(value: Any) -> tuple[float, float]:
    entries = {key: bound for key, bound in parse_mapping(value, '{"min": 0.7}').items() if not is_unset(bound)}
    keys = parse_each(make_choice_parser(("min", "max"), "a bound"), entries)
    bounds = dict(zip(keys, parse_each(parse_number, entries.values())))
    low, high = bounds.get("min", -math.inf), bounds.get("max", math.inf)
    if not bounds or low > high:
        raise MonitorError(f"{value!r} needs a min, a max, or a min below a max.")
    return low, high


def _parse_aggregation_names(value: Any) -> list[str]:
    percentiles = [name.lower() for name in parse_list(value) if re.fullmatch(PERCENTILE_PATTERN, name.lower())]
    return parse_each(make_choice_parser([*AGGREGATIONS, "p95", *percentiles], "an aggregation"), parse_list(value))


def _parse_aggregations(value: Any) -> list[tuple[str, str]]:
    """Return the distinct pairs of column and aggregation name in value."""
    by_column = parse_mapping(value, '{"patient_age": "mean"}', _parse_aggregation_names)
    return list(dict.fromkeys((column, name) for column, names in by_column.items() for name in names))


def _parse_custom_metric(entry: tuple[str, Any]) -> list[Metric]:
    code = entry[0].strip().upper()
    try:
        if not re.fullmatch(r"[A-Z]\w{0,39}", code) or code in METRIC_BY_NAME:
            raise MonitorError("choose a code of up to 40 letters, digits and _, that no other metric has.")
        definition = parse_mapping(entry[1], CUSTOM_METRIC_EXAMPLE)
        if set(definition) != {"formula", "better"}:
            raise MonitorError(f"expected the keys 'formula' and 'better', as in {CUSTOM_METRIC_EXAMPLE}.")
        direction = DIRECTIONS[make_choice_parser(DIRECTIONS, "a direction")(definition["better"])]
        return make_custom_metrics(code, parse_text(definition["formula"]), direction)
    except MonitorError as error:
        raise MonitorError(f"{format_values([entry[0]])}: {error}") from None


def _parse_custom_metrics(value: Any) -> dict[str, Metric]:
    definitions = parse_mapping(value, f'{{"COST": {CUSTOM_METRIC_EXAMPLE}}}')
    families = parse_each(_parse_custom_metric, definitions.items())
    if len({family[0].code for family in families}) < len(definitions):
        raise MonitorError(f"{format_values(definitions, 10)} hold one code twice, as case does not count.")
    # A code that the user defines overrides the per-row code that is generated for a total.
    return {metric.code: metric for family in sorted(families, key=len, reverse=True) for metric in family}


_parse_proportion = make_number_parser("a number from 0 to 1", lambda number: 0 <= number <= 1)
_parse_probability = make_number_parser("a number between 0 and 1", lambda number: 0 < number < 1)
_parse_row_count = make_number_parser("an integer of at least 0", lambda number: number >= 0, int)
_parse_season_length = make_number_parser("an integer of at least 2", lambda number: number >= 2, int)
_parse_decimal_separator = make_choice_parser((".", ","), '"." or ","')
_parse_direction = make_choice_parser(("higher", "lower"), "a direction")
_parse_label_sampling = make_choice_parser(LABEL_SAMPLINGS, "a sampling scheme")
_parse_alert_method = make_choice_parser(ALERT_METHODS, "an alert method")
_parse_special_values = partial(parse_mapping, example='{"lab": [-9999]}', parse_entry=parse_scalars)
_parse_segment_bands = partial(parse_mapping, example='{"age": [40, 65]}', parse_entry=_parse_cut_points)
_parse_limits = partial(parse_mapping, example='{"SEN": {"min": 0.7}}', parse_entry=_parse_bounds)


@dataclass(frozen=True)
class Parameters:
    """Each parameter, parsed, as the attribute of its name in lower case."""

    timestamp_column: str = _declare("Date", parse_text, "when each prediction was made")
    label_column_name: str | list[str] = _declare("label", _parse_columns, "the outcome")
    score_column_name: str | list[str] = _declare("score", _parse_columns, "the prediction, or a numeric score")
    probability_column_name: dict[str, str] | None = _declare(
        None, _parse_class_columns, "the probability of the true class"
    )
    threshold: float | None = _declare(None, parse_number, "where to cut the probability or score")
    task: Task = _declare("binary", _parse_task, "binary, multiclass, regression or distribution")
    metrics_to_calc: list[str] = _declare(["SEN", "SP"], _parse_metric_codes, "metric codes, such as SEN,AUC")
    bins_to_calc: list[Frequency] = _declare(["W", "MS", "YS"], _parse_frequencies, "the bins, as pandas frequencies")

    label_true_value: tuple[str, ...] = _declare(True, parse_class_keys, "the positive outcome")
    label_false_value: tuple[str, ...] = _declare(False, parse_class_keys, "the negative outcome")
    score_true_value: tuple[str, ...] = _declare("YES", parse_class_keys, "the positive prediction")
    score_false_value: tuple[str, ...] = _declare("NO", parse_class_keys, "the negative prediction")
    score_direction: str = _declare("higher", _parse_direction, "the end of a numeric score that means true")
    timestamp_format: str | None = _declare(None, _parse_timestamp_format, "how times are written, such as %d/%m/%Y")
    timezone: str | None = _declare(None, parse_time_zone, "the zone whose calendar makes the bins")
    decimal_mark: str | None = _declare(None, _parse_decimal_separator, ". or , when numbers read both ways")
    sheet_name: str | None = _declare(None, parse_text, "a workbook's sheet")
    special_values: Mapping[str, Any] = _declare({}, _parse_special_values, "sentinels for a missing value, by column")
    max_unusable_share: float = _declare(0.05, _parse_proportion, "the proportion of rows that may be unreadable")

    label_delay: Delay | None = _declare(None, parse_delay, "how long until an outcome is final, such as 30D")
    label_sampling: str | None = _declare(None, _parse_label_sampling, "what decides who gets a label")
    join_column_name: str | None = _declare(None, parse_text, "the key to a separate table of outcomes")
    missing_outcome_value: str | None = _declare(None, _parse_label, "the label of a row that the outcomes table lacks")
    weight_column_name: str | None = _declare(None, parse_text, "how many rows each row stands for")
    entity_column_name: str | None = _declare(None, parse_text, "the patient or customer that rows share")

    segment_columns: list[str] = _declare([], _parse_segment_columns, "columns to split every figure by")
    segment_bands: dict[str, list[float]] = _declare({}, _parse_segment_bands, "where to cut a numeric segment column")
    min_segment_rows: int = _declare(10, _parse_row_count, "figures over fewer rows are withheld")
    search_columns: list[str] = _declare([], parse_list, "where to look for a failing subgroup, or *")
    drift_columns: dict[str, str | None] = _declare([], _parse_drift_columns, "inputs to test for drift, or *")
    drift_metrics: list[str] = _declare([], _parse_drift_metrics, "more distances: PSI, JS, WASSERSTEIN")
    drift_warn_above: float = _declare(0.1, _parse_proportion, "the distance that counts as drift")

    reference_start: int | None = _declare(None, parse_day_start, "the first day of the reference period")
    reference_end: int | None = _declare(None, parse_day_end, "the last day of the reference period")
    reference_file: str | None = _declare(None, parse_text, "a saved reference")
    false_alert_rate: float = _declare(0.05, _parse_probability, "the probability of any false alert in a year")
    min_change: float = _declare(0.05, _parse_proportion, "how large a change must be to matter")
    limits: dict[str, tuple[float, float]] = _declare({}, _parse_limits, "fixed bounds on series")
    max_data_age: Delay | None = _declare(None, parse_delay, "how old the last row may be, such as 14D")
    alert_method: str = _declare("changepoint", _parse_alert_method, "the detector, or none")
    season_length: int | None = _declare(None, _parse_season_length, "the bins in a season, for holt_winters")

    numeric_aggs_to_calc: list[tuple[str, str]] = _declare(
        {"patient_age": "mean"}, _parse_aggregations, "summaries of columns, such as a mean"
    )
    custom_metrics: dict[str, Metric] = _declare({}, _parse_custom_metrics, "formulas over TP, FP, FN, TN and N")
    challenger_column_name: str | list[str] | None = _declare(None, _parse_columns, "a second model's predictions")
    estimate_without_labels: bool = _declare(False, parse_boolean, "estimate metrics from probabilities")
    correlation_columns: list[str] = _declare([], parse_list, "columns to correlate in pairs")
    confidence: float = _declare(0.95, _parse_probability, "the confidence level of every interval")
    model_name: str | None = _declare(None, parse_text, "the name that the report shows")


PARAMETERS = tuple(Parameter(entry.name.upper(), *entry.metadata["declaration"]) for entry in fields(Parameters))
PARAMETER_DEFAULTS = {parameter.name: parameter.default for parameter in PARAMETERS}
# The title of each group of parameters in --help, by its first parameter.
_GROUP_TITLES = {
    "TIMESTAMP_COLUMN": "Start here",
    "LABEL_TRUE_VALUE": "Reading the rows",
    "LABEL_DELAY": "Late labels, samples and repeated rows",
    "SEGMENT_COLUMNS": "For whom, and why",
    "REFERENCE_START": "Alerts",
    "NUMERIC_AGGS_TO_CALC": "More measures",
}
_GROUP_STARTS = [*map(list(PARAMETER_DEFAULTS).index, _GROUP_TITLES), len(PARAMETERS)]
PARAMETER_GROUPS = {
    title: PARAMETERS[start:end] for title, start, end in zip(_GROUP_TITLES.values(), _GROUP_STARTS, _GROUP_STARTS[1:])
}
