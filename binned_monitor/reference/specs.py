"""The accumulators that a reference holds beside those of the job's series."""

from __future__ import annotations

from dataclasses import dataclass

from binned_monitor.aggregate.specs import (
    FN,
    FP,
    STATES,
    TN,
    TP,
    UNLABELLED,
    AccumulatorSpec,
    AccumulatorSpecs,
    Kind,
    Model,
    ParsedBatch,
    Quantity,
    Subject,
)
from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.arrays import Array
from binned_monitor.metrics.confusion import CLASS_PAIRS
from binned_monitor.metrics.drift import make_drift_spec
from binned_monitor.metrics.losses import ERROR_GROWTH_SPECS, make_error_specs, serves_naive_only
from binned_monitor.metrics.scores import make_score_specs


def _find_unlabelled_rows(rows: ParsedBatch) -> Array:
    """Return a mask of the `rows` that have a prediction, and whose label is missing or unrecognised."""
    if rows.actual.unknown is None:
        return rows.state == UNLABELLED
    is_unrecognised = rows.actual.unknown
    for is_unusable in (rows.unscored, rows.predicted.unknown):
        is_unrecognised = is_unrecognised if is_unusable is None else is_unrecognised & ~is_unusable
    return is_unrecognised | (rows.state == UNLABELLED)


@dataclass(frozen=True)
class UnlabelledPrediction(Subject):
    """The prediction of a row without a label, in a binary task."""

    saved_as = "prediction without label"
    width = 2

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        return Quantity(rows.predicted.values, _find_unlabelled_rows(rows))


@dataclass(frozen=True)
class UnlabelledClass(Subject):
    """The prediction of a row without a label, in a multiclass task."""

    saved_as = "class without label"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        return Quantity([rows.predicted.values], _find_unlabelled_rows(rows), rows.names)


@dataclass(frozen=True)
class ProbabilityInState(Subject):
    """The probability of a row that has the given `state` and the given `predicted` class."""

    state: int
    predicted: int
    saved_as = "probability in state"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        mask = (rows.state == self.state) & (rows.predicted.values == self.predicted)
        return Quantity(rows.probability.values[0], mask)


UNLABELLED_PREDICTIONS = AccumulatorSpec(Kind.COUNTS, UnlabelledPrediction())
UNLABELLED_CLASSES = AccumulatorSpec(Kind.LABELS, UnlabelledClass())

# For the predictions false and true: the probabilities of the rows whose outcome is false, true and missing.
PROBABILITY_SPECS_BY_PREDICTION = [
    [AccumulatorSpec(Kind.VALUES, ProbabilityInState(state, predicted)) for state in states]
    for predicted, states in enumerate([(TN, FN, UNLABELLED), (FP, TP, UNLABELLED)])
]
LABELLED_PROBABILITY_SPECS = tuple(spec for specs in PROBABILITY_SPECS_BY_PREDICTION for spec in specs[:2])


def get_label_specs(config: JobConfig) -> list[AccumulatorSpec]:
    """Return the specs that count labelled and unlabelled rows by predicted class, if `config` predicts classes."""
    if not config.labels or not config.predicts_classes:
        return []
    return [UNLABELLED_PREDICTIONS] if config.task.is_binary else [UNLABELLED_CLASSES, CLASS_PAIRS]


def get_calibration_specs(config: JobConfig) -> list[AccumulatorSpec]:
    """Return the specs of the probabilities by outcome, or none if the job of `config` has no calibration table."""
    return list(make_score_specs()) if config.task.is_binary and config.probabilities and config.labels else []


def get_diagnosis_specs(config: JobConfig) -> list[AccumulatorSpec]:
    """Return the specs from which a degradation is split by cause, or none if `config` tests for no degradation."""
    if config.alert_method == "none" or not config.labels:
        return []
    if config.task.is_classification:
        classes = [""] if config.numeric_score else config.probabilities
        return [spec for name in classes for spec in make_score_specs(name)]
    specs = [spec for line in make_error_specs(len(config.labels)) for spec in line]
    return [*specs, *ERROR_GROWTH_SPECS] if config.task.is_regression else specs


def get_saved_specs(config: JobConfig, drift_kinds: dict[str, str]) -> AccumulatorSpecs:
    """Return the specs that are saved for `config` and the columns in `drift_kinds`."""
    specs = [STATES, *get_label_specs(config), *(make_drift_spec(*item) for item in drift_kinds.items())]
    specs += [spec for series in config.series for spec in series.formula.specs if not serves_naive_only(spec)]
    # Moments are small. The distinct scores are saved only for a metric that requires them.
    specs += [spec for spec in get_diagnosis_specs(config) if spec.kind is Kind.MOMENTS]
    pooled_specs = LABELLED_PROBABILITY_SPECS if config.estimate_without_labels and config.labels else ()
    return {**dict.fromkeys(pooled_specs, False), **dict.fromkeys(specs, True)}


def get_reference_specs(config: JobConfig, drift_kinds: dict[str, str]) -> AccumulatorSpecs:
    """Return the specs of a reference built from rows: those saved for `config` and `drift_kinds`, and the scores."""
    return {
        **dict.fromkeys(get_calibration_specs(config), False),
        **dict.fromkeys(get_diagnosis_specs(config), True),
        **get_saved_specs(config, drift_kinds),
    }
