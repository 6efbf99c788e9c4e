"""Collects the Evaluation and the Verdict into Findings, with notes on what was assumed or left out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from binned_monitor.aggregate.specs import STATES, UNRECOGNISED, Category
from binned_monitor.checks.drift import tabulate_likeness
from binned_monitor.checks.records import SeriesChange, make_grid
from binned_monitor.checks.verdict import Verdict
from binned_monitor.config.job_config import resolve_limits
from binned_monitor.core.arrays import Records
from binned_monitor.core.calendar import format_day
from binned_monitor.core.formatting import format_count, join_words
from binned_monitor.evaluate.binned import OVERALL
from binned_monitor.evaluate.bins import WITHHELD, is_below_min_rows
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.input_changes import CategoryChange, NumberChange, compute_input_change
from binned_monitor.evaluate.tables import MAX_CONFUSION_CELLS
from binned_monitor.parse.classes import has_spelling_variants
from binned_monitor.parse.options import get_true_outcome_values
from binned_monitor.report.alert_text import write_message, write_title
from binned_monitor.report.findings import MAX_DRAWN_INPUTS, Findings, Period, ReportedAlert, Series, Timeline
from binned_monitor.report.summary import list_hints, list_verdict_notes, write_summary
from binned_monitor.scan.scan import ScanResult

MAX_RECENT_BINS = 13
NO_VALUES = np.full(1, np.nan)
ESTIMATE_MEANING = "What the model's probabilities imply, without labels."


def collect_findings(
    scan: ScanResult,
    evaluation: Evaluation,
    verdict: Verdict,
    notes: list[str],
    asset: str,
    tables: dict[str, Records],
    data_name: str | None,
    reference_name: str | None = None,
) -> Findings:
    """Return the Findings of a job.

    Args:
        scan, evaluation, verdict: the results of the job's three stages.
        notes, tables: those that reading the rows has already produced.
        asset: the monitored table's role on the platform, baseline or comparator.
        data_name, reference_name: the names of the monitored table and of a separate reference.
    """
    config, diagnosis, span = evaluation.config, verdict.diagnosis, evaluation.span
    sentences = write_summary(verdict, evaluation)
    verdict_fields = _collect_verdict_fields(scan, evaluation, verdict, " ".join(sentences))
    alerts = [
        ReportedAlert(**vars(alert), message=write_message(alert, evaluation), title=write_title(alert, evaluation))
        for alert in verdict.alerts
    ]
    first_open_alert = next((alert for alert in alerts if alert.is_open), None)
    notes = [*_list_notes(evaluation, verdict_fields), *notes, *evaluation.notes]
    notes += [*list_verdict_notes(verdict, evaluation), *list_hints(diagnosis, evaluation)]
    likeness = {"likeness": list(tabulate_likeness(evaluation))} if config.drift_columns else {}
    drift_series, input_changes = _compare_inputs(evaluation, alerts)
    group_row_counts, rollup = evaluation.bins[OVERALL].rollup.rows, evaluation.primary.rollup
    is_withheld = is_below_min_rows(group_row_counts, np.arange(len(group_row_counts)), config)
    all_rows = slice(evaluation.primary.calendar.size)
    return Findings(
        verdict=verdict_fields,
        sentences=sentences,
        alerts=alerts,
        leading_alert=first_open_alert if diagnosis.leading_alert is None else alerts[diagnosis.leading_alert],
        notes=list(dict.fromkeys(notes)),
        subject=_describe_subject(scan, evaluation, data_name, reference_name),
        asset=asset,
        parameters=dict(config.given),
        is_classification=config.task.is_classification,
        threshold=config.threshold,
        interval_label=f"{100 * config.confidence:.10g}% interval",
        chart_span=(span.first, span.last) if span else (0, 0),
        reference_periods=list(_iter_reference_periods(evaluation)),
        groups=evaluation.aggregate.groups,
        group_row_counts=np.where(is_withheld, np.nan, group_row_counts),
        series={series.name: series for series in _iter_series(evaluation, verdict)},
        timelines=[Timeline(bins.calendar, grids) for bins, grids in zip(evaluation.bins[:OVERALL], evaluation.grids)],
        volumes={"rows": rollup.rows[all_rows].astype(int), "unlabelled": rollup.unlabelled[all_rows].astype(int)},
        drift_series=drift_series,
        input_changes=input_changes,
        tables={**evaluation.tables, **diagnosis.make_tables(), **tables, **likeness},
    )


def _collect_verdict_fields(scan: ScanResult, evaluation: Evaluation, verdict: Verdict, summary: str) -> dict[str, Any]:
    overall = evaluation.bins[OVERALL].rollup
    return {
        "model_name": evaluation.config.model_name,
        "status": verdict.status,
        "summary": summary,
        "recommended_action": verdict.diagnosis.recommended_action,
        "judged_through": _format_optional_day(verdict.last_evaluated_time),
        "firstPredictionDate": _format_optional_day(scan.aggregate.first),
        "lastPredictionDate": _format_optional_day(scan.aggregate.last),
        "rows_total": scan.rows,
        "rows_without_time": scan.rows - int(overall.rows[0]),
        "rows_unrecognised": int(overall[STATES].table[UNRECOGNISED, 0]),
        "rows_unlabelled": int(overall.unlabelled[0]),
        "rows_used": int(overall.used[0]),
        "alert_count": len(verdict.alerts),
        "open_alert_count": sum(alert.is_open for alert in verdict.alerts),
    }


def _format_optional_day(time: int | None) -> str | None:
    return None if time is None else format_day(time)


def _iter_series(evaluation: Evaluation, verdict: Verdict) -> Iterator[Series]:
    config = evaluation.config
    metrics = {series.name: series.metric for series in evaluation.series}
    limits = {limit.name: (limit.low, limit.high) for limit in resolve_limits(config) if not limit.on_ratio}
    for name, info in evaluation.series_info.items():
        metric, bounds = metrics.get(name), [("Limit", limit) for limit in limits.get(name, ())]
        if info.role == "drift" and name.endswith(("_KS", "_TV")):
            bounds.append(("Bound", config.drift_warn_above))
        yield Series(
            name,
            info,
            meaning=metric.meaning if metric else ESTIMATE_MEANING if info.role == "estimate" else "",
            target=metric.target if metric else None,
            bounds=bounds,
            overall=evaluation.grids[OVERALL].get(name) or make_grid(NO_VALUES),
            reference=evaluation.reference_values.get(name, NO_VALUES),
            change=verdict.changes.get(name, SeriesChange()),
            is_tested=name in verdict.tested,
        )


def _describe_subject(
    scan: ScanResult, evaluation: Evaluation, data_name: str | None, reference_name: str | None
) -> dict[str, str]:
    config, span, reference = evaluation.config, evaluation.span, evaluation.reference
    subject = {"Data": _describe_rows(data_name, scan.rows, span), "Reference": "none"}
    if span and span.outlier_row_count:
        subject["Data"] += f", except {format_count(span.outlier_row_count, 'outlying date')}"
    if reference:
        subject["Reference"] = _describe_rows(reference_name, reference.row_count, reference.aggregate)
    if true_outcomes := get_true_outcome_values(config, scan.parse_options, scan.format_counts):
        subject["True outcome"] = f"{config.labels[0]} is {' or '.join(true_outcomes)}"
    elif config.labels:
        subject["Outcome"] = f"{join_words(config.labels)} ({config.task.title.lower()})"
    return subject


def _describe_rows(name: str | None, row_count: int, span: Any) -> str:
    """Describe the table name. span has the times `first` and `last`, unless no row has a time."""
    period = f" from {format_day(span.first)} to {format_day(span.last)}" if span and span.first is not None else ""
    return (f"{name}, " if name else "") + format_count(row_count, "row") + period


def _iter_reference_periods(evaluation: Evaluation) -> Iterator[Period]:
    """Yield the part of the monitored table that serves as the reference, and the bins excluded from it."""
    reference, calendar, edges = evaluation.reference, evaluation.primary.calendar, evaluation.monitoring.calendar.edges
    if reference and reference.end is not None:
        first_bin = calendar.find_bins(np.array(reference.aggregate.first or 0)).clip(0)
        yield Period("reference", calendar.edges[first_bin], reference.end)
        for index in np.flatnonzero(np.isin(edges[:-1], reference.excluded_bin_starts)):
            yield Period("excluded", edges[index], edges[index + 1])


def _compare_inputs(
    evaluation: Evaluation, alerts: list[ReportedAlert]
) -> tuple[list[str], dict[tuple[str, str], NumberChange | CategoryChange]]:
    """Return the fields drift_series and input_changes of Findings.

    Distributions are compared for the columns that the report draws, and for segments' unexplained drift alerts.
    """
    distributions = {
        f"{drift.distribution.column}_{drift.distribution.default_metric}": drift.distribution
        for drift in evaluation.drifts
    }
    alert_bins: dict[tuple[str, int], range] = {}
    for alert in alerts:
        if alert.series in distributions and (alert.is_overall or alert.explained_by is None):
            alert_bins.setdefault((alert.series, alert.group or 0), range(alert.dates.since, alert.dates.last + 1))
    by_distance = sorted(distributions, key=lambda name: -np.nan_to_num(evaluation.grids[OVERALL][name].value[0, 0]))
    names = list(dict.fromkeys([*(name for name, group in alert_bins if group == 0), *by_distance]))

    calendar, changes = evaluation.primary.calendar, {}
    end = int(np.searchsorted(calendar.edges, evaluation.span.last, side="right")) if evaluation.span else 0
    monitored_bin_count = end - evaluation.find_first_monitored_bin(calendar)
    recent_bins = range(end - min(math.ceil(monitored_bin_count / 3), MAX_RECENT_BINS), end)
    segment_keys = [(name, group) for name, group in alert_bins if group]
    for name, group in [(name, 0) for name in names[:MAX_DRAWN_INPUTS]] + segment_keys[:MAX_DRAWN_INPUTS]:
        bins = alert_bins.get((name, group), recent_bins)
        if bins and (change := compute_input_change(evaluation, distributions[name], group, bins)):
            changes[name, evaluation.aggregate.groups[group].name] = change
    return names, changes


def _list_notes(evaluation: Evaluation, verdict_fields: dict[str, Any]) -> Iterator[str]:
    config = evaluation.config
    if evaluation.reference:
        yield evaluation.reference.describe()
    elif evaluation.primary.calendar.size:
        yield (
            f"There is no reference, as the rows all lie in one {config.primary.period}."
            " Naive values, drift, estimates and alerts need one. Give a reference table, or use narrower bins."
        )
    required = "label, prediction and weight" if config.weight_column_name else "label and prediction"
    for key, reason in (("rows_without_time", "usable time"), ("rows_unrecognised", f"recognised {required}")):
        if verdict_fields[key]:
            yield f"Left out of the metrics: {format_count(verdict_fields[key], 'row')} with no {reason}."
    # Most jobs withhold a few bins, which have that status. A null in the table `segments` has no other explanation.
    if any((grid.status == WITHHELD).any() for grid in evaluation.grids[OVERALL].values()):
        yield f"A segment's figures over fewer than {config.min_segment_rows} rows are withheld (MIN_SEGMENT_ROWS)."
    yield from _list_spelling_notes(evaluation)
    if omitted := [row["series"] for row in evaluation.tables.get("comparison", []) if row["challenger"] is None]:
        yield f"The comparison leaves out {join_words(omitted)}, which the challenger's predictions do not define."
    if len(evaluation.tables.get("confusion_table", [])) == MAX_CONFUSION_CELLS:
        yield f"The confusion table holds its {MAX_CONFUSION_CELLS:,} largest cells."


def _list_spelling_notes(evaluation: Evaluation) -> Iterator[str]:
    """Yield a note for each segment or drift column of `evaluation` that seems to spell one value in several ways."""
    names: dict[str, set[str]] = defaultdict(set)
    for aggregate in (evaluation.aggregate, *([evaluation.reference.aggregate] if evaluation.reference else [])):
        for column, value in (condition for group in aggregate.groups for condition in group.conditions):
            names[column].add(value)
        for spec, accumulator in aggregate.accumulators.items():
            if isinstance(spec.subject, Category):
                names[spec.subject.column].update(accumulator.names)
    for column in sorted(column for column in names if has_spelling_variants(names[column])):
        yield f"Some values of {column!r} differ only in case, width or spacing. They are counted separately."
