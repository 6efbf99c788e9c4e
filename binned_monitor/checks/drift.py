"""Checks each drift column's distance from the reference, for all rows and within each segment."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from binned_monitor.checks.records import MISSING_SUFFIX, CheckResult, make_alert
from binned_monitor.core.arrays import Array, divide, sum_by_index, to_optional_float
from binned_monitor.evaluate.binned import OVERALL
from binned_monitor.evaluate.drift import ColumnDrift, DriftGrid
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.monitor import Monitor
from binned_monitor.evaluate.observations import MIN_REFERENCE_ROWS
from binned_monitor.stats.observations import Observations, Scale, observe
from binned_monitor.stats.residuals import compute_median

# A distance of this size is two units of the model's scale.
DISTANCE_UNIT = 0.4
# Unchanged rows give distances with a long upper tail. See Observations.skew.
DISTANCE_SKEW = 2.0
# The standard errors by which the distance of all monitored rows must exceed the bound in the table likeness.
LIKENESS_Z = 2.58


def compute_excess_distance(drift: ColumnDrift, grid: DriftGrid, is_in_reference: bool) -> tuple[Array, Array]:
    """Return the distances of grid less what unchanged rows would give, and an upper bound on their variance.

    A bin that is_in_reference is part of what it is measured against, which brings it nearer.
    """
    line_count = len(grid.distance)
    reference_term = divide(1, drift.reference_effective_size[:line_count, None])
    size_term = divide(1, grid.effective_size) + (-reference_term if is_in_reference else reference_term)
    excess = grid.distance - np.minimum(drift.null_distance[:line_count, None] * np.sqrt(size_term.clip(0)), 1)
    return excess, (divide(1, grid.effective_size) + reference_term) / 4


def observe_drift(drift: ColumnDrift, monitor: Monitor) -> Observations:
    """Return the excess distance of drift in the periods of monitor. It is material above DRIFT_WARN_ABOVE."""
    timeline, binned = monitor.timeline, monitor.binned
    assert binned.reference_bins is not None
    monitored = np.array(compute_excess_distance(drift, drift.monitored, False))
    values = np.concatenate([np.full((*monitored.shape[:2], timeline.offset), np.nan), monitored], axis=2)
    values[..., : timeline.periods.reference_count] = np.nan
    if drift.reference is None or binned.reference_bins.calendar.size == 1:
        values[0, :, : timeline.periods.reference_count] = 0
        values[1, :, : timeline.periods.reference_count] = divide(
            timeline.periods.reference_count / 4, drift.reference_effective_size[: values.shape[1], None]
        )
    else:
        starts = binned.reference_bins.calendar.edges[:-1]
        periods = np.arange(timeline.offset) if timeline.offset else binned.monitoring.calendar.find_bins(starts)
        values[..., periods] = compute_excess_distance(drift, drift.reference, True)
    excess, variance = np.where(timeline.is_included, values, np.nan)
    min_row_count = max(MIN_REFERENCE_ROWS, binned.config.min_segment_rows)
    excess[drift.reference_row_count[: len(excess)] < min_row_count] = np.nan
    baseline = np.nan_to_num(compute_median(np.where(timeline.is_reference, excess, np.nan)))[:, None]
    bound = binned.config.drift_warn_above
    # Where the reference's own bins lie far apart, a rise must still amount to half of the bound.
    min_change = np.maximum(bound - baseline, bound / 2)
    observations = observe(excess, variance, Scale(baseline, np.full_like(baseline, DISTANCE_UNIT)), min_change, 1)
    return observations._replace(skew=np.full(len(excess), DISTANCE_SKEW))


def check_drift(monitor: Monitor, evaluation: Evaluation) -> CheckResult:
    """Return an alert for each episode in which a drift column of evaluation lies beyond DRIFT_WARN_ABOVE."""
    bound, first = evaluation.config.drift_warn_above, evaluation.first_monitored_bin
    measured = [drift for drift in evaluation.drifts if drift.distribution.n >= MIN_REFERENCE_ROWS]
    result = CheckResult(tested=[drift.series_name for drift in measured if drift.overall.n[0]])
    # The reference's own bins are slow to measure, and are needed only if a monitored bin passes the bound.
    drifts = [drift for drift in measured if (compute_excess_distance(drift, drift.monitored, False)[0] > bound).any()]
    parts = [observe_drift(drift, monitor) for drift in drifts]
    for drift, episodes in zip(drifts, monitor.find_alerts(parts, "drift", series_count=len(measured))):
        by_span: dict[tuple[int, int], DriftGrid] = {}
        for group, episode in episodes:
            episode = episode._replace(since=max(episode.since, first), detected=max(episode.detected, first))
            span = episode.since, episode.last
            pooled = by_span[span] = by_span.get(span) or drift.measure_pooled(monitor.get_mask(*span))
            distance = pooled.distance[group, 0]
            if distance > bound and (not group or pooled.row_count[group, 0] >= evaluation.config.min_segment_rows):
                by_bin = _average_in_primary_bins(drift.monitored, group, evaluation) if group else None
                levels = bound, distance
                alert = make_alert("drift", drift.series_name, group, episode, levels, evaluation, by_bin=by_bin)
                result.alerts.append(replace(alert, column=drift.distribution.column))
    return result


def _average_in_primary_bins(grid: DriftGrid, group: int, evaluation: Evaluation) -> Array:
    """Return the mean distance of group over the monitoring bins that end in each primary bin of evaluation."""
    calendar = evaluation.primary.calendar
    index = calendar.find_bins(evaluation.monitoring.calendar.edges[1:] - 1).clip(0, calendar.size - 1)
    is_shown = grid.row_count[group] >= max(evaluation.config.min_segment_rows, 1)
    totals = sum_by_index(index, np.where(is_shown, grid.distance[group], 0), calendar.size)
    return divide(totals, sum_by_index(index, is_shown * 1.0, calendar.size))


def tabulate_likeness(evaluation: Evaluation) -> Iterator[dict[str, Any]]:
    """Yield the rows of the table likeness: each drift column of evaluation over all monitored rows."""
    for drift in evaluation.drifts:
        distribution, overall = drift.distribution, drift.overall
        (bounded,) = overall.by_metric[distribution.default_metric]
        size = np.sqrt(divide(1, overall.effective_size[0]) + divide(1, distribution.effective_size))
        limit = max(evaluation.config.drift_warn_above, drift.null_distance[0] * size) + LIKENESS_Z * size / 2
        missing_rate = evaluation.grids[OVERALL][distribution.column + MISSING_SUFFIX].value[0, 0]
        for metric, (distance,) in overall.by_metric.items():
            yield {
                "column": distribution.column,
                "metric": metric,
                "distance": to_optional_float(distance),
                "rows": int(overall.n[0]),
                "reference_rows": int(distribution.n),
                "missing_share": to_optional_float(missing_rate),
                "above": bool(bounded > limit)
                if metric == distribution.default_metric and np.isfinite(distance)
                else None,
            }
