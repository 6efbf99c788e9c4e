"""Diagnoses a degradation: the table of its causes, and the recommended action."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from binned_monitor.aggregate.accumulators import Counts, Labels
from binned_monitor.aggregate.moments import Moments
from binned_monitor.aggregate.specs import FN, FP, STATES, TN, TP, AccumulatorSpec, Category, Number
from binned_monitor.aggregate.values import Values
from binned_monitor.checks.attribution import find_local_causes
from binned_monitor.checks.decomposition import CALIBRATION, DISCRIMINATION, POPULATION, THRESHOLD, UNEXPLAINED
from binned_monitor.checks.periods import (
    MIN_ROW_COUNT,
    Periods,
    get_alert_masks,
    has_accumulators,
    has_outputs,
    is_baseline_moved,
    select_periods,
)
from binned_monitor.checks.records import DEGRADING_KINDS, UNSCORED, Alert
from binned_monitor.checks.remedies import RECALIBRATE, REVIEW_THRESHOLD, Analysis, analyze_periods
from binned_monitor.config.job_config import SeriesSpec
from binned_monitor.core.arrays import Array, Records, divide
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.observations import is_performance
from binned_monitor.metrics.classification import Composite, Rate
from binned_monitor.metrics.confusion import CLASS_PAIRS
from binned_monitor.metrics.losses import make_prediction_spec
from binned_monitor.metrics.scores import make_score_specs
from binned_monitor.subgroups.search import Subgroup

SMALL_SEGMENTS = "(small segments)"
CHANGE_KINDS = ("performance", "shift")
FIX_DATA, REVIEW_POPULATION, RETRAIN, INVESTIGATE = "fix_data", "review_population", "retrain", "investigate"
ACTION_BY_CAUSE = {POPULATION: REVIEW_POPULATION, CALIBRATION: RECALIBRATE, DISCRIMINATION: RETRAIN}
# A cause with this proportion of the degradation is named beside the largest. A moved cut-off then decides the action.
MIN_NAMED_PROPORTION = 0.3
# A fault in the data comes with a degradation if their onsets are at most this many monitoring bins apart.
MAX_ONSET_GAP = 8
# The monitoring bins before an alert that show whether a value was constant already.
PRECEDING_BIN_COUNT = 26
# A column counts as constant if the proportion of its most common value has grown by this much, and by this factor.
MIN_MODAL_GAIN, MIN_MODAL_FACTOR = 0.1, 3


class Contribution(NamedTuple):
    """A row of the table `causes`."""

    series: str
    column: str
    segment: str
    mix_effect: float
    within_effect: float


def compute_causes(alerts: Sequence[Alert], evaluation: Evaluation) -> Iterator[Contribution]:
    """Yield the causes of each series of evaluation that has an open alert on all rows among alerts: its latest."""
    changes = [alert for alert in alerts if alert.is_open and alert.is_overall and alert.kind in CHANGE_KINDS]
    latest = {alert.series: alert for alert in sorted(changes, key=lambda alert: alert.episode.since)}
    for series in evaluation.series:
        alert = latest.get(series.name)
        if alert is None or alert.reference is None or alert.value is None or series.formula.is_total:
            continue
        yield from _split_by_segment(series, alert, evaluation)
        if evaluation.estimator:
            # The estimate is the value that the alert's rows would give if each probability still meant what it did.
            rows = evaluation.monitoring.pool(get_alert_masks(alert, series, evaluation)[1], 1)
            estimate = float(evaluation.estimator.estimate(rows)[0].get(series.name, [np.nan])[0])
            if np.isfinite(estimate):
                (column,) = evaluation.config.probabilities.values()
                yield Contribution(series.name, column, "all", estimate - alert.reference, alert.value - estimate)


def _split_by_segment(series: SeriesSpec, alert: Alert, evaluation: Evaluation) -> Iterator[Contribution]:
    """Yield Kitagawa's (1955) decomposition of the change that alert reports in series, if that is a proportion.

    The effects of each segment column of evaluation add up to the change.
    """
    formula, groups, config = series.formula, evaluation.aggregate.groups, evaluation.config
    if not isinstance(formula, Rate) or len(groups) == 1 or evaluation.reference_bins is None:
        return
    # Every group pools the same bins, so that the segments add up to all rows. Arrays have a line for each period.
    baseline_mask, mask = get_alert_masks(alert, series, evaluation)
    if is_baseline_moved(alert, evaluation):
        baseline = evaluation.monitoring.pool(baseline_mask)
    else:
        baseline = evaluation.reference_bins.pool(~evaluation.reference_bins.is_pending[:1])
    periods = baseline, evaluation.monitoring.pool(mask)
    hits, misses = np.array([formula.get_proportion(rows)[:2] for rows in periods]).swapaxes(0, 1)
    weights = hits + misses
    rates = divide(hits, weights)
    row_counts = np.array([formula.estimate(rows, config.confidence).n for rows in periods])
    for columns in config.segment_column_sets:
        indices = [index for index, group in enumerate(groups) if group.columns == columns and weights[:, index].any()]
        changes, min_row_count = np.abs(rates[1, indices] - rates[0, indices]), config.min_segment_rows
        labels = _label_rows([groups[index].value for index in indices], row_counts[:, indices], changes, min_row_count)
        names = list(dict.fromkeys(labels))
        membership = np.array([labels == name for name in names], float).T
        if not indices or _is_small(row_counts[:, indices] @ membership, min_row_count).any():
            continue
        weight = weights[:, indices] @ membership
        rate, proportion = divide(hits[:, indices] @ membership, weight), weight / weights[:, :1]
        # A segment that one period lacks has only a mix effect.
        rate = np.where(np.isnan(rate), rate[::-1], rate)
        mix = (proportion[1] - proportion[0]) * (rate.mean(axis=0) - rates[:, 0].mean())
        within = proportion.mean(axis=0) * (rate[1] - rate[0])
        # Where a new segment replaces an old one, each gets half of the change, and the new one comes first.
        contribution = np.round(np.sign(rates[1, 0] - rates[0, 0]) * (mix + within), 12)
        for row in np.lexsort([weight[0] > 0, -contribution, weight[1] == 0]):
            yield Contribution(series.name, groups[indices[0]].column, names[row], float(mix[row]), float(within[row]))


def _is_small(row_counts: Array, min_row_count: int) -> Array:
    return np.asarray(((row_counts > 0) & (row_counts < min_row_count)).any(axis=0))


def _label_rows(names: list[str], row_counts: Array, changes: Array, min_row_count: int) -> Array:
    """Return the label of the table's row for each of the segments names.

    Segments with row_counts below min_row_count share one row. While that is still too small, the segment with the
    smallest of changes joins it.
    """
    is_pooled, joined = _is_small(row_counts, min_row_count), []
    for index in np.argsort(changes, kind="stable"):
        if not is_pooled[index] and _is_small(row_counts[:, is_pooled].sum(axis=1), min_row_count):
            is_pooled[index] = True
            joined.append(names[index])
    return np.where(is_pooled, " and ".join([*joined, SMALL_SEGMENTS]), np.array(names, object))


class DataFault(NamedTuple):
    """An input or an output that went missing or became constant."""

    column: str | None  # None for the model's output
    is_missing: bool  # otherwise it is constant


@dataclass(frozen=True)
class Diagnosis:
    """What caused a degradation, and what to do about it. The defaults describe a job that needs no action."""

    causes: list[Contribution]
    recommended_action: str | None = None
    leading_alert: int | None = None  # index of the alert that the summary leads with
    local_causes: Sequence[Alert] = ()  # the segments or subgroups that carry most of its change
    analyzed_alert: Alert | None = None  # the one whose rows were analysed: the leading one, or the chief segment's
    named_causes: Sequence[str] = ()  # the largest part of the split, and any other large one
    analysis: Analysis = field(default_factory=Analysis)
    data_fault: DataFault | None = None
    has_changed: bool = True  # False for a breached limit whose metric is as it was in the reference

    def make_tables(self) -> dict[str, Records]:
        """Return the tables `causes` and `remedies`."""
        segment = self.analyzed_alert and self.analyzed_alert.segment
        remedies = [{**remedy._asdict(), "segment": segment} for remedy in self.analysis.remedies]
        return {"causes": [cause._asdict() for cause in self.causes], "remedies": remedies}


def diagnose(evaluation: Evaluation, alerts: Sequence[Alert], status: str, subgroups: Sequence[Subgroup]) -> Diagnosis:
    """Return the Diagnosis of a job from its evaluation, its attributed alerts, its status and its subgroups."""
    causes, open_alerts = list(compute_causes(alerts, evaluation)), [alert for alert in alerts if alert.is_open]
    if status != "degraded":
        indices = [index for index, alert in enumerate(alerts) if alert.is_open and alert.kind == "data"]
        return Diagnosis(causes, FIX_DATA, indices[0]) if indices else Diagnosis(causes)

    degradations = {i: alert for i, alert in enumerate(alerts) if alert.is_open and alert.kind in DEGRADING_KINDS}
    leading = min(degradations, key=lambda index: _get_priority(alerts[index], evaluation))
    local_causes = find_local_causes(alerts[leading], open_alerts, evaluation, subgroups)
    affected = local_causes[0] if local_causes else alerts[leading]
    # The aggregates hold the rows of a segment, but not those of a subgroup.
    alert = affected if affected.group else alerts[leading]
    diagnosis = Diagnosis(causes, INVESTIGATE, leading, local_causes, alert)
    metrics = {series.name: series for series in evaluation.series if is_performance(series)}
    if alert.series not in metrics:
        return diagnosis

    config, periods = evaluation.config, select_periods(alert, metrics[alert.series], evaluation)
    names = {other.series for other in degradations.values() if other.group == alert.group}
    degraded = [series for series in config.series if series.name in names & metrics.keys()]
    analysis = Analysis() if alert.group is None else analyze_periods(periods, degraded, config)
    fault = next(_find_data_faults(alert, open_alerts, periods, evaluation), None)
    # Neither a faulty output nor rows that were labelled selectively show what a remedy would give.
    labelling, is_output_faulty = evaluation.labelling, fault is not None and fault.column is None
    excluded = names if is_output_faulty else labelling.corrected_series | labelling.biased_series
    analysis.remedies = [
        remedy
        for remedy in analysis.remedies
        if remedy.series not in excluded and np.isfinite([number or 0 for number in remedy[2:]]).all()
    ]
    named_causes = _select_named_causes(analysis.effects)
    action = FIX_DATA if fault else _select_action(named_causes, analysis, alert, metrics[alert.series])
    if affected.group is None and action not in (FIX_DATA, REVIEW_THRESHOLD) and named_causes[:1] != [UNEXPLAINED]:
        # The search reports a subgroup only if no change that acts on all rows alike explains it.
        action, named_causes = RETRAIN if has_outputs(periods.current, config) else INVESTIGATE, []
    has_changed = periods.reference is not None or evaluation.reference is None
    return Diagnosis(causes, action, leading, local_causes, alert, named_causes, analysis, fault, has_changed)


def _get_priority(alert: Alert, evaluation: Evaluation) -> tuple[float, ...]:
    """Return the sort key of alert: first on a requested metric, then on all rows, and then the latest or largest."""
    names = [*(series.name for series in evaluation.series), alert.series]
    size = abs((alert.value or 0) - (alert.reference or 0)) * evaluation.monitoring.row_counts[alert.group or 0].sum()
    is_implicit, is_local = alert.series in evaluation.config.implicit_metrics, not alert.is_overall
    kind_rank = is_implicit, is_local, alert.kind == "limit", is_local and alert.explained_by is not None
    return *kind_rank, names.index(alert.series), -size if is_local else -alert.episode.since


def _select_named_causes(effects_by_metric: Sequence[dict[str, float]]) -> list[str]:
    """Return the largest cause and any other large one, by their mean proportion of each metric's adverse effects."""
    totals: Any = Counter()
    for effects in effects_by_metric:
        sign = np.sign(sum(effects.values()))
        adverse = {cause: sign * effect for cause, effect in effects.items() if sign * effect > 0}
        totals.update({cause: effect / sum(adverse.values()) for cause, effect in adverse.items()})
    minimum = min(MIN_NAMED_PROPORTION * sum(totals.values()), max(totals.values(), default=0))
    return [cause for cause, total in totals.most_common() if total >= minimum]


def _select_action(named_causes: Sequence[str], analysis: Analysis, alert: Alert, series: SeriesSpec) -> str:
    if named_causes:
        return REVIEW_THRESHOLD if THRESHOLD in named_causes else ACTION_BY_CAUSE.get(named_causes[0], INVESTIGATE)
    # Without a split, only the remedy can decide. On predicted classes it may just trade one error for the other.
    is_recovered = any(one.series == series.name and one.compute_recovery(alert) > 0.5 for one in analysis.remedies)
    return RECALIBRATE if is_recovered and not isinstance(series.formula, Composite) else INVESTIGATE


def _find_data_faults(
    alert: Alert, open_alerts: Sequence[Alert], periods: Periods, evaluation: Evaluation
) -> Iterator[DataFault]:
    """Yield the outputs and inputs that went missing, or became constant, with the degradation that alert reports."""
    for other in open_alerts:
        is_concurrent = abs(other.episode.since - alert.episode.since) <= MAX_ONSET_GAP
        is_missing = other.kind == "data" and (other.series == UNSCORED or other.column is not None)
        if is_concurrent and is_missing and other.episode.sign > 0 and other.group in (0, alert.group):
            yield DataFault(other.column, is_missing=True)

    config, group, reference, after = evaluation.config, alert.group or 0, periods.reference, periods.latest
    age = alert.episode.since - np.arange(evaluation.monitoring.calendar.size)
    before = evaluation.monitoring.pool_group((age > 0) & (age <= PRECEDING_BIN_COUNT), group)
    if reference and before.rows[0] < reference.rows[0] / PRECEDING_BIN_COUNT:
        before = reference
    outputs = [STATES if config.task.is_binary else CLASS_PAIRS] if config.predicts_classes else []
    outputs += [make_score_specs()[1], make_prediction_spec(0)]
    candidates: list[tuple[str | None, AccumulatorSpec]] = [(None, spec) for spec in outputs]
    if before.group[0] == group:
        inputs = [drift.distribution.spec for drift in evaluation.drifts]
        inputs += [spec for series in evaluation.series if not series.metric for spec in series.formula.specs]
        candidates += [(spec.subject.column, spec) for spec in inputs if isinstance(spec.subject, (Number, Category))]
    for column, spec in candidates:
        if has_accumulators(before, [spec]) and has_accumulators(after, [spec]):
            (earlier, _), (later, row_count) = (_compute_modal_proportion(rows[spec]) for rows in (before, after))
            is_constant = later >= min(1, max(MIN_MODAL_FACTOR * earlier, earlier + MIN_MODAL_GAIN))
            if is_constant and (later - earlier) * row_count > MIN_ROW_COUNT:
                yield DataFault(column, is_missing=False)


def _compute_modal_proportion(accumulator: Any) -> tuple[float, float]:
    """Return the proportion of the rows in accumulator that have its most common value, and the count of all its rows.

    For counts of states or of class pairs the value is the predicted class. Moments show only whether all are equal.
    """
    if isinstance(accumulator, Moments):
        return float(accumulator.compute_central(2)[0] <= 1e-20 * accumulator.mean[0] ** 2), float(accumulator.n[0])
    if isinstance(accumulator, Counts):
        counts = accumulator.table[[TN, FP], 0] + accumulator.table[[FN, TP], 0]
    elif isinstance(accumulator, Labels):
        counts = np.bincount(accumulator.codes[-1], accumulator.totals.count)
    else:
        counts = accumulator.to_ordered().counts if isinstance(accumulator, Values) else np.zeros(0)
    return float(divide(counts.max(initial=0), counts.sum())), float(counts.sum())
