"""Builds a JobConfig: parses each parameter, then validates the parameters against each other."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from binned_monitor.config.forms import is_unset
from binned_monitor.config.job_config import JobConfig, find_unknown_limits, resolve_limits
from binned_monitor.config.parameters import PARAMETER_DEFAULTS, PARAMETERS
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import find_closest_match, format_suggestion
from binned_monitor.core.names import normalize_name
from binned_monitor.metrics.catalog import METRIC_BY_NAME, METRICS
from binned_monitor.metrics.custom import PER_ROW

# For any other parameter, null or empty text selects the default.
EMPTY_IF_UNSET = ("METRICS_TO_CALC", "NUMERIC_AGGS_TO_CALC")
# If one of these is invalid, conflicts are not reported, as they may only follow from that error.
STRUCTURAL_PARAMETERS = ("TASK", "METRICS_TO_CALC", "CUSTOM_METRICS", "PROBABILITY_COLUMN_NAME", "THRESHOLD")
MIN_KEY_SIMILARITY = 0.78


def parse_parameter_object(value: Any, origin: str) -> dict[str, Any]:
    """Return value, a mapping or its JSON text, as a dict in which parameter names are in upper case.

    An error names origin and never quotes the text, which may hold secrets.
    """
    if isinstance(value, (str, bytes)):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise MonitorError(f"{origin} is not valid JSON: {error}.") from None
    if not isinstance(value, Mapping):
        raise MonitorError(f'{origin} must be a JSON object, such as {{"METRICS_TO_CALC": ["SEN"]}}.')
    keys_by_name: dict[str, Any] = {}
    for key in value:
        name = str(key).strip().upper() if str(key).strip().upper() in PARAMETER_DEFAULTS else str(key)
        if name in keys_by_name and repr(value[key]) != repr(value[keys_by_name[name]]):
            raise MonitorError(f"{keys_by_name[name]!r} and {key!r} give {name} different values. Remove one.")
        keys_by_name[name] = key
    return {name: value[key] for name, key in keys_by_name.items()}


def build_config(
    parameters: Mapping[str, Any], notes: Sequence[str] = (), complete: bool = True, **fields: Any
) -> JobConfig:
    """Return the configuration of parameters, or raise one error that lists every mistake.

    It starts with notes, and fields override its attributes. Unless the parameters are complete, they are not validated
    against each other: a schema may still add some.
    """
    parameters = parse_parameter_object(parameters, "parameters")
    parsed, given, errors = _parse_parameters(parameters)
    ignored = [key for key in parameters if key not in PARAMETER_DEFAULTS and key not in errors]
    notes = [*notes, *(f"{key!r} is not a parameter of this monitor and was ignored." for key in ignored)]
    config = _complete_config(JobConfig(**{**parsed, **fields}, given=given))
    messages = [f"{name}: {line}" for name, message in errors.items() for line in message.splitlines()]
    if complete and errors.keys().isdisjoint(STRUCTURAL_PARAMETERS):
        messages += [*_find_metric_conflicts(config), *_find_value_conflicts(config), *find_unknown_limits(config)]
        notes += _find_ineffective_parameters(config)
    if messages:
        raise MonitorError("\n".join(messages))
    return replace(config, notes=notes)


def _parse_parameters(parameters: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """Return the fields of JobConfig, the valid values given in parameters, and the error of each invalid key."""
    fields: dict[str, Any] = {}
    given, errors = {}, {}
    for key in (key for key in parameters if key not in PARAMETER_DEFAULTS):
        # To ignore a mistyped key would give unintended figures.
        extensions = (name for name in PARAMETER_DEFAULTS if name.startswith(key.strip().upper() + "_"))
        if closest := find_closest_match(key, PARAMETER_DEFAULTS, MIN_KEY_SIMILARITY) or next(extensions, None):
            errors[key] = f"this is not a parameter. Did you mean {closest!r}? If not, remove the key."
    if "jobParameters" in parameters:
        errors["jobParameters"] = "give the parameters themselves, without this wrapper."
    for name, default, parse, _ in PARAMETERS:
        fields[name.lower()] = None if default is None else parse(default)
        if name in parameters and (name in EMPTY_IF_UNSET or not is_unset(parameters[name])):
            try:
                fields[name.lower()] = parse([] if is_unset(parameters[name]) else parameters[name])
                given[name] = parameters[name]
            except MonitorError as error:
                errors[name] = str(error)

    codes = fields["metrics_to_calc"] if "METRICS_TO_CALC" in given else fields["task"].default_metrics
    metrics = {**METRIC_BY_NAME, **fields["custom_metrics"]}
    fields["metrics_to_calc"] = [code for code in codes if code in metrics]
    names = [name for name, metric in metrics.items() if fields["task"] in metric.tasks]
    unknown = [f"{code!r} is not a metric. {format_suggestion(code, names)}" for code in codes if code not in metrics]
    if unknown and "CUSTOM_METRICS" not in errors:
        errors["METRICS_TO_CALC"] = "\n".join(unknown)
    return fields, given, errors


def _complete_config(config: JobConfig) -> JobConfig:
    """Return config with its implicit metrics, and with SEGMENT_BANDS under the spellings of SEGMENT_COLUMNS."""
    cuts = {normalize_name(column): cut_points for column, cut_points in config.segment_bands.items()}
    bands = {name: cuts[normalize_name(name)] for name in config.segmented_columns if normalize_name(name) in cuts}
    implicit = _list_implicit_metrics(config)
    config = replace(config, metrics_to_calc=[*config.metrics_to_calc, *implicit])
    # A metric that LIMITS names counts as requested, so that it is never dropped.
    limited = {limit.name for limit in resolve_limits(config)}
    implicit = [code for code in implicit if code not in limited]
    return replace(config, implicit_metrics=implicit, segment_bands={**bands, **config.segment_bands})


def _list_implicit_metrics(config: JobConfig) -> list[str]:
    codes = [metric.code for metric in config.metrics]
    # A custom total varies with the row count, so the model is evaluated by its value per row.
    implicit = [code + PER_ROW for code in codes if code + PER_ROW in config.custom_metrics]
    if config.task.is_binary and (config.probabilities or config.numeric_score):
        # These losses improve when true outcomes become rarer, even if the probabilities lose their calibration.
        implicit += ["OE"] if config.probabilities and {"BRIER", "LOG_LOSS"} & set(codes) else []
        # Discrimination can be lost without changing the classes at a threshold that is seldom reached.
        implicit += [] if "METRICS_TO_CALC" in config.given else ["AUC"]
    return [code for code in implicit if code not in codes]


def _find_metric_conflicts(config: JobConfig) -> Iterator[str]:
    """Yield an error message for each metric of config that its task or its columns cannot serve."""
    task, has_probabilities = config.task, bool(config.probability_column_name)
    for name, metric in config.requested_metrics.items():
        if task not in metric.tasks:
            codes = ", ".join(other.code for other in METRICS if task in other.tasks)
            yield f"METRICS_TO_CALC: {name} does not fit TASK {task.name!r}. Change TASK, or choose from {codes}."
        elif metric.needs_probability and not has_probabilities and not (metric.ranks and task.is_binary):
            yield f"METRICS_TO_CALC: {name} needs probabilities. Set PROBABILITY_COLUMN_NAME."
        elif not metric.needs_probability and config.numeric_score and config.threshold is None:
            yield (
                f"METRICS_TO_CALC: {name} needs classes, but a ranking metric reads the score column as numbers. Set"
                " THRESHOLD to cut the numbers, or name them in PROBABILITY_COLUMN_NAME."
            )
    roles = {"LABEL": config.labels, "SCORE": config.scores, "CHALLENGER": config.challengers}
    for role, columns in roles.items():
        name, count = f"{role}_COLUMN_NAME", len(columns)
        if not count and getattr(config, name.lower()) != []:
            continue
        if not task.is_distribution and count != 1:
            yield f"{name}: TASK {task.name!r} takes one column, not {count}."
        elif task.is_distribution and not 2 <= count == len(config.labels):
            yield f"{name}: TASK 'distribution' needs lists of columns of one length, at least two. This has {count}."


def _find_value_conflicts(config: JobConfig) -> Iterator[str]:
    """Yield an error message for each parameter of config whose value contradicts another."""
    task, columns, threshold = config.task, config.probability_column_name, config.threshold
    prefix = f"PROBABILITY_COLUMN_NAME: TASK {task.name!r}"
    if columns and not task.is_classification:
        yield f"{prefix} has no probabilities. Name the predictions in SCORE_COLUMN_NAME."
    elif columns and not ("" in columns if task.is_binary else len(columns) > 1):
        expected = "one column" if task.is_binary else 'a column for each class, as in {"cat": "p_cat", "dog": "p_dog"}'
        yield f"{prefix} takes {expected}."
    if threshold is not None and not task.is_binary:
        yield "THRESHOLD needs TASK 'binary'."
    elif threshold is not None and columns and not 0 <= threshold <= 1:
        yield f"THRESHOLD is {threshold:g}, but PROBABILITY_COLUMN_NAME requires a value from 0 to 1."
    if config.score_direction == "lower" and columns and task.is_binary:
        yield "SCORE_DIRECTION 'lower' cannot reverse PROBABILITY_COLUMN_NAME. Name that column in SCORE_COLUMN_NAME."
    if config.estimate_without_labels and not (task.is_binary and columns):
        yield "ESTIMATE_WITHOUT_LABELS needs TASK 'binary' and PROBABILITY_COLUMN_NAME."
    for false, true in (("LABEL_FALSE_VALUE", "LABEL_TRUE_VALUE"), ("SCORE_FALSE_VALUE", "SCORE_TRUE_VALUE")):
        shared = set(getattr(config, false.lower())) & set(getattr(config, true.lower()))
        if shared and false in config.given and true in config.given:
            yield f"{false} and {true} mean the same value, {min(shared)!r}. Give each class a different one."
    start, end = config.reference_start, config.reference_end
    if start is not None and end is not None and start >= end:
        yield f"REFERENCE_START {config.given['REFERENCE_START']!r} is after REFERENCE_END. Move or remove one of them."
    if len(config.correlation_columns) == 1:
        yield "CORRELATION_COLUMNS: a correlation needs at least two columns."


def _find_ineffective_parameters(config: JobConfig) -> Iterator[str]:
    """Yield a note for each parameter that is given and that config does not use."""
    is_reversed = config.score_direction == "lower"
    conditions = {
        "SEASON_LENGTH": (config.alert_method != "holt_winters", "only ALERT_METHOD 'holt_winters' uses it"),
        "DRIFT_METRICS": (config.drift_metrics and not config.drift_columns, "DRIFT_COLUMNS is empty"),
        "CHALLENGER_COLUMN_NAME": (not config.metrics, "METRICS_TO_CALC is empty"),
        "SCORE_COLUMN_NAME": (config.metrics and not config.scores, "THRESHOLD cuts the probabilities into classes"),
        "SCORE_DIRECTION": (is_reversed and not config.numeric_score, "no THRESHOLD or ranking metric reads a score"),
        "LABEL_DELAY": (not config.labels, "no metric needs labels"),
        "LABEL_SAMPLING": (not config.labels, "no metric needs labels"),
        "MISSING_OUTCOME_VALUE": (not config.join_column_name, "JOIN_COLUMN_NAME is not set"),
        "SEGMENT_BANDS": (config.segment_bands and not config.banded_columns, "SEGMENT_COLUMNS lacks its columns"),
    }
    for name, (is_unused, reason) in conditions.items():
        if name in config.given and is_unused:
            yield f"{name} has no effect, as {reason}."
