"""Records the parameters that a saved reference depends on, and decides whether it can serve a job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from binned_monitor.aggregate.aggregate import CROSS_SEPARATOR, Aggregate
from binned_monitor.aggregate.specs import STATES, UNRECOGNISED, AccumulatorSpec, Kind, Number
from binned_monitor.aggregate.totals import Saved
from binned_monitor.config.job_config import JobConfig, SeriesSpec, resolve_limits
from binned_monitor.core.calendar import parse_frequency
from binned_monitor.core.names import (
    BINARY_NAMES,
    ClassPair,
    make_binary_key,
    make_value_key,
    normalize_category,
    normalize_name,
)
from binned_monitor.inference.inputs import restrict_to_saved_columns
from binned_monitor.metrics.confusion import CLASS_PAIRS
from binned_monitor.metrics.drift import make_drift_spec
from binned_monitor.metrics.losses import make_outcome_spec, serves_naive_only
from binned_monitor.parse.classes import resolve_binary_classes
from binned_monitor.reference.specs import LABELLED_PROBABILITY_SPECS
from binned_monitor.scan.batch import ENTITY_COLUMN

CLASS_ROLES = ("LABEL", "SCORE")


def describe_job(config: JobConfig, label: ClassPair, score: ClassPair) -> Saved:
    """Return the keys of a saved reference that record `config`, and the classes `label` and `score`."""
    return {
        "parameters": _collect_parameters(config, label, score),
        "lead_frequency": config.primary.given,
        "probability_columns": _normalize_columns(config.probabilities) or None,
        "entity_column": _normalize_columns(config.entity_column_name),
        "segment_bands": {column: list(config.segment_bands[column]) for column in config.banded_columns},
        "special_values": {column: values for column, values in _collect_special_values(config).items() if values},
    }


def _collect_parameters(config: JobConfig, label: ClassPair, score: ClassPair) -> Saved:
    """Return the parameters of `config` that define the accumulators, with None for those that it does not use."""
    parameters: Saved = {
        "TASK": config.task.name if config.metrics else None,
        "LABEL_COLUMN_NAME": _normalize_columns(config.labels or None),
        "SCORE_COLUMN_NAME": _normalize_columns(config.scores or None),
        "SCORE_DIRECTION": config.score_direction if config.numeric_score else None,
        "PROBABILITY_COLUMN_NAME": _normalize_columns(config.probabilities) if config.needs_probability else None,
        "THRESHOLD": config.threshold if config.metrics else None,
        "WEIGHT_COLUMN_NAME": _normalize_columns(config.weight_column_name or ""),
        "TIMEZONE": config.timezone or "",
    }
    class_columns = (config.labels, [] if config.numeric_score else config.scores)
    for role, classes, columns in zip(CLASS_ROLES, (label, score), class_columns):
        names = (f"{role}_TRUE_VALUE", f"{role}_FALSE_VALUE")
        true, false = (sorted(getattr(config, name.lower())) if name in config.given else [] for name in names)
        true = true or ([] if classes.true is None else [classes.true])
        # A single false value only names the other class, which the reference may spell differently.
        values = (true or None, false if len(false) > 1 else []) if config.task.is_binary and columns else (None, None)
        parameters.update(zip(names, values))
    return parameters


def _normalize_columns(columns: Any) -> Any:
    """Return `columns`, which is None, a column name, or a list or dict of them, with each name normalized."""
    if isinstance(columns, dict):
        return {name: normalize_name(column) for name, column in columns.items()}
    if isinstance(columns, list):
        return [normalize_name(column) for column in columns]
    return columns and normalize_name(columns)


def _collect_special_values(config: JobConfig) -> dict[str, list[str]]:
    """Return the special values of each column that `config` reads from a reference, by its normalized name."""
    declared = {normalize_name(column): values for column, values in config.special_values.items()}
    columns = map(normalize_name, config.list_columns(monitored=False))
    return {column: sorted({normalize_category(value) for value in declared.get(column, ())}) for column in columns}


def has_same_probabilities(document: Saved, config: JobConfig) -> bool:
    """Return whether `document` was saved with the probability columns of `config`."""
    return bool(_normalize_columns(document["probability_columns"]) == _normalize_columns(config.probabilities))


def select_job_groups(aggregate: Aggregate, document: Saved, config: JobConfig) -> Aggregate:
    """Return `aggregate` with the segments of `config`, and its entity groups if `document` has the same column."""
    segment_column_sets = {(), *config.segment_column_sets}
    if _normalize_columns(document["entity_column"]) == _normalize_columns(config.entity_column_name):
        segment_column_sets.add((ENTITY_COLUMN,))
    return aggregate.select_groups(np.array([group.columns in segment_column_sets for group in aggregate.groups]))


def adapt_config(config: JobConfig, document: Saved) -> JobConfig:
    """Return `config`, with the settings that the user did not give changed to those that `document` can serve."""
    entries = [entry for entry in _list_segment_entries(document) if entry not in ("", ENTITY_COLUMN)]
    saved, bands, kinds = document["parameters"], dict(document["segment_bands"]), dict(document["drift_kinds"])
    changes, notes = restrict_to_saved_columns(config, entries, bands, kinds)
    if "WEIGHT_COLUMN_NAME" in config.from_schema and not saved["WEIGHT_COLUMN_NAME"]:
        changes.update(weight_column_name=None)
        notes.append(
            f"The schema's weight column {config.weight_column_name!r} is left out, as REFERENCE_FILE was saved without"
            " weights. Every row counts once. For weighted figures, save the reference again with WEIGHT_COLUMN_NAME."
        )
    # A schema takes a score of zeros and ones for a class, where the file may have cut it as a probability.
    is_class = "SCORE_COLUMN_NAME" in config.from_schema and not config.probabilities and config.threshold is None
    was_cut = is_class and config.scores and saved["THRESHOLD"] is not None
    if was_cut and _normalize_columns(saved["PROBABILITY_COLUMN_NAME"]) == {"": normalize_name(config.scores[0])}:
        changes.update(probability_column_name={"": config.scores[0]}, threshold=float(saved["THRESHOLD"]))
        notes.append(f"{config.scores[0]!r} is read as a probability and cut at THRESHOLD, as in REFERENCE_FILE.")
    unserved = {series.name for series in config.series if not series.metric and not _serves(document, series, config)}
    is_default = unserved and "NUMERIC_AGGS_TO_CALC" not in config.given
    if is_default and not any(limit.name in unserved for limit in resolve_limits(config)):
        changes.update(numeric_aggs_to_calc=[])
    implicit = [series for series in config.series if series.name in config.implicit_metrics]
    if dropped := [series.name for series in implicit if not _serves(document, series, config)]:
        changes.update(metrics_to_calc=[code for code in config.metrics_to_calc if code not in dropped])
        notes.append(f"REFERENCE_FILE cannot serve {', '.join(dropped)}, which this job would monitor. Save it again.")
    return config.resolve(notes, **changes)


def _list_segment_entries(document: Saved) -> list[str]:
    """Return the distinct segmentations in `document`, as SEGMENT_COLUMNS spells them."""
    return list(dict.fromkeys(CROSS_SEPARATOR.join(column for column, _ in group) for group in document["groups"]))


def _holds(document: Saved, specs: Iterable[AccumulatorSpec], by_group_bin: bool = False) -> bool:
    """Return whether `document` holds `specs`, and with `by_group_bin` whether it does so by segment and time."""
    saved_names = {tuple(part["of"]) for part in document["parts"] if part["binned"] or not by_group_bin}
    return all(spec.saved_as in saved_names or serves_naive_only(spec) for spec in specs)


def _serves(document: Saved, series: SeriesSpec, config: JobConfig) -> bool:
    """Return whether `document` holds the accumulators of `series`, from the probability columns of `config`."""
    reads_probability = series.metric and series.metric.needs_probability and config.probabilities
    is_other_column = reads_probability and not has_same_probabilities(document, config)
    return not is_other_column and _holds(document, series.formula.specs, by_group_bin=True)


def find_incompatibilities(document: Saved, config: JobConfig, drift_kinds: dict[str, str]) -> Iterator[str]:
    """Yield why `document` cannot serve `config` and the columns in `drift_kinds`, as predicates of the file."""
    for name, saved_value, value in _find_mismatches(document, config):
        yield f"was saved with {name} {_format_parameter(saved_value)}, and this job has {_format_parameter(value)}"
    unserved = [series.name for series in config.series if not _serves(document, series, config)]
    saved_entries = _list_segment_entries(document)
    unserved += [f"segments of {entry!r}" for entry in config.segment_columns if entry not in saved_entries]
    for column, kind in drift_kinds.items():
        if not _holds(document, [make_drift_spec(column, kind)]):
            unserved.append(f"drift in {column!r} as a {kind}")
    if config.estimate_without_labels and config.labels and not _holds(document, LABELLED_PROBABILITY_SPECS):
        unserved.append("ESTIMATE_WITHOUT_LABELS")
    if unserved:
        yield f"cannot serve {', '.join(unserved)}"


def _find_mismatches(document: Saved, config: JobConfig) -> Iterator[tuple[str, Any, Any]]:
    """Yield each setting that `config` uses and `document` contradicts: its name, the saved value and the job's."""
    saved, given = document["parameters"], [config.get_class_pair(role) for role in CLASS_ROLES]
    # If only the false class is given, the true class is whichever other value the rows hold.
    current = _collect_parameters(config, *(p if p.false else resolve_binary_classes(p, Counter()) for p in given))
    for name, value in current.items():
        saved_value = _normalize_columns(saved[name]) if name.endswith("_COLUMN_NAME") else saved[name]
        if value is not None and saved_value != value and (saved_value or value or name == "THRESHOLD"):
            yield name, saved_value, value
    for role, pair in zip(CLASS_ROLES, given):
        if current[f"{role}_COLUMN_NAME"] and pair.false in (saved[f"{role}_TRUE_VALUE"] or []):
            yield f"{role}_TRUE_VALUE", pair.false, f"{role}_FALSE_VALUE={pair.false}"
    if document["first"] is not None and parse_frequency(document["lead_frequency"]).offset != config.primary.offset:
        yield "the first of BINS_TO_CALC", document["lead_frequency"], config.primary.given
    for column in config.segmented_columns:
        saved_bands, bands = document["segment_bands"].get(column, []), list(config.segment_bands.get(column, []))
        if saved_bands != bands:
            yield f"SEGMENT_BANDS for {column!r}", saved_bands, bands
    for column, values in _collect_special_values(config).items():
        # A value that only this job declares is a defect at most; see find_special_value_columns.
        if not set(document["special_values"].get(column, [])) <= set(values):
            yield f"special values for {column!r}", document["special_values"][column], values


def _format_parameter(value: Any) -> str:
    # The probability column of a binary task has no class name.
    return "unset" if value in (None, "", []) else repr(value.get("", value) if isinstance(value, dict) else value)


def find_special_value_columns(document: Saved, aggregate: Aggregate, config: JobConfig) -> Iterator[str]:
    """Yield the columns in which `aggregate` may count a special value that `config` declares and `document` lacks."""
    special_values = _collect_special_values(config)
    # A placeholder such as 1900-01-01 is an outlying date, whose rows the reference omits.
    for column in (column for column in config.list_columns(monitored=False) if column != config.timestamp_column):
        name = normalize_name(column)
        values = set(special_values[name]).difference(document["special_values"].get(name, []))
        if any(_may_contain(value, column, aggregate, config) for value in values):
            yield column


def _may_contain(value: str, column: str, aggregate: Aggregate, config: JobConfig) -> bool:
    """Return False only if `aggregate` proves that `value` was not counted in `column`."""
    number, parts = float(pd.to_numeric(value, errors="coerce")), aggregate.accumulators
    class_columns = [*config.labels, *([] if config.numeric_score else config.scores)]
    is_class = config.task.is_classification and column in class_columns
    if column in config.probabilities.values():
        return 0 <= number <= 1
    if is_class and config.task.is_binary:
        # A value of neither class was unrecognised.
        classes = (*BINARY_NAMES, *config.label_true_value, *config.score_true_value)
        return bool(make_binary_key(value) in classes or parts[STATES].table[UNRECOGNISED].any())
    categories = parts.get(CLASS_PAIRS if is_class else make_drift_spec(column, "category"))
    segments = [name for group in aggregate.groups for segmented, name in group.conditions if segmented == column]
    if categories or column in config.categorical_segment_columns:
        return make_value_key(value) in map(make_value_key, categories.names if categories else segments)
    if values := parts.get(make_drift_spec(column, "number")):
        return bool(values.compute_sum(lambda numbers: 1.0 * (numbers == number)).any())
    is_outcome = config.task.is_regression and column in config.labels
    moments = parts.get(make_outcome_spec(0) if is_outcome else AccumulatorSpec(Kind.MOMENTS, Number(column)))
    if moments is None:
        return True
    # One row can contribute at most the entire sum of squares.
    max_distance = np.sqrt(moments.compute_central(2) * moments.weight / aggregate.unit_weight) + 1e-9 * abs(number)
    return bool((np.abs(number - moments.mean) <= max_distance).any())
