"""The parameters that the business model's schema implies, checked against the rows.

Most schemas are generated from names and types alone. They call a date a predictor and a 0/1 label numerical, so the
rows decide what each field can serve as. An input that only the schema implies never stops a job.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from binned_monitor.config.build import build_config
from binned_monitor.config.forms import is_unset
from binned_monitor.config.job_config import JobConfig
from binned_monitor.config.schema import Field, PlatformJob, Schema
from binned_monitor.core.names import BINARY_NAMES, normalize_name
from binned_monitor.core.tasks import BINARY, MULTICLASS, REGRESSION, Task
from binned_monitor.inference.inputs import (
    ABSENT_REASON,
    choose_drift_kind,
    describe_exclusions,
    get_exclusion_reason,
    is_in_all_sources,
)
from binned_monitor.inference.profiles import Profile, profile_columns
from binned_monitor.io.source import Source

# A numerical label with more distinct values is an amount, and a protected number with more is cut into bands.
MAX_DISCRETE_VALUES = 20
AGE_CUTS = [25, 40, 55, 65]
_RESERVED_ROLES = ("identifier", "prediction_date", "weight")


def build_config_from_schema(job: PlatformJob, sources: Sequence[Source]) -> JobConfig:
    """Return the configuration of `job`, completed from its schema. `sources` are the monitored and reference table."""
    if not job.schema.fields:
        note = "The model has several input schemas, so no parameter was taken from them."
        config = build_config(job.parameters, [note] if job.schema.is_ambiguous else [])
        return config.resolve(model_name=config.model_name or job.schema.model_name)
    inference = _SchemaInference(job, sources)
    inference.imply_only_name("TIMESTAMP_COLUMN", inference.list_names("prediction_date"))
    inference.imply_only_name("LABEL_COLUMN_NAME", inference.list_names("label"))
    inference.imply_task_and_scores()
    inference.drop_absent_scores()
    inference.imply_weight()
    inference.imply_inputs()
    implied = inference.implied
    notes = inference.notes + describe_exclusions("the schema's columns", inference.excluded)
    if settings := ", ".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in implied.items()):
        notes.insert(0, f"Taken from the model's schema: {settings}.")
    return build_config(
        {**job.parameters, **implied},
        notes,
        model_name=inference.build_config().model_name or job.schema.model_name,
        from_schema=list(implied),
        special_values=inference.special_values,
        private_columns=inference.private_columns,
    )


class _SchemaInference:
    """Collects the parameters that the schema implies. A parameter that the job gives always wins."""

    def __init__(self, job: PlatformJob, sources: Sequence[Source]) -> None:
        self.schema, self.sources = job.schema, sources
        self.fields = {field.name: field for field in job.schema.fields}
        self.given = {name: value for name, value in job.parameters.items() if not is_unset(value)}
        self.implied: dict[str, Any] = {}
        self.excluded: dict[str, str] = {}
        self.notes: list[str] = []
        self.private_columns = [name for name, field in self.fields.items() if field.is_private]
        self.special_values = dict(self.build_config().special_values)
        for name, field in self.fields.items():
            if field.special_values and any(is_in_all_sources(name, [source]) for source in sources):
                key = next((key for key in self.special_values if _is_among(key, [name])), name)
                self.special_values[key] = [*self.special_values.get(key, ()), *field.special_values]
        self.profiles = profile_columns(list(self.fields), sources, self.special_values)

    def build_config(self) -> JobConfig:
        """Return the configuration as far as it is known."""
        return build_config({**self.implied, **self.given}, complete=False)

    def imply(self, parameter: str, value: Any) -> None:
        if parameter not in self.given and value not in ([], {}):
            self.implied[parameter] = value

    def list_names(self, role: str) -> list[str]:
        """Return the fields that have `role`: those that a table has, if there are any."""
        names = [name for name, field in self.fields.items() if field.role == role]
        return [name for name in names if name in self.profiles] or names

    def imply_only_name(self, parameter: str, names: Sequence[str]) -> None:
        if len(names) == 1:
            self.imply(parameter, names[0])
        elif names and parameter not in self.given:
            self.notes.append(f"The model's schema has several fields that could be {parameter}, so none was taken.")

    def find_profile(self, column: object) -> Profile:
        """Return the profile of the field that is any spelling of `column`, or an empty one."""
        return next((self.profiles[name] for name in self.profiles if _is_among(name, [column])), Profile(""))

    def select_usable(self, names: Iterable[str], for_drift: bool = False, is_input: bool = True) -> list[str]:
        """Return those of the fields `names` whose columns can be used, and record why the others cannot."""
        usable = []
        for name in names:
            profile = self.profiles.get(name)
            if profile is None or not is_in_all_sources(name, self.sources):
                self.excluded[name] = ABSENT_REASON
            elif reason := get_exclusion_reason(profile, self.private_columns, for_drift, is_named=not is_input):
                self.excluded[name] = reason
            elif profile.has_commas and "DECIMAL_MARK" not in self.given:
                self.excluded[name] = "holds numbers with commas, which need DECIMAL_MARK"
            else:
                usable.append(name)
        return usable

    def imply_task_and_scores(self) -> None:
        label_name, scores = self.build_config().label_column_name, self.list_names("score")
        label = next((self.fields[name] for name in self.list_names("label") if _is_among(name, [label_name])), None)
        outcomes, predictions = self.find_profile(label_name), [self.find_profile(name) for name in scores]
        if label and (task := _infer_task(label, outcomes, predictions, self.schema)) is not BINARY:
            self.imply("TASK", task.name)
        task = self.build_config().task
        if not task.is_binary:
            # Beside a score that names one of many classes, a fraction is the model's confidence.
            classes = [name for name in scores if task.is_classification and self.find_profile(name).is_integer]
            self.imply_only_name("SCORE_COLUMN_NAME", classes or scores)
            return
        self._imply_binary_scores(scores)
        if label and not is_unset(label.positive_class):
            self.imply("LABEL_TRUE_VALUE", label.positive_class)
            config = self.build_config()
            predicted, true_keys = self.find_profile(config.score_column_name).classes, set(config.label_true_value)
            # A model of "bad" and "good" may well predict 1 and 0.
            predicts_booleans = predicted <= set(BINARY_NAMES) and predicted - true_keys - outcomes.classes
            if not predicts_booleans or true_keys <= set(BINARY_NAMES):
                self.imply("SCORE_TRUE_VALUE", config.given["LABEL_TRUE_VALUE"])

    def _imply_binary_scores(self, scores: Sequence[str]) -> None:
        config = self.build_config()
        by_metric = any(metric.needs_probability for metric in config.requested_metrics.values())
        needs_numbers, is_score_given = by_metric or config.threshold is not None, "SCORE_COLUMN_NAME" in self.given
        classes, probabilities, points = [], [], []
        for name in scores:
            profile = self.find_profile(name)
            has_two_codes = profile.is_integer and profile.values is not None and len(profile.values) <= 2
            # Where numbers are needed, a lone score of 0 and 1 is a probability.
            is_coded = has_two_codes and not (len(scores) == 1 and needs_numbers and profile.is_in_unit_interval)
            if is_coded or not profile.is_numeric or self.fields[name].data_class == "categorical":
                classes.append(name)
            elif not profile.is_in_unit_interval or config.score_direction == "lower":
                points.append(name)
            elif not (is_score_given and _is_among(name, [config.score_column_name])):
                probabilities.append(name)
        self.imply_only_name("PROBABILITY_COLUMN_NAME", probabilities)
        if points and not probabilities and (needs_numbers or not classes):
            self.imply_only_name("SCORE_COLUMN_NAME", points)
            if config.threshold is None and not is_score_given:
                # Nothing says where to cut such a score, and AUC needs no threshold.
                self.imply("METRICS_TO_CALC", ["AUC"])
        elif classes:
            self.imply_only_name("SCORE_COLUMN_NAME", classes)
        elif len(probabilities) == 1 and not is_score_given:
            self.imply("THRESHOLD", 0.5)

    def drop_absent_scores(self) -> None:
        """Drop the scores that a table lacks and no metric needs. A substitute for one could hide a degradation."""
        scores = [name for name, field in self.fields.items() if field.role == "score"]
        absent = [name for name in scores if not is_in_all_sources(name, self.sources)]
        self.excluded.update(dict.fromkeys(absent, ABSENT_REASON))
        if self.implied.get("PROBABILITY_COLUMN_NAME") in absent and not self.build_config().needs_probability:
            del self.implied["PROBABILITY_COLUMN_NAME"]
        if self.implied.get("SCORE_COLUMN_NAME") in absent:
            # A named score is always read, so only the configuration without it shows whether a metric needs it.
            name = self.implied.pop("SCORE_COLUMN_NAME")
            if self.build_config().scores:
                self.implied["SCORE_COLUMN_NAME"] = name

    def imply_weight(self) -> None:
        # No output shows a weight, so a private field may be one.
        names = [] if "WEIGHT_COLUMN_NAME" in self.given else self.list_names("weight")
        names, min_proportion = self.select_usable(names, is_input=False), 1 - self.build_config().max_unusable_share
        for source in self.sources:
            for name, profile in profile_columns(names, [source], self.special_values).items():
                is_complete = profile.number_count >= min_proportion * profile.row_count
                if not is_complete or profile.minimum < 0 or self.profiles[name].maximum <= 0:
                    self.excluded[name] = "holds weights that are negative or too often missing"
        self.imply_only_name("WEIGHT_COLUMN_NAME", [name for name in names if name not in self.excluded])

    def imply_inputs(self) -> None:
        config, profiles = self.build_config(), self.profiles
        reserved = [config.timestamp_column, config.entity_column_name, config.weight_column_name]
        fields = [field for field in self.fields.values() if field.role not in _RESERVED_ROLES]
        fields = [field for field in fields if not _is_among(field.name, reserved)]
        if "DRIFT_COLUMNS" not in self.given:
            names = self.select_usable((field.name for field in fields if field.is_drift_candidate), for_drift=True)
            kinds = {name: choose_drift_kind(profiles[name], self.fields[name].data_class) for name in names}
            self.imply("DRIFT_COLUMNS", kinds)
        if "SEGMENT_COLUMNS" not in self.given:
            names = self.select_usable(field.name for field in fields if field.is_protected)
            self.imply("SEGMENT_COLUMNS", names)
            unbanded = [name for name in names if not _is_among(name, config.segment_bands)]
            if bands := {name: cuts for name in unbanded if (cuts := _choose_cuts(profiles[name]))}:
                self.implied["SEGMENT_BANDS"] = {**bands, **config.segment_bands}
        if "SEARCH_COLUMNS" not in self.given and config.labels and not config.task.is_distribution:
            taken = config.columns_with_a_role
            names = [field.name for field in fields if field.role == "predictor" and not _is_among(field.name, taken)]
            self.imply("SEARCH_COLUMNS", self.select_usable(names))


def _is_among(name: str, columns: Iterable[object]) -> bool:
    """Return whether `name` is any spelling of one of `columns`."""
    return normalize_name(name) in map(normalize_name, filter(None, columns))


def _infer_task(label: Field, outcomes: Profile, predictions: Sequence[Profile], schema: Schema) -> Task:
    many_classes = MULTICLASS if is_unset(label.positive_class) else BINARY
    may_be_amount = label.data_class != "categorical"
    if not outcomes.present_count:
        # No outcome has arrived, so only the predictions can tell.
        if any(profile.is_numeric and not profile.is_in_unit_interval for profile in predictions):
            return REGRESSION if may_be_amount and schema.is_called_regression else BINARY
        has_many_words = any(len(profile.classes) > 2 and not profile.is_numeric for profile in predictions)
        return many_classes if has_many_words else BINARY
    is_numerical = may_be_amount and outcomes.is_numeric
    if is_numerical and schema.is_called_regression and len(outcomes.classes) > 2 and outcomes.maximum > 1:
        return REGRESSION
    # A rare third value is a class if the model predicts it too. Otherwise it is a tie or a typing error.
    is_predicted = any(profile.is_integer and len(profile.classes & outcomes.classes) > 2 for profile in predictions)
    has_only_fractions = bool(predictions) and not any(profile.is_integer for profile in predictions)
    # Beside a probability, a third value is more likely a status such as "pending", which the scan will report.
    is_probability = has_only_fractions and all(profile.is_in_unit_interval for profile in predictions)
    has_status = is_probability and (len(outcomes.classes) == 3 or not outcomes.is_numeric)
    if has_status or (outcomes.is_two_valued and not is_predicted):
        return BINARY
    is_continuous = outcomes.values is None or len(outcomes.values) > MAX_DISCRETE_VALUES or not outcomes.is_integer
    is_amount = is_continuous or has_only_fractions or schema.is_called_regression
    return REGRESSION if is_numerical and is_amount else many_classes


def _choose_cuts(profile: Profile) -> list[float]:
    """Return round cut points for a number with many values. They stay the same between runs while its range does."""
    is_age = "age" in profile.words and profile.maximum > AGE_CUTS[0] and profile.minimum < AGE_CUTS[-1]
    # Other integers may be codes, which have no order.
    may_be_codes = profile.is_integer and not is_age
    is_discrete = profile.values is not None and (may_be_codes or len(profile.values) <= MAX_DISCRETE_VALUES)
    if not profile.is_numeric or is_discrete:
        return []
    if is_age:
        return list(AGE_CUTS)
    span = profile.maximum - profile.minimum
    unit = 10 ** np.floor(np.log10(span / 3))
    step = next(unit * size for size in (1, 2, 5, 10) if span / (unit * size) <= 6)
    multiples = np.arange(profile.minimum // step + 1, profile.maximum / step)
    return sorted({float(f"{multiple * step:.12g}") for multiple in multiples})
