"""The frozen configuration of a job: its parsed parameters, and the columns, series and limits that follow from them.

build_config creates it. Before the scan, JobConfig.resolve fills in what depends on the tables: the model's schema,
"*" and a saved reference. It does not change after that.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from binned_monitor.aggregate.aggregate import CROSS_SEPARATOR
from binned_monitor.config.forms import parse_list
from binned_monitor.config.parameters import Parameters
from binned_monitor.core.calendar import Frequency
from binned_monitor.core.formatting import format_suggestion
from binned_monitor.core.names import ClassPair, normalize_name
from binned_monitor.metrics.aggregations import make_aggregation
from binned_monitor.metrics.catalog import METRIC_BY_NAME, FormulaContext, Metric
from binned_monitor.metrics.drift import METRICS_BY_KIND
from binned_monitor.metrics.formula import NEITHER, Formula

# Allowed in DRIFT_COLUMNS and SEARCH_COLUMNS until the configuration is resolved.
WILDCARD = "*"
# The value that turns off each optional feature.
DISABLED_FEATURES: Mapping[str, Any] = {
    "metrics_to_calc": [],
    "numeric_aggs_to_calc": [],
    "segment_columns": [],
    "search_columns": [],
    "drift_columns": {},
    "correlation_columns": [],
    "challenger_column_name": None,
    "entity_column_name": None,
    "estimate_without_labels": False,
    "limits": {},
}

RATIO_SUFFIX = "_ratio"
FIT_SERIES = ("mean outcome", "mean prediction", "mean residual", "residual deviation")


class SeriesSpec(NamedTuple):
    """A metric or an aggregation that the job computes."""

    name: str
    title: str
    direction: int
    formula: Formula
    metric: Metric | None = None  # None for an aggregation

    @property
    def code(self) -> str | None:
        return self.metric.code if self.metric else None

    @property
    def needs_labels(self) -> bool:
        return self.metric is not None and self.metric.needs_labels


@dataclass(frozen=True)
class JobConfig(Parameters):
    """The parsed parameters, and what follows from them. metrics_to_calc includes the implicit metrics."""

    given: Mapping[str, Any] = field(default_factory=dict)  # the unparsed values that the user or the schema gave
    implicit_metrics: Sequence[str] = ()  # the codes in metrics_to_calc that the monitor added
    from_schema: Sequence[str] = ()  # the names of the parameters that the model's schema gave
    private_columns: Sequence[str] = ()  # the columns whose values must not appear in any output
    wildcard_drift_columns: Sequence[str] = ()  # the drift columns that "*" selected
    needs_report_tables: bool = True  # False on the platform, whose dict omits what only the HTML report draws
    literal_segment_columns: Sequence[str] = ()  # the segment columns that have " & " in their name
    notes: Sequence[str] = ()

    def resolve(self, notes: Iterable[str] = (), **fields: Any) -> JobConfig:
        """Return the configuration with notes appended and the fields that depend on the tables set.

        Call it only before the scan.
        """
        return replace(self, notes=[*self.notes, *notes], **fields)

    def restrict_to(self, *features: str) -> JobConfig:
        """Return the configuration of an auxiliary pass over the rows, in which only features are enabled."""
        return replace(self, **{name: value for name, value in DISABLED_FEATURES.items() if name not in features})

    @property
    def primary(self) -> Frequency:
        """The first frequency of BINS_TO_CALC."""
        return self.bins_to_calc[0]

    def get_metric(self, name: str) -> Metric:
        """Return the custom or built-in metric whose code or synonym is name."""
        return self.custom_metrics.get(name) or METRIC_BY_NAME[name]

    @cached_property
    def metrics(self) -> list[Metric]:
        return [self.get_metric(name) for name in self.metrics_to_calc]

    @cached_property
    def requested_metrics(self) -> dict[str, Metric]:
        """The metrics that are not implicit, by the name in METRICS_TO_CALC."""
        return {name: self.get_metric(name) for name in self.metrics_to_calc if name not in self.implicit_metrics}

    @cached_property
    def labels(self) -> list[str]:
        """The label columns that the job reads."""
        is_needed = any(metric.needs_labels for metric in self.metrics)
        return self._split_columns(self.label_column_name) if is_needed else []

    @cached_property
    def numeric_score(self) -> bool:
        """Whether the score column holds numbers on any scale, to be cut at THRESHOLD or ranked."""
        needs_numbers = self.threshold is not None or any(metric.ranks for metric in self.metrics)
        return self.task.is_binary and bool(self.metrics) and not self.probability_column_name and needs_numbers

    @cached_property
    def scores(self) -> list[str]:
        """The score columns that the job reads. Metrics of the probability alone need none, unless one is named."""
        if not self.metrics or (self.threshold is not None and not self.numeric_score):
            return []
        is_needed = self.numeric_score or any(not metric.needs_probability for metric in self.metrics)
        return self._split_columns(self.score_column_name) if is_needed or "SCORE_COLUMN_NAME" in self.given else []

    @property
    def predicts_classes(self) -> bool:
        """Whether each row has a predicted class, from the score column or from THRESHOLD."""
        has_class_column = bool(self.scores) and not self.numeric_score
        return self.task.is_classification and bool(self.metrics) and (has_class_column or self.threshold is not None)

    @property
    def challengers(self) -> list[str]:
        """The challenger's columns that the job reads."""
        return self._split_columns(self.challenger_column_name) if self.challenger_column_name and self.metrics else []

    @property
    def probabilities(self) -> dict[str, str]:
        """The probability column of each class. The one class of a binary task is ''."""
        return (self.probability_column_name or {}) if self.metrics else {}

    @property
    def needs_probability(self) -> bool:
        """Whether a row without a probability is unusable. If not, only calibration and the implicit AUC omit it."""
        by_metric = any(metric.needs_probability for metric in self.requested_metrics.values())
        return bool(self.probabilities) and (by_metric or self.threshold is not None or self.estimate_without_labels)

    def _split_columns(self, names: str | list[str]) -> list[str]:
        if isinstance(names, list):
            return names
        return parse_list(names) if self.task.is_distribution else [names]

    def get_class_pair(self, role: str) -> ClassPair:
        """Return the classes given for role, LABEL or SCORE. Of several values, the first represents the class."""
        names = (f"{role}_FALSE_VALUE", f"{role}_TRUE_VALUE")
        return ClassPair(*(getattr(self, name.lower())[0] if name in self.given else None for name in names))

    @cached_property
    def segment_column_sets(self) -> list[tuple[str, ...]]:
        """The columns of each entry of SEGMENT_COLUMNS: one, or several that are crossed."""
        return [
            (entry,) if entry in self.literal_segment_columns else tuple(entry.split(CROSS_SEPARATOR))
            for entry in self.segment_columns
        ]

    @property
    def segmented_columns(self) -> list[str]:
        return list(dict.fromkeys(column for columns in self.segment_column_sets for column in columns))

    @property
    def banded_columns(self) -> list[str]:
        return [column for column in self.segmented_columns if column in self.segment_bands]

    @property
    def categorical_segment_columns(self) -> list[str]:
        return [column for column in self.segmented_columns if column not in self.segment_bands]

    @property
    def unnamed_drift_columns(self) -> list[str]:
        """The drift columns that the schema or "*" selected. Invalid values in them do not stop the job."""
        return list(self.drift_columns if "DRIFT_COLUMNS" in self.from_schema else self.wildcard_drift_columns)

    @cached_property
    def series(self) -> list[SeriesSpec]:
        """The metrics, followed by the aggregations."""
        classes = [""] if self.numeric_score else sorted(self.probabilities)
        context = FormulaContext(self.task.is_binary, classes, len(self.labels))
        series = [
            SeriesSpec(name, metric.title, metric.direction, metric.formula(context), metric)
            for name, metric in zip(self.metrics_to_calc, self.metrics)
        ]
        for column, name in self.numeric_aggs_to_calc:
            title, formula = make_aggregation(column, name)
            series.append(SeriesSpec(f"{column}_{name}", title, NEITHER, formula))
        return series

    @property
    def columns_with_a_role(self) -> list[str]:
        """The columns that are not inputs of the model, whether or not this job reads them."""
        named = [self.timestamp_column, self.weight_column_name, self.entity_column_name, self.join_column_name]
        for columns in (self.label_column_name, self.score_column_name, self.challenger_column_name or []):
            named += self._split_columns(columns)
        return [*filter(None, named), *(self.probability_column_name or {}).values()]

    def list_columns(self, timed: bool = True, monitored: bool = True) -> dict[str, str]:
        """Return each column that the scan reads, with a parameter that names it.

        The timestamp is included if timed, and the columns that a reference table may lack if monitored.
        """
        by_parameter: dict[str, Sequence[str | None]] = {
            "TIMESTAMP_COLUMN": [self.timestamp_column] if timed else [],
            "LABEL_COLUMN_NAME": self.labels,
            "SCORE_COLUMN_NAME": self.scores,
            "PROBABILITY_COLUMN_NAME": list(self.probabilities.values()),
            "WEIGHT_COLUMN_NAME": [self.weight_column_name],
            "ENTITY_COLUMN_NAME": [self.entity_column_name],
            "CHALLENGER_COLUMN_NAME": self.challengers if monitored else [],
            "NUMERIC_AGGS_TO_CALC": [column for column, _ in self.numeric_aggs_to_calc],
            "SEGMENT_COLUMNS": self.segmented_columns,
            "DRIFT_COLUMNS": [column for column in self.drift_columns if column != WILDCARD],
            "CORRELATION_COLUMNS": self.correlation_columns if monitored else [],
        }
        named: dict[str, str] = {}
        for name, columns in by_parameter.items():
            origin = " (from the model's schema)" if name in self.from_schema else ""
            for column in filter(None, columns):
                named.setdefault(column, name + origin)
        return named


def make_flat_keys(names: Iterable[str]) -> dict[str, str]:
    """Return a distinct key of word characters for each of names, independent of their order.

    Other characters become underscores. Where names would then share a key, they become their hexadecimal code points:
    "fee£" is "fee_A3_" beside "fee$".
    """
    keys = {name: re.sub(r"\W", "_", name) for name in sorted(set(names))}
    key_counts = Counter(keys.values())
    for name in [name for name, key in keys.items() if key != name and key_counts[key] > 1]:
        key = re.sub(r"\W", lambda match: f"_{ord(match[0]):X}_", name)
        while key in keys.values():
            key += "_"
        keys[name] = key
    return keys


class Limit(NamedTuple):
    name: str  # of the series
    low: float
    high: float
    on_ratio: bool  # whether it bounds each segment's value divided by the largest segment's


def resolve_limits(config: JobConfig) -> list[Limit]:
    """Return the limits of config whose keys match a series."""
    matches = {key: target for key in config.limits if (target := _find_target(key, config))}
    return [Limit(name, *config.limits[key], on_ratio) for key, (name, on_ratio) in matches.items()]


def find_unknown_limits(config: JobConfig) -> Iterator[str]:
    """Yield an error message for each key of LIMITS that matches no series of config, once "*" is expanded."""
    for key in config.limits:
        if WILDCARD not in config.drift_columns and not _find_target(key, config):
            yield (
                f"LIMITS: {key!r} is not a series of this job. {format_suggestion(key, _list_targets(config))} A ratio"
                " needs SEGMENT_COLUMNS, an estimate ESTIMATE_WITHOUT_LABELS, and a distance DRIFT_COLUMNS and"
                " DRIFT_METRICS."
            )


def _find_target(key: str, config: JobConfig) -> tuple[str, bool] | None:
    """Return the target in config that key names as it is, in another case, or as a flat key."""
    targets = _list_targets(config)
    flat_keys = make_flat_keys(targets)
    names = (name for name in targets if normalize_name(key) in map(normalize_name, (name, flat_keys[name])))
    return targets.get(key) or targets.get(next(names, ""))


def _list_targets(config: JobConfig) -> dict[str, tuple[str, bool]]:
    """Return, for each valid key of LIMITS, the name of its series and whether it bounds the ratio."""
    derived_names = list(FIT_SERIES) if config.task.is_regression and config.labels else []
    for column, kind in config.drift_columns.items():
        for default_metric, *optional_metrics in [METRICS_BY_KIND[kind]] if kind else METRICS_BY_KIND.values():
            requested = [metric for metric in optional_metrics if metric in config.drift_metrics]
            derived_names += [f"{column}_{suffix}" for suffix in (default_metric, *requested, "missing_share")]
    targets = {name: (name, False) for name in derived_names}
    for series in config.series:
        synonyms = [name for name, metric in METRIC_BY_NAME.items() if metric.code == series.code]
        for name in (*synonyms, series.name):
            if config.segment_columns:
                targets[name + RATIO_SUFFIX] = (series.name, True)
            if config.estimate_without_labels and series.needs_labels:
                targets[f"{name}_estimated"] = (f"{series.name}_estimated", False)
            targets[name] = (series.name, False)
    return {**targets, **{series.name: (series.name, False) for series in config.series}}
