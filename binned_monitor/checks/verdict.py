"""Runs every check on an Evaluation, and derives the status."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.checks.action import Diagnosis, diagnose
from binned_monitor.checks.attribution import attribute_alerts, make_subgroup_alerts
from binned_monitor.checks.coverage import check_coverage
from binned_monitor.checks.data_quality import check_data_age, check_labelling, check_missing_values, check_volume
from binned_monitor.checks.drift import check_drift
from binned_monitor.checks.limits import check_limits
from binned_monitor.checks.performance import check_estimates, check_excluded_rows, check_series
from binned_monitor.checks.records import DEGRADING_KINDS, KINDS, Alert, Cause, Limitation, SeriesChange
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.evaluate.monitor import Monitor
from binned_monitor.subgroups.search import Subgroup

MONITORED_CHECKS = (check_series, check_volume, check_missing_values, check_labelling, check_drift, check_estimates)


class Verdict(NamedTuple):
    """The conclusion of a job. CheckResult describes the fields that it shares."""

    status: str
    alerts: list[Alert]  # the open ones first
    tested: list[str]
    blockers: list[Limitation]
    caveats: list[Limitation]
    changes: dict[str, SeriesChange]
    last_evaluated_time: int | None  # the last instant of the newest bin in which metrics were evaluated
    diagnosis: Diagnosis


def reach_verdict(evaluation: Evaluation, untimed: Rollup | None, subgroups: Sequence[Subgroup] = ()) -> Verdict:
    """Return the Verdict on evaluation and subgroups. untimed holds any rows without a usable time."""
    result = check_coverage(evaluation) + check_limits(evaluation) + check_data_age(evaluation)
    if evaluation.reference and evaluation.is_monitored and evaluation.first_monitored_bin < evaluation.monitoring.end:
        monitor = Monitor(evaluation)
        for check in MONITORED_CHECKS:
            result += check(monitor, evaluation)
        result += check_excluded_rows(monitor, evaluation, untimed)
    blockers = result.blockers or ([] if result.tested else [Limitation(Cause.NOTHING_TESTED)])
    alerts = _sort_alerts(result.alerts + make_subgroup_alerts(subgroups, evaluation), evaluation)
    alerts = attribute_alerts(alerts, evaluation, subgroups)
    status = _derive_status(alerts, blockers)
    return Verdict(
        status=status,
        alerts=alerts,
        tested=list(dict.fromkeys(result.tested)),
        blockers=blockers,
        caveats=result.caveats,
        changes=dict(result.changes),
        last_evaluated_time=_find_last_evaluated_time(evaluation, result.tested),
        diagnosis=diagnose(evaluation, alerts, status, subgroups),
    )


def _derive_status(alerts: list[Alert], blockers: list[Limitation]) -> str:
    open_kinds = {alert.kind for alert in alerts if alert.is_open}
    if open_kinds.intersection(DEGRADING_KINDS):
        return "degraded"
    if blockers:
        return "unknown"
    return "warning" if open_kinds else "ok"


def _sort_alerts(alerts: list[Alert], evaluation: Evaluation) -> list[Alert]:
    """Return alerts with the open before the closed, the more severe kind first, and all rows before a segment."""
    rank = {series.name: index for index, series in enumerate(evaluation.series)}
    return sorted(
        alerts,
        key=lambda alert: (
            not alert.is_open,
            KINDS.index(alert.kind),
            not alert.is_overall,
            rank.get(alert.series, len(rank)),
            alert.episode.detected,
            alert.segment,
        ),
    )


def _find_last_evaluated_time(evaluation: Evaluation, tested: list[str]) -> int | None:
    bins = evaluation.monitoring
    metrics = [series for series in evaluation.series if series.metric and series.name in tested]
    last_bin = -1
    for series in [series for series in metrics if series.needs_labels] or metrics:
        is_evaluated = bins.get_evaluable_mask(series)[0] & (
            series.formula.count_rows(bins.rollup)[: bins.calendar.size] > 0
        )
        last_bin = max(last_bin, np.flatnonzero(is_evaluated).max(initial=-1))
    if last_bin < evaluation.first_monitored_bin or evaluation.span is None:
        return None
    return int(min(bins.calendar.edges[last_bin + 1] - 1, evaluation.span.last))
